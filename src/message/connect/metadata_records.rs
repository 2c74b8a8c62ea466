//! Describes Debezium's records for heartbeats, transaction boundaries and logical messages.

use std::sync::Arc;

use serde_json::json;

use super::conversion::{CellConversion, TimeUnit};
use super::envelope::{RecordNames, build_source_field, build_transaction_field};
use super::event_record::{EventMetadata, EventPartEncoder, EventRecord, build_cell_field};
use super::names::{adjust_name, get_server_name};
use super::schema::{ConnectField, ConnectSchema, ConnectType, MetadataSource, ValueSource};
use crate::message::avro::framing::RecordSide;
use crate::message::event::ChangeEvent;
use crate::model::message_options::{BinaryMode, DebeziumVersion, MessageOptions};
use crate::model::row::TableName;

/// What the encoder of one such topic depends on.
#[derive(Clone, Copy)]
pub struct MetadataTopic<'a> {
    pub pipeline: &'a str,
    pub database: &'a str,
    pub options: &'a MessageOptions,
    /// What routes do to the key: the prefix of its schema's name, and added fields.
    pub schema_prefix: Option<&'a str>,
    pub key_constants: &'a [(String, String)],
}

struct StructEncoders {
    key: Arc<EventPartEncoder>,
    value: Arc<EventPartEncoder>,
}

impl StructEncoders {
    fn build_record(&self, cells: impl IntoIterator<Item = Option<impl Into<Vec<u8>>>>) -> EventRecord {
        let cells = cells.into_iter().map(|cell| cell.map(Into::into)).collect();
        EventRecord::new(Some(Arc::clone(&self.key)), Some(Arc::clone(&self.value)), cells)
    }
}

impl MetadataTopic<'_> {
    fn is_since(&self, major: u8, minor: u8) -> bool {
        self.options.debezium_version >= DebeziumVersion(major, minor)
    }

    /// `name` follows `io.debezium.connector.`.
    fn build_schema(&self, name: &str, fields: impl IntoIterator<Item = ConnectField>) -> ConnectSchema {
        let schema = ConnectSchema::from_fields(format!("io.debezium.connector.{name}"), Vec::from_iter(fields));
        ConnectSchema { version: self.is_since(2, 0).then_some(1), ..schema }
    }

    fn build_encoders(&self, (key_name, key_field): (&str, ConnectField), value: ConnectSchema) -> StructEncoders {
        let constants =
            self.key_constants.iter().map(|(name, text)| ConnectField::from_constant(name.clone(), text.clone()));
        let mut key = self.build_schema(key_name, [key_field].into_iter().chain(constants));
        if let Some(prefix) = self.schema_prefix {
            key.name = Some(adjust_name(&format!("{prefix}.Key"), self.options.schema_names, true).into());
        }
        let [key, value] = [(key, RecordSide::Key), (value, RecordSide::Value)].map(|(schema, side)| {
            EventPartEncoder::new(ConnectField::new("", schema, ValueSource::Struct), side, self.options)
        });
        StructEncoders { key, value }
    }
}

fn build_optional_schema(kind: ConnectType) -> ConnectSchema {
    ConnectSchema::new(kind).into_optional()
}

pub struct HeartbeatEncoder(StructEncoders);

impl HeartbeatEncoder {
    pub fn new(topic: MetadataTopic) -> Self {
        let key = ConnectField::from_constant("serverName", get_server_name(topic.pipeline, topic.options).to_owned());
        let time = build_cell_field("ts_ms", ConnectType::Int64, 0, CellConversion::Integer);
        Self(topic.build_encoders(("common.ServerNameKey", key), topic.build_schema("common.Heartbeat", [time])))
    }

    pub fn build_record(&self, now_micros: i64) -> EventRecord {
        let mut record = self.0.build_record([Some(now_micros.div_euclid(1000).to_string())]);
        record.partition = Some(0);
        record
    }
}

pub struct TransactionEncoder {
    encoders: StructEncoders,
    has_lsn_in_id: bool,
}

/// The BEGIN or the END of a source transaction.
pub struct TransactionBoundary<'a> {
    pub xid: u32,
    pub lsn: u64,
    pub commit_micros: i64,
    /// None for the BEGIN. Each table's `schema.table` and its number of events, in the order of their first events.
    pub event_counts: Option<&'a [(String, u64)]>,
}

