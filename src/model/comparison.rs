//! A request to compare a keyed table with its topics, and the locations by which the result identifies a difference.

use super::table_record::TableRecord;

#[derive(Clone, Debug)]
pub struct ComparisonRequest {
    pub record: TableRecord,
    /// The leaves that are read. If only some are and they have no row, the topics are not read.
    pub scanned_leaves: LeafSelection,
    /// Whether a row differs if its key is absent from the topics. A repair ignores it if their records expire.
    pub counts_absent_keys: bool,
    /// The leaves in which such a row differs in any case.
    pub backfilled_leaves: LeafSelection,
    /// Whether a live key without a row is a difference. It is ignored unless all leaves are read.
    pub finds_surplus: bool,
    /// It ends only when the stream has passed the table scan, even if it finds no difference.
    pub always_waits_for_stream: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LeafSelection {
    All,
    /// OIDs, in ascending order.
    Only(Vec<u32>),
}

impl LeafSelection {
    pub fn has_leaf(&self, oid: u32) -> bool {
        match self {
            Self::All => true,
            Self::Only(oids) => oids.binary_search(&oid).is_ok(),
        }
    }
}

/// It is valid only for the leaf's filenode in the request's definition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowLocation {
    pub leaf_oid: u32,
    /// Numbered as in a chunk's TID range.
    pub tid: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordLocation {
    /// An index into the partitions of all the table's topics, in order.
    pub partition_index: u32,
    pub offset: i64,
}
