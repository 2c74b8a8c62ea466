//! Parsers for the argument types that several commands take. An error describes the expected text.

use std::time::Duration;

use crate::model::row::TableName;

pub fn parse_table_name(text: &str) -> Result<TableName, &'static str> {
    TableName::parse_sql_name(text).ok_or(r#"write it as in SQL: orders, sales.orders or "Sales"."Order""#)
}

/// Accepts a number of seconds, or a duration with its unit.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(|| humantime::parse_duration(text).ok()).ok_or("give seconds, as in 60, or a unit, as in 5m")
}
