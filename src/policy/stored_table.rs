//! What a table's stored state and its settings permit. Some of these predicates run per row, so none allocates.

use crate::config::{Config, TableConfig};
use crate::model::control_request::ResyncRequest;
use crate::model::definition::TableDefinition;
use crate::model::lsn::Lsn;
use crate::model::retention::Retention;
use crate::model::table_phase::TablePhase;
use crate::model::table_progress::TableProgress;
use crate::model::table_record::TableRecord;

#[derive(Clone, Copy)]
pub struct StoredTable<'a> {
    pub record: &'a TableRecord,
    pub progress: &'a TableProgress,
    /// The table's `archive` setting.
    pub archive: Option<bool>,
    /// True unless the table has `reload = "manual"`.
    pub reloads_automatically: bool,
    /// The table's `load` setting.
    pub loads_rows: bool,
}

impl<'a> StoredTable<'a> {
    pub fn new(record: &'a TableRecord, progress: &'a TableProgress, config: &Config) -> Self {
        Self::from_settings(record, progress, record.definition.get_settings(config))
    }

    pub fn from_settings(record: &'a TableRecord, progress: &'a TableProgress, settings: &TableConfig) -> Self {
        Self {
            record,
            progress,
            archive: settings.archive,
            reloads_automatically: settings.reloads_automatically(),
            loads_rows: settings.load,
        }
    }

    #[inline]
    pub fn is_keyed(self) -> bool {
        self.record.key_schema.is_some()
    }

    #[inline]
    pub fn is_suspended(self) -> bool {
        self.progress.is_suspended()
    }

    /// Whether a purge waits for its load to start.
    pub fn has_pending_purge(self) -> bool {
        self.progress.needs_purge && self.progress.phase == TablePhase::Pending
    }

    /// Whether a load is pending or running.
    #[inline]
    pub fn has_unfinished_load(self) -> bool {
        matches!(self.progress.phase, TablePhase::Pending | TablePhase::Loading { .. })
    }

    /// Whether a sweep would delete no row that must stay in the topic.
    #[inline]
    pub fn can_sweep(self) -> bool {
        self.can_sweep_with_definition(&self.record.definition)
    }

    /// [`Self::can_sweep`] once `definition` has replaced the stored one.
    #[inline]
    pub(super) fn can_sweep_with_definition(self, definition: &TableDefinition) -> bool {
        definition.can_delete_removed_rows() && !self.progress.retention.has_retained_rows()
    }

    /// Whether a streamed TRUNCATE leaves its rows in the topic.
    pub fn retains_truncated_rows(self) -> bool {
        self.retains_truncated_rows_with_definition(&self.record.definition)
    }

    fn retains_truncated_rows_with_definition(self, definition: &TableDefinition) -> bool {
        self.archive == Some(true) || !self.can_sweep_with_definition(definition)
    }

    /// With `load = false` only a comparison may run, which adds no key. It would delete those that are in the wrong
    /// partition, as they may be in a stale table's topic.
    #[inline]
    fn has_automatic_repairs(self) -> bool {
        self.reloads_automatically && (self.loads_rows || (self.is_keyed() && self.progress.stale_reason.is_none()))
    }

    /// Whether a sweep will delete the key of a DELETE that the stream skips.
    #[inline]
    pub fn sweeps_skipped_deletes(self) -> bool {
        self.has_automatic_repairs() && !self.may_remove_rows_without_delete()
    }

    /// Whether a row can be removed from the table with no delete in the topic, because of the table's settings or
    /// because it has left the publication.
    #[inline]
    pub fn may_remove_rows_without_delete(self) -> bool {
        let definition = &self.record.definition;
        let may_retain_rows = self.archive.unwrap_or(definition.is_partitioned || !definition.operations.truncate);
        may_retain_rows || self.record.left_publication || !self.can_sweep()
    }

    /// Whether that may have happened, as of the last catalog poll, to a row that was committed at `commit_lsn`.
    #[inline]
    pub fn may_have_removed_row_without_delete(self, commit_lsn: Lsn) -> bool {
        !self.record.definition.can_delete_removed_rows() || Some(commit_lsn) < self.progress.retained_before_lsn
    }

    /// Whether the table is stale until `archive` is set. False as soon as it is set, so that a purge is accepted by
    /// the poll that applies the setting.
    pub fn is_archive_undecided(self) -> bool {
        self.archive.is_none() && matches!(self.progress.retention, Retention::Undecided { .. })
    }

    /// A keyless table's load starts with a truncate event, which would delete the rows that its topic must retain.
    fn can_repair_automatically(self, definition: &TableDefinition) -> bool {
        !definition.delivery.is_append_only()
            && self.has_automatic_repairs()
            && (self.is_keyed() || !self.retains_truncated_rows_with_definition(definition))
    }

    /// Whether a repair reloads the table under `definition`, instead of leaving it stale. A load that is already due
    /// is always restarted.
    pub fn is_repaired_by_reload(self, definition: &TableDefinition) -> bool {
        self.has_unfinished_load() || self.can_repair_automatically(definition)
    }

    /// Whether a purge is in progress or among `resyncs`. No purge is accepted while the table is undecided.
    pub fn is_purging(self, resyncs: &[&ResyncRequest]) -> bool {
        let TableDefinition { name, delivery, .. } = &*self.record.definition;
        // An append-only topic is never purged, so any resync accepts an incompatible change of its table.
        let is_requested =
            resyncs.iter().any(|resync| (resync.is_purge || delivery.is_append_only()) && resync.includes_table(name));
        self.progress.needs_purge || (is_requested && !self.is_archive_undecided())
    }

    /// A restore recreates a table first and adds its key last. Until then the table counts as not published.
    pub(super) fn is_awaiting_restored_key(self, current: &TableDefinition, resyncs: &[&ResyncRequest]) -> bool {
        let is_replaced = current.oid != self.record.definition.oid;
        let has_lost_key = self.is_keyed() && current.key.is_empty();
        is_replaced && has_lost_key && self.progress.topic_has_records && !self.is_purging(resyncs)
    }
}
