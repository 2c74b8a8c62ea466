//! Builds the state of a pipeline that has loaded every table into Debezium's topics.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::context::TakeoverContext;
use super::offline_sequencer::OfflineSequencer;
use super::record_inspector::TopicRole;
use super::schemas::{SchemaSupplier, is_placeholder_id};
use super::tail_reader::OffsetRanges;
use crate::error::Result;
use crate::model::pipeline_state::PipelineState;
use crate::model::table_progress::TableProgress;
use crate::runtime::TopicAcquirer;
use crate::sequencer::{PollResult, TopicRequest};

pub(super) struct SeedInput {
    /// It has the catalog.
    pub poll: PollResult,
    /// Those of the existing topics.
    pub offsets: OffsetRanges,
    pub event_topics: BTreeMap<String, TopicRole>,
    /// The cluster's other topics, with their partition counts.
    pub foreign_topics: BTreeMap<String, i32>,
}

/// The result has no checkpoint.
pub(super) fn seed_tables(
    context: &TakeoverContext,
    input: &SeedInput,
    schema_supplier: &dyn SchemaSupplier,
) -> Result<PipelineState> {
    let mut sequencer = OfflineSequencer::new(context, PipelineState::default(), None, &input.offsets, schema_supplier);
    sequencer.apply_poll_result(&input.poll)?;
    let mut state = PipelineState {
        checkpoint: None,
        event_topics: input.event_topics.keys().cloned().collect(),
        ..sequencer.into_state()
    };
    for (name, record) in &mut state.tables {
        for topic in &mut record.topics {
            if let Some(ranges) = input.offsets.get(&topic.name) {
                // Debezium spreads the records of a keyless table over all partitions.
                topic.partition_count = ranges.len() as i32;
                topic.takeover_offsets = ranges.iter().map(|range| range.end).collect();
            }
        }
        let topic_has_records =
            record.topics.iter().flat_map(|topic| &topic.takeover_offsets).any(|&offset| offset > 0);
        let progress = state.table_progress.entry(name.clone()).or_default();
        *progress =
            TableProgress { topic_has_records, retention: progress.retention.clone(), ..TableProgress::default() };
    }
    Ok(state)
}

/// Creates the topics that are missing, and registers the schemas. `planned_state` is the result of [`seed_tables`].
pub(super) fn create_and_seed_tables(
    context: &TakeoverContext,
    input: &SeedInput,
    planned_state: &PipelineState,
) -> Result<PipelineState> {
    let TakeoverContext { pipeline, runtime, cluster, registry, .. } = context;
    let mut state = seed_tables(context, input, context)?;
    let mut requests = BTreeMap::new();
    for (record, planned) in state.tables.values_mut().zip(planned_state.tables.values()) {
        // The plan has compared the keys under this id.
        if planned.key_schema.as_ref().is_some_and(|schema| !is_placeholder_id(schema.schema_id)) {
            record.key_schema.clone_from(&planned.key_schema);
        }
        for topic in record.topics.iter().filter(|topic| topic.takeover_offsets.is_empty()) {
            let definition = Arc::clone(&record.definition);
            requests.insert(
                topic.name.clone(),
                TopicRequest { definition, topic: topic.name.clone(), partition_count: None },
            );
        }
    }
    let (names, requests): (Vec<_>, Vec<_>) = requests.into_iter().unzip();
    let acquirer = TopicAcquirer::new(pipeline, cluster, registry);
    let created: BTreeMap<_, _> =
        names.into_iter().zip(runtime.block_on(acquirer.acquire_topics(&requests, &HashSet::new(), false))?).collect();
    for record in state.tables.values_mut().filter(|record| record.definition.has_record_key()) {
        for topic in &mut record.topics {
            created.get(&topic.name).inspect(|created| topic.partition_count = created.partition_count);
        }
    }
    Ok(state)
}
