//! The sweep after a TRUNCATE or a full load: a comparison with an empty table, in which every record from the cutoff
//! position on is correct.

use tokio::sync::mpsc;

use super::entry::ComparisonEntry;
use super::key_deleter::{
    LAST_LOCATION, SweepStep, build_sweep_entry, check_cancellation, delete_keys, list_surplus_records, send_step,
};
use super::key_hash::hash_key;
use super::record_scan::{TablePartition, TopicScanner, list_partitions};
use super::sorter::SpillSorter;
use super::spill_file::SpillSettings;
use super::topic_value::TopicValue;
use crate::error::Result;
use crate::model::topic_read::SweepRequest;
use crate::topic_scan::owner::WriterCheck;

/// Returns, by topic, each partition with its cutoff offset: the first whose position is not below the cutoff position.
/// For a purge, it returns only once the deletes are committed.
pub fn sweep_topics(
    request: &SweepRequest,
    scanner: &mut TopicScanner,
    settings: &SpillSettings,
    steps: &mpsc::Sender<SweepStep>,
) -> Result<Vec<Vec<(i32, i64)>>> {
    send_step(steps, SweepStep::Barrier)?;
    let mut entries = SpillSorter::new(settings, 2).with_pruning(ComparisonEntry::is_superseded_by);
    let (mut cutoff_offsets, mut end_offsets) = (vec![Vec::new(); request.topics.len()], Vec::new());
    for partition in list_partitions(&request.topics) {
        let (cutoff_offset, end_offset) = scan_partition(request, scanner, partition, &mut entries, steps)?;
        cutoff_offsets[partition.topic_index].push((partition.number, cutoff_offset));
        end_offsets.push(end_offset);
    }
    delete_keys(list_surplus_records(entries, settings)?, (&request.topics, &end_offsets), scanner, settings, steps)?;
    if request.is_purge {
        send_step(steps, SweepStep::Commit)?;
    }
    Ok(cutoff_offsets)
}

/// Returns the cutoff offset, and the offset at which the scan ended.
fn scan_partition(
    request: &SweepRequest,
    TopicScanner { reader, decoders }: &mut TopicScanner,
    partition: TablePartition,
    entries: &mut SpillSorter<ComparisonEntry>,
    steps: &mpsc::Sender<SweepStep>,
) -> Result<(i64, i64)> {
    let (mut cutoff_offset, mut has_old_rows, mut writer_check) = (None, false, WriterCheck::new(&request.pipeline));
    let end_offset = partition.build_scan(&|_| check_cancellation(steps)).read_records(reader, 0, |record| {
        let value = record.value.filter(|_| !partition.topic.is_before_takeover(record.partition, record.offset));
        if let (None, Some(value)) = (cutoff_offset, value.map(|value| (value, record.headers))) {
            let decoded =
                decoders.get_decoder(value)?.and_then(|decoder| Ok((decoder, decoder.decode_position(value)?)));
            writer_check.check_value(record, decoded.as_ref().ok().map(|(decoder, _)| &***decoder))?;
            // Positions increase within a partition. An undecodable record counts as below the cutoff.
            if decoded.is_ok_and(|(_, position)| position >= request.cutoff_position) {
                cutoff_offset = Some(record.offset);
            }
        }
        if let Some(key) = record.key {
            let hash = partition.hash_record_key(key, decoders);
            let location = if cutoff_offset.is_some() { LAST_LOCATION } else { partition.locate_record(record.offset) };
            let is_surplus = record.value.is_some()
                && cutoff_offset.is_none()
                && (!request.omits_tombstones || TopicValue::from_record(record, decoders)?.get_row_digest().is_some());
            has_old_rows |= is_surplus;
            // A purge removes the old record of a key that has moved to another partition, so that needs no delete.
            entries.push_entry(match (request.is_purge, decoders.has_partition_columns()) {
                (true, false) => build_sweep_entry(hash_key(partition.namespace, key), location, is_surplus),
                (true, true) if cutoff_offset.is_some() => build_sweep_entry(hash.without_partition(), location, true),
                _ => build_sweep_entry(hash, location, is_surplus),
            })?;
        }
        Ok(cutoff_offset.is_none() || has_old_rows || request.is_purge)
    })?;
    Ok((cutoff_offset.unwrap_or(end_offset), end_offset))
}
