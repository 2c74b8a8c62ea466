//! Checks that the copy publishes the same definitions and rows as the old database.

use std::collections::HashMap;
use std::fmt::Display;

use super::database::CutoverDatabase;
use super::digest::DigestReader;
use crate::client::preflight;
use crate::client::publication::filter::read_filter_texts;
use crate::error::{Error, ErrorCode, Result};
use crate::model::pipeline_state::PipelineState;
use crate::model::quote::quote_literal;
use crate::model::row::TableName;
use crate::policy::{ResolvedCatalog, find_definition_difference};
use crate::postgres::ReplicationConnection;

/// What one of the two databases publishes.
pub(super) struct PublishedTables<'a> {
    database: &'a CutoverDatabase<'a>,
    pub catalog: ResolvedCatalog,
    /// By table OID.
    row_filters: HashMap<u32, String>,
}

impl<'a> PublishedTables<'a> {
    pub async fn read_tables(
        database: &'a CutoverDatabase<'a>,
        state: &PipelineState,
        publication: &str,
    ) -> Result<Self> {
        let catalog = database.resolve_catalog(state).await?;
        Ok(Self { database, catalog, row_filters: read_filter_texts(&database.sql, publication).await? })
    }
}

/// Equal rows are not enough: under another definition, later rows would be encoded or withheld differently.
pub(super) async fn compare_definitions(
    old: &PublishedTables<'_>,
    copy: &PublishedTables<'_>,
    publication: &str,
) -> Result<Vec<Error>> {
    let build_error = |name, difference: &dyn Display| {
        let mend = "make the table and the publication identical to those of the old database";
        build_difference_error(name, difference, mend)
    };
    let surplus_tables = copy.catalog.tables.keys().filter(|name| !old.catalog.tables.contains_key(name));
    let mut errors: Vec<_> = surplus_tables.map(|name| build_error(name, &"is published only in the copy")).collect();
    for (name, old_table) in &old.catalog.tables {
        errors.extend(match copy.catalog.tables.get(name) {
            None => Some(build_error(name, &"is not published")),
            Some(new_table) if new_table.error.is_some() => new_table.error.clone(),
            Some(new_table) if old.row_filters.get(&old_table.oid) != copy.row_filters.get(&new_table.oid) => {
                Some(build_error(name, &"has another row filter"))
            }
            Some(new_table) => {
                find_definition_difference(old_table, new_table).map(|difference| build_error(name, &difference))
            }
        });
    }
    let is_withheld = |table: &TableName, column: &str| copy.catalog.is_column_withheld(table, column);
    let unreadable_tables = preflight::find_unreadable_tables(&copy.database.sql, publication, is_withheld).await?;
    let streamed_tables = unreadable_tables.into_iter().filter(|(name, _)| copy.catalog.tables.contains_key(name));
    errors.extend(streamed_tables.map(|(_, error)| error));
    Ok(errors)
}

/// Reads the copy in `snapshot`, which `replication` exports. `old` and `copy` have passed [`compare_definitions`].
pub(super) async fn compare_rows(
    old: &PublishedTables<'_>,
    copy: &PublishedTables<'_>,
    snapshot: &str,
    replication: &mut ReplicationConnection,
) -> Result<Vec<Error>> {
    let [old_options, copy_options] = [old, copy].map(|tables| &tables.database.pipeline.connect_options);
    let (old_sql, copy_sql) = tokio::try_join!(old_options.connect_sql(), copy_options.connect_sql())?;
    tokio::try_join!(old_sql.enable_watchdog(), copy_sql.enable_watchdog())?;
    let snapshot = quote_literal(snapshot);
    let begin = format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {snapshot}");
    copy_sql.batch_execute(&begin).await?;
    replication.release_snapshot().await?;
    let (old_reader, copy_reader) = tokio::try_join!(DigestReader::new(&old_sql), DigestReader::new(&copy_sql))?;
    let mut errors = Vec::new();
    for (old_table, new_table) in old.catalog.tables.values().zip(copy.catalog.tables.values()) {
        tracing::info!(event = "cutover_compare", table = %old_table.name, "comparing the rows of both databases");
        let (expected, actual) = tokio::try_join!(
            old_reader.compute_digest(old_table, old.row_filters.get(&old_table.oid)),
            copy_reader.compute_digest(new_table, copy.row_filters.get(&new_table.oid))
        )?;
        if actual != expected {
            let difference = match actual.row_count == expected.row_count {
                true => "has other values".into(),
                false => format!("has {} rows, not {}", actual.row_count, expected.row_count),
            };
            let mend = "let the copy catch up, write to neither database, and repeat the cutover";
            errors.push(build_difference_error(&old_table.name, &difference, mend));
        }
    }
    Ok(errors)
}

fn build_difference_error(table: &TableName, difference: &dyn Display, mend: &str) -> Error {
    Error::new(ErrorCode::CutoverCopyDiffers, format!("{table} {difference}"), mend).with_table(table)
}
