//! Describes an outbox message, with the fields of `schemas/outbox.avsc`.

use super::conversion::CellConversion;
use super::envelope::{RecordNames, build_source_field};
use super::record::RecordEncoder;
use super::schema::{CellSource, ConnectField, ConnectSchema, ConnectType, ValueSource};
use crate::message::fields::{EncodedColumn, to_avro_name};
use crate::model::column_type::ColumnType;
use crate::model::message_options::{BinaryMode, MessageEncoding, MessageOptions};
use crate::model::row::TableName;

/// The encoder's rows have two cells: the prefix and the content.
pub fn build_json_outbox_encoder(pipeline: &str, database: &str, has_schema: bool) -> RecordEncoder {
    let build_field = |cell_index, name: &'static str, kind: ConnectType, conversion| {
        let column = EncodedColumn::new(cell_index, name, ColumnType::Text);
        let source = CellSource { column, conversion, fallback_text: "".into(), lists_rounded_values: false };
        ConnectField::new(name, kind, ValueSource::Cell(source.into()))
    };
    let fields = [
        build_field(0, "prefix", ConnectType::String, CellConversion::Text),
        build_field(1, "content", ConnectType::Bytes, CellConversion::TextAsBinary(BinaryMode::Bytes)),
        build_source_field(
            RecordNames { pipeline, database, table: &TableName::new("", "") },
            &MessageOptions::default(),
        ),
    ];
    let schema = ConnectSchema::from_fields(format!("{}.outbox.Message", to_avro_name(pipeline)), fields);
    RecordEncoder::new(ConnectField::new("", schema, ValueSource::Struct), MessageEncoding::Json, has_schema)
}
