//! Refuses an operation that deletes rows from a topic while `archive` does not say whether retained rows may be
//! deleted.

use super::resolved_catalog::ResolvedCatalog;
use super::retention::{RemovalCause, find_removal, infer_untracked_removal};
use crate::config::Config;
use crate::error::{Error, ErrorCode, Result};
use crate::model::definition::TableDefinition;
use crate::model::pipeline_state::PipelineState;
use crate::model::retention::Retention;
use crate::model::row::TableName;

/// `current` is the table's definition in the catalog, which the pipeline may not have seen yet. `action` names the
/// operation, as the subject of the error's cause.
pub fn check_archive_choice(
    state: &PipelineState,
    config: &Config,
    current: &TableDefinition,
    action: &str,
) -> Result<()> {
    let name = &current.name;
    let (Some(record), Some(progress)) = (state.tables.get(name), state.table_progress.get(name)) else {
        return Ok(());
    };
    let is_decided = current.get_settings(config).archive.is_some() || !current.can_delete_removed_rows();
    if is_decided || !progress.topic_has_records || progress.has_lost_all_topics(record) {
        return Ok(());
    }
    let stored_reason = match &progress.retention {
        Retention::Untracked => infer_untracked_removal(&record.definition, None).map(RemovalCause::as_str),
        Retention::NoRetainedRows => None,
        Retention::Archived => Some(RemovalCause::ArchiveUnset.as_str()),
        Retention::Undecided { reason } => Some(reason.as_str()),
    };
    let pending_reason = || find_removal(&record.definition, current, false).map(RemovalCause::as_str);
    let Some(reason) = stored_reason.or_else(pending_reason) else { return Ok(()) };
    let cause = format!("{action} is refused for {name} while `archive` is not set: {reason}");
    Err(Error::new(ErrorCode::ArchiveUndecided, cause, Retention::describe_choice(name)).with_table(name))
}

/// [`check_archive_choice`] for a resync of `table`, or of every table if that is None.
pub fn check_resync_archive_choice(
    state: &PipelineState,
    config: &Config,
    catalog: &ResolvedCatalog,
    table: Option<&TableName>,
) -> Result<()> {
    let mut selected = catalog.tables.values().filter(|current| table.is_none_or(|name| *name == current.name));
    selected.try_for_each(|current| check_archive_choice(state, config, current, "a resync"))
}
