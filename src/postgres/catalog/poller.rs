//! Polls the catalog for changes. A cheap digest query decides whether a full read is needed.

use std::collections::BTreeMap;

use futures_util::TryFutureExt;
use tokio::try_join;
use tokio_postgres::Statement;

use super::extension_tables::ExtensionTableReader;
use super::read::{CatalogDetail, CatalogScope, read_catalog};
use super::traces::TraceReader;
use crate::error::{Error, ErrorCode, Result};
use crate::model::catalog_snapshot::CatalogSnapshot;
use crate::model::quote::quote_ident;
use crate::model::snapshot::Snapshot;
use crate::model::table_extension::TableExtension;
use crate::postgres::SqlConnection;

pub struct CatalogPoller {
    publication_name: String,
    detail: CatalogDetail,
    trace_reader: TraceReader,
    digest_statement: Statement,
    last_digest: Option<String>,
    /// Both are as of the last catalog read. A table can be converted without any change that the digest covers.
    extension_reader: ExtensionTableReader,
    extension_tables: BTreeMap<u32, TableExtension>,
}

impl CatalogPoller {
    pub async fn new(sql: &SqlConnection, publication_name: &str, detail: CatalogDetail) -> Result<Self> {
        let digest_sql = build_digest_sql(sql.get_major_version());
        let (trace_reader, digest_statement) =
            try_join!(TraceReader::new(sql), sql.prepare(&digest_sql).err_into::<Error>())?;
        Ok(Self {
            publication_name: publication_name.into(),
            detail,
            trace_reader,
            digest_statement,
            last_digest: None,
            extension_reader: ExtensionTableReader::default(),
            extension_tables: BTreeMap::new(),
        })
    }

    /// Makes the next poll return the catalog even if it has not changed.
    pub fn clear_digest(&mut self) {
        self.last_digest = None;
    }

    /// Whether the catalog can change although no transaction has ended.
    pub fn depends_on_settings(&self) -> bool {
        self.trace_reader.depends_on_settings()
    }

    /// Returns the catalog if it has changed since the last call, and the MVCC snapshot in which that result holds.
    pub async fn poll_catalog(&mut self, sql: &SqlConnection) -> Result<(Option<CatalogSnapshot>, Snapshot)> {
        if let Some(last_digest) = &self.last_digest {
            let digest_row = sql.query_one(&self.digest_statement, &[]).await?;
            if last_digest == digest_row.get::<_, &str>(1)
                && self.extension_reader.read_tables(sql).await? == self.extension_tables
                && !self.trace_reader.refresh_traces(sql).await?
            {
                return Ok((None, digest_row.get::<_, &str>(0).parse()?));
            }
        }
        // `biased` sends the statements in order, so they all run in the transaction.
        let ((), digest_row, extension_reader, mut catalog) = try_join!(
            biased;
            sql.begin_snapshot(),
            sql.query_one(&self.digest_statement, &[]).err_into::<Error>(),
            ExtensionTableReader::new(sql),
            read_catalog(sql, &self.publication_name, CatalogScope::Publication, self.detail)
        )?;
        (self.extension_reader, self.extension_tables) = (extension_reader, catalog.extension_tables.clone());
        sql.batch_execute("COMMIT").await?;
        let publication = catalog.publication.as_ref().ok_or_else(|| self.build_missing_publication_error())?;
        catalog.traces = self.trace_reader.read_traces(sql, &catalog, publication).await?;
        self.last_digest = Some(digest_row.get(1));
        Ok((Some(catalog), digest_row.get::<_, &str>(0).parse()?))
    }

    fn build_missing_publication_error(&self) -> Error {
        let name = quote_ident(&self.publication_name);
        let cause = format!("the publication {name} does not exist");
        Error::new(ErrorCode::PublicationMissing, cause, format!("CREATE PUBLICATION {name} FOR TABLE ..."))
    }
}

/// SQL for the current MVCC snapshot, and for a digest that changes with every catalog row on which a definition
/// depends.
fn build_digest_sql(server_version: u32) -> String {
    let join_permanent_table =
        |oid_column| format!("JOIN pg_class c ON c.oid = {oid_column} AND c.oid >= 16384 AND c.relpersistence = 'p'");
    let sources = [
        "pg_class x WHERE oid >= 16384 AND relpersistence <> 't' AND relkind IN ('r', 'p')".into(),
        format!("pg_attribute x {} WHERE attrelid >= 16384 AND attnum > 0", join_permanent_table("attrelid")),
        format!("pg_index x {}", join_permanent_table("indrelid")),
        format!("pg_inherits x {}", join_permanent_table("inhrelid")),
        "pg_namespace x".into(),
        "pg_type x WHERE oid >= 16384 AND typelem = 0 AND NOT pg_is_other_temp_schema(typnamespace)".into(),
        "pg_enum x".into(),
        "pg_publication x".into(),
        "pg_publication_rel x".into(),
    ];
    let sources = sources.into_iter().chain((server_version >= 15).then(|| "pg_publication_namespace x".into()));
    let sums = sources.map(|source| format!("(SELECT count(*) || ':' || sum(x.xmin::text::int8) FROM {source})"));
    format!("SELECT pg_current_snapshot()::text, concat_ws(',', {})", Vec::from_iter(sums).join(", "))
}
