//! Chooses each table's publication entry and the replica identities of its leaves, and checks that the application's
//! writes will succeed under them.

use std::collections::BTreeMap;

use super::changes::{PlannedChanges, PlannedEntry};
use super::columns::ColumnSelection;
use super::diagnostics::PlanDiagnostics;
use super::identity::{IdentityChange, IdentityRequirements, choose_identity};
use super::input::PlanInput;
use super::select::SelectedTable;
use crate::client::publication::extend_distinct;
use crate::config::WithholdIn;
use crate::error::{Error, ErrorCode};
use crate::model::catalog_table::{CatalogTable, ReplicaIdentity};
use crate::model::publication::PublishedColumns;
use crate::model::quote::{quote_ident, quote_list};
use crate::policy::check_write;

/// What the publication will have for one table that the stream names.
pub(super) struct TableChoice<'a> {
    pub selected: &'a SelectedTable,
    pub table: &'a CatalogTable,
    pub columns: ColumnSelection<'a>,
    pub published_columns: PublishedColumns,
    /// Why the column list cannot omit every withheld column.
    pub pgsluice_withholding_reason: &'static str,
    /// An update can arrive without its unchanged out-of-line values.
    pub may_reread: bool,
    pub has_identity_error: bool,
}

struct TableChooser<'a, 'b> {
    input: &'a PlanInput<'a>,
    selected: &'a SelectedTable,
    table: &'a CatalogTable,
    leaves: Vec<&'a CatalogTable>,
    diagnostics: &'b mut PlanDiagnostics,
    identity_changes: &'b mut BTreeMap<u32, IdentityChange>,
}

pub(super) fn choose_changes<'a>(
    input: &'a PlanInput<'a>,
    diagnostics: &mut PlanDiagnostics,
) -> (Vec<TableChoice<'a>>, PlannedChanges) {
    let tables = &input.snapshot.tables;
    let (mut choices, mut entries, mut identities) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
    for root in &input.selected_roots {
        let first_index = choices.len();
        for selected in &root.tables {
            let (table, identity_changes) = (&tables[selected.oid], &mut identities);
            let leaves = tables.list_leaves(table);
            choices.push(TableChooser { input, selected, table, leaves, diagnostics, identity_changes }.choose_table());
        }
        if input.is_managed {
            entries.extend(build_entries(input, &tables[root.root_oid], &choices[first_index..], diagnostics));
        }
    }
    let changes = if input.is_managed { PlannedChanges::new(input, entries, identities) } else { Default::default() };
    (choices, changes)
}

/// An entry for `root` also covers its future partitions. Without `via_partition_root` it can have no column list or
/// row filter, so the leaves are listed instead if they need one, or if a future partition would lack a replica
/// identity.
fn build_entries(
    input: &PlanInput,
    root: &CatalogTable,
    choices: &[TableChoice],
    diagnostics: &mut PlanDiagnostics,
) -> Vec<(u32, PlannedEntry)> {
    let entries = Vec::from_iter(choices.iter().map(|choice| {
        let filter = input.filters.planned.get(&choice.table.oid).map(|filter| filter.text.clone());
        (choice.table.oid, PlannedEntry { column_list: choice.published_columns.column_list.clone(), filter })
    }));
    if !root.is_partitioned || input.planned_options.via_root {
        return entries;
    }
    let new_partition_error =
        check_write(root, &root.get_new_partition_identity(), &PublishedColumns::default(), &input.planned_options);
    let settings = input.get_config().get_table_config(&root.name);
    let has_column_list = settings.is_closed_to_new_columns() && settings.withhold_in == WithholdIn::Postgres;
    let is_restricted = input.session.server_version >= 15 && (has_column_list || settings.filter.is_some());
    if new_partition_error.is_none() && !is_restricted && entries.iter().all(|(_, entry)| *entry == Default::default())
    {
        return vec![(root.oid, PlannedEntry::default())];
    }
    let cause = format!("the publication lists each partition of {}, so a new partition is not published", root.name);
    let mend = "run `pgsluice apply` after creating a partition; its rows are loaded then";
    diagnostics.warnings.push(Error::new(ErrorCode::PlanPartitionNeedsApply, cause, mend).with_table(&root.name));
    entries
}

