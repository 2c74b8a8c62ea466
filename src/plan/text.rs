//! Formats a plan as text for a terminal, and as a SQL script.

use std::iter::once;

use indicatif::HumanCount;

use super::access::UnownedObject;
use super::apply::{SET_INDEX_LOCK_TIMEOUT, SET_LOCK_TIMEOUT};
use super::build::PublicationPlan;
use super::effect::PredictedTransition;
use super::steps::PlanStep;
use super::table_plan::{ColumnDisposition, TableChange, TablePlan};
use crate::model::quote::quote_ident;

const ACCESS_CONTROL_NOTICE: [&str; 2] = [
    "A publication is not access control: any role with REPLICATION can read every table through another",
    "publication or output plugin. Protect that role's credentials accordingly.",
];

/// The settings of pgsluice's sessions, so that the script's session parses a row filter's literals identically.
const SCRIPT_SETTINGS: [&str; 2] = [
    "SET search_path = pg_catalog; SET standard_conforming_strings = on; SET client_encoding = 'UTF8';",
    "SET TimeZone = 'UTC'; SET DateStyle = 'ISO, MDY'; SET IntervalStyle = iso_8601; SET array_nulls = on;",
];

impl PublicationPlan {
    /// Returns the lines for each table, then the statements and the warnings.
    pub fn format_changes(&self) -> Vec<String> {
        let (name, new_marker) = (quote_ident(&self.publication_name), if self.exists { "" } else { " (new)" });
        let mut lines = vec![format!("Publication {name}{new_marker}, publishing {}", self.operations.join(", "))];
        self.tables.iter().for_each(|table| table.format_table(&mut lines));
        for table in &self.dropped_tables {
            lines.extend([String::new(), format!("- {table}")]);
            lines.push(
                "    is removed from the publication, because the config does not select it; its topic is kept".into(),
            );
        }
        lines.extend(format_block(
            "Excluded by [rules]:",
            self.excluded_tables.iter().map(ToString::to_string).collect(),
        ));
        if !self.outbox_prefixes.is_empty() {
            lines.extend([
                String::new(),
                format!("Logical decoding messages are sent if their prefix is one of {:?}", self.outbox_prefixes),
            ]);
        }
        lines.extend(format_block("Outside a transaction:", format_statements(self.steps.indexes.iter())));
        lines.extend(format_block("In one transaction:", format_statements(self.steps.iter_transaction())));
        for warning in &self.diagnostics.warnings {
            lines.extend([String::new(), format!("warning[{}]: {}", warning.code.as_str(), warning.cause)]);
            lines.extend(warning.mend.iter().map(|mend| format!("   mend: {mend}")));
        }
        lines
    }

    pub fn format_access(&self) -> Vec<String> {
        let acls = self.access.kafka_acls.iter().map(|acl| {
            format!(
                "{} {}{}: {}",
                acl.resource,
                acl.name,
                if acl.is_prefix { "*" } else { "" },
                acl.operations.join(", ")
            )
        });
        let ownership_lines = self.access.unowned_objects.iter().map(|UnownedObject { object, owner }| {
            format!("-- missing: ownership of {object}, which {} has", quote_ident(owner))
        });
        let blocks = [
            ("`apply` needs:", [self.group_grants(&self.access.apply_grants), ownership_lines.collect()].concat()),
            ("`run` needs:", self.group_grants(&self.access.run_grants)),
            ("Kafka ACLs for `run` (Delete only for `resync --purge` and `teardown --topics`):", acls.collect()),
        ];
        let mut lines: Vec<_> = blocks.into_iter().flat_map(|(title, body)| format_block(title, body)).collect();
        lines.push(String::new());
        lines.extend(ACCESS_CONTROL_NOTICE.map(String::from));
        lines
    }

    fn group_grants(&self, statements: &[String]) -> Vec<String> {
        let (missing, granted): (Vec<_>, Vec<_>) =
            statements.iter().cloned().partition(|statement| self.access.missing_grants.contains(statement));
        let groups = [("-- already granted:", granted), ("-- missing:", missing)]
            .into_iter()
            .filter(|(_, group)| !group.is_empty());
        groups.flat_map(|(title, group)| once(title.into()).chain(group)).collect()
    }

    pub fn format_summary(&self) -> String {
        let count_tables = |change| self.tables.iter().filter(|table| table.change == change).count();
        let reload_count = self.tables.iter().filter(|table| table.transition == PredictedTransition::Repair).count();
        let name = quote_ident(&self.publication_name);
        if !self.diagnostics.errors.is_empty() {
            format!("Publication {name} cannot be applied, because the plan has errors.")
        } else if self.steps.is_empty() && self.drops_rules {
            format!("Publication {name} needs no statement, but `apply` drops the rules in the warnings above.")
        } else if self.steps.is_empty() && reload_count > 0 {
            let noun = if reload_count == 1 { "table" } else { "tables" };
            format!("Publication {name} needs no statement. The pipeline will reload {reload_count} {noun}.")
        } else if self.steps.is_empty() {
            format!("No changes: publication {name} matches the config.")
        } else {
            let (added, changed, dropped) =
                (count_tables(TableChange::Added), count_tables(TableChange::Changed), self.dropped_tables.len());
            format!("Plan: {added} to add, {changed} to change, {dropped} to drop.")
        }
    }

