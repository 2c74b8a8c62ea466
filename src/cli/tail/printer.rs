//! Reads the selected partitions, and prints their records partition by partition, or with `--key` by position.
//!
//! Each read costs several round trips, so small partitions are fetched together and their lines are sorted.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use tokio::sync::mpsc;

use super::formatter::{RecordFormatter, TopicContent};
use crate::cli::output::LineBuffer;
use crate::error::Result;
use crate::kafka::{OffsetBound, PartitionRange, ReadLimit, TopicReader};
use crate::model::pipeline_state::StateRecord;
use crate::model::row::TableName;
use crate::model::table_record::TableRecord;

/// The limits of a group of partitions that are fetched together.
const MAX_GROUP_PARTITION_COUNT: usize = 250;
const MAX_GROUP_OFFSET_COUNT: i64 = 25_000;
const MAX_SORTED_BYTES: usize = 16 << 20;

/// The tables whose records are printed.
pub enum TailedTables {
    All,
    Only(TableName),
    None,
}

struct TopicCursor {
    content: TopicContent,
    /// By partition, for those that are read.
    next_offsets: BTreeMap<i32, i64>,
}

pub struct RecordPrinter {
    tables: TailedTables,
    topics: BTreeMap<String, TopicCursor>,
    pub formatter: RecordFormatter,
    pub lines: LineBuffer,
}

/// Returns early if standard output is closed.
macro_rules! return_if_closed {
    ($flow:expr) => {
        if $flow.is_break() {
            return Ok(ControlFlow::Break(()));
        }
    };
}

impl RecordPrinter {
    pub fn new(tables: TailedTables, formatter: RecordFormatter) -> Self {
        Self { tables, topics: BTreeMap::new(), formatter, lines: LineBuffer::default() }
    }

    /// Returns true if one of `partitions` is new.
    pub fn add_topic(&mut self, name: &str, content: TopicContent, partitions: Vec<i32>) -> bool {
        let mut next_offsets = self.topics.remove(name).map(|cursor| cursor.next_offsets).unwrap_or_default();
        let partition_count = next_offsets.len();
        partitions.into_iter().for_each(|partition| _ = next_offsets.entry(partition).or_insert(0));
        let has_new_partition = next_offsets.len() > partition_count;
        self.topics.insert(name.into(), TopicCursor { content, next_offsets });
        self.formatter.open_topics.remove(name);
        has_new_partition
    }

    /// Returns true if the table is selected and has a new partition.
    pub fn add_table(&mut self, record: TableRecord) -> bool {
        let is_selected = match &self.tables {
            TailedTables::Only(name) => *name == record.definition.name,
            tables => matches!(tables, TailedTables::All),
        };
        let (record, mut has_new_partition) = (Arc::new(record), false);
        for topic in record.topics.iter().filter(|_| is_selected) {
            let partitions = match &self.formatter.selector {
                Some(selector) => selector.list_partitions(&record.definition, topic),
                None => (0..topic.partition_count).collect(),
            };
            has_new_partition |= self.add_topic(&topic.name, TopicContent::Table(Arc::clone(&record)), partitions);
        }
        has_new_partition
    }

    /// Returns each topic and partition with its next offset.
    fn list_positions(&self) -> Vec<(String, i32, i64)> {
        let partitions = self.topics.iter().flat_map(|(name, cursor)| {
            cursor.next_offsets.iter().map(|(&partition, &offset)| (name.clone(), partition, offset))
        });
        partitions.collect()
    }

    /// Prints the records that are committed now.
    pub fn print_to_end(&mut self, reader: &mut TopicReader) -> Result<ControlFlow<()>> {
        let positions = self.list_positions();
        let partitions = Vec::from_iter(positions.iter().map(|(topic, partition, _)| (topic.as_str(), *partition)));
        let end_offsets = reader.read_offsets(&partitions, OffsetBound::Latest)?;
        let start_offsets = match self.formatter.time_range.as_ref().and_then(|range| range.get_seek_timestamp()) {
            Some(timestamp) => reader.read_offsets(&partitions, OffsetBound::Timestamp(timestamp))?,
            None => vec![0; partitions.len()],
        };
        let offsets = start_offsets.into_iter().zip(end_offsets);
        // The start is negative if no record is as late as the timestamp.
        let offsets = offsets.map(|(start, end)| if (0..end).contains(&start) { start..end } else { end..end });
        let ranges = partitions.iter().zip(offsets);
        let mut ranges =
            Vec::from_iter(ranges.map(|(&(topic, partition), offsets)| PartitionRange { topic, partition, offsets }));

        if self.formatter.selector.is_some() && ranges.len() > 1 {
            return_if_closed!(self.print_by_position(reader, &mut ranges)?);
        } else {
            let mut unread_ranges = &mut ranges[..];
            while !unread_ranges.is_empty() {
                let (group, rest) = unread_ranges.split_at_mut(count_group_ranges(unread_ranges));
                return_if_closed!(self.print_by_partition(reader, group)?);
                // The decoders of thousands of topics would take too much memory.
                self.formatter.open_topics.clear();
                unread_ranges = rest;
            }
        }
        let next_offsets = self.topics.values_mut().flat_map(|cursor| cursor.next_offsets.values_mut());
        next_offsets.zip(ranges).for_each(|(next_offset, range)| *next_offset = range.offsets.start);
        Ok(ControlFlow::Continue(()))
    }

