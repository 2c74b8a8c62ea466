//! Removes from the batch the streamed records that the tails have, until the stream has passed them all.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::progress::{apply_tail, depends_on_position, repair_table, restart_keyless_load};
use crate::model::lsn::Lsn;
use crate::model::record_stamp::{EventOrdinal, RecordStamp, StampKind};
use crate::model::tail::{ScannedTail, TailBounds, TailRecord, UnfinishedDelete};
use crate::sequencer::record_writer::RecordWriter;
use crate::sequencer::table_registry::TableId;
use crate::sequencer::table_set::TableSet;

const ABSENT_RECORD_REASON: &str = "its topic lacks a change that precedes records from before the crash";
const DUPLICATE_RECORD_REASON: &str = "two leaders have written the same change to its topic";
const INVERTED_POSITION_REASON: &str = "its changes could not get the positions that they had before the crash";
const UNKNOWN_TRANSACTION_REASON: &str = "its topic has a transaction that the server did not send again";

/// The tails of one topic's partitions.
#[derive(Default)]
struct TopicTails {
    name: String,
    /// Empty for a topic that belongs to no table.
    table_ids: Vec<TableId>,
    /// Sorted. They are searched in all partitions, because a key's partition can change at a restart.
    records: Vec<TailRecord>,
    /// By partition.
    last_records: HashMap<i32, (EventOrdinal, StampKind)>,
    is_repair_requested: bool,
}

impl TopicTails {
    fn find_position(&self, stamp: &RecordStamp) -> Option<i64> {
        let index = self.records.binary_search_by_key(&(stamp.ordinal, stamp.kind), |kept| (kept.ordinal, kept.kind));
        Some(self.records[index.ok()?].position)
    }

    /// A former leader's record arrived after the last session had read the tails, and before that wrote it too.
    fn has_duplicates(&self) -> bool {
        self.records.array_windows().any(|[first, second]| {
            first.kind != StampKind::Unstreamed && (first.ordinal, first.kind) == (second.ordinal, second.kind)
        })
    }

    /// Once is enough, because no repair starts before the replay has ended.
    fn repair_tables(&mut self, tables: &mut TableSet, reason: &str) {
        if !std::mem::replace(&mut self.is_repair_requested, true) {
            self.table_ids.iter().for_each(|&id| repair_table(tables, id, reason));
            if self.table_ids.is_empty() {
                let topic = &self.name;
                tracing::warn!(event = "tail_undecided", topic, reason, "events may be repeated after a crash");
            }
        }
    }
}

pub struct TailReplay {
    bounds: TailBounds,
    topics: Vec<TopicTails>,
    /// Indexes into `topics`, by name.
    topic_indexes: HashMap<String, usize>,
    /// The commit LSNs in the tails that the stream has yet to send, each with indexes into `topics`.
    expected_commits: BTreeMap<Lsn, Vec<usize>>,
    /// Each with an index into `topics` and its partition.
    unfinished_deletes: Vec<(usize, i32, UnfinishedDelete)>,
    keyless_load_ids: BTreeSet<TableId>,
    skipped_record_count: u64,
}

impl TailReplay {
    /// The stream resumes at `start_lsn`.
    pub fn new(tables: &mut TableSet, bounds: TailBounds, tails: Vec<ScannedTail>, start_lsn: Lsn) -> Self {
        let mut replay = Self {
            bounds,
            topics: Vec::new(),
            topic_indexes: HashMap::new(),
            expected_commits: BTreeMap::new(),
            unfinished_deletes: Vec::new(),
            keyless_load_ids: BTreeSet::new(),
            skipped_record_count: 0,
        };
        for tail in &tails {
            replay.topic_indexes.entry(tail.topic.clone()).or_insert_with(|| {
                replay.topics.push(TopicTails { name: tail.topic.clone(), ..TopicTails::default() });
                replay.topics.len() - 1
            });
        }
        for table in tables.registry.get_tables() {
            let indexes = table.record.topics.iter().filter_map(|topic| replay.topic_indexes.get(&topic.name));
            indexes.for_each(|&index| replay.topics[index].table_ids.push(table.id));
        }
        tails.into_iter().for_each(|tail| replay.add_tail(tables, tail, start_lsn));
        for topic in &mut replay.topics {
            topic.records.sort_unstable();
            if topic.has_duplicates() {
                topic.repair_tables(tables, DUPLICATE_RECORD_REASON);
            }
        }
        replay
    }

