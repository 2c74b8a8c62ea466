//! Writes a JSON text as a Connect value, with the schema that Debezium infers for an outbox payload.
//!
//! A number stays text until it is written, so no integer is rounded and each float is parsed exactly.

use std::collections::HashMap;

use serde_json::value::RawValue;

use super::compound::{CollectionWriter, StructWriter};
use super::schema::{ConnectField, ConnectSchema, ConnectType, ValueSource};
use super::sink::ValueSink;

/// Bounds the recursion.
const MAX_DEPTH: usize = 100;

/// Which members of an object get a field although their value shows no type.
#[derive(Clone, Copy)]
pub struct InferenceOptions {
    pub keeps_nulls: bool,
    pub keeps_empty_arrays: bool,
}

/// The text is not JSON, or has no schema: an array mixes types, or an integer exceeds 64 bits.
pub struct UninferableDocument;

/// The members of a JSON object, in their order. None for any other text.
pub fn parse_members(text: &str) -> Option<Vec<(String, &str)>> {
    let members: HashMap<String, &RawValue> = serde_json::from_str(text).ok()?;
    let mut members = Vec::from_iter(members.into_iter().map(|(name, value)| (name, value.get())));
    members.sort_by_key(|(_, value)| value.as_ptr());
    Some(members)
}

fn parse_items(text: &str) -> Option<impl Iterator<Item = &str>> {
    Some(serde_json::from_str::<Vec<&RawValue>>(text).ok()?.into_iter().map(RawValue::get))
}

impl InferenceOptions {
    /// `name` is that of the schema if `text` is an object. Returns None if the value gets no field.
    pub fn infer_schema(self, name: Option<&str>, text: &str) -> Result<Option<ConnectSchema>, UninferableDocument> {
        self.infer_nested_schema(name, text, 0)
    }

    fn infer_nested_schema(
        self,
        name: Option<&str>,
        text: &str,
        depth: usize,
    ) -> Result<Option<ConnectSchema>, UninferableDocument> {
        let kind = match text.as_bytes().first() {
            _ if depth > MAX_DEPTH => return Err(UninferableDocument),
            Some(b'{') => return self.infer_struct(name, text, depth).map(Some),
            Some(b'[') => return self.infer_array(name, text, depth),
            Some(b'n') if !self.keeps_nulls => return Ok(None),
            Some(b'n') => ConnectType::Bytes,
            Some(b'"') if serde_json::from_str::<String>(text).is_ok() => ConnectType::String,
            Some(b't' | b'f') => ConnectType::Boolean,
            _ if text.parse::<i32>().is_ok() => ConnectType::Int32,
            _ if text.parse::<i64>().is_ok() => ConnectType::Int64,
            _ if text.contains(['.', 'e', 'E']) && text.parse().is_ok_and(f64::is_finite) => ConnectType::Float64,
            _ => return Err(UninferableDocument),
        };
        Ok(Some(ConnectSchema::new(kind).into_optional()))
    }

    fn infer_struct(self, name: Option<&str>, text: &str, depth: usize) -> Result<ConnectSchema, UninferableDocument> {
        let mut fields = Vec::new();
        for (member_name, value) in parse_members(text).ok_or(UninferableDocument)? {
            let path = name.map_or_else(|| member_name.clone(), |name| format!("{name}.{member_name}"));
            let schema = self.infer_nested_schema(Some(&path), value, depth + 1)?;
            fields.extend(schema.map(|schema| ConnectField::new(member_name, schema, ValueSource::Null)));
        }
        let schema = ConnectSchema::new(ConnectType::Struct(fields.into())).into_optional();
        Ok(ConnectSchema { name: name.map(|name| name.to_owned().into()), ..schema })
    }

    fn infer_array(
        self,
        name: Option<&str>,
        text: &str,
        depth: usize,
    ) -> Result<Option<ConnectSchema>, UninferableDocument> {
        let (mut item_schema, mut is_empty) = (None, true);
        for item in parse_items(text).ok_or(UninferableDocument)? {
            let schema = self.infer_nested_schema(name.filter(|_| item.starts_with('{')), item, depth + 1)?;
            item_schema = match (item_schema, schema) {
                (Some(earlier), Some(schema)) => Some(merge_schemas(earlier, schema)?),
                (earlier, schema) => earlier.or(schema),
            };
            is_empty = false;
        }
        if is_empty {
            return Ok(self.keeps_empty_arrays.then(build_empty_array_schema));
        }
        Ok(Some(ConnectSchema::from_items(item_schema.ok_or(UninferableDocument)?).into_optional()))
    }
}

fn build_empty_array_schema() -> ConnectSchema {
    ConnectSchema::from_items(ConnectSchema::new(ConnectType::String).into_optional()).into_optional()
}

