use std::sync::Arc;

use super::fixture::{ComponentFixture, FIRST_POSITION, build_context, build_definition, build_state};
use crate::message::Op;
use crate::model::checkpoint::Checkpoint;
use crate::model::lsn::Lsn;
use crate::model::pipeline_state::{PipelineState, StateRecord};
use crate::sequencer::checkpointer::Checkpointer;
use crate::sequencer::request_tracker::RequestTracker;

/// Builds a checkpoint, and describes its state records.
fn list_state_records(checkpointer: &mut Checkpointer, fixture: &mut ComponentFixture) -> Vec<String> {
    let ComponentFixture { tables, writer, decoder, relations, .. } = fixture;
    let mut requests = RequestTracker::new(&Checkpoint::default());
    let (_, records) = checkpointer.build_checkpoint(tables, writer, &mut requests, decoder, relations);
    let descriptions = records.iter().map(|record| match record {
        StateRecord::Table(record) => format!("record {}", record.definition.name.table),
        StateRecord::TableProgress(name, _) => format!("progress {}", name.table),
        StateRecord::TableRemoved(name) => format!("removed {}", name.table),
        StateRecord::Checkpoint(checkpoint) => format!("checkpoint +{}", checkpoint.next_position - FIRST_POSITION),
        other => panic!("unexpected {other:?}"),
    });
    descriptions.collect()
}

#[test]
fn only_changed_state_is_stored() {
    let state = build_state((0..2).map(build_definition));
    let mut checkpointer = Checkpointer::new(Checkpoint::default(), &state);
    let fixture = &mut ComponentFixture::from_state(build_context(), state);
    // The first encoder adds the table's fields to its record.
    fixture.write_row(Op::Create, "1", "").unwrap();
    assert_eq!(list_state_records(&mut checkpointer, fixture), ["record t0", "checkpoint +1"]);

    fixture.write_row(Op::Create, "2", "").unwrap();
    fixture.tables.request_repair(1, "test");
    assert_eq!(list_state_records(&mut checkpointer, fixture), ["progress t1", "checkpoint +2"]);

    fixture.tables.registry.update_record(1, |record| Arc::make_mut(&mut record.definition).name.table = "new".into());
    let expected = ["removed t1", "record new", "progress new", "checkpoint +2"];
    assert_eq!(list_state_records(&mut checkpointer, fixture), expected);
}

#[test]
fn complete_to_follows_a_poll_once_the_stream_reaches_it() {
    let future_checkpoint = Checkpoint { complete_to_micros: i64::MAX, ..Checkpoint::default() };
    let mut checkpointer = Checkpointer::new(future_checkpoint, &PipelineState::default());
    checkpointer.add_lag_probe(Lsn(10), 500);
    checkpointer.add_lag_probe(Lsn(20), 600);
    checkpointer.resolve_lag_probe(Lsn(9));
    assert_eq!(checkpointer.get_complete_to(), (0, false));
    checkpointer.resolve_lag_probe(Lsn(10));
    assert_eq!(checkpointer.get_complete_to(), (500, true));
}
