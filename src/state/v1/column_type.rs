//! The stored form of a column's or a field's type.

use serde::{Deserialize, Serialize};

use super::convert::StoredForm;
use crate::model::column_type::ColumnType;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnTypeV1 {
    Bool,
    Int,
    Long,
    Float,
    Double,
    Bytes,
    Date,
    Time,
    Timestamp,
    Timestamptz,
    TimeMillis,
    TimestampMillis,
    TimestamptzMillis,
    Uuid,
    Text,
    Box,
    /// Precision and scale.
    Decimal(u16, u16),
    /// The scale.
    Money(u8),
    Array(Box<Self>),
}

impl StoredForm<ColumnType> for ColumnTypeV1 {
    fn from_runtime(column_type: &ColumnType) -> Self {
        match column_type {
            ColumnType::Bool => Self::Bool,
            ColumnType::Int => Self::Int,
            ColumnType::Long => Self::Long,
            ColumnType::Float => Self::Float,
            ColumnType::Double => Self::Double,
            ColumnType::Bytes => Self::Bytes,
            ColumnType::Date => Self::Date,
            ColumnType::Time => Self::Time,
            ColumnType::Timestamp => Self::Timestamp,
            ColumnType::Timestamptz => Self::Timestamptz,
            ColumnType::TimeMillis => Self::TimeMillis,
            ColumnType::TimestampMillis => Self::TimestampMillis,
            ColumnType::TimestamptzMillis => Self::TimestamptzMillis,
            ColumnType::Uuid => Self::Uuid,
            ColumnType::Text => Self::Text,
            ColumnType::Box => Self::Box,
            ColumnType::Decimal(precision, scale) => Self::Decimal(*precision, *scale),
            ColumnType::Money(scale) => Self::Money(*scale),
            ColumnType::Array(element) => Self::Array(Box::new(Self::from_runtime(element))),
        }
    }

    fn into_runtime(self) -> ColumnType {
        match self {
            Self::Bool => ColumnType::Bool,
            Self::Int => ColumnType::Int,
            Self::Long => ColumnType::Long,
            Self::Float => ColumnType::Float,
            Self::Double => ColumnType::Double,
            Self::Bytes => ColumnType::Bytes,
            Self::Date => ColumnType::Date,
            Self::Time => ColumnType::Time,
            Self::Timestamp => ColumnType::Timestamp,
            Self::Timestamptz => ColumnType::Timestamptz,
            Self::TimeMillis => ColumnType::TimeMillis,
            Self::TimestampMillis => ColumnType::TimestampMillis,
            Self::TimestamptzMillis => ColumnType::TimestamptzMillis,
            Self::Uuid => ColumnType::Uuid,
            Self::Text => ColumnType::Text,
            Self::Box => ColumnType::Box,
            Self::Decimal(precision, scale) => ColumnType::Decimal(precision, scale),
            Self::Money(scale) => ColumnType::Money(scale),
            Self::Array(element) => ColumnType::Array(Box::new(element.into_runtime())),
        }
    }
}
