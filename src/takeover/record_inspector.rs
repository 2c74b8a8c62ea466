//! Reads from a record's bytes which change it stands for, whether Debezium or pgsluice encoded it.
//!
//! It needs no table definition, so it also reads shared topics, and records from before any DDL.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use apache_avro::reader::datum::GenericDatumReader;
use serde_json::Value as Json;

use super::matching::RecordFingerprint;
use super::schemas::SchemaResolver;
use crate::error::Result;
use crate::kafka::ConsumedRecord;
use crate::message::{RecordSide, parse_added_field, split_framing, strip_json_schema};
use crate::model::headers::Headers;
use crate::model::lsn::Lsn;
use crate::model::message_options::{MessageEncoding, MessageFormat, MessageOptions};

pub(super) const OUTBOX_ID_HEADER: &str = "id";
const CONNECTOR_HEADER: &str = "__debezium.context.connectorLogicalName";
/// Added fields that are equal in both programs' records of a change, and differ between transactions.
const TRANSACTION_PATHS: [&str; 4] = ["source.txId", "source.ts_ms", "source.ts_us", "source.ts_ns"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum TopicRole {
    Tables,
    Outbox,
    Transactions,
    Heartbeats,
    Messages,
}

#[derive(Clone)]
pub(super) struct TopicFormat {
    pub role: TopicRole,
    pub options: Arc<MessageOptions>,
    /// Other connectors may write to the topic too.
    pub is_shared: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum RecordOrigin {
    Stream,
    /// Of a snapshot, and not its last record.
    Snapshot,
    SnapshotEnd,
    /// Of a snapshot. The record does not say whether it is the last.
    UnnumberedSnapshot,
    IncrementalSnapshot,
    Unknown,
}

pub(super) struct InspectedRecord {
    pub fingerprint: RecordFingerprint,
    pub origin: RecordOrigin,
    pub xid: Option<u64>,
    /// Its content differs from that of every record of another transaction.
    pub identifies_transaction: bool,
}

pub(super) struct RecordInspector<'a> {
    pub schemas: &'a SchemaResolver<'a>,
    /// By topic.
    pub formats: HashMap<String, TopicFormat>,
    /// For an outbox topic that does not exist yet.
    pub default_format: TopicFormat,
    pub hasher: RandomState,
}

impl RecordOrigin {
    pub fn is_snapshot(self) -> bool {
        !matches!(self, Self::Stream | Self::Unknown)
    }
}

impl TopicFormat {
    pub fn has_lsn(&self) -> bool {
        let options = &*self.options;
        match self.role {
            TopicRole::Tables => {
                let has_source = options.format == MessageFormat::Envelope && options.value_field.is_none();
                let added = options.add_fields.iter().chain(&options.add_headers);
                has_source || find_added_name(added, "source.lsn").is_some()
            }
            TopicRole::Transactions | TopicRole::Messages => true,
            TopicRole::Outbox | TopicRole::Heartbeats => false,
        }
    }

    fn get_field_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.options.rename_fields.get(name).map_or(name, String::as_str)
    }

    /// `path` is a field of the envelope, such as `source.lsn`.
    pub fn find_metadata(&self, path: &str, value: &Json, headers: Headers) -> Option<String> {
        let field = if self.options.format == MessageFormat::Envelope || self.role == TopicRole::Messages {
            let (parent, child) = path.split_once('.').map_or((path, None), |(parent, child)| (parent, Some(child)));
            let field = &value[self.get_field_name(parent)];
            child.map_or(field, |child| &field[child])
        } else {
            find_added_name(&self.options.add_fields, path)
                .map_or(&Json::Null, |name| &value[self.get_field_name(&name)])
        };
        match field {
            Json::Null => {
                let header = headers.find_value(&find_added_name(&self.options.add_headers, path)?)?;
                Some(String::from_utf8_lossy(header).into_owned())
            }
            Json::String(text) => Some(text.clone()),
            field => Some(field.to_string()),
        }
    }

    /// Removes the metadata that may differ between Debezium's record of a change and that of pgsluice.
    fn remove_volatile_fields(&self, value: &mut Json) {
        let Some(fields) = value.as_object_mut() else { return };
        if self.options.format == MessageFormat::Envelope {
            fields.retain(|name, _| ["before", "after", "op"].iter().any(|kept| self.get_field_name(kept) == name));
        }
        for (_, name) in self.options.add_fields.iter().map(|entry| parse_added_field(entry)) {
            fields.remove(self.get_field_name(&name));
        }
    }
}

