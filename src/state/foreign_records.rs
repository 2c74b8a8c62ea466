//! Detects another producer's records from a partition's offsets, and remembers its topic until a repair is stored.

use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::sync::Arc;

use crate::kafka::PartitionDelivery;
use crate::model::partition_offset::PartitionOffset;
use crate::model::pipeline_state::StateRecord;

#[derive(Default)]
pub struct ForeignRecordDetector {
    /// By topic and partition, the end offset if this writer's acknowledged records are the only new ones.
    expected_offsets: HashMap<(Arc<str>, i32), i64>,
    /// In the order of detection.
    topics: Vec<String>,
    /// How many of `topics` the sequencer has received, and how many of those before its latest checkpoint.
    reported_count: usize,
    checkpointed_count: usize,
    has_unsaved_topics: bool,
}

impl ForeignRecordDetector {
    pub fn new(stored_topics: Vec<String>) -> Self {
        Self { topics: stored_topics, ..Self::default() }
    }

    pub fn expect_offset(&mut self, topic: Arc<str>, partition: i32, end_offset: i64) {
        self.expected_offsets.insert((topic, partition), end_offset);
    }

    /// `end_offsets` were read before the commit of `deliveries` started. That commit has added `marker_count` offsets
    /// to each of its partitions.
    pub fn check_commit(
        &mut self,
        deliveries: &[PartitionDelivery],
        marker_count: i64,
        end_offsets: Vec<PartitionOffset>,
    ) {
        let mut topics = BTreeSet::new();
        for PartitionDelivery { offset: PartitionOffset { topic, partition, next_offset }, record_count } in deliveries
        {
            let expected = self.expected_offsets.insert((topic.clone(), *partition), next_offset + marker_count);
            // A lower offset is of a topic that a purge has recreated.
            if expected.is_some_and(|expected| *next_offset > expected + *record_count as i64) {
                topics.insert(topic.to_string());
            }
        }
        for PartitionOffset { topic, partition, next_offset } in end_offsets {
            let expected = self.expected_offsets.entry((topic.clone(), partition)).or_insert(next_offset);
            if next_offset > *expected {
                *expected = next_offset;
                topics.insert(topic.to_string());
            }
        }
        self.has_unsaved_topics |= !topics.is_empty();
        self.topics.extend(topics);
    }

    /// The caller must request their repair before the next checkpoint is built.
    pub fn take_unreported_topics(&mut self) -> Vec<String> {
        self.topics[mem::replace(&mut self.reported_count, self.topics.len())..].to_vec()
    }

    /// Returns the number of topics whose repair the checkpoint that was just built is the first to store.
    pub fn start_checkpoint(&mut self) -> usize {
        self.reported_count - mem::replace(&mut self.checkpointed_count, self.reported_count)
    }

    /// The list for the oldest commit that is not written, if it has changed. `repaired_count` is that commit's.
    pub fn take_state_record(&mut self, repaired_count: usize) -> Option<StateRecord> {
        self.topics.drain(..repaired_count);
        self.reported_count -= repaired_count;
        self.checkpointed_count -= repaired_count;
        let has_changed = mem::take(&mut self.has_unsaved_topics) || repaired_count > 0;
        has_changed.then(|| StateRecord::ForeignTopics(self.topics.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_offset(topic: &str, next_offset: i64) -> PartitionOffset {
        PartitionOffset { topic: topic.into(), partition: 0, next_offset }
    }

    fn take_stored_topics(detector: &mut ForeignRecordDetector, repaired_count: usize) -> Option<Vec<String>> {
        let StateRecord::ForeignTopics(topics) = detector.take_state_record(repaired_count)? else { unreachable!() };
        Some(topics)
    }

    #[test]
    fn only_offsets_that_no_own_record_or_marker_explains_are_foreign() {
        for marker_count in [0, 1] {
            let mut detector = ForeignRecordDetector::default();
            ["gap", "end", "own", "purged"].into_iter().for_each(|topic| detector.expect_offset(topic.into(), 0, 10));
            let deliveries = [("gap", 13), ("own", 12), ("purged", 2), ("new", 50)]
                .map(|(topic, offset)| PartitionDelivery { offset: build_offset(topic, offset), record_count: 2 });
            let end_offsets = || vec![build_offset("end", 11), build_offset("own", 12 + marker_count)];
            detector.check_commit(&deliveries, marker_count, end_offsets());
            detector.check_commit(&[], marker_count, end_offsets());
            assert_eq!(detector.take_unreported_topics(), ["end", "gap"]);
        }
    }

    #[test]
    fn a_topic_stays_stored_until_a_checkpoint_has_its_repair() {
        let mut detector = ForeignRecordDetector::new(vec!["old".into()]);
        detector.expect_offset("new".into(), 0, 0);
        assert_eq!(detector.take_unreported_topics(), ["old"]);
        let first_count = detector.start_checkpoint();
        detector.check_commit(&[], 0, vec![build_offset("new", 1)]);
        let second_count = detector.start_checkpoint();
        assert_eq!(take_stored_topics(&mut detector, first_count).unwrap(), ["new"]);
        assert_eq!(detector.take_unreported_topics(), ["new"]);
        let third_count = detector.start_checkpoint();
        assert_eq!(take_stored_topics(&mut detector, second_count), None);
        assert_eq!(take_stored_topics(&mut detector, third_count), Some(Vec::new()));
    }
}
