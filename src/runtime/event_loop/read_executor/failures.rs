//! Decides whether a failed load or reread postpones its table or blocks the pipeline, and which failure to report.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::error::{Error, ErrorCode, ErrorKind, Result, log_error};
use crate::model::definition::TableDefinition;

/// A lock or a migration postpones one table, and is reported only if it lasts this long.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);
/// A race with DDL can also raise XX000, but not this often under one definition.
const MAX_SERVER_FAULT_COUNT: u32 = 3;

#[derive(Default)]
pub struct ReadFailures {
    /// By the table's OID.
    tables: BTreeMap<u32, TableFailures>,
}

struct TableFailures {
    definition: Arc<TableDefinition>,
    /// A successful read does not reset it, as other ranges succeed between the attempts at a bad row.
    server_fault_count: u32,
    /// Reads that started before this time may have failed for the same reason as the last counted one.
    last_fault_time: Option<Instant>,
    /// Set from a failure until the next successful read.
    next_warning_time: Option<Instant>,
    reported_error: Option<Error>,
}

/// An error that the same read is likely to raise again: an internal or I/O error, exhausted memory, disk or
/// `temp_file_limit`, or `old_snapshot_threshold`.
pub fn is_server_fault(error: &Error) -> bool {
    matches!(
        error.sqlstate.as_ref(),
        Some([b'X', b'X', ..] | [b'5', b'8', ..] | b"53100" | b"53200" | b"53400" | b"72000")
    )
}

pub fn is_lock_timeout(error: &Error) -> bool {
    error.get_sqlstate() == Some("55P03")
}

/// Whether the error leaves the read's definition and its exported snapshot valid.
pub fn can_repeat_read(error: &Error) -> bool {
    let is_interruption = matches!(error.sqlstate.as_ref(), Some([b'4', b'0', ..] | [b'5', b'3' | b'7', ..]));
    error.code == ErrorCode::PostgresUnavailable || is_interruption || is_lock_timeout(error) || is_server_fault(error)
}

impl ReadFailures {
    /// Returns the error if it must block the pipeline.
    pub fn record_failure(
        &mut self,
        definition: &Arc<TableDefinition>,
        start_time: Instant,
        error: Error,
    ) -> Result<()> {
        if error.kind != ErrorKind::Transient {
            return Err(error);
        }
        log_error!(debug, error, event = "read_failed", "a table read failed");
        let now = Instant::now();
        let table = self.tables.entry(definition.oid).or_insert_with(|| TableFailures {
            definition: Arc::clone(definition),
            server_fault_count: 0,
            last_fault_time: None,
            next_warning_time: None,
            reported_error: None,
        });
        if table.definition != *definition {
            (table.definition, table.server_fault_count) = (Arc::clone(definition), 0);
        }
        if is_server_fault(&error) && Some(start_time) > table.last_fault_time {
            (table.server_fault_count, table.last_fault_time) = (table.server_fault_count + 1, Some(now));
            if table.server_fault_count >= MAX_SERVER_FAULT_COUNT {
                let cause = format!("{}, in {MAX_SERVER_FAULT_COUNT} attempts", error.cause);
                let mend = "see the server's log, which has the whole error; if it is about a row, as for a value whose \
                            text exceeds 1 GB, correct or delete that row";
                return Err(Error { cause, ..error.with_code(ErrorCode::ReadFailing).with_mend(mend) });
            }
        }
        if now >= *table.next_warning_time.get_or_insert(now + WARNING_INTERVAL) {
            log_error!(warn, error, event = "read_retrying", "retrying a table read");
            (table.next_warning_time, table.reported_error) = (Some(now + WARNING_INTERVAL), Some(error));
        }
        Ok(())
    }

    pub fn record_success(&mut self, definition: &TableDefinition) {
        if let Some(table) = self.tables.get_mut(&definition.oid) {
            (table.next_warning_time, table.reported_error) = (None, None);
        }
    }

    pub fn clear_failures(&mut self) {
        self.tables.clear();
    }

    /// The error of a table whose reads have failed for at least `WARNING_INTERVAL`, and are still being attempted.
    pub fn get_reported_error(&self) -> Option<&Error> {
        let is_recent =
            |table: &&TableFailures| table.next_warning_time.is_some_and(|time| time.elapsed() < WARNING_INTERVAL);
        self.tables.values().filter(is_recent).find_map(|table| table.reported_error.as_ref())
    }
}
