//! Fills in the TOAST values that an UPDATE left unchanged, from its old row or by a reread of the table.
//!
//! A reread value may be newer than its event, in which case a later event follows. One reread serves the rows in the
//! buffered frames and no later ones, for which it could be too old.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::conflict_tracker::ConflictTracker;
use super::io_request::{IoRequest, StepError};
use super::stream::{BufferedFrames, Route, TupleBuffers};
use crate::error::Result;
use crate::model::row::Cell;
use crate::model::snapshot::Snapshot;
use crate::model::table_read::{RereadKey, RereadRequest, RereadRow};
use crate::postgres::codec::frame::{Frame, take_frame};
use crate::postgres::codec::pgoutput::{PgoutputMessage, parse_message};

const MAX_REREAD_KEYS: usize = 1000;
/// For the values of all relations, excluding those of the latest reread.
const MAX_CACHED_BYTES: usize = 16 << 20;

struct RereadResult {
    relation_oid: u32,
    /// Indexes into the definition's columns.
    columns: Vec<usize>,
    /// None for a row that was deleted or is withheld.
    rows: HashMap<RereadKey, Option<RereadRow>>,
    byte_count: usize,
    snapshot: Snapshot,
    last_frame: u64,
}

/// A new row whose unchanged cells were filled as far as possible.
pub(super) struct ResolvedRow<'a> {
    pub cells: Vec<Cell<'a>>,
    /// The indexes of the cells that were read from the table.
    pub reread_cells: Vec<usize>,
}

#[derive(Default)]
pub(super) struct ToastResolver {
    /// At most one for each relation, oldest first.
    results: Vec<RereadResult>,
}

impl ToastResolver {
    /// `tuples` holds the change of the first of `frames`. A cell that stays unchanged is missing.
    pub fn resolve_row<'a>(
        &'a self,
        route: &Route,
        tuples: &TupleBuffers<'a>,
        frames: BufferedFrames,
        conflicts: &ConflictTracker,
    ) -> Result<ResolvedRow<'a>, StepError> {
        let mut row = ResolvedRow { cells: tuples.merge_old_values(), reread_cells: Vec::new() };
        let Some((key, unchanged_cells)) = find_reread_cells(route, &row.cells) else { return Ok(row) };
        let result = self.get_result(route).filter(|result| frames.first_frame_number <= result.last_frame);
        let Some((result, reread_row)) = result.and_then(|result| Some((result, result.rows.get(&key)?))) else {
            return Err(IoRequest::Reread(build_request(route, frames, conflicts)?).into());
        };
        let Some(values) = reread_row else { return Ok(row) };
        for &cell_index in &unchanged_cells {
            let column_index = route.rereadable_columns[cell_index];
            if let Some(value_index) = result.columns.iter().position(|&index| Some(index) == column_index) {
                row.cells[cell_index] = values[value_index].as_deref().map_or(Cell::Null, Cell::Text);
            }
        }
        row.reread_cells = unchanged_cells;
        Ok(row)
    }

    /// `rows` is the result for the first keys of `request`, and at least one.
    pub fn supply_rereads(&mut self, request: RereadRequest, rows: Vec<Option<RereadRow>>, snapshot: &Snapshot) {
        let RereadRequest { relation_oid, columns, keys, last_frame, .. } = request;
        self.remove_result(relation_oid);
        let mut cached_bytes = 0;
        for index in (0..self.results.len()).rev() {
            match cached_bytes + self.results[index].byte_count {
                total_bytes if total_bytes > MAX_CACHED_BYTES => drop(self.results.remove(index)),
                total_bytes => cached_bytes = total_bytes,
            }
        }
        let byte_count = rows.iter().flatten().flatten().flatten().map(Vec::len).sum();
        let (rows, snapshot) = (keys.into_iter().zip(rows).collect(), snapshot.clone());
        self.results.push(RereadResult { relation_oid, columns, rows, byte_count, snapshot, last_frame });
    }

    /// A result is valid only for the route that it was requested with.
    pub fn remove_result(&mut self, relation_oid: u32) {
        self.results.retain(|result| result.relation_oid != relation_oid);
    }

    /// Frees the results that do not serve the frame `frame_number`.
    pub fn expire_before_frame(&mut self, frame_number: u64) {
        self.results.retain(|result| result.last_frame >= frame_number);
    }

    fn get_result(&self, route: &Route) -> Option<&RereadResult> {
        self.results.iter().rfind(|result| result.relation_oid == route.relation_oid)
    }

    /// Whatever removed a row that the latest reread did not find is visible to this snapshot.
    pub fn get_reread_snapshot(&self, route: &Route) -> Option<&Snapshot> {
        self.get_result(route).map(|result| &result.snapshot)
    }

    /// Whether the latest reread found `row` in the table.
    pub fn is_row_found(&self, route: &Route, row: &[Cell]) -> bool {
        let result_and_cells = self.get_result(route).zip(find_reread_cells(route, row));
        result_and_cells.is_some_and(|(result, (key, _))| result.rows.get(&key).is_some_and(Option::is_some))
    }
}

