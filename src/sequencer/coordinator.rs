//! [`Sequencer`], which orders the calls of the components and holds no other state.
//!
//! After each step that can change a table's phase, `propagate_changes` updates the other components, also when the
//! step fails. So no component acts on work that is obsolete.

mod repairs;
mod tails;
mod watermarks;
mod write_ahead;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::catalog_update::CatalogUpdate;
use super::checkpointer::{Checkpointer, PendingCommit};
use super::conflict_tracker::ConflictTracker;
use super::context::SequencerContext;
use super::io_request::{IoRequest, PollResult, ProvisionedTopic, StepError, TopicRequest};
use super::load::{KeylessLoad, LoadScheduler, RowRepairs, check_chunk};
use super::partition_counts::adopt_partition_counts;
use super::pauses::{apply_pause_requests, repair_resumed_tables};
use super::record_writer::{RecordWriter, TransactionFrame, WriteTime};
use super::repair::{RepairScheduler, is_repair_read};
use super::request_tracker::RequestTracker;
use super::sent_records::{SentRecordFilter, StreamTrace};
use super::stream::{
    ChangeProcessor, ChangeReplayer, DeferredChanges, FragmentAssembler, RelationCache, ReplayStart, StreamDecoder,
    StreamEvent, TupleBuffers,
};
use super::sweep_scheduler::SweepScheduler;
use super::table_registrar::TableRegistrar;
use super::table_registry::TableId;
use super::table_requests::{apply_table_requests, supply_row_conditions};
use super::table_set::TableSet;
use super::tails::{PositionReservation, TailReplay};
use super::tenant_topics::{adopt_tenant_topic, handle_existing_records};
use super::toast_resolver::ToastResolver;
use super::watermarks::WatermarkTracker;
use crate::error::Error;
use crate::message::{LiveRecord, TableDecoders};
use crate::model::batch::Batch;
use crate::model::checkpoint::{Checkpoint, RegistryFingerprint};
use crate::model::control_request::RowCondition;
use crate::model::definition::TableDefinition;
use crate::model::lsn::Lsn;
use crate::model::pipeline_state::{PipelineState, StateRecord};
use crate::model::row::TableName;
use crate::model::snapshot::Snapshot;
use crate::model::table_phase::TablePhase;
use crate::model::table_progress::TableProgress;
use crate::model::table_read::{Chunk, ChunkRequest, ChunkResult, ExportedSnapshot, RereadRequest, RereadRow};
use crate::model::table_record::{TableRecord, TopicRecord};
use crate::model::topic_read::{LookupRequest, SurplusKey, SweepRequest};
use crate::postgres::codec::frame::FrameFragment;

/// Where [`Sequencer::process_frames`] stops.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FrameLimit {
    /// As soon as no transaction is open.
    TransactionBoundary,
    NextCommit,
    EndOfInput,
}

pub struct Sequencer {
    context: Arc<SequencerContext>,
    tables: TableSet,
    registrar: TableRegistrar,
    decoder: StreamDecoder,
    relations: RelationCache,
    fragments: FragmentAssembler,
    toast_resolver: ToastResolver,
    conflicts: ConflictTracker,
    loads: LoadScheduler,
    deferred: DeferredChanges,
    replayer: ChangeReplayer,
    row_repairs: RowRepairs,
    repairs: RepairScheduler,
    sweeps: SweepScheduler,
    requests: RequestTracker,
    writer: RecordWriter,
    checkpointer: Checkpointer,
    watermarks: WatermarkTracker,
    sent_records: Option<Box<SentRecordFilter>>,
    tail_replay: Option<Box<TailReplay>>,
    reservation: PositionReservation,
}

impl Sequencer {
    /// Resumes from `checkpoint`, at whose LSN the stream must start.
    pub fn new(context: SequencerContext, checkpoint: Checkpoint, mut state: PipelineState) -> Self {
        let sent_records = SentRecordFilter::from_state(&checkpoint, std::mem::take(&mut state.sent_ranges));
        let context = Arc::new(context);
        let checkpointer = Checkpointer::new(checkpoint.clone(), &state);
        let event_topics = std::mem::take(&mut state.event_topics);
        let tables = TableSet::new(&context, &checkpoint, state);
        Self {
            registrar: TableRegistrar::new(Arc::clone(&context)),
            decoder: StreamDecoder::new(&checkpoint),
            relations: RelationCache::default(),
            fragments: FragmentAssembler::default(),
            toast_resolver: ToastResolver::default(),
            conflicts: ConflictTracker::new(context.limits.max_streamed_keys),
            loads: LoadScheduler::new(Arc::clone(&context)),
            deferred: DeferredChanges::new(context.limits.max_deferred_bytes),
            replayer: ChangeReplayer::default(),
            row_repairs: RowRepairs::new(&tables, context.limits.max_skipped_key_bytes),
            repairs: RepairScheduler::new(Arc::clone(&context)),
            sweeps: SweepScheduler::default(),
            requests: RequestTracker::new(&checkpoint),
            writer: RecordWriter::new(Arc::clone(&context), &tables.registry, checkpoint.next_position)
                .with_stored_events(&checkpoint, event_topics),
            checkpointer,
            watermarks: WatermarkTracker::new(&context.pipeline, &tables),
            sent_records,
            tail_replay: None,
            reservation: PositionReservation::new(checkpoint.tail_bounds.as_ref()),
            tables,
            context,
        }
    }

