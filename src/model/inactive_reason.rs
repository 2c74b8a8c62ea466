//! Why a recorded table is no longer streamed, and whether that is an error.

use super::row::TableName;
use crate::error::{Error, ErrorCode};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InactiveReason {
    /// No published or unpublished table has its name.
    Dropped,
    /// It is held, or is in neither the publication nor the config.
    Withdrawn,
    /// The config names it, and the publication lacks it.
    Unpublished,
    /// A table without a key has replaced it.
    KeyMissing,
}

impl InactiveReason {
    /// Returns `None` if the config does not expect `table` to be streamed.
    pub fn build_delivery_error(self, table: &TableName) -> Option<Error> {
        let (code, reason, mend) = match self {
            Self::Dropped | Self::Withdrawn => return None,
            Self::Unpublished => (
                ErrorCode::TableUnpublished,
                "it is configured, but has left the publication",
                format!(
                    "publish it again with `pgsluice apply` or ALTER PUBLICATION ... ADD TABLE {table}; or remove its \
                     section from the config, or its --table flag"
                ),
            ),
            Self::KeyMissing => (
                ErrorCode::TableKeyRemoved,
                "a table without a key has taken its name",
                format!("add its primary key, or run `pgsluice resync {} --purge`", table.to_shell_word()),
            ),
        };
        Some(Error::new(code, format!("{table} is not being delivered: {reason}"), mend).with_table(table))
    }
}
