//! Offers surplus keys to the sequencer, which deletes them.
//!
//! A key that the stream sends again meanwhile must not be deleted. This reader excludes those that were committed
//! before its latest barrier, and the sequencer excludes those that it has sent since. The reader keeps the committed
//! ones in a Bloom filter, because their number is unbounded. A key that matches the filter is deferred to another
//! round, which starts with an exact join of the deferred keys and the new records.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use tokio::sync::{mpsc, oneshot};

use super::entry::{ComparisonEntry, RecordState};
use super::join::{JoinRules, join_entries};
use super::key_filter::KeyFilter;
use super::key_hash::KeyHash;
use super::progress::build_cancelled_error;
use super::record_scan::{TablePartition, TopicScanner, list_partitions};
use super::sorter::{SortedEntries, SpillSorter};
use super::spill_file::SpillSettings;
use super::topic_value::TopicValue;
use crate::error::Result;
use crate::model::comparison::RecordLocation;
use crate::model::table_record::TopicRecord;
use crate::model::topic_read::SurplusKey;

/// Surplus keys are known only by their offsets, so they are fetched from the topic, up to these limits at a time.
const MAX_FETCHED_BYTES: usize = 2 << 20;
const MAX_FETCHED_KEYS: usize = 1 << 16;
const MAX_BATCH_KEYS: usize = 10_000;
/// Sorts after every record of any partition.
pub(super) const LAST_LOCATION: RecordLocation = RecordLocation { partition_index: u32::MAX, offset: 0 };

/// An index into the table's topics, and a partition.
pub type TopicPartition = (usize, i32);

/// A message to the event loop. Dropping its reply sender cancels the sweep.
pub enum SweepStep {
    /// Answered once every record so far is committed. From then on, the sequencer records the keys that it streams.
    Barrier(oneshot::Sender<()>),
    /// Answered once every record so far is committed. It limits a Kafka transaction to one batch of deletes.
    Commit(oneshot::Sender<()>),
    /// The reply is whether the keys were accepted. If not, they are offered again after another barrier.
    Delete { topic_partition: TopicPartition, keys: Vec<SurplusKey>, reply: oneshot::Sender<bool> },
}

/// Blocks until the reply arrives.
pub(super) fn send_step<T>(
    steps: &mpsc::Sender<SweepStep>,
    build_step: impl FnOnce(oneshot::Sender<T>) -> SweepStep,
) -> Result<T> {
    let (reply_sender, reply_receiver) = oneshot::channel();
    steps.blocking_send(build_step(reply_sender)).map_err(|_| build_cancelled_error())?;
    reply_receiver.blocking_recv().map_err(|_| build_cancelled_error())
}

pub(super) fn check_cancellation(steps: &mpsc::Sender<SweepStep>) -> Result<()> {
    if steps.is_closed() { Err(build_cancelled_error()) } else { Ok(()) }
}

/// For a sweep, which has no digests: an entry that is surplus unless a later record of its key follows it.
pub(super) fn build_sweep_entry(key: KeyHash, location: RecordLocation, is_surplus: bool) -> ComparisonEntry {
    ComparisonEntry::from_record(key, location, RecordState { digest: is_surplus.then_some(0), ..Default::default() })
}

/// Joins `records` with a table that has no rows. A surplus entry at [`LAST_LOCATION`] keeps its key in all partitions.
pub(super) fn list_surplus_records(
    records: SpillSorter<ComparisonEntry>,
    settings: &SpillSettings,
) -> Result<SortedEntries<RecordLocation>> {
    let (mut locations, mut kept_key) = (SpillSorter::new(settings, 8), None);
    join_entries(std::iter::empty(), records.into_sorted()?, &JoinRules::for_sweep(), |difference| {
        match difference.record {
            Some(LAST_LOCATION) => kept_key = Some(difference.key),
            Some(record) if kept_key != Some(difference.key.without_partition()) => locations.push_entry(record)?,
            _ => {}
        }
        Ok(ControlFlow::Continue(()))
    })?;
    locations.into_sorted()
}

/// `surplus` reflects each record of `topics` before `end_offsets`, which are by partition index.
pub(super) fn delete_keys(
    mut surplus: SortedEntries<RecordLocation>,
    (topics, end_offsets): (&[TopicRecord], &[i64]),
    scanner: &mut TopicScanner,
    settings: &SpillSettings,
    steps: &mpsc::Sender<SweepStep>,
) -> Result<()> {
    let partitions = list_partitions(topics);
    while let Some(location) = surplus.peek_entry() {
        let index = location.partition_index as usize;
        let mut deleter = PartitionDeleter { partition: partitions[index], scanner, settings, steps };
        deleter.delete_keys(&mut surplus, end_offsets[index])?;
    }
    Ok(())
}

struct PartitionDeleter<'a> {
    partition: TablePartition<'a>,
    scanner: &'a mut TopicScanner,
    settings: &'a SpillSettings,
    steps: &'a mpsc::Sender<SweepStep>,
}

