//! Decides when rows are sent and when a checkpoint commits. Its LSN is confirmed only after the brokers have
//! acknowledged the commit.
//!
//! With transactions, one commit is in flight at a time, and the next includes all that was sequenced meanwhile, so
//! transactions grow with the load. During a backlog latency does not matter, and commits are spaced out. Opening a
//! transaction takes over a millisecond. So for a requested commit, the first records are flushed early to open it, and
//! those that are sequenced meanwhile still join it.
//!
//! Without transactions a row is readable before its checkpoint. So a request only sends the rows, and commits are
//! always spaced out, unless something waits for one.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::time::Instant;

use crate::error::{Error, ErrorCode, Result};
use crate::model::lsn::Lsn;
use crate::model::partition_offset::PartitionOffset;
use crate::sequencer::{PendingCommit, Sequencer};
use crate::state::StateWriter;

const SPACED_COMMIT_INTERVAL: Duration = Duration::from_millis(250);
/// A source transaction is split after this many records, or after this fraction of the Kafka transaction timeout.
const SPLIT_RECORD_COUNT: u64 = 500_000;
const SPLIT_TIMEOUT_DIVISOR: u32 = 4;
/// Without transactions, a split bounds the records that the next session must read after a crash.
const IDEMPOTENT_SPLIT_RECORD_COUNT: u64 = 100_000;
const IDEMPOTENT_SPLIT_TIMEOUT: Duration = Duration::from_secs(1);
/// With this many records past the stored checkpoint, the next rows wait for the commits in flight.
const MAX_TAIL_RECORD_COUNT: u64 = 500_000;
/// Without records, a checkpoint still releases the WAL of unpublished tables.
const IDLE_ADVANCE_INTERVAL: Duration = Duration::from_secs(2);
/// Without any WAL, a checkpoint still shows that the pipeline is alive.
const IDLE_CHECKPOINT_INTERVAL: Duration = Duration::from_secs(10);
/// Records are buffered up to this size, so that many new partitions join the transaction in one request.
const MAX_BUFFERED_BYTES: usize = 256 << 10;
/// Opening the transaction takes two early flushes. The others return at once if no record is waiting.
const MAX_EARLY_FLUSH_COUNT: u8 = 8;
/// An early flush waits for the end of a source transaction, so with long ones the count alone would delay the commit.
const MAX_EARLY_FLUSH_DURATION: Duration = Duration::from_millis(10);

pub struct CompletedCommit {
    pub commit: PendingCommit,
    pub duration: Duration,
    /// The partitions that got a record since the previous commit, as of this one.
    pub offsets: Vec<PartitionOffset>,
}

struct InFlightCommit {
    commit: PendingCommit,
    start_time: Instant,
    record_count: u64,
    is_requested: bool,
    listeners: Vec<oneshot::Sender<()>>,
}

pub struct Committer {
    writer: StateWriter,
    confirmed_lsn: watch::Sender<Lsn>,
    /// One entry for each awaited acknowledgement. `None` is an early flush.
    in_flight_commits: VecDeque<Option<InFlightCommit>>,
    /// The number of early flushes in the open transaction, and the time of the first.
    early_flushes: Option<(u8, Instant)>,
    /// The time of the oldest uncommitted change.
    first_change_time: Option<Instant>,
    last_checkpoint_time: Instant,
    split_timeout: Duration,
    split_record_count: u64,
    is_commit_requested: bool,
    /// Rows have gone to the writer since the last flush or commit.
    has_lingering_rows: bool,
    /// Notified when the next commit is acknowledged.
    commit_listeners: Vec<oneshot::Sender<()>>,
}

