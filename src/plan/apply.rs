//! Executes the steps of a plan.
//!
//! An interruption leaves at most an unused index, which the next plan uses or drops. The tables may have changed since
//! the plan was built, so the transaction is validated like a live publication before it commits.

use std::time::Duration;

use tokio_postgres::error::SqlState;
use xxhash_rust::xxh3::xxh3_64;

use super::build::PublicationPlan;
use super::steps::PlanStep;
use crate::error::{Error, ErrorCode, Result};
use crate::policy::{find_leaf_write_error, find_write_errors};
use crate::postgres::SqlConnection;
use crate::postgres::catalog::{CatalogDetail, CatalogScope, read_catalog};

/// A concurrent index build waits for every older transaction, but blocks none.
pub(super) const SET_INDEX_LOCK_TIMEOUT: &str = "SET lock_timeout = '10min'";
/// Longer than the default `deadlock_timeout`, after which a conflicting autovacuum is cancelled.
pub(super) const SET_LOCK_TIMEOUT: &str = "SET lock_timeout = '2s'";
const MAX_ATTEMPT_COUNT: u32 = 5;
const RETRY_DELAY: Duration = Duration::from_millis(500);

enum ApplyError {
    LockTimeout,
    Failed(Vec<Error>),
}

/// Waits for any other `apply` on this database, even one whose index build has outlived its client.
/// The plan must be built after this returns.
pub async fn acquire_lock(sql: &SqlConnection) -> Result<()> {
    let lock_key = xxh3_64(b"pgsluice:apply") as i64;
    // Waiting inside a statement would hold a snapshot, which would block the other session's index build.
    for attempt in 0.. {
        if sql.query_one("SELECT pg_try_advisory_lock($1)", &[&lock_key]).await?.get(0) {
            break;
        }
        if attempt == 1 {
            tracing::info!(event = "apply_lock_wait", "waiting for another `apply` on this database to end");
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
    Ok(())
}

/// If any error is returned, the publication and the replica identities are unchanged.
pub async fn apply_plan(sql: &SqlConnection, plan: &PublicationPlan) -> Result<Vec<Error>> {
    if !plan.steps.indexes.is_empty() {
        // A dry run, so that no index is built for statements that the server refuses.
        let errors =
            retry_transaction(sql, "ROLLBACK", async || execute_steps(sql, plan.steps.publication.iter()).await)
                .await?;
        if !errors.is_empty() {
            return Ok(errors);
        }
        sql.enable_watchdog().await?;
        sql.batch_execute(SET_INDEX_LOCK_TIMEOUT).await?;
        for step in &plan.steps.indexes {
            tracing::info!(event = "apply_index_step", statement = step.sql, "executing an index statement");
            sql.batch_execute(&step.sql).await.map_err(|error| build_step_error(step, error))?;
        }
    }
    retry_transaction(sql, "COMMIT", async || {
        execute_steps(sql, plan.steps.iter_transaction()).await?;
        let errors = validate_writes(sql, plan).await.unwrap_or_else(|error| vec![error]);
        if errors.is_empty() { Ok(()) } else { Err(ApplyError::Failed(errors)) }
    })
    .await
}

/// Runs `execute` in a transaction that ends with `end_statement`, and retries after a lock timeout.
async fn retry_transaction(
    sql: &SqlConnection,
    end_statement: &str,
    execute: impl AsyncFn() -> Result<(), ApplyError>,
) -> Result<Vec<Error>> {
    sql.batch_execute(SET_LOCK_TIMEOUT).await?;
    for attempt in 1..=MAX_ATTEMPT_COUNT {
        sql.batch_execute("BEGIN").await?;
        let result = execute().await;
        sql.batch_execute(if result.is_ok() { end_statement } else { "ROLLBACK" }).await?;
        match result {
            Ok(()) => return Ok(Vec::new()),
            Err(ApplyError::Failed(errors)) => {
                return Ok(errors.into_iter().map(|error| error.with_context("not applied")).collect());
            }
            Err(ApplyError::LockTimeout) => tracing::info!(
                event = "apply_lock_timeout",
                attempt,
                max_attempts = MAX_ATTEMPT_COUNT,
                "timed out waiting for a table lock; rolled back"
            ),
        }
        if attempt < MAX_ATTEMPT_COUNT {
            tokio::time::sleep(RETRY_DELAY * attempt).await;
        }
    }
    Ok(vec![Error::new(
        ErrorCode::ApplyLockTimeout,
        format!("not applied: other transactions held a table lock during all {MAX_ATTEMPT_COUNT} attempts"),
        "end the long transaction shown in pg_stat_activity, and run `pgsluice apply` again",
    )])
}

async fn execute_steps(sql: &SqlConnection, steps: impl Iterator<Item = &PlanStep>) -> Result<(), ApplyError> {
    for step in steps {
        sql.batch_execute(&step.sql).await.map_err(|error| match error.code() {
            Some(&SqlState::LOCK_NOT_AVAILABLE | &SqlState::QUERY_CANCELED | &SqlState::T_R_DEADLOCK_DETECTED) => {
                ApplyError::LockTimeout
            }
            _ => ApplyError::Failed(vec![build_step_error(step, error)]),
        })?;
    }
    Ok(())
}

fn build_step_error(step: &PlanStep, error: tokio_postgres::Error) -> Error {
    let mend = match error.code() {
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
            "grant this role the privileges that `pgsluice plan` lists, or have the tables' owner \
             run `pgsluice plan --sql`"
        }
        Some(&SqlState::FEATURE_NOT_SUPPORTED) => {
            "a row filter can use only columns, and built-in types, collations and immutable functions"
        }
        _ => "correct the cause, and run `pgsluice apply` again",
    };
    Error::from(error).with_context(&step.sql).with_mend(mend)
}

/// After an identity change the transaction holds exclusive locks, so only the changed tables are read then.
async fn validate_writes(sql: &SqlConnection, plan: &PublicationPlan) -> Result<Vec<Error>> {
    let changed_oids = Vec::from_iter(plan.steps.changed_tables.iter().copied());
    let scope =
        if plan.steps.identities.is_empty() { CatalogScope::Publication } else { CatalogScope::Tables(&changed_oids) };
    let snapshot = read_catalog(sql, &plan.publication_name, scope, CatalogDetail::Structure).await?;
    let tables = &snapshot.tables;
    let mut errors =
        Vec::from_iter(snapshot.publication.iter().flat_map(|publication| find_write_errors(publication, tables)));
    for publication in &snapshot.other_publications {
        let leaves = plan.steps.identity_changed_tables.iter().filter_map(|&oid| tables.get_table(oid));
        errors.extend(leaves.filter_map(|leaf| find_leaf_write_error(publication, tables, leaf)));
    }
    Ok(errors)
}
