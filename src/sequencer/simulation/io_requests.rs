//! Serves the sequencer's I/O requests, and passes its records to the Kafka model.
//!
//! The checks here apply to uncommitted records too, because a `read_uncommitted` consumer can read them.

use std::sync::Arc;

use memchr::memmem;

use super::catalog::parse_topic_name;
use super::driver::SimulationDriver;
use super::kafka::ProducedRecord;
use super::partition_logs::LogEntryKind;
use super::record::{NULL_INTEGER, SimulatedRecord, decode_key_values, decode_outbox_message};
use super::schema::WITHHELD_MARKER;
use super::{Mutation, RarePath, SimulationResult, ensure};
use crate::message::{LiveRecord, RecordDecoder};
use crate::model::batch::BatchRecord;
use crate::model::topic_read::LookupRequest;
use crate::sequencer::{IoRequest, ProvisionedTopic, StepError};

impl SimulationDriver {
    /// Produces the records of a call, and serves its request if that is possible now. A later step repeats the call.
    pub fn finish_step(&mut self, result: Result<(), StepError>) -> SimulationResult {
        self.produce_batch()?;
        match result {
            Ok(()) => Ok(()),
            Err(StepError::NeedsIo(request)) => self.serve_request(request),
            Err(StepError::Failed(error)) => Err(error.to_string()),
        }
    }

    fn serve_request(&mut self, request: IoRequest) -> SimulationResult {
        match request {
            IoRequest::PollCatalog => {}
            IoRequest::AcquireEventTopics(_) => unreachable!("the simulation has no event topics"),
            IoRequest::Reread(request) => self.reread_rows(request),
            IoRequest::Lookup(request) => self.look_up_records(*request)?,
            IoRequest::ExportSnapshot { required_xids, .. } => self.export_snapshot(&required_xids),
            IoRequest::DeleteTopics(topics) => {
                self.taken_paths.insert(RarePath::TopicDeletion);
                self.kafka.topics.retain(|name, _| !topics.contains(name));
                self.kafka.partition_logs.iter_mut().for_each(|logs| logs.delete_topics(&topics));
                self.sequencer.supply_deleted_topics(topics);
            }
            IoRequest::CreateTopics(requests) => {
                for request in requests {
                    let topic = self.kafka.create_topic(&request.topic, request.partition_count);
                    let topic =
                        ProvisionedTopic { partition_count: topic.partition_count, has_records: topic.has_records };
                    self.taken_paths.extend(request.partition_count.map(|_| RarePath::PendingTenantTopic));
                    self.sequencer.supply_topic(request, topic);
                }
            }
            IoRequest::RegisterSchemas(schemas) => {
                for (subject, schema) in schemas {
                    let schema_id = self.kafka.registry.register_schema(&subject, &schema);
                    self.sequencer.supply_schema(&subject, &schema, schema_id);
                }
            }
        }
        Ok(())
    }

    fn look_up_records(&mut self, request: LookupRequest) -> SimulationResult {
        self.taken_paths.insert(RarePath::Lookup);
        if !self.has_mutation(Mutation::LookupBeforeCommit) {
            self.commit_all_records()?;
        }
        let result_count = if request.needs_values { self.rng.usize(1..4) } else { usize::MAX };
        let records = request.keys.iter().take(result_count).map(|(scope, key)| {
            let records = self.kafka.topics[&request.topics[scope.topic_index].name].iter_key_records(key);
            let mut records =
                records.filter(|(record, _)| scope.partition.is_none_or(|number| number == record.partition));
            let (record, value) = records.next().filter(|(record, _)| record.op != b'd')?;
            let decoder = RecordDecoder::new(self.kafka.registry.get_schema(value)).unwrap();
            Some(LiveRecord::from_value(record.position, Arc::new(decoder), value.into()))
        });
        let records = records.collect();
        self.sequencer.supply_lookups(request, records);
        Ok(())
    }

