//! Writes an outbox message, as in `schemas/outbox.avsc`.

use super::schema::{OUTBOX_TEMPLATE, instantiate_template};
use super::source::encode_table_fields;
use super::wire::{write_bytes, write_header};
use crate::message::event::EventSource;
use crate::message::fields::to_avro_name;
use crate::model::row::TableName;

pub struct AvroOutboxEncoder {
    namespace: String,
    table_fields: Vec<u8>,
}

impl AvroOutboxEncoder {
    pub fn new(pipeline: &str, database: &str) -> Self {
        Self {
            namespace: format!("{}.outbox", to_avro_name(pipeline)),
            table_fields: encode_table_fields(pipeline, database, &TableName::new("", "")),
        }
    }

    pub fn build_schema(&self) -> String {
        instantiate_template(&OUTBOX_TEMPLATE, &self.namespace).to_string()
    }

    pub fn encode_value(
        &self,
        schema_id: u32,
        (prefix, content): (&str, &[u8]),
        source: &EventSource,
        (lsn, position): (u64, i64),
        out: &mut Vec<u8>,
    ) {
        write_header(schema_id, out);
        write_bytes(prefix.as_bytes(), out);
        write_bytes(content, out);
        source.avro.write_source(&self.table_fields, lsn, position, out);
    }
}
