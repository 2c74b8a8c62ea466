//! Decodes whole keys and values. Strings are borrowed from the record's bytes.

use serde_json::Value as Json;

use super::scan::{SourceSchema, ValueScanner};
use super::schema::{ROW_POINTER, SOURCE_POINTER, parse_fields};
use super::wire::{AvroReader, build_foreign_record_error, split_header};
use crate::error::{Error, Result};
use crate::message::datum::{Datum, DatumMembers, TextRow};
use crate::message::digest::ValueSummary;
use crate::message::fields::{FLAT_METADATA_FIELDS, SchemaField};
use crate::model::column_type::ColumnType;

#[derive(Debug)]
pub struct AvroDecoder {
    /// The first component of the schema's namespace.
    pub(in crate::message) schema_owner: Option<String>,
    kind: SchemaKind,
}

#[derive(Debug)]
enum SchemaKind {
    Key(Vec<SchemaField>),
    Row(ValueScanner),
    Outbox { source_fields: Vec<SchemaField> },
}

impl AvroDecoder {
    pub fn new(schema_json: &str) -> Result<Self> {
        Self::parse_schema(schema_json)
            .ok_or_else(|| build_foreign_record_error("a record's schema is not that of a pgsluice key or value"))
    }

    fn parse_schema(schema_json: &str) -> Option<Self> {
        let schema: Json = serde_json::from_str(schema_json).ok()?;
        let parse_record = |pointer| parse_fields(schema.pointer(pointer)?["fields"].as_array()?);
        // A registry may return the fully qualified name.
        let full_name = schema["name"].as_str()?;
        let (namespace, name) = match full_name.rsplit_once('.') {
            Some((namespace, name)) => (Some(namespace), name),
            None => (schema["namespace"].as_str(), full_name),
        };
        let kind = match name {
            "Key" => SchemaKind::Key(parse_record("")?),
            "Envelope" => {
                let source = SourceSchema::new(parse_record(SOURCE_POINTER)?)?;
                SchemaKind::Row(ValueScanner::new(parse_record(ROW_POINTER)?, Some(source)))
            }
            "Value" => {
                let (row_fields, metadata_fields) =
                    schema["fields"].as_array()?.split_last_chunk::<{ FLAT_METADATA_FIELDS.len() }>()?;
                if !metadata_fields.iter().map(|field| &field["name"]).eq(&FLAT_METADATA_FIELDS) {
                    return None;
                }
                SchemaKind::Row(ValueScanner::new(parse_fields(row_fields)?, None))
            }
            "Message" => SchemaKind::Outbox { source_fields: parse_record(SOURCE_POINTER)? },
            _ => return None,
        };
        Some(Self {
            schema_owner: namespace.and_then(|namespace| namespace.split('.').next()).map(str::to_owned),
            kind,
        })
    }

    pub fn decode_datum<'a>(&'a self, framed: &'a [u8]) -> Result<Datum<'a>> {
        let mut reader = AvroReader(split_header(framed)?.1);
        let members = match &self.kind {
            SchemaKind::Key(fields) => read_record(fields, &mut reader),
            SchemaKind::Row(ValueScanner { row_fields, source: Some(source), .. }) => {
                read_envelope(row_fields, &source.fields, &mut reader)
            }
            SchemaKind::Row(ValueScanner { row_fields, source: None, .. }) => read_flat_value(row_fields, &mut reader),
            SchemaKind::Outbox { source_fields } => read_outbox_message(source_fields, &mut reader),
        };
        members.filter(|_| reader.0.is_empty()).map(Datum::Record).ok_or_else(build_mismatch_error)
    }

    pub fn decode_key(&self, framed: &[u8]) -> Result<TextRow> {
        let SchemaKind::Key(_) = &self.kind else {
            return Err(build_foreign_record_error("a key has the schema of a value, expected that of a key"));
        };
        let key = self.decode_datum(framed)?;
        Ok(key.get_members().iter().map(|(name, value)| (name.to_string(), value.to_text())).collect())
    }

    pub fn decode_after_row(&self, framed: &[u8]) -> Result<TextRow> {
        let (scanner, value) = (self.get_scanner()?, self.decode_datum(framed)?);
        let row = if scanner.source.is_some() { &value["after"] } else { &value };
        let columns = scanner.row_fields.iter().zip(row.get_members());
        Ok(columns.map(|(field, (_, value))| (field.column.name.clone(), value.to_text())).collect())
    }

    pub fn get_row_fields(&self) -> &[SchemaField] {
        self.get_scanner().map_or(&[], |scanner| &scanner.row_fields)
    }

    pub fn decode_pipeline_name(&self, framed: &[u8]) -> Result<String> {
        let value = self.decode_datum(framed)?;
        let name = value["source"]["name"].as_str().or(self.schema_owner.as_deref());
        name.map(str::to_owned).ok_or_else(build_mismatch_error)
    }

    pub fn decode_position(&self, framed: &[u8]) -> Result<i64> {
        self.get_scanner()?.read_position(split_header(framed)?.1).ok_or_else(build_mismatch_error)
    }

    pub fn decode_summary(&self, framed: &[u8]) -> Result<ValueSummary> {
        self.get_scanner()?.read_summary(split_header(framed)?.1).ok_or_else(build_mismatch_error)
    }

