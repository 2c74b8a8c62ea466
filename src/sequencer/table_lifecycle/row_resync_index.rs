//! The `resync --where` requests that are unfinished. Their conditions are kept only here, and never stored.

use std::collections::{BTreeSet, HashMap};

use crate::model::control_request::RowCondition;
use crate::sequencer::table_registry::TableId;

#[derive(Default)]
pub(super) struct RowResyncIndex {
    /// The tables whose progress has a `RowResync`.
    pub table_ids: BTreeSet<TableId>,
    /// By request offset.
    pub conditions: HashMap<i64, RowCondition>,
}

impl RowResyncIndex {
    pub fn is_empty(&self) -> bool {
        self.table_ids.is_empty()
    }
}
