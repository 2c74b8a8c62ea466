//! What both delivery modes share: a librdkafka producer with its topic handles, batch size and bounded queue.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::ack_tracker::AckTracker;
use super::batch_sizing::DEFAULT_BATCH_BYTES;
use super::full_batches::FullBatchDetector;
use super::native::{NativeClient, NativeTopic};
use super::properties::QUEUE_BYTES;
use super::size_limit::explain_rejection;
use super::{BatchSizer, Cluster};
use crate::error::{Error, ErrorCode, Result};
use crate::model::batch::Batch;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The smallest timeout that librdkafka supports.
pub const MIN_FLUSH_TIMEOUT: Duration = Duration::from_millis(1);
/// How long records may remain unacknowledged before their topics' metadata is refreshed.
const METADATA_REFRESH_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct RecordQueue<'a> {
    pub client: NativeClient,
    pub tracker: AckTracker,
    /// Set if librdkafka's own timeout is disabled.
    pub delivery_timeout: Option<Duration>,
    /// Indexed by `TopicId`.
    topics: Vec<DeclaredTopic>,
    /// With this producer's batch size in bytes. None if the user's properties set that size.
    batch_sizing: Option<(BatchSizer, usize)>,
    queue_bytes: usize,
    full_batches: FullBatchDetector,
    last_refresh_time: Instant,
    must_stop: &'a AtomicBool,
}

#[derive(Default)]
struct DeclaredTopic {
    name: Option<Arc<str>>,
    /// Created at the first record, because librdkafka's loop visits every partition that has a handle.
    handle: Option<NativeTopic>,
    /// By partition, its index in the tracker.
    tracked_indexes: Vec<usize>,
}

impl<'a> RecordQueue<'a> {
    /// Setting `must_stop` interrupts any later call.
    pub fn connect_producer(
        cluster: &Cluster,
        mode_properties: &[(&str, &str)],
        batch_sizer: BatchSizer,
        must_stop: &'a AtomicBool,
    ) -> Result<Self> {
        let properties = cluster.get_properties();
        let mut config = properties.build_producer_config(mode_properties);
        let batch_bytes = batch_sizer.compute_batch_bytes(cluster.measure_round_trip()?);
        let batch_sizing = (!properties.has_batch_size()).then_some((batch_sizer, batch_bytes));
        let mut queue_bytes = QUEUE_BYTES;
        if batch_sizing.is_some() {
            config.set("batch.size", batch_bytes.to_string());
            config.set("batch.num.messages", (batch_bytes.max(DEFAULT_BATCH_BYTES) / 100).to_string());
            // One batch is in flight while the next fills, and a small record takes twice its size in memory.
            queue_bytes = QUEUE_BYTES.max(4 * batch_bytes);
        }
        let queue = Self {
            client: cluster.connect_client(NativeClient::create_producer(&config)?)?,
            tracker: AckTracker::default(),
            delivery_timeout: None,
            topics: Vec::new(),
            batch_sizing,
            queue_bytes,
            full_batches: FullBatchDetector::default(),
            last_refresh_time: Instant::now(),
            must_stop,
        };
        queue.check_state()?;
        Ok(queue)
    }

    /// Copies the records of `batch` into librdkafka's queue, and waits while that is full.
    pub fn write_batch(&mut self, batch: &Batch) -> Result<()> {
        self.check_state()?;
        self.open_topics(batch)?;
        for record in batch.iter_records() {
            if self.client.get_queued_bytes() >= self.queue_bytes {
                self.wait_for_queue_space()?;
            }
            let DeclaredTopic { name, handle, tracked_indexes } = &mut self.topics[record.topic.0 as usize];
            while tracked_indexes.len() <= record.partition as usize {
                let partition = tracked_indexes.len() as i32;
                tracked_indexes.push(self.tracker.add_partition(name.clone().unwrap_or_default(), partition));
            }
            let index = tracked_indexes[record.partition as usize];
            let handle = handle.as_ref().expect("open_topics has created the handle");
            let queued_bytes = self.client.get_queued_bytes();
            if !self.client.produce_tracked_record(handle, &record, Some(index)) {
                break;
            }
            self.tracker.add_record(index);
            self.full_batches.add_record(&record, self.client.get_queued_bytes().saturating_sub(queued_bytes));
        }
        self.poll_deliveries()
    }

