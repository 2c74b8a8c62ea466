//! Checks the servers, the publication and the config before `run` starts its first session.
//!
//! It reports every error at once, and creates nothing unless the servers have passed their checks.

use std::collections::{HashMap, HashSet};
use std::future::ready;

use tokio::sync::OnceCell;

use super::catalog_reader::CatalogReader;
use super::kafka_check::{KafkaCheckScope, check_kafka_cluster};
use super::paused_tables::read_paused_tables;
use super::pipeline::Pipeline;
use super::preflight::{self, PreflightOptions};
use super::publication::{FilterVerifier, create};
use super::rule_check::RuleChecker;
use super::state_access::open_state_reader;
use crate::config::Config;
use crate::error::{Error, ErrorCode, ErrorKind, Result};
use crate::model::checkpoint::DatabaseIdentity;
use crate::model::pause::{add_pause_offer, find_pausable_table};
use crate::model::pipeline_state::PipelineState;
use crate::model::row::TableName;
use crate::policy::ResolvedCatalog;
use crate::postgres::catalog::check_server_version;
use crate::postgres::{ReplicationConnection, SqlConnection, slot};
use crate::registry::SchemaRegistry;

pub struct SetupResult {
    pub errors: Vec<Error>,
    /// Empty if it could not be read.
    pub state: PipelineState,
    /// The connections that passed the checks, for the first session. A standby's are not kept, because a session must
    /// pin its server before it connects.
    pub connections: Option<(SqlConnection, ReplicationConnection)>,
}

/// If `new_tables` is not empty and both servers pass, it also creates the publication for those tables.
pub async fn check_setup(
    pipeline: &Pipeline,
    registry: &SchemaRegistry,
    is_slot_temporary: bool,
    new_tables: &[TableName],
) -> SetupResult {
    let stored_state = OnceCell::new();
    let get_state = || stored_state.get_or_init(|| read_stored_state(pipeline, registry));
    let check_postgres = async {
        let (sql, publication) = (pipeline.connect_options.connect_sql().await?, pipeline.get_publication_name()?);
        let is_restart = async {
            let checkpoint = get_state().await.as_ref().ok().and_then(|state| state.checkpoint.as_ref());
            checkpoint.is_some_and(|stored| stored.lsn.is_some() && stored.publication == publication)
        };
        let options = PreflightOptions {
            is_slot_temporary,
            creates_publication: !new_tables.is_empty(),
            ..build_preflight_options(pipeline, publication)
        };
        let (server_check, database) = tokio::try_join!(
            biased;
            check_server(pipeline, &sql, &options, is_restart),
            DatabaseIdentity::read_current(&sql)
        )?;
        Ok((database, sql, server_check))
    };
    let (_, postgres, registry_result) = tokio::join!(get_state(), check_postgres, registry.check_connection());
    let mut errors = Vec::new();
    let postgres = collect_error(postgres, &mut errors);
    let state = stored_state.into_inner().and_then(|state| collect_error(state, &mut errors)).unwrap_or_default();
    collect_error(registry_result, &mut errors);
    let Some((database, sql, (server_errors, replication))) = postgres else {
        return SetupResult { errors, state, connections: None };
    };
    errors.splice(..0, server_errors);
    if let Some(recorded) = state.checkpoint.as_ref().map(|checkpoint| &checkpoint.database)
        && !recorded.is_same_as(&database)
        && recorded.name != database.name
    {
        let cause =
            format!("the name {} belongs to a pipeline that reads the database {}", pipeline.name, recorded.name);
        errors.push(Error::new(ErrorCode::DatabaseMismatch, cause, "give this pipeline another --name"));
    }
    let table_errors = find_table_errors(pipeline, &sql, new_tables, errors.is_empty(), &state, registry).await;
    errors.extend(table_errors.unwrap_or_else(|error| vec![error]));
    let replication = replication.filter(|_| !pipeline.connect_options.prefers_standby());
    SetupResult { errors, state, connections: replication.map(|replication| (sql, replication)) }
}

