//! Writes a record's key.
//!
//! Compaction and ordering depend on a key's bytes, so one row must always have the same bytes, and two rows never. A
//! key has no `unfit` map, so an unfit value is an error. Only the infinities are encoded, as the limits of their type.

use serde_json::json;

use super::cell::write_column;
use super::schema::{build_field_schema, build_namespace};
use super::wire::{write_header, write_long};
use crate::error::Result;
use crate::message::fields::{EncodedColumn, SchemaField};
use crate::message::key_errors::{build_missing_key_error, build_unfit_key_error};
use crate::message::text::scalar::Unfit;
use crate::model::column_type::ColumnType;
use crate::model::row::{Cell, TableName};

#[derive(Clone, Debug)]
pub struct AvroKeyEncoder {
    table: TableName,
    namespace: String,
    fields: Vec<SchemaField>,
}

impl AvroKeyEncoder {
    pub fn new(pipeline: &str, table: &TableName, fields: Vec<SchemaField>) -> Self {
        Self { table: table.clone(), namespace: build_namespace(pipeline, table), fields }
    }

    pub fn build_schema(&self) -> String {
        let fields: Vec<_> = self.fields.iter().map(build_field_schema).collect();
        json!({"type": "record", "name": "Key", "namespace": self.namespace, "fields": fields}).to_string()
    }

    pub fn encode_key(&self, schema_id: u32, row: &[Cell], out: &mut Vec<u8>) -> Result<()> {
        write_header(schema_id, out);
        for field in &self.fields {
            let EncodedColumn { name, column_type: ty, .. } = &field.column;
            let Cell::Text(text) = field.get_cell(row)? else { return Err(build_missing_key_error(&self.table, name)) };
            match (write_column(&field.column, text, out), ty) {
                (Ok(()), _) => {}
                (Err(Unfit::Infinity), ColumnType::Date) => write_long(i32::MAX.into(), out),
                (Err(Unfit::MinusInfinity), ColumnType::Date) => write_long(i32::MIN.into(), out),
                (Err(Unfit::Infinity), _) => write_long(i64::MAX, out),
                (Err(Unfit::MinusInfinity), _) => write_long(i64::MIN, out),
                (Err(Unfit::TimestampOverflow | Unfit::Other), _) => {
                    return Err(build_unfit_key_error(&self.table, name));
                }
            }
        }
        Ok(())
    }
}
