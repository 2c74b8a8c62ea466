//! Runs a read's COPY, and buffers its rows up to a limit in bytes.

use std::collections::VecDeque;
use std::pin::pin;

use futures_util::future::try_join;
use futures_util::{TryFutureExt, TryStreamExt};
use memchr::memchr2;

use super::TableReader;
use super::row_limit::ValueReducer;
use crate::model::definition::ColumnDefinition;
use crate::model::table_read::get_max_row_bytes;
use crate::postgres::codec::copy_text;
use crate::postgres::parse_row_size;

/// Above this size a read is aborted and retried with a smaller range, unless it is of one row.
pub const MAX_CHUNK_BYTES: usize = 8 << 20;
/// Fits a typical chunk, so that the buffer rarely grows and the allocator can reuse it.
const INITIAL_BUFFER_BYTES: usize = 5 << 19;

pub(super) enum CopyResult {
    /// In COPY's text format.
    Rows { text: Vec<u8>, row_count: u64 },
    /// The read was aborted, and a smaller one may succeed.
    TooLarge,
    /// The read was aborted at a row that no read can buffer.
    OversizedRow { row_bytes: usize },
}

impl TableReader {
    /// Runs the query and ends the transaction. `cells` has each result cell's column, or None for a computed cell.
    /// With `is_single_row`, the result may exceed `MAX_CHUNK_BYTES`.
    pub(super) async fn copy_rows(
        &self,
        query: &str,
        cells: impl Iterator<Item = Option<&ColumnDefinition>>,
        is_single_row: bool,
    ) -> Result<CopyResult, tokio_postgres::Error> {
        let max_row_bytes = get_max_row_bytes(self.row_limit.max_record_bytes);
        let max_bytes = if is_single_row { max_row_bytes } else { MAX_CHUNK_BYTES };
        let columns = Vec::from_iter(cells);
        let has_masks = columns.iter().flatten().any(|column| column.masking.is_some());
        let abort_read = |row_bytes| {
            let is_oversized = is_single_row || (row_bytes > max_row_bytes && !has_masks);
            Err(Ok(if is_oversized { CopyResult::OversizedRow { row_bytes } } else { CopyResult::TooLarge }))
        };
        // Given a string, `copy_out` would prepare it first, and the pipelined COMMIT would run before the COPY.
        let statement = self.sql.prepare(&format!("COPY ({query}) TO STDOUT")).await?;
        // An `Err` holds the final result, and stops `try_join` from waiting for the COMMIT.
        let receive_rows = async {
            let mut messages = pin!(self.sql.copy_out(&statement).await.map_err(Err)?);
            let (mut text, mut row_count) = (Vec::with_capacity(INITIAL_BUFFER_BYTES), 0);
            let (mut announced_bytes, mut reducer) = (0, None);
            while let Some(message) = messages.try_next().await.map_err(Err)? {
                if let Some(row_bytes) = parse_row_size(&message) {
                    announced_bytes = row_bytes;
                    if text.len() + row_bytes <= max_bytes {
                        text.reserve(row_bytes);
                    } else if has_masks && reducer.is_none() {
                        // Only one row is reduced, which bounds how long the table stays locked.
                        let reducers = columns.iter().map(|&column| (self.row_limit.create_reducer)(column?));
                        reducer = Some(CopyRowReducer::new(reducers.collect(), self.row_limit.max_unreduced_bytes));
                    } else {
                        return abort_read(row_bytes);
                    }
                    continue;
                }
                match &mut reducer {
                    None => text.extend_from_slice(&message),
                    Some(reducer) => reducer.push_fragment(&message, &mut text),
                }
                if text.len() > max_bytes {
                    return abort_read(announced_bytes);
                }
                row_count += u64::from(message.last() == Some(&b'\n'));
            }
            Ok(CopyResult::Rows { text, row_count })
        };
        // Pipelining the COMMIT saves a round trip, and releases the table's lock as soon as the last row is sent.
        let commit = self.sql.batch_execute("COMMIT").map_err(Err);
        try_join(receive_rows, commit).await.map(|(result, ())| result).or_else(|result| result)
    }
}

