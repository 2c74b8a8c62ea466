//! Runs a table's `resync --where` requests, one after another, as loads that no sweep follows.
//!
//! They correct nothing, so they are no phase: no repair counts on them, and they end no staleness. One reads only
//! while its table is streaming. Any other phase suspends it, and it continues from its cursor after a new barrier.

use super::TableLifecycle;
use crate::error::{Error, log_error};
use crate::model::control_request::RowCondition;
use crate::model::row_resync::{RowResync, build_cancellation_error};
use crate::model::table_phase::{LoadCursor, TablePhase};
use crate::sequencer::table_registry::{RegisteredTable, TableId};
use crate::sequencer::writer_barrier::WriterBarrier;

impl TableLifecycle {
    pub fn queue_row_resync(&mut self, table: &RegisteredTable, request_offset: i64) {
        tracing::info!(event = "row_resync_scheduled", table = %table.get_name(), "the matching rows will be sent");
        let progress = self.get_progress_mut(table.id);
        progress.row_resync_error = None;
        progress.row_resyncs.push(RowResync { request_offset, cursor: LoadCursor::default(), started_at: None });
        if progress.row_resyncs.len() == 1 {
            self.schedule_row_resync(table.id);
        }
    }

    /// Does nothing unless the table has an unfinished resync for the request at `request_offset`.
    pub fn supply_row_condition(&mut self, id: TableId, request_offset: i64, condition: &RowCondition) {
        if self.get_progress(id).row_resyncs.iter().any(|resync| resync.request_offset == request_offset) {
            self.row_resyncs.conditions.insert(request_offset, condition.clone());
        }
    }

    /// The request offset and the condition of the resync that the table's chunks are for, if they are for one.
    pub fn get_row_condition(&self, id: TableId) -> Option<(i64, &RowCondition)> {
        let request_offset = self.get_progress(id).get_running_row_resync()?.request_offset;
        Some((request_offset, self.row_resyncs.conditions.get(&request_offset)?))
    }

    /// Call it whenever the table has entered a phase.
    pub(super) fn schedule_row_resync(&mut self, id: TableId) {
        let progress = self.get_progress(id);
        let (has_row_resync, is_streaming) =
            (!progress.row_resyncs.is_empty(), progress.phase == TablePhase::Streaming);
        if !has_row_resync {
            self.row_resyncs.table_ids.remove(&id);
            return;
        }
        self.row_resyncs.table_ids.insert(id);
        if is_streaming {
            self.barriers.insert(id, WriterBarrier::Unpolled);
        }
    }

    /// Discards the running resync's reads, and has it continue under the table's current definition.
    pub fn restart_row_resync(&mut self, table: &RegisteredTable) {
        if self.row_resyncs.table_ids.contains(&table.id) && self.get_progress(table.id).phase == TablePhase::Streaming
        {
            self.set_phase(table, TablePhase::Streaming);
        }
    }

    /// The table is streaming, and the stream has passed its barrier.
    pub(super) fn start_row_resync(&mut self, table: &RegisteredTable) {
        let definition = &table.record.definition;
        if definition.key.is_empty() {
            return self.cancel_row_resyncs(table, "the table no longer has a key");
        } else if self.get_row_condition(table.id).is_none() {
            let error = build_cancellation_error(table.get_name(), "the control topic no longer has its request");
            let request_offset = self.get_progress(table.id).row_resyncs[0].request_offset;
            return self.cancel_row_resync(table, request_offset, error);
        }
        self.barriers.remove(&table.id);
        self.incremental_load_ids.insert(table.id);
        let cursor = &mut self.get_progress_mut(table.id).row_resyncs[0].cursor;
        cursor.open_leaves.retain(|leaf| definition.get_leaf(leaf.oid).is_some());
        self.finish_load_if_complete(table, definition);
    }

    /// The running resync has read every leaf.
    pub(super) fn finish_row_resync(&mut self, table: &RegisteredTable) {
        let RowResync { request_offset, cursor, .. } = self.get_progress(table.id).row_resyncs[0].clone();
        let (name, row_count) = (table.get_name(), cursor.row_count);
        tracing::info!(event = "row_resync_finished", table = %name, row_count, "the matching rows were sent");
        self.remove_row_resyncs(table, |offset| offset == request_offset);
    }

    /// Does nothing if that request's resync has ended already.
    pub fn cancel_row_resync(&mut self, table: &RegisteredTable, request_offset: i64, error: Error) {
        if self.remove_row_resyncs(table, |offset| offset == request_offset) {
            self.record_row_resync_error(table.id, error);
        }
    }

    pub fn cancel_row_resyncs(&mut self, table: &RegisteredTable, reason: &str) {
        if self.remove_row_resyncs(table, |_| true) {
            self.record_row_resync_error(table.id, build_cancellation_error(table.get_name(), reason));
        }
    }

    /// Every row of the table will be sent, by a load or by the stream.
    pub(super) fn supersede_row_resyncs(&mut self, table: &RegisteredTable) {
        self.remove_row_resyncs(table, |_| true);
        self.get_progress_mut(table.id).row_resync_error = None;
    }

    pub fn record_row_resync_error(&mut self, id: TableId, error: Error) {
        log_error!(warn, error, event = "resync_cancelled", "cancelled a resync of matching rows");
        self.get_progress_mut(id).row_resync_error = Some(error);
    }

    /// `is_selected` takes a request offset. Returns whether any resync was removed.
    fn remove_row_resyncs(&mut self, table: &RegisteredTable, is_selected: impl Fn(i64) -> bool) -> bool {
        let resyncs = &mut self.entries[table.id].progress.row_resyncs;
        let previous_count = resyncs.len();
        for resync in resyncs.extract_if(.., |resync| is_selected(resync.request_offset)) {
            self.row_resyncs.conditions.remove(&resync.request_offset);
        }
        let has_removed = resyncs.len() < previous_count;
        if has_removed {
            self.mark_dirty(table.id);
            self.restart_row_resync(table);
            self.schedule_row_resync(table.id);
        }
        has_removed
    }
}
