//! pgoutput's Relation message: a table as it was at one LSN. It has column names, but no column numbers.

use super::row::TableName;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relation {
    pub oid: u32,
    pub name: TableName,
    /// As `pg_class.relreplident`.
    pub replica_identity: u8,
    pub columns: Vec<RelationColumn>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RelationColumn {
    pub name: String,
    pub type_oid: u32,
    pub typmod: i32,
    pub is_in_identity: bool,
}
