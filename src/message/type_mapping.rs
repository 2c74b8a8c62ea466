//! Maps a column's type to the type of its field in a value. It runs once per encoder, never per cell.

use crate::model::column_type::ColumnType;
use crate::model::message_options::{MessageOptions, TimestampMode};

/// The message options that affect field types. Keys ignore them, so that a key's bytes never depend on an option.
#[derive(Clone, Copy, Debug)]
pub struct TypeMapping {
    pub timestamps: TimestampMode,
}

impl From<&MessageOptions> for TypeMapping {
    fn from(options: &MessageOptions) -> Self {
        Self { timestamps: options.timestamps }
    }
}

/// The result determines both how a cell's text is parsed and how it is encoded.
pub fn map_type(column_type: &ColumnType, mapping: &TypeMapping) -> ColumnType {
    match (column_type, mapping.timestamps) {
        (ColumnType::Time, TimestampMode::Millis) => ColumnType::TimeMillis,
        (ColumnType::Timestamp, TimestampMode::Millis) => ColumnType::TimestampMillis,
        (ColumnType::Timestamptz, TimestampMode::Millis) => ColumnType::TimestamptzMillis,
        (ColumnType::Time | ColumnType::Timestamp | ColumnType::Timestamptz, TimestampMode::Text) => ColumnType::Text,
        (ColumnType::Array(element), _) => ColumnType::from_element(map_type(element, mapping)),
        _ => column_type.clone(),
    }
}
