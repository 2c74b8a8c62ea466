//! Acquires the leader lock on the old database, and checks that every committed change there is in the topics.

use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use super::database::CutoverDatabase;
use crate::error::{Error, ErrorCode, Result};
use crate::model::checkpoint::Checkpoint;
use crate::model::control_request::ControlRequest;
use crate::model::pipeline_state::PipelineState;
use crate::model::quote::{quote_ident, quote_literal};
use crate::model::table_phase::TablePhase;
use crate::postgres::wal;
use crate::state::ControlReader;

/// Each attempt waits for up to the session's `lock_timeout`.
const MAX_LOCK_ATTEMPT_COUNT: u32 = 10;

/// Terminates the leader's walsender, which the leader handles as a lost connection, and waits for the leader lock.
/// Standbys use `pg_try_advisory_lock`, so a waiting session gets the lock first.
pub(super) async fn acquire_leadership(old: &CutoverDatabase<'_>) -> Result<()> {
    let (slot, lock_key) = (quote_literal(&old.pipeline.slot_name), old.pipeline.get_lock_key());
    let statements = format!(
        "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = {slot};
         SELECT pg_advisory_lock('{lock_key}'::int8)"
    );
    for _ in 0..MAX_LOCK_ATTEMPT_COUNT {
        match old.sql.run_as_login_role(old.sql.batch_execute(&statements)).await {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {}
            result => return Ok(result?),
        }
    }
    let cause = format!("cannot acquire the leader lock of {} in {MAX_LOCK_ATTEMPT_COUNT} attempts", old.pipeline.name);
    Err(Error::new(
        ErrorCode::CutoverInterrupted,
        cause,
        "wait for any other cutover or teardown of it to end, and repeat the cutover",
    ))
}

/// Fails if a change is committed after `checkpoint`, or a transaction that writes a published table is open.
pub(super) async fn require_drained(
    old: &CutoverDatabase<'_>,
    state: &PipelineState,
    checkpoint: &Checkpoint,
) -> Result<()> {
    let catalog = old.resolve_catalog(state).await?;
    let streamed_tables = state.tables.iter().filter(|(_, record)| !record.left_publication);
    if !streamed_tables.map(|(name, record)| (name, &record.definition)).eq(&catalog.tables) {
        return Err(Error::new(
            ErrorCode::CutoverSourceNotDrained,
            "the table definitions differ from the stored state: a table has just changed, or this command \
             has another config than the pipeline",
            "give it the config and the secrets of `pgsluice run`, and repeat the cutover",
        ));
    }
    let control_reader =
        ControlReader::open_topic(&old.pipeline.build_cluster()?, &old.pipeline.name, checkpoint.applied_offset)
            .await?;
    if control_reader
        .pending_requests
        .iter()
        .any(|(_, request)| matches!(request, ControlRequest::Resync(_) | ControlRequest::Table(_)))
        || state
            .table_progress
            .values()
            .any(|progress| progress.phase != TablePhase::Streaming || !progress.row_resyncs.is_empty())
    {
        return Err(Error::new(
            ErrorCode::CutoverSourceNotDrained,
            "a load is pending or in progress",
            "repeat the cutover",
        ));
    }
    // Check for writers before the slot, so that a writer that commits between the two checks is found in the slot.
    let leaf_oids: Vec<u32> = catalog.tables.values().flat_map(|table| &table.leaves).map(|leaf| leaf.oid).collect();
    let writers_query = "SELECT EXISTS (SELECT FROM pg_locks WHERE mode = 'RowExclusiveLock' AND relation = ANY($1)
                       AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))";
    if old.sql.query_typed_one(writers_query, &[(&leaf_oids, Type::OID_ARRAY)]).await?.get(0)
        || checkpoint.partial_transaction.is_some()
        || has_unsent_changes(old, checkpoint).await?
    {
        return Err(Error::new(
            ErrorCode::CutoverSourceNotDrained,
            "the old database is still being written",
            "stop the application's writes, end its open transactions, and repeat the cutover",
        ));
    }
    Ok(())
}

async fn has_unsent_changes(old: &CutoverDatabase<'_>, checkpoint: &Checkpoint) -> Result<bool> {
    let slot = quote_literal(&old.pipeline.slot_name);
    let publication = quote_literal(&quote_ident(&checkpoint.publication));
    let checkpoint_lsn = checkpoint.lsn.unwrap_or_default();
    let advance_query =
        format!("SELECT {} FROM pg_replication_slot_advance({slot}, '{checkpoint_lsn}')", wal::INSERT_LSN_SQL);
    let row = old.sql.run_as_login_role(old.sql.query_typed_one(&advance_query, &[])).await?;
    wal::wait_for_flush(&old.sql, wal::get_lsn(&row, 0)).await?;
    let messages_option = if old.pipeline.reads_logical_messages(&old.sql) { ", 'messages', 'true'" } else { "" };
    let peek_query = format!(
        "SELECT EXISTS (
             SELECT FROM pg_logical_slot_peek_binary_changes(
                 {slot}, NULL, NULL, 'proto_version', '1', 'publication_names', {publication}{messages_option})
             WHERE chr(get_byte(data, 0)) IN ('I', 'U', 'D', 'T', 'M'))"
    );
    Ok(old.sql.run_as_login_role(old.sql.query_typed_one(&peek_query, &[])).await?.get(0))
}
