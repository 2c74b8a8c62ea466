//! Finds the tables whose UPDATE or DELETE a publication makes fail.
//!
//! PostgreSQL accepts such a publication, and then rejects the application's statements. It checks the replica identity
//! of the table that stores the row against the row filter and column list of the table as which the row is published.
//! This module repeats that check on a catalog snapshot.

use crate::error::{Error, ErrorCode};
use crate::model::catalog_table::{CatalogTable, CatalogTables, GeneratedKind, ReplicaIdentity};
use crate::model::publication::{PublicationInfo, PublicationOptions, PublishedColumns};
use crate::model::quote::{quote_ident, quote_list, quote_table};

/// One error for each such leaf among `tables`.
pub fn find_write_errors(publication: &PublicationInfo, tables: &CatalogTables) -> Vec<Error> {
    let mut leaf_oids = Vec::from_iter(publication.published_tables.values().flatten().copied());
    leaf_oids.sort_unstable();
    leaf_oids.into_iter().filter_map(|oid| find_leaf_write_error(publication, tables, tables.get_table(oid)?)).collect()
}

/// None if `publication` does not cover `leaf`, or does not make its writes fail.
pub fn find_leaf_write_error(
    publication: &PublicationInfo,
    tables: &CatalogTables,
    leaf: &CatalogTable,
) -> Option<Error> {
    let options = &publication.options;
    let error = check_write(leaf, &leaf.identity, &publication.get_effective_columns(tables, leaf)?, options)?;
    let statements = match (options.operations.update, options.operations.delete) {
        (true, true) => "UPDATE and DELETE",
        (true, false) => "UPDATE",
        _ => "DELETE",
    };
    let publication_name = quote_ident(&publication.name);
    Some(error.with_context(format_args!("publication {publication_name} makes {statements} fail on {}", leaf.name)))
}

/// Why writes to `table` would fail if it had `identity`, and were published with `columns` and `options`.
pub fn check_write(
    table: &CatalogTable,
    identity: &ReplicaIdentity,
    columns: &PublishedColumns,
    options: &PublicationOptions,
) -> Option<Error> {
    if !options.needs_identity() {
        return None;
    }
    let publishes_stored = options.publishes_generated.filter(|_| columns.column_list.is_none());
    let (cause, mend) = check_identity_columns(table, identity, columns)
        .or_else(|| check_generated_columns(table, identity, publishes_stored?))?;
    Some(Error::new(ErrorCode::PublicationBreaksWrites, cause, mend).with_table(&table.name))
}

/// Returns the cause and the mend.
fn check_identity_columns(
    table: &CatalogTable,
    identity: &ReplicaIdentity,
    columns: &PublishedColumns,
) -> Option<(String, String)> {
    let table_name = quote_table(&table.name);
    let set_identity = format!("ALTER TABLE {table_name} REPLICA IDENTITY");
    let or_set_full = if columns.column_list.is_none() { format!(", or {set_identity} FULL") } else { String::new() };
    let identity_columns = match identity {
        ReplicaIdentity::Columns(identity_columns) => identity_columns,
        ReplicaIdentity::Missing => {
            let mend =
                format!("give it a primary key that is not deferrable and REPLICA IDENTITY DEFAULT{or_set_full}");
            return Some(("it has no replica identity".into(), mend));
        }
        ReplicaIdentity::Full => {
            let cause = "a column list cannot be combined with REPLICA IDENTITY FULL";
            let mend = format!(
                "publish it without a list, and withhold columns with `never`, which `pgsluice apply` does for a table in \
                 the config; or {set_identity} USING INDEX ..."
            );
            return columns.column_list.is_some().then(|| (cause.into(), mend));
        }
    };

    let uncovered_columns =
        Vec::from_iter(columns.filter_columns.iter().filter(|name| !identity_columns.contains(name)));
    if !uncovered_columns.is_empty() {
        let index_names = quote_list(identity_columns.iter().chain(uncovered_columns.iter().copied()));
        let uncovered_names = quote_list(uncovered_columns);
        let mend = format!(
            "make {uncovered_names} NOT NULL, CREATE UNIQUE INDEX CONCURRENTLY ON {table_name} ({index_names}) and \
             {set_identity} USING INDEX with that index{or_set_full}"
        );
        return Some((format!("the row filter uses {uncovered_names}, outside the replica identity"), mend));
    }
    let column_list = columns.column_list.as_ref()?;
    let omitted_names = quote_list(identity_columns.iter().filter(|name| !column_list.contains(name)));
    (!omitted_names.is_empty()).then(|| {
        let cause = format!("the column list omits {omitted_names} of the replica identity");
        (cause, format!("add {omitted_names} to the column list"))
    })
}

/// From PostgreSQL 18, a generated column in the identity must be published, and a virtual one never can be. Returns
/// the cause and the mend.
fn check_generated_columns(
    table: &CatalogTable,
    identity: &ReplicaIdentity,
    publishes_stored: bool,
) -> Option<(String, String)> {
    let find_cause = |kind| {
        let generated_names =
            table.columns.iter().filter(|column| column.generated == Some(kind)).map(|column| &column.name);
        let names = quote_list(generated_names.filter(|&name| identity.has_columns(std::slice::from_ref(name))));
        (!names.is_empty()).then(|| format!("its replica identity has the unpublished generated column {names}"))
    };
    if let Some(cause) = find_cause(GeneratedKind::Virtual) {
        let mend =
            format!("give it a primary key, and ALTER TABLE {} REPLICA IDENTITY DEFAULT", quote_table(&table.name));
        return Some((cause, mend));
    }
    let cause = find_cause(GeneratedKind::Stored).filter(|_| !publishes_stored)?;
    Some((
        cause,
        "use an identity without it, or ALTER PUBLICATION ... SET (publish_generated_columns = stored)".into(),
    ))
}
