//! Compares the topics that the state records with Kafka's, to find those that were deleted or recreated.
//!
//! It writes nothing to Kafka, so `status` gets the same result as a session, also while the pipeline is stopped.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::pipeline::Pipeline;
use crate::error::{Error, ErrorCode, Result};
use crate::kafka::{Cluster, ExpectedTopic, TopicCheck, TopicInspector};
use crate::message::get_outbox_topic;
use crate::model::checkpoint::Checkpoint;
use crate::model::pipeline_state::PipelineState;
use crate::model::row::TableName;
use crate::model::table_phase::TablePhase;
use crate::model::table_record::TopicRecord;

/// How the stored state differs from Kafka.
#[derive(Default)]
pub struct TopicAudit {
    /// Tables whose record has gained a topic id.
    pub identified_tables: BTreeSet<TableName>,
    /// Tables with a newly lost topic.
    pub suspended_tables: BTreeSet<TableName>,
    pub missing_topics: HashSet<String>,
}

/// Sets each table's `lost_topics` in `state`, and the topic ids that it lacks.
pub async fn mark_lost_topics(cluster: &Cluster, state: &mut PipelineState) -> Result<TopicAudit> {
    let checks = check_stored_topics(cluster, state).await?;
    let mut audit = TopicAudit::default();
    for (name, record) in &mut state.tables {
        let progress = state.table_progress.entry(name.clone()).or_default();
        for topic in &mut record.topics {
            let Some(check) = checks.get(&topic.name) else { continue };
            if *check == TopicCheck::Deleted {
                audit.missing_topics.insert(topic.name.clone());
            }
            match check {
                _ if progress.lost_topics.contains(&topic.name) => {}
                TopicCheck::Intact { id: Some(id) } if topic.id.is_none() => {
                    topic.id = Some(id.clone());
                    audit.identified_tables.insert(name.clone());
                }
                TopicCheck::Intact { .. } => {}
                TopicCheck::Deleted | TopicCheck::Recreated => {
                    progress.lost_topics.push(topic.name.clone());
                    progress.phase = TablePhase::Streaming;
                    audit.suspended_tables.insert(name.clone());
                }
            }
        }
    }
    Ok(audit)
}

async fn check_stored_topics(cluster: &Cluster, state: &PipelineState) -> Result<HashMap<String, TopicCheck>> {
    let (unpublished, published): (Vec<_>, Vec<_>) = state.tables.values().partition(|record| record.left_publication);
    // Confirming a loss takes a second, so a known one is checked again only to remove an unpublished table's state.
    let known_losses: HashSet<_> = state.table_progress.values().flat_map(|progress| &progress.lost_topics).collect();
    let published = published.into_iter().flat_map(|record| &record.topics);
    let published = published.filter(|topic| !known_losses.contains(&topic.name));
    // An unpublished table may share its topic with its successor, whose record comes later and overrides it.
    let topics = unpublished.into_iter().flat_map(|record| &record.topics).chain(published);
    let topics: HashMap<_, _> = topics.map(|topic| (&topic.name, to_expected_topic(topic))).collect();
    let topics: Vec<_> = topics.into_values().collect();
    let results = TopicInspector::new(cluster).check_topics(topics.clone()).await?;
    let mut checks: HashMap<_, _> = topics.into_iter().map(|topic| topic.name).zip(results).collect();

    // The first release stored no topic ids. A topic that has had a record cannot end at offset 0.
    let has_records = |name| state.table_progress.get(name).is_some_and(|progress| progress.topic_has_records);
    let written = state.tables.iter().filter(|(name, _)| has_records(*name)).flat_map(|(_, record)| &record.topics);
    let unidentified = written.filter(|topic| {
        topic.id.is_none() && matches!(checks.get(&topic.name), Some(TopicCheck::Intact { id: Some(_) }))
    });
    let unidentified: HashMap<_, _> = unidentified.map(|topic| (topic.name.clone(), topic.partition_count)).collect();
    for name in cluster.list_unwritten_topics(unidentified.into_iter().collect()).await? {
        checks.insert(name, TopicCheck::Recreated);
    }
    Ok(checks)
}

pub fn to_expected_topic(topic: &TopicRecord) -> ExpectedTopic {
    ExpectedTopic { name: topic.name.clone(), id: topic.id.clone(), partition_count: topic.partition_count }
}

/// Returns an error if `checkpoint` records an unacknowledged loss of the outbox topic, or Kafka shows a new one.
pub async fn find_outbox_loss(pipeline: &Pipeline, checkpoint: &Checkpoint) -> Result<Option<Error>> {
    let (name, mut is_lost) = (get_outbox_topic(&pipeline.name), checkpoint.is_outbox_lost);
    if !is_lost && checkpoint.outbox_topic_id.is_some() {
        let expected = ExpectedTopic { name: name.clone(), id: checkpoint.outbox_topic_id.clone(), partition_count: 1 };
        let checks = TopicInspector::new(&pipeline.build_cluster()?).check_topics(vec![expected]).await?;
        is_lost = !matches!(checks[..], [TopicCheck::Intact { .. }]);
    }
    Ok(is_lost.then(|| build_outbox_lost_error(&name)))
}

pub fn build_outbox_lost_error(topic: &str) -> Error {
    Error::new(
        ErrorCode::OutboxTopicLost,
        format!(
            "the topic {topic} was deleted, and its earlier messages cannot be sent again, because PostgreSQL does not \
             store them"
        ),
        "have the application emit again what consumers need, then run `pgsluice resync --outbox`",
    )
}
