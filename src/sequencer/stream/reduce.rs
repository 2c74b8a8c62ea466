//! Copies the tuples of an oversized change as they arrive, without the large values that no record would contain.

use crate::message::{CellTransform, MAX_UNREDUCED_BYTES, MaskReducer};

/// What to do with a value above `MAX_UNREDUCED_BYTES`.
#[derive(Clone, PartialEq)]
pub(super) enum CellAction {
    Keep,
    Discard,
    Mask(CellTransform),
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct ReductionPlan {
    /// By cell index. A cell without an action is discarded.
    pub actions: Vec<CellAction>,
    /// The old tuple is sent only if the key or a routing column changes, which the new tuple shows too late.
    pub is_old_optional: bool,
}

/// The part of pgoutput's TupleData that is being read.
enum TupleField {
    Header,
    CellKind,
    ValueLength,
    KeptValue,
    DiscardedValue,
    MaskedValue(MaskReducer),
}

/// The values to keep exceed `max_row_bytes`.
pub(super) struct RowTooLarge;

pub(super) struct TupleReducer {
    pub plan: ReductionPlan,
    /// A value of the optional old tuple did not fit, and was replaced with a null.
    pub has_omitted_old_value: bool,
    max_row_bytes: usize,
    kept_bytes: usize,
    field: TupleField,
    field_remaining_bytes: usize,
    is_old_tuple: bool,
    cell_indexes: std::ops::Range<usize>,
}

impl TupleReducer {
    pub fn new(plan: ReductionPlan, max_row_bytes: usize) -> Self {
        Self {
            plan,
            has_omitted_old_value: false,
            max_row_bytes,
            kept_bytes: 0,
            field: TupleField::Header,
            field_remaining_bytes: 3,
            is_old_tuple: false,
            cell_indexes: 0..0,
        }
    }

    pub fn push_fragment(&mut self, mut fragment: &[u8], output: &mut Vec<u8>) -> Result<(), RowTooLarge> {
        while !fragment.is_empty() {
            let bytes = fragment.split_off(..self.field_remaining_bytes.min(fragment.len())).unwrap_or_default();
            self.field_remaining_bytes -= bytes.len();
            match &mut self.field {
                TupleField::DiscardedValue => {}
                TupleField::MaskedValue(reducer) => reducer.append_text(bytes),
                _ => output.extend_from_slice(bytes),
            }
            while self.field_remaining_bytes == 0 {
                (self.field, self.field_remaining_bytes) = self.finish_field(output)?;
            }
        }
        Ok(())
    }

    /// Returns the next field and its size. `output` ends with the field that was read, unless that is a reduced value.
    fn finish_field(&mut self, output: &mut Vec<u8>) -> Result<(TupleField, usize), RowTooLarge> {
        match (&self.field, &output[..]) {
            (TupleField::Header, &[.., marker, high, low]) => {
                (self.is_old_tuple, self.cell_indexes) = (marker != b'N', 0..u16::from_be_bytes([high, low]).into());
                if self.plan.is_old_optional {
                    self.kept_bytes = 0;
                }
            }
            (TupleField::CellKind, [.., b't']) => return Ok((TupleField::ValueLength, 4)),
            (TupleField::ValueLength, bytes) if let Some(&length) = bytes.last_chunk() => {
                let value_bytes = u32::from_be_bytes(length) as usize;
                return Ok((self.start_value(value_bytes, output)?, value_bytes));
            }
            (TupleField::MaskedValue(reducer), _) => {
                let text = reducer.get_text();
                output.extend((text.len() as u32).to_be_bytes().into_iter().chain(text));
                self.cell_indexes.next();
            }
            _ => _ = self.cell_indexes.next(),
        }
        Ok(if self.cell_indexes.is_empty() { (TupleField::Header, 3) } else { (TupleField::CellKind, 1) })
    }

    fn start_value(&mut self, value_bytes: usize, output: &mut Vec<u8>) -> Result<TupleField, RowTooLarge> {
        let length_offset = output.len() - 4;
        Ok(match self.plan.actions.get(self.cell_indexes.start) {
            _ if value_bytes <= MAX_UNREDUCED_BYTES => TupleField::KeptValue,
            Some(CellAction::Keep) if self.kept_bytes + value_bytes <= self.max_row_bytes => {
                self.kept_bytes += value_bytes;
                TupleField::KeptValue
            }
            Some(CellAction::Keep) if !(self.is_old_tuple && self.plan.is_old_optional) => return Err(RowTooLarge),
            Some(CellAction::Mask(mask)) => {
                output.truncate(length_offset);
                TupleField::MaskedValue(MaskReducer::new(mask))
            }
            // A null is never taken for a key, or for the value that an update left unchanged.
            action => {
                self.has_omitted_old_value |= action == Some(&CellAction::Keep);
                output.splice(length_offset - 1.., *b"n");
                TupleField::DiscardedValue
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_tuple(marker: u8, cells: &[Option<&[u8]>]) -> Vec<u8> {
        let encoded = cells.iter().flat_map(|cell| match cell {
            Some(text) => [b"t", &(text.len() as u32).to_be_bytes()[..], text].concat(),
            None => vec![b'n'],
        });
        [marker, 0, cells.len() as u8].into_iter().chain(encoded).collect()
    }

    #[test]
    fn only_kept_values_count_for_any_fragment_size() {
        let large = Some(&[b'x'; MAX_UNREDUCED_BYTES + 1][..]);
        let (empty, small) = (Some(&b""[..]), Some(&b"1"[..]));
        let actions =
            vec![CellAction::Keep, CellAction::Keep, CellAction::Mask(CellTransform::Redact), CellAction::Discard];
        let input = [build_tuple(b'O', &[large; 4]), build_tuple(b'N', &[empty, large, None, small, large])].concat();
        let expected =
            [build_tuple(b'O', &[large, None, empty, None]), build_tuple(b'N', &[empty, large, None, small, None])];
        for fragment_bytes in [1, 2, 7, input.len()] {
            let reduce = |is_old_optional| {
                let plan = ReductionPlan { actions: actions.clone(), is_old_optional };
                let (mut reducer, mut output) = (TupleReducer::new(plan, 2 * MAX_UNREDUCED_BYTES), Vec::new());
                let result =
                    input.chunks(fragment_bytes).try_for_each(|bytes| reducer.push_fragment(bytes, &mut output));
                result.ok().map(|()| output)
            };
            assert!(reduce(true) == Some(expected.concat()));
            assert!(reduce(false).is_none());
        }
    }
}
