//! A watermark: one boundary between source transactions, as a position and as an offset in each partition.

use std::sync::Arc;

use super::lsn::Lsn;
use super::partition_offset::PartitionOffset;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Watermark {
    /// The records at or below it are committed, and every later record is above it.
    pub position: i64,
    /// It includes exactly the transactions that end at or before this LSN.
    pub lsn: Lsn,
    /// The server's time, in Unix microseconds, up to which it includes all commits.
    pub commit_micros: i64,
    /// Sorted. Their records up to `position` may differ from their tables at `lsn`.
    pub incomplete_topics: Vec<Arc<str>>,
    pub offsets: Vec<PartitionOffset>,
    /// If false, `offsets` has only those that differ from the previous watermark's.
    pub has_all_offsets: bool,
}

impl Watermark {
    /// The same boundary, at which no partition has moved.
    pub fn to_repetition(&self) -> Self {
        Self { incomplete_topics: self.incomplete_topics.clone(), offsets: Vec::new(), has_all_offsets: false, ..*self }
    }
}
