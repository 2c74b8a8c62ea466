//! Selects a row's topic among its table's: one, or one for each tenant.
//!
//! A tenant's first row cannot wait for its topic, as it may be in the middle of a chunk. So the row is written at
//! once, and the topic and its subjects are pending until the batch is handed over, which also creates many in one
//! request.

use std::sync::Arc;

use hashbrown::HashMap;

use super::encoder::TableEncoder;
use crate::error::{Error, ErrorCode, Result};
use crate::message::{
    EncodedColumn, KeyEncoder, build_key_subject, build_tenant_label, build_value_subject, escape_invalid_utf8,
};
use crate::model::batch::{Batch, TopicId};
use crate::model::definition::TableDefinition;
use crate::model::row::Cell;
use crate::model::table_record::{TableRecord, TopicRecord};
use crate::policy::{ColumnProjection, TopicNames};
use crate::sequencer::context::SequencerContext;
use crate::sequencer::io_request::{IoRequest, TopicRequest};
use crate::sequencer::table_registry::{RegisteredTable, TableId};
use crate::sequencer::table_set::TableSet;

/// A longer tenant value is not cached, which bounds the cache in bytes.
const MAX_CACHED_TENANT_BYTES: usize = 256;
/// The sentinel for a null tenant. No text value contains a NUL.
const NULL_TENANT: &str = "\0";

/// What this session has done for one topic.
#[derive(Clone, Copy, Default)]
struct TopicHandle {
    /// Set by the first record.
    id: Option<TopicId>,
    /// For a tenant's topic, the last value schema that was requested for its subject.
    value_schema_id: Option<u32>,
    was_added_during_load: bool,
}

#[derive(Default)]
struct TableTopics {
    /// One for each topic of the table's record.
    handles: Vec<TopicHandle>,
    indexes_by_tenant: HashMap<Box<[u8]>, usize>,
}

pub struct TopicRouter {
    context: Arc<SequencerContext>,
    names: TopicNames,
    /// Indexed by [`TableId`].
    tables: Vec<TableTopics>,
    /// The topic with the id `n` has the index `n - 1`.
    declared_topics: Vec<String>,
    pending_topics: Vec<TopicRequest>,
    pending_schemas: Vec<(String, String)>,
}

impl TopicRouter {
    pub fn new(context: Arc<SequencerContext>) -> Self {
        Self {
            names: TopicNames::new(&context.pipeline),
            context,
            tables: Vec::new(),
            declared_topics: Vec::new(),
            pending_topics: Vec::new(),
            pending_schemas: Vec::new(),
        }
    }

    /// See [`TopicNames::assign_table_topic`].
    pub fn assign_table_topic(&mut self, definition: &TableDefinition, stored: Option<&TableRecord>) -> Result<String> {
        self.names.assign_table_topic(definition, stored)
    }

    /// See [`TopicNames::reserve_event_topic`].
    pub fn reserve_event_topic(&mut self, topic: &str) -> bool {
        self.names.reserve_event_topic(topic)
    }

    /// For a new table, or one whose record was replaced.
    pub fn reset_table(&mut self, table: &RegisteredTable) {
        self.tables.resize_with(self.tables.len().max(table.id + 1), TableTopics::default);
        let handles = vec![TopicHandle::default(); table.record.topics.len()];
        self.tables[table.id] = TableTopics { handles, indexes_by_tenant: HashMap::new() };
        self.names.reserve_stored_topics(&table.record);
    }

    /// For a topic that is being appended to the table's record.
    pub fn add_adopted_topic(&mut self, id: TableId, topic: &str) {
        self.names.reserve_topic(topic);
        self.tables[id].handles.push(TopicHandle::default());
    }

    /// For a table that has a new key schema and keeps its tenants' topics.
    pub fn request_tenant_key_schemas(&mut self, record: &TableRecord) {
        if let Some(schema) =
            record.definition.tenant_index.and_then(|_| build_stored_key_schema(record, &self.context.pipeline))
        {
            self.pending_schemas
                .extend(record.topics.iter().map(|topic| (build_key_subject(&topic.name), schema.clone())));
        }
    }

