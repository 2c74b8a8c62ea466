//! Reads a value's metadata and the digests of its rows from its JSON payload, without building a `Datum`.
//!
//! A digest hashes the converted values. So a conversion that loses precision, and a column that has no field, cause no
//! difference between a table and its topic. Two texts of one JSON value hash alike, as Debezium's may differ from ours.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::conversion::TimeUnit;
use super::envelope::build_exception_fields;
use super::event_writer::EventWriter;
use super::headers::{
    CAUSE_HEADER, MISSING_HEADER, OP_HEADER, POSITION_HEADER, REREAD_HEADER, UNFIT_HEADER, XID_HEADER,
};
use super::record::{RecordEncoder, RecordForm};
use super::schema::{ConnectField, ConnectSchema, ConnectType, MetadataSource, RowSide, ValueSource};
use crate::message::digest::{ValueSummary, get_hash_secret, hash_null_element, hash_scalar};
use crate::message::event::ChangeEvent;
use crate::message::json::reader::{JsonReader, JsonToken, unescape_string};
use crate::message::json::sink::JsonSink;
use crate::message::operation::Op;
use crate::message::text::scalar::{parse_float, parse_integer};
use crate::model::headers::Headers;
use crate::model::row::Cell;

/// What a value and its headers say. Each slice is JSON text, except for `cause`.
#[derive(Default)]
pub struct ScannedValue<'a> {
    pub op: Option<Op>,
    pub position: Option<i64>,
    pub cause: Option<&'a [u8]>,
    pub unfit: Option<&'a [u8]>,
    pub reread: Option<&'a [u8]>,
    pub missing: Option<&'a [u8]>,
    is_deleted: bool,
    commit_millis: Option<i64>,
    xid: Option<u32>,
    has_before: bool,
    before_digest: u64,
    /// Of `after`, or of the only row.
    row_digest: u64,
    buffer: Vec<u8>,
}

impl<'a> ScannedValue<'a> {
    /// None if `payload` is not a value that `root` describes, in this or an earlier version of its table.
    pub fn from_json(root: &ConnectField, payload: &'a [u8]) -> Option<Self> {
        let (mut scanned, mut reader) = (Self::default(), JsonReader::new(payload));
        if root.get_cell_source().is_none() && reader.skip_null() {
            scanned.is_deleted = true;
        } else {
            scanned.scan_field(root, RowSide::After, &mut reader)?;
            let has_op_field = root
                .schema
                .get_fields()
                .iter()
                .any(|field| field.source == MetadataSource::Op.into() && !field.schema.is_optional);
            (scanned.op.is_some() || !has_op_field).then_some(())?;
        }
        reader.is_at_end().then_some(scanned)
    }

    /// For a value in the string encoding.
    pub fn from_text(text: &[u8]) -> Self {
        Self { row_digest: hash_scalar(text, get_hash_secret()), ..Self::default() }
    }

    pub fn add_headers(&mut self, headers: Headers<'a>) {
        for (name, value) in headers.iter().filter(|(name, _)| name.starts_with(b"pgsluice.")) {
            match str::from_utf8(name).unwrap_or_default() {
                POSITION_HEADER => self.position = value.and_then(parse_integer),
                CAUSE_HEADER => self.cause = value,
                XID_HEADER => self.xid = value.and_then(parse_integer).map(|xid| xid as u32),
                OP_HEADER => self.op = value.and_then(Op::from_code),
                UNFIT_HEADER => self.unfit = value,
                REREAD_HEADER => self.reread = value,
                MISSING_HEADER => self.missing = value,
                _ => {}
            }
        }
    }

    /// A row without an `op` counts as created.
    pub fn get_op(&self) -> Op {
        self.op.unwrap_or(if self.is_deleted { Op::Delete } else { Op::Create })
    }

    pub fn into_summary(mut self) -> Option<ValueSummary> {
        self.hash_unfit_map()?;
        let (op, before_digest) = (self.get_op(), self.has_before.then_some(self.before_digest));
        let (before_digest, after_digest) = match op {
            Op::Read | Op::Create | Op::Update => (before_digest, Some(self.row_digest)),
            Op::Delete => (before_digest.or(Some(self.row_digest)), None),
            Op::Truncate => (None, None),
        };
        Some(ValueSummary {
            op,
            before_digest,
            after_digest,
            commit_ms: self.commit_millis.unwrap_or(i64::MAX),
            xid: self.xid,
            has_reread: self.reread.is_some(),
            has_missing: self.missing.is_some(),
        })
    }

