//! The calls by which a session resumes behind the tails, and stamps its records for the next one.

use super::Sequencer;
use crate::model::lsn::Lsn;
use crate::model::pipeline_state::StateRecord;
use crate::model::record_stamp::EventOrdinal;
use crate::model::tail::{ScannedTail, TailBounds};
use crate::sequencer::load::RowRepairs;
use crate::sequencer::record_writer::RecordStamper;
use crate::sequencer::stream::StreamEvent;
use crate::sequencer::tails::TailReplay;

impl Sequencer {
    /// `bounds` are the checkpoint's. If it has any, this must be the first call, in either delivery mode.
    pub fn resume_behind_tails(&mut self, bounds: TailBounds, tails: Vec<ScannedTail>) {
        // A transactional session stamps its records during the replay, because they continue the tails.
        let epoch = self.context.epoch.or(tails.iter().map(|tail| tail.max_epoch).max()).unwrap_or_default();
        let start_lsn = self.get_stream_lsn();
        let mut stamper = RecordStamper::new(&self.context.pipeline, epoch, start_lsn);
        stamper.set_position_floors(tails.iter().flat_map(|tail| &tail.records));
        self.writer.set_stamper(Some(stamper));
        let foreign_tails = tails.iter().filter(|tail| tail.has_foreign_records);
        let foreign_topics = Vec::from_iter(foreign_tails.map(|tail| tail.topic.clone()));
        self.tail_replay = Some(Box::new(TailReplay::new(&mut self.tables, bounds, tails, start_lsn)));
        self.row_repairs = RowRepairs::new(&self.tables, self.context.limits.max_skipped_key_bytes);
        self.repair_foreign_topics(&foreign_topics);
    }

    /// Whether the topics may have records that are ahead of the stream. Only the stream may take positions then.
    #[inline]
    pub fn is_replaying_tails(&self) -> bool {
        self.tail_replay.is_some()
    }

    /// No record follows the next checkpoint, so the next session reads no tail.
    pub fn prepare_final_checkpoint(&mut self) {
        self.reservation.is_released = true;
    }

    /// None if no record can be past a checkpoint that is built now.
    pub(super) fn build_tail_bounds(&self) -> Option<TailBounds> {
        let start_position = match &self.tail_replay {
            Some(replay) => replay.get_start_position(),
            None if self.context.epoch.is_none() || self.reservation.is_released => return None,
            None => self.writer.get_next_position(),
        };
        Some(self.reservation.build_bounds(start_position))
    }

    /// The last checkpoint again, if it does not reserve the positions of the batch's records.
    pub(super) fn reserve_batch_positions(&mut self) -> Option<StateRecord> {
        self.reservation.reserve_positions(self.writer.get_next_position()).then(|| {
            let mut checkpoint = self.checkpointer.get_last_checkpoint().clone();
            let start_position =
                checkpoint.tail_bounds.map_or(checkpoint.next_position, |bounds| bounds.start_position);
            checkpoint.tail_bounds = Some(self.reservation.build_bounds(start_position));
            StateRecord::Checkpoint(checkpoint)
        })
    }

    /// A new slot starts at `lsn`.
    pub(super) fn restart_ordinals(&mut self, lsn: Lsn) {
        self.writer.get_stamper_mut().into_iter().for_each(|stamper| stamper.set_start_lsn(lsn));
        self.tail_replay.iter_mut().for_each(|replay| replay.discard_changes(&mut self.writer));
    }

    /// Ends the replay once the stream has passed the tails. No event may be open.
    #[cold]
    pub(super) fn advance_tail_replay(&mut self, now: i64) {
        let Self { tail_replay, tables, writer, decoder, .. } = self;
        if let Some(replay) = tail_replay.take_if(|replay| replay.advance_to_lsn(tables, writer, decoder.get_lsn())) {
            replay.finish_replay(tables, writer, now);
            if self.context.epoch.is_none() {
                self.writer.set_stamper(None);
            }
        }
        self.propagate_changes();
    }

    /// Returns the index of the event's first record in the batch. None if the event's records get no stamp.
    #[inline]
    pub(super) fn begin_stamped_event(&mut self, event: &StreamEvent) -> Option<usize> {
        let stamper = self.writer.get_stamper_mut()?;
        let from_begin = |commit_lsn| EventOrdinal { commit_lsn, ..EventOrdinal::default() };
        let ordinal = match event {
            StreamEvent::Change { lsn, .. } | StreamEvent::Truncate { lsn, .. } => stamper.get_change_ordinal(*lsn),
            StreamEvent::Begin { transaction, .. } => from_begin(transaction.commit_lsn),
            StreamEvent::Commit { .. } => stamper.get_commit_ordinal(),
            // A message has the LSN of its end, which can be that of the next change.
            StreamEvent::Message { message, .. } => match Lsn(message.lsn.0.saturating_sub(1)) {
                last_byte_lsn if self.decoder.is_in_transaction() => stamper.get_change_ordinal(last_byte_lsn),
                last_byte_lsn => from_begin(last_byte_lsn),
            },
            _ => return None,
        };
        self.tail_replay.iter_mut().for_each(|replay| replay.record_commit(ordinal.commit_lsn));
        self.writer.begin_stamped_event(ordinal);
        Some(self.writer.get_batch_mut().len())
    }

    #[inline]
    pub(super) fn end_stamped_event(&mut self, is_processed: bool, start_index: usize) {
        self.writer.get_stamper_mut().into_iter().for_each(|stamper| stamper.end_event(is_processed));
        self.filter_replayed_records(start_index);
    }

    #[inline]
    pub(super) fn filter_replayed_records(&mut self, start_index: usize) {
        if let Some(replay) = &mut self.tail_replay {
            replay.filter_records(&mut self.tables, &mut self.writer, start_index);
        }
    }
}
