//! Finds the offset after each partition's last committed record.
//!
//! The high watermark also counts commit markers and aborted records. A consumer never receives those, so it could not
//! tell from its records that it has reached that offset.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use super::cluster::{Cluster, run_on_thread};
use super::reader::{PartitionRange, ReadLimit, TopicReader};
use crate::error::Result;

/// Enough offsets for a record and a few markers.
const INITIAL_WINDOW: i64 = 4;
const WINDOW_FACTOR: i64 = 64;

/// The result is indexed by partition, and is empty for a topic that does not exist. A partition without a committed
/// record has its log start offset.
pub async fn read_committed_offsets(cluster: Cluster, topics: Vec<String>) -> Result<BTreeMap<String, Vec<i64>>> {
    let partition_counts = cluster.list_topics().await?;
    let topics = topics.into_iter().map(|topic| {
        let partition_count = partition_counts.get(&topic).copied().unwrap_or_default();
        (topic, partition_count)
    });
    let ranges = cluster.read_offset_ranges(topics.collect()).await?;
    run_on_thread(move || {
        let partitions = ranges.iter().flat_map(|(topic, ranges)| {
            ranges.iter().zip(0..).map(move |(range, partition)| PartitionRange {
                topic,
                partition,
                offsets: range.clone(),
            })
        });
        let mut offsets = search_partitions(TopicReader::new(&cluster), partitions.collect())?.into_iter();
        Ok(ranges
            .iter()
            .map(|(topic, ranges)| (topic.clone(), offsets.by_ref().take(ranges.len()).collect()))
            .collect())
    })
    .await
}

/// Reads each partition backwards, in growing windows, until it finds a record.
fn search_partitions(mut reader: TopicReader, mut partitions: Vec<PartitionRange>) -> Result<Vec<i64>> {
    let mut next_offsets = Vec::from_iter(partitions.iter().map(|range| range.offsets.start));
    let mut window = INITIAL_WINDOW;
    loop {
        let (mut indexes, mut windows) = (Vec::new(), Vec::new());
        for (index, PartitionRange { topic, partition, offsets: unread }) in partitions.iter_mut().enumerate() {
            if next_offsets[index] == unread.start && unread.start < unread.end {
                let offsets = unread.start.max(unread.end - window)..unread.end;
                unread.end = offsets.start;
                indexes.push(index);
                windows.push(PartitionRange { topic, partition: *partition, offsets });
            }
        }
        if windows.is_empty() {
            return Ok(next_offsets);
        }
        reader.read_ranges(&mut windows, ReadLimit::HighWatermark, |window_index, record| {
            next_offsets[indexes[window_index]] = record.offset + 1;
            Ok(ControlFlow::Continue(()))
        })?;
        window = window.saturating_mul(WINDOW_FACTOR);
    }
}
