//! Runs one sweep at a time, which deletes the keys that a load or a TRUNCATE has made obsolete.

use super::conflict_tracker::ConflictTracker;
use super::io_request::StepError;
use super::record_writer::{RecordWriter, WriteTime};
use super::request_tracker::RequestTracker;
use super::surplus_deletes::{DeleteBatch, MOVED_KEYS_REASON, OUTRANKED_ROWS_REASON};
use super::table_lifecycle::{DueSweep, PhaseChange};
use super::table_registry::TableId;
use super::table_set::TableSet;
use crate::model::repair::Repair;
use crate::model::row::TableName;
use crate::model::table_phase::TablePhase;
use crate::model::topic_read::{SurplusKey, SweepRequest};

struct RunningSweep {
    due_sweep: DueSweep,
    barrier_position: Option<i64>,
    is_cancelled: bool,
}

#[derive(Default)]
pub(super) struct SweepScheduler {
    running_sweep: Option<RunningSweep>,
}

impl SweepScheduler {
    /// None while a sweep is running, which bounds the memory for keys.
    pub fn start_sweep(
        &mut self,
        tables: &TableSet,
        pipeline: &str,
        can_start: impl Fn(&TableName) -> bool,
    ) -> Option<SweepRequest> {
        let mut due_sweeps = tables.lifecycle.iter_due_sweeps().take_while(|_| self.running_sweep.is_none());
        let due = due_sweeps.find(|due| can_start(tables.registry.get_table(due.table_id).get_name()))?;
        self.running_sweep = Some(RunningSweep { due_sweep: due, barrier_position: None, is_cancelled: false });
        let table = tables.get_stored_table(due.table_id);
        Some(SweepRequest {
            pipeline: pipeline.into(),
            table: table.record.definition.name.clone(),
            topics: table.record.topics.clone(),
            cutoff_position: due.cutoff_position,
            is_purge: table.progress.needs_purge,
            omits_tombstones: table.record.definition.delivery.omits_tombstones,
        })
    }

    pub fn is_active(&self) -> bool {
        self.running_sweep.as_ref().is_some_and(|sweep| !sweep.is_cancelled)
    }

    /// The sweep stays due.
    pub fn cancel_sweep(&mut self) {
        if let Some(sweep) = &mut self.running_sweep {
            sweep.is_cancelled = true;
        }
    }

    /// Records streamed keys from `next_position` on. Returns the table that is being swept.
    pub fn set_barrier(&mut self, conflicts: &mut ConflictTracker, next_position: i64) -> Option<TableId> {
        let sweep = self.running_sweep.as_mut()?;
        sweep.barrier_position = Some(next_position);
        conflicts.start_recording_keys(sweep.due_sweep.table_id, next_position);
        Some(sweep.due_sweep.table_id)
    }

    pub fn get_barrier_position(&self, id: TableId) -> Option<i64> {
        self.running_sweep.as_ref().filter(|sweep| sweep.due_sweep.table_id == id)?.barrier_position
    }

    /// A later TRUNCATE leaves a running sweep valid. Any other phase may write its keys again.
    pub fn apply_phase_change(&mut self, change: &PhaseChange) {
        if let Some(sweep) = self.running_sweep.as_mut().filter(|sweep| sweep.due_sweep.table_id == change.table_id) {
            sweep.is_cancelled |= !matches!(change.phase, TablePhase::Sweeping { .. });
        }
    }

    /// Deletes those of `keys` that were not streamed since the barrier. Returns false, and writes nothing, if the
    /// reader must catch up to a new barrier.
    pub fn write_deletes(
        &self,
        tables: &mut TableSet,
        writer: &mut RecordWriter,
        conflicts: &ConflictTracker,
        topic_partition: (usize, i32),
        keys: &[SurplusKey],
        time: WriteTime,
    ) -> Result<bool, StepError> {
        let Some(RunningSweep { due_sweep: due, barrier_position: Some(barrier_position), is_cancelled: false }) =
            self.running_sweep
        else {
            return Ok(false);
        };
        let DueSweep { table_id, truncated_at, .. } = due;
        let batch = DeleteBatch { table_id, topic_partition, keys, barrier_position, truncated_at };
        let Some(written) = batch.write_deletes(tables, writer, conflicts, time)? else { return Ok(false) };
        tables.lifecycle.get_progress_mut(table_id).needs_sweep |= written.has_moved_keys;
        Ok(true)
    }

    /// The reader has finished, or has stopped because the sweep was cancelled. Returns the sweep's table.
    pub fn finish_sweep(&mut self, tables: &mut TableSet, requests: &mut RequestTracker) -> Option<TableId> {
        let RunningSweep { due_sweep: due, is_cancelled, .. } = self.running_sweep.take()?;
        let (table, lifecycle) = (tables.registry.get_table(due.table_id), &mut tables.lifecycle);
        if is_cancelled {
            return Some(table.id);
        }
        if lifecycle.get_progress(table.id).needs_sweep {
            // A sweep that follows a load is part of it, so the permission for that load covers another.
            if due.truncated_at.is_none() || (table.reloads_automatically && table.loads_rows) {
                lifecycle.schedule_reload(table, MOVED_KEYS_REASON);
                return Some(table.id);
            }
            lifecycle.get_progress_mut(table.id).needs_sweep = false;
            lifecycle.mark_stale(table, MOVED_KEYS_REASON);
        }
        // An earlier session may have written this sweep's deletes, so their count here decides nothing. A row that
        // follows a TRUNCATE is in its key's earlier partition unless it can move.
        let (definition, follows_load) = (&table.record.definition, due.truncated_at.is_none());
        let needs_comparison = definition.can_outrank_rows() && (follows_load || definition.can_move_partitions());
        if needs_comparison && (follows_load || table.reloads_automatically) {
            lifecycle.get_progress_mut(table.id).queue_repair(Repair::from_cause(OUTRANKED_ROWS_REASON));
        } else {
            if needs_comparison {
                lifecycle.mark_stale(table, OUTRANKED_ROWS_REASON);
            }
            requests.record_finished_work(table.id, due.cutoff_position);
        }
        if let TablePhase::Sweeping { cutoff_position: latest_cutoff_position, .. } =
            lifecycle.get_progress(table.id).phase
            && latest_cutoff_position == due.cutoff_position
        {
            let progress = lifecycle.get_progress_mut(table.id);
            progress.has_misplaced_records &= !std::mem::take(&mut progress.needs_purge);
            lifecycle.finish_repair(table);
        }
        Some(table.id)
    }
}
