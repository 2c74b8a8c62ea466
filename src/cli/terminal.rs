//! Prints the errors that end a command, and asks for confirmation, on standard error.

use std::io::{self, IsTerminal};

use super::exit_status::ExitStatus;
use super::logging::is_json_format;
use super::output::{escape_control_characters, format_cause};
use crate::error::{Error, ErrorCode, Result, log_error};
use crate::kafka::run_on_thread;

pub fn report_errors(errors: &[Error]) -> ExitStatus {
    for error in errors {
        if is_json_format() {
            log_error!(error, error, event = "command_failed", "the command failed");
        } else {
            eprintln!("error[{}]: {}", error.code.as_str(), escape_control_characters(&format_cause(error)));
            error.mend.iter().for_each(|mend| eprintln!(" mend: {}", escape_control_characters(mend)));
        }
    }
    ExitStatus::from_errors(errors)
}

/// Blocks until a line is entered. It is empty at the end of the input.
pub fn read_answer(prompt: &str) -> String {
    eprint!("{prompt}");
    io::stdin().lines().next().and_then(Result::ok).unwrap_or_default().trim().to_owned()
}

/// Asks the user unless `has_yes_flag` is set. Without confirmation, it fails with a cause that starts with
/// `consequence`.
pub async fn require_confirmation(has_yes_flag: bool, consequence: &str) -> Result<()> {
    if has_yes_flag {
        return Ok(());
    }
    if !io::stdin().is_terminal() {
        let cause = format!("{consequence}, as there is no terminal to ask for confirmation");
        return Err(Error::new(ErrorCode::ConfirmationRequired, cause, "add --yes"));
    }
    match run_on_thread(|| Ok(read_answer("Continue? [y/N] "))).await?.to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Error::without_mend(ErrorCode::ConfirmationDeclined, consequence)),
    }
}
