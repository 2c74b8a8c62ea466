//! Tells other commands that a process is alive and failing, and why. It holds no leader lock between its attempts.
//!
//! The server that fails cannot carry the report, so there are two channels: a `marker` in PostgreSQL and, if
//! PostgreSQL refuses that, a `heartbeat` in Kafka. Both end with the process. While the pipeline has a leader, only
//! that process's report describes the pipeline.

mod heartbeat;
mod marker;

use tokio::time::timeout;

use super::leader_lock::has_leader;
use super::pipeline::Pipeline;
use crate::error::{Error, ErrorCode, ErrorKind, Result};
use crate::postgres::SqlConnection;
use heartbeat::HEARTBEAT_TIMEOUT;
pub use heartbeat::{HEARTBEAT_INTERVAL, append_heartbeat, read_heartbeat};
use marker::read_any_marker;
pub use marker::{read_marker, write_marker};

/// Returns the error with which the pipeline is retrying or blocked, from whichever server responds in time.
pub async fn find_failure(pipeline: &Pipeline) -> Option<Error> {
    let Ok(Ok(sql)) = timeout(HEARTBEAT_TIMEOUT, pipeline.connect_options.connect_sql()).await else {
        return read_heartbeat(pipeline, false).await;
    };
    match read_marker(pipeline, &sql).await.ok()? {
        Some(error) => Some(error),
        None => read_heartbeat(pipeline, has_leader(pipeline, &sql).await.ok()?).await,
    }
}

/// Fails if any process is retrying, because it would continue after its slot or topics were dropped.
pub async fn refuse_if_retrying(pipeline: &Pipeline, sql: &SqlConnection) -> Result<()> {
    let failure = match read_any_marker(pipeline, sql).await? {
        Some(error) => Some(error),
        None => read_heartbeat(pipeline, false).await,
    };
    let Some(error) = failure.filter(|error| error.kind == ErrorKind::Transient) else { return Ok(()) };
    let cause = format!("{} is running, and retrying: {}", pipeline.name, error.cause);
    Err(Error::new(ErrorCode::PipelineRetrying, cause, "stop `pgsluice run` first, and any standby of it"))
}
