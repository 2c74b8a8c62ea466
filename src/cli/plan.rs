//! `pgsluice plan`.

use std::io::{self, Write};

use super::exit_status::ExitStatus;
use super::{output, stored_state, terminal};
use crate::client::partition_counts::read_partition_mismatches;
use crate::client::pipeline::Pipeline;
use crate::error::{Result, log_error};
use crate::plan;
use crate::postgres::catalog::check_server_version;

/// Show what `apply` would change, and which rows and columns of each table are sent to Kafka; changes nothing
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pgsluice plan --sql > publication.sql")]
pub struct PlanCommand {
    /// Print only the SQL statements, for a DBA to run
    #[arg(long, conflicts_with = "json")]
    sql: bool,

    /// Print the plan as JSON
    #[arg(long)]
    json: bool,

    /// Exit with code 3 if `apply` would change the database or drop a rule
    #[arg(long)]
    check: bool,

    /// List the grants for this role, which `run` will connect as [default: the connected role]
    #[arg(long)]
    role: Option<String>,
}

impl PlanCommand {
    pub async fn print_plan(self, pipeline: &Pipeline) -> Result<ExitStatus> {
        let sql = pipeline.connect_options.connect_sql().await?;
        check_server_version(&sql, &pipeline.config)?;
        let state = stored_state::read_state_for_plan(pipeline, &sql).await?.unwrap_or_default();
        let mut plan = plan::build_plan(&sql, pipeline, &state, self.role.as_deref()).await?;
        plan.diagnostics.warnings.extend(read_partition_mismatches(pipeline, &state).await?);
        if self.json {
            output::print_json(&plan::PlanReport::from(&plan))?;
        } else if self.sql {
            let changed_tables = plan.tables.iter().filter(|table| table.change != plan::TableChange::Unchanged);
            for warning in &plan.diagnostics.warnings {
                log_error!(warn, warning, event = "plan_warning", "the plan has a warning");
            }
            for table in changed_tables {
                for reason in &table.restrictions {
                    tracing::warn!(event = "ddl_restricted", table = %table.table, reason, "the plan restricts DDL");
                }
            }
            // Escaping a character would change what a statement means.
            let script: String = plan.format_script().into_iter().map(|line| line + "\n").collect();
            io::stdout().write_all(script.as_bytes()).map_err(output::build_output_error)?;
        } else {
            output::print_lines(
                plan.format_changes()
                    .into_iter()
                    .chain(plan.format_access())
                    .chain([String::new(), plan.format_summary()]),
            )?;
        }
        // With --sql or --role the output is for a DBA, so this role need not be able to run `apply`.
        let is_for_apply = !self.sql && self.role.is_none();
        let apply_errors = plan.access.list_apply_errors();
        Ok(match &plan.diagnostics.errors[..] {
            [] if self.check && (!plan.steps.is_empty() || plan.drops_rules) => ExitStatus::CheckFailed,
            [] if is_for_apply && !apply_errors.is_empty() => terminal::report_errors(&apply_errors),
            [] => ExitStatus::Success,
            errors => terminal::report_errors(errors),
        })
    }
}
