//! The request by which `apply` allows a pipeline to drop rules.
//!
//! It names tables, is valid only for a config with exactly the rules that `apply` read, and expires as
//! [`RulesVersion`] describes.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::client::catalog_reader::read_resolved_catalog;
use crate::client::pipeline::Pipeline;
use crate::config::Config;
use crate::error::{Error, ErrorCode, Result};
use crate::model::control_request::ControlRequest;
use crate::model::definition::TableDefinition;
use crate::model::pipeline_state::PipelineState;
use crate::model::row::TableName;
use crate::model::rules_version::RulesVersion;
use crate::policy::lost_rules::EnforcedRules;
use crate::postgres::SqlConnection;
use crate::state::ControlReader;
use crate::state::v1::serialize_rules;

const KAFKA_TIMEOUT: Duration = Duration::from_secs(5);

/// Tells the pipeline to reread its config, and that the rules which this config lacks are removed on purpose.
/// `state` is from before the publication was changed.
pub async fn authorize_dropped_rules(pipeline: &Pipeline, sql: &SqlConnection, state: &PipelineState) -> Result<()> {
    let mut rule_hashes = Vec::new();
    // A command that has found no config file must not end any rule.
    if !pipeline.config.has_no_tables_or_rules() {
        let (publication, config) = (pipeline.get_publication_name()?, &pipeline.config);
        let catalog = read_resolved_catalog(sql, publication, config.clone(), state).await?;
        let (enforced, rules_hash) = (EnforcedRules::from_state(state), hash_rules(config));
        let lost_rules = enforced.find_lost_rules(&catalog, config);
        log_dropped_rules(&lost_rules);
        // A process that still has the old config withholds a column that was just added to the column list.
        let has_new_column = |table: &TableDefinition| {
            let stored = enforced.get_definition(&table.name).filter(|stored| stored.is_restricted);
            stored.is_some_and(|stored| {
                table.columns.iter().any(|column| stored.columns.iter().all(|old| old.name != column.name))
            })
        };
        let tables =
            catalog.tables.values().filter(|table| lost_rules.contains_key(&table.name) || has_new_column(table));
        rule_hashes.extend(tables.map(|table| hash_table(&table.name, rules_hash)));
    }
    let (request, cluster) = (ControlRequest::DropRules { rule_hashes }, pipeline.build_cluster()?);
    match tokio::time::timeout(KAFKA_TIMEOUT, request.send_to_pipeline(&cluster, &pipeline.name)).await {
        Ok(result) => result.map(drop),
        Err(_) => {
            let cause = format!("Kafka did not respond within {KAFKA_TIMEOUT:?}");
            Err(Error::without_mend(ErrorCode::KafkaUnavailable, cause))
        }
    }
}

/// Removes from `lost_rules` the tables that the last `apply` has authorized, unless that authorization has expired.
/// The request may be completed already, because a ConfigMap can reach the process later.
pub(super) async fn remove_authorized_tables(
    lost_rules: &mut BTreeMap<TableName, Vec<String>>,
    pipeline: &Pipeline,
    stored_version: Option<RulesVersion>,
) -> Result<()> {
    let control = ControlReader::open_topic(&pipeline.build_cluster()?, &pipeline.name, 0).await?;
    let version = RulesVersion::from_previous(stored_version, hash_rules(&pipeline.config), control.end_offset);
    let last_request = control.pending_requests.iter().rev().find_map(|(offset, request)| match request {
        ControlRequest::DropRules { rule_hashes } => Some((*offset, rule_hashes)),
        _ => None,
    });
    if let Some((_, rule_hashes)) = last_request.filter(|(offset, _)| version.is_authorization_current(*offset)) {
        let authorized: HashSet<_> = rule_hashes.iter().collect();
        lost_rules.retain(|table, _| !authorized.contains(&hash_table(table, version.hash)));
    }
    Ok(())
}

/// It is stored in the checkpoint and, through [`hash_table`], in the control topic, so it must never change.
pub fn hash_rules(config: &Config) -> u64 {
    xxh3_64(&serialize_rules(config))
}

fn hash_table(table: &TableName, rules_hash: u64) -> u64 {
    xxh3_64_with_seed(table.to_string().as_bytes(), rules_hash)
}

pub(super) fn log_dropped_rules(lost_rules: &BTreeMap<TableName, Vec<String>>) {
    for (table, rules) in lost_rules {
        tracing::warn!(event = "rules_dropped", %table, rules = rules.join(", "), "dropping rules");
    }
}
