//! The table readers: chunks, rereads and exported snapshots. A chunk is requested, read and supplied in three steps.

use super::driver::SimulationDriver;
use super::schema::{SimulatedColumn, SimulatedSchema};
use super::server::{SimulatedRow, SimulatedSnapshot, to_table_index};
use super::{Mutation, RarePath, SimulationResult};
use crate::model::definition::{ColumnDefinition, TableDefinition};
use crate::model::lsn::Lsn;
use crate::model::table_read::{
    Chunk, ChunkMethod, ChunkRequest, ChunkResult, ExportedSnapshot, RereadKey, RereadRequest,
};

const MAX_OUTSTANDING_CHUNKS: usize = 3;

#[derive(Default)]
pub struct SimulatedReads {
    requests: Vec<ChunkRequest>,
    /// Of the requests that differential repairs have made.
    repair_request_ids: Vec<u64>,
    /// With their request ids.
    results: Vec<(u64, ChunkResult)>,
    /// Each exported snapshot with the filenode of each table at that time. Its name is its index.
    exported_snapshots: Vec<(SimulatedSnapshot, Vec<u32>)>,
    previous_chunk_snapshot: Option<SimulatedSnapshot>,
}

impl SimulationDriver {
    pub fn request_chunk(&mut self) -> SimulationResult {
        let Some(request) = self.sequencer.create_next_chunk_request(MAX_OUTSTANDING_CHUNKS) else { return Ok(()) };
        self.session.reads.repair_request_ids.extend(request.selected_tids.is_some().then_some(request.id));
        self.session.reads.requests.push(request);
        Ok(())
    }

    pub fn count_repair_reads(&mut self) -> usize {
        self.session.reads.repair_request_ids.retain(|&request_id| self.sequencer.is_read_outstanding(request_id));
        self.session.reads.repair_request_ids.len()
    }

    pub fn read_chunk(&mut self) -> SimulationResult {
        let Some(index) = self.rng.choice(0..self.session.reads.requests.len()) else { return Ok(()) };
        if self.are_xids_visible(&self.session.reads.requests[index].required_xids)
            || self.has_mutation(Mutation::ChunkIgnoresInvisibleXids)
        {
            let request = self.session.reads.requests.remove(index);
            let result = self.copy_rows(&request);
            self.session.reads.results.push((request.id, result));
        }
        Ok(())
    }

    pub fn supply_chunk(&mut self) -> SimulationResult {
        if let Some(index) = self.rng.choice(0..self.session.reads.results.len()) {
            let (request_id, result) = self.session.reads.results.remove(index);
            self.sequencer.supply_chunk(request_id, result);
        }
        Ok(())
    }

    fn copy_rows(&mut self, request: &ChunkRequest) -> ChunkResult {
        let table_index = to_table_index(request.definition.oid);
        let (snapshot, filenode) = match &request.snapshot_name {
            Some(name) => {
                let (snapshot, filenodes) = &self.session.reads.exported_snapshots[name.parse::<usize>().unwrap()];
                (snapshot.clone(), filenodes[table_index])
            }
            None => (self.take_chunk_snapshot(), self.server.tables[table_index].filenode),
        };
        let table = &self.server.tables[table_index];
        if self.server.count_open_truncates(table_index) > 0 || self.rng.u8(..20) == 0 {
            return ChunkResult::Postponed;
        } else if !self.can_read_table(&request.definition) || filenode != table.filenode {
            return ChunkResult::Outdated;
        }
        let mut rows = self.server.list_published_rows(table_index, &snapshot);
        if let ChunkMethod::ByKey(reread) = &request.method {
            self.taken_paths.insert(RarePath::RowRepair);
            rows.retain(|(_, row)| reread.keys.contains(&build_reread_key(&table.schema, &request.definition, row)));
        } else {
            rows.retain(|&(tid, _)| request.tid_range.contains(&(tid as u64)));
            rows.retain(|&(tid, _)| request.selected_tids.as_ref().is_none_or(|tids| tids.contains(&(tid as u64))));
        }
        if rows.len() > 1 && self.rng.u8(..20) == 0 {
            return ChunkResult::TooLarge;
        }
        let lines = rows.iter().map(|(_, row)| {
            let cells = request.definition.columns.iter().map(|column| read_cell(&table.schema, column, row));
            Vec::from_iter(cells.map(|text| text.unwrap_or(r"\N".into()))).join("\t") + "\n"
        });
        ChunkResult::Rows(Chunk {
            text: String::from_iter(lines).into(),
            row_count: rows.len() as u64,
            filenode: if self.has_mutation(Mutation::ChunkIgnoresFilenode) { 0 } else { filenode },
            end_tid: self.server.get_end_tid(table_index),
            snapshot: snapshot.to_snapshot(),
            insert_lsn: Lsn(if self.has_mutation(Mutation::ChunkAheadOfStream) { 0 } else { self.server.insert_lsn }),
        })
    }

