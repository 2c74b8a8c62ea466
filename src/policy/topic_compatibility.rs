//! Detects the changes after which a row's new records would not replace its old ones: another key, topic, partition
//! or format.

use crate::error::{Error, ErrorCode};
use crate::model::definition::{ColumnDefinition, TableDefinition};
use crate::model::message_options::ChangeEffect;
use crate::model::table_record::TableRecord;
use crate::model::topic_template::TopicPart;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IncompatibleChange {
    Topic,
    /// A `[messages]` setting, by its key.
    Setting(&'static str),
    Key,
    PartitionColumns,
}

impl IncompatibleChange {
    pub(super) fn build_error(self, old: &TableDefinition, new: &TableDefinition) -> Error {
        let table = &new.name;
        let cause = match self {
            Self::Topic => format!("the `topic` of {table} has changed"),
            Self::Setting(key) => format!("the `{key}` of {table} has changed, and no consumer reads both"),
            Self::Key => format!(
                "the key of {table} has changed in its columns, types, masks or constants: it was {} and is {}",
                format_columns(old.iter_record_key_columns()),
                format_columns(new.iter_record_key_columns())
            ),
            Self::PartitionColumns => format!(
                "the `partition_by` of {table} has changed in its columns or masks: it was {} and is {}",
                format_columns(old.iter_partition_columns()),
                format_columns(new.iter_partition_columns())
            ),
        };
        let flag = if old.delivery.is_append_only() { "" } else { " --purge" };
        let mend = format!("undo the change, or run `pgsluice resync {}{flag}`", table.to_shell_word());
        Error::new(ErrorCode::IncompatibleTableChange, cause, mend).with_table(table)
    }
}

fn format_columns<'a>(columns: impl Iterator<Item = &'a ColumnDefinition>) -> String {
    let names = Vec::from_iter(columns.map(|column| column.name.as_str()));
    if names.is_empty() { "none".into() } else { format!("({})", names.join(", ")) }
}

pub(super) fn find_incompatible_change(record: &TableRecord, new: &TableDefinition) -> Option<IncompatibleChange> {
    let old = &record.definition;
    if !has_same_topics(old, new) {
        Some(IncompatibleChange::Topic)
    } else if let Some(key) = old.message_options.find_change(&new.message_options, ChangeEffect::Purge) {
        Some(IncompatibleChange::Setting(key))
    } else if !has_same_key(record, new) {
        Some(IncompatibleChange::Key)
    } else {
        (!has_same_partition_columns(old, new)).then_some(IncompatibleChange::PartitionColumns)
    }
}

/// A change of type is no such change: its repair moves the rows whose text has changed.
fn has_same_partition_columns(old: &TableDefinition, new: &TableDefinition) -> bool {
    old.delivery.partition_columns.len() == new.delivery.partition_columns.len()
        && old.iter_partition_columns().zip(new.iter_partition_columns()).all(|(old_column, new_column)| {
            is_same_column((old, old_column), (new, new_column)) && old_column.masking == new_column.masking
        })
}

/// Whether `new` encodes each row's key to the same bytes as the stored key schema.
fn has_same_key(record: &TableRecord, new: &TableDefinition) -> bool {
    let (old, key_fields) = (&record.definition, record.key_schema.as_ref().map_or(&[][..], |schema| &schema.fields));
    let mut column_pairs = key_fields.iter().zip(old.iter_key_columns().zip(new.iter_key_columns()));
    key_fields.len() == new.key.len()
        && has_same_record_key(old, new)
        && (key_fields.is_empty() || old.constants == new.constants)
        && column_pairs.all(|(field, (old_column, new_column))| {
            is_same_column((old, old_column), (new, new_column))
                && field.column_type.has_same_key_encoding(&new_column.column_type)
                && old_column.masking == new_column.masking
        })
        && old.has_same_key_description(new)
}

/// Compares what a chosen key, a route and `exempt_keys` do to the key.
fn has_same_record_key(old: &TableDefinition, new: &TableDefinition) -> bool {
    let get_key_mask = |definition: &TableDefinition, column: &ColumnDefinition| {
        column.masking.clone().filter(|_| !definition.pattern_binding.is_exempt_in_key(column.number))
    };
    old.delivery.message_key.len() == new.delivery.message_key.len()
        && (!new.has_record_key() || old.delivery.key_constants == new.delivery.key_constants)
        && old.iter_record_key_columns().zip(new.iter_record_key_columns()).all(|(old_column, new_column)| {
            is_same_column((old, old_column), (new, new_column))
                && get_key_mask(old, old_column) == get_key_mask(new, new_column)
        })
}

/// A column is identified by its number within one table, and by its name across tables.
fn is_same_column(
    (old, old_column): (&TableDefinition, &ColumnDefinition),
    (new, new_column): (&TableDefinition, &ColumnDefinition),
) -> bool {
    old_column.name == new_column.name || (old.oid, old_column.number) == (new.oid, new_column.number)
}

/// The tenant column may have been renamed, in the table and in the config.
pub(super) fn has_same_topics(old: &TableDefinition, new: &TableDefinition) -> bool {
    let [old_parts, new_parts] = [old, new].map(|definition| {
        let parts = definition.topic.iter().flat_map(|template| template.split_parts());
        parts.map(|part| Some(part).filter(|part| !matches!(part, TopicPart::Column(_))))
    });
    old_parts.eq(new_parts)
        && old.delivery.is_outbox == new.delivery.is_outbox
        && old.tenant_index.zip(new.tenant_index).is_none_or(|(old_index, new_index)| {
            is_same_column((old, &old.columns[old_index]), (new, &new.columns[new_index]))
        })
}

/// Whether an incompatible change must delete the old topics. A compacted topic rejects null keys and a keyless topic
/// has one partition, so neither can become the other; and a sweep's deletes would send a key that is now withheld or
/// masked.
pub fn requires_new_topics(old: &TableDefinition, new: &TableDefinition) -> bool {
    let is_now_protected = |old_column: &ColumnDefinition| {
        let new_column = new.columns.iter().find(|column| column.name == old_column.name);
        new_column.map_or(new.is_restricted, |column| column.masking != old_column.masking)
    };
    old.key.is_empty() != new.key.is_empty()
        || old.delivery.message_key.is_empty() != new.delivery.message_key.is_empty()
        || !has_same_topics(old, new)
        || old.message_options.find_change(&new.message_options, ChangeEffect::NewTopics).is_some()
        || old.iter_key_columns().any(is_now_protected)
}
