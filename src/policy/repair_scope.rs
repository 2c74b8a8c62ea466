//! Decides which partitions a repair must read, when a change has left the table's other partitions as they were.

use super::repair::RepairReason;
use crate::model::definition::{LeafTable, TableDefinition};
use crate::model::lsn::Lsn;
use crate::model::repair::{AttachedLeaf, ComparisonScope};

/// Returns `None` if `reason` concerns every row. `observed_lsn` was read after `new`. `can_sweep` says whether rows
/// that the table no longer has are deleted from the topic.
///
/// A record does not name its partition, so only a comparison of all partitions shows that a key is gone.
pub fn find_partition_scope(
    reason: RepairReason,
    (old, new): (&TableDefinition, &TableDefinition),
    observed_lsn: Lsn,
    can_sweep: bool,
) -> Option<ComparisonScope> {
    use RepairReason::{PartitionAttached, PartitionReattached, PartitionRemoved, PartitionRewritten, RetainedRows};
    if !matches!(reason, PartitionAttached | PartitionReattached | PartitionRemoved | PartitionRewritten | RetainedRows)
    {
        return None;
    }
    let is_attached = |leaf: &LeafTable| match old.get_leaf(leaf.oid) {
        Some(old_leaf) => old_leaf.membership_stamp != leaf.membership_stamp,
        None => !leaf.is_fully_streamed,
    };
    let is_changed = |leaf: &&LeafTable| is_attached(leaf) || (old.get_leaf(leaf.oid).is_some() && !old.has_leaf(leaf));
    let may_have_lost_rows = reason == RetainedRows || !old.leaves.iter().all(|leaf| new.has_leaf(leaf));
    let attached_leaves = new.leaves.iter().filter(|leaf| is_attached(leaf));
    Some(ComparisonScope {
        leaf_oids: (!(may_have_lost_rows && can_sweep))
            .then(|| new.leaves.iter().filter(is_changed).map(|leaf| leaf.oid).collect()),
        attached_leaves: attached_leaves.map(|leaf| AttachedLeaf { oid: leaf.oid, observed_lsn }).collect(),
        ..ComparisonScope::default()
    })
}

impl TableDefinition {
    /// Whether `leaf`, which is from another definition, is still a member and has the same rows at the same TIDs.
    pub fn has_leaf(&self, leaf: &LeafTable) -> bool {
        self.get_leaf(leaf.oid)
            .is_some_and(|own| (own.filenode, own.membership_stamp) == (leaf.filenode, leaf.membership_stamp))
    }
}
