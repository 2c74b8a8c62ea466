//! The temporary slot that decodes a keyless load's deferred changes again, and the check of their order.

use std::collections::BTreeMap;

use super::driver::SimulationDriver;
use super::wire::WalSender;
use super::{Mutation, RarePath, SimulationResult, ensure};
use crate::sequencer::ReplayStart;

pub struct SimulatedReplay {
    start: ReplayStart,
    wal_sender: WalSender,
    unread_frames: Vec<u8>,
}

impl SimulationDriver {
    pub fn step_replay(&mut self) -> SimulationResult {
        let start = self.sequencer.get_replay_start().filter(|_| self.has_free_slot);
        self.session.replay.take_if(|replay| Some(&replay.start) != start);
        let Some(start) = start.cloned() else {
            let is_waiting = self.sequencer.is_stream_paused() && self.sequencer.is_in_transaction();
            self.taken_paths.extend(is_waiting.then_some(RarePath::StreamPausedWithoutSlot));
            return Ok(());
        };
        let start_lsn = start.lsn.0 + if self.has_mutation(Mutation::ReplaySlotAhead) { 4 } else { 0 };
        let replay = self.session.replay.get_or_insert_with(|| SimulatedReplay {
            start,
            wal_sender: WalSender::new(start_lsn),
            unread_frames: Vec::new(),
        });
        self.sequencer.supply_replay_slot();
        for _ in 0..self.rng.usize(..8) {
            replay.unread_frames.extend(replay.wal_sender.take_frame(&self.server).unwrap_or_default());
        }
        let (mut frames, record_count) = (&replay.unread_frames[..], self.sequencer.get_pending_record_count());
        let result = self.sequencer.process_replayed_frames(&mut frames, false, 0);
        replay.unread_frames = frames.to_vec();
        if self.sequencer.get_pending_record_count() > record_count {
            self.taken_paths.insert(RarePath::ReplayFromSlot);
        }
        self.finish_step(result)
    }

    /// Checks that a keyless topic has each row before the change that replaces it. After DDL that need not hold until
    /// the repair.
    pub fn check_keyless_order(&self) -> SimulationResult {
        for (table_index, table) in self.server.tables.iter().enumerate() {
            if table.schema.is_keyed()
                || table.may_skip_changes
                || table.membership_stamp > 0
                || table.attributes_stamp > 1
            {
                continue;
            }
            for topic in self.kafka.iter_table_topics(&self.server, table_index) {
                let mut counts = BTreeMap::new();
                for (record, _) in &topic.log {
                    if record.op == b't' {
                        counts.clear();
                    }
                    if let Some(row) = &record.before {
                        let count: &mut i32 = counts.entry(row).or_default();
                        *count -= 1;
                        ensure!(*count >= 0, "a change precedes its row: {record:?}");
                    }
                    record.after.iter().for_each(|row| *counts.entry(row).or_default() += 1);
                }
            }
        }
        Ok(())
    }
}