    pub fn produce_batch(&mut self) -> SimulationResult {
        while !self.has_mutation(Mutation::PendingResourcesSkipped)
            && let Some(request) = self.sequencer.take_pending_resources()
        {
            self.serve_request(request)?;
        }
        self.store_write_ahead_records()?;
        let is_repair_chunk = std::mem::take(&mut self.session.has_written_repair_chunk);
        let batch = std::mem::take(self.sequencer.get_batch_mut());
        let has_leak = !batch.is_empty() && memmem::find(batch.get_bytes(), WITHHELD_MARKER.as_bytes()).is_some();
        ensure!(!has_leak, "a withheld value was sent: {}", batch.get_bytes().escape_ascii());
        self.session.topic_names.extend(batch.get_topics().iter().map(|(id, name)| (id.0, name.clone())));
        let mut records = batch.iter_records();
        while let Some(record) = records.next() {
            let topic = self.session.topic_names[&record.topic.0].clone();
            if topic.ends_with(".outbox") {
                let (version, position) = decode_outbox_message(record.value.unwrap());
                self.produce_log_entry(&topic, record, LogEntryKind::Other, Some(position))?;
                self.kafka.open_transaction.records.push(ProducedRecord::Outbox { version, position });
                continue;
            } else if record.value.is_none() && self.delivery.is_some() {
                self.produce_log_entry(&topic, record, LogEntryKind::Tombstone, None)?;
                continue;
            }
            let mut decoded = self.decode_table_record(&topic, record)?;
            decoded.is_from_repair = is_repair_chunk && decoded.op == b'r';
            let kind =
                if decoded.op == b'd' && record.key.is_some() { LogEntryKind::Delete } else { LogEntryKind::Other };
            self.produce_log_entry(&topic, record, kind, Some(decoded.position))?;
            // Otherwise the partition's log checks it.
            if kind == LogEntryKind::Delete && self.delivery.is_none() {
                let tombstone = records.next().map(|next| (next.topic, next.partition, next.key, next.value));
                let expected = (record.topic, record.partition, record.key, None);
                ensure!(tombstone == Some(expected), "no tombstone follows {decoded:?}");
            }
            let produced =
                ProducedRecord::Table { topic, record: Box::new(decoded), value: record.value.unwrap().into() };
            self.kafka.open_transaction.records.push(produced);
        }
        Ok(())
    }

    fn decode_table_record(&mut self, topic_name: &str, record: BatchRecord) -> SimulationResult<SimulatedRecord> {
        let (registry, value) = (&self.kafka.registry, record.value.ok_or("a tombstone follows no delete")?);
        let topic = self.kafka.topics.get_mut(topic_name).filter(|topic| record.partition < topic.partition_count);
        topic.ok_or(format!("{topic_name} has no partition {}", record.partition))?.has_records = true;
        for (suffix, framed) in [("key", record.key), ("value", Some(value))] {
            let is_registered =
                framed.is_none_or(|framed| registry.is_registered(format!("{topic_name}-{suffix}"), framed));
            ensure!(is_registered, "a record's schema is not registered under {topic_name}-{suffix}");
        }

        let decoded =
            SimulatedRecord::from_envelope(record.partition, record.key, value, registry.get_column_names(value));
        if let Some(row) = decoded.after.as_ref().map(|row| row.integers) {
            let (table_index, tenant) = parse_topic_name(topic_name).unwrap();
            let is_durable = |version| version == NULL_INTEGER || self.server.is_durable(version);
            ensure!(is_durable(row.version) && is_durable(row.toast_version), "not durable: {decoded:?}");
            let is_in_filter = decoded.is_streamed || self.session.known_filters[table_index].includes_row(&row);
            ensure!(is_in_filter, "outside the row filter: {decoded:?}");
            ensure!(tenant.is_none_or(|tenant| tenant == row.tenant), "sent to {topic_name}: {decoded:?}");
            let is_key_correct = record.key.is_none_or(|key| [row.id, row.tenant].starts_with(&decode_key_values(key)));
            ensure!(is_key_correct, "the key differs from the row: {decoded:?}");
        }
        Ok(decoded)
    }
}
