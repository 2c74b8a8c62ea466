//! The table definition inside a `table` record.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::column_type::ColumnTypeV1;
use super::common::{ErrorV1, TableNameV1};
use super::convert::{StoredForm, TextV1, declare_stored_struct};
use super::delivery::{PatternBindingV1, TableDeliveryV1};
use super::message_options::MessageOptionsV1;
use crate::model::binding::{BoundColumn, SectionBinding};
use crate::model::column_facts::{ColumnFacts, SourceType};
use crate::model::definition::{
    ColumnDefinition, ColumnMasking, EnumLabel, KeyColumn, LeafTable, PublishedOperations, TableDefinition,
};
use crate::model::mask::Mask;
use crate::model::topic_template::TopicTemplate;
use crate::model::traces::{SchemaTrace, TableTraces, TextStamp};

declare_stored_struct!(TableDefinitionV1 for TableDefinition {
    name: TableNameV1 = name,
    oid: u32 = oid,
    partitioned: bool = is_partitioned,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_partition: bool = is_partition,
    operations: PublishedOperationsV1 = operations,
    membership: i64 = membership_stamp,
    listed: bool = has_publication_entry,
    filter: Option<u32> = filter_oid,
    attributes: i64 = attributes_stamp,
    columns: Vec<ColumnDefinitionV1> = columns,
    withheld: Vec<(i16, String)> = withheld_columns,
    has_column_list: bool = has_column_list,
    last_column: i16 = last_column_number,
    last_dropped: i16 = last_dropped_number,
    key: Vec<KeyColumnV1> = key,
    unfinished: bool = lacks_replica_identity,
    droppable_key: Option<u32> = key_constraint_oid,
    leaves: Vec<LeafTableV1> = leaves,
    bindings: Vec<SectionBindingV1> = bindings,
    restricted: bool = is_restricted,
    wanted_filters: Vec<String> = expected_filters,
    topic: Option<TextV1<TopicTemplate>> = topic,
    tenant: Option<usize> = tenant_index,
    constants: BTreeMap<String, String> = constants,
    #[serde(default)]
    style: MessageOptionsV1 = message_options,
    #[serde(default, skip_serializing_if = "TableTracesV1::is_empty")]
    traces: TableTracesV1 = traces,
    #[serde(default, skip_serializing_if = "PatternBindingV1::is_empty")]
    patterns: PatternBindingV1 = pattern_binding,
    #[serde(default, skip_serializing_if = "TableDeliveryV1::is_default")]
    delivery: TableDeliveryV1 = delivery,
    problem: Option<ErrorV1> = error,
});

declare_stored_struct!(PublishedOperationsV1 for PublishedOperations {
    insert: bool = insert,
    update: bool = update,
    delete: bool = delete,
    truncate: bool = truncate,
});

declare_stored_struct!(ColumnDefinitionV1 for ColumnDefinition {
    number: i16 = number,
    name: String = name,
    type_oid: u32 = type_oid,
    base_oid: u32 = base_type_oid,
    dimensions: i32 = dimensions,
    ty: ColumnTypeV1 = column_type,
    as_text: bool = is_encoded_as_text,
    masking: Option<ColumnMaskingV1> = masking,
    backfilled: bool = has_missing_value,
    labels: Option<Vec<EnumLabelV1>> = enum_labels,
    nested: u64 = nested_type_hash,
    #[serde(skip_serializing_if = "Option::is_none")]
    facts: Option<ColumnFactsV1> = facts,
});

declare_stored_struct!(ColumnFactsV1 for ColumnFacts {
    source_type: SourceTypeV1 = source_type,
    not_null: bool = is_not_null,
    #[serde(skip_serializing_if = "Option::is_none")]
    default: Option<String> = default,
});

declare_stored_struct!(SourceTypeV1 for SourceType {
    name: String = declared_name,
    base: String = base_name,
    builtin: bool = is_builtin,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    array: bool = is_array,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    domain_elements: bool = has_domain_elements,
    typmod: i32 = typmod,
    #[serde(skip_serializing_if = "Option::is_none")]
    labels: Option<Vec<String>> = enum_labels,
});

declare_stored_struct!(ColumnMaskingV1 for ColumnMasking {
    mask: TextV1<Mask> = mask,
    secret: Option<String> = key_fingerprint,
});

declare_stored_struct!(EnumLabelV1 for EnumLabel {
    hash: u64 = hash,
    version: u32 = xmin,
});

declare_stored_struct!(KeyColumnV1 for KeyColumn {
    column: usize = column_index,
    cast: String = base_type_name,
    equals: String = equality_operator,
    #[serde(skip_serializing_if = "Option::is_none")]
    collation: Option<String> = collation,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_container: bool = is_container,
});

declare_stored_struct!(LeafTableV1 for LeafTable {
    oid: u32 = oid,
    name: TableNameV1 = name,
    filenode: u32 = filenode,
    membership: i64 = membership_stamp,
    native: bool = is_fully_streamed,
    readable: bool = is_directly_readable,
});

declare_stored_struct!(SectionBindingV1 for SectionBinding {
    section: TableNameV1 = section,
    oid: u32 = oid,
    first_name: TableNameV1 = first_name,
    revision: u64 = revision,
    columns: Vec<BoundColumnV1> = columns,
    allowed: Option<Vec<String>> = allowed_names,
});

declare_stored_struct!(BoundColumnV1 for BoundColumn {
    number: Option<i16> = number,
    names: Vec<String> = names,
    admitted: bool = is_admitted,
    allowed_as: Option<String> = allowed_as,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    unconfirmed: bool = is_unconfirmed,
});

declare_stored_struct!(TableTracesV1 for TableTraces {
    schema: Option<SchemaTraceV1> = schema,
    renamed_enums: Vec<i16> = renamed_enum_columns,
    texts: BTreeMap<u32, TextStampV1> = text_stamps,
});

declare_stored_struct!(SchemaTraceV1 for SchemaTrace {
    row_count: u64 = row_count,
    last_oid: u32 = last_oid,
    pending: Option<String> = pending_writers,
});

declare_stored_struct!(TextStampV1 for TextStamp {
    last_oid: u32 = last_oid,
    hash: i64 = hash,
    revision: u64 = revision,
});

impl StoredForm<Arc<ColumnFacts>> for ColumnFactsV1 {
    fn from_runtime(facts: &Arc<ColumnFacts>) -> Self {
        StoredForm::<ColumnFacts>::from_runtime(facts)
    }

    fn into_runtime(self) -> Arc<ColumnFacts> {
        Arc::new(self.into_runtime())
    }
}

impl Default for TableTracesV1 {
    fn default() -> Self {
        Self::from_runtime(&TableTraces::default())
    }
}

impl TableTracesV1 {
    fn is_empty(&self) -> bool {
        self.schema.is_none() && self.renamed_enums.is_empty() && self.texts.is_empty()
    }
}
