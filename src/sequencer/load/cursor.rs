//! Bookkeeping of the TID ranges that a load has yet to read.
//!
//! A row that moves between two chunks was updated, so the stream carries it. Only a rewrite moves rows without events,
//! and that gives the leaf table another filenode, whereupon it is read again from the start.

use std::ops::Range;

use crate::model::definition::{LeafTable, TableDefinition};
use crate::model::table_phase::{LoadCursor, OpenLeaf};
use crate::model::table_read::Chunk;

fn build_unread_leaf(oid: u32) -> OpenLeaf {
    OpenLeaf { oid, filenode: None, unread_tid_ranges: Vec::from([const { 0..u64::MAX }]) }
}

/// Returns the first unread range of at most `tid_count` TIDs, and opens the next leaf if the open ones have none.
/// `requested` has the leaf OID and the range of each outstanding read.
pub(super) fn select_next_range<'a>(
    cursor: &mut LoadCursor,
    definition: &'a TableDefinition,
    requested: &[(u32, Range<u64>)],
    tid_count: u64,
) -> Option<(&'a LeafTable, Range<u64>)> {
    let open_range = cursor.open_leaves.iter().find_map(|leaf| {
        let mut free_ranges = leaf.unread_tid_ranges.clone();
        for (_, tid_range) in requested.iter().filter(|(leaf_oid, _)| *leaf_oid == leaf.oid) {
            // The leaf's size is unknown until its first chunk is written.
            leaf.filenode?;
            subtract_range(&mut free_ranges, tid_range);
        }
        let free = free_ranges.first()?;
        Some((definition.get_leaf(leaf.oid)?, free.start..free.end.min(free.start + tid_count)))
    });
    open_range.or_else(|| {
        let leaf = definition.leaves.get(definition.leaves.partition_point(|leaf| leaf.oid < cursor.next_leaf_oid))?;
        cursor.next_leaf_oid = leaf.oid + 1;
        cursor.open_leaves.push(build_unread_leaf(leaf.oid));
        Some((leaf, 0..tid_count))
    })
}

/// Whether a chunk of `filenode` continues the leaf's load. If the leaf was rewritten, it is restarted.
pub(super) fn validate_filenode(cursor: &mut LoadCursor, leaf_oid: u32, filenode: u32) -> bool {
    let Some(leaf) = cursor.open_leaves.iter_mut().find(|leaf| leaf.oid == leaf_oid) else { return false };
    let is_rewritten = leaf.filenode.is_some_and(|expected| expected != filenode);
    if is_rewritten {
        *leaf = build_unread_leaf(leaf_oid);
    }
    !is_rewritten
}

pub(super) fn mark_range_read(cursor: &mut LoadCursor, leaf_oid: u32, tid_range: &Range<u64>, chunk: &Chunk) {
    if let Some(leaf) = cursor.open_leaves.iter_mut().find(|leaf| leaf.oid == leaf_oid) {
        leaf.filenode = Some(chunk.filenode);
        subtract_range(&mut leaf.unread_tid_ranges, tid_range);
        subtract_range(&mut leaf.unread_tid_ranges, &(chunk.end_tid..u64::MAX));
    }
    cursor.row_count += chunk.row_count;
    cursor.open_leaves.retain(|leaf| !leaf.unread_tid_ranges.is_empty());
}

fn subtract_range(ranges: &mut Vec<Range<u64>>, removed: &Range<u64>) {
    let split_range =
        |range: &Range<u64>| [range.start..range.end.min(removed.start), range.start.max(removed.end)..range.end];
    *ranges = ranges.iter().flat_map(split_range).filter(|range| !range.is_empty()).collect();
}
