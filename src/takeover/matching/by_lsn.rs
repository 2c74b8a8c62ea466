//! Matches records that have the LSN of their change.
//!
//! LSNs do not follow commit order, so they are only compared for equality. The rows of a COPY and the records of a key
//! change share an LSN, and are told apart by key and by count. A tombstone takes the LSN of the record before it.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use super::records::{BacklogRecord, MatchRules, PartitionTail, RecordFingerprint, TailMatch};
use crate::model::lsn::Lsn;
use crate::model::takeover::StreamPosition;

/// Bounds the state record of a topic.
const MAX_RANGE_COUNT: usize = 1000;

#[derive(Default)]
pub struct LsnMatcher {
    hasher: RandomState,
    rules: MatchRules,
    /// The records are spread over several partitions, so those that were written need not be a prefix of the backlog.
    can_have_gaps: bool,
    /// By identity, the number of the tail's records that no backlog record has matched yet, and their LSN.
    unmatched_records: HashMap<u64, (u32, Option<Lsn>)>,
    /// For each LSN of the tail, whether the backlog has it too.
    shared_lsns: HashMap<Lsn, bool>,
    is_tail_truncated: bool,
    /// Set if older records precede the tail.
    oldest_identity: Option<u64>,
    newest_identity: Option<u64>,
    newest_position: Option<StreamPosition>,
    /// The LSN of the last backlog record that had one. Initially that of the tail.
    previous_lsn: Lsn,
    is_previous_sent: bool,
    has_keys: bool,
    record_count: u64,
    result: TailMatch,
}

impl LsnMatcher {
    pub fn new(tails: &[PartitionTail], rules: MatchRules) -> Self {
        let is_tail_truncated = tails.iter().any(|tail| tail.is_truncated);
        let mut matcher = Self { rules, can_have_gaps: tails.len() > 1, is_tail_truncated, ..Self::default() };
        tails.iter().for_each(|tail| matcher.add_tail(tail));
        matcher
    }

    /// A restarted Debezium writes records again, so an LSN that recurs after another one does not add to its count.
    fn add_tail(&mut self, tail: &PartitionTail) {
        let (mut partition_counts, mut run_counts) = (HashMap::<_, u32>::new(), HashMap::new());
        for record in &tail.records {
            if record.lsn.is_some_and(|lsn| lsn != self.previous_lsn) {
                run_counts = HashMap::new();
            }
            let identity = self.identify_record(record);
            let run_count = *run_counts.entry(identity).and_modify(|count| *count += 1).or_insert(1);
            let count = partition_counts.entry((identity, record.lsn)).or_default();
            *count = (*count).max(run_count);
            self.shared_lsns.extend(record.lsn.map(|lsn| (lsn, false)));
            self.oldest_identity = self.oldest_identity.or(tail.has_older_records.then_some(identity));
            self.newest_identity = Some(identity);
        }
        for ((identity, lsn), count) in partition_counts {
            self.unmatched_records.entry(identity).or_insert((0, lsn)).0 += count;
        }
    }

    /// Call it for the records in their order.
    fn identify_record(&mut self, record: &RecordFingerprint) -> u64 {
        self.previous_lsn = record.lsn.unwrap_or(self.previous_lsn);
        // Only their content tells the keyless rows of a COPY apart. And a flat snapshot record may have no marker, but
        // has the slot's first LSN, which the first change can have too.
        let needs_content = record.key_hash.is_none() || record.lsn == Some(self.rules.start_lsn);
        let lsn = (record.lsn.is_some() || !self.can_have_gaps).then_some(self.previous_lsn);
        let content_hash = needs_content.then_some(record.content_hash);
        self.hasher.hash_one((lsn, record.key_hash, record.is_tombstone, content_hash))
    }

    pub fn add_record(&mut self, BacklogRecord { position, fingerprint, .. }: BacklogRecord) {
        let identity = self.identify_record(&fingerprint);
        (self.record_count, self.has_keys) = (self.record_count + 1, fingerprint.key_hash.is_some());
        if let Some(lsn) = fingerprint.lsn.filter(|&lsn| lsn != self.rules.start_lsn) {
            self.shared_lsns.entry(lsn).and_modify(|is_shared| *is_shared = true);
        }
        let was_previous_sent = std::mem::take(&mut self.is_previous_sent);
        let Some((count, _)) = self.unmatched_records.get_mut(&identity).filter(|(count, _)| *count > 0) else {
            return;
        };
        (*count, self.is_previous_sent) = (*count - 1, true);
        if self.newest_identity == Some(identity) {
            self.newest_position = Some(position);
        }
        let TailMatch { sent_ranges, sent_count, may_repeat, .. } = &mut self.result;
        if !self.can_have_gaps {
            let is_contiguous = *sent_count + 1 == self.record_count || self.oldest_identity == Some(identity);
            *may_repeat = self.rules.requires_contiguous_match && !is_contiguous;
            // Compaction or the tail's limit may hide earlier records. Sending one of them now would reorder its key.
            if !*may_repeat {
                sent_ranges.clear();
                sent_ranges.push(StreamPosition::default()..=position);
                *sent_count = self.record_count;
            }
        } else if let Some(range) = sent_ranges.last_mut().filter(|_| was_previous_sent) {
            (*range, *sent_count) = (*range.start()..=position, *sent_count + 1);
        } else if sent_ranges.len() < MAX_RANGE_COUNT {
            sent_ranges.push(position..=position);
            *sent_count += 1;
        } else {
            (*may_repeat, self.is_previous_sent) = (true, false);
        }
    }

    pub fn get_match(&self) -> TailMatch {
        let TailMatch { ref sent_ranges, sent_count, may_repeat, .. } = self.result;
        let last_position = sent_ranges.last().map(|range| *range.end());
        // Debezium has written a change of the backlog as another record than pgsluice would.
        let has_conflict = (self.unmatched_records.values())
            .any(|(count, lsn)| *count > 0 && lsn.is_some_and(|lsn| self.shared_lsns[&lsn]));
        let is_undecided =
            (has_conflict && !self.has_keys) || (self.is_tail_truncated && (self.can_have_gaps || sent_count == 0));
        TailMatch {
            sent_ranges: sent_ranges.clone(),
            sent_count,
            may_repeat: may_repeat || (is_undecided && sent_count < self.record_count),
            has_interrupted_replay: self.has_keys
                && self.newest_position.is_some_and(|position| Some(position) < last_position),
            has_other_keys: has_conflict && self.has_keys && sent_count == 0 && !may_repeat,
        }
    }
}
