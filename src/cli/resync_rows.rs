//! `pgsluice resync TABLE --where CONDITION`.

use super::exit_status::ExitStatus;
use super::table_target::TableTarget;
use super::{output, stored_state};
use crate::client::pipeline::Pipeline;
use crate::client::row_condition::check_row_condition;
use crate::error::Result;
use crate::model::control_request::{RowCondition, TableAction};
use crate::model::pause::build_paused_error;
use crate::model::row::TableName;
use crate::policy::check_row_resync;

pub async fn request_row_resync(pipeline: &Pipeline, table: TableName, condition: RowCondition) -> Result<ExitStatus> {
    let target = TableTarget::find_table(pipeline, table).await?;
    let TableTarget { table, sql, state, catalog, .. } = &target;
    stored_state::require_table(table, catalog.tables.keys(), &catalog.held_tables)?;
    if target.is_paused {
        return Err(build_paused_error(table).with_context(format_args!("--where is refused for {table}")));
    }
    let definition = &catalog.tables[table];
    check_row_resync(definition, state.table_progress.get(table))?;
    check_row_condition(sql, definition, &condition).await?;
    // This command may lack the config, and so the rules, that the process has.
    if let Some(record) = state.tables.get(table).filter(|record| record.definition.is_restricted)
        && !definition.is_restricted
    {
        check_row_condition(sql, &record.definition, &condition).await?;
    }
    target.send_request(TableAction::ResyncRows(condition)).await?;
    output::print_lines([format!(
        "Requested a resync of the matching rows of {table} in pipeline {}. `pgsluice wait` returns when it has finished.",
        pipeline.name
    )])?;
    Ok(ExitStatus::Success)
}
