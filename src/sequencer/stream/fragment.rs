//! Reassembles a frame that arrives in fragments, and rejects a row that cannot fit in a record before buffering it.

use super::change_processor::ChangeProcessor;
use super::reduce::{CellAction, ReductionPlan, RowTooLarge, TupleReducer};
use super::tuples::TupleBuffers;
use crate::error::{Error, ErrorCode, Result};
use crate::message::CellTransform;
use crate::model::row::Cell;
use crate::model::table_read::{build_oversized_row_error, get_max_row_bytes};
use crate::postgres::codec::frame::FrameFragment;
use crate::postgres::codec::pgoutput::{ChangeKind, OldTupleKind, PgoutputMessage, RowChange, parse_message};
use crate::sequencer::io_request::StepError;
use crate::sequencer::record_writer::{build_oversized_message_error, find_outbox_prefix};

/// CopyData's tag and length.
const COPY_HEADER_BYTES: usize = 5;
/// XLogData's tag, two LSNs and time.
const XLOG_HEADER_BYTES: usize = 25;
/// A change's tag and relation OID.
const CHANGE_HEADER_BYTES: usize = 5;
/// A logical message's tag, flags and LSN.
const MESSAGE_HEADER_BYTES: usize = 10;

enum FragmentFilter {
    KeepAll,
    DiscardAll,
    Reduce(Box<TupleReducer>),
}

pub struct AssembledFrame {
    /// A CopyData message, whose length is set once it is complete.
    message: Vec<u8>,
    received_bytes: usize,
    filter: FragmentFilter,
}

impl AssembledFrame {
    pub fn as_bytes(&self) -> &[u8] {
        &self.message
    }
}

#[derive(Default)]
pub struct FragmentAssembler {
    frame: Option<AssembledFrame>,
}

impl FragmentAssembler {
    /// Returns the frame once `fragment` has completed it. Safe to repeat with the same fragment.
    #[cold]
    pub fn add_fragment(
        &mut self,
        processor: &mut ChangeProcessor,
        fragment: FrameFragment,
    ) -> Result<Option<AssembledFrame>, StepError> {
        let frame = match &mut self.frame {
            Some(frame) => frame,
            None => self.frame.insert(start_frame(processor, fragment)?),
        };
        let new_bytes = fragment.bytes.get(frame.received_bytes - fragment.offset..).unwrap_or_default();
        frame.received_bytes += new_bytes.len();
        match &mut frame.filter {
            FragmentFilter::KeepAll => frame.message.extend_from_slice(new_bytes),
            FragmentFilter::DiscardAll => {}
            FragmentFilter::Reduce(reducer) => {
                if let Err(RowTooLarge) = reducer.push_fragment(new_bytes, &mut frame.message) {
                    return Err(build_row_error(processor, &parse_change(&frame.message), fragment.frame_bytes));
                }
            }
        }
        if frame.received_bytes < fragment.frame_bytes {
            return Ok(None);
        }
        finish_frame(processor, frame)?;
        Ok(self.frame.take())
    }

    /// Restores a frame that could not be processed yet, so that its last fragment returns it again.
    pub fn restore_frame(&mut self, frame: AssembledFrame) {
        self.frame = Some(frame);
    }
}

fn start_frame(processor: &mut ChangeProcessor, first: FrameFragment) -> Result<AssembledFrame, StepError> {
    let (frame_bytes, max_row_bytes) = (first.frame_bytes, get_max_row_bytes(processor.context.max_record_bytes));
    let mut message = Vec::with_capacity(COPY_HEADER_BYTES + frame_bytes.min(max_row_bytes));
    message.extend_from_slice(b"d\0\0\0\0");
    let (received_bytes, filter) = match first.bytes.get(XLOG_HEADER_BYTES) {
        _ if frame_bytes <= max_row_bytes => (0, FragmentFilter::KeepAll),
        Some(b'I' | b'U' | b'D') => {
            let header = &first.bytes[..XLOG_HEADER_BYTES + CHANGE_HEADER_BYTES];
            message.extend_from_slice(header);
            let plan = plan_reduction(processor, &parse_change(&message))?.unwrap_or_default();
            (header.len(), FragmentFilter::Reduce(Box::new(TupleReducer::new(plan, max_row_bytes))))
        }
        Some(b'M') => {
            let (header, body) = first.bytes.split_at(XLOG_HEADER_BYTES + MESSAGE_HEADER_BYTES);
            let prefix = body.split(|&byte| byte == 0).next().unwrap_or_default();
            if let Some(prefix) = find_outbox_prefix(processor.context, prefix) {
                return Err(build_oversized_message_error(processor.context, prefix, frame_bytes).into());
            }
            if processor.context.config.outbox.is_prefix_included(prefix) {
                let prefix = String::from_utf8_lossy(prefix);
                return Err(build_oversized_message_error(processor.context, &prefix, frame_bytes).into());
            }
            // The message is only counted, so the prefix's NUL and an empty content replace the rest.
            message.extend(header.iter().chain(prefix).chain(&[0; 5]));
            (header.len(), FragmentFilter::DiscardAll)
        }
        _ => {
            let cause = format!(
                "a pgoutput message of {frame_bytes} bytes is neither a row change nor a logical message, and the \
                 limit for other messages is {max_row_bytes}"
            );
            return Err(Error::without_mend(ErrorCode::StreamMalformed, cause).into());
        }
    };
    Ok(AssembledFrame { message, received_bytes, filter })
}

