//! Gives a new table its topic and its key schema, and a known one new ones after a permitted incompatible change.
//!
//! No table is registered until the topics and schemas of all of them exist, so that the step can be repeated, and each
//! kind of request is made once for all tables.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::context::SequencerContext;
use super::io_request::{IoRequest, ProvisionedTopic, StepError, TopicRequest};
use super::record_writer::RecordWriter;
use super::retention::mark_rows_retained_if_inferred;
use super::table_registry::TableId;
use super::table_set::TableSet;
use crate::error::{Error, ErrorCode};
use crate::message::{build_key_subject, build_value_subject};
use crate::model::definition::TableDefinition;
use crate::model::field_history::FieldHistory;
use crate::model::lsn::Lsn;
use crate::model::repair::{Repair, RepairScope};
use crate::model::retention::Retention;
use crate::model::row::TableName;
use crate::model::table_phase::TablePhase;
use crate::model::table_progress::TableProgress;
use crate::model::table_record::{KeySchema, KeySchemaField, TableRecord, TopicRecord};
use crate::policy::{infer_adopted_removal, infer_earlier_rewrite};

/// A table for which the policy layer has returned `TransitionAction::Load`.
pub(super) struct TableRegistration<'a> {
    pub definition: &'a Arc<TableDefinition>,
    /// None for a new table.
    pub stored_id: Option<TableId>,
    pub requires_new_topics: bool,
    pub sends_rows: bool,
}

/// Keeps the results of its requests until the tables are registered.
pub(super) struct TableRegistrar {
    context: Arc<SequencerContext>,
    subject_prefixes: HashMap<TableName, String>,
    deleted_topics: HashSet<String>,
    /// By topic name.
    topics: HashMap<String, ProvisionedTopic>,
    /// Kafka's ids, by topic name.
    topic_ids: HashMap<String, String>,
}

impl TableRegistrar {
    pub fn new(context: Arc<SequencerContext>) -> Self {
        let (subject_prefixes, deleted_topics, topics, topic_ids) = Default::default();
        Self { context, subject_prefixes, deleted_topics, topics, topic_ids }
    }

    pub fn supply_deleted_topics(&mut self, topics: Vec<String>) {
        self.deleted_topics.extend(topics);
    }

    pub fn supply_topic(&mut self, name: String, topic: ProvisionedTopic) {
        self.topics.insert(name, topic);
    }

    pub fn supply_topic_id(&mut self, name: &str, topic_id: String) {
        self.topic_ids.insert(name.into(), topic_id);
    }

    /// The subject prefix of each table that is being registered.
    pub fn iter_assigned_topics(&self) -> impl Iterator<Item = (&str, &TableName)> {
        self.subject_prefixes.iter().map(|(table, prefix)| (prefix.as_str(), table))
    }

    /// `observed_lsn` was read after the definitions. It is None for a slot's first catalog, which is read before the
    /// slot is created, so that no change can have been missed.
    pub fn register_tables(
        &mut self,
        tables: &mut TableSet,
        writer: &mut RecordWriter,
        registrations: &[TableRegistration],
        observed_lsn: Option<Lsn>,
    ) -> Result<(), StepError> {
        self.require_topic_deletions(tables, writer, registrations)?;
        self.require_topics(tables, writer, registrations)?;
        self.require_schemas(writer, registrations)?;
        for registration in registrations {
            self.register_table(tables, writer, registration, observed_lsn);
        }
        self.deleted_topics.clear();
        self.topics.clear();
        self.topic_ids.clear();
        Ok(())
    }

