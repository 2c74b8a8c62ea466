//! Tests the encoders and the decoder against apache-avro, an independent implementation.

pub mod debezium;
mod digests;
mod envelopes;
mod evolution;
mod golden;
pub mod json;
mod keys;
mod random;
mod values;

use apache_avro::Schema;
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::types::Value as Avro;

use super::*;
use crate::model::column_type::ColumnType;
use crate::model::field_history::FieldHistory;
use crate::model::message_options::{MessageFormat, MessageOptions, TimestampMode};
use crate::model::row::{Cell, TableName};

const SCHEMA_ID: u32 = 0x0102_0304;

fn build_table_name() -> TableName {
    TableName::new("public", "orders")
}

fn build_columns(column_types: &[(&str, ColumnType)]) -> Vec<EncodedColumn> {
    let column =
        |(cell_index, (name, ty)): (usize, &(&str, ColumnType))| EncodedColumn::new(cell_index, *name, ty.clone());
    column_types.iter().enumerate().map(column).collect()
}

fn build_encoder_with_history(fields: &mut FieldHistory, column_types: &[(&str, ColumnType)]) -> ValueEncoder {
    ValueEncoder::new(
        "shop",
        &build_table_name(),
        "db",
        &build_columns(column_types),
        &MessageOptions::default(),
        fields,
    )
}

fn build_encoder(column_types: &[(&str, ColumnType)]) -> ValueEncoder {
    build_encoder_with_history(&mut FieldHistory::default(), column_types)
}

fn build_encoder_with_options(columns: &[EncodedColumn], options: MessageOptions) -> ValueEncoder {
    ValueEncoder::new("shop", &build_table_name(), "db", columns, &options, &mut FieldHistory::default())
}

fn build_decoder(encoder: &ValueEncoder) -> RecordDecoder {
    RecordDecoder::new(&encoder.build_schema()).unwrap()
}

fn to_cell(text: &str) -> Cell<'_> {
    Cell::Text(text.as_bytes())
}

fn build_insert<'a>(row: &'a [Cell<'a>], source: &'a EventSource) -> ChangeEvent<'a> {
    ChangeEvent { after: Some(row), ..ChangeEvent::new(Op::Create, source, 1, 7) }
}

fn encode_event(encoder: &ValueEncoder, event: &ChangeEvent) -> (Vec<u8>, bool) {
    let mut framed = Vec::new();
    let unfit = encoder.encode_value(SCHEMA_ID, event, &mut framed).unwrap();
    (framed, unfit)
}

fn encode_row(encoder: &ValueEncoder, row: &[Cell]) -> (Vec<u8>, bool) {
    encode_event(encoder, &build_insert(row, &EventSource::default()))
}

/// Reads a message with the library alone.
fn read_with_library(schema: &str, framed: &[u8]) -> Avro {
    let mut body = framed.strip_prefix(&[0, 1, 2, 3, 4]).unwrap();
    let schema = Schema::parse_str(schema).unwrap();
    let record = GenericDatumReader::builder(&schema).build().unwrap().read_value(&mut body).unwrap();
    assert!(body.is_empty(), "bytes follow the record");
    record
}

/// The value at a dotted path, with unions unwrapped.
fn get_field(record: &Avro, path: &str) -> Avro {
    path.split('.').fold(record.clone(), |record, name| {
        let Avro::Record(fields) = record else { panic!("{name} is not in a record") };
        unwrap_unions(fields.into_iter().find(|(field, _)| field == name).unwrap().1)
    })
}

fn unwrap_unions(value: Avro) -> Avro {
    match value {
        Avro::Union(_, value) => unwrap_unions(*value),
        Avro::Array(items) => Avro::Array(items.into_iter().map(unwrap_unions).collect()),
        value => value,
    }
}

fn build_text_row(row: &[(&str, Option<&str>)]) -> TextRow {
    row.iter().map(|(column, text)| ((*column).to_owned(), text.map(str::to_owned))).collect()
}

/// The row on one side of an envelope, which the library must be able to read too.
fn decode_row(encoder: &ValueEncoder, framed: &[u8], side: &str) -> TextRow {
    read_with_library(&encoder.build_schema(), framed);
    let decoder = build_decoder(encoder);
    decoder.decode_datum(framed).unwrap()[side]
        .get_members()
        .iter()
        .map(|(name, value)| (name.to_string(), value.to_text()))
        .collect()
}

fn decode_json(decoder: &RecordDecoder, framed: &[u8]) -> crate::error::Result<serde_json::Value> {
    decoder.decode_datum(framed).map(|value| serde_json::to_value(value).unwrap())
}

fn decode_digest(decoder: &RecordDecoder, framed: &[u8]) -> crate::error::Result<Option<u64>> {
    decoder.decode_summary(framed).map(|summary| summary.after_digest)
}
