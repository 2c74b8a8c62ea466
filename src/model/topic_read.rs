//! Requests to read a table's topics back: sweeps, and lookups of a key's latest record.

use std::fmt;

use super::row::TableName;
use super::table_record::TopicRecord;

#[derive(Clone, Debug)]
pub struct SweepRequest {
    pub pipeline: String,
    pub table: TableName,
    pub topics: Vec<TopicRecord>,
    /// A key whose latest record is a row below this `source.position` is surplus.
    pub cutoff_position: i64,
    /// Whether the records below `cutoff_position` are deleted from the topics afterwards.
    pub is_purge: bool,
    /// No tombstone follows a delete event, so a key's latest value need not be a row.
    pub omits_tombstones: bool,
}

/// A key that is live in the topic, although the table has no such row.
pub struct SurplusKey {
    pub bytes: Vec<u8>,
    /// Each key column's name and text, for the delete's `before`.
    pub column_values: Vec<(String, Option<String>)>,
}

/// The part of a table's topics in which a record replaces the earlier ones of its key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyScope {
    /// An index into the table's topics.
    pub topic_index: usize,
    /// Set with `partition_by`, under which several partitions can have the key.
    pub partition: Option<i32>,
}

impl KeyScope {
    /// Different for each scope.
    #[inline]
    pub fn to_hash_seed(self) -> u64 {
        self.partition.map_or(0, |partition| partition as u64 + 1) << 32 | self.topic_index as u64
    }
}

/// An encoded key, after its scope.
pub type TopicKey = (KeyScope, Vec<u8>);

pub struct LookupRequest {
    pub table: TableName,
    pub topics: Vec<TopicRecord>,
    /// Distinct, and in stream order.
    pub keys: Vec<TopicKey>,
    /// If false, only the records' positions are needed.
    pub needs_values: bool,
    /// The sequencer's index of the table.
    pub table_id: usize,
    /// Keys that need no lookup, because a buffered frame writes them before another needs them.
    pub written_keys: Vec<TopicKey>,
    /// The number of the last frame that may use the result.
    pub last_frame: u64,
}

/// Omits the keys, so that no log line can carry them.
impl fmt::Debug for LookupRequest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} records of {}", self.keys.len(), self.table)
    }
}
