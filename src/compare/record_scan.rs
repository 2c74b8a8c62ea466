//! Reads a table's topics into the entries of a comparison.

use std::sync::Arc;

use hashbrown::HashSet;

use super::entry::{ComparisonEntry, RecordState};
use super::expected_rows::ExpectedRows;
use super::key_filter::KeyFilter;
use super::key_hash::{KeyHash, KeyNamespace, hash_key};
use super::sorter::SpillSorter;
use super::topic_value::TopicValue;
use crate::error::Result;
use crate::kafka::{ConsumedRecord, ReadLimit, TopicReader};
use crate::message::{EncodedColumn, RecordDecoder, TableDecoders, select_partition};
use crate::model::column_type::ColumnType;
use crate::model::comparison::RecordLocation;
use crate::model::table_record::TopicRecord;
use crate::topic_scan::owner::WriterCheck;
use crate::topic_scan::{DecoderCache, PartitionScan};

pub struct TopicScanner {
    pub reader: TopicReader,
    pub decoders: DecoderCache,
}

impl TopicScanner {
    /// The following scans are of the table that has these decoders.
    pub fn select_table(&mut self, table: TableDecoders) {
        // The default format has no decoder of its own, and no headers.
        self.reader.omits_avro_headers = table.value.is_none() && !table.has_partition_columns;
        self.decoders.select_table(table);
    }

    /// By partition index.
    pub fn read_end_offsets(&mut self, topics: &[TopicRecord]) -> Result<Vec<i64>> {
        let partitions = list_partitions(topics).into_iter();
        partitions.map(|partition| self.reader.read_end_offset(&partition.topic.name, partition.number)).collect()
    }
}

/// One of the partitions of a table's topics.
#[derive(Clone, Copy)]
pub struct TablePartition<'a> {
    /// Its index in [`list_partitions`].
    pub index: u32,
    pub topic_index: usize,
    pub topic: &'a TopicRecord,
    pub number: i32,
    pub namespace: KeyNamespace,
}

/// The topics of new tenants come last, so a partition keeps its index.
pub fn list_partitions(topics: &[TopicRecord]) -> Vec<TablePartition<'_>> {
    let mut partitions = Vec::new();
    for (topic_index, topic) in topics.iter().enumerate() {
        let namespace = KeyNamespace::from_tenant(topic.tenant.as_deref());
        for number in 0..topic.partition_count {
            partitions.push(TablePartition { index: partitions.len() as u32, topic_index, topic, number, namespace });
        }
    }
    partitions
}

