//! Owns the batch and the position counter. Writing a record allocates nothing once the batch has grown.

use std::collections::HashSet;
use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::encoder::{RecordKeying, TableEncoder};
use super::event_encoders::EventEncoders;
use super::event_queue::EventQueue;
use super::outbox::{build_oversized_message_error, find_outbox_prefix};
use super::schema_ids::SchemaIds;
use super::stamper::RecordStamper;
use super::topic_router::TopicRouter;
use super::transaction_counter::TransactionCounter;
use crate::error::{Error, ErrorCode, Result};
use crate::message::{
    ChangeEvent, EncodedValue, EventSource, Op, OutboxEncoder, build_value_subject, get_outbox_topic,
};
use crate::message::{KeyEncoder, build_key_subject, select_partition};
use crate::model::batch::{Batch, TopicId};
use crate::model::checkpoint::Checkpoint;
use crate::model::definition::TableDefinition;
use crate::model::headers::Headers;
use crate::model::lsn::Lsn;
use crate::model::record_stamp::{RecordStamp, StampKind};
use crate::model::row::{Cell, TableName};
use crate::model::topic_read::KeyScope;
use crate::policy::ColumnProjection;
use crate::postgres::codec::pgoutput::LogicalMessage;
use crate::sequencer::conflict_tracker::RowIdentity;
use crate::sequencer::context::SequencerContext;
use crate::sequencer::io_request::{IoRequest, StepError};
use crate::sequencer::lookup::LookupCache;
use crate::sequencer::table_registry::{RegisteredTable, TableId, TableRegistry};
use crate::sequencer::table_set::TableSet;

/// A frame of a few bytes can produce a record of megabytes, so the input's size does not bound the batch's.
const MAX_BATCH_BYTES: usize = 3 << 20;

/// What one table has written since the last checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TableCounters {
    /// Indexed by [`Op`].
    pub event_counts: [u64; 5],
    pub byte_count: u64,
    pub unfit_count: u64,
    pub reread_count: u64,
    pub missing_count: u64,
    /// The rows that repairs have compared and sent, and the keys that they have deleted.
    pub repair_compared_count: u64,
    pub repair_sent_count: u64,
    pub repair_deleted_count: u64,
}

/// The `source` fields of an event that belongs to no source transaction.
#[derive(Clone, Copy)]
pub struct WriteTime {
    pub stream_lsn: Lsn,
    /// In Unix microseconds.
    pub now_micros: i64,
}

pub struct RecordDestination {
    pub scope: KeyScope,
    partition: i32,
    /// Ranges of the batch's bytes: the record's key, and the key that identifies its row.
    key: Option<Range<usize>>,
    identity: Range<usize>,
}

#[derive(Default)]
struct TableOutput {
    counters: TableCounters,
    /// The hash of the last encoder's columns, and its schema id. It saves building the schema for each chunk.
    last_value_schema: Option<(u128, u32)>,
}

struct OutboxOutput {
    encoder: OutboxEncoder,
    schema_id: u32,
    topic_id: TopicId,
}

pub struct RecordWriter {
    pub(super) context: Arc<SequencerContext>,
    pub(super) batch: Batch,
    pub(super) next_position: i64,
    /// Set in idempotent mode, and while the tails of that mode are replayed.
    pub(super) stamper: Option<RecordStamper>,
    /// Since the last checkpoint.
    pub(super) pending_record_count: u64,
    /// `pending_record_count` when the latest source transaction began.
    transaction_start_count: u64,
    /// Indexed by [`TableId`].
    outputs: Vec<TableOutput>,
    /// Set by the session's first outbox message.
    outbox: Option<OutboxOutput>,
    pub(super) schema_ids: SchemaIds,
    pub(super) router: TopicRouter,
    /// Owned here because every write must update it.
    lookups: LookupCache,
    pub(super) event_encoders: EventEncoders,
    pub(super) event_queue: EventQueue,
    pub(super) transaction_counter: TransactionCounter,
    pub(super) last_heartbeat_micros: i64,
    /// The hashed keys of the outbox rows that were streamed while their table's first load was unfinished.
    pub(super) streamed_outbox_keys: HashSet<(TableId, u128)>,
}

