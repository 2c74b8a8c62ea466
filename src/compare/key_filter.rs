//! A Bloom filter of key hashes, with a fixed size. The more keys it has, the more false positives it returns.

use super::key_hash::KeyHash;

const PAGE_WORD_COUNT: usize = 512;
type FilterPage = [u64; PAGE_WORD_COUNT];

pub(super) struct KeyFilter {
    /// Each is allocated for its first key, because most filters get few keys.
    pages: Vec<Option<Box<FilterPage>>>,
}

impl KeyFilter {
    pub fn new(byte_count: usize) -> Self {
        Self { pages: vec![None; byte_count.div_ceil(size_of::<FilterPage>())] }
    }

    pub fn insert_key(&mut self, key: KeyHash) {
        let (page_index, word_index, mask) = self.locate_bits(key);
        self.pages[page_index].get_or_insert_with(|| Box::new([0; _]))[word_index] |= mask;
    }

    pub fn may_have_key(&self, key: KeyHash) -> bool {
        let (page_index, word_index, mask) = self.locate_bits(key);
        self.pages[page_index].as_ref().is_some_and(|page| page[word_index] & mask == mask)
    }

    /// A key's four bits are in one word, so a lookup misses the cache once. They do not depend on its partition.
    fn locate_bits(&self, key: KeyHash) -> (usize, usize, u64) {
        let hash = key.pack_word(0);
        let mask = [48, 54, 76, 82].into_iter().fold(0, |mask, shift| mask | 1 << (hash >> shift & 63));
        ((hash >> 96) as usize % self.pages.len(), (hash >> 64) as usize % PAGE_WORD_COUNT, mask)
    }
}
