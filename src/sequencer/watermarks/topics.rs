//! Which topics a watermark covers, and which of them may differ from their tables at its LSN.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::message::{build_topic_name, render_topic_template};
use crate::model::definition::TableDefinition;
use crate::model::lsn::Lsn;
use crate::model::table_phase::TablePhase;
use crate::model::table_progress::TableProgress;
use crate::policy::StoredTable;
use crate::sequencer::table_registry::TableId;
use crate::sequencer::table_set::TableSet;

/// A table that leaves the publication is covered, as incomplete, until the stream has passed its last change.
pub(super) struct CoveredTables {
    /// For each table that has left, an LSN after its last change.
    departure_lsns: HashMap<TableId, Lsn>,
    /// That of the last watermark.
    covered_lsn: Lsn,
}

impl CoveredTables {
    pub fn new(tables: &TableSet) -> Self {
        let mut coverage = Self { departure_lsns: HashMap::new(), covered_lsn: Lsn(0) };
        coverage.record_departures(tables, Lsn(0));
        coverage
    }

    /// `flush_lsn` was read after the catalog that `tables` reflects. An idle stream is slow to reach the insert LSN.
    pub fn record_departures(&mut self, tables: &TableSet, flush_lsn: Lsn) {
        self.departure_lsns.retain(|&id, _| tables.registry.get_table(id).record.left_publication);
        for table in tables.registry.get_tables().iter().filter(|table| table.record.left_publication) {
            self.departure_lsns.entry(table.id).or_insert(flush_lsn);
        }
    }

    pub fn set_covered_lsn(&mut self, lsn: Lsn) {
        self.covered_lsn = lsn;
    }

    fn iter_tables<'a>(&self, tables: &'a TableSet) -> impl Iterator<Item = StoredTable<'a>> {
        let is_covered = |(id, table): &(TableId, StoredTable)| {
            !table.record.left_publication
                || table.progress.is_undelivered()
                || self.departure_lsns.get(id).is_none_or(|&lsn| lsn > self.covered_lsn)
        };
        tables.iter_stored_tables().enumerate().filter(is_covered).map(|(_, table)| table)
    }

    /// Each existing topic of a covered table, with its partition count. A shared topic occurs once for each table.
    pub fn iter_topics<'a>(&self, tables: &'a TableSet) -> impl Iterator<Item = (&'a str, i32)> {
        self.iter_tables(tables).flat_map(|table| {
            let topics =
                table.record.topics.iter().filter(move |topic| !table.progress.lost_topics.contains(&topic.name));
            topics.map(|topic| (topic.name.as_str(), topic.partition_count))
        })
    }

    pub fn add_incomplete_topics(&self, tables: &TableSet, pipeline: &str, lsn: Lsn, topics: &mut BTreeSet<Arc<str>>) {
        for StoredTable { record, progress, .. } in self.iter_tables(tables) {
            if record.left_publication || !is_complete_at(progress, lsn) {
                topics.extend(record.topics.iter().map(|topic| topic.name.as_str().into()));
                let TableDefinition { name, topic, tenant_index, .. } = &*record.definition;
                match topic.as_ref().filter(|_| tenant_index.is_some()) {
                    // A load may have yet to create the topics of some tenants.
                    Some(template) => topics.insert(render_topic_template(template, pipeline, name, "*").into()),
                    None => topics.insert(record.subject_prefix.as_str().into()),
                };
            }
        }
        topics.extend(tables.paused_new_tables.iter().map(|table| build_topic_name(pipeline, table).into()));
    }
}

/// Whether the records up to `lsn` give the table's rows at `lsn`.
fn is_complete_at(progress: &TableProgress, lsn: Lsn) -> bool {
    // A keyless load's rows are ahead of the stream until that has passed their snapshot.
    let snapshot_end_lsn = progress.load_snapshot.as_ref().map(|(_, end_lsn)| *end_lsn);
    progress.phase == TablePhase::Streaming
        && progress.row_resyncs.is_empty()
        && !progress.is_stale()
        && !progress.has_skipped_rereads
        && progress.missing_until_lsn.max(snapshot_end_lsn) <= Some(lsn)
}