    /// Whether the producer has been given a record of the table.
    pub fn has_written(&self, id: TableId) -> bool {
        self.tables[id].handles.iter().any(|handle| handle.id.is_some())
    }

    pub fn was_added_during_load(&self, table: &RegisteredTable, topic: &str) -> bool {
        let mut topics = table.record.topics.iter().zip(&self.tables[table.id].handles);
        topics.any(|(record, handle)| handle.was_added_during_load && record.name == topic)
    }

    /// Returns the index of the topic for `row`, and adds one for a new tenant.
    #[inline]
    pub fn route_row(&mut self, tables: &mut TableSet, encoder: &TableEncoder, row: &[Cell]) -> Result<usize> {
        let Some(tenant_cell) = encoder.tenant_cell_index else { return Ok(0) };
        let tenant = if let Some(Cell::Text(text)) = row.get(tenant_cell) { *text } else { NULL_TENANT.as_bytes() };
        match self.tables[encoder.table_id].indexes_by_tenant.get(tenant) {
            Some(&topic_index) => Ok(topic_index),
            None => self.route_uncached_tenant(tables, encoder.table_id, tenant),
        }
    }

    /// As `route_row`, but it adds no topic. `tenant` is None for a table without a tenant column.
    pub fn find_topic_index(&self, table: &RegisteredTable, tenant: Option<Cell>) -> Option<usize> {
        let label = match tenant {
            None => return Some(0),
            Some(Cell::Unchanged) => return None,
            Some(Cell::Text(text)) if let Some(&index) = self.tables[table.id].indexes_by_tenant.get(text) => {
                return Some(index);
            }
            Some(cell) => build_tenant_label(cell.as_str()),
        };
        find_tenant_topic(&table.record, &label)
    }

    #[cold]
    fn route_uncached_tenant(&mut self, tables: &mut TableSet, id: TableId, tenant: &[u8]) -> Result<usize> {
        let label = build_tenant_label(Some(&*escape_invalid_utf8(tenant)).filter(|text| *text != NULL_TENANT));
        let topic_index = match find_tenant_topic(&tables.registry.get_table(id).record, &label) {
            Some(topic_index) => topic_index,
            None => self.add_tenant_topic(tables, id, label)?,
        };
        if tenant.len() <= MAX_CACHED_TENANT_BYTES {
            self.tables[id].indexes_by_tenant.insert(tenant.into(), topic_index);
        }
        Ok(topic_index)
    }

    fn add_tenant_topic(&mut self, tables: &mut TableSet, id: TableId, label: String) -> Result<usize> {
        let (table, definition, config) =
            (tables.get_stored_table(id), tables.registry.get_definition(id), &self.context.config);
        let (topic_index, max_topics) = (table.record.topics.len(), config.topics.max_per_table);
        if topic_index >= max_topics {
            let cause =
                format!("{} has more than {max_topics} tenants, and each tenant needs a topic", definition.name);
            let mend = "raise max_per_table under [topics], if the cluster can hold the topics";
            return Err(Error::new(ErrorCode::TooManyTenants, cause, mend).with_table(&definition.name));
        }
        let name = self.names.assign_tenant_topic(&definition, &label)?;
        let configured_count = definition.get_settings(config).partitions.or(config.topics.partitions);
        let partition_count = configured_count.filter(|_| definition.has_record_key()).unwrap_or(1);
        let key_schema = build_stored_key_schema(table.record, &self.context.pipeline);
        self.pending_schemas.extend(key_schema.map(|schema| (build_key_subject(&name), schema)));
        self.pending_topics.push(TopicRequest {
            definition,
            topic: name.clone(),
            partition_count: Some(partition_count),
        });
        let handle = TopicHandle { was_added_during_load: table.has_unfinished_load(), ..TopicHandle::default() };
        self.tables[id].handles.push(handle);
        let topic = TopicRecord { name, partition_count, tenant: Some(label), ..TopicRecord::default() };
        tables.registry.update_record(id, |record| record.topics.push(topic));
        Ok(topic_index)
    }

