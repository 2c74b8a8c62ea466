//! Decodes a sample of a table's records when its stored state, and perhaps its config, is lost.

use std::collections::HashMap;

use crate::error::Result;
use crate::kafka::ConsumedRecord;
use crate::message::{
    Datum, FLAT_METADATA_FIELDS, POSITION_HEADER, RecordDecoder, RecordProvenance, TableDecoders, decode_untyped_json,
    read_schema_id,
};
use crate::model::column_type::ColumnType;
use crate::model::definition::TableDefinition;
use crate::model::field_history::FieldHistory;
use crate::topic_scan::DecoderCache;

/// What identifies the set of columns that a record has.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum RecordLayout {
    /// A schema of pgsluice's own Avro format.
    SchemaId(u32),
    ColumnNames(Vec<String>),
}

pub(super) struct SampledRecord {
    pub layout: RecordLayout,
    pub position: i64,
    /// Each column's name, and whether its field can be a string.
    pub columns: Vec<(String, bool)>,
    /// `before` and `after`, by column name. A flat value's row is the second.
    pub rows: [Datum<'static>; 2],
}

pub(super) struct RecordSampler<'a> {
    table: &'a TableDefinition,
    decoders: &'a mut DecoderCache,
    /// By the name of the field that the current settings give it.
    column_names: HashMap<String, String>,
    /// No record can show what a rule did to these, because the current settings give them no field.
    omitted_columns: Vec<String>,
}

impl<'a> RecordSampler<'a> {
    pub fn new(pipeline: &str, table: &'a TableDefinition, decoders: &'a mut DecoderCache) -> Self {
        let mut history = FieldHistory::default();
        let encoder = table.build_value_encoder(pipeline, "", &table.build_projection(None), &mut history);
        let names = encoder.list_field_names();
        let columns = encoder.get_fields().iter().map(|field| &field.column.name);
        let omitted_columns = columns.filter(|column| names.iter().all(|(_, name)| name != column)).cloned().collect();
        let column_names = names.into_iter().map(|(field, column)| (field.to_owned(), column.to_owned())).collect();
        decoders.select_table(TableDecoders {
            value: table.build_value_decoder(pipeline, &history).map(Into::into),
            ..TableDecoders::default()
        });
        Self { table, decoders, column_names, omitted_columns }
    }

    /// None for a tombstone, and for a record of another table or another program.
    pub fn sample_record(&mut self, record: ConsumedRecord<'_>) -> Result<Option<SampledRecord>> {
        let Some(bytes) = record.value else { return Ok(None) };
        let (value, provenance) = ((bytes, record.headers), RecordProvenance::from_record(Some(bytes), record.headers));
        // A template with a tenant can also match another table's topics.
        if self.table.tenant_index.is_some()
            && provenance.as_ref().is_some_and(|provenance| provenance.table.as_ref() != Some(&self.table.name))
        {
            return Ok(None);
        }
        if let Ok(decoder) = self.decoders.get_decoder(value)?
            && let Ok(position) = decoder.decode_position(value)
            && let Some(datum) = decoder.decode_untyped(value)
        {
            return Ok(self.describe_rows(position, datum));
        }
        // The record may have been written with other `[messages]` settings than the config has now.
        if let Some(datum) = decode_untyped_json(bytes).filter(|_| provenance.is_some()) {
            let [_, _, flat_position, ..] = FLAT_METADATA_FIELDS;
            let header = || str::from_utf8(record.headers.find_value(POSITION_HEADER)?).ok()?.parse().ok();
            let position = header().or(datum["source"]["position"].as_long()).or(datum[flat_position].as_long());
            return Ok(self.describe_rows(position.unwrap_or(0), datum));
        }
        let Ok(decoder) = self.decoders.get_schema_decoder(bytes.into())? else { return Ok(None) };
        let (Ok(position), Ok(datum)) = (decoder.decode_position(bytes), decoder.decode_datum(bytes)) else {
            return Ok(None);
        };
        Ok(Some(SampledRecord {
            layout: RecordLayout::SchemaId(read_schema_id(bytes)?),
            position,
            columns: list_schema_columns(decoder),
            rows: split_rows(datum.into_owned()),
        }))
    }

    /// `value` is untyped, because a lost mask's result can be valid in its column's type, as hex digits are in base64.
    /// None for a record without a row.
    fn describe_rows(&self, position: i64, value: Datum<'static>) -> Option<SampledRecord> {
        let mut rows = split_rows(value);
        for row in &mut rows {
            let Datum::Record(members) = row else { continue };
            for (name, _) in members {
                if let Some(column_name) = self.column_names.get(&**name) {
                    *name = column_name.clone().into();
                }
            }
        }
        let members = rows.iter().map(Datum::get_members).find(|members| !members.is_empty())?;
        // Without a schema, only a value that is not null shows that its field is not a string.
        let columns =
            members.iter().map(|(name, value)| (name.to_string(), matches!(value, Datum::Text(_) | Datum::Null)));
        let columns = Vec::from_iter(columns.chain(self.omitted_columns.iter().map(|name| (name.clone(), false))));
        let layout = RecordLayout::ColumnNames(columns.iter().map(|(name, _)| name.clone()).collect());
        Some(SampledRecord { layout, position, columns, rows })
    }
}

/// As [`SampledRecord::columns`], for a schema of pgsluice's own Avro format.
pub(super) fn list_schema_columns(decoder: &RecordDecoder) -> Vec<(String, bool)> {
    let columns = decoder.get_row_fields().iter().map(|field| &field.column);
    columns.map(|column| (column.name.clone(), column.column_type == ColumnType::Text)).collect()
}

fn split_rows(value: Datum<'static>) -> [Datum<'static>; 2] {
    let is_envelope = value[FLAT_METADATA_FIELDS[0]] == Datum::Null && matches!(value["source"], Datum::Record(_));
    if is_envelope { ["before", "after"].map(|name| value[name].clone()) } else { [Datum::Null, value] }
}
