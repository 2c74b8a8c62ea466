//! What decides whether a single row can be buffered. A masked value is reduced as it arrives, so its size is ignored.

use std::sync::Arc;

use crate::model::definition::ColumnDefinition;

/// Takes a masked value in parts, and returns a short text that has the same masked form.
pub trait ValueReducer: Send {
    fn append_text(&mut self, text: &[u8]);
    fn get_text(&self) -> Vec<u8>;
}

/// Returns None for a column that has no mask.
pub type ReducerFactory = dyn Fn(&ColumnDefinition) -> Option<Box<dyn ValueReducer>> + Send + Sync;

#[derive(Clone)]
pub struct RowLimit {
    pub max_record_bytes: usize,
    /// A masked value up to this size is not reduced.
    pub max_unreduced_bytes: usize,
    pub create_reducer: Arc<ReducerFactory>,
}