    fn print_by_partition(
        &mut self,
        reader: &mut TopicReader,
        ranges: &mut [PartitionRange],
    ) -> Result<ControlFlow<()>> {
        let Self { topics, formatter, lines, .. } = self;
        // The first partition's lines need no buffer.
        let (mut buffered_lines, mut byte_count) = (vec![Vec::new(); ranges.len()], 0);
        let mut flow = ControlFlow::Continue(());
        reader.read_ranges(ranges, ReadLimit::LastStableOffset, |index, record| {
            match formatter.format_record(&topics[record.topic].content, record)? {
                Some(line) if index == 0 => flow = lines.add_line(&line)?,
                Some(line) => byte_count += buffered_lines[index].push_mut(line).capacity(),
                None => {}
            }
            Ok(if byte_count > MAX_SORTED_BYTES { ControlFlow::Break(()) } else { flow })
        })?;
        return_if_closed!(flow);
        for (range, range_lines) in ranges.chunks_mut(1).zip(buffered_lines) {
            for line in range_lines {
                return_if_closed!(self.lines.add_line(&line)?);
            }
            if byte_count > MAX_SORTED_BYTES {
                return_if_closed!(self.print_by_partition(reader, range)?);
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Each [`MAX_SORTED_BYTES`] of lines are sorted separately.
    fn print_by_position(
        &mut self,
        reader: &mut TopicReader,
        ranges: &mut [PartitionRange],
    ) -> Result<ControlFlow<()>> {
        let Self { topics, formatter, lines, .. } = self;
        let mut positions = vec![0; ranges.len()];
        loop {
            let (mut buffered_lines, mut byte_count) = (Vec::new(), 0);
            reader.read_ranges(ranges, ReadLimit::LastStableOffset, |index, record| {
                if let Some(line) = formatter.format_record(&topics[record.topic].content, record)? {
                    // A tombstone without a position has that of its delete.
                    positions[index] = formatter.decoders.read_position(record)?.unwrap_or(positions[index]);
                    byte_count += line.capacity();
                    buffered_lines.push((positions[index], line));
                }
                Ok(if byte_count > MAX_SORTED_BYTES { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
            })?;
            buffered_lines.sort_by_key(|&(position, _)| position);
            for (_, line) in buffered_lines {
                return_if_closed!(lines.add_line(&line)?);
            }
            if byte_count <= MAX_SORTED_BYTES {
                return Ok(ControlFlow::Continue(()));
            }
        }
    }

    /// Prints new records until standard output is closed.
    pub fn follow_topics(
        &mut self,
        reader: &mut TopicReader,
        mut state_records: mpsc::Receiver<Result<StateRecord>>,
    ) -> Result<()> {
        let mut has_new_partitions = true;
        while std::mem::take(&mut has_new_partitions) {
            reader.follow_partitions(&self.list_positions(), |record| {
                if let Some(record) = record {
                    let cursor = self.topics.get_mut(record.topic).expect("each topic that is read has a cursor");
                    cursor.next_offsets.insert(record.partition, record.offset + 1);
                    if let Some(line) = self.formatter.format_record(&cursor.content, record)? {
                        return_if_closed!(self.lines.add_line(&line)?);
                    }
                } else {
                    return_if_closed!(self.lines.flush_lines()?);
                }
                while let Ok(state_record) = state_records.try_recv() {
                    if let StateRecord::Table(table) = state_record? {
                        has_new_partitions |= self.add_table(table);
                    }
                }
                Ok(if has_new_partitions { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
            })?;
        }
        Ok(())
    }
}

/// The number of leading `ranges` that are fetched together. It is at least one.
fn count_group_ranges(ranges: &[PartitionRange]) -> usize {
    let (mut partition_count, mut offset_count) = (0, 0);
    let group = ranges.iter().take_while(|range| {
        partition_count += usize::from(!range.offsets.is_empty());
        offset_count += range.offsets.end - range.offsets.start;
        partition_count <= MAX_GROUP_PARTITION_COUNT && offset_count <= MAX_GROUP_OFFSET_COUNT
    });
    group.count().max(1)
}
