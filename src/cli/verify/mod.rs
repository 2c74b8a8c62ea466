//! `pgsluice verify`.

mod report;
mod text;

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish};

use super::arguments::parse_table_name;
use super::exit_status::ExitStatus;
use super::{output, progress, stored_state};
use crate::client::pipeline::Pipeline;
use crate::compare::ComparisonProgress;
use crate::error::Result;
use crate::kafka::run_on_thread;
use crate::model::row::TableName;
use crate::verify::{TableComparison, Verifier};
use report::VerifyReport;
pub use text::format_comparison;

const TABLES_PER_BATCH: usize = 250;

/// Compare the topics with the published tables, also during writes, and list the keys that differ
#[derive(clap::Args)]
#[command(after_help = "The pipeline must be running. A difference gives exit code 3.\n\n\
                        Example:\n  pgsluice verify public.orders")]
pub struct VerifyCommand {
    /// The table to compare [default: every table]
    #[arg(value_parser = parse_table_name)]
    table: Option<TableName>,

    /// Have the pipeline send the rows and the deletes that differ, then compare again; a table without a key is
    /// reloaded
    #[arg(long)]
    repair: bool,

    /// Print the report as JSON, with up to 100 keys per table and kind of difference
    #[arg(long)]
    json: bool,
}

impl VerifyCommand {
    pub async fn verify_topics(self, pipeline: &Pipeline) -> Result<ExitStatus> {
        let spinner = start_spinner("waiting for the pipeline to catch up".into());
        let verifier = Verifier::open_connections(pipeline).await?;
        drop(spinner);
        run_on_thread(move || self.compare_tables(verifier)).await
    }

    fn compare_tables(self, mut verifier: Verifier) -> Result<ExitStatus> {
        let mut tables = verifier.list_published_tables();
        let coverage = verifier.check_coverage(self.table.as_ref())?;
        if let Some(table) = &self.table {
            if coverage.errors.is_empty() {
                stored_state::require_table(table, tables.iter(), &coverage.held_tables)?;
            }
            tables.retain(|name| name == table);
        }
        let mut comparisons = Vec::new();
        for batch in tables.chunks(TABLES_PER_BATCH) {
            let mut confirmed = verifier.confirm_small_tables(batch)?;
            for table in batch {
                comparisons.extend(match confirmed.remove(table) {
                    Some(comparison) => Some(self.print_comparison(comparison)?),
                    None => self.compare_table(&mut verifier, table, None)?,
                });
            }
        }
        if self.repair {
            comparisons = self.repair_tables(&mut verifier, comparisons)?;
        }
        let has_failed = comparisons.iter().any(TableComparison::has_failed) || !coverage.errors.is_empty();
        if self.json {
            output::print_json(&VerifyReport::new(has_failed, &comparisons, &coverage))?;
        } else {
            let summary = text::format_summary(&comparisons, &coverage);
            output::print_lines(text::format_coverage(&coverage).chain([String::new(), summary]))?;
        }
        Ok(if has_failed { ExitStatus::CheckFailed } else { ExitStatus::Success })
    }

    /// Compares each repaired table again, and replaces its comparison.
    fn repair_tables(
        &self,
        verifier: &mut Verifier,
        comparisons: Vec<TableComparison>,
    ) -> Result<Vec<TableComparison>> {
        let differing = comparisons.iter().filter(|comparison| comparison.needs_repair());
        let tables: Vec<_> = differing.map(|comparison| comparison.table.clone()).collect();
        if tables.is_empty() {
            return Ok(comparisons);
        }
        let spinner = start_spinner(format!("repairing {}", output::format_count(tables.len() as u64, "table")));
        verifier.repair_tables(&tables)?;
        drop(spinner);
        let compare_again = |comparison: TableComparison| match comparison.needs_repair() {
            true => self.compare_table(verifier, &comparison.table.clone(), Some(comparison)).transpose(),
            false => Some(Ok(comparison)),
        };
        comparisons.into_iter().filter_map(compare_again).collect()
    }

    /// Shows the progress, and prints the result.
    fn compare_table(
        &self,
        verifier: &mut Verifier,
        table: &TableName,
        before_repair: Option<TableComparison>,
    ) -> Result<Option<TableComparison>> {
        let Some(mut comparison) = verifier.compare_table(table, &create_progress(table))? else {
            tracing::warn!(event = "verify_skipped", %table, "the table has left the publication");
            return Ok(None);
        };
        comparison.before_repair = before_repair.map(Box::new);
        self.print_comparison(comparison).map(Some)
    }

    /// Prints nothing if the output is JSON.
    fn print_comparison(&self, comparison: TableComparison) -> Result<TableComparison> {
        if !self.json {
            output::print_lines(text::format_comparison(&comparison))?;
        }
        Ok(comparison)
    }
}

/// Its bar is shown until it is dropped.
pub fn create_progress(table: &TableName) -> ComparisonProgress {
    let bar = progress::create_bar(table);
    ComparisonProgress::with_listener(move |fraction, row_count| progress::update_bar(&bar, fraction, row_count))
}

fn start_spinner(message: String) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(message).with_finish(ProgressFinish::AndClear);
    let spinner = output::PROGRESS_BARS.add(spinner);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}
