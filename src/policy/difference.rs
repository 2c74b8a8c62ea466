//! Compares the definitions of one table in two databases, where OIDs, column numbers and stamps are unrelated.

use std::fmt;

use crate::model::definition::TableDefinition;

/// Why equal rows would be sent as different records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DefinitionDifference {
    Columns,
    Key,
    Operations,
    Settings,
}

/// Returns the first difference. Row filters are not compared, because a definition has only their OIDs.
pub fn find_definition_difference(left: &TableDefinition, right: &TableDefinition) -> Option<DefinitionDifference> {
    let tables = [left, right];
    let [left_columns, right_columns] = tables.map(|table| {
        table.columns.iter().map(|column| (&column.name, &column.column_type, &column.masking, &column.facts))
    });
    let [left_key, right_key] = tables.map(|table| table.key.iter().map(|part| part.column_index));
    let [left_settings, right_settings] = tables
        .map(|table| (&table.topic, table.tenant_index, &table.constants, &table.message_options, &table.delivery));
    if !left_columns.eq(right_columns) {
        Some(DefinitionDifference::Columns)
    } else if !left_key.eq(right_key) {
        Some(DefinitionDifference::Key)
    } else if left.operations != right.operations {
        Some(DefinitionDifference::Operations)
    } else {
        (left_settings != right_settings).then_some(DefinitionDifference::Settings)
    }
}

/// A predicate that follows the table's name in a sentence.
impl fmt::Display for DefinitionDifference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Columns => "publishes other columns, or in another order or type",
            Self::Key => "has another key",
            Self::Operations => "publishes other operations",
            Self::Settings => "has other `topic`, `partition_by`, `constants` or `[messages]` settings",
        })
    }
}
