//! Lookups in the stored state that several commands share.

use std::time::Duration;

use crate::client::pipeline::Pipeline;
use crate::client::state_access;
use crate::error::{Error, ErrorCode, Result, log_error};
use crate::model::checkpoint::DatabaseIdentity;
use crate::model::pipeline_state::PipelineState;
use crate::model::row::TableName;
use crate::postgres::SqlConnection;

const KAFKA_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns the configured publication, or else the one in the checkpoint.
pub fn get_publication_name<'a>(pipeline: &'a Pipeline, state: &'a PipelineState) -> Result<&'a str> {
    pipeline
        .get_publication_name()
        .or_else(|error| state.checkpoint.as_ref().map(|checkpoint| checkpoint.publication.as_str()).ok_or(error))
}

pub fn require_table<'a>(
    table: &TableName,
    known_tables: impl Iterator<Item = &'a TableName> + Clone,
    held_tables: &[TableName],
) -> Result<()> {
    if known_tables.clone().any(|name| name == table) {
        return Ok(());
    }
    if held_tables.contains(table) {
        let cause = format!("{table} is held, because the config has rules and no section for it");
        let mend = format!("to send it, add the section [tables.{:?}] to the config", table.to_string());
        return Err(Error::new(ErrorCode::TableNotFound, cause, mend).with_table(table));
    }
    let (lowercase_name, max_distance) = (table.table.to_lowercase(), (table.table.chars().count() / 3).max(2));
    let distances = known_tables.map(|name| (strsim::levenshtein(&name.table.to_lowercase(), &lowercase_name), name));
    let mend = match distances.min().filter(|(distance, _)| *distance <= max_distance) {
        Some((_, nearest)) => format!("the nearest name is {nearest}"),
        None => "add it to the publication; `pgsluice status` lists the pipeline's tables".into(),
    };
    Err(Error::new(ErrorCode::TableNotFound, format!("{table} is not a table of this pipeline"), mend)
        .with_table(table))
}

/// Returns the state, with its record of renames and topics, if the pipeline has run on this database and Kafka is
/// reachable.
pub async fn read_state_for_plan(pipeline: &Pipeline, sql: &SqlConnection) -> Result<Option<PipelineState>> {
    if pipeline.config.kafka.brokers.is_none() {
        return Ok(None);
    }
    let read_state =
        async { state_access::open_state_reader(pipeline).await?.map(|reader| reader.build_state()).transpose() };
    let result = tokio::time::timeout(KAFKA_TIMEOUT, read_state).await.unwrap_or_else(|_| {
        Err(Error::without_mend(ErrorCode::KafkaUnavailable, format!("Kafka did not answer within {KAFKA_TIMEOUT:?}")))
    });
    let state = result.unwrap_or_else(|error| {
        log_error!(
            warn,
            error,
            event = "plan_without_state",
            "planning without Kafka, so rules match only the current table and column names"
        );
        None
    });
    let database = DatabaseIdentity::read_current(sql).await?;
    Ok(state.filter(|state| state_access::find_database_mismatch(pipeline, state, &database).is_none()))
}
