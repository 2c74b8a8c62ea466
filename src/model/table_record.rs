//! The large record that is stored for each table, and rarely changes: its definition, topics and key schema.

use std::sync::Arc;

use super::column_history::ColumnHistory;
use super::column_type::ColumnType;
use super::definition::{ColumnList, TableDefinition};
use super::field_history::FieldHistory;
use super::lsn::Lsn;
use super::row::TableName;

#[derive(Clone, Debug, PartialEq)]
pub struct TableRecord {
    pub definition: Arc<TableDefinition>,
    /// Its topics remain.
    pub left_publication: bool,
    /// The prefix of its registry subjects. It is the topic's name unless the table has tenants.
    pub subject_prefix: String,
    pub topics: Vec<TopicRecord>,
    /// Earlier lists of published columns, each with the LSN until which it applies. The stream may still be before it.
    pub previous_columns: Vec<(Lsn, ColumnList)>,
    pub key_schema: Option<KeySchema>,
    pub field_history: FieldHistory,
    pub column_history: ColumnHistory,
    /// The table had rules before this LSN, so earlier changes send only the columns that it still has.
    pub restricted_until_lsn: Option<Lsn>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TopicRecord {
    pub name: String,
    /// Fixed when the topic is first used, so that adding partitions moves no key.
    pub partition_count: i32,
    /// The tenant's value, as it appears in the topic's name.
    pub tenant: Option<String>,
    /// Kafka's topic id, which changes if the topic is recreated.
    pub id: Option<String>,
    /// By partition, the end offset at which the topic was taken over from Debezium. Empty for any other topic.
    pub takeover_offsets: Vec<i64>,
}

impl TopicRecord {
    /// Whether Debezium wrote the record at `offset`. Such a record has no position, and ranks before all of ours.
    pub fn is_before_takeover(&self, partition: i32, offset: i64) -> bool {
        self.takeover_offsets.get(partition as usize).is_some_and(|&end_offset| offset < end_offset)
    }
}

/// The schema id is part of every key's bytes, so it must not change when a key column is renamed.
#[derive(Clone, Debug, PartialEq)]
pub struct KeySchema {
    pub schema_id: u32,
    pub fields: Vec<KeySchemaField>,
    /// The table's name in that schema, if the table has been renamed since.
    pub first_table_name: Option<TableName>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct KeySchemaField {
    /// Every name that the column has had, oldest first. The key's schema has the first.
    pub column_names: Vec<String>,
    pub column_type: ColumnType,
}

impl TableRecord {
    /// `definition` has replaced `old`. Changes before `observed_lsn`, if there is a slot, and records below `position`
    /// may have the columns of `old`.
    pub fn record_column_changes(&mut self, old: &TableDefinition, observed_lsn: Option<Lsn>, position: i64) {
        self.column_history.record_changes(old, &self.definition, position);
        let old_columns = old.list_published_columns();
        if old.oid != self.definition.oid {
            self.previous_columns.clear();
        } else if old_columns != self.definition.list_published_columns() {
            self.previous_columns.extend(observed_lsn.map(|end_lsn| (end_lsn, old_columns)));
        }
    }

    /// The record of a published table that has no topic and no history yet.
    pub fn new(definition: Arc<TableDefinition>, subject_prefix: String) -> Self {
        Self {
            definition,
            left_publication: false,
            subject_prefix,
            topics: Vec::new(),
            previous_columns: Vec::new(),
            key_schema: None,
            field_history: FieldHistory::default(),
            column_history: ColumnHistory::default(),
            restricted_until_lsn: None,
        }
    }

    /// Returns the topic's name, or the `topic` template for a table with tenants.
    pub fn get_topic_label(&self) -> String {
        let template = self.definition.topic.as_ref().filter(|_| self.definition.tenant_index.is_some());
        template.map_or_else(|| self.subject_prefix.clone(), ToString::to_string)
    }
}
