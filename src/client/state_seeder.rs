//! Writes a pipeline's stored state from outside `run`.
//!
//! The caller must hold the leader lock. As in a leader session, the state is read only after a new producer epoch has
//! fenced the previous leader, and the records of each write take effect together.

use super::pipeline::Pipeline;
use crate::error::Result;
use crate::kafka::{BatchSizer, ReadLimit};
use crate::model::pipeline_state::{PipelineState, StateRecord};
use crate::state::{PendingStateWriter, StateReader, StateWriter};

pub struct ExternalStateWriter(StateWriter);

impl ExternalStateWriter {
    /// Fences the previous leader, and returns the state that it committed.
    pub async fn acquire_epoch(pipeline: &Pipeline) -> Result<(Self, PipelineState)> {
        let (name, cluster) = (&pipeline.name, pipeline.build_cluster()?);
        let writer =
            PendingStateWriter::new(&cluster, name, pipeline.config.kafka.delivery, BatchSizer::with_default_size())?;
        let reader = StateReader::new(&cluster, name).read_records(ReadLimit::LastStableOffset).await?;
        // It writes no rows, so its epoch need only exceed those in the state topic.
        let (writer, state) = writer.acquire_epoch(reader, 0).await?;
        Ok((Self(writer), state))
    }

    /// Commits the table records, table progress, exclusions and checkpoint of `state`, with `other_records`.
    pub async fn commit_state(&mut self, state: PipelineState, other_records: Vec<StateRecord>) -> Result<()> {
        let tables = state.tables.into_values().map(StateRecord::Table);
        let progress =
            state.table_progress.into_iter().map(|(name, progress)| StateRecord::TableProgress(name, progress));
        let excluded = Some(state.excluded_tables).filter(|tables| !tables.is_empty()).map(StateRecord::ExcludedTables);
        let records = tables.chain(progress).chain(excluded).chain(state.checkpoint.map(StateRecord::Checkpoint));
        self.0.store_records(other_records.into_iter().chain(records)).await
    }
}
