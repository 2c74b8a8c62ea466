//! The values of the `checkpoint` and `blocked` records.

use std::collections::BTreeMap;

use super::common::{DatabaseIdentityV1, ErrorV1, TableNameV1};
use super::convert::{TextV1, declare_stored_struct};
use super::message_options::MessageOptionsV1;
use super::takeover::TakeoverV1;
use crate::model::checkpoint::{
    BlockedRecord, Checkpoint, PartialTransaction, RegistryFingerprint, SlotClaim, SourceCommit, StreamTail,
    TransactionCounts,
};
use crate::model::lsn::Lsn;
use crate::model::rules_version::RulesVersion;
use crate::model::tail::TailBounds;

declare_stored_struct!(CheckpointV1 for Checkpoint {
    format: u32 = format_version,
    database: DatabaseIdentityV1 = database,
    moved_from: Option<DatabaseIdentityV1> = previous_database,
    timeline: u32 = timeline,
    publication: String = publication,
    lsn: Option<TextV1<Lsn>> = lsn,
    partial: Option<PartialTransactionV1> = partial_transaction,
    position: i64 = next_position,
    registry: Option<RegistryFingerprintV1> = registry_fingerprint,
    applied: i64 = applied_offset,
    answered: i64 = completed_offset,
    reloading_all: bool = is_reloading_all,
    temporary: bool = has_temporary_slot,
    reconnect_at: Option<TextV1<Lsn>> = reconnect_lsn,
    complete_to: i64 = complete_to_micros,
    #[serde(skip_serializing_if = "Option::is_none")]
    outbox_topic_id: Option<String> = outbox_topic_id,
    #[serde(skip_serializing_if = "Option::is_none")]
    slot_claim: Option<SlotClaimV1> = slot_claim,
    #[serde(default)]
    adopted: bool = is_adopted,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    rejected: Vec<i64> = rejected_offsets,
    #[serde(skip_serializing_if = "Option::is_none")]
    tail: Option<StreamTailV1> = stream_tail,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_outbox_lost: bool = is_outbox_lost,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    unpublished_roots: Vec<TableNameV1> = unpublished_roots,
    #[serde(skip_serializing_if = "Option::is_none")]
    rules: Option<RulesVersionV1> = rules_version,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    paused_new_tables: Vec<TableNameV1> = paused_new_tables,
    #[serde(skip_serializing_if = "Option::is_none")]
    takeover: Option<TakeoverV1> = takeover,
    #[serde(skip_serializing_if = "Option::is_none")]
    transaction: Option<TransactionCountsV1> = transaction_counts,
    #[serde(skip_serializing_if = "Option::is_none")]
    event_encoding: Option<MessageOptionsV1> = event_encoding,
    #[serde(skip_serializing_if = "Option::is_none")]
    standby: Option<String> = standby_name,
    #[serde(skip_serializing_if = "Option::is_none")]
    tail_bounds: Option<TailBoundsV1> = tail_bounds,
});

declare_stored_struct!(TailBoundsV1 for TailBounds {
    start_position: i64 = start_position,
    reserved_position: i64 = reserved_position,
    former_ranges: Vec<(i64, i64)> = former_ranges,
});

declare_stored_struct!(TransactionCountsV1 for TransactionCounts {
    commit_lsn: TextV1<Lsn> = commit_lsn,
    events: Vec<(String, u64)> = event_counts,
});

declare_stored_struct!(PartialTransactionV1 for PartialTransaction {
    commit_lsn: TextV1<Lsn> = commit_lsn,
    changes: BTreeMap<u32, u64> = change_counts,
    #[serde(default)]
    messages: u64 = message_count,
});

declare_stored_struct!(RegistryFingerprintV1 for RegistryFingerprint {
    embedded: bool = is_embedded,
    id: u32 = schema_id,
    fingerprint: String = schema_hash,
});

declare_stored_struct!(SlotClaimV1 for SlotClaim {
    database: DatabaseIdentityV1 = database,
    lsn: TextV1<Lsn> = lsn,
});

declare_stored_struct!(StreamTailV1 for StreamTail {
    server_started_at: i64 = server_started_at,
    last_commit: Option<SourceCommitV1> = last_commit,
    idle_from: TextV1<Lsn> = idle_from_lsn,
});

declare_stored_struct!(SourceCommitV1 for SourceCommit {
    lsn: TextV1<Lsn> = lsn,
    time: i64 = time,
});

declare_stored_struct!(RulesVersionV1 for RulesVersion {
    hash: u64 = hash,
    start_offset: i64 = start_offset,
    previous_start_offset: i64 = previous_start_offset,
});

declare_stored_struct!(BlockedRecordV1 for BlockedRecord {
    error: ErrorV1 = error,
    database: DatabaseIdentityV1 = database,
    seen: i64 = control_end_offset,
});
