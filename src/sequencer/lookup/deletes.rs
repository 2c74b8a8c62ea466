//! Finds the deletes among changes that the stream otherwise leaves to a repair, when no sweep will follow that repair.
//!
//! Such a change may be of a row that must not be sent. So a delete is written only for a key that is live in the
//! topic, and it carries nothing but that key.

use std::sync::Arc;

use hashbrown::HashSet;

use super::cache::{MAX_REQUEST_KEYS, build_lookup_request};
use crate::error::Result;
use crate::message::ColumnPartitioner;
use crate::model::row::Cell;
use crate::model::topic_read::{KeyScope, LookupRequest, TopicKey};
use crate::postgres::codec::pgoutput::{ChangeKind, OldTupleKind, RowChange};
use crate::sequencer::io_request::{IoRequest, StepError};
use crate::sequencer::record_writer::{RecordWriter, TableEncoder};
use crate::sequencer::stream::{BufferedFrames, TupleBuffers};
use crate::sequencer::table_set::TableSet;

/// A key whose scope is unknown is repeated for each one, so the frames' size does not bound a request's.
const MAX_REQUEST_KEY_BYTES: usize = 4 << 20;

/// Encodes the keys of one Relation's rows, and no other cell.
pub struct DeleteRoute {
    /// For rows whose cells are the definition's columns.
    pub encoder: TableEncoder,
    /// Indexes into the Relation's cells.
    pub key_cell_indexes: Vec<usize>,
    pub tenant_cell_index: Option<usize>,
    /// For the Relation's cells. None also if the cells of `partition_by` are unknown.
    pub partitioner: Option<Arc<ColumnPartitioner>>,
}

