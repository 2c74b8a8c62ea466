//! What the state records about a takeover: the slot that it replaced, and the records that Debezium had already
//! written for changes after that slot's confirmed LSN.

use std::collections::HashMap;

use super::batch::BatchRecord;
use super::lsn::Lsn;
use crate::error::{Error, ErrorCode, Result};

/// By topic, each partition's end offset when it was taken over.
pub type TakeoverOffsets = HashMap<String, Vec<i64>>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Takeover {
    /// Debezium's slot.
    pub slot_name: String,
    /// False until the tables are stored. Until then `run` must not start.
    pub is_finished: bool,
    /// The latest commit LSN of any [`SentRange`]. Cleared when the stream has passed it or the slot is replaced, after
    /// which the ranges do not apply.
    pub last_sent_lsn: Option<Lsn>,
}

impl Takeover {
    pub fn require_finished(&self) -> Result<()> {
        if self.is_finished {
            return Ok(());
        }
        let cause = format!("the takeover of the slot {} was interrupted", self.slot_name);
        let mend = format!("stop `pgsluice run`, and repeat `pgsluice takeover --slot {}`", self.slot_name);
        Err(Error::new(ErrorCode::TakeoverUnfinished, cause, mend))
    }
}

/// Identifies a record by its cause in the stream. It is the same in every session, wherever that session resumes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamPosition {
    /// For a logical message outside a transaction, the last byte of that message.
    pub commit_lsn: Lsn,
    /// Counts the changes, TRUNCATEs, logical messages and the commit of the transaction, from 1. Its begin has 0.
    pub event_number: u64,
    /// Counts that event's records in the same topic, from 0.
    pub record_number: u32,
}

/// Debezium has written the records at these positions.
#[derive(Clone, Debug, PartialEq)]
pub struct SentRange {
    /// `None` for the records without a key, which Debezium's producer assigns to any partition.
    pub partition: Option<i32>,
    pub first: StreamPosition,
    pub last: StreamPosition,
}

impl SentRange {
    /// `record` must be of the range's topic.
    pub fn has_record(&self, record: BatchRecord<'_>, position: StreamPosition) -> bool {
        self.partition == record.key.map(|_| record.partition) && (self.first..=self.last).contains(&position)
    }
}
