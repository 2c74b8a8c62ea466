//! Reads a pipeline's committed state from another process. It never fences the leader.

use std::time::Duration;

use super::pipeline::Pipeline;
use crate::error::{Error, ErrorCode, Result};
use crate::kafka::{Cluster, ReadLimit};
use crate::model::checkpoint::DatabaseIdentity;
use crate::model::pipeline_state::{PipelineState, get_state_topic};
use crate::state::StateReader;

/// Short, because a user is waiting for the command.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns a reader that has read every committed record, or `None` if the pipeline has never run.
pub async fn open_state_reader(pipeline: &Pipeline) -> Result<Option<StateReader>> {
    read_state_topic(pipeline, &pipeline.build_cluster()?).await
}

/// Like [`open_state_reader`], but fails if the pipeline has never run.
pub async fn require_state_reader(pipeline: &Pipeline) -> Result<StateReader> {
    require_state_topic(pipeline, &pipeline.build_cluster()?).await
}

pub(super) async fn require_state_topic(pipeline: &Pipeline, cluster: &Cluster) -> Result<StateReader> {
    read_state_topic(pipeline, cluster).await?.ok_or_else(|| build_pipeline_missing_error(pipeline))
}

async fn read_state_topic(pipeline: &Pipeline, cluster: &Cluster) -> Result<Option<StateReader>> {
    let topic = get_state_topic(&pipeline.name);
    cluster.preconnect_consumer(topic.clone());
    if !cluster.check_connection(CONNECT_TIMEOUT).await?.contains_key(&topic) {
        return Ok(None);
    }
    StateReader::new(cluster, &pipeline.name).read_records(ReadLimit::LastStableOffset).await.map(Some)
}

pub fn build_pipeline_missing_error(pipeline: &Pipeline) -> Error {
    let cause = format!("Kafka has no pipeline named {}", pipeline.name);
    Error::new(ErrorCode::PipelineNotFound, cause, "start it with `pgsluice run`, or give its --name")
}

/// Returns an error if the checkpoint in `state` records another database than `database`.
pub fn find_database_mismatch(
    pipeline: &Pipeline,
    state: &PipelineState,
    database: &DatabaseIdentity,
) -> Option<Error> {
    let recorded = &state.checkpoint.as_ref()?.database;
    (!recorded.is_same_as(database)).then(|| {
        let cause =
            format!("the topics of {} are written from another database, named {}", pipeline.name, recorded.name);
        Error::new(ErrorCode::DatabaseMismatch, cause, "connect to that database, or give this one's --name")
    })
}