impl DeleteRoute {
    /// Returns a row of the definition's columns in which only the key is set.
    pub fn project_key<'a>(&self, tables: &TableSet, row: &[Cell<'a>]) -> Vec<Cell<'a>> {
        let definition = &tables.registry.get_table(self.encoder.table_id).record.definition;
        let mut projected = vec![Cell::Null; definition.columns.len()];
        for (key_column, &cell_index) in definition.key.iter().zip(&self.key_cell_indexes) {
            projected[key_column.column_index] = row.get(cell_index).copied().unwrap_or(Cell::Null);
        }
        projected
    }

    /// Returns the live key that `change` removes, if any, and leaves the change in `tuples`. With `is_row_published`,
    /// a key is taken to be live without a lookup if only one scope can have it.
    pub fn find_removed_key<'a>(
        &self,
        tables: &TableSet,
        writer: &RecordWriter,
        change: &RowChange<'a>,
        tuples: &mut TupleBuffers<'a>,
        frames: BufferedFrames,
        is_row_published: bool,
    ) -> Result<Option<TopicKey>, StepError> {
        let keys = self.list_removed_keys(tables, writer, change, tuples, is_row_published)?;
        let needs_lookup = !is_row_published || keys.len() > 1;
        let mut keys = keys.into_iter().filter(|key| self.has_intact_topic(tables, key));
        if !needs_lookup {
            return Ok(keys.next());
        }
        let mut live_keys = Vec::new();
        for key in keys {
            let Some(latest) = writer.get_lookups().get_latest_record(self.encoder.table_id, &key, false) else {
                return Err(IoRequest::Lookup(Box::new(self.build_request(
                    tables,
                    writer,
                    frames,
                    is_row_published,
                )?))
                .into());
            };
            live_keys.extend(latest.map(|record| (record.position, key)));
        }
        // Where several scopes have the key, the older records are of rows that were retained.
        Ok(live_keys.into_iter().max().map(|(_, key)| key))
    }

    /// The key that `change` removes, if any, once for each scope that may have it.
    fn list_removed_keys<'a>(
        &self,
        tables: &TableSet,
        writer: &RecordWriter,
        change: &RowChange<'a>,
        tuples: &mut TupleBuffers<'a>,
        is_row_published: bool,
    ) -> Result<Vec<TopicKey>> {
        let old_kind = tuples.parse_change(change)?;
        let Some(key) = self.encoder.encode_key(&self.project_key(tables, &tuples.old)) else { return Ok(Vec::new()) };
        // A partial old row has nulls in the columns that it lacks.
        let tenant = self.tenant_cell_index.and_then(|cell_index| tuples.old.get(cell_index).copied());
        let tenant = tenant.filter(|&tenant| old_kind == OldTupleKind::Full || tenant != Cell::Null);
        let has_old_cell =
            |index: usize| old_kind == OldTupleKind::Full || matches!(tuples.old.get(index), Some(Cell::Text(_)));
        let partitioner =
            self.partitioner.as_ref().filter(|partitioner| partitioner.iter_cell_indexes().all(has_old_cell));
        let table = tables.registry.get_table(self.encoder.table_id);
        let find_partition = |row: &[Cell], topic_index: usize| {
            let partition_count = table.record.topics[topic_index].partition_count;
            partitioner.map(|partitioner| partitioner.select_row_partition(row, partition_count, &mut Vec::new()))
        };
        let mut topic_indexes = match tenant {
            None => Vec::from_iter(0..table.record.topics.len()),
            Some(_) => Vec::from_iter(writer.get_router().find_topic_index(table, tenant)),
        };
        // A row that was never sent may have the key of a retained row in another partition, which the delete removes.
        let mut is_partition_known = is_row_published;
        if change.kind == ChangeKind::Update {
            let after = tuples.merge_old_values();
            let new_key = self.encoder.encode_key(&self.project_key(tables, &after));
            let new_tenant = self.tenant_cell_index.and_then(|cell_index| after.get(cell_index).copied());
            if new_key.is_none_or(|new_key| new_key == key) && (tenant.is_none() || tenant == new_tenant) {
                topic_indexes.retain(|&index| find_partition(&tuples.old, index) != find_partition(&after, index));
                is_partition_known = true;
            }
        }
        let list_scopes = |topic_index: usize| {
            let partitions = match find_partition(&tuples.old, topic_index).filter(|_| is_partition_known) {
                None if self.encoder.partitioner.is_some() => {
                    (0..table.record.topics[topic_index].partition_count).map(Some).collect()
                }
                partition => vec![partition],
            };
            partitions.into_iter().map(move |partition| KeyScope { topic_index, partition })
        };
        Ok(topic_indexes.into_iter().flat_map(list_scopes).map(|scope| (scope, key.clone())).collect())
    }

    fn build_request(
        &self,
        tables: &TableSet,
        writer: &RecordWriter,
        frames: BufferedFrames,
        is_row_published: bool,
    ) -> Result<LookupRequest> {
        let mut request =
            build_lookup_request(tables.registry.get_table(self.encoder.table_id), false, frames.first_frame_number);
        let (mut distinct_keys, mut tuples, mut key_bytes) = (HashSet::new(), TupleBuffers::default(), 0);
        for (frame_number, change) in frames.iter_changes() {
            let keys = self.list_removed_keys(tables, writer, &change, &mut tuples, is_row_published)?;
            key_bytes += keys.iter().map(|(_, key)| key.len()).sum::<usize>();
            let intact_keys = keys.into_iter().filter(|key| self.has_intact_topic(tables, key));
            request.keys.extend(intact_keys.filter(|key| distinct_keys.insert(key.clone())));
            request.last_frame = frame_number;
            if request.keys.len() >= MAX_REQUEST_KEYS || key_bytes > MAX_REQUEST_KEY_BYTES {
                break;
            }
        }
        Ok(request)
    }

    fn has_intact_topic(&self, tables: &TableSet, (scope, _): &TopicKey) -> bool {
        let table = tables.get_stored_table(self.encoder.table_id);
        !table.progress.lost_topics.contains(&table.record.topics[scope.topic_index].name)
    }
}
