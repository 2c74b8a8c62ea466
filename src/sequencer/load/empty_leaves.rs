//! Tracks which partitions have no row in the topic of a keyless load, so that truncating one does not restart it.
//!
//! Such a partition had no pages in the load's snapshot, or did not exist, and has had no change since. A change of the
//! root does not name its partition. But a file is emptied only with a cache invalidation, so the partition's next
//! change is preceded by its Relation message.

use std::collections::{HashMap, HashSet};

use crate::model::definition::TableDefinition;
use crate::model::lsn::Lsn;

pub struct EmptyLeaves {
    /// The leaves that the load reads, and each relation whose Relation message was streamed since the snapshot.
    nonempty_oids: HashSet<u32>,
    /// Leaves that were truncated or removed before the given LSN. The stream may yet show an earlier change of one.
    removal_lsns: HashMap<u32, Lsn>,
}

impl EmptyLeaves {
    /// `definition` has only the leaves that the load reads.
    pub fn new(definition: &TableDefinition) -> Self {
        Self { nonempty_oids: definition.leaves.iter().map(|leaf| leaf.oid).collect(), removal_lsns: HashMap::new() }
    }

    /// Returns false if the topic may have rows of the leaf, which was truncated or removed before `lsn`.
    pub fn record_removal(&mut self, leaf_oid: u32, lsn: Lsn) -> bool {
        self.removal_lsns.insert(leaf_oid, lsn);
        !self.nonempty_oids.contains(&leaf_oid)
    }

    /// For a Relation message in the transaction that commits at `commit_lsn`. Returns true if its rows may have been
    /// removed since, although `record_removal` found the leaf empty.
    pub fn record_relation(&mut self, relation_oid: u32, commit_lsn: Lsn) -> bool {
        self.nonempty_oids.insert(relation_oid);
        self.removal_lsns.get(&relation_oid).is_some_and(|&lsn| commit_lsn < lsn)
    }

    /// Whether the stream has passed every removal, so that no `record_relation` can return true.
    pub fn is_confirmed_at(&self, stream_lsn: Lsn) -> bool {
        self.removal_lsns.values().all(|&lsn| lsn <= stream_lsn)
    }
}
