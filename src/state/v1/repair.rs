//! The repairs in a `work` record.

use serde::{Deserialize, Serialize};

use super::convert::{StoredForm, TextV1, declare_stored_struct};
use crate::model::lsn::Lsn;
use crate::model::repair::{AttachedLeaf, ComparisonScope, Repair, RepairCounters, RepairScope};

declare_stored_struct!(RepairV1 for Repair {
    cause: String = cause,
    scope: RepairScopeV1 = scope,
    counters: RepairCountersV1 = counters,
});

declare_stored_struct!(ComparisonScopeV1 for ComparisonScope {
    leaves: Option<Vec<u32>> = leaf_oids,
    attached: Vec<AttachedLeafV1> = attached_leaves,
    counts_absent_keys: bool = counts_absent_keys,
    has_skipped_changes: bool = has_skipped_changes,
});

declare_stored_struct!(AttachedLeafV1 for AttachedLeaf {
    oid: u32 = oid,
    observed_lsn: TextV1<Lsn> = observed_lsn,
});

declare_stored_struct!(RepairCountersV1 for RepairCounters {
    started_at: Option<i64> = started_at,
    compared_rows: u64 = compared_row_count,
    compared_permille: u32 = compared_permille,
    differing_rows: Option<u64> = differing_row_count,
    sending_started_at: Option<i64> = sending_started_at,
    sent_rows: u64 = sent_row_count,
    deleted_keys: u64 = deleted_key_count,
});

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RepairScopeV1 {
    EveryRow,
    Differences(ComparisonScopeV1),
}

impl StoredForm<RepairScope> for RepairScopeV1 {
    fn from_runtime(scope: &RepairScope) -> Self {
        match scope {
            RepairScope::EveryRow => Self::EveryRow,
            RepairScope::Differences(scope) => Self::Differences(StoredForm::from_runtime(scope)),
        }
    }

    fn into_runtime(self) -> RepairScope {
        match self {
            Self::EveryRow => RepairScope::EveryRow,
            Self::Differences(scope) => RepairScope::Differences(scope.into_runtime()),
        }
    }
}
