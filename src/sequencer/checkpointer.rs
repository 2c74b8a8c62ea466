//! Builds the state records that end a Kafka transaction, from the components' state at that moment.
//!
//! A table's record and its progress are stored only when they have changed. The checkpoint record comes last.

use super::io_request::PollResult;
use super::record_writer::{RecordWriter, TableCounters};
use super::request_tracker::RequestTracker;
use super::stream::{RelationCache, StreamDecoder};
use super::table_set::TableSet;
use crate::error::log_error;
use crate::model::checkpoint::{Checkpoint, RegistryFingerprint};
use crate::model::control_request::ControlRequest;
use crate::model::inactive_reason::InactiveReason;
use crate::model::lsn::Lsn;
use crate::model::pipeline_state::{PipelineState, StateRecord};
use crate::model::row::TableName;
use crate::model::table_progress::TableProgress;
use crate::model::tail::TailBounds;
use crate::model::time::discard_time_after_poll;

/// What becomes true once the Kafka transaction is committed.
#[derive(Debug)]
pub struct PendingCommit {
    /// May be confirmed to the server.
    pub lsn: Lsn,
    pub completed_offset: i64,
    /// `completed_offset` is higher than in the previous commit.
    pub has_completed_request: bool,
    pub complete_to_micros: i64,
    pub table_counters: Vec<(TableName, TableCounters)>,
}

pub(super) struct Checkpointer {
    /// The last checkpoint, except for the fields that this component updates itself.
    checkpoint: Checkpoint,
    /// As it was built, if it has tail bounds. Otherwise the session's first.
    last_checkpoint: Checkpoint,
    has_unsaved_fields: bool,
    /// A poll has brought a changed catalog, or a request that can change a table.
    has_unsaved_poll: bool,
    /// Indexed by `TableId`: what the state topic has under the table's current name.
    saved_progress: Vec<Option<TableProgress>>,
    /// A flush LSN that the stream has yet to reach, and the server time at which it was read.
    lag_probe: Option<(Lsn, i64)>,
}

impl Checkpointer {
    pub fn new(checkpoint: Checkpoint, state: &PipelineState) -> Self {
        let saved_progress = state.tables.keys().map(|name| state.table_progress.get(name).cloned()).collect();
        Self {
            last_checkpoint: checkpoint.clone(),
            checkpoint,
            has_unsaved_fields: false,
            has_unsaved_poll: false,
            saved_progress,
            lag_probe: None,
        }
    }

    pub fn get_checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// False until the pipeline's first slot is created.
    pub fn has_slot(&self) -> bool {
        self.checkpoint.lsn.is_some()
    }

    /// A new slot starts at `lsn`.
    pub fn set_start_lsn(&mut self, lsn: Lsn) {
        self.checkpoint.lsn = Some(lsn);
        self.checkpoint.takeover.iter_mut().for_each(|takeover| takeover.last_sent_lsn = None);
        if let Some(tail) = &mut self.checkpoint.stream_tail {
            (tail.last_commit, tail.idle_from_lsn) = (None, lsn);
        }
    }

    pub fn get_last_checkpoint(&self) -> &Checkpoint {
        &self.last_checkpoint
    }

    /// For the checkpoint that is built next.
    pub fn set_tail_bounds(&mut self, bounds: Option<TailBounds>) {
        self.checkpoint.tail_bounds = bounds;
    }

    pub fn has_registry_fingerprint(&self) -> bool {
        self.checkpoint.registry_fingerprint.is_some()
    }

    pub fn set_registry_fingerprint(&mut self, fingerprint: RegistryFingerprint) {
        self.checkpoint.registry_fingerprint = Some(fingerprint);
    }

    pub fn set_unpublished_roots(&mut self, roots: &[TableName]) {
        for root in roots.iter().filter(|root| !self.checkpoint.unpublished_roots.contains(root)) {
            if let Some(error) = InactiveReason::Unpublished.build_delivery_error(root) {
                log_error!(warn, error, event = "table_undelivered", "table is not being delivered");
            }
        }
        self.has_unsaved_fields |= self.checkpoint.unpublished_roots != roots;
        self.checkpoint.unpublished_roots = roots.to_vec();
    }

    /// Every commit up to `server_time` has been sequenced.
    #[inline]
    pub fn advance_complete_to(&mut self, server_time: i64) {
        self.checkpoint.complete_to_micros = self.checkpoint.complete_to_micros.max(server_time);
    }

    pub fn record_poll(&mut self, poll: &PollResult) {
        self.has_unsaved_poll |=
            poll.catalog.is_some() || poll.requests.iter().any(|(_, request)| *request != ControlRequest::Wait);
        self.add_lag_probe(poll.flush_lsn, poll.server_time);
    }

    /// A poll has read `flush_lsn` at `server_time`.
    pub fn add_lag_probe(&mut self, flush_lsn: Lsn, server_time: i64) {
        // Stored state can have a commit time from the future, and the server's clock can be set back.
        self.checkpoint.complete_to_micros = discard_time_after_poll(self.checkpoint.complete_to_micros, server_time);
        self.lag_probe.get_or_insert((flush_lsn, server_time));
    }

