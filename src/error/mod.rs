//! The one error type: a stable code, what failed (`cause`), and what the operator does about it (`mend`).
//!
//! No field may hold a secret or a row's value, because errors reach logs, the state topic and the HTTP port.

mod codes;

use std::fmt;

pub use codes::{ErrorCode, ErrorKind};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub code: ErrorCode,
    /// The kind of `code`, unless the error was stored under an unknown code or a caller has escalated it.
    pub kind: ErrorKind,
    pub cause: String,
    pub mend: Option<String>,
    /// The qualified name of the table that it concerns.
    pub table: Option<Box<str>>,
    pub sqlstate: Option<[u8; 5]>,
}

impl Error {
    pub fn new(code: ErrorCode, cause: impl Into<String>, mend: impl Into<String>) -> Self {
        Self::without_mend(code, cause).with_mend(mend)
    }

    pub fn without_mend(code: ErrorCode, cause: impl Into<String>) -> Self {
        Self { code, kind: code.get_kind(), cause: cause.into(), mend: None, table: None, sqlstate: None }
    }

    /// Replaces the code, and the kind with it.
    pub fn with_code(self, code: ErrorCode) -> Self {
        Self { code, kind: code.get_kind(), ..self }
    }

    pub fn with_mend(self, mend: impl Into<String>) -> Self {
        Self { mend: Some(mend.into()), ..self }
    }

    pub fn with_table(self, table: impl fmt::Display) -> Self {
        Self { table: Some(table.to_string().into()), ..self }
    }

    /// Prefixes the cause with the operation that failed, or with its object.
    pub fn with_context(self, context: impl fmt::Display) -> Self {
        Self { cause: format!("{context}: {}", self.cause), ..self }
    }

    pub fn get_sqlstate(&self) -> Option<&str> {
        self.sqlstate.as_ref().and_then(|code| str::from_utf8(code).ok())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        self.get_sqlstate().map_or(Ok(()), |sqlstate| write!(f, " (SQLSTATE {sqlstate})"))?;
        self.mend.as_ref().map_or(Ok(()), |mend| write!(f, ". Mend: {mend}"))
    }
}

impl std::error::Error for Error {}

/// Logs an event at `$level` with the fields of `$error`. The other arguments are those of `tracing`'s macros.
macro_rules! log_error {
    ($level:ident, $error:expr, event = $event:expr, $($arguments:tt)+) => {{
        let error: &$crate::error::Error = &$error;
        tracing::$level!(
            event = $event,
            code = error.code.as_str(),
            cause = error.cause,
            mend = error.mend,
            sqlstate = error.get_sqlstate(),
            table = error.table,
            $($arguments)+
        )
    }};
}
pub(crate) use log_error;
