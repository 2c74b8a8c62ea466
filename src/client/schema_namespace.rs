//! Attributes a registered schema to a table. All schemas of one table of one pipeline share an Avro namespace.

use serde_json::Value as Json;

use crate::message::KeyEncoder;
use crate::model::row::TableName;

pub fn get_table_namespace(pipeline_name: &str, table: &TableName) -> Option<String> {
    parse_namespace(&KeyEncoder::new(pipeline_name, table, &[]).build_schema())
}

/// A registry may return the namespace as part of the fully qualified `name`.
pub fn parse_namespace(schema: &str) -> Option<String> {
    let json: Json = serde_json::from_str(schema).ok()?;
    let name_prefix = json["name"].as_str()?.rsplit_once('.').map(|(namespace, _)| namespace);
    name_prefix.or(json["namespace"].as_str()).map(str::to_owned)
}
