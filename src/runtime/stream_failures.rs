//! Distinguishes a stream error that repeats at one LSN from an outage.
//!
//! The SQLSTATE does not: XX000 is raised both by a race with DDL and by a value that the server can never send, and a
//! walsender that crashes on a row sends none. Only attempts that get no further than an earlier one are counted.

use crate::error::{Error, ErrorCode, ErrorKind};
use crate::model::lsn::Lsn;

/// The attempt that blocks. The one before it may already replace the slot, so a pending `resync --all` never blocks.
const BLOCKING_ATTEMPT_NUMBER: u32 = 3;
/// This many lost connections at one LSN are treated as an outage. Later ones count as failed attempts.
const TOLERATED_DISCONNECT_COUNT: u32 = 2;
/// Connection errors, conflicts with other transactions, shutdowns, and objects that are in use or locked.
const OUTAGE_SQLSTATES: [&str; 5] = ["08", "40", "57", "55006", "55P03"];
const STREAM_FAILING_MEND: &str = "see the server's log for the cause, and correct or delete the row; then run `pgsluice resync --all`, \
                    which creates a new slot and loads every table again";

/// The stream errors of consecutive sessions.
#[derive(Default)]
pub(super) struct StreamFailures {
    /// The stream failed in the transaction that follows this LSN, and not because of an outage.
    pub failed_after_lsn: Option<Lsn>,
    /// Set if that error was transient.
    transient_errors: Option<FailureSeries>,
    disconnects: Option<FailureSeries>,
}

/// Consecutive failures without progress.
#[derive(Clone, Copy)]
struct FailureSeries {
    /// The highest LSN that an attempt reached. Keepalives make it vary before one transaction.
    lsn: Lsn,
    attempt_count: u32,
}

impl StreamFailures {
    /// Returns the error that ends the session, which is definite once it has repeated after `lsn`.
    pub fn record_error(&mut self, error: Error, lsn: Lsn) -> Error {
        if is_outage(&error) {
            return error;
        }
        self.failed_after_lsn = Some(lsn);
        self.transient_errors =
            (error.kind == ErrorKind::Transient).then(|| FailureSeries::from_previous(self.transient_errors, lsn));
        match self.transient_errors.filter(|series| series.attempt_count >= BLOCKING_ATTEMPT_NUMBER) {
            Some(series) => escalate_error(error, series.lsn),
            None => error,
        }
    }

    /// Like [`Self::record_error`], for a connection that was lost at `lsn` while the stream had a backlog.
    pub fn record_disconnect(&mut self, error: Error, lsn: Lsn) -> Error {
        let series = *self.disconnects.insert(FailureSeries::from_previous(self.disconnects, lsn));
        if series.attempt_count > TOLERATED_DISCONNECT_COUNT { self.record_error(error, lsn) } else { error }
    }

    /// `failed_after_lsn`, if the error there was transient.
    pub fn get_retried_lsn(&self) -> Option<Lsn> {
        self.transient_errors.and(self.failed_after_lsn)
    }

    /// Whether only a new slot can get past the last error.
    pub fn is_new_slot_required(&self) -> bool {
        self.failed_after_lsn.is_some()
            && self.transient_errors.is_none_or(|series| series.attempt_count >= BLOCKING_ATTEMPT_NUMBER - 1)
    }
}

impl FailureSeries {
    fn from_previous(previous: Option<Self>, lsn: Lsn) -> Self {
        match previous.filter(|previous| lsn <= previous.lsn) {
            Some(previous) => Self { attempt_count: previous.attempt_count.saturating_add(1), ..previous },
            None => Self { lsn, attempt_count: 1 },
        }
    }
}

/// Whether the connection ended without an error message from the server.
pub(super) fn is_disconnect(error: &Error) -> bool {
    error.code == ErrorCode::PostgresUnavailable && error.sqlstate.is_none()
}

fn is_outage(error: &Error) -> bool {
    let is_outage_sqlstate = |sqlstate: &str| OUTAGE_SQLSTATES.iter().any(|prefix| sqlstate.starts_with(prefix));
    error.kind == ErrorKind::Transient && error.get_sqlstate().is_some_and(is_outage_sqlstate)
}

fn escalate_error(error: Error, lsn: Lsn) -> Error {
    let mend =
        error.mend.as_ref().map_or(STREAM_FAILING_MEND.into(), |mend| format!("{mend}; or {STREAM_FAILING_MEND}"));
    let error = error.with_context(format_args!("the stream fails repeatedly after LSN {lsn}"));
    error.with_code(ErrorCode::StreamFailing).with_mend(mend)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_error(sqlstate: Option<&[u8; 5]>) -> Error {
        Error { sqlstate: sqlstate.copied(), ..Error::without_mend(ErrorCode::PostgresUnavailable, "") }
    }

    /// Returns the number, from 1, of the first attempt that blocks.
    fn find_blocking_attempt(sqlstate: Option<&[u8; 5]>, lsns: &[u64]) -> Option<usize> {
        let mut failures = StreamFailures::default();
        let mut record_attempt = |lsn| match build_error(sqlstate) {
            error if is_disconnect(&error) => failures.record_disconnect(error, Lsn(lsn)),
            error => failures.record_error(error, Lsn(lsn)),
        };
        lsns.iter().position(|&lsn| record_attempt(lsn).code == ErrorCode::StreamFailing).map(|index| index + 1)
    }

    #[test]
    fn only_errors_without_progress_block() {
        assert_eq!(find_blocking_attempt(Some(b"XX000"), &[7, 5, 7]), Some(3));
        assert_eq!(find_blocking_attempt(Some(b"53200"), &[7, 7, 7]), Some(3));
        assert_eq!(find_blocking_attempt(Some(b"XX000"), &[5, 5, 7, 7, 9]), None);
    }

    #[test]
    fn a_shutdown_or_a_connection_error_never_blocks() {
        assert_eq!(find_blocking_attempt(Some(b"57P01"), &[7; 9]), None);
        assert_eq!(find_blocking_attempt(Some(b"08006"), &[7; 9]), None);
    }

    #[test]
    fn the_fifth_disconnect_without_progress_blocks() {
        assert_eq!(find_blocking_attempt(None, &[7; 9]), Some(5));
        assert_eq!(find_blocking_attempt(None, &[5, 5, 5, 5, 7, 7, 7, 7, 9]), None);
    }
}
