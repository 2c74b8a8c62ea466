//! Gives a table reader the means to reduce oversized masked values, so that `postgres` does not depend on the masks.

use std::sync::Arc;

use crate::message::{CellTransform, MAX_UNREDUCED_BYTES, MaskReducer, MaskSecrets};
use crate::model::definition::ColumnDefinition;
use crate::postgres::table_reader::{RowLimit, ValueReducer};

pub fn build_row_limit(max_record_bytes: usize, secrets: MaskSecrets) -> RowLimit {
    let create_reducer = move |column: &ColumnDefinition| -> Option<Box<dyn ValueReducer>> {
        Some(Box::new(MaskReducer::new(&column.build_transform(Some(&secrets)).filter(CellTransform::is_reducible)?)))
    };
    RowLimit { max_record_bytes, max_unreduced_bytes: MAX_UNREDUCED_BYTES, create_reducer: Arc::new(create_reducer) }
}

impl ValueReducer for MaskReducer {
    fn append_text(&mut self, text: &[u8]) {
        Self::append_text(self, text);
    }

    fn get_text(&self) -> Vec<u8> {
        Self::get_text(self)
    }
}
