//! The 32 bytes to which a comparison reduces a row or a record.

use super::key_hash::KeyHash;
use super::sorter::SpillEntry;
use crate::model::comparison::{RecordLocation, RowLocation};

const FLAG_BITS: u32 = 8;
const IS_LIVE: u64 = 1;
const IS_RECENT: u64 = 1 << 1;
const IS_INVALID: u64 = 1 << 2;
const HAS_MISSING: u64 = 1 << 3;
const HAS_REREAD: u64 = 1 << 4;
const IS_RANK: u64 = 1 << 5;
/// The highest flag, so that a record's second entry follows its first.
const IS_CONFIRMED: u64 = 1 << 7;

/// What a record leaves in a replay of its topic.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RecordState {
    /// `None` for a delete or a tombstone.
    pub digest: Option<u64>,
    /// The stream wrote it during the comparison.
    pub is_recent: bool,
    /// It equals no row: pgsluice did not write it, or it has a column that is no longer sent.
    pub is_invalid: bool,
    pub has_missing: bool,
    pub has_reread: bool,
    /// A second scan of its partition found it again.
    pub is_confirmed: bool,
}

/// Ordered by key, and then by location.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ComparisonEntry {
    /// The key hash, with the leaf's OID or the partition's index.
    key_word: u128,
    /// The TID or the offset, the flags, and in the low 64 bits the digest.
    value_word: u128,
}

impl ComparisonEntry {
    #[inline]
    pub fn from_row(key: KeyHash, digest: u64, location: RowLocation) -> Self {
        Self::pack_words(key.pack_word(location.leaf_oid), location.tid << FLAG_BITS, digest)
    }

    #[inline]
    pub fn from_record(key: KeyHash, location: RecordLocation, state: RecordState) -> Self {
        let flags = (state.digest.is_some() as u64 * IS_LIVE)
            | (state.is_recent as u64 * IS_RECENT)
            | (state.is_invalid as u64 * IS_INVALID)
            | (state.has_missing as u64 * HAS_MISSING)
            | (state.has_reread as u64 * HAS_REREAD)
            | (state.is_confirmed as u64 * IS_CONFIRMED);
        let offset_and_flags = (location.offset as u64) << FLAG_BITS | flags;
        Self::pack_words(key.pack_word(location.partition_index), offset_and_flags, state.digest.unwrap_or(0))
    }

    /// With `partition_by`, a record's second entry. These are ordered by position, across the key's partitions.
    pub fn from_rank(key: KeyHash, partition: i32, position: i64, is_recent: bool) -> Self {
        let position_and_flags = (position as u64) << FLAG_BITS | IS_RANK | (is_recent as u64 * IS_RECENT);
        Self::pack_words(key.without_partition().pack_word(0), position_and_flags, partition as u64)
    }

    #[inline]
    pub(super) fn is_rank(&self) -> bool {
        (self.value_word >> 64) as u64 & IS_RANK != 0
    }

    /// For a rank entry, whether its record has the key of `key` and is in another partition.
    pub(super) fn is_in_other_partition(&self, key: KeyHash) -> bool {
        self.get_key() == key.without_partition() && key != key.with_partition(self.get_digest() as i32)
    }

    #[inline]
    fn pack_words(key_word: u128, index_and_flags: u64, digest: u64) -> Self {
        Self { key_word, value_word: (index_and_flags as u128) << 64 | digest as u128 }
    }

    #[inline]
    pub(super) fn get_key(&self) -> KeyHash {
        KeyHash::unpack_word(self.key_word).0
    }

    #[inline]
    pub(super) fn get_digest(&self) -> u64 {
        self.value_word as u64
    }

    pub(super) fn get_row_location(&self) -> RowLocation {
        RowLocation { leaf_oid: self.key_word as u32, tid: (self.value_word >> (64 + FLAG_BITS)) as u64 }
    }

    #[inline]
    pub(super) fn get_record_location(&self) -> RecordLocation {
        RecordLocation { partition_index: self.key_word as u32, offset: (self.value_word >> (64 + FLAG_BITS)) as i64 }
    }

    #[inline]
    pub(super) fn get_record_state(&self) -> RecordState {
        let flags = (self.value_word >> 64) as u64;
        RecordState {
            digest: if flags & IS_LIVE != 0 { Some(self.get_digest()) } else { None },
            is_recent: flags & IS_RECENT != 0,
            is_invalid: flags & IS_INVALID != 0,
            has_missing: flags & HAS_MISSING != 0,
            has_reread: flags & HAS_REREAD != 0,
            is_confirmed: flags & IS_CONFIRMED != 0,
        }
    }

    /// For two records in order. The join ignores those that precede a key's last record that is not recent.
    pub(super) fn is_superseded_by(&self, next: &Self) -> bool {
        self.get_key() == next.get_key() && !next.get_record_state().is_recent
    }
}

impl SpillEntry for ComparisonEntry {
    const WORD_COUNT: usize = 2;

    fn to_words(self) -> [u128; 2] {
        [self.key_word, self.value_word]
    }

    fn from_words([key_word, value_word]: [u128; 2]) -> Self {
        Self { key_word, value_word }
    }
}

impl SpillEntry for RowLocation {
    const WORD_COUNT: usize = 1;

    fn to_words(self) -> [u128; 2] {
        [u128::from(self.leaf_oid) << 64 | u128::from(self.tid), 0]
    }

    fn from_words([word, _]: [u128; 2]) -> Self {
        Self { leaf_oid: (word >> 64) as u32, tid: word as u64 }
    }
}

impl SpillEntry for RecordLocation {
    const WORD_COUNT: usize = 1;

    fn to_words(self) -> [u128; 2] {
        [u128::from(self.partition_index) << 64 | self.offset as u128, 0]
    }

    fn from_words([word, _]: [u128; 2]) -> Self {
        Self { partition_index: (word >> 64) as u32, offset: word as i64 }
    }
}
