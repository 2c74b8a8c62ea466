//! Finds the tables that are paused, including by requests that the pipeline has yet to apply.

use std::collections::BTreeSet;

use super::pipeline::Pipeline;
use crate::error::Result;
use crate::model::control_request::iter_unapplied_requests;
use crate::model::pipeline_state::PipelineState;
use crate::model::row::TableName;
use crate::state::ControlReader;

/// A process that exits at its startup checks applies no request, so the stored state alone would never show a pause.
pub async fn read_paused_tables(pipeline: &Pipeline, state: &PipelineState) -> Result<BTreeSet<TableName>> {
    let mut paused_tables: BTreeSet<_> = state.iter_paused_tables().cloned().collect();
    let Some(checkpoint) = &state.checkpoint else { return Ok(paused_tables) };
    let cluster = pipeline.build_cluster()?;
    let requests =
        ControlReader::open_topic(&cluster, &pipeline.name, checkpoint.applied_offset).await?.pending_requests;
    let unapplied = iter_unapplied_requests(&requests, 0, &checkpoint.database);
    for (table, is_paused) in unapplied.filter_map(|(_, request)| request.get_pause_change()) {
        if is_paused {
            paused_tables.insert(table.clone());
        } else {
            paused_tables.remove(table);
        }
    }
    Ok(paused_tables)
}
