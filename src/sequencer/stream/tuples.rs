//! Borrowed views of the changes in the receive buffer.

use crate::error::Result;
use crate::model::lsn::Lsn;
use crate::model::relation::Relation;
use crate::model::row::Cell;
use crate::postgres::codec::frame::{Frame, take_frame};
use crate::postgres::codec::pgoutput::{ChangeKind, OldTupleKind, PgoutputMessage, RowChange, parse_message};

/// Reused from row to row.
#[derive(Default)]
pub struct TupleBuffers<'a> {
    pub old: Vec<Cell<'a>>,
    pub new: Vec<Cell<'a>>,
}

impl<'a> TupleBuffers<'a> {
    #[inline]
    pub fn parse_change(&mut self, change: &RowChange<'a>) -> Result<OldTupleKind> {
        change.parse_tuples(&mut self.old, &mut self.new)
    }

    /// The new row, with each unchanged cell taken from the old row if that has it. A null there is a column that the
    /// old row does not carry, as a TOAST value is never null.
    pub fn merge_old_values(&self) -> Vec<Cell<'a>> {
        let cells = self.new.iter().enumerate().map(|(index, &cell)| match (cell, self.old.get(index)) {
            (Cell::Unchanged, Some(&old_cell @ Cell::Text(_))) => old_cell,
            _ => cell,
        });
        cells.collect()
    }
}

/// One parsed change.
#[derive(Clone, Copy)]
pub struct StreamedRow<'a> {
    pub kind: ChangeKind,
    pub old_kind: OldTupleKind,
    pub before: &'a [Cell<'a>],
    pub after: &'a [Cell<'a>],
    /// The indexes of the cells of `after` that were read from the table.
    pub reread_cells: &'a [usize],
    pub lsn: Lsn,
}

/// The frames that have been received, from the change that is being processed on.
#[derive(Clone, Copy)]
pub struct BufferedFrames<'a> {
    /// The first frame's.
    pub relation: &'a Relation,
    pub first_frame_number: u64,
    pub bytes: &'a [u8],
}

impl<'a> BufferedFrames<'a> {
    /// The relation's changes with their frame numbers, until a Relation message alters it. A malformed frame ends
    /// them too, and is reported when the stream reaches it.
    pub fn iter_changes(self) -> impl Iterator<Item = (u64, RowChange<'a>)> {
        let Self { relation, first_frame_number: first_number, mut bytes } = self;
        let frames = std::iter::from_fn(move || take_frame(&mut bytes).ok()?);
        let messages = frames.map_while(|frame| match frame {
            Frame::Data { payload, .. } => parse_message(payload).ok().map(Some),
            _ => Some(None),
        });
        let messages = messages.take_while(move |message| match message {
            Some(PgoutputMessage::Relation(next)) => next.oid != relation.oid || next == relation,
            _ => true,
        });
        (first_number..).zip(messages).filter_map(move |(frame_number, message)| match message {
            Some(PgoutputMessage::Change(change)) if change.relation_oid == relation.oid => {
                Some((frame_number, change))
            }
            _ => None,
        })
    }
}
