//! Idempotent delivery: state that is written ahead, and crashes after which each partition keeps its own prefix of the
//! records past the checkpoint. A restart may also change the mode, in either direction.

use std::collections::{BTreeMap, BTreeSet};

use super::catalog::{PIPELINE_NAME, parse_topic_name};
use super::driver::{SimulationDriver, SimulationStep};
use super::kafka::ProducedRecord;
use super::partition_logs::{LogEntry, LogEntryKind, SimulatedPartition};
use super::{Mutation, RarePath, SimulationResult, ensure};
use crate::message::get_outbox_topic;
use crate::model::batch::BatchRecord;
use crate::model::checkpoint::Checkpoint;
use crate::model::delivery_mode::Epoch;
use crate::model::pipeline_state::{PipelineState, StateRecord};
use crate::model::record_stamp::{RecordStamp, StampKind};
use crate::model::tail::{ScannedTail, TailBounds};
use crate::state::v1::serialize_record;

/// A run whose seed has this bit starts in idempotent mode.
pub const IDEMPOTENT_SEED_BIT: u64 = 1 << 40;

pub const IDEMPOTENT_STEPS: [(u32, SimulationStep); 3] =
    [(3, SimulationDriver::restart_pipeline), (6, crash_with_a_tail), (1, stop_and_restart)];

/// A crash without records past the checkpoint tests little, and one during a replay is otherwise rare.
pub fn crash_with_a_tail(driver: &mut SimulationDriver) -> SimulationResult {
    let has_tail = driver.kafka.open_transaction.records.len() >= 6 || driver.sequencer.is_replaying_tails();
    if has_tail { driver.restart_pipeline() } else { Ok(()) }
}

fn stop_and_restart(driver: &mut SimulationDriver) -> SimulationResult {
    let is_replaying_tails = driver.sequencer.is_replaying_tails();
    driver.sequencer.prepare_final_checkpoint();
    driver.commit_all_records()?;
    let has_bounds = driver.kafka.read_state().checkpoint.is_some_and(|checkpoint| checkpoint.tail_bounds.is_some());
    ensure!(has_bounds == is_replaying_tails, "the final checkpoint has tail bounds: {has_bounds}");
    driver.restart_pipeline()
}

/// The delivery of a run that started in idempotent mode.
#[derive(Default)]
pub struct SimulatedDelivery {
    /// That of the session. None if it is transactional.
    pub epoch: Option<Epoch>,
    session_count: Epoch,
    /// As in the state topic.
    reserved_position: i64,
}

impl SimulatedDelivery {
    pub fn for_seed(seed: u64) -> Option<Self> {
        (seed & IDEMPOTENT_SEED_BIT != 0).then(|| Self { epoch: Some(0), ..Self::default() })
    }
}

fn list_recorded_topics(state: &PipelineState) -> Vec<String> {
    let table_topics = state.tables.values().flat_map(|record| &record.topics).map(|topic| topic.name.clone());
    table_topics.chain([get_outbox_topic(PIPELINE_NAME)]).collect()
}

impl SimulationDriver {
    pub fn get_epoch(&self) -> Option<Epoch> {
        self.delivery.as_ref()?.epoch
    }

    /// Call it before the batch is produced.
    pub fn store_write_ahead_records(&mut self) -> SimulationResult {
        let mut records =
            if self.get_epoch().is_some() { self.sequencer.take_write_ahead_records() } else { Vec::new() };
        if records.is_empty() {
            return Ok(());
        }
        if self.has_mutation(Mutation::ExtendedTablesNotWrittenAhead) {
            records.retain(|record| matches!(record, StateRecord::Checkpoint(_)));
        } else if self.has_mutation(Mutation::PositionsNotReserved) {
            records.retain(|record| !matches!(record, StateRecord::Checkpoint(_)));
        }
        (0..self.kafka.in_flight.len()).try_for_each(|_| self.commit_transaction())?;
        let serialized = records.iter().flat_map(serialize_record);
        self.kafka.append_records(serialized.map(|(key, json)| ProducedRecord::State(key.into(), json)))?;
        self.read_reserved_position();
        Ok(())
    }