/// Copies rows, and replaces each large masked value of the first with a short one that has the same masked form.
struct CopyRowReducer {
    /// For the current cell and those after it. None for a cell that has no mask.
    reducers: VecDeque<Option<Box<dyn ValueReducer>>>,
    max_unreduced_bytes: usize,
    /// Escaped text of the current cell that has not been passed to its reducer.
    pending_text: Vec<u8>,
    is_cell_reduced: bool,
}

impl CopyRowReducer {
    fn new(reducers: VecDeque<Option<Box<dyn ValueReducer>>>, max_unreduced_bytes: usize) -> Self {
        Self { reducers, max_unreduced_bytes, pending_text: Vec::new(), is_cell_reduced: false }
    }

    fn push_fragment(&mut self, mut fragment: &[u8], output: &mut Vec<u8>) {
        while !fragment.is_empty() {
            let length = memchr2(b'\t', b'\n', fragment).unwrap_or(fragment.len());
            self.push_cell_text(fragment.split_off(..length).unwrap_or_default(), output);
            if let Some(&delimiter) = fragment.split_off_first() {
                output.append(&mut self.pending_text);
                let is_reduced = std::mem::take(&mut self.is_cell_reduced);
                if let Some(reducer) = self.reducers.pop_front().flatten().filter(|_| is_reduced) {
                    copy_text::write_escaped(&reducer.get_text(), output);
                }
                output.push(delimiter);
            }
        }
    }

    fn push_cell_text(&mut self, text: &[u8], output: &mut Vec<u8>) {
        let Some(Some(reducer)) = self.reducers.front_mut() else { return output.extend_from_slice(text) };
        self.pending_text.extend_from_slice(text);
        self.is_cell_reduced |= self.pending_text.len() > self.max_unreduced_bytes;
        if self.is_cell_reduced {
            // A fragment can end between the two bytes of an escape sequence.
            let backslash_count = self.pending_text.iter().rev().take_while(|&&byte| byte == b'\\').count();
            let length = self.pending_text.len() - backslash_count % 2;
            reducer.append_text(copy_text::unescape_text(&mut self.pending_text[..length]).unwrap_or_default());
            self.pending_text.drain(..length);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::{CellTransform, HmacKey, MAX_UNREDUCED_BYTES, MaskReducer};
    use crate::model::row::Cell;

    #[test]
    fn masked_values_are_reduced_for_any_fragment_size() {
        let value = "a\\\\\n\té".repeat(MAX_UNREDUCED_BYTES);
        let masks = [
            None,
            Some(CellTransform::Hmac(HmacKey::new(b"key"))),
            Some(CellTransform::Last(5)),
            Some(CellTransform::Redact),
        ];
        let mut escaped = Vec::new();
        copy_text::write_escaped(value.as_bytes(), &mut escaped);
        let row = [&escaped[..], &escaped, &escaped, b"\\N\n"].join(&b'\t');
        let [hmac, last] = [1, 2].map(|index| {
            let mut reducer = MaskReducer::new(masks[index].as_ref().unwrap());
            reducer.append_text(value.as_bytes());
            reducer.get_text()
        });
        for fragment_bytes in [1, 7, row.len()] {
            let reducers = masks.iter().map(|mask| Some(Box::new(MaskReducer::new(mask.as_ref()?)) as _));
            let (mut reducer, mut output) = (CopyRowReducer::new(reducers.collect(), MAX_UNREDUCED_BYTES), Vec::new());
            row.chunks(fragment_bytes).for_each(|fragment| reducer.push_fragment(fragment, &mut output));
            let mut cells = Vec::new();
            copy_text::split_row(&mut output.as_mut_slice(), &mut cells).unwrap();
            assert!(cells == [Cell::Text(value.as_bytes()), Cell::Text(&hmac), Cell::Text(&last), Cell::Null]);
        }
    }
}