    fn add_tail(&mut self, tables: &mut TableSet, tail: ScannedTail, start_lsn: Lsn) {
        let topic_index = self.topic_indexes[&tail.topic];
        let topic = &mut self.topics[topic_index];
        if let Some(last_record) = tail.records.iter().map(|record| (record.ordinal, record.kind)).max() {
            topic.last_records.insert(tail.partition, last_record);
            self.keyless_load_ids.extend(topic.table_ids.iter().filter(|&&id| apply_tail(tables, id, &tail)));
        }
        for commit_lsn in tail.records.iter().map(|record| record.ordinal.commit_lsn).filter(|lsn| *lsn >= start_lsn) {
            let topic_indexes = self.expected_commits.entry(commit_lsn).or_default();
            if topic_indexes.last() != Some(&topic_index) {
                topic_indexes.push(topic_index);
            }
        }
        topic.records.extend(tail.records);
        self.unfinished_deletes.extend(tail.unfinished_delete.map(|delete| (topic_index, tail.partition, delete)));
    }

    pub fn get_start_position(&self) -> i64 {
        self.bounds.start_position
    }

    /// A new slot sends none of the tails' changes again, and its LSNs may be those of another history.
    pub fn discard_changes(&mut self, writer: &mut RecordWriter) {
        writer.skip_to_position(self.bounds.reserved_position);
        self.bounds.start_position = writer.get_next_position();
        self.expected_commits.clear();
        self.topics.iter_mut().for_each(|topic| (topic.records, topic.last_records) = Default::default());
    }

    pub fn discard_deleted_topics(&mut self, names: &[String]) {
        for index in names.iter().filter_map(|name| self.topic_indexes.remove(name)) {
            self.unfinished_deletes.retain(|(topic_index, ..)| *topic_index != index);
        }
    }

    /// Call it before each event. Returns true if the stream, at `stream_lsn`, has passed every tail.
    pub fn advance_to_lsn(&mut self, tables: &mut TableSet, writer: &mut RecordWriter, stream_lsn: Lsn) -> bool {
        self.write_missing_tombstones(tables, writer);
        while let Some(entry) = self.expected_commits.first_entry().filter(|entry| *entry.key() < stream_lsn) {
            for index in entry.remove() {
                self.topics[index].repair_tables(tables, UNKNOWN_TRANSACTION_REASON);
            }
        }
        self.expected_commits.is_empty() && !writer.has_queued_events()
    }

    /// The entry stays until the stream has passed it.
    pub fn record_commit(&mut self, commit_lsn: Lsn) {
        self.expected_commits.entry(commit_lsn).and_modify(Vec::clear);
    }

    /// Neither a sweep nor a lookup would write them again, as both take the key for deleted.
    fn write_missing_tombstones(&mut self, tables: &TableSet, writer: &mut RecordWriter) {
        for (topic_index, partition, delete) in std::mem::take(&mut self.unfinished_deletes) {
            let TopicTails { name, table_ids, records, .. } = &mut self.topics[topic_index];
            let mut tables = table_ids.iter().map(|&id| tables.registry.get_table(id));
            let Some((table, index)) = tables
                .find_map(|table| Some((table, table.record.topics.iter().position(|topic| topic.name == *name)?)))
            else {
                continue;
            };
            let RecordStamp { ordinal, kind, position, .. } = delete.stamp.to_tombstone();
            let record = TailRecord { ordinal, kind, position };
            records.insert(records.partition_point(|other| *other < record), record);
            writer.write_missing_tombstone(table, (index, partition), &delete);
        }
    }

    /// Applies to the batch's records from `start_index` on.
    pub fn filter_records(&mut self, tables: &mut TableSet, writer: &mut RecordWriter, start_index: usize) {
        let (batch, router) = writer.borrow_batch_and_router();
        batch.retain_records(start_index, |record| {
            let stamp = RecordStamp::from_headers(record.headers).filter(|stamp| stamp.kind != StampKind::Unstreamed);
            let Some((stamp, &index)) = stamp.zip(self.topic_indexes.get(router.get_topic_name(record.topic))) else {
                return true;
            };
            let topic = &mut self.topics[index];
            if let Some(position) = topic.find_position(&stamp) {
                if position < stamp.position
                    && topic.table_ids.iter().any(|&id| depends_on_position(tables, id, position))
                {
                    topic.repair_tables(tables, INVERTED_POSITION_REASON);
                }
                self.skipped_record_count += 1;
                return false;
            }
            if topic.last_records.get(&record.partition) < Some(&(stamp.ordinal, stamp.kind)) {
                return true;
            }
            topic.repair_tables(tables, ABSENT_RECORD_REASON);
            // No repair would restore an event that belongs to no table.
            topic.table_ids.is_empty()
        });
    }

    /// `now` is in Unix microseconds.
    pub fn finish_replay(self, tables: &mut TableSet, writer: &mut RecordWriter, now: i64) {
        self.keyless_load_ids.iter().for_each(|&id| restart_keyless_load(tables, id));
        writer.skip_to_position(self.bounds.reserved_position.max(now));
        let skipped_record_count = self.skipped_record_count;
        tracing::info!(event = "tails_replayed", skipped_record_count, "skipped the records that were sent already");
    }
}
