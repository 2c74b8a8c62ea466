//! Decodes frames into events, and tracks the stream's position and its open transaction.
//!
//! The LSN advances only between transactions, so a checkpoint inside one resumes at its start and skips what the
//! [`PartialTransaction`] counts.

use super::relation_cache::{CachedRelation, RelationCache};
use crate::error::Result;
use crate::message::{EventCause, EventSource};
use crate::model::checkpoint::{Checkpoint, PartialTransaction, SourceCommit};
use crate::model::lsn::Lsn;
use crate::model::relation::Relation;
use crate::postgres::codec::frame::{Frame, FrameFragment, take_frame};
use crate::postgres::codec::pgoutput::{LogicalMessage, PgoutputMessage, RowChange, parse_message};

#[derive(Clone, Copy, Default)]
pub struct SourceTransaction {
    pub commit_lsn: Lsn,
    /// As in the WAL, where a client may have set it.
    pub commit_time: i64,
    pub xid: u32,
}

/// Times are the server's, in Unix microseconds.
pub enum StreamEvent<'a> {
    /// The caller accepts it with `begin_transaction`, or leaves it for later.
    Begin {
        transaction: SourceTransaction,
        sent_at: i64,
        /// Where its first change is.
        lsn: Lsn,
    },
    /// `commit_time` is None if a client has set it.
    Commit {
        commit_time: Option<i64>,
    },
    Relation(Relation),
    Change {
        change: RowChange<'a>,
        lsn: Lsn,
    },
    Truncate {
        relation_oids: Vec<u32>,
        lsn: Lsn,
    },
    Message {
        message: LogicalMessage<'a>,
        sent_at: i64,
    },
    Fragment(FrameFragment<'a>),
    PublicationMissing,
    /// The frame concerns only the decoder.
    Handled,
}

#[derive(Default)]
pub struct StreamDecoder {
    /// Every transaction that ends at or before this has been processed.
    lsn: Lsn,
    /// The open transaction, or else the last one.
    transaction: SourceTransaction,
    is_in_transaction: bool,
    source: EventSource,
    /// The open transaction's replication origin. Empty if it has none.
    origin: String,
    /// The open transaction's logical messages that were processed.
    message_count: u64,
    /// What the last checkpoint covers of a transaction that was open then.
    partial_transaction: Option<PartialTransaction>,
    frame_number: u64,
    /// How long after its commit the server sent the latest transaction. None if its commit time is not the server's.
    send_delay_micros: Option<i64>,
    /// The last known `send_delay_micros` before that transaction.
    previous_send_delay_micros: i64,
    is_reply_requested: bool,
}

impl StreamDecoder {
    pub fn new(checkpoint: &Checkpoint) -> Self {
        let partial_transaction = checkpoint.partial_transaction.clone();
        Self { lsn: checkpoint.lsn.unwrap_or_default(), partial_transaction, ..Self::default() }
    }

    /// A new slot starts at `lsn`.
    pub fn set_start_lsn(&mut self, lsn: Lsn) {
        (self.lsn, self.partial_transaction) = (lsn, None);
    }

