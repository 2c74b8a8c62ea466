//! Writes a record's value, as in `schemas/envelope.avsc` or `schemas/flat.avsc`, directly from a row's text.

use serde_json::Value as Json;

use super::cell::{write_column, write_string};
use super::schema::{
    ENVELOPE_TEMPLATE, FLAT_TEMPLATE, ROW_POINTER, build_field_schema, build_namespace, instantiate_template,
};
use super::source::encode_table_fields;
use super::wire::{
    END_OF_BLOCKS, NULL_BRANCH, VALUE_BRANCH, insert_long, write_bytes, write_header, write_long, write_nullable,
};
use crate::error::Result;
use crate::message::event::ChangeEvent;
use crate::message::fields::{EncodedColumn, SchemaField};
use crate::message::operation::Op;
use crate::message::text::calendar::{MICROS_PER_DAY, clamp_unfit_time, is_finer_than_millis};
use crate::message::text::scalar::Unfit;
use crate::model::column_type::ColumnType;
use crate::model::message_options::MessageFormat;
use crate::model::row::{Cell, TableName};

#[derive(Clone, Debug)]
pub struct AvroValueEncoder {
    pub(in crate::message) fields: Vec<SchemaField>,
    pub(in crate::message) format: MessageFormat,
    namespace: String,
    /// Such a field can lose precision, and its value is then listed in `unfit`.
    has_millisecond_field: bool,
    table_fields: Vec<u8>,
}

/// Whether a value needs entries in `unfit` or `missing`.
#[derive(Default)]
struct CellFlags {
    has_unfit: bool,
    has_unchanged: bool,
}

impl AvroValueEncoder {
    pub fn new(
        pipeline: &str,
        database: &str,
        table: &TableName,
        fields: Vec<SchemaField>,
        format: MessageFormat,
    ) -> Self {
        Self {
            namespace: build_namespace(pipeline, table),
            has_millisecond_field: fields.iter().any(|field| field.column.column_type.has_millisecond_unit()),
            table_fields: encode_table_fields(pipeline, database, table),
            fields,
            format,
        }
    }

    pub fn build_schema(&self) -> String {
        let (template, row_pointer) = match self.format {
            MessageFormat::Envelope => (&ENVELOPE_TEMPLATE, ROW_POINTER),
            MessageFormat::Flat => (&FLAT_TEMPLATE, ""),
        };
        let mut schema = instantiate_template(template, &self.namespace);
        let row = schema.pointer_mut(row_pointer).expect("the template defines the row record");
        let metadata_fields = row["fields"].as_array().into_iter().flatten().cloned();
        row["fields"] = self.fields.iter().map(build_field_schema).chain(metadata_fields).collect::<Json>();
        schema.to_string()
    }

    pub fn encode_value(&self, schema_id: u32, event: &ChangeEvent, out: &mut Vec<u8>) -> Result<bool> {
        let mut flags = CellFlags::default();
        write_header(schema_id, out);
        match self.format {
            MessageFormat::Envelope => self.write_envelope(event, &mut flags, out)?,
            MessageFormat::Flat => self.write_flat_value(event, &mut flags, out)?,
        }
        if flags.has_unfit || flags.has_unchanged || self.has_millisecond_field || !event.reread_cells.is_empty() {
            self.write_unfit_map(event, flags.has_unfit, out);
            self.write_column_names(out, |index| event.reread_cells.contains(&index));
            self.write_column_names(out, |index| event.after.and_then(|row| row.get(index)) == Some(&Cell::Unchanged));
        } else {
            out.extend_from_slice(&[NULL_BRANCH; 3]);
        }
        Ok(flags.has_unfit)
    }

    /// Writes the fields before `unfit`.
    #[inline]
    fn write_envelope(&self, event: &ChangeEvent, flags: &mut CellFlags, out: &mut Vec<u8>) -> Result<()> {
        for row in [event.before, event.after] {
            out.push(if row.is_some() { VALUE_BRANCH } else { NULL_BRANCH });
            row.map_or(Ok(()), |row| self.write_row(row, flags, out))?;
        }
        event.source.avro.write_source(&self.table_fields, event.lsn, event.position, out);
        write_bytes(event.op.as_str().as_bytes(), out);
        out.extend_from_slice(&event.source.avro.processing_time);
        Ok(())
    }

