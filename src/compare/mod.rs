//! Compares a table with its topics, for `verify`, a repair and a sweep, in bounded memory and with one read of each.
//!
//! Both sides are reduced to fixed-size entries of a key hash, a row digest and a location. `sorter` orders the entries
//! by key hash, on disk if they exceed its memory, and `join` decides from one key's entries whether it differs. A
//! partition's *cutoff offset* is its end when the comparison starts. A record at or after it is *recent*: the stream
//! wrote it while the table was being read.
//!
//! Nothing is durable, so after a crash a comparison starts again. Every call blocks, and needs a thread of its own.

mod allocator;
mod comparer;
mod entry;
mod expected_rows;
mod host;
pub mod join;
mod key_deleter;
mod key_filter;
mod key_hash;
mod progress;
mod record_scan;
mod repair_set;
mod scan_cursor;
mod sorter;
mod spill_file;
mod sweep;
mod table_scan;
#[cfg(test)]
mod tests;
mod topic_settings;
mod topic_value;

pub use comparer::{ComparisonMode, ComparisonSummary, TableComparer};
pub use entry::{ComparisonEntry, RecordState};
pub use expected_rows::ExpectedRows;
pub use host::ComparisonHost;
pub use key_deleter::{SweepStep, TopicPartition};
pub use key_hash::{KeyHash, KeyNamespace, hash_key};
pub use progress::ComparisonProgress;
pub use record_scan::{TopicScanner, list_partitions};
pub use repair_set::{RepairSet, SurplusRecords};
pub use scan_cursor::UnreadRange;
pub use sorter::{SortedEntries, SpillEntry, SpillSorter};
pub use spill_file::SpillSettings;
pub use sweep::sweep_topics;
pub use table_scan::{ScanOptions, ScanSnapshot, TableScanner, is_lock_timeout};
pub use topic_value::TopicValue;