    /// Returns no line if the plan has no steps.
    pub fn format_script(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if !self.steps.is_empty() {
            lines.push(
                "-- Run this outside any transaction, and stop at the first error: psql -v ON_ERROR_STOP=1".into(),
            );
            lines.extend(SCRIPT_SETTINGS.map(String::from));
        }
        if !self.steps.indexes.is_empty() {
            lines.push(format!("{SET_INDEX_LOCK_TIMEOUT};"));
            lines.extend(format_statements(self.steps.indexes.iter()));
        }
        if self.steps.iter_transaction().next().is_some() {
            lines.extend([format!("{SET_LOCK_TIMEOUT};"), "BEGIN;".into()]);
            lines.extend(format_statements(self.steps.iter_transaction()));
            lines.push("COMMIT;".into());
        }
        lines
    }
}

/// Returns no line if `body` is empty.
fn format_block(title: &str, body: Vec<String>) -> Vec<String> {
    if body.is_empty() {
        return body;
    }
    [String::new(), title.into()].into_iter().chain(body.iter().map(|line| format!("    {line}"))).collect()
}

/// A lock is named before the first statement that takes it.
fn format_statements<'a>(steps: impl Iterator<Item = &'a PlanStep>) -> Vec<String> {
    let (mut lines, mut last_lock) = (Vec::new(), None);
    for step in steps {
        if step.lock.is_some() && step.lock.as_ref() != last_lock {
            last_lock = step.lock.as_ref();
            lines.extend(last_lock.map(|lock| format!("-- {lock}")));
        }
        lines.push(format!("{};", step.sql));
    }
    lines
}

impl TablePlan {
    fn format_table(&self, lines: &mut Vec<String>) {
        let sign = match self.change {
            TableChange::Added => '+',
            TableChange::Changed => '~',
            TableChange::Unchanged => '=',
        };
        lines.extend([String::new(), format!("{sign} {}", self.table)]);
        let mut add_line =
            |label: &str, text: String| lines.extend((!text.is_empty()).then(|| format!("    {label:<9}{text}")));
        let sent_columns = self.columns.iter().filter_map(|column| match column.disposition {
            ColumnDisposition::Sent => Some(column.name.clone()),
            ColumnDisposition::KeyOnly => Some(format!("{} (only in the key)", column.name)),
            ColumnDisposition::Masked(mask) => Some(format!("{} (masked: {mask})", column.name)),
            _ => None,
        });
        let constants = self.constants.iter().map(|(name, value)| format!("{name} = {value:?}"));
        add_line("sent", sent_columns.chain(constants).collect::<Vec<_>>().join(", "));
        let reason = self.pgsluice_withholding_reason.unwrap_or_default();
        for (disposition, withholder) in [
            (ColumnDisposition::WithheldByServer, "PostgreSQL".into()),
            (ColumnDisposition::WithheldByPgsluice, format!("pgsluice, because {reason}")),
        ] {
            let names: Vec<_> = self
                .columns
                .iter()
                .filter(|column| column.disposition == disposition)
                .map(|column| &*column.name)
                .collect();
            add_line(
                "withheld",
                if names.is_empty() { String::new() } else { format!("{} (by {withholder})", names.join(", ")) },
            );
        }
        let estimate = match (self.matching_row_count, self.row_count) {
            (Some(matching_count), Some(total_count)) => {
                format!(" (about {} of {})", HumanCount(matching_count), HumanCount(total_count))
            }
            (None, Some(total_count)) if self.filter.is_none() => format!(" (about {})", HumanCount(total_count)),
            _ => String::new(),
        };
        add_line(
            "rows",
            format!(
                "{}{estimate}",
                self.filter.as_ref().map_or("all".into(), |filter| format!("where {}", filter.trim_end()))
            ),
        );
        add_line("key", if self.key.is_empty() { "none".into() } else { self.key.join(", ") });
        let partition_columns = self.partition_columns.join(", ");
        let partitioning = if partition_columns.is_empty() { "" } else { ", partitioned by " };
        add_line("topic", format!("{}{partitioning}{partition_columns}", self.topic));
        add_line("archive", self.archive.unwrap_or_default().into());
        self.exactness_limits.iter().for_each(|&limit| add_line("inexact", limit.into()));
        self.restrictions.iter().for_each(|restriction| add_line("DDL", restriction.clone()));
        add_line("effect", self.effect.clone().unwrap_or_default());
    }
}
