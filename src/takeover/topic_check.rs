//! Checks the newest records of a topic against what pgsluice would write: the encoding, the key bytes and the partition.
//!
//! Its errors contain no key and no value.

use std::collections::HashMap;
use std::fmt;

use serde_json::Value as Json;

use super::context::TakeoverContext;
use super::record_inspector::{RecordInspector, TopicFormat, TopicRole};
use super::schemas::SchemaSupplier;
use super::snapshot_check::SnapshotEvidence;
use super::tail_reader::TailReader;
use crate::error::{Error, ErrorCode, Result};
use crate::kafka::ConsumedRecord;
use crate::message::{KeyEncoder, RecordSide, build_key_subject, select_partition, split_framing, strip_json_schema};
use crate::model::headers::Headers;
use crate::model::message_options::{MessageEncoding, MessageFormat};
use crate::model::outbox_router::FieldPlacement;
use crate::model::pipeline_state::PipelineState;
use crate::model::row::{Cell, TableName};
use crate::model::table_record::TableRecord;

const COLUMNS_MEND: &str = "make topics.key_columns and the key settings under [messages] match the connector's";
/// The number of each partition's newest offsets that are read. It grows until they include a value.
const SAMPLE_WINDOWS: [i64; 3] = [8, 1 << 10, 1 << 16];

#[derive(Clone, Copy, PartialEq)]
enum WireForm {
    Avro,
    JsonWithSchema,
    Json,
    Text,
}

impl WireForm {
    fn detect_form(bytes: &[u8], headers: Headers, side: RecordSide) -> Self {
        if split_framing(bytes, headers, side).is_ok() {
            Self::Avro
        } else if strip_json_schema(bytes).len() < bytes.len() {
            Self::JsonWithSchema
        } else if serde_json::from_slice::<serde::de::IgnoredAny>(bytes).is_ok() {
            Self::Json
        } else {
            Self::Text
        }
    }

    fn from_settings(encoding: MessageEncoding, has_schemas: bool) -> Self {
        match encoding {
            MessageEncoding::Avro => Self::Avro,
            MessageEncoding::Json if has_schemas => Self::JsonWithSchema,
            MessageEncoding::Json => Self::Json,
            MessageEncoding::String => Self::Text,
        }
    }
}

impl fmt::Display for WireForm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Avro => "Avro",
            Self::JsonWithSchema => "JSON with a schema",
            Self::Json => "JSON without a schema",
            Self::Text => "plain text",
        })
    }
}

/// Returns at most one error for each topic.
pub(super) fn check_topics(
    context: &TakeoverContext,
    state: &PipelineState,
    inspector: &RecordInspector,
    tail_reader: &mut TailReader,
    snapshots: &mut SnapshotEvidence,
) -> Result<Vec<Error>> {
    let mut tables_by_topic = HashMap::<_, Vec<_>>::new();
    for record in state.tables.values() {
        record.topics.iter().for_each(|topic| tables_by_topic.entry(&topic.name).or_default().push(record));
    }
    let mut router_fields = context.pipeline.config.outbox.routers.iter().flat_map(|router| &router.fields);
    let has_partition_column = router_fields.any(|field| field.to == FieldPlacement::Partition);
    let mut errors = Vec::new();
    for (topic, ranges) in tail_reader.offsets {
        let format = inspector.get_format(topic);
        let checker = TopicChecker {
            pipeline_name: &context.pipeline.name,
            inspector,
            format,
            partition_count: ranges.len() as i32,
            tables: tables_by_topic.get(topic).map_or(&[], Vec::as_slice),
            has_explicit_partitions: has_partition_column && format.role == TopicRole::Outbox,
        };
        let (mut topic_error, mut has_other_connector, mut has_own_value) = (None, false, false);
        for partition in 0..checker.partition_count {
            // Only the newest record counts, as the older ones may be from before a change of the connector or the table.
            let (mut newest_error, mut newest_value) = (None, None);
            for window in SAMPLE_WINDOWS {
                let is_whole = tail_reader.read_window((topic, partition), window, |record| {
                    if inspector.is_from_other_connector(record)? {
                        has_other_connector = true;
                        return Ok(());
                    }
                    newest_error =
                        checker.check_record(record)?.or(newest_error.take().filter(|_| record.value.is_none()));
                    if record.value.is_some() {
                        newest_value =
                            Some(inspector.inspect_record(topic, record.key, record.value, record.headers)?);
                    }
                    Ok(())
                })?;
                if is_whole || newest_value.is_some() {
                    break;
                }
            }
            (topic_error, has_own_value) = (topic_error.or(newest_error), has_own_value || newest_value.is_some());
            newest_value
                .filter(|_| format.role == TopicRole::Tables)
                .inspect(|value| snapshots.add_newest_value(topic, value));
        }
        // With a wrong name for the connector, none of its records would be found, and all would be sent again.
        if has_other_connector && !has_own_value && format.role == TopicRole::Tables {
            let cause = format!("the newest records of the topic {topic} are all from connectors of other names");
            let mend = "make topics.prefix match the connector's topic.prefix";
            topic_error = Some(Error::new(ErrorCode::TakeoverTopicIncompatible, cause, mend));
        }
        errors.extend(topic_error);
    }
    Ok(errors)
}