    fn require_topic_deletions(
        &self,
        tables: &TableSet,
        writer: &RecordWriter,
        registrations: &[TableRegistration],
    ) -> Result<(), StepError> {
        let mut old_topics = Vec::new();
        for id in registrations.iter().filter(|table| table.requires_new_topics).filter_map(|table| table.stored_id) {
            let table = tables.registry.get_table(id);
            if table.record.definition.delivery.is_append_only() {
                continue;
            }
            if writer.get_router().has_written(id) {
                let cause =
                    format!("the topics of {} must be recreated, which requires a new producer", table.get_name());
                return Err(Error::without_mend(ErrorCode::SessionRestartRequired, cause)
                    .with_table(table.get_name())
                    .into());
            }
            let names = table.record.topics.iter().map(|topic| &topic.name);
            old_topics.extend(names.filter(|name| !self.deleted_topics.contains(*name)).cloned());
        }
        if old_topics.is_empty() { Ok(()) } else { Err(IoRequest::DeleteTopics(old_topics).into()) }
    }

    fn require_topics(
        &mut self,
        tables: &TableSet,
        writer: &mut RecordWriter,
        registrations: &[TableRegistration],
    ) -> Result<(), StepError> {
        let (mut requests, mut requested_topics) = (Vec::new(), HashSet::new());
        for &TableRegistration { definition, stored_id, .. } in registrations {
            if !self.subject_prefixes.contains_key(&definition.name) {
                let stored = stored_id.map(|id| &tables.registry.get_table(id).record);
                let subject_prefix = writer.get_router_mut().assign_table_topic(definition, stored)?;
                self.subject_prefixes.insert(definition.name.clone(), subject_prefix);
            }
            let topic = &self.subject_prefixes[&definition.name];
            let has_own_topic = definition.tenant_index.is_none() && !definition.delivery.is_outbox;
            if has_own_topic && !self.topics.contains_key(topic) && requested_topics.insert(topic.clone()) {
                requests.push(TopicRequest {
                    definition: Arc::clone(definition),
                    topic: topic.clone(),
                    partition_count: None,
                });
            }
        }
        if requests.is_empty() { Ok(()) } else { Err(IoRequest::CreateTopics(requests).into()) }
    }

    /// Includes the new tables' value schemas, as one request for all is much faster than one for each.
    fn require_schemas(&self, writer: &RecordWriter, registrations: &[TableRegistration]) -> Result<(), IoRequest> {
        let schemas = registrations.iter().flat_map(|table| {
            let value_schema =
                table.stored_id.is_none().then(|| self.build_first_value_schema(table.definition)).flatten();
            self.build_key_schema(table.definition).into_iter().chain(value_schema)
        });
        let missing: Vec<_> =
            schemas.filter(|(subject, schema)| writer.find_schema_id(subject, schema).is_none()).collect();
        if missing.is_empty() { Ok(()) } else { Err(IoRequest::RegisterSchemas(missing)) }
    }

    /// Returns the subject and the schema. None for a keyless table, and for keys without a schema id.
    fn build_key_schema(&self, definition: &TableDefinition) -> Option<(String, String)> {
        let encoder = definition.build_first_key_encoder(&self.context.pipeline).filter(|key| key.uses_registry())?;
        Some((build_key_subject(&self.subject_prefixes[&definition.name]), encoder.build_schema()))
    }

    fn build_first_value_schema(&self, definition: &TableDefinition) -> Option<(String, String)> {
        let (SequencerContext { pipeline, database, .. }, projection) =
            (&*self.context, definition.build_projection(None));
        let encoder = definition.build_value_encoder(pipeline, database, &projection, &mut FieldHistory::default());
        (encoder.uses_registry() && !definition.delivery.is_outbox)
            .then(|| (build_value_subject(&self.subject_prefixes[&definition.name]), encoder.build_schema()))
    }

