//! A table as the system catalog describes it, independent of any publication: columns, unique indexes and replica
//! identity.

use std::collections::BTreeMap;
use std::iter::successors;
use std::ops::Index;

use super::definition::KeyColumn;
use super::row::TableName;

/// Tables by OID. Each OID in a table's `partition_oids` is one of them.
#[derive(Clone, Default)]
pub struct CatalogTables(BTreeMap<u32, CatalogTable>);

#[derive(Clone)]
pub struct CatalogTable {
    pub oid: u32,
    pub name: TableName,
    pub is_partitioned: bool,
    pub parent_oid: Option<u32>,
    /// The direct partitions that are in the same [`CatalogTables`], which fills this in.
    pub partition_oids: Vec<u32>,
    /// True if it has children by plain inheritance, which are separate tables.
    pub has_inheritance_children: bool,
    pub identity: ReplicaIdentity,
    /// In table order, without dropped columns.
    pub columns: Vec<CatalogColumn>,
    /// The highest number of a dropped column, or zero.
    pub last_dropped_number: i16,
    /// The primary key first, then by ascending column count.
    pub indexes: Vec<UniqueIndex>,
    /// The columns of the primary key or else of the first unique index, as Debezium selects them. They may be nullable,
    /// and the index may be partial or deferrable. Read only for Debezium's dialect.
    pub debezium_key_columns: Vec<String>,
    pub owner: String,
    /// True if the session's role may alter it.
    pub is_owned: bool,
    pub has_row_security: bool,
    /// As of its last VACUUM or ANALYZE, if it has had one.
    pub size: Option<TableSize>,
    pub stamps: TableStamps,
}

/// The values from which a definition detects changes. They are read only for a snapshot that is to be resolved.
#[derive(Clone, Default)]
pub struct TableStamps {
    pub membership_stamp: i64,
    pub attributes_stamp: i64,
    pub filenode: u32,
    /// True if the session's role can read all its rows without going through its root.
    pub is_directly_readable: bool,
    /// True if it was created with PARTITION OF, and never attached.
    pub is_created_as_partition: bool,
    /// The names of the columns that have `pg_attribute.atthasmissing`.
    pub missing_value_columns: Vec<String>,
}

#[derive(Clone, Copy, Default)]
pub struct TableSize {
    pub row_count: u64,
    pub byte_count: u64,
}

#[derive(Clone, Default)]
pub struct CatalogColumn {
    pub number: i16,
    pub name: String,
    /// If false, `name` contains octal escapes and cannot be used in SQL.
    pub has_utf8_name: bool,
    pub type_oid: u32,
    pub typmod: i32,
    pub dimensions: i32,
    /// True for a variable-length type with no declared limit.
    pub is_unbounded: bool,
    pub is_not_null: bool,
    /// As SQL. Read only for Debezium's dialect, and never for a generated column.
    pub default_expression: Option<String>,
    pub generated: Option<GeneratedKind>,
    /// The numbers of the columns from which it is generated.
    pub input_numbers: Vec<i16>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum GeneratedKind {
    Stored,
    Virtual,
}

/// A unique index without a predicate or expressions. Deferrable ones are omitted, because two rows can share their
/// value within a transaction.
#[derive(Clone, Default)]
pub struct UniqueIndex {
    pub name: String,
    /// Without its INCLUDE columns.
    pub columns: Vec<String>,
    pub is_primary: bool,
    /// True if the table's replica identity setting selects this index.
    pub is_identity: bool,
    /// False until a concurrent build has finished, or until every partition's index has been attached.
    pub is_valid: bool,
    /// The OID of its primary key constraint. Read with [`TableStamps`].
    pub constraint_oid: Option<u32>,
    /// How each of `columns` is compared, with `column_index` unset. Read with [`TableStamps`].
    pub key_columns: Vec<KeyColumn>,
}

/// The columns of the old row that an update or a delete carries.
#[derive(Clone, PartialEq)]
pub enum ReplicaIdentity {
    Missing,
    Columns(Vec<String>),
    Full,
}

impl CatalogTables {
    pub fn new(mut tables: BTreeMap<u32, CatalogTable>) -> Self {
        let partition_links = Vec::from_iter(tables.values().filter_map(|table| Some((table.parent_oid?, table.oid))));
        for (parent_oid, oid) in partition_links {
            tables.entry(parent_oid).and_modify(|parent| parent.partition_oids.push(oid));
        }
        Self(tables)
    }

    pub fn get_table(&self, oid: u32) -> Option<&CatalogTable> {
        self.0.get(&oid)
    }

    pub fn get_table_mut(&mut self, oid: u32) -> Option<&mut CatalogTable> {
        self.0.get_mut(&oid)
    }

    /// In ascending OID order.
    pub fn iter(&self) -> impl Iterator<Item = &CatalogTable> {
        self.0.values()
    }

    /// Yields `table`, then its ancestors up to the root.
    pub fn iter_lineage<'a>(&'a self, table: &'a CatalogTable) -> impl Iterator<Item = &'a CatalogTable> {
        successors(Some(table), |table| self.get_table(table.parent_oid?))
    }

    /// The tables that store the rows of `table`: its partitions at any depth, or itself.
    pub fn list_leaves<'a>(&'a self, table: &'a CatalogTable) -> Vec<&'a CatalogTable> {
        if !table.is_partitioned {
            return vec![table];
        }
        table.partition_oids.iter().flat_map(|&oid| self.list_leaves(&self[oid])).collect()
    }

    pub fn estimate_size(&self, table: &CatalogTable) -> Option<TableSize> {
        self.list_leaves(table).into_iter().filter_map(|leaf| leaf.size).reduce(|total, size| TableSize {
            row_count: total.row_count + size.row_count,
            byte_count: total.byte_count + size.byte_count,
        })
    }
}

impl Index<u32> for CatalogTables {
    type Output = CatalogTable;

    fn index(&self, oid: u32) -> &CatalogTable {
        &self.0[&oid]
    }
}

impl CatalogTable {
    pub fn find_column(&self, name: &str) -> Option<&CatalogColumn> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// Skips each of `numbers` that belongs to no column.
    pub fn list_column_names(&self, numbers: &[i16]) -> Vec<String> {
        let find_by_number = |&number| self.columns.iter().find(|column| column.number == number);
        numbers.iter().filter_map(find_by_number).map(|column| column.name.clone()).collect()
    }

    pub fn get_primary_key(&self) -> Option<&Vec<String>> {
        self.indexes.iter().find(|index| index.is_primary && index.is_valid).map(|index| &index.columns)
    }

    /// A new partition inherits its parent's primary key, but never its replica identity.
    pub fn get_new_partition_identity(&self) -> ReplicaIdentity {
        self.get_primary_key().cloned().map_or(ReplicaIdentity::Missing, ReplicaIdentity::Columns)
    }
}

impl ReplicaIdentity {
    /// The columns of its index. Empty for `Full`, which cannot be combined with a column list.
    pub fn get_columns(&self) -> &[String] {
        if let Self::Columns(columns) = self { columns } else { &[] }
    }

    pub fn has_columns(&self, names: &[String]) -> bool {
        match self {
            Self::Missing => false,
            Self::Columns(columns) => names.iter().all(|name| columns.contains(name)),
            Self::Full => true,
        }
    }
}
