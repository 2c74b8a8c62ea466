//! Reads the records that the last idempotent leader wrote past its checkpoint.
//!
//! All partitions are read together, backwards from their ends in growing windows.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{ControlFlow, Range};
use std::time::Instant;

use super::leadership::SourceServer;
use crate::client::pipeline::Pipeline;
use crate::error::{Error, Result};
use crate::kafka::{Cluster, PartitionRange, ReadLimit, TopicReader, run_on_thread};
use crate::message::get_outbox_topic;
use crate::model::checkpoint::Checkpoint;
use crate::model::lsn::Lsn;
use crate::model::pipeline_state::PipelineState;
use crate::model::record_stamp::hash_pipeline_name;
use crate::model::tail::{INITIAL_WINDOW_LENGTH, ScannedTail, TailBounds};

pub struct TailScan {
    pub bounds: TailBounds,
    /// Omits the partitions that end at the checkpoint.
    pub tails: Vec<ScannedTail>,
    /// By topic and partition, the offsets at which the scan stopped.
    pub end_offsets: BTreeMap<String, Vec<i64>>,
}

impl TailScan {
    /// None, without a request, if no record can be past the checkpoint. Omits the topics that were deleted.
    pub async fn read_tails(cluster: &Cluster, pipeline_name: &str, state: &PipelineState) -> Result<Option<Self>> {
        let Some(bounds) = state.checkpoint.as_ref().and_then(|checkpoint| checkpoint.tail_bounds.clone()) else {
            return Ok(None);
        };
        let (start_time, outbox_topic) = (Instant::now(), get_outbox_topic(pipeline_name));
        let table_topics = state.tables.values().flat_map(|record| &record.topics).map(|topic| &topic.name);
        let names = BTreeSet::from_iter(table_topics.chain(&state.event_topics).chain([&outbox_topic]));
        let topics = cluster.list_topics().await?.into_iter().filter(|(name, _)| names.contains(name));
        let offset_ranges = cluster.read_offset_ranges(topics.collect()).await?;
        let end_offsets = offset_ranges
            .iter()
            .map(|(topic, ranges)| (topic.clone(), ranges.iter().map(|range| range.end).collect()))
            .collect();
        let (reader, scan_bounds) = (TopicReader::new(cluster), bounds.clone());
        let pipeline_hash = hash_pipeline_name(pipeline_name);
        let tails = run_on_thread(move || scan_partitions(reader, &offset_ranges, &scan_bounds, pipeline_hash)).await?;
        let (partition_count, duration_ms) = (tails.len(), start_time.elapsed().as_millis() as u64);
        tracing::info!(event = "tails_read", partition_count, duration_ms, "read the records past the checkpoint");
        Ok(Some(Self { bounds, tails, end_offsets }))
    }

    /// Returns an error if the server continues `checkpoint`, but lacks a later transaction that a tail has.
    pub async fn find_gap(
        &self,
        pipeline: &Pipeline,
        server: &mut SourceServer,
        checkpoint: &Checkpoint,
    ) -> Result<Option<Error>> {
        let commit_lsn = self.tails.iter().filter_map(ScannedTail::get_last_commit_lsn).max();
        let lsn = commit_lsn.map(|lsn| Lsn(lsn.0.saturating_add(1)));
        if lsn <= checkpoint.lsn {
            return Ok(None);
        }
        let advanced = Checkpoint { lsn, ..checkpoint.clone() };
        let Some(divergence) = server.check_source_identity(&advanced).await? else { return Ok(None) };
        // A standby may only be behind.
        Ok(server.check_standby(pipeline, &advanced).await?.or(Some(divergence)))
    }
}

fn scan_partitions(
    mut reader: TopicReader,
    offset_ranges: &BTreeMap<String, Vec<Range<i64>>>,
    bounds: &TailBounds,
    pipeline_hash: u32,
) -> Result<Vec<ScannedTail>> {
    let partitions = offset_ranges.iter().flat_map(|(topic, ranges)| {
        ranges.iter().zip(0..).filter(|(range, _)| !range.is_empty()).map(move |(range, partition)| {
            (topic.as_str(), partition, range.start.max(range.end - INITIAL_WINDOW_LENGTH)..range.end)
        })
    });
    let (mut windows, mut finished_tails) = (Vec::from_iter(partitions), Vec::new());
    while !windows.is_empty() {
        let (mut tails, mut ranges) = (Vec::new(), Vec::new());
        for &(topic, partition, ref window) in &windows {
            tails.push(ScannedTail::new(topic, partition));
            ranges.push(PartitionRange { topic, partition, offsets: window.clone() });
        }
        reader.read_ranges(&mut ranges, ReadLimit::HighWatermark, |index, record| {
            tails[index].add_record(bounds, pipeline_hash, record.key, record.headers);
            Ok(ControlFlow::Continue(()))
        })?;
        for ((topic, partition, window), tail) in std::mem::take(&mut windows).into_iter().zip(tails) {
            match tail.widen_window(bounds, window, offset_ranges[topic][partition as usize].start) {
                Some(wider_window) => windows.push((topic, partition, wider_window)),
                None if tail.is_empty() => {}
                None => finished_tails.push(tail),
            }
        }
    }
    Ok(finished_tails)
}
