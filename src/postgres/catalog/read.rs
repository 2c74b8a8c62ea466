//! The one entry point that reads a [`CatalogSnapshot`]. Its queries are pipelined, so it takes two round trips for any
//! number of tables or publications, and two more for Debezium's dialect.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::try_join;

use super::extension_tables::ExtensionTableReader;
use super::facts::{read_table_facts, read_type_facts};
use super::indexes::{add_indexes, query_indexes};
use super::publications::PublicationRows;
use super::tables::{TableColumns, read_columns, read_table_tree, read_tables};
use super::types::read_types;
use crate::config::Config;
use crate::error::Result;
use crate::model::catalog_snapshot::CatalogSnapshot;
use crate::model::catalog_table::CatalogTables;
use crate::model::publication::PublicationInfo;
use crate::model::table_tree::TableTree;
use crate::model::type_catalog::TypeCatalog;
use crate::postgres::SqlConnection;

/// The tables whose details are read. Their ancestors are always included.
#[derive(Clone, Copy, PartialEq)]
pub enum CatalogScope<'a> {
    /// The tables that the named publication covers.
    Publication,
    /// Every permanent table, and every publication.
    Database,
    /// These tables with their partitions, and the other publications that cover any of them.
    Tables(&'a [u32]),
}

#[derive(Clone, Copy, PartialEq)]
pub enum CatalogDetail {
    /// Columns, unique indexes, replica identities, owners and sizes.
    Structure,
    /// Also the stamps, key operators and types that `policy::resolve_tables` needs. This requires a REPEATABLE READ
    /// transaction. With [`CatalogScope::Publication`], which every poll uses, it omits what no definition depends on:
    /// the columns of row filters and of partitions that are published via a root, the names of indexes, and the
    /// indexes that cannot be a key.
    Definitions {
        /// Adds what the schemas and keys of Debezium's dialect depend on.
        has_facts: bool,
        /// Keeps the columns of those partitions, which a column pattern in `[rules]` can match.
        has_partition_columns: bool,
    },
}

impl CatalogDetail {
    /// The detail from which the definitions under `config` can be resolved.
    pub fn from_config(config: &Config) -> Self {
        Self::Definitions {
            has_facts: config.has_debezium_dialect(),
            has_partition_columns: config.rules.has_column_rules(),
        }
    }
}

/// Runs in the caller's transaction, if there is one. `publication_name` need not exist.
pub async fn read_catalog(
    sql: &SqlConnection,
    publication_name: &str,
    scope: CatalogScope<'_>,
    detail: CatalogDetail,
) -> Result<CatalogSnapshot> {
    let (has_definitions, has_facts, has_partition_columns) = match detail {
        CatalogDetail::Structure => (false, false, false),
        CatalogDetail::Definitions { has_facts, has_partition_columns } => (true, has_facts, has_partition_columns),
    };
    let is_minimal = has_definitions && scope == CatalogScope::Publication;
    let read_type_catalog = async {
        if !has_definitions {
            return Ok(TypeCatalog::default());
        }
        let read_facts = async { if has_facts { read_type_facts(sql).await } else { Ok(Default::default()) } };
        try_join!(biased; read_facts, read_types(sql)).map(|(facts, types)| TypeCatalog { facts, ..types })
    };
    // `biased` sends the statements in order, and returns the error of the first one that fails.
    let ((tree, unlogged_names), publication_rows, types, extension_reader) = try_join!(
        biased;
        read_table_tree(sql),
        PublicationRows::query_rows(sql, publication_name, scope != CatalogScope::Publication, is_minimal),
        read_type_catalog,
        ExtensionTableReader::new(sql)
    )?;
    let (publication, mut other_publications) = publication_rows.into_publications(&tree, publication_name);
    let oids = select_tables(&tree, publication.as_ref(), scope);
    if let CatalogScope::Tables(_) = scope {
        other_publications.retain(|other| other.published_as.keys().any(|oid| oids.binary_search(oid).is_ok()));
    }

    let disable_sequential_scans = async {
        // Right after a migration, outdated statistics can make a sequential scan per table look cheap.
        if has_definitions {
            sql.batch_execute("SET LOCAL enable_seqscan = off").await?;
        }
        Result::<()>::Ok(())
    };
    let publication_oid = publication.as_ref().map_or(0, |publication| publication.oid);
    let column_table_oids = match &publication {
        // Rules are bound to the columns of a published partition's ancestors too.
        Some(publication) if is_minimal && !has_partition_columns => {
            &list_with_ancestors(&tree, publication.published_tables.keys().copied())
        }
        _ => &oids,
    };
    let ((), mut tables, columns, index_rows, extension_tables) = try_join!(
        biased;
        disable_sequential_scans,
        read_tables(sql, &tree, &oids, has_definitions.then_some(publication_oid)),
        read_columns(sql, column_table_oids),
        query_indexes(sql, &oids, has_definitions, is_minimal && !has_facts),
        extension_reader.read_tables(sql)
    )?;
    for (oid, TableColumns { columns, last_dropped_number }) in columns {
        if let Some(table) = tables.get_mut(&oid) {
            (table.columns, table.last_dropped_number) = (columns, last_dropped_number);
        }
    }
    add_indexes(index_rows, &mut tables, has_definitions);
    if has_facts {
        read_table_facts(sql, column_table_oids, &mut tables).await?;
    }
    let (tables, traces) = (CatalogTables::new(tables), Default::default());
    Ok(CatalogSnapshot {
        tree,
        tables,
        publication,
        other_publications,
        unlogged_names,
        extension_tables,
        types: Arc::new(types),
        traces,
    })
}

/// The OIDs of the tables in `scope`, in ascending order.
fn select_tables(tree: &TableTree, publication: Option<&PublicationInfo>, scope: CatalogScope) -> Vec<u32> {
    match scope {
        CatalogScope::Publication => {
            list_with_ancestors(tree, publication.into_iter().flat_map(|own| own.published_as.keys().copied()))
        }
        CatalogScope::Database => list_with_ancestors(tree, tree.iter().map(|(oid, _)| oid)),
        CatalogScope::Tables(oids) => {
            list_with_ancestors(tree, oids.iter().flat_map(|&oid| tree.list_leaves(oid).into_iter().chain([oid])))
        }
    }
}

fn list_with_ancestors(tree: &TableTree, oids: impl Iterator<Item = u32>) -> Vec<u32> {
    Vec::from_iter(oids.flat_map(|oid| tree.iter_lineage(oid)).collect::<BTreeSet<_>>())
}