impl Committer {
    pub fn new(writer: StateWriter, confirmed_lsn: watch::Sender<Lsn>, transaction_timeout: Duration) -> Self {
        let (split_timeout, split_record_count) = match writer.get_epoch() {
            Some(_) => (IDEMPOTENT_SPLIT_TIMEOUT, IDEMPOTENT_SPLIT_RECORD_COUNT),
            None => (transaction_timeout / SPLIT_TIMEOUT_DIVISOR, SPLIT_RECORD_COUNT),
        };
        Self {
            writer,
            confirmed_lsn,
            in_flight_commits: VecDeque::new(),
            early_flushes: None,
            first_change_time: None,
            last_checkpoint_time: Instant::now(),
            split_timeout,
            split_record_count,
            is_commit_requested: false,
            has_lingering_rows: false,
            commit_listeners: Vec::new(),
        }
    }

    pub fn get_writer(&mut self) -> &mut StateWriter {
        &mut self.writer
    }

    pub fn is_idempotent(&self) -> bool {
        self.writer.get_epoch().is_some()
    }

    /// Makes the sequenced records readable as soon as possible.
    pub fn request_commit(&mut self) {
        self.is_commit_requested = true;
    }

    /// Whether rows that should be readable wait for a transaction, which further rows would delay.
    pub fn has_requested_commit(&self) -> bool {
        !self.is_idempotent()
            && (self.is_commit_requested || self.in_flight_commits.iter().flatten().any(|commit| commit.is_requested))
    }

    /// Whether `flush_batch` would make rows readable that should be.
    pub fn has_urgent_rows(&self) -> bool {
        self.is_idempotent() && self.is_commit_requested
    }

    /// Requests a commit, and notifies `listener` when every record sequenced so far is committed.
    pub fn notify_when_committed(&mut self, listener: oneshot::Sender<()>) {
        self.commit_listeners.push(listener);
        self.is_commit_requested = true;
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight_commits.is_empty()
    }

    pub fn resend_feedback(&self) {
        self.confirmed_lsn.send_modify(|_| {});
    }

    /// When the next commit is due, if no other event occurs.
    pub fn get_deadline(&self, sequencer: &Sequencer) -> Option<Instant> {
        let is_urgent = match self.is_idempotent() {
            true => {
                !self.commit_listeners.is_empty()
                    || sequencer.has_unreported_completion()
                    || sequencer.get_pending_record_count() >= self.split_record_count
            }
            false => self.is_commit_requested,
        };
        match self.first_change_time {
            _ if self.is_idempotent() && !self.is_idle() => None,
            change_time if sequencer.is_in_transaction() => change_time.map(|time| time + self.split_timeout),
            _ if !self.is_idle() => None,
            Some(change_time) if is_urgent => Some(change_time),
            Some(change_time) => Some(change_time + SPACED_COMMIT_INTERVAL),
            None if sequencer.get_stream_lsn() > *self.confirmed_lsn.borrow() => {
                Some(self.last_checkpoint_time + IDLE_ADVANCE_INTERVAL)
            }
            None => Some(self.last_checkpoint_time + IDLE_CHECKPOINT_INTERVAL),
        }
    }

    /// Passes the batch to the writer if it is large or a commit is due. Waits while the writer's queue is full.
    pub async fn flush_batch(&mut self, sequencer: &mut Sequencer) -> Result<()> {
        let now = Instant::now();
        if sequencer.has_pending_changes() || !self.commit_listeners.is_empty() {
            self.first_change_time.get_or_insert(now);
        } else {
            self.is_commit_requested = false;
        }
        if self.is_idempotent() && self.count_uncommitted_records(sequencer) > MAX_TAIL_RECORD_COUNT {
            self.writer.wait_for_commits().await?;
        }
        let must_split = sequencer.get_transaction_record_count() >= self.split_record_count;
        if must_split || self.get_deadline(sequencer).is_some_and(|deadline| deadline <= now) {
            return match self.can_flush_early(sequencer, now) {
                true => self.start_early_flush(sequencer).await,
                false => self.start_commit(sequencer).await,
            };
        }
        if self.has_urgent_rows() {
            return self.send_rows(sequencer).await;
        }
        if sequencer.get_batch_mut().get_bytes().len() > MAX_BUFFERED_BYTES {
            self.write_ahead(sequencer).await?;
            self.has_lingering_rows = true;
            self.writer.write_rows(sequencer.get_batch_mut()).await?;
        }
        Ok(())
    }

