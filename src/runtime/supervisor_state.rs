//! What the supervisor and its sessions pass to each other.
//!
//! None of it is needed for correctness: a new process starts with the default, and the checkpoint alone.

use super::event_loop::FailedKeylessLoads;
use super::monitoring::CommitMetrics;
use super::stream_failures::StreamFailures;
use crate::kafka::BatchSizer;
use crate::model::checkpoint::DatabaseIdentity;
use crate::postgres::{Backend, QueryCanceller, ReplicationConnection, SqlConnection};

#[derive(Clone, Copy, Default)]
pub struct RunOptions {
    pub temporary: bool,
    pub until_caught_up: bool,
}

/// What the setup checks leave to the first session, so that it need not repeat their round trips.
#[derive(Default)]
pub struct SetupHandover {
    pub connections: Option<(SqlConnection, ReplicationConnection)>,
    /// The state topic has a checkpoint, so it is not another program's.
    pub has_checkpoint: bool,
}

/// Why a session ended without an error.
pub(super) enum SessionEnd {
    Stopped,
    Reconnect,
}

/// The state that outlives a session.
#[derive(Default)]
pub(super) struct SupervisorState {
    pub setup: SetupHandover,
    /// The control topic's end offset when this process first read it.
    pub initial_control_offset: Option<i64>,
    pub last_attempt: Option<SessionAttempt>,
    pub stream_failures: StreamFailures,
    pub failed_keyless_loads: FailedKeylessLoads,
    /// The offset of the control request that `--until-caught-up` waits for.
    pub wait_request_offset: Option<i64>,
    /// The last walsender. Until the server notices that its connection has ended, it holds the lock and the slot.
    pub last_backend: Option<Backend>,
    /// Cancels a running slot creation, which the server would otherwise continue after this process has exited.
    pub slot_creation_canceller: Option<QueryCanceller>,
    /// A checkpoint of this process has recorded the loads that `load_at_start` requests.
    pub has_committed: bool,
    pub commit_metrics: CommitMetrics,
    pub batch_sizer: BatchSizer,
}

/// What a session found after it had acquired the leader lock.
pub(super) struct SessionAttempt {
    pub database: DatabaseIdentity,
    pub control_end_offset: i64,
}