    /// Also returns whether the table's own topic was found to have records.
    fn build_record(
        &mut self,
        tables: &TableSet,
        writer: &RecordWriter,
        registration: &TableRegistration,
        observed_lsn: Option<Lsn>,
    ) -> (TableRecord, bool) {
        let definition = registration.definition;
        let key_schema = (!definition.key.is_empty()).then(|| {
            let fields = definition.iter_key_columns().map(|column| KeySchemaField {
                column_names: vec![column.name.clone()],
                column_type: column.column_type.clone(),
            });
            let schema_id = self.build_key_schema(definition).map_or(0, |(subject, schema)| {
                writer.find_schema_id(&subject, &schema).expect("`require_schemas` has passed")
            });
            KeySchema { schema_id, fields: fields.collect(), first_table_name: None }
        });
        let name = self.subject_prefixes.remove(&definition.name).expect("`require_topics` has passed");
        let (topic, id) = (self.topics.get(&name).cloned(), self.topic_ids.get(&name).cloned());
        let mut record = TableRecord { key_schema, ..TableRecord::new(Arc::clone(definition), name.clone()) };
        if let Some(topic) = &topic {
            let partition_count = if definition.has_record_key() { topic.partition_count } else { 1 };
            record.topics.push(TopicRecord { name, partition_count, id, ..TopicRecord::default() });
        }
        if let Some(stored) = registration.stored_id.map(|id| &tables.registry.get_table(id).record) {
            (record.field_history, record.column_history) =
                (stored.field_history.clone(), stored.column_history.clone());
            record.previous_columns.clone_from(&stored.previous_columns);
            record.record_column_changes(&stored.definition, observed_lsn, writer.get_end_position());
            record.restricted_until_lsn = stored.restricted_until_lsn;
            if !registration.requires_new_topics {
                record.topics.clone_from(&stored.topics);
            }
        }
        // The records of a shared topic can all be those of other tables.
        (record, topic.is_some_and(|topic| topic.has_records) && !definition.delivery.is_topic_shared)
    }

    fn register_table(
        &mut self,
        tables: &mut TableSet,
        writer: &mut RecordWriter,
        registration: &TableRegistration,
        observed_lsn: Option<Lsn>,
    ) {
        let &TableRegistration { definition, stored_id, requires_new_topics, sends_rows } = registration;
        let (record, has_existing_records) = self.build_record(tables, writer, registration, observed_lsn);
        let id = tables.registry.upsert_record(record);
        let (table, is_new, is_slot_open) =
            (tables.registry.get_table(id), stored_id.is_none(), observed_lsn.is_some());
        if is_new {
            tables.lifecycle.add_table(table, TableProgress::default());
        }
        writer.reset_table(table);
        writer.get_router_mut().request_tenant_key_schemas(&table.record);

        let progress = tables.lifecycle.get_progress_mut(id);
        let had_records = progress.topic_has_records;
        // What this session has written may not have reached the topic yet.
        let has_records = has_existing_records || (had_records && !requires_new_topics);
        (progress.topic_has_records, progress.needs_sweep) = (has_records, has_records || is_slot_open);
        // Nothing shows in which format earlier records were written, so they are not compared.
        progress.repair = has_records.then(|| Repair::new("its topic has earlier records", RepairScope::EveryRow));
        progress.queued_repair = None;
        progress.filter_start_lsn = observed_lsn.filter(|_| !definition.expected_filters.is_empty());
        progress.may_be_awaiting_key |= is_new && is_slot_open && !has_records && definition.key.is_empty();
        if requires_new_topics {
            (progress.retention, progress.lost_topics) = (Retention::NoRetainedRows, Vec::new());
        }
        tables.lifecycle.set_phase(table, if sends_rows { TablePhase::Pending } else { TablePhase::Streaming });
        if !sends_rows && (had_records || has_records) && !definition.delivery.is_outbox {
            tables.lifecycle.mark_stale(table, "its topic is from before a change of key or a loss of state");
        }
        if is_new && has_records {
            mark_rows_retained_if_inferred(tables, id, infer_adopted_removal);
        } else if is_new && is_slot_open {
            mark_rows_retained_if_inferred(tables, id, infer_earlier_rewrite);
        }
    }
}
