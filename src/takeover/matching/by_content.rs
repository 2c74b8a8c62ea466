//! Matches records that have no LSN: it finds the prefix of the backlog with which the partition ends.
//!
//! An equal tail alone proves nothing, because the application may have repeated its statements. But a sequence that
//! inserts a unique key more or less often than it deletes it cannot occur twice in a row. So a prefix counts as sent
//! only if its matching records are such a sequence.

use std::collections::VecDeque;

use super::records::{BacklogRecord, PartitionTail, RecordFingerprint, TailMatch};
use crate::model::takeover::StreamPosition;

/// How many records before the end of a prefix must equal the tail.
const COMPARED_RECORD_COUNT: usize = 256;

pub struct ContentMatcher {
    /// Empty if the records are spread over several partitions, whose order is unknown.
    tail: Vec<RecordFingerprint>,
    /// The latest backlog records.
    window: VecDeque<BacklogRecord>,
    record_count: u64,
    sent_count: u64,
    last_sent_position: Option<StreamPosition>,
    /// The tail cannot show what was written.
    is_tail_unusable: bool,
    /// A backlog record after the sent prefix may be the newest record of the tail.
    has_later_candidate: bool,
}

impl ContentMatcher {
    pub fn new(tails: &[PartitionTail]) -> Self {
        let (tail, is_tail_unusable) = match tails {
            [PartitionTail { records, is_truncated, .. }] => {
                let start = records.len().saturating_sub(COMPARED_RECORD_COUNT);
                (records[start..].to_vec(), records.is_empty() && *is_truncated)
            }
            _ => (Vec::new(), tails.iter().any(|tail| tail.is_truncated || !tail.records.is_empty())),
        };
        Self {
            tail,
            window: VecDeque::new(),
            record_count: 0,
            sent_count: 0,
            last_sent_position: None,
            is_tail_unusable,
            has_later_candidate: false,
        }
    }

    pub fn add_record(&mut self, record: BacklogRecord) {
        self.record_count += 1;
        let Some(newest) = self.tail.last() else { return };
        if self.window.len() == COMPARED_RECORD_COUNT {
            self.window.pop_front();
        }
        self.window.push_back(record);
        if !has_same_key(newest, &record.fingerprint) {
            return;
        }
        let pairs = || self.window.iter().rev().zip(self.tail.iter().rev());
        let is_equal = self.window.len() <= self.tail.len()
            && pairs().all(|(BacklogRecord { fingerprint, .. }, written)| {
                has_same_key(fingerprint, written) && fingerprint.content_hash == written.content_hash
            });
        // The weighted sum is zero if every key is inserted as often as it is deleted.
        let new_records = pairs().take((self.record_count - self.sent_count) as usize).map(|(record, _)| record);
        let weights = new_records.map(|record| {
            (record.fingerprint.key_hash.unwrap_or_default() | 1).wrapping_mul(i64::from(record.row_delta) as u64)
        });
        if is_equal && weights.fold(0, u64::wrapping_add) != 0 {
            (self.sent_count, self.last_sent_position) = (self.record_count, Some(record.position));
            self.has_later_candidate = false;
        } else {
            // Unequal content may only be a value that Debezium encodes differently, such as an unchanged TOAST value.
            self.has_later_candidate |= is_equal || self.sent_count == 0;
        }
    }

    pub fn get_match(&self) -> TailMatch {
        TailMatch {
            sent_ranges: Vec::from_iter(self.last_sent_position.map(|last| StreamPosition::default()..=last)),
            sent_count: self.sent_count,
            may_repeat: self.is_tail_unusable || self.has_later_candidate,
            ..TailMatch::default()
        }
    }
}

fn has_same_key(left: &RecordFingerprint, right: &RecordFingerprint) -> bool {
    (left.key_hash, left.is_tombstone) == (right.key_hash, right.is_tombstone)
}
