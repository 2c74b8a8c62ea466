//! Reads committed records. Every call blocks, so it needs a dedicated thread.
//!
//! A `read_committed` consumer reports the end at the last stable offset, and committed records can lie beyond that. So
//! a read is complete only at the leader's high watermark.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::Cluster;
use super::client_error::{ClientError, Code};
use super::client_pool::ClientRole;
use super::native::{ConsumedRecord, FetchResult, Fetcher, NativeClient, OffsetBound};
use super::prefetched::PrefetchedTopics;
use super::topics::{self, ITEMS_PER_REQUEST};
use crate::error::{Error, ErrorCode, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Longer than the brokers take to abort a dead producer's transaction: by default 60 s, checked every 10.
const STALL_TIMEOUT: Duration = Duration::from_secs(90);
/// A broker responds as soon as it has a record, so a long wait adds no latency. Only a metadata refresh detects a
/// deleted topic.
const FOLLOW_PROPERTIES: &[(&str, &str)] =
    &[("fetch.wait.max.ms", "500"), ("topic.metadata.refresh.interval.ms", "3000")];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadLimit {
    /// Waits for the open transactions below it.
    HighWatermark,
    /// Stops at the first open transaction, which a killed producer can leave open for a minute.
    LastStableOffset,
}

/// The offsets of a partition that are yet to be read.
pub struct PartitionRange<'a> {
    pub topic: &'a str,
    pub partition: i32,
    /// The start may be below the log start offset. The end must not be above the high watermark.
    pub offsets: Range<i64>,
}

pub struct TopicReader {
    cluster: Cluster,
    /// If true, a read returns no headers for a tombstone or a value in Confluent's framing. librdkafka allocates a
    /// buffer to parse a record's headers, even if it has none.
    pub omits_avro_headers: bool,
    /// If set, `read_partition` and `read_end_offset` see only these records.
    pub prefetched_topics: Option<Arc<PrefetchedTopics>>,
}

impl TopicReader {
    /// Each call uses the idle clients of `cluster`, or connects.
    pub fn new(cluster: &Cluster) -> Self {
        Self { cluster: cluster.clone(), omits_avro_headers: false, prefetched_topics: None }
    }

    /// Queries a broker. A missing Describe permission is an error.
    pub fn has_topic(&mut self, topic: &str) -> Result<bool> {
        self.cluster.call_with_admin(|admin| {
            let metadata = admin.create_topic_handle(topic).and_then(|handle| admin.fetch_metadata(Some(&handle)));
            match metadata.and_then(|mut metadata| metadata.topics.remove(topic).transpose()) {
                Ok(partitions) => Ok(partitions.is_some()),
                Err(error) if error.is_unknown_topic() => Ok(false),
                Err(error) => Err(build_read_error(topic, error)),
            }
        })
    }

