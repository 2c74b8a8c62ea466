//! The settings that stay constant for a leader session.

use std::sync::Arc;

use crate::config::Config;
use crate::message::MaskSecrets;
use crate::model::chunk_sizer::MAX_CHUNK_TID_COUNT;
use crate::model::delivery_mode::Epoch;

pub struct SequencerContext {
    pub pipeline: String,
    pub database: String,
    pub config: Arc<Config>,
    pub mask_secrets: MaskSecrets,
    pub server_version: u32,
    pub max_record_bytes: usize,
    pub limits: Limits,
    /// Set if rows are delivered without Kafka transactions.
    pub epoch: Option<Epoch>,
}

/// Bounds on memory and time. Tests lower them to reach the overflow paths.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Per table.
    pub max_streamed_keys: usize,
    pub max_chunk_tid_count: u64,
    /// While a commit is urgent, no chunk joins a Kafka transaction that has this many records.
    pub max_urgent_commit_records: u64,
    /// A keyless load's deferred changes that are kept in memory.
    pub max_deferred_bytes: usize,
    /// The rows that a keyless reload may read before its `t` event.
    pub max_staged_bytes: usize,
    /// The keys of the rows whose reread was skipped.
    pub max_skipped_key_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            // About 8 MB.
            max_streamed_keys: 200_000,
            max_chunk_tid_count: MAX_CHUNK_TID_COUNT,
            max_urgent_commit_records: 1000,
            max_deferred_bytes: 16 << 20,
            max_staged_bytes: 64 << 20,
            max_skipped_key_bytes: 8 << 20,
        }
    }
}
