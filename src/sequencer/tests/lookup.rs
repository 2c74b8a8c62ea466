use super::fixture::{ComponentFixture, FIRST_POSITION, build_change_frame, build_definition, expect_request};
use crate::message::{LiveRecord, Op};
use crate::model::lsn::Lsn;
use crate::model::retention::Retention;
use crate::sequencer::IoRequest;

/// Returns the frames of deletes of the keys 1, 2 and 1, which the stream skips and no sweep covers. The lookup has
/// found only key 1 live.
fn look_up_skipped_deletes() -> (ComponentFixture, [Vec<u8>; 3]) {
    let mut fixture = ComponentFixture::new(build_definition(0));
    let progress = fixture.tables.lifecycle.get_progress_mut(0);
    (progress.retention, progress.filter_start_lsn) = (Retention::Archived, Some(Lsn(100)));
    fixture.begin_transaction(7);
    let frames = ["1", "2", "1"].map(|key| build_change_frame(b"DK", key, Some("withheld")));
    let IoRequest::Lookup(request) = expect_request(fixture.process_change(&frames.concat())) else {
        panic!("expected a lookup")
    };
    assert_eq!(request.keys, ["1", "2"].map(|key| (Default::default(), fixture.encode_key(key))));
    fixture.writer.get_lookups_mut().supply_records(*request, vec![Some(LiveRecord::from_position(5)), None]);
    (fixture, frames)
}

#[test]
fn skipped_delete_is_written_once_for_a_live_key_and_without_its_values() {
    let (mut fixture, frames) = look_up_skipped_deletes();
    frames.iter().for_each(|frame| fixture.process_change(frame).unwrap());
    assert_eq!(fixture.count_events(Op::Delete), 1);
    assert_eq!(memchr::memmem::find(fixture.writer.get_batch_mut().get_bytes(), b"withheld"), None);
}

#[test]
fn cache_follows_writes_until_its_last_frame() {
    let (mut fixture, _) = look_up_skipped_deletes();
    let key = (Default::default(), fixture.encode_key("2"));
    fixture.write_row(Op::Create, "2", "").unwrap();
    let cache = fixture.writer.get_lookups_mut();
    cache.expire_before_frame(2);
    assert_eq!(cache.get_latest_record(0, &key, false).flatten().map(|record| record.position), Some(FIRST_POSITION));
    assert!(cache.get_latest_record(0, &key, true).is_none());
    cache.expire_before_frame(3);
    assert!(cache.is_empty());
}
