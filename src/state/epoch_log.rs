//! Atomic commits to a compacted topic without transactions, of which only the highest epoch's count.
//!
//! - Every key starts with its writer's epoch, so compaction never replaces a record with one of another epoch.
//! - An epoch's first commit has the whole state, so it depends on no other epoch, and deletes the lower ones.
//! - A value takes effect at the epoch's next commit record. Each key alternates between two slots, so an uncommitted
//!   value replaces only one that is already superseded.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;

use super::v1::{
    ABSENT_VALUE, BLOCKED_KEY, CHECKPOINT_KEY, EpochEntry, MARKER_VALUE, format_epoch_key, parse_epoch_key,
};
use crate::model::delivery_mode::Epoch;

/// A key and a value. `None` is a tombstone.
pub type RawRecord = (Vec<u8>, Option<Vec<u8>>);

pub enum StateChange {
    /// Removes every key but `blocked`, which belongs to no epoch.
    Reset,
    Record(RawRecord),
}

/// Turns the topic's records into the changes that have taken effect, with keys that have no epoch.
#[derive(Default)]
pub struct EpochFilter {
    /// The epoch whose state counts. It is 0 until one has committed.
    current_epoch: Epoch,
    /// `current_epoch` stores versions. Otherwise it stores plain records, in transactions.
    is_versioned: bool,
    highest_epoch: Epoch,
    uncommitted_versions: BTreeMap<Epoch, Vec<RawRecord>>,
    /// The keys with an epoch that have no tombstone.
    epoch_keys: BTreeSet<Vec<u8>>,
}

impl EpochFilter {
    pub fn filter_record(&mut self, key: &[u8], value: Option<&[u8]>, mut apply_change: impl FnMut(StateChange)) {
        let Some((epoch, entry)) = parse_epoch_key(key) else {
            if !self.is_versioned || key == BLOCKED_KEY.as_bytes() {
                apply_change(StateChange::Record((key.to_vec(), value.map(<[u8]>::to_vec))));
            }
            return;
        };
        self.highest_epoch = self.highest_epoch.max(epoch);
        let Some(value) = value else {
            self.epoch_keys.remove(key);
            return;
        };
        self.epoch_keys.insert(key.to_vec());
        let value = (value != ABSENT_VALUE).then(|| value.to_vec());
        match entry {
            _ if epoch < self.current_epoch => {}
            EpochEntry::Claim => {}
            EpochEntry::Version { key, .. } => {
                self.uncommitted_versions.entry(epoch).or_default().push((key.to_vec(), value));
            }
            EpochEntry::Plain | EpochEntry::Commit => {
                self.is_versioned = entry == EpochEntry::Commit;
                if mem::replace(&mut self.current_epoch, epoch) < epoch {
                    self.uncommitted_versions = self.uncommitted_versions.split_off(&epoch);
                    apply_change(StateChange::Reset);
                }
                let versions = self.uncommitted_versions.remove(&epoch).unwrap_or_default();
                let checkpoint = self.is_versioned.then(|| (CHECKPOINT_KEY.into(), value));
                versions.into_iter().chain(checkpoint).map(StateChange::Record).for_each(apply_change);
            }
        }
    }

    pub fn get_highest_epoch(&self) -> Epoch {
        self.highest_epoch
    }

    pub fn is_versioned(&self) -> bool {
        self.is_versioned
    }

    /// Whether plain records count, and no writer that has claimed an epoch could still supersede them.
    pub fn accepts_plain_records(&self) -> bool {
        !self.is_versioned && self.current_epoch == self.highest_epoch
    }

    /// Tombstones for the records of the epochs below `epoch`.
    pub fn into_tombstones(self, epoch: Epoch) -> Vec<RawRecord> {
        let is_lower = |key: &Vec<u8>| parse_epoch_key(key).is_some_and(|(key_epoch, _)| key_epoch < epoch);
        self.epoch_keys.into_iter().filter(is_lower).map(|key| (key, None)).collect()
    }
}

pub fn build_marker(epoch: Epoch, entry: EpochEntry<'_>) -> RawRecord {
    (format_epoch_key(epoch, entry), Some(MARKER_VALUE.to_vec()))
}

/// Builds one epoch's records. The output of each call must be acknowledged before that of the next is sent.
pub struct EpochEncoder {
    epoch: Epoch,
    /// By key, whether its latest value is in the second slot.
    slots: HashMap<Vec<u8>, bool>,
    checkpoint: Option<Vec<u8>>,
    /// Both are empty after the first commit.
    inherited_state: Vec<RawRecord>,
    tombstones: Vec<RawRecord>,
}

impl EpochEncoder {
    pub fn new(epoch: Epoch, inherited_state: Vec<RawRecord>, tombstones: Vec<RawRecord>) -> Self {
        Self { epoch, slots: HashMap::new(), checkpoint: None, inherited_state, tombstones }
    }

    pub fn get_epoch(&self) -> Epoch {
        self.epoch
    }

