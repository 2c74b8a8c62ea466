//! A publication: its options, its entries, and the tables that it publishes under pgoutput's rules.
//!
//! Membership is computed here, because `pg_publication_tables` ignores the transaction's snapshot and waits for table
//! locks.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::catalog_table::{CatalogColumn, CatalogTable, CatalogTables, GeneratedKind};
use super::definition::PublishedOperations;
use super::table_tree::TableTree;

#[derive(Clone)]
pub struct PublicationInfo {
    /// Zero for a publication that is only planned.
    pub oid: u32,
    pub name: String,
    pub options: PublicationOptions,
    pub owner: String,
    /// True if the session's role may alter it.
    pub is_owned: bool,
    pub is_for_all_tables: bool,
    /// The schemas under FOR TABLES IN SCHEMA.
    pub schema_oids: BTreeSet<u32>,
    /// The tables under EXCEPT, which also excludes their partitions.
    pub excluded_oids: BTreeSet<u32>,
    /// The tables that it lists, by OID.
    pub entries: BTreeMap<u32, PublicationEntry>,
    /// Each table that the stream names, with the leaves that store its rows in ascending OID order.
    pub published_tables: BTreeMap<u32, Vec<u32>>,
    /// For each of `published_tables` and each leaf, the table whose name, row filter and column list apply to its
    /// rows.
    pub published_as: HashMap<u32, u32>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct PublicationOptions {
    pub operations: PublishedOperations,
    /// `publish_via_partition_root`.
    pub via_root: bool,
    /// Whether stored generated columns are published without a column list. None before PostgreSQL 18, which never
    /// publishes them.
    pub publishes_generated: Option<bool>,
}

/// A row of `pg_publication_rel`.
#[derive(Clone, Default)]
pub struct PublicationEntry {
    pub oid: u32,
    /// The column list.
    pub column_numbers: Option<Vec<i16>>,
    pub has_filter: bool,
    pub filter_column_numbers: Vec<i16>,
}

/// A table's column list and the columns that its row filter uses, by name.
#[derive(Clone, Default)]
pub struct PublishedColumns {
    pub column_list: Option<Vec<String>>,
    pub filter_columns: Vec<String>,
}

impl PublicationInfo {
    /// A publication without tables, owned by the session's role.
    pub fn new(name: impl Into<String>, options: PublicationOptions) -> Self {
        Self {
            oid: 0,
            name: name.into(),
            options,
            owner: String::new(),
            is_owned: true,
            is_for_all_tables: false,
            schema_oids: BTreeSet::new(),
            excluded_oids: BTreeSet::new(),
            entries: BTreeMap::new(),
            published_tables: BTreeMap::new(),
            published_as: HashMap::new(),
        }
    }

    /// Whether it is FOR ALL TABLES, or has a whole schema.
    pub fn has_implicit_tables(&self) -> bool {
        self.is_for_all_tables || !self.schema_oids.is_empty()
    }

    fn has_schema(&self, schema_oid: u32) -> bool {
        self.is_for_all_tables || self.schema_oids.contains(&schema_oid)
    }

    /// Computes `published_tables` and `published_as` from the other fields. It visits only the tables that the
    /// publication covers, so that many small publications do not each cost a pass over `tree`.
    pub fn resolve_membership(&mut self, tree: &TableTree) {
        let mut included_oids = BTreeSet::from_iter(self.entries.keys().copied());
        included_oids.extend(self.schema_oids.iter().flat_map(|&schema_oid| tree.iter_schema_tables(schema_oid)));
        if self.is_for_all_tables {
            included_oids.extend(tree.iter().map(|(oid, _)| oid));
        }
        let is_excluded = |oid| tree.iter_lineage(oid).any(|oid| self.excluded_oids.contains(&oid));
        let is_topmost = |oid| tree.iter_lineage(oid).filter(|oid| included_oids.contains(oid)).last() == Some(oid);
        let mut published_tables = BTreeMap::new();
        for &oid in included_oids.iter().filter(|&&oid| is_topmost(oid) && !is_excluded(oid)) {
            let leaf_oids = tree.list_leaves(oid).into_iter().filter(|&leaf_oid| !is_excluded(leaf_oid));
            if self.options.via_root {
                published_tables.insert(oid, leaf_oids.collect::<Vec<_>>());
            } else {
                published_tables.extend(leaf_oids.map(|leaf_oid| (leaf_oid, vec![leaf_oid])));
            }
        }
        self.published_as.clear();
        for (&oid, leaf_oids) in &published_tables {
            self.published_as.extend(leaf_oids.iter().chain([&oid]).map(|&covered_oid| (covered_oid, oid)));
        }
        self.published_tables = published_tables;
    }

