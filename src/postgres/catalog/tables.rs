//! Reads tables and their columns from `pg_class` and `pg_attribute`.

use std::collections::{BTreeMap, HashMap};
use std::pin::pin;

use futures_util::TryStreamExt;
use tokio_postgres::Row;
use tokio_postgres::types::Type as SqlType;

use super::names::{build_name_sql, build_shared_name_sql, build_utf8_check_sql};
use super::stamps::{build_attributes_stamp_sql, build_membership_stamp_sql, build_partition_link_sql};
use crate::error::Result;
use crate::model::catalog_table::{
    CatalogColumn, CatalogTable, GeneratedKind, ReplicaIdentity, TableSize, TableStamps,
};
use crate::model::row::TableName;
use crate::model::table_tree::{TableNode, TableTree};
use crate::postgres::SqlConnection;

/// Returns every permanent user table, and the names of the unlogged ones.
pub(super) async fn read_table_tree(sql: &SqlConnection) -> Result<(TableTree, Vec<TableName>)> {
    let [schema_name, table_name] = ["n.nspname", "c.relname"].map(build_name_sql);
    let [is_utf8_schema, is_utf8_table] = ["n.nspname", "c.relname"].map(build_utf8_check_sql);
    let partition_link = build_partition_link_sql("c", sql.get_major_version());
    let query = format!(
        "SELECT c.oid, {schema_name}, {table_name}, c.relpersistence = 'u', {is_utf8_schema} AND {is_utf8_table},
             c.relnamespace, c.relkind = 'p', (SELECT inhparent FROM {partition_link})
         FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
         WHERE c.oid >= 16384 AND c.relkind IN ('r', 'p') AND c.relpersistence <> 't'"
    );
    let (mut nodes, mut unlogged_names) = (HashMap::new(), Vec::new());
    for row in sql.query_typed(&query, &[]).await? {
        let (name, is_unlogged) = (TableName::new(row.get::<_, &str>(1), row.get::<_, &str>(2)), row.get(3));
        if is_unlogged {
            unlogged_names.push(name);
            continue;
        }
        let node = TableNode {
            name,
            has_utf8_name: row.get(4),
            schema_oid: row.get(5),
            is_partitioned: row.get(6),
            parent_oid: row.get(7),
            partition_oids: Vec::new(),
        };
        nodes.insert(row.get(0), node);
    }
    Ok((TableTree::new(nodes), unlogged_names))
}

/// Reads the tables `oids` without their columns and indexes. With `stamp_publication_oid`, which may be zero, it also
/// reads their stamps for that publication.
pub(super) async fn read_tables(
    sql: &SqlConnection,
    tree: &TableTree,
    oids: &[u32],
    stamp_publication_oid: Option<u32>,
) -> Result<BTreeMap<u32, CatalogTable>> {
    let stamp_columns = stamp_publication_oid.map(|_| build_stamp_columns_sql(sql.get_major_version()));
    // Escaping a role's name takes a regular expression, and most tables share their owner.
    let query = format!(
        "WITH owners AS MATERIALIZED (
             SELECT owner_oid, {} AS owner_name, pg_has_role(owner_oid, 'USAGE') AS is_owned
             FROM (SELECT DISTINCT relowner AS owner_oid FROM pg_class WHERE oid = ANY($1)) distinct_owners)
         SELECT c.oid, owner_name, c.relhassubclass AND c.relkind = 'r', c.relreplident = 'f', c.relrowsecurity,
             c.reltuples::int8, c.relpages * current_setting('block_size')::int8, is_owned {}
         FROM unnest($1) requested (table_oid) JOIN pg_class c ON c.oid = table_oid
         JOIN owners ON owner_oid = c.relowner LEFT JOIN pg_publication p ON p.oid = $2",
        build_shared_name_sql("pg_get_userbyid(owner_oid)"),
        stamp_columns.unwrap_or_default()
    );
    let rows = sql.query_typed(&query, &[(&oids, SqlType::OID_ARRAY), (&stamp_publication_oid, SqlType::OID)]).await?;
    let parse_table = |row: &Row| {
        let oid = row.get(0);
        let node = &tree[oid];
        // `reltuples` is -1 until the first VACUUM or ANALYZE.
        let row_count = u64::try_from(row.get::<_, i64>(5)).ok();
        let table = CatalogTable {
            oid,
            name: node.name.clone(),
            is_partitioned: node.is_partitioned,
            parent_oid: node.parent_oid,
            partition_oids: Vec::new(),
            has_inheritance_children: row.get(2),
            identity: if row.get(3) { ReplicaIdentity::Full } else { ReplicaIdentity::Missing },
            columns: Vec::new(),
            last_dropped_number: 0,
            indexes: Vec::new(),
            debezium_key_columns: Vec::new(),
            owner: row.get(1),
            is_owned: row.get(7),
            has_row_security: row.get(4),
            size: row_count.map(|row_count| TableSize { row_count, byte_count: row.get::<_, i64>(6) as u64 }),
            stamps: stamp_publication_oid.map(|_| parse_stamps(row)).unwrap_or_default(),
        };
        (oid, table)
    };
    Ok(rows.iter().map(parse_table).collect())
}

