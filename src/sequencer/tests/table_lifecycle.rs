use super::fixture::{ComponentFixture, FIRST_OID, build_context, build_definition, build_state};
use crate::model::definition::TableDefinition;
use crate::model::lsn::Lsn;
use crate::model::retention::Retention;
use crate::model::table_phase::{LoadCursor, TablePhase};
use crate::sequencer::SequencerContext;
use crate::sequencer::table_lifecycle::PhaseChange;
use crate::sequencer::table_set::TableSet;

fn build_tables(server_version: u32) -> TableSet {
    let context = SequencerContext { server_version, ..build_context() };
    ComponentFixture::from_state(context, build_state((0..3).map(build_definition))).tables
}

#[test]
fn load_starts_after_the_stream_has_passed_its_first_writers() {
    let TableSet { registry, mut lifecycle, .. } = build_tables(18);
    lifecycle.request_repair(registry.get_table(0), "test");
    assert_eq!(lifecycle.take_phase_changes(), [PhaseChange { table_id: 0, phase: TablePhase::Pending }]);

    lifecycle.update_barriers(&registry, &[(FIRST_OID + 1, 6), (FIRST_OID, 7)], Lsn(10));
    lifecycle.start_ready_loads(&registry, Lsn(100), 500);
    assert_eq!(lifecycle.find_blocking_writer(), Some((0, 7)));
    lifecycle.update_barriers(&registry, &[(FIRST_OID, 8)], Lsn(200));
    lifecycle.start_ready_loads(&registry, Lsn(199), 501);
    assert!(!lifecycle.has_phase_changes() && !lifecycle.is_waiting_for_writers());

    lifecycle.start_ready_loads(&registry, Lsn(200), 502);
    let expected = TablePhase::Loading { cutoff_position: 502, cursor: LoadCursor::default() };
    assert_eq!(lifecycle.get_progress(0).phase, expected);
}

#[test]
fn postgres_13_waits_for_every_writer_and_for_the_reconnect() {
    let TableSet { registry, mut lifecycle, .. } = build_tables(13);
    lifecycle.request_repair(registry.get_table(0), "test");
    lifecycle.record_membership_change(Lsn(5));
    lifecycle.update_barriers(&registry, &[(FIRST_OID + 1, 6)], Lsn(10));
    assert_eq!(lifecycle.find_blocking_writer(), Some((0, 6)));
    lifecycle.update_barriers(&registry, &[], Lsn(10));
    lifecycle.start_ready_loads(&registry, Lsn(10), 500);
    assert_eq!(lifecycle.get_progress(0).phase, TablePhase::Pending);
    assert!(lifecycle.is_reconnect_due(Lsn(5)));
}

#[test]
fn sweeps_are_due_once_per_table_in_order_of_cutoff() {
    let TableSet { registry, mut lifecycle, .. } = build_tables(18);
    for (id, cutoff_position) in [(0, 10), (2, 20), (1, 30), (0, 40)] {
        lifecycle.apply_truncate(registry.get_table(id), cutoff_position, 0);
    }
    let due_sweeps = Vec::from_iter(lifecycle.iter_due_sweeps().map(|due| (due.table_id, due.cutoff_position)));
    assert_eq!(due_sweeps, [(2, 20), (1, 30), (0, 40)]);
}

#[test]
fn keyless_table_with_retained_rows_becomes_stale_instead_of_reloading() {
    let mut fixture = ComponentFixture::new(TableDefinition { key: Vec::new(), ..build_definition(0) });
    fixture.tables.lifecycle.get_progress_mut(0).retention = Retention::Archived;
    fixture.tables.request_repair(0, "test");
    let progress = fixture.get_progress();
    assert_eq!((&progress.phase, progress.stale_reason.as_deref()), (&TablePhase::Streaming, Some("test")));
}