    /// The sequencer tracks streamed keys from the request on, so it misses those since an earlier snapshot.
    fn take_chunk_snapshot(&mut self) -> SimulatedSnapshot {
        let snapshot = self.server.take_snapshot();
        let previous = self.session.reads.previous_chunk_snapshot.replace(snapshot.clone());
        previous.filter(|_| self.has_mutation(Mutation::ChunkIgnoresStreamedKeys)).unwrap_or(snapshot)
    }

    pub fn reread_rows(&mut self, request: RereadRequest) {
        let definition = &request.definition;
        let is_visible =
            self.are_xids_visible(&request.required_xids) || self.has_mutation(Mutation::RereadIgnoresInvisibleXids);
        if self.server.count_open_truncates(to_table_index(definition.oid)) > 0 || self.rng.u8(..20) == 0 {
            return self.sequencer.skip_rereads(request.definition);
        } else if !self.can_read_table(definition) || !is_visible {
            return;
        }
        let (table_index, snapshot) = (to_table_index(definition.oid), self.server.take_snapshot());
        let (schema, rows) =
            (&self.server.tables[table_index].schema, self.server.list_published_rows(table_index, &snapshot));
        let read_bytes = |index: usize, row| read_cell(schema, &definition.columns[index], row).map(String::into_bytes);
        let values = request.keys.iter().take(self.rng.usize(1..4)).map(|key| {
            let (_, row) = rows.iter().find(|(_, row)| build_reread_key(schema, definition, row) == *key)?;
            Some(request.columns.iter().map(|&index| read_bytes(index, row)).collect())
        });
        let values = values.collect();
        if request.columns.iter().any(|&index| definition.columns[index].masking.is_some()) {
            self.taken_paths.insert(RarePath::MaskedColumnReread);
        }
        if !self.has_mutation(Mutation::RereadAheadOfFlush) {
            self.server.flush_wal();
        }
        self.sequencer.supply_rereads(request, values, &snapshot.to_snapshot(), Lsn(self.server.insert_lsn));
    }

    pub fn export_snapshot(&mut self, required_xids: &[u32]) {
        if !self.are_xids_visible(required_xids) && !self.has_mutation(Mutation::ExportIgnoresInvisibleXids) {
            return;
        }
        self.server.flush_wal();
        let insert_lsn =
            Lsn(if self.has_mutation(Mutation::SnapshotLoadAheadOfStream) { 0 } else { self.server.insert_lsn });
        let (snapshot, exported_snapshots) = (self.server.take_snapshot(), &mut self.session.reads.exported_snapshots);
        let name = exported_snapshots.len().to_string();
        let exported = ExportedSnapshot { name, snapshot: snapshot.to_snapshot(), insert_lsn };
        self.sequencer.supply_exported_snapshot(exported, &[]);
        exported_snapshots.push((snapshot, self.server.tables.iter().map(|table| table.filenode).collect()));
    }

    pub fn are_xids_visible(&self, xids: &[u32]) -> bool {
        let snapshot = self.server.take_snapshot();
        xids.iter().all(|&xid| snapshot.is_visible(xid))
    }

    /// Whether the table is unlocked and still matches `definition`.
    pub fn can_read_table(&self, definition: &TableDefinition) -> bool {
        let table_index = to_table_index(definition.oid);
        let table = &self.server.tables[table_index];
        let is_unchanged = (&definition.name, definition.membership_stamp, definition.attributes_stamp)
            == (&table.schema.name, table.membership_stamp, table.attributes_stamp);
        self.server.count_open_truncates(table_index) == 0
            && (is_unchanged || self.has_mutation(Mutation::ReadIgnoresDefinition))
    }
}

fn build_reread_key(schema: &SimulatedSchema, definition: &TableDefinition, row: &SimulatedRow) -> RereadKey {
    let indexes = definition.key.iter().map(|part| part.column_index).chain(definition.tenant_index);
    indexes.filter_map(|index| read_cell(schema, &definition.columns[index], row)).map(String::into_bytes).collect()
}

fn read_cell(schema: &SimulatedSchema, column: &ColumnDefinition, row: &SimulatedRow) -> Option<String> {
    schema.columns.iter().find(|candidate: &&SimulatedColumn| candidate.name == column.name)?.format_value(row)
}
