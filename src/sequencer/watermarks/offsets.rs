//! The offset after the last committed record of each partition, and which of them the watermarks have listed.
//!
//! Commits report only the partitions that this session writes. The others are read from Kafka once for each topic.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::model::partition_offset::PartitionOffset;

/// Each topic with the least number of partitions that it has.
pub(super) type TopicPartitionCounts = BTreeMap<Arc<str>, i32>;

#[derive(Clone, Copy, Default, PartialEq)]
enum ReadState {
    #[default]
    Unrequested,
    Requested,
    Supplied,
}

#[derive(Clone, Copy, Default)]
struct PartitionOffsetState {
    next_offset: i64,
    /// As consumers know it from the watermarks so far.
    listed_offset: Option<i64>,
}

#[derive(Default)]
struct TrackedTopic {
    read_state: ReadState,
    partitions: Vec<PartitionOffsetState>,
}

impl TrackedTopic {
    fn add_partitions(&mut self, partition_count: usize) {
        self.partitions.resize(self.partitions.len().max(partition_count), PartitionOffsetState::default());
    }

    fn raise_offset(&mut self, partition_index: usize, next_offset: i64) {
        self.add_partitions(partition_index + 1);
        let partition = &mut self.partitions[partition_index];
        partition.next_offset = partition.next_offset.max(next_offset);
    }
}

#[derive(Default)]
pub(super) struct OffsetTracker {
    topics: HashMap<Arc<str>, TrackedTopic>,
    /// The topics that consumers have offsets of.
    listed_topics: TopicPartitionCounts,
}

impl OffsetTracker {
    /// Returns whether the topic's offsets must be read and passed to `supply_offsets`, which is true only once.
    pub fn request_offsets(&mut self, topic: &str) -> bool {
        let is_new = self.topics.get(topic).is_none_or(|tracked| tracked.read_state == ReadState::Unrequested);
        if is_new {
            self.topics.entry(topic.into()).or_default().read_state = ReadState::Requested;
        }
        is_new
    }

    /// `next_offsets` is indexed by partition. It is ignored if the topic was deleted since the request.
    pub fn supply_offsets(&mut self, topic: &str, next_offsets: &[i64]) {
        if let Some(tracked) = self.topics.get_mut(topic).filter(|tracked| tracked.read_state == ReadState::Requested) {
            next_offsets.iter().enumerate().for_each(|(index, &offset)| tracked.raise_offset(index, offset));
            tracked.read_state = ReadState::Supplied;
        }
    }

    /// Returns the shared name of `topic`, if its offsets have been supplied.
    pub fn find_known_topic(&self, topic: &str) -> Option<&Arc<str>> {
        let (name, tracked) = self.topics.get_key_value(topic)?;
        (tracked.read_state == ReadState::Supplied).then_some(name)
    }

    pub fn remove_topic(&mut self, topic: &str) {
        self.topics.remove(topic);
    }

    pub fn record_commit(&mut self, offsets: &[PartitionOffset]) {
        for PartitionOffset { topic, partition, next_offset } in offsets {
            self.topics.entry(Arc::clone(topic)).or_default().raise_offset(*partition as usize, *next_offset);
        }
    }

    /// Returns the offsets of `topics` for the next watermark, and whether those are all of them.
    pub fn take_offsets(&mut self, mut topics: TopicPartitionCounts, needs_all: bool) -> (Vec<PartitionOffset>, bool) {
        topics.retain(|topic, _| self.find_known_topic(topic).is_some());
        // Only a full list removes a topic from a consumer's offsets.
        let has_all = needs_all || self.listed_topics.keys().any(|topic| !topics.contains_key(topic));
        let mut offsets = Vec::new();
        for (topic, &partition_count) in &topics {
            let tracked = self.topics.get_mut(topic).expect("only known topics were retained");
            tracked.add_partitions(partition_count as usize);
            let must_list = has_all || !self.listed_topics.contains_key(topic);
            for (PartitionOffsetState { next_offset, listed_offset }, partition) in
                tracked.partitions.iter_mut().zip(0..)
            {
                if listed_offset.replace(*next_offset) != Some(*next_offset) || must_list {
                    offsets.push(PartitionOffset { topic: Arc::clone(topic), partition, next_offset: *next_offset });
                }
            }
        }
        self.listed_topics = topics;
        (offsets, has_all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_tracker(topics: &[(&str, &[i64])]) -> OffsetTracker {
        let mut tracker = OffsetTracker::default();
        for (topic, next_offsets) in topics {
            assert!(tracker.request_offsets(topic) && !tracker.request_offsets(topic));
            tracker.supply_offsets(topic, next_offsets);
        }
        tracker
    }

    fn format_offsets(tracker: &mut OffsetTracker, topics: &[(&str, i32)]) -> (String, bool) {
        let topics = topics.iter().map(|&(topic, count)| (topic.into(), count)).collect();
        let (offsets, has_all) = tracker.take_offsets(topics, false);
        let items = offsets.iter().map(|item| format!("{}{}={}", item.topic, item.partition, item.next_offset));
        (Vec::from_iter(items).join(" "), has_all)
    }

    #[test]
    fn only_moved_partitions_are_listed_until_a_topic_is_removed() {
        let mut tracker = build_tracker(&[("a", &[5, 0]), ("b", &[7])]);
        assert_eq!(format_offsets(&mut tracker, &[("a", 2), ("b", 1)]).0, "a0=5 a1=0 b0=7");
        tracker.record_commit(&[PartitionOffset { topic: "a".into(), partition: 1, next_offset: 3 }]);
        assert_eq!(format_offsets(&mut tracker, &[("a", 3), ("b", 1)]), ("a1=3 a2=0".into(), false));
        assert_eq!(format_offsets(&mut tracker, &[("b", 1)]), ("b0=7".into(), true));
        assert_eq!(format_offsets(&mut tracker, &[("a", 3), ("b", 1)]), ("a0=5 a1=3 a2=0".into(), false));
    }

    #[test]
    fn a_read_neither_lowers_an_offset_nor_outlasts_its_topic() {
        let mut tracker = OffsetTracker::default();
        assert!(tracker.request_offsets("a") && tracker.request_offsets("b"));
        tracker.record_commit(&[PartitionOffset { topic: "a".into(), partition: 0, next_offset: 9 }]);
        tracker.remove_topic("b");
        tracker.supply_offsets("a", &[4]);
        tracker.supply_offsets("b", &[4]);
        assert_eq!(format_offsets(&mut tracker, &[("a", 1), ("b", 1)]).0, "a0=9");
        assert!(tracker.request_offsets("b"));
    }
}
