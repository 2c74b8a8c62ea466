//! Writes the records of one streamed row, and records their keys. A change of key, tenant or partition is a delete and
//! a create.

use super::route::Route;
use super::tuples::StreamedRow;
use crate::error::Result;
use crate::message::{ChangeEvent, EventSource, Op};
use crate::model::row::Cell;
use crate::postgres::codec::pgoutput::{ChangeKind, OldTupleKind};
use crate::sequencer::conflict_tracker::ConflictTracker;
use crate::sequencer::record_writer::{RecordDestination, RecordWriter, TableEncoder};
use crate::sequencer::table_set::TableSet;

/// What writing a streamed event borrows.
pub struct RowWriter<'a> {
    pub tables: &'a mut TableSet,
    pub writer: &'a mut RecordWriter,
    pub conflicts: &'a mut ConflictTracker,
    pub source: &'a EventSource,
}

impl RowWriter<'_> {
    /// Returns false, and writes nothing, if `row` lacks the cells that identify it, so that only a repair can send it.
    #[inline]
    pub fn write_row(&mut self, route: &Route, encoder: &TableEncoder, row: StreamedRow) -> Result<bool> {
        let StreamedRow { kind, old_kind, before, after, reread_cells, lsn } = row;
        let has_key =
            |row: &[Cell]| route.key_cell_indexes.iter().all(|&index| matches!(row.get(index), Some(Cell::Text(_))));
        let is_keyless = encoder.key_encoder.is_none();
        let is_identified = match kind {
            ChangeKind::Insert => has_key(after),
            _ if is_keyless => old_kind == OldTupleKind::Full,
            ChangeKind::Update => has_key(after) && (old_kind == OldTupleKind::None || has_key(before)),
            ChangeKind::Delete => has_key(before),
        };
        // A partial old row has nulls in the columns that it lacks.
        let is_absent = |cell_index: usize| {
            (old_kind == OldTupleKind::Key && before.get(cell_index) == Some(&Cell::Null))
                || after.get(cell_index) == Some(&Cell::Unchanged)
        };
        if !is_identified || encoder.has_routing_cell(is_absent) {
            return Ok(false);
        }
        let (tables, writer) = (&mut *self.tables, &mut *self.writer);
        let old_destination = match old_kind {
            OldTupleKind::None => None,
            _ => Some(writer.build_destination(tables, encoder, before)?),
        };
        let new_destination = match kind {
            ChangeKind::Delete => None,
            _ => Some(writer.build_destination(tables, encoder, after)?),
        };
        // Without a key, only a delete can say which flat row an update replaces.
        let is_always_split = is_keyless && encoder.value_encoder.is_flat();
        // A record key that is not unique can stay the same while the row's own key changes. And a chunk must not send
        // a row to the partition that it has left, even if deletes are skipped.
        if (encoder.keying.is_some() || encoder.partitioner.is_some())
            && let Some(old) = &old_destination
        {
            self.conflicts.record_key(encoder.table_id, writer.get_row_identity(old), writer.get_next_position());
        }
        let destinations = old_destination.as_ref().zip(new_destination.as_ref());
        // No header crosses tenants, so a row that moves to another topic does not name its other key.
        let is_key_moved = destinations.is_some_and(|(old, new)| {
            old.scope.topic_index == new.scope.topic_index && (is_always_split || !writer.has_same_record_key(old, new))
        });
        let is_removed = is_key_moved || destinations.is_none_or(|(old, new)| old.scope != new.scope);
        let deleted_destination = old_destination.filter(|_| is_removed);
        let is_update = kind == ChangeKind::Update && deleted_destination.is_none();
        // A change of key is a delete and a create, each of which is skipped like any other.
        let delivery = &route.definition.delivery;
        let skips_new_row = if is_update { delivery.skips_updates } else { delivery.skips_inserts };
        if let Some(destination) = deleted_destination.filter(|_| !delivery.skips_deletes) {
            let event = ChangeEvent {
                before: Some(before),
                moved_key_row: is_key_moved.then_some(after),
                ..self.writer.build_event(Op::Delete, self.source, lsn)
            };
            self.write_event(encoder, destination, &event)?;
        }
        if let Some(destination) = new_destination.filter(|_| !skips_new_row) {
            // A deferred insert that was sent before its load's `t` event is sent again as a loaded row.
            let insert_op = if self.source.is_load() { Op::Read } else { Op::Create };
            let event = ChangeEvent {
                before: (is_update && old_kind == OldTupleKind::Full).then_some(before),
                after: Some(after),
                reread_cells,
                moved_key_row: is_key_moved.then_some(before),
                ..self.writer.build_event(if is_update { Op::Update } else { insert_op }, self.source, lsn)
            };
            self.write_event(encoder, destination, &event)?;
        }
        Ok(true)
    }

    #[inline]
    pub fn write_event(
        &mut self,
        encoder: &TableEncoder,
        destination: RecordDestination,
        event: &ChangeEvent,
    ) -> Result<()> {
        self.conflicts.record_key(encoder.table_id, self.writer.get_row_identity(&destination), event.position);
        self.writer.write_event(self.tables, encoder, destination, event)
    }
}
