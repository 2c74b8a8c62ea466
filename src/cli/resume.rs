//! `pgsluice resume`.

use super::arguments::parse_table_name;
use super::exit_status::ExitStatus;
use super::table_target::TableTarget;
use super::{output, stored_state};
use crate::client::pipeline::Pipeline;
use crate::client::publication::FilterVerifier;
use crate::error::{ErrorCode, Result};
use crate::model::control_request::{ResyncRequest, TableAction};
use crate::model::definition::TableDefinition;
use crate::model::pipeline_state::PipelineState;
use crate::model::row::TableName;
use crate::model::table_progress::TableProgress;
use crate::policy::{StoredTable, TransitionAction, classify_transition, is_repaired_on_resume};
use crate::postgres::SqlConnection;

/// Send a paused table again, and repair its topic
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pgsluice resume public.orders && pgsluice wait")]
pub struct ResumeCommand {
    /// The table to resume
    #[arg(value_parser = parse_table_name)]
    table: TableName,
}

impl ResumeCommand {
    pub async fn request_resume(self, pipeline: &Pipeline) -> Result<ExitStatus> {
        let target = TableTarget::find_table(pipeline, self.table).await?;
        let TableTarget { table, sql, state, catalog, .. } = &target;
        if !target.is_paused {
            output::print_lines([format!("{table} is not paused.")])?;
            return Ok(ExitStatus::Success);
        }
        if let Some(definition) = catalog.tables.get(table) {
            check_resumable(pipeline, sql, state, definition, &[]).await?;
        }
        target.send_request(TableAction::Resume).await?;
        let stored = state.tables.get(table).zip(state.table_progress.get(table));
        let stored = stored.map(|(record, progress)| StoredTable::new(record, progress, &pipeline.config));
        let outcome = if stored.is_none_or(|stored| is_repaired_on_resume(stored, &pipeline.config)) {
            "`pgsluice wait` returns when it is repaired"
        } else {
            "Its new changes are sent. It has no key and its settings forbid a reload, so it stays stale"
        };
        output::print_lines([format!("Requested that pipeline {} resume {table}. {outcome}.", pipeline.name)])?;
        Ok(ExitStatus::Success)
    }
}

/// Fails if `definition` would block the pipeline once its table is resumed, by `resume` or by one of `resyncs`.
pub async fn check_resumable(
    pipeline: &Pipeline,
    sql: &SqlConnection,
    state: &PipelineState,
    definition: &TableDefinition,
    resyncs: &[&ResyncRequest],
) -> Result<()> {
    let (name, config) = (&definition.name, &*pipeline.config);
    let progress = TableProgress { pause: None, ..state.table_progress.get(name).cloned().unwrap_or_default() };
    let stored = state.tables.get(name).map(|record| StoredTable::new(record, &progress, config));
    let result = match classify_transition(stored, definition, config, resyncs).action {
        // The process may have a key that this command lacks.
        TransitionAction::Blocked(error) if error.code != ErrorCode::HmacKeyInvalid => Err(error),
        _ => {
            let publication = stored_state::get_publication_name(pipeline, state)?;
            FilterVerifier::new(&state.list_definitions()).check_table(sql, publication, definition).await
        }
    };
    result.map_err(|error| error.with_context(format_args!("{name} stays paused, as it would block the pipeline")))
}
