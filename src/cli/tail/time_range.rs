//! The commit times that `--since` and `--until` select.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::cli::arguments::parse_duration;
use crate::client::clock::get_unix_micros;
use crate::error::{Error, ErrorCode, Result};

/// How far the database's clock may be ahead of the clock that gives a record its Kafka timestamp.
const MAX_CLOCK_SKEW: Duration = Duration::from_mins(10);

/// In Unix milliseconds.
pub struct CommitTimeRange(RangeInclusive<i64>);

/// Returns Unix milliseconds. A duration counts back from now.
pub fn parse_commit_time(text: &str) -> Result<i64, &'static str> {
    let to_past_time = |age: Duration| (get_unix_micros() / 1000).checked_sub(age.as_millis().try_into().ok()?);
    let timestamp = text.parse().ok().map(jiff::Timestamp::as_millisecond);
    timestamp
        .or_else(|| to_past_time(parse_duration(text).ok()?))
        .ok_or("give a time with its offset, as in 2030-01-31T09:30:00Z, or a duration before now, as in 15m")
}

impl CommitTimeRange {
    /// None if both bounds are.
    pub fn new(since_ms: Option<i64>, until_ms: Option<i64>) -> Result<Option<Self>> {
        let range = since_ms.unwrap_or(i64::MIN)..=until_ms.unwrap_or(i64::MAX);
        if range.is_empty() {
            let mend = "swap them; a duration counts back from now, so --since takes the longer one";
            return Err(Error::new(ErrorCode::ArgumentInvalid, "--since is later than --until", mend));
        }
        Ok(since_ms.or(until_ms).map(|_| Self(range)))
    }

    pub fn has_time(&self, commit_ms: i64) -> bool {
        self.0.contains(&commit_ms)
    }

    /// The lowest Kafka timestamp that a selected record can have, as it was produced after its commit.
    ///
    /// No timestamp is too high, because the pipeline can lag by any time. Nor can a read stop at a later commit time:
    /// the deletes of a TRUNCATE follow newer changes.
    pub fn get_seek_timestamp(&self) -> Option<i64> {
        self.0.start().checked_sub(MAX_CLOCK_SKEW.as_millis() as i64).filter(|&timestamp| timestamp > 0)
    }
}
