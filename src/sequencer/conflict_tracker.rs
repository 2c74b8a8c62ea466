//! Tracks what the stream has delivered that a concurrent read of a table or topic may not reflect.
//!
//! - Transactions that were streamed but may be invisible. A commit reaches the WAL first, and may then wait for a
//!   synchronous standby for any length of time.
//! - Keys that were streamed while a chunk was being read, or since a sweep last caught up.

use hashbrown::HashMap;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::table_registry::TableId;
use crate::model::snapshot::Snapshot;
use crate::model::topic_read::KeyScope;

/// 1 MiB of transaction ids.
const MAX_INVISIBLE_XIDS: usize = 1 << 18;

/// Identifies a row's records within its table: a scope, and the encoded key, which is empty without a key.
pub(super) type RowIdentity<'a> = (KeyScope, &'a [u8]);

struct StreamedKeys {
    /// Every key that was streamed at or above this position is in `positions`.
    complete_since: i64,
    /// By the hash of a [`RowIdentity`], the position of its latest record.
    positions: HashMap<u128, i64>,
}

pub(super) struct ConflictTracker {
    invisible_xids: Vec<u32>,
    /// Indexed by [`TableId`]. None, or absent, for a table that no read is waiting on.
    streamed_keys: Vec<Option<StreamedKeys>>,
    max_streamed_keys: usize,
}

fn hash_identity((scope, key): RowIdentity) -> u128 {
    xxh3_128_with_seed(key, scope.to_hash_seed())
}

impl ConflictTracker {
    pub fn new(max_streamed_keys: usize) -> Self {
        Self { invisible_xids: Vec::new(), streamed_keys: Vec::new(), max_streamed_keys }
    }

    #[inline]
    pub fn record_xid(&mut self, xid: u32) {
        self.invisible_xids.push(xid);
    }

    /// If true, the stream must wait for `remove_visible_xids`.
    #[inline]
    pub fn is_xid_list_full(&self) -> bool {
        self.invisible_xids.len() >= MAX_INVISIBLE_XIDS
    }

    /// A transaction that is visible to `snapshot` is visible to every later one.
    pub fn remove_visible_xids(&mut self, snapshot: &Snapshot) {
        self.invisible_xids.retain(|&xid| !snapshot.is_visible(xid));
    }

    pub fn list_invisible_xids(&self) -> Vec<u32> {
        self.invisible_xids.clone()
    }

    /// Records the table's keys from `position` on, unless they are being recorded already.
    pub fn start_recording_keys(&mut self, id: TableId, position: i64) {
        if self.streamed_keys.len() <= id {
            self.streamed_keys.resize_with(id + 1, || None);
        }
        self.streamed_keys[id]
            .get_or_insert_with(|| StreamedKeys { complete_since: position, positions: HashMap::new() });
    }

    #[inline]
    pub fn record_key(&mut self, id: TableId, identity: RowIdentity, position: i64) {
        let Some(Some(keys)) = self.streamed_keys.get_mut(id) else { return };
        if keys.positions.len() == self.max_streamed_keys {
            keys.positions.clear();
            keys.complete_since = position;
        }
        keys.positions.insert(hash_identity(identity), position);
    }

    #[inline]
    fn get_keys(&self, id: TableId) -> Option<&StreamedKeys> {
        self.streamed_keys.get(id)?.as_ref()
    }

    /// Returns false if the key set overflowed after `position`. The caller must then repeat its read.
    pub fn is_complete_since(&self, id: TableId, position: i64) -> bool {
        self.get_keys(id).is_some_and(|keys| keys.complete_since <= position)
    }

    #[inline]
    pub fn is_streamed_since(&self, id: TableId, identity: RowIdentity, position: i64) -> bool {
        let keys = self.get_keys(id).filter(|keys| !keys.positions.is_empty());
        keys.and_then(|keys| keys.positions.get(&hash_identity(identity))).is_some_and(|&latest| latest >= position)
    }

    /// Drops the keys below `oldest_needed_position`. None stops the recording.
    pub fn trim_keys(&mut self, id: TableId, oldest_needed_position: Option<i64>) {
        match (self.streamed_keys.get_mut(id), oldest_needed_position) {
            (Some(Some(keys)), Some(oldest)) => keys.positions.retain(|_, position| *position >= oldest),
            (Some(keys), _) => *keys = None,
            (None, _) => {}
        }
    }
}
