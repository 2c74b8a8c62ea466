//! Rewrites the stored state for the copy, which shares only names with the old database.
//!
//! Rules are bound to OIDs and column numbers. A binding that was not remapped could apply to another table of the
//! copy, and a withheld column would be sent.

use std::collections::HashMap;
use std::sync::Arc;

use crate::error::Result;
use crate::model::checkpoint::{Checkpoint, DatabaseIdentity, SlotClaim};
use crate::model::definition::ColumnList;
use crate::model::lsn::Lsn;
use crate::model::pipeline_state::PipelineState;
use crate::model::row::TableName;
use crate::policy::ResolvedCatalog;
use crate::postgres::SqlConnection;
use crate::postgres::catalog::build_name_sql;

/// The copy's identifiers for one table of the old database.
struct TableMapping {
    oid: u32,
    /// By the column number in the old database.
    column_numbers: HashMap<i16, i16>,
}

/// Returns `state` with the copy's OIDs and column numbers, so that the copy's catalog resolves under the same rules.
pub(super) async fn remap_state(
    state: &PipelineState,
    old_sql: &SqlConnection,
    copy_sql: &SqlConnection,
) -> Result<PipelineState> {
    let mut mappings = read_mappings(old_sql, copy_sql).await?;
    let mut state = state.clone();
    // A dropped table's bindings are kept for a table that takes its name. They get a system OID, which is never
    // published.
    let mut last_system_oid = 0;
    for table in state.tables.values_mut().map(|record| Arc::make_mut(&mut record.definition)) {
        for oid in table.bindings.iter().map(|binding| binding.oid).chain([table.oid]) {
            mappings.entry(oid).or_insert_with(|| {
                last_system_oid += 1;
                TableMapping { oid: last_system_oid, column_numbers: HashMap::new() }
            });
        }
        for binding in &mut table.bindings {
            let TableMapping { oid, column_numbers } = &mappings[&binding.oid];
            binding.remap_numbers(*oid, |number| column_numbers.get(&number).copied().unwrap_or(-number.abs()));
        }
        let TableMapping { oid, column_numbers } = &mappings[&table.oid];
        let sent_numbers = table.columns.iter_mut().map(|column| &mut column.number);
        for number in sent_numbers.chain(table.withheld_columns.iter_mut().map(|(number, _)| number)) {
            *number = column_numbers.get(number).copied().unwrap_or(0);
        }
        for column in &mut table.pattern_binding.protected_columns {
            column.number = column_numbers.get(&column.number).copied().unwrap_or(0);
        }
        (table.oid, table.leaves) = (*oid, Vec::new());
    }
    state.excluded_tables.retain_mut(|table| mappings.get(&table.oid).map(|mapping| table.oid = mapping.oid).is_some());
    state.excluded_tables.sort_by_key(|table| table.oid);
    Ok(state)
}

/// Gives each published table its definition in `copy`, so that no repair follows, and clears the old database's LSNs.
/// Key schemas, field histories and topics are unchanged.
pub(super) fn replace_definitions(state: &mut PipelineState, copy: &ResolvedCatalog) {
    for (name, record) in &mut state.tables {
        if let Some(definition) = copy.tables.get(name) {
            record.definition = Arc::clone(definition);
        }
        record.previous_columns.clear();
        record.restricted_until_lsn = None;
        record.column_history = record.column_history.to_renumbered();
    }
    for progress in state.table_progress.values_mut() {
        (progress.load_snapshot, progress.filter_start_lsn, progress.retained_before_lsn) = (None, None, None);
    }
}

/// Moves `old` to `lsn` in `database`, with a claim on the old slot. Positions still rise, and the registry is unchanged.
pub(super) fn build_moved_checkpoint(
    old: Checkpoint,
    database: &DatabaseIdentity,
    timeline: u32,
    lsn: Lsn,
) -> Checkpoint {
    Checkpoint {
        database: database.clone(),
        previous_database: Some(old.database.clone()),
        slot_claim: old.lsn.map(|lsn| SlotClaim { database: old.database.clone(), lsn }),
        timeline,
        lsn: Some(lsn),
        reconnect_lsn: None,
        stream_tail: None,
        next_position: old.tail_bounds.as_ref().map_or(0, |bounds| bounds.reserved_position).max(old.next_position),
        tail_bounds: None,
        ..old
    }
}

/// Matches tables and columns by name. The result is keyed by the OID in the old database.
async fn read_mappings(old_sql: &SqlConnection, copy_sql: &SqlConnection) -> Result<HashMap<u32, TableMapping>> {
    let (old_tables, new_tables) = tokio::try_join!(read_table_columns(old_sql), read_table_columns(copy_sql))?;
    let new_tables: HashMap<_, _> = new_tables.into_iter().map(|(oid, name, columns)| (name, (oid, columns))).collect();
    let mappings = old_tables.iter().filter_map(|(old_oid, name, old_columns)| {
        let (new_oid, new_columns) = new_tables.get(name)?;
        let new_numbers: HashMap<_, _> = new_columns.iter().map(|(number, name)| (name, *number)).collect();
        let column_numbers = old_columns.iter().filter_map(|(number, name)| Some((*number, *new_numbers.get(name)?)));
        Some((*old_oid, TableMapping { oid: *new_oid, column_numbers: column_numbers.collect() }))
    });
    Ok(mappings.collect())
}

/// Returns the OID, name and columns of each user table.
async fn read_table_columns(sql: &SqlConnection) -> Result<Vec<(u32, TableName, ColumnList)>> {
    let [schema, table, column] = ["nspname", "relname", "attname"].map(build_name_sql);
    let query = format!(
        "SELECT c.oid, {schema}, {table}, coalesce(numbers, '{{}}'), coalesce(names, '{{}}')
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, LATERAL (
            SELECT array_agg(attnum) AS numbers, array_agg({column}) AS names
            FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) columns
        WHERE relkind IN ('r', 'p') AND c.oid >= 16384"
    );
    let rows = sql.query_typed(&query, &[]).await?;
    let tables = rows.iter().map(|row| {
        let columns = row.get::<_, Vec<i16>>(3).into_iter().zip(row.get::<_, Vec<String>>(4));
        (row.get(0), TableName::new(row.get::<_, &str>(1), row.get::<_, &str>(2)), columns.collect())
    });
    Ok(tables.collect())
}