    /// Starts a commit of `records`. If they have no checkpoint, it repeats the last one.
    pub fn encode_versions(&mut self, records: Vec<RawRecord>) -> Vec<RawRecord> {
        // A second value of one key would overwrite the slot of its committed value.
        let mut latest_values = BTreeMap::new();
        latest_values.extend(mem::take(&mut self.inherited_state).into_iter().chain(records));
        if let Some(checkpoint) = latest_values.remove(CHECKPOINT_KEY.as_bytes()) {
            self.checkpoint = checkpoint;
        }
        let encode_version = |(key, value): RawRecord| {
            let is_second_slot = *self.slots.entry(key.clone()).and_modify(|slot| *slot = !*slot).or_default();
            let key = format_epoch_key(self.epoch, EpochEntry::Version { is_second_slot, key: &key });
            (key, value.or_else(|| Some(ABSENT_VALUE.to_vec())))
        };
        latest_values.into_iter().map(encode_version).collect()
    }

    pub fn encode_commit(&mut self) -> Vec<RawRecord> {
        let value = self.checkpoint.clone().unwrap_or_else(|| ABSENT_VALUE.to_vec());
        let commit = (format_epoch_key(self.epoch, EpochEntry::Commit), Some(value));
        [commit].into_iter().chain(mem::take(&mut self.tombstones)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type TestState = BTreeMap<Vec<u8>, Vec<u8>>;

    fn apply_record(state: &mut TestState, (key, value): RawRecord) {
        match value {
            Some(value) => state.insert(key, value),
            None => state.remove(&key),
        };
    }

    fn read_log(log: &[RawRecord]) -> (EpochFilter, TestState) {
        let (mut filter, mut state) = (EpochFilter::default(), TestState::new());
        for (key, value) in log {
            filter.filter_record(key, value.as_deref(), |change| match change {
                StateChange::Reset => state.clear(),
                StateChange::Record(record) => apply_record(&mut state, record),
            });
        }
        (filter, state)
    }

    /// Keeps each key's latest record, and drops the tombstones.
    fn compact_log(log: &mut Vec<RawRecord>) {
        let mut later_keys = BTreeSet::new();
        log.reverse();
        log.retain(|(key, value)| later_keys.insert(key.clone()) && value.is_some());
        log.reverse();
    }

    /// A writer that never learns of its successors, and stops at any record.
    struct TestWriter {
        encoder: EpochEncoder,
        state: TestState,
        unsent_records: Vec<RawRecord>,
    }

    #[test]
    fn the_state_is_the_last_commit_of_the_highest_epoch_through_compaction() {
        for seed in 0..40 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut log = vec![(b"table 0".to_vec(), Some(b"plain".to_vec()))];
            let (mut expected, mut writers) = ((0, read_log(&log).1), Vec::<TestWriter>::new());
            for step in 0..200 {
                if writers.is_empty() || rng.u8(..25) == 0 {
                    let (filter, state) = read_log(&log);
                    let epoch = filter.get_highest_epoch() + 1;
                    let inherited = Vec::from_iter(state.clone().into_iter().map(|(key, value)| (key, Some(value))));
                    log.push(build_marker(epoch, EpochEntry::Claim));
                    if rng.u8(..4) == 0 {
                        log.push(build_marker(epoch, EpochEntry::Plain));
                        log.extend(inherited.into_iter().chain(filter.into_tombstones(epoch)));
                        expected = (epoch, state);
                    } else {
                        let encoder = EpochEncoder::new(epoch, inherited, filter.into_tombstones(epoch));
                        writers.push(TestWriter { encoder, state, unsent_records: Vec::new() });
                    }
                } else {
                    let index = rng.usize(writers.len().saturating_sub(3)..writers.len());
                    let TestWriter { encoder, state, unsent_records } = &mut writers[index];
                    if unsent_records.is_empty() {
                        let mut records = Vec::from_iter((0..rng.u8(..4)).map(|index| {
                            let value = rng.bool().then(|| format!("{step} {index}").into_bytes());
                            (format!("table {}", rng.u8(..3)).into_bytes(), value)
                        }));
                        records.extend(rng.bool().then(|| (CHECKPOINT_KEY.into(), Some(step.to_string().into()))));
                        records.iter().for_each(|record| apply_record(state, record.clone()));
                        *unsent_records = [encoder.encode_versions(records), encoder.encode_commit()].concat();
                    }
                    let (record, epoch) = (unsent_records.remove(0), encoder.get_epoch());
                    if record.0 == format_epoch_key(epoch, EpochEntry::Commit) && epoch >= expected.0 {
                        expected = (epoch, state.clone());
                    }
                    log.push(record);
                }
                if rng.u8(..10) == 0 {
                    compact_log(&mut log);
                }
                assert_eq!(read_log(&log).1, expected.1, "seed {seed}, step {step}");
            }
        }
    }

    #[test]
    fn the_keys_are_as_released() {
        let version = EpochEntry::Version { is_second_slot: true, key: b"table public.a b" };
        for (entry, expected) in [
            (EpochEntry::Claim, "epoch 17 claim"),
            (EpochEntry::Plain, "epoch 17 plain"),
            (EpochEntry::Commit, "epoch 17 commit"),
            (version, "epoch 17 b table public.a b"),
        ] {
            assert_eq!(format_epoch_key(17, entry), expected.as_bytes());
            assert_eq!(parse_epoch_key(expected.as_bytes()), Some((17, entry)));
        }
    }
}
