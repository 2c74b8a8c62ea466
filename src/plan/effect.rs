//! Describes the transition that `policy` predicts for a table.

use super::changes::PlannedChanges;
use super::choice::TableChoice;
use super::input::PlanInput;
use super::prediction::RunPrediction;
use crate::model::catalog_table::CatalogColumn;
use crate::model::definition::{ColumnDefinition, TableDefinition};
use crate::model::retention::Retention;
use crate::policy::{TableTransition, TransitionAction};

/// What `run` does to a table's topics after `apply`.
#[derive(Clone, Copy, PartialEq)]
pub enum PredictedTransition {
    None,
    Load,
    Repair,
    Stale,
    Blocked,
    /// The table is already published, and there is no stored state to compare it with.
    Unknown,
}

/// Returns the transition of the table in `choice`, and a description unless nothing happens.
pub(super) fn predict_effect(
    input: &PlanInput,
    changes: &PlannedChanges,
    prediction: &RunPrediction,
    choice: &TableChoice,
) -> (PredictedTransition, Option<String>) {
    let (table, name) = (choice.table, &choice.table.name);
    let Some(definition) = prediction.catalog.tables.get(name) else {
        return (PredictedTransition::None, Some("it is held until the config has a section with its name".into()));
    };
    let TableTransition { action, retention, .. } = &prediction.transitions[name];
    let stored = prediction.state.tables.get(name).map(|record| &*record.definition);
    let is_state_unknown = input.stored.checkpoint.is_none() && input.is_published(table);
    let (transition, description) = match action {
        _ if prediction.topics[name].is_err() => (PredictedTransition::Blocked, "it blocks the pipeline"),
        TransitionAction::Blocked(_) => (PredictedTransition::Blocked, "it blocks the pipeline"),
        _ if is_state_unknown && !changes.changes_membership(input, table) => {
            return (PredictedTransition::Unknown, None);
        }
        _ if is_state_unknown => (PredictedTransition::Unknown, "if the pipeline has streamed it, it needs a repair"),
        _ if matches!(retention, Retention::Undecided { .. }) => {
            (PredictedTransition::Stale, "it is stale until `archive` is set")
        }
        TransitionAction::None => return (PredictedTransition::None, None),
        TransitionAction::Load { sends_rows: true, .. } => (PredictedTransition::Load, "its rows are loaded"),
        TransitionAction::Load { sends_rows: false, .. } => (PredictedTransition::None, "only changes are sent"),
        TransitionAction::Repair { .. } if definition.key.is_empty() => {
            (PredictedTransition::Repair, "it has no key, so it is loaded again")
        }
        TransitionAction::Repair { sweeps: true, .. } => (
            PredictedTransition::Repair,
            "the rows that differ are sent, and rows that are no longer published are deleted from the topic",
        ),
        TransitionAction::Repair { sweeps: false, .. } => (
            PredictedTransition::Repair,
            "the rows that differ are sent, and rows that are no longer published stay in the topic",
        ),
        TransitionAction::Stale(_) => (PredictedTransition::Stale, "it is stale until `pgsluice resync`"),
    };
    let mut description = description.to_owned();
    if matches!(transition, PredictedTransition::Repair | PredictedTransition::Stale | PredictedTransition::Unknown) {
        if is_publication_narrowed(input, choice) || stored.is_some_and(|stored| has_new_rule(stored, definition)) {
            description += &format!("; older records stay until `pgsluice resync {} --purge`", name.to_shell_word());
        }
        if stored.is_some_and(|stored| stored.has_different_types_in_mode(definition.message_options.timestamps)) {
            description += "; its time columns move to new fields, because `timestamps` changes";
        }
    }
    (transition, Some(description))
}

/// Whether the plan gives a published table a new row filter, or removes a column from its column list.
fn is_publication_narrowed(input: &PlanInput, TableChoice { table, published_columns, .. }: &TableChoice) -> bool {
    let Some(publication) = input.get_current_publication().filter(|_| input.is_published(table)) else { return false };
    let current_columns = publication.get_entry_columns(table);
    let is_removed = |column: &CatalogColumn| {
        current_columns.is_column_published(column, &publication.options)
            && !published_columns.is_column_published(column, &input.planned_options)
    };
    input.has_new_filter(table) || table.columns.iter().any(is_removed)
}

/// Whether `planned` withholds a column that `stored` sends, or masks it differently.
fn has_new_rule(stored: &TableDefinition, planned: &TableDefinition) -> bool {
    let is_changed = |old: &ColumnDefinition| {
        planned.withheld_columns.iter().any(|(number, _)| *number == old.number)
            || planned.columns.iter().any(|new| new.number == old.number && new.masking != old.masking)
    };
    stored.oid == planned.oid && stored.columns.iter().any(is_changed)
}
