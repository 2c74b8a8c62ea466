//! Finds the privileges that the role lacks. The stream needs only REPLICATION, but loads and rereads need SELECT.

use crate::client::publication::grants::{RolePrivileges, TableRead, format_replication_grant};
use crate::error::{Error, ErrorCode, Result};
use crate::model::catalog_snapshot::CatalogSnapshot;
use crate::model::catalog_table::{CatalogTable, CatalogTables, ReplicaIdentity};
use crate::model::publication::PublicationInfo;
use crate::model::quote::quote_ident;
use crate::model::row::TableName;
use crate::policy::select_key;
use crate::postgres::SqlConnection;
use crate::postgres::catalog::{CatalogDetail, CatalogScope, read_catalog};

pub(super) async fn check_replication_privilege(sql: &SqlConnection) -> Result<Option<Error>> {
    // `has_rds_role` is null except on Amazon RDS, which grants a role instead of the REPLICATION attribute.
    let query = "SELECT rolname, rolsuper OR rolreplication AS can_replicate,
            (SELECT pg_has_role(session_user, oid, 'USAGE') FROM pg_roles WHERE rolname = 'rds_replication')
                AS has_rds_role
         FROM pg_roles WHERE rolname = session_user";
    let row = sql.query_typed_one(query, &[]).await?;
    let role = quote_ident(row.get("rolname"));
    let has_rds_role: Option<bool> = row.get("has_rds_role");
    if row.get("can_replicate") || has_rds_role == Some(true) {
        return Ok(None);
    }
    let mend = format_replication_grant(&role, has_rds_role.is_some());
    Ok(Some(Error::new(ErrorCode::PrivilegeMissing, format!("role {role} lacks the REPLICATION privilege"), mend)))
}

/// Returns one error for each published table that a load or a reread could not read in full. No privilege is needed on
/// a partition that is read through its root, or on a column for which `is_withheld` is true.
pub async fn find_unreadable_tables(
    sql: &SqlConnection,
    publication_name: &str,
    is_withheld: impl Fn(&TableName, &str) -> bool,
) -> Result<Vec<(TableName, Error)>> {
    let snapshot = read_catalog(sql, publication_name, CatalogScope::Publication, CatalogDetail::Structure).await?;
    let CatalogSnapshot { publication: Some(publication), tables, .. } = snapshot else { return Ok(Vec::new()) };
    let privileges = RolePrivileges::read_privileges(sql, None, &tables).await?;
    let build_read = |table| build_table_read(&publication, &tables, table, &privileges, &is_withheld);
    let reads: Vec<_> = publication.iter_published_tables(&tables).map(build_read).collect();
    let grants = privileges.list_read_grants(sql, &reads).await?;
    let errors = reads.iter().zip(grants).filter_map(|(read, grants)| {
        let missing = grants.into_iter().filter(|grant| !grant.is_held);
        let (names, statements): (Vec<_>, Vec<_>) = missing.map(|grant| (grant.privilege, grant.statement)).unzip();
        let (role, table) = (&privileges.quoted_role, &read.table.name);
        let cause = format!("role {role} cannot load {table}: it lacks {}", names.join(", and "));
        (!names.is_empty()).then(|| {
            (table.clone(), Error::new(ErrorCode::PrivilegeMissing, cause, statements.join(" ")).with_table(table))
        })
    });
    Ok(errors.collect())
}

fn build_table_read<'a>(
    publication: &PublicationInfo,
    tables: &CatalogTables,
    table: &'a CatalogTable,
    privileges: &RolePrivileges,
    is_withheld: &impl Fn(&TableName, &str) -> bool,
) -> TableRead<'a> {
    let (published_columns, leaves) = (publication.get_entry_columns(table), tables.list_leaves(table));
    let published =
        table.columns.iter().filter(|column| published_columns.is_column_published(column, &publication.options));
    let (withheld_columns, sent_columns): (Vec<_>, Vec<_>) =
        published.map(|column| column.name.clone()).partition(|name| is_withheld(&table.name, name));
    let may_reread =
        publication.options.operations.update && leaves.iter().any(|leaf| leaf.identity != ReplicaIdentity::Full);
    let key = select_key(table, &table.identity, |name| sent_columns.contains(name));
    TableRead {
        table,
        has_withheld_columns: published_columns.column_list.is_some() || !withheld_columns.is_empty(),
        filter_columns: published_columns.filter_columns,
        reread_key: if may_reread { key.to_vec() } else { Vec::new() },
        uses_partition_bounds: table.is_partitioned && !leaves.iter().all(|leaf| privileges.can_read_directly(leaf)),
        sent_columns,
    }
}
