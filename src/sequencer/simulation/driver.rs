//! Replaces the runtime's event loop: takes steps of the application, PostgreSQL, the pipeline and Kafka in a random
//! order.
//!
//! Each run draws its own weight for every kind of step, so that some have a slow stream, some slow commits, and so on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;

use super::archive::check_archived_rows;
use super::catalog::{PIPELINE_NAME, build_config, read_catalog};
use super::comparer::SimulatedComparison;
use super::idempotent::{IDEMPOTENT_STEPS, SimulatedDelivery};
use super::kafka::{KafkaModel, ProducedRecord};
use super::reads::SimulatedReads;
use super::replay::SimulatedReplay;
use super::schema::SimulatedKey;
use super::server::{PostgresModel, SimulatedFilter, SimulatedTableOptions, to_table_index};
use super::sweeper::SimulatedSweep;
use super::table_requests::{TABLE_REQUEST_SEED_BIT, TABLE_REQUEST_STEPS, find_paused_table, resume_all_tables};
use super::wire::WalSender;
use super::{Mutation, RarePath, SimulationResult, ensure};
use crate::config::Config;
use crate::error::{Error, ErrorCode};
use crate::model::checkpoint::Checkpoint;
use crate::model::control_request::{ControlRequest, ResyncRequest};
use crate::model::delivery_mode::Epoch;
use crate::model::lsn::Lsn;
use crate::model::pipeline_state::PipelineState;
use crate::model::table_phase::TablePhase;
use crate::policy::ResolvedCatalog;
use crate::sequencer::{FrameLimit, Limits, PollResult, Sequencer, SequencerContext, StepError};
use crate::state::v1::serialize_record;

pub const HANG_MESSAGE: &str = "the last request did not complete";
const MAX_FAULT_PHASE_STEPS: usize = 300;
/// A run that needs more steps to complete its last request has hung.
const MAX_FINAL_STEPS: usize = 20_000;
/// Each change of key fails a few polls. A run with more has an error that its mend does not resolve.
const MAX_FAILED_POLLS: usize = 40;
/// While a commit is urgent, a Kafka transaction with this many records takes no further chunk.
const MAX_URGENT_COMMIT_RECORDS: u64 = 2;

pub type SimulationStep = fn(&mut SimulationDriver) -> SimulationResult;

/// The steps that a request needs in order to complete, each with its base weight.
const PROGRESS_STEPS: [(u32, SimulationStep); 14] = [
    (8, |driver| driver.apply_to_server(PostgresModel::end_transaction)),
    (8, |driver| driver.apply_to_server(PostgresModel::make_commit_visible)),
    (8, |driver| driver.apply_to_server(|server, _| server.flush_wal())),
    (16, SimulationDriver::step_stream),
    (8, SimulationDriver::step_replay),
    (16, SimulationDriver::run_due_work),
    (12, SimulationDriver::request_chunk),
    (12, SimulationDriver::read_chunk),
    (12, SimulationDriver::supply_chunk),
    (16, SimulationDriver::step_poller),
    (24, SimulationDriver::step_comparison),
    (16, SimulationDriver::step_sweep),
    (6, SimulationDriver::build_checkpoint),
    (8, SimulationDriver::commit_transaction),
];

const WRITE_STEP: (u32, SimulationStep) = (24, |driver| driver.apply_to_table(PostgresModel::write_row));

const FAULT_STEPS: [(u32, SimulationStep); 8] = [
    (2, |driver| driver.apply_to_table(PostgresModel::truncate_table)),
    (1, |driver| driver.apply_to_table(PostgresModel::change_filter)),
    (2, |driver| driver.apply_to_table(PostgresModel::vacuum_table)),
    (1, |driver| driver.apply_to_table(PostgresModel::rewrite_table)),
    (2, |driver| driver.send_request(ControlRequest::Wait)),
    (1, SimulationDriver::send_random_resync),
    (1, SimulationDriver::restart_pipeline),
    (1, SimulationDriver::crash_server),
];