    fn propagate_changes(&mut self) {
        if self.tables.registry.take_route_invalidation() {
            self.relations.invalidate_routes();
            self.replayer.invalidate_routes();
        }
        for change in self.tables.lifecycle.take_phase_changes() {
            self.loads.cancel_reads(change.table_id);
            self.row_repairs.cancel_read(change.table_id);
            if self.deferred.stop_deferral(change.table_id) {
                self.replayer = ChangeReplayer::default();
            }
            self.repairs.cancel_repair(change.table_id);
            self.sweeps.apply_phase_change(&change);
            if change.phase == TablePhase::Streaming {
                self.requests.record_finished_work(change.table_id, i64::MAX);
            }
            self.trim_streamed_keys(change.table_id);
        }
    }

    /// Keeps only the keys that an outstanding chunk, a repair or the running sweep has yet to check.
    fn trim_streamed_keys(&mut self, id: TableId) {
        let positions = [
            self.loads.get_oldest_request_position(id),
            self.row_repairs.get_request_position(id),
            self.repairs.get_recording_position(id),
            self.sweeps.get_barrier_position(id),
        ];
        self.conflicts.trim_keys(id, positions.into_iter().flatten().min());
    }

    // The stream.

    /// A new slot starts at `lsn`.
    pub fn set_start_lsn(&mut self, lsn: Lsn) {
        self.sent_records = None;
        self.restart_ordinals(lsn);
        self.decoder.set_start_lsn(lsn);
        self.checkpointer.set_start_lsn(lsn);
        self.tables.lifecycle.cancel_reconnect();
    }

    /// From now on, `take_trace` gives the cause of each record that the stream writes.
    pub fn start_tracing(&mut self) {
        self.sent_records = Some(SentRecordFilter::with_trace());
    }

    /// Covers the records since the last call.
    pub fn take_trace(&mut self) -> StreamTrace {
        self.sent_records.as_mut().map(|filter| filter.take_trace()).unwrap_or_default()
    }

    /// The slot was recreated, so the changes since the last checkpoint are lost.
    pub fn repair_after_gap(&mut self) {
        self.tables.registry.clear_backlog_history();
        self.tables.repair_all_tables("the slot was recreated");
        self.propagate_changes();
    }

    /// Takes frames off the front of `frames`. It leaves the rest at `limit`, on an error, when the batch is full, and
    /// while the stream is paused.
    pub fn process_frames(&mut self, frames: &mut &[u8], limit: FrameLimit, now: i64) -> Result<(), StepError> {
        let mut tuples = TupleBuffers::default();
        while !self.is_batch_full()
            && (self.is_in_transaction() || limit != FrameLimit::TransactionBoundary)
            && !self.is_stream_paused()
        {
            if self.is_replaying_tails() {
                self.advance_tail_replay(now);
            }
            let mut rest = *frames;
            let Some(event) = self.decoder.decode_frame(&mut rest, now)? else {
                *frames = rest;
                break;
            };
            let start_index = match &mut self.sent_records {
                Some(filter) => filter.begin_event(&event, self.decoder.is_in_transaction(), &mut self.writer),
                None => None,
            };
            let stamped_index = self.begin_stamped_event(&event);
            let result = self.process_event(event, &mut tuples, frames, now);
            if let Some(start_index) = start_index {
                self.sent_records.take_if(|filter| filter.end_event(result.is_ok(), &mut self.writer, start_index));
            }
            if let Some(start_index) = stamped_index {
                self.end_stamped_event(result.is_ok(), start_index);
            }
            if self.tables.lifecycle.has_phase_changes() {
                self.propagate_changes();
            }
            result?;
            *frames = rest;
            self.decoder.consume_frame();
            if limit == FrameLimit::NextCommit && !self.is_in_transaction() {
                break;
            }
        }
        Ok(())
    }

