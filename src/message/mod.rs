//! What is written to Kafka: topic names, keys and values, and how to decode them. It does no I/O.
//!
//! No value is lost or altered: one that its field's type cannot represent is sent as text in `unfit`.
//! `docs/messages.md` describes the format for consumers.
//!
//! - `text` parses and formats PostgreSQL's text, independently of any encoding.
//! - `connect` describes records as Kafka Connect does, for JSON and for Debezium's dialect.
//! - `json` has all code that reads or writes JSON bytes or schemas.
//! - `avro` has all code that reads or writes Avro bytes or schemas.
//! - `encoder` and `decoder` select the encoding, with one `match` per record.

mod avro;
mod connect;
mod datum;
mod decoder;
mod digest;
mod encoder;
mod event;
mod fields;
mod json;
mod key_errors;
mod live_record;
mod mask_secrets;
mod operation;
mod partitioner;
mod row_digester;
mod salted_hash;
mod text;
mod topic;
mod transform;
mod type_mapping;

pub use avro::framing::{RecordSide, split_framing};
#[cfg(test)]
pub(crate) use avro::{framing, transcode};
pub use avro::{has_pipeline_metadata, read_schema_id};
pub use connect::cell_reader::decode_untyped_json;
pub use connect::envelope::RecordNames;
pub use connect::event_record::{EventPartEncoder, EventRecord};
pub use connect::field_names::{find_unknown_added_path, list_value_field_names};
pub use connect::headers::POSITION_HEADER;
pub use connect::metadata_records::{
    HeartbeatEncoder, LogicalMessageEncoder, MetadataTopic, TransactionBoundary, TransactionEncoder,
};
pub use connect::outbox_event::{OutboxEvent, OutboxEventBuilder, UnroutableMessage};
pub use connect::provenance::{RecordProvenance, strip_json_schema};
pub use connect::shaping::parse_added_field;
pub use connect::watermark::{WatermarkEncoder, decode_watermark};
pub use datum::{Datum, TextRow};
pub use decoder::{RecordBytes, RecordDecoder, TableDecoders};
pub use digest::{TextDigester, ValueSummary, get_hash_secret};
pub use encoder::{KeyEncoder, OutboxEncoder, ValueEncoder};
pub use event::{ChangeEvent, EncodedRecord, EncodedValue, EventSource};
pub use fields::{EncodedColumn, FLAT_METADATA_FIELDS, SchemaField, to_avro_name};
pub use live_record::LiveRecord;
pub use mask_secrets::MaskSecrets;
pub use operation::{EventCause, Op};
pub use partitioner::{ColumnPartitioner, select_partition};
pub use row_digester::RowDigester;
pub use text::user_input::normalize_value;
pub use text::utf8::escape_invalid_utf8;
pub use topic::{
    MAX_TOPIC_LENGTH, build_collision_key, build_hashed_topic_name, build_key_subject, build_tenant_label,
    build_topic_name, build_value_subject, get_outbox_topic, get_watermark_topic, parse_value_subject,
    render_topic_template, sanitize_topic_name,
};
pub use transform::{CellTransform, HmacKey, MAX_UNREDUCED_BYTES, MaskReducer};
pub use type_mapping::{TypeMapping, map_type};

#[cfg(test)]
pub mod tests;
