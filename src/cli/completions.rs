//! `pgsluice completions`.

use clap_complete::Shell;

use super::exit_status::ExitStatus;
use super::output;
use crate::error::Result;

/// Print a shell completion script
#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(pgsluice completions bash)")]
pub struct CompletionsCommand {
    /// The shell to generate the script for
    shell: Shell,
}

impl CompletionsCommand {
    pub fn print_script(self, mut command_line: clap::Command) -> Result<ExitStatus> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command_line, "pgsluice", &mut script);
        output::print_lines(String::from_utf8_lossy(&script).replace('\t', "    ").lines())?;
        Ok(ExitStatus::Success)
    }
}
