//! A process's failure report: as JSON in its PostgreSQL marker, and as the key of a tombstone in the state topic.

use super::common::ErrorV1;
use super::convert::{StoredForm, declare_stored_struct};
use crate::model::failure_report::{FailureHeartbeat, FailureReport};

const HEARTBEAT_KEY_PREFIX: &str = "failure ";

declare_stored_struct!(FailureReportV1 for FailureReport {
    error: ErrorV1 = error,
    is_leader: bool = is_leader,
});

declare_stored_struct!(FailureHeartbeatV1 for FailureHeartbeat {
    unix_minute: i64 = unix_minute,
    report: Option<FailureReportV1> = report,
});

pub fn serialize_failure_report(report: &FailureReport) -> String {
    serde_json::to_string(&FailureReportV1::from_runtime(report)).expect("a report has only serializable fields")
}

pub fn parse_failure_report(json: &str) -> Option<FailureReport> {
    serde_json::from_str(json).ok().map(FailureReportV1::into_runtime)
}

pub fn serialize_heartbeat_key(heartbeat: &FailureHeartbeat) -> String {
    let json = serde_json::to_string(&FailureHeartbeatV1::from_runtime(heartbeat));
    format!("{HEARTBEAT_KEY_PREFIX}{}", json.expect("a heartbeat has only serializable fields"))
}

/// Returns `None` for the key of any other record.
pub fn parse_heartbeat_key(key: &[u8]) -> Option<FailureHeartbeat> {
    let json = key.strip_prefix(HEARTBEAT_KEY_PREFIX.as_bytes())?;
    serde_json::from_slice(json).ok().map(FailureHeartbeatV1::into_runtime)
}
