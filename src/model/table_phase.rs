//! A table's phase, and the cursor of its load.

use std::ops::Range;

use super::definition::TableDefinition;

/// The cutoff position is a `source.position`. A key whose latest record is below it was not sent since the load began.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum TablePhase {
    #[default]
    Streaming,
    /// A load waits for the table's writers to finish and for the stream to pass them.
    Pending,
    Loading {
        cutoff_position: i64,
        cursor: LoadCursor,
    },
    Sweeping {
        cutoff_position: i64,
        /// The commit time of the TRUNCATE that set the cutoff position, if one did.
        truncated_at: Option<i64>,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LoadCursor {
    /// Leaves from this OID up have not been started.
    pub next_leaf_oid: u32,
    pub open_leaves: Vec<OpenLeaf>,
    pub row_count: u64,
    /// For a keyed table whose updates are not published: the lowest xid that this pass's first snapshot may lack.
    pub pass_xmin: Option<u32>,
    /// The same for the previous pass, which has sent every older row.
    pub previous_pass_xmin: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct OpenLeaf {
    pub oid: u32,
    /// The file that `unread_tid_ranges` refer to, known from the first chunk.
    pub filenode: Option<u32>,
    /// Each TID is its page number times the TIDs per page, plus its offset.
    pub unread_tid_ranges: Vec<Range<u64>>,
}

impl OpenLeaf {
    /// Marks every TID as unread.
    pub fn restart(&mut self) {
        (self.filenode, self.unread_tid_ranges) = (None, Vec::from([const { 0..u64::MAX }]));
    }
}

impl LoadCursor {
    /// Whether every leaf of `definition` has been read.
    pub fn is_complete(&self, definition: &TableDefinition) -> bool {
        self.open_leaves.is_empty() && definition.leaves.last().is_none_or(|leaf| leaf.oid < self.next_leaf_oid)
    }

    /// Returns the fraction that has been read, from 0 to 1. All leaves have the same weight.
    pub fn estimate_fraction(&self, definition: &TableDefinition) -> f64 {
        let started_count = definition.leaves.partition_point(|leaf| leaf.oid < self.next_leaf_oid);
        let unread_fractions = self.open_leaves.iter().map(|leaf| {
            let tid_count: f64 = leaf.unread_tid_ranges.iter().map(|range| (range.end - range.start) as f64).sum();
            tid_count / leaf.unread_tid_ranges.last().map_or(1, |last| last.end) as f64
        });
        (started_count as f64 - unread_fractions.sum::<f64>()) / definition.leaves.len().max(1) as f64
    }
}
