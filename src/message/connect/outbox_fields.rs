//! The named values from which an outbox router builds an event: a table's columns, or the members of a JSON message.

use super::conversion::CellConversion;
use super::document::{InferenceOptions, parse_members, write_document};
use super::envelope::RecordNames;
use super::event_record::build_cell_field;
use super::event_writer::EventWriter;
use super::schema::{ConnectField, ConnectSchema, ConnectType, ValueSource};
use super::string_sink::StringSink;
use super::value::describe_envelope;
use crate::message::event::ChangeEvent;
use crate::message::fields::SchemaField;
use crate::model::message_options::{MessageEncoding, MessageOptions};
use crate::model::row::Cell;

/// One column or member.
pub(super) struct OutboxValue {
    pub name: String,
    pub cell_index: usize,
    /// In the encoding of keys, in that of values, and as a plain string.
    pub key: ConnectField,
    pub value: ConnectField,
    text: ConnectField,
}

pub(super) struct OutboxFields {
    pub values: Vec<OutboxValue>,
    /// The name of the schema of the table's rows.
    pub row_schema_name: Option<String>,
}

impl OutboxFields {
    pub fn from_columns(names: RecordNames, columns: &[SchemaField], options: &MessageOptions) -> Self {
        let encodings = [options.get_key_encoding(), options.encoding, MessageEncoding::String];
        let rows = encodings.map(|encoding| {
            let envelope = describe_envelope(names, columns, &MessageOptions { encoding, ..options.clone() });
            envelope.find_field("after").expect("an envelope has `after`").schema.clone()
        });
        let values = columns.iter().map(|SchemaField { column, .. }| {
            let is_column =
                |field: &&ConnectField| field.get_cell_source().is_some_and(|source| source.column.name == column.name);
            // Debezium has no field for a type that it does not map. No masked column has such a type.
            let build_text_field = || {
                let schema = ConnectSchema::new(ConnectType::String).into_optional();
                build_cell_field(&column.name, schema, column.cell_index, CellConversion::Text)
            };
            let [key, value, text] = rows
                .each_ref()
                .map(|row| row.get_fields().iter().find(is_column).cloned().unwrap_or_else(build_text_field));
            OutboxValue { name: column.name.clone(), cell_index: column.cell_index, key, value, text }
        });
        Self { values: values.collect(), row_schema_name: rows[1].name.as_deref().map(String::from) }
    }

    /// Also returns the cells. None unless `content` is a JSON object.
    pub fn from_document(content: &str, inference: InferenceOptions) -> Option<(Self, Vec<Option<Vec<u8>>>)> {
        let (mut values, mut cells) = (Vec::new(), Vec::new());
        for (name, json) in parse_members(content)? {
            let inferred = inference.infer_schema(Some(&name), json);
            let string_schema = ConnectSchema::new(ConnectType::String).into_optional();
            let (schema, conversion, text) = match inferred {
                Ok(None) => (string_schema, CellConversion::Text, None),
                Ok(Some(schema)) if schema.kind == ConnectType::String => {
                    (schema, CellConversion::Text, serde_json::from_str(json).ok())
                }
                Ok(Some(schema)) if is_writable_document(&schema, json) => {
                    (schema, CellConversion::Document, Some(json.to_owned()))
                }
                Ok(Some(schema)) if json == "null" => (schema, CellConversion::Document, None),
                _ => (string_schema, CellConversion::Text, Some(json.to_owned())),
            };
            let field = build_cell_field(&name, schema, cells.len(), conversion);
            values.push(OutboxValue {
                name,
                cell_index: cells.len(),
                key: field.clone(),
                value: field.clone(),
                text: field,
            });
            cells.push(text.map(String::into_bytes));
        }
        Some((Self { values, row_schema_name: None }, cells))
    }

    pub fn find_value(&self, name: &str) -> Option<&OutboxValue> {
        self.values.iter().find(|value| value.name == name)
    }
}

pub(super) fn is_writable_document(schema: &ConnectSchema, json: &str) -> bool {
    write_document::<StringSink>(schema, json, &mut Vec::new()).is_some()
}

impl OutboxValue {
    /// Its text in `row`, after any mask. None for a null.
    pub fn format_text(&self, row: &[Cell]) -> Option<Vec<u8>> {
        let mut text = Vec::new();
        EventWriter::<StringSink>::new(&self.text, &ChangeEvent::from_row(row))
            .write_root(&self.text, &mut text)
            .then_some(text)
    }

    pub fn is_masked(&self) -> bool {
        matches!(&self.text.source, ValueSource::Cell(source) if source.column.transform.is_some())
    }
}