    fn read_reserved_position(&mut self) {
        let bounds = self.kafka.read_state().checkpoint.and_then(|checkpoint| checkpoint.tail_bounds);
        let reserved_position = bounds.map_or(0, |bounds| bounds.reserved_position);
        self.delivery.iter_mut().for_each(|delivery| delivery.reserved_position = reserved_position);
    }

    /// Call it after a poll result is applied, and after a repair has ended.
    pub fn store_required_checkpoint(&mut self) -> SimulationResult {
        let is_required = self.get_epoch().is_some() && self.sequencer.needs_checkpoint_before_rows();
        if is_required { self.commit_all_records() } else { Ok(()) }
    }

    /// Adds the key and the headers of `record` to the open transaction. `position` is that in its value.
    pub fn produce_log_entry(
        &mut self,
        topic: &str,
        record: BatchRecord,
        kind: LogEntryKind,
        position: Option<i64>,
    ) -> SimulationResult {
        let stamp = RecordStamp::from_headers(record.headers);
        let Some(delivery) = &self.delivery else {
            ensure!(record.headers.is_empty(), "a transactional record has a header");
            return Ok(());
        };
        if let Some(epoch) = delivery.epoch {
            let is_stamped = stamp.is_some_and(|stamp| {
                stamp.epoch == epoch && position.is_none_or(|position| position == stamp.position)
            });
            ensure!(is_stamped, "the record at position {position:?} has the stamp {stamp:?}");
            ensure!(position < Some(delivery.reserved_position), "position {position:?} is not reserved");
        }
        let (key, headers) = (record.key.map(Vec::from), record.headers.as_packed().into());
        let entry = LogEntry { kind, key, headers, position };
        self.kafka.open_transaction.records.push(ProducedRecord::LogEntry((topic.into(), record.partition), entry));
        Ok(())
    }

    /// Appends a prefix of each partition's records that no checkpoint covers. Occasionally a broker has rejected one
    /// of them, or the log is compacted before the next session reads it.
    pub fn keep_uncommitted_prefixes(&mut self) -> SimulationResult {
        if self.get_epoch().is_none() {
            return Ok(());
        }
        let open_transaction = std::mem::take(&mut self.kafka.open_transaction);
        let transactions = self.kafka.in_flight.drain(..).chain([open_transaction]);
        let records = Vec::from_iter(transactions.flat_map(|transaction| transaction.records));
        let mut kept_counts: BTreeMap<SimulatedPartition, usize> = BTreeMap::new();
        for record in &records {
            if let ProducedRecord::LogEntry(partition, _) = record {
                *kept_counts.entry(partition.clone()).or_default() += 1;
            }
        }
        for count in kept_counts.values_mut() {
            *count = [0, *count, self.rng.usize(..=*count), self.rng.usize(..=*count)][self.rng.usize(..4)];
        }
        let is_damaged = self.rng.u8(..8) == 0;
        let (mut kept_records, mut is_value_kept) = (Vec::new(), false);
        for record in records {
            let is_kept = match &record {
                ProducedRecord::State(..) => false,
                ProducedRecord::LogEntry(partition, entry) => {
                    let count = kept_counts.get_mut(partition).expect("every partition was counted");
                    let is_in_prefix = std::mem::replace(count, count.saturating_sub(1)) > 0;
                    let is_rejected = is_damaged
                        && is_in_prefix
                        && entry.kind == LogEntryKind::Other
                        && self.rng.u8(..3) == 0
                        && self.allow_undecided_tail(&partition.0);
                    is_value_kept = is_in_prefix && !is_rejected;
                    is_value_kept
                }
                _ => is_value_kept,
            };
            kept_records.extend(is_kept.then_some(record));
        }
        self.kafka.append_records(kept_records)?;
        for partition in kept_counts.keys() {
            if is_damaged && self.rng.bool() && self.allow_undecided_tail(&partition.0) {
                self.kafka.partition_logs.iter_mut().for_each(|logs| logs.compact_log(partition));
            }
        }
        Ok(())
    }

