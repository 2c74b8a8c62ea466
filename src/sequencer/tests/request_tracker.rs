use super::fixture::{ComponentFixture, build_definition};
use crate::model::checkpoint::{Checkpoint, DatabaseIdentity};
use crate::model::control_request::{ControlRequest, ResyncRequest};
use crate::model::lsn::Lsn;
use crate::sequencer::request_tracker::RequestTracker;
use crate::sequencer::table_set::TableSet;

/// The tracker has one request, which arrived at LSN 10.
fn build_tracker() -> (RequestTracker, TableSet) {
    let mut requests = RequestTracker::new(&Checkpoint::default());
    requests.add_requests(&[(0, ControlRequest::Wait)], Lsn(10));
    (requests, ComponentFixture::new(build_definition(0)).tables)
}

#[test]
fn request_completes_after_the_stream_and_one_checkpoint_after_its_rows() {
    let ((mut requests, tables), mut checkpoint) = (build_tracker(), Checkpoint::default());
    requests.complete_requests(&tables.lifecycle, Lsn(9));
    assert!(!requests.has_unreported_completion() && requests.is_waiting_for_stream(Lsn(9)));
    requests.complete_requests(&tables.lifecycle, Lsn(10));
    requests.update_checkpoint(&mut checkpoint, true);
    assert_eq!((checkpoint.applied_offset, checkpoint.completed_offset), (1, 0));
    requests.update_checkpoint(&mut checkpoint, true);
    assert_eq!(checkpoint.completed_offset, 1);
}

#[test]
fn request_waits_for_a_load() {
    let (mut requests, mut tables) = build_tracker();
    tables.request_repair(0, "test");
    requests.complete_requests(&tables.lifecycle, Lsn(10));
    assert!(!requests.has_unreported_completion());
}

#[test]
fn request_waits_for_due_sweeps_but_not_for_later_truncates() {
    let (mut requests, TableSet { registry, mut lifecycle, .. }) = build_tracker();
    lifecycle.apply_truncate(registry.get_table(0), 50, 0);
    requests.complete_requests(&lifecycle, Lsn(10));
    lifecycle.apply_truncate(registry.get_table(0), 60, 0);
    for (swept_cutoff, is_complete) in [(49, false), (50, true)] {
        requests.record_finished_work(0, swept_cutoff);
        requests.complete_requests(&lifecycle, Lsn(10));
        assert_eq!(requests.has_unreported_completion(), is_complete);
    }
}

#[test]
fn resync_is_applied_once_and_only_for_its_database() {
    let mut checkpoint = Checkpoint::default();
    let mut requests = RequestTracker::new(&checkpoint);
    let build_resync = |oid| ResyncRequest::new(None, false, DatabaseIdentity { oid, ..Default::default() });
    let polled = [(0, ControlRequest::Resync(build_resync(0))), (1, ControlRequest::Resync(build_resync(7)))];
    assert_eq!(requests.list_new_resyncs(&polled), [&build_resync(0)]);
    requests.add_requests(&polled, Lsn(0));
    assert!(requests.list_new_resyncs(&polled).is_empty());
    requests.add_requests(&polled, Lsn(0));
    requests.update_checkpoint(&mut checkpoint, false);
    assert_eq!(checkpoint.rejected_offsets, [1]);
}
