//! The Connect type of each column in pgsluice's own dialect. It is the type that Connect reads from the Avro field.

use std::sync::Arc;

use super::conversion::{CellConversion, DecimalForm, TemporalForm, TemporalRange, TemporalType, TimeUnit};
use super::logical_types::{
    CONNECT_DATE, CONNECT_TIME, CONNECT_TIMESTAMP, MICRO_TIME, MICRO_TIMESTAMP, UUID, build_decimal_schema,
};
use super::schema::{CellSource, ConnectField, ConnectSchema, ConnectType, ValueSource};
use crate::message::fields::{EncodedColumn, SchemaField};
use crate::model::column_type::{ColumnType, MONEY_PRECISION};
use crate::model::field_history::FieldHistory;
use crate::model::message_options::BinaryMode;

/// A field that is not nullable is a key's, where the infinities are the limits of their type.
pub fn build_native_field(field: &SchemaField, is_json_number: bool) -> ConnectField {
    let (schema, conversion) = map_native_type(&field.column.column_type, !field.is_nullable, is_json_number);
    let source = CellSource {
        lists_rounded_values: field.column.column_type.has_millisecond_unit(),
        column: field.column.clone(),
        conversion,
        fallback_text: "".into(),
    };
    let schema = ConnectSchema { is_optional: field.is_nullable, ..schema };
    ConnectField::new(field.name.clone(), schema, ValueSource::Cell(Arc::new(source)))
}

/// Every field that the rows of a table have had.
pub fn build_earlier_fields(history: &FieldHistory) -> Vec<ConnectField> {
    let fields = history.0.iter().flat_map(|(column_name, fields)| {
        fields.iter().map(move |(name, column_type)| SchemaField {
            name: name.clone(),
            column: EncodedColumn::new(0, column_name, column_type.clone()),
            is_nullable: true,
        })
    });
    fields.map(|field| build_native_field(&field, false)).collect()
}

fn map_native_type(ty: &ColumnType, is_key: bool, is_json_number: bool) -> (ConnectSchema, CellConversion) {
    use ConnectType::{Int32, Int64};
    let map_temporal = |kind: ConnectType, name, temporal_type, unit| {
        let range = match temporal_type {
            TemporalType::Date if is_key => TemporalRange::Complete([i32::MIN.into(), i32::MAX.into()]),
            TemporalType::Timestamp | TemporalType::Timestamptz if is_key => {
                TemporalRange::Complete([i64::MIN, i64::MAX])
            }
            _ => TemporalRange::Portable,
        };
        let conversion = CellConversion::Temporal(temporal_type, TemporalForm::Count(unit, range));
        (ConnectSchema::from_logical_type(kind, name), conversion)
    };
    match *ty {
        ColumnType::Bool => (ConnectType::Boolean.into(), CellConversion::Boolean),
        ColumnType::Int => (Int32.into(), CellConversion::Integer),
        ColumnType::Long => (Int64.into(), CellConversion::Integer),
        ColumnType::Float => (ConnectType::Float32.into(), CellConversion::Float),
        ColumnType::Double => (ConnectType::Float64.into(), CellConversion::Double),
        ColumnType::Bytes => (ConnectType::Bytes.into(), CellConversion::Bytea(BinaryMode::Bytes)),
        ColumnType::Text | ColumnType::Box => (ConnectType::String.into(), CellConversion::Text),
        ColumnType::Uuid => (ConnectSchema::from_logical_type(ConnectType::String, UUID), CellConversion::Text),
        ColumnType::Decimal(precision, scale) => (
            build_decimal_schema(scale, Some(precision)),
            CellConversion::Numeric(DecimalForm::Fixed { scale, is_json_number }),
        ),
        ColumnType::Money(scale) => (
            build_decimal_schema(scale.into(), Some(MONEY_PRECISION)),
            CellConversion::Money(DecimalForm::Fixed { scale: scale.into(), is_json_number }, scale),
        ),
        ColumnType::Date => map_temporal(Int32, CONNECT_DATE, TemporalType::Date, TimeUnit::Micros),
        ColumnType::Time => map_temporal(Int64, MICRO_TIME, TemporalType::Time, TimeUnit::Micros),
        ColumnType::Timestamp => map_temporal(Int64, MICRO_TIMESTAMP, TemporalType::Timestamp, TimeUnit::Micros),
        ColumnType::Timestamptz => map_temporal(Int64, MICRO_TIMESTAMP, TemporalType::Timestamptz, TimeUnit::Micros),
        ColumnType::TimeMillis => map_temporal(Int32, CONNECT_TIME, TemporalType::Time, TimeUnit::Millis),
        ColumnType::TimestampMillis => {
            map_temporal(Int64, CONNECT_TIMESTAMP, TemporalType::Timestamp, TimeUnit::Millis)
        }
        ColumnType::TimestamptzMillis => {
            map_temporal(Int64, CONNECT_TIMESTAMP, TemporalType::Timestamptz, TimeUnit::Millis)
        }
        ColumnType::Array(ref element_type) => {
            let (items, conversion) = map_native_type(element_type, false, is_json_number);
            let conversion = CellConversion::Array(Box::new(conversion), element_type.get_array_delimiter());
            (ConnectSchema::from_items(items.into_optional()), conversion)
        }
    }
}
