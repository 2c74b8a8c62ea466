//! A reference to a running watchdog, which stops when the last connection that uses it is dropped.

use std::sync::{Arc, Weak};

use tokio::sync::Mutex;
use tokio::task::AbortHandle;

/// The second key of the advisory lock that the heartbeat session holds.
pub(super) const HEARTBEAT_LOCK: i32 = 0;
/// The second key of the advisory lock that marks a monitored session.
pub(super) const MONITORED_LOCK: i32 = 1;

/// All connections from one `ConnectOptions` and its clones share a watchdog.
pub(super) type SharedWatchdog = Arc<Mutex<Weak<WatchdogHandle>>>;

pub(super) struct WatchdogHandle {
    /// The first key of both advisory locks.
    pub lock_key: i32,
    pub task: AbortHandle,
}

impl WatchdogHandle {
    /// The statement by which a session becomes monitored.
    pub fn build_registration_query(&self) -> String {
        format!("SELECT pg_advisory_lock_shared({}, {MONITORED_LOCK})", self.lock_key)
    }
}

impl Drop for WatchdogHandle {
    fn drop(&mut self) {
        self.task.abort();
    }
}