    fn add_hash(&mut self, side: RowSide, hash: u64) {
        let digest = if side == RowSide::Before { &mut self.before_digest } else { &mut self.row_digest };
        *digest = digest.wrapping_add(hash);
    }

    fn hash_unfit_map(&mut self) -> Option<()> {
        let Some(unfit) = self.unfit else { return Some(()) };
        JsonReader::new(unfit).read_members(|path, reader| {
            let (side, column) = split_unfit_path(path);
            let hash = hash_json(reader, &ConnectType::String, !compute_name_seed(column), &mut self.buffer)?;
            self.add_hash(side.filter(|_| self.has_before).unwrap_or(RowSide::After), hash);
            Some(())
        })
    }

    fn scan_field(&mut self, field: &ConnectField, side: RowSide, reader: &mut JsonReader<'a>) -> Option<()> {
        if reader.skip_null() {
            return Some(());
        }
        match &field.source {
            ValueSource::Cell(_) => {
                let seed = compute_name_seed(field.get_escaped_name());
                let hash = hash_json(reader, get_number_type(&field.schema), seed, &mut self.buffer)?;
                self.add_hash(side, hash);
                Some(())
            }
            ValueSource::Row(side) => {
                self.has_before |= *side == RowSide::Before;
                self.scan_struct(&field.schema, *side, reader)
            }
            ValueSource::Struct => self.scan_struct(&field.schema, side, reader),
            ValueSource::Metadata(source) => self.set_metadata(*source, reader.read_raw_value()?),
            // Another `source.name` is another pipeline's or connector's.
            ValueSource::Constant(expected) if field.get_name() == "name" => {
                let escaped = reader.read_string()?;
                (unescape_into(escaped, &mut self.buffer)? == expected.as_bytes()).then_some(())
            }
            ValueSource::Constant(_) | ValueSource::Transaction | ValueSource::Null => {
                reader.read_raw_value().map(drop)
            }
        }
    }

    fn scan_struct(&mut self, schema: &ConnectSchema, side: RowSide, reader: &mut JsonReader<'a>) -> Option<()> {
        let (fields, mut next_index) = (schema.get_fields(), 0);
        reader.read_members(|name, reader| {
            let has_name = |index: &usize| fields[*index].get_escaped_name() == name;
            if let Some(index) = (next_index..fields.len()).chain(0..next_index).find(has_name) {
                next_index = index + 1;
                return self.scan_field(&fields[index], side, reader);
            }
            // In a row it can be a column that is now withheld, so the record must differ.
            if fields.iter().any(|field| field.get_cell_source().is_some()) {
                let hash = hash_json(reader, &ConnectType::String, compute_name_seed(name), &mut self.buffer)?;
                self.add_hash(side, hash);
                return Some(());
            }
            reader.read_raw_value().map(drop)
        })
    }

    fn set_metadata(&mut self, source: MetadataSource, json: &'a [u8]) -> Option<()> {
        match source {
            MetadataSource::Op => self.op = Some(Op::from_code(JsonReader::new(json).read_string()?)?),
            MetadataSource::IsDeleted => self.is_deleted = matches!(json, b"true" | br#""true""#),
            MetadataSource::Position => self.position = Some(parse_integer(json)?),
            MetadataSource::CommitTime(TimeUnit::Millis) => self.commit_millis = parse_integer(json),
            MetadataSource::Xid => self.xid = Some(parse_integer(json)? as u32),
            MetadataSource::Unfit => self.unfit = Some(json),
            MetadataSource::Reread => self.reread = Some(json),
            MetadataSource::Missing => self.missing = Some(json),
            _ => {}
        }
        Some(())
    }
}

/// Splits a key of `unfit` into its row, if it names one, and its column.
pub fn split_unfit_path(path: &[u8]) -> (Option<RowSide>, &[u8]) {
    let strip_side = |side: RowSide| Some((Some(side), path.strip_prefix(side.get_path_prefix().as_bytes())?));
    strip_side(RowSide::Before).or_else(|| strip_side(RowSide::After)).unwrap_or((None, path))
}

#[inline]
fn compute_name_seed(name: &[u8]) -> u64 {
    xxh3_64_with_seed(name, get_hash_secret())
}

/// The floating-point type in `schema`, or else any other type.
#[inline]
fn get_number_type(schema: &ConnectSchema) -> &ConnectType {
    match &schema.kind {
        ConnectType::Array(items) => get_number_type(items),
        ConnectType::Map(entry) => get_number_type(&entry[1]),
        ConnectType::Struct(fields) => {
            let mut types = fields.iter().map(|field| get_number_type(&field.schema));
            types.find(|kind| **kind == ConnectType::Float64).unwrap_or(&schema.kind)
        }
        kind => kind,
    }
}

#[inline]
fn unescape_into<'a>(escaped: &'a [u8], buffer: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    if !escaped.contains(&b'\\') {
        return Some(escaped);
    }
    buffer.clear();
    unescape_string(escaped, buffer).map(|()| &buffer[..])
}