    /// Returns false for a topic whose lost record no repair restores.
    fn allow_undecided_tail(&mut self, topic: &str) -> bool {
        let Some((table_index, _)) = parse_topic_name(topic) else { return false };
        let table = &mut self.server.tables[table_index];
        if table.options.is_archived {
            return false;
        }
        table.may_skip_changes = true;
        self.taken_paths.insert(RarePath::UndecidedTail);
        true
    }

    /// Selects the next session's mode, and reads the tails past `checkpoint`.
    pub fn start_delivery(
        &mut self,
        checkpoint: &mut Checkpoint,
        state: &PipelineState,
    ) -> Option<(TailBounds, Vec<ScannedTail>)> {
        let delivery = self.delivery.as_mut()?;
        delivery.session_count += 1;
        delivery.epoch = (self.rng.u8(..6) > 0).then_some(delivery.session_count);
        self.read_reserved_position();
        let bounds = checkpoint.tail_bounds.clone()?;
        let mut tails = self.kafka.partition_logs.as_ref()?.scan_tails(&list_recorded_topics(state), &bounds);
        let epoch_count = BTreeSet::from_iter(tails.iter().map(|tail| tail.max_epoch)).len();
        let rare_paths = [
            (RarePath::TailsOfTwoSessions, epoch_count > 1),
            (RarePath::TailInTransactionalMode, !tails.is_empty() && self.get_epoch().is_none()),
            (RarePath::TailInSplitTransaction, !tails.is_empty() && checkpoint.partial_transaction.is_some()),
            (RarePath::MissingTombstone, tails.iter().any(|tail| tail.unfinished_delete.is_some())),
        ];
        self.taken_paths.extend(rare_paths.into_iter().filter_map(|(path, is_taken)| is_taken.then_some(path)));
        for tail in &mut tails {
            match self.mutation {
                Some(Mutation::TailsIgnored) => tail.records.retain(|record| record.kind == StampKind::Unstreamed),
                Some(Mutation::UnstreamedRecordsIgnored) => {
                    tail.records.retain(|record| record.kind != StampKind::Unstreamed);
                }
                Some(Mutation::FormerPositionsForgotten) => checkpoint.next_position = bounds.reserved_position,
                _ => {}
            }
        }
        Some((bounds, tails))
    }

    pub fn check_partition_logs(&self) -> SimulationResult {
        let Some(logs) = &self.kafka.partition_logs else { return Ok(()) };
        logs.check_last_entries(&list_recorded_topics(&self.kafka.read_state()))?;
        // After DDL or a repair's request, a replay can write other changes than the last session.
        let has_ddl = self.server.tables.iter().any(|table| {
            table.may_skip_changes
                || table.options.is_archived
                || table.options.is_partitioned
                || !table.schema.is_keyed()
        });
        if has_ddl { Ok(()) } else { self.check_position_order() }
    }

    /// Checks that the positions of all partitions together are in commit order, as a row that moves between two needs.
    fn check_position_order(&self) -> SimulationResult {
        let versions = self.server.iter_committed_changes().map(|change| change.version);
        let commit_indexes: BTreeMap<u64, usize> = versions.zip(0..).collect();
        let records = self.kafka.topics.values().flat_map(|topic| &topic.log).filter(|(record, _)| record.is_streamed);
        let mut records = Vec::from_iter(
            records.map(|(record, _)| (commit_indexes[&record.lsn], record.op != b'd', record.position)),
        );
        records.sort_unstable();
        let inversion = records.array_windows().find(|[earlier, later]| earlier.2 >= later.2);
        ensure!(inversion.is_none(), "positions are not in commit order: {inversion:?}");
        Ok(())
    }
}
