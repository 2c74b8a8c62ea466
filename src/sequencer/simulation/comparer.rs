//! The comparisons of differential repairs, in steps that interleave with all others. They share no code with the
//! production comparison, and read only committed records.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::catalog::parse_topic_name;
use super::driver::SimulationDriver;
use super::kafka::ProducedRecord;
use super::partitioning::get_row_partition;
use super::record::{ConsumerRow, SimulatedRecord, decode_key_values, parse_schema_id};
use super::server::{SimulatedRow, to_table_index};
use super::sweeper::SimulatedSweep;
use super::{Mutation, RarePath, SimulationResult, ensure};
use crate::model::comparison::{ComparisonRequest, LeafSelection, RowLocation};
use crate::model::definition::LeafTable;
use crate::model::lsn::Lsn;
use crate::model::table_record::{TableRecord, TopicRecord};
use crate::sequencer::ComparisonOutcome;

const MAX_CONCURRENT_COMPARISONS: usize = 2;
const CHUNK_TID_COUNT: u64 = 3;

/// The tenant, the partition if a column selects it, the key's schema id, and its values.
type SimulatedRowKey = (Option<u64>, Option<i32>, u32, Vec<u64>);

pub struct SimulatedComparison {
    table_id: usize,
    request: ComparisonRequest,
    /// The keys that the request's leaf has had at each step so far. `None` before the first step.
    live_keys: Option<BTreeSet<SimulatedRowKey>>,
    next_step: SimulatedComparisonStep,
    /// The next step waits until this many Kafka transactions are committed.
    required_commit_count: usize,
    /// For each topic, the number of records that preceded the comparison.
    cutoff_offsets: Vec<usize>,
    required_xids: Vec<u32>,
    scanned_leaves: Vec<LeafTable>,
    rows: BTreeMap<SimulatedRowKey, (RowLocation, ConsumerRow)>,
    differing_rows: Vec<RowLocation>,
    deletes: Option<SimulatedSweep>,
}

enum SimulatedComparisonStep {
    ReadCutoffOffsets,
    /// A simulated table has at most one leaf. `end_tid` is its end at the first chunk.
    ScanLeaf {
        leaf: LeafTable,
        start_tid: u64,
        end_tid: u64,
    },
    AwaitStream,
    ScanTopics(Vec<TopicRecord>),
    SendDifferences,
}

impl SimulatedComparison {
    fn build_key(&self, row: &SimulatedRow) -> SimulatedRowKey {
        let TableRecord { definition, key_schema, .. } = &self.request.record;
        let schema_id = key_schema.as_ref().expect("only a keyed table is compared").schema_id;
        let partition = definition.delivery.has_partition_columns().then(|| get_row_partition(row));
        (
            definition.tenant_index.map(|_| row.tenant),
            partition,
            schema_id,
            [row.id, row.tenant][..definition.key.len()].to_vec(),
        )
    }

    fn parse_record_key(&self, topic: &str, record: &SimulatedRecord) -> Option<SimulatedRowKey> {
        let partition = self.request.record.definition.delivery.has_partition_columns().then_some(record.partition);
        let key = record.key.as_deref()?;
        Some((parse_topic_name(topic).unwrap().1, partition, parse_schema_id(key), decode_key_values(key)))
    }
}

impl SimulationDriver {
    pub fn step_comparison(&mut self) -> SimulationResult {
        let index = self.rng.usize(..=self.session.comparisons.len());
        if index == self.session.comparisons.len() && index < MAX_CONCURRENT_COMPARISONS && self.start_comparison() {
            return Ok(());
        }
        let Some(index) = self.rng.choice(0..self.session.comparisons.len()) else { return Ok(()) };
        let mut comparison = self.session.comparisons.remove(index);
        if !self.sequencer.is_repair_active(comparison.table_id) {
            let result = self.sequencer.write_repair_deletes(comparison.table_id, (0, 0), &[], 0);
            ensure!(matches!(result, Ok(false)), "a cancelled repair accepted deletes");
            self.sequencer.abort_repair(comparison.table_id);
        } else if self.kafka.commit_count < comparison.required_commit_count
            || self.advance_comparison(&mut comparison)?
        {
            self.session.comparisons.push(comparison);
        } else {
            self.sequencer.finish_repair(comparison.table_id);
            self.store_required_checkpoint()?;
        }
        Ok(())
    }

    fn start_comparison(&mut self) -> bool {
        let Some((table_id, request)) = self.sequencer.start_next_repair(0, |_| true) else { return false };
        if request.scanned_leaves != LeafSelection::All {
            self.taken_paths.insert(RarePath::PartitionComparedAlone);
        }
        self.session.comparisons.push(SimulatedComparison {
            table_id,
            request,
            live_keys: None,
            next_step: SimulatedComparisonStep::ReadCutoffOffsets,
            required_commit_count: self.count_required_commits(Mutation::CutoffOffsetsBeforeCommit),
            cutoff_offsets: Vec::new(),
            required_xids: Vec::new(),
            scanned_leaves: Vec::new(),
            rows: BTreeMap::new(),
            differing_rows: Vec::new(),
            deletes: None,
        });
        true
    }

