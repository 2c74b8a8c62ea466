//! The topic reader of a sweep or of a repair's deletes, in steps that interleave with all others. It reads only committed records.

use std::collections::BTreeSet;

use super::driver::SimulationDriver;
use super::record::decode_key_values;
use super::{Mutation, RarePath, SimulationResult, ensure};
use crate::model::table_record::TopicRecord;
use crate::model::topic_read::SurplusKey;

type PartitionedKey = ((usize, i32), Vec<u8>);

pub struct SimulatedSweep {
    /// `None` for the sequencer's running sweep.
    repaired_table_id: Option<usize>,
    topics: Vec<TopicRecord>,
    cutoff_position: i64,
    /// The keys whose latest record is a row below the cutoff, each with its topic index and partition.
    surplus_keys: BTreeSet<PartitionedKey>,
    /// For each topic, the number of records read. None before the first scan.
    offsets: Option<Vec<usize>>,
    next_step: SimulatedSweepStep,
}

enum SimulatedSweepStep {
    SetBarrier,
    ReadTopics { required_commit_count: usize },
    SendDeletes,
}

impl SimulatedSweep {
    /// `keys` reflect the records before `offsets`. Any later record keeps its key.
    pub fn for_repair(
        table_id: usize,
        topics: Vec<TopicRecord>,
        keys: BTreeSet<PartitionedKey>,
        offsets: Vec<usize>,
    ) -> Self {
        Self {
            repaired_table_id: Some(table_id),
            topics,
            cutoff_position: i64::MIN,
            surplus_keys: keys,
            offsets: Some(offsets),
            next_step: SimulatedSweepStep::SetBarrier,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.offsets.is_some() && self.surplus_keys.is_empty()
    }
}

impl SimulationDriver {
    pub fn step_sweep(&mut self) -> SimulationResult {
        let Some(mut sweep) = self.session.sweep.take() else {
            self.session.sweep = self.sequencer.start_next_sweep(|_| true).map(|request| SimulatedSweep {
                repaired_table_id: None,
                topics: request.topics,
                cutoff_position: request.cutoff_position,
                surplus_keys: BTreeSet::new(),
                offsets: None,
                next_step: SimulatedSweepStep::SetBarrier,
            });
            return Ok(());
        };
        let (is_active, is_complete) = (self.sequencer.is_sweep_active(), sweep.is_complete());
        // Deletes that were already queued can arrive after the sweep is cancelled.
        if !is_active {
            ensure!(
                matches!(self.sequencer.write_sweep_deletes((0, 0), &[], 0), Ok(false)),
                "a cancelled sweep accepted deletes"
            );
            self.taken_paths.insert(RarePath::CancelledSweepRejectsDeletes);
        }
        if is_complete || !is_active || self.has_mutation(Mutation::SweepSkipped) {
            self.sequencer.finish_sweep();
            return Ok(());
        }
        self.advance_sweep(&mut sweep)?;
        self.session.sweep = Some(sweep);
        Ok(())
    }

    /// The commit count at which the records so far are committed, unless the run has `mutation`.
    pub fn count_required_commits(&self, mutation: Mutation) -> usize {
        if self.has_mutation(mutation) { 0 } else { self.kafka.commit_count + self.kafka.in_flight.len() + 1 }
    }

    fn set_barrier(&mut self, sweep: &SimulatedSweep) {
        match sweep.repaired_table_id {
            Some(table_id) => self.sequencer.set_repair_barrier(table_id),
            None => self.sequencer.set_sweep_barrier(),
        }
    }

    pub fn advance_sweep(&mut self, sweep: &mut SimulatedSweep) -> SimulationResult {
        match sweep.next_step {
            SimulatedSweepStep::SetBarrier => {
                self.set_barrier(sweep);
                let required_commit_count = self.count_required_commits(Mutation::SweepReadsBeforeCommit);
                sweep.next_step = SimulatedSweepStep::ReadTopics { required_commit_count };
            }
            SimulatedSweepStep::ReadTopics { required_commit_count }
                if self.kafka.commit_count < required_commit_count => {}
            SimulatedSweepStep::ReadTopics { .. } => {
                let is_first_scan = sweep.offsets.is_none();
                sweep.next_step =
                    if is_first_scan { SimulatedSweepStep::SetBarrier } else { SimulatedSweepStep::SendDeletes };
                if is_first_scan || !self.has_mutation(Mutation::SweepSkipsCatchUp) {
                    self.read_topics(sweep);
                }
            }
            SimulatedSweepStep::SendDeletes => self.send_deletes(sweep)?,
        }
        Ok(())
    }

    fn read_topics(&self, sweep: &mut SimulatedSweep) {
        let topic_count = if self.has_mutation(Mutation::SweepSkipsTenantTopics) { 1 } else { sweep.topics.len() };
        let offsets = sweep.offsets.get_or_insert(vec![0; topic_count]);
        for (topic_index, (topic, offset)) in sweep.topics.iter().zip(offsets).enumerate() {
            let log = &self.kafka.topics[&topic.name].log;
            for (record, _) in &log[std::mem::replace(offset, log.len())..] {
                let Some(key) = record.key.clone().map(|key| ((topic_index, record.partition), key)) else { continue };
                if record.after.is_some() && record.position < sweep.cutoff_position {
                    sweep.surplus_keys.insert(key);
                } else {
                    sweep.surplus_keys.remove(&key);
                }
            }
        }
    }

    /// Offers some keys of one partition to the sequencer.
    fn send_deletes(&mut self, sweep: &mut SimulatedSweep) -> SimulationResult {
        // A new barrier discards the keys that were streamed since the last catch-up.
        if self.has_mutation(Mutation::SweepIgnoresStreamedKeys) {
            self.set_barrier(sweep);
        }
        let topic_partition = sweep.surplus_keys.first().unwrap().0;
        let batch = sweep.surplus_keys.iter().take_while(|(other, _)| *other == topic_partition);
        let keys = batch.take(self.rng.usize(2..8)).map(|(_, bytes)| {
            let values = decode_key_values(bytes).into_iter().map(|value| Some(value.to_string()));
            let parts = self.kafka.registry.get_column_names(bytes).iter().cloned().zip(values).collect();
            SurplusKey { bytes: bytes.clone(), column_values: parts }
        });
        let keys = Vec::from_iter(keys);
        let pending_record_count = self.sequencer.get_pending_record_count();
        let result = match sweep.repaired_table_id {
            Some(table_id) => self.sequencer.write_repair_deletes(table_id, topic_partition, &keys, 0),
            None => self.sequencer.write_sweep_deletes(topic_partition, &keys, 0),
        };
        let is_accepted = match result {
            Ok(is_accepted) => is_accepted,
            Err(error) => return self.finish_step(Err(error)),
        };

        if !is_accepted {
            ensure!(self.sequencer.get_pending_record_count() == pending_record_count, "rejected deletes were sent");
            self.taken_paths.insert(RarePath::SweepRejectsDeletesAfterOverflow);
            sweep.next_step = SimulatedSweepStep::SetBarrier;
        }
        if is_accepted || self.has_mutation(Mutation::SweepIgnoresRejection) {
            keys.into_iter().for_each(|key| _ = sweep.surplus_keys.remove(&(topic_partition, key.bytes)));
        }
        self.finish_step(Ok(()))
    }
}
