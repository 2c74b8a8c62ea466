//! Writes a keyless table's deferred changes: first those in memory, then those that a temporary slot decodes again.
//!
//! It is a second stream, with its own decoder and relations, that has only one table. It never passes the main stream,
//! which takes the table back once every change that it has deferred is written.

use super::change_processor::ChangeProcessor;
use super::decoder::{StreamDecoder, StreamEvent};
use super::deferred_changes::DeferredEvent;
use super::fragment::FragmentAssembler;
use super::relation_cache::RelationCache;
use super::tuples::TupleBuffers;
use crate::model::checkpoint::Checkpoint;
use crate::sequencer::io_request::StepError;
use crate::sequencer::load::build_load_source;

#[derive(Default)]
pub struct ChangeReplayer {
    decoder: StreamDecoder,
    relations: RelationCache,
    fragments: FragmentAssembler,
    is_reading_slot: bool,
}

/// A repair cancels the load, and with it the remaining changes.
fn can_continue(main: &ChangeProcessor) -> bool {
    !main.writer.is_batch_full() && !main.tables.lifecycle.has_phase_changes()
}

impl ChangeReplayer {
    pub fn invalidate_routes(&mut self) {
        self.relations.invalidate_routes();
    }

    /// Writes at most one batch of the changes in memory. Returns false if none is due.
    pub fn replay_buffer(&mut self, main: &mut ChangeProcessor, now: i64) -> Result<bool, StepError> {
        let Some(oid) = main.deferred.get_replayable_oid() else { return Ok(false) };
        let mut has_replayed = false;
        while can_continue(main)
            && let Some(event) = main.deferred.pop_event()
        {
            has_replayed = true;
            match event {
                DeferredEvent::Begin { transaction, origin } => {
                    self.decoder.begin_transaction(transaction, now, now);
                    origin.inspect(|origin| self.decoder.set_origin(origin, now));
                }
                DeferredEvent::Relation(cached) => self.relations.insert_relation(*cached),
                DeferredEvent::Change { ref frame, is_written } => {
                    let change_source = is_written.then(|| self.decoder.replace_source(build_load_source(now)));
                    let result = self.process_frames(main, oid, &mut &frame[..], now);
                    change_source.map(|source| self.decoder.replace_source(source));
                    result.inspect_err(|_| main.deferred.restore_event(event))?;
                }
            }
        }
        Ok(has_replayed)
    }

    /// Takes frames of the temporary slot off the front of `frames`. It leaves the rest while they are not due, on an
    /// error, when the batch is full, and at a transaction that the main stream has not finished.
    pub fn replay_slot(&mut self, main: &mut ChangeProcessor, frames: &mut &[u8], now: i64) -> Result<(), StepError> {
        let oid = main.deferred.get_replayable_oid().filter(|_| !main.deferred.has_buffered_events());
        let Some((oid, start)) = oid.zip(main.deferred.get_replay_start()) else { return Ok(()) };
        if !self.is_reading_slot {
            let (lsn, partial_transaction) = (Some(start.lsn), Some(start.buffered_part.clone()));
            let decoder = StreamDecoder::new(&Checkpoint { lsn, partial_transaction, ..Checkpoint::default() });
            *self = Self { decoder, is_reading_slot: true, ..Self::default() };
        }
        let result = self.process_frames(main, oid, frames, now);
        main.deferred.set_replayed_lsn(self.decoder.get_lsn());
        result
    }

    fn process_frames(
        &mut self,
        main: &mut ChangeProcessor,
        oid: u32,
        frames: &mut &[u8],
        now: i64,
    ) -> Result<(), StepError> {
        let mut tuples = TupleBuffers::default();
        while can_continue(main) {
            let mut rest = *frames;
            let Some(event) = self.decoder.decode_frame(&mut rest, now)? else {
                *frames = rest;
                break;
            };
            match event {
                StreamEvent::Begin { transaction, .. } if transaction.commit_lsn >= main.decoder.get_lsn() => break,
                StreamEvent::Begin { transaction, sent_at, .. } => {
                    self.decoder.begin_transaction(transaction, sent_at, now)
                }
                StreamEvent::Relation(relation) => self.relations.add_relation(relation),
                StreamEvent::Change { change, lsn } if change.relation_oid == oid => {
                    let mut processor = main.reborrow_for_replay(&self.decoder, &mut self.relations, oid);
                    processor.process_change(&change, lsn, &mut tuples, frames)?;
                }
                StreamEvent::Change { .. } => self.relations.clear_recent_relations(),
                // The main stream has handled it, and has counted it as a change.
                StreamEvent::Truncate { relation_oids, .. } => {
                    self.relations.clear_recent_relations();
                    if relation_oids.contains(&oid) {
                        let commit_lsn = self.decoder.get_transaction().commit_lsn;
                        self.relations.get_relation_mut(oid)?.increment_change_count(commit_lsn);
                    }
                }
                StreamEvent::Fragment(fragment) => {
                    let mut processor = main.reborrow_for_replay(&self.decoder, &mut self.relations, oid);
                    if let Some(frame) = self.fragments.add_fragment(&mut processor, fragment)? {
                        let result = self.process_frames(main, oid, &mut frame.as_bytes(), now);
                        result.inspect_err(|_| self.fragments.restore_frame(frame))?;
                    }
                }
                _ => {}
            }
            *frames = rest;
            self.decoder.consume_frame();
        }
        Ok(())
    }
}
