//! Scans one partition, and calls back at intervals so that a long scan can report progress or be cancelled.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use crate::error::Result;
use crate::kafka::{ConsumedRecord, ReadLimit, TopicReader};

const PROGRESS_INTERVAL_OFFSETS: i64 = 4096;
/// Reading across a smaller gap is faster than starting another fetch.
const MIN_SEEK_OFFSETS: i64 = 20_000;

#[derive(Clone, Copy)]
pub struct PartitionScan<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub limit: ReadLimit,
    /// Receives the current offset. An error ends the scan.
    pub report_progress: &'a dyn Fn(i64) -> Result<()>,
}

impl PartitionScan<'_> {
    /// Reads from `start_offset` for as long as `visit_record` returns true. Returns the offset to continue from.
    pub fn read_records(
        self,
        reader: &mut TopicReader,
        start_offset: i64,
        mut visit_record: impl FnMut(ConsumedRecord<'_>) -> Result<bool>,
    ) -> Result<i64> {
        reader.read_partition(self.topic, self.partition, start_offset, self.limit, |record| {
            if record.offset % PROGRESS_INTERVAL_OFFSETS == 0 {
                (self.report_progress)(record.offset)?;
            }
            Ok(if visit_record(record)? { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })
    }

    /// Visits the records at the ascending `offsets` for as long as `visit_record` returns true, and removes each offset
    /// that it has passed. An offset whose record is gone is skipped.
    pub fn read_records_at(
        self,
        reader: &mut TopicReader,
        offsets: &mut VecDeque<i64>,
        mut visit_record: impl FnMut(ConsumedRecord<'_>) -> Result<bool>,
    ) -> Result<()> {
        let mut should_continue = true;
        while should_continue && let Some(&start_offset) = offsets.front() {
            let next_offset = self.read_records(reader, start_offset, |record| {
                while offsets.pop_front_if(|offset| *offset < record.offset).is_some() {}
                if offsets.pop_front_if(|offset| *offset == record.offset).is_some() {
                    should_continue = visit_record(record)?;
                }
                Ok(should_continue && offsets.front().is_some_and(|offset| offset - record.offset < MIN_SEEK_OFFSETS))
            })?;
            while offsets.pop_front_if(|offset| *offset < next_offset.max(start_offset + 1)).is_some() {}
        }
        Ok(())
    }
}
