//! Reads the objects and settings on which a value's text depends. A change to them alters rows without an event.
//!
//! For example, a `regclass` is stored as an OID and printed as a name, and `money` is printed by `lc_monetary`.

use std::collections::BTreeSet;

use crate::error::Result;
use crate::model::traces::ObjectHashes;
use crate::postgres::SqlConnection;

pub(super) const MONEY_OID: u32 = 790;

/// For each such type's OID: SQL for the text of the value `oid`, and for the catalog rows that have those OIDs.
const TEXT_SOURCES: &[(u32, &str, &str)] = &[
    (24, "oid::regproc", "pg_proc WHERE NOT pg_is_other_temp_schema(pronamespace)"),
    (MONEY_OID, "(-1234567)::money", "pg_database WHERE datname = current_database()"),
    (1033, "oid::regrole", "pg_roles"),
    (2202, "oid::regprocedure", "pg_proc WHERE NOT pg_is_other_temp_schema(pronamespace)"),
    (2203, "oid::regoper", "pg_operator"),
    (2204, "oid::regoperator", "pg_operator"),
    // Indexes are omitted, because each REINDEX CONCURRENTLY renames two.
    (2205, "oid::regclass", "pg_class WHERE relpersistence <> 't' AND relkind NOT IN ('i', 'I', 't')"),
    (2206, "oid::regtype", "pg_type WHERE NOT pg_is_other_temp_schema(typnamespace)"),
    (3734, "oid::regconfig", "pg_ts_config"),
    (3769, "oid::regdictionary", "pg_ts_dict"),
    (4089, "oid::regnamespace", "pg_namespace WHERE nspname !~ '^pg_'"),
    (4096, "oid::regrole", "pg_roles"),
    (4191, "oid::regcollation", "pg_collation WHERE oid >= 16384"),
];

pub(super) fn iter_text_source_oids() -> impl Iterator<Item = u32> {
    TEXT_SOURCES.iter().map(|&(type_oid, ..)| type_oid)
}

pub(super) async fn read_object_hashes(sql: &SqlConnection, type_oids: &BTreeSet<u32>) -> Result<ObjectHashes> {
    let mut hashes = ObjectHashes::new();
    for (type_oid, value_sql, source_sql) in TEXT_SOURCES.iter().filter(|(oid, ..)| type_oids.contains(oid)) {
        let query =
            format!("SELECT oid, hashtextextended({value_sql}::text, oid::int8) FROM {source_sql} ORDER BY oid");
        let rows = sql.query_typed(&query, &[]).await?;
        hashes.insert(*type_oid, rows.iter().map(|row| (row.get(0), row.get(1))).collect());
    }
    Ok(hashes)
}

/// The `lc_monetary` that ALTER DATABASE and ALTER ROLE give to new sessions. Open sessions keep their value.
pub(super) async fn read_monetary_defaults(sql: &SqlConnection) -> Result<Vec<String>> {
    let query = "SELECT ARRAY(
        SELECT setting FROM pg_db_role_setting, unnest(setconfig) setting
        WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
          AND setrole IN (0, (SELECT oid FROM pg_roles WHERE rolname = session_user))
          AND starts_with(setting, 'lc_monetary=')
        ORDER BY setdatabase, setrole)";
    Ok(sql.query_typed_one(query, &[]).await?.get(0))
}
