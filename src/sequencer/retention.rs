//! Records that rows may have been removed from a table without a DELETE, and carries out what the policy layer decides
//! for them under the table's `archive` setting.

use super::table_registry::TableId;
use super::table_set::TableSet;
use crate::model::definition::TableDefinition;
use crate::model::lsn::Lsn;
use crate::model::retention::Retention;
use crate::policy::{self, ArchiveEffect, RemovalCause, RepairReason};

/// Compares the stored definition with `current`, which was read before `insert_lsn`. Safe to repeat.
pub(super) fn track_removals(tables: &mut TableSet, id: TableId, current: &TableDefinition, insert_lsn: Lsn) {
    tables.registry.update_archive_setting(id, current);
    let table = tables.get_stored_table(id);
    let (mut retention, topic_has_records) = (table.progress.retention.clone(), table.progress.topic_has_records);
    let (effect, may_retain_rows) =
        policy::track_removals(&mut retention, topic_has_records, &table.record.definition, current, table.archive);
    if may_retain_rows {
        tables.lifecycle.get_progress_mut(id).retained_before_lsn = Some(insert_lsn);
    }
    apply_effect(tables, id, retention, effect);
}

pub(super) fn mark_rows_retained(tables: &mut TableSet, id: TableId, cause: RemovalCause) {
    let table = tables.get_stored_table(id);
    let mut retention = table.progress.retention.clone();
    let effect = policy::mark_rows_retained(&mut retention, &table.record.definition, table.archive, cause);
    apply_effect(tables, id, retention, effect);
}

/// Calls `mark_rows_retained` if `infer_removal` finds a cause in the table's definition and `archive` setting.
pub(super) fn mark_rows_retained_if_inferred(
    tables: &mut TableSet,
    id: TableId,
    infer_removal: fn(&TableDefinition, Option<bool>) -> Option<RemovalCause>,
) {
    let table = tables.registry.get_table(id);
    if let Some(cause) = infer_removal(&table.record.definition, table.archive) {
        mark_rows_retained(tables, id, cause);
    }
}

/// Applies an `archive` setting that may have changed since the rows were retained.
pub(super) fn apply_archive_setting(tables: &mut TableSet, id: TableId) {
    let table = tables.get_stored_table(id);
    let (mut retention, cause) = (table.progress.retention.clone(), RemovalCause::ArchiveUnset);
    let effect = policy::apply_archive_setting(&mut retention, &table.record.definition, table.archive, cause);
    apply_effect(tables, id, retention, effect);
}

fn apply_effect(tables: &mut TableSet, id: TableId, retention: Retention, effect: ArchiveEffect) {
    let (table, lifecycle) = (tables.registry.get_table(id), &mut tables.lifecycle);
    if lifecycle.get_progress(id).retention != retention {
        lifecycle.get_progress_mut(id).retention = retention;
    }
    match effect {
        ArchiveEffect::Unchanged | ArchiveEffect::Updated => {}
        ArchiveEffect::NeedsRepair => lifecycle.request_queued_repair(table, RepairReason::RetainedRows.as_str()),
        ArchiveEffect::BecameUndecided => {
            lifecycle.log_stale_table(table);
            lifecycle.cancel_purge_or_keyless_load(table);
        }
    }
}
