//! The values of the control topic's records, which have no key.

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::common::{DatabaseIdentityV1, TableNameV1};
use super::convert::{StoredForm, declare_stored_struct};
use crate::model::control_request::{ControlRequest, ResyncRequest, RowCondition, TableAction, TableRequest};

const MAX_REQUEST_NAME_LENGTH: usize = 32;

#[derive(Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
enum ControlRequestV1 {
    Resync(ResyncRequestV1),
    Repair { table: TableNameV1, database: DatabaseIdentityV1 },
    ResyncRows { table: TableNameV1, database: DatabaseIdentityV1, condition: String },
    Pause { table: TableNameV1, database: DatabaseIdentityV1, discard_changes: bool },
    Resume { table: TableNameV1, database: DatabaseIdentityV1 },
    Teardown,
    DropRules { rule_hashes: Vec<u64> },
    SlotMissing,
    AcceptOutboxLoss,
    Wait,
}

declare_stored_struct!(ResyncRequestV1 for ResyncRequest {
    table: Option<TableNameV1> = table,
    purge: bool = is_purge,
    database: DatabaseIdentityV1 = database,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    adopt: bool = is_adoption,
});

/// Panics for [`ControlRequest::Unknown`], which only [`parse_request`] produces.
pub fn serialize_request(request: &ControlRequest) -> Vec<u8> {
    let stored = match request {
        ControlRequest::Resync(resync) => ControlRequestV1::Resync(StoredForm::from_runtime(resync)),
        ControlRequest::Table(TableRequest { table, action, database }) => {
            let (table, database) = (StoredForm::from_runtime(table), StoredForm::from_runtime(database));
            match *action {
                TableAction::Repair => ControlRequestV1::Repair { table, database },
                TableAction::ResyncRows(RowCondition(ref text)) => {
                    ControlRequestV1::ResyncRows { table, database, condition: text.clone() }
                }
                TableAction::Pause { may_discard_changes } => {
                    ControlRequestV1::Pause { table, database, discard_changes: may_discard_changes }
                }
                TableAction::Resume => ControlRequestV1::Resume { table, database },
            }
        }
        ControlRequest::Teardown => ControlRequestV1::Teardown,
        ControlRequest::DropRules { rule_hashes } => ControlRequestV1::DropRules { rule_hashes: rule_hashes.clone() },
        ControlRequest::SlotMissing => ControlRequestV1::SlotMissing,
        ControlRequest::AcceptOutboxLoss => ControlRequestV1::AcceptOutboxLoss,
        ControlRequest::Wait => ControlRequestV1::Wait,
        ControlRequest::Unknown(_) => unreachable!("an unknown request is never sent"),
    };
    serde_json::to_vec(&stored).expect("a request has only serializable fields")
}

/// An ignored or defaulted field could change a request's meaning, so a request is known only if it serializes back to
/// the same JSON. The reason for an unknown one quotes only its name, because the record may be another program's.
pub fn parse_request(value: &[u8]) -> ControlRequest {
    let json: Json = serde_json::from_slice(value).unwrap_or_default();
    let is_lossless = |request: &ControlRequestV1| serde_json::to_value(request).is_ok_and(|parsed| parsed == json);
    let is_request_name = |name: &&str| {
        name.len() <= MAX_REQUEST_NAME_LENGTH && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'_'))
    };
    let build_request = |table: TableNameV1, action, database: DatabaseIdentityV1| {
        ControlRequest::from_table_action(table.into_runtime(), action, database.into_runtime())
    };
    match ControlRequestV1::deserialize(&json).ok().filter(is_lossless) {
        Some(ControlRequestV1::Resync(resync)) => ControlRequest::Resync(resync.into_runtime()),
        Some(ControlRequestV1::Repair { table, database }) => build_request(table, TableAction::Repair, database),
        Some(ControlRequestV1::ResyncRows { table, database, condition }) => {
            build_request(table, TableAction::ResyncRows(RowCondition(condition)), database)
        }
        Some(ControlRequestV1::Pause { table, database, discard_changes }) => {
            build_request(table, TableAction::Pause { may_discard_changes: discard_changes }, database)
        }
        Some(ControlRequestV1::Resume { table, database }) => build_request(table, TableAction::Resume, database),
        Some(ControlRequestV1::Teardown) => ControlRequest::Teardown,
        Some(ControlRequestV1::DropRules { rule_hashes }) => ControlRequest::DropRules { rule_hashes },
        Some(ControlRequestV1::SlotMissing) => ControlRequest::SlotMissing,
        Some(ControlRequestV1::AcceptOutboxLoss) => ControlRequest::AcceptOutboxLoss,
        Some(ControlRequestV1::Wait) => ControlRequest::Wait,
        None => ControlRequest::Unknown(match json["request"].as_str().filter(is_request_name) {
            Some(name) => format!("the request {name:?} is unknown to this release, or one of its fields is"),
            None => "the record is not a known request".into(),
        }),
    }
}

/// Whether pgsluice wrote this record, in any release.
pub fn is_control_record(key: Option<&[u8]>, value: Option<&[u8]>) -> bool {
    key.is_none()
        && serde_json::from_slice(value.unwrap_or_default()).is_ok_and(|json: Json| json.get("request").is_some())
}
