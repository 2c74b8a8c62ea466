//! Owns the running differential repairs, and decides which of a comparison's results may be acted on.
//!
//! A repair outlasts changes of its table's partitions. What it could not read is left to a queued repair, and it
//! deletes nothing unless it has read every remaining leaf.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::row_sender::{FIRST_REQUEST_ID, LocatedRowRead, RowSender};
use crate::model::comparison::{ComparisonRequest, LeafSelection, RowLocation};
use crate::model::definition::{LeafTable, TableDefinition};
use crate::model::lsn::Lsn;
use crate::model::repair::{ComparisonScope, Repair, RepairCounters, RepairScope};
use crate::model::row::TableName;
use crate::model::snapshot::{Snapshot, SnapshotLsnCache};
use crate::model::table_read::{ChunkRequest, ChunkResult};
use crate::model::topic_read::SurplusKey;
use crate::sequencer::conflict_tracker::ConflictTracker;
use crate::sequencer::context::SequencerContext;
use crate::sequencer::io_request::StepError;
use crate::sequencer::load::write_chunk_rows;
use crate::sequencer::record_writer::{RecordWriter, WriteTime};
use crate::sequencer::request_tracker::RequestTracker;
use crate::sequencer::surplus_deletes::{DeleteBatch, MOVED_KEYS_REASON, OUTRANKED_ROWS_REASON};
use crate::sequencer::table_lifecycle::TableLifecycle;
use crate::sequencer::table_registry::TableId;
use crate::sequencer::table_set::TableSet;

const SKIPPED_CHANGES_REASON: &str = "changes were skipped during DDL, and a repair sends no row that its topic lacks";

/// What a comparison has found.
pub struct ComparisonOutcome {
    /// The leaves that it has read to their end, as they were then.
    pub scanned_leaves: Vec<LeafTable>,
    /// If updates are not published: the exported snapshot in which it has read the table, and the definition there.
    pub snapshot: Option<(String, Arc<TableDefinition>)>,
    pub compared_row_count: u64,
    pub differing_row_count: u64,
    pub surplus_key_count: u64,
    /// Whether a row's key was absent from the topics, and that was no difference.
    pub has_ignored_absent_keys: bool,
}

#[derive(Default)]
struct RunningRepair {
    cutoff_position: i64,
    is_whole_table: bool,
    is_cancelled: bool,
    /// It waits for the next catalog poll.
    is_postponed: bool,
    /// The leaves in its scope at the cutoff offsets that it has not read to their end.
    unscanned_leaf_oids: BTreeSet<u32>,
    /// It waits for the stream to reach this LSN.
    scan_end_lsn: Option<Lsn>,
    /// The topic scan may not include the records from this position on, so their keys are recorded.
    topic_scan_position: Option<i64>,
    /// Set once the comparison has ended.
    sender: Option<RowSender>,
    sends_deletes: bool,
    has_ignored_absent_keys: bool,
    /// Set once its rows are sent and it deletes keys.
    barrier_position: Option<i64>,
}

pub struct RepairScheduler {
    context: Arc<SequencerContext>,
    repairs: BTreeMap<TableId, RunningRepair>,
    next_request_id: u64,
    snapshot_lsns: SnapshotLsnCache,
}

fn get_counters_mut(lifecycle: &mut TableLifecycle, id: TableId) -> &mut RepairCounters {
    &mut lifecycle.get_progress_mut(id).repair.as_mut().expect("a running repair is stored").counters
}

fn get_scope(lifecycle: &TableLifecycle, id: TableId) -> &ComparisonScope {
    lifecycle.get_progress(id).get_comparison_scope().expect("a running repair is differential")
}

impl RepairScheduler {
    pub fn new(context: Arc<SequencerContext>) -> Self {
        let snapshot_lsns = SnapshotLsnCache::default();
        Self { context, repairs: BTreeMap::new(), next_request_id: FIRST_REQUEST_ID, snapshot_lsns }
    }

    fn get_repair(&self, id: TableId) -> Option<&RunningRepair> {
        self.repairs.get(&id).filter(|repair| !repair.is_cancelled)
    }

