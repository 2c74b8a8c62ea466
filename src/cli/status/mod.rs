//! `pgsluice status`. It queries PostgreSQL and Kafka, not the process, and prints a partial report if one is down.

mod collect;
mod report;
mod text;

use std::time::Duration;

use super::arguments::parse_duration;
use super::exit_status::ExitStatus;
use super::{output, terminal};
use crate::client::pipeline::Pipeline;
use crate::error::Result;
use crate::model::table_state::TableState;
use collect::{PipelineCondition, PipelineStatus, collect_status};
use report::StatusReport;

/// Show the pipeline's state, its lag, the WAL that its slot retains, and each table's progress
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pgsluice status --check --max-lag 60s")]
pub struct StatusCommand {
    /// Print the report as JSON, with every table
    #[arg(long)]
    json: bool,

    /// Exit with code 3 if the pipeline is not running or exceeds --max-lag, a table is stale, the outbox topic was
    /// deleted, or the publication makes writes fail
    #[arg(long)]
    check: bool,

    /// The maximum lag that --check accepts [default: no limit]
    #[arg(long, value_name = "SECONDS", value_parser = parse_duration, requires = "check")]
    max_lag: Option<Duration>,
}

impl StatusCommand {
    pub async fn print_status(self, pipeline: &Pipeline) -> Result<ExitStatus> {
        let status = collect_status(pipeline).await;
        if self.json {
            output::print_json(&StatusReport::from(&status))?;
        } else {
            output::print_lines(text::format_status(&status))?;
        }
        if !status.errors.is_empty() {
            return Ok(terminal::report_errors(&status.errors));
        }
        let failures = if self.check { self.list_check_failures(&status) } else { Vec::new() };
        failures.iter().for_each(|failure| eprintln!("check failed: {}", output::escape_control_characters(failure)));
        Ok(if failures.is_empty() { ExitStatus::Success } else { ExitStatus::CheckFailed })
    }

    fn list_check_failures(&self, status: &PipelineStatus) -> Vec<String> {
        let mut failures = Vec::new();
        if status.condition != PipelineCondition::Running {
            let detail = status.get_failure().map(|error| format!(": {}", output::format_error(error)));
            failures.push(format!("the pipeline is {}{}", status.condition.get_name(), detail.unwrap_or_default()));
        }
        match (self.max_lag, status.lag_seconds) {
            (Some(max_lag), Some(lag)) if lag > max_lag.as_secs_f64() => {
                failures.push(format!("the lag of {lag:.1} s is above {}", humantime::format_duration(max_lag)));
            }
            (Some(_), None) => failures.push("the lag is not known".into()),
            _ => {}
        }
        let stale_count = status.tables.iter().filter(|table| matches!(table.state, TableState::Stale { .. })).count();
        failures.extend((stale_count > 0).then(|| output::format_count(stale_count as u64, "stale table")));
        let errors = status.table_errors.iter().chain(&status.outbox_error).chain(&status.write_errors);
        failures.extend(errors.map(output::format_error));
        failures
    }
}
