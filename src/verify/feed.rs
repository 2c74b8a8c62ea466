//! The program that writes the compared topics: the pipeline, or before a takeover Debezium.

use tokio::runtime::Handle;

use crate::compare::KeyHash;
use crate::error::Result;
use crate::model::row::TableName;
use crate::model::table_progress::TableProgress;
use crate::model::table_record::{TableRecord, TopicRecord};
use crate::postgres::SqlConnection;

pub trait TopicFeed {
    fn get_connection(&self) -> (&Handle, &SqlConnection);

    fn get_table_progress(&self, table: &TableName) -> TableProgress;

    /// If false, a comparison can only show that there is no difference. So it omits what would explain one, and ends
    /// early for a large or a locked table.
    fn can_wait(&self) -> bool {
        true
    }

    /// Returns the table's topics, once they have all that a read of it can have seen. Fails with a transient error if
    /// `record` no longer describes the table.
    fn wait_for_table(&mut self, record: &TableRecord) -> Result<Vec<TopicRecord>>;

    /// See [`crate::compare::ComparisonHost::is_key_unsent`].
    fn is_key_unsent(&mut self, _key: KeyHash) -> Result<bool> {
        Ok(false)
    }
}
