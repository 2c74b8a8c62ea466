//! After a takeover, removes from the batch the records that Debezium has already written.
//!
//! Each streamed record gets a [`StreamPosition`], which depends only on the WAL. So the stored ranges never change,
//! and hold after any crash, also inside a transaction. `takeover` finds the ranges by tracing the same positions.

use std::collections::{BTreeMap, HashMap};

use super::record_writer::RecordWriter;
use super::stream::StreamEvent;
use crate::model::batch::TopicId;
use crate::model::checkpoint::Checkpoint;
use crate::model::lsn::Lsn;
use crate::model::takeover::{SentRange, StreamPosition};
use crate::postgres::codec::pgoutput::ChangeKind;

/// The cause of a record in the batch.
pub struct TracedRecord {
    pub topic: String,
    pub position: StreamPosition,
    /// Set if a row's change caused it.
    pub change_kind: Option<ChangeKind>,
}

#[derive(Default)]
pub struct StreamTrace {
    /// One for each record of the batch.
    pub records: Vec<TracedRecord>,
    /// Each with the OID of its table.
    pub truncates: Vec<(u32, StreamPosition)>,
}

#[derive(Default)]
pub(super) struct SentRecordFilter {
    /// By topic.
    ranges: BTreeMap<String, Vec<SentRange>>,
    last_sent_lsn: Lsn,
    /// Set instead of `ranges`.
    trace: Option<StreamTrace>,
    /// That of the current event's first record.
    position: StreamPosition,
    change_kind: Option<ChangeKind>,
    record_counts: HashMap<TopicId, u32>,
    /// The current event has returned an `IoRequest`, and will be processed again.
    is_event_repeated: bool,
}

impl SentRecordFilter {
    /// None unless the stream has yet to pass a record that Debezium has written.
    pub fn from_state(checkpoint: &Checkpoint, ranges: BTreeMap<String, Vec<SentRange>>) -> Option<Box<Self>> {
        let last_sent_lsn = checkpoint.takeover.as_ref()?.last_sent_lsn?;
        Some(Box::new(Self { ranges, last_sent_lsn, ..Self::default() }))
    }

    pub fn with_trace() -> Box<Self> {
        Box::new(Self { trace: Some(StreamTrace::default()), last_sent_lsn: Lsn(u64::MAX), ..Self::default() })
    }

    pub fn take_trace(&mut self) -> StreamTrace {
        self.trace.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Returns the index of the event's first record in the batch. None for an event that writes no record itself.
    #[cold]
    pub fn begin_event(
        &mut self,
        event: &StreamEvent,
        is_in_transaction: bool,
        writer: &mut RecordWriter,
    ) -> Option<usize> {
        let StreamPosition { commit_lsn, event_number, .. } = self.position;
        let (commit_lsn, event_number) = match event {
            StreamEvent::Begin { transaction, .. } => (transaction.commit_lsn, 0),
            StreamEvent::Message { message, .. } if !is_in_transaction => (Lsn(message.lsn.0.saturating_sub(1)), 0),
            StreamEvent::Change { .. }
            | StreamEvent::Truncate { .. }
            | StreamEvent::Message { .. }
            | StreamEvent::Commit { .. } => (commit_lsn, event_number + 1),
            _ => return None,
        };
        if !self.is_event_repeated {
            self.position = StreamPosition { commit_lsn, event_number, record_number: 0 };
            self.change_kind = if let StreamEvent::Change { change, .. } = event { Some(change.kind) } else { None };
            self.record_counts.clear();
            if let (Some(trace), StreamEvent::Truncate { relation_oids, .. }) = (&mut self.trace, event) {
                trace.truncates.extend(relation_oids.iter().map(|&oid| (oid, self.position)));
            }
        }
        Some(writer.get_batch_mut().len())
    }

    /// Returns whether the stream has passed every range.
    #[cold]
    pub fn end_event(&mut self, is_processed: bool, writer: &mut RecordWriter, start_index: usize) -> bool {
        self.is_event_repeated = !is_processed;
        self.filter_records(writer, start_index);
        self.position.commit_lsn > self.last_sent_lsn
    }

    /// The current event has written the batch's records from `start_index` on.
    pub fn filter_records(&mut self, writer: &mut RecordWriter, start_index: usize) {
        let (batch, router) = writer.borrow_batch_and_router();
        batch.retain_records(start_index, |record| {
            let record_count = self.record_counts.entry(record.topic).or_default();
            let position = StreamPosition { record_number: *record_count, ..self.position };
            *record_count += 1;
            let topic = router.get_topic_name(record.topic);
            if let Some(trace) = &mut self.trace {
                trace.records.push(TracedRecord { topic: topic.into(), position, change_kind: self.change_kind });
            }
            let mut ranges = self.ranges.get(topic).into_iter().flatten();
            !ranges.any(|range| range.has_record(record, position))
        });
    }
}
