//! Runs the comparison of a keyed table: the scans of both sides, and the join.
//!
//! The topics lag behind the table, so a difference counts only if it remains once the stream has passed the table
//! scan's snapshots. If the first join finds no difference, only `always_waits_for_stream` makes it wait.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::OnceLock;
use std::time::Instant;

use tokio::runtime::Handle;

use super::allocator::limit_retained_memory;
use super::entry::ComparisonEntry;
use super::expected_rows::ExpectedRows;
use super::host::{ComparisonHost, LARGE_ENTRY_COUNT};
use super::join::{JoinCounts, JoinRules, KeyDifference, join_entries};
use super::key_filter::KeyFilter;
use super::progress::{ComparisonProgress, build_cancelled_error};
use super::record_scan::{ColumnCheck, RecordCollector, TopicScanner, list_partitions};
use super::scan_cursor::UnreadRange;
use super::sorter::{SortedEntries, SpillSorter};
use super::spill_file::SpillSettings;
use super::table_scan::{ScanOptions, ScanSnapshot, TableScanResult, TableScanner};
use super::topic_settings::CleanupSettings;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::kafka::{Cluster, TopicReader};
use crate::message::MaskSecrets;
use crate::model::comparison::{ComparisonRequest, LeafSelection};
use crate::model::definition::LeafTable;
use crate::model::table_record::{TableRecord, TopicRecord};
use crate::policy::build_mask_secrets;
use crate::registry::SchemaRegistry;
use crate::topic_scan::DecoderCache;

const PROGRESS_INTERVAL_ENTRIES: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
pub enum ComparisonMode {
    /// Trusts recent records, waits for invisible transactions, and fails for another writer's topic.
    Repair,
    /// Also checks recent records, and those of invisible transactions count as recent. It reports every absent key.
    Verify,
}

pub struct ComparisonSummary {
    pub counts: JoinCounts,
    /// A load or a sweep wrote to the topics during the comparison.
    pub has_repair_records: bool,
    /// The topics that record locations refer to.
    pub topics: Vec<TopicRecord>,
    /// By partition index, the offset up to which the records were compared.
    pub(super) end_offsets: Vec<i64>,
    pub(super) scanned_leaves: Vec<LeafTable>,
    pub(super) snapshot: Option<ScanSnapshot>,
}

/// Created on the async runtime, and used on a blocking thread. It keeps its connections until it is dropped.
pub struct TableComparer {
    pipeline_name: String,
    mask_secrets: MaskSecrets,
    cluster: Cluster,
    runtime: Handle,
    pub spill_settings: SpillSettings,
    pub table_scanner: TableScanner,
    pub topic_scanner: TopicScanner,
}

/// Both sides of a comparison, after one scan of each.
struct ScannedSides {
    rows: SpillSorter<ComparisonEntry>,
    table: TableScanResult,
    snapshot: Option<ScanSnapshot>,
    collector: RecordCollector,
    topics: TopicScanResult,
}

#[derive(Default)]
struct TopicScanResult {
    end_offsets: Vec<i64>,
    rescanned_partitions: BTreeSet<u32>,
}

impl TableComparer {
    pub fn new(
        pipeline_name: &str,
        config: &Config,
        table_scanner: TableScanner,
        cluster: Cluster,
        registry: SchemaRegistry,
    ) -> Self {
        limit_retained_memory();
        Self {
            pipeline_name: pipeline_name.into(),
            mask_secrets: build_mask_secrets(config),
            runtime: Handle::current(),
            spill_settings: SpillSettings::from_config(&config.load),
            table_scanner,
            topic_scanner: TopicScanner { reader: TopicReader::new(&cluster), decoders: DecoderCache::new(registry) },
            cluster,
        }
    }

    /// Also makes the topic scanner decode the records of this table.
    pub fn build_expected_rows(&mut self, record: &TableRecord) -> Result<ExpectedRows> {
        self.topic_scanner.select_table(record.build_decoders(&self.pipeline_name));
        ExpectedRows::new(&self.pipeline_name, &self.mask_secrets, record)
    }

    pub fn build_topic_settings(&self, topics: &[TopicRecord]) -> CleanupSettings {
        CleanupSettings::new(self.cluster.clone(), self.runtime.clone(), topics)
    }

