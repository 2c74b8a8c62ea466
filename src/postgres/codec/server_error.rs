//! Parses ErrorResponse and NoticeResponse messages, and maps them to an error code and a mend.
//!
//! An error must never contain a row's value. DETAIL, HINT and CONTEXT are not read, and the message is kept only for
//! SQLSTATE classes that quote nothing but identifiers. Messages may be localized, so errors are distinguished by
//! SQLSTATE and by the routine that raised them.

use std::borrow::Cow;

use super::byte_reader::ByteReader;
use crate::error::{Error, ErrorCode};

/// The mend for a slot that can no longer be streamed.
pub const RESYNC_MEND: &str = "run `pgsluice resync --all`, which creates a new slot and reloads every table";

#[derive(Default)]
pub(in crate::postgres) struct ServerError<'a> {
    pub sqlstate: Cow<'a, str>,
    pub message: Cow<'a, str>,
    pub routine: Cow<'a, str>,
}

impl<'a> ServerError<'a> {
    pub fn from_body(body: &'a [u8]) -> Self {
        let (mut server_error, mut reader) = (Self::default(), ByteReader(body));
        while let Some((field, text)) = reader.read_u8().zip(reader.read_until_nul()) {
            match field {
                b'C' => server_error.sqlstate = String::from_utf8_lossy(text),
                b'M' => server_error.message = String::from_utf8_lossy(text),
                b'R' => server_error.routine = String::from_utf8_lossy(text),
                _ => {}
            }
        }
        server_error
    }

    pub fn is_publication_skipped(&self) -> bool {
        self.sqlstate == "55000" && self.routine == "LoadPublications"
    }

    /// For an error at login. No row has been read yet, so the message is safe whatever its class.
    pub fn to_login_error(&self) -> Error {
        let error = Error { cause: self.message.to_string(), ..self.classify_error() };
        match &*self.sqlstate {
            // PostgreSQL itself always names a routine, and a pooler has no more specific SQLSTATE for this.
            "08P01" if self.routine.is_empty() && self.message.contains("startup parameter") => {
                build_pooler_error(&self.message)
            }
            "22023" | "42601" | "42704" | "55P02" => {
                error.with_code(ErrorCode::PostgresParameterRejected).with_mend("correct `options` or PGOPTIONS")
            }
            "42501" => error.with_mend("give the role CONNECT on the database, and ALTER ROLE ... REPLICATION"),
            _ => error,
        }
    }

    fn get_class(&self) -> &str {
        self.sqlstate.get(..2).unwrap_or_default()
    }

    fn get_safe_message(&self) -> &str {
        match (self.get_class(), &*self.sqlstate) {
            // A function in a domain's check can raise any SQLSTATE with any text.
            _ if self.routine == "exec_stmt_raise" => "a function in the database raised an error",
            (_, "42601") => "PostgreSQL could not parse a statement",
            ("08" | "0A" | "25" | "28" | "3D" | "3F" | "40" | "42" | "53" | "55" | "57" | "58", _) => &self.message,
            (_, "22021" | "22P05") => "the database holds text that cannot be converted to UTF-8",
            ("22", _) => "PostgreSQL could not compute or convert a value",
            ("23", _) => "a value violates a constraint",
            ("54", _) => "a row or a statement exceeds one of PostgreSQL's limits",
            ("XX", _) => "PostgreSQL had an internal error",
            _ => "PostgreSQL raised an error whose text may quote a row",
        }
    }