    /// `frame_bytes` holds the buffered frames, starting with that of `event`.
    #[inline]
    fn process_event<'a>(
        &mut self,
        event: StreamEvent<'a>,
        tuples: &mut TupleBuffers<'a>,
        frame_bytes: &[u8],
        now: i64,
    ) -> Result<(), StepError> {
        match event {
            StreamEvent::Change { change, lsn } => {
                self.borrow_change_processor().process_change(&change, lsn, tuples, frame_bytes)?;
            }
            StreamEvent::Begin { .. } if self.conflicts.is_xid_list_full() => return Err(IoRequest::PollCatalog.into()),
            StreamEvent::Begin { transaction, sent_at, lsn } => {
                self.decoder.begin_transaction(transaction, sent_at, now);
                self.writer.begin_transaction();
                self.conflicts.record_xid(transaction.xid);
                self.writer.write_transaction_begin(self.build_transaction_frame(lsn))?;
            }
            StreamEvent::Commit { commit_time } => {
                self.writer.write_transaction_end(self.build_transaction_frame(self.get_stream_lsn()))?;
                if let Some(commit_time) = commit_time.filter(|_| !self.deferred.has_changes()) {
                    self.checkpointer.advance_complete_to(commit_time);
                }
            }
            StreamEvent::Relation(relation) => {
                if let Some(load) = self.loads.get_keyless_load_mut() {
                    load.record_relation(&mut self.tables, relation.oid, self.decoder.get_transaction().commit_lsn);
                }
                self.relations.add_relation(relation);
            }
            StreamEvent::Truncate { relation_oids, lsn } => {
                self.borrow_change_processor().process_truncate(&relation_oids, lsn, now)?;
            }
            StreamEvent::Message { message, sent_at } => {
                if let Some(source) = self.decoder.begin_message(sent_at, now) {
                    self.writer.write_logical_message(&message, source)?;
                }
                self.decoder.finish_message(message.lsn);
            }
            StreamEvent::Fragment(fragment) => self.process_fragment(fragment, now)?,
            StreamEvent::PublicationMissing => self.tables.repair_all_tables("the publication was temporarily missing"),
            StreamEvent::Handled => {}
        }
        Ok(())
    }

    #[inline]
    fn build_transaction_frame(&self, lsn: Lsn) -> TransactionFrame {
        let transaction = self.decoder.get_transaction();
        TransactionFrame {
            xid: transaction.xid,
            commit_lsn: transaction.commit_lsn,
            commit_micros: transaction.commit_time,
            lsn,
        }
    }

    #[cold]
    fn process_fragment(&mut self, fragment: FrameFragment, now: i64) -> Result<(), StepError> {
        let mut fragments = std::mem::take(&mut self.fragments);
        let complete_frame = fragments.add_fragment(&mut self.borrow_change_processor(), fragment);
        self.fragments = fragments;
        let Some(frame) = complete_frame? else { return Ok(()) };
        let result = self.process_frames(&mut frame.as_bytes(), FrameLimit::EndOfInput, now);
        result.inspect_err(|_| self.fragments.restore_frame(frame))
    }

    #[inline]
    fn borrow_change_processor(&mut self) -> ChangeProcessor<'_> {
        let Self {
            context, decoder, relations, tables, writer, conflicts, toast_resolver, row_repairs, deferred, ..
        } = self;
        let replayed_oid = None;
        ChangeProcessor {
            context,
            decoder,
            relations,
            tables,
            writer,
            conflicts,
            toast_resolver,
            row_repairs,
            deferred,
            replayed_oid,
        }
    }

    /// `rows` is the result for the first keys of `request`, and at least one. Every commit that the read saw is before
    /// `end_lsn`.
    pub fn supply_rereads(
        &mut self,
        request: RereadRequest,
        rows: Vec<Option<RereadRow>>,
        snapshot: &Snapshot,
        end_lsn: Lsn,
    ) {
        if rows.contains(&None)
            && let Some(id) = self.tables.registry.find_id_by_name(&request.definition.name)
        {
            self.tables.lifecycle.get_progress_mut(id).missing_until_lsn = Some(end_lsn);
        }
        self.conflicts.remove_visible_xids(snapshot);
        self.expire_cached_reads();
        self.toast_resolver.supply_rereads(request, rows, snapshot);
    }

    /// The table is locked. Its updates are sent without a reread, and their rows again once it can be read.
    pub fn skip_rereads(&mut self, definition: Arc<TableDefinition>) {
        if let Some(id) = self.tables.registry.find_id_by_name(&definition.name) {
            self.row_repairs.mark_table_locked(id, definition);
        }
    }

    /// If so, `request` replaces a reread, and is not needed after `resume_rereads`.
    pub fn is_lookup_for_locked_table(&self, request: &LookupRequest) -> bool {
        request.needs_values && self.row_repairs.is_table_locked(request.table_id)
    }

    pub fn resume_rereads(&mut self, table_id: usize) {
        self.row_repairs.mark_table_unlocked(table_id);
    }

    /// `records` is the result for the first keys of `request`: at least one, and all unless it needs values. No record
    /// may have been written since the request.
    pub fn supply_lookups(&mut self, request: LookupRequest, records: Vec<Option<LiveRecord>>) {
        self.writer.get_lookups_mut().supply_records(request, records);
    }

    fn expire_cached_reads(&mut self) {
        self.toast_resolver.expire_before_frame(self.decoder.get_frame_number());
        self.writer.get_lookups_mut().expire_before_frame(self.decoder.get_frame_number());
    }

    /// Every transaction that ends at or before this has been processed.
    pub fn get_stream_lsn(&self) -> Lsn {
        self.decoder.get_lsn()
    }

    #[inline]
    pub fn is_in_transaction(&self) -> bool {
        self.decoder.is_in_transaction()
    }

    /// Whether `process_frames` takes no frame until a keyless load has advanced. This can be true inside a transaction.
    #[inline]
    pub fn is_stream_paused(&self) -> bool {
        self.loads.get_keyless_load().is_some_and(|load| self.is_stream_paused_for_load(load))
    }

    fn is_stream_paused_for_load(&self, load: &KeylessLoad) -> bool {
        let needs_reconnect = self.has_reached_reconnect_lsn()
            && self.is_reconnect_delayed_by(load)
            && !load.is_waiting_for_stream(self.get_stream_lsn());
        load.is_starting() || self.deferred.is_full() || needs_reconnect
    }

    /// How long after its commit the server sent the latest transaction.
    pub fn get_send_delay_micros(&self) -> i64 {
        self.decoder.get_send_delay_micros()
    }

    /// Whether the server has requested a status update since the last call.
    pub fn take_reply_request(&mut self) -> bool {
        self.decoder.take_reply_request()
    }

    /// Whether the stream must be reconnected here, to clear the cache of a walsender before PostgreSQL 16.
    pub fn is_reconnect_due(&self) -> bool {
        self.has_reached_reconnect_lsn()
            && self.loads.get_keyless_load().is_none_or(|load| !self.is_reconnect_delayed_by(load))
    }

    /// Before PostgreSQL 15 the temporary slot's walsender also sends the wrong partitions' changes, so it must not pass
    /// the reconnect LSN.
    fn is_reconnect_delayed_by(&self, load: &KeylessLoad) -> bool {
        self.context.server_version < 15 && load.is_table_partitioned() && self.deferred.get_replay_start().is_some()
    }

    /// The next frames are from a new connection, which starts at `get_stream_lsn`. Loads and repairs continue.
    pub fn finish_reconnect(&mut self) {
        self.tables.lifecycle.cancel_reconnect();
        (self.relations, self.fragments, self.toast_resolver) = Default::default();
        self.writer.get_lookups_mut().expire_before_frame(u64::MAX);
    }

    fn has_reached_reconnect_lsn(&self) -> bool {
        !self.is_in_transaction() && self.tables.lifecycle.is_reconnect_due(self.get_stream_lsn())
    }

    // Polls, and the work between transactions.

    pub fn apply_poll_result(&mut self, poll: &PollResult) -> Result<(), StepError> {
        let result = self.apply_catalog_and_requests(poll);
        self.propagate_changes();
        result?;
        self.requests.add_requests(&poll.requests, poll.insert_lsn);
        if let Some(snapshot) = &poll.catalog_snapshot {
            self.tables.registry.set_catalog_snapshot(snapshot.clone(), poll.insert_lsn);
            self.loads.resume_postponed_tables();
            self.repairs.resume_postponed_repairs();
            self.row_repairs.resume_postponed_tables();
        }
        if poll.snapshot.replay.is_some() {
            self.tables.lifecycle.update_standby_barriers(&poll.snapshot, poll.insert_lsn);
        } else if let Some(writers) = &poll.writers {
            self.tables.lifecycle.update_barriers(&self.tables.registry, writers, poll.insert_lsn);
        }
        self.tables.lifecycle.limit_reconnect_lsn(poll.insert_lsn);
        self.conflicts.remove_visible_xids(&poll.snapshot);
        self.loads.record_snapshot(&poll.snapshot, poll.insert_lsn);
        self.repairs.record_snapshot(&poll.snapshot, poll.insert_lsn);
        self.checkpointer.record_poll(poll);
        self.watermarks.record_poll(&mut self.tables, poll);
        Ok(())
    }

    fn apply_catalog_and_requests(&mut self, poll: &PollResult) -> Result<(), StepError> {
        let (requests, config) = (self.requests.list_new_requests(&poll.requests), &self.context.config);
        let resyncs = self.requests.list_new_resyncs(&poll.requests);
        apply_pause_requests(&mut self.tables, config, &requests, poll.catalog.as_ref())?;
        self.tables.check_resyncs(&resyncs)?;
        if let Some(catalog) = &poll.catalog {
            let update = CatalogUpdate {
                context: &self.context,
                tables: &mut self.tables,
                writer: &mut self.writer,
                catalog,
                resyncs: &resyncs,
                insert_lsn: poll.insert_lsn,
                stream_lsn: self.deferred.get_start_lsn().unwrap_or(self.decoder.get_lsn()),
                keyless_load: self.loads.get_keyless_load_mut(),
            };
            update.apply_transitions(&mut self.registrar, self.checkpointer.has_slot())?;
            self.checkpointer.set_unpublished_roots(&catalog.unpublished_roots);
        }
        repair_resumed_tables(&mut self.tables, config);
        resyncs.iter().for_each(|resync| self.tables.lifecycle.apply_resync(&self.tables.registry, resync));
        apply_table_requests(&mut self.tables, &requests);
        supply_row_conditions(&mut self.tables, &poll.requests);
        Ok(())
    }

    /// Does the work that is due between two source transactions, or while the stream is paused. Returns true if
    /// another call may do more.
    ///
    /// While `is_commit_urgent`, a Kafka transaction gets at most one large chunk.
    pub fn run_due_work(&mut self, is_commit_urgent: bool, now: i64) -> Result<bool, StepError> {
        let (stream_lsn, is_in_transaction) = (self.get_stream_lsn(), self.is_in_transaction());
        if is_in_transaction && !self.is_stream_paused() {
            return Ok(false);
        }
        if self.is_replaying_tails() {
            self.advance_tail_replay(now);
        }
        let time = WriteTime { stream_lsn, now_micros: now };
        if let Some(load) = self.loads.get_keyless_load_mut() {
            load.advance_stages(&mut self.tables, &mut self.writer, &mut self.deferred, time)?;
            self.propagate_changes();
        }
        if is_in_transaction {
            return self.write_due_rows(time);
        }
        if !self.deferred.has_changes() {
            self.checkpointer.resolve_lag_probe(stream_lsn);
        }
        self.writer.advance_position_to_time(now);
        if !self.is_replaying_tails() {
            self.writer.write_due_heartbeat(now)?;
        }
        self.expire_cached_reads();

        self.row_repairs.finish_tables(&mut self.tables);
        self.tables.lifecycle.start_ready_loads(&self.tables.registry, stream_lsn, self.writer.get_next_position());
        self.propagate_changes();
        self.loads.request_snapshot(&self.tables, &self.conflicts)?;

        let has_written = !self.must_yield_to_commit(is_commit_urgent) && self.write_due_rows(time)?;
        if !self.row_repairs.has_unfinished_rows() {
            self.requests.complete_requests(&self.tables.lifecycle, stream_lsn);
        }
        Ok(has_written)
    }

    /// No commit is due inside a source transaction.
    fn must_yield_to_commit(&self, is_commit_urgent: bool) -> bool {
        is_commit_urgent
            && !self.is_in_transaction()
            && self.get_pending_record_count() >= self.context.limits.max_urgent_commit_records
    }

    /// Writes at most one chunk, or one batch of deferred changes. Returns false if none is due.
    fn write_due_rows(&mut self, time: WriteTime) -> Result<bool, StepError> {
        let Self { tables, writer, conflicts, loads, row_repairs, .. } = self;
        if let Some(load) = loads.get_keyless_load_mut()
            && load.write_staged_chunk(tables, writer, conflicts, time)?
        {
            return Ok(true);
        }
        let mut loaded_id = row_repairs.write_due_chunk(tables, writer, conflicts, time)?;
        if loaded_id.is_none() {
            loaded_id = loads.write_due_chunk(tables, writer, conflicts, time)?;
        }
        let Some(id) = loaded_id else {
            if self.repairs.write_due_chunk(tables, writer, conflicts, time)? {
                return Ok(true);
            }
            let is_replaying = self.deferred.get_replayable_oid().is_some();
            return Ok(is_replaying
                && self.run_replayer(|replayer, processor| replayer.replay_buffer(processor, time.now_micros))?);
        };
        self.propagate_changes();
        self.trim_streamed_keys(id);
        Ok(true)
    }

    /// Whether some table is being loaded or swept, or waits to be.
    pub fn has_load_or_sweep(&self) -> bool {
        self.row_repairs.has_unfinished_rows()
            || self.tables.lifecycle.has_unfinished_loads()
            || self.tables.lifecycle.iter_due_sweeps().next().is_some()
    }

    /// Whether work waits for the stream to advance or for writers to finish, so that the server should be polled.
    pub fn is_waiting_for_server(&self) -> bool {
        self.tables.lifecycle.is_waiting_for_server()
            || self.loads.is_waiting_for_stream(self.get_stream_lsn())
            || self.row_repairs.is_waiting_for_stream()
            || self.requests.is_waiting_for_stream(self.get_stream_lsn())
            || self.repairs.is_waiting_for_stream()
            || self.has_postponed_reads()
    }

    /// Whether the next poll should list the writers.
    pub fn is_waiting_for_writers(&self) -> bool {
        self.tables.lifecycle.is_waiting_for_writers()
    }

    /// A table whose load is delayed, with a transaction that delays it.
    pub fn find_blocking_writer(&self) -> Option<(&TableName, u32)> {
        self.tables
            .lifecycle
            .find_blocking_writer()
            .map(|(id, xid)| (self.tables.registry.get_table(id).get_name(), xid))
    }

    // Loads.

    /// None if there is nothing to read, or `max_read_count` chunks are being read or wait for the stream.
    pub fn create_next_chunk_request(&mut self, max_read_count: usize) -> Option<ChunkRequest> {
        let position = self.writer.get_next_position();
        let Self { tables, conflicts, loads, row_repairs, repairs, .. } = self;
        // A repair precedes the loads, as it usually has few rows, but leaves them most of the readers.
        let max_repair_count =
            if tables.lifecycle.has_unfinished_full_loads() { max_read_count.div_ceil(4) } else { max_read_count };
        row_repairs
            .create_chunk_request(tables, conflicts, position)
            .or_else(|| repairs.create_next_chunk_request(tables, conflicts, position, max_repair_count))
            .or_else(|| loads.create_next_chunk_request(tables, conflicts, position, max_read_count))
    }

    /// The request offset and the unchecked condition, if the table's outstanding reads are for a `resync --where`.
    pub fn get_row_condition(&self, table: &TableName) -> Option<(i64, &RowCondition)> {
        self.tables.lifecycle.get_row_condition(self.tables.registry.find_id_by_name(table)?)
    }

    pub fn cancel_row_resync(&mut self, table: &TableName, request_offset: i64, error: Error) {
        if let Some(id) = self.tables.registry.find_id_by_name(table) {
            self.tables.lifecycle.cancel_row_resync(self.tables.registry.get_table(id), request_offset, error);
            self.propagate_changes();
        }
    }

    /// Whether the request's chunk is being read, or waits for the stream to pass its snapshot.
    pub fn is_read_outstanding(&self, request_id: u64) -> bool {
        self.loads.is_read_outstanding(request_id)
            || self.row_repairs.is_read_outstanding(request_id)
            || self.repairs.is_read_outstanding(request_id)
    }

    pub fn supply_chunk(&mut self, request_id: u64, result: ChunkResult) {
        if is_repair_read(request_id) {
            return self.repairs.supply_chunk(&mut self.conflicts, request_id, result);
        }
        let id = if self.row_repairs.is_read_outstanding(request_id) {
            Some(self.row_repairs.supply_chunk(result))
        } else {
            self.loads.supply_chunk(&mut self.tables, &mut self.conflicts, request_id, result)
        };
        if let Some(id) = id {
            self.propagate_changes();
            self.trim_streamed_keys(id);
        }
    }

    /// Returns the error that writing the rows of `chunk` would, without writing them.
    pub fn check_chunk(&mut self, definition: &TableDefinition, chunk: &Chunk) -> Result<(), StepError> {
        check_chunk(&mut self.tables, &mut self.writer, definition, chunk)
    }

    /// The table is not read until the next catalog poll.
    pub fn postpone_load(&mut self, table: &TableName) {
        self.tables.registry.find_id_by_name(table).inspect(|&id| self.loads.postpone_table(id));
    }

    /// Whether a read found its table changed or locked, and waits for the next catalog poll.
    pub fn has_postponed_reads(&self) -> bool {
        self.loads.has_postponed_tables()
            || self.row_repairs.has_postponed_tables()
            || self.repairs.has_postponed_repairs()
    }

    /// `empty_leaf_oids` is sorted, and lists leaves that have no page in the snapshot. No frame may have been
    /// processed since the request.
    pub fn supply_exported_snapshot(&mut self, exported: ExportedSnapshot, empty_leaf_oids: &[u32]) {
        self.conflicts.remove_visible_xids(&exported.snapshot);
        self.loads.supply_exported_snapshot(&mut self.tables, exported, empty_leaf_oids);
        self.propagate_changes();
    }

    /// While this is true, the exporting transaction must stay open.
    pub fn needs_exported_snapshot(&self) -> bool {
        self.loads.needs_exported_snapshot()
    }

    // Deferred changes.

    /// While this is set, the caller must stream a temporary copy of the slot from there.
    pub fn get_replay_start(&self) -> Option<&ReplayStart> {
        self.deferred.get_replay_start()
    }

    /// The temporary slot for the current `get_replay_start` exists, so the stream can continue.
    pub fn supply_replay_slot(&mut self) {
        self.deferred.supply_replay_slot();
    }

    /// As `process_frames`, for the temporary slot's frames. It takes none before the load has written its rows.
    pub fn process_replayed_frames(
        &mut self,
        frames: &mut &[u8],
        is_commit_urgent: bool,
        now: i64,
    ) -> Result<(), StepError> {
        if self.must_yield_to_commit(is_commit_urgent) {
            return Ok(());
        }
        self.run_replayer(|replayer, processor| replayer.replay_slot(processor, frames, now))
    }

    fn run_replayer<T>(&mut self, step: impl FnOnce(&mut ChangeReplayer, &mut ChangeProcessor) -> T) -> T {
        let mut replayer = std::mem::take(&mut self.replayer);
        let result = step(&mut replayer, &mut self.borrow_change_processor());
        self.replayer = replayer;
        self.propagate_changes();
        result
    }

    // Sweeps.

    /// None if no sweep is due, or one is running.
    pub fn start_next_sweep(&mut self, can_start: impl Fn(&TableName) -> bool) -> Option<SweepRequest> {
        let is_replaying_tails = self.is_replaying_tails();
        self.sweeps.start_sweep(&self.tables, &self.context.pipeline, |table| !is_replaying_tails && can_start(table))
    }

    /// False if the running sweep was cancelled, so that its reader should stop.
    pub fn is_sweep_active(&self) -> bool {
        self.sweeps.is_active()
    }

    /// Starts recording streamed keys. The reader may catch up once the records written so far are committed.
    pub fn set_sweep_barrier(&mut self) {
        let id = self.sweeps.set_barrier(&mut self.conflicts, self.writer.get_next_position());
        id.inspect(|&id| self.trim_streamed_keys(id));
    }

    /// `topic_partition` is an index into the request's topics, and a partition. Returns false if the reader must catch
    /// up to a new barrier first.
    pub fn write_sweep_deletes(
        &mut self,
        topic_partition: (usize, i32),
        keys: &[SurplusKey],
        now: i64,
    ) -> Result<bool, StepError> {
        let time = WriteTime { stream_lsn: self.get_stream_lsn(), now_micros: now };
        self.sweeps.write_deletes(&mut self.tables, &mut self.writer, &self.conflicts, topic_partition, keys, time)
    }

    /// The reader has failed, and the sweep stays due.
    pub fn abort_sweep(&mut self) {
        self.sweeps.cancel_sweep();
        self.finish_sweep();
    }

    /// The reader has finished, or has stopped because the sweep was cancelled.
    pub fn finish_sweep(&mut self) {
        if let Some(id) = self.sweeps.finish_sweep(&mut self.tables, &mut self.requests) {
            self.propagate_changes();
            self.trim_streamed_keys(id);
        }
    }

    // Topics and schemas.

    /// What must be created before the batch is handed to the producer. Each resource is returned once.
    pub fn take_pending_resources(&mut self) -> Option<IoRequest> {
        self.writer.get_router_mut().take_pending_resources()
    }

    /// Moves the queued event records to the batch, or returns what they lack. It must return None before the batch is
    /// handed to the producer.
    pub fn write_queued_events(&mut self) -> Result<Option<IoRequest>, Error> {
        let start_index = self.writer.get_batch_mut().len();
        let request = self.writer.write_queued_events()?;
        if let Some(filter) = &mut self.sent_records {
            filter.filter_records(&mut self.writer, start_index);
        }
        self.filter_replayed_records(start_index);
        Ok(request)
    }

    pub fn supply_event_topic(&mut self, topic: &str, partition_count: i32) {
        self.writer.get_event_queue_mut().supply_topic(topic, partition_count);
    }

    /// When a heartbeat is due, in Unix microseconds. None is written within a source transaction.
    pub fn get_heartbeat_time(&self) -> Option<i64> {
        self.writer.get_heartbeat_time().filter(|_| !self.is_in_transaction() && !self.is_replaying_tails())
    }

    /// Sends every row of the tables that have `load_at_start`, unless they are being loaded.
    pub fn reload_tables_at_start(&mut self) {
        self.tables.reload_tables_at_start(&self.context.config);
        self.propagate_changes();
    }

    pub fn supply_schema(&mut self, subject: &str, schema: &str, schema_id: u32) {
        self.writer.supply_schema_id(subject, schema, schema_id);
    }

    pub fn supply_deleted_topics(&mut self, topics: Vec<String>) {
        self.tail_replay.iter_mut().for_each(|replay| replay.discard_deleted_topics(&topics));
        self.watermarks.remove_topics(&topics);
        self.registrar.supply_deleted_topics(topics);
    }

    pub fn supply_topic(&mut self, request: TopicRequest, topic: ProvisionedTopic) {
        let is_tenant_topic = request.partition_count.is_some();
        if !is_tenant_topic {
            self.registrar.supply_topic(request.topic, topic);
        } else if let Some(id) =
            self.tables.registry.find_id_by_name(&request.definition.name).filter(|_| topic.has_records)
        {
            handle_existing_records(&mut self.tables, &self.writer, id, &request.topic);
            self.propagate_changes();
        }
    }

    /// Records Kafka's id of a topic that was just requested for `table`.
    pub fn set_topic_id(&mut self, table: &TableName, topic: &str, topic_id: String) {
        self.tables.registry.set_topic_id(table, topic, &topic_id);
        self.registrar.supply_topic_id(topic, topic_id);
    }

    pub fn adopt_tenant_topic(&mut self, table: &TableName, topic: TopicRecord) {
        let id = self.tables.registry.find_id_by_name(table).expect("`table` is from `list_tenant_tables`");
        adopt_tenant_topic(&mut self.tables, &mut self.writer, id, topic);
        self.propagate_changes();
    }

    pub fn iter_pending_purges(&self) -> impl Iterator<Item = &TableRecord> {
        self.tables.iter_stored_tables().filter(|table| table.has_pending_purge()).map(|table| table.record)
    }

    /// Each pending purge takes its topics' counts from `actual_counts`, which has every topic in Kafka.
    pub fn adopt_partition_counts(&mut self, actual_counts: &BTreeMap<String, i32>) -> Result<(), Error> {
        adopt_partition_counts(&mut self.tables, &self.writer, actual_counts)
    }

    /// Each topic and subject prefix with its table, including those that are being provisioned.
    pub fn iter_topic_owners(&self) -> impl Iterator<Item = (&str, &TableName)> {
        let tables = self.tables.registry.get_tables().iter().filter(|table| !table.record.left_publication);
        let recorded = tables.flat_map(|table| {
            let topics = table.record.topics.iter().map(|topic| &topic.name).chain([&table.record.subject_prefix]);
            topics.map(|topic| (topic.as_str(), table.get_name()))
        });
        recorded.chain(self.registrar.iter_assigned_topics())
    }

    /// Whether `--adopt-slot` has covered the topics whose records a pipeline of this name wrote.
    pub fn is_adopted(&self) -> bool {
        self.requests.is_adopted()
    }

    pub fn build_table_decoders(&self, table: &TableName) -> TableDecoders {
        let registry = &self.tables.registry;
        let record = registry.find_id_by_name(table).map(|id| &registry.get_table(id).record);
        record.map(|record| record.build_decoders(&self.context.pipeline)).unwrap_or_default()
    }

    pub fn list_recorded_topics(&self) -> HashSet<&str> {
        self.tables
            .iter_stored_tables()
            .flat_map(|table| &table.record.topics)
            .map(|topic| topic.name.as_str())
            .collect()
    }

    /// The published tables that have a topic for each tenant, each with its number of topics.
    pub fn list_tenant_tables(&self) -> impl Iterator<Item = (Arc<TableDefinition>, usize)> {
        let tables = self.tables.iter_stored_tables().filter(|table| table.progress.pause.is_none());
        let records = tables.map(|table| table.record);
        let records = records.filter(|record| !record.left_publication && record.definition.tenant_index.is_some());
        records.map(|record| (Arc::clone(&record.definition), record.topics.len()))
    }

    /// Each table that is published or should be.
    pub fn list_tables(&self) -> impl Iterator<Item = (&TableDefinition, &TableProgress)> {
        let tables = self
            .tables
            .iter_stored_tables()
            .filter(|table| !table.record.left_publication || table.progress.is_undelivered());
        tables.map(|table| (&*table.record.definition, table.progress))
    }

    /// Published tables that the config has yet to name.
    pub fn list_held_tables(&self) -> &[TableName] {
        self.tables.registry.get_held_tables()
    }

    /// Paused tables that have no record yet.
    pub fn iter_paused_new_tables(&self) -> impl Iterator<Item = &TableName> {
        self.tables.paused_new_tables.iter()
    }

    // Batches and checkpoints.

    /// The records so far, for the caller to hand to the producer.
    pub fn get_batch_mut(&mut self) -> &mut Batch {
        self.writer.get_batch_mut()
    }

    /// Whether the batch must be handed to the producer before `process_frames` takes another frame.
    #[inline]
    pub fn is_batch_full(&self) -> bool {
        self.writer.is_batch_full()
    }

    /// The number of records since the last checkpoint.
    pub fn get_pending_record_count(&self) -> u64 {
        self.writer.get_pending_record_count()
    }

    /// How many of the pending records were written since the open source transaction began.
    pub fn get_transaction_record_count(&self) -> u64 {
        if self.is_in_transaction() { self.writer.get_transaction_record_count() } else { 0 }
    }

    /// Whether a checkpoint would commit more than a new LSN.
    pub fn has_pending_changes(&self) -> bool {
        self.get_pending_record_count() > 0
            || self.tables.lifecycle.has_dirty_tables()
            || self.tables.registry.has_changes()
            || self.requests.has_unreported_completion()
            || self.checkpointer.has_unsaved_fields()
            || self.is_watermark_due()
    }

    /// Returns the state records that must commit in one Kafka transaction with the pending records.
    pub fn build_checkpoint(&mut self) -> (PendingCommit, Vec<StateRecord>) {
        self.checkpointer.set_tail_bounds(self.build_tail_bounds());
        let Self { tables, writer, requests, decoder, relations, checkpointer, .. } = self;
        let commit_and_records = checkpointer.build_checkpoint(tables, writer, requests, decoder, relations);
        self.offer_checkpoint_to_watermarks();
        commit_and_records
    }

    /// The server time up to which all commits are processed, and whether that is as of the latest poll.
    pub fn get_complete_to(&self) -> (i64, bool) {
        self.checkpointer.get_complete_to()
    }

    pub fn has_registry_fingerprint(&self) -> bool {
        self.checkpointer.has_registry_fingerprint()
    }

    pub fn set_registry_fingerprint(&mut self, fingerprint: RegistryFingerprint) {
        self.checkpointer.set_registry_fingerprint(fingerprint);
    }
}
