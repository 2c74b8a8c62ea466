//! Sends again the rows whose reread was skipped because their table was locked.
//!
//! The stream sends such an update at once, with its unchanged values as `missing`. Its key is kept here until the row
//! can be read, and is then merged with the stream like a chunk of a load. The keys are not stored: after a crash, or
//! if they exceed the limit in bytes, the whole table is repaired instead.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::chunk_writer::write_chunk_rows;
use crate::model::definition::TableDefinition;
use crate::model::table_read::{Chunk, ChunkMethod, ChunkRequest, ChunkResult, RereadKey, RereadRequest};
use crate::sequencer::conflict_tracker::ConflictTracker;
use crate::sequencer::io_request::StepError;
use crate::sequencer::record_writer::{RecordWriter, WriteTime};
use crate::sequencer::table_registry::TableId;
use crate::sequencer::table_set::TableSet;

/// Distinct from the request ids of the other schedulers.
const FIRST_REQUEST_ID: u64 = 1 << 62;
const MAX_REQUEST_KEYS: usize = 1000;
const REPAIR_REASON: &str = "values could not be reread while it was locked";

struct SkippedRows {
    /// The definition whose key the keys have.
    definition: Arc<TableDefinition>,
    /// None if some were lost.
    keys: Option<BTreeSet<RereadKey>>,
    /// No read has succeeded since the lock timeout.
    is_locked: bool,
    /// It waits for the next catalog poll.
    is_postponed: bool,
}

struct RowRead {
    request_id: u64,
    table_id: TableId,
    request: Arc<RereadRequest>,
    request_position: i64,
    chunk: Option<Chunk>,
}

pub struct RowRepairs {
    tables: BTreeMap<TableId, SkippedRows>,
    /// Counts every key that was added since `tables` was empty.
    byte_count: usize,
    max_bytes: usize,
    read: Option<RowRead>,
    next_request_id: u64,
    request_key_count: usize,
}

fn has_same_key(old: &TableDefinition, new: &TableDefinition) -> bool {
    (old.oid, &old.key, old.tenant_index) == (new.oid, &new.key, new.tenant_index)
}

impl RowRepairs {
    pub fn new(tables: &TableSet, max_bytes: usize) -> Self {
        let interrupted =
            tables.iter_stored_tables().enumerate().filter(|(_, table)| table.progress.has_skipped_rereads);
        let tables = interrupted.map(|(id, table)| {
            let definition = Arc::clone(&table.record.definition);
            (id, SkippedRows { definition, keys: None, is_locked: false, is_postponed: false })
        });
        Self {
            tables: tables.collect(),
            byte_count: 0,
            max_bytes,
            read: None,
            next_request_id: FIRST_REQUEST_ID,
            request_key_count: MAX_REQUEST_KEYS,
        }
    }

    /// The table's rereads are skipped until one of its skipped rows has been read.
    pub fn mark_table_locked(&mut self, id: TableId, definition: Arc<TableDefinition>) {
        let keys = Some(BTreeSet::new());
        let rows = SkippedRows { definition, keys, is_locked: true, is_postponed: false };
        self.tables.entry(id).or_insert(rows).is_locked = true;
    }

    pub fn mark_table_unlocked(&mut self, id: TableId) {
        self.tables.entry(id).and_modify(|rows| rows.is_locked = false);
    }

    pub fn is_table_locked(&self, id: TableId) -> bool {
        self.tables.get(&id).is_some_and(|rows| rows.is_locked)
    }

    /// The table must be locked. `key` is that of a row under `definition`.
    pub fn add_key(&mut self, id: TableId, definition: &TableDefinition, key: RereadKey) {
        let rows = self.tables.get_mut(&id).expect("a locked table has an entry");
        self.byte_count +=
            size_of::<RereadKey>() + key.iter().map(|part| size_of_val(part) + part.len()).sum::<usize>();
        rows.keys.take_if(|_| self.byte_count > self.max_bytes || !has_same_key(&rows.definition, definition));
        rows.keys.as_mut().map(|keys| keys.insert(key));
    }

    pub fn has_unfinished_rows(&self) -> bool {
        !self.tables.is_empty()
    }

    pub fn has_postponed_tables(&self) -> bool {
        self.tables.values().any(|rows| rows.is_postponed)
    }

    pub fn resume_postponed_tables(&mut self) {
        self.tables.values_mut().for_each(|rows| rows.is_postponed = false);
    }

    pub fn is_waiting_for_stream(&self) -> bool {
        self.read.as_ref().is_some_and(|read| read.chunk.is_some())
    }

    pub fn is_read_outstanding(&self, request_id: u64) -> bool {
        self.read.as_ref().is_some_and(|read| read.request_id == request_id)
    }

    pub fn get_request_position(&self, id: TableId) -> Option<i64> {
        self.read.as_ref().filter(|read| read.table_id == id).map(|read| read.request_position)
    }

