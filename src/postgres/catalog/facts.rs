//! Reads what only Debezium's dialect needs: the names of types, the labels of enums in their sort order, column
//! defaults, and the unique index that Debezium takes as a key.

use std::collections::{BTreeMap, HashMap};

use tokio_postgres::Row;
use tokio_postgres::types::Type as SqlType;

use super::names::build_name_sql;
use crate::error::Result;
use crate::model::catalog_table::CatalogTable;
use crate::model::type_catalog::TypeFacts;
use crate::postgres::SqlConnection;

/// By type OID. The row types of tables, and their arrays, are included only if a column or a domain uses them.
pub(super) async fn read_type_facts(sql: &SqlConnection) -> Result<HashMap<u32, TypeFacts>> {
    let [type_name, label] = ["t.typname", "enumlabel"].map(build_name_sql);
    let query = format!(
        "SELECT t.oid, {type_name}, t.typnamespace = 'pg_catalog'::regnamespace, t.typnotnull,
             CASE t.typtype WHEN 'e' THEN
                 ARRAY(SELECT {label} FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder)
             END
         FROM pg_type t LEFT JOIN pg_type element ON element.oid = t.typelem
         WHERE t.typrelid = 0 AND coalesce(element.typrelid, 0) = 0 OR t.oid IN (
             SELECT unnest(ARRAY[oid, typelem]) FROM pg_type WHERE oid IN (
                 SELECT atttypid FROM pg_attribute WHERE attrelid >= 16384 AND atttypid >= 16384
                 UNION SELECT typbasetype FROM pg_type))"
    );
    let parse_facts = |row: &Row| {
        let (name, is_builtin, is_not_null, enum_labels) = (row.get(1), row.get(2), row.get(3), row.get(4));
        (row.get(0), TypeFacts { name, is_builtin, is_not_null, enum_labels })
    };
    Ok(sql.query_typed(&query, &[]).await?.iter().map(parse_facts).collect())
}

/// Adds their default expressions and Debezium's key columns to the tables `oids`, which must have their columns.
pub(super) async fn read_table_facts(
    sql: &SqlConnection,
    oids: &[u32],
    tables: &mut BTreeMap<u32, CatalogTable>,
) -> Result<()> {
    // Given a table's OID, `pg_get_expr` locks it. Only the expression of a generated column needs that.
    let default_query = format!(
        "SELECT adrelid, adnum, {} FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
         WHERE adrelid = ANY($1) AND attgenerated = ''",
        build_name_sql("pg_get_expr(adbin, 0)")
    );
    for row in sql.query_typed(&default_query, &[(&oids, SqlType::OID_ARRAY)]).await? {
        let Some(table) = tables.get_mut(&row.get(0)) else { continue };
        if let Ok(index) = table.columns.binary_search_by_key(&row.get(1), |column| column.number) {
            table.columns[index].default_expression = row.get(2);
        }
    }
    // The JDBC driver lists a clustered index first, and includes partial and deferrable ones, and their INCLUDE columns.
    let index_query = "
        SELECT DISTINCT ON (indrelid) indrelid,
            ARRAY(SELECT unnest(indkey) LIMIT CASE WHEN indisprimary THEN indnkeyatts END)
        FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
        WHERE indrelid = ANY($1) AND indisunique AND indexprs IS NULL
        ORDER BY indrelid, indisprimary DESC, indisclustered DESC, relname";
    for row in sql.query_typed(index_query, &[(&oids, SqlType::OID_ARRAY)]).await? {
        if let Some(table) = tables.get_mut(&row.get(0)) {
            table.debezium_key_columns = table.list_column_names(&row.get::<_, Vec<i16>>(1));
        }
    }
    Ok(())
}