    /// Returns false when the repair has sent everything.
    fn advance_comparison(&mut self, comparison: &mut SimulatedComparison) -> SimulationResult<bool> {
        let table_id = comparison.table_id;
        self.update_live_keys(comparison);
        match &comparison.next_step {
            SimulatedComparisonStep::ReadCutoffOffsets => self.start_table_scan(comparison),
            &SimulatedComparisonStep::ScanLeaf { ref leaf, start_tid, end_tid } => {
                self.scan_chunk(comparison, leaf.clone(), start_tid..end_tid);
            }
            SimulatedComparisonStep::AwaitStream => {
                if let Some(topics) = self.sequencer.start_topic_scan(table_id) {
                    comparison.required_commit_count = self.count_required_commits(Mutation::TopicScanBeforeCommit);
                    comparison.next_step = SimulatedComparisonStep::ScanTopics(topics);
                }
            }
            SimulatedComparisonStep::ScanTopics(topics) => self.find_differences(comparison, topics.clone()),
            SimulatedComparisonStep::SendDifferences if !comparison.differing_rows.is_empty() => {
                let row_count = self.rng.usize(1..=comparison.differing_rows.len());
                self.sequencer.supply_differing_rows(table_id, comparison.differing_rows.drain(..row_count).collect());
            }
            SimulatedComparisonStep::SendDifferences if self.sequencer.has_unsent_rows(table_id) => {}
            SimulatedComparisonStep::SendDifferences => {
                let Some(deletes) = comparison.deletes.as_mut().filter(|deletes| !deletes.is_complete()) else {
                    return Ok(false);
                };
                let record_count = self.kafka.open_transaction.records.len();
                self.advance_sweep(deletes)?;
                self.check_deleted_keys(comparison, record_count)?;
            }
        }
        Ok(true)
    }

    fn start_table_scan(&mut self, comparison: &mut SimulatedComparison) {
        let topics = comparison.request.record.topics.iter();
        comparison.cutoff_offsets = topics.map(|topic| self.kafka.topics[&topic.name].log.len()).collect();
        comparison.required_xids = self.sequencer.start_table_scan(comparison.table_id);
        let definition = self.sequencer.get_repair_definition(comparison.table_id).expect("no read has failed");
        match definition.leaves.iter().find(|leaf| comparison.request.scanned_leaves.has_leaf(leaf.oid)).cloned() {
            Some(leaf) => {
                comparison.next_step = SimulatedComparisonStep::ScanLeaf { leaf, start_tid: 0, end_tid: u64::MAX }
            }
            None => self.finish_table_scan(comparison),
        }
    }

    fn scan_chunk(&mut self, comparison: &mut SimulatedComparison, leaf: LeafTable, tids: Range<u64>) {
        let Some(definition) = self.sequencer.get_repair_definition(comparison.table_id) else { return };
        let table_index = to_table_index(definition.oid);
        let (table, snapshot) = (&self.server.tables[table_index], self.server.take_snapshot());
        if !definition.has_leaf(&leaf) {
            self.taken_paths.insert(RarePath::LeafChangedDuringComparison);
            comparison.scanned_leaves.extend(self.has_mutation(Mutation::AbandonedLeafCountsAsScanned).then_some(leaf));
            return self.finish_table_scan(comparison);
        }
        let is_same_file = table.filenode == leaf.filenode || self.has_mutation(Mutation::ComparisonIgnoresFilenode);
        if !self.can_read_table(&definition) || !is_same_file {
            return self.sequencer.postpone_repair(comparison.table_id);
        }
        if !self.are_xids_visible(&comparison.required_xids)
            && !self.has_mutation(Mutation::ComparisonIgnoresInvisibleXids)
        {
            return;
        }
        let (next_tid, end_tid) = (tids.start + CHUNK_TID_COUNT, tids.end.min(self.server.get_end_tid(table_index)));
        for (tid, row) in self.server.list_published_rows(table_index, &snapshot) {
            if (tids.start..next_tid).contains(&(tid as u64)) {
                let key = comparison.build_key(&row);
                let location = RowLocation { leaf_oid: leaf.oid, tid: tid as u64 };
                comparison.rows.insert(key, (location, ConsumerRow::from_table_row(row, &table.schema)));
            }
        }
        if next_tid < end_tid {
            comparison.next_step = SimulatedComparisonStep::ScanLeaf { leaf, start_tid: next_tid, end_tid };
        } else {
            comparison.scanned_leaves.push(leaf);
            self.finish_table_scan(comparison);
        }
    }

