//! Counts a repair's work twice: in the table's progress for `status`, and in its counters for the metrics.

use super::record_writer::RecordWriter;
use super::table_registry::TableId;
use super::table_set::TableSet;

/// The rows count only if a repair or a resync of the table is running.
pub(super) fn count_sent_rows(tables: &mut TableSet, writer: &mut RecordWriter, id: TableId, row_count: u64) {
    let progress = tables.lifecycle.get_progress_mut(id);
    if let Some(repair) = &mut progress.repair {
        repair.counters.sent_row_count += row_count;
    } else if progress.get_running_row_resync().is_none() {
        return;
    }
    writer.get_counters_mut(id).repair_sent_count += row_count;
}

/// The keys do not count in a sweep that only a TRUNCATE requires.
pub(super) fn count_deleted_keys(tables: &mut TableSet, writer: &mut RecordWriter, id: TableId, key_count: u64) {
    if let Some(repair) = &mut tables.lifecycle.get_progress_mut(id).repair {
        repair.counters.deleted_key_count += key_count;
        writer.get_counters_mut(id).repair_deleted_count += key_count;
    }
}

/// Calls `update`, which may raise the repair's count of compared rows, and adds the increase to the metrics.
pub(super) fn count_compared_rows<T>(
    tables: &mut TableSet,
    writer: &mut RecordWriter,
    id: TableId,
    update: impl FnOnce(&mut TableSet) -> T,
) -> T {
    let get_row_count = |tables: &TableSet| {
        tables.lifecycle.get_progress(id).repair.as_ref().map_or(0, |repair| repair.counters.compared_row_count)
    };
    let previous_count = get_row_count(tables);
    let result = update(tables);
    writer.get_counters_mut(id).repair_compared_count += get_row_count(tables).saturating_sub(previous_count);
    result
}
