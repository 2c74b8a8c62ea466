//! Writes a record's headers: Debezium's, those of `add_headers`, and the metadata that the value has no field for.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use super::envelope::{RecordNames, build_exception_fields};
use super::event_writer::{CellExceptions, EventWriter};
use super::names::get_server_name;
use super::schema::{ConnectField, ConnectSchema, MetadataSource, ValueSource};
use super::shaping::build_added_field;
use super::sink::ValueSink;
use super::string_sink::StringSink;
use crate::message::avro::source::CONNECTOR_NAME;
use crate::message::event::ChangeEvent;
use crate::message::json::sink::JsonSink;
use crate::message::operation::Op;
use crate::message::text::java_number::format_java_integer;
use crate::model::headers::{write_header, write_header_with};
use crate::model::message_options::{DebeziumVersion, MessageEncoding, MessageOptions};

pub const POSITION_HEADER: &str = "pgsluice.position";
pub const CAUSE_HEADER: &str = "pgsluice.cause";
pub const UNFIT_HEADER: &str = "pgsluice.unfit";
pub const REREAD_HEADER: &str = "pgsluice.reread";
pub const MISSING_HEADER: &str = "pgsluice.missing";
pub const OP_HEADER: &str = "pgsluice.op";
pub const XID_HEADER: &str = "pgsluice.tx_id";
pub const PIPELINE_HEADER: &str = "pgsluice.pipeline";
pub const TABLE_HEADER: &str = "pgsluice.table";

static EXCEPTION_FIELDS: LazyLock<[ConnectField; 3]> =
    LazyLock::new(|| build_exception_fields([UNFIT_HEADER, REREAD_HEADER, MISSING_HEADER]));

/// Identifies this process, as a UUID.
static RUN_ID: LazyLock<String> = LazyLock::new(|| {
    let [high, low] = [0, 1].map(|seed| RandomState::new().hash_one(seed));
    let digits = format!("{high:016x}{low:016x}");
    format!("{}-{}-4{}-8{}-{}", &digits[..8], &digits[8..12], &digits[13..16], &digits[17..20], &digits[20..])
});

#[derive(Clone, Debug, Default)]
pub struct HeaderEncoder {
    /// Packed.
    context_headers: Vec<u8>,
    added_fields: Vec<ConnectField>,
    /// Packed. They name the pipeline and the table if the record does not, because no topic is adopted without that.
    owner_headers: Vec<u8>,
    /// Whether a value makes `owner_headers` unnecessary. A delete has them anyway, for its tombstone.
    names_pipeline: bool,
    has_metadata: bool,
    /// Whether a delete and a truncate need a header, because no field distinguishes them from a row.
    marks_deletes: bool,
    /// A comparison needs the transaction id, to recognize a change that was committed while it read the table.
    lacks_xid: bool,
}

/// Packs the headers that Debezium gives every record of a connector.
pub fn pack_context_headers(pipeline: &str, options: &MessageOptions) -> Vec<u8> {
    let headers = [
        ("connectorLogicalName", get_server_name(pipeline, options), DebeziumVersion(3, 2)),
        ("taskId", "0", DebeziumVersion(3, 2)),
        ("connectorName", CONNECTOR_NAME, DebeziumVersion(3, 2)),
        ("runId", &RUN_ID, DebeziumVersion(3, 4)),
    ];
    let mut packed = Vec::new();
    for (name, value, first_version) in headers {
        if options.is_debezium() && options.context_headers && options.debezium_version >= first_version {
            write_header(&mut packed, format!("__debezium.context.{name}"), Some(value.as_bytes()));
        }
    }
    packed
}

impl HeaderEncoder {
    /// `root` describes the value, and `envelope` has the fields that `add_headers` can name.
    pub fn new(root: &ConnectField, envelope: &ConnectSchema, names: RecordNames, options: &MessageOptions) -> Self {
        let has_field =
            |source: MetadataSource| root.schema.get_fields().iter().any(|field| field.source == source.into());
        let has_source = root.schema.find_field("source").is_some_and(|field| field.source == ValueSource::Struct);
        let names_pipeline = has_source
            && options.encoding == MessageEncoding::Json
            && get_server_name(names.pipeline, options) == names.pipeline;
        let mut owner_headers = Vec::new();
        write_header(&mut owner_headers, PIPELINE_HEADER, Some(names.pipeline.as_bytes()));
        write_header(&mut owner_headers, TABLE_HEADER, Some(names.table.to_string().as_bytes()));
        Self {
            context_headers: pack_context_headers(names.pipeline, options),
            added_fields: options.add_headers.iter().filter_map(|entry| build_added_field(envelope, entry)).collect(),
            owner_headers,
            names_pipeline,
            has_metadata: options.is_debezium() || options.has_shaped_values(),
            lacks_xid: !has_source && !has_field(MetadataSource::Xid),
            marks_deletes: !has_field(MetadataSource::Op) && !has_field(MetadataSource::IsDeleted),
        }
    }

    /// `exceptions` are those of the value that `root` describes.
    #[inline]
    pub fn write_value_headers(
        &self,
        root: &ConnectField,
        event: &ChangeEvent,
        exceptions: CellExceptions,
        out: &mut Vec<u8>,
    ) {
        self.write_shared_headers(event, out);
        if self.marks_deletes && matches!(event.op, Op::Delete | Op::Truncate) {
            write_header(out, OP_HEADER, Some(event.op.as_str().as_bytes()));
        }
        if let Some(xid) = event.source.xid.filter(|_| self.lacks_xid) {
            write_header_with(out, XID_HEADER, |out| format_java_integer(xid.into(), out));
        }
        if self.has_metadata && (exceptions.has_listed_cells() || !event.reread_cells.is_empty()) {
            let mut writer = EventWriter::<JsonSink>::new(root, event);
            writer.exceptions = exceptions;
            EXCEPTION_FIELDS.iter().for_each(|field| _ = write_field_header(&mut writer, field, out));
        }
    }

    /// The headers that a delete's record and its tombstone both have.
    #[inline]
    pub fn write_shared_headers(&self, event: &ChangeEvent, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.context_headers);
        for field in &self.added_fields {
            if !write_field_header(&mut EventWriter::<StringSink>::new(field, event), field, out) {
                write_header(out, field.get_name(), None);
            }
        }
        if self.has_metadata {
            write_header_with(out, POSITION_HEADER, |out| format_java_integer(event.position, out));
            write_header(out, CAUSE_HEADER, Some(event.source.cause.as_str().as_bytes()));
        }
        if !self.names_pipeline || event.op == Op::Delete {
            out.extend_from_slice(&self.owner_headers);
        }
    }
}

/// Returns false, and appends nothing, if the field's value is null.
fn write_field_header<'a, S: ValueSink>(
    writer: &mut EventWriter<'a, '_, S>,
    field: &'a ConnectField,
    out: &mut Vec<u8>,
) -> bool {
    let start = out.len();
    let is_present = write_header_with(out, field.get_name(), |out| writer.write_root(field, out));
    if !is_present {
        out.truncate(start);
    }
    is_present
}