impl RecordWriter {
    pub fn new(context: Arc<SequencerContext>, registry: &TableRegistry, next_position: i64) -> Self {
        let mut writer = Self {
            router: TopicRouter::new(Arc::clone(&context)),
            event_encoders: EventEncoders::new(&context),
            event_queue: EventQueue::default(),
            transaction_counter: TransactionCounter::default(),
            last_heartbeat_micros: 0,
            streamed_outbox_keys: HashSet::new(),
            context,
            batch: Batch::default(),
            next_position,
            stamper: None,
            pending_record_count: 0,
            transaction_start_count: 0,
            outputs: Vec::new(),
            outbox: None,
            schema_ids: SchemaIds::default(),
            lookups: LookupCache::default(),
        };
        registry.get_tables().iter().for_each(|table| writer.reset_table(table));
        writer
    }

    /// Restores what the state has of the records that belong to no table, and of their stamps.
    pub fn with_stored_events(mut self, checkpoint: &Checkpoint, event_topics: Vec<String>) -> Self {
        self.transaction_counter = TransactionCounter::new(checkpoint.transaction_counts.clone());
        self.event_queue.set_recorded_topics(event_topics);
        let start_lsn = checkpoint.lsn.unwrap_or_default();
        self.stamper = self.context.epoch.map(|epoch| RecordStamper::new(&self.context.pipeline, epoch, start_lsn));
        self
    }

    pub fn get_event_queue_mut(&mut self) -> &mut EventQueue {
        &mut self.event_queue
    }

    /// For a new table, or one whose record was replaced. Its counters are kept.
    pub fn reset_table(&mut self, table: &RegisteredTable) {
        self.outputs.resize_with(self.outputs.len().max(table.id + 1), TableOutput::default);
        self.outputs[table.id].last_value_schema = None;
        self.router.reset_table(table);
        self.lookups.clear_records();
    }

    pub fn get_batch_mut(&mut self) -> &mut Batch {
        &mut self.batch
    }

    /// Also true while event records are queued, so that they belong to the last frame.
    #[inline]
    pub fn is_batch_full(&self) -> bool {
        self.batch.get_bytes().len() >= MAX_BATCH_BYTES || !self.event_queue.is_empty()
    }

    pub fn borrow_batch_and_router(&mut self) -> (&mut Batch, &TopicRouter) {
        (&mut self.batch, &self.router)
    }

    pub fn get_router(&self) -> &TopicRouter {
        &self.router
    }

    pub fn get_router_mut(&mut self) -> &mut TopicRouter {
        &mut self.router
    }

    pub fn get_lookups(&self) -> &LookupCache {
        &self.lookups
    }

    pub fn get_lookups_mut(&mut self) -> &mut LookupCache {
        &mut self.lookups
    }

    pub fn find_schema_id(&self, subject: &str, schema: &str) -> Option<u32> {
        self.schema_ids.find_id(subject, schema)
    }

    pub fn supply_schema_id(&mut self, subject: &str, schema: &str, schema_id: u32) {
        self.schema_ids.insert_id(subject, schema, schema_id);
    }

    #[inline]
    pub fn get_next_position(&self) -> i64 {
        self.next_position
    }

    /// Positions are at least `now`, so that they still increase if the state is lost and the topics are not. With
    /// stamps that holds only at a session's start, because each range of positions must be reserved first.
    pub fn advance_position_to_time(&mut self, now: i64) {
        if self.stamper.is_none() {
            self.next_position = self.next_position.max(now);
        }
    }

    /// For the record at the next position. None unless records have stamps.
    #[inline]
    pub(super) fn build_stamp(&self, kind: StampKind) -> Option<RecordStamp> {
        self.stamper.as_ref().map(|stamper| stamper.build_stamp(kind, self.next_position))
    }

    /// Returns the range of `headers` followed by `stamp`.
    #[inline]
    pub(super) fn add_stamp(&mut self, headers: Range<usize>, stamp: Option<RecordStamp>) -> Range<usize> {
        let Some(stamp) = stamp else { return headers };
        stamp.append_to_headers(self.batch.get_bytes_mut(), headers)
    }

    /// A record has taken the next position.
    #[inline]
    pub(super) fn count_record(&mut self) {
        self.next_position += 1;
        self.pending_record_count += 1;
    }

    pub fn get_pending_record_count(&self) -> u64 {
        self.pending_record_count
    }

    #[inline]
    pub fn begin_transaction(&mut self) {
        self.transaction_start_count = self.pending_record_count;
    }

    /// The pending records that were written since `begin_transaction`.
    pub fn get_transaction_record_count(&self) -> u64 {
        self.pending_record_count - self.transaction_start_count
    }

