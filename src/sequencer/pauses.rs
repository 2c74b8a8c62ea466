//! Applies `pause` and `resume`.
//!
//! A paused table has no route and no load, so nothing of it can fail. Its definition still follows the catalog,
//! unless the change would block the pipeline or need a topic. Then the stored one stays, with its rules.
//!
//! A pause takes effect before the catalog that arrives with it, which may be what blocks the pipeline. A resume's
//! repair is scheduled after that catalog.

use super::table_set::TableSet;
use crate::config::Config;
use crate::error::{Error, ErrorCode, Result};
use crate::model::control_request::{ControlRequest, TableAction, TableRequest};
use crate::model::pause::TablePause;
use crate::model::repair::{ComparisonScope, Repair, RepairScope};
use crate::model::row::TableName;
use crate::model::table_phase::TablePhase;
use crate::policy::{ResolvedCatalog, find_unrestorable_changes, is_repaired_on_resume};

const RESUME_CAUSE: &str = "it was resumed";

/// Safe to repeat. `catalog` arrived with `requests`, which must not have been applied.
pub(super) fn apply_pause_requests(
    tables: &mut TableSet,
    config: &Config,
    requests: &[&(i64, ControlRequest)],
    catalog: Option<&ResolvedCatalog>,
) -> Result<()> {
    for (offset, request) in requests {
        let Some((name, is_pause)) = request.get_pause_change() else { continue };
        if is_pause == tables.is_paused(name) {
            continue;
        }
        // Without a catalog, a table whose stored definition is outdated would resume under that.
        let Some(catalog) = catalog else {
            let cause = format!("the request for {name} arrived without a catalog, which requires a new session");
            return Err(Error::without_mend(ErrorCode::SessionRestartRequired, cause).with_table(name));
        };
        let id = tables.registry.find_id_by_name(name);
        if !is_pause {
            tables.paused_new_tables.remove(name);
            let pause = id.and_then(|id| Some((id, tables.lifecycle.get_progress_mut(id).pause.take()?)));
            tables.resumed_tables.extend(pause);
        } else if let Some(reason) = find_pause_rejection(tables, config, catalog, request) {
            tracing::warn!(event = "request_rejected", offset, table = %name, reason, "rejected a control request");
        } else {
            pause_table(tables, name);
        }
    }
    Ok(())
}

fn find_pause_rejection(
    tables: &TableSet,
    config: &Config,
    catalog: &ResolvedCatalog,
    request: &ControlRequest,
) -> Option<&'static str> {
    let ControlRequest::Table(TableRequest { table, action: TableAction::Pause { may_discard_changes }, .. }) = request
    else {
        return None;
    };
    let stored = tables.registry.find_id_by_name(table).map(|id| tables.get_stored_table(id));
    let definitions = [stored.map(|stored| &stored.record.definition), catalog.tables.get(table)];
    if definitions.iter().all(Option::is_none) {
        return Some("the pipeline has no such table");
    }
    let loss = find_unrestorable_changes(definitions, stored.map(|stored| stored.progress), config);
    (loss.is_some() && !may_discard_changes).then_some("a pause of this table requires --discard-changes")
}

/// For a table that is not recorded yet, only its name is stored.
pub(super) fn pause_table(tables: &mut TableSet, name: &TableName) {
    tracing::warn!(event = "table_paused", table = %name, "the table is paused, and is stale until `pgsluice resume`");
    let Some(id) = tables.registry.find_id_by_name(name) else {
        tables.paused_new_tables.insert(name.clone());
        return;
    };
    let (table, view) = (tables.registry.get_table(id), tables.get_stored_table(id));
    let mut repairs =
        view.progress.repair.iter().filter(|_| view.has_unfinished_load()).chain(&view.progress.queued_repair);
    let needs_reload = view.progress.needs_purge
        || (view.has_unfinished_load() && !view.is_keyed())
        || repairs.any(|repair| repair.scope == RepairScope::EveryRow)
        || tables.resumed_tables.get(&id).is_some_and(|earlier| earlier.needs_reload);
    tables.resumed_tables.remove(&id);
    tables.lifecycle.get_progress_mut(id).pause = Some(TablePause { needs_reload });
    tables.lifecycle.cancel_row_resyncs(table, "the table was paused");
    tables.lifecycle.set_phase(table, TablePhase::Streaming);
}

pub(super) fn repair_resumed_tables(tables: &mut TableSet, config: &Config) {
    for (id, pause) in std::mem::take(&mut tables.resumed_tables) {
        let (table, view) = (tables.registry.get_table(id), tables.get_stored_table(id));
        tracing::info!(event = "table_resumed", table = %table.get_name(), "the table is resumed");
        if table.record.left_publication || view.is_suspended() {
            continue;
        }
        if pause.needs_reload {
            let is_undecided = view.is_archive_undecided();
            tables.lifecycle.schedule_requested_reload(table, RESUME_CAUSE, is_undecided);
        } else if is_repaired_on_resume(view, config) {
            // In an expiring topic, only this restores the rows that were inserted during the pause.
            let counts_absent_keys = table.record.definition.get_settings(config).load;
            let scope = ComparisonScope { counts_absent_keys, ..ComparisonScope::default() };
            tables.lifecycle.schedule_repair(table, Repair::new(RESUME_CAUSE, RepairScope::Differences(scope)));
        } else {
            tables.lifecycle.mark_stale(table, "its changes during a pause were discarded");
        }
    }
}
