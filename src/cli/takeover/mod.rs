//! `pgsluice takeover`.

mod text;

use tokio::runtime::Handle;

use super::exit_status::ExitStatus;
use super::verify::{create_progress, format_comparison};
use super::{output, terminal};
use crate::client::pipeline::Pipeline;
use crate::error::Result;
use crate::kafka::run_on_thread;
use crate::takeover::{
    DebeziumComparison, SchemaResolver, TakeoverContext, TakeoverPlan, plan_takeover, transfer_pipeline,
};

/// Continue from a Debezium connector's slot and topics, without a load
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pgsluice takeover --slot debezium --dry-run")]
pub struct TakeoverCommand {
    /// The connector's slot.name
    #[arg(long, value_name = "NAME")]
    slot: String,

    /// Change nothing: print the plan and compare Debezium's topics with the tables, also while it runs
    #[arg(long)]
    dry_run: bool,

    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
}

impl TakeoverCommand {
    pub async fn take_over_slot(self, pipeline: &Pipeline) -> Result<ExitStatus> {
        let Some(context) = TakeoverContext::open_connections(pipeline, &self.slot, self.dry_run).await? else {
            output::print_lines([format!("{} has taken over the slot {} already.", pipeline.name, self.slot)])?;
            return Ok(ExitStatus::Success);
        };
        let (pipeline, runtime) = (pipeline.clone(), Handle::current());
        run_on_thread(move || {
            let _runtime_guard = runtime.enter();
            let schemas = SchemaResolver::new(&context);
            let plan = match plan_takeover(&context, &schemas)? {
                Ok(plan) => plan,
                Err(errors) => return Ok(terminal::report_errors(&errors)),
            };
            output::print_lines(text::format_plan(&pipeline, &self.slot, &plan))?;
            if self.dry_run {
                return compare_tables(DebeziumComparison::new(&context, &plan, &schemas)?, &plan);
            }
            runtime.block_on(terminal::require_confirmation(self.yes, "nothing was taken over"))?;
            transfer_pipeline(&context, plan, &schemas)?;
            output::print_lines(["", "Done. Start `pgsluice run`, and do not start the connector again."])?;
            Ok(ExitStatus::Success)
        })
        .await
    }
}

fn compare_tables(mut debezium_comparison: DebeziumComparison, plan: &TakeoverPlan) -> Result<ExitStatus> {
    output::print_lines([""])?;
    let mut comparisons = Vec::new();
    for table in plan.list_compared_tables() {
        let comparison = debezium_comparison.compare_table(table, &create_progress(table))?;
        output::print_lines(format_comparison(&comparison))?;
        comparisons.push(comparison);
    }
    output::print_lines([String::new(), text::format_summary(&comparisons)])?;
    let has_failed = comparisons.iter().any(|comparison| comparison.has_failed());
    Ok(if has_failed { ExitStatus::CheckFailed } else { ExitStatus::Success })
}
