//! Tells from the settings of a table's topics whether Kafka can have removed a record that a comparison needs.
//!
//! Kafka keeps a tombstone for `delete.retention.ms` after it has removed the key's earlier records. A scan that takes
//! longer can read such a record and miss its tombstone. A second scan detects that: if it finds the record again, the
//! record existed throughout the first scan, and so did every tombstone that follows it.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;

use crate::kafka::{Cluster, TopicSettings};
use crate::model::table_record::TopicRecord;

/// The log cleaner cannot clean a partition twice in this time, so a shorter scan needs no request for the settings.
const MAX_UNCHECKED_DURATION: Duration = Duration::from_millis(100);

pub struct CleanupSettings {
    cluster: Cluster,
    runtime: Handle,
    topic_names: Vec<String>,
    /// Each with its partition count.
    taken_over_topics: Vec<(String, i32)>,
    /// Read at the first use.
    configs: Option<Vec<Arc<TopicSettings>>>,
}

impl CleanupSettings {
    pub(super) fn new(cluster: Cluster, runtime: Handle, topics: &[TopicRecord]) -> Self {
        let taken_over = topics.iter().filter(|topic| !topic.takeover_offsets.is_empty());
        let taken_over_topics = taken_over.map(|topic| (topic.name.clone(), topic.partition_count)).collect();
        let topic_names = topics.iter().map(|topic| topic.name.clone()).collect();
        Self { cluster, runtime, topic_names, taken_over_topics, configs: None }
    }

    /// Whether a topic deletes records by their age or by its size. False if its settings cannot be read.
    ///
    /// Most of Debezium's topics have the brokers' default retention, so one counts only once it has lost a record.
    pub fn has_expiring_topic(&mut self) -> bool {
        if !self.taken_over_topics.is_empty()
            && let Ok(offsets) = self.runtime.block_on(self.cluster.read_offset_ranges(self.taken_over_topics.clone()))
            && offsets.values().flatten().all(|range| range.start == 0)
        {
            return false;
        }
        self.get_configs().iter().any(|config| {
            let is_limited = |name| config.get(name).is_some_and(|limit| !limit.starts_with('-'));
            config.get("cleanup.policy").is_some_and(|policy| policy.contains("delete"))
                && (is_limited("retention.ms") || is_limited("retention.bytes"))
        })
    }

    pub(super) fn may_have_removed_tombstone(&mut self, scan_duration: Duration) -> bool {
        scan_duration > MAX_UNCHECKED_DURATION && self.may_exceed_setting("delete.retention.ms", scan_duration)
    }

    /// Whether a record that was written or superseded in the last `duration` may have been removed.
    pub(super) fn may_have_removed_recent_record(&mut self, duration: Duration) -> bool {
        self.may_exceed_setting("min.compaction.lag.ms", duration)
    }

    /// Doubles `duration`, as a margin for the brokers' clocks. A setting that cannot be read counts as zero.
    fn may_exceed_setting(&mut self, name: &str, duration: Duration) -> bool {
        let get_millis = |config: &TopicSettings| config.get(name)?.parse::<u128>().ok();
        self.get_configs().iter().any(|config| get_millis(config).unwrap_or(0) <= 2 * duration.as_millis())
    }

    fn get_configs(&mut self) -> &[Arc<TopicSettings>] {
        self.configs.get_or_insert_with(|| {
            let configs = self.runtime.block_on(self.cluster.read_topic_configs(&self.topic_names));
            configs.unwrap_or_else(|_| vec![Arc::default()])
        })
    }
}
