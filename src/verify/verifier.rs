//! Runs the comparison of one table after another, and repeats one that a transient error has interrupted.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;

use super::comparison::TableComparison;
use super::context::VerifyContext;
use super::coverage::{self, TableCoverage};
use super::small_tables::find_equal_tables;
use super::table::compare_stored_table;
use crate::client::follower::StateFollower;
use crate::client::pipeline::Pipeline;
use crate::client::preflight::find_server_mismatch;
use crate::client::state_access;
use crate::compare::{ComparisonProgress, TableComparer};
use crate::error::{ErrorCode, ErrorKind, Result, log_error};
use crate::model::checkpoint::DatabaseIdentity;
use crate::model::control_request::{ControlRequest, TableAction};
use crate::model::row::TableName;
use crate::postgres::catalog::check_server_version;
use crate::registry::SchemaRegistry;

const MAX_ATTEMPT_COUNT: u32 = 10;
const RETRY_DELAY_INCREMENT: Duration = Duration::from_millis(200);

/// Created on the async runtime, and used on a blocking thread.
pub struct Verifier {
    context: VerifyContext,
    registry: SchemaRegistry,
    comparer: TableComparer,
    /// With `comparer`, one for each of `load.workers`. They exist only while small tables are compared.
    extra_comparers: Vec<TableComparer>,
}

impl Verifier {
    /// Returns once the pipeline has caught up.
    pub async fn open_connections(pipeline: &Pipeline) -> Result<Self> {
        let pipeline = &pipeline.pin_server().await?;
        let sql = pipeline.connect_options.connect_sql().await?;
        check_server_version(&sql, &pipeline.config)?;
        let (mut follower, database) =
            tokio::try_join!(StateFollower::from_existing_pipeline(pipeline), DatabaseIdentity::read_current(&sql))?;
        if let Some(error) = state_access::find_database_mismatch(pipeline, &follower.state, &database) {
            return Err(error);
        }
        find_server_mismatch(&sql, &pipeline.slot_name, follower.state.checkpoint.as_ref())
            .await?
            .map_or(Ok(()), Err)?;
        follower.wait_until_caught_up_or_stopped(&sql).await?;
        let context = VerifyContext { pipeline: pipeline.clone(), runtime: Handle::current(), sql, follower };
        let registry = pipeline.build_registry()?;
        Ok(Self { comparer: build_comparer(&context, &registry)?, context, registry, extra_comparers: Vec::new() })
    }

    pub fn list_published_tables(&self) -> Vec<TableName> {
        let tables = self.context.follower.state.tables.iter();
        tables.filter(|(_, record)| !record.left_publication).map(|(name, _)| name.clone()).collect()
    }

    /// Checks `table`, or the whole pipeline if it is `None`.
    pub fn check_coverage(&mut self, table: Option<&TableName>) -> Result<TableCoverage> {
        coverage::check_coverage(&mut self.context, table)
    }

    /// Has the pipeline repair each of `tables`, and returns when it has finished.
    pub fn repair_tables(&mut self, tables: &[TableName]) -> Result<()> {
        let VerifyContext { pipeline, runtime, sql, .. } = &self.context;
        runtime.block_on(async {
            let (cluster, database) = (pipeline.build_cluster()?, DatabaseIdentity::read_current(sql).await?);
            for table in tables {
                let request = ControlRequest::from_table_action(table.clone(), TableAction::Repair, database.clone());
                request.send_to_pipeline(&cluster, &pipeline.name).await?;
            }
            Result::<()>::Ok(())
        })?;
        self.context.wait_until_caught_up()
    }

    /// Returns the comparisons of those `tables` that are small and equal their topics, much faster than
    /// [`Self::compare_table`].
    pub fn confirm_small_tables(&mut self, tables: &[TableName]) -> Result<HashMap<TableName, TableComparison>> {
        if tables.len() < 2 {
            return Ok(HashMap::new());
        }
        let load = &self.context.pipeline.config.load;
        while load.max_rows_per_second.is_none() && self.extra_comparers.len() + 1 < load.workers {
            self.extra_comparers.push(build_comparer(&self.context, &self.registry)?);
        }
        let mut comparers = Vec::from_iter(self.extra_comparers.iter_mut().chain([&mut self.comparer]));
        let comparisons = find_equal_tables(&self.context, &mut comparers, tables).unwrap_or_else(|error| {
            log_error!(debug, error, event = "verify_prefetch_failed", "comparing one table after another");
            Vec::new()
        });
        Ok(comparisons.into_iter().map(|comparison| (comparison.table.clone(), comparison)).collect())
    }

    /// Returns `None` if the table has left the publication meanwhile.
    pub fn compare_table(
        &mut self,
        name: &TableName,
        progress: &ComparisonProgress,
    ) -> Result<Option<TableComparison>> {
        // A large table takes `load.workers` connections by itself.
        self.extra_comparers.clear();
        let (context, mut attempt) = (&mut self.context, 1);
        while let Some(record) =
            context.follower.state.tables.get(name).filter(|record| !record.left_publication).cloned()
        {
            let config = Arc::clone(&context.pipeline.config);
            match compare_stored_table(&mut self.comparer, context, &record, &config, progress) {
                Ok(comparison) => return Ok(Some(comparison)),
                Err(error)
                    if error.kind == ErrorKind::Transient
                        && error.code != ErrorCode::SpillFailed
                        && attempt < MAX_ATTEMPT_COUNT =>
                {
                    log_error!(
                        info,
                        error.with_table(name),
                        event = "verify_retrying",
                        attempt,
                        "repeating a comparison"
                    );
                    std::thread::sleep(RETRY_DELAY_INCREMENT * attempt);
                    // The error may have come from the follower, or from a standby's promotion.
                    context.pipeline = context.runtime.block_on(context.pipeline.pin_server())?;
                    context.follower =
                        context.runtime.block_on(StateFollower::from_existing_pipeline(&context.pipeline))?;
                    context.wait_until_caught_up()?;
                    self.comparer = build_comparer(context, &self.registry)?;
                    attempt += 1;
                }
                Err(error) => return Err(error.with_context(format_args!("comparing {name}")).with_table(name)),
            }
        }
        Ok(None)
    }
}

fn build_comparer(context: &VerifyContext, registry: &SchemaRegistry) -> Result<TableComparer> {
    let (pipeline, _runtime_guard) = (&context.pipeline, context.runtime.enter());
    pipeline.build_comparer_with_clients(context.get_publication_name(), pipeline.build_cluster()?, registry.clone())
}
