use super::fixture::{
    ComponentFixture, build_change_frame, build_definition, build_message_frame, build_snapshot, expect_request,
};
use crate::model::table_read::RereadRequest;
use crate::sequencer::IoRequest;

/// Returns a fixture inside a transaction, and updates of `keys` whose `note` is unchanged.
fn build_updates(keys: &[&str]) -> (ComponentFixture, Vec<Vec<u8>>) {
    let mut fixture = ComponentFixture::new(build_definition(0));
    fixture.begin_transaction(7);
    fixture.conflicts.record_xid(7);
    (fixture, keys.iter().map(|key| build_change_frame(b"UN", key, None)).collect())
}

fn expect_reread(fixture: &mut ComponentFixture, frames: &[Vec<u8>]) -> RereadRequest {
    match expect_request(fixture.process_change(&frames.concat())) {
        IoRequest::Reread(request) => request,
        other => panic!("expected a reread, got {other:?}"),
    }
}

#[test]
fn one_reread_serves_the_buffered_frames_and_no_later_one() {
    let (mut fixture, frames) = build_updates(&["1", "2", "1"]);
    let request = expect_reread(&mut fixture, &frames);
    assert_eq!(request.keys, [[b"1"], [b"2"]]);
    assert_eq!((&request.columns[..], &request.required_xids[..]), (&[1][..], &[7][..]));

    fixture.toast.supply_rereads(request, vec![Some(vec![Some(b"reread".to_vec())]), None], &build_snapshot(8));
    frames.iter().for_each(|frame| fixture.process_change(frame).unwrap());
    let counters = fixture.writer.get_counters_mut(0);
    assert_eq!((counters.reread_count, counters.missing_count), (2, 1));
    assert_eq!(expect_reread(&mut fixture, &frames[..1]).keys, [[b"1"]]);
}

#[test]
fn reread_is_discarded_with_its_route() {
    let (mut fixture, frames) = build_updates(&["1"]);
    let request = expect_reread(&mut fixture, &frames);
    fixture.toast.supply_rereads(request, vec![Some(vec![None])], &build_snapshot(8));
    fixture.relations.invalidate_routes();
    assert_eq!(expect_reread(&mut fixture, &frames).keys, [[b"1"]]);
}

#[test]
fn reread_must_see_the_buffered_transactions_that_it_serves() {
    let (mut fixture, mut frames) = build_updates(&["1", "2"]);
    frames.insert(1, build_message_frame(&[b"B", &[0; 16], &9u32.to_be_bytes()]));
    let request = expect_reread(&mut fixture, &frames);
    assert_eq!((request.keys.len(), request.required_xids), (2, vec![7, 9]));
}
