//! Detects that a configured partitioned table, whose partitions were published under their own names, is no longer
//! published.
//!
//! Such a root has no table record, so no record becomes inactive when an unpublished table takes its name. The
//! bindings in its partitions' definitions are the evidence that it was delivered.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::config::{Config, is_pattern};
use crate::model::catalog_snapshot::CatalogSnapshot;
use crate::model::definition::TableDefinition;
use crate::model::row::TableName;

#[derive(Default)]
pub(super) struct RootTracker {
    /// The names that the roots had when a section was bound to them.
    root_names: HashSet<TableName>,
    /// The section that names each root, by the root's OID.
    exact_sections: HashMap<u32, TableName>,
}

impl RootTracker {
    pub fn record_definition(&mut self, definition: &TableDefinition) {
        let inherited = definition.bindings.iter().filter(|binding| binding.oid != definition.oid);
        // A pattern may also match intermediate partitions, which the config does not expect after a detach.
        let topmost_oid = inherited.clone().next_back().map(|binding| binding.oid);
        for binding in inherited {
            if !is_pattern(&binding.section) {
                self.exact_sections.insert(binding.oid, binding.section.clone());
            } else if Some(binding.oid) != topmost_oid {
                continue;
            }
            self.root_names.insert(binding.first_name.clone());
        }
    }

    /// The names, among `unpublished_oids` and the unlogged tables, that the config expects to be delivered.
    pub fn find_unpublished_roots(
        &self,
        snapshot: &CatalogSnapshot,
        unpublished_oids: &BTreeSet<u32>,
        config: &Config,
    ) -> BTreeSet<TableName> {
        let tree = &snapshot.tree;
        let flag_names: HashSet<_> = config.flag_tables.iter().collect();
        let is_expected_name = |name: &TableName| {
            flag_names.contains(name) || (self.root_names.contains(name) && config.find_section(name).is_some())
        };
        // A section follows a renamed root, until another table takes the name.
        let is_followed = |oid| {
            self.exact_sections.get(&oid).is_some_and(|section| {
                config.tables.contains_key(section) && tree.iter().all(|(_, node)| node.name != *section)
            })
        };
        // A root without partitions has no rows to deliver.
        let root_oids = unpublished_oids.iter().filter(|&&oid| {
            (is_expected_name(&tree[oid].name) || is_followed(oid)) && !tree.list_leaves(oid).is_empty()
        });
        let unlogged_names = snapshot.unlogged_names.iter().filter(|name| is_expected_name(name));
        root_oids.map(|&oid| &tree[oid].name).chain(unlogged_names).cloned().collect()
    }
}
