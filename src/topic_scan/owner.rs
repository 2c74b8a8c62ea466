//! Determines who wrote a topic's records, because a sweep or a teardown must not delete another writer's.

use std::ops::ControlFlow;

use serde_json::Value as Json;

use super::decoders::DecoderCache;
use crate::error::{Error, ErrorCode, Result};
use crate::kafka::{Cluster, ConsumedRecord, ReadLimit, TopicReader, run_on_thread};
use crate::message::{
    POSITION_HEADER, RecordDecoder, RecordProvenance, has_pipeline_metadata, read_schema_id, to_avro_name,
};
use crate::model::headers::Headers;
use crate::model::row::TableName;
use crate::model::takeover::TakeoverOffsets;
use crate::registry::SchemaRegistry;

/// Who wrote a topic's committed records.
#[derive(Clone, Debug, PartialEq)]
pub enum TopicOwnership {
    Empty,
    /// A pipeline of this name wrote all records that were read.
    Own(OwnRecordMarker),
    /// `writer` is a noun phrase that follows "the records of" in an error.
    Foreign {
        writer: String,
    },
}

/// What the oldest record of a pipeline's own topic says about its table.
#[derive(Clone, Debug, PartialEq)]
pub enum OwnRecordMarker {
    SchemaId(u32),
    /// None for an outbox message, and for a record that Debezium wrote.
    Table(Option<TableName>),
}

/// Which records of a topic are read. Reading always ends at the first foreign one.
#[derive(Clone, Copy, PartialEq)]
pub enum InspectionScope {
    /// Each partition's oldest value.
    Oldest,
    /// Each partition's oldest and newest value. It does not wait for open transactions, which may be this process's.
    OldestAndNewest,
    All,
}

/// Returns the content of each of `topics`, which are names with partition counts.
///
/// Without a `registry`, a value is the pipeline's own if it ends in pgsluice's metadata fields, and tombstones are
/// ignored. A flat value has no pipeline name among those fields, so it could be another pipeline's.
/// The records below `takeover_offsets` count as the pipeline's own.
pub async fn inspect_topics(
    pipeline_name: &str,
    topics: &[(String, i32)],
    takeover_offsets: TakeoverOffsets,
    extent: InspectionScope,
    cluster: &Cluster,
    registry: Option<&SchemaRegistry>,
) -> Result<Vec<TopicOwnership>> {
    if topics.is_empty() {
        return Ok(Vec::new());
    }
    let topics: Vec<_> = topics.iter().cloned().zip(cluster.has_records(topics).await?).collect();
    let mut classifier = RecordClassifier {
        pipeline_name: pipeline_name.into(),
        decoders: registry.cloned().map(DecoderCache::new),
        takeover_offsets,
    };
    let mut reader = TopicReader::new(cluster);
    let mut contents: Vec<_> = run_on_thread(move || {
        let inspect_topic = |((topic, partition_count), has_records): ((String, i32), bool)| {
            classifier.inspect_topic(&mut reader, &topic, if has_records { partition_count } else { 0 }, extent)
        };
        topics.into_iter().map(inspect_topic).collect()
    })
    .await?;
    // Kafka Connect's key schemas have the same names as pgsluice's, and a topic of tombstones has only keys.
    for content in &mut contents {
        if let (TopicOwnership::Own(OwnRecordMarker::SchemaId(schema_id)), Some(registry)) = (&content, registry)
            && registry.find_schema(*schema_id).await?.is_some_and(|schema| is_connect_schema(&schema))
        {
            *content = TopicOwnership::from_other_program();
        }
    }
    Ok(contents)
}

const OTHER_PROGRAM: &str = "another program, or of a pipeline with another registry";

pub fn build_foreign_topic_error(topic: &str, writer: &str) -> Error {
    let cause = format!("the topic {topic} holds the records of {writer}");
    Error::new(ErrorCode::TopicForeign, cause, "give this pipeline another --name, or the table another `topic`")
}

/// Checks each value of a partition whose keys may be deleted, in order.
pub struct WriterCheck {
    own_name: String,
    has_seen_value: bool,
}

impl WriterCheck {
    pub fn new(pipeline_name: &str) -> Self {
        Self { own_name: to_avro_name(pipeline_name), has_seen_value: false }
    }

    pub fn has_seen_value(&self) -> bool {
        self.has_seen_value
    }

    /// `decoder` is `None` if the value could not be decoded. A stray record in the pipeline's own topic is accepted.
    pub fn check_value(&mut self, record: ConsumedRecord<'_>, decoder: Option<&RecordDecoder>) -> Result<()> {
        let is_oldest_value = !std::mem::replace(&mut self.has_seen_value, true);
        match decoder.map(RecordDecoder::get_schema_owner) {
            Some(Some(owner)) if owner != self.own_name => {
                Err(build_foreign_topic_error(record.topic, &format!("the pipeline {owner}")))
            }
            None if is_oldest_value
                || record.value.is_some_and(is_change_event)
                || record.headers.find_value(POSITION_HEADER).is_some() =>
            {
                Err(build_foreign_topic_error(record.topic, OTHER_PROGRAM))
            }
            _ => Ok(()),
        }
    }
}

