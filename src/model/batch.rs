//! A batch of Kafka records: one arena of bytes and an index into it. Both are reused, so adding a record does not
//! allocate.

use std::ops::Range;

use super::headers::Headers;

/// Identifies a topic during the lifetime of one writer. Ids are small and dense, because they index a vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicId(pub u32);

impl TopicId {
    /// Reserved for `<name>.state`.
    pub const STATE: Self = Self(0);
}

#[derive(Default)]
pub struct Batch {
    bytes: Vec<u8>,
    entries: Vec<BatchEntry>,
    topics: Vec<(TopicId, String)>,
}

struct BatchEntry {
    topic: TopicId,
    partition: i32,
    key: Option<Range<usize>>,
    value: Option<Range<usize>>,
    headers: Range<usize>,
    timestamp_ms: i64,
}

impl BatchEntry {
    #[inline]
    fn to_record<'a>(&self, bytes: &'a [u8]) -> BatchRecord<'a> {
        let get_slice = |range: &Option<Range<usize>>| range.clone().map(|range| &bytes[range]);
        BatchRecord {
            topic: self.topic,
            partition: self.partition,
            key: get_slice(&self.key),
            value: get_slice(&self.value),
            headers: Headers::from_packed(&bytes[self.headers.clone()]),
            timestamp_ms: self.timestamp_ms,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct BatchRecord<'a> {
    pub topic: TopicId,
    pub partition: i32,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: Headers<'a>,
    /// Since the Unix epoch. Zero stands for the time at which it is produced.
    pub timestamp_ms: i64,
}

impl Batch {
    /// The arena. Append a key and a value to it, and then pass their ranges to [`Batch::push_record`].
    #[inline]
    pub fn get_bytes_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    #[inline]
    pub fn get_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Two records may share a range, as a delete and its tombstone share a key.
    #[inline]
    pub fn push_record(
        &mut self,
        topic: TopicId,
        partition: i32,
        key: Option<Range<usize>>,
        value: Option<Range<usize>>,
    ) {
        self.push_record_with_headers(topic, partition, key, value, 0..0);
    }

    /// `headers` is a packed list in the arena, as [`super::headers::write_header`] appends it.
    #[inline]
    pub fn push_record_with_headers(
        &mut self,
        topic: TopicId,
        partition: i32,
        key: Option<Range<usize>>,
        value: Option<Range<usize>>,
        headers: Range<usize>,
    ) {
        self.entries.push(BatchEntry { topic, partition, key, value, headers, timestamp_ms: 0 });
    }

    /// Sets the timestamp of the record that was pushed last. Kafka has no timestamp before the Unix epoch.
    pub fn set_last_timestamp(&mut self, timestamp_ms: i64) {
        if let Some(entry) = self.entries.last_mut() {
            entry.timestamp_ms = timestamp_ms.max(1);
        }
    }

    /// Declares `id`. Call it on the batch that first uses `id`, or on an earlier one.
    pub fn add_topic(&mut self, id: TopicId, name: &str) {
        self.topics.push((id, name.to_owned()));
    }

    /// The ids that this batch declares.
    pub fn get_topics(&self) -> &[(TopicId, String)] {
        &self.topics
    }

    /// The number of records.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn iter_records(&self) -> impl ExactSizeIterator<Item = BatchRecord<'_>> {
        self.entries.iter().map(|entry| entry.to_record(&self.bytes))
    }

    /// Removes the records from `start_index` on that `is_retained` rejects. Their bytes stay in the arena.
    pub fn retain_records(&mut self, start_index: usize, mut is_retained: impl FnMut(BatchRecord<'_>) -> bool) {
        self.entries.extract_if(start_index.., |entry| !is_retained(entry.to_record(&self.bytes))).for_each(drop);
    }

    /// Keeps the allocated capacity.
    pub fn clear_records(&mut self) {
        self.bytes.clear();
        self.entries.clear();
        self.topics.clear();
    }

    /// Includes unused capacity.
    pub(crate) fn get_allocated_bytes(&self) -> usize {
        size_of::<Self>() + self.bytes.capacity() + self.entries.capacity() * size_of::<BatchEntry>()
    }
}