/// Only runs with an odd seed take these, and only they have rules, tenants and fixed topics.
const EXTENDED_STEPS: [(u32, SimulationStep); 5] = [
    (2, |driver| driver.apply_to_table(PostgresModel::run_migration)),
    (3, |driver| driver.apply_to_table(PostgresModel::alter_column)),
    (1, |driver| driver.apply_to_table(PostgresModel::rename_table)),
    (1, |driver| driver.apply_to_table(PostgresModel::change_key)),
    (6, |driver| driver.apply_to_server(PostgresModel::emit_message)),
];

pub struct SimulationDriver {
    pub rng: Rng,
    pub server: PostgresModel,
    pub kafka: KafkaModel,
    pub sequencer: Sequencer,
    pub session: SimulatedSession,
    pub taken_paths: BTreeSet<RarePath>,
    /// The server has room for a temporary slot, and for a second replication connection.
    pub has_free_slot: bool,
    /// None in a run that is only transactional.
    pub delivery: Option<SimulatedDelivery>,
    config: Arc<Config>,
    pub mutation: Option<Mutation>,
    /// The control topic, with the time of each request.
    pub requests: Vec<(ControlRequest, u64)>,
    completed_request_count: usize,
    failed_poll_count: usize,
}

/// What a crash of the pipeline loses, besides the sequencer.
#[derive(Default)]
pub struct SimulatedSession {
    pub reads: SimulatedReads,
    pub replay: Option<SimulatedReplay>,
    pub comparisons: Vec<SimulatedComparison>,
    /// The batch has the chunk of a differential repair, and no other.
    pub has_written_repair_chunk: bool,
    pub sweep: Option<SimulatedSweep>,
    /// Each table's row filter in the last catalog that the sequencer applied.
    pub known_filters: Vec<SimulatedFilter>,
    /// By topic id.
    pub topic_names: BTreeMap<u32, String>,
    pub wal_sender: WalSender,
    unread_frames: Vec<u8>,
    /// A result that the sequencer has not received yet, with the row filters at the time of the poll.
    pending_poll: Option<(PollResult, Vec<SimulatedFilter>)>,
    last_catalog: ResolvedCatalog,
    next_request_offset: usize,
}

pub fn run_simulation(seed: u64, mutation: Option<Mutation>) -> SimulationResult<BTreeSet<RarePath>> {
    let (mut rng, is_extended) = (Rng::with_seed(seed), seed % 2 == 1);
    let mut server = PostgresModel::new([13, 15, 18, 18][rng.usize(..4)]);
    for table_index in 0..if rng.u8(..4) == 0 { 2 } else { 1 } {
        let key = if rng.u8(..3) > 0 { SimulatedKey::Id } else { SimulatedKey::None };
        let options = SimulatedTableOptions {
            is_partitioned: rng.u8(..4) == 0,
            is_archived: table_index == 0 && key == SimulatedKey::Id && rng.u8(..4) == 0,
            is_archive_unset: false,
            has_rules: is_extended && rng.bool(),
            has_tenants: is_extended && rng.u8(..3) == 0,
            has_partition_column: false,
            has_fixed_topic: is_extended && rng.bool(),
        };
        server.create_table(key, options.with_partition_column(seed), &mut rng);
    }

    let mut steps = Vec::new();
    let mut add_steps = |weighted_steps: &[(u32, SimulationStep)], factors: [u32; 4]| {
        for &(weight, step) in weighted_steps {
            steps.extend((0..weight * factors[rng.usize(..4)]).map(|_| step));
        }
    };
    add_steps(&PROGRESS_STEPS, [1, 4, 4, 8]);
    add_steps(&[WRITE_STEP], [1, 2, 4, 4]);
    add_steps(&FAULT_STEPS, [0, 0, 2, 4]);
    add_steps(if is_extended { &EXTENDED_STEPS } else { &[] }, [0, 0, 2, 4]);
    add_steps(if seed & TABLE_REQUEST_SEED_BIT != 0 { &TABLE_REQUEST_STEPS } else { &[] }, [0, 2, 4, 8]);
    let delivery = SimulatedDelivery::for_seed(seed);
    add_steps(if delivery.is_some() { &IDEMPOTENT_STEPS } else { &[] }, [1, 2, 4, 8]);

    let mut driver = SimulationDriver::with_delivery(server, rng, mutation, delivery)?;
    for _ in 0..driver.rng.usize(MAX_FAULT_PHASE_STEPS / 4..MAX_FAULT_PHASE_STEPS) {
        driver.server.time += 1;
        steps[driver.rng.usize(..steps.len())](&mut driver)?;
    }
    resume_all_tables(&mut driver)?;
    driver.run_to_completion()?;
    // A repair hides changes that were skipped, so only later writes show that a table is streamed again after DDL.
    if driver.server.tables.iter().any(|table| table.may_skip_changes) {
        (0..4).try_for_each(|_| driver.apply_to_table(PostgresModel::write_row))?;
        driver.run_to_completion()?;
    }
    Ok(driver.taken_paths)
}

