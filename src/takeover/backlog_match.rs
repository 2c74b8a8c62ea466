//! Feeds each record of the backlog to the matcher of its partition, and sums up the results by topic.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::matching::{BacklogRecord, MatchRules, TailMatcher};
use super::record_inspector::{InspectedRecord, RecordInspector, TopicRole};
use super::slots::LogicalSlot;
use super::tail_reader::TailReader;
use crate::error::Result;
use crate::model::batch::BatchRecord;
use crate::model::takeover::{SentRange, StreamPosition};
use crate::postgres::codec::pgoutput::ChangeKind;
use crate::sequencer::TracedRecord;

/// What the backlog has for one topic.
#[derive(Clone, Default)]
pub struct TopicBacklog {
    pub record_count: u64,
    /// Those that Debezium has written.
    pub sent_count: u64,
    /// Debezium may have written some of the others.
    pub may_repeat: bool,
    /// Debezium was stopped while it repeated records after a restart, so a key's latest record may be outdated.
    pub has_interrupted_replay: bool,
    pub(super) has_other_keys: bool,
    pub(super) sent_ranges: Vec<SentRange>,
}

struct PartitionMatch {
    matcher: TailMatcher,
    record_count: u64,
    last_position: Option<StreamPosition>,
}

pub(super) struct BacklogMatcher<'a, 'b> {
    tail_reader: &'a mut TailReader<'b>,
    inspector: &'a RecordInspector<'a>,
    slot: LogicalSlot,
    /// Since an interrupted takeover, Debezium may have created a new slot, and so have missed changes.
    is_resumed: bool,
    /// By topic and partition. The partition is `None` for the records without a key.
    partitions: BTreeMap<(String, Option<i32>), PartitionMatch>,
}

impl<'a, 'b> BacklogMatcher<'a, 'b> {
    pub fn new(
        tail_reader: &'a mut TailReader<'b>,
        inspector: &'a RecordInspector<'a>,
        slot: LogicalSlot,
        is_resumed: bool,
    ) -> Self {
        Self { tail_reader, inspector, slot, is_resumed, partitions: BTreeMap::new() }
    }

    /// A partition's tail is read when the backlog first has a record for it.
    pub fn add_record(&mut self, trace: &TracedRecord, record: BatchRecord<'_>) -> Result<()> {
        let TracedRecord { ref topic, position, change_kind } = *trace;
        let partition = record.key.map(|_| record.partition);
        let partition_match = match self.partitions.entry((topic.clone(), partition)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let numbers = (0..self.tail_reader.get_partition_count(topic))
                    .filter(|&number| partition.is_none_or(|partition| partition == number));
                let tails = numbers.map(|number| {
                    self.tail_reader.read_tail(
                        (topic, number),
                        partition.is_some(),
                        self.slot.restart_lsn,
                        self.inspector,
                    )
                });
                let rules = MatchRules {
                    start_lsn: self.slot.confirmed_lsn,
                    // An application may use an event's id again.
                    requires_contiguous_match: self.is_resumed
                        || self.inspector.get_format(topic).role == TopicRole::Outbox,
                };
                let matcher = TailMatcher::new(&tails.collect::<Result<Vec<_>>>()?, rules);
                entry.insert(PartitionMatch { matcher, record_count: 0, last_position: None })
            }
        };
        let InspectedRecord { fingerprint, identifies_transaction, .. } =
            self.inspector.inspect_record(topic, record.key, record.value, record.headers)?;
        // A tombstone belongs to the same event as its delete.
        let event_position = Some(StreamPosition { record_number: 0, ..position });
        let is_new_event = std::mem::replace(&mut partition_match.last_position, event_position) != event_position;
        let row_delta = match change_kind.filter(|_| is_new_event && record.key.is_some()) {
            _ if identifies_transaction => 1,
            Some(ChangeKind::Insert) => 1,
            Some(ChangeKind::Delete) => -1,
            Some(ChangeKind::Update) | None => 0,
        };
        partition_match.record_count += 1;
        partition_match.matcher.add_record(BacklogRecord { position, fingerprint, row_delta });
        Ok(())
    }

    pub fn sum_up_topics(&self) -> BTreeMap<String, TopicBacklog> {
        let mut topics = BTreeMap::<_, TopicBacklog>::new();
        for (&(ref topic, partition), PartitionMatch { matcher, record_count, .. }) in &self.partitions {
            let (backlog, tail_match) = (topics.entry(topic.clone()).or_default(), matcher.get_match());
            backlog.record_count += record_count;
            backlog.sent_count += tail_match.sent_count;
            backlog.may_repeat |= tail_match.may_repeat;
            backlog.has_interrupted_replay |= tail_match.has_interrupted_replay;
            backlog.has_other_keys |= tail_match.has_other_keys;
            let ranges = tail_match.sent_ranges.iter();
            backlog.sent_ranges.extend(ranges.map(|range| SentRange {
                partition,
                first: *range.start(),
                last: *range.end(),
            }));
        }
        topics
    }
}

impl TopicBacklog {
    /// Has the records from `position` on sent again. The sweep or the `t` event of a TRUNCATE deletes all of
    /// Debezium's rows, even those that it wrote after the TRUNCATE.
    pub(super) fn resend_from(&mut self, position: StreamPosition) {
        self.may_repeat |= self.sent_ranges.iter().any(|range| range.last >= position);
        let last_position =
            StreamPosition { event_number: position.event_number - 1, record_number: u32::MAX, ..position };
        self.sent_ranges.retain(|range| range.first < position);
        self.sent_ranges.iter_mut().for_each(|range| range.last = range.last.min(last_position));
    }
}
