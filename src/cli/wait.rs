//! `pgsluice wait`.

use std::time::Duration;

use super::arguments::parse_duration;
use super::exit_status::ExitStatus;
use super::progress::RepairDisplay;
use super::terminal;
use crate::client::failure;
use crate::client::follower::StateFollower;
use crate::client::pipeline::Pipeline;
use crate::error::{Error, ErrorCode, ErrorKind, Result, log_error};

/// Wait until every transaction committed so far is readable in Kafka, and all loads and repairs have finished
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pgsluice wait --timeout 60")]
pub struct WaitCommand {
    /// Fail after this long [default: no limit]
    #[arg(long, value_name = "SECONDS", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

impl WaitCommand {
    pub async fn wait_until_caught_up(self, pipeline: &Pipeline) -> Result<ExitStatus> {
        let timeout = self.timeout.unwrap_or(Duration::MAX);
        let caught_up = async {
            let mut follower = StateFollower::wait_for_pipeline(pipeline).await?;
            let mut display = RepairDisplay::default();
            follower.follow_until_caught_up(|state| display.show_repairs(state)).await.map(|()| follower.state)
        };
        let state = match tokio::time::timeout(timeout, caught_up).await {
            Ok(state) => state?,
            Err(_) => return Err(build_timeout_error(pipeline, timeout).await),
        };
        for error in state.list_stale_errors() {
            log_error!(warn, error, event = "table_stale", "the table is stale");
        }
        for error in state.iter_row_resync_errors() {
            log_error!(warn, error, event = "resync_cancelled", "a resync of matching rows was cancelled");
        }
        let errors = state.list_delivery_errors();
        Ok(if errors.is_empty() { ExitStatus::Success } else { terminal::report_errors(&errors) })
    }
}

async fn build_timeout_error(pipeline: &Pipeline, timeout: Duration) -> Error {
    let cause = format!("{} has not caught up after {}", pipeline.name, humantime::format_duration(timeout));
    match failure::find_failure(pipeline).await {
        Some(error) if error.kind == ErrorKind::Transient => {
            error.with_context(format_args!("{cause}, and is retrying"))
        }
        Some(error) => error.with_context(format_args!("{cause}, and is blocked")),
        None => {
            Error::new(ErrorCode::WaitTimeout, cause, "check that `pgsluice run` is running, and see `pgsluice status`")
        }
    }
}
