//! Acquires the leader lock on the replication connection, and keeps it until the stream starts.
//!
//! The server closes that connection when it is idle, so a leader that is paused loses the lock.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::source_server::SourceServer;
use crate::client::leader_lock::{build_token_statement, try_acquire_lock, wait_for_lock};
use crate::client::pipeline::Pipeline;
use crate::error::{Error, ErrorCode, Result};
use crate::postgres::{ReplicationConnection, SqlConnection};
use crate::runtime::monitoring::{ProcessState, ProcessStatus};

const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Attempts at a shorter interval, while the server may not have noticed that the previous leader has disconnected.
const FAST_ATTEMPT_COUNT: u32 = 5;
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
/// Longer than closing a stream may take.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(10);
/// `wal_sender_timeout` applies only while streaming, so `idle_session_timeout` gets its value.
const SET_IDLE_TIMEOUT_SQL: &str = "
    SELECT set_config('idle_session_timeout', greatest(coalesce(nullif(setting::int, 0), 60000), 5000)::text, false)
    FROM pg_settings WHERE name = 'wal_sender_timeout'";

/// Waits as a standby while another process holds the lock.
pub async fn acquire_leader_lock(
    pipeline: &Pipeline,
    server: &mut SourceServer,
    status: &watch::Sender<ProcessStatus>,
) -> Result<()> {
    let replication = &mut server.replication;
    prepare_connection(pipeline, replication, &server.sql).await?;
    for _ in 0..=FAST_ATTEMPT_COUNT {
        if try_acquire_lock(pipeline, replication).await? {
            return Ok(());
        }
        sleep(LOCK_POLL_INTERVAL / FAST_ATTEMPT_COUNT).await;
    }
    tracing::info!(event = "standby_started", "another process holds the leader lock; waiting as a standby");
    status.send_replace(ProcessStatus { condition: ProcessState::Standby, ..ProcessStatus::default() });
    while !try_acquire_lock(pipeline, replication).await? {
        sleep(LOCK_POLL_INTERVAL).await;
    }
    Ok(())
}

/// Moves the lock to `replication` from the connection that `close_holder` closes. It joins the lock's queue first, so
/// that a standby is unlikely to take the lock in between. A timeout cancels the server's wait too.
pub async fn transfer_leader_lock(
    pipeline: &Pipeline,
    replication: &mut ReplicationConnection,
    sql: &SqlConnection,
    close_holder: impl Future<Output = ()>,
) -> Result<()> {
    prepare_connection(pipeline, replication, sql).await?;
    let (result, ()) =
        tokio::join!(biased; timeout(TRANSFER_TIMEOUT, wait_for_lock(pipeline, replication)), close_holder);
    result.unwrap_or_else(|_| {
        let cause = "the new replication connection did not get the leader lock, which requires a new session";
        Err(Error::without_mend(ErrorCode::SessionRestartRequired, cause))
    })
}

async fn prepare_connection(
    pipeline: &Pipeline,
    replication: &mut ReplicationConnection,
    sql: &SqlConnection,
) -> Result<()> {
    let timeout_statement = if sql.get_major_version() >= 14 { SET_IDLE_TIMEOUT_SQL } else { "" };
    replication.run_query(&format!("{}; {timeout_statement}", build_token_statement(pipeline))).await.map(drop)
}

/// Runs `operation`, and meanwhile keeps `replication` from reaching its idle timeout.
pub async fn run_with_keepalive<T>(
    replication: &mut ReplicationConnection,
    operation: impl Future<Output = Result<T>>,
) -> Result<T> {
    let mut operation = std::pin::pin!(operation);
    loop {
        match timeout(KEEPALIVE_INTERVAL, &mut operation).await {
            Ok(result) => return result,
            Err(_) => drop(replication.run_query("SELECT").await?),
        }
    }
}