    fn get_repair_mut(&mut self, id: TableId) -> Option<&mut RunningRepair> {
        self.repairs.get_mut(&id).filter(|repair| !repair.is_cancelled)
    }

    fn iter_senders(&self) -> impl Iterator<Item = &RowSender> {
        self.repairs.values().filter_map(|repair| repair.sender.as_ref())
    }

    /// Starts the repair that has been due for longest, among the tables for which `can_start` holds.
    pub fn start_repair(
        &mut self,
        tables: &mut TableSet,
        (cutoff_position, now): (i64, i64),
        can_start: impl Fn(&TableName) -> bool,
    ) -> Option<(TableId, ComparisonRequest)> {
        let is_ready =
            |id: &TableId| !self.repairs.contains_key(id) && can_start(tables.registry.get_table(*id).get_name());
        let id = tables.lifecycle.iter_due_comparisons().find(is_ready)?;
        *get_counters_mut(&mut tables.lifecycle, id) = RepairCounters { started_at: Some(now), ..Default::default() };
        let (table, scope) = (tables.get_stored_table(id), get_scope(&tables.lifecycle, id));
        let attached_oids = scope.attached_leaves.iter().map(|leaf| leaf.oid).collect();
        let request = ComparisonRequest {
            record: table.record.clone(),
            scanned_leaves: scope.leaf_oids.clone().map_or(LeafSelection::All, LeafSelection::Only),
            backfilled_leaves: if scope.counts_absent_keys {
                LeafSelection::All
            } else {
                LeafSelection::Only(attached_oids)
            },
            counts_absent_keys: table.loads_rows,
            finds_surplus: table.can_sweep(),
            // An update that changes nothing is sent only while the repair lasts, and the scan may have missed its row.
            // And a topic that equals the table at the scan may differ from it at an earlier watermark.
            always_waits_for_stream: table.record.definition.delivery.skips_unchanged
                || self.context.config.watermarks.is_some(),
        };
        let is_whole_table = scope.leaf_oids.is_none();
        self.repairs.insert(id, RunningRepair { cutoff_position, is_whole_table, ..RunningRepair::default() });
        Some((id, request))
    }

    pub fn is_active(&self, id: TableId) -> bool {
        self.get_repair(id).is_some()
    }

    /// The table has entered another phase.
    pub fn cancel_repair(&mut self, id: TableId) {
        if let Some(repair) = self.repairs.get_mut(&id) {
            *repair = RunningRepair { is_cancelled: true, ..RunningRepair::default() };
        }
    }

    /// The comparison has read the cutoff offsets, so any current leaf may have records below them.
    pub fn start_table_scan(&mut self, tables: &TableSet, id: TableId) {
        let Some(repair) = self.get_repair_mut(id) else { return };
        let (definition, scope) = (tables.registry.get_definition(id), get_scope(&tables.lifecycle, id));
        let oids = scope.leaf_oids.clone().unwrap_or_else(|| definition.leaves.iter().map(|leaf| leaf.oid).collect());
        repair.unscanned_leaf_oids = oids.into_iter().collect();
    }

    pub fn postpone_repair(&mut self, id: TableId) {
        if let Some(repair) = self.get_repair_mut(id) {
            repair.is_postponed = true;
        }
    }

    pub fn is_postponed(&self, id: TableId) -> bool {
        self.get_repair(id).is_some_and(|repair| repair.is_postponed)
    }

    pub fn has_postponed_repairs(&self) -> bool {
        self.repairs.values().any(|repair| repair.is_postponed)
    }

    pub fn resume_postponed_repairs(&mut self) {
        self.repairs.values_mut().for_each(|repair| repair.is_postponed = false);
    }

    /// A read with the same `snapshot` then need not wait for later WAL than `insert_lsn`.
    pub fn record_snapshot(&mut self, snapshot: &Snapshot, insert_lsn: Lsn) -> Lsn {
        self.snapshot_lsns.get_end_lsn(snapshot, insert_lsn)
    }

