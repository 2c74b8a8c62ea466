//! Decides whether a change of definition may have altered published rows without events, and so requires a repair.
//!
//! Only a change that provably alters no row is exempt, whatever statements caused it: the two definitions may be weeks
//! and many migrations apart.

use crate::model::definition::{ColumnDefinition, TableDefinition};
use crate::model::message_options::ChangeEffect;

const TEXT_OID: u32 = 25;
const VARCHAR_OID: u32 = 1043;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RepairReason {
    Republished,
    RetainedRows,
    TableReplaced,
    MembershipChanged,
    FilterSuspended,
    TextSourceChanged,
    PrimaryKeyRecreated,
    ConstantsChanged,
    SkippedOperationsSent,
    TimestampsChanged,
    MessageSettingChanged,
    ColumnRemoved,
    ColumnRenamed,
    MaskChanged,
    TypeChanged,
    NestedTypeChanged,
    NewLabelRenamed,
    ColumnAddedWithValues,
    ColumnAddedWithNestedType,
    ColumnAddedAndDropped,
    TableRewritten,
    PartitionAttached,
    PartitionReattached,
    PartitionRewritten,
    /// Returned only if no other reason applies.
    PartitionRemoved,
}

impl RepairReason {
    /// A clause whose subject, if it is "it", is the table.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Republished => "it is back in the publication",
            Self::RetainedRows => "rows were removed without a DELETE, and `archive` is false",
            Self::TableReplaced => "another table took its name",
            Self::MembershipChanged => "its publication entry or the publication's options changed",
            Self::FilterSuspended => "its schema was temporarily in the publication, which suspends its row filter",
            Self::TextSourceChanged => "an object or setting that the text of its values depends on changed",
            Self::PrimaryKeyRecreated => "its primary key was recreated",
            Self::SkippedOperationsSent => "an operation that `skip` listed is sent now",
            Self::ConstantsChanged => "its constants changed",
            Self::TimestampsChanged => "its `timestamps` changed",
            Self::MessageSettingChanged => "one of its `[messages]` settings changed",
            Self::ColumnRemoved => "a column was dropped or withheld",
            Self::ColumnRenamed => "a column was dropped or renamed",
            Self::MaskChanged => "a column's mask changed",
            Self::TypeChanged => "a column's type changed",
            Self::NestedTypeChanged => "a column's enum or composite type changed",
            Self::NewLabelRenamed => "a new label of a column's enum was renamed",
            Self::ColumnAddedWithValues => "a column was added with values",
            Self::ColumnAddedWithNestedType => "a column was added whose type may have changed since",
            Self::ColumnAddedAndDropped => "a column was added and dropped",
            Self::TableRewritten => "it was rewritten",
            Self::PartitionAttached => "a partition was attached",
            Self::PartitionReattached => "a partition was attached again",
            Self::PartitionRewritten => "a partition was truncated or rewritten",
            Self::PartitionRemoved => "a partition was detached or dropped",
        }
    }
}

pub fn find_repair_reason(old: &TableDefinition, new: &TableDefinition) -> Option<RepairReason> {
    let has_changed_text = new.traces.text_stamps.iter().any(|(type_oid, new_stamp)| {
        old.traces.text_stamps.get(type_oid).is_some_and(|old_stamp| old_stamp.revision != new_stamp.revision)
    });
    if old.oid != new.oid {
        Some(RepairReason::TableReplaced)
    } else if old.membership_stamp != new.membership_stamp {
        Some(RepairReason::MembershipChanged)
    } else if new.may_have_changed_filter(old) {
        Some(RepairReason::FilterSuspended)
    } else if has_changed_text {
        Some(RepairReason::TextSourceChanged)
    } else if old.key_constraint_oid.zip(new.key_constraint_oid).is_some_and(|(old_oid, new_oid)| old_oid != new_oid) {
        Some(RepairReason::PrimaryKeyRecreated)
    } else if new.delivery.sends_more_operations_than(&old.delivery) {
        Some(RepairReason::SkippedOperationsSent)
    } else if !old.pattern_binding.iter_key_only_numbers().eq(new.pattern_binding.iter_key_only_numbers()) {
        Some(RepairReason::ColumnRemoved)
    } else if old.constants != new.constants {
        Some(RepairReason::ConstantsChanged)
    } else if new.has_different_types_in_mode(old.message_options.timestamps) {
        Some(RepairReason::TimestampsChanged)
    } else if old.message_options.find_change(&new.message_options, ChangeEffect::Repair).is_some() {
        Some(RepairReason::MessageSettingChanged)
    } else {
        let compare_storage = if new.is_partitioned { compare_partitions } else { compare_filenodes };
        compare_columns(old, new).or_else(|| compare_storage(old, new))
    }
}

