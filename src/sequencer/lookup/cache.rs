//! Caches the results of lookups for the frames that were buffered when they were requested.

use std::sync::Arc;

use hashbrown::hash_map::Entry;
use hashbrown::{HashMap, HashSet};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::error::Result;
use crate::message::{ChangeEvent, LiveRecord, Op, RecordBytes, RecordDecoder};
use crate::model::field_history::FieldHistory;
use crate::model::snapshot::Snapshot;
use crate::model::table_record::TableRecord;
use crate::model::topic_read::{LookupRequest, TopicKey};
use crate::sequencer::conflict_tracker::RowIdentity;
use crate::sequencer::record_writer::TableEncoder;
use crate::sequencer::table_registry::{RegisteredTable, TableId};

/// A request takes no further change's keys once it has this many.
pub const MAX_REQUEST_KEYS: usize = 20_000;
/// Excludes the results of the latest request.
const MAX_CACHED_BYTES: usize = 16 << 20;

pub fn build_lookup_request(table: &RegisteredTable, needs_values: bool, first_frame: u64) -> LookupRequest {
    LookupRequest {
        table: table.get_name().clone(),
        topics: table.record.topics.clone(),
        keys: Vec::new(),
        needs_values,
        table_id: table.id,
        written_keys: Vec::new(),
        last_frame: first_frame,
    }
}

struct LookupEntry {
    needs_value: bool,
    /// The outer None stands for a key whose record is yet to be written, the inner for a key without a live record.
    latest_record: Option<Option<LiveRecord>>,
}

impl LookupEntry {
    fn get_byte_count(&self) -> usize {
        size_of::<(u128, Self)>() + self.latest_record.iter().flatten().map(LiveRecord::get_value_bytes).sum::<usize>()
    }
}

#[derive(Default)]
pub struct LookupCache {
    entries: HashMap<u128, LookupEntry>,
    byte_count: usize,
    /// By schema id, for the records that this session writes.
    decoders: HashMap<u32, Arc<RecordDecoder>>,
    /// Frames that update a row which a later buffered frame deletes, and so need no lookup.
    superseded_frames: HashSet<u64>,
    /// A frame that waits for a catalog poll, and the snapshot which that poll's must include.
    awaited_snapshot: Option<(u64, Snapshot)>,
    /// The cache serves no later frame.
    last_frame: u64,
}

fn hash_key(id: TableId, (scope, key): RowIdentity) -> u128 {
    xxh3_128_with_seed(key, scope.to_hash_seed()) ^ id as u128
}

impl LookupCache {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Frees everything if the cache does not serve the frame `frame_number`.
    pub fn expire_before_frame(&mut self, frame_number: u64) {
        if frame_number > self.last_frame {
            *self = Self::default();
        }
    }

    pub fn extend_lifetime(&mut self, last_frame: u64) {
        self.last_frame = self.last_frame.max(last_frame);
    }

    /// For when a table's topics or key may have changed.
    pub fn clear_records(&mut self) {
        (self.entries, self.byte_count) = (HashMap::new(), 0);
    }

    pub fn supply_records(&mut self, request: LookupRequest, records: Vec<Option<LiveRecord>>) {
        if self.byte_count > MAX_CACHED_BYTES / 2 {
            self.clear_records();
        }
        self.extend_lifetime(request.last_frame);
        let unwritten = request.written_keys.into_iter().map(|key| (key, None));
        let found = request.keys.into_iter().zip(records.into_iter().map(Some));
        for ((scope, key), latest) in unwritten.chain(found) {
            let entry = LookupEntry { needs_value: request.needs_values, latest_record: latest };
            self.insert_entry(hash_key(request.table_id, (scope, &key)), entry);
        }
    }

    /// `value` is the encoded `event`, which is being written for `identity`. It is None for Kafka's null.
    #[cold]
    pub fn record_write(
        &mut self,
        identity: RowIdentity,
        (pipeline, encoder): (&str, &TableEncoder),
        event: &ChangeEvent,
        value: Option<RecordBytes>,
        table: &TableRecord,
    ) -> Result<()> {
        let hash = hash_key(encoder.table_id, identity);
        let Some(old_entry) = self.entries.remove(&hash) else { return Ok(()) };
        self.byte_count -= old_entry.get_byte_count();
        let needs_value = old_entry.needs_value;
        let latest = match value.filter(|_| event.op != Op::Delete) {
            None => None,
            Some(_) if !needs_value => Some(LiveRecord::from_position(event.position)),
            Some(_) if self.byte_count > MAX_CACHED_BYTES => return Ok(()),
            Some(value) => {
                Some(LiveRecord::from_value(event.position, self.get_decoder(pipeline, encoder, table)?, value))
            }
        };
        self.insert_entry(hash, LookupEntry { needs_value, latest_record: Some(latest) });
        Ok(())
    }

    fn get_decoder(
        &mut self,
        pipeline: &str,
        encoder: &TableEncoder,
        table: &TableRecord,
    ) -> Result<Arc<RecordDecoder>> {
        let (value_encoder, options) = (&encoder.value_encoder, &table.definition.message_options);
        // It describes exactly this encoder's records, which no schema id identifies.
        if let Some(decoder) =
            RecordDecoder::from_value_encoder(pipeline, value_encoder, &FieldHistory::default(), options)
        {
            return Ok(Arc::new(decoder));
        }
        Ok(Arc::clone(match self.decoders.entry(encoder.value_schema_id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Arc::new(RecordDecoder::new(&value_encoder.build_schema())?)),
        }))
    }

    fn insert_entry(&mut self, hash: u128, entry: LookupEntry) {
        self.byte_count += entry.get_byte_count();
        self.byte_count -= self.entries.insert(hash, entry).map_or(0, |replaced| replaced.get_byte_count());
    }

    /// The outer None means that the key must be looked up, the inner that it has no live record.
    pub fn get_latest_record(&self, id: TableId, key: &TopicKey, needs_value: bool) -> Option<Option<&LiveRecord>> {
        let entry = self.entries.get(&hash_key(id, (key.0, &key.1))).filter(|entry| entry.needs_value || !needs_value);
        entry?.latest_record.as_ref().map(Option::as_ref)
    }

    pub fn mark_frames_superseded(&mut self, frame_numbers: Vec<u64>) {
        self.superseded_frames.extend(frame_numbers);
    }

    pub fn is_superseded(&self, frame_number: u64) -> bool {
        self.superseded_frames.contains(&frame_number)
    }

    pub fn set_awaited_snapshot(&mut self, frame_number: u64, snapshot: Snapshot) {
        self.awaited_snapshot = Some((frame_number, snapshot));
    }

    pub fn get_awaited_snapshot(&self, frame_number: u64) -> Option<&Snapshot> {
        self.awaited_snapshot.as_ref().filter(|(number, _)| *number == frame_number).map(|(_, snapshot)| snapshot)
    }
}
