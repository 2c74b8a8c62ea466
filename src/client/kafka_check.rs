//! Checks that the Kafka cluster accepts the topics that the pipeline will create, for `plan` and for the first start.

use super::pipeline::Pipeline;
use super::state_access::CONNECT_TIMEOUT;
use super::topic_creation::{
    build_event_topic_spec, build_pipeline_topic_spec, build_table_topic_spec, list_metadata_topic_specs,
};
use crate::error::Error;
use crate::kafka::{
    ClusterDiagnostics, CreatorStamp, PartitionQuota, RequiredTopics, TopicKind, find_unsupported_service_error,
};
use crate::message::get_outbox_topic;
use crate::model::delivery_mode::DeliveryMode;
use crate::model::pipeline_state::PipelineState;
use crate::policy::{ResolvedCatalog, assign_topics, list_event_topics};
use crate::registry::SCHEMAS_TOPIC;

#[derive(Clone, Copy, PartialEq)]
pub enum KafkaCheckScope {
    Topics,
    /// `run` does not need this: its session reports these errors, and continues once they are corrected.
    TopicsAndTransactions,
}

pub async fn check_kafka_cluster(
    pipeline: &Pipeline,
    catalog: &ResolvedCatalog,
    state: &PipelineState,
    scope: KafkaCheckScope,
) -> ClusterDiagnostics {
    let mut diagnostics = ClusterDiagnostics::default();
    // Reading the state has the same timeout, and has reported a cluster that is unreachable.
    if let Ok(cluster) = pipeline.build_cluster()
        && cluster.check_connection(CONNECT_TIMEOUT).await.is_ok()
    {
        let describe_failure = |error: Error| error.with_context("the check of the Kafka cluster is incomplete");
        if pipeline.config.topics.create {
            let topics = list_required_topics(pipeline, catalog, state);
            match cluster.validate_topics(topics, PartitionQuota::from_config(&pipeline.config)).await {
                Ok(topic_diagnostics) => diagnostics = topic_diagnostics,
                Err(error) => diagnostics.warnings.push(describe_failure(error)),
            }
        }
        if scope == KafkaCheckScope::TopicsAndTransactions
            && pipeline.config.kafka.delivery == DeliveryMode::Transactional
        {
            match cluster.list_transaction_errors().await {
                Ok(errors) => diagnostics.errors.extend(errors),
                Err(error) => diagnostics.warnings.push(describe_failure(error)),
            }
        }
    }
    diagnostics.errors.extend(find_unsupported_service_error(&pipeline.config).filter(|_| !state.has_started()));
    diagnostics
}

/// A table with tenants counts as one topic, and a topic that an outbox event names as none: the rows decide those.
fn list_required_topics(pipeline: &Pipeline, catalog: &ResolvedCatalog, state: &PipelineState) -> RequiredTopics {
    let config = &pipeline.config;
    let mut unstamped_specs = Vec::from(list_metadata_topic_specs(pipeline));
    if config.registry.url.is_none() && catalog.tables.values().any(|table| table.message_options.uses_registry()) {
        unstamped_specs.push(build_pipeline_topic_spec(pipeline, SCHEMAS_TOPIC.into(), TopicKind::Log));
    }
    let table_specs = assign_topics(&pipeline.name, catalog, &state.tables).into_iter().filter_map(|(name, topic)| {
        let has_topics = state.tables.get(&name).is_some_and(|record| !record.topics.is_empty());
        let definition = catalog.tables.get(&name).filter(|table| !has_topics && !table.delivery.is_outbox)?;
        Some(build_table_topic_spec(config, definition, topic.ok()?, None))
    });
    let event_topics = list_event_topics(config).into_iter().filter(|topic| !topic.contains('{'));
    let outbox_spec = pipeline
        .has_outbox()
        .then(|| build_pipeline_topic_spec(pipeline, get_outbox_topic(&pipeline.name), TopicKind::Log));
    let stamped_specs =
        table_specs.chain(event_topics.map(|topic| build_event_topic_spec(pipeline, topic))).chain(outbox_spec);
    RequiredTopics { unstamped_specs, stamped_specs: stamped_specs.collect(), stamp: CreatorStamp::new(&pipeline.name) }
}
