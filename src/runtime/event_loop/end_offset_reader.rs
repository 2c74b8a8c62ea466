//! Reads every table partition's end offset, which reveals another producer's records where this one writes none.
//!
//! The first read is the baseline, and the second is due when a former leader's lease and delivery timeout have passed.
//! More follow, because no timer runs in a paused process, and a proxy can hold its requests for any time.

use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::error::{Result, log_error};
use crate::kafka::{Cluster, Lease, OffsetBound, TopicReader, run_on_thread};
use crate::model::partition_offset::PartitionOffset;
use crate::sequencer::Sequencer;

pub struct EndOffsetReader {
    cluster: Cluster,
    interval: Duration,
    next_start_time: Instant,
    background_read: Option<JoinHandle<Result<Vec<PartitionOffset>>>>,
}

impl EndOffsetReader {
    pub fn new(cluster: &Cluster) -> Self {
        let interval = Lease::DURATION + cluster.get_delivery_timeout();
        Self { cluster: cluster.clone(), interval, next_start_time: Instant::now(), background_read: None }
    }

    /// The sequencer's topics must have been created.
    pub fn read_offsets(&self, sequencer: &Sequencer) -> impl Future<Output = Result<Vec<PartitionOffset>>> + use<> {
        let (reader, topics) = (TopicReader::new(&self.cluster), sequencer.list_table_topics());
        run_on_thread(move || {
            let partitions =
                topics.iter().flat_map(|(name, count)| (0..*count).map(move |index| (name.as_str(), index)));
            let partitions: Vec<_> = partitions.collect();
            let offsets = partitions.iter().zip(reader.read_offsets(&partitions, OffsetBound::Latest)?);
            let to_offset = |(&(topic, partition), next_offset): (&(&str, i32), i64)| PartitionOffset {
                topic: topic.into(),
                partition,
                next_offset,
            };
            Ok(offsets.map(to_offset).collect())
        })
    }

    pub fn start_due_read(&mut self, sequencer: &Sequencer) {
        if self.background_read.is_none() && Instant::now() >= self.next_start_time {
            self.next_start_time = Instant::now() + self.interval;
            self.background_read = Some(tokio::spawn(self.read_offsets(sequencer)));
        }
    }

    /// None if no read is running, or if it has failed. Cancel-safe.
    pub async fn receive_offsets(&mut self) -> Option<Vec<PartitionOffset>> {
        let result = self.background_read.as_mut()?.await;
        self.background_read = None;
        let log_failure = |error| log_error!(warn, error, event = "offset_check_failed", "cannot read the end offsets");
        result.ok()?.map_err(log_failure).ok()
    }
}