/// Returns what prevents the server from streaming the existing `publication` through a new persistent slot.
pub async fn find_server_errors(pipeline: &Pipeline, sql: &SqlConnection, publication: &str) -> Result<Vec<Error>> {
    Ok(check_server(pipeline, sql, &build_preflight_options(pipeline, publication), ready(false)).await?.0)
}

/// As [`find_server_errors`], for a slot that replaces Debezium's. That slot already retains WAL, and its publication
/// already makes the same writes fail.
pub async fn find_takeover_server_errors(pipeline: &Pipeline, sql: &SqlConnection) -> Result<Vec<Error>> {
    let options = build_preflight_options(pipeline, pipeline.get_publication_name()?);
    Ok(check_server(pipeline, sql, &PreflightOptions { allows_unbounded_wal: true, ..options }, ready(true)).await?.0)
}

fn collect_error<T>(result: Result<T>, errors: &mut Vec<Error>) -> Option<T> {
    result.map_err(|error| errors.push(error)).ok()
}

fn build_preflight_options<'a>(pipeline: &'a Pipeline, publication_name: &'a str) -> PreflightOptions<'a> {
    PreflightOptions {
        slot_name: &pipeline.slot_name,
        publication_name,
        allows_unbounded_wal: pipeline.config.postgres.unbounded_wal,
        is_slot_temporary: false,
        creates_publication: false,
    }
}

/// Returns the errors, or if there are none the replication connection that the last check has opened.
async fn check_server(
    pipeline: &Pipeline,
    sql: &SqlConnection,
    options: &PreflightOptions<'_>,
    is_restart: impl Future<Output = bool>,
) -> Result<(Vec<Error>, Option<ReplicationConnection>)> {
    check_server_version(sql, &pipeline.config)?;
    let (mut errors, iam_error, has_unsynchronized_standbys) = tokio::try_join!(
        biased;
        preflight::run_preflight(sql, options, is_restart),
        preflight::check_iam_replication(sql, &pipeline.config.postgres),
        slot::has_unsynchronized_standbys(sql)
    )?;
    errors.extend(pipeline.find_outbox_error(sql));
    errors.extend(iam_error);
    if has_unsynchronized_standbys {
        tracing::warn!(
            event = "standbys_unsynchronized",
            mend = "list the slots of those that may take over in synchronized_standby_slots",
            "the stream can get ahead of this server's standbys, so a failover may need a resync"
        );
    }
    if pipeline.connect_options.prefers_standby() && !sql.is_standby() {
        tracing::warn!(
            event = "primary_selected",
            mend = "to move to a standby, list one, and run `pgsluice teardown` while the pipeline is stopped",
            "reading from the primary, because it has the slot or no standby is listed"
        );
    }
    if !errors.is_empty() {
        return Ok((errors, None));
    }
    // No query reveals pg_hba.conf's replication entries, or a pooler that accepts only SQL connections.
    let replication = collect_error(pipeline.connect_options.connect_replication().await, &mut errors);
    Ok((errors, replication))
}

/// State that cannot be parsed is not a setup error: the process starts, and reports it as blocked.
async fn read_stored_state(pipeline: &Pipeline, registry: &SchemaRegistry) -> Result<PipelineState> {
    let state = open_state_reader(pipeline).await?.and_then(|reader| reader.build_state().ok()).unwrap_or_default();
    let fingerprint = state.checkpoint.as_ref().and_then(|checkpoint| checkpoint.registry_fingerprint.as_ref());
    if let Some(fingerprint) = fingerprint.filter(|_| registry.is_embedded()) {
        // The session checks this schema. Its topic is read meanwhile, and an error is left to the session.
        let (registry, schema_id) = (registry.clone(), fingerprint.schema_id);
        tokio::spawn(async move { registry.find_schema(schema_id).await });
    }
    Ok(state)
}

