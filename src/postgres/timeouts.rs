//! The timeouts by which the server releases the locks and snapshots of a process that has stopped responding.
//!
//! `idle_in_transaction_session_timeout` terminates a backend that waits for a statement, and `tcp_user_timeout` one
//! that is blocked in a write. A running process resets the first with keepalives and the second by reading, so neither
//! limits the duration of a transaction. `watchdog` covers the cases where neither applies.

use std::time::Duration;

pub(super) const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
/// The default for an SQL session, as the application's queries can queue behind its table locks.
pub(super) const LOCK_HOLDER_TIMEOUT: &str = "5s";
/// For a transaction that holds only a snapshot.
pub(super) const SNAPSHOT_HOLDER_TIMEOUT: &str = "30s";
