//! Tracks the rows that are removed from a table without a DELETE, and applies its `archive` setting to them.
//!
//! The topic is often the last copy of such rows, and a sweep cannot distinguish them from rows whose DELETE was
//! missed. So no sweep runs while the topic may hold any, unless `archive = false` or a purge requests it.

use crate::model::definition::{LeafTable, TableDefinition};
use crate::model::retention::Retention;

/// Why a topic may hold rows that were removed without a DELETE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemovalCause {
    PossiblyTruncated,
    PartitionRemoved,
    PartitionReplaced,
    TableReplaced,
    FilterChanged,
    AdoptedPartitions,
    ArchiveUnset,
}

impl RemovalCause {
    /// The text that [`Retention::Undecided`] stores.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::PossiblyTruncated => "it may have been truncated, and the publication omits truncates",
            Self::PartitionRemoved => "a partition was dropped or detached",
            Self::PartitionReplaced => "a partition was dropped or detached, and another table took its name",
            Self::TableReplaced => "another table took its name",
            Self::FilterChanged => "its row filter or partitions changed",
            Self::AdoptedPartitions => "its topic may have rows of dropped partitions",
            Self::ArchiveUnset => "its topic may have rows that earlier settings kept",
        }
    }
}

/// What the caller must do after a table's [`Retention`] was updated. Each variant includes the ones before it that
/// apply, so two effects combine with `max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[must_use]
pub enum ArchiveEffect {
    Unchanged,
    /// Store the new value.
    Updated,
    /// The table is stale until `archive` is set. Cancel any load or purge that would delete the retained rows.
    BecameUndecided,
    /// `archive` is false, so a repair must delete the removed rows.
    NeedsRepair,
}

/// Updates `retention` for the change from `old` to `new`. Safe to repeat.
///
/// Also returns true if the change may have removed rows that stay in the topic, including rows still in the slot.
pub fn track_removals(
    retention: &mut Retention,
    topic_has_records: bool,
    old: &TableDefinition,
    new: &TableDefinition,
    archive: Option<bool>,
) -> (ArchiveEffect, bool) {
    let mut effect = ArchiveEffect::Unchanged;
    if *retention == Retention::Untracked {
        (*retention, effect) = (Retention::NoRetainedRows, ArchiveEffect::Updated);
        if let Some(cause) = infer_untracked_removal(old, archive).filter(|_| topic_has_records) {
            effect = mark_rows_retained(retention, old, archive, cause);
        }
    }
    // While the topic retains rows no sweep runs, so every removal adds to them.
    let retains_all_removals = archive == Some(true) || retention.has_retained_rows();
    let Some(cause) = find_removal(old, new, retains_all_removals) else { return (effect, false) };
    // If a removed partition's first rows are still in the slot, the stream reports them as an unknown partition's.
    if topic_has_records || cause != RemovalCause::PartitionRemoved {
        effect = effect.max(mark_rows_retained(retention, old, archive, cause));
    }
    (effect, archive != Some(false))
}

/// Records that rows may have been removed without a DELETE, unless `retention` says so already.
pub fn mark_rows_retained(
    retention: &mut Retention,
    definition: &TableDefinition,
    archive: Option<bool>,
    cause: RemovalCause,
) -> ArchiveEffect {
    if retention.has_retained_rows() {
        return ArchiveEffect::Unchanged;
    }
    *retention = Retention::Archived;
    apply_archive_setting(retention, definition, archive, cause).max(ArchiveEffect::Updated)
}

/// Applies `archive` to the rows that are retained. `cause` is stored if the table becomes undecided.
pub fn apply_archive_setting(
    retention: &mut Retention,
    definition: &TableDefinition,
    archive: Option<bool>,
    cause: RemovalCause,
) -> ArchiveEffect {
    // A publication that omits deletes, or a setting that forbids sweeps, implies that removed rows are retained.
    let effective_archive = if definition.can_delete_removed_rows() { archive } else { Some(true) };
    let effect;
    (*retention, effect) = match (effective_archive, &*retention) {
        (Some(true), Retention::Undecided { .. }) => (Retention::Archived, ArchiveEffect::Updated),
        (Some(false), Retention::Archived | Retention::Undecided { .. }) => {
            (Retention::NoRetainedRows, ArchiveEffect::NeedsRepair)
        }
        (None, Retention::Archived) => {
            (Retention::Undecided { reason: cause.as_str().into() }, ArchiveEffect::BecameUndecided)
        }
        _ => return ArchiveEffect::Unchanged,
    };
    effect
}

