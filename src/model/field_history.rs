//! The schema fields that a table's columns have had. A field name belongs to one column name permanently.

use std::collections::BTreeMap;

use super::column_type::ColumnType;

/// For each column name that a table has ever published, the names and types of its fields, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FieldHistory(pub BTreeMap<String, Vec<(String, ColumnType)>>);
