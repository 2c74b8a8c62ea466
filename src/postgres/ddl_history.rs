//! Finds the columns and tables that may have been renamed, by comparing the `xmin` of their catalog rows.
//!
//! Nothing updates the `pg_attribute` row of a system column, so its `xmin` is the transaction that created the table.

use std::collections::HashMap;

use super::sql::SqlConnection;
use crate::error::Result;

/// By table OID, the numbers of the columns that were added, altered, renamed or dropped after the table was created.
pub async fn read_altered_columns(sql: &SqlConnection, table_oids: &[u32]) -> Result<HashMap<u32, Vec<i16>>> {
    let query = "SELECT attrelid, array_agg(attribute.attnum)
                 FROM pg_attribute attribute JOIN pg_attribute system_column USING (attrelid)
                 WHERE attrelid = ANY($1) AND attribute.attnum > 0 AND system_column.attnum = -2
                   AND NOT attribute.xmin = system_column.xmin
                 GROUP BY attrelid";
    Ok(sql.query(query, &[&table_oids]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
}

/// The OIDs of the tables that were ever renamed, or given another schema or owner, all of which update the row type.
/// Each maps to false if that happened before the `catalog_xmin` of the slot `slot_name`.
pub async fn read_renamed_tables(
    sql: &SqlConnection,
    table_oids: &[u32],
    slot_name: Option<&str>,
) -> Result<HashMap<u32, bool>> {
    let query = "SELECT class.oid, coalesce(age(row_type.xmin) <=
                     (SELECT age(catalog_xmin) FROM pg_replication_slots WHERE slot_name = $2::name), true)
                 FROM pg_class class JOIN pg_type row_type ON row_type.oid = class.reltype
                 JOIN pg_attribute system_column ON attrelid = class.oid AND attnum = -2
                 WHERE class.oid = ANY($1) AND NOT row_type.xmin = system_column.xmin";
    Ok(sql.query(query, &[&table_oids, &slot_name]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
}
