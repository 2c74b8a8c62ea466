use super::fixture::{ComponentFixture, FIRST_POSITION, build_definition};
use crate::message::Op;
use crate::model::checkpoint::Checkpoint;
use crate::model::lsn::Lsn;
use crate::model::table_phase::TablePhase;
use crate::model::topic_read::SurplusKey;
use crate::sequencer::record_writer::WriteTime;
use crate::sequencer::request_tracker::RequestTracker;
use crate::sequencer::sweep_scheduler::SweepScheduler;
use crate::sequencer::table_set::TableSet;

/// The sweep of a TRUNCATE is running, and has its barrier.
fn start_sweep() -> (SweepScheduler, ComponentFixture) {
    let (mut sweeps, mut fixture) = (SweepScheduler::default(), ComponentFixture::new(build_definition(0)));
    truncate_table(&mut sweeps, &mut fixture.tables, 50);
    assert_eq!(sweeps.start_sweep(&fixture.tables, "p", |_| true).unwrap().cutoff_position, 50);
    sweeps.set_barrier(&mut fixture.conflicts, FIRST_POSITION);
    (sweeps, fixture)
}

fn truncate_table(sweeps: &mut SweepScheduler, tables: &mut TableSet, cutoff_position: i64) {
    tables.lifecycle.apply_truncate(tables.registry.get_table(0), cutoff_position, 0);
    tables.lifecycle.take_phase_changes().iter().for_each(|change| sweeps.apply_phase_change(change));
}

fn write_deletes(sweeps: &SweepScheduler, fixture: &mut ComponentFixture, partition: i32, keys: &[&str]) -> bool {
    let keys =
        Vec::from_iter(keys.iter().map(|key| SurplusKey { bytes: fixture.encode_key(key), column_values: Vec::new() }));
    let ComponentFixture { tables, writer, conflicts, .. } = fixture;
    sweeps
        .write_deletes(
            tables,
            writer,
            conflicts,
            (0, partition),
            &keys,
            WriteTime { stream_lsn: Lsn(0), now_micros: 0 },
        )
        .unwrap()
}

fn finish_sweep(sweeps: &mut SweepScheduler, fixture: &mut ComponentFixture) -> TablePhase {
    sweeps.finish_sweep(&mut fixture.tables, &mut RequestTracker::new(&Checkpoint::default()));
    fixture.get_progress().phase.clone()
}

#[test]
fn key_that_was_streamed_since_the_barrier_is_kept() {
    let (mut sweeps, mut fixture) = start_sweep();
    let streamed_key = fixture.encode_key("1");
    fixture.conflicts.record_key(0, (Default::default(), &streamed_key), FIRST_POSITION);
    assert!(write_deletes(&sweeps, &mut fixture, 0, &["1", "2"]));
    assert_eq!(fixture.count_events(Op::Delete), 1);
    assert_eq!(finish_sweep(&mut sweeps, &mut fixture), TablePhase::Streaming);
}

#[test]
fn overflow_requires_a_new_barrier() {
    let (mut sweeps, mut fixture) = start_sweep();
    (0..5).for_each(|index| {
        fixture.conflicts.record_key(0, (Default::default(), &[index]), FIRST_POSITION + i64::from(index))
    });
    assert!(!write_deletes(&sweeps, &mut fixture, 0, &["1"]));
    sweeps.set_barrier(&mut fixture.conflicts, FIRST_POSITION + 5);
    assert!(write_deletes(&sweeps, &mut fixture, 0, &["1"]));
}

#[test]
fn later_truncate_needs_another_sweep_and_a_repair_cancels_it() {
    let (mut sweeps, mut fixture) = start_sweep();
    truncate_table(&mut sweeps, &mut fixture.tables, 60);
    assert!(sweeps.is_active() && sweeps.start_sweep(&fixture.tables, "p", |_| true).is_none());
    finish_sweep(&mut sweeps, &mut fixture);
    assert_eq!(sweeps.start_sweep(&fixture.tables, "p", |_| true).unwrap().cutoff_position, 60);

    sweeps.set_barrier(&mut fixture.conflicts, FIRST_POSITION);
    fixture.tables.request_repair(0, "test");
    fixture.tables.lifecycle.take_phase_changes().iter().for_each(|change| sweeps.apply_phase_change(change));
    assert!(!sweeps.is_active() && !write_deletes(&sweeps, &mut fixture, 0, &["1"]));
}

#[test]
fn key_in_another_partition_causes_a_reload() {
    let (mut sweeps, mut fixture) = start_sweep();
    assert!(write_deletes(&sweeps, &mut fixture, 1, &["1"]));
    assert_eq!(finish_sweep(&mut sweeps, &mut fixture), TablePhase::Pending);
}
