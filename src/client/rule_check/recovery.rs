//! Decides what a table may send if the state has no record of it, but its topics have records.
//!
//! Only the state records which columns are withheld because they are new, and which keep a rule under an earlier name.
//! So where a topic shows that a column was not sent unmasked, that column is withheld. Where neither the topics nor
//! the catalog can show it, the pipeline stops until the operator confirms with `--drop-rules`.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::client::pipeline::Pipeline;
use crate::client::topic_columns::{FieldMaskingKind, TopicColumns, has_non_null_values, read_topic_columns};
use crate::error::{Error, ErrorCode, Result};
use crate::model::definition::{ColumnDefinition, TableDefinition};
use crate::postgres::SqlConnection;
use crate::postgres::catalog::find_renamed_columns;
use crate::postgres::ddl_history::{read_altered_columns, read_renamed_tables};
use crate::postgres::slot::ReplicationSlot;
use crate::registry::SchemaRegistry;

/// How many tables and columns an error names.
const LISTED_OBJECT_COUNT: usize = 20;

pub(super) struct RuleRecovery<'a> {
    pub pipeline: &'a Pipeline,
    pub registry: &'a SchemaRegistry,
    pub sql: &'a SqlConnection,
    /// The state was lost at some time, and `--adopt-slot` has replaced it.
    pub is_adopted: bool,
    /// This is the first catalog since that adoption.
    pub is_first_catalog: bool,
    /// The slot was created after the state was lost.
    pub is_slot_replaced: bool,
}

/// One table, with what its topics and the catalog show of its history.
struct TableHistory<'a> {
    table: &'a TableDefinition,
    topic_columns: TopicColumns,
    /// Includes the dropped columns.
    altered_numbers: &'a [i16],
}