    fn classify_error(&self) -> Error {
        use ErrorCode::*;
        let (code, mend) = match (self.get_class(), &*self.sqlstate, &*self.routine) {
            (_, "28P01", _) => (PostgresAuthFailed, "correct the password in the URL, PGPASSWORD or the password file"),
            ("28", ..) => {
                (PostgresAuthFailed, "check that the role exists and may log in, and that pg_hba.conf admits it")
            }
            ("3D", ..) => (PostgresParameterRejected, "correct the database name in the connection string"),
            (_, "42501", "check_enable_rls") => {
                (PrivilegeMissing, "ALTER ROLE ... BYPASSRLS, so that a load reads every row")
            }
            (_, "42501", _) => (PrivilegeMissing, "grant that privilege to the role that pgsluice connects as"),
            (_, "42704", "get_publication_oid" | "GetPublicationByName") => (
                PublicationMissing,
                "create the publication; if it was missing while rows changed, then run `pgsluice resync --all`",
            ),
            (
                _,
                "42704",
                "ReplicationSlotAcquire"
                | "ReplicationSlotAcquireInternal"
                | "StartLogicalReplication"
                | "CreateDecodingContext",
            ) => (SlotMissing, RESYNC_MEND),
            (_, "55000", "ReplicationSlotAcquire" | "StartLogicalReplication" | "CreateDecodingContext")
            | (_, "58P01", "WalSndSegmentOpen") => (SlotInvalidated, RESYNC_MEND),
            (_, "55000", "CheckLogicalDecodingRequirements" | "CheckSlotRequirements") => (
                LogicalDecodingDisabled,
                "set wal_level = logical and max_replication_slots above 0, and restart PostgreSQL",
            ),
            (_, "55006", _) => (SlotInUse, "if this persists, stop the other process that uses it"),
            (_, "53400", "ReplicationSlotCreate") => {
                (SlotLimitReached, "drop an unused slot, or raise max_replication_slots")
            }
            (_, "22021" | "22P05", _) => (
                PostgresEncodingInvalid,
                "correct the value (the server's log has its bytes), then run `pgsluice resync --all`",
            ),
            ("08", ..) | (_, "53300" | "57P01" | "57P02" | "57P03", _) => (PostgresUnavailable, ""),
            // A race with a lock, with DDL, with the end of an exported snapshot, or with a failover.
            (_, "55P03" | "42P01" | "42703" | "42704" | "42809" | "3F000" | "XX000", _)
            | (_, _, "RevalidateCachedQuery" | "ImportSnapshot")
            | ("25" | "40" | "53" | "57" | "58" | "72", ..) => (PostgresStatementInterrupted, ""),
            ("22", ..) => (
                PostgresStatementFailed,
                "see the server's log; if a row filter fails on some row, correct the filter, then run `pgsluice resync --all`",
            ),
            _ => (PostgresStatementFailed, "see the server's log, which has the whole error"),
        };
        Error {
            mend: (!mend.is_empty()).then(|| mend.to_owned()),
            sqlstate: self.sqlstate.as_bytes().try_into().ok(),
            ..Error::without_mend(code, self.get_safe_message())
        }
    }
}

impl From<ServerError<'_>> for Error {
    fn from(server_error: ServerError<'_>) -> Self {
        server_error.classify_error()
    }
}

pub(in crate::postgres) fn build_pooler_error(evidence: &str) -> Error {
    Error::new(
        ErrorCode::PostgresPooler,
        format!("the connection passes through a pooler or proxy: {evidence}"),
        "use PostgreSQL's own host and port (a provider's \"direct connection\"), as replication needs whole sessions",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_error(code: &str, routine: &str) -> Error {
        let body = format!("SERROR\0C{code}\0Mthe message\0Dsecret\0Hsecret\0Wsecret\0R{routine}\0\0");
        ServerError::from_body(body.as_bytes()).into()
    }

    #[test]
    fn text_that_can_quote_a_value_is_withheld() {
        for (code, routine) in
            [("22P02", ""), ("23514", ""), ("P0001", ""), ("XX000", ""), ("42601", ""), ("42501", "exec_stmt_raise")]
        {
            let error = parse_error(code, routine);
            let text = error.to_string();
            assert_eq!(error.get_sqlstate(), Some(code));
            assert!(!text.contains("the message") && !text.contains("secret"), "{text}");
        }
        assert_eq!(parse_error("42P01", "").cause, "the message");
    }

    #[test]
    fn the_routine_distinguishes_transient_from_definite_errors() {
        assert_eq!(parse_error("42704", "typenameType").code, ErrorCode::PostgresStatementInterrupted);
        assert_eq!(parse_error("42704", "get_publication_oid").code, ErrorCode::PublicationMissing);
        assert_eq!(parse_error("55006", "ReplicationSlotAcquire").code, ErrorCode::SlotInUse);
        assert_eq!(parse_error("55000", "ReplicationSlotAcquire").mend.as_deref(), Some(RESYNC_MEND));
    }
}