    /// Passes the delivery reports that have arrived to the tracker.
    pub fn poll_deliveries(&mut self) -> Result<()> {
        self.client.poll_events(Duration::ZERO);
        self.check_state()?;
        self.client.drain_acknowledged_runs(|run| self.tracker.acknowledge_run(run));
        Ok(())
    }

    /// The records that follow may be distributed differently over the partitions.
    pub fn reset_batch_statistics(&mut self) {
        self.full_batches = FullBatchDetector::default();
    }

    pub fn wait_until_empty(&mut self) -> Result<()> {
        self.wait_until(|queue| !queue.wait_for_full_batch() && queue.client.flush_records(POLL_INTERVAL))?;
        self.poll_deliveries()
    }

    /// Waits until the queue is half empty. Resuming earlier would send each partition only a few records per request.
    fn wait_for_queue_space(&mut self) -> Result<()> {
        self.wait_until(|queue| {
            let client = &queue.client;
            let sent_count = client.get_sent_batch_count();
            // A flush that sends nothing busy-waits, so it alternates with a poll.
            if !queue.wait_for_full_batch()
                && !client.flush_records(MIN_FLUSH_TIMEOUT)
                && client.get_sent_batch_count() == sent_count
                && client.get_queued_bytes() > queue.queue_bytes / 2
            {
                client.poll_events(MIN_FLUSH_TIMEOUT + client.get_round_trip());
            }
            client.get_queued_bytes() <= queue.queue_bytes / 2
        })
    }

    /// Waits for the next delivery reports if they will arrive without a flush. Otherwise it returns false at once.
    fn wait_for_full_batch(&self) -> bool {
        let has_full_batch = self.batch_sizing.as_ref().is_some_and(|&(_, batch_bytes)| {
            self.full_batches.has_full_batch(self.client.get_queued_bytes(), batch_bytes)
        });
        if has_full_batch {
            self.client.poll_events(POLL_INTERVAL);
        }
        has_full_batch
    }

    /// Returns at the latest when the queued records time out.
    fn wait_until(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        let start_time = Instant::now();
        while !is_done(self) {
            self.check_state()?;
            self.handle_delay(start_time)?;
        }
        self.check_state()
    }

    /// For records that have awaited their acknowledgement since `start_time`.
    pub fn handle_delay(&mut self, start_time: Instant) -> Result<()> {
        if let Some(timeout) = self.delivery_timeout.filter(|&timeout| start_time.elapsed() > timeout) {
            return Err(self.client.build_timeout_error(timeout));
        }
        if start_time.max(self.last_refresh_time).elapsed() >= METADATA_REFRESH_INTERVAL {
            self.client.refresh_topics(POLL_INTERVAL);
            self.last_refresh_time = Instant::now();
        }
        Ok(())
    }

    pub fn check_state(&self) -> Result<()> {
        if self.must_stop.load(Relaxed) {
            return Err(build_stopped_error());
        }
        self.client
            .check_deliveries()
            .map_err(|error| explain_rejection(&self.client, self.batch_sizing.as_ref(), error))
    }

    fn open_topics(&mut self, batch: &Batch) -> Result<()> {
        for (id, name) in batch.get_topics() {
            let index = id.0 as usize;
            self.topics.resize_with(self.topics.len().max(index + 1), DeclaredTopic::default);
            if self.topics[index].name.as_deref() != Some(name.as_str()) {
                self.topics[index] = DeclaredTopic { name: Some(name.as_str().into()), ..DeclaredTopic::default() };
            }
        }
        let is_unopened = |index: &usize| self.topics.get(*index).is_none_or(|topic| topic.handle.is_none());
        let mut new_indexes: Vec<_> =
            batch.iter_records().map(|record| record.topic.0 as usize).filter(is_unopened).collect();
        new_indexes.sort_unstable();
        new_indexes.dedup();
        let names: Option<Vec<_>> = new_indexes.iter().map(|&index| self.topics.get(index)?.name.as_deref()).collect();
        let names = names.ok_or_else(|| {
            Error::new(ErrorCode::Internal, "a record's topic id was never declared", "report this bug")
        })?;
        let handles = self.client.open_topics(&names).map_err(|error| error.into_error("find the topics' leaders"))?;
        for (index, handle) in new_indexes.into_iter().zip(handles) {
            self.topics[index].handle = Some(handle);
        }
        Ok(())
    }
}

pub fn build_stopped_error() -> Error {
    Error::without_mend(ErrorCode::WorkerStopped, "the Kafka writer has stopped")
}