fn build_sequencer(
    server: &PostgresModel,
    config: &Arc<Config>,
    checkpoint: Checkpoint,
    state: PipelineState,
    epoch: Option<Epoch>,
) -> Sequencer {
    let context = SequencerContext {
        pipeline: PIPELINE_NAME.into(),
        database: "db".into(),
        config: Arc::clone(config),
        mask_secrets: Default::default(),
        server_version: server.major_version,
        max_record_bytes: 1 << 20,
        epoch,
        limits: Limits {
            max_streamed_keys: 4,
            max_chunk_tid_count: 3,
            max_urgent_commit_records: MAX_URGENT_COMMIT_RECORDS,
            // About three changes.
            max_deferred_bytes: 700,
            max_skipped_key_bytes: 200,
            ..Limits::default()
        },
    };
    Sequencer::new(context, checkpoint, state)
}

impl SimulationDriver {
    /// Starts a new transactional pipeline, and commits its first checkpoint.
    pub fn new(server: PostgresModel, rng: Rng, mutation: Option<Mutation>) -> SimulationResult<Self> {
        Self::with_delivery(server, rng, mutation, None)
    }

    pub fn with_delivery(
        server: PostgresModel,
        mut rng: Rng,
        mutation: Option<Mutation>,
        delivery: Option<SimulatedDelivery>,
    ) -> SimulationResult<Self> {
        let (config, epoch) = (Arc::new(build_config(&server)), delivery.as_ref().and_then(|delivery| delivery.epoch));
        let mut kafka = KafkaModel::default();
        kafka.has_partition_columns = server.tables.iter().any(|table| table.options.has_partition_column);
        let mut driver = Self {
            sequencer: build_sequencer(&server, &config, Checkpoint::default(), PipelineState::default(), epoch),
            server,
            kafka,
            session: SimulatedSession::default(),
            taken_paths: BTreeSet::new(),
            has_free_slot: rng.u8(..4) > 0,
            requests: Vec::new(),
            completed_request_count: 0,
            failed_poll_count: 0,
            config,
            rng,
            mutation,
            delivery,
        };
        driver.kafka.partition_logs = driver.delivery.as_ref().map(|_| Default::default());
        driver.poll_and_apply_result(true)?;
        driver.sequencer.set_start_lsn(Lsn(driver.server.insert_lsn));
        driver.session.wal_sender = WalSender::new(driver.server.insert_lsn);
        driver.commit_all_records()?;
        Ok(driver)
    }

    /// Takes only progress steps until the pipeline has caught up with an idle server, and checks the topics.
    pub fn run_to_completion(&mut self) -> SimulationResult {
        self.run_until_requests_complete()?;
        self.check_final_topics()
    }

    pub fn run_until_requests_complete(&mut self) -> SimulationResult {
        self.send_request(ControlRequest::Wait)?;
        for _ in 0..MAX_FINAL_STEPS {
            self.take_progress_step()?;
            if self.completed_request_count < self.requests.len() {
                continue;
            } else if self.server.is_idle_since(self.requests.last().unwrap().1) {
                return Ok(());
            }
            self.send_request(ControlRequest::Wait)?;
        }
        Err(HANG_MESSAGE.into())
    }

    pub fn take_progress_step(&mut self) -> SimulationResult {
        self.server.time += 1;
        PROGRESS_STEPS[self.rng.usize(..PROGRESS_STEPS.len())].1(self)
    }

    fn check_final_topics(&self) -> SimulationResult {
        self.kafka.check_replay(&self.server, u64::MAX)?;
        for table_index in (0..self.server.tables.len()).filter(|&index| self.server.tables[index].options.is_archived)
        {
            let mut topics = self.kafka.iter_table_topics(&self.server, table_index);
            topics.try_for_each(|topic| check_archived_rows(topic, &self.server, table_index))?;
        }
        self.check_keyless_order()?;
        self.check_partition_logs()?;
        self.kafka.check_changes(&self.server)?;
        self.kafka.check_outbox(&self.server)
    }

