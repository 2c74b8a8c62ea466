//! The failure marker: a PostgreSQL connection that holds a shared advisory lock, and whose last query has the report.
//!
//! Only the same role can read that query in `pg_stat_activity`, so `application_name` has the start of the cause too.

use tokio_postgres::types::Type;

use crate::client::leader_lock::{LOCK_HOLDERS_SQL, build_token_statement};
use crate::client::pipeline::Pipeline;
use crate::error::{Error, ErrorCode, ErrorKind, Result};
use crate::model::failure_report::FailureReport;
use crate::model::quote::quote_literal;
use crate::postgres::SqlConnection;
use crate::state::v1::{parse_failure_report, serialize_failure_report};

const REPORT_SEPARATOR: &str = " -- report ";
/// With the statement, the report fits the default `track_activity_query_size` of 1024 bytes.
const MAX_REPORT_BYTES: usize = 780;
const MAX_APPLICATION_NAME_BYTES: usize = 63;
const RETRYING_PREFIX: &str = "pgsluice retrying: ";
const BLOCKED_PREFIX: &str = "pgsluice blocked: ";

/// Writes `report` on `connection`, or on a new one. The marker lasts as long as the returned connection.
pub async fn write_marker(
    pipeline: &Pipeline,
    connection: Option<SqlConnection>,
    report: &FailureReport,
) -> Result<SqlConnection> {
    let sql = match connection {
        Some(sql) => sql,
        None => {
            let sql = pipeline.connect_options.connect_sql().await?;
            sql.batch_execute(&build_token_statement(pipeline)).await?;
            sql
        }
    };
    let prefix = if report.error.kind == ErrorKind::Transient { RETRYING_PREFIX } else { BLOCKED_PREFIX };
    let application_name = prefix.chars().chain(report.error.cause.chars()).filter(is_printable_ascii);
    let statement = format!(
        "SET application_name = {}; SELECT pg_advisory_lock_shared('{}'::int8){REPORT_SEPARATOR}{}",
        quote_literal(&String::from_iter(application_name.take(MAX_APPLICATION_NAME_BYTES))),
        get_marker_key(pipeline),
        encode_report(report),
    );
    sql.batch_execute(&statement).await?;
    Ok(sql)
}

/// Returns the error of the process that holds the leader lock or, if none holds it, of any process.
pub async fn read_marker(pipeline: &Pipeline, sql: &SqlConnection) -> Result<Option<Error>> {
    query_marker(pipeline, sql, Some(pipeline.get_lock_key())).await
}

/// Like [`read_marker`], but includes a process that fails while another one leads.
pub(super) async fn read_any_marker(pipeline: &Pipeline, sql: &SqlConnection) -> Result<Option<Error>> {
    query_marker(pipeline, sql, None).await
}

/// The sort order prefers a retrying process to a blocked one.
async fn query_marker(pipeline: &Pipeline, sql: &SqlConnection, leader_key: Option<i64>) -> Result<Option<Error>> {
    let query = format!(
        "WITH holders AS ({LOCK_HOLDERS_SQL})
        SELECT application_name, coalesce(query, '') FROM holders marker JOIN pg_stat_activity USING (pid)
        WHERE marker.key = $1 AND NOT EXISTS (
            SELECT FROM holders leader
            WHERE leader.key = $2 AND leader.process_token IS DISTINCT FROM marker.process_token)
        ORDER BY application_name DESC LIMIT 1"
    );
    let row =
        sql.query_typed_opt(&query, &[(&get_marker_key(pipeline), Type::INT8), (&leader_key, Type::INT8)]).await?;
    Ok(row.map(|row| parse_marker(row.get(0), row.get(1))))
}

fn get_marker_key(pipeline: &Pipeline) -> i64 {
    !pipeline.get_lock_key()
}

fn is_printable_ascii(character: &char) -> bool {
    (' '..='~').contains(character)
}

/// Returns one line of ASCII, which every server encoding accepts and which cannot end an SQL comment. The longer of
/// the cause and the mend is truncated until it fits `MAX_REPORT_BYTES`.
fn encode_report(report: &FailureReport) -> String {
    let escape_code_unit = |unit: u16| match u8::try_from(unit).ok().map(char::from).filter(is_printable_ascii) {
        Some(character) => character.to_string(),
        None => format!("\\u{unit:04x}"),
    };
    let mut report = report.clone();
    loop {
        let json = serialize_failure_report(&report);
        let encoded: String = json.encode_utf16().map(escape_code_unit).collect();
        let Error { cause, mend, .. } = &mut report.error;
        let longest = mend.as_mut().filter(|mend| mend.len() > cause.len()).unwrap_or(cause);
        if encoded.len() <= MAX_REPORT_BYTES || longest.is_empty() {
            return encoded;
        }
        longest.truncate(longest.floor_char_boundary(longest.len() * 9 / 10));
    }
}

fn parse_marker(application_name: &str, query: &str) -> Error {
    let report = query.split_once(REPORT_SEPARATOR).and_then(|(_, json)| parse_failure_report(json));
    report.map(|report| report.error).unwrap_or_else(|| {
        let (kind, cause) = match application_name.strip_prefix(BLOCKED_PREFIX) {
            Some(cause) => (ErrorKind::Definite, cause),
            None => (ErrorKind::Transient, application_name.trim_start_matches(RETRYING_PREFIX)),
        };
        let mend = "for the whole cause, see the log of `pgsluice run`, or connect as its role";
        Error { kind, ..Error::new(ErrorCode::Unknown, format!("{cause}..."), mend) }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip_error(error: Error) -> Error {
        let encoded = encode_report(&FailureReport { error, is_leader: true });
        assert!(encoded.chars().all(|character| is_printable_ascii(&character)), "{encoded}");
        assert!(encoded.len() <= MAX_REPORT_BYTES, "{encoded}");
        parse_marker("", &format!("SELECT{REPORT_SEPARATOR}{encoded}"))
    }

    #[test]
    fn a_report_is_one_ascii_line_and_round_trips() {
        let error = Error::new(ErrorCode::ReadFailing, "loading \"größe 🦀\"\r\n'; DROP TABLE t; --", "wait");
        assert_eq!(round_trip_error(error.clone()), error);
    }

    #[test]
    fn a_long_report_is_truncated_and_keeps_its_code() {
        let parsed = round_trip_error(Error::new(ErrorCode::SlotMissing, "ö".repeat(2000), "mend ".repeat(200)));
        assert_eq!(parsed.code, ErrorCode::SlotMissing);
        assert!(parsed.cause.starts_with("öööööööö") && parsed.mend.unwrap().starts_with("mend mend"));
    }
}