    pub fn resolve_lag_probe(&mut self, stream_lsn: Lsn) {
        if let Some((_, server_time)) = self.lag_probe.take_if(|(flush_lsn, _)| *flush_lsn <= stream_lsn) {
            self.advance_complete_to(server_time);
        }
    }

    /// Also returns whether the stream has reached the flush LSN of the latest poll.
    pub fn get_complete_to(&self) -> (i64, bool) {
        (self.checkpoint.complete_to_micros, self.lag_probe.is_none())
    }

    pub fn has_unsaved_fields(&self) -> bool {
        self.has_unsaved_fields
    }

    pub fn has_unsaved_poll(&self) -> bool {
        self.has_unsaved_poll
    }

    /// Returns the records of the tables to which rows have added a field or a tenant's topic. Their progress may cover
    /// rows that are not acknowledged, so it is left to the next checkpoint.
    pub fn take_extended_tables(&mut self, tables: &mut TableSet) -> Vec<StateRecord> {
        let mut records = Vec::new();
        for id in tables.registry.take_changed_ids() {
            tables.lifecycle.mark_dirty(id);
            let (table, progress) = (tables.registry.get_table(id), tables.lifecycle.get_progress(id));
            records.push(StateRecord::Table(table.record.clone()));
            // A new tenant's topic had records, which no session would notice once the topic is recorded.
            if let Some(Some(saved)) = self.saved_progress.get_mut(id)
                && progress.needs_sweep
                && !saved.needs_sweep
            {
                (saved.needs_sweep, saved.topic_has_records) = (true, true);
                saved.retention = progress.retention.clone();
                records.push(StateRecord::TableProgress(table.get_name().clone(), saved.clone()));
            }
        }
        records
    }

    pub fn build_checkpoint(
        &mut self,
        tables: &mut TableSet,
        writer: &mut RecordWriter,
        requests: &mut RequestTracker,
        decoder: &mut StreamDecoder,
        relations: &RelationCache,
    ) -> (PendingCommit, Vec<StateRecord>) {
        let (lsn, previous_completed_offset) = (decoder.get_lsn(), self.checkpoint.completed_offset);
        let changes = tables.registry.take_changes();
        changes.changed_ids.iter().for_each(|&id| tables.lifecycle.mark_dirty(id));
        self.saved_progress.resize(tables.registry.get_tables().len(), None);

        let (mut state_records, mut table_counters) = (Vec::new(), Vec::new());
        for (id, previous_name) in changes.previous_names {
            self.saved_progress[id] = None;
            state_records.push(StateRecord::TableRemoved(previous_name));
        }
        for id in tables.lifecycle.take_dirty_tables(lsn) {
            let (table, progress) = (tables.registry.get_table(id), tables.lifecycle.get_progress(id));
            if changes.changed_ids.contains(&id) {
                state_records.push(StateRecord::Table(table.record.clone()));
            }
            if self.saved_progress[id].as_ref() != Some(progress) {
                self.saved_progress[id] = Some(progress.clone());
                state_records.push(StateRecord::TableProgress(table.get_name().clone(), progress.clone()));
            }
            table_counters.extend(writer.take_counters(id).map(|counters| (table.get_name().clone(), counters)));
        }
        state_records.extend(writer.get_event_queue_mut().take_unsaved_topics().map(StateRecord::EventTopics));
        if changes.has_changed_excluded_tables {
            state_records.push(StateRecord::ExcludedTables(tables.registry.get_excluded_tables().to_vec()));
        }
        if changes.has_changed_held_tables {
            state_records.push(StateRecord::HeldTables(tables.registry.get_held_tables().to_vec()));
        }

        let checkpoint = &mut self.checkpoint;
        requests.update_checkpoint(checkpoint, writer.get_pending_record_count() > 0);
        writer.update_checkpoint(checkpoint);
        decoder.update_checkpoint(checkpoint, relations);
        tables.lifecycle.update_checkpoint(checkpoint);
        checkpoint.paused_new_tables = tables.paused_new_tables.iter().cloned().collect();
        if let Some(takeover) = &mut checkpoint.takeover {
            takeover.last_sent_lsn.take_if(|last_sent_lsn| *last_sent_lsn < lsn);
        }
        (self.has_unsaved_fields, self.has_unsaved_poll) = (false, false);
        if checkpoint.tail_bounds.is_some() {
            self.last_checkpoint.clone_from(checkpoint);
        }
        state_records.push(StateRecord::Checkpoint(checkpoint.clone()));
        let commit = PendingCommit {
            lsn,
            completed_offset: checkpoint.completed_offset,
            has_completed_request: checkpoint.completed_offset > previous_completed_offset,
            complete_to_micros: checkpoint.complete_to_micros,
            table_counters,
        };
        (commit, state_records)
    }
}