    /// Takes the first frame off `frames`. A frame whose event can fail leaves the decoder unchanged.
    #[inline]
    pub fn decode_frame<'a>(&mut self, frames: &mut &'a [u8], now: i64) -> Result<Option<StreamEvent<'a>>> {
        let Some(frame) = take_frame(frames)? else { return Ok(None) };
        Ok(Some(match frame {
            Frame::Data { lsn, sent_at, payload } => match parse_message(payload)? {
                PgoutputMessage::Change(change) => StreamEvent::Change { change, lsn },
                PgoutputMessage::Begin { commit_lsn, commit_time, xid } => {
                    StreamEvent::Begin { transaction: SourceTransaction { commit_lsn, commit_time, xid }, sent_at, lsn }
                }
                PgoutputMessage::Commit { end_lsn } => {
                    (self.is_in_transaction, self.lsn) = (false, end_lsn);
                    self.source.previous_commit_lsn = Some(end_lsn.0);
                    StreamEvent::Commit { commit_time: self.send_delay_micros.map(|_| self.transaction.commit_time) }
                }
                PgoutputMessage::Origin(origin, lsn_at_origin) => {
                    self.source.origin_lsn = Some(lsn_at_origin.0);
                    self.set_origin(origin, now);
                    StreamEvent::Handled
                }
                PgoutputMessage::Relation(relation) => StreamEvent::Relation(relation),
                PgoutputMessage::Truncate(relation_oids) => StreamEvent::Truncate { relation_oids, lsn },
                PgoutputMessage::LogicalMessage(message) => StreamEvent::Message { message, sent_at },
                PgoutputMessage::Type => StreamEvent::Handled,
            },
            Frame::Keepalive { wal_end, reply } => {
                self.is_reply_requested |= reply;
                // An open transaction's commit is still to come, whatever the server has read.
                if !self.is_in_transaction {
                    self.lsn = self.lsn.max(wal_end);
                    (self.send_delay_micros, self.previous_send_delay_micros) = (None, 0);
                }
                StreamEvent::Handled
            }
            Frame::Fragment(fragment) => StreamEvent::Fragment(fragment),
            Frame::PublicationMissing => StreamEvent::PublicationMissing,
        }))
    }

    #[inline]
    pub fn consume_frame(&mut self) {
        self.frame_number += 1;
    }

    #[inline]
    pub fn begin_transaction(&mut self, transaction: SourceTransaction, sent_at: i64, now: i64) {
        let SourceTransaction { commit_time, xid, .. } = transaction;
        (self.transaction, self.is_in_transaction, self.message_count) = (transaction, true, 0);
        self.origin.clear();
        self.previous_send_delay_micros = self.get_send_delay_micros();
        self.send_delay_micros = (commit_time <= sent_at).then(|| sent_at.saturating_sub(commit_time));
        self.source.set_transaction(EventCause::Change, Some(xid), commit_time, now, None);
    }

    pub fn set_origin(&mut self, origin: &str, now: i64) {
        // The commit time is the origin's, which its session can set to any value.
        self.send_delay_micros = None;
        origin.clone_into(&mut self.origin);
        let SourceTransaction { commit_time, xid, .. } = self.transaction;
        self.source.set_transaction(EventCause::Change, Some(xid), commit_time, now, Some(origin));
    }

    pub fn get_origin(&self) -> Option<&str> {
        Some(self.origin.as_str()).filter(|origin| !origin.is_empty())
    }

    /// Returns the previous source.
    pub fn replace_source(&mut self, source: EventSource) -> EventSource {
        std::mem::replace(&mut self.source, source)
    }

    /// Returns the source of the next logical message, or None if the message is in Kafka already.
    pub fn begin_message(&mut self, sent_at: i64, now: i64) -> Option<&EventSource> {
        if !self.is_in_transaction {
            self.source.set_transaction(EventCause::Change, None, sent_at, now, None);
        } else if self.get_committed_part().is_some_and(|part| self.message_count < part.message_count) {
            return None;
        }
        Some(&self.source)
    }

    /// Every message is counted, so that a split transaction resumes correctly under other outbox prefixes. One that is
    /// not transactional has no commit: `lsn` is its end, from which the stream resumes without it.
    pub fn finish_message(&mut self, lsn: Lsn) {
        if self.is_in_transaction {
            self.message_count += 1;
        } else {
            self.lsn = self.lsn.max(lsn);
        }
    }

    #[inline]
    fn get_committed_part(&self) -> Option<&PartialTransaction> {
        self.partial_transaction.as_ref().filter(|part| part.commit_lsn == self.transaction.commit_lsn)
    }

    /// Whether the next change of `cached` is in Kafka already, from a part of this transaction that was committed.
    #[inline]
    pub fn is_change_committed(&self, cached: &CachedRelation) -> bool {
        let committed_count =
            self.get_committed_part().and_then(|part| part.change_counts.get(&cached.get_relation().oid));
        committed_count.is_some_and(|&count| cached.get_change_count(self.transaction.commit_lsn) < count)
    }

    #[inline]
    pub fn get_lsn(&self) -> Lsn {
        self.lsn
    }

    #[inline]
    pub fn get_transaction(&self) -> SourceTransaction {
        self.transaction
    }

    #[inline]
    pub fn get_source(&self) -> &EventSource {
        &self.source
    }

    /// The number of frames that were consumed, which is the number of the current one.
    pub fn get_frame_number(&self) -> u64 {
        self.frame_number
    }

    #[inline]
    pub fn is_in_transaction(&self) -> bool {
        self.is_in_transaction
    }

    pub fn get_send_delay_micros(&self) -> i64 {
        self.send_delay_micros.unwrap_or(self.previous_send_delay_micros)
    }

    pub fn take_reply_request(&mut self) -> bool {
        std::mem::take(&mut self.is_reply_requested)
    }

    pub fn update_checkpoint(&mut self, checkpoint: &mut Checkpoint, relations: &RelationCache) {
        let SourceTransaction { commit_lsn, commit_time, .. } = self.transaction;
        self.partial_transaction.take_if(|part| part.commit_lsn < self.lsn);
        if self.is_in_transaction {
            // An earlier session may have committed more of this transaction than this one has processed.
            let earlier_part = self.partial_transaction.take().filter(|part| part.commit_lsn == commit_lsn);
            let (mut change_counts, earlier_message_count) =
                earlier_part.map(|part| (part.change_counts, part.message_count)).unwrap_or_default();
            for (oid, change_count) in relations.iter_change_counts(commit_lsn) {
                let stored_count = change_counts.entry(oid).or_default();
                *stored_count = change_count.max(*stored_count);
            }
            let message_count = self.message_count.max(earlier_message_count);
            self.partial_transaction = Some(PartialTransaction { commit_lsn, change_counts, message_count });
        }
        (checkpoint.lsn, checkpoint.partial_transaction) = (Some(self.lsn), self.partial_transaction.clone());
        match &mut checkpoint.stream_tail {
            Some(tail) if self.is_in_transaction => tail.idle_from_lsn = self.lsn,
            Some(tail) if commit_lsn != Lsn::default() => {
                tail.last_commit = Some(SourceCommit { lsn: commit_lsn, time: commit_time });
                tail.idle_from_lsn = Lsn(commit_lsn.0 + 1);
            }
            _ => {}
        }
    }
}
