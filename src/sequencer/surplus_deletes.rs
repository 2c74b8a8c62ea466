//! Writes the deletes of a sweep or of a differential repair.
//!
//! The topic reader races with the stream. So its scheduler sets a barrier, from which streamed keys are recorded, and
//! the reader catches up to it. A key that either has seen again is kept. If the recorded keys overflow, the reader
//! needs a new barrier.

use super::conflict_tracker::ConflictTracker;
use super::io_request::StepError;
use super::record_writer::{RecordWriter, WriteTime};
use super::repair_counters::count_deleted_keys;
use super::table_registry::TableId;
use super::table_set::TableSet;
use crate::message::{ChangeEvent, EventCause, EventSource, Op, select_partition};
use crate::model::row::Cell;
use crate::model::table_record::TableRecord;
use crate::model::topic_read::SurplusKey;

pub(super) const MOVED_KEYS_REASON: &str = "its keys have moved to other partitions";
pub(super) const OUTRANKED_ROWS_REASON: &str = "a key that was deleted in one partition may have a row in another";

pub(super) struct DeleteBatch<'a> {
    pub table_id: TableId,
    /// An index into the table's topics, and a partition.
    pub topic_partition: (usize, i32),
    pub keys: &'a [SurplusKey],
    pub barrier_position: i64,
    /// The commit time of the TRUNCATE that caused the deletes, if one did.
    pub truncated_at: Option<i64>,
}

#[derive(Default)]
pub(super) struct WrittenDeletes {
    /// The partition count was lost with the state, so a deleted key may be live in another partition.
    pub has_moved_keys: bool,
}

impl DeleteBatch<'_> {
    /// Deletes those of the keys that were not streamed since the barrier. Returns `None`, and writes nothing, if the
    /// reader must catch up to a new barrier.
    pub fn write_deletes(
        &self,
        tables: &mut TableSet,
        writer: &mut RecordWriter,
        conflicts: &ConflictTracker,
        time: WriteTime,
    ) -> Result<Option<WrittenDeletes>, StepError> {
        let &Self { table_id: id, topic_partition: (topic_index, partition), keys, barrier_position, truncated_at } =
            self;
        if !conflicts.is_complete_since(id, barrier_position) {
            let (table, reason) =
                (tables.registry.get_table(id).get_name(), "too many keys were streamed since its barrier");
            tracing::info!(event = "sweep_batch_refused", %table, reason, "sweep must catch up again");
            return Ok(None);
        }
        let definition = tables.registry.get_definition(id);
        let projection = definition.build_projection(None).remove_masks();
        let encoder = writer.build_encoder(&mut tables.registry, id, &projection, None)?;
        let cause = if truncated_at.is_some() { EventCause::Truncate } else { EventCause::Sweep };
        let mut source = EventSource::default();
        source.set_transaction(cause, None, truncated_at.unwrap_or(time.now_micros), time.now_micros, None);

        let record = &tables.registry.get_table(id).record;
        let (cell_indexes, partition_count) = (list_cell_indexes(record), record.topics[topic_index].partition_count);
        let (mut written, mut key_count) = (WrittenDeletes::default(), 0);
        let mut before = vec![Cell::Null; definition.columns.len()];
        let scope = encoder.build_scope(topic_index, partition);
        for key in keys.iter().filter(|key| !conflicts.is_streamed_since(id, (scope, &key.bytes), barrier_position)) {
            written.has_moved_keys |=
                encoder.partitioner.is_none() && select_partition(&key.bytes, partition_count) != partition;
            key_count += 1;
            before.fill(Cell::Null);
            for (name, text) in &key.column_values {
                if let Some(text) = text
                    && let Some(&(_, cell_index)) = cell_indexes.iter().find(|(column_name, _)| column_name == name)
                {
                    before[cell_index] = Cell::Text(text.as_bytes());
                }
            }
            let destination = writer.build_key_destination(scope, partition, &key.bytes);
            let event =
                ChangeEvent { before: Some(&before), ..writer.build_event(Op::Delete, &source, time.stream_lsn) };
            writer.write_event(tables, &encoder, destination, &event)?;
        }
        count_deleted_keys(tables, writer, id, key_count);
        Ok(Some(written))
    }
}

/// Each name that a key's field can have, with the index of its column. The key schema has its columns' first names,
/// and a key from before a change of key is matched by the current ones.
fn list_cell_indexes(record: &TableRecord) -> Vec<(String, usize)> {
    let key_fields = record.key_schema.iter().flat_map(|schema| &schema.fields).zip(&record.definition.key);
    let first_names = key_fields.map(|(field, key_column)| (field.column_names[0].clone(), key_column.column_index));
    first_names.chain(record.definition.columns.iter().map(|column| column.name.clone()).zip(0..)).collect()
}
