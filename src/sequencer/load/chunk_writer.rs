//! Encodes the rows of a chunk as `r` events.

use crate::error::Result;
use crate::message::{ChangeEvent, EventCause, EventSource, Op};
use crate::model::definition::TableDefinition;
use crate::model::table_read::Chunk;
use crate::postgres::codec::copy_text::split_row;
use crate::sequencer::conflict_tracker::ConflictTracker;
use crate::sequencer::io_request::StepError;
use crate::sequencer::record_writer::{RecordWriter, TableEncoder, WriteTime};
use crate::sequencer::repair_counters::count_sent_rows;
use crate::sequencer::table_set::TableSet;

pub fn build_load_source(now: i64) -> EventSource {
    let mut source = EventSource::default();
    source.set_transaction(EventCause::Load, None, now, now, None);
    source
}

/// Omits each row whose key was streamed at or above `request_position`, as the stream's record is at least as new.
/// `text` is in COPY's format, and is unescaped in place.
pub fn write_chunk_rows(
    tables: &mut TableSet,
    writer: &mut RecordWriter,
    conflicts: &ConflictTracker,
    encoder: &TableEncoder,
    mut text: &mut [u8],
    request_position: i64,
    time: WriteTime,
) -> Result<()> {
    let (source, mut row, mut sent_row_count) = (build_load_source(time.now_micros), Vec::new(), 0);
    while split_row(&mut text, &mut row)? {
        let destination = writer.build_destination(tables, encoder, &row)?;
        if !conflicts.is_streamed_since(encoder.table_id, writer.get_row_identity(&destination), request_position) {
            let event = ChangeEvent { after: Some(&row), ..writer.build_event(Op::Read, &source, time.stream_lsn) };
            writer.write_event(tables, encoder, destination, &event)?;
            sent_row_count += 1;
        }
    }
    count_sent_rows(tables, writer, encoder.table_id, sent_row_count);
    Ok(())
}

/// Returns the error that writing the rows of `chunk` would, without writing them.
pub fn check_chunk(
    tables: &mut TableSet,
    writer: &mut RecordWriter,
    definition: &TableDefinition,
    chunk: &Chunk,
) -> Result<(), StepError> {
    let Some(id) = tables.registry.find_id_by_name(&definition.name) else { return Ok(()) };
    let encoder = writer.build_definition_encoder(&mut tables.registry, id, definition)?;
    // The position replaces the clock, so that the timestamps take as many bytes as real ones.
    let (source, mut copied_text) = (build_load_source(writer.get_next_position()), chunk.text.clone());
    let (mut text, mut row, mut buffer) = (copied_text.as_mut_slice(), Vec::new(), Vec::new());
    while split_row(&mut text, &mut row)? {
        let event = ChangeEvent { after: Some(&row), ..writer.build_event(Op::Read, &source, chunk.insert_lsn) };
        writer.check_event(tables.registry.get_table(id), &encoder, &event, &mut buffer)?;
    }
    Ok(())
}
