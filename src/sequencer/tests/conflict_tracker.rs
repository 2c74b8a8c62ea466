use crate::model::snapshot::Snapshot;
use crate::model::topic_read::KeyScope;
use crate::sequencer::conflict_tracker::ConflictTracker;

const SCOPE: KeyScope = KeyScope { topic_index: 0, partition: None };

#[test]
fn xid_is_required_until_a_snapshot_shows_it() {
    let mut conflicts = ConflictTracker::new(4);
    (5..9).for_each(|xid| conflicts.record_xid(xid));
    conflicts.remove_visible_xids(&Snapshot { xmax: 8, running_xids: vec![6], replay: None });
    assert_eq!(conflicts.list_invisible_xids(), [6, 8]);
}

#[test]
fn key_is_recorded_per_table_and_topic_while_a_read_needs_it() {
    let mut conflicts = ConflictTracker::new(4);
    conflicts.record_key(1, (SCOPE, b"early"), 9);
    conflicts.start_recording_keys(1, 10);
    conflicts.record_key(1, (SCOPE, b"key"), 11);
    assert!(conflicts.is_streamed_since(1, (SCOPE, b"key"), 11));
    assert!(!conflicts.is_streamed_since(1, (SCOPE, b"key"), 12));
    assert!(!conflicts.is_streamed_since(1, (KeyScope { topic_index: 1, ..SCOPE }, b"key"), 10));
    assert!(!conflicts.is_streamed_since(1, (KeyScope { partition: Some(0), ..SCOPE }, b"key"), 10));
    assert!(!conflicts.is_streamed_since(0, (SCOPE, b"key"), 10));
    assert!(!conflicts.is_streamed_since(1, (SCOPE, b"early"), 0));

    conflicts.trim_keys(1, Some(11));
    assert!(conflicts.is_streamed_since(1, (SCOPE, b"key"), 11));
    conflicts.trim_keys(1, None);
    assert!(!conflicts.is_complete_since(1, 11));
}

#[test]
fn overflow_invalidates_only_earlier_reads() {
    let mut conflicts = ConflictTracker::new(2);
    conflicts.start_recording_keys(0, 10);
    conflicts.record_key(0, (SCOPE, b"a"), 10);
    conflicts.record_key(0, (SCOPE, b"b"), 11);
    assert!(conflicts.is_complete_since(0, 10));
    conflicts.record_key(0, (SCOPE, b"c"), 12);
    assert!(!conflicts.is_complete_since(0, 11));
    assert!(conflicts.is_complete_since(0, 12) && conflicts.is_streamed_since(0, (SCOPE, b"c"), 12));
}
