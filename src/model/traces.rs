//! Traces: evidence of changes that a table's visible catalog rows do not show.
//!
//! They come from dead catalog rows, and from the objects and settings on which the text of a value depends.

use std::collections::{BTreeMap, BTreeSet};

/// By type OID: each object's OID and the hash of its text, in ascending OID order.
pub type ObjectHashes = BTreeMap<u32, Vec<(u32, i64)>>;

/// The traces of all published tables, as of one catalog poll.
#[derive(Clone, Debug, Default)]
pub struct CatalogTraces {
    /// By OID, for the schemas of tables that have a row filter.
    pub schemas: BTreeMap<u32, SchemaTrace>,
    /// The enum types that have had a label renamed since the position of the oldest slot.
    pub renamed_enum_oids: BTreeSet<u32>,
    pub object_hashes: ObjectHashes,
    /// The `object_hashes` of the previous snapshot.
    pub previous_object_hashes: ObjectHashes,
}

/// The traces that are stored in one table's definition. Empty for most tables.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TableTraces {
    /// Set only for a table with a row filter.
    pub schema: Option<SchemaTrace>,
    /// The numbers of the columns whose type is in [`CatalogTraces::renamed_enum_oids`].
    pub renamed_enum_columns: Vec<i16>,
    /// By type OID, for the types in its columns whose text depends on other objects.
    pub text_stamps: BTreeMap<u32, TextStamp>,
}

/// The rows of `pg_publication_namespace` for one schema and the publication, at least one of which is not visible.
#[derive(Clone, Debug, PartialEq)]
pub struct SchemaTrace {
    pub row_count: u64,
    /// The highest OID in that catalog, dead rows included. It increases even if a new row only replaces a vacuumed
    /// one.
    pub last_oid: u32,
    /// Identifies the transactions that are altering the publication, whose rows may yet become visible.
    pub pending_writers: Option<String>,
}

/// Summarizes the texts of one type's values, such as the names that a `regclass` can show.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TextStamp {
    /// The highest OID of the objects in `hash`.
    pub last_oid: u32,
    pub hash: i64,
    /// Incremented when the text of an existing object changes. A new object changes no stored value.
    pub revision: u64,
}

impl TableTraces {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether the table's schema may have been in the publication at any time since `earlier` was read.
    pub fn may_have_published_schema(&self, earlier: &Self) -> bool {
        match (&earlier.schema, &self.schema) {
            (_, None) => false,
            (None, Some(_)) => true,
            (Some(old), Some(new)) => {
                new.row_count > old.row_count
                    || new.last_oid > old.last_oid
                    || (old.pending_writers.is_some() && old.pending_writers != new.pending_writers)
            }
        }
    }
}