/// A float is hashed as its bits, because Java before version 19 prints some with a further digit.
fn hash_json(reader: &mut JsonReader, number_type: &ConnectType, seed: u64, buffer: &mut Vec<u8>) -> Option<u64> {
    let mut hash = seed.rotate_left(1);
    match (reader.read_token()?, number_type) {
        (JsonToken::String(escaped), _) => return Some(hash_scalar(unescape_into(escaped, buffer)?, seed)),
        (JsonToken::Null, _) => return Some(hash_null_element(seed)),
        (JsonToken::Boolean(value), _) => hash = hash_scalar(if value { b"t" } else { b"f" }, hash),
        (JsonToken::Number(text), ConnectType::Float32) => {
            hash = hash_scalar(&parse_float::<f32>(text)?.to_le_bytes(), hash)
        }
        (JsonToken::Number(text), ConnectType::Float64) => {
            hash = hash_scalar(&parse_float::<f64>(text)?.to_le_bytes(), hash)
        }
        (JsonToken::Number(text), _) => hash = hash_scalar(text, hash),
        (JsonToken::Array, _) => {
            reader.read_items(|reader| hash_json(reader, number_type, hash, buffer).map(|next| hash = next))?
        }
        (JsonToken::Object, _) => reader.read_members(|name, reader| {
            let member_seed = hash_scalar(unescape_into(name, buffer)?, hash);
            hash_json(reader, number_type, member_seed, buffer).map(|next| hash = next)
        })?,
    }
    Some(hash)
}

/// Computes the digest that a table's row has in its topic, by encoding the row alone and scanning that.
pub struct ConvertedRowDigester {
    /// The fields of the row, and `unfit`.
    row: ConnectField,
    /// Set for the string encoding.
    text_encoder: Option<RecordEncoder>,
    buffer: Vec<u8>,
}

impl ConvertedRowDigester {
    pub fn new(record: &RecordEncoder) -> Self {
        // No column's name has a NUL.
        let [unfit, ..] = build_exception_fields(["\0"; 3]);
        let fields = Vec::from_iter(record.root.list_row_fields().into_iter().cloned().chain([unfit]));
        Self {
            row: ConnectField::new("", ConnectType::Struct(fields.into()), ValueSource::Struct),
            text_encoder: (record.form == RecordForm::String).then(|| record.clone()),
            buffer: Vec::new(),
        }
    }

    /// None if `row` has too few cells.
    pub fn compute_digest(&mut self, row: &[Cell]) -> Option<u64> {
        let event = ChangeEvent::from_row(row);
        self.buffer.clear();
        let mut writer = EventWriter::<JsonSink>::new(&self.row, &event);
        writer.write_root(&self.row, &mut self.buffer);
        writer.exceptions.absent_column.is_none().then_some(())?;
        let mut scanned = ScannedValue::from_json(&self.row, &self.buffer)?;
        if let Some(encoder) = &self.text_encoder {
            encoder.encode_event(0, &event, &mut scanned.buffer);
            scanned.row_digest = ScannedValue::from_text(&scanned.buffer).row_digest;
        }
        scanned.into_summary()?.after_digest
    }
}