impl<'a> TablePartition<'a> {
    pub fn build_scan(self, report_progress: &'a dyn Fn(i64) -> Result<()>) -> PartitionScan<'a> {
        PartitionScan {
            topic: &self.topic.name,
            partition: self.number,
            limit: ReadLimit::HighWatermark,
            report_progress,
        }
    }

    pub(super) fn locate_record(self, offset: i64) -> RecordLocation {
        RecordLocation { partition_index: self.index, offset }
    }

    /// Equal hashes are always in one partition, so their offsets give their order.
    #[inline]
    pub(super) fn hash_record_key(self, key: &[u8], decoders: &DecoderCache) -> KeyHash {
        if decoders.has_partition_columns() {
            return hash_key(self.namespace, key).with_partition(self.number);
        }
        let is_misplaced = select_partition(key, self.topic.partition_count) != self.number;
        hash_key(if is_misplaced { self.namespace.to_misplaced(self.number) } else { self.namespace }, key)
    }
}

/// Collects the entries of all passes over the topics.
pub(super) struct RecordCollector {
    pub entries: SpillSorter<ComparisonEntry>,
    /// By partition index. The topic of a new tenant has none, so all its records are recent.
    pub cutoff_offsets: Vec<i64>,
    /// Transactions whose records are recent at any offset.
    pub recent_xids: HashSet<u32>,
    /// If set, no other key is compared.
    pub key_filter: Option<KeyFilter>,
    /// If set, the scan fails at a record that shows the topic to be another writer's.
    pub pipeline_name: Option<String>,
    pub columns: ColumnCheck,
    pub has_recent_records: bool,
    /// A load or a sweep wrote a recent record.
    pub has_repair_records: bool,
}

impl RecordCollector {
    /// Reads `partition` from `start_offset` to its end, and returns that. With `is_confirming`, it stops at the cutoff
    /// offset.
    pub fn collect_records(
        &mut self,
        TopicScanner { reader, decoders }: &mut TopicScanner,
        (partition, start_offset): (TablePartition, i64),
        is_confirming: bool,
        report_progress: &dyn Fn(i64) -> Result<()>,
    ) -> Result<i64> {
        let cutoff_offset = self.cutoff_offsets.get(partition.index as usize).copied().unwrap_or(0);
        let mut writer_check = self.pipeline_name.as_deref().map(WriterCheck::new);
        let mut has_recent_xid = false;
        report_progress(start_offset)?;
        partition.build_scan(report_progress).read_records(reader, start_offset, |record| {
            let is_after_cutoff = record.offset >= cutoff_offset;
            if is_after_cutoff && is_confirming {
                return Ok(false);
            }
            let key = record.key.map(|key| partition.hash_record_key(key, decoders));
            let key = key.filter(|&key| self.key_filter.as_ref().is_none_or(|filter| filter.may_have_key(key)));
            if key.is_none() && record.key.is_some() && writer_check.as_ref().is_none_or(WriterCheck::has_seen_value) {
                return Ok(true);
            }
            let is_debeziums = partition.topic.is_before_takeover(record.partition, record.offset);
            let writer_check = writer_check.as_mut().filter(|_| !(is_after_cutoff || is_debeziums));
            let (value, has_removed_column) = self.decode_value(record, decoders, writer_check)?;
            has_recent_xid = match &value {
                TopicValue::Event(event) => event.xid.is_some_and(|xid| self.recent_xids.contains(&xid)),
                // A tombstone follows its delete event.
                TopicValue::Tombstone | TopicValue::Foreign => has_recent_xid,
            };
            let state = value.to_state(is_after_cutoff || has_recent_xid);
            let state = RecordState {
                is_invalid: state.is_invalid || has_removed_column,
                is_confirmed: is_confirming,
                ..state
            };
            self.has_recent_records |= state.is_recent;
            self.has_repair_records |= is_after_cutoff && value.is_from_repair();
            if let Some(key) = key {
                self.entries.push_entry(ComparisonEntry::from_record(
                    key,
                    partition.locate_record(record.offset),
                    state,
                ))?;
                if decoders.has_partition_columns()
                    && let Some(position) = decoders.read_position(record)?
                {
                    self.entries.push_entry(ComparisonEntry::from_rank(
                        key,
                        partition.number,
                        position,
                        state.is_recent,
                    ))?;
                }
            }
            Ok(true)
        })
    }

    /// Also returns whether the value has a column that is no longer sent.
    fn decode_value(
        &mut self,
        record: ConsumedRecord<'_>,
        decoders: &mut DecoderCache,
        writer_check: Option<&mut WriterCheck>,
    ) -> Result<(TopicValue, bool)> {
        let Some(bytes) = record.value.map(|value| (value, record.headers)) else {
            return Ok((TopicValue::Tombstone, false));
        };
        let decoded =
            decoders.get_decoder(bytes)?.and_then(|decoder| Ok((decoder, decoder.decode_summary(bytes)?))).ok();
        if let Some(writer_check) = writer_check {
            writer_check.check_value(record, decoded.as_ref().map(|(decoder, _)| &***decoder))?;
        }
        Ok(decoded.map_or((TopicValue::Foreign, false), |(decoder, summary)| {
            (TopicValue::Event(summary), self.columns.has_removed_column(decoder))
        }))
    }
}

/// A digest ignores nulls, so it does not show that a record has a dropped or withheld column that is null.
pub(super) struct ColumnCheck {
    sent_column_names: HashSet<String>,
    masked_column_names: HashSet<String>,
    /// The last decoder, with its result.
    cached_result: Option<(Arc<RecordDecoder>, bool)>,
}

impl ColumnCheck {
    pub fn new(expected_rows: &ExpectedRows) -> Self {
        Self {
            sent_column_names: expected_rows.column_names.clone(),
            masked_column_names: expected_rows.masked_column_names.clone(),
            cached_result: None,
        }
    }

    fn has_removed_column(&mut self, decoder: &Arc<RecordDecoder>) -> bool {
        self.cached_result.take_if(|(cached, _)| !Arc::ptr_eq(cached, decoder));
        let check_fields = || {
            // Even if it is null, a field of another type would suggest that its column is not masked.
            let is_removed = |column: &EncodedColumn| {
                !self.sent_column_names.contains(&column.name)
                    || (self.masked_column_names.contains(&column.name) && column.column_type != ColumnType::Text)
            };
            (Arc::clone(decoder), decoder.get_row_fields().iter().any(|field| is_removed(&field.column)))
        };
        self.cached_result.get_or_insert_with(check_fields).1
    }
}
