//! The status of a running process, which the HTTP routes and the progress bars read.
//!
//! These types are never serialized: `http::status_response` defines the JSON.

use std::time::Duration;

use crate::client::clock::get_unix_micros;
use crate::error::Error;
use crate::model::failure_report::FailureReport;
use crate::model::lsn::Lsn;
use crate::model::repair_status::RepairStatus;
use crate::model::row::TableName;
use crate::model::table_state::TableState;
use crate::model::time::discard_future_time;
use crate::postgres::slot::ReplicationSlot;

/// Longer than the longest poll interval. An older poll does not show that the pipeline is still caught up.
const MAX_POLL_AGE_MICROS: i64 = 35_000_000;

#[derive(Clone, Debug, Default)]
pub struct ProcessStatus {
    pub condition: ProcessState,
    /// The loads that have started to read.
    pub loads: Vec<LoadProgress>,
    /// Tables with a running or pending load or sweep.
    pub busy_table_count: usize,
    pub stale_table_count: usize,
    pub held_table_count: usize,
    pub published_table_count: usize,
    /// The first tables in the order of `TableState`, which begins with those that need an operator.
    pub tables: Vec<ListedTable>,
    /// `None` on a standby, and while the server does not respond.
    pub slot: Option<ReplicationSlot>,
    /// The events that this process has committed.
    pub event_count: u64,
    /// The size of their keys and values.
    pub event_bytes: u64,
    /// All commits up to this time, in Unix microseconds, are in Kafka.
    pub complete_to_micros: i64,
    /// At the last poll, every commit was in Kafka.
    pub is_caught_up: bool,
    /// The session continues, but its state is `Retrying` until Kafka acknowledges a write.
    pub is_stalled: bool,
    /// The session continues, but its state is `Retrying` until a load or a reread succeeds.
    pub read_failure: Option<Error>,
    /// A session keeps the previous session's error until its stream has passed this LSN.
    pub failed_after_lsn: Option<Lsn>,
    /// How long the previous session lasted, if a load blocked it. The next one keeps that error for twice as long, or
    /// until its loads have ended.
    pub failed_load_duration: Duration,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ProcessState {
    #[default]
    Starting,
    Standby,
    Loading,
    Streaming,
    Retrying(Error),
    Blocked(Error),
}

#[derive(Clone, Debug)]
pub struct LoadProgress {
    pub table: TableName,
    pub row_count: u64,
    /// An estimate, from 0 to 1.
    pub fraction: f64,
}

#[derive(Clone, Debug)]
pub struct ListedTable {
    pub table: TableName,
    pub state: TableState,
    pub repair: Option<RepairStatus>,
}

impl ProcessState {
    /// The public names of the variants, in their order.
    pub const NAMES: [&str; 6] = ["starting", "standby", "loading", "streaming", "retrying", "blocked"];

    pub fn get_name(&self) -> &'static str {
        Self::NAMES[match self {
            Self::Starting => 0,
            Self::Standby => 1,
            Self::Loading => 2,
            Self::Streaming => 3,
            Self::Retrying(_) => 4,
            Self::Blocked(_) => 5,
        }]
    }

    pub fn get_error(&self) -> Option<&Error> {
        match self {
            Self::Retrying(error) | Self::Blocked(error) => Some(error),
            _ => None,
        }
    }

    pub fn is_running(&self) -> bool {
        matches!(self, Self::Loading | Self::Streaming)
    }

    pub(super) fn is_failing(&self) -> bool {
        self.get_error().is_some()
    }
}

impl ProcessStatus {
    /// `None` before the first poll of the server, and on a standby. `now` is in Unix microseconds.
    pub fn get_lag_seconds(&self, now: i64) -> Option<f64> {
        let age_micros = (now - self.complete_to_micros).max(0);
        let is_current = self.is_caught_up && self.condition.is_running() && age_micros < MAX_POLL_AGE_MICROS;
        (discard_future_time(self.complete_to_micros, now) > 0)
            .then(|| if is_current { 0.0 } else { age_micros as f64 / 1e6 })
    }

    pub(super) fn get_failure(&self) -> Option<FailureReport> {
        let is_leader = self.is_stalled || self.read_failure.is_some();
        Some(FailureReport { error: self.condition.get_error()?.clone(), is_leader })
    }

    /// Never stores a time in the future, which would hide all lag until then.
    pub(super) fn advance_complete_to(&mut self, time: i64) {
        let now = get_unix_micros();
        self.complete_to_micros =
            discard_future_time(self.complete_to_micros, now).max(discard_future_time(time, now).min(now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorCode;

    #[test]
    fn lag_is_zero_only_while_a_recent_poll_found_no_backlog() {
        let idle = ProcessStatus {
            condition: ProcessState::Streaming,
            complete_to_micros: 1,
            is_caught_up: true,
            ..ProcessStatus::default()
        };
        assert_eq!(idle.get_lag_seconds(2_000_001), Some(0.0));
        assert_eq!(idle.get_lag_seconds(90_000_001), Some(90.0));
        assert_eq!(ProcessStatus { is_caught_up: false, ..idle.clone() }.get_lag_seconds(2_000_001), Some(2.0));
        let retrying = ProcessState::Retrying(Error::without_mend(ErrorCode::KafkaUnavailable, "Kafka is down"));
        assert_eq!(ProcessStatus { condition: retrying, ..idle }.get_lag_seconds(2_000_001), Some(2.0));
        assert_eq!(ProcessStatus::default().get_lag_seconds(2_000_001), None);
    }

    #[test]
    fn a_future_complete_to_hides_no_lag() {
        let now = get_unix_micros();
        let tomorrow = now + 86_400_000_000;
        let mut status = ProcessStatus { complete_to_micros: tomorrow, ..ProcessStatus::default() };
        assert_eq!(status.get_lag_seconds(now), None);
        status.advance_complete_to(now - 9_000_000);
        status.advance_complete_to(tomorrow);
        assert_eq!(status.get_lag_seconds(now), Some(9.0));
    }
}
