//! Converts a key or a value in the string encoding to JSON, so that one decoder reads both.

use memchr::memmem;

use super::logical_types::CONNECT_DECIMAL;
use super::schema::{ConnectField, ConnectSchema, ConnectType};
use super::sink::ValueSink;
use super::string_sink::STRUCT_PREFIX;
use crate::message::json::reader::{JsonReader, JsonToken};
use crate::message::json::sink::JsonSink;

/// A struct's strings are not escaped, so each value ends at the first occurrence of a later field's name.
pub fn convert_string_to_json(root: &ConnectField, text: &[u8]) -> Option<Vec<u8>> {
    let (mut json, mut fields) = (Vec::new(), root.schema.get_fields());
    if root.get_cell_source().is_some() || fields.is_empty() {
        write_scalar(&root.schema, text, &mut json);
        return Some(json);
    }
    let mut rest = text.strip_prefix(STRUCT_PREFIX.as_bytes())?.strip_suffix(b"}")?;
    json.push(b'{');
    while let Some(field) = fields.split_off_first() {
        // A null field is omitted.
        let Some(value) = rest.strip_prefix(format!("{}=", field.get_name()).as_bytes()) else { continue };
        let find_field = |field: &ConnectField| memmem::find(value, format!(",{}=", field.get_name()).as_bytes());
        let end = fields.iter().find_map(find_field).unwrap_or(value.len());
        JsonSink::begin_field(field, json.len() == 1, &mut json);
        write_scalar(&field.schema, &value[..end], &mut json);
        rest = value.get(end + 1..).unwrap_or_default();
    }
    json.push(b'}');
    rest.is_empty().then_some(json)
}

fn write_scalar(schema: &ConnectSchema, text: &[u8], json: &mut Vec<u8>) {
    let mut reader = JsonReader::new(text);
    let is_literal =
        matches!(reader.read_token(), Some(JsonToken::Number(_) | JsonToken::Boolean(_))) && reader.is_at_end();
    match schema.kind {
        ConnectType::Bytes if schema.name.as_deref() != Some(CONNECT_DECIMAL) => {
            JsonSink::write_bytes_with(json, |json| json.extend_from_slice(text));
        }
        _ if is_literal && schema.kind != ConnectType::String => json.extend_from_slice(text),
        _ => JsonSink::write_string(text, json),
    }
}