    /// Visits each key that differs, in no particular order.
    pub fn compare_table(
        &mut self,
        request: &ComparisonRequest,
        mode: ComparisonMode,
        host: &mut impl ComparisonHost,
        progress: &ComparisonProgress,
        mut visit_difference: impl FnMut(KeyDifference) -> Result<()>,
    ) -> Result<ComparisonSummary> {
        let (start_time, is_repair) = (Instant::now(), mode == ComparisonMode::Repair);
        let mut settings = self.build_topic_settings(&request.record.topics);
        let ScannedSides { rows, table, snapshot, mut collector, topics } =
            self.scan_sides(request, is_repair, host, progress, &mut settings)?;
        let mut rules = JoinRules {
            trusts_recent_records: is_repair,
            rescanned_partitions: topics.rescanned_partitions,
            ..JoinRules::for_repair(request)
        };
        let mut summary = ComparisonSummary {
            counts: JoinCounts::default(),
            has_repair_records: false,
            topics: request.record.topics.clone(),
            end_offsets: topics.end_offsets,
            scanned_leaves: table.leaves,
            snapshot,
        };
        let (mut rows, mut records) = (rows.into_sorted()?, collector.entries.into_sorted()?);
        let must_wait = request.always_waits_for_stream && table.horizon.is_some();
        if !must_wait
            && let Some(counts) = join_sides(&mut rows, &mut records, &rules, progress, |_| Ok(ControlFlow::Break(())))?
        {
            return Ok(ComparisonSummary { counts, ..summary });
        }
        collector.entries = records.into_sorter();

        let (snapshot, insert_lsn) = match table.horizon {
            Some(horizon) => horizon,
            None => self.table_scanner.export_snapshot(&[], progress).map(|(_, new)| (new.snapshot, new.insert_lsn))?,
        };
        if is_repair {
            self.table_scanner.wait_for_flush(insert_lsn, progress)?;
        }
        summary.topics = host.wait_for_stream(&snapshot, insert_lsn)?;
        let (partitions, scanner) = (list_partitions(&summary.topics), &mut self.topic_scanner);
        summary.end_offsets.resize(partitions.len(), 0);
        for (partition, offset) in partitions.into_iter().zip(&mut summary.end_offsets) {
            let check_cancellation = |_| progress.set_topic_progress(1.0);
            *offset = collector.collect_records(scanner, (partition, *offset), false, &check_cancellation)?;
        }
        if is_repair {
            rules.counts_absent_keys = rules.counts_absent_keys && !settings.has_expiring_topic();
        } else if collector.has_recent_records {
            // The record that a row equals may be gone.
            rules.trusts_recent_records = settings.may_have_removed_recent_record(start_time.elapsed());
        }
        let (mut rows, mut records) = (rows.into_sorter().into_sorted()?, collector.entries.into_sorted()?);
        let visit_difference = |difference: KeyDifference| match host.is_key_unsent(difference.key)? {
            true => Ok(ControlFlow::Continue(())),
            false => visit_difference(difference).map(ControlFlow::Continue),
        };
        let counts = join_sides(&mut rows, &mut records, &rules, progress, visit_difference)?.unwrap_or_default();
        Ok(ComparisonSummary { counts, has_repair_records: collector.has_repair_records, ..summary })
    }

