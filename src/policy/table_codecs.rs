//! Builds a table's key encoder, which must give a row the same bytes for as long as its topics exist, and the decoders
//! for records that do not name their schema.

use super::projection::ColumnProjection;
use crate::config::Config;
use crate::message::RecordNames;
use crate::message::{KeyEncoder, RecordDecoder, TableDecoders};
use crate::message::{OutboxEventBuilder, ValueEncoder};
use crate::model::definition::TableDefinition;
use crate::model::field_history::FieldHistory;
use crate::model::table_record::TableRecord;

impl TableDefinition {
    /// For a table that has no stored key schema yet. None for a keyless table.
    pub fn build_first_key_encoder(&self, pipeline: &str) -> Option<KeyEncoder> {
        let projection = self.build_projection(None);
        let columns =
            Some(projection.list_key_columns()).filter(|columns| !columns.is_empty() && !self.delivery.is_outbox);
        self.build_message_key_encoder(pipeline, &projection)
            .or_else(|| Some(KeyEncoder::from_options(pipeline, &self.name, &columns?, &self.message_options)))
    }

    /// None unless the records have a key that does not identify a row.
    pub fn build_message_key_encoder(&self, pipeline: &str, projection: &ColumnProjection) -> Option<KeyEncoder> {
        let columns = Some(projection.list_message_key_columns()).filter(|columns| !columns.is_empty())?;
        Some(KeyEncoder::from_options(pipeline, &self.name, &columns, &self.message_options).allow_null_cells())
    }

    /// None unless it is an outbox table. `value_encoder` has the columns of its rows.
    pub fn build_outbox_router(
        &self,
        config: &Config,
        database: &str,
        value_encoder: &ValueEncoder,
    ) -> Option<OutboxEventBuilder> {
        let router = config.outbox.find_table_router(&self.name).filter(|_| self.delivery.is_outbox)?;
        let names = RecordNames { pipeline: config.get_pipeline_name(), database, table: &self.name };
        Some(OutboxEventBuilder::from_table(router, names, value_encoder.get_fields(), &self.message_options))
    }

    /// Whether the records of both definitions have the same key bytes, apart from the names of the table and its
    /// columns. The key columns must correspond.
    pub(super) fn has_same_key_description(&self, other: &Self) -> bool {
        if !self.message_options.has_described_keys() || self.find_incomparable_reason().is_some() {
            return true;
        }
        let [columns, mut other_columns] = [self, other].map(|table| table.build_projection(None).list_key_columns());
        other_columns.iter_mut().zip(&columns).for_each(|(other, column)| other.name.clone_from(&column.name));
        if columns == other_columns && self.message_options == other.message_options {
            return true;
        }
        let encoder = KeyEncoder::from_options("", &self.name, &columns, &self.message_options);
        encoder.has_same_bytes(&KeyEncoder::from_options("", &self.name, &other_columns, &other.message_options))
    }

    /// None if the values are decoded by their Avro schema alone.
    pub fn build_value_decoder(&self, pipeline: &str, history: &FieldHistory) -> Option<RecordDecoder> {
        self.message_options.has_described_values().then_some(())?;
        let mut history = history.clone();
        let encoder = self.build_value_encoder(pipeline, "", &self.build_projection(None), &mut history);
        RecordDecoder::from_value_encoder(pipeline, &encoder, &history, &self.message_options)
    }
}

impl TableRecord {
    /// With the key's schema id. None for a keyless table.
    ///
    /// A key keeps the first names of its table and its columns, and has the definition's types in any row.
    pub fn build_key_encoder(&self, pipeline: &str, projection: &ColumnProjection) -> Option<(KeyEncoder, u32)> {
        let (schema, definition) = (self.key_schema.as_ref()?, &self.definition);
        let (mut columns, options) = (projection.list_key_columns(), &definition.message_options);
        let mut table_name = &definition.name;
        // Such a key is in no record. It only matches a load's rows with the stream's.
        if definition.delivery.is_outbox || !definition.delivery.message_key.is_empty() {
            return Some((KeyEncoder::new(pipeline, table_name, &columns), 0));
        }
        if options.has_described_keys() {
            table_name = schema.first_table_name.as_ref().unwrap_or(table_name);
            for ((column, field), defined) in columns.iter_mut().zip(&schema.fields).zip(definition.iter_key_columns())
            {
                column.name.clone_from(&field.column_names[0]);
                column.facts.clone_from(&defined.facts);
            }
        }
        Some((KeyEncoder::from_options(pipeline, table_name, &columns, options), schema.schema_id))
    }

    pub fn build_decoders(&self, pipeline: &str) -> TableDecoders {
        let (definition, options) = (&self.definition, &self.definition.message_options);
        let build_key_decoder = || {
            let projection = definition.build_projection(None);
            let message_key = definition.build_message_key_encoder(pipeline, &projection);
            let encoder = message_key.or_else(|| Some(self.build_key_encoder(pipeline, &projection)?.0))?;
            RecordDecoder::from_key_encoder(&encoder, options)
        };
        TableDecoders {
            key: options.has_described_keys().then(build_key_decoder).flatten().map(Into::into),
            value: definition.build_value_decoder(pipeline, &self.field_history).map(Into::into),
            has_partition_columns: definition.delivery.has_partition_columns(),
        }
    }
}
