//! How far the brokers have acknowledged a partition.

use std::sync::Arc;

#[derive(Clone, Debug, PartialEq)]
pub struct PartitionOffset {
    pub topic: Arc<str>,
    pub partition: i32,
    /// The offset after the last acknowledged record. A transaction's commit marker is not counted.
    pub next_offset: i64,
}
