//! Detects deleted and recreated topics, by the id that Kafka assigns at creation.
//!
//! Each broker responds from its own copy of the metadata, which can lag. So a topic counts as deleted or recreated
//! only if every broker reports that after a delay. A broker that does not respond is an error, never a deletion.

use std::thread::sleep;
use std::time::Duration;

use super::Cluster;
use super::native::{NativeClient, TopicDescription};
use crate::error::Result;

/// librdkafka matches a response to its request in quadratic time.
const TOPICS_PER_REQUEST: usize = 1000;
const CONFIRMATION_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct ExpectedTopic {
    pub name: String,
    /// None accepts any id.
    pub id: Option<String>,
    /// The minimum partition count.
    pub partition_count: i32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TopicCheck {
    /// The id is None if the brokers are older than Kafka 2.8, or this user may not describe the topic.
    Intact {
        id: Option<String>,
    },
    Deleted,
    Recreated,
}

#[derive(Clone)]
pub struct TopicInspector {
    cluster: Cluster,
}

impl TopicInspector {
    pub fn new(cluster: &Cluster) -> Self {
        Self { cluster: cluster.clone() }
    }

    /// Returns one result for each of `topics`, whose names must be distinct.
    pub async fn check_topics(&self, topics: Vec<ExpectedTopic>) -> Result<Vec<TopicCheck>> {
        if topics.is_empty() {
            return Ok(Vec::new());
        }
        self.cluster.run_with_client(move |client| check_with_confirmation(client, &topics)).await
    }
}

fn check_with_confirmation(client: &NativeClient, topics: &[ExpectedTopic]) -> Result<Vec<TopicCheck>> {
    let mut checks = check_on_broker(client, &topics.iter().collect::<Vec<_>>(), None)?;
    let is_lost = |check: &TopicCheck| !matches!(check, TopicCheck::Intact { .. });
    if !checks.iter().any(is_lost) {
        return Ok(checks);
    }
    sleep(CONFIRMATION_DELAY);
    for broker in client.list_brokers().map_err(|error| error.into_error("list Kafka's brokers"))? {
        let (lost_topics, lost_checks): (Vec<_>, Vec<_>) =
            topics.iter().zip(&mut checks).filter(|(_, check)| is_lost(check)).unzip();
        for (result, check) in lost_checks.into_iter().zip(check_on_broker(client, &lost_topics, Some(broker.id))?) {
            *result = check;
        }
    }
    Ok(checks)
}

fn check_on_broker(
    client: &NativeClient,
    topics: &[&ExpectedTopic],
    broker_id: Option<i32>,
) -> Result<Vec<TopicCheck>> {
    let mut checks = Vec::with_capacity(topics.len());
    for chunk in topics.chunks(TOPICS_PER_REQUEST) {
        let names: Vec<_> = chunk.iter().map(|topic| topic.name.as_str()).collect();
        let results = client.describe_topics(&names, broker_id).map_err(|error| error.into_error("describe topics"))?;
        checks.extend(chunk.iter().zip(results).map(|(expected, result)| match result {
            Ok(actual) => compare_topic(expected, actual),
            Err(error) if error.is_unknown_topic() => TopicCheck::Deleted,
            Err(_) => TopicCheck::Intact { id: None },
        }));
    }
    Ok(checks)
}

fn compare_topic(expected: &ExpectedTopic, actual: TopicDescription) -> TopicCheck {
    let is_recreated = match (&expected.id, &actual.id) {
        (Some(expected_id), Some(actual_id)) => expected_id != actual_id,
        // Kafka cannot remove a partition from a topic.
        _ => (1..expected.partition_count).contains(&actual.partition_count),
    };
    if is_recreated { TopicCheck::Recreated } else { TopicCheck::Intact { id: actual.id } }
}
