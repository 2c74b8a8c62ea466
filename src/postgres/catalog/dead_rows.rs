//! Finds catalog rows that were committed and then deleted or updated, which no query returns.
//!
//! A logical slot's `catalog_xmin` keeps such a row and its index entries until every change that was decoded under it
//! is confirmed, also through VACUUM FULL, a crash and a failover. EXPLAIN ANALYZE of a bitmap index scan counts the
//! entries before it checks their visibility, and needs no privilege.

use std::collections::BTreeMap;

use tokio_postgres::SimpleQueryMessage;

use super::names::build_name_sql;
use crate::error::{Error, ErrorCode, Result};
use crate::model::quote::quote_literal;
use crate::postgres::SqlConnection;

/// Counts the index entries that match `condition`, whether or not their rows are visible. Call it outside a
/// transaction.
pub(super) async fn count_index_entries(sql: &SqlConnection, catalog: &str, condition: &str) -> Result<u64> {
    let query = format!("SELECT count(*) FROM {catalog} WHERE {condition}");
    // The plain index scan first marks the entries of aborted rows, and of rows that no slot needs, as dead.
    let script = format!(
        "SET LOCAL enable_seqscan = off; SET LOCAL enable_indexscan = on; SET LOCAL enable_bitmapscan = off; {query};
         SET LOCAL enable_indexscan = off; SET LOCAL enable_indexonlyscan = off; SET LOCAL enable_bitmapscan = on;
         EXPLAIN (ANALYZE, TIMING OFF, FORMAT JSON) {query}"
    );
    let messages = sql.simple_query(&script).await?;
    let plan = messages.iter().rev().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => serde_json::from_str::<serde_json::Value>(row.get(0)?).ok(),
        _ => None,
    });
    let scan = plan.as_ref().and_then(|plan| plan.pointer("/0/Plan/Plans/0/Plans/0"));
    let entry_count = scan.filter(|scan| scan["Node Type"] == "Bitmap Index Scan").map(|scan| &scan["Actual Rows"]);
    entry_count.and_then(|count| count.as_f64()).map(|count| count as u64).ok_or_else(|| {
        let cause = format!("the plan for a query of {catalog} has no bitmap index scan");
        Error::new(ErrorCode::Internal, cause, "report this as a bug in pgsluice, with the server's version")
    })
}

/// `live_counts` maps values of `column` to their numbers of visible rows. Returns each value that has more index
/// entries than that, with the difference. If none has, this takes one round trip.
pub(super) async fn find_dead_rows(
    sql: &SqlConnection,
    catalog: &str,
    column: &str,
    condition: &str,
    live_counts: &BTreeMap<u32, u64>,
) -> Result<BTreeMap<u32, u64>> {
    let (live_counts, mut dead_counts) = (Vec::from_iter(live_counts), BTreeMap::new());
    let mut groups = Vec::from_iter((!live_counts.is_empty()).then_some(&live_counts[..]));
    while let Some(group) = groups.pop() {
        let oids = Vec::from_iter(group.iter().map(|(oid, _)| oid.to_string())).join(",");
        let entry_count =
            count_index_entries(sql, catalog, &format!("{column} = ANY('{{{oids}}}') AND {condition}")).await?;
        match (entry_count.saturating_sub(group.iter().map(|(_, count)| **count).sum()), group) {
            (0, _) => {}
            (dead_count, [(oid, _)]) => drop(dead_counts.insert(**oid, dead_count)),
            _ => groups.extend(group.chunks(group.len().div_ceil(2))),
        }
    }
    Ok(dead_counts)
}

/// The `numbers` of those columns of table `table_oid` that may have been renamed since the position of the oldest
/// slot.
pub async fn find_renamed_columns(sql: &SqlConnection, table_oid: u32, numbers: &[i16]) -> Result<Vec<i16>> {
    let live_counts = numbers.iter().map(|&number| (number as u32, 1)).collect();
    let dead_counts =
        find_dead_rows(sql, "pg_attribute", "attnum", &format!("attrelid = '{table_oid}'"), &live_counts).await?;
    if dead_counts.is_empty() || !has_former_column_names(sql, table_oid).await? {
        return Ok(Vec::new());
    }
    Ok(dead_counts.into_keys().map(|number| number as i16).collect())
}

/// A column-level GRANT leaves dead rows too, but as many under each column's name as under its number.
async fn has_former_column_names(sql: &SqlConnection, table_oid: u32) -> Result<bool> {
    let query =
        format!("SELECT attnum, {} FROM pg_attribute WHERE attrelid = $1 AND attnum > 0", build_name_sql("attname"));
    let count_entries = async |condition| {
        count_index_entries(sql, "pg_attribute", &format!("attrelid = '{table_oid}' AND {condition}")).await
    };
    for row in sql.query(&query, &[&table_oid]).await? {
        let entry_count = count_entries(format!("attnum = {}", row.get::<_, i16>(0))).await?;
        if entry_count != count_entries(format!("attname = {}", quote_literal(row.get(1)))).await? {
            return Ok(true);
        }
    }
    Ok(false)
}
