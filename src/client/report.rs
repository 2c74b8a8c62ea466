//! The JSON objects that `--json` output and the `/status` route share.
//!
//! Every key and value is public interface, so these types are separate from the ones that they describe.

use serde::Serialize;

use crate::error::{Error, ErrorKind};
use crate::model::repair_status::RepairStatus;
use crate::model::table_state::TableState;
use crate::postgres::slot::ReplicationSlot;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ErrorReport {
    code: &'static str,
    kind: &'static str,
    cause: String,
    mend: Option<String>,
    table: Option<String>,
    sqlstate: Option<String>,
}

impl From<&Error> for ErrorReport {
    fn from(error: &Error) -> Self {
        Self {
            code: error.code.as_str(),
            kind: match error.kind {
                ErrorKind::Usage => "usage",
                ErrorKind::Transient => "transient",
                ErrorKind::Definite => "definite",
            },
            cause: error.cause.clone(),
            mend: error.mend.clone(),
            table: error.table.as_deref().map(String::from),
            sqlstate: error.get_sqlstate().map(String::from),
        }
    }
}

/// Flattened into a table's object.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum TableStateReport {
    Held,
    Stale { code: &'static str, reason: String, mend: String },
    Loading { percent: u8, rows: u64 },
    Sweeping,
    Pending,
    Left,
    Streaming,
}

impl From<&TableState> for TableStateReport {
    fn from(state: &TableState) -> Self {
        match state.clone() {
            TableState::Held => Self::Held,
            TableState::Stale { reason, mend, code } => Self::Stale { code, reason, mend },
            TableState::Loading { percent, rows } => Self::Loading { percent, rows },
            TableState::Sweeping => Self::Sweeping,
            TableState::Pending => Self::Pending,
            TableState::LeftPublication => Self::Left,
            TableState::Streaming => Self::Streaming,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RepairReport {
    cause: String,
    step: &'static str,
    percent: u8,
    rows_compared: u64,
    rows_sent: u64,
    keys_deleted: u64,
    seconds_left: Option<u64>,
}

impl From<&RepairStatus> for RepairReport {
    fn from(repair: &RepairStatus) -> Self {
        Self {
            cause: repair.cause.clone(),
            step: repair.step.get_name(),
            percent: repair.get_percent(),
            rows_compared: repair.compared_row_count,
            rows_sent: repair.sent_row_count,
            keys_deleted: repair.deleted_key_count,
            seconds_left: repair.seconds_left,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SlotReport {
    name: String,
    active: bool,
    temporary: bool,
    lost: bool,
    confirmed: String,
    lag_bytes: i64,
    retained_bytes: i64,
    headroom_bytes: Option<i64>,
    failover: Option<bool>,
    absent_standbys: Vec<String>,
}

impl From<&ReplicationSlot> for SlotReport {
    fn from(slot: &ReplicationSlot) -> Self {
        Self {
            name: slot.name.clone(),
            active: slot.is_active,
            temporary: slot.is_temporary,
            lost: slot.is_lost,
            confirmed: slot.confirmed_lsn.to_string(),
            lag_bytes: slot.lag_bytes,
            retained_bytes: slot.retained_bytes,
            headroom_bytes: slot.headroom_bytes,
            failover: slot.is_failover_enabled,
            absent_standbys: slot.absent_standbys.clone(),
        }
    }
}