    /// The OID of the entry whose row filter the server applies to table `oid`. Publishing the table's schema, or all
    /// tables, cancels the filter.
    pub fn get_filter_oid(&self, tree: &TableTree, oid: u32) -> Option<u32> {
        let entry = self.entries.get(&oid)?;
        (entry.has_filter && !self.has_schema(tree[oid].schema_oid)).then_some(entry.oid)
    }

    /// Whether the server sends `column` of `table`, which is one of `published_tables`.
    pub fn is_column_published(&self, table: &CatalogTable, column: &CatalogColumn) -> bool {
        let column_numbers = self.entries.get(&table.oid).and_then(|entry| entry.column_numbers.as_ref());
        self.options
            .is_column_published(column.generated, column_numbers.map(|numbers| numbers.contains(&column.number)))
    }

    pub fn iter_published_tables<'a>(&'a self, tables: &'a CatalogTables) -> impl Iterator<Item = &'a CatalogTable> {
        self.published_tables.keys().filter_map(|&oid| tables.get_table(oid))
    }

    /// The columns in the entry of `table` itself.
    pub fn get_entry_columns(&self, table: &CatalogTable) -> PublishedColumns {
        self.entries.get(&table.oid).map_or_else(PublishedColumns::default, |entry| PublishedColumns {
            column_list: entry.column_numbers.as_ref().map(|numbers| table.list_column_names(numbers)),
            filter_columns: table.list_column_names(&entry.filter_column_numbers),
        })
    }

    /// The columns in the entry that applies to the rows of `table`. None if they are not published.
    pub fn get_effective_columns(&self, tables: &CatalogTables, table: &CatalogTable) -> Option<PublishedColumns> {
        Some(self.get_entry_columns(tables.get_table(*self.published_as.get(&table.oid)?)?))
    }
}

impl PublicationOptions {
    /// The replica identity matters only for updates and deletes.
    pub fn needs_identity(&self) -> bool {
        self.operations.update || self.operations.delete
    }

    /// `is_listed` is None if the column's table has no column list.
    pub fn is_column_published(&self, generated: Option<GeneratedKind>, is_listed: Option<bool>) -> bool {
        match generated {
            None => is_listed.unwrap_or(true),
            Some(GeneratedKind::Stored) => {
                self.publishes_generated.is_some_and(|by_default| is_listed.unwrap_or(by_default))
            }
            Some(GeneratedKind::Virtual) => false,
        }
    }
}

impl PublishedColumns {
    pub fn is_column_published(&self, column: &CatalogColumn, options: &PublicationOptions) -> bool {
        let is_listed = self.column_list.as_ref().map(|names| names.contains(&column.name));
        options.is_column_published(column.generated, is_listed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::row::TableName;
    use crate::model::table_tree::TableNode;

    /// Tables 1 and 2 are plain. Table 3 has the partition 4, which has the partitions 5 and 6. Table 7 is partitioned
    /// and empty. Each table is in the schema with its own OID.
    fn resolve_published(via_root: bool, edit: impl Fn(&mut PublicationInfo)) -> Vec<(u32, Vec<u32>)> {
        let nodes = (1..).zip([None, None, None, Some(3), Some(4), Some(4), None]).map(|(oid, parent_oid)| {
            let node = TableNode {
                name: TableName::new("public", format!("t{oid}")),
                has_utf8_name: true,
                schema_oid: oid,
                is_partitioned: [3, 4, 7].contains(&oid),
                parent_oid,
                partition_oids: Vec::new(),
            };
            (oid, node)
        });
        let operations = PublishedOperations { insert: true, update: true, delete: true, truncate: true };
        let options = PublicationOptions { operations, via_root, publishes_generated: None };
        let mut publication = PublicationInfo::new("p", options);
        edit(&mut publication);
        publication.resolve_membership(&TableTree::new(nodes.collect()));
        publication.published_tables.into_iter().collect()
    }

    #[test]
    fn except_excludes_a_table_and_its_partitions_from_all_tables() {
        let exclude_tables = |publication: &mut PublicationInfo| {
            (publication.is_for_all_tables, publication.excluded_oids) = (true, [2, 3, 7].into());
        };
        for via_root in [false, true] {
            assert_eq!(resolve_published(via_root, exclude_tables), [(1, vec![1])]);
        }
    }

    #[test]
    fn partitions_are_published_as_the_topmost_included_ancestor_or_as_leaves() {
        let include_tables = |publication: &mut PublicationInfo| {
            publication.entries.extend([5, 7].map(|oid| (oid, PublicationEntry::default())));
            publication.schema_oids.insert(4);
        };
        assert_eq!(resolve_published(true, include_tables), [(4, vec![5, 6]), (7, vec![])]);
        assert_eq!(resolve_published(false, include_tables), [(5, vec![5]), (6, vec![6])]);
    }
}