    fn scan_sides(
        &mut self,
        request: &ComparisonRequest,
        is_repair: bool,
        host: &mut impl ComparisonHost,
        progress: &ComparisonProgress,
        settings: &mut CleanupSettings,
    ) -> Result<ScannedSides> {
        let (record, is_whole_table) = (&request.record, request.scanned_leaves == LeafSelection::All);
        let mut expected_rows = self.build_expected_rows(record)?;
        let cutoff_offsets = self.topic_scanner.read_end_offsets(&record.topics)?;
        let invisible_xids = host.list_invisible_xids()?;
        let is_large = is_whole_table && cutoff_offsets.iter().sum::<i64>() as u64 > LARGE_ENTRY_COUNT;
        if is_large {
            host.reserve_memory()?;
        }
        let (required_xids, recent_xids) = if is_repair { (invisible_xids, vec![]) } else { (vec![], invisible_xids) };
        let mut collector = RecordCollector {
            entries: SpillSorter::new(&self.spill_settings, 2).with_pruning(ComparisonEntry::is_superseded_by),
            cutoff_offsets,
            recent_xids: recent_xids.into_iter().collect(),
            key_filter: None,
            pipeline_name: is_repair.then(|| self.pipeline_name.clone()),
            columns: ColumnCheck::new(&expected_rows),
            has_recent_records: false,
            has_repair_records: false,
        };
        // A partition that was created after the request can have records below the cutoff offsets.
        let definition = host.get_definition(None)?;
        // An unpublished update moves a row without an event, so only one snapshot shows every row.
        // So does an update that `skip_unchanged` drops, which it does only while no repair runs.
        let snapshot = (if is_repair { !definition.operations.update } else { definition.delivery.skips_unchanged })
            .then(|| self.table_scanner.export_snapshot(&required_xids, progress))
            .transpose()?
            .map(|(exporter, snapshot)| ScanSnapshot { exporter, name: snapshot.name, definition: definition.clone() });

        // The first error of either scan stops the other.
        let first_error = OnceLock::<Error>::new();
        let check_abort = || first_error.get().cloned().map_or(Ok(()), Err);
        let record_error = |error: Error| first_error.get_or_init(|| error).clone();
        let mut rows = SpillSorter::new(&self.spill_settings, 2);
        let mut scan_table = |mut key_filter: Option<&mut KeyFilter>| {
            let options = ScanOptions {
                required_xids: &required_xids,
                snapshot: snapshot.as_ref(),
                includes_new_leaves: is_whole_table && snapshot.is_none(),
                reserves_memory: !is_large,
                check_abort: &check_abort,
                ..ScanOptions::new(host, progress)
            };
            let ranges = UnreadRange::list_leaves(&definition, &request.scanned_leaves);
            self.table_scanner.scan_rows(ranges, options, |row, location| {
                let (_, key) = expected_rows.encode_key(row)?;
                if let Some(key_filter) = &mut key_filter {
                    key_filter.insert_key(key);
                }
                rows.push_entry(ComparisonEntry::from_row(key, expected_rows.compute_digest(row)?, location))
            })
        };
        let mut scan_topics = |collector: &mut RecordCollector| {
            let report_fraction = |fraction| check_abort().and_then(|()| progress.set_topic_progress(fraction));
            scan_partitions(&mut self.topic_scanner, collector, &record.topics, settings, &report_fraction)
        };

        let (table, topics) = if is_whole_table {
            std::thread::scope(|scope| {
                let topic_scan = scope.spawn(|| scan_topics(&mut collector).map_err(record_error));
                let table = scan_table(None).map_err(record_error);
                let topics = topic_scan.join().map_err(|_| build_cancelled_error())?;
                Ok::<_, Error>((table?, topics?))
            })?
        } else {
            // The topics can be far larger than these leaves, so only the records of their keys are kept.
            let key_filter = collector.key_filter.insert(KeyFilter::new(self.spill_settings.memory_bytes / 8));
            let table = scan_table(Some(key_filter))?;
            let topics = if table.row_count > 0 { scan_topics(&mut collector)? } else { TopicScanResult::default() };
            (table, topics)
        };
        Ok(ScannedSides { rows, table, snapshot, collector, topics })
    }
}

fn scan_partitions(
    scanner: &mut TopicScanner,
    collector: &mut RecordCollector,
    topics: &[TopicRecord],
    settings: &mut CleanupSettings,
    report_fraction: &dyn Fn(f64) -> Result<()>,
) -> Result<TopicScanResult> {
    let total_offset_count = collector.cutoff_offsets.iter().sum::<i64>().max(1) as f64;
    let (mut result, mut read_offset_count) = (TopicScanResult::default(), 0);
    for partition in list_partitions(topics) {
        let report_offset = |offset: i64| report_fraction((read_offset_count + offset) as f64 / total_offset_count);
        let start_time = Instant::now();
        let end_offset = collector.collect_records(scanner, (partition, 0), false, &report_offset)?;
        if settings.may_have_removed_tombstone(start_time.elapsed()) {
            collector.collect_records(scanner, (partition, 0), true, &|_| report_offset(end_offset))?;
            result.rescanned_partitions.insert(partition.index);
        }
        result.end_offsets.push(end_offset);
        read_offset_count += end_offset;
    }
    report_fraction(1.0)?;
    Ok(result)
}

/// [`join_entries`] with progress. Hashes are uniform, so a key's hash is the fraction of the keys that precede it.
fn join_sides(
    rows: &mut SortedEntries<ComparisonEntry>,
    records: &mut SortedEntries<ComparisonEntry>,
    rules: &JoinRules,
    progress: &ComparisonProgress,
    visit_difference: impl FnMut(KeyDifference) -> Result<ControlFlow<()>>,
) -> Result<Option<JoinCounts>> {
    let report_progress = |(index, entry): (usize, Result<ComparisonEntry>)| {
        if let (0, Ok(entry)) = (index % PROGRESS_INTERVAL_ENTRIES, &entry) {
            progress.set_join_progress(entry.get_key().pack_word(0) as f64 / u128::MAX as f64)?;
        }
        entry
    };
    let (rows, records) = (rows.enumerate().map(report_progress), records.enumerate().map(report_progress));
    join_entries(rows, records, rules, visit_difference)
}
