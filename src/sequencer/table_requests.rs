//! Applies `verify --repair` and `resync --where`, after the catalog that arrives with them.

use super::table_set::TableSet;
use crate::model::control_request::{ControlRequest, TableAction, TableRequest};
use crate::model::repair::Repair;
use crate::model::row_resync::build_cancellation_error;
use crate::policy::check_row_resync;

/// `requests` must not have been applied.
pub(super) fn apply_table_requests(tables: &mut TableSet, requests: &[&(i64, ControlRequest)]) {
    for &&(offset, ref request) in requests {
        let ControlRequest::Table(TableRequest { table: name, action, .. }) = request else { continue };
        let is_repair = match action {
            TableAction::Repair => true,
            TableAction::ResyncRows(_) => false,
            TableAction::Pause { .. } | TableAction::Resume => continue,
        };
        let log_rejection = |reason: &str| {
            tracing::warn!(event = "request_rejected", offset, table = %name, reason, "rejected a control request");
        };
        let Some(id) = tables.registry.find_id_by_name(name) else {
            log_rejection("the pipeline streams no such table");
            continue;
        };
        let (table, view) = (tables.registry.get_table(id), tables.get_stored_table(id));
        let rejection = if table.record.left_publication || view.is_suspended() {
            Some("the table is paused or not published, or its topic was deleted".to_owned())
        } else if let Some(reason) = table.record.definition.describe_append_only_topic().filter(|_| is_repair) {
            Some(reason.to_owned())
        } else if is_repair {
            let would_delete_retained_rows = !view.is_keyed() && view.retains_truncated_rows();
            would_delete_retained_rows.then(|| "a reload of this keyless table would delete retained rows".to_owned())
        } else {
            check_row_resync(&table.record.definition, Some(view.progress)).err().map(|error| error.cause)
        };
        match rejection {
            Some(reason) if is_repair => log_rejection(&reason),
            Some(reason) => tables.lifecycle.record_row_resync_error(id, build_cancellation_error(name, &reason)),
            None if is_repair => {
                tables.lifecycle.schedule_repair(table, Repair::from_cause("`verify` found differences"))
            }
            None => tables.lifecycle.queue_row_resync(table, offset),
        }
    }
}

/// `requests` includes those that an earlier session has applied and not completed.
pub(super) fn supply_row_conditions(tables: &mut TableSet, requests: &[(i64, ControlRequest)]) {
    for (offset, request) in requests {
        if let ControlRequest::Table(TableRequest { table, action: TableAction::ResyncRows(condition), .. }) = request
            && let Some(id) = tables.registry.find_id_by_name(table)
        {
            tables.lifecycle.supply_row_condition(id, *offset, condition);
        }
    }
}
