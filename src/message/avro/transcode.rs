//! Reads Avro that a Connect converter or `sink` wrote, as the JSON that `JsonConverter` writes for the same value. One
//! decoder then serves both encodings.

use std::collections::HashMap;

use serde_json::Value as Json;

use super::sink::get_null_branch_index;
use super::wire::AvroReader;
use crate::message::connect::schema::{ConnectField, ConnectSchema, ConnectType, ValueSource};
use crate::message::connect::sink::{CollectionKind, ValueSink};
use crate::message::json::sink::JsonSink;

/// The records that a schema has defined so far, by full name.
type NamedRecords = HashMap<String, ConnectSchema>;

/// Returns the types and names of an Avro schema. None if no converter builds such a schema.
///
/// A default only marks a union whose first branch is not null.
pub fn parse_connect_schema(avro_schema: &str) -> Option<ConnectSchema> {
    parse_type(&serde_json::from_str(avro_schema).ok()?, "", &mut NamedRecords::new())
}

fn parse_type(json: &Json, namespace: &str, records: &mut NamedRecords) -> Option<ConnectSchema> {
    if let Json::Array(branches) = json {
        let (value_type, default) = match branches.as_slice() {
            [null, value_type] if null == "null" => (value_type, None),
            [value_type, null] if null == "null" => (value_type, Some("null".into())),
            _ => return None,
        };
        return Some(ConnectSchema { default, ..parse_type(value_type, namespace, records)?.into_optional() });
    }
    let kind = match json.as_str().or(json["type"].as_str())? {
        "boolean" => ConnectType::Boolean,
        "int" if json["connect.type"] == "int8" => ConnectType::Int8,
        "int" if json["connect.type"] == "int16" => ConnectType::Int16,
        "int" => ConnectType::Int32,
        "long" => ConnectType::Int64,
        "float" => ConnectType::Float32,
        "double" => ConnectType::Float64,
        "string" => ConnectType::String,
        "bytes" => ConnectType::Bytes,
        "map" => {
            ConnectType::Map(Box::new([ConnectType::String.into(), parse_type(&json["values"], namespace, records)?]))
        }
        "array" => {
            let items = parse_type(&json["items"], namespace, records)?;
            match (items.name.as_deref(), items.get_fields()) {
                (Some("io.confluent.connect.avro.MapEntry"), [key, value]) => {
                    ConnectType::Map(Box::new([key.schema.clone(), value.schema.clone()]))
                }
                _ => ConnectType::Array(Box::new(items)),
            }
        }
        "record" => return parse_record(json, namespace, records),
        reference => return records.get(&qualify_name(reference, namespace)).cloned(),
    };
    let name = json["connect.name"].as_str().map(|name| name.to_owned().into());
    let scale = json["connect.parameters"]["scale"].as_str().map(|scale| ("scale", scale.to_owned()));
    Some(ConnectSchema { name, parameters: Vec::from_iter(scale), ..ConnectSchema::new(kind) })
}

/// Rejects a record without fields, so that each value has at least one byte, which bounds the time to read a body.
fn parse_record(json: &Json, outer_namespace: &str, records: &mut NamedRecords) -> Option<ConnectSchema> {
    let full_name = qualify_name(json["name"].as_str()?, json["namespace"].as_str().unwrap_or(outer_namespace));
    let namespace = full_name.rsplit_once('.').map_or("", |(namespace, _)| namespace);
    let fields = json["fields"].as_array().filter(|fields| !fields.is_empty())?.iter().map(|field| {
        let schema = parse_type(&field["type"], namespace, records)?;
        Some(ConnectField::new(field["name"].as_str()?.to_owned(), schema, ValueSource::Null))
    });
    let schema = ConnectSchema::from_fields(full_name.clone(), fields.collect::<Option<Vec<_>>>()?);
    records.insert(full_name, schema.clone());
    Some(schema)
}

fn qualify_name(name: &str, namespace: &str) -> String {
    if name.contains('.') || namespace.is_empty() { name.into() } else { format!("{namespace}.{name}") }
}

/// Appends `body` as JSON without a schema. None if it is not exactly one value of `schema`.
pub fn transcode_to_json(schema: &ConnectSchema, body: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let mut reader = AvroReader(body);
    transcode_value(schema, &mut reader, out).filter(|_| reader.0.is_empty())
}

fn transcode_value(schema: &ConnectSchema, reader: &mut AvroReader, out: &mut Vec<u8>) -> Option<()> {
    if schema.is_optional && reader.read_long().filter(|index| matches!(index, 0 | 1))? == get_null_branch_index(schema)
    {
        JsonSink::write_null(schema, out);
        return Some(());
    }
    match &schema.kind {
        ConnectType::Boolean => JsonSink::write_boolean(reader.read_bool()?, out),
        ConnectType::Int8 | ConnectType::Int16 | ConnectType::Int32 | ConnectType::Int64 => {
            JsonSink::write_integer(reader.read_long()?, out);
        }
        ConnectType::Float32 => JsonSink::write_float(f32::from_le_bytes(reader.read_fixed(4)?.try_into().ok()?), out),
        ConnectType::Float64 => JsonSink::write_double(f64::from_le_bytes(reader.read_fixed(8)?.try_into().ok()?), out),
        ConnectType::String => JsonSink::write_string(reader.read_bytes()?, out),
        ConnectType::Bytes => {
            JsonSink::write_bytes_with(out, |out| reader.read_bytes().map(|bytes| out.extend(bytes)))?
        }
        ConnectType::Array(items) => transcode_collection(CollectionKind::Array, None, items, reader, out)?,
        ConnectType::Map(entry) => {
            let has_string_keys = entry[0].kind == ConnectType::String;
            let kind = if has_string_keys { CollectionKind::StringMap } else { CollectionKind::PairMap };
            transcode_collection(kind, Some(&entry[0]), &entry[1], reader, out)?;
        }
        ConnectType::Struct(fields) => {
            JsonSink::begin_struct(out);
            for (index, field) in fields.iter().enumerate() {
                JsonSink::begin_field(field, index == 0, out);
                transcode_value(&field.schema, reader, out)?;
            }
            JsonSink::end_struct(out);
        }
    }
    Some(())
}

fn transcode_collection(
    kind: CollectionKind,
    key_schema: Option<&ConnectSchema>,
    item_schema: &ConnectSchema,
    reader: &mut AvroReader,
    out: &mut Vec<u8>,
) -> Option<()> {
    let (start, mut item_count) = (out.len(), 0);
    JsonSink::begin_collection(kind, out);
    reader.read_items(|reader| {
        JsonSink::begin_item(kind, item_count == 0, out);
        if let Some(key_schema) = key_schema {
            transcode_value(key_schema, reader, out)?;
            JsonSink::begin_map_value(kind, out);
        }
        transcode_value(item_schema, reader, out)?;
        JsonSink::end_item(kind, out);
        item_count += 1;
        Some(())
    })?;
    JsonSink::end_collection(kind, start, item_count, out);
    Some(())
}
