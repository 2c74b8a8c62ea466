//! Passes batches to the thread that owns the producer, and its acknowledgements back.
//!
//! Jobs are run and acknowledged in order. The first error stops the writer: a commit that was not acknowledged may or
//! may not have happened, and only the next epoch can determine which.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, TryRecvError};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{mem, thread};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::ack_tracker::PartitionDelivery;
use super::batch_sizing::BatchSizer;
use super::cluster::Cluster;
use super::lease::Lease;
use super::producer::{BatchAction, Producer};
use super::record_queue::build_stopped_error;
use crate::error::{Error, ErrorCode, Result};
use crate::model::batch::Batch;
use crate::model::delivery_mode::DeliveryMode;

/// Limits the memory of the queued batches. A larger batch waits until the queue is empty.
const MAX_QUEUED_BYTES: usize = 6 << 20;
const MAX_POOLED_BATCHES: usize = 4;
/// A batch that grew beyond this for one large row is freed, not reused.
const MAX_POOLED_BATCH_BYTES: usize = 6 << 20;
/// How soon a delivery error is noticed when no batch follows it.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(500);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

/// Each method that takes batches leaves them empty. If its future is dropped, nothing was queued and they are
/// unchanged. Dropping the writer discards the queue, and aborts any open transaction in the background.
pub struct BatchWriter {
    jobs: mpsc::Sender<WriteJob>,
    batch_pool: Mutex<mpsc::Receiver<Batch>>,
    queue_capacity: Arc<Semaphore>,
    thread_exit: oneshot::Receiver<()>,
    lease: Lease,
    stop_guard: StopOnDrop,
}

pub struct AckReceiver {
    receiver: UnboundedReceiver<Vec<PartitionDelivery>>,
    writer_state: Arc<WriterState>,
}

/// Measures how long the writer has been blocked on its current job, or has awaited an acknowledgement.
pub struct StallTimer(Arc<WriterState>);

struct WriteJob {
    rows: Batch,
    state: Batch,
    action: BatchAction,
    permit: Option<OwnedSemaphorePermit>,
}

#[derive(Default)]
struct WriterState {
    must_stop: AtomicBool,
    error: OnceLock<Error>,
    busy_since: Mutex<Option<Instant>>,
    thread: OnceLock<thread::Thread>,
}

impl WriterState {
    fn get_error(&self) -> Error {
        self.error.get().cloned().unwrap_or_else(build_stopped_error)
    }

    fn unpark_thread(&self) {
        self.thread.get().inspect(|thread| thread.unpark());
    }
}

struct StopOnDrop(Arc<WriterState>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.must_stop.store(true, Relaxed);
        self.0.unpark_thread();
    }
}

/// The thread's ends of the channels.
struct WriterChannels {
    jobs: mpsc::Receiver<WriteJob>,
    batch_pool: mpsc::SyncSender<Batch>,
    acks: UnboundedSender<Vec<PartitionDelivery>>,
}

/// A writer whose client connects in the background. It has fenced nobody yet.
pub struct PendingWriter {
    writer: BatchWriter,
    acks: AckReceiver,
    epoch_request: oneshot::Sender<()>,
    epoch_result: oneshot::Receiver<Result<()>>,
}

impl PendingWriter {
    pub fn new(cluster: &Cluster, mode: DeliveryMode, transactional_id: &str, batch_sizer: BatchSizer) -> Result<Self> {
        let (job_sender, job_receiver) = mpsc::channel();
        let (pool_sender, pool_receiver) = mpsc::sync_channel(MAX_POOLED_BATCHES);
        let (ack_sender, ack_receiver) = unbounded_channel();
        let (exit_sender, thread_exit) = oneshot::channel();
        let (epoch_request, request_receiver) = oneshot::channel();
        let (result_sender, epoch_result) = oneshot::channel();
        let lease = Lease::default();
        let writer_state = Arc::<WriterState>::default();
        let writer = BatchWriter {
            jobs: job_sender,
            batch_pool: pool_receiver.into(),
            queue_capacity: Arc::new(Semaphore::new(MAX_QUEUED_BYTES)),
            thread_exit,
            lease: lease.clone(),
            stop_guard: StopOnDrop(writer_state.clone()),
        };
        let acks = AckReceiver { receiver: ack_receiver, writer_state: writer_state.clone() };

        let channels = WriterChannels { jobs: job_receiver, batch_pool: pool_sender, acks: ack_sender };
        let (cluster, transactional_id) = (cluster.clone(), transactional_id.to_owned());
        let run_thread = move || {
            let WriterState { must_stop, error: first_error, busy_since, thread: writer_thread } = &*writer_state;
            writer_thread.get_or_init(thread::current);
            let producer = Producer::connect_producer(&cluster, mode, &transactional_id, batch_sizer, lease, must_stop);
            if request_receiver.blocking_recv().is_err() {
                return;
            }
            match producer.and_then(|producer| producer.acquire_epoch(&transactional_id).map(|()| producer)) {
                Ok(mut producer) => {
                    let _ = result_sender.send(Ok(()));
                    if let Err(error) = run_jobs(&mut producer, &channels, busy_since) {
                        first_error.get_or_init(|| error);
                    }
                    // `BatchWriter` and `AckReceiver` report the error now, not after the abort.
                    drop(channels);
                    producer.discard_uncommitted();
                    let _ = exit_sender.send(());
                }
                Err(error) => drop(result_sender.send(Err(error))),
            }
        };
        thread::Builder::new().name("kafka-writer".into()).spawn(run_thread).map_err(|error| {
            Error::without_mend(ErrorCode::WorkerStopped, format!("cannot start the Kafka writer's thread: {error}"))
        })?;
        Ok(Self { writer, acks, epoch_request, epoch_result })
    }

