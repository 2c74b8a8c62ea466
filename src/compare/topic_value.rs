//! The topic's side of a comparison: a record's value, reduced to digests of its decoded rows.

use super::entry::RecordState;
use crate::error::Result;
use crate::kafka::ConsumedRecord;
use crate::message::ValueSummary;
use crate::topic_scan::DecoderCache;

/// Makes a foreign record count as a row that the table does not have.
const FOREIGN_ROW_DIGEST: u64 = u64::MAX;

pub enum TopicValue {
    Event(ValueSummary),
    Tombstone,
    /// pgsluice did not write it.
    Foreign,
}

impl TopicValue {
    pub fn from_record(record: ConsumedRecord<'_>, decoders: &mut DecoderCache) -> Result<Self> {
        let Some(value) = record.value.map(|value| (value, record.headers)) else { return Ok(Self::Tombstone) };
        Ok(decoders
            .get_decoder(value)?
            .and_then(|decoder| decoder.decode_summary(value))
            .map_or(Self::Foreign, Self::Event))
    }

    /// The digest of the row that a replay has after this record, if it has one.
    pub fn get_row_digest(&self) -> Option<u64> {
        match self {
            Self::Event(event) => event.after_digest,
            Self::Tombstone => None,
            Self::Foreign => Some(FOREIGN_ROW_DIGEST),
        }
    }

    /// The records of a load or a sweep have no transaction id.
    pub fn is_from_repair(&self) -> bool {
        matches!(self, Self::Event(ValueSummary { xid: None, .. }))
    }

    /// A foreign record is never recent, because the stream did not write it.
    pub(super) fn to_state(&self, is_recent: bool) -> RecordState {
        let state = RecordState { digest: self.get_row_digest(), is_recent, ..RecordState::default() };
        match self {
            Self::Event(event) => RecordState { has_missing: event.has_missing, has_reread: event.has_reread, ..state },
            Self::Tombstone => state,
            Self::Foreign => RecordState { is_recent: false, is_invalid: true, ..state },
        }
    }
}
