//! What a comparison needs from the pipeline, whether that is this process or another.

use std::sync::Arc;

use super::key_hash::KeyHash;
use crate::error::{Error, Result};
use crate::model::definition::TableDefinition;
use crate::model::lsn::Lsn;
use crate::model::snapshot::Snapshot;
use crate::model::table_record::TopicRecord;

/// A comparison of more rows or offsets calls [`ComparisonHost::reserve_memory`].
pub(super) const LARGE_ENTRY_COUNT: u64 = 100_000;

/// An error ends the comparison.
pub trait ComparisonHost {
    /// Includes each transaction that is in the topics and that a new snapshot may not see. It is called once, after
    /// the cutoff offsets were read.
    fn list_invisible_xids(&mut self) -> Result<Vec<u32>>;

    /// Returns the definition to read the next chunk with, whose columns must start with the request's. `failure` is
    /// the transient error of a read that is about to be retried, so the host must delay or return it.
    fn get_definition(&mut self, failure: Option<Error>) -> Result<Arc<TableDefinition>>;

    /// Returns the table's current topics, once they have every transaction that is visible in `snapshot`. All of those
    /// end by `insert_lsn`. It is called at most once, and need not be if there is no difference.
    fn wait_for_stream(&mut self, snapshot: &Snapshot, insert_lsn: Lsn) -> Result<Vec<TopicRecord>>;

    /// For a writer that cannot be waited for: whether `key` may have had a change that the scanned topics lack. It is
    /// called only after both scans.
    fn is_key_unsent(&mut self, _key: KeyHash) -> Result<bool> {
        Ok(false)
    }

    /// Blocks until the comparison may use all its memory. It is called at most once.
    fn reserve_memory(&mut self) -> Result<()> {
        Ok(())
    }
}
