//! The header that every record has in idempotent mode, by which the next leader recognizes it after a crash.
//!
//! Its layout is public and stored in topics, so it never changes. All numbers are big-endian.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use super::delivery_mode::Epoch;
use super::headers::{Headers, write_header};
use super::lsn::Lsn;

pub const STAMP_HEADER: &str = "pgsluice.stamp";
const STAMP_BYTES: usize = 42;
const PRECEDES_TOMBSTONE: u8 = 1;
const HAS_SKIPPED_REREAD: u8 = 2;

/// Identifies an event of the stream. It depends only on the WAL, so it is the same in every session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EventOrdinal {
    /// For a logical message outside a transaction, the last byte of that message.
    pub commit_lsn: Lsn,
    /// The LSN of the change's WAL record. It is zero for a BEGIN, and the maximum for a COMMIT.
    pub change_lsn: Lsn,
    /// Counts the rows of one WAL record of a COPY, and the tables of a TRUNCATE.
    pub index: u32,
}

impl EventOrdinal {
    pub fn from_commit(commit_lsn: Lsn) -> Self {
        Self { commit_lsn, change_lsn: Lsn(u64::MAX), index: 0 }
    }
}

/// Orders the records of one event. Unlike a count, it does not depend on which of them the config skips.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum StampKind {
    Delete = 0,
    Tombstone = 1,
    /// Any other record of the event.
    #[default]
    Change = 2,
    /// A load, a repair, a sweep or a timer wrote the record after the event.
    Unstreamed = 3,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RecordStamp {
    pub ordinal: EventOrdinal,
    pub kind: StampKind,
    /// It is a delete whose tombstone is the partition's next record.
    pub precedes_tombstone: bool,
    /// It has `missing` values because its table was locked, and must be sent again.
    pub has_skipped_reread: bool,
    pub epoch: Epoch,
    /// The record's `source.position`. A tombstone has that of its delete.
    pub position: i64,
    /// From [`hash_pipeline_name`], because the outbox routers of two pipelines can share a topic.
    pub pipeline_hash: u32,
}

pub fn hash_pipeline_name(name: &str) -> u32 {
    xxh3_64(name.as_bytes()) as u32
}

impl RecordStamp {
    /// The stamp of the tombstone that follows this delete.
    #[inline]
    pub fn to_tombstone(self) -> Self {
        Self { kind: self.kind.max(StampKind::Tombstone), precedes_tombstone: false, ..self }
    }

    /// Appends the header to the packed list at the end of `out`.
    #[inline]
    pub fn append_header(&self, out: &mut Vec<u8>) {
        let mut bytes = [0; STAMP_BYTES];
        bytes[..8].copy_from_slice(&self.ordinal.commit_lsn.0.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.ordinal.change_lsn.0.to_be_bytes());
        bytes[16..20].copy_from_slice(&self.ordinal.index.to_be_bytes());
        bytes[20] = self.kind as u8;
        bytes[21] = (u8::from(self.precedes_tombstone) * PRECEDES_TOMBSTONE)
            | (u8::from(self.has_skipped_reread) * HAS_SKIPPED_REREAD);
        bytes[22..30].copy_from_slice(&self.epoch.to_be_bytes());
        bytes[30..38].copy_from_slice(&self.position.to_be_bytes());
        bytes[38..].copy_from_slice(&self.pipeline_hash.to_be_bytes());
        write_header(out, STAMP_HEADER, Some(&bytes));
    }

    /// `headers` is a packed list in `bytes`. Returns the range of a list that also has this header.
    #[inline]
    pub fn append_to_headers(&self, bytes: &mut Vec<u8>, headers: Range<usize>) -> Range<usize> {
        let mut start = headers.start;
        if headers.end != bytes.len() {
            start = bytes.len();
            bytes.extend_from_within(headers);
        }
        self.append_header(bytes);
        start..bytes.len()
    }

    /// None if the header is absent or malformed.
    pub fn from_headers(headers: Headers<'_>) -> Option<Self> {
        let (commit_lsn, rest) = headers.find_value(STAMP_HEADER)?.split_first_chunk()?;
        let (change_lsn, rest) = rest.split_first_chunk()?;
        let (index, rest) = rest.split_first_chunk()?;
        let (&[kind, flags], rest) = rest.split_first_chunk()?;
        let (epoch, rest) = rest.split_first_chunk()?;
        let (position, rest) = rest.split_first_chunk()?;
        let kinds = [StampKind::Delete, StampKind::Tombstone, StampKind::Change, StampKind::Unstreamed];
        Some(Self {
            ordinal: EventOrdinal {
                commit_lsn: Lsn(u64::from_be_bytes(*commit_lsn)),
                change_lsn: Lsn(u64::from_be_bytes(*change_lsn)),
                index: u32::from_be_bytes(*index),
            },
            kind: *kinds.get(usize::from(kind))?,
            precedes_tombstone: flags & PRECEDES_TOMBSTONE != 0,
            has_skipped_reread: flags & HAS_SKIPPED_REREAD != 0,
            epoch: Epoch::from_be_bytes(*epoch),
            position: i64::from_be_bytes(*position),
            pipeline_hash: u32::from_be_bytes(*rest.first_chunk()?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stamp_has_the_documented_layout() {
        let stamp = RecordStamp {
            ordinal: EventOrdinal { commit_lsn: Lsn(0x0102), change_lsn: Lsn(3), index: 4 },
            kind: StampKind::Change,
            precedes_tombstone: true,
            has_skipped_reread: true,
            epoch: 5,
            position: 6,
            pipeline_hash: 7,
        };
        let mut packed = Vec::new();
        stamp.append_header(&mut packed);
        let value = Headers::from_packed(&packed).find_value(STAMP_HEADER).unwrap();
        let hex = String::from_iter(value.iter().map(|byte| format!("{byte:02x}")));
        let expected = "0000000000000102 0000000000000003 00000004 02 03 0000000000000005 0000000000000006 00000007";
        assert_eq!(hex, expected.replace(' ', ""));
        assert_eq!(RecordStamp::from_headers(Headers::from_packed(&packed)), Some(stamp));

        for length in 0..STAMP_BYTES {
            let mut truncated = Vec::new();
            write_header(&mut truncated, STAMP_HEADER, Some(&value[..length]));
            assert_eq!(RecordStamp::from_headers(Headers::from_packed(&truncated)), None);
        }
    }
}
