//! A model of Kafka's topics and transactions and of a schema registry, with a `read_committed` consumer that checks
//! each record.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::catalog::get_topic_prefix;
use super::partition_logs::{LogEntry, PartitionLogs, SimulatedPartition};
use super::partitioning::get_row_partition;
use super::record::{ConsumerRow, SimulatedRecord, parse_column_names, parse_schema_id};
use super::schema::SimulatedKey;
use super::server::{PostgresModel, SimulatedChange, WalEntry};
use super::{SimulationResult, ensure};
use crate::model::pipeline_state::PipelineState;
use crate::state::v1::parse_record_value;

pub const DEFAULT_PARTITION_COUNT: i32 = 2;

pub enum ProducedRecord {
    Table {
        topic: String,
        record: Box<SimulatedRecord>,
        value: Vec<u8>,
    },
    Outbox {
        version: u64,
        position: i64,
    },
    /// Precedes the record that it describes, unless that is a tombstone.
    LogEntry(SimulatedPartition, LogEntry),
    /// A key and its JSON. None is a tombstone.
    State(Vec<u8>, Option<Vec<u8>>),
}

#[derive(Default)]
pub struct KafkaTransaction {
    pub records: Vec<ProducedRecord>,
    /// It reports the control requests below this offset as complete.
    pub completed_offset: i64,
}

#[derive(Default)]
pub struct SimulatedTopic {
    pub partition_count: i32,
    /// Aborted records count too.
    pub has_records: bool,
    /// The committed records of all partitions, each with its encoded value.
    pub log: Vec<(SimulatedRecord, Vec<u8>)>,
}

impl SimulatedTopic {
    /// The latest record first.
    pub fn iter_key_records(&self, key: &[u8]) -> impl Iterator<Item = &(SimulatedRecord, Vec<u8>)> {
        self.log.iter().rev().filter(move |(record, _)| record.key.as_deref() == Some(key))
    }

    /// Counts each row that a replay yields. Only a keyless topic can yield a negative count.
    fn replay_rows(&self) -> BTreeMap<&ConsumerRow, i32> {
        let (mut counts, mut keyed_rows) = (BTreeMap::new(), BTreeMap::new());
        for (record, _) in &self.log {
            match &record.key {
                Some(key) => _ = keyed_rows.insert((key, record.partition), &record.after),
                None if record.op == b't' => counts.clear(),
                None => {
                    record.before.iter().for_each(|row| *counts.entry(row).or_default() -= 1);
                    record.after.iter().for_each(|row| *counts.entry(row).or_default() += 1);
                }
            }
        }
        keyed_rows.into_values().flatten().for_each(|row| *counts.entry(row).or_default() += 1);
        counts
    }
}

#[derive(Default)]
pub struct RegistryModel {
    /// Each schema with its column names. A schema's id is its index.
    schemas: Vec<(String, Vec<String>)>,
    subject_versions: BTreeSet<(u32, String)>,
}

impl RegistryModel {
    /// A schema has the same id under every subject.
    pub fn register_schema(&mut self, subject: &str, schema: &str) -> u32 {
        let id = self.schemas.iter().position(|(registered, _)| registered == schema).unwrap_or_else(|| {
            self.schemas.push((schema.into(), parse_column_names(schema)));
            self.schemas.len() - 1
        });
        self.subject_versions.insert((id as u32, subject.into()));
        id as u32
    }

    pub fn is_registered(&self, subject: String, framed: &[u8]) -> bool {
        self.subject_versions.contains(&(parse_schema_id(framed), subject))
    }

    pub fn get_schema(&self, framed: &[u8]) -> &str {
        &self.schemas[parse_schema_id(framed) as usize].0
    }

    pub fn get_column_names(&self, framed: &[u8]) -> &[String] {
        &self.schemas[parse_schema_id(framed) as usize].1
    }
}

