//! The lookups that precede a request about one table of a pipeline that has started.

use super::stored_state;
use crate::client::catalog_reader::read_resolved_catalog;
use crate::client::paused_tables::read_paused_tables;
use crate::client::pipeline::Pipeline;
use crate::client::state_access;
use crate::error::Result;
use crate::model::checkpoint::DatabaseIdentity;
use crate::model::control_request::{ControlRequest, TableAction};
use crate::model::pipeline_state::PipelineState;
use crate::model::row::TableName;
use crate::policy::ResolvedCatalog;
use crate::postgres::SqlConnection;
use crate::state::check_own_topics;

pub struct TableTarget<'a> {
    pub pipeline: &'a Pipeline,
    pub table: TableName,
    pub sql: SqlConnection,
    pub state: PipelineState,
    /// It lacks a recorded table that has left the publication.
    pub catalog: ResolvedCatalog,
    /// As of the requests that were sent so far.
    pub is_paused: bool,
    database: DatabaseIdentity,
}

impl<'a> TableTarget<'a> {
    /// Fails unless `table` is published, recorded or paused.
    pub async fn find_table(pipeline: &'a Pipeline, table: TableName) -> Result<Self> {
        let (sql, reader) =
            tokio::try_join!(pipeline.connect_options.connect_sql(), state_access::require_state_reader(pipeline))?;
        check_own_topics(&pipeline.build_cluster()?, &pipeline.name).await?;
        let (state, database) = (reader.build_state()?, DatabaseIdentity::read_current(&sql).await?);
        if !state.has_started() {
            let mend = "it has not created its slot yet, so edit its config or publication, and start `pgsluice run`";
            return Err(state_access::build_pipeline_missing_error(pipeline).with_mend(mend));
        }
        state_access::find_database_mismatch(pipeline, &state, &database).map_or(Ok(()), Err)?;
        let publication = stored_state::get_publication_name(pipeline, &state)?;
        let (catalog, paused_tables) = tokio::try_join!(
            read_resolved_catalog(&sql, publication, pipeline.config.clone(), &state),
            read_paused_tables(pipeline, &state)
        )?;
        let known_tables = catalog.tables.keys().chain(state.tables.keys()).chain(&paused_tables);
        stored_state::require_table(&table, known_tables, &catalog.held_tables)?;
        Ok(Self { pipeline, is_paused: paused_tables.contains(&table), table, sql, state, catalog, database })
    }

    pub async fn send_request(&self, action: TableAction) -> Result<()> {
        let request = ControlRequest::from_table_action(self.table.clone(), action, self.database.clone());
        request.send_to_pipeline(&self.pipeline.build_cluster()?, &self.pipeline.name).await.map(drop)
    }
}
