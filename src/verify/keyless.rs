//! Compares a table without a key, as a multiset and in one snapshot.
//!
//! For each topic and row digest it computes a balance: the topic's count of such rows minus the table's. Only the
//! events of transactions that are visible in the snapshot count.

use super::comparison::TableComparison;
use super::context::{VerifyHost, build_repair_error};
use crate::client::clock::get_unix_micros;
use crate::compare::{
    ComparisonHost, ComparisonProgress, KeyHash, ScanOptions, ScanSnapshot, SortedEntries, SpillEntry, SpillSorter,
    TableComparer, TopicScanner, TopicValue, UnreadRange, hash_key, list_partitions,
};
use crate::error::Result;
use crate::message::Op;
use crate::model::comparison::LeafSelection;

/// Transaction ids wrap around, so an older commit counts as visible whatever its id.
const MAX_XID_AGE_MS: i64 = 60 * 60 * 1000;
/// The partition index of a table's row, which therefore sorts after the events of its digest.
const TABLE_INDEX: u32 = u32::MAX;

/// A row of the table, or one that an event adds to its topic or removes from it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct BalanceEntry {
    row: KeyHash,
    partition_index: u32,
    offset: i64,
    is_added: bool,
}

impl SpillEntry for BalanceEntry {
    const WORD_COUNT: usize = 2;

    fn to_words(self) -> [u128; 2] {
        [self.row.pack_word(self.partition_index), (self.offset as u128) << 1 | u128::from(self.is_added)]
    }

    fn from_words([key_word, value_word]: [u128; 2]) -> Self {
        let (row, partition_index) = KeyHash::unpack_word(key_word);
        Self { row, partition_index, offset: (value_word >> 1) as i64, is_added: value_word & 1 == 1 }
    }
}

pub fn compare_rows(
    comparer: &mut TableComparer,
    host: &mut VerifyHost,
    comparison: &mut TableComparison,
    progress: &ComparisonProgress,
) -> Result<()> {
    let (record, mut entries) = (host.record, SpillSorter::new(&comparer.spill_settings, 1));
    let mut expected_rows = comparer.build_expected_rows(record)?;
    let offsets_before_snapshot = comparer.topic_scanner.read_end_offsets(&record.topics)?;
    let (exporter, export) =
        host.can_wait().then(|| comparer.table_scanner.export_snapshot(&[], progress)).transpose()?.unzip();
    let min_recent_commit_ms = get_unix_micros() / 1000 - MAX_XID_AGE_MS;

    let snapshot = exporter.zip(export.as_ref()).map(|(exporter, export)| ScanSnapshot {
        exporter,
        name: export.name.clone(),
        definition: record.definition.clone(),
    });
    let options =
        ScanOptions { snapshot: snapshot.as_ref(), reserves_memory: true, ..ScanOptions::new(host, progress) };
    let ranges = UnreadRange::list_leaves(&record.definition, &LeafSelection::All);
    let table = comparer.table_scanner.scan_rows(ranges, options, |row, _| {
        let row = hash_key(expected_rows.find_namespace(row), &expected_rows.compute_digest(row)?.to_le_bytes());
        entries.push_entry(BalanceEntry { row, partition_index: TABLE_INDEX, offset: 0, is_added: false })
    })?;
    drop(snapshot);
    comparison.row_count = table.row_count;

    let topics = match &export {
        Some(export) => host.wait_for_stream(&export.snapshot, export.insert_lsn)?,
        None => record.topics.clone(),
    };
    let TopicScanner { reader, decoders } = &mut comparer.topic_scanner;
    let (partitions, mut truncate_offsets) = (list_partitions(&topics), Vec::new());
    for partition in &partitions {
        let first_new_offset = offsets_before_snapshot.get(partition.index as usize).copied().unwrap_or(0);
        let report_offset = |offset| {
            let fraction = (offset as f64 / first_new_offset as f64).min(1.0);
            progress.set_topic_progress((f64::from(partition.index) + fraction) / partitions.len() as f64)
        };
        let mut truncate_offset = -1;
        partition.build_scan(&report_offset).read_records(reader, 0, |topic_record| {
            let (value, offset) = (TopicValue::from_record(topic_record, decoders)?, topic_record.offset);
            if offset >= first_new_offset && value.is_from_repair() {
                return Err(build_repair_error());
            }
            let mut removed_digest = None;
            if let TopicValue::Event(event) = &value {
                if event.commit_ms > min_recent_commit_ms
                    && event.xid.zip(export.as_ref()).is_some_and(|(xid, export)| !export.snapshot.is_visible(xid))
                {
                    return Ok(true);
                }
                truncate_offset = if event.op == Op::Truncate { offset } else { truncate_offset };
                removed_digest = event.before_digest;
            }
            for (digest, is_added) in [(removed_digest, false), (value.get_row_digest(), true)] {
                let Some(digest) = digest else { continue };
                let row = hash_key(partition.namespace, &digest.to_le_bytes());
                entries.push_entry(BalanceEntry { row, partition_index: partition.index, offset, is_added })?;
            }
            Ok(true)
        })?;
        truncate_offsets.push(truncate_offset);
    }
    count_differences(entries.into_sorted()?, &truncate_offsets, comparison)
}

/// `truncate_offsets` has each partition's last truncate event.
fn count_differences(
    mut entries: SortedEntries<BalanceEntry>,
    truncate_offsets: &[i64],
    comparison: &mut TableComparison,
) -> Result<()> {
    let mut balance = 0i64;
    while let Some(entry) = entries.next_entry()? {
        balance = match truncate_offsets.get(entry.partition_index as usize) {
            None => balance - 1,
            Some(&truncate_offset) if entry.offset < truncate_offset => balance,
            Some(_) if entry.is_added => balance + 1,
            // The old row is absent if it was never loaded.
            Some(_) => (balance - 1).max(0),
        };
        if entries.peek_entry().is_none_or(|next| next.row != entry.row) {
            let differences = if balance < 0 { &mut comparison.missing } else { &mut comparison.surplus };
            differences.count += std::mem::take(&mut balance).unsigned_abs();
        }
    }
    Ok(())
}
