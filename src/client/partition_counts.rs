//! Finds the tables whose partition count in use differs from their topic's or from the config's.

use super::pipeline::Pipeline;
use crate::error::{Error, Result};
use crate::model::control_request::ResyncRequest;
use crate::model::pipeline_state::PipelineState;
use crate::model::row::TableName;
use crate::policy::{PartitionCounts, find_partition_mismatch, iter_partition_counts};

/// Returns one warning for each such table. It takes one request to Kafka, for any number of topics.
pub async fn read_partition_mismatches(pipeline: &Pipeline, state: &PipelineState) -> Result<Vec<Error>> {
    read_selected_mismatches(pipeline, state, |_, _| true).await
}

/// The warnings that would remain after `purge`, because it cannot give a topic the configured count.
pub async fn read_unadoptable_counts(
    pipeline: &Pipeline,
    state: &PipelineState,
    purge: &ResyncRequest,
) -> Result<Vec<Error>> {
    read_selected_mismatches(pipeline, state, |table, counts| {
        let target_count = counts.get_target_count(&pipeline.config);
        purge.includes_table(table) && counts.configured_count.is_some_and(|count| count != target_count)
    })
    .await
}

async fn read_selected_mismatches(
    pipeline: &Pipeline,
    state: &PipelineState,
    is_selected: impl Fn(&TableName, &PartitionCounts) -> bool,
) -> Result<Vec<Error>> {
    if state.tables.is_empty() {
        return Ok(Vec::new());
    }
    let actual_counts = pipeline.build_cluster()?.list_topics().await?;
    let published_tables = state.tables.iter().filter(|(_, record)| !record.left_publication);
    let mismatches = published_tables.filter_map(|(name, record)| {
        let progress = state.table_progress.get(name).filter(|progress| progress.lost_topics.is_empty())?;
        let counts = iter_partition_counts(record, &pipeline.config, &actual_counts);
        find_partition_mismatch(record, progress, &pipeline.config, counts.filter(|counts| is_selected(name, counts)))
    });
    Ok(mismatches.collect())
}
