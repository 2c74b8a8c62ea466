//! Writes a schema as Kafka Connect's `JsonConverter` embeds it in a record.

use super::string::write_json_string;
use crate::message::connect::schema::{ConnectSchema, ConnectType};

pub fn build_json_schema(schema: &ConnectSchema) -> String {
    let mut out = Vec::new();
    write_schema(schema, None, &mut out);
    String::from_utf8(out).expect("JSON is UTF-8")
}

/// The order of the members is part of a key's bytes.
fn write_schema(schema: &ConnectSchema, field_name: Option<&str>, out: &mut Vec<u8>) {
    let begin_member = |name: &str, out: &mut Vec<u8>| out.extend_from_slice(format!(",\"{name}\":").as_bytes());
    let write_string_member = |name: &str, text: Option<&str>, out: &mut Vec<u8>| {
        if let Some(text) = text {
            begin_member(name, out);
            write_json_string(text.as_bytes(), out);
        }
    };
    let write_raw_member = |name: &str, json: Option<String>, out: &mut Vec<u8>| {
        if let Some(json) = json {
            begin_member(name, out);
            out.extend_from_slice(json.as_bytes());
        }
    };
    out.extend_from_slice(br#"{"type":"#);
    write_json_string(get_type_name(&schema.kind).as_bytes(), out);
    match &schema.kind {
        ConnectType::Array(items) => write_raw_member("items", Some(build_json_schema(items)), out),
        ConnectType::Map(entry) => {
            write_raw_member("keys", Some(build_json_schema(&entry[0])), out);
            write_raw_member("values", Some(build_json_schema(&entry[1])), out);
        }
        ConnectType::Struct(fields) => {
            begin_member("fields", out);
            out.push(b'[');
            for (index, field) in fields.iter().enumerate() {
                out.extend((index > 0).then_some(b','));
                write_schema(&field.schema, Some(field.get_name()), out);
            }
            out.push(b']');
        }
        _ => {}
    }
    write_raw_member("optional", Some(schema.is_optional.to_string()), out);
    write_string_member("name", schema.name.as_deref(), out);
    write_raw_member("version", schema.version.map(|version| version.to_string()), out);
    write_string_member("doc", schema.doc, out);
    if !schema.parameters.is_empty() {
        begin_member("parameters", out);
        let start = out.len();
        schema.parameters.iter().for_each(|(name, value)| write_string_member(name, Some(value), out));
        out[start] = b'{';
        out.push(b'}');
    }
    write_raw_member("default", schema.default.clone(), out);
    write_string_member("field", field_name, out);
    out.push(b'}');
}

fn get_type_name(kind: &ConnectType) -> &'static str {
    match kind {
        ConnectType::Boolean => "boolean",
        ConnectType::Int8 => "int8",
        ConnectType::Int16 => "int16",
        ConnectType::Int32 => "int32",
        ConnectType::Int64 => "int64",
        ConnectType::Float32 => "float",
        ConnectType::Float64 => "double",
        ConnectType::String => "string",
        ConnectType::Bytes => "bytes",
        ConnectType::Array(_) => "array",
        ConnectType::Map(_) => "map",
        ConnectType::Struct(_) => "struct",
    }
}