    pub fn has_mutation(&self, mutation: Mutation) -> bool {
        self.mutation == Some(mutation)
    }

    pub fn apply_to_server(&mut self, action: fn(&mut PostgresModel, &mut Rng)) -> SimulationResult {
        action(&mut self.server, &mut self.rng);
        Ok(())
    }

    pub fn apply_to_table(&mut self, action: fn(&mut PostgresModel, usize, &mut Rng)) -> SimulationResult {
        let table_index = self.rng.usize(..self.server.tables.len());
        action(&mut self.server, table_index, &mut self.rng);
        Ok(())
    }

    pub fn send_request(&mut self, request: ControlRequest) -> SimulationResult {
        self.server.time += 1;
        self.requests.push((request, self.server.time));
        Ok(())
    }

    fn send_random_resync(&mut self) -> SimulationResult {
        let (table_index, purge) = (self.rng.usize(..self.server.tables.len()), self.rng.bool());
        self.send_resync(table_index, purge)
    }

    pub fn send_resync(&mut self, table_index: usize, purge: bool) -> SimulationResult {
        self.server.mark_table_modified(table_index);
        let name = self.server.tables[table_index].schema.name.clone();
        self.send_request(ControlRequest::Resync(ResyncRequest::new(Some(name), purge, Default::default())))
    }

    pub fn crash_server(&mut self) -> SimulationResult {
        self.server.crash_and_recover();
        self.restart_pipeline()
    }

    pub fn restart_pipeline(&mut self) -> SimulationResult {
        for _ in 0..self.rng.usize(..=self.kafka.in_flight.len()) {
            self.commit_transaction()?;
        }
        self.keep_uncommitted_prefixes()?;
        self.kafka.abort_transactions();
        let mut state = self.kafka.read_state();
        let mut checkpoint = state.checkpoint.take().unwrap();
        match (self.mutation, &mut checkpoint.partial_transaction) {
            (Some(Mutation::PartialTransactionForgotten), Some(partial)) => partial.change_counts.clear(),
            (Some(Mutation::OutboxOffsetForgotten), Some(partial)) => partial.message_count = 0,
            (Some(Mutation::SkippedRereadsForgotten), _) => {
                state.table_progress.values_mut().for_each(|progress| progress.has_skipped_rereads = false);
            }
            (Some(Mutation::LoadSnapshotForgotten), _) => {
                state.table_progress.values_mut().for_each(|progress| progress.load_snapshot = None);
            }
            _ => {}
        }
        // The last session may have deleted a topic for a purge that it did not commit.
        for topic in state.tables.values().flat_map(|record| &record.topics) {
            self.kafka.create_topic(&topic.name, Some(topic.partition_count));
        }
        self.session = SimulatedSession {
            wal_sender: WalSender::new(checkpoint.lsn.unwrap().0),
            next_request_offset: checkpoint.completed_offset as usize,
            ..SimulatedSession::default()
        };
        let tails = self.start_delivery(&mut checkpoint, &state);
        self.sequencer = build_sequencer(&self.server, &self.config, checkpoint, state, self.get_epoch());
        if let Some((bounds, tails)) = tails {
            self.sequencer.resume_behind_tails(bounds, tails);
        }
        self.poll_and_apply_result(true)
    }

    fn step_stream(&mut self) -> SimulationResult {
        // The load must end before the stream reaches its snapshot, which random steps seldom allow.
        if self.has_mutation(Mutation::LoadSnapshotForgotten) && self.sequencer.needs_exported_snapshot() {
            return Ok(());
        }
        let limits = [FrameLimit::TransactionBoundary, FrameLimit::NextCommit, FrameLimit::EndOfInput];
        let (limit, frame_count) = (limits[self.rng.usize(..4).min(2)], self.rng.usize(..8));
        self.process_frames(frame_count, limit)
    }

