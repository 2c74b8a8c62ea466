//! Raises the partition count of a table whose purge has not started to load.

use std::collections::BTreeMap;

use super::record_writer::RecordWriter;
use super::table_set::TableSet;
use crate::error::{Error, ErrorCode, Result};
use crate::model::table_record::TopicRecord;

/// `actual_counts` has the partition count of each topic in Kafka.
pub(super) fn adopt_partition_counts(
    tables: &mut TableSet,
    writer: &RecordWriter,
    actual_counts: &BTreeMap<String, i32>,
) -> Result<()> {
    let find_new_count =
        |topic: &TopicRecord| actual_counts.get(&topic.name).copied().filter(|count| *count > topic.partition_count);
    for id in 0..tables.registry.get_tables().len() {
        let table = tables.get_stored_table(id);
        let new_count = || table.record.topics.iter().find_map(find_new_count);
        let Some(partition_count) = (table.is_keyed() && table.has_pending_purge()).then(new_count).flatten() else {
            continue;
        };
        let name = &table.record.definition.name;
        // The producer has cached the old count, and would reject a record for a new partition.
        if writer.get_router().has_written(id) {
            let cause = format!("the topics of {name} have new partitions, which requires a new producer");
            return Err(Error::without_mend(ErrorCode::SessionRestartRequired, cause).with_table(name));
        }
        tracing::info!(event = "partition_count_adopted", table = %name, partition_count, "adopted a partition count");
        tables.registry.update_record(id, |record| {
            for topic in &mut record.topics {
                topic.partition_count = find_new_count(topic).unwrap_or(topic.partition_count);
            }
        });
        let progress = tables.lifecycle.get_progress_mut(id);
        progress.has_misplaced_records = progress.topic_has_records;
    }
    Ok(())
}
