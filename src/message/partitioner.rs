//! Assigns records to partitions, by their key or by the columns of `partition_by`.

use super::fields::EncodedColumn;
use super::text::utf8::escape_invalid_utf8;
use crate::model::row::Cell;

/// By the murmur2 hash of `bytes`, as Kafka's Java producer does for a key. `partition_count` must be positive.
#[inline]
pub fn select_partition(bytes: &[u8], partition_count: i32) -> i32 {
    if partition_count == 1 { 0 } else { (hash_murmur2(bytes) & 0x7fff_ffff) as i32 % partition_count }
}

/// Hashes the text of a row's columns after masking, so the result depends on no encoding and discloses no more than
/// the record does.
#[derive(Debug)]
pub struct ColumnPartitioner {
    columns: Vec<EncodedColumn>,
}

impl ColumnPartitioner {
    /// None if `columns` is empty.
    pub fn new(columns: Vec<EncodedColumn>) -> Option<Self> {
        (!columns.is_empty()).then_some(Self { columns })
    }

    #[inline]
    pub fn iter_cell_indexes(&self) -> impl Iterator<Item = usize> {
        self.columns.iter().map(|column| column.cell_index)
    }

    /// A null counts as an empty text. The space after the end of `buffer` is scratch space.
    #[inline]
    pub fn select_row_partition(&self, row: &[Cell], partition_count: i32, buffer: &mut Vec<u8>) -> i32 {
        let start = buffer.len();
        for column in &self.columns {
            if let Some(&Cell::Text(text)) = row.get(column.cell_index) {
                match &column.transform {
                    Some(mask) => mask.apply_to_text(text, |parts| buffer.extend(parts.into_iter().flatten())),
                    None if text.is_ascii() => buffer.extend_from_slice(text),
                    None => buffer.extend_from_slice(escape_invalid_utf8(text).as_bytes()),
                }
            }
            buffer.push(0);
        }
        let partition = select_partition(&buffer[start..buffer.len() - 1], partition_count);
        buffer.truncate(start);
        partition
    }
}

fn hash_murmur2(key: &[u8]) -> u32 {
    const KAFKA_SEED: u32 = 0x9747_b28c;
    let scramble = |word: u32| word.wrapping_mul(0x5bd1_e995);
    let (words, tail) = key.as_chunks();
    let mut hash = words.iter().fold(KAFKA_SEED ^ key.len() as u32, |hash, &word| {
        let word = scramble(u32::from_le_bytes(word));
        scramble(hash) ^ scramble(word ^ (word >> 24))
    });
    if !tail.is_empty() {
        hash = scramble(hash ^ tail.iter().rev().fold(0, |word, &byte| (word << 8) | u32::from(byte)));
    }
    hash = scramble(hash ^ (hash >> 13));
    hash ^ (hash >> 15)
}
