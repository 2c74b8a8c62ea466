//! The contents of the state topic: its records, and the state that results from applying them in order.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::checkpoint::{BlockedRecord, Checkpoint};
use super::definition::TableDefinition;
use super::inactive_reason::InactiveReason;
use super::pattern_binding::ExcludedTable;
use super::pause::build_paused_error;
use super::row::TableName;
use super::table_progress::TableProgress;
use super::table_record::TableRecord;
use super::takeover::{SentRange, TakeoverOffsets};
use crate::error::Error;

pub fn get_state_topic(pipeline_name: &str) -> String {
    format!("{pipeline_name}.state")
}

pub fn get_control_topic(pipeline_name: &str) -> String {
    format!("{pipeline_name}.control")
}

#[derive(Clone, Debug)]
pub enum StateRecord {
    Checkpoint(Checkpoint),
    Table(TableRecord),
    TableProgress(TableName, TableProgress),
    /// Published tables that are not sent until the config names them.
    HeldTables(Vec<TableName>),
    /// Published tables that `[rules]` excludes.
    ExcludedTables(Vec<ExcludedTable>),
    /// The topics of outbox routers, transactions, heartbeats and messages that the pipeline has acquired.
    EventTopics(Vec<String>),
    /// The topics that have another producer's records, and whose tables' repairs are not stored yet.
    ForeignTopics(Vec<String>),
    Blocked(BlockedRecord),
    /// A taken-over topic, and what Debezium had written to it for changes that the slot still holds.
    SentRanges(String, Vec<SentRange>),
    /// Stored as tombstones for the table's keys.
    TableRemoved(TableName),
}

#[derive(Clone, Debug, Default)]
pub struct PipelineState {
    pub checkpoint: Option<Checkpoint>,
    pub tables: BTreeMap<TableName, TableRecord>,
    pub table_progress: BTreeMap<TableName, TableProgress>,
    pub held_tables: Vec<TableName>,
    pub excluded_tables: Vec<ExcludedTable>,
    pub event_topics: Vec<String>,
    pub foreign_topics: Vec<String>,
    pub blocked: Option<BlockedRecord>,
    /// By topic.
    pub sent_ranges: BTreeMap<String, Vec<SentRange>>,
}

impl PipelineState {
    pub fn list_definitions(&self) -> Vec<Arc<TableDefinition>> {
        self.tables.values().map(|table| Arc::clone(&table.definition)).collect()
    }

    pub fn apply_record(&mut self, record: StateRecord) {
        match record {
            StateRecord::Checkpoint(checkpoint) => (self.checkpoint, self.blocked) = (Some(checkpoint), None),
            StateRecord::Table(table) => drop(self.tables.insert(table.definition.name.clone(), table)),
            StateRecord::TableProgress(name, progress) => drop(self.table_progress.insert(name, progress)),
            StateRecord::TableRemoved(name) => drop((self.tables.remove(&name), self.table_progress.remove(&name))),
            StateRecord::HeldTables(names) => self.held_tables = names,
            StateRecord::SentRanges(topic, ranges) => drop(self.sent_ranges.insert(topic, ranges)),
            StateRecord::ExcludedTables(tables) => self.excluded_tables = tables,
            StateRecord::EventTopics(topics) => self.event_topics = topics,
            StateRecord::ForeignTopics(topics) => self.foreign_topics = topics,
            StateRecord::Blocked(blocked) => self.blocked = Some(blocked),
        }
    }

    /// Omits the topics that were deleted or recreated since.
    pub fn list_takeover_offsets(&self) -> TakeoverOffsets {
        let lost_topics: HashSet<_> = self.table_progress.values().flat_map(|progress| &progress.lost_topics).collect();
        let topics = self.tables.values().flat_map(|record| &record.topics);
        let taken_over =
            topics.filter(|topic| !topic.takeover_offsets.is_empty() && !lost_topics.contains(&topic.name));
        taken_over.map(|topic| (topic.name.clone(), topic.takeover_offsets.clone())).collect()
    }

    /// Whether the pipeline has created its first slot.
    pub fn has_started(&self) -> bool {
        self.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.lsn.is_some())
    }

    pub fn list_paused_new_tables(&self) -> &[TableName] {
        self.checkpoint.as_ref().map_or(&[], |checkpoint| &checkpoint.paused_new_tables)
    }

    pub fn iter_paused_tables(&self) -> impl Iterator<Item = &TableName> {
        let recorded = self.table_progress.iter().filter(|(_, progress)| progress.pause.is_some());
        recorded.map(|(name, _)| name).chain(self.list_paused_new_tables())
    }

    /// One warning for each table whose last `resync --where` was cancelled.
    pub fn iter_row_resync_errors(&self) -> impl Iterator<Item = &Error> {
        self.table_progress.values().filter_map(|progress| progress.row_resync_error.as_ref())
    }

    pub fn list_unpublished_roots(&self) -> &[TableName] {
        self.checkpoint.as_ref().map_or(&[], |checkpoint| &checkpoint.unpublished_roots)
    }

    /// Returns an error for each table that the config expects to be streamed, and that is not.
    pub fn list_delivery_errors(&self) -> Vec<Error> {
        let table_errors = self.table_progress.iter().filter_map(|(name, progress)| progress.get_delivery_error(name));
        let roots = self.list_unpublished_roots().iter();
        table_errors.chain(roots.filter_map(|name| InactiveReason::Unpublished.build_delivery_error(name))).collect()
    }

    /// Returns the delivery errors, and an error for each stale table.
    pub fn list_table_errors(&self) -> Vec<Error> {
        [self.list_delivery_errors(), self.list_stale_errors()].concat()
    }

    /// Omits the tables that have a delivery error.
    pub fn list_stale_errors(&self) -> Vec<Error> {
        let published_tables = self.tables.iter().filter(|(_, record)| !record.left_publication);
        let stale_errors = published_tables.filter_map(|(name, _)| {
            let progress = self.table_progress.get(name).filter(|progress| !progress.is_undelivered())?;
            Some(progress.get_stale_error(name)?.with_context(format_args!("{name} is stale")))
        });
        let paused = self.list_paused_new_tables().iter();
        stale_errors
            .chain(paused.map(|name| build_paused_error(name).with_context(format_args!("{name} is stale"))))
            .collect()
    }
}
