//! The value of a `work` record, which stores a table's progress.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::common::ErrorV1;
use super::convert::{StoredForm, TextV1, declare_stored_enum, declare_stored_struct};
use super::repair::RepairV1;
use crate::model::inactive_reason::InactiveReason;
use crate::model::lsn::Lsn;
use crate::model::outbox_load::OutboxLoad;
use crate::model::pause::TablePause;
use crate::model::retention::Retention;
use crate::model::row_resync::RowResync;
use crate::model::snapshot::Snapshot;
use crate::model::table_phase::{LoadCursor, OpenLeaf, TablePhase};
use crate::model::table_progress::TableProgress;

declare_stored_struct!(TableProgressV1 for TableProgress {
    phase: TablePhaseV1 = phase,
    used: bool = topic_has_records,
    suspect: bool = needs_sweep,
    purge: bool = needs_purge,
    stale: Option<String> = stale_reason,
    loaded: Option<(SnapshotV1, TextV1<Lsn>)> = load_snapshot,
    filtered_from: Option<TextV1<Lsn>> = filter_start_lsn,
    #[serde(default)]
    retention: RetentionV1 = retention,
    retained_before: Option<TextV1<Lsn>> = retained_before_lsn,
    departure: Option<InactiveReasonV1> = inactive_reason,
    #[serde(default)]
    is_provisional: bool = may_be_awaiting_key,
    #[serde(default)]
    lost_topics: Vec<String> = lost_topics,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_rows_to_replace: bool = has_rows_to_replace,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_skipped_rereads: bool = has_skipped_rereads,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    repair: Option<RepairV1> = repair,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    queued_repair: Option<RepairV1> = queued_repair,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pause: Option<TablePauseV1> = pause,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    row_resyncs: Vec<RowResyncV1> = row_resyncs,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    row_resync_error: Option<ErrorV1> = row_resync_error,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_misplaced_records: bool = has_misplaced_records,
    #[serde(default, skip_serializing_if = "OutboxLoadV1::is_empty")]
    outbox_load: OutboxLoadV1 = outbox_load,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    missing_until: Option<TextV1<Lsn>> = missing_until_lsn,
});

declare_stored_struct!(OutboxLoadV1 for OutboxLoad {
    streamed_keys: Vec<u64> = streamed_keys,
});

impl Default for OutboxLoadV1 {
    fn default() -> Self {
        Self::from_runtime(&OutboxLoad::default())
    }
}

impl OutboxLoadV1 {
    fn is_empty(&self) -> bool {
        self.streamed_keys.is_empty()
    }
}

declare_stored_struct!(TablePauseV1 for TablePause {
    needs_reload: bool = needs_reload,
});

declare_stored_struct!(RowResyncV1 for RowResync {
    request: i64 = request_offset,
    cursor: LoadCursorV1 = cursor,
    started_at: Option<i64> = started_at,
});

/// It omits a standby's replay position, which the LSN that is stored beside it equals.
#[derive(Serialize, Deserialize)]
pub struct SnapshotV1 {
    xmax: u32,
    running: Vec<u32>,
}

impl StoredForm<Snapshot> for SnapshotV1 {
    fn from_runtime(Snapshot { xmax, running_xids, replay: _ }: &Snapshot) -> Self {
        Self { xmax: *xmax, running: running_xids.clone() }
    }

    fn into_runtime(self) -> Snapshot {
        Snapshot { xmax: self.xmax, running_xids: self.running, replay: None }
    }
}

declare_stored_enum!(InactiveReasonV1 for InactiveReason {
    Dropped = "dropped",
    Withdrawn = "withdrawn",
    Unpublished = "unpublished",
    KeyMissing = "key_missing",
});

declare_stored_struct!(LoadCursorV1 for LoadCursor {
    next_leaf: u32 = next_leaf_oid,
    open: Vec<OpenLeafV1> = open_leaves,
    rows: u64 = row_count,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pass_xmin: Option<u32> = pass_xmin,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    previous_pass_xmin: Option<u32> = previous_pass_xmin,
});

declare_stored_struct!(OpenLeafV1 for OpenLeaf {
    oid: u32 = oid,
    filenode: Option<u32> = filenode,
    unread: Vec<TidRangeV1> = unread_tid_ranges,
});

declare_stored_struct!(TidRangeV1 for Range<u64> {
    start: u64 = start,
    end: u64 = end,
});

#[derive(Serialize, Deserialize)]
#[serde(tag = "name", rename_all = "snake_case")]
pub enum TablePhaseV1 {
    Streaming,
    Pending,
    Loading { mark: i64, cursor: LoadCursorV1 },
    Sweeping { mark: i64, truncated_at: Option<i64> },
}

impl StoredForm<TablePhase> for TablePhaseV1 {
    fn from_runtime(phase: &TablePhase) -> Self {
        match *phase {
            TablePhase::Streaming => Self::Streaming,
            TablePhase::Pending => Self::Pending,
            TablePhase::Loading { cutoff_position, ref cursor } => {
                Self::Loading { mark: cutoff_position, cursor: StoredForm::from_runtime(cursor) }
            }
            TablePhase::Sweeping { cutoff_position, truncated_at } => {
                Self::Sweeping { mark: cutoff_position, truncated_at }
            }
        }
    }

    fn into_runtime(self) -> TablePhase {
        match self {
            Self::Streaming => TablePhase::Streaming,
            Self::Pending => TablePhase::Pending,
            Self::Loading { mark, cursor } => {
                TablePhase::Loading { cutoff_position: mark, cursor: cursor.into_runtime() }
            }
            Self::Sweeping { mark, truncated_at } => TablePhase::Sweeping { cutoff_position: mark, truncated_at },
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RetentionV1 {
    #[default]
    Untracked,
    Nothing,
    Archived,
    Undecided {
        reason: String,
    },
}

impl StoredForm<Retention> for RetentionV1 {
    fn from_runtime(retention: &Retention) -> Self {
        match retention {
            Retention::Untracked => Self::Untracked,
            Retention::NoRetainedRows => Self::Nothing,
            Retention::Archived => Self::Archived,
            Retention::Undecided { reason } => Self::Undecided { reason: reason.clone() },
        }
    }

    fn into_runtime(self) -> Retention {
        match self {
            Self::Untracked => Retention::Untracked,
            Self::Nothing => Retention::NoRetainedRows,
            Self::Archived => Retention::Archived,
            Self::Undecided { reason } => Retention::Undecided { reason },
        }
    }
}
