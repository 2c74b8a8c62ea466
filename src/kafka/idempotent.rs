//! The producer without transactions. It runs on the writer's thread, and waits for no acknowledgement.
//!
//! Each partition must hold a prefix of its records, so every error is fatal to the producer.
//!
//! `linger.ms = 0` would make librdkafka's thread busy-wait whenever records are queued behind a request in flight.
//! So records linger, and short flushes send the urgent ones as soon as their partition accepts a request.

use std::sync::atomic::AtomicBool;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::ack_tracker::PartitionDelivery;
use super::lease::Lease;
use super::record_queue::{MIN_FLUSH_TIMEOUT, RecordQueue};
use super::{BatchSizer, Cluster};
use crate::error::Result;
use crate::model::batch::Batch;

const IDEMPOTENT_PROPERTIES: &[(&str, &str)] = &[
    ("enable.idempotence", "true"),
    ("enable.gapless.guarantee", "true"),
    // After a timeout librdkafka would send the later records, so `RecordQueue` enforces the timeout instead.
    ("message.timeout.ms", "0"),
];
const LEASE_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// Which records a flush has sent is an estimate. So flushes repeat at this interval, plus a round trip, until the
/// records are acknowledged or the default `linger.ms` has passed.
const FLUSH_RETRY_INTERVAL: Duration = Duration::from_millis(3);
const FLUSH_RETRY_DURATION: Duration = Duration::from_millis(100);
const IN_FLIGHT_TIMEOUT: Duration = Duration::from_millis(2500);

pub struct IdempotentProducer<'a> {
    queue: RecordQueue<'a>,
    lease: Lease,
    /// The client's count of Produce requests when none was last due.
    base_request_count: usize,
    last_urgent_time: Instant,
    last_flush_time: Instant,
}

impl<'a> IdempotentProducer<'a> {
    /// From now on, each delivery report unparks the calling thread.
    pub fn connect_producer(
        cluster: &Cluster,
        batch_sizer: BatchSizer,
        lease: Lease,
        must_stop: &'a AtomicBool,
    ) -> Result<Self> {
        let mut queue = RecordQueue::connect_producer(cluster, IDEMPOTENT_PROPERTIES, batch_sizer, must_stop)?;
        queue.delivery_timeout = Some(cluster.get_delivery_timeout());
        queue.client.unpark_thread_on_events();
        let now = Instant::now();
        Ok(Self { queue, lease, base_request_count: 0, last_urgent_time: now, last_flush_time: now })
    }

    /// Waits while the lease is expired.
    pub fn write_rows(&mut self, rows: &Batch) -> Result<()> {
        while !rows.is_empty() && !self.lease.is_valid() {
            self.queue.poll_deliveries()?;
            sleep(LEASE_POLL_INTERVAL);
        }
        self.queue.write_batch(rows)
    }

    /// The records written so far will not linger.
    pub fn mark_urgent(&mut self) {
        self.queue.tracker.mark_urgent();
        self.last_urgent_time = Instant::now();
    }

    /// Adds a barrier behind every record written so far.
    pub fn add_barrier(&mut self) {
        self.queue.tracker.add_barrier(None);
        self.queue.reset_batch_statistics();
        self.mark_urgent();
    }

    /// Adds a barrier behind the records of `state` only. It needs no lease, because the state topic orders epochs.
    pub fn write_state(&mut self, state: &Batch) -> Result<()> {
        self.queue.write_batch(state)?;
        self.queue.tracker.add_barrier(state.get_topics().first().map(|(_, topic)| topic.as_str()));
        self.mark_urgent();
        Ok(())
    }

    /// Processes delivery reports, and passes on each barrier that they complete.
    pub fn poll_deliveries(&mut self, mut acknowledge: impl FnMut(Vec<PartitionDelivery>)) -> Result<()> {
        self.queue.poll_deliveries()?;
        while let Some(deliveries) = self.queue.tracker.take_passed_barrier() {
            acknowledge(deliveries);
        }
        self.get_oldest_barrier_time().map_or(Ok(()), |start_time| self.queue.handle_delay(start_time))
    }

    pub fn get_oldest_barrier_time(&self) -> Option<Instant> {
        self.queue.tracker.get_oldest_barrier_time()
    }

    /// Flushes if that would send urgent records. Returns when to call it again if no event occurs.
    pub fn send_urgent_records(&mut self) -> Option<Duration> {
        let RecordQueue { client, tracker, .. } = &mut self.queue;
        let due_count = tracker.count_due_requests();
        if due_count == 0 {
            self.base_request_count = client.get_sent_batch_count();
            if client.get_queued_bytes() == 0 || self.last_urgent_time.elapsed() > FLUSH_RETRY_DURATION {
                return None;
            }
            let delay = (FLUSH_RETRY_INTERVAL + client.get_round_trip()).saturating_sub(self.last_flush_time.elapsed());
            if !delay.is_zero() {
                return Some(delay);
            }
        }
        client.flush_records(MIN_FLUSH_TIMEOUT);
        self.last_flush_time = Instant::now();
        if client.get_sent_batch_count() >= self.base_request_count + due_count {
            self.base_request_count = client.get_sent_batch_count();
            tracker.mark_sent();
        }
        Some(Duration::ZERO)
    }

    /// Waits for the requests in flight, so that the next session finds their records in the partitions' tails.
    pub fn discard_unsent(self) {
        self.queue.client.purge_queue();
        self.queue.client.flush_records(IN_FLIGHT_TIMEOUT);
    }
}
