//! The input and the result of a matcher.

use std::ops::RangeInclusive;

use crate::model::lsn::Lsn;
use crate::model::takeover::StreamPosition;

/// What identifies a record, whichever program wrote it.
#[derive(Clone, Copy, Debug, Default)]
pub struct RecordFingerprint {
    /// `None` for a null key.
    pub key_hash: Option<u64>,
    pub is_tombstone: bool,
    /// The LSN of its change, if the record has it.
    pub lsn: Option<Lsn>,
    /// Omits the time at which the record was written.
    pub content_hash: u64,
}

/// The newest streamed records of a partition, oldest first.
#[derive(Default)]
pub struct PartitionTail {
    pub records: Vec<RecordFingerprint>,
    /// Older records that are not in `records` may be of the backlog: they have expired, or exceed the memory limit.
    pub is_truncated: bool,
    pub has_older_records: bool,
}

#[derive(Clone, Copy, Default)]
pub struct MatchRules {
    /// The slot's confirmed LSN.
    pub start_lsn: Lsn,
    /// A record in the tail does not show that the backlog's earlier records were written too.
    pub requires_contiguous_match: bool,
}

/// A record that pgsluice would write.
#[derive(Clone, Copy)]
pub struct BacklogRecord {
    pub position: StreamPosition,
    pub fingerprint: RecordFingerprint,
    /// 1 if its content cannot recur or its change inserts a row with a unique key, -1 if that deletes one, or else 0.
    pub row_delta: i8,
}

#[derive(Debug, Default, PartialEq)]
pub struct TailMatch {
    pub sent_ranges: Vec<RangeInclusive<StreamPosition>>,
    pub sent_count: u64,
    /// Debezium may have written records that are not in `sent_ranges`.
    pub may_repeat: bool,
    /// Debezium was stopped while it repeated records after a restart, so a key's latest record may be outdated.
    pub has_interrupted_replay: bool,
    /// The tail has changes of the backlog, but none under the key that pgsluice gives it.
    pub has_other_keys: bool,
}
