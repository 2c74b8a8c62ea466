use std::sync::Arc;

use super::fixture::{ComponentFixture, FIRST_OID, FIRST_POSITION, build_context, build_definition};
use crate::model::checkpoint::Checkpoint;
use crate::model::column_history::ColumnHistory;
use crate::model::comparison::{ComparisonRequest, LeafSelection};
use crate::model::control_request::ControlRequest;
use crate::model::definition::{LeafTable, TableDefinition};
use crate::model::lsn::Lsn;
use crate::model::repair::{ComparisonScope, Repair, RepairScope};
use crate::model::retention::Retention;
use crate::model::table_phase::TablePhase;
use crate::policy::{RepairReason, find_partition_scope};
use crate::sequencer::repair::{ComparisonOutcome, RepairScheduler};
use crate::sequencer::request_tracker::RequestTracker;
use crate::sequencer::table_set::TableSet;

const OBSERVED_LSN: Lsn = Lsn(50);

/// Its leaves have the OIDs `FIRST_OID + index`.
fn build_root(leaf_indexes: &[usize]) -> TableDefinition {
    let leaves = leaf_indexes.iter().flat_map(|&index| build_definition(index).leaves);
    let leaves = leaves.map(|leaf| LeafTable { is_fully_streamed: false, ..leaf }).collect();
    TableDefinition { is_partitioned: true, leaves, ..build_definition(0) }
}

struct RepairFixture {
    components: ComponentFixture,
    repairs: RepairScheduler,
    requests: RequestTracker,
}

impl RepairFixture {
    fn new(leaf_indexes: &[usize]) -> Self {
        let mut components = ComponentFixture::new(build_root(leaf_indexes));
        components.tables.lifecycle.get_progress_mut(0).topic_has_records = true;
        let repairs = RepairScheduler::new(Arc::new(build_context()));
        Self { components, repairs, requests: RequestTracker::new(&Checkpoint::default()) }
    }

    fn change_leaves(&mut self, new: TableDefinition) {
        let TableSet { registry, lifecycle, .. } = &mut self.components.tables;
        let (old, can_sweep) =
            (registry.get_definition(0), lifecycle.get_stored_table(registry.get_table(0)).can_sweep());
        let scope =
            find_partition_scope(RepairReason::PartitionAttached, (&old, &new), OBSERVED_LSN, can_sweep).unwrap();
        registry.update_record(0, |record| record.definition = Arc::new(new));
        lifecycle.queue_repair(registry.get_table(0), Repair::new("test", RepairScope::Differences(scope)));
    }

    fn pass_barrier(&mut self) {
        let TableSet { registry, lifecycle, .. } = &mut self.components.tables;
        lifecycle.update_barriers(registry, &[], OBSERVED_LSN);
        lifecycle.start_ready_loads(registry, OBSERVED_LSN, FIRST_POSITION);
    }

    fn start_comparison(&mut self) -> ComparisonRequest {
        self.pass_barrier();
        let tables = &mut self.components.tables;
        let (_, request) = self.repairs.start_repair(tables, (FIRST_POSITION, 0), |_| true).unwrap();
        self.repairs.start_table_scan(tables, 0);
        request
    }

    /// Returns whether the repair may delete keys.
    fn finish_comparison(&mut self, scanned_leaves: &[LeafTable], has_ignored_absent_keys: bool) -> bool {
        let outcome = ComparisonOutcome {
            scanned_leaves: scanned_leaves.to_vec(),
            snapshot: None,
            compared_row_count: 0,
            differing_row_count: 0,
            surplus_key_count: 0,
            has_ignored_absent_keys,
        };
        let sends_deletes = self.repairs.supply_outcome(&mut self.components.tables, 0, outcome, 0);
        self.repairs.finish_repair(&mut self.components.tables, &mut self.requests, 0);
        sends_deletes
    }

    fn get_scope(&self) -> &ComparisonScope {
        self.components.get_progress().get_comparison_scope().unwrap()
    }
}

#[test]
fn attached_leaf_is_read_alone_unless_it_was_written_before_its_poll() {
    for (commit_lsn, expected) in [(Lsn(50), LeafSelection::Only(vec![FIRST_OID + 1])), (Lsn(49), LeafSelection::All)] {
        let mut fixture = RepairFixture::new(&[0]);
        fixture.change_leaves(build_root(&[0, 1]));
        let TableSet { registry, lifecycle, .. } = &mut fixture.components.tables;
        lifecycle.record_leaf_change(registry.get_table(0), FIRST_OID + 1, commit_lsn);
        let request = fixture.start_comparison();
        assert_eq!(request.scanned_leaves, expected);
        assert_eq!(request.backfilled_leaves, LeafSelection::Only(vec![FIRST_OID + 1]));
    }
}