    fn finish_table_scan(&mut self, comparison: &mut SimulatedComparison) {
        let insert_lsn = if self.has_mutation(Mutation::TopicScanAheadOfStream) { 0 } else { self.server.insert_lsn };
        let snapshot = self.server.take_snapshot().to_snapshot();
        self.sequencer.finish_table_scan(comparison.table_id, &snapshot, Lsn(insert_lsn));
        comparison.next_step = SimulatedComparisonStep::AwaitStream;
    }

    /// Uses only each key's latest record, so compaction cannot change the result.
    fn find_differences(&mut self, comparison: &mut SimulatedComparison, topics: Vec<TopicRecord>) {
        let mut latest_records: BTreeMap<SimulatedRowKey, (usize, &SimulatedRecord, bool)> = BTreeMap::new();
        for (topic_index, topic) in topics.iter().enumerate() {
            let cutoff_offset = comparison.cutoff_offsets.get(topic_index).copied().unwrap_or(0);
            for (offset, (record, _)) in self.kafka.topics[&topic.name].log.iter().enumerate() {
                let Some(key) = comparison.parse_record_key(&topic.name, record) else { continue };
                let is_recent = offset >= cutoff_offset && !self.has_mutation(Mutation::RecentRecordsCompared);
                latest_records.insert(key, (topic_index, record, is_recent));
            }
        }
        let request = &comparison.request;
        for (key, (location, row)) in &comparison.rows {
            let differs = match latest_records.remove(key) {
                Some((_, record, true)) => record.has_missing_value(),
                Some((topic_index, record @ SimulatedRecord { after: Some(after), .. }, false)) => {
                    let topic = &self.kafka.topics[&topics[topic_index].name];
                    let is_outranked = topic.is_outranked(record.key.as_deref().unwrap(), record.partition)
                        && !self.has_mutation(Mutation::OutrankedRowsIgnored);
                    after != row || is_outranked || self.has_mutation(Mutation::EqualRowsSent)
                }
                _ => request.counts_absent_keys || request.backfilled_leaves.has_leaf(location.leaf_oid),
            };
            comparison.differing_rows.extend(differs.then_some(*location));
        }
        comparison.differing_rows.sort();
        let finds_surplus = request.finds_surplus && request.scanned_leaves == LeafSelection::All;
        latest_records.retain(|_, (_, record, is_recent)| finds_surplus && record.after.is_some() && !*is_recent);
        let outcome = ComparisonOutcome {
            scanned_leaves: comparison.scanned_leaves.clone(),
            snapshot: None,
            compared_row_count: comparison.rows.len() as u64,
            differing_row_count: comparison.differing_rows.len() as u64,
            surplus_key_count: latest_records.len() as u64,
            has_ignored_absent_keys: false,
        };
        if self.sequencer.supply_comparison_outcome(comparison.table_id, outcome, 0) {
            let surplus = latest_records.into_values();
            let keys = surplus.map(|(index, record, _)| ((index, record.partition), record.key.clone().unwrap()));
            let offsets = topics.iter().map(|topic| self.kafka.topics[&topic.name].log.len()).collect();
            comparison.deletes = Some(SimulatedSweep::for_repair(comparison.table_id, topics, keys.collect(), offsets));
        }
        comparison.next_step = SimulatedComparisonStep::SendDifferences;
    }

    fn update_live_keys(&self, comparison: &mut SimulatedComparison) {
        let definition = &comparison.request.record.definition;
        let table_index = to_table_index(definition.oid);
        let has_same_leaf = self.server.tables[table_index].leaf_oid == definition.leaves.first().map(|leaf| leaf.oid);
        let rows = self.server.list_published_rows(table_index, &self.server.take_snapshot());
        let keys = rows.iter().filter(|_| has_same_leaf).map(|(_, row)| comparison.build_key(row));
        let is_live =
            |key: &SimulatedRowKey| comparison.live_keys.as_ref().is_none_or(|live_keys| live_keys.contains(key));
        comparison.live_keys = Some(keys.filter(is_live).collect());
    }

    /// No record from index `first_index` on may delete a key that the table has had throughout the comparison.
    fn check_deleted_keys(&self, comparison: &SimulatedComparison, first_index: usize) -> SimulationResult {
        for produced in &self.kafka.open_transaction.records[first_index..] {
            let ProducedRecord::Table { topic, record, .. } = produced else { continue };
            let key = comparison.parse_record_key(topic, record).unwrap();
            let is_live = comparison.live_keys.as_ref().is_some_and(|live_keys| live_keys.contains(&key));
            ensure!(!is_live, "a repair deleted a live row: {record:?}");
        }
        Ok(())
    }
}
