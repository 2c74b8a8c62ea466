//! What `pause`, `resume` and `resync --where` can do for a table. The commands and the process both ask.

use std::sync::Arc;

use super::stored_table::StoredTable;
use crate::config::Config;
use crate::error::{Error, ErrorCode, Result};
use crate::model::definition::TableDefinition;
use crate::model::table_progress::TableProgress;

/// Describes the changes during a pause that the repair after it would not restore, if there can be any.
/// `definitions` are the table's stored and its current one, either of which may be missing or have other settings.
pub fn find_unrestorable_changes(
    definitions: [Option<&Arc<TableDefinition>>; 2],
    progress: Option<&TableProgress>,
    config: &Config,
) -> Option<&'static str> {
    definitions.into_iter().flatten().find_map(|definition| describe_lost_changes(definition, progress, config))
}

fn describe_lost_changes(
    definition: &TableDefinition,
    progress: Option<&TableProgress>,
    config: &Config,
) -> Option<&'static str> {
    let settings = definition.get_settings(config);
    let has_retained_rows = progress.is_some_and(|progress| progress.retention.has_retained_rows());
    let loss = if definition.delivery.is_outbox {
        "it is an outbox table, so an event that is inserted meanwhile is never sent"
    } else if !definition.delivery.allows_sweep() {
        "its topic is not swept, so a row that is deleted meanwhile stays there"
    } else if !definition.operations.delete {
        "the publication omits deletes, so a row that is inserted and removed meanwhile is never sent"
    } else if settings.archive == Some(true) || has_retained_rows {
        "with `archive`, a row that is deleted meanwhile stays in the topic, and one that is inserted and then \
         dropped or truncated is never sent"
    } else if !settings.load {
        "with `load = false`, a row that is inserted meanwhile is not sent"
    } else if progress.is_none() && !settings.load_new_tables {
        "with `load_new_tables = false`, a row that is inserted meanwhile is not sent"
    } else {
        return None;
    };
    Some(loss)
}

/// A keyless table is repaired by a truncate event and a whole load, which its settings may forbid.
pub fn is_repaired_on_resume(table: StoredTable, config: &Config) -> bool {
    let is_reload_requested = table.progress.pause.is_some_and(|pause| pause.needs_reload);
    let is_load_enabled = table.record.definition.get_settings(config).load;
    let is_comparable = table.is_keyed() && !table.record.definition.delivery.is_append_only();
    is_comparable || is_reload_requested || (is_load_enabled && !table.retains_truncated_rows())
}

/// Fails unless single rows of the table can be sent again. `progress` is None for a table that is not recorded yet.
pub fn check_row_resync(definition: &TableDefinition, progress: Option<&TableProgress>) -> Result<()> {
    let name = &definition.name;
    if definition.delivery.is_outbox {
        let cause = format!("{name} is an outbox table, whose events are sent once");
        return Err(
            Error::new(ErrorCode::ArgumentInvalid, cause, "to send an event again, insert a new row").with_table(name)
        );
    }
    if definition.key.is_empty() {
        let cause = format!("{name} has no key, so its topic would have each matching row twice");
        let mend = format!("omit --where: `pgsluice resync {}` replaces all its rows", name.to_shell_word());
        return Err(Error::new(ErrorCode::ArgumentInvalid, cause, mend).with_table(name));
    }
    match progress.filter(|progress| !progress.lost_topics.is_empty()).and_then(|stale| stale.get_stale_error(name)) {
        Some(error) => Err(error.with_context(format_args!("--where is refused for {name}"))),
        None => Ok(()),
    }
}