    /// Receives up to `frame_count` more frames first.
    pub fn process_frames(&mut self, frame_count: usize, limit: FrameLimit) -> SimulationResult {
        for _ in 0..frame_count {
            self.session.unread_frames.extend(self.session.wal_sender.take_frame(&self.server).unwrap_or_default());
        }
        let mut frames = &self.session.unread_frames[..];
        let result = self.sequencer.process_frames(&mut frames, limit, 0);
        self.session.unread_frames = frames.to_vec();
        self.finish_step(result)
    }

    /// Some mutations take effect only through a restart at a moment that random restarts seldom hit.
    fn is_restart_forced_by_mutation(&mut self) -> bool {
        let mut progresses = self.sequencer.list_tables().map(|(_, progress)| progress);
        match self.mutation {
            Some(Mutation::LoadSnapshotForgotten) => {
                !self.sequencer.has_load_or_sweep() && progresses.any(|progress| progress.load_snapshot.is_some())
            }
            Some(Mutation::SkippedRereadsForgotten) => progresses.any(|progress| progress.has_skipped_rereads),
            Some(Mutation::ResumedLoadIgnoresWriters) => {
                progresses.any(|progress| matches!(progress.phase, TablePhase::Loading { .. }))
                    && !self.server.list_writers().is_empty()
                    && self.rng.u8(..4) == 0
            }
            _ => false,
        }
    }

    pub fn run_due_work(&mut self) -> SimulationResult {
        if self.sequencer.is_reconnect_due() && self.has_free_slot {
            self.session.wal_sender = WalSender::new(self.sequencer.get_stream_lsn().0);
            self.session.unread_frames.clear();
            self.sequencer.finish_reconnect();
        } else if self.sequencer.is_reconnect_due() || self.is_restart_forced_by_mutation() {
            self.commit_all_records()?;
            return self.restart_pipeline();
        }
        let is_commit_urgent = !self.kafka.in_flight.is_empty() || self.rng.u8(..4) == 0;
        let must_defer_chunk = is_commit_urgent
            && !self.sequencer.is_in_transaction()
            && self.sequencer.get_pending_record_count() >= MAX_URGENT_COMMIT_RECORDS;
        let is_urgency_reported = is_commit_urgent && !self.has_mutation(Mutation::ChunkIgnoresUrgentCommit);
        let repair_read_count = self.count_repair_reads();
        let result = self.sequencer.run_due_work(is_urgency_reported, 0);
        self.session.has_written_repair_chunk = self.count_repair_reads() < repair_read_count;
        ensure!(!(must_defer_chunk && matches!(result, Ok(true))), "a chunk delayed an urgent commit");
        self.finish_step(result.map(drop))
    }

    fn step_poller(&mut self) -> SimulationResult {
        if self.session.pending_poll.is_some() {
            return self.apply_pending_poll();
        }
        // As in the runtime, only the catalog is polled periodically.
        let reads_catalog = self.rng.u8(..3) == 0;
        if reads_catalog || self.sequencer.is_waiting_for_server() {
            self.poll_server(reads_catalog);
        }
        Ok(())
    }

    pub fn poll_and_apply_result(&mut self, reads_catalog: bool) -> SimulationResult {
        self.apply_pending_poll()?;
        self.poll_server(reads_catalog);
        self.apply_pending_poll()
    }

    /// Reads either the catalog and the control topic, or the writers.
    fn poll_server(&mut self, reads_catalog: bool) {
        self.sequencer.start_watermark_poll();
        let snapshot = self.server.take_snapshot().to_snapshot();
        let mut result = PollResult {
            requests: Vec::new(),
            catalog: None,
            catalog_snapshot: reads_catalog.then(|| snapshot.clone()),
            writers: None,
            snapshot,
            insert_lsn: Lsn(self.server.insert_lsn),
            flush_lsn: Lsn(self.server.flush_lsn),
            server_time: 0,
        };
        if reads_catalog {
            let offset = std::mem::replace(&mut self.session.next_request_offset, self.requests.len());
            let requests = self.requests[offset..].iter().map(|(request, _)| request.clone());
            result.requests = (offset as i64..).zip(requests).collect();
            let mut catalog = read_catalog(&self.server, &self.config);
            if self.has_mutation(Mutation::RulesMatchColumnNames) {
                catalog.tables.values_mut().for_each(|definition| Arc::make_mut(definition).is_restricted = false);
            }
            let changes_pause = result.requests.iter().any(|(_, request)| request.get_pause_change().is_some());
            if changes_pause || catalog.tables != self.session.last_catalog.tables {
                (self.session.last_catalog, result.catalog) = (catalog.clone(), Some(catalog));
            }
        } else {
            let is_resumed = self.sequencer.list_tables().all(|(_, progress)| progress.phase != TablePhase::Pending);
            let mutation = if is_resumed { Mutation::ResumedLoadIgnoresWriters } else { Mutation::LoadIgnoresWriters };
            result.writers = Some(if self.has_mutation(mutation) { Vec::new() } else { self.server.list_writers() });
        }
        if self.has_mutation(if reads_catalog { Mutation::RequestAheadOfStream } else { Mutation::LoadAheadOfStream }) {
            result.insert_lsn = Lsn(0);
        }
        self.session.pending_poll = Some((result, self.server.tables.iter().map(|table| table.filter).collect()));
    }

