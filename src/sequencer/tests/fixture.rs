//! Builds components with stored tables of two text columns, `id` and `note`, and pgoutput frames for them.

use std::sync::Arc;

use crate::config::Config;
use crate::message::{ChangeEvent, EventSource, Op};
use crate::model::checkpoint::Checkpoint;
use crate::model::column_type::ColumnType;
use crate::model::definition::{ColumnDefinition, KeyColumn, LeafTable, PublishedOperations, TableDefinition};
use crate::model::lsn::Lsn;
use crate::model::pipeline_state::PipelineState;
use crate::model::relation::{Relation, RelationColumn};
use crate::model::retention::Retention;
use crate::model::row::{Cell, TableName};
use crate::model::snapshot::Snapshot;
use crate::model::table_phase::TablePhase;
use crate::model::table_progress::TableProgress;
use crate::model::table_record::{KeySchema, KeySchemaField, TableRecord, TopicRecord};
use crate::sequencer::conflict_tracker::ConflictTracker;
use crate::sequencer::load::RowRepairs;
use crate::sequencer::record_writer::{RecordWriter, TableEncoder};
use crate::sequencer::stream::{
    ChangeProcessor, DeferredChanges, RelationCache, SourceTransaction, StreamDecoder, StreamEvent, TupleBuffers,
};
use crate::sequencer::table_registry::TableId;
use crate::sequencer::table_set::TableSet;
use crate::sequencer::toast_resolver::ToastResolver;
use crate::sequencer::{IoRequest, Limits, SequencerContext, StepError};

pub const FIRST_OID: u32 = 100;
pub const FIRST_POSITION: i64 = 1000;
const TEXT_OID: u32 = 25;
const COLUMN_NAMES: [&str; 2] = ["id", "note"];

pub fn build_context() -> SequencerContext {
    SequencerContext {
        pipeline: "p".into(),
        database: "db".into(),
        config: Arc::new(Config::default()),
        mask_secrets: Default::default(),
        server_version: 18,
        max_record_bytes: 1000,
        epoch: None,
        limits: Limits { max_streamed_keys: 4, max_chunk_tid_count: 10, ..Limits::default() },
    }
}

/// The definition of the keyed table `t{id}`.
pub fn build_definition(id: TableId) -> TableDefinition {
    let (name, oid) = (TableName::new("public", format!("t{id}")), FIRST_OID + id as u32);
    let columns = COLUMN_NAMES.iter().zip(1..).map(|(&name, number)| ColumnDefinition {
        number,
        name: name.into(),
        type_oid: TEXT_OID,
        base_type_oid: TEXT_OID,
        dimensions: 0,
        column_type: ColumnType::Text,
        is_encoded_as_text: false,
        masking: None,
        has_missing_value: false,
        enum_labels: None,
        nested_type_hash: 0,
        facts: None,
    });
    let leaf = LeafTable {
        oid,
        name: name.clone(),
        filenode: oid,
        membership_stamp: 0,
        is_fully_streamed: false,
        is_directly_readable: true,
    };
    TableDefinition {
        name,
        oid,
        is_partitioned: false,
        is_partition: false,
        operations: PublishedOperations { insert: true, update: true, delete: true, truncate: true },
        membership_stamp: 0,
        has_publication_entry: true,
        filter_oid: None,
        attributes_stamp: 0,
        columns: columns.collect(),
        withheld_columns: Vec::new(),
        has_column_list: false,
        last_column_number: 2,
        last_dropped_number: 0,
        key: vec![KeyColumn::default()],
        lacks_replica_identity: false,
        key_constraint_oid: None,
        leaves: vec![leaf],
        bindings: Vec::new(),
        is_restricted: false,
        expected_filters: Vec::new(),
        topic: None,
        tenant_index: None,
        constants: Default::default(),
        message_options: Default::default(),
        pattern_binding: Default::default(),
        delivery: Default::default(),
        traces: Default::default(),
        error: None,
    }
}

