//! The stored progress of a `resync --where`.

use super::row::TableName;
use super::table_phase::LoadCursor;
use crate::error::{Error, ErrorCode};

/// The condition is not stored here. The request that has it stays incomplete, so each session reads it again.
#[derive(Clone, Debug, PartialEq)]
pub struct RowResync {
    /// The request's offset in the control topic.
    pub request_offset: i64,
    pub cursor: LoadCursor,
    /// When its first chunk was written, in Unix microseconds.
    pub started_at: Option<i64>,
}

/// `reason` must not quote the condition.
pub fn build_cancellation_error(table: &TableName, reason: &str) -> Error {
    let cause = format!("a `resync --where` of {table} was cancelled: {reason}");
    let mend = "correct that and repeat it, as matching rows may not have been sent";
    Error::new(ErrorCode::ResyncCancelled, cause, mend).with_table(table)
}