    /// Calls `handle_record` for each committed record from `start_offset`, or the log start offset, up to the current
    /// high watermark. Returns the offset to continue from, also after a break.
    pub fn read_to_end(
        &mut self,
        topic: &str,
        partition: i32,
        start_offset: i64,
        handle_record: impl FnMut(ConsumedRecord<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<i64> {
        self.read_partition(topic, partition, start_offset, ReadLimit::HighWatermark, handle_record)
    }

    pub fn read_partition(
        &mut self,
        topic: &str,
        partition: i32,
        start_offset: i64,
        limit: ReadLimit,
        mut handle_record: impl FnMut(ConsumedRecord<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<i64> {
        if let Some(topics) = &self.prefetched_topics {
            return topics.read_partition((topic, partition), start_offset, handle_record);
        }
        let end_offset = self.read_end_offset(topic, partition)?;
        if start_offset > end_offset {
            return Err(Error::without_mend(
                ErrorCode::KafkaTopicUnknown,
                format!(
                    "partition {partition} of topic {topic} ends at offset {end_offset}, before offset {start_offset}, so it was recreated or truncated"
                ),
            ));
        }
        let mut ranges = [PartitionRange { topic, partition, offsets: start_offset..end_offset }];
        self.read_ranges(&mut ranges, limit, |_, record| handle_record(record))?;
        Ok(ranges[0].offsets.start)
    }

    /// Calls `handle_record` for each committed record in `ranges`, with the index of its range, until it breaks. Each
    /// range's start becomes the offset to continue from. The partitions must be distinct. A few hundred consecutive
    /// ones are fetched together, so their records interleave.
    pub fn read_ranges(
        &mut self,
        ranges: &mut [PartitionRange],
        limit: ReadLimit,
        mut handle_record: impl FnMut(usize, ConsumedRecord<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut unread: Vec<_> = ranges.iter_mut().enumerate().filter(|(_, range)| !range.offsets.is_empty()).collect();
        for group in unread.chunks_mut(ITEMS_PER_REQUEST) {
            let flow = self.cluster.call_with_client(ClientRole::Scan, group.len(), |consumer| {
                let (fetcher, started) = self.start_ranges(consumer, group)?;
                fetch_ranges(fetcher, started, limit, &mut handle_record)
            })?;
            if flow.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Returns the ranges that are not empty above their log start offset, in the fetcher's order.
    fn start_ranges<'r, 'a>(
        &self,
        consumer: &NativeClient,
        ranges: &'r mut [(usize, &mut PartitionRange<'a>)],
    ) -> Result<(Fetcher, Vec<(usize, &'r mut PartitionRange<'a>)>)> {
        let partitions: Vec<_> = ranges.iter().map(|(_, range)| (range.topic, range.partition)).collect();
        // The two requests take one round trip together.
        let (log_start_offsets, handles) = thread::scope(|scope| {
            let offsets = scope.spawn(|| self.read_offsets(&partitions, OffsetBound::Earliest));
            let handles = consumer.open_few_topics(&list_topic_names(&partitions));
            (offsets.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), handles)
        });
        let (log_start_offsets, _handles) = (log_start_offsets?, handles.map_err(build_leader_error)?);
        let (mut fetcher, mut started) = (Fetcher::new(consumer), Vec::new());
        fetcher.omits_avro_headers = self.omits_avro_headers;
        for ((index, range), log_start_offset) in ranges.iter_mut().zip(log_start_offsets) {
            range.offsets.start = range.offsets.start.max(log_start_offset);
            if !range.offsets.is_empty() {
                start_partition(&mut fetcher, (range.topic, range.partition), range.offsets.start)?;
                started.push((*index, &mut **range));
            }
        }
        Ok((fetcher, started))
    }

    /// Calls `handle_record` for each committed record from `start_positions` (topic, partition and offset), until it
    /// breaks. It passes `None` at the end of the records, and at each `POLL_INTERVAL` from then on. An outage is not
    /// an error.
    pub fn follow_partitions(
        &mut self,
        start_positions: &[(String, i32, i64)],
        mut handle_record: impl FnMut(Option<ConsumedRecord<'_>>) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let partitions: Vec<_> =
            start_positions.iter().map(|(topic, partition, _)| (topic.as_str(), *partition)).collect();
        let log_start_offsets = self.read_offsets(&partitions, OffsetBound::Earliest)?;
        let config = self.cluster.get_properties().build_consumer_config(FOLLOW_PROPERTIES);
        let consumer = self.cluster.connect_client(NativeClient::create_consumer(&config)?)?;
        let _handles = consumer.open_topics(&list_topic_names(&partitions)).map_err(build_leader_error)?;
        let mut fetcher = Fetcher::new(&consumer);
        for ((topic, partition, offset), log_start_offset) in start_positions.iter().zip(log_start_offsets) {
            start_partition(&mut fetcher, (topic, *partition), log_start_offset.max(*offset))?;
        }
        let mut timeout = POLL_INTERVAL;
        loop {
            let record = match fetcher.fetch_record(timeout) {
                FetchResult::Record(_, record) => Some(record),
                FetchResult::PartitionEnd(..) | FetchResult::Timeout => None,
                FetchResult::Failed(topic, error) => return Err(build_read_error(topic, error)),
            };
            timeout = if record.is_some() { Duration::ZERO } else { POLL_INTERVAL };
            if handle_record(record)?.is_break() {
                return Ok(());
            }
        }
    }

    /// The high watermark.
    pub fn read_end_offset(&mut self, topic: &str, partition: i32) -> Result<i64> {
        Ok(match &self.prefetched_topics {
            Some(topics) => topics.get_partition(topic, partition)?.end_offset,
            None => self.read_offsets(&[(topic, partition)], OffsetBound::Latest)?[0],
        })
    }

    /// The offset at `bound` for each of `partitions`, which must be distinct. One request covers hundreds of them.
    pub fn read_offsets(&self, partitions: &[(&str, i32)], bound: OffsetBound) -> Result<Vec<i64>> {
        self.cluster.call_with_admin(|admin| topics::read_offsets(admin, partitions, bound))
    }
}

/// `ranges` are the partitions that `fetcher` has started, each with the index for `handle_record`.
fn fetch_ranges(
    mut fetcher: Fetcher,
    mut ranges: Vec<(usize, &mut PartitionRange)>,
    limit: ReadLimit,
    handle_record: &mut impl FnMut(usize, ConsumedRecord<'_>) -> Result<ControlFlow<()>>,
) -> Result<ControlFlow<()>> {
    let (mut is_finished, mut unfinished_count) = (vec![false; ranges.len()], ranges.len());
    let mut stall_duration = Duration::ZERO;
    while unfinished_count > 0 {
        let (index, next_offset) = match fetcher.fetch_record(POLL_INTERVAL) {
            FetchResult::Record(index, _) | FetchResult::PartitionEnd(index, _) if is_finished[index] => continue,
            FetchResult::Record(index, record) if record.offset >= ranges[index].1.offsets.end => (index, i64::MAX),
            FetchResult::Record(index, record) => {
                let (range_index, range) = &mut ranges[index];
                (range.offsets.start, stall_duration) = (record.offset + 1, Duration::ZERO);
                if handle_record(*range_index, record)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                } else if !range.offsets.is_empty() {
                    continue;
                }
                (index, range.offsets.start)
            }
            // Commit markers and aborted records use offsets, so there may be no record just below the end.
            FetchResult::PartitionEnd(index, offset)
                if offset >= ranges[index].1.offsets.end || limit == ReadLimit::LastStableOffset =>
            {
                (index, offset)
            }
            FetchResult::PartitionEnd(..) => continue,
            FetchResult::Failed(topic, error) => return Err(build_read_error(topic, error)),
            FetchResult::Timeout if stall_duration < STALL_TIMEOUT => {
                stall_duration += POLL_INTERVAL;
                continue;
            }
            FetchResult::Timeout => {
                let topic = ranges[is_finished.iter().take_while(|is_finished| **is_finished).count()].1.topic;
                let reason = "a transaction on it is still open, or its leader does not respond";
                return Err(build_read_error(topic, ClientError::new(Code::OperationTimedOut, reason)));
            }
        };
        let offsets = &mut ranges[index].1.offsets;
        (offsets.start, is_finished[index]) = (next_offset.min(offsets.end), true);
        unfinished_count -= 1;
        fetcher.stop_partition(index);
    }
    Ok(ControlFlow::Continue(()))
}

fn list_topic_names<'a>(partitions: &[(&'a str, i32)]) -> Vec<&'a str> {
    let mut names: Vec<_> = partitions.iter().map(|(topic, _)| *topic).collect();
    names.dedup();
    names
}

fn start_partition(fetcher: &mut Fetcher, (topic, partition): (&str, i32), offset: i64) -> Result<()> {
    fetcher.start_partition(topic, partition, offset).map_err(|error| build_read_error(topic, error))
}

fn build_leader_error(error: ClientError) -> Error {
    error.into_error("find the topics' leaders")
}

fn build_read_error(topic: &str, error: ClientError) -> Error {
    error.into_error(format_args!("read topic {topic}"))
}
