//! The command line: parses the arguments, runs one command and prints its result. Each command has its own file.

mod apply;
mod arguments;
mod completions;
mod config_output;
mod cutover;
mod exit_status;
mod import;
mod init;
mod logging;
mod output;
mod pause;
mod plan;
mod progress;
mod resume;
mod resync;
mod resync_rows;
mod run;
mod schema;
mod status;
mod stored_state;
mod table_target;
mod tail;
mod takeover;
mod teardown;
mod terminal;
mod verify;
mod wait;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::client::pipeline::Pipeline;
use crate::config::{Config, GlobalFlags};
use crate::error::Result;
use exit_status::ExitStatus;

#[derive(Parser)]
#[command(version, about)]
struct CommandLine {
    #[command(subcommand)]
    command: CliCommand,
    #[command(flatten)]
    flags: GlobalFlags,
    #[command(flatten)]
    logging: logging::LoggingFlags,
}

#[derive(Subcommand)]
enum CliCommand {
    Run(run::RunCommand),
    Wait(wait::WaitCommand),
    Tail(tail::TailCommand),
    Status(status::StatusCommand),
    Verify(verify::VerifyCommand),
    Resync(resync::ResyncCommand),
    Pause(pause::PauseCommand),
    Resume(resume::ResumeCommand),
    Init(init::InitCommand),
    Import(import::ImportCommand),
    Plan(plan::PlanCommand),
    Apply(apply::ApplyCommand),
    Schema(schema::SchemaCommand),
    Cutover(cutover::CutoverCommand),
    Takeover(takeover::TakeoverCommand),
    Teardown(teardown::TeardownCommand),
    Completions(completions::CompletionsCommand),
}

pub fn main() -> ExitCode {
    let CommandLine { command, flags, logging } = CommandLine::parse();
    logging.install_logger();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("the tokio runtime starts");
    let status =
        runtime.block_on(run_command(command, &flags)).unwrap_or_else(|error| terminal::report_errors(&[error]));
    // A DNS lookup that hangs must not delay the exit.
    runtime.shutdown_background();
    ExitCode::from(status as u8)
}

async fn run_command(command: CliCommand, flags: &GlobalFlags) -> Result<ExitStatus> {
    let build_pipeline = || Pipeline::new(Config::from_flags(flags)?);
    match command {
        CliCommand::Run(command) => command.run_pipeline(Config::from_flags(flags)?, flags).await,
        CliCommand::Wait(command) => command.wait_until_caught_up(&build_pipeline()?).await,
        CliCommand::Tail(command) => command.print_records(&build_pipeline()?).await,
        CliCommand::Status(command) => command.print_status(&build_pipeline()?).await,
        CliCommand::Verify(command) => command.verify_topics(&build_pipeline()?).await,
        CliCommand::Resync(command) => command.request_resync(&build_pipeline()?).await,
        CliCommand::Pause(command) => command.request_pause(&build_pipeline()?).await,
        CliCommand::Resume(command) => command.request_resume(&build_pipeline()?).await,
        CliCommand::Init(command) => command.write_config(flags).await,
        CliCommand::Import(command) => command.write_config(flags),
        CliCommand::Plan(command) => command.print_plan(&build_pipeline()?).await,
        CliCommand::Apply(command) => command.apply_config(&build_pipeline()?).await,
        CliCommand::Schema(command) => command.print_schema(&build_pipeline()?).await,
        CliCommand::Cutover(command) => command.move_pipeline(&build_pipeline()?).await,
        CliCommand::Takeover(command) => command.take_over_slot(&build_pipeline()?).await,
        CliCommand::Teardown(command) => command.tear_down_pipeline(&build_pipeline()?).await,
        CliCommand::Completions(command) => command.print_script(CommandLine::command()),
    }
}
