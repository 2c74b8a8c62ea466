//! Counts each partition's produced and acknowledged records.
//!
//! Within a partition, delivery reports arrive in order. So the counts tell when all records before a barrier are
//! acknowledged, and at which offsets, while later records are in flight.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::native::AcknowledgedRun;
use crate::model::partition_offset::PartitionOffset;

/// librdkafka sends no request for a partition that has this many records in flight.
const MAX_IN_FLIGHT_RECORDS: u64 = 5;

/// What one partition has received between two barriers.
#[derive(Clone, Debug, PartialEq)]
pub struct PartitionDelivery {
    pub offset: PartitionOffset,
    pub record_count: u64,
}

#[derive(Default)]
struct TrackedPartition {
    topic: Arc<str>,
    partition: i32,
    produced_count: u64,
    acknowledged_count: u64,
    next_offset: i64,
    /// `produced_count` at the latest barrier, at the latest `mark_urgent`, and at the latest flush that sent records.
    barrier_count: u64,
    urgent_count: u64,
    sent_count: u64,
    is_listed_as_sendable: bool,
    barrier_marks: VecDeque<BarrierMark>,
}

impl TrackedPartition {
    fn is_sendable(&self) -> bool {
        self.urgent_count > self.sent_count.max(self.acknowledged_count)
            && self.sent_count < self.acknowledged_count + MAX_IN_FLIGHT_RECORDS
    }
}

struct BarrierMark {
    barrier_number: usize,
    produced_count: u64,
    record_count: u64,
}

struct PendingBarrier {
    start_time: Instant,
    partition_count: usize,
    deliveries: Vec<PartitionDelivery>,
}

#[derive(Default)]
pub(super) struct AckTracker {
    partitions: Vec<TrackedPartition>,
    /// The indexes of the partitions with a record since their last barrier, and since the last `mark_urgent`.
    written_indexes: Vec<usize>,
    unmarked_indexes: Vec<usize>,
    sendable_indexes: Vec<usize>,
    /// How many partitions have joined `sendable_indexes` since it was empty.
    sendable_count: usize,
    barriers: VecDeque<PendingBarrier>,
    first_barrier_number: usize,
}

impl AckTracker {
    /// Returns the partition's index.
    pub fn add_partition(&mut self, topic: Arc<str>, partition: i32) -> usize {
        self.partitions.push(TrackedPartition { topic, partition, ..TrackedPartition::default() });
        self.partitions.len() - 1
    }

    #[inline]
    pub fn add_record(&mut self, index: usize) {
        let tracked = &mut self.partitions[index];
        if tracked.produced_count == tracked.barrier_count {
            self.written_indexes.push(index);
        }
        if tracked.produced_count == tracked.urgent_count {
            self.unmarked_indexes.push(index);
        }
        tracked.produced_count += 1;
    }

    pub fn acknowledge_run(&mut self, run: AcknowledgedRun) {
        let tracked = &mut self.partitions[run.partition_index];
        tracked.acknowledged_count += run.record_count;
        // A broker may acknowledge a duplicate request without its offset.
        tracked.next_offset =
            if run.last_offset < 0 { tracked.next_offset + run.record_count as i64 } else { run.last_offset + 1 };
        let acknowledged_count = tracked.acknowledged_count;
        while let Some(mark) = tracked.barrier_marks.pop_front_if(|mark| mark.produced_count <= acknowledged_count) {
            let next_offset = tracked.next_offset - (acknowledged_count - mark.produced_count) as i64;
            let offset = PartitionOffset { topic: tracked.topic.clone(), partition: tracked.partition, next_offset };
            let barrier = &mut self.barriers[mark.barrier_number - self.first_barrier_number];
            barrier.deliveries.push(PartitionDelivery { offset, record_count: mark.record_count });
        }
        self.list_if_sendable(run.partition_index);
    }

    /// Adds a barrier behind the records produced so far: those of `only_topic`, or else all.
    pub fn add_barrier(&mut self, only_topic: Option<&str>) {
        let barrier_number = self.first_barrier_number + self.barriers.len();
        let partitions = &self.partitions;
        let is_covered = |index: &mut usize| only_topic.is_none_or(|topic| *partitions[*index].topic == *topic);
        let indexes: Vec<_> = self.written_indexes.extract_if(.., is_covered).collect();
        let mut barrier =
            PendingBarrier { start_time: Instant::now(), partition_count: indexes.len(), deliveries: Vec::new() };
        for index in indexes {
            let tracked = &mut self.partitions[index];
            let (produced_count, record_count) =
                (tracked.produced_count, tracked.produced_count - tracked.barrier_count);
            tracked.barrier_count = produced_count;
            if tracked.acknowledged_count < produced_count {
                tracked.barrier_marks.push_back(BarrierMark { barrier_number, produced_count, record_count });
            } else {
                let (topic, partition, next_offset) = (tracked.topic.clone(), tracked.partition, tracked.next_offset);
                let offset = PartitionOffset { topic, partition, next_offset };
                barrier.deliveries.push(PartitionDelivery { offset, record_count });
            }
        }
        self.barriers.push_back(barrier);
    }

