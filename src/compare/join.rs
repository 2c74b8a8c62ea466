//! Decides which keys differ, from the entries of the table's rows and of the topics' records. It does no I/O.
//!
//! The table is read in chunks while it changes, so a key with a recent record can have any of its versions in the
//! table's entries, several of them, or none, if an update moved its row to a page that was already read.
//!
//! With `partition_by`, a key is compared in each partition. Its row also differs if the key's record with the highest
//! position is in another partition, because a consumer that ranks by position would take that one.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use super::entry::{ComparisonEntry, RecordState};
use super::key_hash::KeyHash;
use crate::error::Result;
use crate::model::comparison::{ComparisonRequest, LeafSelection, RecordLocation, RowLocation};

pub struct JoinRules {
    /// If true, a recent record is correct unless it has a `missing` value. If false, the key's row must equal a recent
    /// record or the last one before those.
    pub trusts_recent_records: bool,
    /// Whether a row differs if its key is absent from the topics.
    pub counts_absent_keys: bool,
    /// The leaves in which such a row differs in any case.
    pub backfilled_leaves: LeafSelection,
    pub finds_surplus: bool,
    /// The indexes of the partitions in which a record counts only if it is recent or confirmed.
    pub rescanned_partitions: BTreeSet<u32>,
}

impl JoinRules {
    pub fn for_repair(request: &ComparisonRequest) -> Self {
        Self {
            counts_absent_keys: request.counts_absent_keys,
            backfilled_leaves: request.backfilled_leaves.clone(),
            finds_surplus: request.finds_surplus && request.scanned_leaves == LeafSelection::All,
            ..Self::for_sweep()
        }
    }

    pub fn for_sweep() -> Self {
        Self {
            trusts_recent_records: true,
            counts_absent_keys: true,
            backfilled_leaves: LeafSelection::All,
            finds_surplus: true,
            rescanned_partitions: BTreeSet::new(),
        }
    }
}

/// A key is missing if it has only `row`, surplus if it has only `record`, and altered if it has both.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KeyDifference {
    pub key: KeyHash,
    pub row: Option<RowLocation>,
    /// The key's latest record, if that is live.
    pub record: Option<RecordLocation>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct JoinCounts {
    /// The number of keys that have a row.
    pub row_count: u64,
    /// The number of missing keys that the rules do not count as differences.
    pub ignored_absent_count: u64,
}

/// Both inputs must be sorted. Returns `None` if `visit_difference` breaks.
pub fn join_entries(
    mut rows: impl Iterator<Item = Result<ComparisonEntry>>,
    mut records: impl Iterator<Item = Result<ComparisonEntry>>,
    rules: &JoinRules,
    mut visit_difference: impl FnMut(KeyDifference) -> Result<ControlFlow<()>>,
) -> Result<Option<JoinCounts>> {
    let (mut next_row, mut next_record) = (rows.next().transpose()?, records.next().transpose()?);
    let (mut key_rows, mut counts) = (Vec::new(), JoinCounts::default());
    let mut highest_rank: Option<ComparisonEntry> = None;
    loop {
        let key = match (&next_row, &next_record) {
            (Some(row), Some(record)) => row.get_key().min(record.get_key()),
            (Some(entry), None) | (None, Some(entry)) => entry.get_key(),
            (None, None) => return Ok(Some(counts)),
        };
        key_rows.clear();
        while let Some(row) = next_row
            && row.get_key() == key
        {
            key_rows.push(row);
            next_row = rows.next().transpose()?;
        }
        counts.row_count += u64::from(!key_rows.is_empty());

        let mut history = KeyHistory::default();
        while let Some(record) = next_record
            && record.get_key() == key
        {
            if record.is_rank() {
                highest_rank = Some(record);
            } else {
                history.add_record(record, &key_rows, rules);
            }
            next_record = records.next().transpose()?;
        }
        let other_rank = highest_rank.filter(|rank| !key_rows.is_empty() && rank.is_in_other_partition(key));
        match other_rank {
            Some(rank) if !rank.get_record_state().is_recent => history.is_row_matched = false,
            // The stream has sent the row's latest state. Its topic may be so new that its partition count was guessed.
            Some(_) if history.live_location.is_none() => continue,
            _ => {}
        }
        let Some(difference) = history.find_difference(key, key_rows.last(), rules) else { continue };
        if let KeyDifference { row: Some(row), record: None, .. } = difference
            && other_rank.is_none()
            && !rules.counts_absent_keys
            && !rules.backfilled_leaves.has_leaf(row.leaf_oid)
        {
            counts.ignored_absent_count += 1;
        } else if visit_difference(difference)?.is_break() {
            return Ok(None);
        }
    }
}

#[derive(Default)]
struct KeyHistory {
    latest_state: RecordState,
    /// Set if the latest record is live.
    live_location: Option<RecordLocation>,
    is_row_matched: bool,
}

impl KeyHistory {
    fn add_record(&mut self, record: ComparisonEntry, key_rows: &[ComparisonEntry], rules: &JoinRules) {
        let (mut state, location) = (record.get_record_state(), record.get_record_location());
        if !state.is_recent && !state.is_confirmed && rules.rescanned_partitions.contains(&location.partition_index) {
            state = RecordState::default();
        }
        let is_equal = !state.is_invalid && key_rows.iter().any(|row| Some(row.get_digest()) == state.digest);
        self.is_row_matched = match state.is_recent {
            false => is_equal && !state.has_missing,
            true if rules.trusts_recent_records => state.digest.is_none() || !state.has_missing,
            // A reread value can be newer than the rest of its record.
            true => self.is_row_matched || is_equal || state.has_reread || state.has_missing,
        };
        (self.latest_state, self.live_location) = (state, state.digest.map(|_| location));
    }

    fn find_difference(&self, key: KeyHash, row: Option<&ComparisonEntry>, rules: &JoinRules) -> Option<KeyDifference> {
        let record = self.live_location;
        let differs = match row {
            Some(_) => !self.is_row_matched,
            None => rules.finds_surplus && record.is_some() && !self.latest_state.is_recent,
        };
        differs.then(|| KeyDifference { key, row: row.map(ComparisonEntry::get_row_location), record })
    }
}