#[derive(Default)]
pub struct KafkaModel {
    pub open_transaction: KafkaTransaction,
    /// Transactions that have their checkpoint and are not committed yet.
    pub in_flight: VecDeque<KafkaTransaction>,
    pub commit_count: usize,
    /// The tables' topics.
    pub topics: BTreeMap<String, SimulatedTopic>,
    pub registry: RegistryModel,
    /// Set in a run that started in idempotent mode, where positions are ordered only within a partition.
    pub partition_logs: Option<PartitionLogs>,
    /// If true, a key can be in several partitions.
    pub has_partition_columns: bool,
    state_records: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
    outbox_versions: Vec<u64>,
    last_position: Option<i64>,
    /// The version and the `op` of each streamed record.
    streamed_events: BTreeSet<(u64, u8)>,
}

impl KafkaModel {
    /// Keeps an existing topic. If that has fewer than `required_partition_count`, the operator adds partitions.
    pub fn create_topic(&mut self, name: &str, required_partition_count: Option<i32>) -> &SimulatedTopic {
        let partition_count = required_partition_count.unwrap_or(DEFAULT_PARTITION_COUNT);
        let topic = self.topics.entry(name.into()).or_insert(SimulatedTopic { partition_count, ..Default::default() });
        topic.partition_count = topic.partition_count.max(required_partition_count.unwrap_or(0));
        topic
    }

    pub fn commit_transaction(&mut self, transaction: KafkaTransaction) -> SimulationResult {
        self.commit_count += 1;
        self.append_records(transaction.records)
    }

    pub fn append_records(&mut self, records: impl IntoIterator<Item = ProducedRecord>) -> SimulationResult {
        for produced in records {
            let position = match produced {
                ProducedRecord::LogEntry(partition, entry) => {
                    self.partition_logs.get_or_insert_default().append_entry(partition, entry)?;
                    continue;
                }
                ProducedRecord::State(key, json) => {
                    self.state_records.insert(key, json);
                    continue;
                }
                ProducedRecord::Outbox { version, position } => {
                    self.outbox_versions.push(version);
                    position
                }
                ProducedRecord::Table { topic, record, value } => self.append_record(&topic, *record, value)?,
            };
            let previous = self.last_position.replace(position);
            ensure!(
                self.partition_logs.is_some() || previous < Some(position),
                "position {position} follows {previous:?}"
            );
        }
        Ok(())
    }

    /// Returns the record's position.
    fn append_record(&mut self, topic: &str, record: SimulatedRecord, value: Vec<u8>) -> SimulationResult<i64> {
        let topic = self.topics.get_mut(topic).ok_or(format!("{topic} was deleted with uncommitted records"))?;
        let is_repeated = record.is_streamed && !self.streamed_events.insert((record.lsn, record.op));
        // After a rename or a change of key, a tail's change can be sent again to the table's new topic.
        let is_same_change = |(earlier, _): &(SimulatedRecord, _)| {
            earlier.is_streamed && (earlier.lsn, earlier.op) == (record.lsn, record.op)
        };
        let is_duplicate = is_repeated && (self.partition_logs.is_none() || topic.log.iter().any(is_same_change));
        ensure!(!is_duplicate, "sent twice: {record:?}");
        if let Some(key) = &record.key {
            let has_moved = topic.is_outranked(key, record.partition);
            ensure!(!has_moved || self.has_partition_columns, "the key moved to another partition: {record:?}");
            let earlier_records = topic.iter_key_records(key).map(|(earlier, _)| earlier);
            let mut earlier_records =
                earlier_records.filter(|earlier| earlier.partition == record.partition).peekable();
            let is_unchanged =
                !has_moved && earlier_records.peek().is_some_and(|earlier| earlier.after == record.after);
            // After a skipped reread, both the repair and the resending of the row may replace the `missing` value.
            let has_had_missing_value =
                topic.iter_key_records(key).nth(1).is_some_and(|(earlier, _)| earlier.has_missing_value());
            ensure!(
                !(record.is_from_repair && is_unchanged) || has_had_missing_value,
                "a repair sent an unchanged row: {record:?}"
            );
            let previous = earlier_records.find_map(SimulatedRecord::get_version);
            ensure!(
                record.get_version().is_none_or(|version| previous <= Some(version)),
                "older than version {previous:?}: {record:?}"
            );
        }
        let position = record.position;
        topic.log.push((record, value));
        Ok(position)
    }

