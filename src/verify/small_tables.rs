//! Confirms many small tables at once, for which the requests to Kafka would otherwise take most of the time.
//!
//! Their topics are fetched together, and then the tables are read in parallel. Nothing waits for the pipeline, so this
//! can only show that a table equals its topic. After a difference or an error, the table gets the full comparison.

use std::collections::{BTreeSet, HashMap};
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::thread;

use tokio::runtime::Handle;

use super::comparison::TableComparison;
use super::context::{VerifyContext, build_wait_refused_error};
use super::feed::TopicFeed;
use super::table::compare_stored_table;
use crate::compare::{ComparisonProgress, TableComparer, list_partitions};
use crate::error::{Result, log_error};
use crate::kafka::{OffsetBound, PartitionRange, PrefetchedPartition, PrefetchedTopics, ReadLimit, TopicReader};
use crate::model::pipeline_state::PipelineState;
use crate::model::row::TableName;
use crate::model::table_progress::TableProgress;
use crate::model::table_record::{TableRecord, TopicRecord};
use crate::postgres::SqlConnection;

/// A table whose topics have more offsets gains little.
const MAX_TABLE_OFFSET_COUNT: i64 = 5_000;
/// The limits on the records that are in memory at once.
const MAX_GROUP_OFFSET_COUNT: i64 = 50_000;
const MAX_GROUP_BYTES: usize = 16 << 20;

/// By topic and partition.
type EndOffsets<'a> = HashMap<(&'a str, i32), i64>;

#[derive(Clone, Copy)]
struct PrefetchedFeed<'a> {
    runtime: &'a Handle,
    sql: &'a SqlConnection,
    state: &'a PipelineState,
}

impl TopicFeed for PrefetchedFeed<'_> {
    fn get_connection(&self) -> (&Handle, &SqlConnection) {
        (self.runtime, self.sql)
    }

    fn get_table_progress(&self, table: &TableName) -> TableProgress {
        self.state.table_progress.get(table).cloned().unwrap_or_default()
    }

    fn can_wait(&self) -> bool {
        false
    }

    fn wait_for_table(&mut self, _: &TableRecord) -> Result<Vec<TopicRecord>> {
        Err(build_wait_refused_error())
    }
}

/// Returns a comparison for each of `tables` that is small and has no difference. Each of `comparers` gets a thread.
pub fn find_equal_tables(
    context: &VerifyContext,
    comparers: &mut [&mut TableComparer],
    tables: &[TableName],
) -> Result<Vec<TableComparison>> {
    let state = &context.follower.state;
    let is_comparable = |record: &&TableRecord| {
        !record.left_publication
            && record.definition.find_incomparable_reason().is_none()
            && !state.table_progress.get(&record.definition.name).is_some_and(TableProgress::is_suspended)
    };
    let records = Vec::from_iter(tables.iter().filter_map(|name| state.tables.get(name)).filter(is_comparable));
    let mut reader = TopicReader::new(&context.pipeline.build_cluster()?);
    let partitions = list_distinct_partitions(&records);
    let offsets = reader.read_offsets(&partitions, OffsetBound::Latest)?;
    let end_offsets: EndOffsets = partitions.into_iter().zip(offsets).collect();

    let mut comparisons = Vec::new();
    for group in group_small_tables(records, &end_offsets) {
        let topics = Arc::new(prefetch_topics(&mut reader, &group, &end_offsets)?);
        comparisons.extend(compare_tables(context, comparers, group, &topics));
    }
    Ok(comparisons)
}

fn list_distinct_partitions<'a>(records: &[&'a TableRecord]) -> Vec<(&'a str, i32)> {
    let partitions = records.iter().flat_map(|&record| list_partitions(&record.topics));
    let partitions = partitions.map(|partition| (partition.topic.name.as_str(), partition.number));
    Vec::from_iter(partitions.collect::<BTreeSet<_>>())
}

fn group_small_tables<'a>(records: Vec<&'a TableRecord>, end_offsets: &EndOffsets<'a>) -> Vec<Vec<&'a TableRecord>> {
    let (mut groups, mut group_offset_count) = (vec![Vec::new()], 0);
    for record in records {
        let offset_count: i64 =
            list_distinct_partitions(&[record]).iter().map(|partition| end_offsets[partition]).sum();
        if offset_count > MAX_TABLE_OFFSET_COUNT {
            continue;
        } else if group_offset_count + offset_count > MAX_GROUP_OFFSET_COUNT {
            groups.push(Vec::new());
            group_offset_count = 0;
        }
        groups.last_mut().expect("there is a first group").push(record);
        group_offset_count += offset_count;
    }
    groups
}

/// Omits the partitions that are incomplete when `MAX_GROUP_BYTES` is reached.
fn prefetch_topics<'a>(
    reader: &mut TopicReader,
    records: &[&'a TableRecord],
    end_offsets: &EndOffsets<'a>,
) -> Result<PrefetchedTopics> {
    let to_range =
        |(topic, partition)| PartitionRange { topic, partition, offsets: 0..end_offsets[&(topic, partition)] };
    let mut ranges = Vec::from_iter(list_distinct_partitions(records).into_iter().map(to_range));
    let (mut partitions, mut byte_count) = (Vec::from_iter(ranges.iter().map(|_| PrefetchedPartition::default())), 0);
    reader.read_ranges(&mut ranges, ReadLimit::HighWatermark, |index, record| {
        byte_count += partitions[index].add_record(record);
        Ok(if byte_count > MAX_GROUP_BYTES { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    let mut topics = PrefetchedTopics::default();
    for (range, mut partition) in ranges.into_iter().zip(partitions).filter(|(range, _)| range.offsets.is_empty()) {
        partition.end_offset = range.offsets.end;
        topics.insert_partition(range.topic, range.partition, partition);
    }
    Ok(topics)
}

/// Returns only the comparisons that found no difference.
fn compare_tables(
    context: &VerifyContext,
    comparers: &mut [&mut TableComparer],
    records: Vec<&TableRecord>,
    topics: &Arc<PrefetchedTopics>,
) -> Vec<TableComparison> {
    let feed = PrefetchedFeed { runtime: &context.runtime, sql: &context.sql, state: &context.follower.state };
    let (config, queue, comparisons) = (&*context.pipeline.config, Mutex::new(records), Mutex::new(Vec::new()));
    let take_record = || queue.lock().unwrap().pop();
    let run_worker = |comparer: &mut TableComparer| {
        let (mut feed, progress) = (feed, ComparisonProgress::default());
        comparer.topic_scanner.reader.prefetched_topics = Some(Arc::clone(topics));
        while let Some(record) = take_record() {
            match compare_stored_table(comparer, &mut feed, record, config, &progress) {
                Ok(comparison) if comparison.iter_differences().next().is_some() => {}
                Ok(comparison) => comparisons.lock().unwrap().push(comparison),
                Err(error) => {
                    let error = error.with_table(&record.definition.name);
                    log_error!(debug, error, event = "verify_deferred", "the table needs a full comparison");
                }
            }
        }
        comparer.topic_scanner.reader.prefetched_topics = None;
    };
    thread::scope(|scope| {
        for comparer in comparers {
            scope.spawn(|| run_worker(comparer));
        }
    });
    comparisons.into_inner().unwrap()
}
