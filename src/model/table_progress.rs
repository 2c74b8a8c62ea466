//! The small record that is stored for each table, and changes with every chunk of a load.

use super::inactive_reason::InactiveReason;
use super::lsn::Lsn;
use super::outbox_load::OutboxLoad;
use super::pause::{TablePause, build_paused_error};
use super::repair::{ComparisonScope, Repair};
use super::retention::Retention;
use super::row::TableName;
use super::row_resync::RowResync;
use super::snapshot::Snapshot;
use super::table_phase::TablePhase;
use super::table_record::TableRecord;
use crate::error::{Error, ErrorCode};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TableProgress {
    pub phase: TablePhase,
    /// The topic has had a record.
    pub topic_has_records: bool,
    /// The topic may hold rows that the table does not, so a sweep must follow the load.
    pub needs_sweep: bool,
    /// Records below the cutoff position are to be removed after the sweep.
    pub needs_purge: bool,
    /// Why the table needs a repair that only `resync` starts.
    pub stale_reason: Option<String>,
    /// A keyless load has sent the transactions that are visible in this snapshot, all of which end by this LSN.
    pub load_snapshot: Option<(Snapshot, Lsn)>,
    /// The LSN at which the row filter first matched the config's `where`. Cleared once the transactions that were
    /// open then have ended.
    pub filter_start_lsn: Option<Lsn>,
    pub retention: Retention,
    /// The retained rows were removed before this LSN. Cleared when the stream has passed it.
    pub retained_before_lsn: Option<Lsn>,
    /// Set while [`TableRecord::left_publication`] is.
    pub inactive_reason: Option<InactiveReason>,
    /// The table was published without a key while the pipeline ran, and has had only inserts, as during a restore.
    pub may_be_awaiting_key: bool,
    /// The deleted topics. While there is one, nothing of the table is sent until a resync.
    pub lost_topics: Vec<String>,
    /// A keyless table's reload was requested while it was streaming, and has not written its `t` event yet. False for
    /// a first load, and for one that restarts after its `t` event was committed.
    pub has_rows_to_replace: bool,
    /// Rows were sent with `missing` values while the table was locked, and have not been sent again yet.
    pub has_skipped_rereads: bool,
    /// A reread did not find a row, so its values may be `missing` until the stream has passed this LSN.
    pub missing_until_lsn: Option<Lsn>,
    /// The repair that `phase` belongs to. `None` in a first load, and in a sweep that only a TRUNCATE requires.
    pub repair: Option<Repair>,
    /// It starts when the table's current work ends.
    pub queued_repair: Option<Repair>,
    /// While it is set, nothing of the table is sent.
    pub pause: Option<TablePause>,
    /// The unfinished `resync --where` requests, oldest first.
    pub row_resyncs: Vec<RowResync>,
    /// Why the last one was cancelled. The table's next resync clears it.
    pub row_resync_error: Option<Error>,
    /// The partition count was raised, and no purge has removed the records in the keys' former partitions yet.
    pub has_misplaced_records: bool,
    /// Empty unless the first load of an outbox table is unfinished.
    pub outbox_load: OutboxLoad,
}

impl TableProgress {
    /// The `stale_reason` of a keyless table whose rows do not fit in memory before its `t` event. It is stored, and
    /// selects the mend, so its text must not change.
    pub const TOO_LARGE_REASON: &str = "it has no key and is too large to be reloaded while `archive` is not set, as \
                                        rows that are removed without a DELETE during the reload would be lost";

    /// The scope of the differential repair that is pending or running.
    pub fn get_comparison_scope(&self) -> Option<&ComparisonScope> {
        let is_unfinished = matches!(self.phase, TablePhase::Pending | TablePhase::Loading { .. });
        self.repair.as_ref().filter(|_| is_unfinished)?.get_comparison_scope()
    }

    pub fn queue_repair(&mut self, repair: Repair) {
        match &mut self.queued_repair {
            Some(queued) => queued.merge_repair(repair),
            None => self.queued_repair = Some(repair),
        }
    }

    pub fn has_differential_repair(&self) -> bool {
        self.get_comparison_scope().is_some()
    }

    /// Whether a first load or a resync is unfinished, also if a differential repair has replaced that first load.
    pub fn awaits_every_row(&self) -> bool {
        matches!(self.phase, TablePhase::Pending | TablePhase::Loading { .. })
            && self.get_comparison_scope().is_none_or(|scope| scope.counts_absent_keys)
    }

    /// The first `resync --where`, unless other work suspends it.
    pub fn get_running_row_resync(&self) -> Option<&RowResync> {
        self.row_resyncs.first().filter(|_| self.phase == TablePhase::Streaming)
    }

    /// Whether the table is paused or one of its topics was deleted, so that none of its rows is sent.
    #[inline]
    pub fn is_suspended(&self) -> bool {
        self.pause.is_some() || !self.lost_topics.is_empty()
    }

    fn has_cancelled_repartitioning(&self) -> bool {
        self.has_misplaced_records && !self.needs_purge
    }

    pub fn is_stale(&self) -> bool {
        self.stale_reason.is_some()
            || self.has_cancelled_repartitioning()
            || self.is_unverifiable()
            || self.is_undelivered()
    }

    /// If so, even a comparison without differences cannot show that the topic matches the table.
    pub fn is_unverifiable(&self) -> bool {
        self.is_suspended() || matches!(self.retention, Retention::Undecided { .. })
    }

    pub fn is_undelivered(&self) -> bool {
        matches!(self.inactive_reason, Some(InactiveReason::Unpublished | InactiveReason::KeyMissing))
    }

    pub fn get_delivery_error(&self, table: &TableName) -> Option<Error> {
        self.inactive_reason.filter(|_| self.pause.is_none())?.build_delivery_error(table)
    }

    /// The cause does not name the table.
    pub fn get_stale_error(&self, table: &TableName) -> Option<Error> {
        let mend = || format!("run `pgsluice resync {}`", table.to_shell_word());
        let build_error = |cause: &str| Error::new(ErrorCode::TableStale, cause, mend());
        let error = match (&self.lost_topics[..], &self.retention) {
            _ if self.pause.is_some() => build_paused_error(table),
            ([], Retention::Undecided { reason }) => {
                Error::new(ErrorCode::ArchiveUndecided, reason, Retention::describe_choice(table))
            }
            ([], _) if self.has_cancelled_repartitioning() => {
                build_error("the purge that changed its partition count was cancelled")
                    .with_mend(format!("run `pgsluice resync {} --purge`", table.to_shell_word()))
            }
            ([], _) if self.stale_reason.as_deref() == Some(Self::TOO_LARGE_REASON) => {
                build_error(Self::TOO_LARGE_REASON).with_mend(format!(
                    "to accept that, set `archive = false` under [tables.{:?}] and {}, or run it with --purge",
                    table.to_string(),
                    mend()
                ))
            }
            ([], _) => build_error(self.stale_reason.as_ref()?),
            (topics, _) => build_error(&format!("the topic {} was deleted", topics.join(", "))),
        };
        Some(error.with_table(table))
    }

    pub fn has_lost_all_topics(&self, record: &TableRecord) -> bool {
        !self.lost_topics.is_empty() && record.topics.iter().all(|topic| self.lost_topics.contains(&topic.name))
    }
}
