//! The differences that a repair must correct, in the order in which it can read their rows and keys.

use tokio::sync::mpsc;

use super::comparer::{ComparisonMode, TableComparer};
use super::host::ComparisonHost;
use super::key_deleter::{SweepStep, delete_keys};
use super::progress::ComparisonProgress;
use super::sorter::{SortedEntries, SpillSorter};
use super::table_scan::ScanSnapshot;
use crate::error::Result;
use crate::model::comparison::{ComparisonRequest, RecordLocation, RowLocation};
use crate::model::definition::LeafTable;
use crate::model::table_record::TopicRecord;

pub struct RepairSet {
    pub rows: SortedEntries<RowLocation>,
    pub row_count: u64,
    pub surplus: SurplusRecords,
    pub surplus_count: u64,
    /// The number of rows whose keys are absent from the topics, and that are not in `rows`.
    pub ignored_absent_count: u64,
    /// The leaves that were read to their end, as they were then. The rows of any other are unknown, so its TIDs are
    /// invalid and its keys may be in `surplus`.
    pub scanned_leaves: Vec<LeafTable>,
    /// If updates are not published: the exported snapshot in which the table was read.
    pub snapshot: Option<ScanSnapshot>,
}

/// The latest record of each surplus key.
pub struct SurplusRecords {
    locations: SortedEntries<RecordLocation>,
    topics: Vec<TopicRecord>,
    end_offsets: Vec<i64>,
}

impl TableComparer {
    /// Every record that was not streamed under the request's definition must be committed before this call.
    pub fn find_repairs(
        &mut self,
        request: &ComparisonRequest,
        host: &mut impl ComparisonHost,
        progress: &ComparisonProgress,
    ) -> Result<RepairSet> {
        let (mut rows, mut row_count) = (SpillSorter::new(&self.spill_settings, 8), 0);
        let (mut surplus, mut surplus_count) = (SpillSorter::new(&self.spill_settings, 8), 0);
        let summary = self.compare_table(request, ComparisonMode::Repair, host, progress, |difference| {
            if let Some(row) = difference.row {
                row_count += 1;
                return rows.push_entry(row);
            }
            surplus_count += 1;
            difference.record.map_or(Ok(()), |record| surplus.push_entry(record))
        })?;
        let (topics, end_offsets) = (summary.topics, summary.end_offsets);
        Ok(RepairSet {
            rows: rows.into_sorted()?,
            row_count,
            surplus: SurplusRecords { locations: surplus.into_sorted()?, topics, end_offsets },
            surplus_count,
            ignored_absent_count: summary.counts.ignored_absent_count,
            scanned_leaves: summary.scanned_leaves,
            snapshot: summary.snapshot,
        })
    }

    /// Offers the surplus keys to the sequencer, except those that were sent again since the comparison.
    pub fn delete_surplus_keys(&mut self, surplus: SurplusRecords, steps: &mpsc::Sender<SweepStep>) -> Result<()> {
        let SurplusRecords { locations, topics, end_offsets } = surplus;
        delete_keys(locations, (&topics, &end_offsets), &mut self.topic_scanner, &self.spill_settings, steps)
    }
}
