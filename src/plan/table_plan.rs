//! Describes what one table sends to Kafka after `apply`. Columns, key and topic come from the predicted definition.

use std::collections::BTreeMap;

use super::changes::PlannedChanges;
use super::choice::TableChoice;
use super::effect::{PredictedTransition, predict_effect};
use super::input::PlanInput;
use super::prediction::RunPrediction;
use super::{archive, migrations};
use crate::message::{build_topic_name, render_topic_template};
use crate::model::catalog_table::CatalogColumn;
use crate::model::definition::TableDefinition;
use crate::model::mask::Mask;
use crate::model::row::TableName;
use crate::model::topic_template::TopicTemplate;

pub struct TablePlan {
    pub(super) oid: u32,
    pub table: TableName,
    pub change: TableChange,
    pub(super) columns: Vec<ColumnPlan>,
    /// Why pgsluice, and not the column list, withholds some columns.
    pub(super) pgsluice_withholding_reason: Option<&'static str>,
    /// A column that is added later is withheld until the config names it.
    pub(super) is_closed_to_new_columns: bool,
    pub(super) filter: Option<String>,
    pub(super) filter_columns: Vec<String>,
    /// An update can arrive without its unchanged out-of-line values.
    pub(super) may_reread: bool,
    /// The query planner's estimates.
    pub(super) row_count: Option<u64>,
    pub(super) matching_row_count: Option<u64>,
    pub(super) key: Vec<String>,
    pub(super) partition_columns: Vec<String>,
    /// For a table with tenants, this has the tenant column's placeholder.
    pub(super) topic: String,
    pub(super) constants: BTreeMap<String, String>,
    /// For a partitioned table or a partition: what a dropped or detached partition does to the topic.
    pub(super) archive: Option<&'static str>,
    /// How the table's settings give up exactness.
    pub(super) exactness_limits: Vec<&'static str>,
    /// The DDL statements that PostgreSQL refuses, or that make writes fail, under this entry.
    pub restrictions: Vec<String>,
    pub(super) transition: PredictedTransition,
    /// A description of `transition`.
    pub(super) effect: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TableChange {
    Added,
    Changed,
    Unchanged,
}

pub(super) struct ColumnPlan {
    pub name: String,
    pub disposition: ColumnDisposition,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ColumnDisposition {
    Sent,
    Masked(Mask),
    /// `[rules]` excludes it from the value, and exempts the key.
    KeyOnly,
    WithheldByServer,
    WithheldByPgsluice,
}

impl ColumnDisposition {
    pub fn is_sent(self) -> bool {
        matches!(self, Self::Sent | Self::Masked(_) | Self::KeyOnly)
    }
}

impl TablePlan {
    pub(super) fn new(
        input: &PlanInput,
        changes: &PlannedChanges,
        prediction: &RunPrediction,
        choice: &TableChoice,
    ) -> Self {
        let (table, tables) = (choice.table, &input.snapshot.tables);
        let settings = input.get_config().get_section_config(choice.selected.rules.get_section());
        let definition = prediction.catalog.tables.get(&table.name).map(|definition| &**definition);
        let columns = Vec::from_iter(table.columns.iter().map(|column| ColumnPlan {
            name: column.name.clone(),
            disposition: classify_column(input, choice, definition, column),
        }));
        let is_withheld_by_pgsluice =
            columns.iter().any(|column| column.disposition == ColumnDisposition::WithheldByPgsluice);
        let router = input.get_config().outbox.find_table_router(&table.name);
        let key_columns = definition.into_iter().flat_map(TableDefinition::iter_record_key_columns);
        let key = router.map_or_else(
            || key_columns.map(|column| column.name.clone()).collect(),
            |router| vec![router.key_column.clone()],
        );
        let partition_columns = definition.into_iter().flat_map(TableDefinition::iter_partition_columns);
        let topic = match router {
            Some(router) => router.describe_topic(),
            None => format_topic(input, prediction, &table.name, settings.topic.as_ref()),
        };
        let is_withheld_by_pattern = definition.is_some_and(|definition| {
            definition
                .withheld_columns
                .iter()
                .any(|(number, _)| definition.pattern_binding.find_column(*number).is_some())
        });
        let withholding_reason =
            if is_withheld_by_pattern { "[rules] excludes it" } else { choice.pgsluice_withholding_reason };
        let estimate = input.filters.estimates.get(&table.oid);
        let (transition, effect) = predict_effect(input, changes, prediction, choice);
        let change =
            if input.get_current_publication().is_none_or(|current| !current.published_tables.contains_key(&table.oid))
            {
                TableChange::Added
            } else if !matches!(transition, PredictedTransition::None | PredictedTransition::Unknown)
                || changes.changes_membership(input, table)
                || tables.list_leaves(table).iter().any(|leaf| changes.identities.contains_key(&leaf.oid))
            {
                TableChange::Changed
            } else {
                TableChange::Unchanged
            };
        Self {
            oid: table.oid,
            table: table.name.clone(),
            change,
            columns,
            pgsluice_withholding_reason: is_withheld_by_pgsluice.then_some(withholding_reason),
            is_closed_to_new_columns: choice.columns.is_closed_to_new_columns,
            filter: input.filters.planned.get(&table.oid).map(|filter| filter.text.clone()),
            filter_columns: choice.published_columns.filter_columns.clone(),
            may_reread: choice.may_reread,
            row_count: estimate
                .map(|estimate| estimate.total_count)
                .or_else(|| tables.estimate_size(table).map(|size| size.row_count)),
            matching_row_count: estimate.map(|estimate| estimate.matching_count),
            key,
            partition_columns: partition_columns.map(|column| column.name.clone()).collect(),
            topic,
            constants: settings.constants.clone(),
            archive: archive::describe_choice(table, settings),
            exactness_limits: definition.map(TableDefinition::list_exactness_limits).unwrap_or_default(),
            restrictions: migrations::list_restrictions(input, &choice.published_columns),
            transition,
            effect,
        }
    }
}

/// `definition` is None for a held table.
fn classify_column(
    input: &PlanInput,
    choice: &TableChoice,
    definition: Option<&TableDefinition>,
    column: &CatalogColumn,
) -> ColumnDisposition {
    match definition.and_then(|definition| definition.columns.iter().find(|sent| sent.number == column.number)) {
        Some(_) if definition.is_some_and(|definition| definition.pattern_binding.is_key_only(column.number)) => {
            ColumnDisposition::KeyOnly
        }
        Some(sent) => {
            sent.masking.as_ref().map_or(ColumnDisposition::Sent, |masking| ColumnDisposition::Masked(masking.mask))
        }
        None if choice.published_columns.is_column_published(column, &input.planned_options) => {
            ColumnDisposition::WithheldByPgsluice
        }
        None => ColumnDisposition::WithheldByServer,
    }
}

/// Returns the assigned topic. For a table that has tenants, is held or has a topic error, it renders `template`.
fn format_topic(
    input: &PlanInput,
    prediction: &RunPrediction,
    table: &TableName,
    template: Option<&TopicTemplate>,
) -> String {
    let tenant_column = template.and_then(TopicTemplate::get_tenant_column);
    match (prediction.topics.get(table), template) {
        (Some(Ok(topic)), _) if tenant_column.is_none() => topic.clone(),
        (_, Some(template)) => {
            let placeholder = format!("{{{}}}", tenant_column.unwrap_or_default());
            render_topic_template(template, &input.pipeline.name, table, &placeholder)
        }
        (_, None) => build_topic_name(&input.pipeline.name, table),
    }
}