impl RuleRecovery<'_> {
    /// By the OID that rules are bound to, the only columns that may be sent until the config names others. It omits
    /// the tables that need no such limit. Fails if something that would be sent may have been withheld.
    pub async fn find_confirmed_columns(
        &self,
        tables: &[&Arc<TableDefinition>],
    ) -> Result<HashMap<u32, HashSet<String>>> {
        if tables.is_empty() {
            return Ok(HashMap::new());
        }
        let (by_table, tables_without_topics) =
            read_topic_columns(self.pipeline, self.registry, tables, self.is_adopted).await?;
        let table_oids = Vec::from_iter(by_table.iter().map(|(table, _)| table.oid));
        let altered_columns = read_altered_columns(self.sql, &table_oids).await?;
        let has_original_slot = self.has_original_slot().await?;

        let mut unverifiable = Vec::new();
        let mut by_bound_oid: HashMap<u32, (Option<i64>, Option<HashSet<String>>)> = HashMap::new();
        for (table, mut topic_columns) in by_table {
            topic_columns.resolve_digests(self.sql, table).await;
            let altered_numbers = altered_columns.get(&table.oid).map_or(&[][..], Vec::as_slice);
            let mut history = TableHistory { table, topic_columns, altered_numbers };
            let mut columns = self.check_column_names(&mut history, has_original_slot).await?;
            let confirmed = history.confirm_columns(self.pipeline.config.has_rules());
            if self.is_first_catalog && !self.pipeline.config.has_section_rules() {
                columns.extend(self.find_unproven_columns(&history, confirmed.as_ref()).await);
            }
            let format_column = |(name, reason)| format!("column {name:?} of {} {reason}", table.name);
            unverifiable.extend(columns.into_iter().map(format_column));

            // Partitions share their root's binding, which takes the evidence of the one that was written last.
            let (bound_oids, position) =
                (table.bindings.iter().map(|binding| binding.oid), history.topic_columns.position);
            for oid in bound_oids.chain(table.bindings.is_empty().then_some(table.oid)) {
                if by_bound_oid.get(&oid).is_none_or(|(latest_position, _)| *latest_position < position) {
                    by_bound_oid.insert(oid, (position, confirmed.clone()));
                }
            }
        }
        let confirmed: HashMap<_, _> =
            by_bound_oid.into_iter().filter_map(|(oid, (_, columns))| Some((oid, columns?))).collect();

        if !self.pipeline.config.has_section_rules() && (self.is_first_catalog || !confirmed.is_empty()) {
            let format_table =
                |table: &&TableDefinition| format!("table {} has no topic and may have been held", table.name);
            unverifiable.extend(tables_without_topics.iter().map(format_table));
        }
        if self.is_first_catalog {
            unverifiable.extend(self.find_renamed_tables(tables, &tables_without_topics, has_original_slot).await?);
        }
        if unverifiable.is_empty() || self.pipeline.drop_rules {
            Ok(confirmed)
        } else {
            Err(build_unverifiable_error(&unverifiable))
        }
    }

    /// Whether the slot still retains the catalog rows that were replaced after the pipeline last ran.
    async fn has_original_slot(&self) -> Result<bool> {
        let slot = ReplicationSlot::find_slot(self.sql, &self.pipeline.slot_name).await?;
        Ok(!self.is_slot_replaced && slot.is_some_and(|slot| !slot.is_lost))
    }

    /// Records carry no column numbers, so a withheld column that takes another's name looks like that other column.
    /// This removes such columns from `history`. It returns, with a reason, each one that cannot be withheld that way.
    async fn check_column_names<'t>(
        &self,
        history: &mut TableHistory<'t>,
        has_original_slot: bool,
    ) -> Result<Vec<(&'t str, &'static str)>> {
        let (table, has_rules) = (history.table, self.pipeline.config.has_rules());
        let candidates = Vec::from_iter(table.columns.iter().filter(|column| history.may_have_taken_name(column)));
        if candidates.is_empty() {
            return Ok(Vec::new());
        }
        let numbers = Vec::from_iter(candidates.iter().map(|column| column.number));
        let renamed_numbers = find_renamed_columns(self.sql, table.oid, &numbers).await?;
        // A rename that the pipeline has processed may have changed its schema, and written no record.
        let latest_fields = history.topic_columns.read_latest_field_names(self.registry).await?;

        let mut unverifiable = Vec::new();
        for column in candidates {
            let is_in_topic = history.topic_columns.get_masking_kind(column).is_some();
            let is_renamed = renamed_numbers.contains(&column.number)
                || (is_in_topic && latest_fields.as_ref().is_some_and(|names| !names.contains(&column.name)));
            if is_renamed && has_rules {
                history.topic_columns.remove_column(column);
            }
            // The config sends a column that it lists, even if that is unconfirmed.
            let is_listed = table.bindings.iter().any(|binding| binding.is_name_allowed(&column.name));
            let is_unverifiable = match (is_in_topic, is_renamed) {
                (false, _) => is_listed,
                (true, true) => is_listed || !has_rules,
                (true, false) => !has_original_slot,
            };
            if is_unverifiable && self.is_first_catalog {
                unverifiable.push((column.name.as_str(), "may be a withheld column that was renamed"));
            }
        }
        Ok(unverifiable)
    }

    /// A config without rules may have been lost with the state. Returns, with a reason, each column that would be
    /// sent although no record shows it unmasked.
    async fn find_unproven_columns<'t>(
        &self,
        history: &TableHistory<'t>,
        confirmed: Option<&HashSet<String>>,
    ) -> Vec<(&'t str, &'static str)> {
        let (table, topic_columns) = (history.table, &history.topic_columns);
        let mut unproven = Vec::new();
        for column in table.columns.iter().filter(|column| confirmed.is_none_or(|names| names.contains(&column.name))) {
            let reason = match topic_columns.get_masking_kind(column) {
                None => "is not in its topic and may have been withheld",
                Some(FieldMaskingKind::Unknown) if has_non_null_values(self.sql, table, column).await => {
                    "has no value in its topic's latest records and may have been masked"
                }
                Some(_) => continue,
            };
            unproven.push((column.name.as_str(), reason));
        }
        unproven
    }

    /// Describes each table that may have been renamed after its last record, so that the topic with its name is
    /// missing or was written by another table.
    async fn find_renamed_tables(
        &self,
        tables: &[&Arc<TableDefinition>],
        tables_without_topics: &[&TableDefinition],
        has_original_slot: bool,
    ) -> Result<Vec<String>> {
        let slot_name = has_original_slot.then_some(self.pipeline.slot_name.as_str());
        let table_oids = Vec::from_iter(tables.iter().map(|table| table.oid));
        let is_recent_by_oid = read_renamed_tables(self.sql, &table_oids, slot_name).await?;
        let oids_without_topics: HashSet<u32> = tables_without_topics.iter().map(|table| table.oid).collect();
        let renamed = tables.iter().filter(|table| {
            is_recent_by_oid
                .get(&table.oid)
                .is_some_and(|&is_recent| is_recent || oids_without_topics.contains(&table.oid))
        });
        Ok(renamed.map(|table| format!("table {} may have had rules under another name", table.name)).collect())
    }
}

