//! Writes the records that belong to no table's topic: outbox events, logical messages in Debezium's format,
//! transaction boundaries, heartbeats and watermarks. They commit with the checkpoint, like every other record.

use super::event_encoders::EventEncoders;
use super::event_queue::EventTarget;
use super::writer::RecordWriter;
use crate::error::{Error, ErrorCode, Result};
use crate::message::{
    ChangeEvent, EventRecord, EventSource, Op, OutboxEvent, OutboxEventBuilder, TransactionBoundary, UnroutableMessage,
};
use crate::model::lsn::Lsn;
use crate::model::record_stamp::StampKind;
use crate::model::watermark::Watermark;
use crate::policy::route_topic;
use crate::postgres::codec::pgoutput::LogicalMessage;
use crate::sequencer::io_request::IoRequest;
use crate::sequencer::table_registry::TableId;
use crate::sequencer::table_set::TableSet;

/// The name under which Debezium counts a transaction's logical messages.
const MESSAGE_COLLECTION: &str = "LOGICAL_DECODING_MESSAGE";
/// About 8 MB.
const MAX_STREAMED_OUTBOX_KEYS: usize = 250_000;

/// The BEGIN or the COMMIT of a source transaction.
#[derive(Clone, Copy)]
pub struct TransactionFrame {
    pub xid: u32,
    pub commit_lsn: Lsn,
    pub commit_micros: i64,
    /// The LSN of the frame itself.
    pub lsn: Lsn,
}

impl RecordWriter {
    fn add_event_record(&mut self, topic: &str, mut record: EventRecord) -> Result<()> {
        record.add_origin_headers(&self.context.pipeline, self.get_next_position());
        self.build_stamp(StampKind::Change).inspect(|&stamp| record.add_stamp(stamp));
        let Self { context, batch, router, schema_ids, event_queue, .. } = self;
        event_queue.add_record(&mut EventTarget { context, batch, router, schema_ids }, topic, record)?;
        self.count_record();
        Ok(())
    }

    pub fn has_queued_events(&self) -> bool {
        !self.event_queue.is_empty()
    }

    /// Moves the queued event records to the batch, or returns what they lack.
    pub fn write_queued_events(&mut self) -> Result<Option<IoRequest>> {
        let Self { context, batch, router, schema_ids, event_queue, .. } = self;
        event_queue.write_queued_records(&mut EventTarget { context, batch, router, schema_ids })
    }

    #[inline]
    pub fn write_transaction_begin(&mut self, frame: TransactionFrame) -> Result<()> {
        if self.event_encoders.transactions.is_some()
            && self.transaction_counter.begin_transaction(frame.xid, frame.commit_lsn)
        {
            return self.write_transaction_boundary(frame, None);
        }
        Ok(())
    }

    #[inline]
    pub fn write_transaction_end(&mut self, frame: TransactionFrame) -> Result<()> {
        match self.transaction_counter.end_transaction() {
            Some(event_counts) => self.write_transaction_boundary(frame, Some(&event_counts)),
            None => Ok(()),
        }
    }

    fn write_transaction_boundary(
        &mut self,
        frame: TransactionFrame,
        event_counts: Option<&[(String, u64)]>,
    ) -> Result<()> {
        let Some((topic, encoder)) = &self.event_encoders.transactions else { return Ok(()) };
        let TransactionFrame { xid, commit_micros, lsn, .. } = frame;
        let record = encoder.build_record(&TransactionBoundary { xid, lsn: lsn.0, commit_micros, event_counts });
        self.add_event_record(&topic.clone(), record)
    }

    /// When the next heartbeat is due, in Unix microseconds.
    pub fn get_heartbeat_time(&self) -> Option<i64> {
        let interval_ms = self.context.config.heartbeats.interval_ms?;
        Some(self.last_heartbeat_micros + 1000 * i64::from(interval_ms))
    }

    pub fn write_due_heartbeat(&mut self, now: i64) -> Result<()> {
        // The clock can be set back.
        let is_due = self.get_heartbeat_time().is_some_and(|time| time <= now || now < self.last_heartbeat_micros);
        let Some((topic, encoder)) = self.event_encoders.heartbeats.as_ref().filter(|_| is_due) else { return Ok(()) };
        let (topic, record) = (topic.clone(), encoder.build_record(now));
        self.last_heartbeat_micros = now;
        self.add_event_record(&topic, record)
    }