    fn apply_pending_poll(&mut self) -> SimulationResult {
        let Some((result, filters)) = self.session.pending_poll.take() else { return Ok(()) };
        loop {
            match self.sequencer.apply_poll_result(&result) {
                Ok(()) => break,
                Err(StepError::Failed(error)) => return self.recover_from_key_change(&error, &result),
                request => self.finish_step(request)?,
            }
        }
        if result.catalog.is_some() {
            self.session.known_filters = filters;
        }
        self.store_required_checkpoint()
    }

    /// Acts as the operator and the supervisor. A change of key is the only cause for which a poll may fail.
    fn recover_from_key_change(&mut self, error: &Error, result: &PollResult) -> SimulationResult {
        let mut definitions = result.catalog.iter().flat_map(|catalog| catalog.tables.values());
        let definition = definitions.find(|definition| error.table.as_deref() == Some(&definition.name.to_string()));
        let definition = definition.ok_or(error.to_string())?;
        let table_index = to_table_index(definition.oid);
        ensure!(self.server.tables[table_index].schema.key_revision > 0, "the key has not changed: {error}");
        if error.code == ErrorCode::IncompatibleTableChange {
            self.taken_paths.insert(RarePath::BlockedByKeyChange);
            self.server.mark_table_modified(table_index);
            let purge = ResyncRequest::new(Some(definition.name.clone()), true, Default::default());
            self.send_request(ControlRequest::Resync(purge))?;
        } else {
            ensure!(error.code == ErrorCode::SessionRestartRequired, "{error}");
        }
        self.failed_poll_count += 1;
        ensure!(self.failed_poll_count < MAX_FAILED_POLLS, "the error persists: {error}");
        self.restart_pipeline()
    }

    pub fn commit_all_records(&mut self) -> SimulationResult {
        self.commit_transaction()?;
        self.build_checkpoint()?;
        (0..self.kafka.in_flight.len()).try_for_each(|_| self.commit_transaction())
    }

    /// It can split a source transaction.
    fn build_checkpoint(&mut self) -> SimulationResult {
        if self.kafka.in_flight.len() < 2 {
            let (commit, state_records) = self.sequencer.build_checkpoint();
            self.kafka.open_transaction.completed_offset = commit.completed_offset;
            self.produce_batch()?;
            let serialized = state_records.iter().flat_map(serialize_record);
            self.kafka
                .open_transaction
                .records
                .extend(serialized.map(|(key, json)| ProducedRecord::State(key.into(), json)));
            self.kafka.in_flight.push_back(std::mem::take(&mut self.kafka.open_transaction));
        }
        Ok(())
    }

    /// A client can read a checkpoint before the rows of its Kafka transaction, so requests are checked without them.
    pub fn commit_transaction(&mut self) -> SimulationResult {
        let Some(transaction) = self.kafka.in_flight.pop_front() else { return Ok(()) };
        while self.completed_request_count < transaction.completed_offset as usize {
            // A pause also lets earlier requests complete without its table. The final check covers such a run.
            if !self.requests.iter().any(|(request, _)| find_paused_table(request).is_some()) {
                self.kafka.check_replay(&self.server, self.requests[self.completed_request_count].1)?;
            }
            self.completed_request_count += 1;
        }
        self.sequencer.record_committed_offsets(&[]);
        self.kafka.commit_transaction(transaction)
    }
}
