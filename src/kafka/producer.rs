//! The delivery modes. Each makes rows and state records durable in its own way.
//!
//! They arrive in separate batches, because without transactions they must be ordered.

use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use super::ack_tracker::PartitionDelivery;
use super::batch_sizing::BatchSizer;
use super::cluster::Cluster;
use super::idempotent::IdempotentProducer;
use super::lease::Lease;
use super::transaction::TransactionalProducer;
use crate::error::Result;
use crate::model::batch::Batch;
use crate::model::delivery_mode::DeliveryMode;

/// What a producer does after it has written a job's rows.
#[derive(Clone, Copy)]
pub enum BatchAction {
    Linger,
    Flush,
    Commit,
}

/// Every method may block. After an error, only [`Producer::discard_uncommitted`] may be called.
pub enum Producer<'a> {
    Transactional(TransactionalProducer<'a>),
    Idempotent(IdempotentProducer<'a>),
}

impl<'a> Producer<'a> {
    /// Only an idempotent producer obeys `lease`. Setting `must_stop` interrupts any later call.
    pub fn connect_producer(
        cluster: &Cluster,
        mode: DeliveryMode,
        transactional_id: &str,
        batch_sizer: BatchSizer,
        lease: Lease,
        must_stop: &'a AtomicBool,
    ) -> Result<Self> {
        match mode {
            DeliveryMode::Transactional => {
                TransactionalProducer::connect_producer(cluster, transactional_id, batch_sizer, must_stop)
                    .map(Self::Transactional)
            }
            DeliveryMode::Idempotent => {
                IdempotentProducer::connect_producer(cluster, batch_sizer, lease, must_stop).map(Self::Idempotent)
            }
        }
    }

    /// Fences every earlier transactional producer, if this is one.
    pub fn acquire_epoch(&self, transactional_id: &str) -> Result<()> {
        match self {
            Self::Transactional(producer) => producer.acquire_epoch(transactional_id),
            Self::Idempotent(_) => Ok(()),
        }
    }

    /// Copies `rows` into the client's queue.
    pub fn write_rows(&mut self, rows: &Batch) -> Result<()> {
        match self {
            Self::Transactional(producer) => producer.write_batch(rows),
            Self::Idempotent(producer) => producer.write_rows(rows),
        }
    }

    /// Returns the action's acknowledgement, unless it has none or [`Producer::poll_deliveries`] passes it on later.
    pub fn run_action(&mut self, action: BatchAction, state: &Batch) -> Result<Option<Vec<PartitionDelivery>>> {
        match (self, action) {
            (_, BatchAction::Linger) => {}
            (Self::Transactional(producer), BatchAction::Flush) => {
                producer.write_batch(state)?;
                return producer.flush_records().map(|()| Some(Vec::new()));
            }
            (Self::Transactional(producer), BatchAction::Commit) => {
                producer.write_batch(state)?;
                return producer.commit_transaction().map(Some);
            }
            (Self::Idempotent(producer), BatchAction::Flush) => producer.mark_urgent(),
            (Self::Idempotent(producer), BatchAction::Commit) if state.is_empty() => producer.add_barrier(),
            (Self::Idempotent(producer), BatchAction::Commit) => producer.write_state(state)?,
        }
        Ok(None)
    }

    /// Processes delivery reports, and fails if the producer cannot be used again.
    pub fn poll_deliveries(&mut self, acknowledge: impl FnMut(Vec<PartitionDelivery>)) -> Result<()> {
        match self {
            Self::Transactional(producer) => producer.poll_deliveries(),
            Self::Idempotent(producer) => producer.poll_deliveries(acknowledge),
        }
    }

    /// Does the work for which no job is waiting. Returns when to call it again if no event occurs.
    pub fn run_idle_work(&mut self) -> Option<Duration> {
        match self {
            Self::Transactional(_) => None,
            Self::Idempotent(producer) => producer.send_urgent_records(),
        }
    }

    /// The start of the oldest commit that has returned without its acknowledgement.
    pub fn get_oldest_commit_time(&self) -> Option<Instant> {
        match self {
            Self::Transactional(_) => None,
            Self::Idempotent(producer) => producer.get_oldest_barrier_time(),
        }
    }

    pub fn discard_uncommitted(self) {
        match self {
            Self::Transactional(producer) => producer.abort_transaction(),
            Self::Idempotent(producer) => producer.discard_unsent(),
        }
    }
}
