//! Copies one range of a leaf's pages, with the publication's columns and filter.

use std::ops::Range;

use super::TableReader;
use super::copy::CopyResult;
use super::validation::ValidatedRead;
use crate::error::Result;
use crate::model::quote::{quote_ident, quote_table};
use crate::model::table_read::{Chunk, ChunkRequest, TIDS_PER_PAGE, build_oversized_row_error};

impl TableReader {
    /// None if the chunk is too large, so that the caller must request a smaller range.
    pub async fn read_chunk(&self, request: &ChunkRequest) -> Result<Option<Chunk>> {
        self.read_matching_rows(request, None).await
    }

    /// Like [`Self::read_chunk`], for the rows that also satisfy `condition`, which must be one SQL expression.
    pub async fn read_matching_rows(&self, request: &ChunkRequest, condition: Option<&str>) -> Result<Option<Chunk>> {
        self.copy_range(request, condition, None).await
    }

    /// Like [`Self::read_chunk`], with each row's `ctid` as an additional last cell.
    pub async fn read_chunk_with_tids(&self, request: &ChunkRequest) -> Result<Option<Chunk>> {
        self.copy_range(request, None, Some("ctid")).await
    }

    /// `extra_cell` is an SQL expression for an additional last cell.
    pub(super) async fn copy_range(
        &self,
        request: &ChunkRequest,
        condition: Option<&str>,
        extra_cell: Option<&str>,
    ) -> Result<Option<Chunk>> {
        let ChunkRequest { definition, leaf, tid_range: slots, required_xids: unseen, snapshot_name: import, .. } =
            request;
        // An imported snapshot never changes, so waiting would not make a transaction visible to it.
        let unseen = if import.is_some() { &[] } else { unseen.as_slice() };
        let read = self.begin_read(definition, Some(leaf), unseen, import.as_deref()).await?;
        let mut columns: Vec<_> = definition.columns.iter().map(|column| quote_ident(&column.name)).collect();
        columns.extend(extra_cell.map(str::to_owned));
        let cells = definition.columns.iter().map(Some).chain(extra_cell.map(|_| None));
        let source = if leaf.is_directly_readable {
            format!("ONLY {} WHERE", quote_table(&leaf.name))
        } else {
            let bounds = read.partition_constraint.as_deref().unwrap_or("true");
            format!("{} WHERE tableoid = '{}' AND {bounds} AND", quote_table(&definition.name), leaf.oid)
        };
        let range = match &request.selected_tids {
            Some(tids) => build_tid_list_condition(tids),
            None => build_tid_condition(slots, read.page_count, self.sql.get_major_version()),
        };
        // Unlike AND, CASE never evaluates the condition on an unpublished row, which an error could disclose.
        let filter = match condition {
            Some(condition) => &format!("CASE WHEN ({}) THEN ({condition}\n) END", read.filter),
            None => &read.filter,
        };
        let query = format!("SELECT {} FROM {source} {range} AND ({filter})", columns.join(", "));
        match self.copy_rows(&query, cells, request.is_single_row()).await {
            Ok(CopyResult::Rows { text, row_count: rows }) => {
                let ValidatedRead { filenode, snapshot, insert_lsn: inserted, page_count: pages, .. } = read;
                Ok(Some(Chunk {
                    text,
                    row_count: rows,
                    filenode,
                    end_tid: pages * TIDS_PER_PAGE,
                    snapshot,
                    insert_lsn: inserted,
                }))
            }
            Ok(CopyResult::OversizedRow { row_bytes }) => {
                Err(build_oversized_row_error(&definition.name, row_bytes, self.row_limit.max_record_bytes))
            }
            Ok(CopyResult::TooLarge) => Ok(None),
            // The server's `tcp_user_timeout` may have expired behind a slow proxy, and a smaller chunk avoids that.
            Err(error) if error.as_db_error().is_none() && !request.is_single_row() => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

fn build_tid_list_condition(tids: &[u64]) -> String {
    let elements = tids.iter().map(|tid| format!(r#""({},{})""#, tid / TIDS_PER_PAGE, tid % TIDS_PER_PAGE));
    format!("ctid = ANY('{{{}}}'::tid[])", Vec::from_iter(elements).join(","))
}

fn build_tid_condition(slots: &Range<u64>, pages: u64, version: u32) -> String {
    let format_tid = |tid_index: u64| format!("'({},{})'", tid_index / TIDS_PER_PAGE, tid_index % TIDS_PER_PAGE);
    let range = format!("ctid >= {} AND ctid < {}", format_tid(slots.start), format_tid(slots.end));
    if version >= 14 {
        return range;
    }
    // PostgreSQL 13 would scan the whole table for a range, but it can fetch a list.
    format!(
        "{range} AND ctid = ANY(ARRAY(
             SELECT ('(' || page || ',' || line || ')')::tid
             FROM generate_series({}, {}) page, generate_series(1, current_setting('block_size')::int / 28) line))",
        slots.start / TIDS_PER_PAGE,
        pages.min(slots.end / TIDS_PER_PAGE)
    )
}