    /// Discards the table's read, whose keys are requested again.
    pub fn cancel_read(&mut self, id: TableId) {
        let read = self.read.take_if(|read| read.table_id == id);
        if let Some((read, keys)) = read.zip(self.tables.get_mut(&id).and_then(|rows| rows.keys.as_mut())) {
            keys.extend(read.request.keys.iter().cloned());
        }
    }

    /// Forgets each table that has no row left to read, and requests the repair of each whose keys were lost.
    pub fn finish_tables(&mut self, tables: &mut TableSet) {
        self.tables.retain(|&id, rows| {
            let table = tables.get_stored_table(id);
            let is_inactive = table.is_suspended() || table.record.left_publication;
            rows.keys.take_if(|_| is_inactive || !has_same_key(&rows.definition, &table.record.definition));
            let is_reading = self.read.as_ref().is_some_and(|read| read.table_id == id);
            let has_rows = !table.record.definition.leaves.is_empty();
            match &rows.keys {
                Some(keys) if is_reading || (has_rows && !keys.is_empty()) => return true,
                Some(_) => {}
                None => tables.lifecycle.request_queued_repair(tables.registry.get_table(id), REPAIR_REASON),
            }
            self.read.take_if(|_| is_reading);
            tables.lifecycle.get_progress_mut(id).has_skipped_rereads = false;
            false
        });
        if self.tables.is_empty() {
            self.byte_count = 0;
        }
    }

    /// None if a read is outstanding, or there is nothing to read.
    pub fn create_chunk_request(
        &mut self,
        tables: &TableSet,
        conflicts: &mut ConflictTracker,
        request_position: i64,
    ) -> Option<ChunkRequest> {
        if self.read.is_some() {
            return None;
        }
        let (table_id, definition, leaf, keys) = self.tables.iter_mut().find_map(|(&id, rows)| {
            let definition = tables.registry.get_definition(id);
            let is_readable = !rows.is_postponed && has_same_key(&rows.definition, &definition);
            let (leaf, keys) = (definition.leaves.first()?.clone(), rows.keys.as_mut()?);
            (is_readable && !keys.is_empty()).then_some((id, definition, leaf, keys))
        })?;
        let keys = std::iter::from_fn(|| keys.pop_first()).take(self.request_key_count).collect();
        let request = Arc::new(RereadRequest::for_whole_rows(&definition, keys, conflicts.list_invisible_xids()));
        conflicts.start_recording_keys(table_id, request_position);
        let request_id = self.next_request_id;
        self.next_request_id += 1;
        self.read =
            Some(RowRead { request_id, table_id, request: Arc::clone(&request), request_position, chunk: None });
        Some(ChunkRequest {
            id: request_id,
            definition,
            leaf,
            tid_range: 0..request.keys.len() as u64,
            selected_tids: None,
            required_xids: request.required_xids.clone(),
            snapshot_name: None,
            method: ChunkMethod::ByKey(request),
        })
    }

    /// The request must be outstanding. Returns its table.
    pub fn supply_chunk(&mut self, result: ChunkResult) -> TableId {
        let read = self.read.as_mut().expect("the read is outstanding");
        let (id, key_count) = (read.table_id, read.request.keys.len());
        let rows = self.tables.get_mut(&id).expect("a table with a read has an entry");
        match result {
            ChunkResult::Rows(chunk) => {
                (read.chunk, rows.is_locked) = (Some(chunk), false);
                self.request_key_count = MAX_REQUEST_KEYS.min(2 * self.request_key_count);
                return id;
            }
            ChunkResult::TooLarge => self.request_key_count = key_count.div_ceil(8),
            ChunkResult::Postponed | ChunkResult::Outdated => rows.is_postponed = true,
        }
        self.cancel_read(id);
        id
    }

    /// Writes the rows that were read if the stream has passed their snapshot, and returns their table.
    pub fn write_due_chunk(
        &mut self,
        tables: &mut TableSet,
        writer: &mut RecordWriter,
        conflicts: &ConflictTracker,
        time: WriteTime,
    ) -> Result<Option<TableId>, StepError> {
        let Some(RowRead { table_id, request, request_position, chunk: Some(chunk), .. }) = &mut self.read else {
            return Ok(None);
        };
        let id = *table_id;
        if chunk.insert_lsn > time.stream_lsn {
            return Ok(None);
        }
        if conflicts.is_complete_since(id, *request_position)
            && request.definition == tables.registry.get_definition(id)
        {
            let encoder = writer.build_definition_encoder(&mut tables.registry, id, &request.definition)?;
            write_chunk_rows(tables, writer, conflicts, &encoder, &mut chunk.text, *request_position, time)?;
            self.read = None;
        }
        self.cancel_read(id);
        Ok(Some(id))
    }
}