#[test]
fn rewritten_leaf_is_read_alone_only_if_no_key_is_deleted() {
    for (retention, expected) in [(Retention::Archived, Some(vec![FIRST_OID + 1])), (Retention::NoRetainedRows, None)] {
        let mut fixture = RepairFixture::new(&[0, 1]);
        fixture.components.tables.lifecycle.get_progress_mut(0).retention = retention;
        let mut rewritten = build_root(&[0, 1]);
        rewritten.leaves[1].filenode += 7;
        fixture.change_leaves(rewritten);
        assert_eq!(fixture.get_scope().leaf_oids, expected);
    }
}

#[test]
fn removed_leaf_does_not_prevent_deletes_but_an_unscanned_one_does() {
    for (scanned_indexes, expects_deletes) in [(&[0, 1][..], true), (&[0], false)] {
        let mut fixture = RepairFixture::new(&[0, 1, 2]);
        fixture.components.tables.request_repair(0, "test");
        fixture.start_comparison();
        fixture.change_leaves(build_root(&[0, 1, 3]));
        assert_eq!(fixture.finish_comparison(&build_root(scanned_indexes).leaves, false), expects_deletes);
        assert_eq!(
            (&fixture.components.get_progress().phase, &fixture.get_scope().leaf_oids),
            (&TablePhase::Pending, &None)
        );
    }
}

#[test]
fn request_waits_for_the_queued_repair_but_not_for_a_later_one() {
    let mut fixture = RepairFixture::new(&[0]);
    fixture.change_leaves(build_root(&[0, 1]));
    fixture.start_comparison();
    fixture.change_leaves(build_root(&[0, 1, 2]));
    fixture.requests.add_requests(&[(0, ControlRequest::Wait)], OBSERVED_LSN);
    for (leaf_indexes, is_complete) in [(&[0, 1, 2, 3][..], false), (&[0, 1, 2, 3, 4], true)] {
        fixture.requests.complete_requests(&fixture.components.tables.lifecycle, OBSERVED_LSN);
        fixture.change_leaves(build_root(leaf_indexes));
        fixture.finish_comparison(&build_root(leaf_indexes).leaves, false);
        fixture.start_comparison();
        fixture.requests.complete_requests(&fixture.components.tables.lifecycle, OBSERVED_LSN);
        assert_eq!(fixture.requests.has_unreported_completion(), is_complete);
    }
}

#[test]
fn ddl_during_a_resync_still_sends_every_row() {
    let mut fixture = RepairFixture::new(&[0]);
    let TableSet { registry, lifecycle, .. } = &mut fixture.components.tables;
    lifecycle.schedule_reload(registry.get_table(0), Repair::RESYNC_CAUSE);
    fixture.pass_barrier();
    fixture.change_leaves(build_root(&[0, 1]));
    assert!(matches!(fixture.components.get_progress().phase, TablePhase::Loading { .. }));
    fixture.components.tables.request_repair(0, "test");
    let progress = fixture.components.get_progress();
    assert_eq!(progress.repair, Some(Repair::new(Repair::RESYNC_CAUSE, RepairScope::EveryRow)));
    assert_eq!((&progress.phase, &progress.queued_repair), (&TablePhase::Pending, &None));
}

#[test]
fn skipped_change_leaves_the_table_stale_if_absent_keys_are_ignored() {
    for has_ignored_absent_keys in [false, true] {
        let mut fixture = RepairFixture::new(&[0]);
        fixture.components.tables.request_repair(0, "test");
        fixture.components.tables.lifecycle.record_skipped_change(0);
        fixture.start_comparison();
        fixture.finish_comparison(&build_root(&[0]).leaves, has_ignored_absent_keys);
        assert_eq!(fixture.components.get_progress().is_stale(), has_ignored_absent_keys);
    }
}

#[test]
fn equal_records_supply_values_unless_retained_ones_could_disclose_a_withheld_column() {
    let history = ColumnHistory { known_from_position: 10, entries: Vec::new() };
    let definition = TableDefinition { is_restricted: true, ..build_definition(0) };
    for has_only_current_rows in [false, true] {
        let compared = history.to_compared(&definition, 20, has_only_current_rows);
        assert_eq!(compared.resolve_name(&definition, &definition.columns[0].name, 5).is_some(), has_only_current_rows);
    }
}
