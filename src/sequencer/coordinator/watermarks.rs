//! The calls by which the runtime obtains and writes a watermark, in the order of their use.

use super::Sequencer;
use crate::error::Result;
use crate::message::{get_outbox_topic, get_watermark_topic};
use crate::model::partition_offset::PartitionOffset;
use crate::model::watermark::Watermark;

impl Sequencer {
    /// The topics that watermarks cover and that belong to no table.
    fn list_covered_event_topics(&self) -> Vec<String> {
        let (pipeline, has_outbox) = (&self.context.pipeline, !self.context.config.outbox.prefixes.is_empty());
        let watermark_topic = get_watermark_topic(pipeline);
        let topics = self.writer.iter_event_topics().filter(|topic| **topic != watermark_topic).cloned();
        topics.chain(has_outbox.then(|| get_outbox_topic(pipeline))).collect()
    }

    /// Returns each topic once. Until its offsets are supplied, it is incomplete in every watermark.
    pub fn request_topic_offsets(&mut self) -> Vec<String> {
        let event_topics = self.list_covered_event_topics();
        self.watermarks.request_offsets(&self.tables, &event_topics)
    }

    /// `next_offsets` has, by partition, the offset after the last committed record.
    pub fn supply_topic_offsets(&mut self, topic: &str, next_offsets: &[i64]) {
        self.watermarks.supply_offsets(topic, next_offsets);
    }

    /// The next checkpoint between two transactions becomes a watermark, unless an earlier one is not ready yet.
    pub fn request_watermark(&mut self, now: i64) {
        self.watermarks.request_watermark(now);
    }

    #[inline]
    pub(super) fn is_watermark_due(&self) -> bool {
        self.watermarks.is_requested() && !self.is_in_transaction()
    }

    /// A checkpoint has just been built.
    pub(super) fn offer_checkpoint_to_watermarks(&mut self) {
        if self.is_watermark_due() {
            let checkpoint = self.checkpointer.get_checkpoint();
            let has_later_records = checkpoint.partial_transaction.is_some()
                || checkpoint.takeover.as_ref().is_some_and(|takeover| takeover.last_sent_lsn.is_some())
                || self.is_replaying_tails();
            if has_later_records {
                self.watermarks.cancel_request();
            } else {
                let (event_topics, xids) = (self.list_covered_event_topics(), self.conflicts.list_invisible_xids());
                self.watermarks.create_candidate(checkpoint, (&self.tables, &event_topics), xids);
            }
        }
        self.watermarks.count_checkpoint();
    }

    /// Must be called for every commit, in order. `offsets` has the partitions that have moved since the previous one.
    pub fn record_committed_offsets(&mut self, offsets: &[PartitionOffset]) {
        self.watermarks.record_commit(offsets);
    }

    /// Returns whether the caller must request a catalog poll. No poll may be running, or waiting to be applied.
    #[inline]
    pub fn start_watermark_poll(&mut self) -> bool {
        self.watermarks.start_catalog_check()
    }

    /// The caller must write each one, because the next lists only the offsets that have changed since.
    #[inline]
    pub fn take_ready_watermark(&mut self) -> Option<Watermark> {
        self.watermarks.take_ready_watermark()
    }

    /// May be called inside a source transaction.
    pub fn write_watermark(&mut self, watermark: &Watermark, now: i64) -> Result<()> {
        self.writer.write_watermark(watermark, now)
    }
}
