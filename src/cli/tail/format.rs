//! Formats a decoded record for `tail`, as one line of text or JSON.

use std::borrow::Cow;
use std::time::{Duration, UNIX_EPOCH};

use crate::cli::output;
use crate::message::{Datum, FLAT_METADATA_FIELDS};
use crate::model::lsn::Lsn;

/// The end of the year 9999.
const MAX_RFC3339_MILLIS: i64 = 253_402_300_799_999;

/// One line of `tail --json`. Every key is public interface.
#[derive(serde::Serialize)]
pub struct RecordReport<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub offset: i64,
    pub key: Datum<'a>,
    pub value: Datum<'a>,
}

fn format_timestamp(millis: &Datum) -> humantime::Rfc3339Timestamp {
    let millis = millis.as_long().unwrap_or_default().clamp(0, MAX_RFC3339_MILLIS).unsigned_abs();
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(millis))
}

pub fn format_outbox_message(message: &Datum) -> String {
    let prefix_and_content = output::format_columns(message.get_members().get(..2).unwrap_or_default());
    format!("{}  outbox  {prefix_and_content}", format_timestamp(&message["source"]["ts_ms"]))
}

pub fn get_watermark_millis(watermark: &Datum) -> i64 {
    watermark["commit_time_us"].as_long().unwrap_or_default().div_euclid(1000)
}

pub fn format_watermark(watermark: &Datum) -> String {
    let [position, lsn] = ["position", "lsn"].map(|name| watermark[name].as_long().unwrap_or_default());
    let state = match &watermark["incomplete_topics"] {
        Datum::List(topics) if topics.is_empty() => "complete".into(),
        topics => format!("incomplete: {}", output::format_json_line(topics)),
    };
    let commit_time = format_timestamp(&Datum::Long(get_watermark_millis(watermark)));
    format!("{commit_time}  watermark  position={position} lsn={}  {state}", Lsn(lsn.cast_unsigned()))
}

/// An event's `op`, and its row: the old one for a delete, and otherwise the new one.
pub fn get_event_row<'a>(value: &'a Datum<'a>) -> (&'a str, &'a [(Cow<'a, str>, Datum<'a>)]) {
    let [flat_op, ..] = FLAT_METADATA_FIELDS;
    if let Some(op) = value[flat_op].as_str() {
        return (op, value.get_members().split(|(name, _)| name == flat_op).next().unwrap_or_default());
    }
    let op = value["op"].as_str().unwrap_or_default();
    (op, value[if op == "d" { "before" } else { "after" }].get_members())
}

pub fn format_event(table: &str, key: &Datum, value: &Datum) -> String {
    let [flat_op, _, _, flat_time, flat_cause, .., flat_missing] = FLAT_METADATA_FIELDS;
    let (op, row) = get_event_row(value);
    let (commit_time, cause, missing) = match value[flat_op].as_str() {
        Some(_) => (&value[flat_time], &value[flat_cause], &value[flat_missing]),
        None => (&value["source"]["ts_ms"], &value["source"]["cause"], &value["missing"]),
    };
    let (verb, row) = match op {
        "r" => ("load", row),
        "c" => ("insert", row),
        "u" => ("update", row),
        // A delete's row may have only the key columns, with nulls for the others.
        "d" => ("delete", if *key == Datum::Null { row } else { key.get_members() }),
        _ => return format!("{}  {table}  truncate", format_timestamp(commit_time)),
    };
    let mut line = format!("{}  {table}  {verb:6}  {}", format_timestamp(commit_time), output::format_columns(row));
    if let ("d", Some(cause @ ("sweep" | "truncate"))) = (op, cause.as_str()) {
        line += &format!("  ({cause})");
    }
    if *missing != Datum::Null {
        line += &format!("  (missing: {})", output::format_json_line(missing));
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_matches_the_golden_file() {
        let row = [
            ("note", Datum::Null),
            ("paid", Datum::Bool(true)),
            ("weight", Datum::Float(0.1)),
            ("ratio", Datum::Double(2.5)),
            ("tags", Datum::List(vec!["a".into()])),
        ];
        let key = Datum::Record(vec![("id".into(), Datum::Long(7))]);
        let value = Datum::Record(row.map(|(name, datum)| (name.into(), datum)).into());
        let report = RecordReport { topic: "clinic.public.orders", partition: 1, offset: 2, key, value };
        output::assert_matches_golden_file(&report, "tail.json");
    }
}
