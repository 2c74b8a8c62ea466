//! Reads unique indexes from `pg_index`, and the replica identities that they provide.

use std::collections::BTreeMap;

use tokio_postgres::Row;
use tokio_postgres::types::Type as SqlType;

use super::names::build_name_sql;
use crate::error::Result;
use crate::model::catalog_table::{CatalogTable, ReplicaIdentity, UniqueIndex};
use crate::model::definition::KeyColumn;
use crate::postgres::SqlConnection;

/// A lateral subquery on the `pg_index` row `x`, for the names of its columns and for [`parse_key_columns`].
fn build_key_columns_sql() -> String {
    let column_name = build_name_sql("a.attname");
    // Strategy 3 of a B-tree (access method 403) is equality. The GiST index of a temporal key has no fixed strategy.
    // The LIMIT on `pg_attribute` keeps the planner from resolving the domains of all the table's columns.
    format!(
        "SELECT array_agg({column_name} ORDER BY key_index) AS column_names,
             (SELECT oid FROM pg_constraint WHERE conrelid = x.indrelid AND conindid = x.indexrelid AND contype = 'p')
                 AS constraint_oid,
             array_agg(format_type(base_type.oid, -1) ORDER BY key_index) AS base_type_names,
             array_agg(coalesce((
                 SELECT format('OPERATOR(%s.%s)', p.oprnamespace::regnamespace, p.oprname)
                 FROM pg_amop m JOIN pg_operator p ON p.oid = m.amopopr
                 WHERE (m.amopfamily, m.amoplefttype, m.amoprighttype) = (o.opcfamily, o.opcintype, o.opcintype)
                     AND CASE o.opcmethod WHEN 403 THEN m.amopstrategy = 3 ELSE p.oprname = '=' END
                 LIMIT 1
             ), '=') ORDER BY key_index) AS equality_operators,
             array_agg((
                 SELECT format('%s.%I', collnamespace::regnamespace, collname) FROM pg_collation
                 WHERE oid = x.indcollation[key_index] AND oid <> a.attcollation
             ) ORDER BY key_index) AS collations,
             array_agg((
                 SELECT oid >= 16384 AND (typtype IN ('c', 'r', 'm') OR typcategory = 'A')
                 FROM pg_type WHERE oid = base_type.oid
             ) ORDER BY key_index) AS container_flags
         FROM generate_series(0, x.indnkeyatts - 1) key_index
         JOIN pg_opclass o ON o.oid = x.indclass[key_index], LATERAL (
             SELECT attname, atttypid, attcollation FROM pg_attribute
             WHERE attrelid = x.indrelid AND attnum = x.indkey[key_index] LIMIT 1
         ) a, LATERAL (
             WITH RECURSIVE domains(oid, depth) AS (
                 SELECT a.atttypid, 0 UNION ALL
                 SELECT (SELECT typbasetype FROM pg_type WHERE oid = domains.oid), depth + 1 FROM domains WHERE oid <> 0
             )
             SELECT oid FROM domains WHERE oid <> 0 ORDER BY depth DESC LIMIT 1
         ) base_type"
    )
}

/// Returns a row for each index of the tables `oids`. `reads_key_columns` adds how each column is compared.
/// `is_minimal` omits the indexes' names, and the indexes that cannot be a key.
pub(super) async fn query_indexes(
    sql: &SqlConnection,
    oids: &[u32],
    reads_key_columns: bool,
    is_minimal: bool,
) -> Result<Vec<Row>> {
    // The INCLUDE columns come after the first `indnkeyatts`, and are not part of the replica identity.
    let index_columns = if reads_key_columns {
        build_key_columns_sql()
    } else {
        "SELECT ARRAY(SELECT unnest(x.indkey[0:x.indnkeyatts - 1])) AS column_numbers".into()
    };
    let (index_name, key_condition) = if is_minimal {
        ("''".into(), "AND (x.indisprimary OR x.indisreplident)")
    } else {
        (format!("(SELECT {} FROM pg_class WHERE oid = x.indexrelid)", build_name_sql("relname")), "")
    };
    let query = format!(
        "SELECT x.indrelid, {index_name} AS index_name, x.indisprimary, x.indisvalid,
             (SELECT CASE relreplident WHEN 'd' THEN x.indisprimary WHEN 'i' THEN x.indisreplident ELSE false END
              FROM pg_class WHERE oid = x.indrelid) AS is_identity,
             index_columns.*
         FROM pg_index x, LATERAL ({index_columns}) index_columns
         WHERE x.indrelid = ANY($1) AND x.indisunique AND x.indimmediate AND x.indpred IS NULL AND x.indexprs IS NULL
             {key_condition}
         ORDER BY x.indisprimary DESC, x.indnkeyatts, index_name"
    );
    Ok(sql.query_typed(&query, &[(&oids, SqlType::OID_ARRAY)]).await?)
}

/// Adds the result of [`query_indexes`] to `tables`, which must have their columns unless `reads_key_columns` is set.
pub(super) fn add_indexes(rows: Vec<Row>, tables: &mut BTreeMap<u32, CatalogTable>, reads_key_columns: bool) {
    for row in rows {
        let Some(table) = tables.get_mut(&row.get("indrelid")) else { continue };
        let mut index = UniqueIndex {
            name: row.get("index_name"),
            is_primary: row.get("indisprimary"),
            is_identity: row.get("is_identity"),
            is_valid: row.get("indisvalid"),
            ..UniqueIndex::default()
        };
        if reads_key_columns {
            (index.columns, index.constraint_oid) = (row.get("column_names"), row.get("constraint_oid"));
            index.key_columns = parse_key_columns(&row);
        } else {
            index.columns = table.list_column_names(&row.get::<_, Vec<i16>>("column_numbers"));
        }
        if index.is_valid && index.is_identity {
            table.identity = ReplicaIdentity::Columns(index.columns.clone());
        }
        table.indexes.push(index);
    }
}

fn parse_key_columns(row: &Row) -> Vec<KeyColumn> {
    let [base_type_names, equality_operators]: [Vec<&str>; 2] =
        ["base_type_names", "equality_operators"].map(|column| row.get(column));
    let (collations, container_flags): (Vec<Option<&str>>, Vec<bool>) =
        (row.get("collations"), row.get("container_flags"));
    let build_key_column = |index: usize| KeyColumn {
        column_index: 0,
        base_type_name: base_type_names[index].into(),
        equality_operator: equality_operators[index].into(),
        collation: collations[index].map(String::from),
        is_container: container_flags[index],
    };
    (0..base_type_names.len()).map(build_key_column).collect()
}
