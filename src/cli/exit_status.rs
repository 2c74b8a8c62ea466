//! The exit codes, which are public interface.

use crate::error::{Error, ErrorKind};

#[derive(Clone, Copy)]
pub enum ExitStatus {
    Success = 0,
    Failure = 1,
    UsageError = 2,
    /// `verify`, `status --check` or `plan --check` ran, and its check did not pass.
    CheckFailed = 3,
}

impl ExitStatus {
    pub fn from_errors(errors: &[Error]) -> Self {
        if errors.iter().all(|error| error.kind == ErrorKind::Usage) { Self::UsageError } else { Self::Failure }
    }
}
