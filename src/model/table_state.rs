//! A table's state, as `status` and the status page show it.

use crate::error::Error;
use crate::model::definition::TableDefinition;
use crate::model::repair_status::RepairStatus;
use crate::model::table_phase::{LoadCursor, TablePhase};
use crate::model::table_progress::TableProgress;

/// Ordered by urgency, the most urgent first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TableState {
    Held,
    Stale { reason: String, mend: String, code: &'static str },
    Loading { percent: u8, rows: u64 },
    Sweeping,
    Pending,
    LeftPublication,
    Streaming,
}

impl TableState {
    pub fn from_error(error: Error) -> Self {
        Self::Stale { reason: error.cause, mend: error.mend.unwrap_or_default(), code: error.code.as_str() }
    }

    pub fn from_progress(definition: &TableDefinition, progress: &TableProgress) -> Self {
        let error =
            progress.get_delivery_error(&definition.name).or_else(|| progress.get_stale_error(&definition.name));
        match (&progress.phase, error) {
            (phase, Some(error)) if *phase == TablePhase::Streaming || progress.is_unverifiable() => {
                Self::from_error(error)
            }
            (TablePhase::Pending, _) => Self::Pending,
            (TablePhase::Loading { .. }, _)
                if progress.has_differential_repair()
                    && let Some(repair) = RepairStatus::from_progress(definition, progress, 0) =>
            {
                Self::Loading { percent: repair.get_percent(), rows: repair.sent_row_count }
            }
            (TablePhase::Loading { cursor, .. }, _) => Self::from_cursor(definition, cursor),
            (TablePhase::Sweeping { .. }, _) => Self::Sweeping,
            (TablePhase::Streaming, _) => match progress.get_running_row_resync() {
                Some(resync) => Self::from_cursor(definition, &resync.cursor),
                None => Self::Streaming,
            },
        }
    }

    fn from_cursor(definition: &TableDefinition, cursor: &LoadCursor) -> Self {
        Self::Loading { percent: (cursor.estimate_fraction(definition) * 100.0) as u8, rows: cursor.row_count }
    }

    pub fn get_name(&self) -> &'static str {
        match self {
            Self::Held => "held",
            Self::Stale { .. } => "stale",
            Self::Loading { .. } => "loading",
            Self::Sweeping => "sweeping",
            Self::Pending => "pending",
            Self::LeftPublication => "left the publication",
            Self::Streaming => "streaming",
        }
    }
}
