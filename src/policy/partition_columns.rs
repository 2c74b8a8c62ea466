//! Resolves a table's `partition_by`, and detects a change of it.

use super::key::has_invalid_key_index;
use super::rules::{TableRules, may_merge_values};
use crate::config::Config;
use crate::error::{Error, ErrorCode, Result};
use crate::model::catalog_table::CatalogTable;
use crate::model::definition::{ColumnDefinition, TableDefinition};

/// The indexes in the definition's columns of those in `partition_by`. The definition must have its final key.
pub(super) fn resolve_partition_columns(
    definition: &TableDefinition,
    table: &CatalogTable,
    rules: &TableRules,
    config: &Config,
) -> Result<Vec<usize>> {
    let (settings, table_name) = (definition.get_settings(config), &definition.name);
    if settings.partition_by.is_empty() {
        return Ok(Vec::new());
    }
    let build_conflict = |reason: &str, mend: &str| {
        let cause = format!("{table_name} has `partition_by`, but {reason}");
        Error::new(ErrorCode::TableSettingsConflict, cause, mend).with_table(table_name)
    };
    if definition.delivery.is_outbox {
        return Err(build_conflict("its outbox router selects the partition", "remove one of them"));
    }
    // CREATE TABLE AS and a restore add the key last, and the table then gets new topics.
    let is_awaiting_key = definition.lacks_replica_identity || has_invalid_key_index(table);
    if !definition.has_record_key() && !is_awaiting_key {
        let mend = "give the table a primary key or a `key`, or remove `partition_by`";
        return Err(build_conflict("it has no key, so its topic has one partition", mend));
    }
    let mut column_indexes = Vec::new();
    for (index, entry) in settings.partition_by.iter().enumerate() {
        if settings.partition_by[..index].contains(entry) {
            return Err(build_conflict(&format!("lists {entry:?} twice"), "remove one of them"));
        }
        let is_named = |name: &str| rules.get_column_policy(config, name).partition_index == Some(index);
        let Some(column_index) = definition.columns.iter().position(|column| is_named(&column.name)) else {
            return Err(if table.columns.iter().any(|column| is_named(&column.name)) {
                let reason = format!("{entry:?} is withheld, and a record's partition would disclose part of it");
                build_conflict(&reason, r#"send the column, masked by "hmac" if it is sensitive, or use another"#)
            } else {
                build_conflict(&format!("it has no column {entry:?}"), "correct `partition_by`")
            });
        };
        if definition.columns[column_index].get_mask().is_some_and(may_merge_values) {
            let reason = format!("the mask of {entry:?} would give many values one partition");
            return Err(build_conflict(&reason, r#"mask it with "hmac""#));
        }
        if !definition.has_record_key() {
            continue;
        } else if !settings.allow_partition_moves && !definition.is_in_record_key(&definition.columns[column_index]) {
            return Err(build_move_error(definition, entry));
        }
        column_indexes.push(column_index);
    }
    Ok(column_indexes)
}

fn build_move_error(definition: &TableDefinition, column_name: &str) -> Error {
    let cause = format!(
        "{column_name:?} is in `partition_by` of {} but not in its key. An update of it is a delete in one partition \
         and a create in another, and a sink that deletes by key alone could then lose the row",
        definition.name
    );
    let mend = "set `allow_partition_moves = true` for the table if each consumer ranks records by `position` or keeps \
                its state per partition; otherwise partition by key columns";
    Error::new(ErrorCode::PartitionMovesNotAllowed, cause, mend).with_table(&definition.name)
}

impl TableDefinition {
    pub fn iter_partition_columns(&self) -> impl Iterator<Item = &ColumnDefinition> {
        self.delivery.partition_columns.iter().map(|&index| &self.columns[index])
    }

    /// The columns whose values select a row's topic and partition, and so must be in its old row.
    pub fn iter_routing_columns(&self) -> impl Iterator<Item = &ColumnDefinition> {
        self.tenant_index.map(|index| &self.columns[index]).into_iter().chain(self.iter_partition_columns())
    }

    /// Whether an update can change a row's partition and keep its record key.
    pub fn can_move_partitions(&self) -> bool {
        self.iter_partition_columns().any(|column| !self.is_in_record_key(column))
    }

    /// Whether a delete that no streamed change caused can have a higher position than its key's row in another
    /// partition. A comparison must then follow it, to send such a row again.
    pub fn can_outrank_rows(&self) -> bool {
        self.delivery.has_partition_columns() && !self.drops_deletes()
    }

    fn is_in_record_key(&self, column: &ColumnDefinition) -> bool {
        self.iter_record_key_columns().any(|key_column| key_column.number == column.number)
    }
}