    /// Writes the fields before `__unfit`.
    fn write_flat_value(&self, event: &ChangeEvent, flags: &mut CellFlags, out: &mut Vec<u8>) -> Result<()> {
        match event.after.or(event.before) {
            Some(row) => self.write_row(row, flags, out)?,
            None => out.resize(out.len() + self.fields.len(), NULL_BRANCH),
        }
        write_bytes(event.op.as_str().as_bytes(), out);
        out.push(matches!(event.op, Op::Delete | Op::Truncate).into());
        write_long(event.position, out);
        write_long(event.source.commit_millis, out);
        write_bytes(event.source.cause.as_str().as_bytes(), out);
        write_nullable(event.source.xid.map(i64::from), write_long, out);
        Ok(())
    }

    fn write_row(&self, row: &[Cell], flags: &mut CellFlags, out: &mut Vec<u8>) -> Result<()> {
        for field in &self.fields {
            match field.get_cell(row)? {
                Cell::Text(text) => {
                    let start = out.len();
                    out.push(VALUE_BRANCH);
                    if let Err(unfit) = write_column(&field.column, text, out) {
                        out.truncate(start);
                        write_nullable(get_placeholder(&field.column.column_type, unfit), write_long, out);
                        flags.has_unfit = true;
                    }
                }
                Cell::Null => out.push(NULL_BRANCH),
                Cell::Unchanged => {
                    out.push(NULL_BRANCH);
                    flags.has_unchanged = true;
                }
            }
        }
        Ok(())
    }

    fn write_unfit_map(&self, event: &ChangeEvent, has_unfit: bool, out: &mut Vec<u8>) {
        let prefixed_rows = match self.format {
            MessageFormat::Envelope => [("before.", event.before), ("after.", event.after)],
            MessageFormat::Flat => [("", event.after.or(event.before)), ("", None)],
        };
        let cells = prefixed_rows.into_iter().flat_map(|(prefix, row)| {
            self.fields
                .iter()
                .filter_map(move |field| Some((prefix, &field.column, *row?.get(field.column.cell_index)?)))
        });
        write_optional_block(cells, out, |(prefix, column, cell), out| {
            let Cell::Text(text) = cell else { return false };
            let is_rounded = column.column_type.has_millisecond_unit() && is_finer_than_millis(text);
            let is_listed = is_rounded || (has_unfit && is_unfit(column, text, out));
            if is_listed {
                write_long((prefix.len() + column.name.len()) as i64, out);
                out.extend_from_slice(prefix.as_bytes());
                out.extend_from_slice(column.name.as_bytes());
                write_string(text, out);
            }
            is_listed
        });
    }

    /// Writes `reread` or `missing`. `is_listed` takes a cell index.
    fn write_column_names(&self, out: &mut Vec<u8>, is_listed: impl Fn(usize) -> bool) {
        let fields = self.fields.iter().filter(|field| is_listed(field.column.cell_index));
        write_optional_block(fields, out, |field, out| {
            write_bytes(field.column.name.as_bytes(), out);
            true
        });
    }
}

/// Uses the end of `out` as scratch space, and restores its length.
fn is_unfit(column: &EncodedColumn, text: &[u8], out: &mut Vec<u8>) -> bool {
    let length = out.len();
    let is_unfit = write_column(column, text, out).is_err();
    out.truncate(length);
    is_unfit
}

/// Writes an array or a map, or null if it would be empty. `write_item` returns whether it wrote its item.
fn write_optional_block<T>(
    items: impl Iterator<Item = T>,
    out: &mut Vec<u8>,
    write_item: impl Fn(T, &mut Vec<u8>) -> bool,
) {
    let branch_offset = out.len();
    out.push(NULL_BRANCH);
    let item_count: i64 = items.map(|item| i64::from(write_item(item, out))).sum();
    if item_count > 0 {
        out[branch_offset] = VALUE_BRANCH;
        insert_long(item_count, branch_offset + 1, out);
        out.push(END_OF_BLOCKS);
    }
}

/// The field's value for an unfit cell.
fn get_placeholder(ty: &ColumnType, unfit: Unfit) -> Option<i64> {
    let units_per_day = match ty {
        ColumnType::Date => 1,
        _ if ty.has_millisecond_unit() => MICROS_PER_DAY / 1000,
        _ => MICROS_PER_DAY,
    };
    clamp_unfit_time(units_per_day, unfit)
}
