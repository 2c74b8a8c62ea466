//! Checks the server, the role and the publication before streaming. It reports all errors at once and changes nothing.

mod privileges;
mod rds;
mod slot_server;
mod standby;
mod standby_settings;
mod wal_position;

pub use privileges::find_unreadable_tables;
pub use rds::check_iam_replication;

pub use slot_server::{find_server_mismatch, read_standby_name, refuse_standby};
pub use standby::check_synchronous_standby;

use tokio_postgres::types::Type;

use super::catalog_reader::read_write_errors;
use crate::error::{Error, ErrorCode, Result, log_error};
use crate::model::quote::{quote_ident, quote_list, quote_literal};
use crate::postgres::SqlConnection;
use crate::postgres::catalog::build_name_sql;

#[derive(Clone, Copy, Debug)]
pub struct PreflightOptions<'a> {
    pub slot_name: &'a str,
    pub publication_name: &'a str,
    /// The user accepts a slot that can fill the server's disk.
    pub allows_unbounded_wal: bool,
    /// The slot is dropped when its connection closes.
    pub is_slot_temporary: bool,
    /// The publication will be created if it is missing.
    pub creates_publication: bool,
}

/// Must run before the replication connection is opened, because it counts the free walsenders.
/// If `is_restart` yields true, the writes that the publication makes fail are logged and not returned.
pub async fn run_preflight(
    sql: &SqlConnection,
    options: &PreflightOptions<'_>,
    is_restart: impl Future<Output = bool>,
) -> Result<Vec<Error>> {
    let (mut errors, privilege_error, write_errors) = tokio::try_join!(
        biased;
        check_server_settings(sql, options),
        privileges::check_replication_privilege(sql),
        read_write_errors(sql, options.publication_name)
    )?;
    errors.extend(privilege_error);
    let is_restart = write_errors.as_ref().is_some_and(|errors| !errors.is_empty()) && is_restart.await;
    match write_errors {
        // Stopping a pipeline that already streams the publication would fix no write, and its slot would retain WAL.
        Some(write_errors) if is_restart => {
            for error in write_errors {
                log_error!(warn, error, event = "publication_breaks_writes", "the publication makes writes fail");
            }
        }
        Some(write_errors) => errors.extend(write_errors),
        None if options.creates_publication => {}
        None => errors.push(build_missing_publication_error(sql, options.publication_name).await?),
    }
    Ok(errors)
}

pub(crate) async fn check_server_settings(sql: &SqlConnection, options: &PreflightOptions<'_>) -> Result<Vec<Error>> {
    let query = "SELECT current_setting('wal_level') AS wal_level,
            current_setting('effective_wal_level', true) AS effective_wal_level,
            current_setting('max_slot_wal_keep_size') = '-1' AS unlimited_wal,
            current_setting('max_replication_slots')::int8 AS max_slots,
            current_setting('max_wal_senders')::int8 AS max_senders,
            (SELECT count(*) FROM pg_replication_slots) AS slot_count,
            (SELECT count(*) FROM pg_stat_replication) AS sender_count,
            (SELECT (plugin = 'pgoutput' AND database = current_database()) IS TRUE
             FROM pg_replication_slots WHERE slot_name = $1::text) AS is_slot_usable";
    let read_settings =
        async { Result::<_>::Ok(sql.query_typed_one(query, &[(&options.slot_name, Type::TEXT)]).await?) };
    let (row, synchronous_standby_error) = tokio::try_join!(biased; read_settings, check_synchronous_standby(sql))?;
    let (wal_level, is_slot_usable): (&str, Option<bool>) = (row.get("wal_level"), row.get("is_slot_usable"));
    let [max_slots, max_senders, slot_count, sender_count]: [i64; 4] =
        ["max_slots", "max_senders", "slot_count", "sender_count"].map(|column| row.get(column));

    let mut errors = Vec::new();
    // From PostgreSQL 19, the first logical slot on a primary raises `replica` to `logical`, also for its standbys.
    let wal_level = row.get::<_, Option<&str>>("effective_wal_level").unwrap_or(wal_level);
    let is_raised_by_slot = sql.get_major_version() >= 19 && wal_level == "replica" && !sql.is_standby();
    if wal_level != "logical" && !is_raised_by_slot {
        let servers = if sql.is_standby() { " on the standby and on its primary" } else { "" };
        errors.push(Error::new(
            ErrorCode::LogicalDecodingDisabled,
            format!("wal_level is {wal_level}, and must be logical{servers}"),
            "ALTER SYSTEM SET wal_level = logical; then restart PostgreSQL (on RDS, set rds.logical_replication = 1)",
        ));
    } else if !sql.is_standby() {
        // Aurora's LSN functions fail under a lower `wal_level`.
        errors.extend(wal_position::check_wal_position(sql).await?);
    }
    if sql.is_standby() {
        errors.extend(standby_settings::check_standby_settings(sql, options.slot_name).await?);
    }
    errors.extend(synchronous_standby_error);
    if is_slot_usable == Some(false) {
        errors.push(Error::new(
            ErrorCode::SlotNameTaken,
            format!("the slot {} belongs to another database or another tool", quote_literal(options.slot_name)),
            "give this pipeline another --name",
        ));
    }
    if is_slot_usable.is_none() && slot_count >= max_slots {
        errors.push(Error::new(
            ErrorCode::ReplicationLimitReached,
            format!("no replication slot is free: {slot_count} of {max_slots} are in use"),
            format!(
                "drop an unused one with pg_drop_replication_slot, or ALTER SYSTEM SET max_replication_slots = {}; \
                 then restart PostgreSQL",
                max_slots + 10
            ),
        ));
    }
    if sender_count >= max_senders {
        errors.push(Error::new(
            ErrorCode::ReplicationLimitReached,
            format!("no walsender is free: {sender_count} of {max_senders} are in use"),
            format!("ALTER SYSTEM SET max_wal_senders = {}; then restart PostgreSQL", max_senders + 10),
        ));
    }
    if is_slot_usable.is_none()
        && !options.is_slot_temporary
        && !options.allows_unbounded_wal
        && row.get("unlimited_wal")
    {
        errors.push(Error::new(
            ErrorCode::WalRetentionUnbounded,
            "max_slot_wal_keep_size is unlimited, so the slot could fill the server's disk while pgsluice is down",
            "ALTER SYSTEM SET max_slot_wal_keep_size = '10GB'; SELECT pg_reload_conf(); with a size that the disk \
             can spare. Or pass --temporary for a trial, or --unbounded-wal to accept the risk",
        ));
    }
    Ok(errors)
}

async fn build_missing_publication_error(sql: &SqlConnection, publication: &str) -> Result<Error> {
    let name = build_name_sql("pubname");
    let query = format!("SELECT current_database(), ARRAY(SELECT {name} FROM pg_publication ORDER BY pubname)");
    let row = sql.query_one(&query, &[]).await?;
    let (database, existing_names): (&str, Vec<String>) = (row.get(0), row.get(1));
    let create_mend = "create it with `pgsluice run --table TABLE`, or from the config with `pgsluice apply`";
    Ok(Error::new(
        ErrorCode::PublicationMissing,
        format!("database {} has no publication {}", quote_ident(database), quote_ident(publication)),
        match quote_list(&existing_names) {
            names if names.is_empty() => create_mend.to_owned(),
            names => format!("set --publication to one that exists ({names}), or {create_mend}"),
        },
    ))
}
