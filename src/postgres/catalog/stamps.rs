//! SQL for the stamps that a definition stores: hashes of catalog rows, by which a change is detected even if it was
//! undone.
//!
//! A change to the value of either stamp reloads tables after an upgrade.

/// SQL for `TableDefinition::attributes_stamp` of the table whose OID is the expression `oid`.
pub fn build_attributes_stamp_sql(oid: &str) -> String {
    format!(
        "(SELECT hashtextextended(concat(string_agg(attnum || ':' || xmin, ',' ORDER BY attnum)), 0)
          FROM pg_attribute WHERE attrelid = {oid} AND attnum > 0)"
    )
}

/// SQL for `TableDefinition::membership_stamp` of the table whose OID is the expression `oid`, in the publication with
/// the alias `p`.
pub fn build_membership_stamp_sql(oid: &str, server_version: u32) -> String {
    // SET SCHEMA replaces the `pg_depend` row, so moving the table out of the schema and back changes the stamp.
    let schema_membership = if server_version >= 15 {
        "(SELECT n.oid || ':' || d.xmin FROM pg_publication_namespace n, pg_depend d
          WHERE n.pnnspid = k.relnamespace AND n.pnpubid = p.oid AND d.classid = 'pg_class'::regclass
            AND d.objid = k.oid AND d.refclassid = 'pg_namespace'::regclass)"
    } else {
        "NULL"
    };
    let partition_link = build_partition_link_sql("k", server_version);
    format!(
        "(WITH RECURSIVE lineage(oid, depth) AS (
              SELECT {oid}, 0 UNION ALL
              SELECT (SELECT inhparent FROM pg_class k, {partition_link} AND k.oid = lineage.oid), depth + 1
              FROM lineage WHERE oid IS NOT NULL
          )
          SELECT hashtextextended(concat(p.oid, ':', p.xmin, string_agg((
              SELECT concat('/', (SELECT oid FROM pg_publication_rel WHERE prrelid = k.oid AND prpubid = p.oid),
                  ',', {schema_membership}, ',', (SELECT i.xmin FROM {partition_link}))
              FROM pg_class k WHERE k.oid = lineage.oid), '' ORDER BY depth)), 0)
          FROM lineage)"
    )
}

/// SQL for the `pg_inherits` row `i` that makes the `pg_class` row `class_alias` a partition. The stream ignores a
/// partition that is being detached.
pub(super) fn build_partition_link_sql(class_alias: &str, server_version: u32) -> String {
    let is_attached = if server_version >= 14 { "AND NOT i.inhdetachpending" } else { "" };
    format!("pg_inherits i WHERE i.inhrelid = {class_alias}.oid AND {class_alias}.relispartition {is_attached}")
}
