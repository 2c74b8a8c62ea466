//! Whether a topic may hold rows that were removed from its table without a DELETE.
//!
//! The topic is often their last copy, and a sweep cannot distinguish them from rows whose DELETE was missed. So no
//! sweep runs while there may be any, unless `archive = false` or a purge requests it. `policy` decides the
//! transitions.

use super::row::TableName;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Retention {
    /// The first release did not store this. The next catalog poll infers another value.
    #[default]
    Untracked,
    /// Every row in the topic is in the table, or was removed by a DELETE.
    NoRetainedRows,
    /// Removed rows stay in the topic, because `archive = true` or the publication omits deletes.
    Archived,
    /// Removed rows stay in the topic, and the table is stale until `archive` is set.
    Undecided { reason: String },
}

impl Retention {
    pub fn has_retained_rows(&self) -> bool {
        matches!(self, Self::Archived | Self::Undecided { .. })
    }

    /// Returns the mend for [`Self::Undecided`].
    pub fn describe_choice(table: &TableName) -> String {
        format!(
            "under [tables.{:?}], set `archive = false` to delete the removed rows from the topic, or `archive = true` \
             to keep them; then run `pgsluice wait`",
            table.to_string()
        )
    }
}
