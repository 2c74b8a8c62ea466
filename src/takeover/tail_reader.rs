//! Reads the newest records of partitions, up to the end offsets that they had when the plan was started.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use super::matching::PartitionTail;
use super::record_inspector::{RecordInspector, RecordOrigin};
use crate::error::Result;
use crate::kafka::{Cluster, ConsumedRecord, TopicReader};
use crate::model::lsn::Lsn;

/// More than the rows that one WAL record of a COPY can hold.
const INITIAL_WINDOW: i64 = 1024;
const WINDOW_FACTOR: i64 = 16;
/// For all tails together, beyond their initial windows. It bounds the matchers' memory.
const MAX_EXTRA_RECORD_COUNT: i64 = 2_000_000;

/// By topic, each partition's offsets from its log start to its high watermark.
pub(super) type OffsetRanges = BTreeMap<String, Vec<Range<i64>>>;

pub(super) struct TailReader<'a> {
    reader: TopicReader,
    pub offsets: &'a OffsetRanges,
    extra_record_budget: i64,
}

impl<'a> TailReader<'a> {
    pub fn new(cluster: &Cluster, offsets: &'a OffsetRanges) -> Self {
        Self { reader: TopicReader::new(cluster), offsets, extra_record_budget: MAX_EXTRA_RECORD_COUNT }
    }

    pub fn get_partition_count(&self, topic: &str) -> i32 {
        self.offsets.get(topic).map_or(0, |ranges| ranges.len() as i32)
    }

    /// Visits the committed records among the last `window` offsets. Returns whether those are all that it has.
    pub fn read_window(
        &mut self,
        (topic, partition): (&str, i32),
        window: i64,
        mut visit_record: impl FnMut(ConsumedRecord<'_>) -> Result<()>,
    ) -> Result<bool> {
        let Range { start, end } = self.offsets[topic][partition as usize];
        if start < end {
            self.reader.read_to_end(topic, partition, start.max(end - window), |record| {
                if record.offset >= end {
                    return Ok(ControlFlow::Break(()));
                }
                visit_record(record).map(ControlFlow::Continue)
            })?;
        }
        Ok(end - window <= start)
    }

    /// Returns the streamed records with a key, or those without one. If records have an LSN, it reads back to
    /// `restart_lsn`, because a restarted Debezium writes earlier changes after later ones.
    pub fn read_tail(
        &mut self,
        (topic, partition): (&str, i32),
        has_key: bool,
        restart_lsn: Lsn,
        inspector: &RecordInspector,
    ) -> Result<PartitionTail> {
        let (has_lsn, mut window) = (inspector.get_format(topic).has_lsn(), INITIAL_WINDOW);
        loop {
            let (mut records, mut starts_before_backlog, mut has_other_connector) = (Vec::new(), None, false);
            let is_whole = self.read_window((topic, partition), window, |record| {
                if inspector.is_from_other_connector(record)? {
                    has_other_connector = true;
                    return Ok(());
                }
                let inspected = inspector.inspect_record(topic, record.key, record.value, record.headers)?;
                if let Some(lsn) = inspected.fingerprint.lsn {
                    starts_before_backlog
                        .get_or_insert(lsn < restart_lsn || inspected.origin == RecordOrigin::Snapshot);
                }
                if !inspected.origin.is_snapshot() && record.key.is_some() == has_key {
                    records.push(inspected.fingerprint);
                }
                Ok(())
            })?;
            let next_window = (window * WINDOW_FACTOR).min(INITIAL_WINDOW + self.extra_record_budget);
            let is_complete = starts_before_backlog == Some(true);
            let needs_older_records = has_lsn || (has_other_connector && records.is_empty());
            if is_complete || is_whole || !needs_older_records || next_window <= window {
                self.extra_record_budget -= (records.len() as i64 - INITIAL_WINDOW).max(0);
                let has_expired_records = self.offsets[topic][partition as usize].start > 0;
                let is_truncated = !is_complete && if is_whole { has_expired_records } else { needs_older_records };
                let has_older_records = has_expired_records || !is_whole;
                return Ok(PartitionTail { records, is_truncated, has_older_records });
            }
            window = next_window;
        }
    }
}
