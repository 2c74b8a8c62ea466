//! A partition's tail: the records that an idempotent leader wrote after its last checkpoint, which outlast a crash.

use std::ops::Range;

use super::delivery_mode::Epoch;
use super::headers::{Headers, write_header};
use super::lsn::Lsn;
use super::record_stamp::{EventOrdinal, RecordStamp, STAMP_HEADER, StampKind};

/// The number of offsets that are read first. Half of them may be commit markers.
pub const INITIAL_WINDOW_LENGTH: i64 = 40;
const WINDOW_FACTOR: i64 = 16;
/// Far more than a leader writes between two checkpoints. It bounds the search among another pipeline's records.
const MAX_WINDOW_LENGTH: i64 = 4 << 20;
/// This many records without a stamp are taken to precede idempotent mode. Fewer may be another producer's.
const MIN_UNSTAMPED_COUNT: u64 = 16;

/// The positions of the records that may be past a checkpoint.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TailBounds {
    pub start_position: i64,
    /// No record has this position or a higher one.
    pub reserved_position: i64,
    /// The start and the reserved position of the latest leaders that stopped without a final checkpoint. Such a leader
    /// may have been paused, and have appended its records after those of a later one.
    pub former_ranges: Vec<(i64, i64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TailRecord {
    pub ordinal: EventOrdinal,
    pub kind: StampKind,
    pub position: i64,
}

/// A delete that ends its partition, although a tombstone should follow it.
#[derive(Clone, Debug)]
pub struct UnfinishedDelete {
    pub key: Option<Vec<u8>>,
    /// Packed, without the stamp.
    pub headers: Vec<u8>,
    pub stamp: RecordStamp,
}

/// The result of reading the last records of one partition, in offset order.
#[derive(Clone, Debug, Default)]
pub struct ScannedTail {
    pub topic: String,
    pub partition: i32,
    /// Of consecutive unstreamed records with one ordinal, only the last.
    pub records: Vec<TailRecord>,
    /// A former leader or another producer has written after a record of the tail.
    pub has_foreign_records: bool,
    pub has_skipped_rereads: bool,
    pub unfinished_delete: Option<UnfinishedDelete>,
    pub max_epoch: Epoch,
    /// No record of the tail precedes those that were read.
    has_start: bool,
    first_position: Option<i64>,
    unstamped_count: u64,
}

impl ScannedTail {
    pub fn new(topic: &str, partition: i32) -> Self {
        Self { topic: topic.into(), partition, ..Self::default() }
    }

    pub fn add_record(&mut self, bounds: &TailBounds, pipeline_hash: u32, key: Option<&[u8]>, headers: Headers<'_>) {
        let Some(stamp) = RecordStamp::from_headers(headers) else {
            self.has_foreign_records |= !self.records.is_empty();
            self.unstamped_count += 1;
            self.has_start |= self.first_position.is_none() && self.unstamped_count >= MIN_UNSTAMPED_COUNT;
            return;
        };
        if stamp.pipeline_hash != pipeline_hash {
            return;
        }
        let RecordStamp { ordinal, kind, position, .. } = stamp;
        let is_in_former_range = bounds.former_ranges.iter().any(|&(start, end)| (start..end).contains(&position));
        let is_checkpointed = position < bounds.start_position;
        self.has_start |= self.first_position.is_none() && is_checkpointed && !is_in_former_range;
        self.first_position.get_or_insert(position);
        self.has_foreign_records |= stamp.epoch < self.max_epoch && (is_in_former_range || !is_checkpointed);
        self.max_epoch = self.max_epoch.max(stamp.epoch);
        if is_checkpointed {
            return;
        }
        self.records.pop_if(|last| kind == StampKind::Unstreamed && (last.ordinal, last.kind) == (ordinal, kind));
        self.records.push(TailRecord { ordinal, kind, position });
        self.has_skipped_rereads |= stamp.has_skipped_reread;
        self.unfinished_delete = stamp.precedes_tombstone.then(|| {
            let mut packed = Vec::new();
            let other_headers = headers.iter().filter(|(name, _)| *name != STAMP_HEADER.as_bytes());
            other_headers.for_each(|(name, value)| write_header(&mut packed, name, value));
            UnfinishedDelete { key: key.map(Vec::from), headers: packed, stamp }
        });
    }

    /// `window` has been read, of a partition that starts at `log_start_offset`. Returns the wider one that must be
    /// read instead, unless it had the whole tail.
    pub fn widen_window(&self, bounds: &TailBounds, window: Range<i64>, log_start_offset: i64) -> Option<Range<i64>> {
        let length = window.end - window.start;
        if self.has_start || window.start <= log_start_offset || length >= MAX_WINDOW_LENGTH {
            return None;
        }
        // Each position has at most a record and its tombstone.
        let position_count = self.first_position.map(|position| position.saturating_sub(bounds.start_position));
        let max_unread_count = position_count.filter(|&count| count >= 0).unwrap_or(MAX_WINDOW_LENGTH);
        let added_length = 2 * max_unread_count.min(MAX_WINDOW_LENGTH) + INITIAL_WINDOW_LENGTH;
        Some(log_start_offset.max(window.start - added_length.min(length * (WINDOW_FACTOR - 1)))..window.end)
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty() && !self.has_foreign_records
    }

    /// The latest transaction that the leader had streamed when it wrote to this partition.
    pub fn get_last_commit_lsn(&self) -> Option<Lsn> {
        self.records.iter().map(|record| record.ordinal.commit_lsn).max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each record is an epoch and a position, or None without a stamp. The tail starts at position 1000.
    fn scan_partition(records: &[Option<(Epoch, i64)>]) -> (ScannedTail, usize) {
        let bounds = TailBounds { start_position: 1000, reserved_position: 9000, former_ranges: vec![(100, 900)] };
        let end_offset = records.len() as i64;
        let mut window = (end_offset - INITIAL_WINDOW_LENGTH).max(0)..end_offset;
        loop {
            let (mut tail, read_records) = (ScannedTail::new("t", 0), &records[window.start as usize..]);
            for record in read_records {
                let mut packed = Vec::new();
                if let Some((epoch, position)) = *record {
                    RecordStamp { epoch, position, ..RecordStamp::default() }.append_header(&mut packed);
                }
                tail.add_record(&bounds, 0, None, Headers::from_packed(&packed));
            }
            match tail.widen_window(&bounds, window, 0) {
                Some(wider) => window = wider,
                None => return (tail, read_records.len()),
            }
        }
    }

    fn build_records(epoch: Epoch, positions: Range<i64>) -> Vec<Option<(Epoch, i64)>> {
        positions.map(|position| Some((epoch, position))).collect()
    }

    #[test]
    fn scan_reads_the_whole_tail_and_little_more() {
        for older_records in [vec![None; 100_000], build_records(1, -100_000..0)] {
            for record_count in [0, 1, 39, 40, 41, 3000] {
                let (tail, read_count) =
                    scan_partition(&[older_records.clone(), build_records(2, 1000..1000 + record_count)].concat());
                assert_eq!((tail.records.len() as i64, tail.has_foreign_records), (record_count, false));
                assert!(read_count as i64 <= 2 * record_count + 2 * INITIAL_WINDOW_LENGTH, "read {read_count}");
            }
        }
    }

    #[test]
    fn later_records_of_another_writer_do_not_hide_the_tail() {
        for foreign_records in [vec![None; 10], build_records(1, 100..800)] {
            let (tail, _) = scan_partition(&[build_records(2, 950..1100), foreign_records].concat());
            assert_eq!((tail.records.len(), tail.has_foreign_records), (100, true));
        }
    }
}