pub async fn find_table_errors(
    pipeline: &Pipeline,
    sql: &SqlConnection,
    new_tables: &[TableName],
    are_servers_ready: bool,
    state: &PipelineState,
    registry: &SchemaRegistry,
) -> Result<Vec<Error>> {
    let (publication, config, stored) = (pipeline.get_publication_name()?, &pipeline.config, state.list_definitions());
    let rule_check = RuleChecker::new(pipeline, registry, state, false);
    rule_check.check_sections(new_tables)?;
    let mut errors = match new_tables {
        [] => Vec::new(),
        _ if are_servers_ready => create::create_publication(sql, publication, new_tables).await?,
        _ => create::find_creation_errors(sql, publication, new_tables).await?,
    };
    let mut reader = CatalogReader::new(sql, publication, config.clone(), state).await?;
    let poll_result = match are_servers_ready {
        true => rule_check.poll_catalog(&mut reader, sql).await,
        false => reader.poll_catalog(sql).await,
    };
    // The preflight has reported a missing publication, and the first session reports any other error.
    let Ok((Some(catalog), _)) = poll_result else {
        if are_servers_ready {
            // The poll may have failed inside its transaction, and that session uses the same connection.
            _ = sql.batch_execute("ROLLBACK").await;
        }
        return Ok(errors);
    };
    errors.extend(catalog.iter_unmatched_rules().cloned());
    collect_error(rule_check.check_lost_rules(&catalog).await, &mut errors);
    let is_loaded = |name: &TableName| catalog.tables.get(name).is_some_and(|table| table.get_settings(config).load);
    let unreadable =
        preflight::find_unreadable_tables(sql, publication, |table, column| catalog.is_column_withheld(table, column))
            .await?;
    errors.extend(unreadable.into_iter().filter(|(name, _)| is_loaded(name)).map(|(_, error)| error));
    let mut filter_verifier = FilterVerifier::new(&stored);
    for table in catalog.tables.values() {
        let config_error =
            table.error.clone().filter(|error| error.kind == ErrorKind::Usage && !errors.contains(error));
        errors.extend(config_error);
        collect_error(filter_verifier.check_table(sql, publication, table).await, &mut errors);
    }
    errors.extend(check_unmatched_sections(config, &catalog));
    // A pipeline that has started blocks on a rejected topic instead, so that its table can be paused.
    if !state.has_started() {
        errors.extend(check_kafka_cluster(pipeline, &catalog, state, KafkaCheckScope::Topics).await.errors);
    }
    if state.has_started() && !errors.is_empty() {
        let paused_tables = read_paused_tables(pipeline, state).await?;
        errors.retain(|error| !find_pausable_table(error).is_some_and(|table| paused_tables.contains(&table)));
        let is_published =
            |error: &Error| find_pausable_table(error).is_some_and(|table| catalog.tables.contains_key(&table));
        errors =
            errors.into_iter().map(|error| if is_published(&error) { add_pause_offer(error) } else { error }).collect();
    }
    Ok(errors)
}

/// Logs the sections without rules that match no table. `[rules]` ignores case and a section's name does not, so it
/// returns an error for a section that omits fields of a table which is sent under another spelling.
fn check_unmatched_sections(config: &Config, catalog: &ResolvedCatalog) -> Vec<Error> {
    let to_lowercase = |name: &TableName| name.to_unquoted().to_lowercase();
    let unconfigured = catalog.tables.values().filter(|table| table.bindings.is_empty());
    let unconfigured: HashMap<_, _> = unconfigured.map(|table| (to_lowercase(&table.name), &table.name)).collect();
    let mut errors = Vec::new();
    let bindings = catalog.tables.values().flat_map(|table| &table.bindings);
    let matched: HashSet<_> = bindings.map(|binding| &binding.section).collect();
    for (section, settings) in config.tables.iter() {
        if settings.has_rules() || matched.contains(section) {
            continue;
        }
        if let Some(table) = unconfigured.get(&to_lowercase(section))
            && config.get_message_options(settings).has_shaped_values()
        {
            let cause = format!("the config selects fields for {section}, but the table's name is {table}");
            errors.push(Error::new(ErrorCode::RuleTableUnmatched, cause, "correct the name").with_table(section));
        } else {
            tracing::warn!(
                event = "table_config_unmatched",
                table = %section,
                "the config has settings for a table that is not in the publication"
            );
        }
    }
    errors
}