    pub fn finish_table_scan(&mut self, id: TableId, snapshot: &Snapshot, insert_lsn: Lsn) {
        let end_lsn = self.record_snapshot(snapshot, insert_lsn);
        if let Some(repair) = self.get_repair_mut(id) {
            repair.scan_end_lsn = Some(end_lsn);
        }
    }

    /// Returns true, once, when the stream has passed the table scan. Streamed keys are recorded from then on.
    pub fn start_topic_scan(
        &mut self,
        conflicts: &mut ConflictTracker,
        id: TableId,
        (stream_lsn, next_position): (Lsn, i64),
    ) -> bool {
        let Some(repair) = self.get_repair_mut(id) else { return false };
        let is_passed = repair.scan_end_lsn.take_if(|lsn| *lsn <= stream_lsn).is_some();
        if is_passed {
            repair.topic_scan_position = Some(next_position);
            conflicts.start_recording_keys(id, next_position);
        }
        is_passed
    }

    pub fn is_waiting_for_stream(&self) -> bool {
        self.repairs.values().any(|repair| repair.scan_end_lsn.is_some())
            || self.iter_senders().any(RowSender::is_waiting_for_stream)
    }

    /// The position from which the table's streamed keys must stay recorded.
    pub fn get_recording_position(&self, id: TableId) -> Option<i64> {
        self.get_repair(id).and_then(|repair| repair.barrier_position.or(repair.topic_scan_position))
    }

    pub fn record_progress(&self, lifecycle: &mut TableLifecycle, id: TableId, row_count: u64, fraction: f64) {
        if self.get_repair(id).is_some_and(|repair| repair.sender.is_none()) {
            let counters = get_counters_mut(lifecycle, id);
            (counters.compared_row_count, counters.compared_permille) = (row_count, (fraction * 1000.0) as u32);
        }
    }

    /// Returns whether the surplus keys may be deleted.
    pub fn supply_outcome(&mut self, tables: &mut TableSet, id: TableId, outcome: ComparisonOutcome, now: i64) -> bool {
        let Some(repair) = self.repairs.get_mut(&id).filter(|repair| !repair.is_cancelled) else { return false };
        let table = tables.get_stored_table(id);
        outcome.scanned_leaves.iter().for_each(|leaf| _ = repair.unscanned_leaf_oids.remove(&leaf.oid));
        // If a removed leaf's rows must stay in the topic, the poll that showed its removal has forbidden sweeps.
        repair.unscanned_leaf_oids.retain(|&oid| table.record.definition.get_leaf(oid).is_some());
        repair.sends_deletes = repair.is_whole_table && repair.unscanned_leaf_oids.is_empty() && table.can_sweep();
        repair.has_ignored_absent_keys = outcome.has_ignored_absent_keys;
        repair.sender = Some(RowSender::new(&self.context, outcome.scanned_leaves, outcome.snapshot));

        let counters = get_counters_mut(&mut tables.lifecycle, id);
        let deleted_key_count = if repair.sends_deletes { outcome.surplus_key_count } else { 0 };
        (counters.compared_row_count, counters.compared_permille) = (outcome.compared_row_count, 1000);
        counters.differing_row_count = Some(outcome.differing_row_count + deleted_key_count);
        counters.sending_started_at = Some(now);
        repair.sends_deletes
    }

    pub fn supply_rows(&mut self, id: TableId, rows: Vec<RowLocation>) {
        if let Some(sender) = self.get_repair_mut(id).and_then(|repair| repair.sender.as_mut()) {
            sender.add_rows(rows);
        }
    }

    /// The number of supplied rows that no read has requested, and whether any read is outstanding.
    pub fn count_unread_rows(&self, id: TableId) -> (usize, bool) {
        let sender = self.get_repair(id).and_then(|repair| repair.sender.as_ref());
        sender.map_or((0, false), |sender| (sender.count_unread_rows(), sender.count_reads() > 0))
    }

