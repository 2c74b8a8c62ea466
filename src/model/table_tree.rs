//! The name and the partition hierarchy of every permanent table, published or not.

use std::collections::HashMap;
use std::iter::successors;
use std::ops::Index;

use super::row::TableName;

#[derive(Clone, Default)]
pub struct TableTree {
    nodes: HashMap<u32, TableNode>,
    oids_by_schema: HashMap<u32, Vec<u32>>,
}

#[derive(Clone)]
pub struct TableNode {
    pub name: TableName,
    /// If false, `name` contains octal escapes and cannot be used in SQL.
    pub has_utf8_name: bool,
    pub schema_oid: u32,
    pub is_partitioned: bool,
    /// Set for a partition only.
    pub parent_oid: Option<u32>,
    /// The direct partitions. [`TableTree::new`] fills this in.
    pub partition_oids: Vec<u32>,
}

impl TableTree {
    pub fn new(mut nodes: HashMap<u32, TableNode>) -> Self {
        let mut oids_by_schema: HashMap<u32, Vec<u32>> = HashMap::new();
        let mut partition_links = Vec::new();
        for (&oid, node) in &nodes {
            oids_by_schema.entry(node.schema_oid).or_default().push(oid);
            partition_links.extend(node.parent_oid.map(|parent_oid| (parent_oid, oid)));
        }
        partition_links.sort_unstable();
        for (parent_oid, oid) in partition_links {
            nodes.entry(parent_oid).and_modify(|parent| parent.partition_oids.push(oid));
        }
        Self { nodes, oids_by_schema }
    }

    pub fn get_node(&self, oid: u32) -> Option<&TableNode> {
        self.nodes.get(&oid)
    }

    /// In no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &TableNode)> {
        self.nodes.iter().map(|(&oid, node)| (oid, node))
    }

    pub fn iter_schema_tables(&self, schema_oid: u32) -> impl Iterator<Item = u32> {
        self.oids_by_schema.get(&schema_oid).into_iter().flatten().copied()
    }

    /// Yields `oid`, then the OIDs of its ancestors up to the root.
    pub fn iter_lineage(&self, oid: u32) -> impl Iterator<Item = u32> {
        let exists = |oid: &u32| self.nodes.contains_key(oid);
        successors(Some(oid).filter(exists), move |&oid| self[oid].parent_oid.filter(exists))
    }

    /// The tables that store the rows of table `oid`, in ascending OID order: its partitions at any depth, or itself.
    pub fn list_leaves(&self, oid: u32) -> Vec<u32> {
        let (mut leaf_oids, mut pending_oids) = (Vec::new(), vec![oid]);
        while let Some(oid) = pending_oids.pop() {
            match self.get_node(oid) {
                Some(node) if node.is_partitioned => pending_oids.extend(&node.partition_oids),
                Some(_) => leaf_oids.push(oid),
                None => {}
            }
        }
        leaf_oids.sort_unstable();
        leaf_oids
    }
}

impl Index<u32> for TableTree {
    type Output = TableNode;

    fn index(&self, oid: u32) -> &TableNode {
        &self.nodes[&oid]
    }
}