/// As `resolve_row` for a table that is locked. Also returns the row's key if it needed a reread.
pub(super) fn skip_reread<'a>(route: &Route, tuples: &TupleBuffers<'a>) -> (ResolvedRow<'a>, Option<RereadKey>) {
    let cells = tuples.merge_old_values();
    let key = find_reread_cells(route, &cells).map(|(key, _)| key);
    (ResolvedRow { cells, reread_cells: Vec::new() }, key)
}

/// The row's key and the indexes of the unchanged cells that a reread can fill. None if there are no such cells.
fn find_reread_cells(route: &Route, row: &[Cell]) -> Option<(RereadKey, Vec<usize>)> {
    let cells = row.iter().zip(&route.rereadable_columns).enumerate();
    let unchanged = cells.filter(|(_, (cell, column_index))| **cell == Cell::Unchanged && column_index.is_some());
    let unchanged_cells: Vec<_> = unchanged.map(|(cell_index, _)| cell_index).collect();
    if unchanged_cells.is_empty() || route.key_cell_indexes.is_empty() {
        return None;
    }
    let key_values = route.key_cell_indexes.iter().map(|&cell_index| match row.get(cell_index) {
        Some(Cell::Text(text)) => Some(text.to_vec()),
        _ => None,
    });
    let mut key: RereadKey = key_values.collect::<Option<_>>()?;
    match route.encoder.tenant_cell_index.map(|cell_index| row.get(cell_index)) {
        Some(Some(Cell::Text(tenant))) => key.push(tenant.to_vec()),
        Some(Some(Cell::Unchanged) | None) => return None,
        Some(Some(Cell::Null)) | None => {}
    }
    Some((key, unchanged_cells))
}

/// Requests every row of the route's relation in `frames` that needs a reread, up to its next Relation message.
fn build_request(route: &Route, frames: BufferedFrames, conflicts: &ConflictTracker) -> Result<RereadRequest> {
    let BufferedFrames { first_frame_number: first_number, mut bytes, .. } = frames;
    let (mut keys, mut distinct_keys, mut columns) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    let (mut required_xids, mut last_frame) = (conflicts.list_invisible_xids(), first_number);
    let (relation_oid, mut tuples) = (route.relation_oid, TupleBuffers::default());
    for frame_number in first_number.. {
        // A later frame's error is reported when the stream reaches it.
        let Ok(Some(frame)) = take_frame(&mut bytes) else { break };
        let Frame::Data { payload, .. } = frame else { continue };
        match parse_message(payload)? {
            PgoutputMessage::Begin { xid, .. } => required_xids.push(xid),
            PgoutputMessage::Relation(relation) if relation.oid == relation_oid => break,
            PgoutputMessage::Change(change) if change.relation_oid == relation_oid => {
                tuples.parse_change(&change)?;
                let Some((key, unchanged_cells)) = find_reread_cells(route, &tuples.merge_old_values()) else {
                    continue;
                };
                columns.extend(unchanged_cells.iter().filter_map(|&cell_index| route.rereadable_columns[cell_index]));
                last_frame = frame_number;
                if distinct_keys.insert(key.clone()) {
                    keys.push(key);
                }
                if keys.len() == MAX_REREAD_KEYS {
                    break;
                }
            }
            _ => {}
        }
    }
    let (definition, columns) = (Arc::clone(&route.definition), columns.into_iter().collect());
    Ok(RereadRequest { definition, columns, keys, required_xids, relation_oid, last_frame })
}
