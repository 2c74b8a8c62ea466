//! What a live process that is retrying or blocked tells other commands.

use crate::error::Error;

#[derive(Clone, Debug, PartialEq)]
pub struct FailureReport {
    pub error: Error,
    /// The session continues: only a load, a reread or a Kafka write fails.
    pub is_leader: bool,
}

#[derive(Debug, PartialEq)]
pub struct FailureHeartbeat {
    /// Coarse, so that a long outage leaves few distinct keys.
    pub unix_minute: i64,
    /// `None` once the process has recovered.
    pub report: Option<FailureReport>,
}
