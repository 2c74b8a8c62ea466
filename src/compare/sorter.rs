//! An external merge sort of fixed-size entries, which uses the disk only if they exceed its memory.
//!
//! Each full buffer is sorted and appended to one file as a run, and all runs are merged at once. So an entry is written
//! once and read once, through one file descriptor.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::ops::Range;

use super::spill_file::{SpillFile, SpillSettings, WORD_BYTES};
use crate::error::Result;

const INITIAL_ENTRY_COUNT: usize = 4096;
/// The bounds on the size of one read or write.
const MIN_BLOCK_BYTES: usize = 4 << 10;
const MAX_BLOCK_BYTES: usize = 256 << 10;

pub trait SpillEntry: Copy + Ord {
    /// The number of leading words that are stored: 1 or 2.
    const WORD_COUNT: usize;

    fn to_words(self) -> [u128; 2];
    fn from_words(words: [u128; 2]) -> Self;
}

pub struct SpillSorter<T> {
    settings: SpillSettings,
    max_entry_count: usize,
    entries: Vec<T>,
    is_superseded: Option<fn(&T, &T) -> bool>,
    file: Option<SpillFile>,
    /// The byte range of each sorted run in `file`.
    runs: Vec<Range<u64>>,
}

impl<T: SpillEntry> SpillSorter<T> {
    /// Its buffer takes the memory of `settings`, divided by `memory_divisor`.
    pub fn new(settings: &SpillSettings, memory_divisor: usize) -> Self {
        Self {
            settings: settings.clone(),
            max_entry_count: (settings.memory_bytes / memory_divisor / size_of::<T>()).max(2),
            entries: Vec::new(),
            is_superseded: None,
            file: None,
            runs: Vec::new(),
        }
    }

    /// The sorter may drop an entry if `is_superseded` is true for it and a later entry.
    pub fn with_pruning(self, is_superseded: fn(&T, &T) -> bool) -> Self {
        Self { is_superseded: Some(is_superseded), ..self }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.runs.is_empty()
    }

    #[inline]
    pub fn push_entry(&mut self, entry: T) -> Result<()> {
        if self.entries.len() == self.entries.capacity() {
            self.make_room()?;
        }
        self.entries.push(entry);
        Ok(())
    }

    fn make_room(&mut self) -> Result<()> {
        let entry_count = self.entries.len();
        if entry_count < self.max_entry_count {
            // Only the pages that are written use memory, whereas the allocator would retain each outgrown buffer.
            let capacity = if entry_count == 0 { INITIAL_ENTRY_COUNT } else { usize::MAX };
            self.entries.reserve_exact(capacity.min(self.max_entry_count) - entry_count);
            return Ok(());
        }
        self.sort_buffer();
        if self.entries.len() > self.max_entry_count / 2 { self.write_run() } else { Ok(()) }
    }

    fn sort_buffer(&mut self) {
        self.entries.sort_unstable();
        if let Some(is_superseded) = self.is_superseded {
            self.entries.dedup_by(|next, retained| {
                let is_replaced = is_superseded(retained, next);
                if is_replaced {
                    *retained = *next;
                }
                is_replaced
            });
        }
    }

