//! The 96-bit hash that stands for a key in a comparison, so that a long key costs no more than a short one.

use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::message::get_hash_secret;

/// With `partition_by`, these bits of a hash stand for the partition, so that a key's partitions sort together.
const PARTITION_BITS: u128 = 0xffff << 32;

/// The low 32 bits are zero, so that an entry can use them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyHash(u128);

/// Equal keys in different namespaces are different keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct KeyNamespace(u128);

impl KeyNamespace {
    /// Each tenant has a topic of its own. A table without tenants has the label `None`.
    pub fn from_tenant(label: Option<&str>) -> Self {
        label.map_or_else(Self::default, |label| Self(xxh3_128_with_seed(label.as_bytes(), !get_hash_secret())))
    }

    /// For the keys that are in `partition` but belong in another, so that no row matches them.
    pub fn to_misplaced(self, partition: i32) -> Self {
        Self(xxh3_128_with_seed(&(self.0 ^ partition as u128).to_le_bytes(), get_hash_secret().rotate_left(32)))
    }
}

#[inline]
pub fn hash_key(namespace: KeyNamespace, key: &[u8]) -> KeyHash {
    KeyHash::unpack_word(xxh3_128_with_seed(key, get_hash_secret()) ^ namespace.0).0
}

impl KeyHash {
    /// Stands for the key in all partitions, and sorts before it in each.
    #[inline]
    pub fn without_partition(self) -> Self {
        Self(self.0 & !PARTITION_BITS)
    }

    #[inline]
    pub fn with_partition(self, partition: i32) -> Self {
        Self(self.without_partition().0 | ((partition % 0xffff + 1) as u128) << 32)
    }

    /// Words are ordered by their hash, and then by `tag`.
    #[inline]
    pub fn pack_word(self, tag: u32) -> u128 {
        self.0 | tag as u128
    }

    #[inline]
    pub fn unpack_word(word: u128) -> (Self, u32) {
        (Self(word >> 32 << 32), word as u32)
    }
}
