//! Connects the catalog queries of `postgres::catalog` to the decisions of `policy`.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::model::pipeline_state::PipelineState;
use crate::model::snapshot::Snapshot;
use crate::policy::{CatalogResolver, ResolvedCatalog, find_write_errors};
use crate::postgres::SqlConnection;
use crate::postgres::catalog::{CatalogDetail, CatalogPoller, CatalogScope, check_server_version, read_catalog};

/// Polls the catalog, and resolves each changed snapshot under the rule bindings of the previous ones.
pub struct CatalogReader {
    poller: CatalogPoller,
    resolver: CatalogResolver,
}

impl CatalogReader {
    /// `stored` records the pipeline's rule bindings and the tables that it has seen.
    pub async fn new(
        sql: &SqlConnection,
        publication_name: &str,
        config: Arc<Config>,
        stored: &PipelineState,
    ) -> Result<Self> {
        check_server_version(sql, &config)?;
        Ok(Self {
            poller: CatalogPoller::new(sql, publication_name, CatalogDetail::from_config(&config)).await?,
            resolver: CatalogResolver::new(config, stored),
        })
    }

    /// For each table OID in `confirmed_columns`, later catalogs withhold every other column until the config names it.
    pub fn withhold_unconfirmed_columns(&mut self, confirmed_columns: HashMap<u32, HashSet<String>>) {
        self.resolver.set_confirmed_columns(confirmed_columns);
        self.poller.clear_digest();
    }

    /// Has the next poll return the catalog even if it is unchanged.
    pub fn forget_catalog(&mut self) {
        self.poller.clear_digest();
    }

    /// Whether the catalog can change although no transaction has ended.
    pub fn depends_on_settings(&self) -> bool {
        self.poller.depends_on_settings()
    }

    /// Returns the catalog if it has changed since the last call, and the MVCC snapshot in which that result holds.
    pub async fn poll_catalog(&mut self, sql: &SqlConnection) -> Result<(Option<ResolvedCatalog>, Snapshot)> {
        let (catalog, mvcc_snapshot) = self.poller.poll_catalog(sql).await?;
        Ok((catalog.map(|catalog| self.resolver.resolve_tables(&catalog)), mvcc_snapshot))
    }
}

/// Reads the catalog once. The parameters are those of [`CatalogReader::new`].
pub async fn read_resolved_catalog(
    sql: &SqlConnection,
    publication_name: &str,
    config: Arc<Config>,
    stored: &PipelineState,
) -> Result<ResolvedCatalog> {
    let (catalog, _) = CatalogReader::new(sql, publication_name, config, stored).await?.poll_catalog(sql).await?;
    Ok(catalog.expect("the first poll returns a catalog"))
}

/// One error for each table whose UPDATE or DELETE the publication makes fail. None if the publication does not exist.
pub async fn read_write_errors(sql: &SqlConnection, publication_name: &str) -> Result<Option<Vec<Error>>> {
    let catalog = read_catalog(sql, publication_name, CatalogScope::Publication, CatalogDetail::Structure).await?;
    Ok(catalog.publication.map(|publication| find_write_errors(&publication, &catalog.tables)))
}