    pub fn abort_transactions(&mut self) {
        self.open_transaction = KafkaTransaction::default();
        self.in_flight.clear();
    }

    pub fn read_state(&self) -> PipelineState {
        let mut state = PipelineState::default();
        for json in self.state_records.values().flatten() {
            state.apply_record(parse_record_value(json).unwrap());
        }
        state
    }

    /// The topics of the table under its current name.
    pub fn iter_table_topics(
        &self,
        server: &PostgresModel,
        table_index: usize,
    ) -> impl Iterator<Item = &SimulatedTopic> {
        let prefix = get_topic_prefix(server, table_index);
        let topics = self.topics.iter().filter(move |(name, _)| {
            name.strip_prefix(&prefix).is_some_and(|suffix| suffix.is_empty() || suffix.starts_with('.'))
        });
        topics.map(|(_, topic)| topic)
    }

    /// Compares the replay with the publication, for each row id that is unmodified since `time`.
    pub fn check_replay(&self, server: &PostgresModel, time: u64) -> SimulationResult {
        for (table_index, table) in server.tables.iter().enumerate() {
            let mut differences: BTreeMap<ConsumerRow, i32> = BTreeMap::new();
            for (row, count) in self.iter_table_topics(server, table_index).flat_map(SimulatedTopic::replay_rows) {
                *differences.entry(row.clone()).or_default() += count;
            }
            for (_, row) in server.list_published_rows(table_index, &server.take_snapshot()) {
                *differences.entry(ConsumerRow::from_table_row(row, &table.schema)).or_default() -= 1;
            }
            differences.retain(|row, count| {
                let is_allowed =
                    *count == 0 || (*count > 0 && (table.options.is_archived || table.options.is_archive_unset));
                !is_allowed && server.is_row_stable_since(table_index, row.integers.id, time)
            });
            ensure!(differences.is_empty(), "the replay of {} differs: {differences:?}", table.schema.name);
            if self.has_partition_columns {
                let published = server.list_published_rows(table_index, &server.take_snapshot());
                let outranked =
                    self.iter_table_topics(server, table_index).flat_map(SimulatedTopic::list_outranked_rows);
                for row in outranked.map(|row| row.integers) {
                    let is_published = published.iter().any(|(_, published_row)| *published_row == row);
                    let is_lost = is_published && server.is_row_stable_since(table_index, row.id, time);
                    ensure!(!is_lost, "a record in another partition outranks {row:?}");
                }
            }
        }
        Ok(())
    }

    /// Checks that each change was streamed. A load may replace the changes of a keyless or an archived table.
    pub fn check_changes(&self, server: &PostgresModel) -> SimulationResult {
        for &SimulatedChange { table_index, version, old_row, new_row, .. } in server.iter_committed_changes() {
            let table = &server.tables[table_index];
            if table.schema.key != SimulatedKey::Id || table.options.is_archived || table.may_skip_changes {
                continue;
            }
            let expected_ops = match (old_row, new_row) {
                (None, None) => "",
                (None, Some(_)) => "c",
                (Some(_), None) => "d",
                (Some(old), Some(new))
                    if old.id == new.id
                        && (old.tenant == new.tenant || !table.options.has_tenants)
                        && (get_row_partition(&old) == get_row_partition(&new) || !self.has_partition_columns) =>
                {
                    "u"
                }
                (Some(_), Some(_)) => "cd",
            };
            let sent_ops = self.streamed_events.range((version, 0)..(version + 1, 0)).map(|&(_, op)| op);
            ensure!(sent_ops.eq(expected_ops.bytes()), "change {version} was not sent as {expected_ops:?}");
        }
        Ok(())
    }

    /// Checks that the outbox topic has each message with a listed prefix once, in commit order.
    pub fn check_outbox(&self, server: &PostgresModel) -> SimulationResult {
        let expected = server.iter_committed_entries().filter_map(|entry| match *entry {
            WalEntry::Message { version, has_listed_prefix: true } => Some(version),
            _ => None,
        });
        let (actual, expected) = (&self.outbox_versions, Vec::from_iter(expected));
        ensure!(*actual == expected, "the outbox has the messages {actual:?}, expected {expected:?}");
        Ok(())
    }
}
