//! Computes the digest that a table's row must have in its topic, in the way that suits the table's encoder.

use super::connect::scan::ConvertedRowDigester;
use super::digest::TextDigester;
use super::encoder::ValueEncoder;
use crate::error::{Error, ErrorCode, Result};
use crate::model::row::Cell;

pub enum RowDigester {
    Text(TextDigester),
    Converted(Box<ConvertedRowDigester>),
}

impl RowDigester {
    pub fn new(encoder: &ValueEncoder) -> Self {
        match encoder {
            ValueEncoder::Avro(encoder) => Self::Text(TextDigester::new(&encoder.fields)),
            ValueEncoder::Connect(encoder) => Self::Converted(ConvertedRowDigester::new(&encoder.record).into()),
        }
    }

    /// It fails only if `row` has too few cells.
    #[inline]
    pub fn compute_digest(&mut self, row: &[Cell]) -> Result<u64> {
        match self {
            Self::Text(digester) => digester.compute_digest(row),
            Self::Converted(digester) => digester.compute_digest(row).ok_or_else(|| {
                let cause = format!("a row of {} cells does not match its table's description", row.len());
                Error::new(ErrorCode::Internal, cause, "report this as a bug in pgsluice")
            }),
        }
    }
}