    /// Removes the oldest barrier if its records are acknowledged.
    pub fn take_passed_barrier(&mut self) -> Option<Vec<PartitionDelivery>> {
        let barrier = self.barriers.pop_front_if(|barrier| barrier.deliveries.len() == barrier.partition_count)?;
        self.first_barrier_number += 1;
        Some(barrier.deliveries)
    }

    pub fn get_oldest_barrier_time(&self) -> Option<Instant> {
        self.barriers.front().map(|barrier| barrier.start_time)
    }

    /// The records produced so far must not linger.
    pub fn mark_urgent(&mut self) {
        while let Some(index) = self.unmarked_indexes.pop() {
            self.partitions[index].urgent_count = self.partitions[index].produced_count;
            self.list_if_sendable(index);
        }
    }

    fn list_if_sendable(&mut self, index: usize) {
        let tracked = &mut self.partitions[index];
        if tracked.is_sendable() && !std::mem::replace(&mut tracked.is_listed_as_sendable, true) {
            self.sendable_indexes.push(index);
            self.sendable_count += 1;
        }
    }

    /// The number of requests that send the urgent records of every partition that is not blocked. It includes the
    /// requests that were sent since it was last zero.
    pub fn count_due_requests(&mut self) -> usize {
        self.sendable_indexes.retain(|&index| {
            let tracked = &mut self.partitions[index];
            tracked.is_listed_as_sendable = tracked.is_sendable();
            tracked.is_listed_as_sendable
        });
        if self.sendable_indexes.is_empty() {
            self.sendable_count = 0;
        }
        self.sendable_count
    }

    /// The due requests have been sent.
    pub fn mark_sent(&mut self) {
        for index in self.sendable_indexes.drain(..) {
            let tracked = &mut self.partitions[index];
            (tracked.sent_count, tracked.is_listed_as_sendable) = (tracked.produced_count, false);
        }
        self.sendable_count = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_tracker(topics: &[&str]) -> AckTracker {
        let mut tracker = AckTracker::default();
        topics.iter().for_each(|&topic| _ = tracker.add_partition(topic.into(), 0));
        tracker
    }

    fn acknowledge_records(tracker: &mut AckTracker, partition_index: usize, record_count: u64, last_offset: i64) {
        tracker.acknowledge_run(AcknowledgedRun { partition_index, record_count, last_offset });
    }

    /// Each partition's topic, next offset and record count.
    fn take_summary(tracker: &mut AckTracker) -> Option<Vec<String>> {
        let format_delivery = |PartitionDelivery { offset, record_count }| {
            format!("{} {} {record_count}", offset.topic, offset.next_offset)
        };
        Some(tracker.take_passed_barrier()?.into_iter().map(format_delivery).collect())
    }

    #[test]
    fn a_barrier_has_the_offsets_of_the_records_before_it() {
        let mut tracker = build_tracker(&["a", "b"]);
        [0, 0, 1].into_iter().for_each(|index| tracker.add_record(index));
        acknowledge_records(&mut tracker, 1, 1, 70);
        tracker.add_barrier(None);
        [0, 0, 0, 1].into_iter().for_each(|index| tracker.add_record(index));
        tracker.add_barrier(Some("b"));
        acknowledge_records(&mut tracker, 1, 1, 71);
        assert_eq!(take_summary(&mut tracker), None);
        acknowledge_records(&mut tracker, 0, 4, 13);
        assert_eq!(take_summary(&mut tracker).unwrap(), ["b 71 1", "a 12 2"]);
        assert_eq!(take_summary(&mut tracker).unwrap(), ["b 72 1"]);
        tracker.add_barrier(None);
        acknowledge_records(&mut tracker, 0, 1, -1);
        assert_eq!(take_summary(&mut tracker).unwrap(), ["a 15 3"]);
    }

    #[test]
    fn no_request_is_due_for_a_blocked_partition() {
        let mut tracker = build_tracker(&["a"]);
        (0..MAX_IN_FLIGHT_RECORDS).for_each(|_| tracker.add_record(0));
        assert_eq!(tracker.count_due_requests(), 0);
        tracker.mark_urgent();
        assert_eq!(tracker.count_due_requests(), 1);
        tracker.mark_sent();
        tracker.add_record(0);
        tracker.mark_urgent();
        assert_eq!(tracker.count_due_requests(), 0);
        acknowledge_records(&mut tracker, 0, MAX_IN_FLIGHT_RECORDS, 4);
        assert_eq!(tracker.count_due_requests(), 1);
    }
}