struct TopicChecker<'a> {
    pipeline_name: &'a str,
    inspector: &'a RecordInspector<'a>,
    format: &'a TopicFormat,
    partition_count: i32,
    /// The tables that send to the topic.
    tables: &'a [&'a TableRecord],
    /// An outbox router takes the partition from a column.
    has_explicit_partitions: bool,
}

impl TopicChecker<'_> {
    /// The outer error is a failure of the registry.
    fn check_record(&self, record: ConsumedRecord<'_>) -> Result<Option<Error>> {
        let mismatch = match self.check_key(record).err() {
            None => self.check_value(record)?.or(self.check_key_bytes(record)?),
            mismatch => mismatch,
        };
        Ok(mismatch.map(|(difference, mend)| {
            let ConsumedRecord { topic, partition, offset, .. } = record;
            let cause = format!(
                "the topic {topic} cannot be continued: at offset {offset} of partition {partition}, {difference}"
            );
            Error::new(ErrorCode::TakeoverTopicIncompatible, cause, mend)
        }))
    }

    /// The error is the difference and its mend.
    fn check_key(&self, record: ConsumedRecord<'_>) -> Result<(), (String, &'static str)> {
        let options = &*self.format.options;
        let Some(key) = record.key else {
            // A truncate event has no key either.
            let is_always_keyed = |table: &&TableRecord| {
                table.definition.has_record_key() && !table.definition.delivery.has_truncate_events
            };
            return match self.tables {
                [table, ..] if self.tables.iter().all(is_always_keyed) => Err((
                    format!("a record has no key, but pgsluice gives {} one", table.definition.name),
                    COLUMNS_MEND,
                )),
                _ => Ok(()),
            };
        };
        let expected = WireForm::from_settings(options.get_key_encoding(), options.has_key_schemas());
        let actual = WireForm::detect_form(key, record.headers, RecordSide::Key);
        if actual != expected && (actual, expected) != (WireForm::Json, WireForm::Text) {
            let mend = "set key_encoding and key_schemas under [messages] to match the connector's key.converter";
            return Err((format!("the key is {actual}, but pgsluice would write {expected}"), mend));
        }
        let expected_partition = select_partition(key, self.partition_count);
        let is_hashed = self.format.role != TopicRole::Heartbeats && !self.has_explicit_partitions;
        if is_hashed && expected_partition != record.partition {
            let mend = "pgsluice partitions by the murmur2 hash of the key, as Kafka's default does. If partitions were \
                        added, let Debezium write to each partition first";
            return Err((
                format!("the key belongs in partition {expected_partition} of {}", self.partition_count),
                mend,
            ));
        }
        Ok(())
    }

    /// Decodes the key and encodes it again, as its table would.
    fn check_key_bytes(&self, record: ConsumedRecord<'_>) -> Result<Option<(String, &'static str)>> {
        let (Some(key), Some(table)) = (record.key, self.find_table(record)?) else { return Ok(None) };
        let (definition, projection) = (&table.definition, table.definition.build_projection(None).remove_masks());
        let encoder = definition.build_message_key_encoder(self.pipeline_name, &projection);
        let encoder = encoder.or_else(|| Some(table.build_key_encoder(self.pipeline_name, &projection)?.0));
        let schema = encoder.as_ref().filter(|encoder| encoder.uses_registry()).map(KeyEncoder::build_schema);
        let schemas = Vec::from_iter(schema.map(|schema| (build_key_subject(record.topic), schema)));
        let schema_id = self.inspector.schemas.supply_ids(&schemas)?.pop().unwrap_or_default();
        let reencode_key = || {
            let values = table.build_decoders(self.pipeline_name).key?.decode_key(key).ok()?;
            let cells = definition.columns.iter().map(|column| {
                let text = values.iter().find(|(name, _)| *name == column.name).and_then(|(_, text)| text.as_ref());
                text.map_or(Cell::Null, |text| Cell::Text(text.as_bytes()))
            });
            let mut bytes = Vec::new();
            encoder?.encode_key(schema_id, &Vec::from_iter(cells), &mut bytes).ok().map(|()| bytes)
        };
        Ok(reencode_key().is_none_or(|bytes| bytes != key).then(|| {
            (
                format!("the key has other fields, types or another schema than pgsluice gives {}", definition.name),
                COLUMNS_MEND,
            )
        }))
    }

    /// `None` if the topic is shared, and the record does not name one of its published tables.
    fn find_table(&self, record: ConsumedRecord<'_>) -> Result<Option<&TableRecord>> {
        if let [table] = self.tables
            && !table.definition.delivery.is_topic_shared
        {
            return Ok(Some(table));
        }
        let value = self.inspector.decode_value(self.format, record.value.unwrap_or_default(), record.headers)?;
        let [schema, table] =
            ["source.schema", "source.table"].map(|path| self.format.find_metadata(path, &value, record.headers));
        let name = schema.zip(table).map(|(schema, table)| TableName::new(schema, table));
        Ok(self.tables.iter().copied().find(|table| Some(&table.definition.name) == name.as_ref()))
    }

    fn check_value(&self, record: ConsumedRecord<'_>) -> Result<Option<(String, &'static str)>> {
        let options = &*self.format.options;
        let expected = WireForm::from_settings(options.encoding, options.schemas);
        // Text and raw bytes can look like anything, and a flat delete can be JSON's null.
        let Some(value) = record.value.filter(|value| expected != WireForm::Text && *value != b"null") else {
            return Ok(None);
        };
        let actual = WireForm::detect_form(value, record.headers, RecordSide::Value);
        if actual != expected {
            let mend = "set encoding and schemas under [messages] to match the connector's value.converter";
            return Ok(Some((format!("the value is {actual}, but pgsluice would write {expected}"), mend)));
        }
        if let (WireForm::Avro, Ok((schema_id, _))) = (actual, split_framing(value, record.headers, RecordSide::Value))
            && self.inspector.schemas.find_schema(schema_id)?.is_none()
        {
            let difference = format!("the value has the schema id {schema_id}, which the registry does not have");
            return Ok(Some((difference, "set registry.url to the connector's registry")));
        }
        let is_shaped = options.value_field.is_some()
            || !(options.drop_fields.is_empty() && options.keep_fields.is_empty() && options.rename_fields.is_empty());
        let Json::Object(fields) = self.inspector.decode_value(self.format, value, record.headers)? else {
            return Ok(None);
        };
        let is_envelope = ["before", "after", "source", "op"].iter().all(|name| fields.contains_key(*name));
        let has_other_format = self.format.role == TopicRole::Tables
            && !is_shaped
            && is_envelope != (options.format == MessageFormat::Envelope);
        Ok(has_other_format.then(|| {
            let difference = format!(
                "the value is {}an envelope, unlike the config's format",
                if is_envelope { "" } else { "not " }
            );
            (difference, "set format under [messages] to match the connector's transforms")
        }))
    }
}