fn finish_frame(processor: &mut ChangeProcessor, frame: &mut AssembledFrame) -> Result<(), StepError> {
    let length = frame.message.len() as u32 - 1;
    frame.message[1..COPY_HEADER_BYTES].copy_from_slice(&length.to_be_bytes());
    let FragmentFilter::Reduce(reducer) = &frame.filter else { return Ok(()) };
    let (change, row_bytes) = (parse_change(&frame.message), frame.received_bytes);
    // The catalog may have been polled since the first fragment, and a discarded value may be needed now.
    match plan_reduction(processor, &change)? {
        Some(plan) if plan != reducer.plan => {
            let table = &processor.relations.get_relation(change.relation_oid)?.get_relation().name;
            let cause =
                format!("the definition of {table} changed while a row of {row_bytes} bytes was being received");
            Err(Error::without_mend(ErrorCode::SessionRestartRequired, cause).with_table(table).into())
        }
        Some(_) if reducer.has_omitted_old_value && is_destination_changed(processor, &change)? => {
            Err(build_row_error(processor, &change, row_bytes))
        }
        _ => Ok(()),
    }
}

/// None if the change produces no record.
fn plan_reduction(processor: &mut ChangeProcessor, change: &RowChange) -> Result<Option<ReductionPlan>, StepError> {
    let Some((cached, route, tables)) = processor.resolve_row_route(change)? else { return Ok(None) };
    let table = tables.get_stored_table(route.get_table_id());
    let delivery = &route.definition.delivery;
    let is_skipped = match change.kind {
        ChangeKind::Insert => delivery.skips_inserts,
        ChangeKind::Update => delivery.is_outbox,
        ChangeKind::Delete => delivery.skips_deletes,
    };
    if is_skipped {
        return Ok(None);
    }
    let mut actions = vec![CellAction::Discard; route.cell_count];
    for column in route.encoder.value_encoder.get_fields().iter().map(|field| &field.column) {
        if let Some(action) = actions.get_mut(column.cell_index) {
            *action =
                column.transform.clone().filter(CellTransform::is_reducible).map_or(CellAction::Keep, CellAction::Mask);
        }
    }
    let partition_cells = route.encoder.partitioner.iter().flat_map(|partitioner| partitioner.iter_cell_indexes());
    for cell_index in
        route.key_cell_indexes.iter().chain(&route.message_key_cell_indexes).copied().chain(partition_cells)
    {
        actions[cell_index] = CellAction::Keep;
    }
    let may_have_full_old_row = cached.resolve_old_tuple_kind(OldTupleKind::Full) == OldTupleKind::Full;
    let sends_old_row = !table.is_keyed() || (may_have_full_old_row && !route.encoder.value_encoder.is_flat());
    Ok(Some(ReductionPlan { actions, is_old_optional: change.kind == ChangeKind::Update && !sends_old_row }))
}

fn is_destination_changed(processor: &mut ChangeProcessor, change: &RowChange) -> Result<bool, StepError> {
    let mut tuples = TupleBuffers::default();
    tuples.parse_change(change)?;
    let is_changed = |cell_index: usize| match (tuples.old.get(cell_index), tuples.new.get(cell_index)) {
        (Some(Cell::Text(_)), Some(Cell::Unchanged)) => false,
        (old_cell, new_cell) => old_cell != new_cell,
    };
    let route = processor.resolve_row_route(change)?.map(|(_, route, _)| route);
    Ok(route.is_some_and(|route| {
        route.key_cell_indexes.iter().copied().any(is_changed) || route.encoder.has_routing_cell(is_changed)
    }))
}

fn build_row_error(processor: &ChangeProcessor, change: &RowChange, row_bytes: usize) -> StepError {
    let max_record_bytes = processor.context.max_record_bytes;
    StepError::Failed(match processor.relations.get_relation(change.relation_oid) {
        Ok(cached) => build_oversized_row_error(&cached.get_relation().name, row_bytes, max_record_bytes),
        Err(error) => error,
    })
}

/// `message` must include the header of a change. Its tuples may be incomplete, as they are parsed on demand.
fn parse_change(message: &[u8]) -> RowChange<'_> {
    match parse_message(&message[COPY_HEADER_BYTES + XLOG_HEADER_BYTES..]) {
        Ok(PgoutputMessage::Change(change)) => change,
        _ => unreachable!("`start_frame` has checked the tag"),
    }
}