    pub fn write_watermark(&mut self, watermark: &Watermark, now: i64) -> Result<()> {
        let Some((topic, encoder)) = &self.event_encoders.watermarks else { return Ok(()) };
        let (topic, records) = (topic.clone(), encoder.build_records(watermark, now, self.context.max_record_bytes));
        records.into_iter().try_for_each(|record| self.add_event_record(&topic, record))
    }

    /// The topics of such records that the pipeline has acquired in any session.
    pub fn iter_event_topics(&self) -> impl Iterator<Item = &String> {
        self.event_queue.iter_recorded_topics()
    }

    /// Writes nothing unless `include_prefixes` selects the message.
    pub(super) fn write_included_message(&mut self, message: &LogicalMessage, source: &EventSource) -> Result<()> {
        if !self.context.config.outbox.is_prefix_included(message.prefix) {
            return Ok(());
        }
        let transaction_order = self.transaction_counter.count_event(MESSAGE_COLLECTION);
        let EventEncoders { message_router, messages, .. } = &self.event_encoders;
        if let Some(builder) = message_router {
            let event =
                builder.route_message(message.content).map_err(|reason| build_message_error(message, reason))?;
            return self.write_outbox_event(event);
        }
        let Some((topic, encoder)) = messages else { return Ok(()) };
        let event = ChangeEvent { transaction_order, ..self.build_event(Op::Create, source, message.lsn) };
        self.add_event_record(&topic.clone(), encoder.build_record(message.prefix, message.content, &event))
    }

    /// `event` is an insert or a loaded row, and `key_hash` identifies the row.
    #[cold]
    pub(super) fn write_outbox_row(
        &mut self,
        tables: &mut TableSet,
        (id, builder): (TableId, &OutboxEventBuilder),
        key_hash: u128,
        event: &ChangeEvent,
    ) -> Result<()> {
        // The first load would send a row again that was streamed while the load waited.
        let streamed_key = (id, key_hash);
        if event.op == Op::Read {
            let load = &tables.lifecycle.get_progress(id).outbox_load;
            if self.streamed_outbox_keys.contains(&streamed_key) || load.has_key(key_hash as u64) {
                return Ok(());
            }
        } else if tables.get_stored_table(id).has_unfinished_load() {
            if !tables.lifecycle.get_progress(id).outbox_load.is_full() {
                tables.lifecycle.get_progress_mut(id).outbox_load.add_key(key_hash as u64);
            }
            if self.streamed_outbox_keys.len() < MAX_STREAMED_OUTBOX_KEYS {
                self.streamed_outbox_keys.insert(streamed_key);
            }
        }
        let table = tables.registry.get_table(id).get_name();
        let outbox_event = builder.route_row(event.after.unwrap_or_default()).map_err(|column| {
            let cause =
                format!("a row of the outbox table {table} lacks the column {column:?}, which its router needs");
            let mend = "give the router the columns that the table had then, until the pipeline has caught up";
            Error::new(ErrorCode::OutboxEventInvalid, cause, mend).with_table(table)
        })?;
        self.write_outbox_event(outbox_event).map_err(|error| error.with_table(table))?;
        self.get_counters_mut(id).event_counts[event.op as usize] += 1;
        tables.lifecycle.record_write(id, event.op);
        Ok(())
    }

    fn write_outbox_event(&mut self, event: OutboxEvent) -> Result<()> {
        self.add_event_record(&route_topic(&self.context.config, &event.topic).name, event.record)
    }
}

#[cold]
fn build_message_error(message: &LogicalMessage, reason: UnroutableMessage) -> Error {
    let problem = match reason {
        UnroutableMessage::NotAnObject => "is not a JSON object".into(),
        UnroutableMessage::MissingMember(name) => format!("lacks the member {name:?}, which its router needs"),
    };
    let (prefix, lsn) = (String::from_utf8_lossy(message.prefix), message.lsn);
    Error::new(
        ErrorCode::OutboxEventInvalid,
        format!("the logical message at LSN {lsn} with the prefix {prefix:?} {problem}"),
        "correct the router's columns, or list the prefix in outbox.exclude_prefixes, which skips all its messages",
    )
}
