//! The stored types that several records contain.

use serde::{Deserialize, Serialize};

use super::convert::{StoredForm, declare_stored_enum, declare_stored_struct};
use crate::error::{Error, ErrorCode, ErrorKind};
use crate::model::checkpoint::DatabaseIdentity;
use crate::model::row::TableName;

declare_stored_struct!(TableNameV1 for TableName {
    schema: String = schema,
    table: String = table,
});

declare_stored_struct!(DatabaseIdentityV1 for DatabaseIdentity {
    system: i64 = system_identifier,
    oid: u32 = oid,
    name: String = name,
});

declare_stored_enum!(ErrorKindV1 for ErrorKind {
    Usage = "usage",
    Transient = "transient",
    Definite = "definite",
});

/// An absent or unrecognized `code` is read as [`ErrorCode::Unknown`], so `kind` is stored beside it.
#[derive(Serialize, Deserialize)]
pub struct ErrorV1 {
    kind: ErrorKindV1,
    cause: String,
    mend: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    code: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    table: Option<Box<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sqlstate: Option<String>,
}

impl StoredForm<Error> for ErrorV1 {
    fn from_runtime(error: &Error) -> Self {
        Self {
            kind: StoredForm::from_runtime(&error.kind),
            cause: error.cause.clone(),
            mend: error.mend.clone(),
            code: (error.code != ErrorCode::Unknown).then(|| error.code.as_str().into()),
            table: error.table.clone(),
            sqlstate: error.get_sqlstate().map(String::from),
        }
    }

    fn into_runtime(self) -> Error {
        Error {
            code: self.code.as_deref().map_or(ErrorCode::Unknown, ErrorCode::from_stored),
            kind: self.kind.into_runtime(),
            cause: self.cause,
            mend: self.mend,
            table: self.table,
            sqlstate: self.sqlstate.and_then(|sqlstate| sqlstate.as_bytes().try_into().ok()),
        }
    }
}
