//! `pgsluice pause`.

use super::arguments::parse_table_name;
use super::exit_status::ExitStatus;
use super::output;
use super::table_target::TableTarget;
use crate::client::pipeline::Pipeline;
use crate::error::{Error, ErrorCode, Result};
use crate::model::control_request::TableAction;
use crate::model::row::TableName;
use crate::policy::find_unrestorable_changes;

/// Stop sending one table, so that it holds back neither the other tables nor the slot
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pgsluice pause public.orders")]
pub struct PauseCommand {
    /// The table to pause
    #[arg(value_parser = parse_table_name)]
    table: TableName,

    /// Pause although a repair cannot restore every change: with `archive`, `load = false` or an insert-only publication
    #[arg(long)]
    discard_changes: bool,
}

impl PauseCommand {
    pub async fn request_pause(self, pipeline: &Pipeline) -> Result<ExitStatus> {
        let target = TableTarget::find_table(pipeline, self.table).await?;
        let TableTarget { table, state, catalog, .. } = &target;
        let definitions = [state.tables.get(table).map(|record| &record.definition), catalog.tables.get(table)];
        let loss = find_unrestorable_changes(definitions, state.table_progress.get(table), &pipeline.config);
        if let Some(loss) = loss.filter(|_| !self.discard_changes && !target.is_paused) {
            let cause = format!("a repair could not restore every change of {table} during a pause: {loss}");
            let mend = format!("to accept that, run `pgsluice pause {} --discard-changes`", table.to_shell_word());
            return Err(Error::new(ErrorCode::DiscardRequired, cause, mend).with_table(table));
        }
        target.send_request(TableAction::Pause { may_discard_changes: self.discard_changes }).await?;
        let lines = [
            format!(
                "Requested a pause of {table} in pipeline {}. The table is stale until it is resumed.",
                pipeline.name
            ),
            format!(
                "Its unsent and later changes are not sent as events: they arrive only as their outcome, when \
                 `pgsluice resume {}` repairs it.",
                table.to_shell_word()
            ),
        ];
        output::print_lines(lines.into_iter().chain(loss.map(|loss| format!("Some changes are discarded: {loss}."))))?;
        Ok(ExitStatus::Success)
    }
}