    fn get_scanner(&self) -> Result<&ValueScanner> {
        let SchemaKind::Row(scanner) = &self.kind else {
            let cause = "a value has the schema of a key or an outbox message, expected that of a row";
            return Err(build_foreign_record_error(cause));
        };
        Ok(scanner)
    }
}

fn build_mismatch_error() -> Error {
    build_foreign_record_error("a record's bytes do not match its Avro schema")
}

fn read_envelope<'a>(
    row_fields: &'a [SchemaField],
    source_fields: &'a [SchemaField],
    reader: &mut AvroReader<'a>,
) -> Option<DatumMembers<'a>> {
    let mut read_row = || reader.read_nullable(|reader| read_record(row_fields, reader));
    let (mut before, mut after) = (read_row()?, read_row()?);
    let (source, op) = (read_record(source_fields, reader)?, reader.read_string()?);
    let processing_time = reader.read_nullable_datum(&ColumnType::Long)?;
    read_unfit_map(reader, |path, text| {
        let (row_name, column) = path.split_once('.')?;
        set_member(if row_name == "before" { before.as_mut()? } else { after.as_mut()? }, column, text)
    })?;
    let [before, after] = [before, after].map(|row| row.map_or(Datum::Null, Datum::Record));
    Some(build_members([
        ("before", before),
        ("after", after),
        ("source", Datum::Record(source)),
        ("op", op.into()),
        ("ts_ms", processing_time),
        ("reread", read_column_names(reader)?),
        ("missing", read_column_names(reader)?),
    ]))
}

/// A column that has the name of a metadata field is returned under the name of its own field.
fn read_flat_value<'a>(fields: &'a [SchemaField], reader: &mut AvroReader<'a>) -> Option<DatumMembers<'a>> {
    let [op, deleted, position, commit_time, cause, xid, _, reread, missing] = FLAT_METADATA_FIELDS;
    let mut row = read_record(fields, reader)?;
    let metadata = build_members([
        (op, reader.read_string()?.into()),
        (deleted, Datum::Bool(reader.read_bool()?)),
        (position, Datum::Long(reader.read_long()?)),
        (commit_time, Datum::Long(reader.read_long()?)),
        (cause, reader.read_string()?.into()),
        (xid, reader.read_nullable_datum(&ColumnType::Long)?),
    ]);
    read_unfit_map(reader, |column, text| set_member(&mut row, column, text))?;
    for (field, (name, _)) in
        fields.iter().zip(&mut row).filter(|(_, (name, _))| FLAT_METADATA_FIELDS.contains(&&**name))
    {
        *name = field.name.as_str().into();
    }
    row.extend(metadata);
    row.extend(build_members([(reread, read_column_names(reader)?), (missing, read_column_names(reader)?)]));
    Some(row)
}

/// Content that is not UTF-8 is formatted as a `bytea`.
fn read_outbox_message<'a>(source_fields: &'a [SchemaField], reader: &mut AvroReader<'a>) -> Option<DatumMembers<'a>> {
    let prefix = reader.read_string()?;
    let text_content = AvroReader(reader.0).read_string().map(|_| ColumnType::Text);
    let content = reader.read_datum(&text_content.unwrap_or(ColumnType::Bytes))?;
    let source = Datum::Record(read_record(source_fields, reader)?);
    Some(build_members([("prefix", prefix.into()), ("content", content), ("source", source)]))
}

fn build_members<'a, const N: usize>(members: [(&'a str, Datum<'a>); N]) -> DatumMembers<'a> {
    members.map(|(name, value)| (name.into(), value)).into()
}

/// Returns each value with its column's name.
fn read_record<'a>(fields: &'a [SchemaField], reader: &mut AvroReader<'a>) -> Option<DatumMembers<'a>> {
    let mut members = Vec::with_capacity(fields.len());
    for SchemaField { column, is_nullable, .. } in fields {
        let value = if *is_nullable {
            reader.read_nullable_datum(&column.column_type)
        } else {
            reader.read_datum(&column.column_type)
        };
        members.push((column.name.as_str().into(), value?));
    }
    Some(members)
}

/// Calls `visit` with the path and the text of each entry.
pub(super) fn read_unfit_map<'a>(
    reader: &mut AvroReader<'a>,
    mut visit: impl FnMut(&str, &'a str) -> Option<()>,
) -> Option<()> {
    let read_entries =
        |reader: &mut AvroReader<'a>| reader.read_items(|reader| visit(reader.read_string()?, reader.read_string()?));
    reader.read_nullable(read_entries).map(drop)
}

fn set_member<'a>(row: &mut DatumMembers<'a>, column: &str, text: &'a str) -> Option<()> {
    row.iter_mut().find(|(name, _)| name == column).map(|(_, value)| *value = text.into())
}

/// Reads `reread` or `missing`.
pub(super) fn read_column_names<'a>(reader: &mut AvroReader<'a>) -> Option<Datum<'a>> {
    let names = reader.read_nullable(|reader| reader.read_list(|reader| reader.read_string().map(Datum::from)))?;
    Some(names.unwrap_or(Datum::Null))
}