/// Whether a value that pgsluice did not write is another tool's change event, rather than an unrelated record.
fn is_change_event(value: &[u8]) -> bool {
    let has_envelope = |json: Json| ["op", "__op", "payload"].iter().any(|name| json.get(name).is_some());
    read_schema_id(value).is_ok() || serde_json::from_slice(value).is_ok_and(has_envelope)
}

fn is_connect_schema(schema: &str) -> bool {
    serde_json::from_str(schema).is_ok_and(|json: Json| json.get("connect.name").is_some())
}

struct RecordClassifier {
    pipeline_name: String,
    decoders: Option<DecoderCache>,
    takeover_offsets: TakeoverOffsets,
}

impl RecordClassifier {
    fn inspect_topic(
        &mut self,
        reader: &mut TopicReader,
        topic: &str,
        partition_count: i32,
        extent: InspectionScope,
    ) -> Result<TopicOwnership> {
        let takeover_offsets = self.takeover_offsets.remove(topic).unwrap_or_default();
        let is_taken_over = partition_count > 0 && !takeover_offsets.is_empty();
        let mut content =
            if is_taken_over { TopicOwnership::Own(OwnRecordMarker::Table(None)) } else { TopicOwnership::Empty };
        let limit = if extent == InspectionScope::OldestAndNewest {
            ReadLimit::LastStableOffset
        } else {
            ReadLimit::HighWatermark
        };
        for partition in 0..partition_count {
            let start_offset = takeover_offsets.get(partition as usize).copied().unwrap_or(0);
            reader.read_partition(topic, partition, start_offset, limit, |record| {
                content.merge_content(self.classify_record(record.key, record.value, record.headers)?);
                let is_done = content.is_foreign() || (extent != InspectionScope::All && record.value.is_some());
                Ok(if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
            })?;
            if extent == InspectionScope::OldestAndNewest
                && let Some((value, headers)) = read_newest_value(reader, (topic, partition), start_offset)?
            {
                content.merge_content(self.classify_record(None, Some(&value), Headers::from_packed(&headers))?);
            }
            if content.is_foreign() {
                break;
            }
        }
        Ok(content)
    }

    /// Classifies a tombstone by its key, and any other record by its value.
    fn classify_record(
        &mut self,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: Headers,
    ) -> Result<TopicOwnership> {
        match RecordProvenance::from_record(value, headers) {
            Some(RecordProvenance { pipeline, table }) if pipeline == self.pipeline_name => {
                return Ok(TopicOwnership::Own(OwnRecordMarker::Table(table)));
            }
            Some(other) => return Ok(TopicOwnership::Foreign { writer: format!("the pipeline {}", other.pipeline) }),
            None => {}
        }
        let bytes = value.or(key).unwrap_or_default();
        let Ok(schema_id) = read_schema_id(bytes) else { return Ok(TopicOwnership::from_other_program()) };
        let Some(decoders) = &mut self.decoders else {
            return Ok(match value {
                None => TopicOwnership::Empty,
                Some(value) if has_pipeline_metadata(value, &self.pipeline_name) => {
                    TopicOwnership::Own(OwnRecordMarker::SchemaId(schema_id))
                }
                Some(_) => TopicOwnership::from_other_program(),
            });
        };
        Ok(match decoders.get_decoder(bytes)?.and_then(|decoder| decoder.decode_pipeline_name(bytes)) {
            Ok(name) if name == self.pipeline_name || name == to_avro_name(&self.pipeline_name) => {
                TopicOwnership::Own(OwnRecordMarker::SchemaId(schema_id))
            }
            Ok(name) => TopicOwnership::Foreign { writer: format!("the pipeline {name}") },
            Err(_) => TopicOwnership::from_other_program(),
        })
    }
}

impl TopicOwnership {
    pub fn from_other_program() -> Self {
        Self::Foreign { writer: OTHER_PROGRAM.into() }
    }

    pub fn is_foreign(&self) -> bool {
        matches!(self, Self::Foreign { .. })
    }

    pub fn is_own(&self) -> bool {
        matches!(self, Self::Own(_))
    }

    /// Fails if the records are another writer's.
    pub fn check_writer(&self, topic: &str) -> Result<()> {
        match self {
            Self::Foreign { writer } => Err(build_foreign_topic_error(topic, writer)),
            _ => Ok(()),
        }
    }

    fn merge_content(&mut self, later: Self) {
        if *self == Self::Empty || later.is_foreign() {
            *self = later;
        }
    }
}

/// Returns the value and the packed headers. It searches backwards in growing windows, because
/// tombstones and aborted records can follow the newest value.
fn read_newest_value(
    reader: &mut TopicReader,
    (topic, partition): (&str, i32),
    min_offset: i64,
) -> Result<Option<(Vec<u8>, Vec<u8>)>> {
    let (mut start_offset, mut window, mut newest_value) = (reader.read_end_offset(topic, partition)?, 4, None);
    while newest_value.is_none() && start_offset > min_offset {
        (start_offset, window) = ((start_offset - window).max(min_offset), window * 16);
        reader.read_partition(
            topic,
            partition,
            start_offset,
            ReadLimit::LastStableOffset,
            |record: ConsumedRecord<'_>| {
                newest_value =
                    record.value.map(|value| (value.into(), record.headers.as_packed().into())).or(newest_value.take());
                Ok(ControlFlow::Continue(()))
            },
        )?;
    }
    Ok(newest_value)
}
