//! Everything that a plan is computed from.

use std::collections::HashMap;

use super::select::{SelectedRoot, SelectedTable};
use crate::client::pipeline::Pipeline;
use crate::config::Config;
use crate::error::Error;
use crate::model::catalog_snapshot::CatalogSnapshot;
use crate::model::catalog_table::CatalogTable;
use crate::model::pipeline_state::PipelineState;
use crate::model::publication::{PublicationInfo, PublicationOptions};
use crate::policy::filter_text::RowFilter;

pub(super) struct PlanInput<'a> {
    pub pipeline: &'a Pipeline,
    /// Empty if the pipeline has never run, or Kafka is not reachable.
    pub stored: &'a PipelineState,
    pub publication_name: &'a str,
    pub session: SessionInfo,
    pub snapshot: CatalogSnapshot,
    /// If false, the plan describes the publication and does not change it.
    pub is_managed: bool,
    pub planned_options: PublicationOptions,
    pub selected_roots: Vec<SelectedRoot>,
    pub filters: TableFilters,
    /// The errors found while reading.
    pub errors: Vec<Error>,
}

pub(super) struct SessionInfo {
    pub server_version: u32,
    pub database: String,
    pub is_rds: bool,
    pub deadlock_timeout_ms: i32,
}

/// Each map is keyed by table OID.
#[derive(Default)]
pub(super) struct TableFilters {
    pub current: HashMap<u32, RowFilter>,
    pub planned: HashMap<u32, RowFilter>,
    /// For each analyzed table with a planned filter that the role may read.
    pub estimates: HashMap<u32, RowEstimate>,
}

pub(super) struct RowEstimate {
    pub total_count: u64,
    pub matching_count: u64,
}

impl<'a> PlanInput<'a> {
    pub fn get_config(&self) -> &'a Config {
        &self.pipeline.config
    }

    pub fn get_current_publication(&self) -> Option<&PublicationInfo> {
        self.snapshot.publication.as_ref()
    }

    /// Yields each table that the stream will name.
    pub fn iter_selected_tables(&self) -> impl Iterator<Item = &SelectedTable> {
        self.selected_roots.iter().flat_map(|root| &root.tables)
    }

    /// Whether the current publication has the rows of `table`, under its own name or its root's.
    pub fn is_published(&self, table: &CatalogTable) -> bool {
        self.get_current_publication().is_some_and(|publication| publication.published_as.contains_key(&table.oid))
    }

    pub fn has_new_filter(&self, table: &CatalogTable) -> bool {
        let current_text = self.filters.current.get(&table.oid).map(|filter| &filter.text);
        self.filters.planned.get(&table.oid).is_some_and(|filter| current_text != Some(&filter.text))
    }

    /// Prefixes `error` with the file position of `key` in the section of `table`.
    pub fn locate_error(&self, table: &SelectedTable, key: &str, error: Error) -> Error {
        match table.rules.get_section() {
            Some(section) => self.get_config().add_source_location(section, key, error),
            None => error,
        }
    }
}