/// The schema that holds the values of both. `Bytes` stands for a null.
fn merge_schemas(left: ConnectSchema, right: ConnectSchema) -> Result<ConnectSchema, UninferableDocument> {
    let kind = match (&left.kind, &right.kind) {
        _ if left == right => return Ok(left),
        (_, ConnectType::Bytes) => return Ok(left),
        (ConnectType::Bytes, _) => return Ok(right),
        // If it was an array of strings and not an empty one, writing the value fails.
        (ConnectType::Array(_), ConnectType::Array(_)) if left == build_empty_array_schema() => return Ok(right),
        (ConnectType::Array(_), ConnectType::Array(_)) if right == build_empty_array_schema() => return Ok(left),
        (ConnectType::Array(left_items), ConnectType::Array(right_items)) => {
            ConnectType::Array(merge_schemas((**left_items).clone(), (**right_items).clone())?.into())
        }
        (ConnectType::Struct(left_fields), ConnectType::Struct(right_fields)) => {
            let indexes: HashMap<_, _> = left_fields.iter().map(ConnectField::get_name).zip(0..).collect();
            let mut fields = left_fields.to_vec();
            for field in right_fields.iter() {
                match indexes.get(field.get_name()) {
                    Some(&index) => {
                        let merged: &mut ConnectField = &mut fields[index];
                        merged.schema = merge_schemas(merged.schema.clone(), field.schema.clone())?;
                    }
                    None => fields.push(field.clone()),
                }
            }
            ConnectType::Struct(fields.into())
        }
        _ => return Err(UninferableDocument),
    };
    Ok(ConnectSchema { kind, ..left })
}

/// Writes a value that is not null, after [`ValueSink::begin_value`]. None if `text` does not match `schema`.
pub fn write_document<S: ValueSink>(schema: &ConnectSchema, text: &str, out: &mut Vec<u8>) -> Option<()> {
    match schema.kind {
        ConnectType::Struct(_) => {
            let members: HashMap<String, &RawValue> = serde_json::from_str(text).ok()?;
            let (mut fields, mut result) = (StructWriter::<S>::new(schema, out), Some(()));
            for field in schema.get_fields() {
                match members.get(field.get_name()).map(|value| value.get()).filter(|&value| value != "null") {
                    Some(value) => {
                        fields.write_value(|schema, out| result = result.and(write_document::<S>(schema, value, out)));
                    }
                    None => fields.write_null(),
                }
            }
            fields.end_struct();
            return result;
        }
        ConnectType::Array(_) => {
            let mut items = CollectionWriter::<S>::new(schema, out);
            let item_schema = items.get_item_schema();
            for item in parse_items(text)? {
                let write_item = |out: &mut Vec<u8>| write_document::<S>(item_schema, item, out);
                items.write_item(out, (item != "null").then_some(write_item)).unwrap_or(Some(()))?;
            }
            items.end_collection(out);
        }
        ConnectType::String => S::write_string(serde_json::from_str::<String>(text).ok()?.as_bytes(), out),
        ConnectType::Boolean => S::write_boolean(text.parse().ok()?, out),
        ConnectType::Int32 | ConnectType::Int64 => S::write_integer(text.parse().ok()?, out),
        ConnectType::Float64 => S::write_double(text.parse().ok()?, out),
        _ => return None,
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::json::sink::JsonSink;

    fn expand_document(text: &str, keeps_untyped_members: bool) -> Option<String> {
        let options =
            InferenceOptions { keeps_nulls: keeps_untyped_members, keeps_empty_arrays: keeps_untyped_members };
        let mut out = Vec::new();
        write_document::<JsonSink>(&options.infer_schema(Some("payload"), text).ok()??, text, &mut out)?;
        String::from_utf8(out).ok()
    }

    #[test]
    fn members_keep_their_order_and_items_share_one_schema() {
        let text = r#"{"z": 0.1, "gift": null, "tags": [], "lines": [{"a": 1}, null, {"b": "é"}], "id": 9000000000}"#;
        let lines = r#""lines":[{"a":1,"b":null},null,{"a":null,"b":"é"}],"id":9000000000}"#;
        assert_eq!(expand_document(text, false).unwrap(), format!(r#"{{"z":0.1,{lines}"#));
        assert_eq!(expand_document(text, true).unwrap(), format!(r#"{{"z":0.1,"gift":null,"tags":[],{lines}"#));
    }

    #[test]
    fn a_document_that_would_be_altered_is_not_expanded() {
        let deep = format!(r#"{{"a":{}1{}}}"#, "[".repeat(10_000), "]".repeat(10_000));
        let texts =
            [r#"{"a": [1, "x"]}"#, r#"{"a": 99999999999999999999}"#, r#"{"a": [["x"], [1]]}"#, r#"{"a": "#, &deep];
        assert!(texts.iter().all(|text| expand_document(text, false).is_none()));
    }
}