    pub fn get_counters_mut(&mut self, id: TableId) -> &mut TableCounters {
        &mut self.outputs[id].counters
    }

    /// None if the table has written nothing since the last call.
    pub fn take_counters(&mut self, id: TableId) -> Option<TableCounters> {
        Some(std::mem::take(self.get_counters_mut(id))).filter(|counters| *counters != TableCounters::default())
    }

    /// The pending records become part of `checkpoint`'s Kafka transaction.
    pub fn update_checkpoint(&mut self, checkpoint: &mut Checkpoint) {
        debug_assert!(self.event_queue.is_empty(), "a checkpoint covers only the records in the batch");
        checkpoint.next_position = self.next_position;
        checkpoint.transaction_counts = self.transaction_counter.get_counts().cloned();
        (self.pending_record_count, self.transaction_start_count) = (0, 0);
    }

    /// The value schema includes the table's name, so its cached id is invalid after a rename.
    pub fn invalidate_value_schema(&mut self, id: TableId) {
        self.outputs[id].last_value_schema = None;
    }

    /// May add to the table's field history.
    pub fn build_encoder(
        &mut self,
        registry: &mut TableRegistry,
        id: TableId,
        projection: &ColumnProjection,
        tenant_cell: Option<usize>,
    ) -> Result<TableEncoder, IoRequest> {
        let SequencerContext { pipeline, database, .. } = &*self.context;
        let record = &registry.get_table(id).record;
        let mut field_history = record.field_history.clone();
        let value = record.definition.build_value_encoder(pipeline, database, projection, &mut field_history);
        let columns_hash = hash_columns(projection, &record.definition);
        let value_schema_id = match self.outputs[id].last_value_schema {
            _ if !value.uses_registry() || record.definition.delivery.is_outbox => 0,
            Some((last_hash, schema_id)) if last_hash == columns_hash => schema_id,
            _ => self.schema_ids.require_id(build_value_subject(&record.subject_prefix), value.build_schema())?,
        };
        self.outputs[id].last_value_schema = Some((columns_hash, value_schema_id));
        let key = record.build_key_encoder(pipeline, projection);
        let keying = match record.definition.build_message_key_encoder(pipeline, projection) {
            Some(encoder) if encoder.uses_registry() => {
                let subject = build_key_subject(&record.subject_prefix);
                let schema_id = self.schema_ids.require_id(subject, encoder.build_schema())?;
                Some(RecordKeying::MessageKey((encoder, schema_id)))
            }
            Some(encoder) => Some(RecordKeying::MessageKey((encoder, 0))),
            None => (record.definition.build_outbox_router(&self.context.config, database, &value))
                .map(|builder| RecordKeying::Outbox(builder.into())),
        };
        if field_history != record.field_history {
            registry.update_record(id, |record| record.field_history = field_history);
        }
        Ok(TableEncoder {
            table_id: id,
            value_encoder: value,
            value_schema_id,
            key_encoder: key,
            tenant_cell_index: tenant_cell,
            partitioner: projection.build_partitioner().map(Arc::new),
            keying: keying.map(Arc::new),
        })
    }

    /// For rows whose cells are the columns of `definition`.
    pub fn build_definition_encoder(
        &mut self,
        registry: &mut TableRegistry,
        id: TableId,
        definition: &TableDefinition,
    ) -> Result<TableEncoder, IoRequest> {
        let projection = definition.build_projection(Some(&self.context.mask_secrets));
        self.build_encoder(registry, id, &projection, definition.tenant_index)
    }

    /// Selects the topic and the partition for `row`, and appends its key to the batch's bytes.
    #[inline]
    pub fn build_destination(
        &mut self,
        tables: &mut TableSet,
        encoder: &TableEncoder,
        row: &[Cell],
    ) -> Result<RecordDestination> {
        let topic_index = self.router.route_row(tables, encoder, row)?;
        let (table, bytes) = (tables.registry.get_table(encoder.table_id), self.batch.get_bytes_mut());
        let mut append_key = |(key_encoder, schema_id): &(KeyEncoder, u32)| {
            let start = bytes.len();
            key_encoder
                .encode_key(*schema_id, row, bytes)
                .map_err(|error| add_table_context(error, table.get_name()))?;
            Ok::<_, Error>(start..bytes.len())
        };
        let identity = encoder.key_encoder.as_ref().map(&mut append_key).transpose()?;
        let key = match encoder.keying.as_deref() {
            None => identity.clone(),
            Some(RecordKeying::MessageKey(key_encoder)) => Some(append_key(key_encoder)?),
            Some(RecordKeying::Outbox(_)) => None,
        };
        let get_partition_count = || table.record.topics[topic_index].partition_count;
        let partition = match &encoder.partitioner {
            Some(partitioner) => partitioner.select_row_partition(row, get_partition_count(), bytes),
            None => key.clone().map_or(0, |key| select_partition(&bytes[key], get_partition_count())),
        };
        let scope = encoder.build_scope(topic_index, partition);
        Ok(RecordDestination { scope, partition, key, identity: identity.unwrap_or_default() })
    }