    /// None if there is nothing to read, or `max_read_count` reads are outstanding.
    pub fn create_next_chunk_request(
        &mut self,
        tables: &TableSet,
        conflicts: &mut ConflictTracker,
        next_position: i64,
        max_read_count: usize,
    ) -> Option<ChunkRequest> {
        if self.iter_senders().map(RowSender::count_reads).sum::<usize>() >= max_read_count {
            return None;
        }
        // The repair with the fewest reads comes first, so that a large one does not delay the others.
        let mut repairs = Vec::from_iter(self.repairs.iter_mut().filter(|(_, repair)| !repair.is_postponed));
        repairs.sort_by_key(|(_, repair)| repair.sender.as_ref().map(RowSender::count_reads));
        let request = repairs.into_iter().find_map(|(&id, repair)| {
            let sender = repair.sender.as_mut()?;
            let request = sender.select_rows(self.next_request_id, &tables.registry.get_definition(id))?;
            conflicts.start_recording_keys(id, *repair.topic_scan_position.get_or_insert(next_position));
            sender.add_read(request.clone(), next_position);
            Some(request)
        })?;
        self.next_request_id += 1;
        Some(ChunkRequest { required_xids: conflicts.list_invisible_xids(), ..request })
    }

    pub fn is_read_outstanding(&self, request_id: u64) -> bool {
        self.iter_senders().any(|sender| sender.has_read(request_id))
    }

    pub fn supply_chunk(&mut self, conflicts: &mut ConflictTracker, request_id: u64, mut result: ChunkResult) {
        if let ChunkResult::Rows(chunk) = &mut result {
            chunk.insert_lsn = self.record_snapshot(&chunk.snapshot, chunk.insert_lsn);
            conflicts.remove_visible_xids(&chunk.snapshot);
        }
        let has_read = |sender: &RowSender| sender.has_read(request_id);
        if let Some(repair) = self.repairs.values_mut().find(|repair| repair.sender.as_ref().is_some_and(has_read)) {
            repair.is_postponed |=
                repair.sender.as_mut().is_some_and(|sender| !sender.supply_chunk(request_id, result));
        }
    }

    /// Writes at most one chunk, and returns whether there was one.
    pub fn write_due_chunk(
        &mut self,
        tables: &mut TableSet,
        writer: &mut RecordWriter,
        conflicts: &ConflictTracker,
        time: WriteTime,
    ) -> Result<bool, StepError> {
        for (&id, repair) in &mut self.repairs {
            let (Some(sender), Some(topic_scan_position)) = (&mut repair.sender, repair.topic_scan_position) else {
                continue;
            };
            let Some(LocatedRowRead { request, .. }) = sender.find_due_read(time.stream_lsn) else { continue };
            let encoder = writer.build_definition_encoder(&mut tables.registry, id, &request.definition)?;
            let Some(LocatedRowRead { request, request_position, chunk: Some(mut chunk) }) =
                sender.take_read(request.id)
            else {
                unreachable!("a due read has a chunk")
            };
            if !conflicts.is_complete_since(id, request_position) {
                sender.repeat_read(request);
                return Ok(true);
            }
            // A key that was streamed before the request is dropped too, as its row may have taken a freed TID.
            write_chunk_rows(tables, writer, conflicts, &encoder, &mut chunk.text, topic_scan_position, time)?;
            return Ok(true);
        }
        Ok(false)
    }

    /// Records streamed keys from `next_position` on. Every row must have been sent.
    pub fn set_barrier(&mut self, conflicts: &mut ConflictTracker, id: TableId, next_position: i64) {
        if let Some(repair) = self.get_repair_mut(id) {
            repair.barrier_position = Some(next_position);
            conflicts.start_recording_keys(id, next_position);
        }
    }

