//! Classifies the tables that have a record and are no longer streamed, so that a fault differs from a removal.

use std::collections::{HashMap, HashSet};

use super::resolved_catalog::ResolvedCatalog;
use crate::config::{Config, is_pattern};
use crate::model::definition::TableDefinition;
use crate::model::inactive_reason::InactiveReason;
use crate::model::pipeline_state::PipelineState;
use crate::model::row::TableName;
use crate::model::table_record::TableRecord;

/// `definition` is the last stored definition of a table that is not streamed.
pub fn classify_inactive_table(
    definition: &TableDefinition,
    catalog: &ResolvedCatalog,
    config: &Config,
) -> InactiveReason {
    let name = &definition.name;
    if catalog.tables.contains_key(name) {
        InactiveReason::KeyMissing
    } else if !catalog.unpublished_tables.contains(name) {
        if catalog.held_tables.binary_search(name).is_ok() || catalog.is_table_excluded(definition.oid) {
            InactiveReason::Withdrawn
        } else {
            InactiveReason::Dropped
        }
    } else if is_configured(definition, catalog, config) {
        InactiveReason::Unpublished
    } else {
        InactiveReason::Withdrawn
    }
}

fn is_configured(definition: &TableDefinition, catalog: &ResolvedCatalog, config: &Config) -> bool {
    // A pattern does not cover a detached partition, which only its root's entry published.
    let is_named = config
        .find_section(&definition.name)
        .is_some_and(|section| definition.has_publication_entry || !is_pattern(section));
    // A section follows a renamed table, until another table takes the name.
    let own_bindings = definition.bindings.iter().filter(|binding| binding.oid == definition.oid);
    let is_followed = own_bindings.map(|binding| &binding.section).any(|section| {
        !is_pattern(section) && config.tables.contains_key(section) && !catalog.tables.contains_key(section)
    });
    is_named || is_followed || config.flag_tables.contains(&definition.name)
}

/// The inactive tables whose records can be removed from `state`: their topics are deleted, and no rule depends on
/// them.
pub fn list_removable_tables(
    state: &PipelineState,
    config: &Config,
    topic_exists: impl Fn(&str) -> bool,
) -> Vec<TableName> {
    // A rule that matches no stored table or column blocks the pipeline.
    let mut matched_columns: HashMap<&TableName, HashSet<String>> = HashMap::new();
    for TableRecord { definition, .. } in state.tables.values().filter(|record| !record.left_publication) {
        for binding in &definition.bindings {
            let column_names = definition.list_published_columns().into_iter().map(|(_, name)| name);
            matched_columns.entry(&binding.section).or_default().extend(column_names);
        }
    }
    let is_matched = |section: &TableName| {
        let mut named_columns = config.get_section_config(Some(section)).list_named_columns();
        matched_columns.get(section).is_some_and(|columns| named_columns.all(|(_, name)| columns.contains(name)))
    };
    let removable = state.tables.iter().filter(|(name, record)| {
        let sections = record.definition.bindings.iter().map(|binding| &binding.section);
        let mut restrictive_sections = sections.filter(|section| config.get_section_config(Some(section)).has_rules());
        let is_unused = match state.table_progress.get(name).and_then(|progress| progress.inactive_reason) {
            Some(InactiveReason::Dropped) => restrictive_sections.all(is_matched),
            // If it is published again, only its bindings say which renamed columns are withheld.
            Some(InactiveReason::Withdrawn) => restrictive_sections.next().is_none(),
            _ => false,
        };
        is_unused && !record.topics.iter().any(|topic| topic_exists(&topic.name))
    });
    removable.map(|(name, _)| name.clone()).collect()
}
