//! Compares the partition count that a topic's keys are distributed over with the topic's own and the configured one.
//!
//! Another count moves keys to other partitions, where their records would not replace the old ones. So only a purge,
//! which loads every row and then removes the older records, adopts it.

use std::collections::BTreeMap;

use crate::config::{Config, TableConfig, is_pattern};
use crate::error::{Error, ErrorCode};
use crate::model::definition::TableDefinition;
use crate::model::table_progress::TableProgress;
use crate::model::table_record::TableRecord;

/// The counts of one topic of a table with a key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PartitionCounts<'a> {
    pub topic: &'a str,
    pub used_count: i32,
    pub actual_count: i32,
    pub configured_count: Option<i32>,
}

impl PartitionCounts<'_> {
    /// The count that a purge adopts. Kafka cannot remove a partition, and `topics.create = false` forbids adding one.
    pub fn get_target_count(&self, config: &Config) -> i32 {
        self.configured_count.filter(|_| config.topics.create).unwrap_or(0).max(self.actual_count)
    }

    fn is_consistent(&self) -> bool {
        self.used_count == self.actual_count && self.configured_count.is_none_or(|count| count == self.actual_count)
    }
}

/// A stored definition lacks a section that was added to the config since.
fn find_settings<'a>(definition: &TableDefinition, config: &'a Config) -> &'a TableConfig {
    let bound_section = definition.get_section().filter(|section| config.tables.contains_key(section));
    let named_section = bound_section.filter(|section| !is_pattern(section));
    config.get_section_config(named_section.or(config.find_section(&definition.name)).or(bound_section))
}

/// `partitions` for the table's topics. None for a keyless table, whose records need one partition for their order.
pub fn get_configured_partition_count(definition: &TableDefinition, config: &Config) -> Option<i32> {
    find_settings(definition, config).partitions.or(config.topics.partitions).filter(|_| definition.has_record_key())
}

/// `actual_counts` has the partition count of each topic in Kafka. A table yields nothing if it is keyless, or
/// if no purge can adopt a count for it.
pub fn iter_partition_counts<'a>(
    record: &'a TableRecord,
    config: &Config,
    actual_counts: &'a BTreeMap<String, i32>,
) -> impl Iterator<Item = PartitionCounts<'a>> + use<'a> {
    let configured_count = get_configured_partition_count(&record.definition, config);
    record
        .topics
        .iter()
        .filter(move |_| record.key_schema.is_some() && !record.definition.delivery.is_append_only())
        .filter_map(move |topic| {
            let actual_count = *actual_counts.get(&topic.name).filter(|count| **count >= topic.partition_count)?;
            Some(PartitionCounts {
                topic: &topic.name,
                used_count: topic.partition_count,
                actual_count,
                configured_count,
            })
        })
}

/// Returns a warning if one of `topic_counts`, which are of the table's topics, is inconsistent.
pub fn find_partition_mismatch<'a>(
    record: &TableRecord,
    progress: &TableProgress,
    config: &Config,
    topic_counts: impl Iterator<Item = PartitionCounts<'a>>,
) -> Option<Error> {
    let mut mismatches = topic_counts.filter(|counts| !counts.is_consistent());
    let (counts, definition) = (mismatches.next()?, &record.definition);
    let PartitionCounts { topic, used_count, actual_count, configured_count } = counts;
    let mut cause = format!("the partition count in use for {} is {used_count}", definition.name);
    cause += &format!(", and the topic {topic} has {actual_count}");
    cause.extend(configured_count.map(|count| format!(", while `partitions` is {count}")));
    cause.extend(
        Some(mismatches.count())
            .filter(|count| *count > 0)
            .map(|count| format!(" ({count} more of its topics differ)")),
    );

    let purge = format!("run `pgsluice resync {} --purge`", definition.name.to_shell_word());
    let mut mend = match configured_count {
        Some(count) if count < actual_count && used_count < actual_count => format!(
            "Kafka cannot remove partitions, so set `partitions` to {actual_count}, and {purge}, which loads every row \
             into {actual_count} partitions"
        ),
        Some(count) if count < actual_count => format!(
            "Kafka cannot remove partitions, so set `partitions` to {actual_count}; or delete the topic and {purge}, \
             which creates it with {count}"
        ),
        Some(count) if count > counts.get_target_count(config) => {
            format!("`topics.create` is false, so raise the topic's partition count to {count} yourself, then {purge}")
        }
        _ => format!("{purge}, which loads every row into {} partitions", counts.get_target_count(config)),
    };
    mend += ". The purge removes the topic's older records";
    let is_archive = find_settings(definition, config).archive == Some(true) || progress.retention.has_retained_rows();
    if !definition.operations.delete {
        mend += ", so it would lose the rows that were removed from the table, whose deletes are not published";
    } else if is_archive {
        mend += ", so it would lose the rows that `archive` retains: those of dropped or detached partitions and \
                 truncated ones, of which the topic may be the last copy";
    }
    Some(Error::new(ErrorCode::PartitionCountMismatch, cause, mend).with_table(&definition.name))
}