/// Each table is streaming, and its topic has records.
pub fn build_state(definitions: impl IntoIterator<Item = TableDefinition>) -> PipelineState {
    let mut state = PipelineState::default();
    for definition in definitions {
        let (name, topic) = (definition.name.clone(), format!("p.{}", definition.name));
        let field = KeySchemaField { column_names: vec!["id".into()], column_type: ColumnType::Text };
        let key_schema = KeySchema { schema_id: 1, fields: vec![field], first_table_name: None };
        let own_topic = TopicRecord { name: topic.clone(), partition_count: 1, ..TopicRecord::default() };
        let record = TableRecord {
            key_schema: (!definition.key.is_empty()).then_some(key_schema),
            topics: Vec::from_iter(definition.tenant_index.is_none().then_some(own_topic)),
            ..TableRecord::new(Arc::new(definition), topic)
        };
        let progress =
            TableProgress { topic_has_records: true, retention: Retention::NoRetainedRows, ..Default::default() };
        state.tables.insert(name.clone(), record);
        state.table_progress.insert(name, progress);
    }
    state
}

/// Every transaction below `xmax` is visible to it.
pub fn build_snapshot(xmax: u32) -> Snapshot {
    Snapshot { xmax, running_xids: Vec::new(), replay: None }
}

pub fn build_relation(id: TableId) -> Relation {
    let columns = COLUMN_NAMES.map(|name| RelationColumn {
        name: name.into(),
        type_oid: TEXT_OID,
        typmod: -1,
        is_in_identity: name == "id",
    });
    let TableDefinition { oid, name, .. } = build_definition(id);
    Relation { oid, name, replica_identity: b'd', columns: columns.into() }
}

