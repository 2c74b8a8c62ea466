//! Drops the changes that a table's `skip` and `skip_unchanged` settings, or its outbox router, do not send.

use std::sync::atomic::{AtomicBool, Ordering};

use super::tuples::StreamedRow;
use crate::config::Config;
use crate::error::{Error, ErrorCode, Result};
use crate::message::{CellTransform, EncodedColumn};
use crate::model::definition::TableDefinition;
use crate::model::outbox_router::OutboxUpdateAction;
use crate::model::row::Cell;
use crate::postgres::codec::pgoutput::{ChangeKind, OldTupleKind};

/// For the rows of one Relation message.
pub struct ChangeFilter {
    /// The index and the mask of each cell that a record has. None unless unchanged updates are skipped.
    compared_cells: Option<Vec<(usize, Option<CellTransform>)>>,
    /// Set for an outbox table.
    update_action: Option<OutboxUpdateAction>,
    has_logged_update: AtomicBool,
}

impl ChangeFilter {
    /// None if the table sends every change.
    pub fn new(definition: &TableDefinition, columns: &[EncodedColumn], config: &Config) -> Option<Self> {
        let delivery = &definition.delivery;
        let cells = columns.iter().filter(|column| !matches!(column.transform, Some(CellTransform::Constant(_))));
        let skips_changes = delivery.skips_inserts || delivery.skips_updates || delivery.skips_deletes;
        (skips_changes || delivery.skips_unchanged).then(|| Self {
            compared_cells: (delivery.skips_unchanged)
                .then(|| cells.map(|column| (column.cell_index, column.transform.clone())).collect()),
            update_action: config.outbox.find_table_router(&definition.name).map(|router| router.on_update),
            has_logged_update: AtomicBool::new(false),
        })
    }

    /// Whether `row` produces no record. A skipped update that changes its key is still a delete and a create.
    ///
    /// A load or a repair finds a row that an update has moved only by its record, so that is sent unless `is_streaming`.
    pub fn is_skipped(&self, definition: &TableDefinition, row: &StreamedRow, is_streaming: bool) -> Result<bool> {
        let delivery = &definition.delivery;
        Ok(match (row.kind, self.update_action) {
            (ChangeKind::Insert, _) => delivery.skips_inserts,
            (ChangeKind::Delete, _) => delivery.skips_deletes,
            (ChangeKind::Update, Some(action)) => {
                self.report_outbox_update(definition, action)?;
                true
            }
            (ChangeKind::Update, None) => {
                let keeps_key = row.old_kind == OldTupleKind::None || !definition.has_record_key();
                (delivery.skips_updates && keeps_key) || (is_streaming && self.is_unchanged(row))
            }
        })
    }

    fn is_unchanged(&self, row: &StreamedRow) -> bool {
        let has_same_value =
            |(index, mask): &(usize, Option<CellTransform>)| match (row.before[*index], row.after[*index], mask) {
                (_, Cell::Unchanged, _) | (_, _, Some(CellTransform::Stars(_))) => true,
                (Cell::Text(old), Cell::Text(new), Some(mask)) => old == new || mask.has_same_output(old, new),
                (old, new, _) => old == new,
            };
        row.old_kind == OldTupleKind::Full
            && self.compared_cells.as_ref().is_some_and(|cells| cells.iter().all(has_same_value))
    }

    #[cold]
    fn report_outbox_update(&self, definition: &TableDefinition, action: OutboxUpdateAction) -> Result<()> {
        let table = &definition.name;
        if action == OutboxUpdateAction::Block {
            let mend = r#"to skip updates, set on_update = "warn" for its router"#;
            let cause = format!("a row of the outbox table {table} was updated");
            return Err(Error::new(ErrorCode::OutboxTableUpdated, cause, mend).with_table(table));
        }
        if !self.has_logged_update.swap(true, Ordering::Relaxed) {
            tracing::warn!(event = "outbox_update_skipped", %table, "updates of an outbox table are not sent");
        }
        Ok(())
    }
}