impl PartitionDeleter<'_> {
    /// Takes the leading locations of `surplus` that are in this partition. They reflect each record before
    /// `end_offset`.
    fn delete_keys(&mut self, surplus: &mut SortedEntries<RecordLocation>, mut end_offset: i64) -> Result<()> {
        let mut deferred = self.run_round(surplus, end_offset)?;
        while !deferred.is_empty() {
            end_offset = self.visit_sent_keys(end_offset, |key, location| {
                deferred.push_entry(build_sweep_entry(key, location, false))
            })?;
            deferred = self.run_round(&mut list_surplus_records(deferred, self.settings)?, end_offset)?;
        }
        Ok(())
    }

    /// Returns the deferred keys.
    fn run_round(
        &mut self,
        surplus: &mut SortedEntries<RecordLocation>,
        mut next_offset: i64,
    ) -> Result<SpillSorter<ComparisonEntry>> {
        let mut deferred = SpillSorter::new(self.settings, 8).with_pruning(ComparisonEntry::is_superseded_by);
        let mut sent_keys = KeyFilter::new(self.settings.memory_bytes / 8);
        let (mut offsets, mut fetched_keys) = (VecDeque::new(), VecDeque::new());
        let (mut batch_size, mut is_barrier_valid) = (MAX_BATCH_KEYS, false);
        loop {
            if fetched_keys.is_empty() {
                fetched_keys = self.fetch_keys(surplus, &mut offsets)?;
            }
            if fetched_keys.is_empty() {
                return Ok(deferred);
            }
            if !is_barrier_valid {
                send_step(self.steps, SweepStep::Barrier)?;
                next_offset = self.visit_sent_keys(next_offset, |key, _| {
                    sent_keys.insert_key(key);
                    Ok(())
                })?;
            }
            let mut batch = Vec::new();
            while batch.len() < batch_size
                && let Some((offset, key)) = fetched_keys.pop_front()
            {
                let hash = self.partition.hash_record_key(&key, &self.scanner.decoders);
                if sent_keys.may_have_key(hash) {
                    deferred.push_entry(build_sweep_entry(hash, self.partition.locate_record(offset), true))?;
                } else {
                    batch.push((offset, key));
                }
            }
            let keys = batch.iter().map(|(_, key)| self.decode_key(key)).collect::<Result<_>>()?;
            if is_barrier_valid {
                send_step(self.steps, SweepStep::Commit)?;
            }
            let topic_partition = (self.partition.topic_index, self.partition.number);
            is_barrier_valid = send_step(self.steps, |reply| SweepStep::Delete { topic_partition, keys, reply })?;
            if is_barrier_valid {
                batch_size = MAX_BATCH_KEYS.min(batch_size * 2);
            } else {
                batch_size = batch_size.div_ceil(2);
                batch.into_iter().rev().for_each(|fetched_key| fetched_keys.push_front(fetched_key));
            }
        }
    }

    /// Visits the key of each row from `start_offset` on, and returns the offset to continue from. It skips deletes,
    /// most of which are this sweep's own.
    fn visit_sent_keys(
        &mut self,
        start_offset: i64,
        mut visit_key: impl FnMut(KeyHash, RecordLocation) -> Result<()>,
    ) -> Result<i64> {
        let (TopicScanner { reader, decoders }, partition) = (&mut *self.scanner, self.partition);
        partition.build_scan(&|_| check_cancellation(self.steps)).read_records(reader, start_offset, |record| {
            if let Some(key) = record.key
                && TopicValue::from_record(record, decoders)?.get_row_digest().is_some()
            {
                visit_key(partition.hash_record_key(key, decoders), partition.locate_record(record.offset))?;
            }
            Ok(true)
        })
    }

    /// Returns the next keys with their offsets, or none at the partition's end. `offsets` holds those that were taken
    /// from `surplus` and not yet fetched. A record that is gone has expired or has been superseded.
    fn fetch_keys(
        &mut self,
        surplus: &mut SortedEntries<RecordLocation>,
        offsets: &mut VecDeque<i64>,
    ) -> Result<VecDeque<(i64, Vec<u8>)>> {
        let (mut keys, mut byte_count) = (VecDeque::new(), 0);
        while keys.is_empty() {
            while offsets.len() < MAX_FETCHED_KEYS
                && surplus.peek_entry().is_some_and(|location| location.partition_index == self.partition.index)
            {
                offsets.extend(surplus.next_entry()?.map(|location| location.offset));
            }
            if offsets.is_empty() {
                break;
            }
            let check_cancellation = |_| check_cancellation(self.steps);
            self.partition.build_scan(&check_cancellation).read_records_at(
                &mut self.scanner.reader,
                offsets,
                |record| {
                    byte_count += record.key.map_or(0, <[u8]>::len);
                    keys.extend(record.key.map(|key| (record.offset, key.to_vec())));
                    Ok(byte_count < MAX_FETCHED_BYTES)
                },
            )?;
        }
        Ok(keys)
    }

    fn decode_key(&mut self, key: &[u8]) -> Result<SurplusKey> {
        let column_values = self.scanner.decoders.get_key_decoder(key)?.and_then(|decoder| decoder.decode_key(key));
        Ok(SurplusKey { bytes: key.to_vec(), column_values: column_values.unwrap_or_default() })
    }
}
