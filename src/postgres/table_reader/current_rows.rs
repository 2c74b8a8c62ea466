//! Reads the current version of rows that are given by their keys, or that are in a range of an older snapshot.

use tokio_postgres::types::Type;

use super::TableReader;
use super::copy::MAX_CHUNK_BYTES;
use crate::error::Result;
use crate::model::definition::TableDefinition;
use crate::model::row::Cell;
use crate::model::table_read::{Chunk, ChunkRequest, RereadKey, RereadRequest, XminFilter};
use crate::postgres::codec::copy_text::{split_row, write_escaped};
use crate::postgres::position::read_position;

const MAX_REREAD_KEYS: usize = 1000;

impl TableReader {
    /// The rows that exist, with all columns. None if the caller must retry with fewer keys.
    pub async fn read_rows_by_key(&mut self, request: &RereadRequest) -> Result<Option<Chunk>> {
        let Some((rows, ..)) = self.reread_rows(request, request.keys.len()).await? else { return Ok(None) };
        let (mut text, mut row_count) = (Vec::new(), 0);
        for row in rows.into_iter().flatten() {
            for value in row {
                match value {
                    Some(value) => write_escaped(&value, &mut text),
                    None => text.extend_from_slice(br"\N"),
                }
                text.push(b'\t');
            }
            text.last_mut().into_iter().for_each(|delimiter| *delimiter = b'\n');
            row_count += 1;
        }
        let (snapshot, insert_lsn) = read_position(&self.sql).await?;
        Ok(Some(Chunk { text, row_count, filenode: 0, end_tid: 0, snapshot, insert_lsn }))
    }

    /// Reads the range in the request's exported snapshot. A row whose `xmax` is set may have been updated or deleted
    /// since, and is read again by its key.
    pub async fn read_current_versions(&mut self, request: &ChunkRequest, filter: XminFilter) -> Result<Option<Chunk>> {
        let ChunkRequest { definition, leaf, required_xids, .. } = request;
        let source_oid = if leaf.is_directly_readable { leaf.oid } else { definition.oid };
        let query = "SELECT has_column_privilege($1, 'xmin', 'SELECT') AND has_column_privilege($1, 'xmax', 'SELECT')";
        let privileges = self.sql.query_typed_one(query, &[(&source_oid, Type::OID)]).await?;
        // With column grants alone, any row may have changed.
        let (flag, condition) = match privileges.get::<_, Option<bool>>(0) {
            Some(true) => ("xmax::text <> '0'", Some(build_xmin_condition(filter))),
            _ => ("true", None),
        };
        let Some(mut chunk) = self.copy_range(request, condition.as_deref(), Some(flag)).await? else {
            return Ok(None);
        };
        let keys = extract_flagged_keys(&mut chunk.text, definition)?;
        chunk.row_count -= keys.len() as u64;
        for keys in keys.chunks(MAX_REREAD_KEYS) {
            let reread = RereadRequest::for_whole_rows(definition, keys.to_vec(), required_xids.clone());
            let Some(current) = self.read_rows_by_key(&reread).await? else { return Ok(None) };
            if chunk.text.len() + current.text.len() > MAX_CHUNK_BYTES && !request.is_single_row() {
                return Ok(None);
            }
            chunk.text.extend(current.text);
            chunk.row_count += current.row_count;
            (chunk.snapshot, chunk.insert_lsn) = (current.snapshot, current.insert_lsn);
        }
        Ok(Some(chunk))
    }
}

/// A frozen row keeps an `xmin` of any age, so it counts as recent only between the given xid and the snapshot's end.
fn build_xmin_condition(filter: XminFilter) -> String {
    let build_recency_test = |xid: u32| {
        format!(
            "(xmin::text::int8 - {xid}) & 4294967295
                 < (SELECT (pg_snapshot_xmax(pg_current_snapshot())::text::int8 - {xid}) & 4294967295)"
        )
    };
    let is_included = filter.min_xid.map_or("true".into(), build_recency_test);
    format!("({is_included}) AND NOT ({})", filter.end_xid.map_or("false".into(), build_recency_test))
}

/// Each row of `text` ends with a boolean cell. Removes that cell, and the rows in which it is true, whose keys it
/// returns.
fn extract_flagged_keys(text: &mut Vec<u8>, definition: &TableDefinition) -> Result<Vec<RereadKey>> {
    let (mut keys, mut kept_text) = (Vec::new(), Vec::with_capacity(text.len()));
    for line in text.split_inclusive_mut(|&byte| byte == b'\n') {
        if let Some(row) = line.strip_suffix(b"\tf\n") {
            kept_text.extend_from_slice(row);
            kept_text.push(b'\n');
            continue;
        }
        let (mut rest, mut cells) = (line, Vec::new());
        split_row(&mut rest, &mut cells)?;
        let column_indexes = definition.key.iter().map(|part| part.column_index).chain(definition.tenant_index);
        let key = column_indexes.filter_map(|index| match cells.get(index) {
            Some(Cell::Text(value)) => Some(value.to_vec()),
            _ => None,
        });
        keys.push(key.collect());
    }
    *text = kept_text;
    Ok(keys)
}
