//! Rejects a catalog that would send what the pipeline has withheld so far.
//!
//! The config may be missing, truncated or another pipeline's. So a rule that the state records ends only through
//! `run --drop-rules`, or through an `apply` that read the same rules as this process.

mod authorization;
mod recovery;

use std::collections::{BTreeMap, HashSet};

pub use self::authorization::{authorize_dropped_rules, hash_rules};
use self::authorization::{log_dropped_rules, remove_authorized_tables};
use self::recovery::RuleRecovery;
use super::catalog_reader::CatalogReader;
use super::pipeline::Pipeline;
use super::topic_columns::format_topic_pattern;
use crate::error::{Error, ErrorCode, Result, log_error};
use crate::model::definition::TableDefinition;
use crate::model::pipeline_state::PipelineState;
use crate::model::row::TableName;
use crate::model::rules_version::RulesVersion;
use crate::model::snapshot::Snapshot;
use crate::policy::ResolvedCatalog;
use crate::policy::lost_rules::EnforcedRules;
use crate::postgres::SqlConnection;
use crate::registry::SchemaRegistry;

/// How many tables an error names.
const LISTED_TABLE_COUNT: usize = 5;

pub struct RuleChecker {
    pipeline: Pipeline,
    registry: SchemaRegistry,
    enforced_rules: EnforcedRules,
    /// The state has been lost, and `--adopt-slot` has replaced it.
    is_adopted: bool,
    /// The slot was created after the state was lost.
    is_slot_replaced: bool,
    stored_version: Option<RulesVersion>,
    /// The tables and columns that this session has logged as unconfirmed.
    logged_columns: HashSet<(TableName, String)>,
}

impl RuleChecker {
    pub fn new(
        pipeline: &Pipeline,
        registry: &SchemaRegistry,
        state: &PipelineState,
        has_pending_adoption: bool,
    ) -> Self {
        let checkpoint = state.checkpoint.as_ref();
        Self {
            pipeline: pipeline.clone(),
            registry: registry.clone(),
            enforced_rules: EnforcedRules::from_state(state),
            is_adopted: has_pending_adoption || checkpoint.is_some_and(|checkpoint| checkpoint.is_adopted),
            is_slot_replaced: checkpoint.is_some_and(|checkpoint| checkpoint.slot_claim.is_some()),
            stored_version: checkpoint.and_then(|checkpoint| checkpoint.rules_version),
            logged_columns: HashSet::new(),
        }
    }

    /// Polls `reader`. A table that is new to the state and has topics is limited to the columns that those contain.
    /// That limit is part of its definition, so it is stored before any of its rows.
    pub async fn poll_catalog(
        &self,
        reader: &mut CatalogReader,
        sql: &SqlConnection,
    ) -> Result<(Option<ResolvedCatalog>, Snapshot)> {
        let recovery = RuleRecovery {
            pipeline: &self.pipeline,
            registry: &self.registry,
            sql,
            is_adopted: self.is_adopted,
            is_first_catalog: self.is_adopted && self.enforced_rules.is_empty(),
            is_slot_replaced: self.is_slot_replaced,
        };
        let (mut polled, mut inspected_oids) = (reader.poll_catalog(sql).await?, HashSet::new());
        while let Some(catalog) = &polled.0 {
            let mut tables = self.enforced_rules.find_new_tables(catalog);
            tables.retain(|table| inspected_oids.insert(table.oid));
            if !tables.is_empty() {
                // A table that replaces another in its topic has not written that topic's records.
                let format_pattern = |table: &TableDefinition| format_topic_pattern(&self.pipeline.name, table);
                let recorded = self.enforced_rules.list_definitions().filter(|table| table.tenant_index.is_none());
                let recorded_topics: HashSet<_> = recorded.map(format_pattern).collect();
                tables.retain(|table| !recorded_topics.contains(&format_pattern(table)));
            }
            let confirmed = recovery.find_confirmed_columns(&tables).await?;
            if confirmed.is_empty() {
                break;
            }
            reader.withhold_unconfirmed_columns(confirmed);
            polled = reader.poll_catalog(sql).await?;
        }
        if let Some(catalog) = &mut polled.0 {
            catalog.newly_unrestricted_tables =
                self.enforced_rules.find_newly_unrestricted_tables(catalog, &self.pipeline.config);
        }
        Ok(polled)
    }

    /// Fails if `catalog` has lost a rule without authorization.
    pub async fn check_lost_rules(&self, catalog: &ResolvedCatalog) -> Result<()> {
        let mut lost_rules = self.enforced_rules.find_lost_rules(catalog, &self.pipeline.config);
        if lost_rules.is_empty() || self.pipeline.drop_rules {
            return Ok(());
        }
        remove_authorized_tables(&mut lost_rules, &self.pipeline, self.stored_version).await?;
        if lost_rules.is_empty() { Ok(()) } else { Err(build_lost_rules_error(&lost_rules)) }
    }

    /// For a caller that is about to publish `tables`, and so has no catalog to check yet.
    pub fn check_sections(&self, tables: &[TableName]) -> Result<()> {
        let has_lost_section = |table: &&TableName| {
            let had_rules = self.enforced_rules.get_definition(table).is_some_and(|stored| stored.is_restricted);
            had_rules && self.pipeline.config.tables.is_empty() && !self.pipeline.drop_rules
        };
        let lost_rules =
            tables.iter().filter(has_lost_section).map(|table| (table.clone(), vec!["its section".to_owned()]));
        let lost_rules: BTreeMap<_, _> = lost_rules.collect();
        if lost_rules.is_empty() { Ok(()) } else { Err(build_lost_rules_error(&lost_rules)) }
    }

    /// Makes `catalog` the one that later catalogs are compared with.
    pub fn accept_catalog(&mut self, catalog: &ResolvedCatalog) {
        log_dropped_rules(&self.enforced_rules.find_lost_rules(catalog, &self.pipeline.config));
        self.enforced_rules.apply_catalog(catalog);
        for (name, table) in &catalog.tables {
            let mut columns = table.list_unconfirmed_columns();
            columns.retain(|column| table.withheld_columns.iter().any(|(_, withheld)| withheld == column));
            columns.retain(|&column| self.logged_columns.insert((name.clone(), column.to_owned())));
            if !columns.is_empty() {
                let error = table.build_unconfirmed_error(&format!("the columns {:?}", Vec::from_iter(columns)));
                log_error!(
                    warn,
                    error.with_table(name),
                    event = "columns_unconfirmed",
                    "withholding unconfirmed columns"
                );
            }
        }
    }
}

fn build_lost_rules_error(lost_rules: &BTreeMap<TableName, Vec<String>>) -> Error {
    let listed =
        lost_rules.iter().take(LISTED_TABLE_COUNT).map(|(table, rules)| format!("{table} ({})", rules.join(", ")));
    let unlisted_count = lost_rules.len().saturating_sub(LISTED_TABLE_COUNT);
    let listed = listed.chain((unlisted_count > 0).then(|| format!("{unlisted_count} more tables")));
    Error::new(
        ErrorCode::RulesLost,
        format!(
            "the config has lost rules that the pipeline's state records for {}",
            Vec::from_iter(listed).join(", ")
        ),
        "restore the config file, or name it with --config. To remove those rules and send what they withheld, run \
         `pgsluice apply` with the edited file and the brokers, or start once with `pgsluice run --drop-rules`",
    )
}