pub fn build_copy_data(body: &[u8]) -> Vec<u8> {
    [&b"d"[..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

pub fn build_message_frame(parts: &[&[u8]]) -> Vec<u8> {
    build_copy_data(&[&b"w"[..], &[0; 24], &parts.concat()].concat())
}

/// A change of table 0. `markers` has the message's tag and its tuple's. A `note` of None is an unchanged TOAST value.
pub fn build_change_frame(markers: &[u8; 2], key: &str, note: Option<&str>) -> Vec<u8> {
    let encode_cell = |text: &str| [b"t", &(text.len() as u32).to_be_bytes()[..], text.as_bytes()].concat();
    let note = note.map_or(vec![b'u'], encode_cell);
    build_message_frame(&[&markers[..1], &FIRST_OID.to_be_bytes(), &[markers[1], 0, 2], &encode_cell(key), &note])
}

#[track_caller]
pub fn expect_request<T>(result: Result<T, StepError>) -> IoRequest {
    match result {
        Err(StepError::NeedsIo(request)) => request,
        Err(StepError::Failed(error)) => panic!("expected an IoRequest, got the error: {error}"),
        Ok(_) => panic!("expected an IoRequest, got a result"),
    }
}

pub struct ComponentFixture {
    pub context: Arc<SequencerContext>,
    pub tables: TableSet,
    pub writer: RecordWriter,
    pub conflicts: ConflictTracker,
    pub decoder: StreamDecoder,
    pub relations: RelationCache,
    pub toast: ToastResolver,
    pub row_repairs: RowRepairs,
    pub deferred: DeferredChanges,
}

impl ComponentFixture {
    /// No schema id has been supplied.
    pub fn from_state(context: SequencerContext, state: PipelineState) -> Self {
        let (context, checkpoint) = (Arc::new(context), Checkpoint::default());
        let tables = TableSet::new(&context, &checkpoint, state);
        Self {
            writer: RecordWriter::new(Arc::clone(&context), &tables.registry, FIRST_POSITION),
            conflicts: ConflictTracker::new(context.limits.max_streamed_keys),
            decoder: StreamDecoder::new(&checkpoint),
            relations: RelationCache::default(),
            toast: ToastResolver::default(),
            row_repairs: RowRepairs::new(&tables, context.limits.max_skipped_key_bytes),
            deferred: DeferredChanges::new(context.limits.max_deferred_bytes),
            tables,
            context,
        }
    }

    /// Table 0 is `definition`, and its schema id has been supplied.
    pub fn new(definition: TableDefinition) -> Self {
        let mut fixture = Self::from_state(build_context(), build_state([definition]));
        fixture.build_encoder();
        fixture
    }

    pub fn supply_schemas(&mut self, request: IoRequest) {
        let IoRequest::RegisterSchemas(schemas) = request else { panic!("expected schemas, got {request:?}") };
        schemas.iter().for_each(|(subject, schema)| self.writer.supply_schema_id(subject, schema, 2));
    }

    /// For table 0.
    pub fn build_encoder(&mut self) -> TableEncoder {
        let definition = self.tables.registry.get_definition(0);
        self.writer.build_definition_encoder(&mut self.tables.registry, 0, &definition).unwrap_or_else(|request| {
            self.supply_schemas(request);
            self.build_encoder()
        })
    }

    pub fn encode_key(&mut self, key: &str) -> Vec<u8> {
        self.build_encoder().encode_key(&[Cell::Text(key.as_bytes()), Cell::Null]).unwrap()
    }

    /// Writes an event of table 0 without recording its key.
    pub fn write_row(&mut self, op: Op, key: &str, note: &str) -> crate::error::Result<()> {
        let (encoder, source) = (self.build_encoder(), EventSource::default());
        let row = [key, note].map(|text| Cell::Text(text.as_bytes()));
        let destination = self.writer.build_destination(&mut self.tables, &encoder, &row)?;
        let (before, after) = if op == Op::Delete { (Some(&row[..]), None) } else { (None, Some(&row[..])) };
        let event = ChangeEvent { before, after, ..self.writer.build_event(op, &source, Lsn(1)) };
        self.writer.write_event(&mut self.tables, &encoder, destination, &event)
    }

    /// The number of events of table 0 with `op` since the last checkpoint.
    pub fn count_events(&mut self, op: Op) -> u64 {
        self.writer.get_counters_mut(0).event_counts[op as usize]
    }

    pub fn get_progress(&self) -> &TableProgress {
        self.tables.lifecycle.get_progress(0)
    }

    /// Takes table 0 through its writer barrier.
    pub fn start_reload(&mut self) {
        let TableSet { registry, lifecycle, .. } = &mut self.tables;
        lifecycle.schedule_reload(registry.get_table(0), "test");
        lifecycle.update_barriers(registry, &[], Lsn(0));
        lifecycle.start_ready_loads(registry, Lsn(0), self.writer.get_next_position());
        assert!(matches!(self.get_progress().phase, TablePhase::Loading { .. }));
    }

    /// Opens the transaction `xid`, whose commit LSN is `xid` too, and caches the Relation of every table.
    pub fn begin_transaction(&mut self, xid: u32) {
        self.decoder.begin_transaction(SourceTransaction { commit_lsn: Lsn(xid.into()), commit_time: 0, xid }, 0, 0);
        (0..self.tables.registry.get_tables().len()).for_each(|id| self.relations.add_relation(build_relation(id)));
        self.relations.clear_recent_relations();
    }

    pub fn borrow_processor(&mut self) -> ChangeProcessor<'_> {
        let Self { context, tables, writer, conflicts, decoder, relations, toast, row_repairs, deferred } = self;
        ChangeProcessor {
            context,
            decoder,
            relations,
            tables,
            writer,
            conflicts,
            toast_resolver: toast,
            row_repairs,
            deferred,
            replayed_oid: None,
        }
    }

    /// Processes the first of `frames`, which must be a change.
    pub fn process_change(&mut self, frames: &[u8]) -> Result<(), StepError> {
        let Some(StreamEvent::Change { change, lsn }) = self.decoder.decode_frame(&mut &*frames, 0)? else {
            panic!("the first frame is not a change")
        };
        self.borrow_processor().process_change(&change, lsn, &mut TupleBuffers::default(), frames)?;
        self.decoder.consume_frame();
        Ok(())
    }
}
