//! Writes the records that belong to no table's topic, and acquires their topics on first use.
//!
//! Such a record can arise in the middle of a chunk, where no step can be repeated. So one that lacks its topic or a
//! schema id is queued, with all that follow it, until the batch is handed over.

use std::collections::{BTreeSet, HashMap, VecDeque};

use super::schema_ids::SchemaIds;
use super::topic_router::TopicRouter;
use crate::error::{Error, ErrorCode, Result};
use crate::message::{EventPartEncoder, EventRecord, build_key_subject, build_value_subject, select_partition};
use crate::model::batch::{Batch, TopicId};
use crate::sequencer::context::SequencerContext;
use crate::sequencer::io_request::{EventTopicRequest, IoRequest};

/// The components that writing an event record borrows.
pub(super) struct EventTarget<'a> {
    pub context: &'a SequencerContext,
    pub batch: &'a mut Batch,
    pub router: &'a mut TopicRouter,
    pub schema_ids: &'a SchemaIds,
}

struct EventTopic {
    id: TopicId,
    /// None until the topic is acquired in this session.
    partition_count: Option<i32>,
}

#[derive(Default)]
pub struct EventQueue {
    topics: HashMap<String, EventTopic>,
    /// The topics that this pipeline has acquired in any session.
    recorded_topics: BTreeSet<String>,
    has_unsaved_topics: bool,
    /// Each with its topic.
    records: VecDeque<(String, EventRecord)>,
}

