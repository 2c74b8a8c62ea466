//! The checkpoint: the pipeline's position in the stream of one database. It commits with the rows that it covers.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::error::Error;
use crate::model::lsn::Lsn;
use crate::model::message_options::MessageOptions;
use crate::model::row::TableName;
use crate::model::rules_version::RulesVersion;
use crate::model::tail::TailBounds;
use crate::model::takeover::Takeover;

/// The version of every record in the state topic.
pub const FORMAT_VERSION: u32 = 1;
const MAX_REJECTED_REQUESTS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Checkpoint {
    pub format_version: u32,
    pub database: DatabaseIdentity,
    /// The database from which the last cutover moved the pipeline.
    pub previous_database: Option<DatabaseIdentity>,
    pub timeline: u32,
    pub publication: String,
    /// Every transaction that ends at or before this LSN is in Kafka. `None` until the slot exists.
    pub lsn: Option<Lsn>,
    pub partial_transaction: Option<PartialTransaction>,
    /// The `source.position` of the next record.
    pub next_position: i64,
    pub registry_fingerprint: Option<RegistryFingerprint>,
    /// Control requests below this offset have been applied to the state.
    pub applied_offset: i64,
    /// Control requests below this offset are complete, and their rows are readable.
    pub completed_offset: i64,
    /// Every table awaits a requested load, so an unreadable slot may be replaced without losing data.
    pub is_reloading_all: bool,
    /// The slot is dropped when its connection ends.
    pub has_temporary_slot: bool,
    /// Before PostgreSQL 16, pgoutput can cache an outdated publication, so the stream must reconnect at this LSN.
    pub reconnect_lsn: Option<Lsn>,
    /// The server's time, in Unix microseconds, up to which all commits are in Kafka.
    pub complete_to_micros: i64,
    /// Kafka's id of the outbox topic.
    pub outbox_topic_id: Option<String>,
    pub slot_claim: Option<SlotClaim>,
    /// `--adopt-slot` was given, so the pipeline owns a topic if a pipeline of this name wrote all its records.
    pub is_adopted: bool,
    /// The offsets of the latest rejected requests, which `completed_offset` passes without completing them. When
    /// the list is full, a request before its first entry may also have been rejected.
    pub rejected_offsets: Vec<i64>,
    pub stream_tail: Option<StreamTail>,
    /// The outbox topic was deleted or recreated, and no `resync --outbox` has acknowledged that.
    pub is_outbox_lost: bool,
    /// The encoding of the topics that belong to no table. None for the default, which is Avro.
    pub event_encoding: Option<Arc<MessageOptions>>,
    /// Configured partitioned tables that were published as their partitions, and are no longer published.
    pub unpublished_roots: Vec<TableName>,
    pub rules_version: Option<RulesVersion>,
    /// Set while `partial_transaction` is, if transaction records are sent.
    pub transaction_counts: Option<TransactionCounts>,
    /// Paused tables that have no record yet, and so no progress to store the pause in.
    pub paused_new_tables: Vec<TableName>,
    pub takeover: Option<Takeover>,
    /// The `primary_slot_name` of the standby that the session streams from. None on a primary.
    pub standby_name: Option<String>,
    /// Set if the topics may have records that this checkpoint does not cover.
    pub tail_bounds: Option<TailBounds>,
}

/// How the stream ended at the checkpoint's LSN. A restored server would decode something else there.
#[derive(Clone, Debug, PartialEq)]
pub struct StreamTail {
    /// In Unix microseconds.
    pub server_started_at: i64,
    pub last_commit: Option<SourceCommit>,
    /// The stream had no commit from here to the checkpoint's LSN.
    pub idle_from_lsn: Lsn,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SourceCommit {
    pub lsn: Lsn,
    /// In Unix microseconds.
    pub time: i64,
}

/// An owned slot that the checkpoint's `database` and `lsn` do not describe: one that is about to be created, or the
/// one in the database that a cutover moved from.
#[derive(Clone, Debug, PartialEq)]
pub struct SlotClaim {
    pub database: DatabaseIdentity,
    /// The slot has confirmed no later LSN.
    pub lsn: Lsn,
}

impl Checkpoint {
    pub fn reject_request(&mut self, offset: i64) {
        if self.rejected_offsets.len() >= MAX_REJECTED_REQUESTS {
            self.rejected_offsets.remove(0);
        }
        self.rejected_offsets.push(offset);
    }

    pub fn has_moved_from(&self, database: &DatabaseIdentity) -> bool {
        !self.database.is_same_as(database)
            && self.previous_database.as_ref().is_some_and(|previous| previous.is_same_as(database))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DatabaseIdentity {
    /// The cluster's identifier, which its physical replicas share.
    pub system_identifier: i64,
    pub oid: u32,
    pub name: String,
}

impl DatabaseIdentity {
    /// Ignores the name, which a rename changes.
    pub fn is_same_as(&self, other: &Self) -> bool {
        (self.system_identifier, self.oid) == (other.system_identifier, other.oid)
    }
}

/// The part of a very large transaction that is already in Kafka.
#[derive(Clone, Debug, PartialEq)]
pub struct PartialTransaction {
    pub commit_lsn: Lsn,
    /// Counted per table OID, because a transaction that overlaps ALTER PUBLICATION can decode with other tables when
    /// it is streamed again.
    pub change_counts: BTreeMap<u32, u64>,
    /// Logical decoding messages, with any prefix.
    pub message_count: u64,
}

/// The events of a transaction whose BEGIN record is in Kafka, and whose END record is not.
#[derive(Clone, Debug, PartialEq)]
pub struct TransactionCounts {
    pub commit_lsn: Lsn,
    /// Each table's `schema.table` and its number of events, in the order of their first events.
    pub event_counts: Vec<(String, u64)>,
}

/// Identifies the registry that assigned the schema ids in the topics: it must return this schema for `schema_id`.
#[derive(Clone, Debug, PartialEq)]
pub struct RegistryFingerprint {
    pub is_embedded: bool,
    pub schema_id: u32,
    pub schema_hash: String,
}

/// Why the pipeline is blocked. It is written outside any transaction, and any later checkpoint clears it.
#[derive(Clone, Debug, PartialEq)]
pub struct BlockedRecord {
    pub error: Error,
    /// The database of the process that is blocked, which may not be the checkpoint's.
    pub database: DatabaseIdentity,
    /// The attempt that failed had seen the control requests below this offset.
    pub control_end_offset: i64,
}
