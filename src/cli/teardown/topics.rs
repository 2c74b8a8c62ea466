//! Selects the topics that `teardown --topics` deletes. A topic is selected only on evidence that it is the pipeline's.

use std::collections::{BTreeMap, BTreeSet};

use crate::client::lost_topics::mark_lost_topics;
use crate::client::ownership::build_unrecorded_topic_error;
use crate::client::pipeline::Pipeline;
use crate::client::registry_check::check_registry;
use crate::error::{Result, log_error};
use crate::kafka::{Cluster, CreatorStamp};
use crate::message::get_outbox_topic;
use crate::model::pipeline_state::{PipelineState, get_control_topic, get_state_topic};
use crate::model::topic_template::TopicPart;
use crate::registry::SchemaRegistry;
use crate::topic_scan::owner::{InspectionScope, TopicOwnership, inspect_topics};

/// Returns the pipeline's existing topics, with the control and state topics last.
pub async fn list_own_topics(pipeline: &Pipeline, state: &PipelineState, is_adoption: bool) -> Result<Vec<String>> {
    let (name, cluster, registry) = (&pipeline.name, pipeline.build_cluster()?, pipeline.build_registry()?);
    let mut existing_topics = cluster.list_topics().await?;
    let metadata_topics =
        [get_control_topic(name), get_state_topic(name)].map(|topic| existing_topics.remove(&topic).map(|_| topic));
    let mut recorded_names: BTreeSet<_> =
        state.tables.values().flat_map(|table| &table.topics).map(|topic| topic.name.clone()).collect();
    recorded_names
        .extend(state.checkpoint.as_ref().and_then(|checkpoint| checkpoint.lsn).map(|_| get_outbox_topic(name)));
    recorded_names.extend(state.event_topics.iter().cloned());
    let (recorded_topics, mut unrecorded_topics): (Vec<_>, Vec<_>) =
        existing_topics.into_iter().partition(|(topic, _)| recorded_names.contains(topic));
    let prefixes = list_topic_prefixes(pipeline);
    unrecorded_topics.retain(|(topic, _)| prefixes.iter().any(|prefix| topic.starts_with(prefix)));

    let mut candidates = inspect_recorded_topics(name, state, recorded_topics, &cluster, &registry).await?;
    if is_adoption || state.tables.is_empty() {
        let extent = if is_adoption { InspectionScope::All } else { InspectionScope::Oldest };
        let contents =
            inspect_topics(name, &unrecorded_topics, Default::default(), extent, &cluster, Some(&registry)).await?;
        for ((topic, _), content) in
            unrecorded_topics.into_iter().zip(contents).filter(|(_, content)| !content.is_foreign())
        {
            if content.is_own() && !is_adoption {
                return Err(build_unrecorded_topic_error(&topic, &pipeline.slot_name, "teardown --topics"));
            }
            candidates.insert(topic, content);
        }
    }

    let empty_topics = candidates.iter().filter(|(_, content)| **content == TopicOwnership::Empty);
    let empty_topics: Vec<_> = empty_topics.map(|(topic, _)| topic.clone()).collect();
    for (topic, settings) in empty_topics.iter().zip(cluster.read_topic_configs(&empty_topics).await?) {
        let stamp = CreatorStamp::from_settings(&settings);
        if !stamp.map_or(recorded_names.contains(topic), |stamp| stamp == CreatorStamp::new(name)) {
            candidates.remove(topic);
        }
    }
    let mut own_topics = Vec::new();
    for (topic, content) in candidates {
        match content.check_writer(&topic) {
            Ok(()) => own_topics.push(topic),
            Err(error) => log_error!(warn, error, event = "topic_not_deleted", topic, "the topic is not deleted"),
        }
    }
    own_topics.extend(metadata_topics.into_iter().flatten());
    Ok(own_topics)
}

/// Works without the registry too, because a teardown is the mend for one that has lost its schemas.
async fn inspect_recorded_topics(
    pipeline_name: &str,
    state: &PipelineState,
    topics: Vec<(String, i32)>,
    cluster: &Cluster,
    registry: &SchemaRegistry,
) -> Result<BTreeMap<String, TopicOwnership>> {
    let fingerprint = state.checkpoint.as_ref().and_then(|checkpoint| checkpoint.registry_fingerprint.as_ref());
    let usable_registry = match fingerprint {
        Some(fingerprint) => check_registry(registry, fingerprint).await.ok().map(|()| registry),
        None => Some(registry),
    };
    let (mut state, mut offsets) = (state.clone(), state.list_takeover_offsets());
    if usable_registry.is_none() || !offsets.is_empty() {
        mark_lost_topics(cluster, &mut state).await?;
        offsets = state.list_takeover_offsets();
    }
    let contents =
        inspect_topics(pipeline_name, &topics, offsets, InspectionScope::OldestAndNewest, cluster, usable_registry)
            .await?;
    let mut contents: BTreeMap<_, _> = topics.into_iter().map(|(topic, _)| topic).zip(contents).collect();
    // Only its schema says which pipeline wrote a flat value, so the topic must also be the one that was recorded.
    if usable_registry.is_none() {
        for recreated_topic in state.table_progress.values().flat_map(|progress| &progress.lost_topics) {
            if let Some(content) = contents.get_mut(recreated_topic).filter(|content| content.is_own()) {
                *content = TopicOwnership::from_other_program();
            }
        }
    }
    Ok(contents)
}

/// Every topic that the config can give the pipeline starts with one of these.
fn list_topic_prefixes(pipeline: &Pipeline) -> BTreeSet<String> {
    let templates = pipeline.config.tables.values().filter_map(|table| table.topic.as_ref());
    let prefixes = templates.map(|template| {
        let parts = template.split_parts().map_while(|part| match part {
            TopicPart::Text(text) => Some(text),
            TopicPart::Name => Some(&pipeline.name),
            _ => None,
        });
        parts.collect()
    });
    prefixes.chain([&pipeline.name, pipeline.config.get_topic_prefix()].map(|prefix| format!("{prefix}."))).collect()
}
