//! Applies a key that the config or Debezium's dialect chooses, in place of the one that the replica identity gives.
//!
//! If the chosen columns identify a row, they become the table's key. Otherwise they only key its records.

use crate::config::Config;
use crate::error::{Error, ErrorCode};
use crate::model::catalog_table::{CatalogTable, ReplicaIdentity, UniqueIndex};
use crate::model::definition::{KeyColumn, TableDefinition};

pub(super) struct KeyChoice {
    /// In key order. Empty if nothing is chosen.
    pub column_names: Vec<String>,
    /// False for the dialect's key, which is given up if one of its columns is withheld.
    is_configured: bool,
}

impl KeyChoice {
    /// `section_names` are the current names of the columns in the section's `key`.
    pub fn new(config: &Config, table: &CatalogTable, section_names: Vec<String>, is_debezium_dialect: bool) -> Self {
        let mut column_names = section_names;
        if column_names.is_empty() && !config.topics.key_columns.is_empty() {
            let table_name = table.name.to_unquoted();
            let qualified = Vec::from_iter(table.columns.iter().map(|column| format!("{table_name}.{}", column.name)));
            for pattern in &config.topics.key_columns {
                for (column, qualified_name) in table.columns.iter().zip(&qualified) {
                    if pattern.is_match(qualified_name) && !column_names.contains(&column.name) {
                        column_names.push(column.name.clone());
                    }
                }
            }
        }
        let is_configured = !column_names.is_empty();
        if !is_configured && is_debezium_dialect {
            column_names.clone_from(&table.debezium_key_columns);
        }
        Self { column_names, is_configured }
    }

    /// Returns an error if records cannot have the chosen key.
    pub fn apply_to_definition(&self, definition: &mut TableDefinition, table: &CatalogTable) -> Option<Error> {
        let names = &self.column_names;
        if names.is_empty() || definition.iter_key_columns().map(|column| &column.name).eq(names) {
            return None;
        }
        let build_error = |name: &str, reason: &str, mend: &str| {
            let cause = format!("{name:?} is in the chosen key of {}, but {reason}", table.name);
            Error::new(ErrorCode::TableSettingsConflict, cause, mend).with_table(&table.name)
        };
        let mut column_indexes = Vec::new();
        for name in names {
            let Some(index) = definition.columns.iter().position(|column| column.name == *name) else {
                let mend = "send the column, or choose another key";
                return self.is_configured.then(|| build_error(name, "is not sent", mend));
            };
            column_indexes.push(index);
        }
        if let Some(index) = find_identifying_index(table, names) {
            let build_key_column = |(name, column_index)| {
                let index_position = index.columns.iter().position(|column| column == name);
                let comparison = index_position.and_then(|position| index.key_columns.get(position));
                KeyColumn { column_index, ..comparison.cloned().unwrap_or_default() }
            };
            definition.key = names.iter().zip(column_indexes).map(build_key_column).collect();
            (definition.key_constraint_oid, definition.lacks_replica_identity) = (index.constraint_oid, false);
            return None;
        }
        definition.delivery.message_key = column_indexes;
        // Debezium's dialect sends a null, or the column's default, for a key column that a row lacks.
        if definition.message_options.is_debezium() {
            return None;
        }
        if let Some(name) = names.iter().find(|name| !is_not_null(table, name)) {
            return Some(build_error(name, "can be null", "make it NOT NULL, or choose another key"));
        }
        let ReplicaIdentity::Columns(identity_columns) = &table.identity else { return None };
        let has_old_rows = definition.operations.update || definition.operations.delete;
        let name = names.iter().find(|name| has_old_rows && !identity_columns.contains(name))?;
        let mend = "set the table's REPLICA IDENTITY to FULL, or to an index that has the column";
        Some(build_error(name, "is not in its replica identity, so a DELETE lacks it", mend))
    }
}

fn is_not_null(table: &CatalogTable, name: &str) -> bool {
    table.find_column(name).is_some_and(|column| column.is_not_null)
}

/// A unique index on exactly `names`, if no row has a null there and every old row has them.
fn find_identifying_index<'a>(table: &'a CatalogTable, names: &[String]) -> Option<&'a UniqueIndex> {
    let is_in_old_rows = table.identity == ReplicaIdentity::Missing || table.identity.has_columns(names);
    let index = table.indexes.iter().find(|index| {
        let can_compare = index.is_primary || index.is_identity || !index.key_columns.is_empty();
        let has_same_columns =
            index.columns.len() == names.len() && names.iter().all(|name| index.columns.contains(name));
        index.is_valid && can_compare && has_same_columns
    });
    index.filter(|_| is_in_old_rows && names.iter().all(|name| is_not_null(table, name)))
}
