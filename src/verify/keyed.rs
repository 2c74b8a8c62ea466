//! Compares a table that has a key, and reads the first keys that differ, of which a comparison has only locations.

use std::collections::{BTreeMap, VecDeque};

use super::comparison::{MAX_LISTED_KEYS, RowDifferences, TableComparison};
use super::context::{VerifyHost, build_repair_error};
use crate::compare::join::KeyDifference;
use crate::compare::{
    ComparisonMode, ComparisonProgress, ScanOptions, TableComparer, TopicScanner, UnreadRange, list_partitions,
};
use crate::error::Result;
use crate::message::Datum;
use crate::model::comparison::{ComparisonRequest, LeafSelection};
use crate::model::table_record::TopicRecord;
use crate::topic_scan::DecoderCache;

pub fn compare_rows(
    comparer: &mut TableComparer,
    host: &mut VerifyHost,
    comparison: &mut TableComparison,
    progress: &ComparisonProgress,
) -> Result<()> {
    let request = ComparisonRequest {
        record: host.record.clone(),
        scanned_leaves: LeafSelection::All,
        counts_absent_keys: true,
        backfilled_leaves: LeafSelection::All,
        finds_surplus: true,
        always_waits_for_stream: false,
    };
    let mut listed = Vec::new();
    let summary = comparer.compare_table(&request, ComparisonMode::Verify, host, progress, |difference| {
        let differences = select_differences(comparison, &difference);
        differences.count += 1;
        listed.extend((differences.count <= MAX_LISTED_KEYS).then_some(difference));
        Ok(())
    })?;
    comparison.row_count = summary.counts.row_count;
    if listed.is_empty() {
        return Ok(());
    } else if summary.has_repair_records {
        return Err(build_repair_error());
    }
    read_record_keys(&mut comparer.topic_scanner, &summary.topics, &listed, comparison)?;
    read_missing_keys(comparer, host, &listed, comparison)
}

fn select_differences<'a>(comparison: &'a mut TableComparison, difference: &KeyDifference) -> &'a mut RowDifferences {
    match (difference.row, difference.record) {
        (_, None) => &mut comparison.missing,
        (None, Some(_)) => &mut comparison.surplus,
        (Some(_), Some(_)) => &mut comparison.altered,
    }
}

fn read_record_keys(
    TopicScanner { reader, decoders }: &mut TopicScanner,
    topics: &[TopicRecord],
    listed: &[KeyDifference],
    comparison: &mut TableComparison,
) -> Result<()> {
    let mut by_partition = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (location, difference) in listed.iter().filter_map(|difference| Some((difference.record?, difference))) {
        by_partition.entry(location.partition_index).or_default().insert(location.offset, difference);
    }
    let partitions = list_partitions(topics);
    for (partition_index, by_offset) in by_partition {
        let mut offsets: VecDeque<_> = by_offset.keys().copied().collect();
        partitions[partition_index as usize].build_scan(&|_| Ok(())).read_records_at(
            reader,
            &mut offsets,
            |record| {
                let key = decode_key(record.key.unwrap_or_default(), decoders)?;
                select_differences(comparison, by_offset[&record.offset]).keys.push(key);
                Ok(true)
            },
        )?;
    }
    Ok(())
}

/// A row that was updated or deleted since the comparison is not listed.
fn read_missing_keys(
    comparer: &mut TableComparer,
    host: &mut VerifyHost,
    listed: &[KeyDifference],
    comparison: &mut TableComparison,
) -> Result<()> {
    let missing = listed.iter().filter(|difference| difference.record.is_none());
    let hashes: BTreeMap<_, _> = missing.filter_map(|difference| Some((difference.row?, difference.key))).collect();
    let (mut expected_rows, progress) = (comparer.build_expected_rows(host.record)?, ComparisonProgress::default());
    let ranges = hashes.keys().copied().map(UnreadRange::from_row).collect();
    comparer.table_scanner.scan_rows(ranges, ScanOptions::new(host, &progress), |row, location| {
        let (key, hash) = expected_rows.encode_key(row)?;
        if hashes.get(&location) == Some(&hash) {
            comparison.missing.keys.push(decode_key(key, &mut comparer.topic_scanner.decoders)?);
        }
        Ok(())
    })?;
    Ok(())
}

fn decode_key(key: &[u8], decoders: &mut DecoderCache) -> Result<Datum<'static>> {
    let describe_foreign_key =
        |_| Datum::Text(format!("a key of {} bytes that pgsluice did not write", key.len()).into());
    Ok(decoders
        .get_key_decoder(key)?
        .and_then(|decoder| decoder.decode_datum(key))
        .map_or_else(describe_foreign_key, Datum::into_owned))
}