impl TableHistory<'_> {
    fn is_original(&self, column: &ColumnDefinition) -> bool {
        !self.altered_numbers.contains(&column.number)
    }

    /// Whether another column can have had the name of `column` before it. If the topic has that name, the chain of
    /// renames must end at a column that was dropped, or whose present name the topic does not show unmasked.
    fn may_have_taken_name(&self, column: &ColumnDefinition) -> bool {
        let is_sent_unmasked = |number: i16| {
            let other = self.table.columns.iter().find(|other| other.number == number && other.masking.is_none());
            let form = other.and_then(|other| self.topic_columns.get_masking_kind(other));
            matches!(form, Some(FieldMaskingKind::Unmasked | FieldMaskingKind::Unknown))
        };
        let is_in_topic = self.topic_columns.get_masking_kind(column).is_some();
        let may_be_former_holder =
            |&number: &i16| number != column.number && !(is_in_topic && is_sent_unmasked(number));
        !self.is_original(column) && self.altered_numbers.iter().any(may_be_former_holder)
    }

    /// None if the config alone may decide which of the table's columns are sent.
    fn confirm_columns(&self, config_has_rules: bool) -> Option<HashSet<String>> {
        let (table, topic_columns) = (self.table, &self.topic_columns);
        let is_masked = |column| {
            matches!(topic_columns.get_masking_kind(column), Some(FieldMaskingKind::Masked | FieldMaskingKind::Digest))
        };
        let has_masks = table.columns.iter().any(|column| column.masking.is_some() || is_masked(column));
        let is_confirmed = |column: &&ColumnDefinition| match topic_columns.get_masking_kind(column) {
            // Only a rename can have given a column a mask that the config does not show. A registered schema
            // without records is usually that of an interrupted first start, and gives no reason to suspect one.
            Some(FieldMaskingKind::Unknown) => {
                !has_masks || self.is_original(column) || topic_columns.position.is_none()
            }
            form => form == Some(FieldMaskingKind::Unmasked),
        };
        let (confirmed, unconfirmed): (Vec<_>, Vec<_>) = table.columns.iter().partition(is_confirmed);
        // An unconfirmed column that is older than the records shows that the table had rules.
        let last_in_topic = table.columns.iter().rfind(|column| topic_columns.get_masking_kind(column).is_some());
        let last_number = last_in_topic.map_or(0, |column| column.number);
        let was_protected = |column: &&ColumnDefinition| column.number <= last_number || self.is_original(column);
        let is_limited = if config_has_rules {
            table.is_restricted || !unconfirmed.is_empty()
        } else {
            unconfirmed.iter().any(was_protected)
        };
        is_limited.then(|| confirmed.into_iter().map(|column| column.name.clone()).collect())
    }
}

fn build_unverifiable_error(descriptions: &[String]) -> Error {
    let mut listed = descriptions[..descriptions.len().min(LISTED_OBJECT_COUNT)].join("; ");
    if descriptions.len() > LISTED_OBJECT_COUNT {
        listed += &format!("; and {} more", descriptions.len() - LISTED_OBJECT_COUNT);
    }
    Error::new(
        ErrorCode::RulesUnverifiable,
        format!("the state does not record which rules were in force: {listed}"),
        "if the config file was lost, restore it. Otherwise add rules for those that must be withheld, and start once \
         with `pgsluice run --drop-rules` to send the rest",
    )
}
