//! Chooses the replica identity of a leaf table.
//!
//! An identity changes only if that is required and the config allows it, and it never loses a column. A new index
//! includes an existing unique key, so its uniqueness rejects no row that the table would have accepted.

use xxhash_rust::xxh3::xxh3_64;

use crate::client::publication::extend_distinct;
use crate::config::IdentityMode;
use crate::error::{Error, ErrorCode, Result};
use crate::model::catalog_table::{CatalogTable, ReplicaIdentity, UniqueIndex};
use crate::model::quote::quote_list;
use crate::policy::select_key;

const INDEX_NAME_INFIX: &str = "_pgsluice_";

pub(super) enum IdentityChange {
    Full,
    PrimaryKey,
    /// `new_columns` is set if the index must be created.
    Index {
        name: String,
        new_columns: Option<Vec<String>>,
    },
}

pub(super) struct IdentityRequirements<'a> {
    /// The row filter's columns, the tenant column and those of `partition_by`.
    pub columns: &'a [String],
    pub is_sent: &'a dyn Fn(&String) -> bool,
    pub allowed_change: IdentityMode,
}

/// Returns the planned identity of `table`, and the change that produces it unless it is the current one.
pub(super) fn choose_identity(
    table: &CatalogTable,
    requirements: &IdentityRequirements,
) -> Result<(ReplicaIdentity, Option<IdentityChange>)> {
    let is_keyed = |identity: &ReplicaIdentity| !select_key(table, identity, requirements.is_sent).is_empty();
    let current = &table.identity;
    if *current == ReplicaIdentity::Full || (current.has_columns(requirements.columns) && is_keyed(current)) {
        return Ok((current.clone(), None));
    }
    if requirements.allowed_change == IdentityMode::Full {
        return Ok((ReplicaIdentity::Full, Some(IdentityChange::Full)));
    }
    let index_columns = choose_index_columns(table, requirements.columns).and_then(|columns| {
        if is_keyed(&ReplicaIdentity::Columns(columns.clone())) {
            return Ok(columns);
        }
        let withheld_names = quote_list(columns.iter().filter(|column| !(requirements.is_sent)(column)));
        Err(Error::new(
            ErrorCode::IdentityChangeRequired,
            format!("its key column {withheld_names} is withheld, so a consumer could not identify the changed row"),
            r#"mask it with "hmac" instead, or set identity = "full" to send the table without a key"#,
        ))
    });
    let columns = index_columns
        .map_err(|error| error.with_context(format_args!("cannot publish updates and deletes of {}", table.name)))?;
    if requirements.allowed_change == IdentityMode::Keep {
        let missing_names = quote_list(columns.iter().filter(|column| !current.get_columns().contains(column)));
        return Err(Error::new(
            ErrorCode::IdentityChangeRequired,
            format!("cannot publish updates and deletes of {}: its replica identity lacks {missing_names}", table.name),
            format!(
                r#"set identity = "index", to make a unique index on ({}) the identity; or identity = "full""#,
                quote_list(&columns)
            ),
        ));
    }
    let has_same_columns = |index: &&UniqueIndex| {
        index.is_valid
            && index.columns.len() == columns.len()
            && columns.iter().all(|name| index.columns.contains(name))
    };
    let (columns, change) = match table.indexes.iter().find(has_same_columns) {
        Some(index) if index.is_primary => (index.columns.clone(), IdentityChange::PrimaryKey),
        Some(index) => (index.columns.clone(), IdentityChange::Index { name: index.name.clone(), new_columns: None }),
        None => (
            columns.clone(),
            IdentityChange::Index { name: build_index_name(table, &columns), new_columns: Some(columns) },
        ),
    };
    Ok((ReplicaIdentity::Columns(columns), Some(change)))
}

fn choose_index_columns(table: &CatalogTable, required_columns: &[String]) -> Result<Vec<String>> {
    let or_full = r#"set identity = "full", or publish only inserts"#;
    let is_nullable = |name: &&String| table.find_column(name).is_none_or(|column| !column.is_not_null);
    let mut columns = table.identity.get_columns().to_vec();
    if columns.is_empty() {
        let unique_index =
            table.indexes.iter().find(|index| index.is_valid && !index.columns.iter().any(|name| is_nullable(&name)));
        let build_keyless_error = || {
            Error::new(
                ErrorCode::IdentityChangeRequired,
                "it has no key that is NOT NULL and not deferrable",
                format!("add a primary key, {or_full}"),
            )
        };
        columns.clone_from(&unique_index.ok_or_else(build_keyless_error)?.columns);
    }
    extend_distinct(&mut columns, required_columns);
    match quote_list(columns.iter().filter(is_nullable)) {
        nullable_names if nullable_names.is_empty() => Ok(columns),
        nullable_names => Err(Error::new(
            ErrorCode::IdentityChangeRequired,
            format!(
                "{nullable_names} must be in the replica identity, and an identity index cannot have a nullable column"
            ),
            format!("make it NOT NULL and set identity = \"index\", {or_full}"),
        )),
    }
}

/// The name is deterministic, and within PostgreSQL's limit of 63 bytes.
fn build_index_name(table: &CatalogTable, columns: &[String]) -> String {
    let name = &table.name.table;
    let hash = xxh3_64(format!("{name}\0{}", columns.join("\0")).as_bytes()) as u32;
    format!("{}{INDEX_NAME_INFIX}{hash:08x}", &name[..name.floor_char_boundary(45)])
}

/// Yields the indexes whose concurrent build by `apply` was interrupted.
pub(super) fn list_invalid_indexes(table: &CatalogTable) -> impl Iterator<Item = &UniqueIndex> {
    table.indexes.iter().filter(|index| !index.is_valid && index.name == build_index_name(table, &index.columns))
}