    fn count_uncommitted_records(&self, sequencer: &Sequencer) -> u64 {
        let in_flight_count: u64 = self.in_flight_commits.iter().flatten().map(|commit| commit.record_count).sum();
        in_flight_count + sequencer.get_pending_record_count()
    }

    /// Starts sending every sequenced row, in the idempotent mode.
    pub async fn send_rows(&mut self, sequencer: &mut Sequencer) -> Result<()> {
        self.is_commit_requested = false;
        if std::mem::take(&mut self.has_lingering_rows) || !sequencer.get_batch_mut().is_empty() {
            self.write_ahead(sequencer).await?;
            self.writer.flush_rows(sequencer.get_batch_mut(), false).await?;
        }
        Ok(())
    }

    /// Stores the state that the batch's rows depend on, unless a transaction commits it with them.
    async fn write_ahead(&mut self, sequencer: &mut Sequencer) -> Result<()> {
        let records = if self.is_idempotent() { sequencer.take_write_ahead_records() } else { Vec::new() };
        if records.is_empty() { Ok(()) } else { self.writer.store_records(records).await }
    }

    fn can_flush_early(&self, sequencer: &Sequencer, now: Instant) -> bool {
        let is_within_limits = |(count, first_time): (u8, Instant)| {
            count < MAX_EARLY_FLUSH_COUNT && now < first_time + MAX_EARLY_FLUSH_DURATION
        };
        self.is_commit_requested
            && !self.is_idempotent()
            && !sequencer.is_in_transaction()
            && sequencer.get_pending_record_count() > 0
            && self.early_flushes.is_none_or(is_within_limits)
    }

    async fn start_early_flush(&mut self, sequencer: &mut Sequencer) -> Result<()> {
        let (count, _) = self.early_flushes.get_or_insert_with(|| (0, Instant::now()));
        *count += 1;
        self.in_flight_commits.push_back(None);
        self.writer.flush_rows(sequencer.get_batch_mut(), *count == 1).await
    }

    pub async fn start_commit(&mut self, sequencer: &mut Sequencer) -> Result<()> {
        self.write_ahead(sequencer).await?;
        self.has_lingering_rows = false;
        (self.first_change_time, self.early_flushes, self.last_checkpoint_time) = (None, None, Instant::now());
        let record_count = sequencer.get_pending_record_count();
        let (commit, state_records) = sequencer.build_checkpoint();
        self.in_flight_commits.push_back(Some(InFlightCommit {
            commit,
            start_time: self.last_checkpoint_time,
            record_count,
            is_requested: std::mem::take(&mut self.is_commit_requested),
            listeners: std::mem::take(&mut self.commit_listeners),
        }));
        self.writer.start_commit(sequencer.get_batch_mut(), state_records).await
    }

    /// Waits for the writer's next acknowledgement. None is for an early flush. Cancel-safe.
    pub async fn receive_acknowledgement(&mut self) -> Result<Option<CompletedCommit>> {
        let offsets = self.writer.receive_ack().await?;
        let Some(in_flight) = self.in_flight_commits.pop_front() else {
            let cause = "the producer acknowledged a commit while none was in flight";
            return Err(Error::without_mend(ErrorCode::WorkerStopped, cause));
        };
        Ok(in_flight.map(|InFlightCommit { commit, start_time, listeners, .. }| {
            self.confirmed_lsn.send_replace(commit.lsn);
            listeners.into_iter().for_each(|listener| _ = listener.send(()));
            CompletedCommit { commit, duration: start_time.elapsed(), offsets }
        }))
    }

    /// Aborts the open transaction, or discards the rows that are not in flight.
    pub async fn close_producer(self) {
        self.writer.close_producer().await;
    }
}
