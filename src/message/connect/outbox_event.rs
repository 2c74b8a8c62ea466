//! Builds the record that an outbox router sends for a row or a message, as Debezium's `EventRouter` does.

use std::collections::VecDeque;
use std::sync::Arc;

use super::conversion::CellConversion;
use super::document::InferenceOptions;
use super::envelope::RecordNames;
use super::event_record::{EventPartEncoder, EventRecord, borrow_cells, build_cell_field};
use super::headers::pack_context_headers;
use super::names::adjust_name;
use super::outbox_fields::{OutboxFields, OutboxValue, is_writable_document};
use super::schema::{ConnectField, ConnectSchema, ConnectType, ValueSource};
use crate::message::avro::framing::RecordSide;
use crate::message::fields::SchemaField;
use crate::message::text::calendar::{UTC_SUFFIX, parse_timestamp};
use crate::message::text::scalar::parse_integer;
use crate::model::headers::write_header;
use crate::model::message_options::{MessageEncoding, MessageOptions};
use crate::model::outbox_router::{FieldPlacement, OutboxRouter};
use crate::model::row::Cell;

/// Expanded payloads can have any number of schemas.
const MAX_CACHED_ENCODERS: usize = 64;

pub struct OutboxEvent {
    /// Before `topics.routes`, and possibly with characters that Kafka forbids.
    pub topic: String,
    pub record: EventRecord,
}

/// Why a logical message cannot be routed.
pub enum UnroutableMessage<'a> {
    NotAnObject,
    MissingMember(&'a str),
}

/// The routing of one table's rows of one column list, or of logical messages.
pub struct OutboxEventBuilder {
    router: OutboxRouter,
    options: MessageOptions,
    /// Empty for messages, each of which has its own.
    fields: OutboxFields,
    /// Packed.
    context_headers: Vec<u8>,
    /// The most recently built ones, for keys and for values.
    encoders: std::sync::Mutex<[VecDeque<Arc<EventPartEncoder>>; 2]>,
}

impl OutboxEventBuilder {
    pub fn from_messages(router: &OutboxRouter, options: &MessageOptions) -> Self {
        let mut options = options.clone();
        if router.raw_payload {
            (options.key_encoding, options.encoding) = (Some(options.get_key_encoding()), MessageEncoding::String);
        }
        let fields = OutboxFields { values: Vec::new(), row_schema_name: None };
        Self { router: router.clone(), options, fields, context_headers: Vec::new(), encoders: Default::default() }
    }

    pub fn from_table(
        router: &OutboxRouter,
        names: RecordNames,
        columns: &[SchemaField],
        options: &MessageOptions,
    ) -> Self {
        let builder = Self::from_messages(router, options);
        let fields = OutboxFields::from_columns(names, columns, &builder.options);
        Self { fields, context_headers: pack_context_headers(names.pipeline, options), ..builder }
    }

    pub fn get_router(&self) -> &OutboxRouter {
        &self.router
    }

    /// The error is a column that the router needs and `row` lacks, because it precedes a change of the table.
    pub fn route_row(&self, row: &[Cell]) -> Result<OutboxEvent, &str> {
        let mut cells = vec![None; row.len()];
        for OutboxValue { cell_index, .. } in &self.fields.values {
            if let Some(Cell::Text(text)) = row.get(*cell_index) {
                cells[*cell_index] = Some(text.to_vec());
            }
        }
        self.build_event(&self.fields, cells)
    }

