//! The loop itself: it waits for the next event, passes it to the sequencer, and serves the sequencer's I/O requests.
//!
//! Every future in its `select!` is cancel-safe, so an event is never lost when another one comes first.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::committer::{Committer, CompletedCommit};
use super::end_offset_reader::EndOffsetReader;
use super::frame_receiver::FrameReceiver;
use super::read_executor::ReadExecutor;
use super::repair_executor::{RepairEvent, RepairExecutor};
use super::replay_executor::ReplayExecutor;
use super::server_poller::{PollKind, PollerHandle};
use super::spill_backoff::SpillBackoff;
use super::sweep_executor::{SweepEvent, SweepExecutor};
use super::watermark_executor::WatermarkExecutor;
use crate::client::clock::get_unix_micros;
use crate::compare::{SpillSettings, SweepStep};
use crate::error::{Error, ErrorCode, ErrorKind, Result};
use crate::runtime::monitoring::{ProcessStatus, StatusReporter};
use crate::runtime::provisioning::{Provisioner, adopt_partition_counts, adopt_tenant_topics};
use crate::runtime::supervisor_state::{SessionEnd, SupervisorState};
use crate::sequencer::{FrameLimit, IoRequest, PollResult, Sequencer, StepError};
use crate::state::StateWriter;
use crate::topic_scan::LatestRecordReader;

/// A transaction that the server sends this long after its commit is part of a backlog.
const BACKLOG_DELAY_MICROS: i64 = 20_000;
/// While the sequencer waits for the server, the interval between polls grows from the first value to the second.
const MIN_PROGRESS_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_PROGRESS_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long a stop waits for the end of a source transaction, which is otherwise sent again at the next start.
const TRANSACTION_END_TIMEOUT: Duration = Duration::from_secs(3);
/// How long staged rows and deferred changes may be written before the stream is read again.
const MAX_DUE_WORK_DURATION: Duration = Duration::from_millis(20);

pub struct EventLoop {
    pub sequencer: Sequencer,
    provisioner: Provisioner,
    committer: Committer,
    poller: PollerHandle,
    read_executor: ReadExecutor,
    replay_executor: ReplayExecutor,
    repair_executor: RepairExecutor,
    sweep_executor: SweepExecutor,
    watermark_executor: WatermarkExecutor,
    spill_backoff: SpillBackoff,
    latest_record_reader: LatestRecordReader,
    end_offset_reader: EndOffsetReader,
    reporter: StatusReporter,
    /// When to request the next poll, and the interval that led to that time.
    next_poll: Option<(Instant, Duration)>,
    has_started: bool,
    /// As of the last acknowledged commit, the control requests below it are complete.
    completed_offset: Option<i64>,
}

impl EventLoop {
    pub fn new(
        sequencer: Sequencer,
        provisioner: Provisioner,
        committer: Committer,
        poller: PollerHandle,
        status: watch::Sender<ProcessStatus>,
    ) -> Result<Self> {
        let (pipeline, cluster, registry) =
            (provisioner.pipeline.clone(), provisioner.cluster.clone(), provisioner.registry.clone());
        let build_comparer = move || {
            pipeline.build_comparer_with_clients(pipeline.get_publication_name()?, cluster.clone(), registry.clone())
        };
        Ok(Self {
            repair_executor: RepairExecutor::new(build_comparer),
            spill_backoff: SpillBackoff::default(),
            read_executor: ReadExecutor::new(&provisioner.pipeline, status.clone())?,
            replay_executor: ReplayExecutor::new(&provisioner.pipeline)?,
            sweep_executor: SweepExecutor::new(
                provisioner.cluster.clone(),
                provisioner.registry.clone(),
                SpillSettings::from_config(&provisioner.pipeline.config.load),
            ),
            watermark_executor: WatermarkExecutor::new(&provisioner.pipeline.config, &provisioner.cluster),
            latest_record_reader: LatestRecordReader::new(provisioner.cluster.clone(), provisioner.registry.clone()),
            end_offset_reader: EndOffsetReader::new(&provisioner.cluster),
            reporter: StatusReporter::new(status),
            sequencer,
            provisioner,
            committer,
            poller,
            next_poll: None,
            has_started: false,
            completed_offset: None,
        })
    }

