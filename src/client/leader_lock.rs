//! The PostgreSQL advisory lock that elects a pipeline's leader. It is per database, and ends with its connection.
//!
//! Each connection that holds the leader lock or a failure marker also holds a shared lock on its process's random
//! token. Any role can read that from `pg_locks`, and so tell whether two connections belong to one process.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use tokio_postgres::types::Type;

use super::pipeline::Pipeline;
use crate::error::Result;
use crate::postgres::{ReplicationConnection, SqlConnection};

/// A query for the `pid`, `key` and `process_token` of each holder of an advisory lock in the current database.
pub(super) const LOCK_HOLDERS_SQL: &str = "
    WITH advisory_locks AS MATERIALIZED (
        SELECT pid, classid, objid, objsubid FROM pg_locks
        WHERE locktype = 'advisory' AND granted
          AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))
    SELECT holder.pid, holder.classid::int8 << 32 | holder.objid::int8 AS key, token.objid AS process_token
    FROM advisory_locks holder LEFT JOIN advisory_locks token ON token.pid = holder.pid AND token.objsubid = 2
    WHERE holder.objsubid = 1";

static PROCESS_TOKEN: LazyLock<i32> = LazyLock::new(|| RandomState::new().hash_one(()) as i32);

/// Returns the statement that labels a connection with this process's token.
pub fn build_token_statement(pipeline: &Pipeline) -> String {
    format!("SELECT pg_advisory_lock_shared('{}'::int4, '{}'::int4)", pipeline.get_lock_key() as i32, *PROCESS_TOKEN)
}

/// Returns false if another connection holds the lock.
pub async fn try_acquire_lock(pipeline: &Pipeline, replication: &mut ReplicationConnection) -> Result<bool> {
    let query = format!("SELECT WHERE pg_try_advisory_lock('{}'::int8)", pipeline.get_lock_key());
    Ok(!replication.run_query(&query).await?.is_empty())
}

/// Returns when `replication` holds the lock.
pub async fn wait_for_lock(pipeline: &Pipeline, replication: &mut ReplicationConnection) -> Result<()> {
    replication.run_query(&format!("SELECT pg_advisory_lock('{}'::int8)", pipeline.get_lock_key())).await.map(drop)
}

/// Whether a process holds the lock. An active slot does not count, because another program may be reading it.
pub async fn has_leader(pipeline: &Pipeline, sql: &SqlConnection) -> Result<bool> {
    let query = format!("SELECT EXISTS (SELECT FROM ({LOCK_HOLDERS_SQL}) holders WHERE key = $1)");
    Ok(sql.query_typed_one(&query, &[(&pipeline.get_lock_key(), Type::INT8)]).await?.get(0))
}

/// Whether a connection of this process holds the lock.
pub async fn is_leader(pipeline: &Pipeline, sql: &SqlConnection) -> Result<bool> {
    let query =
        format!("SELECT EXISTS (SELECT FROM ({LOCK_HOLDERS_SQL}) holders WHERE key = $1 AND process_token = $2)");
    let (lock_key, token) = (pipeline.get_lock_key(), PROCESS_TOKEN.cast_unsigned());
    Ok(sql.query_typed_one(&query, &[(&lock_key, Type::INT8), (&token, Type::OID)]).await?.get(0))
}
