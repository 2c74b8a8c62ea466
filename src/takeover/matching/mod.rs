//! Decides which records of the slot's backlog Debezium has already written, from the tails of its partitions.
//!
//! A matcher gets the records that pgsluice would write to one partition, in stream order. When in doubt it reports a
//! record as not sent, and says that repeats are possible. It does no I/O.

mod by_content;
mod by_lsn;
mod records;
#[cfg(test)]
mod tests;

use by_content::ContentMatcher;
use by_lsn::LsnMatcher;
pub use records::{BacklogRecord, MatchRules, PartitionTail, RecordFingerprint, TailMatch};

pub enum TailMatcher {
    ByLsn(Box<LsnMatcher>),
    ByContent(ContentMatcher),
}

impl TailMatcher {
    /// `tails` has one partition, or for records without a key, every partition of the topic.
    pub fn new(tails: &[PartitionTail], rules: MatchRules) -> Self {
        if tails.iter().flat_map(|tail| &tail.records).any(|record| record.lsn.is_some()) {
            Self::ByLsn(Box::new(LsnMatcher::new(tails, rules)))
        } else {
            Self::ByContent(ContentMatcher::new(tails))
        }
    }

    pub fn add_record(&mut self, record: BacklogRecord) {
        match self {
            Self::ByLsn(matcher) => matcher.add_record(record),
            Self::ByContent(matcher) => matcher.add_record(record),
        }
    }

    pub fn get_match(&self) -> TailMatch {
        match self {
            Self::ByLsn(matcher) => matcher.get_match(),
            Self::ByContent(matcher) => matcher.get_match(),
        }
    }
}