    fn write_run(&mut self) -> Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(SpillFile::create_file(&self.settings)?),
        };
        let (start_offset, mut block) = (file.get_length(), Vec::with_capacity(MAX_BLOCK_BYTES));
        for entries in self.entries.chunks(MAX_BLOCK_BYTES / (T::WORD_COUNT * WORD_BYTES)) {
            block.clear();
            for entry in entries {
                entry.to_words()[..T::WORD_COUNT].iter().for_each(|word| block.extend_from_slice(&word.to_le_bytes()));
            }
            file.append_bytes(&block)?;
        }
        self.runs.push(start_offset..file.get_length());
        self.entries.clear();
        Ok(())
    }

    pub fn into_sorted(mut self) -> Result<SortedEntries<T>> {
        self.sort_buffer();
        let spilled_runs = self.runs.iter().map(|run| (Vec::new(), run.clone()));
        let runs = [(std::mem::take(&mut self.entries), 0..0)].into_iter().chain(spilled_runs);
        let cursors = runs.map(|(entries, unread_bytes)| RunCursor { entries, next_index: 0, unread_bytes }).collect();
        // The blocks of all runs take a quarter of the buffer's size.
        let block_bytes = self.max_entry_count * size_of::<T>() / 4 / self.runs.len().max(1);
        let block_bytes = block_bytes.clamp(MIN_BLOCK_BYTES, MAX_BLOCK_BYTES) / MIN_BLOCK_BYTES * MIN_BLOCK_BYTES;
        let mut sorted = SortedEntries { sorter: self, cursors, block_bytes, heads: BinaryHeap::new() };
        for (run_index, cursor) in sorted.cursors.iter_mut().enumerate() {
            let head = cursor.next_entry(sorted.sorter.file.as_ref(), block_bytes)?;
            sorted.heads.extend(head.map(|entry| Reverse((entry, run_index))));
        }
        Ok(sorted)
    }
}

/// Returns a sorter's entries in ascending order.
pub struct SortedEntries<T> {
    sorter: SpillSorter<T>,
    /// The first has the sorter's buffer.
    cursors: Vec<RunCursor<T>>,
    block_bytes: usize,
    /// The next entry of each unfinished run, with the run's index.
    heads: BinaryHeap<Reverse<(T, usize)>>,
}

impl<T: SpillEntry> SortedEntries<T> {
    pub fn peek_entry(&self) -> Option<T> {
        self.heads.peek().map(|head| head.0.0)
    }

    pub fn next_entry(&mut self) -> Result<Option<T>> {
        let Some(mut head) = self.heads.peek_mut() else { return Ok(None) };
        let (entry, run_index) = head.0;
        match self.cursors[run_index].next_entry(self.sorter.file.as_ref(), self.block_bytes)? {
            Some(next_entry) => head.0.0 = next_entry,
            None => _ = PeekMut::pop(head),
        }
        Ok(Some(entry))
    }

    /// Returns the sorter with all its entries, including those that were read.
    pub fn into_sorter(mut self) -> SpillSorter<T> {
        SpillSorter { entries: self.cursors.swap_remove(0).entries, ..self.sorter }
    }
}

impl<T: SpillEntry> Iterator for SortedEntries<T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_entry().transpose()
    }
}

struct RunCursor<T> {
    entries: Vec<T>,
    next_index: usize,
    unread_bytes: Range<u64>,
}

impl<T: SpillEntry> RunCursor<T> {
    #[inline]
    fn next_entry(&mut self, file: Option<&SpillFile>, block_bytes: usize) -> Result<Option<T>> {
        if self.next_index == self.entries.len() {
            let Some(file) = file.filter(|_| !self.unread_bytes.is_empty()) else { return Ok(None) };
            self.read_block(file, block_bytes)?;
        }
        self.next_index += 1;
        Ok(Some(self.entries[self.next_index - 1]))
    }

    fn read_block(&mut self, file: &SpillFile, block_bytes: usize) -> Result<()> {
        let byte_count = (self.unread_bytes.end - self.unread_bytes.start).min(block_bytes as u64);
        let block = file.read_bytes(self.unread_bytes.start, byte_count as usize)?;
        self.entries.clear();
        self.entries.extend(block.as_chunks::<WORD_BYTES>().0.chunks(T::WORD_COUNT).map(|words| {
            T::from_words([u128::from_le_bytes(words[0]), words.get(1).map_or(0, |&word| u128::from_le_bytes(word))])
        }));
        (self.next_index, self.unread_bytes.start) = (0, self.unread_bytes.start + byte_count);
        Ok(())
    }
}