    /// As [`DeleteBatch::write_deletes`]. Also returns false if the repair was cancelled.
    pub fn write_deletes(
        &self,
        tables: &mut TableSet,
        writer: &mut RecordWriter,
        conflicts: &ConflictTracker,
        (id, topic_partition): (TableId, (usize, i32)),
        keys: &[SurplusKey],
        time: WriteTime,
    ) -> Result<bool, StepError> {
        let repair = self.get_repair(id).filter(|repair| repair.sends_deletes);
        let Some(barrier_position) = repair.and_then(|repair| repair.barrier_position) else { return Ok(false) };
        let batch = DeleteBatch { table_id: id, topic_partition, keys, barrier_position, truncated_at: None };
        let Some(written) = batch.write_deletes(tables, writer, conflicts, time)? else { return Ok(false) };
        // A consumer that ranks by position needs each row again, after the delete in its former partition.
        if written.has_moved_keys {
            let reload = Repair::new(MOVED_KEYS_REASON, RepairScope::EveryRow);
            tables.lifecycle.get_progress_mut(id).queue_repair(reload);
        }
        Ok(true)
    }

    /// The comparison has stopped early. Unless it was cancelled, the repair is due again.
    pub fn abort_repair(&mut self, id: TableId) {
        self.repairs.remove(&id);
    }

    /// The rows and the deletes are written.
    pub fn finish_repair(&mut self, tables: &mut TableSet, requests: &mut RequestTracker, id: TableId) {
        let Some(repair) = self.repairs.remove(&id).filter(|repair| !repair.is_cancelled) else { return };
        let (table, scope) = (tables.get_stored_table(id), get_scope(&tables.lifecycle, id).clone());
        let has_unsent_deletes = repair.is_whole_table && table.can_sweep() && !repair.unscanned_leaf_oids.is_empty();
        let mut unfinished_oids = repair.unscanned_leaf_oids;
        unfinished_oids.extend(repair.sender.into_iter().flat_map(|sender| sender.changed_leaf_oids));
        unfinished_oids.retain(|&oid| table.record.definition.get_leaf(oid).is_some());
        let can_outrank_rows = table.record.definition.can_outrank_rows();

        if scope.has_skipped_changes && repair.has_ignored_absent_keys {
            tables.lifecycle.mark_stale(tables.registry.get_table(id), SKIPPED_CHANGES_REASON);
        }
        let progress = tables.lifecycle.get_progress_mut(id);
        let Repair { cause, counters, .. } = progress.repair.clone().expect("a running repair is stored");
        // A tenant's topic with earlier records has appeared since the cutoff.
        let needs_sweep = std::mem::take(&mut progress.needs_sweep);
        let may_have_outranked_rows = can_outrank_rows && counters.deleted_key_count > 0;
        if may_have_outranked_rows {
            progress.queue_repair(Repair::from_cause(OUTRANKED_ROWS_REASON));
        }
        if needs_sweep || has_unsent_deletes || !unfinished_oids.is_empty() {
            let leaf_oids = (!needs_sweep && !has_unsent_deletes).then(|| Vec::from_iter(unfinished_oids));
            let remainder = Repair::new(&cause, RepairScope::Differences(ComparisonScope { leaf_oids, ..scope }));
            progress.queue_repair(remainder);
        } else {
            if !may_have_outranked_rows
                && progress.queued_repair.as_ref().is_none_or(|queued| queued.scope != RepairScope::EveryRow)
            {
                requests.record_finished_work(id, repair.cutoff_position);
            }
            if repair.is_whole_table {
                update_column_history(tables, id, repair.cutoff_position, repair.sends_deletes);
            }
        }
        let table = tables.registry.get_table(id);
        tracing::info!(
            event = "repair_finished",
            table = %table.get_name(),
            reason = cause,
            compared_row_count = counters.compared_row_count,
            sent_row_count = counters.sent_row_count,
            deleted_key_count = counters.deleted_key_count,
            "repair finished"
        );
        tables.lifecycle.finish_repair(table);
    }
}

/// A record that the repair found equal stays below the cutoff position, where the history may no longer describe it.
fn update_column_history(tables: &mut TableSet, id: TableId, cutoff_position: i64, has_only_current_rows: bool) {
    let record = &tables.registry.get_table(id).record;
    let history = record.column_history.to_compared(&record.definition, cutoff_position, has_only_current_rows);
    if history != record.column_history {
        tables.registry.update_record(id, |record| record.column_history = history);
    }
}