fn find_added_name<'a>(entries: impl IntoIterator<Item = &'a String>, path: &str) -> Option<String> {
    entries.into_iter().map(|entry| parse_added_field(entry)).find(|(found, _)| *found == path).map(|(_, name)| name)
}

impl RecordInspector<'_> {
    pub fn get_format(&self, topic: &str) -> &TopicFormat {
        self.formats.get(topic).unwrap_or(&self.default_format)
    }

    /// Null if `value` does not have the format's encoding, or that has no structure.
    pub fn decode_value(&self, format: &TopicFormat, value: &[u8], headers: Headers) -> Result<Json> {
        let decoded = match (format.options.encoding, split_framing(value, headers, RecordSide::Value)) {
            (MessageEncoding::Json, _) => serde_json::from_slice(strip_json_schema(value)).ok(),
            (MessageEncoding::Avro, Ok((schema_id, mut body))) => {
                self.schemas.find_schema(schema_id)?.and_then(|schema| {
                    GenericDatumReader::builder(&schema).build().ok()?.read_value(&mut body).ok()?.try_into().ok()
                })
            }
            _ => None,
        };
        Ok(decoded.unwrap_or_default())
    }

    /// Whether the record is in a shared topic, and names another connector.
    pub fn is_from_other_connector(&self, record: ConsumedRecord<'_>) -> Result<bool> {
        let format = self.get_format(record.topic);
        let Some(own_name) = format.options.server_name.as_deref().filter(|_| format.is_shared) else {
            return Ok(false);
        };
        if let Some(name) = record.headers.find_value(CONNECTOR_HEADER) {
            return Ok(name != own_name.as_bytes());
        }
        let Some(value) = record.value.filter(|_| format.role == TopicRole::Tables) else { return Ok(false) };
        let value = self.decode_value(format, value, record.headers)?;
        Ok(format.find_metadata("source.name", &value, record.headers).is_some_and(|name| name != own_name))
    }

    pub fn inspect_record(
        &self,
        topic: &str,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: Headers,
    ) -> Result<InspectedRecord> {
        let format = self.get_format(topic);
        let fingerprint = RecordFingerprint {
            key_hash: key.map(|key| self.hasher.hash_one(key)),
            is_tombstone: value.is_none(),
            ..RecordFingerprint::default()
        };
        let mut record =
            InspectedRecord { fingerprint, origin: RecordOrigin::Unknown, xid: None, identifies_transaction: false };
        if format.role == TopicRole::Outbox {
            // An event's id identifies its change as well as an LSN does. No real LSN is as high.
            let event_id = headers.find_value(OUTBOX_ID_HEADER);
            record.fingerprint.lsn = event_id.map(|id| Lsn(self.hasher.hash_one(id) | 1 << 63));
            record.fingerprint.content_hash = self.hasher.hash_one(event_id.or(value));
            return Ok(record);
        }
        let Some(bytes) = value else { return Ok(record) };
        let mut value = self.decode_value(format, bytes, headers)?;
        if format.role == TopicRole::Transactions {
            // The id is `xid:lsn`, or before Debezium 2.0 the xid alone, which identifies the transaction as well.
            record.fingerprint.lsn = value["id"].as_str().and_then(|id| id.rsplit(':').next()?.parse().ok()).map(Lsn);
            return Ok(record);
        }
        let find_metadata = |path| format.find_metadata(path, &value, headers);
        let (op, transaction) = (find_metadata("op"), TRANSACTION_PATHS.into_iter().find_map(find_metadata));
        record.fingerprint.lsn = find_metadata("source.lsn").and_then(|lsn| lsn.parse().ok()).map(Lsn);
        record.xid = find_metadata("source.txId").and_then(|xid| xid.parse().ok());
        record.identifies_transaction = transaction.is_some();
        record.origin = match (find_metadata("source.snapshot").as_deref(), op.as_deref()) {
            (Some("incremental"), _) => RecordOrigin::IncrementalSnapshot,
            (Some("last"), _) => RecordOrigin::SnapshotEnd,
            (Some("false"), _) => RecordOrigin::Stream,
            (Some(_), _) => RecordOrigin::Snapshot,
            (None, Some("r")) => RecordOrigin::UnnumberedSnapshot,
            (None, Some(_)) => RecordOrigin::Stream,
            (None, None) => RecordOrigin::Unknown,
        };
        format.remove_volatile_fields(&mut value);
        let undecoded = value.is_null().then_some(bytes);
        record.fingerprint.content_hash = self.hasher.hash_one((value, undecoded, op, transaction));
        Ok(record)
    }
}
