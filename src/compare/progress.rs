//! The progress of one comparison, which other threads can read, and its cancellation.

use std::sync::Mutex;

use tokio::sync::watch;

use crate::error::{Error, ErrorCode, Result};

/// Receives the completed fraction, from 0 to 1, and the number of rows that were read.
type ProgressListener = Box<dyn Fn(f64, u64) + Send + Sync>;

#[derive(Default)]
pub struct ComparisonProgress {
    counters: Mutex<ProgressCounters>,
    is_cancelled: watch::Sender<bool>,
    listener: Option<ProgressListener>,
}

#[derive(Clone, Copy, Default)]
struct ProgressCounters {
    row_count: u64,
    table_fraction: f64,
    topic_fraction: f64,
    join_fraction: f64,
}

impl ComparisonProgress {
    pub fn with_listener(listener: impl Fn(f64, u64) + Send + Sync + 'static) -> Self {
        Self { listener: Some(Box::new(listener)), ..Self::default() }
    }

    /// The comparison fails soon afterwards, and frees its connections and files.
    pub fn cancel(&self) {
        self.is_cancelled.send_replace(true);
    }

    /// The number of the table's rows that were read.
    pub fn get_row_count(&self) -> u64 {
        self.counters.lock().unwrap().row_count
    }

    /// From 0 to 1. The weights approximate each step's share of the time.
    pub fn get_fraction(&self) -> f64 {
        let counters = *self.counters.lock().unwrap();
        0.45 * (counters.table_fraction + counters.topic_fraction) + 0.1 * counters.join_fraction
    }

    pub fn set_table_progress(&self, fraction: f64, row_count: u64) -> Result<()> {
        self.update_counters(|counters| (counters.table_fraction, counters.row_count) = (fraction.min(1.0), row_count))
    }

    pub fn set_topic_progress(&self, fraction: f64) -> Result<()> {
        self.update_counters(|counters| counters.topic_fraction = fraction.min(1.0))
    }

    pub(super) fn set_join_progress(&self, fraction: f64) -> Result<()> {
        self.update_counters(|counters| counters.join_fraction = fraction.max(counters.join_fraction))
    }

    /// Fails if the comparison is cancelled.
    fn update_counters(&self, update: impl FnOnce(&mut ProgressCounters)) -> Result<()> {
        update(&mut self.counters.lock().unwrap());
        if let Some(listener) = &self.listener {
            listener(self.get_fraction(), self.get_row_count());
        }
        if *self.is_cancelled.borrow() { Err(build_cancelled_error()) } else { Ok(()) }
    }

    pub(super) async fn wait_until_cancelled(&self) {
        let _sender_is_alive = self.is_cancelled.subscribe().wait_for(|is_cancelled| *is_cancelled).await.is_ok();
    }
}

pub(super) fn build_cancelled_error() -> Error {
    Error::without_mend(ErrorCode::WorkerStopped, "the comparison was cancelled")
}
