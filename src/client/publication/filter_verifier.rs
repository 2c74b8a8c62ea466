//! Verifies that the publication enforces each `where` of the config. Only the server filters rows, so without the row
//! filter every row would be sent.

use std::collections::HashSet;
use std::sync::Arc;

use super::filter;
use crate::error::{Error, ErrorCode, Result};
use crate::model::definition::TableDefinition;
use crate::policy::filter_text::count_collate_clauses;
use crate::postgres::SqlConnection;

/// The OID of a `pg_publication_rel` row, and a `where` that its row filter equals, also after a column is renamed.
type FilterPair = (u32, String);

pub struct FilterVerifier {
    verified_pairs: HashSet<FilterPair>,
    /// From the stored state. Earlier releases recorded a pair without comparing collations.
    recorded_pairs: HashSet<FilterPair>,
    /// Read at the first recorded pair, so that a pair without collations costs no round trip.
    collated_entries: Option<HashSet<u32>>,
}

impl FilterVerifier {
    pub fn new(stored: &[Arc<TableDefinition>]) -> Self {
        let pairs = stored
            .iter()
            .flat_map(|table| table.expected_filters.iter().filter_map(|text| Some((table.filter_oid?, text.clone()))));
        Self { verified_pairs: HashSet::new(), recorded_pairs: pairs.collect(), collated_entries: None }
    }

    pub async fn check_table(&mut self, sql: &SqlConnection, publication: &str, table: &TableDefinition) -> Result<()> {
        for expected in &table.expected_filters {
            match table.filter_oid.map(|entry_oid| (entry_oid, expected.clone())) {
                Some(pair) if self.is_enforced(sql, publication, table.oid, &pair).await? => {
                    self.verified_pairs.insert(pair)
                }
                _ => {
                    return Err(Error::new(
                        ErrorCode::FilterNotEnforced,
                        format!("the publication does not enforce the config's `where` for {}", table.name),
                        "run `pgsluice apply`, or give this process the config that was applied; \
                         row filters need PostgreSQL 15",
                    )
                    .with_table(&table.name));
                }
            };
        }
        Ok(())
    }

    async fn is_enforced(
        &mut self,
        sql: &SqlConnection,
        publication: &str,
        table_oid: u32,
        pair: &FilterPair,
    ) -> Result<bool> {
        if self.verified_pairs.contains(pair) {
            return Ok(true);
        }
        let ((entry_oid, expected), was_recorded) = (pair, self.recorded_pairs.contains(pair));
        if was_recorded && count_collate_clauses(expected) == 0 {
            let collated_entries = match &mut self.collated_entries {
                Some(entries) => entries,
                unset => unset.insert(filter::read_collated_entries(sql).await?),
            };
            if !collated_entries.contains(entry_oid) {
                return Ok(true);
            }
        }
        filter::is_filter_enforced(sql, publication, table_oid, expected, was_recorded).await
    }
}
