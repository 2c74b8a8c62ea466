//! Describes and writes the value and the headers of a table's records.

use std::sync::Arc;

use super::debezium_types::build_debezium_field;
use super::envelope::{RecordNames, build_envelope, build_flat_metadata};
use super::headers::HeaderEncoder;
use super::key::ConnectKeyEncoder;
use super::names::build_debezium_schema_name;
use super::native_types::build_native_field;
use super::record::RecordEncoder;
use super::schema::{CellSource, ConnectField, ConnectSchema, ConnectType, MetadataSource, RowSide, ValueSource};
use super::shaping::{build_added_field, make_names_unique, shape_value};
use crate::error::{Error, ErrorCode, Result};
use crate::message::avro::framing::RecordSide;
use crate::message::avro::schema::build_namespace;
use crate::message::event::{ChangeEvent, EncodedRecord, EncodedValue};
use crate::message::fields::SchemaField;
use crate::message::operation::Op;
use crate::model::message_options::{DeleteRecord, MessageFormat, MessageOptions};

#[derive(Clone, Debug)]
pub struct ConnectValueEncoder {
    /// One for each column, including any that the value omits.
    pub fields: Vec<SchemaField>,
    pub record: RecordEncoder,
    /// Whether it is a flat value of pgsluice's dialect.
    pub is_native_flat: bool,
    deletes: DeleteOutput,
    /// Debezium has no flat record for a truncate.
    skips_truncates: bool,
    headers: HeaderEncoder,
}

#[derive(Clone, Debug)]
enum DeleteOutput {
    Record,
    /// The envelope's `after`, which is null.
    Null(Box<RecordEncoder>),
    Skipped,
}

/// The schema of the envelope of a table whose rows have `fields`.
pub fn describe_envelope(names: RecordNames, fields: &[SchemaField], options: &MessageOptions) -> ConnectSchema {
    let build_name = |suffix| match options.is_debezium() {
        true => build_debezium_schema_name(names.pipeline, names.table, suffix, options),
        false => format!("{}.{suffix}", build_namespace(names.pipeline, names.table)),
    };
    let row_fields = fields.iter().filter_map(|field| match options.is_debezium() {
        true => build_debezium_field(&field.column, options, options.encoding),
        false => Some(build_native_field(field, options.has_decimal_numbers(options.encoding))),
    });
    let row = ConnectSchema::from_fields(build_name("Value"), make_names_unique(row_fields));
    build_envelope(build_name("Envelope"), &row, names, options)
}

fn get_after_field(envelope: &ConnectSchema) -> &ConnectField {
    let mut fields = envelope.get_fields().iter();
    fields.find(|field| field.source == ValueSource::Row(RowSide::After)).expect("an envelope has `after`")
}

/// The schema of a value before its top-level fields are dropped, renamed or extracted.
pub fn describe_unshaped_value(envelope: &ConnectSchema, options: &MessageOptions) -> ConnectSchema {
    if options.format == MessageFormat::Envelope {
        return envelope.clone();
    }
    let row = &get_after_field(envelope).schema;
    let mut fields = row.get_fields().to_vec();
    if !options.is_debezium() {
        fields.extend(build_flat_metadata());
    } else if options.deletes == DeleteRecord::Row {
        fields.push(ConnectField::from_optional_type(
            "__deleted",
            ConnectType::String,
            MetadataSource::IsDeleted.into(),
        ));
    }
    fields.extend(options.add_fields.iter().filter_map(|entry| build_added_field(envelope, entry)));
    ConnectSchema { kind: ConnectType::Struct(fields.into()), is_optional: false, ..row.clone() }
}

impl ConnectValueEncoder {
    pub fn new(names: RecordNames, fields: Vec<SchemaField>, options: &MessageOptions) -> Self {
        let envelope = describe_envelope(names, &fields, options);
        let root = shape_value(describe_unshaped_value(&envelope, options), options);
        let build_encoder = |root| RecordEncoder::from_options(root, RecordSide::Value, options);
        let is_flat = options.format == MessageFormat::Flat;
        let deletes = match options.deletes {
            DeleteRecord::Null if is_flat => {
                DeleteOutput::Null(Box::new(build_encoder(describe_null_row(get_after_field(&envelope)))))
            }
            DeleteRecord::None if is_flat => DeleteOutput::Skipped,
            _ => DeleteOutput::Record,
        };
        Self {
            headers: HeaderEncoder::new(&root, &envelope, names, options),
            record: build_encoder(root),
            is_native_flat: is_flat && !options.is_debezium(),
            skips_truncates: is_flat && options.is_debezium(),
            deletes,
            fields,
        }
    }

    /// The cells at `cell_indexes` are then written as they are.
    pub fn remove_transforms(&mut self, cell_indexes: &[usize]) {
        remove_transforms(&mut self.record.root, cell_indexes);
    }

    pub fn encode_record(
        &self,
        schema_id: u32,
        event: &ChangeEvent,
        key: Option<(&ConnectKeyEncoder, u32)>,
        out: &mut Vec<u8>,
    ) -> Result<EncodedRecord> {
        let record = match (event.op, &self.deletes) {
            (Op::Delete, DeleteOutput::Null(record)) => Some(&**record),
            (Op::Delete, DeleteOutput::Skipped) => None,
            (Op::Truncate, _) if self.skips_truncates => None,
            _ => Some(&self.record),
        };
        let write_key_header = |out: &mut Vec<u8>| {
            if let Some((key, key_schema_id)) = key {
                key.write_moved_key_header(event, out);
                key.record.write_id_headers(key_schema_id, out);
            }
        };
        let mut encoded = EncodedRecord::from_value(EncodedValue::Skipped, false);
        if let Some(record) = record {
            let start = out.len();
            let (is_present, exceptions) = record.encode_event(schema_id, event, out);
            if let Some(name) = exceptions.absent_column {
                let cause = format!("a row has no cell for the column {name:?}");
                return Err(Error::new(ErrorCode::Internal, cause, "report this as a bug in pgsluice"));
            }
            let value_end = out.len();
            encoded.value = if is_present { EncodedValue::Bytes(start..value_end) } else { EncodedValue::Null };
            encoded.has_unfit = exceptions.unfit_column.is_some();
            write_key_header(out);
            self.headers.write_value_headers(&record.root, event, exceptions, out);
            if is_present {
                record.write_id_headers(schema_id, out);
            }
            encoded.headers = value_end..out.len();
        }
        if event.op == Op::Delete {
            let start = out.len();
            write_key_header(out);
            self.headers.write_shared_headers(event, out);
            encoded.tombstone_headers = start..out.len();
        }
        Ok(encoded)
    }
}

/// A JSON null embeds the row's whole schema, because Connect's transforms leave a null unchanged.
fn describe_null_row(after: &ConnectField) -> ConnectField {
    ConnectField::new("", after.schema.clone(), ValueSource::Null)
}

fn remove_transforms(field: &mut ConnectField, cell_indexes: &[usize]) {
    match (&mut field.source, &mut field.schema.kind) {
        (ValueSource::Cell(source), _) if cell_indexes.contains(&source.column.cell_index) => {
            Arc::<CellSource>::make_mut(source).column.transform = None;
        }
        (_, ConnectType::Struct(fields)) => {
            Arc::make_mut(fields).iter_mut().for_each(|field| remove_transforms(field, cell_indexes));
        }
        _ => {}
    }
}
