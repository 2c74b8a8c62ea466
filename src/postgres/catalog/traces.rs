//! Reads the traces of the published tables: evidence of changes that their visible catalog rows do not show.
//!
//! Traces are read after the catalog's transaction has ended, so they cover every transaction that its snapshot sees.

use std::collections::{BTreeMap, BTreeSet};

use super::dead_rows::find_dead_rows;
use super::schema_trace::read_schema_traces;
use super::text_sources::{MONEY_OID, read_monetary_defaults, read_object_hashes};
use crate::error::{Error, ErrorCode, Result};
use crate::model::catalog_snapshot::CatalogSnapshot;
use crate::model::publication::PublicationInfo;
use crate::model::traces::{CatalogTraces, ObjectHashes, SchemaTrace};
use crate::postgres::SqlConnection;

const LOCK_NOT_AVAILABLE: [u8; 5] = *b"55P03";

#[derive(Default)]
pub(super) struct TraceReader {
    publication_oid: u32,
    /// The schemas of the tables that have a row filter, as of the last catalog read.
    schema_oids: BTreeSet<u32>,
    /// The types in published columns whose text depends on other objects, as of the last catalog read.
    text_source_oids: BTreeSet<u32>,
    monetary_defaults: Vec<String>,
    schema_traces: BTreeMap<u32, SchemaTrace>,
    object_hashes: ObjectHashes,
    /// The `object_hashes` that [`Self::read_traces`] last returned.
    returned_object_hashes: ObjectHashes,
}

impl TraceReader {
    pub async fn new(sql: &SqlConnection) -> Result<Self> {
        Ok(Self { monetary_defaults: read_monetary_defaults(sql).await?, ..Self::default() })
    }

    /// A reload of the server's configuration changes `lc_monetary` without a transaction.
    pub fn depends_on_settings(&self) -> bool {
        self.text_source_oids.contains(&MONEY_OID)
    }

    /// Reads the traces of the tables in `catalog`. Later calls of [`Self::refresh_traces`] monitor the same tables.
    pub async fn read_traces(
        &mut self,
        sql: &SqlConnection,
        catalog: &CatalogSnapshot,
        publication: &PublicationInfo,
    ) -> Result<CatalogTraces> {
        let CatalogSnapshot { tree, tables, types, .. } = catalog;
        let filtered_oids =
            publication.published_tables.keys().filter(|&&oid| publication.get_filter_oid(tree, oid).is_some());
        let type_oids: BTreeSet<u32> =
            tables.iter().flat_map(|table| &table.columns).map(|column| column.type_oid).collect();
        self.publication_oid = publication.oid;
        self.schema_oids = filtered_oids.map(|&oid| tree[oid].schema_oid).collect();
        self.text_source_oids = type_oids.iter().flat_map(|&oid| types.find_text_sources(oid)).collect();
        let label_counts = type_oids
            .iter()
            .filter_map(|&oid| Some((types.get_base_oid(oid), types.get_enum_labels(oid)?.len() as u64)));
        let dead_label_counts = find_dead_rows(sql, "pg_enum", "enumtypid", "true", &label_counts.collect()).await?;
        self.refresh_traces(sql).await?;
        Ok(CatalogTraces {
            schemas: self.schema_traces.clone(),
            renamed_enum_oids: dead_label_counts.into_keys().collect(),
            object_hashes: self.object_hashes.clone(),
            previous_object_hashes: std::mem::replace(&mut self.returned_object_hashes, self.object_hashes.clone()),
        })
    }

    /// Returns true if a trace has changed. Enums are not checked, as renaming a label changes the catalog's digest.
    pub async fn refresh_traces(&mut self, sql: &SqlConnection) -> Result<bool> {
        if self.depends_on_settings() && read_monetary_defaults(sql).await? != self.monetary_defaults {
            let cause =
                "the lc_monetary default of the database or role has changed, and only new connections apply it";
            return Err(Error::without_mend(ErrorCode::MonetarySettingChanged, cause));
        }
        let schema_traces =
            read_schema_traces(sql, self.publication_oid, &self.schema_oids, &self.schema_traces).await?;
        let object_hashes = match read_object_hashes(sql, &self.text_source_oids).await {
            // No object can be renamed while its system catalog is locked.
            Err(error)
                if error.sqlstate == Some(LOCK_NOT_AVAILABLE)
                    && self.object_hashes.keys().eq(&self.text_source_oids) =>
            {
                self.object_hashes.clone()
            }
            result => result?,
        };
        let has_changed = schema_traces != self.schema_traces || object_hashes != self.object_hashes;
        (self.schema_traces, self.object_hashes) = (schema_traces, object_hashes);
        Ok(has_changed)
    }
}