/// The select list for [`parse_stamps`], with a leading comma.
fn build_stamp_columns_sql(server_version: u32) -> String {
    // ATTACH PARTITION updates the `pg_attribute` rows of all user columns, and never those of the system columns.
    format!(
        ", {} AS membership_stamp, {} AS attributes_stamp, c.relfilenode,
         coalesce(has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(c.relnamespace, 'USAGE'), false)
             AND NOT c.relrowsecurity AS is_directly_readable,
         c.relispartition AND (
             SELECT coalesce(bool_or(a.xmin = s.xmin AND a.cmin = s.cmin), false) FROM pg_attribute a, pg_attribute s
             WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped AND s.attrelid = c.oid AND s.attnum = -2
         ) AS is_created_as_partition,
         ARRAY(SELECT {} FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND atthasmissing)
             AS missing_value_columns",
        build_membership_stamp_sql("c.oid", server_version),
        build_attributes_stamp_sql("c.oid"),
        build_name_sql("attname"),
    )
}

fn parse_stamps(row: &Row) -> TableStamps {
    TableStamps {
        membership_stamp: row.get("membership_stamp"),
        attributes_stamp: row.get("attributes_stamp"),
        filenode: row.get("relfilenode"),
        is_directly_readable: row.get("is_directly_readable"),
        is_created_as_partition: row.get("is_created_as_partition"),
        missing_value_columns: row.get("missing_value_columns"),
    }
}

#[derive(Default)]
pub(super) struct TableColumns {
    pub columns: Vec<CatalogColumn>,
    pub last_dropped_number: i16,
}

/// Returns the columns of the tables `oids`, by table OID.
pub(super) async fn read_columns(sql: &SqlConnection, oids: &[u32]) -> Result<BTreeMap<u32, TableColumns>> {
    let query = format!(
        r"SELECT attrelid, attnum, attisdropped, {}, {}, atttypid, atttypmod, attndims::int4,
              attlen < 0 AND atttypmod < 0, attnotnull, attgenerated,
              CASE WHEN attgenerated = '' THEN '{{}}' ELSE ARRAY(
                  SELECT (regexp_matches(adbin::text, ':varattno (\d+)', 'g'))[1]::int2
                  FROM pg_attrdef WHERE adrelid = attrelid AND adnum = attnum) END
          FROM pg_attribute WHERE attrelid = ANY($1) AND attnum > 0 ORDER BY attrelid, attnum",
        build_name_sql("attname"),
        build_utf8_check_sql("attname"),
    );
    // A row takes several times the memory of its column, so the rows are not collected.
    let mut rows = pin!(sql.query_typed_raw(&query, [(oids, SqlType::OID_ARRAY)]).await?);
    let mut tables = BTreeMap::<u32, TableColumns>::new();
    while let Some(row) = rows.try_next().await? {
        let table = tables.entry(row.get(0)).or_default();
        let (number, is_dropped) = (row.get(1), row.get(2));
        if is_dropped {
            table.last_dropped_number = number;
            continue;
        }
        table.columns.push(CatalogColumn {
            number,
            name: row.get(3),
            has_utf8_name: row.get(4),
            type_oid: row.get(5),
            typmod: row.get(6),
            dimensions: row.get(7),
            is_unbounded: row.get(8),
            is_not_null: row.get(9),
            default_expression: None,
            generated: match row.get::<_, i8>(10) as u8 {
                0 => None,
                b's' => Some(GeneratedKind::Stored),
                _ => Some(GeneratedKind::Virtual),
            },
            input_numbers: row.get(11),
        });
    }
    tables.values_mut().for_each(|table| table.columns.shrink_to_fit());
    Ok(tables)
}