    /// Returns the id of `topic`, which is at `topic_index` in the encoder's table, and declares it in `batch` at
    /// first.
    #[inline]
    pub fn open_topic(
        &mut self,
        batch: &mut Batch,
        encoder: &TableEncoder,
        topic_index: usize,
        topic: &TopicRecord,
    ) -> TopicId {
        let handle = &mut self.tables[encoder.table_id].handles[topic_index];
        // A schema has one id under every subject, so the record need not wait for this registration.
        let schema_id = encoder.value_schema_id;
        if topic.tenant.is_some()
            && encoder.value_encoder.uses_registry()
            && handle.value_schema_id.replace(schema_id) != Some(schema_id)
        {
            self.pending_schemas.push((build_value_subject(&topic.name), encoder.value_encoder.build_schema()));
        }
        handle.id.unwrap_or_else(|| self.declare_table_topic(batch, (encoder.table_id, topic_index), &topic.name))
    }

    /// As `open_topic`, for a record without a value.
    #[cold]
    pub fn declare_table_topic(
        &mut self,
        batch: &mut Batch,
        (id, topic_index): (TableId, usize),
        name: &str,
    ) -> TopicId {
        let topic_id = self.tables[id].handles[topic_index].id.unwrap_or_else(|| self.declare_topic(batch, name));
        *self.tables[id].handles[topic_index].id.insert(topic_id)
    }

    #[cold]
    pub fn declare_topic(&mut self, batch: &mut Batch, name: &str) -> TopicId {
        self.declared_topics.push(name.into());
        let topic_id = TopicId(self.declared_topics.len() as u32);
        batch.add_topic(topic_id, name);
        topic_id
    }

    /// `topic_id` must be from `declare_topic`.
    pub fn get_topic_name(&self, topic_id: TopicId) -> &str {
        &self.declared_topics[topic_id.0 as usize - 1]
    }

    pub fn take_pending_resources(&mut self) -> Option<IoRequest> {
        if !self.pending_topics.is_empty() {
            return Some(IoRequest::CreateTopics(std::mem::take(&mut self.pending_topics)));
        }
        (!self.pending_schemas.is_empty())
            .then(|| IoRequest::RegisterSchemas(std::mem::take(&mut self.pending_schemas)))
    }
}

fn find_tenant_topic(record: &TableRecord, label: &str) -> Option<usize> {
    record.topics.iter().position(|topic| topic.tenant.as_deref() == Some(label))
}

/// The schema whose id is in the table's keys. None if they have no id.
fn build_stored_key_schema(record: &TableRecord, pipeline: &str) -> Option<String> {
    if !record.definition.delivery.message_key.is_empty() {
        let encoder = record.definition.build_first_key_encoder(pipeline)?;
        return encoder.uses_registry().then(|| encoder.build_schema());
    }
    if record.definition.message_options.has_described_keys() {
        let (encoder, _) = record.build_key_encoder(pipeline, &record.definition.build_projection(None))?;
        return encoder.uses_registry().then(|| encoder.build_schema());
    }
    let schema = record.key_schema.as_ref()?;
    let columns =
        schema.fields.iter().map(|field| EncodedColumn::new(0, &field.column_names[0], field.column_type.clone()));
    let projection = ColumnProjection {
        key_indexes: (0..schema.fields.len()).collect(),
        columns: columns.collect(),
        ..Default::default()
    };
    let key_columns = record.definition.append_constants(projection).list_key_columns();
    let table_name = schema.first_table_name.as_ref().unwrap_or(&record.definition.name);
    Some(KeyEncoder::new(pipeline, table_name, &key_columns).build_schema())
}
