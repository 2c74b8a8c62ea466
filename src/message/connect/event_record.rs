//! A record that belongs to no table's topic: an outbox event, a logical message, a heartbeat, a watermark or a
//! transaction boundary.
//!
//! It owns its values, so that it can wait until its topic exists and its schemas are registered.

use std::ops::Range;
use std::sync::Arc;

use super::conversion::CellConversion;
use super::headers::{PIPELINE_HEADER, POSITION_HEADER};
use super::record::RecordEncoder;
use super::schema::{CellSource, ConnectField, ConnectSchema, ValueSource};
use crate::message::avro::framing::RecordSide;
use crate::message::event::{ChangeEvent, EventSource};
use crate::message::fields::EncodedColumn;
use crate::message::operation::Op;
use crate::model::column_type::ColumnType;
use crate::model::headers::write_header;
use crate::model::message_options::MessageOptions;
use crate::model::record_stamp::RecordStamp;
use crate::model::row::Cell;

/// Encodes the key or the value of event records.
pub struct EventPartEncoder {
    pub(super) encoder: RecordEncoder,
    /// Set if it must be registered.
    pub schema: Option<String>,
}

pub struct EventRecord {
    pub key: Option<Arc<EventPartEncoder>>,
    /// None for a tombstone.
    pub value: Option<Arc<EventPartEncoder>>,
    /// Overrides the partition that the key selects.
    pub partition: Option<i64>,
    pub timestamp_millis: Option<i64>,
    /// The row that `key` and `value` read. None is a null.
    pub(super) cells: Vec<Option<Vec<u8>>>,
    /// Packed.
    pub(super) headers: Vec<u8>,
    /// Set if the value has fields of the event itself.
    pub(super) metadata: Option<Box<EventMetadata>>,
}

pub(super) struct EventMetadata {
    pub source: EventSource,
    pub lsn: u64,
    pub position: i64,
    pub transaction_order: Option<(u64, u64)>,
}

/// Ranges of the buffer to which an [`EventRecord`] was appended.
pub struct EventRecordRanges {
    pub key: Option<Range<usize>>,
    pub value: Option<Range<usize>>,
    pub headers: Range<usize>,
}

impl EventPartEncoder {
    pub(super) fn new(root: ConnectField, side: RecordSide, options: &MessageOptions) -> Arc<Self> {
        let encoder = RecordEncoder::from_options(root, side, options);
        Arc::new(Self { schema: encoder.uses_registry().then(|| encoder.build_schema()), encoder })
    }
}

/// A field that is read from the cell at `cell_index`, which belongs to no column.
pub(super) fn build_cell_field(
    name: &str,
    schema: impl Into<ConnectSchema>,
    cell_index: usize,
    conversion: CellConversion,
) -> ConnectField {
    let column = EncodedColumn::new(cell_index, name, ColumnType::Text);
    let source = CellSource { column, conversion, fallback_text: "".into(), lists_rounded_values: false };
    ConnectField::new(name.to_owned(), schema, ValueSource::Cell(source.into()))
}

pub(super) fn borrow_cells(cells: &[Option<Vec<u8>>]) -> Vec<Cell<'_>> {
    cells.iter().map(|cell| cell.as_deref().map_or(Cell::Null, Cell::Text)).collect()
}

impl EventRecord {
    pub(super) fn new(
        key: Option<Arc<EventPartEncoder>>,
        value: Option<Arc<EventPartEncoder>>,
        cells: Vec<Option<Vec<u8>>>,
    ) -> Self {
        Self { key, value, partition: None, timestamp_millis: None, cells, headers: Vec::new(), metadata: None }
    }

    /// Adds the headers that order the record among all others, and that show which pipeline owns its topic.
    pub fn add_origin_headers(&mut self, pipeline: &str, position: i64) {
        write_header(&mut self.headers, POSITION_HEADER, Some(position.to_string().as_bytes()));
        write_header(&mut self.headers, PIPELINE_HEADER, Some(pipeline.as_bytes()));
    }

    pub fn add_stamp(&mut self, stamp: RecordStamp) {
        stamp.append_header(&mut self.headers);
    }

    pub fn append_to_buffer(&self, key_schema_id: u32, value_schema_id: u32, out: &mut Vec<u8>) -> EventRecordRanges {
        let row = borrow_cells(&self.cells);
        let event = self.metadata.as_ref().map_or(ChangeEvent::from_row(&row), |metadata| ChangeEvent {
            after: Some(&row),
            transaction_order: metadata.transaction_order,
            ..ChangeEvent::new(Op::Create, &metadata.source, metadata.lsn, metadata.position)
        });
        let mut id_headers = Vec::new();
        let [key, value] =
            [(self.key.as_ref(), key_schema_id), (self.value.as_ref(), value_schema_id)].map(|(part, id)| {
                let (encoder, start) = (&part?.encoder, out.len());
                let (is_present, _) = encoder.encode_event(id, &event, out);
                is_present.then(|| {
                    encoder.write_id_headers(id, &mut id_headers);
                    start..out.len()
                })
            });
        let headers_start = out.len();
        out.extend_from_slice(&self.headers);
        out.extend_from_slice(&id_headers);
        EventRecordRanges { key, value, headers: headers_start..out.len() }
    }
}
