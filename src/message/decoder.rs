//! Decodes keys and values for `tail`, comparisons, lookups and the sweep.
//!
//! A decoded row has its columns' names in PostgreSQL, and each unfit value's text in place of its field.

use std::sync::Arc;

use super::avro::decode::AvroDecoder;
use super::avro::framing::{RecordSide, split_framing};
use super::connect::decoder::ConnectDecoder;
use super::connect::native_types::build_earlier_fields;
use super::connect::outbox::build_json_outbox_encoder;
use super::datum::{Datum, TextRow};
use super::digest::ValueSummary;
use super::encoder::{KeyEncoder, ValueEncoder};
use super::fields::SchemaField;
use crate::error::Result;
use crate::model::field_history::FieldHistory;
use crate::model::headers::Headers;
use crate::model::message_options::MessageOptions;

/// A key or a value, with its record's headers.
#[derive(Clone, Copy)]
pub struct RecordBytes<'a> {
    pub bytes: &'a [u8],
    pub headers: Headers<'a>,
}

impl RecordBytes<'_> {
    /// For an Avro value in any framing, or a key that starts with its id.
    #[inline]
    pub fn read_schema_id(self) -> Result<u32> {
        Ok(split_framing(self.bytes, self.headers, RecordSide::Value)?.0)
    }
}

impl<'a> From<(&'a [u8], Headers<'a>)> for RecordBytes<'a> {
    fn from((bytes, headers): (&'a [u8], Headers<'a>)) -> Self {
        Self { bytes, headers }
    }
}

/// Without headers.
impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for RecordBytes<'a> {
    fn from(bytes: &'a T) -> Self {
        Self { bytes: bytes.as_ref(), headers: Headers::default() }
    }
}

/// The decoders that follow from a table's definition. Each is None where a record's Avro schema suffices.
#[derive(Clone, Debug, Default)]
pub struct TableDecoders {
    pub key: Option<Arc<RecordDecoder>>,
    pub value: Option<Arc<RecordDecoder>>,
    /// With `partition_by`, a key can be in several partitions, and a tombstone has its position in a header.
    pub has_partition_columns: bool,
}

/// Decodes the keys or the values of one schema or one table. Each method fails for a record of another form.
#[derive(Debug)]
pub enum RecordDecoder {
    Avro(AvroDecoder),
    Connect(Box<ConnectDecoder>),
}

impl RecordDecoder {
    /// For a schema of pgsluice's own Avro format.
    pub fn new(schema_json: &str) -> Result<Self> {
        AvroDecoder::new(schema_json).map(Self::Avro)
    }

    /// None if the values are decoded by their Avro schema alone.
    pub fn from_value_encoder(
        pipeline: &str,
        encoder: &ValueEncoder,
        history: &FieldHistory,
        options: &MessageOptions,
    ) -> Option<Self> {
        let ValueEncoder::Connect(encoder) = encoder else { return None };
        let earlier_fields = if options.is_debezium() { Vec::new() } else { build_earlier_fields(history) };
        Some(Self::Connect(ConnectDecoder::for_values(pipeline, encoder.record.clone(), earlier_fields).into()))
    }

    /// None if the keys are decoded by their Avro schema alone.
    pub fn from_key_encoder(encoder: &KeyEncoder, options: &MessageOptions) -> Option<Self> {
        Some(Self::Connect(ConnectDecoder::for_keys(encoder.as_connect()?.record.clone(), options.avro_framing).into()))
    }

    /// For outbox messages in JSON, with or without their schema.
    pub fn for_json_outbox(pipeline: &str) -> Self {
        Self::Connect(
            ConnectDecoder::for_values(pipeline, build_json_outbox_encoder(pipeline, "", true), Vec::new()).into(),
        )
    }

    /// Whether it decodes nothing until [`Self::with_writer_schema`] has given it a record's Avro schema.
    pub fn needs_writer_schema(&self) -> bool {
        matches!(self, Self::Connect(decoder) if decoder.record.uses_registry())
    }

    /// The decoder for those values of this decoder's table that have the Avro schema `schema_json`.
    pub fn with_writer_schema(&self, schema_json: &str) -> Result<Self> {
        match self {
            Self::Avro(_) => Self::new(schema_json),
            Self::Connect(decoder) => Ok(Self::Connect(decoder.with_writer_schema(schema_json)?.into())),
        }
    }

    /// Decodes a key or a whole value.
    pub fn decode_datum<'a>(&'a self, record: impl Into<RecordBytes<'a>>) -> Result<Datum<'a>> {
        let RecordBytes { bytes, headers } = record.into();
        match self {
            Self::Avro(decoder) => decoder.decode_datum(bytes),
            Self::Connect(decoder) => decoder.decode_datum(bytes, headers),
        }
    }

    /// For a table's decoder, a value's fields with their JSON values, whatever their columns' types.
    pub fn decode_untyped<'a>(&self, value: impl Into<RecordBytes<'a>>) -> Option<Datum<'static>> {
        let (Self::Connect(decoder), RecordBytes { bytes, headers }) = (self, value.into()) else { return None };
        decoder.decode_untyped(bytes, headers)
    }

    pub fn decode_key(&self, key: &[u8]) -> Result<TextRow> {
        match self {
            Self::Avro(decoder) => decoder.decode_key(key),
            Self::Connect(decoder) => decoder.decode_key(key),
        }
    }

    /// The row of a value that is not a delete.
    pub fn decode_after_row<'a>(&self, value: impl Into<RecordBytes<'a>>) -> Result<TextRow> {
        let RecordBytes { bytes, headers } = value.into();
        match self {
            Self::Avro(decoder) => decoder.decode_after_row(bytes),
            Self::Connect(decoder) => decoder.decode_after_row(bytes, headers),
        }
    }

    /// Empty for a key, an outbox message, and a table's decoder, whose digests cover every field of a record.
    pub fn get_row_fields(&self) -> &[SchemaField] {
        match self {
            Self::Avro(decoder) => decoder.get_row_fields(),
            Self::Connect(_) => &[],
        }
    }

    /// The name of the pipeline that built the schema, as an Avro name. A table's decoder has none, and instead fails
    /// for a value that names another pipeline.
    pub fn get_schema_owner(&self) -> Option<&str> {
        match self {
            Self::Avro(decoder) => decoder.schema_owner.as_deref(),
            Self::Connect(_) => None,
        }
    }

    /// The pipeline that wrote a value: its `source.name`, or for a flat value the owner of its schema.
    pub fn decode_pipeline_name(&self, framed: &[u8]) -> Result<String> {
        match self {
            Self::Avro(decoder) => decoder.decode_pipeline_name(framed),
            Self::Connect(decoder) => {
                decoder.decode_position(framed, Headers::default()).map(|_| decoder.pipeline.clone())
            }
        }
    }

    /// A value's position. It is zero for a record that Debezium wrote.
    #[inline]
    pub fn decode_position<'a>(&self, value: impl Into<RecordBytes<'a>>) -> Result<i64> {
        let RecordBytes { bytes, headers } = value.into();
        match self {
            Self::Avro(decoder) => decoder.decode_position(bytes),
            Self::Connect(decoder) => decoder.decode_position(bytes, headers),
        }
    }

    #[inline]
    pub fn decode_summary<'a>(&self, value: impl Into<RecordBytes<'a>>) -> Result<ValueSummary> {
        let RecordBytes { bytes, headers } = value.into();
        match self {
            Self::Avro(decoder) => decoder.decode_summary(bytes),
            Self::Connect(decoder) => decoder.decode_summary(bytes, headers),
        }
    }
}
