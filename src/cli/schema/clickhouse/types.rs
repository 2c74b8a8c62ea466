//! ClickHouse's type for each column type and metadata field.

use crate::cli::schema::sink_source::{MetadataField, MetadataType};
use crate::model::column_type::ColumnType;

pub fn get_metadata_type(metadata: &MetadataField) -> &'static str {
    match metadata.field_type {
        MetadataType::Text => "String",
        MetadataType::Number => "Int64",
        MetadataType::Map => "Map(String, String)",
        MetadataType::List => "Array(String)",
    }
}

/// ClickHouse has no nullable array, and reads a null one as empty.
pub fn format_nullable_type(column_type: &ColumnType) -> String {
    if matches!(column_type, ColumnType::Array(_)) {
        format_type(column_type)
    } else {
        format!("Nullable({})", format_type(column_type))
    }
}

/// A `DateTime64` does not scale the number, so its precision must be the field's.
pub fn format_type(column_type: &ColumnType) -> String {
    match column_type {
        ColumnType::Bool => "Bool",
        ColumnType::Int | ColumnType::TimeMillis => "Int32",
        ColumnType::Long | ColumnType::Time => "Int64",
        ColumnType::Float => "Float32",
        ColumnType::Double => "Float64",
        ColumnType::Bytes | ColumnType::Text | ColumnType::Box => "String",
        ColumnType::Date => "Date32",
        ColumnType::Timestamp | ColumnType::Timestamptz => "DateTime64(6, 'UTC')",
        ColumnType::TimestampMillis | ColumnType::TimestamptzMillis => "DateTime64(3, 'UTC')",
        ColumnType::Uuid => "UUID",
        ColumnType::Decimal(precision, scale) => return format!("Decimal({precision}, {scale})"),
        ColumnType::Money(scale) => return format_type(&ColumnType::from_money_scale(*scale)),
        ColumnType::Array(element) => return format!("Array({})", format_nullable_type(element)),
    }
    .to_owned()
}
