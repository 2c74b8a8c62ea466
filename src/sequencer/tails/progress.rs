//! Corrects a table's stored progress for what its tails show. Each step is repeated after another crash.

use crate::model::record_stamp::StampKind;
use crate::model::table_phase::TablePhase;
use crate::model::tail::ScannedTail;
use crate::sequencer::table_registry::TableId;
use crate::sequencer::table_set::TableSet;

/// Whether the table has no key, and its loads start with a `t` event that deletes all earlier records.
fn is_truncated_by_loads(tables: &TableSet, id: TableId) -> bool {
    let table = tables.get_stored_table(id);
    !table.is_keyed() && table.record.definition.delivery.allows_sweep()
}

/// `tail` is of one of the table's topics. Returns true if it has a part of a load that must not stay unfinished.
pub(super) fn apply_tail(tables: &mut TableSet, id: TableId, tail: &ScannedTail) -> bool {
    let has_keyless_load =
        is_truncated_by_loads(tables, id) && tail.records.iter().any(|record| record.kind == StampKind::Unstreamed);
    let progress = tables.lifecycle.get_progress_mut(id);
    progress.topic_has_records = true;
    progress.has_skipped_rereads |= tail.has_skipped_rereads;
    progress.has_rows_to_replace &= !has_keyless_load;
    has_keyless_load
}

/// The stream has passed the tails, which have a part of a keyless load that the state may not know of.
pub(super) fn restart_keyless_load(tables: &mut TableSet, id: TableId) {
    if !tables.get_stored_table(id).has_unfinished_load() {
        repair_table(tables, id, "a crash interrupted its load");
    }
    tables.lifecycle.get_progress_mut(id).has_rows_to_replace = false;
}

/// Whether a record at `position` is wrong if a record that preceded it in the stream gets that position or a higher one.
pub(super) fn depends_on_position(tables: &TableSet, id: TableId, position: i64) -> bool {
    let table = tables.get_stored_table(id);
    table.record.definition.can_move_partitions()
        || matches!(table.progress.phase, TablePhase::Sweeping { cutoff_position, .. } if position < cutoff_position)
}

/// The table becomes stale instead if its settings forbid a repair.
pub(super) fn repair_table(tables: &mut TableSet, id: TableId, reason: &str) {
    let (table, view) = (tables.registry.get_table(id), tables.get_stored_table(id));
    // No load continues during the replay, and that of a keyless table starts over.
    if view.has_unfinished_load() && is_truncated_by_loads(tables, id) {
        return;
    }
    tracing::warn!(event = "tail_undecided", table = %table.get_name(), reason, "table must be repaired after a crash");
    tables.lifecycle.request_repair_unless_pending(table, reason);
    tables.lifecycle.record_skipped_change(id);
}
