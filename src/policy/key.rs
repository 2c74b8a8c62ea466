//! Selects a table's key, and checks that its updates and deletes carry that key.

use crate::error::{Error, ErrorCode};
use crate::model::catalog_table::{CatalogTable, ReplicaIdentity, UniqueIndex};
use crate::model::definition::{ColumnDefinition, KeyColumn, TableDefinition};
use crate::model::quote::quote_table;

/// The key of `table` under `identity`: its primary key if the identity contains that, or else the identity's index.
/// `is_sent` must hold for every column of the key. Empty if there is no such key.
pub fn select_key<'a>(
    table: &'a CatalogTable,
    identity: &'a ReplicaIdentity,
    is_sent: impl Fn(&String) -> bool,
) -> &'a [String] {
    let identity_columns = Some(identity.get_columns()).filter(|columns| !columns.is_empty());
    let primary_key = table.get_primary_key().filter(|key| identity_columns.is_none() || identity.has_columns(key));
    let mut candidates = primary_key.map(Vec::as_slice).into_iter().chain(identity_columns);
    candidates.find(|key| key.iter().all(&is_sent)).unwrap_or_default()
}

fn iter_key_indexes(table: &CatalogTable) -> impl Iterator<Item = &UniqueIndex> {
    table.indexes.iter().filter(|index| index.is_primary || index.is_identity)
}

/// Returns the key among the sent `columns`, and the OID of its constraint if it is the primary key.
pub(super) fn build_key(table: &CatalogTable, columns: &[ColumnDefinition]) -> (Vec<KeyColumn>, Option<u32>) {
    let find_column_index = |name: &String| columns.iter().position(|column| column.name == *name);
    let key_names = select_key(table, &table.identity, |name| find_column_index(name).is_some());
    let Some(index) = iter_key_indexes(table).find(|index| index.is_valid && index.columns == key_names) else {
        return (Vec::new(), None);
    };
    let key = key_names.iter().filter_map(find_column_index).enumerate().map(|(key_index, column_index)| {
        // An index that is only planned has no operators yet.
        KeyColumn { column_index, ..index.key_columns.get(key_index).cloned().unwrap_or_default() }
    });
    (key.collect(), index.constraint_oid)
}

/// A partitioned table's index is invalid until each partition's index has been attached to it.
pub(super) fn has_invalid_key_index(table: &CatalogTable) -> bool {
    iter_key_indexes(table).any(|index| !index.is_valid)
}

/// Returns an error if the table lacks a key only until the config names an unconfirmed column.
pub(super) fn find_unconfirmed_key(definition: &TableDefinition, table: &CatalogTable) -> Option<Error> {
    if !definition.key.is_empty() {
        return None;
    }
    let unconfirmed_names = definition.list_unconfirmed_columns();
    let mut key_names = iter_key_indexes(table).flat_map(|index| &index.columns);
    let name = key_names.find(|name| unconfirmed_names.contains(name.as_str()))?;
    Some(definition.build_unconfirmed_error(&format!("its key column {name:?}")))
}

/// Returns an error if an old row of `leaf` lacks the key or a routing column. The old row follows the leaf's replica
/// identity, regardless of the root's.
pub(super) fn check_leaf_identity(definition: &TableDefinition, leaf: &CatalogTable) -> Option<Error> {
    let ReplicaIdentity::Columns(identity_columns) = &leaf.identity else { return None };
    if !definition.operations.update && !definition.operations.delete {
        return None;
    }
    let (table, leaf) = (&definition.name, &leaf.name);
    if definition.key.is_empty() || !definition.iter_key_columns().all(|column| identity_columns.contains(&column.name))
    {
        let cause =
            format!("the replica identity of {leaf} does not contain a key of {table} whose columns are all sent");
        let mend = format!(
            "give {table} a primary key of published columns that the replica identity covers, or ALTER TABLE {} \
             REPLICA IDENTITY FULL",
            quote_table(leaf)
        );
        return Some(Error::new(ErrorCode::ReplicaIdentityInsufficient, cause, mend).with_table(table));
    }
    let column = definition.iter_routing_columns().find(|column| !identity_columns.contains(&column.name))?;
    let is_tenant = definition.tenant_index.is_some_and(|index| definition.columns[index].number == column.number);
    let (target, role) = if is_tenant { ("topic", "tenant") } else { ("partition", "`partition_by`") };
    let cause = format!(
        "a DELETE in {leaf} cannot be routed to a {target}, because the {role} column {:?} is not in its replica \
         identity",
        column.name
    );
    let mend = r#"set identity = "index" for the table, and run `pgsluice apply`"#;
    Some(Error::new(ErrorCode::IdentityChangeRequired, cause, mend).with_table(table))
}