impl TransactionEncoder {
    pub fn new(topic: MetadataTopic) -> Self {
        let id = build_cell_field("id", ConnectType::String, 1, CellConversion::Text);
        let count_fields = [("data_collection", ConnectType::String), ("event_count", ConnectType::Int64)]
            .map(|(name, kind)| ConnectField::new(name, kind, ValueSource::Null));
        let table_count = if topic.is_since(2, 0) {
            ConnectSchema::from_fields("event.collection", count_fields).with_version(1).into_optional()
        } else {
            ConnectType::Struct(count_fields.into()).into()
        };
        let table_counts = ConnectSchema::from_items(table_count).into_optional();
        let mut fields = vec![
            build_cell_field("status", ConnectType::String, 0, CellConversion::Text),
            id.clone(),
            build_cell_field("event_count", build_optional_schema(ConnectType::Int64), 2, CellConversion::Integer),
            build_cell_field("data_collections", table_counts, 3, CellConversion::Document),
        ];
        fields.extend(
            topic.is_since(2, 0).then(|| build_cell_field("ts_ms", ConnectType::Int64, 4, CellConversion::Integer)),
        );
        let value = topic.build_schema("common.TransactionMetadataValue", fields);
        Self {
            encoders: topic.build_encoders(("common.TransactionMetadataKey", id), value),
            has_lsn_in_id: topic.is_since(2, 0),
        }
    }

    pub fn build_record(&self, boundary: &TransactionBoundary) -> EventRecord {
        let &TransactionBoundary { xid, lsn, commit_micros, event_counts } = boundary;
        self.encoders.build_record([
            Some(if event_counts.is_some() { "END" } else { "BEGIN" }.to_owned()),
            Some(if self.has_lsn_in_id { format!("{xid}:{lsn}") } else { xid.to_string() }),
            event_counts.map(|counts| counts.iter().map(|(_, count)| count).sum::<u64>().to_string()),
            event_counts.map(format_event_counts),
            Some(commit_micros.div_euclid(1000).to_string()),
        ])
    }
}

/// A JSON array, in the order of the Java `HashMap` in which Debezium counts.
fn format_event_counts(event_counts: &[(String, u64)]) -> String {
    let bucket_count = (event_counts.len() * 4).div_ceil(3).next_power_of_two().max(16);
    let mut sorted = Vec::from_iter(event_counts);
    sorted.sort_by_cached_key(|(name, _)| {
        let hash = name.encode_utf16().fold(0u32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
        (hash ^ hash >> 16) as usize % bucket_count
    });
    let items = sorted.into_iter().map(|(name, count)| json!({"data_collection": name, "event_count": count}));
    serde_json::Value::from_iter(items).to_string()
}

pub struct LogicalMessageEncoder(StructEncoders);

impl LogicalMessageEncoder {
    pub fn new(topic: MetadataTopic) -> Self {
        let MetadataTopic { pipeline, database, options, .. } = topic;
        let prefix = build_cell_field("prefix", build_optional_schema(ConnectType::String), 0, CellConversion::Text);
        let content_type = if options.binary == BinaryMode::Bytes { ConnectType::Bytes } else { ConnectType::String };
        let content = build_cell_field(
            "content",
            build_optional_schema(content_type),
            1,
            CellConversion::TextAsBinary(options.binary),
        );
        let processing_time = MetadataSource::ProcessingTime(TimeUnit::Millis);
        let mut fields = vec![
            ConnectField::from_constant("op", "m"),
            ConnectField::from_optional_type("ts_ms", ConnectType::Int64, processing_time.into()),
            build_source_field(RecordNames { pipeline, database, table: &TableName::new("", "") }, options),
        ];
        fields.extend(topic.is_since(3, 0).then(|| build_transaction_field(options.debezium_version)));
        let message = topic.build_schema("postgresql.Message", [prefix.clone(), content]);
        fields.push(ConnectField::new("message", message, ValueSource::Struct));
        Self(
            topic.build_encoders(
                ("postgresql.MessageKey", prefix),
                topic.build_schema("postgresql.MessageValue", fields),
            ),
        )
    }

    /// `event` has no rows.
    pub fn build_record(&self, prefix: &[u8], content: &[u8], event: &ChangeEvent) -> EventRecord {
        let &ChangeEvent { source, lsn, position, transaction_order, .. } = event;
        let mut record = self.0.build_record([Some(prefix), Some(content)]);
        record.metadata = Some(Box::new(EventMetadata { source: source.clone(), lsn, position, transaction_order }));
        record
    }
}