fn compare_columns(old: &TableDefinition, new: &TableDefinition) -> Option<RepairReason> {
    let Some((kept_columns, added_columns)) = new.columns.split_at_checked(old.columns.len()) else {
        return Some(RepairReason::ColumnRemoved);
    };
    if let Some(reason) = old.columns.iter().zip(kept_columns).find_map(|(old, new)| compare_column(old, new)) {
        return Some(reason);
    }
    // A label that is added, used, renamed and added again looks like two new labels.
    let count_labels = |column: &ColumnDefinition| column.enum_labels.as_ref().map_or(0, Vec::len);
    let has_two_new_labels = |new_column: &ColumnDefinition| {
        let old_column = old.columns.iter().find(|column| column.number == new_column.number);
        count_labels(new_column) > old_column.map_or(0, count_labels) + 1
    };
    let mut renamed_enums =
        new.columns.iter().filter(|column| new.traces.renamed_enum_columns.contains(&column.number));
    if renamed_enums.any(has_two_new_labels) {
        Some(RepairReason::NewLabelRenamed)
    } else if added_columns.iter().any(|column| column.has_missing_value || column.number <= old.last_column_number) {
        Some(RepairReason::ColumnAddedWithValues)
    } else if added_columns.iter().any(|column| column.nested_type_hash != 0) {
        Some(RepairReason::ColumnAddedWithNestedType)
    } else if new.last_dropped_number > old.last_column_number && !new.has_column_list {
        Some(RepairReason::ColumnAddedAndDropped)
    } else {
        None
    }
}

fn compare_column(old: &ColumnDefinition, new: &ColumnDefinition) -> Option<RepairReason> {
    let has_same_text = old.base_type_oid == new.base_type_oid
        || [old, new].iter().all(|column| matches!(column.base_type_oid, TEXT_OID | VARCHAR_OID));
    let has_old_labels = old.enum_labels.iter().flatten().all(|label| new.find_label(label.hash) == Some(label));
    if old.number != new.number || old.name != new.name {
        Some(RepairReason::ColumnRenamed)
    } else if old.masking != new.masking {
        Some(RepairReason::MaskChanged)
    } else if !has_same_text || !old.column_type.can_widen_to(&new.column_type) || has_new_unit(old, new) {
        Some(RepairReason::TypeChanged)
    } else if !has_old_labels || old.nested_type_hash != new.nested_type_hash {
        Some(RepairReason::NestedTypeChanged)
    } else {
        None
    }
}

/// In Debezium's dialect, the precision of a time selects its unit or its padding.
fn has_new_unit(old: &ColumnDefinition, new: &ColumnDefinition) -> bool {
    let types = old.facts.as_ref().zip(new.facts.as_ref()).map(|(old, new)| (&old.source_type, &new.source_type));
    types.is_some_and(|(old, new)| old.typmod != new.typmod && new.is_builtin && new.base_name.starts_with("time"))
}

/// Attaching or detaching a partition produces no events, and the catalog does not distinguish a partition's TRUNCATE
/// from its VACUUM FULL.
fn compare_partitions(old: &TableDefinition, new: &TableDefinition) -> Option<RepairReason> {
    let mut has_removed_partition = false;
    for old_leaf in &old.leaves {
        match new.get_leaf(old_leaf.oid) {
            Some(leaf) if leaf.membership_stamp != old_leaf.membership_stamp => {
                return Some(RepairReason::PartitionReattached);
            }
            Some(leaf) if leaf.filenode != old_leaf.filenode => return Some(RepairReason::PartitionRewritten),
            Some(_) => {}
            None => has_removed_partition = true,
        }
    }
    if new.leaves.iter().any(|leaf| !leaf.is_fully_streamed && old.get_leaf(leaf.oid).is_none()) {
        return Some(RepairReason::PartitionAttached);
    }
    has_removed_partition.then_some(RepairReason::PartitionRemoved)
}

/// A new filenode with unchanged columns is a VACUUM FULL, or a TRUNCATE that the stream carries. A table that the
/// publication does not list may also have been set unlogged and back.
fn compare_filenodes(old: &TableDefinition, new: &TableDefinition) -> Option<RepairReason> {
    let has_new_filenode = old.leaves.iter().zip(&new.leaves).any(|(old, new)| old.filenode != new.filenode);
    let may_have_changed_rows = old.attributes_stamp != new.attributes_stamp || !new.has_publication_entry;
    (has_new_filenode && may_have_changed_rows).then_some(RepairReason::TableRewritten)
}