    /// After [`SessionEnd::Reconnect`], all is committed, and the caller may call this again with a new stream.
    pub(in crate::runtime) async fn process_events(
        &mut self,
        receiver: &mut FrameReceiver,
        supervisor: &mut SupervisorState,
        mut stop: watch::Receiver<bool>,
    ) -> Result<SessionEnd> {
        if !std::mem::replace(&mut self.has_started, true) {
            self.repair_foreign_topics();
            let poll = self.receive_poll_result().await?;
            self.apply_poll_result(poll).await?;
            if !supervisor.has_committed {
                self.sequencer.reload_tables_at_start();
            }
            self.commit_table_changes(supervisor).await?;
        }
        let mut stop_deadline = None;
        let mut timer = std::pin::pin!(sleep(Duration::ZERO));
        let session_end = loop {
            if supervisor.wait_request_offset.is_some_and(|offset| Some(offset) < self.completed_offset) {
                stop_deadline.get_or_insert_with(Instant::now);
            }
            self.process_frames(receiver, FrameLimit::TransactionBoundary, supervisor).await?;
            if !self.sequencer.is_in_transaction() && stop_deadline.is_some() {
                break SessionEnd::Stopped;
            } else if stop_deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return Ok(SessionEnd::Stopped);
            } else if self.sequencer.is_reconnect_due() {
                break SessionEnd::Reconnect;
            }
            let was_batch_full = self.sequencer.is_batch_full();
            let has_due_work = self.advance_sequencer(supervisor).await?;
            let has_frames = !receiver.unread_frames.is_empty() && !self.sequencer.is_stream_paused();
            // One read of frames can fill thousands of batches, so events are also polled after each full batch.
            if has_frames && !was_batch_full {
                // One transaction at a time until the one that failed, so that all before it are committed.
                let has_failed = supervisor.stream_failures.failed_after_lsn.is_some();
                let limit = if has_failed { FrameLimit::NextCommit } else { FrameLimit::EndOfInput };
                self.process_frames(receiver, limit, supervisor).await?;
                continue;
            }

            let deadline = self.get_deadline().into_iter().chain(stop_deadline).min();
            deadline.filter(|time| *time != timer.deadline()).inspect(|&time| timer.as_mut().reset(time));
            let (has_backlog, needs_frames) = (self.has_backlog(), !has_frames && !self.sequencer.is_stream_paused());
            tokio::select! {
                biased;
                _ = stop.wait_for(|stop| *stop), if stop_deadline.is_none() => {
                    stop_deadline = Some(Instant::now() + TRANSACTION_END_TIMEOUT);
                }
                acknowledged = self.committer.receive_acknowledgement() => {
                    self.handle_acknowledgement(acknowledged?, supervisor);
                }
                Some(poll) = self.poller.poll_results.recv() => self.handle_poll_result(poll, supervisor).await?,
                Some(offsets) = self.end_offset_reader.receive_offsets() => {
                    self.committer.get_writer().check_end_offsets(offsets);
                    self.start_commit().await?;
                }
                result = self.watermark_executor.request_next_watermark(&mut self.sequencer) => result?,
                Some(result) = self.read_executor.receive_chunk(&mut supervisor.failed_keyless_loads) => {
                    let (request_id, chunk) = result?;
                    self.sequencer.supply_chunk(request_id, chunk);
                }
                (table_id, event) = self.repair_executor.receive_event() => {
                    self.handle_repair_event(table_id, event, supervisor).await?;
                }
                Some(event) = self.sweep_executor.receive_event() => self.handle_sweep_event(event).await?,
                result = receiver.receive_frames(has_backlog), if needs_frames => result?,
                Some(result) = self.replay_executor.receive_event() => result?,
                () = &mut timer, if deadline.is_some() => {}
                () = tokio::task::yield_now(), if has_frames || has_due_work => {}
            }
        };
        if matches!(session_end, SessionEnd::Stopped) {
            // The next session takes the end offsets that it finds as its own.
            self.check_for_foreign_records(supervisor).await?;
            self.sequencer.prepare_final_checkpoint();
        }
        self.commit_and_wait(supervisor).await?;
        Ok(session_end)
    }

    pub fn get_state_writer(&mut self) -> &mut StateWriter {
        self.committer.get_writer()
    }

    /// Applies `poll` while the stream runs.
    async fn handle_poll_result(&mut self, poll: PollResult, supervisor: &mut SupervisorState) -> Result<()> {
        self.check_requested_topics(&poll).await?;
        if !poll.requests.is_empty() {
            self.check_for_foreign_records(supervisor).await?;
        }
        if poll.requests.is_empty() && poll.catalog.is_none() {
            return self.update_tables(poll).await;
        }
        self.send_rows_before_table_changes().await?;
        self.update_tables(poll).await?;
        self.commit_table_changes(supervisor).await
    }

    /// Applies `poll` before the first row.
    pub async fn apply_poll_result(&mut self, poll: PollResult) -> Result<()> {
        self.check_requested_topics(&poll).await?;
        self.update_tables(poll).await
    }

    /// A control request must not complete on a topic that has been deleted.
    async fn check_requested_topics(&self, poll: &PollResult) -> Result<()> {
        if poll.requests.is_empty() { Ok(()) } else { self.provisioner.topic_monitor.check_topics().await }
    }

    async fn update_tables(&mut self, poll: PollResult) -> Result<()> {
        while let Err(step_error) = self.sequencer.apply_poll_result(&poll) {
            self.provision_resources(extract_io_request(step_error)?).await?;
        }
        adopt_tenant_topics(&self.provisioner, &poll, &mut self.sequencer).await?;
        adopt_partition_counts(&self.provisioner, &poll, &mut self.sequencer).await
    }

    /// Without transactions, the rows before a change of a table must not depend on its being stored.
    async fn send_rows_before_table_changes(&mut self) -> Result<()> {
        if !self.committer.is_idempotent() {
            return Ok(());
        }
        self.create_pending_resources().await?;
        self.committer.send_rows(&mut self.sequencer).await
    }

    /// Without transactions, the rows after a change of a table wait until it is stored.
    async fn commit_table_changes(&mut self, supervisor: &mut SupervisorState) -> Result<()> {
        let must_commit = self.committer.is_idempotent() && self.sequencer.needs_checkpoint_before_rows();
        if must_commit { self.commit_and_wait(supervisor).await } else { Ok(()) }
    }

    /// Requests the repair of each table that has another producer's record by now.
    async fn check_for_foreign_records(&mut self, supervisor: &mut SupervisorState) -> Result<()> {
        if !self.committer.get_writer().detects_foreign_records() {
            return Ok(());
        }
        self.create_pending_resources().await?;
        let offsets = self.end_offset_reader.read_offsets(&self.sequencer).await?;
        self.committer.get_writer().check_end_offsets(offsets);
        self.commit_and_wait(supervisor).await
    }

    fn repair_foreign_topics(&mut self) {
        let topics = self.committer.get_writer().take_foreign_topics();
        if !topics.is_empty() {
            self.sequencer.repair_foreign_topics(&topics);
        }
    }

    pub async fn close_producer(self) {
        // Its connection would delay the server's shutdown for as long as Kafka delays this call.
        drop(self.replay_executor);
        self.committer.close_producer().await;
    }

    fn has_backlog(&self) -> bool {
        self.sequencer.get_send_delay_micros() > BACKLOG_DELAY_MICROS
    }

    /// The earliest time at which a commit, a read, a poll or a heartbeat is due.
    fn get_deadline(&self) -> Option<Instant> {
        let to_instant =
            |micros: i64| Instant::now() + Duration::from_micros((micros - get_unix_micros()).max(0) as u64);
        let heartbeat_time = self.sequencer.get_heartbeat_time().map(to_instant);
        let poll_time = self.next_poll.map(|(time, _)| time);
        let deadlines = [
            self.committer.get_deadline(&self.sequencer),
            self.read_executor.get_deadline(),
            poll_time,
            heartbeat_time,
        ];
        deadlines.into_iter().flatten().min()
    }

    async fn process_frames(
        &mut self,
        receiver: &mut FrameReceiver,
        limit: FrameLimit,
        supervisor: &mut SupervisorState,
    ) -> Result<()> {
        while !receiver.unread_frames.is_empty() {
            let (mut frames, record_count) = (&receiver.unread_frames[..], self.sequencer.get_pending_record_count());
            let result = self.sequencer.process_frames(&mut frames, limit, get_unix_micros());
            receiver.unread_frames = receiver.unread_frames.slice_ref(frames);
            if self.sequencer.get_pending_record_count() > record_count && !self.has_backlog() {
                self.committer.request_commit();
            }
            if self.sequencer.take_reply_request() {
                self.committer.resend_feedback();
            }
            let error = match result {
                Ok(()) => break,
                Err(StepError::Failed(error)) => error,
                Err(StepError::NeedsIo(request)) => {
                    self.flush_batch().await?;
                    // A new slot corrects neither an outage nor the current catalog, and would lose the backlog.
                    let is_for_transaction = !matches!(request, IoRequest::PollCatalog);
                    match self.handle_io_request(request, supervisor).await {
                        Ok(()) => continue,
                        Err(error) if is_for_transaction && error.kind != ErrorKind::Transient => error,
                        Err(error) => return Err(error),
                    }
                }
            };
            return Err(supervisor.stream_failures.record_error(error, self.sequencer.get_stream_lsn()));
        }
        Ok(())
    }

    /// Runs the due work other than the stream, and passes the records to the committer. Returns true if some is left.
    async fn advance_sequencer(&mut self, supervisor: &mut SupervisorState) -> Result<bool> {
        if self.committer.has_urgent_rows() {
            self.flush_batch().await?;
        }
        let mut work_deadline = None;
        let has_due_work = loop {
            let is_commit_urgent = self.committer.has_requested_commit();
            let result = match self.sequencer.run_due_work(is_commit_urgent, get_unix_micros()) {
                Ok(false) => self.replay_executor.process_frames(&mut self.sequencer, is_commit_urgent),
                result => result,
            };
            match result {
                Ok(false) => break false,
                Ok(true) => {
                    self.read_executor.start_reads(&mut self.sequencer);
                    self.flush_batch().await?;
                    tokio::task::yield_now().await;
                    let now = Instant::now();
                    if now >= *work_deadline.get_or_insert(now + MAX_DUE_WORK_DURATION) {
                        break true;
                    }
                }
                Err(StepError::NeedsIo(request)) => self.handle_io_request(request, supervisor).await?,
                Err(StepError::Failed(error)) => {
                    supervisor.failed_keyless_loads.record_write_failure();
                    return Err(error);
                }
            }
        };
        self.read_executor.start_reads(&mut self.sequencer);
        self.replay_executor.update_slot(&self.sequencer);
        self.update_comparisons()?;
        self.latest_record_reader.close_if_idle();
        self.watermark_executor.write_ready_watermark(&mut self.sequencer)?;
        if !self.sequencer.has_load_or_sweep() && !self.has_backlog() {
            self.committer.request_commit();
        }
        self.commit_before_failed_transaction(supervisor).await?;
        self.flush_batch().await?;
        if self.committer.get_writer().detects_foreign_records() {
            self.end_offset_reader.start_due_read(&self.sequencer);
        }
        self.reporter.update_status(&self.sequencer, self.committer.is_idle());
        self.schedule_poll();
        self.watermark_executor.request_due_poll(&mut self.sequencer, &self.poller);
        Ok(has_due_work)
    }

    async fn commit_before_failed_transaction(&mut self, supervisor: &mut SupervisorState) -> Result<()> {
        let failed_after_lsn = supervisor.stream_failures.failed_after_lsn;
        let Some(failed_after_lsn) = failed_after_lsn.filter(|_| !self.sequencer.is_in_transaction()) else {
            return Ok(());
        };
        let stream_lsn = self.sequencer.get_stream_lsn();
        if stream_lsn > failed_after_lsn {
            supervisor.stream_failures.failed_after_lsn = None;
        } else if stream_lsn == failed_after_lsn && self.sequencer.get_pending_record_count() > 0 {
            self.commit_and_wait(supervisor).await?;
        }
        Ok(())
    }

    async fn flush_batch(&mut self) -> Result<()> {
        self.create_pending_resources().await?;
        self.committer.flush_batch(&mut self.sequencer).await
    }

    async fn create_pending_resources(&mut self) -> Result<()> {
        while let Some(request) = self.sequencer.take_pending_resources() {
            self.provision_resources(request).await?;
        }
        while let Some(request) = self.sequencer.write_queued_events()? {
            self.provision_resources(request).await?;
        }
        Ok(())
    }

    fn schedule_poll(&mut self) {
        let now = Instant::now();
        let interval = match self.next_poll {
            _ if !self.sequencer.is_waiting_for_server() => None,
            Some((time, _)) if time > now => return,
            None if !self.sequencer.is_waiting_for_writers() => Some(MIN_PROGRESS_POLL_INTERVAL),
            previous => {
                let needs_catalog = self.sequencer.has_postponed_reads();
                self.poller.request_poll(if needs_catalog { PollKind::Catalog } else { PollKind::Progress });
                let grown = previous.map(|(_, interval)| MAX_PROGRESS_POLL_INTERVAL.min(interval * 3 / 2));
                grown.or(Some(MIN_PROGRESS_POLL_INTERVAL))
            }
        };
        self.next_poll = interval.map(|interval| (now + interval, interval));
    }

    async fn start_commit(&mut self) -> Result<()> {
        self.create_pending_resources().await?;
        self.committer.start_commit(&mut self.sequencer).await
    }

    async fn commit_and_wait(&mut self, supervisor: &mut SupervisorState) -> Result<()> {
        self.start_commit().await?;
        while !self.committer.is_idle() {
            let acknowledged = self.committer.receive_acknowledgement().await?;
            self.handle_acknowledgement(acknowledged, supervisor);
        }
        Ok(())
    }

    fn handle_acknowledgement(&mut self, acknowledged: Option<CompletedCommit>, supervisor: &mut SupervisorState) {
        let Some(CompletedCommit { commit, duration, offsets }) = acknowledged else { return };
        self.watermark_executor.record_commit(&mut self.sequencer, &offsets);
        supervisor.has_committed = true;
        supervisor.commit_metrics.record_commit(&commit, duration);
        self.reporter.record_commit(&commit);
        self.completed_offset = Some(commit.completed_offset);
        self.repair_foreign_topics();
    }

    async fn receive_poll_result(&mut self) -> Result<PollResult> {
        let poll = self.poller.poll_results.recv().await;
        poll.ok_or_else(|| Error::without_mend(ErrorCode::WorkerStopped, "the server poller has stopped"))
    }

    /// Starts, continues and cancels the repairs and the sweep.
    fn update_comparisons(&mut self) -> Result<()> {
        let Self { sequencer, spill_backoff, repair_executor, .. } = self;
        if !sequencer.has_load_or_sweep() {
            spill_backoff.clear_failures();
        }
        repair_executor.update_repairs(sequencer, spill_backoff)?;
        self.sweep_executor.update_sweep(sequencer, spill_backoff);
        let failure = spill_backoff.get_reported_error().or(repair_executor.get_reported_error());
        self.read_executor.set_comparison_failure(failure);
        Ok(())
    }

    async fn handle_repair_event(
        &mut self,
        table_id: usize,
        event: RepairEvent,
        supervisor: &mut SupervisorState,
    ) -> Result<()> {
        match event {
            RepairEvent::Call(call) => self.repair_executor.start_call(table_id, call, &mut self.sequencer),
            RepairEvent::Sweep(step) => self.handle_sweep_step(Some(table_id), step).await?,
            RepairEvent::Ended(result) => {
                self.send_rows_before_table_changes().await?;
                self.repair_executor.end_repair((table_id, *result), &mut self.sequencer, &mut self.spill_backoff)?;
                self.commit_table_changes(supervisor).await?;
            }
        }
        Ok(())
    }

    async fn handle_sweep_event(&mut self, event: SweepEvent) -> Result<()> {
        match event {
            SweepEvent::Step(step) => self.handle_sweep_step(None, step).await?,
            SweepEvent::Ended(table, Ok(())) => {
                self.spill_backoff.record_success(&table);
                self.sequencer.finish_sweep();
            }
            SweepEvent::Ended(table, Err(error)) => {
                self.spill_backoff.record_failure(&table, error)?;
                self.sequencer.abort_sweep();
            }
        }
        Ok(())
    }

    /// `repaired_table_id` is `None` for a step of the running sweep.
    async fn handle_sweep_step(&mut self, repaired_table_id: Option<usize>, step: SweepStep) -> Result<()> {
        match step {
            SweepStep::Barrier(reply) => {
                match repaired_table_id {
                    Some(id) => self.sequencer.set_repair_barrier(id),
                    None => self.sequencer.set_sweep_barrier(),
                }
                self.committer.notify_when_committed(reply);
            }
            SweepStep::Commit(reply) => self.committer.notify_when_committed(reply),
            SweepStep::Delete { topic_partition, keys, reply } => loop {
                let result = match repaired_table_id {
                    Some(id) => self.sequencer.write_repair_deletes(id, topic_partition, &keys, get_unix_micros()),
                    None => self.sequencer.write_sweep_deletes(topic_partition, &keys, get_unix_micros()),
                };
                match result {
                    Ok(is_accepted) => {
                        // The reader may have been cancelled.
                        _ = reply.send(is_accepted);
                        break;
                    }
                    Err(step_error) => self.provision_resources(extract_io_request(step_error)?).await?,
                }
            },
        }
        Ok(())
    }

    /// A read can wait long for a lock or a standby, and no Kafka transaction may stay open meanwhile. So this may
    /// return without serving `request`, which the sequencer then repeats.
    async fn handle_io_request(&mut self, request: IoRequest, supervisor: &mut SupervisorState) -> Result<()> {
        match request {
            IoRequest::PollCatalog => self.refresh_catalog(supervisor).await?,
            IoRequest::Reread(request) => {
                let commit_deadline = self.committer.get_deadline(&self.sequencer);
                tokio::select! {
                    is_supplied = self.read_executor.reread_rows(request, &mut self.sequencer) => if !is_supplied? {
                        self.refresh_catalog(supervisor).await?;
                    },
                    Some(()) = async { sleep_until(commit_deadline?).await; Some(()) } => {}
                }
            }
            IoRequest::Lookup(request) => {
                self.commit_and_wait(supervisor).await?;
                let decoders = self.sequencer.build_table_decoders(&request.table);
                let (table, table_id) = (request.table.clone(), request.table_id);
                let is_locked = self.sequencer.is_lookup_for_locked_table(&request);
                // In a large topic a lookup can outlast the lock that it avoids.
                tokio::select! {
                    result = self.latest_record_reader.read_records(*request, decoders) => {
                        let (request, records) = result?;
                        self.sequencer.supply_lookups(request, records);
                    }
                    () = self.read_executor.wait_until_unlocked(&table), if is_locked => {
                        self.sequencer.resume_rereads(table_id);
                    }
                }
            }
            IoRequest::ExportSnapshot { definition, required_xids } => {
                if self.sequencer.get_pending_record_count() > 0 {
                    self.start_commit().await?;
                }
                let Self { read_executor, sequencer, .. } = self;
                let failed_loads = &mut supervisor.failed_keyless_loads;
                if let Err(step_error) =
                    read_executor.export_snapshot(&definition, &required_xids, failed_loads, sequencer).await
                {
                    self.provision_resources(extract_io_request(step_error)?).await?;
                }
            }
            request => self.provision_resources(request).await?,
        }
        Ok(())
    }

    async fn refresh_catalog(&mut self, supervisor: &mut SupervisorState) -> Result<()> {
        let request_time = Instant::now();
        self.poller.request_poll(PollKind::Catalog);
        let poll = self.receive_poll_result().await?;
        self.handle_poll_result(poll, supervisor).await?;
        sleep_until(request_time + MIN_PROGRESS_POLL_INTERVAL).await;
        Ok(())
    }

    /// Serves the requests for Kafka and the registry, which are the only ones that a poll result or a sweep causes.
    async fn provision_resources(&mut self, request: IoRequest) -> Result<()> {
        let Self { provisioner, sequencer, .. } = self;
        match request {
            IoRequest::DeleteTopics(topics) => provisioner.delete_topics(topics, sequencer).await,
            IoRequest::CreateTopics(requests) => provisioner.provision_table_topics(requests, sequencer).await,
            IoRequest::AcquireEventTopics(requests) => provisioner.acquire_event_topics(requests, sequencer).await,
            IoRequest::RegisterSchemas(schemas) => provisioner.register_schemas(&schemas, sequencer).await,
            _ => {
                let cause = "the sequencer requested a PostgreSQL read while applying a poll result or a sweep";
                Err(Error::without_mend(ErrorCode::WorkerStopped, cause))
            }
        }
    }
}

fn extract_io_request(step_error: StepError) -> Result<IoRequest> {
    match step_error {
        StepError::NeedsIo(request) => Ok(request),
        StepError::Failed(error) => Err(error),
    }
}
