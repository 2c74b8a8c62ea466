//! The transactional producer. It runs on the writer's thread.
//!
//! It never continues after an abort. After a failure, only a new epoch and the stored checkpoint show what was
//! committed, and only the leader may acquire an epoch, so every error is fatal to the producer.

use std::sync::atomic::AtomicBool;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::ack_tracker::PartitionDelivery;
use super::batch_sizing::compute_commit_delay;
use super::coordinator::init_transactions;
use super::record_queue::{MIN_FLUSH_TIMEOUT, RecordQueue};
use super::{BatchSizer, Cluster};
use crate::error::{Error, ErrorCode, Result};
use crate::model::batch::Batch;

const ABORT_TIMEOUT: Duration = Duration::from_millis(2500);

pub struct TransactionalProducer<'a> {
    queue: RecordQueue<'a>,
    has_open_transaction: bool,
    /// A duplicate EndTxn request could still arrive, and end the next transaction of this epoch (KAFKA-17754).
    has_resent_commit: bool,
}

impl<'a> TransactionalProducer<'a> {
    pub fn connect_producer(
        cluster: &Cluster,
        transactional_id: &str,
        batch_sizer: BatchSizer,
        must_stop: &'a AtomicBool,
    ) -> Result<Self> {
        let properties = [("transactional.id", transactional_id)];
        let queue = RecordQueue::connect_producer(cluster, &properties, batch_sizer, must_stop)?;
        Ok(Self { queue, has_open_transaction: false, has_resent_commit: false })
    }

    /// Acquires a new epoch, which ends the open transaction of any earlier producer and fences that producer.
    pub fn acquire_epoch(&self, transactional_id: &str) -> Result<()> {
        init_transactions(&self.queue.client, transactional_id)
    }

    pub fn write_batch(&mut self, batch: &Batch) -> Result<()> {
        self.check_state()?;
        if !self.has_open_transaction && !batch.is_empty() {
            self.queue.client.begin_transaction().map_err(|error| error.into_error("begin a Kafka transaction"))?;
            self.has_open_transaction = true;
            self.queue.reset_batch_statistics();
        }
        self.queue.write_batch(batch)
    }

    /// Blocks for at most about the time that opening a transaction takes.
    pub fn flush_records(&self) -> Result<()> {
        self.queue.client.flush_records(MIN_FLUSH_TIMEOUT + self.queue.client.get_round_trip());
        self.check_state()
    }

    pub fn commit_transaction(&mut self) -> Result<Vec<PartitionDelivery>> {
        if !self.has_open_transaction {
            return Ok(Vec::new());
        }
        self.queue.wait_until_empty()?;
        let (start_time, client) = (Instant::now(), &self.queue.client);
        let request_count = client
            .commit_transaction()
            .map_err(|error| client.attach_connection_error(error).into_error("commit a Kafka transaction"))?;
        (self.has_open_transaction, self.has_resent_commit) = (false, request_count > 1);
        // The delay precedes the acknowledgement, so that rows sequenced meanwhile still join the next commit.
        sleep(compute_commit_delay(start_time.elapsed(), client.get_round_trip()));
        self.queue.tracker.add_barrier(None);
        Ok(self.queue.tracker.take_passed_barrier().expect("every record has a delivery report"))
    }

    /// Processes the delivery reports that have arrived.
    pub fn poll_deliveries(&mut self) -> Result<()> {
        self.queue.poll_deliveries().and_then(|()| self.check_state())
    }

    /// Unblocks `read_committed` consumers at once. If it fails, the next epoch or the transaction timeout aborts it.
    pub fn abort_transaction(self) {
        if self.has_open_transaction
            && let Err(error) = self.queue.client.abort_transaction(ABORT_TIMEOUT)
        {
            tracing::debug!(
                event = "transaction_abort_failed",
                cause = error.reason,
                "cannot abort the Kafka transaction"
            );
        }
    }

    fn check_state(&self) -> Result<()> {
        if self.has_resent_commit {
            let cause = "an EndTxn request was sent twice, so the next transaction needs a new epoch";
            return Err(Error::without_mend(ErrorCode::KafkaUnavailable, cause));
        }
        self.queue.check_state()
    }
}
