//! Chooses a table's column list, so that PostgreSQL withholds columns wherever its version and `withhold_in` allow.
//!
//! If the table is closed to new columns, a column that its current list omits stays withheld until the config names
//! it.

use super::input::PlanInput;
use crate::config::WithholdIn;
use crate::error::{Error, ErrorCode};
use crate::model::catalog_table::{CatalogColumn, CatalogTable, GeneratedKind, ReplicaIdentity};
use crate::model::publication::PublishedColumns;
use crate::model::quote::quote_list;
use crate::policy::{ColumnPolicy, TableRules};

pub(super) struct ColumnSelection<'a> {
    table: &'a CatalogTable,
    /// A section that applies to the table has `never` or `columns`.
    pub is_closed_to_new_columns: bool,
    withhold_in: WithholdIn,
    decisions: Vec<ColumnDecision<'a>>,
}

struct ColumnDecision<'a> {
    column: &'a CatalogColumn,
    policy: ColumnPolicy,
    is_sent: bool,
    /// A current column list omits it.
    is_unlisted: bool,
    /// The stored state shows that it was added to a table with `never`, and the config has not named it since.
    is_new: bool,
}

impl<'a> ColumnSelection<'a> {
    /// `current` has each entry under which rows of `table` are published now.
    pub fn new(input: &PlanInput, table: &'a CatalogTable, rules: &TableRules, current: &[PublishedColumns]) -> Self {
        let (config, options) = (input.get_config(), &input.planned_options);
        let iter_sections = || rules.bindings.iter().map(|binding| config.get_section_config(Some(&binding.section)));
        let is_closed = iter_sections().any(|settings| settings.is_closed_to_new_columns());
        let has_allowlist = iter_sections().any(|settings| settings.columns.is_some());
        let decide_column = |column: &'a CatalogColumn| {
            let mut policy = rules.get_column_policy(config, &column.name);
            // With `columns`, a column that is not withheld is listed there, possibly under an earlier name.
            let is_named = policy.mask.is_some() || has_allowlist;
            policy.is_withheld |= !is_named && rules.has_protected_input(config, table, column);
            let mut current_lists = current.iter().filter_map(|entry| entry.column_list.as_ref());
            let is_unlisted = current_lists.any(|list| !list.contains(&column.name));
            let is_published_by = |entry: &PublishedColumns| entry.is_column_published(column, options);
            let is_publishable = match column.generated {
                _ if !input.is_managed => current.iter().all(is_published_by),
                // PostgreSQL omits a generated column by default, so a column list adds one only on request.
                Some(GeneratedKind::Stored) if is_closed => options.publishes_generated.is_some_and(|by_default| {
                    is_named || (!is_unlisted && (by_default || current.iter().any(is_published_by)))
                }),
                _ => is_published_by(&PublishedColumns::default()) && (is_named || !is_closed || !is_unlisted),
            };
            let mut bound_columns = rules.bindings.iter().flat_map(|binding| &binding.columns);
            let is_new =
                !has_allowlist && bound_columns.any(|bound| bound.has_current_name(&column.name) && !bound.is_admitted);
            ColumnDecision { column, policy, is_sent: is_publishable && !policy.is_withheld, is_unlisted, is_new }
        };
        let withhold_in = config.get_section_config(rules.get_section()).withhold_in;
        Self {
            table,
            is_closed_to_new_columns: is_closed,
            withhold_in,
            decisions: table.columns.iter().map(decide_column).collect(),
        }
    }

    pub fn is_sent(&self, name: &str) -> bool {
        self.decisions.iter().any(|decision| decision.column.name == name && decision.is_sent)
    }

    /// The tenant column, and those of `partition_by` that are sent.
    pub fn list_routing_columns(&self) -> Vec<&'a String> {
        let is_routing = |decision: &&ColumnDecision| {
            decision.policy.is_tenant || (decision.is_sent && decision.policy.partition_index.is_some())
        };
        self.decisions.iter().filter(is_routing).map(|decision| &decision.column.name).collect()
    }

    /// Returns the column list that is compatible with `identities`, and why it may have to include withheld columns.
    pub fn build_column_list(
        &self,
        server_version: u32,
        identities: &[ReplicaIdentity],
    ) -> (Option<Vec<String>>, &'static str) {
        if self.withhold_in == WithholdIn::Pgsluice {
            return (None, r#"withhold_in is "pgsluice""#);
        }
        if server_version < 15 {
            return (None, "PostgreSQL supports column lists only from version 15");
        }
        if identities.contains(&ReplicaIdentity::Full) {
            return (None, "a column list is incompatible with REPLICA IDENTITY FULL");
        }
        let is_required = |column: &CatalogColumn| {
            let can_be_listed = column.generated.is_none() || server_version >= 18;
            can_be_listed && identities.iter().any(|identity| identity.get_columns().contains(&column.name))
        };
        let listed = self.decisions.iter().filter(|decision| decision.is_sent || is_required(decision.column));
        (
            self.is_closed_to_new_columns.then(|| listed.map(|decision| decision.column.name.clone()).collect()),
            "a column list must include the replica identity's columns",
        )
    }

    /// Returns an error if `sent_numbers`, the columns that `run` would send, has one that only the current column list
    /// withholds.
    pub fn find_widening_error(&self, sent_numbers: &[i16]) -> Option<Error> {
        let names =
            self.quote_unlisted_names(|decision| !decision.is_sent && sent_numbers.contains(&decision.column.number))?;
        let cause = format!(
            "the column list of {} can no longer withhold {names}, which the config does not name",
            self.table.name
        );
        Some(Error::new(ErrorCode::ConfigInvalid, cause, "add it to `never` or to `columns`"))
    }

    /// Warns of the withheld columns that will be sent, and of those that stay withheld although no rule names them.
    pub fn list_warnings(&self, sent_numbers: &[i16]) -> impl Iterator<Item = Error> {
        let table = &self.table.name;
        let released_warning = self.quote_unlisted_names(|decision| decision.is_sent).map(|names| {
            let cause = format!("{names} of {table} has been withheld so far, and will be sent");
            Error::new(ErrorCode::PlanRemovesRule, cause, "to keep it withheld, add it to `never`")
        });
        let is_unnamed = |ColumnDecision { column, policy, is_unlisted, is_new, .. }: &ColumnDecision| {
            self.is_closed_to_new_columns
                && (*is_new || (*is_unlisted && !policy.is_withheld))
                && !sent_numbers.contains(&column.number)
                && column.generated.is_none()
        };
        let unnamed_warning = self.quote_names(is_unnamed).map(|names| {
            Error::new(
                ErrorCode::PlanColumnUnnamed,
                format!("{names} of {table} stays withheld, because the config does not name it"),
                "add it to `never`; or, to send it, list every column that may be sent in `columns`",
            )
        });
        released_warning.into_iter().chain(unnamed_warning).map(move |warning| warning.with_table(table))
    }

    fn quote_unlisted_names(&self, predicate: impl Fn(&ColumnDecision) -> bool) -> Option<String> {
        self.quote_names(|decision| decision.is_unlisted && predicate(decision))
    }

    fn quote_names(&self, predicate: impl Fn(&ColumnDecision) -> bool) -> Option<String> {
        let matching = self.decisions.iter().filter(|decision| predicate(decision));
        Some(quote_list(matching.map(|decision| &decision.column.name))).filter(|names| !names.is_empty())
    }
}
