//! Describes the `archive` setting, and refuses the changes that require it to be set.

use super::input::PlanInput;
use super::prediction::RunPrediction;
use super::select::SelectedTable;
use crate::config::TableConfig;
use crate::error::Error;
use crate::model::catalog_table::CatalogTable;
use crate::policy::check_archive_choice;

/// Returns None unless `table` is partitioned or is a partition.
pub(super) fn describe_choice(table: &CatalogTable, settings: &TableConfig) -> Option<&'static str> {
    let description = match settings.archive {
        _ if !table.is_partitioned => table
            .parent_oid
            .map(|_| "applies only if its name is reused: once dropped or detached, its topic keeps its rows")?,
        Some(true) => "true: the rows of a dropped or detached partition stay in the topic",
        Some(false) => "false: the rows of a dropped or detached partition are deleted from the topic",
        None => {
            "not set: a dropped or detached partition makes the table stale until you choose; \
             `archive = false` deletes its rows from the topic, and `archive = true` keeps them"
        }
    };
    Some(description)
}

/// A new row filter requires a sweep, which cannot distinguish the rows that it excludes from retained rows.
pub(super) fn check_changed_filters(input: &PlanInput, prediction: &RunPrediction) -> Vec<Error> {
    let check_table = |selected: &SelectedTable| {
        let table = &input.snapshot.tables[selected.oid];
        let (stored, planned) =
            (prediction.state.tables.get(&table.name)?, prediction.catalog.tables.get(&table.name)?);
        let is_restored = !input.is_published(table) && planned.expected_filters == stored.definition.expected_filters;
        if is_restored || !input.has_new_filter(table) {
            return None;
        }
        let error =
            check_archive_choice(&prediction.state, input.get_config(), planned, "a change of `where`").err()?;
        Some(input.locate_error(selected, "where", error))
    };
    input.iter_selected_tables().filter_map(check_table).collect()
}