    /// For a key that is encoded already.
    pub fn build_key_destination(&mut self, scope: KeyScope, partition: i32, key: &[u8]) -> RecordDestination {
        let bytes = self.batch.get_bytes_mut();
        bytes.extend_from_slice(key);
        let identity = bytes.len() - key.len()..bytes.len();
        RecordDestination { scope, partition, key: Some(identity.clone()), identity }
    }

    #[inline]
    pub fn get_row_identity(&self, destination: &RecordDestination) -> RowIdentity<'_> {
        (destination.scope, &self.batch.get_bytes()[destination.identity.clone()])
    }

    /// Whether records for both destinations have the same key.
    #[inline]
    pub fn has_same_record_key(&self, left: &RecordDestination, right: &RecordDestination) -> bool {
        let get_key = |destination: &RecordDestination| destination.key.clone().map(|key| &self.batch.get_bytes()[key]);
        get_key(left) == get_key(right)
    }

    /// An event at the next position, without rows.
    #[inline]
    pub fn build_event<'a>(&self, op: Op, source: &'a EventSource, lsn: Lsn) -> ChangeEvent<'a> {
        ChangeEvent::new(op, source, lsn.0, self.next_position)
    }

    /// Writes the event, and after a delete its tombstone.
    #[inline]
    pub fn write_event(
        &mut self,
        tables: &mut TableSet,
        encoder: &TableEncoder,
        destination: RecordDestination,
        event: &ChangeEvent,
    ) -> Result<()> {
        let table = tables.registry.get_table(encoder.table_id);
        let counted_event;
        let event = if self.transaction_counter.is_counting(event.source.get_xid()) {
            let transaction_order = self.transaction_counter.count_table_event(table.get_name());
            counted_event = ChangeEvent { transaction_order, ..*event };
            &counted_event
        } else {
            event
        };
        if let Some(RecordKeying::Outbox(builder)) = encoder.keying.as_deref() {
            let key_hash = xxh3_128(self.get_row_identity(&destination).1);
            return self.write_outbox_row(tables, (encoder.table_id, builder), key_hash, event);
        }
        let record = encoder.encode_record(event, self.batch.get_bytes_mut())?;
        let (value, RecordDestination { scope, partition, key, .. }) = (record.get_value_range(), destination);
        let topic = &table.record.topics[scope.topic_index];
        let record_bytes =
            value.as_ref().map_or(0, Range::len) + key.as_ref().map_or(0, Range::len) + record.headers.len();
        if record_bytes > self.context.max_record_bytes {
            return Err(self.build_oversized_record_error(table.get_name(), &topic.name, record_bytes));
        }
        if !self.lookups.is_empty() && encoder.keying.is_none() {
            let bytes = self.batch.get_bytes();
            let identity = (scope, &bytes[key.clone().unwrap_or_default()]);
            let headers = Headers::from_packed(&bytes[record.headers.clone()]);
            let written = value.clone().map(|range| (&bytes[range], headers).into());
            self.lookups.record_write(identity, (&self.context.pipeline, encoder), event, written, &table.record)?;
        }
        let topic_id = self.router.open_topic(&mut self.batch, encoder, scope.topic_index, topic);
        let has_tombstone = event.op == Op::Delete && table.record.definition.sends_tombstones();
        let stamp = self.build_stamp(if event.op == Op::Delete { StampKind::Delete } else { StampKind::Change });
        if !matches!(record.value, EncodedValue::Skipped) {
            let stamp = stamp.map(|stamp| RecordStamp { precedes_tombstone: has_tombstone, ..stamp });
            let headers = self.add_stamp(record.headers, stamp);
            self.batch.push_record_with_headers(topic_id, partition, key.clone(), value, headers);
        }
        if has_tombstone {
            let headers = self.add_stamp(record.tombstone_headers, stamp.map(RecordStamp::to_tombstone));
            self.batch.push_record_with_headers(topic_id, partition, key, None, headers);
        }
        self.count_record();
        let counters = &mut self.outputs[table.id].counters;
        counters.event_counts[event.op as usize] += 1;
        counters.byte_count += record_bytes as u64;
        counters.unfit_count += u64::from(record.has_unfit);
        tables.lifecycle.record_write(table.id, event.op);
        Ok(())
    }

    /// Returns the error that writing `event` would. `buffer` is scratch space.
    pub fn check_event(
        &self,
        table: &RegisteredTable,
        encoder: &TableEncoder,
        event: &ChangeEvent,
        buffer: &mut Vec<u8>,
    ) -> Result<()> {
        buffer.clear();
        if let Some(((key_encoder, schema_id), row)) = encoder.key_encoder.as_ref().zip(event.after) {
            key_encoder
                .encode_key(*schema_id, row, buffer)
                .map_err(|error| add_table_context(error, table.get_name()))?;
        }
        encoder.encode_record(event, buffer)?;
        if buffer.len() > self.context.max_record_bytes {
            return Err(self.build_oversized_record_error(
                table.get_name(),
                &table.record.get_topic_label(),
                buffer.len(),
            ));
        }
        Ok(())
    }

    /// Writes a `t` event to each of the table's topics.
    pub fn write_truncate(
        &mut self,
        tables: &mut TableSet,
        encoder: &TableEncoder,
        source: &EventSource,
        lsn: Lsn,
    ) -> Result<()> {
        for topic_index in 0..tables.registry.get_table(encoder.table_id).record.topics.len() {
            let scope = encoder.build_scope(topic_index, 0);
            let destination = RecordDestination { scope, partition: 0, key: None, identity: 0..0 };
            self.write_event(tables, encoder, destination, &self.build_event(Op::Truncate, source, lsn))?;
        }
        Ok(())
    }

    /// Writes nothing unless the config names the message's prefix.
    pub fn write_logical_message(&mut self, message: &LogicalMessage, source: &EventSource) -> Result<(), StepError> {
        let context = &*self.context;
        let Some(prefix) = find_outbox_prefix(context, message.prefix) else {
            return Ok(self.write_included_message(message, source)?);
        };
        let outbox = match &self.outbox {
            Some(outbox) => outbox,
            None => {
                let encoder =
                    OutboxEncoder::from_options(&context.pipeline, &context.database, &context.config.messages);
                let topic = get_outbox_topic(&context.pipeline);
                let schema_id = match encoder.uses_registry() {
                    true => self.schema_ids.require_id(build_value_subject(&topic), encoder.build_schema())?,
                    false => 0,
                };
                let topic_id = self.router.declare_topic(&mut self.batch, &topic);
                self.outbox.insert(OutboxOutput { encoder, schema_id, topic_id })
            }
        };
        let bytes = self.batch.get_bytes_mut();
        let (start, lsn_and_position) = (bytes.len(), (message.lsn.0, self.next_position));
        outbox.encoder.encode_value(outbox.schema_id, (prefix, message.content), source, lsn_and_position, bytes);
        let value = start..bytes.len();
        if value.len() > context.max_record_bytes {
            return Err(build_oversized_message_error(context, prefix, value.len()).into());
        }
        let topic_id = outbox.topic_id;
        let headers = self.add_stamp(0..0, self.build_stamp(StampKind::Change));
        self.batch.push_record_with_headers(topic_id, 0, None, Some(value), headers);
        self.count_record();
        Ok(())
    }

    #[cold]
    fn build_oversized_record_error(&self, table: &TableName, topic: &str, record_bytes: usize) -> Error {
        let limit = self.context.max_record_bytes;
        Error::new(
            ErrorCode::RecordTooLarge,
            format!("a row of {table} encodes to a record of {record_bytes} bytes, over the limit of {limit}"),
            format!("raise `message.max.bytes` in [kafka] properties and `max.message.bytes` on the topic {topic}"),
        )
        .with_table(table)
    }
}

#[cold]
fn add_table_context(error: Error, table: &TableName) -> Error {
    error.with_context(table).with_table(table)
}

/// Covers everything but the table's name that the value schema depends on.
fn hash_columns(projection: &ColumnProjection, definition: &TableDefinition) -> u128 {
    let mut hasher = Xxh3::new();
    definition.message_options.hash(&mut hasher);
    projection.columns.iter().for_each(|column| (&column.name, &column.column_type, &column.facts).hash(&mut hasher));
    hasher.digest128()
}