impl EventQueue {
    pub fn set_recorded_topics(&mut self, topics: Vec<String>) {
        self.recorded_topics = topics.into_iter().collect();
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub fn supply_topic(&mut self, name: &str, partition_count: i32) {
        self.topics.get_mut(name).expect("the topic was requested").partition_count = Some(partition_count);
        self.has_unsaved_topics |= self.recorded_topics.insert(name.into());
    }

    pub(super) fn iter_recorded_topics(&self) -> impl Iterator<Item = &String> {
        self.recorded_topics.iter()
    }

    /// None if the state has all recorded topics.
    pub fn take_unsaved_topics(&mut self) -> Option<Vec<String>> {
        std::mem::take(&mut self.has_unsaved_topics).then(|| self.recorded_topics.iter().cloned().collect())
    }

    pub(super) fn add_record(&mut self, target: &mut EventTarget, topic: &str, record: EventRecord) -> Result<()> {
        if !self.topics.contains_key(topic) {
            self.declare_topic(target, topic)?;
        }
        if !(self.is_empty() && self.try_write_record(target, topic, &record)?) {
            self.records.push_back((topic.into(), record));
        }
        Ok(())
    }

    #[cold]
    fn declare_topic(&mut self, target: &mut EventTarget, topic: &str) -> Result<()> {
        let max_topics = target.context.config.topics.max_per_table;
        let new_topic_count = self.topics.keys().filter(|name| !self.recorded_topics.contains(*name)).count();
        if !self.recorded_topics.contains(topic) && self.recorded_topics.len() + new_topic_count >= max_topics {
            let cause = format!("the outbox routers need more than {max_topics} topics");
            let mend = "raise max_per_table under [topics], if the cluster can hold the topics";
            return Err(Error::new(ErrorCode::TooManyTenants, cause, mend));
        }
        if !target.router.reserve_event_topic(topic) {
            let cause = format!("an event is routed to the topic {topic:?}, whose name is empty or is in use");
            let mend = "change `topic` under [[outbox.routers]], [transactions], [heartbeats] or the table that has \
                        that topic, or add a route for it";
            return Err(Error::new(ErrorCode::TopicNameConflict, cause, mend));
        }
        let id = target.router.declare_topic(target.batch, topic);
        self.topics.insert(topic.into(), EventTopic { id, partition_count: None });
        Ok(())
    }

    /// Writes the queued records, or returns what they all lack.
    pub(super) fn write_queued_records(&mut self, target: &mut EventTarget) -> Result<Option<IoRequest>> {
        while let Some((topic, record)) = self.records.front() {
            if !self.try_write_record(target, topic, record)? {
                return Ok(Some(self.build_request(target.schema_ids)));
            }
            self.records.pop_front();
        }
        Ok(None)
    }

    fn build_request(&self, schema_ids: &SchemaIds) -> IoRequest {
        let unacquired = self.topics.iter().filter(|(_, topic)| topic.partition_count.is_none());
        let requests = Vec::from_iter(unacquired.map(|(name, _)| EventTopicRequest {
            topic: name.clone(),
            is_recorded: self.recorded_topics.contains(name),
        }));
        if !requests.is_empty() {
            return IoRequest::AcquireEventTopics(requests);
        }
        let parts =
            self.records.iter().flat_map(|(topic, record)| list_registered_parts(topic, record).into_iter().flatten());
        let schemas = parts.filter_map(|(subject, part)| Some((subject, part.schema.as_ref()?)));
        let missing: BTreeSet<_> =
            schemas.filter(|(subject, schema)| schema_ids.find_id(subject, schema).is_none()).collect();
        IoRequest::RegisterSchemas(missing.into_iter().map(|(subject, schema)| (subject, schema.clone())).collect())
    }

    /// Returns false, and writes nothing, if the record lacks its topic or a schema id.
    fn try_write_record(&self, target: &mut EventTarget, topic: &str, record: &EventRecord) -> Result<bool> {
        let find_schema_id = |part: Option<(String, &EventPartEncoder)>| match part {
            Some((subject, EventPartEncoder { schema: Some(schema), .. })) => {
                target.schema_ids.find_id(&subject, schema)
            }
            _ => Some(0),
        };
        let (&EventTopic { id, partition_count: Some(partition_count) }, [Some(key_id), Some(value_id)]) =
            (&self.topics[topic], list_registered_parts(topic, record).map(find_schema_id))
        else {
            return Ok(false);
        };
        let bytes = target.batch.get_bytes_mut();
        let start = bytes.len();
        let ranges = record.append_to_buffer(key_id, value_id, bytes);
        let (record_bytes, limit) = (bytes.len() - start, target.context.max_record_bytes);
        if record_bytes > limit {
            let cause = format!("an event encodes to a record of {record_bytes} bytes, over the limit of {limit}");
            let mend =
                format!("raise `message.max.bytes` in [kafka] properties and `max.message.bytes` on the topic {topic}");
            return Err(Error::new(ErrorCode::RecordTooLarge, cause, mend));
        }
        let partition = match (record.partition, ranges.key.clone()) {
            (Some(partition), _) if (0..partition_count.into()).contains(&partition) => partition as i32,
            (Some(_), _) => {
                let cause =
                    format!("an outbox event names a partition that the topic {topic} lacks; it has {partition_count}");
                let mend = "add partitions to the topic, or remove the router's `partition` field";
                return Err(Error::new(ErrorCode::TopicPartitionsTooFew, cause, mend));
            }
            (None, Some(key)) => select_partition(&bytes[key], partition_count),
            (None, None) => 0,
        };
        target.batch.push_record_with_headers(id, partition, ranges.key, ranges.value, ranges.headers);
        record.timestamp_millis.inspect(|&millis| target.batch.set_last_timestamp(millis));
        Ok(true)
    }
}

/// The subject and the encoder of the key and of the value, if that has a registered schema.
fn list_registered_parts<'a>(topic: &str, record: &'a EventRecord) -> [Option<(String, &'a EventPartEncoder)>; 2] {
    let has_schema = |part: &&EventPartEncoder| part.schema.is_some();
    [
        record.key.as_deref().filter(has_schema).map(|part| (build_key_subject(topic), part)),
        record.value.as_deref().filter(has_schema).map(|part| (build_value_subject(topic), part)),
    ]
}
