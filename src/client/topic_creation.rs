//! Describes the pipeline's topics, and creates the missing ones. With `topics.create = false`, it only checks that
//! they exist.

use super::pipeline::Pipeline;
use crate::config::Config;
use crate::error::{Error, ErrorCode, Result};
use crate::kafka::{Cluster, CreatorStamp, TopicKind, TopicSettings, TopicSpec};
use crate::message::get_watermark_topic;
use crate::model::definition::TableDefinition;
use crate::model::pipeline_state::{get_control_topic, get_state_topic};
use crate::policy::get_heartbeat_topic;

/// Creates `<name>.state` and `<name>.control`.
pub async fn create_metadata_topics(pipeline: &Pipeline, cluster: &Cluster) -> Result<()> {
    create_topics(pipeline, cluster, &list_metadata_topic_specs(pipeline), None).await.map(drop)
}

pub(super) fn list_metadata_topic_specs(pipeline: &Pipeline) -> [TopicSpec; 2] {
    [
        build_pipeline_topic_spec(pipeline, get_state_topic(&pipeline.name), TopicKind::State),
        build_pipeline_topic_spec(pipeline, get_control_topic(&pipeline.name), TopicKind::Log),
    ]
}

/// For a topic that belongs to no table.
pub fn build_pipeline_topic_spec(pipeline: &Pipeline, name: String, kind: TopicKind) -> TopicSpec {
    let replication_factor = pipeline.config.topics.replication_factor;
    TopicSpec { name, partitions: Some(1), replication_factor, kind, config: TopicSettings::new() }
}

/// For the topic of an outbox router, of logical messages, of transactions, of heartbeats or of watermarks.
pub fn build_event_topic_spec(pipeline: &Pipeline, name: String) -> TopicSpec {
    let config = &pipeline.config;
    if let Some(watermarks) = config.watermarks.as_ref().filter(|_| name == get_watermark_topic(&pipeline.name)) {
        // Its records have no key, which a compacted topic would reject.
        let expiry =
            [("cleanup.policy", "delete".into()), ("retention.ms", watermarks.get_retention().as_millis().to_string())];
        let settings = config.topics.config.clone().into_iter().chain(expiry.map(|(name, value)| (name.into(), value)));
        return TopicSpec {
            config: settings.collect(),
            ..build_pipeline_topic_spec(pipeline, name, TopicKind::Keyless)
        };
    }
    let is_heartbeat_topic = config.heartbeats.interval_ms.is_some() && get_heartbeat_topic(config).name == name;
    // Only the latest heartbeat matters, and it is in the first partition.
    let (kind, partitions) = match is_heartbeat_topic && config.topics.routes.is_empty() {
        true => (TopicKind::Keyed, Some(1)),
        false => (TopicKind::Partitioned, config.topics.partitions),
    };
    TopicSpec { partitions, config: config.topics.config.clone(), ..build_pipeline_topic_spec(pipeline, name, kind) }
}

/// For a table's or a tenant's topic. `partition_count` overrides the configured count.
pub fn build_table_topic_spec(
    config: &Config,
    table: &TableDefinition,
    name: String,
    partition_count: Option<i32>,
) -> TopicSpec {
    let table_config = table.get_settings(config);
    TopicSpec {
        name,
        partitions: partition_count.or(table_config.partitions).or(config.topics.partitions),
        replication_factor: table_config.replication_factor.or(config.topics.replication_factor),
        kind: match table {
            table if !table.has_record_key() => TopicKind::Keyless,
            table if table.delivery.allows_compaction() => TopicKind::Keyed,
            _ => TopicKind::Partitioned,
        },
        config: merge_topic_settings(config, table),
    }
}

/// The settings that `config` gives the topics of `table`.
pub fn merge_topic_settings(config: &Config, table: &TableDefinition) -> TopicSettings {
    config.topics.config.clone().into_iter().chain(table.get_settings(config).config.clone()).collect()
}

/// Returns each topic's partition count.
pub async fn create_topics(
    pipeline: &Pipeline,
    cluster: &Cluster,
    specs: &[TopicSpec],
    stamp: Option<CreatorStamp>,
) -> Result<Vec<i32>> {
    if pipeline.config.topics.create {
        return cluster.create_stamped_topics(specs, stamp).await;
    }
    let existing = cluster.list_topics().await?;
    let missing: Vec<_> =
        specs.iter().map(|spec| spec.name.as_str()).filter(|name| !existing.contains_key(*name)).collect();
    if !missing.is_empty() {
        let cause = format!("topics.create is false, and these topics do not exist: {}", missing.join(", "));
        let mend = "create them with the settings in the manual, or set topics.create = true";
        return Err(Error::new(ErrorCode::TopicNotCreated, cause, mend));
    }
    Ok(specs.iter().map(|spec| existing[&spec.name]).collect())
}
