//! Delays a table's sweep or repair after its spill files have failed, while the stream and other tables continue.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::error::{Error, ErrorCode, Result, log_error};
use crate::model::row::TableName;

const MIN_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(10);

struct SpillFailure {
    error: Error,
    retry_time: Instant,
    delay: Duration,
}

#[derive(Default)]
pub struct SpillBackoff {
    failures: BTreeMap<TableName, SpillFailure>,
}

impl SpillBackoff {
    /// Returns `error` unless it is a failure of the spill files.
    pub fn record_failure(&mut self, table: &TableName, error: Error) -> Result<()> {
        if error.code != ErrorCode::SpillFailed {
            return Err(error);
        }
        let delay = self.failures.get(table).map_or(MIN_RETRY_DELAY, |last| MAX_RETRY_DELAY.min(last.delay * 2));
        log_error!(warn, error, event = "spill_failed", "a comparison failed, and will be retried");
        self.failures.insert(table.clone(), SpillFailure { error, retry_time: Instant::now() + delay, delay });
        Ok(())
    }

    pub fn record_success(&mut self, table: &TableName) {
        self.failures.remove(table);
    }

    pub fn clear_failures(&mut self) {
        self.failures.clear();
    }

    pub fn can_start(&self, table: &TableName) -> bool {
        self.failures.get(table).is_none_or(|failure| failure.retry_time <= Instant::now())
    }

    pub fn get_reported_error(&self) -> Option<&Error> {
        self.failures.values().next().map(|failure| &failure.error)
    }
}
