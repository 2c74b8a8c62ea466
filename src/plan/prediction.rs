//! Passes the planned catalog snapshot through `policy`, with the calls that `run` makes for a polled one.

use std::collections::BTreeMap;

use super::changes::PlannedChanges;
use super::input::PlanInput;
use crate::error::Result;
use crate::model::definition::TableDefinition;
use crate::model::pipeline_state::PipelineState;
use crate::model::row::TableName;
use crate::model::table_progress::TableProgress;
use crate::policy::{
    ResolvedCatalog, StoredTable, TableTransition, assign_topics, classify_transition, find_topic_transfers,
    resolve_tables, transfer_topics,
};

pub(super) struct RunPrediction {
    pub catalog: ResolvedCatalog,
    /// The stored state, after each renamed table has taken over its topics.
    pub state: PipelineState,
    /// The subject prefix of each table in `catalog`, which is its topic unless it has tenants.
    pub topics: BTreeMap<TableName, Result<String>>,
    /// For each table in `catalog`.
    pub transitions: BTreeMap<TableName, TableTransition>,
}

impl RunPrediction {
    pub fn new(input: &PlanInput, changes: &PlannedChanges) -> Self {
        let (pipeline_name, config) = (&input.pipeline.name, &input.pipeline.config);
        let catalog = resolve_tables(&changes.apply_to_snapshot(input), config, input.stored);
        let mut state = input.stored.clone();
        for (old_name, new_name) in
            find_topic_transfers(pipeline_name, &catalog, config, input.stored.tables.values(), &[])
        {
            let mut record = state.tables.remove(&old_name).expect("a transfer starts at a stored table");
            transfer_topics(&mut record, &catalog.tables[&new_name]);
            let progress = state.table_progress.remove(&old_name).unwrap_or_default();
            state.tables.insert(new_name.clone(), record);
            state.table_progress.insert(new_name, progress);
        }
        let default_progress = TableProgress::default();
        let classify_table = |definition: &TableDefinition| {
            let progress = state.table_progress.get(&definition.name).unwrap_or(&default_progress);
            let stored = state.tables.get(&definition.name).map(|record| StoredTable::new(record, progress, config));
            let mut transition = classify_transition(stored, definition, config, &[]);
            if state.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.lsn.is_some()) {
                transition.apply_new_table_setting(definition, config);
            }
            transition
        };
        let transitions = catalog.tables.iter().map(|(name, table)| (name.clone(), classify_table(table))).collect();
        Self { topics: assign_topics(pipeline_name, &catalog, &state.tables), transitions, catalog, state }
    }
}