/// Why the change from `old` to `new` may have removed rows that must not be deleted by default. With
/// `retains_all_removals`, that includes a published TRUNCATE, a replaced table and a narrowed row filter.
pub(super) fn find_removal(
    old: &TableDefinition,
    new: &TableDefinition,
    retains_all_removals: bool,
) -> Option<RemovalCause> {
    if old.oid != new.oid && old.is_partition {
        return Some(RemovalCause::PartitionReplaced);
    } else if old.oid != new.oid {
        return retains_all_removals.then_some(RemovalCause::TableReplaced);
    }
    let iter_leaf_pairs = || old.leaves.iter().filter_map(|leaf| Some((leaf, new.get_leaf(leaf.oid)?)));
    if iter_leaf_pairs().count() < old.leaves.len() {
        return Some(RemovalCause::PartitionRemoved);
    }
    if iter_leaf_pairs().any(|(old, new)| old.filenode != new.filenode) {
        // The catalog does not distinguish TRUNCATE from VACUUM FULL, nor show whether the rewrite came before or after
        // a change of the publication's options.
        let is_retained = retains_all_removals || !old.operations.truncate || !new.operations.truncate;
        return is_retained.then_some(RemovalCause::PossiblyTruncated);
    }
    if !retains_all_removals {
        return None;
    }
    // The slot may hold rows of a new partition that was truncated before this poll.
    if new.leaves.iter().any(|leaf| leaf.is_rewritten() && old.get_leaf(leaf.oid).is_none()) {
        return Some(RemovalCause::PossiblyTruncated);
    }
    let may_be_narrowed = new.filter_oid.is_some() || new.is_partitioned;
    let is_republished = iter_leaf_pairs().any(|(old, new)| old.membership_stamp != new.membership_stamp);
    (may_be_narrowed && is_republished).then_some(RemovalCause::FilterChanged)
}

/// For a topic with records whose removals were not tracked.
pub(super) fn infer_untracked_removal(definition: &TableDefinition, archive: Option<bool>) -> Option<RemovalCause> {
    let may_be_rewritten = definition.is_partitioned || definition.leaves.iter().any(LeafTable::is_rewritten);
    let may_have_missed_truncate = !definition.operations.truncate && may_be_rewritten;
    (archive == Some(true) || may_have_missed_truncate).then_some(RemovalCause::PossiblyTruncated)
}

/// For a topic that has records although the state has no record of the table.
pub fn infer_adopted_removal(definition: &TableDefinition, archive: Option<bool>) -> Option<RemovalCause> {
    definition
        .is_partitioned
        .then_some(RemovalCause::AdoptedPartitions)
        .or(infer_untracked_removal(definition, archive))
}

/// For a new table, of which the slot may hold rows that were removed before the first catalog poll that showed it.
pub fn infer_earlier_rewrite(definition: &TableDefinition, archive: Option<bool>) -> Option<RemovalCause> {
    let is_truncate_streamed = definition.operations.truncate && !definition.is_partitioned;
    let is_rewritten = definition.leaves.iter().any(LeafTable::is_rewritten);
    (archive == Some(true) && !is_truncate_streamed && is_rewritten).then_some(RemovalCause::PossiblyTruncated)
}

/// For a load that has read another filenode than `definition` has, and may reach its sweep before the next poll.
pub fn infer_rewrite_during_load(definition: &TableDefinition, archive: Option<bool>) -> Option<RemovalCause> {
    archive.unwrap_or(!definition.operations.truncate).then_some(RemovalCause::PossiblyTruncated)
}
