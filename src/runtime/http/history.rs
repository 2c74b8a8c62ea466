//! The last ten minutes of lag and throughput, so that the status page's charts have data when it is first opened.

use std::collections::VecDeque;
use std::time::Duration;

use crate::runtime::monitoring::ProcessStatus;

pub(super) const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_SAMPLE_COUNT: usize = 600;

#[derive(Default)]
pub(super) struct StatusHistory {
    /// Oldest first.
    pub samples: VecDeque<StatusSample>,
}

/// The counts are cumulative, so a late sample does not distort a rate.
pub(super) struct StatusSample {
    pub unix_micros: i64,
    pub lag_seconds: Option<f64>,
    pub event_count: u64,
    pub event_bytes: u64,
}

impl StatusHistory {
    pub fn record_sample(&mut self, status: &ProcessStatus, unix_micros: i64) {
        if self.samples.len() == MAX_SAMPLE_COUNT {
            self.samples.pop_front();
        }
        let ProcessStatus { event_count, event_bytes, .. } = *status;
        let lag_seconds = status.get_lag_seconds(unix_micros);
        self.samples.push_back(StatusSample { unix_micros, lag_seconds, event_count, event_bytes });
    }
}
