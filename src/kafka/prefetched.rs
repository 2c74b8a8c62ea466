//! Records of small partitions that were fetched together, and that a reader then serves without a request.

use std::collections::HashMap;
use std::ops::{ControlFlow, Range};

use super::native::ConsumedRecord;
use crate::error::{Error, ErrorCode, Result};
use crate::model::headers::Headers;

/// Complete partitions, by topic and partition number.
#[derive(Default)]
pub struct PrefetchedTopics(HashMap<String, HashMap<i32, PrefetchedPartition>>);

#[derive(Default)]
pub struct PrefetchedPartition {
    pub end_offset: i64,
    bytes: Vec<u8>,
    records: Vec<PrefetchedRecord>,
}

/// Its ranges refer to the partition's `bytes`.
struct PrefetchedRecord {
    offset: i64,
    key: Option<Range<usize>>,
    value: Option<Range<usize>>,
    headers: Range<usize>,
}

impl PrefetchedPartition {
    /// Returns the number of bytes that it has copied.
    pub fn add_record(&mut self, record: ConsumedRecord<'_>) -> usize {
        let start = self.bytes.len();
        let mut append_bytes = |bytes: &[u8]| {
            self.bytes.extend_from_slice(bytes);
            self.bytes.len() - bytes.len()..self.bytes.len()
        };
        let (key, value) = (record.key.map(&mut append_bytes), record.value.map(&mut append_bytes));
        let headers = append_bytes(record.headers.as_packed());
        self.records.push(PrefetchedRecord { offset: record.offset, key, value, headers });
        self.bytes.len() - start
    }
}

impl PrefetchedTopics {
    pub fn insert_partition(&mut self, topic: &str, number: i32, partition: PrefetchedPartition) {
        self.0.entry(topic.to_owned()).or_default().insert(number, partition);
    }

    pub(super) fn get_partition(&self, topic: &str, number: i32) -> Result<&PrefetchedPartition> {
        self.0.get(topic).and_then(|partitions| partitions.get(&number)).ok_or_else(|| {
            let cause = format!("partition {number} of topic {topic} was not prefetched");
            Error::without_mend(ErrorCode::VerifyInterrupted, cause)
        })
    }

    /// As [`super::TopicReader::read_partition`].
    pub(super) fn read_partition(
        &self,
        (topic, partition): (&str, i32),
        start_offset: i64,
        mut handle_record: impl FnMut(ConsumedRecord<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<i64> {
        let PrefetchedPartition { end_offset, bytes, records } = self.get_partition(topic, partition)?;
        for record in records.iter().skip_while(|record| record.offset < start_offset) {
            let [key, value] = [&record.key, &record.value].map(|range| Some(&bytes[range.clone()?]));
            let (offset, headers) = (record.offset, Headers::from_packed(&bytes[record.headers.clone()]));
            if handle_record(ConsumedRecord { topic, partition, offset, key, value, headers })?.is_break() {
                return Ok(offset + 1);
            }
        }
        Ok(*end_offset)
    }
}