    pub fn route_message(&self, content: &[u8]) -> Result<OutboxEvent, UnroutableMessage<'_>> {
        let parsed =
            str::from_utf8(content).ok().and_then(|json| OutboxFields::from_document(json, self.get_inference()));
        let (fields, cells) = parsed.ok_or(UnroutableMessage::NotAnObject)?;
        self.build_event(&fields, cells).map_err(UnroutableMessage::MissingMember)
    }

    fn get_inference(&self) -> InferenceOptions {
        InferenceOptions { keeps_nulls: self.router.keep_nulls, keeps_empty_arrays: self.router.keep_empty_arrays }
    }

    fn build_event(&self, fields: &OutboxFields, mut cells: Vec<Option<Vec<u8>>>) -> Result<OutboxEvent, &str> {
        let router = &self.router;
        if let Some(name) = router.iter_required_columns().find(|name| fields.find_value(name).is_none()) {
            return Err(name);
        }
        let row = borrow_cells(&cells);
        let get_value = |name: &str| fields.find_value(name).expect("each required column was found");
        let format_text = |name: &str| get_value(name).format_text(&row);
        let parse_number = |name: &str| parse_integer(&format_text(name)?);
        let route = format_text(&router.route_column).map_or("null".into(), String::from_utf8_lossy_owned);

        let (mut headers, mut envelope_fields, mut partition) = (self.context_headers.clone(), Vec::new(), None);
        write_header(&mut headers, "id", format_text(&router.id_column).as_deref());
        for (field, value) in router.fields.iter().filter_map(|field| Some((field, fields.find_value(&field.column)?)))
        {
            let name = field.name.as_ref().unwrap_or(&field.column);
            match field.to {
                FieldPlacement::Header => write_header(&mut headers, name, value.format_text(&row).as_deref()),
                FieldPlacement::Envelope => envelope_fields.push(value.value.clone().with_name(name.clone())),
                FieldPlacement::Partition => partition = parse_number(&field.column),
            }
        }
        let timestamp_millis = router.timestamp_column.as_ref().and_then(|name| parse_millis(get_value(name), &row));
        let version = router.version_column.as_deref().and_then(parse_number);

        let payload = get_value(&router.payload_column);
        let payload_text =
            (router.expand_json || router.tombstone_on_empty).then(|| payload.format_text(&row)).flatten();
        let is_string = payload.value.schema.kind == ConnectType::String;
        let is_empty = payload_text.as_ref().is_none_or(|text| is_string && text.trim_ascii().is_empty());
        let mut root = payload.value.clone();
        if let Some(text) = payload_text.filter(|_| router.expand_json && is_string)
            && let Some(schema) = self.infer_payload_schema(&text)
        {
            root = build_cell_field("", schema, cells.len(), CellConversion::Document);
            cells.push(Some(text));
        }
        if router.fields.iter().any(|field| field.to == FieldPlacement::Envelope) {
            envelope_fields.insert(0, root.with_name("payload"));
            let schema = ConnectSchema::from_fields(self.build_envelope_name(fields, &route), envelope_fields);
            let version = version.and_then(|version| version.try_into().ok());
            root = ConnectField::new("", ConnectSchema { version, ..schema }, ValueSource::Struct);
        }

        let key = self.find_encoder(get_value(&router.key_column).key.clone(), RecordSide::Key);
        let value = (!(is_empty && router.tombstone_on_empty)).then(|| self.find_encoder(root, RecordSide::Value));
        let mut record = EventRecord::new(Some(key), value, cells);
        (record.headers, record.partition, record.timestamp_millis) = (headers, partition, timestamp_millis);
        Ok(OutboxEvent { topic: router.pattern.replace_match(&route, &router.topic).unwrap_or(route), record })
    }

    /// None unless `text` is a JSON object that its schema holds unaltered. Any other payload is sent as a string.
    fn infer_payload_schema(&self, text: &[u8]) -> Option<ConnectSchema> {
        let json = str::from_utf8(text).ok().filter(|json| json.starts_with('{'))?;
        let schema = self.get_inference().infer_schema(Some(&self.router.payload_column), json).ok()??;
        is_writable_document(&schema, json).then_some(schema)
    }

    /// The routing value precedes the last part of the name of the rows' schema.
    fn build_envelope_name(&self, fields: &OutboxFields, route: &str) -> String {
        let name = match fields.row_schema_name.as_ref().and_then(|name| name.rsplit_once('.')) {
            Some((namespace, last_part)) => format!("{namespace}.{route}.{last_part}"),
            None => route.to_owned(),
        };
        adjust_name(&name, self.options.schema_names, true)
    }

    fn find_encoder(&self, field: ConnectField, side: RecordSide) -> Arc<EventPartEncoder> {
        let (root, mut encoders) = (field.with_name(""), self.encoders.lock().unwrap());
        let encoders = &mut encoders[usize::from(side == RecordSide::Value)];
        if let Some(part) = encoders.iter().find(|part| part.encoder.root == root) {
            return Arc::clone(part);
        }
        encoders.truncate(MAX_CACHED_ENCODERS - 1);
        Arc::clone(encoders.push_front_mut(EventPartEncoder::new(root, side, &self.options)))
    }
}

/// A timestamp with or without a time zone, or an integer of milliseconds. Kafka has no time before 1970.
fn parse_millis(value: &OutboxValue, row: &[Cell]) -> Option<i64> {
    let Some(&Cell::Text(text)) = row.get(value.cell_index).filter(|_| !value.is_masked()) else { return None };
    let micros = parse_timestamp(text, "").or_else(|_| parse_timestamp(text, UTC_SUFFIX)).ok();
    micros.map(|micros| micros.div_euclid(1000)).or_else(|| parse_integer(text)).filter(|&millis| millis > 0)
}
