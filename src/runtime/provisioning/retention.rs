//! Refuses topics that would expire their records.
//!
//! A broker creates a topic with a week's retention as soon as a consumer requests it, which may precede this pipeline.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::client::pipeline::Pipeline;
use crate::client::topic_creation::merge_topic_settings;
use crate::error::{Error, ErrorCode, Result};
use crate::kafka::{Cluster, TopicSettings};
use crate::model::pipeline_state::{PipelineState, get_control_topic, get_state_topic};
use crate::registry::SCHEMAS_TOPIC;
use crate::runtime::monitoring::{ProcessState, ProcessStatus};

/// Returns the retention limits in `actual` that are not in `configured`, as `name=value`.
fn find_unexpected_limits(actual: &TopicSettings, configured: &TopicSettings) -> Option<String> {
    let limits = ["retention.ms", "retention.bytes"].into_iter().filter_map(|name| {
        let value = actual.get(name)?;
        (!value.starts_with('-') && configured.get(name) != Some(value)).then(|| format!("{name}={value}"))
    });
    let limits: Vec<_> = limits.collect();
    (has_cleanup_policy(actual, "delete") && !limits.is_empty()).then(|| limits.join(", "))
}

fn has_cleanup_policy(settings: &TopicSettings, policy: &str) -> bool {
    settings.get("cleanup.policy").is_some_and(|policies| policies.contains(policy))
}

/// Precedes the first write to a table's, a tenant's or the outbox's topic.
pub(super) fn check_data_topic(topic: &str, actual: &TopicSettings, configured: &TopicSettings) -> Result<()> {
    let Some(limits) = find_unexpected_limits(actual, configured) else { return Ok(()) };
    Err(Error::new(
        ErrorCode::TopicExpiresRecords,
        format!("the topic {topic} expires its records ({limits}), and the config does not specify that retention"),
        "set its retention.ms and retention.bytes to -1, or put the same values in `config` under [topics] or the table",
    ))
}

/// For a topic in which a key's latest record does not replace its earlier ones.
pub(super) fn check_uncompacted_topic(topic: &str, actual: &TopicSettings, configured: &TopicSettings) -> Result<()> {
    if !has_cleanup_policy(actual, "compact") || has_cleanup_policy(configured, "compact") {
        return Ok(());
    }
    Err(Error::new(
        ErrorCode::TopicCompacted,
        format!("the topic {topic} is compacted, but it is shared, its key is not unique, or it gets `t` events"),
        "set its cleanup.policy to delete, or put the same policy in `config` under [topics] or the table",
    ))
}

/// Runs in every session, because the settings can be altered at any time.
pub async fn check_metadata_topics(pipeline: &Pipeline, cluster: &Cluster) -> Result<()> {
    let mut topics = vec![get_state_topic(&pipeline.name)];
    if pipeline.config.registry.url.is_none() && cluster.list_topics().await?.contains_key(SCHEMAS_TOPIC) {
        topics.push(SCHEMAS_TOPIC.into());
    }
    for (topic, settings) in topics.iter().zip(describe_topics(cluster, &topics).await?) {
        let is_state_topic = topic != SCHEMAS_TOPIC;
        let (contents, mend) = match is_state_topic {
            true => ("the rules and the checkpoint", "set its cleanup.policy to compact"),
            false => ("the schemas that decode every record", "set its retention.ms and retention.bytes to -1"),
        };
        if let Some(limits) = find_unexpected_limits(&settings, &TopicSettings::new()) {
            let cause = format!("the topic {topic} expires its records ({limits}), and would lose {contents}");
            let code = if is_state_topic { ErrorCode::StateTopicNotCompacted } else { ErrorCode::TopicExpiresRecords };
            return Err(Error::new(code, cause, mend));
        }
        if is_state_topic && !has_cleanup_policy(&settings, "compact") {
            let cause = format!("the topic {topic} is not compacted, and would grow without limit");
            return Err(Error::new(ErrorCode::StateTopicNotCompacted, cause, mend));
        }
    }
    Ok(())
}

/// Retries briefly, because the broker that responds may not have a new topic's metadata yet.
pub(super) async fn describe_topics(cluster: &Cluster, topics: &[String]) -> Result<Vec<Arc<TopicSettings>>> {
    if topics.is_empty() {
        return Ok(Vec::new());
    }
    for delay_ms in [20, 200, 1000] {
        match cluster.read_topic_configs(topics).await {
            Err(error) if error.code == ErrorCode::KafkaTopicUnknown => {
                tokio::time::sleep(Duration::from_millis(delay_ms)).await;
            }
            result => return result,
        }
    }
    cluster.read_topic_configs(topics).await
}

/// Logs each topic whose retention was limited after the first write. That was deliberate, so it is not an error.
pub async fn log_expiring_topics(
    pipeline: Pipeline,
    state: PipelineState,
    mut status: watch::Receiver<ProcessStatus>,
) -> Result<()> {
    let (cluster, config) = (pipeline.build_cluster()?, &pipeline.config);
    let mut configured = BTreeMap::from([(get_control_topic(&pipeline.name), TopicSettings::new())]);
    for table in state.tables.values() {
        let settings = merge_topic_settings(config, &table.definition);
        let own_topics = table.topics.iter().filter(|topic| topic.takeover_offsets.is_empty());
        configured.extend(own_topics.map(|topic| (topic.name.clone(), settings.clone())));
    }
    drop(state);
    // These requests would occupy the Kafka client that the session starts with.
    _ = status.wait_for(|status| !matches!(status.condition, ProcessState::Starting)).await;
    let topics: Vec<_> =
        cluster.list_topics().await?.into_keys().filter(|topic| configured.contains_key(topic)).collect();
    for (topic, settings) in topics.iter().zip(describe_topics(&cluster, &topics).await?) {
        if let Some(limits) = find_unexpected_limits(&settings, &configured[topic]) {
            tracing::warn!(
                event = "topic_expires_records",
                topic,
                limits,
                mend = "set its retention.ms and retention.bytes to -1",
                "the topic drops old records, so a replay will be incomplete"
            );
        }
    }
    Ok(())
}
