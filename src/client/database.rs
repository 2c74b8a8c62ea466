//! Identifies the connected database, so that a command can compare it with the one that the state records.

use crate::error::Result;
use crate::model::checkpoint::DatabaseIdentity;
use crate::postgres::SqlConnection;

impl DatabaseIdentity {
    pub async fn read_current(sql: &SqlConnection) -> Result<Self> {
        let query = "SELECT system_identifier, oid, datname FROM pg_control_system(), pg_database
                     WHERE datname = current_database()";
        let row = sql.query_typed_one(query, &[]).await?;
        Ok(Self { system_identifier: row.get(0), oid: row.get(1), name: row.get(2) })
    }
}
