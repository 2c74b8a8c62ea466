//! Reads which pipeline wrote a record, and for which table, without a registry and without the table's description.

use super::headers::{PIPELINE_HEADER, POSITION_HEADER, TABLE_HEADER};
use crate::message::json::reader::{find_member, parse_string};
use crate::model::headers::Headers;
use crate::model::row::TableName;

#[derive(Clone, Debug, PartialEq)]
pub struct RecordProvenance {
    pub pipeline: String,
    /// None for an outbox message.
    pub table: Option<TableName>,
}

impl RecordProvenance {
    /// None unless the headers or a JSON value say so. A record that Debezium wrote has no position, and gives None.
    pub fn from_record(value: Option<&[u8]>, headers: Headers) -> Option<Self> {
        let get_header = |name| str::from_utf8(headers.find_value(name)?).ok();
        if let Some(pipeline) = get_header(PIPELINE_HEADER) {
            return Some(Self {
                pipeline: pipeline.into(),
                table: get_header(TABLE_HEADER).and_then(TableName::parse_sql_name),
            });
        }
        let source = find_member(strip_json_schema(value?), "source")?;
        find_member(source, "position").or(headers.find_value(POSITION_HEADER))?;
        let [pipeline, schema, table] =
            ["name", "schema", "table"].map(|name| parse_string(find_member(source, name)?));
        let table = schema.zip(table).filter(|(_, table)| !table.is_empty());
        Some(Self { pipeline: pipeline?, table: table.map(|(schema, table)| TableName::new(schema, table)) })
    }
}

/// The payload of a JSON record, whether or not that embeds its schema.
pub fn strip_json_schema(json: &[u8]) -> &[u8] {
    json.starts_with(br#"{"schema":{"type":"#).then(|| find_member(json, "payload")).flatten().unwrap_or(json)
}
