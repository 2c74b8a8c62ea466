//! `pgsluice cutover`.

use super::exit_status::ExitStatus;
use super::{output, terminal};
use crate::client::pipeline::Pipeline;
use crate::cutover;
use crate::error::Result;
use crate::postgres::ConnectOptions;

/// Move a running pipeline to an identical copy of its database, such as an upgraded one, without reloading its tables
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  pgsluice cutover --postgres postgres://app@old/clinic --to postgres://app@new/clinic"
)]
pub struct CutoverCommand {
    /// The copy, as a URL or keyword string; omitted parts come from the PG* environment variables,
    /// .pgpass and postgres.password_file
    #[arg(long, value_name = "URL")]
    to: String,
}

impl CutoverCommand {
    pub async fn move_pipeline(self, pipeline: &Pipeline) -> Result<ExitStatus> {
        let copy = pipeline.with_connect_options(ConnectOptions::from_connection_string(&self.to)?);
        let errors = cutover::run_cutover(pipeline, &copy).await?;
        if !errors.is_empty() {
            return Ok(terminal::report_errors(&errors));
        }
        output::print_lines([
            format!(
                "{} now reads {}, and its old slot was dropped. Writes may resume there.",
                copy.name, copy.connect_options
            ),
            format!("Restart `pgsluice run` with that as --postgres, and with --name {}.", copy.name),
        ])?;
        Ok(ExitStatus::Success)
    }
}
