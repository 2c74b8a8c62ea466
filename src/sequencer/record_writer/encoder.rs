//! The encoders for one table's rows of one column list, with their schema ids.

use std::ops::Range;
use std::sync::Arc;

use crate::error::Result;
use crate::message::{
    ChangeEvent, ColumnPartitioner, EncodedRecord, KeyEncoder, Op, OutboxEventBuilder, POSITION_HEADER, ValueEncoder,
};
use crate::model::headers::{Headers, write_header};
use crate::model::row::Cell;
use crate::model::topic_read::KeyScope;
use crate::sequencer::table_registry::TableId;

pub struct TableEncoder {
    pub table_id: TableId,
    pub value_encoder: ValueEncoder,
    pub value_schema_id: u32,
    /// The key that identifies a row, with its schema id. None for a keyless table.
    pub key_encoder: Option<(KeyEncoder, u32)>,
    /// The index of the cell that selects the topic.
    pub tenant_cell_index: Option<usize>,
    /// None if a record's key selects its partition.
    pub partitioner: Option<Arc<ColumnPartitioner>>,
    /// None if a record has the key of `key_encoder`.
    pub keying: Option<Arc<RecordKeying>>,
}

pub enum RecordKeying {
    /// A key that does not identify a row, with its schema id.
    MessageKey((KeyEncoder, u32)),
    /// The router gives the record its topic, its key and its value.
    Outbox(Box<OutboxEventBuilder>),
}

impl TableEncoder {
    #[inline]
    pub fn build_scope(&self, topic_index: usize, partition: i32) -> KeyScope {
        KeyScope { topic_index, partition: self.partitioner.is_some().then_some(partition) }
    }

    /// Whether `predicate` holds for the index of a cell that selects the topic or the partition.
    #[inline]
    pub fn has_routing_cell(&self, predicate: impl Fn(usize) -> bool) -> bool {
        self.tenant_cell_index.is_some_and(&predicate)
            || self.partitioner.as_ref().is_some_and(|partitioner| partitioner.iter_cell_indexes().any(predicate))
    }

    /// Appends the value and the headers.
    #[inline]
    pub fn encode_record(&self, event: &ChangeEvent, out: &mut Vec<u8>) -> Result<EncodedRecord> {
        let mut record =
            self.value_encoder.encode_record(self.value_schema_id, event, self.get_record_key_encoder(), out)?;
        if self.partitioner.is_some() && event.op == Op::Delete {
            add_tombstone_position(&mut record.tombstone_headers, event.position, out);
        }
        Ok(record)
    }

    #[inline]
    pub fn get_record_key_encoder(&self) -> Option<&(KeyEncoder, u32)> {
        match self.keying.as_deref() {
            Some(RecordKeying::MessageKey(key)) => Some(key),
            _ => self.key_encoder.as_ref(),
        }
    }

    /// None for a keyless table, and for a row that lacks a key column.
    pub fn encode_key(&self, row: &[Cell]) -> Option<Vec<u8>> {
        let ((encoder, schema_id), mut key) = (self.key_encoder.as_ref()?, Vec::new());
        encoder.encode_key(*schema_id, row, &mut key).ok().map(|()| key)
    }
}

/// Compaction leaves only the tombstone of a delete, which a consumer must rank against the key's other partitions.
pub(super) fn add_tombstone_position(headers: &mut Range<usize>, position: i64, out: &mut Vec<u8>) {
    if Headers::from_packed(&out[headers.clone()]).find_value(POSITION_HEADER).is_none() {
        let start = out.len();
        out.extend_from_within(headers.clone());
        write_header(out, POSITION_HEADER, Some(itoa::Buffer::new().format(position).as_bytes()));
        *headers = start..out.len();
    }
}