    /// A transactional writer becomes the only one with its id. On return, any earlier one's transaction has ended.
    pub async fn acquire_epoch(self) -> Result<(BatchWriter, AckReceiver)> {
        let _ = self.epoch_request.send(());
        self.epoch_result.await.map_err(|_| build_stopped_error())??;
        Ok((self.writer, self.acks))
    }
}

impl BatchWriter {
    /// Queues `rows`, which may linger in the client until a flush or a commit. It is not acknowledged.
    pub async fn write_rows(&mut self, rows: &mut Batch) -> Result<()> {
        self.queue_job(rows, &mut Batch::default(), BatchAction::Linger).await
    }

    /// Starts sending all queued records. Only a transactional writer takes `state` and acknowledges the job, which
    /// means only that it can take the next one.
    pub async fn flush_records(&mut self, rows: &mut Batch, state: &mut Batch) -> Result<()> {
        self.queue_job(rows, state, BatchAction::Flush).await
    }

    /// The acknowledgement means that `state`, `rows` and all earlier rows are durable. An idempotent writer takes no
    /// `state` here.
    pub async fn commit_checkpoint(&mut self, rows: &mut Batch, state: &mut Batch) -> Result<()> {
        self.queue_job(rows, state, BatchAction::Commit).await
    }

    /// For an idempotent writer. The acknowledgement means that `state` is durable, and says nothing about rows.
    /// `state` must declare its topic.
    pub fn write_state(&mut self, state: Batch) -> Result<()> {
        self.send_job(WriteJob { rows: Batch::default(), state, action: BatchAction::Commit, permit: None })
    }

    async fn queue_job(&mut self, rows: &mut Batch, state: &mut Batch, action: BatchAction) -> Result<()> {
        let job_bytes = (rows.get_allocated_bytes() + state.get_allocated_bytes()).min(MAX_QUEUED_BYTES) as u32;
        let permit =
            self.queue_capacity.clone().acquire_many_owned(job_bytes).await.map_err(|_| build_stopped_error())?;
        let pooled_batch = self.batch_pool.get_mut().unwrap().try_recv().unwrap_or_default();
        let (rows, state) = (mem::replace(rows, pooled_batch), mem::take(state));
        self.send_job(WriteJob { rows, state, action, permit: Some(permit) })
    }

    fn send_job(&self, job: WriteJob) -> Result<()> {
        let writer_state = &self.stop_guard.0;
        self.jobs.send(job).map(|()| writer_state.unpark_thread()).map_err(|_| writer_state.get_error())
    }

    /// An idempotent writer writes rows only while this is valid.
    pub fn get_lease(&self) -> Lease {
        self.lease.clone()
    }

    pub fn get_stall_timer(&self) -> StallTimer {
        StallTimer(self.stop_guard.0.clone())
    }

    /// Like dropping it, but waits for the abort, so that no open transaction blocks consumers after the process exits.
    pub async fn close_producer(self) {
        let Self { jobs, thread_exit, stop_guard, .. } = self;
        drop((stop_guard, jobs));
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, thread_exit).await;
    }
}

impl AckReceiver {
    /// One `Ok` for each acknowledged job, in order; after those, the error that stopped the writer. Cancel-safe.
    pub async fn receive_ack(&mut self) -> Result<Vec<PartitionDelivery>> {
        self.receiver.recv().await.ok_or_else(|| self.writer_state.get_error())
    }
}

impl StallTimer {
    pub fn get_elapsed(&self) -> Duration {
        self.0.busy_since.lock().unwrap().map_or(Duration::ZERO, |start_time| start_time.elapsed())
    }
}

fn run_jobs(producer: &mut Producer<'_>, channels: &WriterChannels, busy_since: &Mutex<Option<Instant>>) -> Result<()> {
    loop {
        // A commit can succeed and still be the producer's last.
        producer.poll_deliveries(|deliveries| _ = channels.acks.send(deliveries))?;
        let job = channels.jobs.try_recv();
        *busy_since.lock().unwrap() = producer.get_oldest_commit_time().or_else(|| job.is_ok().then(Instant::now));
        let WriteJob { mut rows, state, action, permit } = match job {
            Ok(job) => job,
            Err(TryRecvError::Empty) => {
                let timeout = producer.run_idle_work().unwrap_or(IDLE_POLL_INTERVAL);
                if !timeout.is_zero() {
                    thread::park_timeout(timeout);
                }
                continue;
            }
            Err(TryRecvError::Disconnected) => return Ok(()),
        };
        producer.write_rows(&rows)?;
        rows.clear_records();
        if permit.is_some() && rows.get_allocated_bytes() <= MAX_POOLED_BATCH_BYTES {
            let _ = channels.batch_pool.try_send(rows);
        }
        drop(permit);
        if let Some(deliveries) = producer.run_action(action, &state)? {
            let _ = channels.acks.send(deliveries);
        }
    }
}
