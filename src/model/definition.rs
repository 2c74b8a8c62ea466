//! The definition of a published table: its catalog rows combined with the config's rules.
//!
//! A definition is stored in the state topic, so that the next start can detect what changed while the pipeline was
//! down. A column that is not in `columns` is never read by a load and never passed to an encoder.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::binding::SectionBinding;
use super::column_facts::ColumnFacts;
use super::column_type::ColumnType;
use super::delivery::TableDelivery;
use super::mask::Mask;
use super::message_options::MessageOptions;
use super::pattern_binding::PatternBinding;
use super::row::TableName;
use super::topic_template::TopicTemplate;
use super::traces::TableTraces;
use crate::error::{Error, ErrorCode};

#[derive(Clone, Debug, PartialEq)]
pub struct TableDefinition {
    pub name: TableName,
    pub oid: u32,
    pub is_partitioned: bool,
    /// True for a partition that is published under its own name.
    pub is_partition: bool,
    pub operations: PublishedOperations,
    /// A hash of the catalog rows that put the table in the publication. A change that is undone still changes it.
    pub membership_stamp: i64,
    /// True if the publication lists the table, in which case PostgreSQL refuses `SET UNLOGGED` on it.
    pub has_publication_entry: bool,
    /// The OID of the `pg_publication_rel` row whose row filter applies.
    pub filter_oid: Option<u32>,
    /// A hash of the `xmin` of each of the table's `pg_attribute` rows.
    pub attributes_stamp: i64,
    /// The columns that are sent to Kafka, in table order.
    pub columns: Vec<ColumnDefinition>,
    /// The columns that the server publishes and the config withholds.
    pub withheld_columns: ColumnList,
    pub has_column_list: bool,
    /// The highest column number ever used.
    pub last_column_number: i16,
    /// The highest number of a dropped column, or zero.
    pub last_dropped_number: i16,
    /// Empty if the table has no usable key.
    pub key: Vec<KeyColumn>,
    /// True if the table has no key and no replica identity. The application cannot update it, so it is still being
    /// set up.
    pub lacks_replica_identity: bool,
    /// The OID of the primary key constraint, if that is the key. While the constraint was dropped, two rows may have
    /// shared a key, and the delete of one removed both from the topic.
    pub key_constraint_oid: Option<u32>,
    /// The tables that store its rows, in ascending OID order: its partitions, or itself.
    pub leaves: Vec<LeafTable>,
    /// The config sections that apply. The first gives the table's settings.
    pub bindings: Vec<SectionBinding>,
    pub pattern_binding: PatternBinding,
    /// True if one of `bindings` withholds, masks or filters anything, or `[rules]` has a rule for columns.
    pub is_restricted: bool,
    /// Each `where` of the config that the row filter must equal.
    pub expected_filters: Vec<String>,
    pub topic: Option<TopicTemplate>,
    /// The index in `columns` of the column whose value selects the topic.
    pub tenant_index: Option<usize>,
    pub constants: BTreeMap<String, String>,
    pub message_options: Arc<MessageOptions>,
    pub delivery: TableDelivery,
    pub traces: TableTraces,
    /// Why the table cannot be streamed. A definition with an error blocks the pipeline.
    pub error: Option<Error>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PublishedOperations {
    pub insert: bool,
    pub update: bool,
    pub delete: bool,
    pub truncate: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ColumnDefinition {
    pub number: i16,
    pub name: String,
    pub type_oid: u32,
    /// `type_oid` with all domains resolved.
    pub base_type_oid: u32,
    pub dimensions: i32,
    pub column_type: ColumnType,
    /// True if the `text` setting or a mask overrides the column's type.
    pub is_encoded_as_text: bool,
    pub masking: Option<ColumnMasking>,
    /// `pg_attribute.atthasmissing`: rows older than the column show a default that no event carried.
    pub has_missing_value: bool,
    /// Set for an enum, and sorted by hash.
    pub enum_labels: Option<Vec<EnumLabel>>,
    /// A hash of the enums and composites nested in its type, whose changes alter its text. Zero if there are none.
    pub nested_type_hash: u64,
    /// Set in Debezium's dialect.
    pub facts: Option<Arc<ColumnFacts>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ColumnMasking {
    pub mask: Mask,
    /// The fingerprint of the HMAC key or the salt, because another one produces other values.
    pub key_fingerprint: Option<String>,
}

/// Column numbers and names, in table order.
pub type ColumnList = Vec<(i16, String)>;

#[derive(Clone, Debug, PartialEq)]
pub struct EnumLabel {
    /// A hash of the label's text, which may be withheld and so is not stored.
    pub hash: u64,
    /// The `xmin` of its `pg_enum` row, which a rename changes.
    pub xmin: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeyColumn {
    /// An index into [`TableDefinition::columns`].
    pub column_index: usize,
    /// The SQL name of the column's type, with all domains resolved.
    pub base_type_name: String,
    /// The index's equality operator, as SQL.
    pub equality_operator: String,
    /// The index's collation as SQL, if it differs from the column's.
    pub collation: Option<String>,
    /// True for an array, composite or range of user-defined types, whose input function may check domain constraints.
    pub is_container: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LeafTable {
    pub oid: u32,
    pub name: TableName,
    pub filenode: u32,
    /// Like [`TableDefinition::membership_stamp`], including the `pg_inherits` rows from this leaf to its root.
    pub membership_stamp: i64,
    /// True if it was created as a partition of this root and never rewritten, so the stream has carried all its rows.
    pub is_fully_streamed: bool,
    /// If false, it is read through its root, whose privileges suffice.
    pub is_directly_readable: bool,
}

impl TableDefinition {
    /// The config section that gives the table's settings.
    pub fn get_section(&self) -> Option<&TableName> {
        self.bindings.first().map(|binding| &binding.section)
    }

    /// The columns that the server publishes, including the withheld ones.
    pub fn list_published_columns(&self) -> ColumnList {
        let mut columns = self.withheld_columns.clone();
        columns.extend(self.columns.iter().map(|column| (column.number, column.name.clone())));
        columns.sort();
        columns
    }

    pub fn iter_key_columns(&self) -> impl Iterator<Item = &ColumnDefinition> {
        self.key.iter().map(|key_column| &self.columns[key_column.column_index])
    }

    /// Whether the server may have decoded changes under another row filter since `earlier` was read.
    pub fn may_have_changed_filter(&self, earlier: &Self) -> bool {
        self.membership_stamp != earlier.membership_stamp || self.traces.may_have_published_schema(&earlier.traces)
    }

    /// The columns that no rule withholds, but that are withheld until the config names them.
    pub fn list_unconfirmed_columns(&self) -> BTreeSet<&str> {
        self.bindings.iter().flat_map(SectionBinding::list_unconfirmed_columns).collect()
    }

    /// `columns` is a noun phrase that names the unconfirmed columns.
    pub fn build_unconfirmed_error(&self, columns: &str) -> Error {
        let cause = format!(
            "{} withholds {columns}: a column is withheld if it is generated from a withheld or masked column, or if \
             its topic did not carry it unmasked when the state was lost",
            self.name
        );
        let mend = format!(
            "in [tables.{:?}], list all columns that may be sent under `columns`, or name each such column under \
             `mask` or `never`",
            self.get_section().unwrap_or(&self.name).to_string()
        );
        Error::new(ErrorCode::ColumnUnconfirmed, cause, mend).with_table(&self.name)
    }

    pub fn get_leaf(&self, oid: u32) -> Option<&LeafTable> {
        self.leaves.binary_search_by_key(&oid, |leaf| leaf.oid).ok().map(|index| &self.leaves[index])
    }

    /// Without a key or without updates, the stream cannot correct a row that a load read too early or missed, so the
    /// whole table must be read from one snapshot.
    pub fn needs_snapshot_load(&self) -> bool {
        self.key.is_empty() || !self.operations.update
    }
}

impl LeafTable {
    /// A table's initial filenode equals its OID.
    pub fn is_rewritten(&self) -> bool {
        self.filenode != self.oid
    }
}

impl ColumnDefinition {
    pub fn get_mask(&self) -> Option<Mask> {
        self.masking.as_ref().map(|masking| masking.mask)
    }

    pub fn has_label(&self, text: &[u8]) -> bool {
        self.find_label(xxh3_64(text)).is_some()
    }

    pub fn find_label(&self, hash: u64) -> Option<&EnumLabel> {
        let labels = self.enum_labels.as_ref()?;
        labels.binary_search_by_key(&hash, |label| label.hash).ok().map(|index| &labels[index])
    }
}
