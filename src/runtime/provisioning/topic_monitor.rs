//! Ends the session when one of its topics is deleted or recreated. The next session's audit stores the consequence.
//!
//! A producer detects neither: it waits for a deleted topic as for an unreachable broker, and writes to a new one.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::error::{Error, ErrorCode, Result, log_error};
use crate::kafka::{Cluster, ExpectedTopic, StallTimer, TopicCheck, TopicInspector};

const MIN_CHECK_INTERVAL: Duration = Duration::from_secs(3);
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// With many topics, the interval is this many times the duration of a check.
const CHECK_INTERVAL_FACTOR: u32 = 50;
/// A write that takes this long triggers a check.
const STALL_THRESHOLD: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct TopicMonitor {
    inspector: TopicInspector,
    topics: Arc<Mutex<BTreeMap<String, ExpectedTopic>>>,
}

impl TopicMonitor {
    pub fn new(cluster: &Cluster) -> Self {
        Self { inspector: TopicInspector::new(cluster), topics: Arc::default() }
    }

    pub fn watch_topics(&self, topics: impl IntoIterator<Item = ExpectedTopic>) {
        self.topics.lock().unwrap().extend(topics.into_iter().map(|topic| (topic.name.clone(), topic)));
    }

    /// Watches topics that must exist now, and returns their ids.
    pub async fn watch_and_get_topic_ids(&self, names: impl Iterator<Item = String>) -> Result<Vec<Option<String>>> {
        let mut topics: Vec<_> = names.map(|name| ExpectedTopic { name, id: None, partition_count: 1 }).collect();
        let checks = self.inspector.check_topics(topics.clone()).await?;
        for (topic, check) in topics.iter_mut().zip(checks) {
            topic.id = require_intact_topic(&topic.name, check)?;
        }
        let ids = topics.iter().map(|topic| topic.id.clone()).collect();
        self.watch_topics(topics);
        Ok(ids)
    }

    /// For topics that this session is about to delete.
    pub fn unwatch_topics(&self, names: &[String]) {
        let mut topics = self.topics.lock().unwrap();
        names.iter().for_each(|name| drop(topics.remove(name)));
    }

    pub async fn check_topics(&self) -> Result<()> {
        self.find_lost_topic_error().await?.map_or(Ok(()), Err)
    }

    async fn find_lost_topic_error(&self) -> Result<Option<Error>> {
        let checked: Vec<_> = self.topics.lock().unwrap().values().cloned().collect();
        let checks = self.inspector.check_topics(checked.clone()).await?;
        // The session may have replaced a topic during the check.
        let watched = self.topics.lock().unwrap();
        let is_watched = |topic: &ExpectedTopic| watched.get(&topic.name).is_some_and(|current| current.id == topic.id);
        let mut results = checked.iter().zip(checks).filter(|(topic, _)| is_watched(topic));
        Ok(results.find_map(|(topic, check)| require_intact_topic(&topic.name, check).err()))
    }

    /// Returns at the first loss. It continues through a Kafka outage, which the writer reports.
    pub async fn wait_for_topic_loss(&self, stall_timer: &StallTimer) -> Error {
        let (mut next_check_time, mut was_stalled) = (Instant::now() + MIN_CHECK_INTERVAL, false);
        loop {
            sleep(STALL_THRESHOLD / 2).await;
            let (start_time, is_stalled) = (Instant::now(), stall_timer.get_elapsed() > STALL_THRESHOLD);
            let is_new_stall = !std::mem::replace(&mut was_stalled, is_stalled) && is_stalled;
            if is_new_stall || start_time >= next_check_time {
                match self.find_lost_topic_error().await {
                    Ok(Some(loss)) => return loss,
                    Ok(None) => {}
                    Err(error) => log_error!(debug, error, event = "topic_check_failed", "cannot check the topics"),
                }
                next_check_time = Instant::now()
                    + (start_time.elapsed() * CHECK_INTERVAL_FACTOR).clamp(MIN_CHECK_INTERVAL, MAX_CHECK_INTERVAL);
            }
        }
    }
}

fn require_intact_topic(name: &str, check: TopicCheck) -> Result<Option<String>> {
    match check {
        TopicCheck::Intact { id } => Ok(id),
        TopicCheck::Deleted => {
            Err(Error::without_mend(ErrorCode::TopicDeleted, format!("the topic {name} was deleted")))
        }
        TopicCheck::Recreated => {
            Err(Error::without_mend(ErrorCode::TopicDeleted, format!("the topic {name} was deleted and created again")))
        }
    }
}
