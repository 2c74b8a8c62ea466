//! `pgsluice run`.

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::arguments::parse_table_name;
use super::exit_status::ExitStatus;
use super::{logging, progress, terminal};
use crate::client::pipeline::Pipeline;
use crate::client::setup::{SetupResult, check_setup};
use crate::client::state_access;
use crate::config::{Config, GlobalFlags};
use crate::error::Result;
use crate::model::row::TableName;
use crate::runtime::{
    ProcessStatus, RunOptions, SetupHandover, http, log_expiring_topics, poll_slot_while_failing, supervise_sessions,
};

/// Check the setup, load the existing rows and stream changes to Kafka
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  pgsluice run --postgres postgres://app@db/clinic --brokers kafka:9092 --publication pub"
)]
pub struct RunCommand {
    /// Create a publication with this table, unless that would make writes to it fail; repeatable
    #[arg(long = "table", value_name = "TABLE", value_parser = parse_table_name)]
    tables: Vec<TableName>,

    /// Use a temporary slot, which is dropped on exit; each start reloads every table
    #[arg(long)]
    temporary: bool,

    /// Exit once every transaction committed before the start is in Kafka
    #[arg(long)]
    until_caught_up: bool,

    /// Create the slot even though max_slot_wal_keep_size is unlimited, which lets the slot fill the server's disk
    #[arg(long, env = "PGSLUICE_UNBOUNDED_WAL", value_parser = clap::builder::BoolishValueParser::new())]
    unbounded_wal: bool,

    /// Start although the config lacks rules that the pipeline has enforced so far, and send the data that they
    /// withheld
    #[arg(long)]
    drop_rules: bool,
}

impl RunCommand {
    pub async fn run_pipeline(self, mut config: Config, flags: &GlobalFlags) -> Result<ExitStatus> {
        config.postgres.unbounded_wal |= self.unbounded_wal;
        config.flag_tables.clone_from(&self.tables);
        let default_pipeline = Pipeline::new(config.clone())?;
        if default_pipeline.get_publication_name().is_err() {
            config.publication.name = if self.tables.is_empty() {
                find_last_publication(&default_pipeline).await
            } else {
                Some(default_pipeline.slot_name)
            };
        }
        let mut pipeline = Pipeline::new(config)?.with_config_reload(flags);
        pipeline.drop_rules = self.drop_rules;
        logging::set_pipeline_name(&pipeline.name);
        pipeline.get_publication_name()?;
        let (registry, mut stop) = (pipeline.build_registry()?, listen_for_stop_signal());
        let options = RunOptions { temporary: self.temporary, until_caught_up: self.until_caught_up };
        let (status, status_receiver) = watch::channel(ProcessStatus::default());

        let http_result = http::start_http_server(&pipeline, status_receiver.clone(), &registry).await;
        let SetupResult { mut errors, state, connections } = tokio::select! {
            result = check_setup(&pipeline, &registry, self.temporary, &self.tables) => result,
            _ = stop.wait_for(|is_stopping| *is_stopping) => return Ok(ExitStatus::Success),
        };
        errors.extend(http_result.err());
        if !errors.is_empty() {
            return Ok(terminal::report_errors(&errors));
        }

        let (source, status_url) = (&pipeline.connect_options, format!("http://{}/", pipeline.config.listen));
        tracing::info!(event = "pipeline_started", %source, %status_url, "the pipeline has started");
        let setup = SetupHandover { connections, has_checkpoint: state.checkpoint.is_some() };
        tokio::spawn(log_expiring_topics(pipeline.clone(), state, status_receiver.clone()));
        tokio::spawn(progress::show_load_progress(status_receiver));
        tokio::spawn(poll_slot_while_failing(pipeline.clone(), status.clone()));
        let result = supervise_sessions(pipeline.clone(), &registry, options, setup, &status, stop).await;
        if !self.temporary {
            tracing::info!(
                event = "pipeline_stopped",
                slot = pipeline.slot_name,
                mend = "to drop the slot, run `pgsluice teardown` with the same settings",
                "stopped; the slot retains WAL for the next run"
            );
        }
        result.map(|()| ExitStatus::Success)
    }
}

/// Returns the checkpoint's publication, or `None` if the state cannot be read.
async fn find_last_publication(pipeline: &Pipeline) -> Option<String> {
    let state = state_access::open_state_reader(pipeline).await.ok()??.build_state().ok()?;
    Some(state.checkpoint?.publication).filter(|name| !name.is_empty())
}

/// The value becomes true on SIGTERM or SIGINT. A second signal exits immediately, which also loses no data.
fn listen_for_stop_signal() -> watch::Receiver<bool> {
    let install_handler = |kind| signal(kind).expect("a signal handler can be installed");
    let (mut terminate, mut interrupt) =
        (install_handler(SignalKind::terminate()), install_handler(SignalKind::interrupt()));
    let (sender, receiver) = watch::channel(false);
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            if sender.send_replace(true) {
                std::process::exit(ExitStatus::Failure as i32);
            }
        }
    });
    receiver
}