impl<'a> TableChooser<'a, '_> {
    fn choose_table(mut self) -> TableChoice<'a> {
        let Self { input, selected, table, .. } = self;
        let (current_columns, error_count) = (self.list_current_columns(), self.diagnostics.errors.len());
        let columns = ColumnSelection::new(input, table, &selected.rules, &current_columns);
        let filter = input.filters.planned.get(&table.oid);
        let filter_columns = filter.map(|filter| filter.columns.clone()).unwrap_or_default();
        let identities = self.choose_identities(&columns, &filter_columns);
        let (published_columns, pgsluice_withholding_reason) = if input.is_managed {
            let mut required_identities = Vec::new();
            if input.planned_options.needs_identity() {
                required_identities.clone_from(&identities);
                required_identities.extend(table.is_partitioned.then(|| table.get_new_partition_identity()));
            }
            let (column_list, reason) = columns.build_column_list(input.session.server_version, &required_identities);
            (PublishedColumns { column_list, filter_columns }, reason)
        } else {
            (current_columns.into_iter().next().unwrap_or_default(), "the publication sends them")
        };
        if input.is_managed && self.diagnostics.errors.len() == error_count {
            self.check_writes(&identities, &published_columns);
        }
        self.add_table_warnings();
        let has_partial_identity = identities.iter().any(|identity| *identity != ReplicaIdentity::Full);
        TableChoice {
            selected,
            table,
            columns,
            published_columns,
            pgsluice_withholding_reason,
            may_reread: input.planned_options.operations.update && has_partial_identity,
            has_identity_error: self.diagnostics.errors.len() > error_count,
        }
    }

    /// Returns the entry under which the table's rows are published now, or else that of each published leaf.
    fn list_current_columns(&self) -> Vec<PublishedColumns> {
        let Some(publication) = self.input.get_current_publication() else { return Vec::new() };
        let get_columns = |table| publication.get_effective_columns(&self.input.snapshot.tables, table);
        match get_columns(self.table) {
            Some(columns) => vec![columns],
            None => self.leaves.iter().copied().filter_map(get_columns).collect(),
        }
    }

    fn add_identity_error(&mut self, error: Error) {
        self.diagnostics.add_table_error(self.input, self.selected, "identity", error);
    }

    fn add_warning(&mut self, code: ErrorCode, cause: String, mend: &str) {
        self.diagnostics.warnings.push(Error::new(code, cause, mend).with_table(&self.table.name));
    }

    /// Returns the planned identity of each of `leaves`.
    fn choose_identities(&mut self, columns: &ColumnSelection, filter_columns: &[String]) -> Vec<ReplicaIdentity> {
        let Self { input, table, .. } = *self;
        let mut identities = Vec::from_iter(self.leaves.iter().map(|leaf| leaf.identity.clone()));
        if !input.is_managed || !input.planned_options.needs_identity() {
            return identities;
        }
        let mut required_columns = filter_columns.to_vec();
        let routing_columns = columns.list_routing_columns();
        extend_distinct(&mut required_columns, routing_columns.iter().copied());
        let requirements = IdentityRequirements {
            columns: &required_columns,
            is_sent: &|name| columns.is_sent(name),
            allowed_change: input.get_config().get_section_config(self.selected.rules.get_section()).identity,
        };
        let results: Result<Vec<_>, _> = self.leaves.iter().map(|leaf| choose_identity(leaf, &requirements)).collect();
        let planned_identities = results.map_err(|error| self.add_identity_error(error)).unwrap_or_default();
        for (index, (identity, change)) in planned_identities.into_iter().enumerate() {
            let leaf = self.leaves[index];
            if let Some(change) = change {
                self.check_other_publications(leaf, &identity);
                self.check_index_row_size(leaf, &change);
                self.identity_changes.insert(leaf.oid, change);
            }
            identities[index] = identity;
        }
        let is_absent = |name: &&String| !table.get_new_partition_identity().get_columns().contains(name);
        if table.is_partitioned
            && let Some(name) = routing_columns.into_iter().find(is_absent)
        {
            self.add_warning(
                ErrorCode::PlanPartitionNeedsApply,
                format!("a new partition of {} will lack {name:?} in its replica identity", table.name),
                "add that column to the primary key, or run `pgsluice apply` before the partition is written to",
            );
        }
        identities
    }

    /// A replica identity belongs to the table, so a change affects every publication of `leaf`.
    fn check_other_publications(&mut self, leaf: &CatalogTable, identity: &ReplicaIdentity) {
        let snapshot = &self.input.snapshot;
        for publication in snapshot.other_publications.iter().filter(|other| other.options.needs_identity()) {
            let Some(columns) = publication.get_effective_columns(&snapshot.tables, leaf) else { continue };
            let name = quote_ident(&publication.name);
            match check_write(leaf, identity, &columns, &publication.options) {
                Some(error) => self.add_identity_error(error.with_context(format_args!(
                    "with the identity that {} needs, publication {name} would make its writes fail",
                    leaf.name
                ))),
                None => self.add_warning(
                    ErrorCode::PlanIdentitySideEffect,
                    format!("the replica identity of {} changes for publication {name} too", leaf.name),
                    "check that its subscribers do not use the replica identity's columns as the row's key",
                ),
            }
        }
    }

    /// A B-tree entry has a size limit, which a new index imposes on each column that was in no unique index.
    fn check_index_row_size(&mut self, leaf: &CatalogTable, change: &IdentityChange) {
        let IdentityChange::Index { new_columns: Some(columns), .. } = change else { return };
        let is_indexed = |name| leaf.indexes.iter().any(|index| index.is_valid && index.columns.contains(name));
        let is_unbounded = |name| leaf.find_column(name).is_some_and(|column| column.is_unbounded);
        let names = quote_list(columns.iter().filter(|name| !is_indexed(name) && is_unbounded(name)));
        if !names.is_empty() {
            self.add_warning(
                ErrorCode::PlanIdentitySideEffect,
                format!("the new index on {} will refuse a value of {names} longer than about 2,700 bytes", leaf.name),
                r#"if such a value can occur, set identity = "full""#,
            );
        }
    }

    fn check_writes(&mut self, identities: &[ReplicaIdentity], columns: &PublishedColumns) {
        let (table, options) = (self.table, &self.input.planned_options);
        let leaf_error = self.leaves.iter().zip(identities).find_map(|(leaf, identity)| {
            let error = check_write(leaf, identity, columns, options)?;
            Some(error.with_context(format_args!("UPDATE and DELETE would fail on {}", leaf.name)))
        });
        if let Some(error) = leaf_error {
            self.add_identity_error(error);
        } else if table.is_partitioned
            && let Some(error) = check_write(table, &table.get_new_partition_identity(), columns, options)
        {
            let context = format!(
                "UPDATE and DELETE would fail on each new partition of {}, whose identity is the primary key",
                table.name
            );
            let mend = "give the table a primary key that has the filter's columns; or set \
                        publication.via_partition_root = false, which omits a new partition until the next `apply`";
            self.add_identity_error(error.with_context(context).with_mend(mend));
        }
    }

    fn add_table_warnings(&mut self) {
        let name = &self.table.name;
        if self.input.filters.planned.get(&self.table.oid).is_some_and(|filter| filter.may_raise_error) {
            self.add_warning(
                ErrorCode::PlanFilterMayFail,
                format!(
                    "the row filter of {name} computes a value, and an error for one row would stop the stream \
                     until `pgsluice resync --all`"
                ),
                "make sure that it cannot divide by zero, overflow or fail a cast, or compare plain columns",
            );
        }
        let config = self.input.get_config();
        let settings = config.get_section_config(self.selected.rules.get_section());
        if !settings.partition_by.is_empty() && settings.partitions.or(config.topics.partitions).is_none() {
            self.add_warning(
                ErrorCode::PlanPartitionCountUnset,
                format!(
                    "{name} has `partition_by` and no `partitions`, so a new topic gets the broker's default count"
                ),
                "set `partitions`, to one value for all tables that a consumer joins within a partition",
            );
        }
        if self.table.has_inheritance_children {
            self.add_warning(
                ErrorCode::PlanChildrenOmitted,
                format!("rows of the tables that inherit from {name} are not published with it"),
                "to publish them, give each child table a section",
            );
        }
    }
}
