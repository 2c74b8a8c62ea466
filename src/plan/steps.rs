//! Renders the planned changes as SQL statements, in an order that is safe to interrupt at any point.
//!
//! Indexes are built first and concurrently, and affect no publication yet. The other statements run in one
//! transaction, so no session sees an identity without its entry, or a table without its row filter and column list. An
//! unchanged entry is not replaced, because that would reload the table.

use std::collections::BTreeSet;

use super::changes::{PlannedChanges, PlannedEntry};
use super::identity::{IdentityChange, list_invalid_indexes};
use super::input::PlanInput;
use crate::client::publication::create::format_only_tables;
use crate::model::catalog_table::CatalogTable;
use crate::model::definition::PublishedOperations;
use crate::model::quote::{quote_ident, quote_list, quote_table};

const MAX_LOCK_WAIT_MS: i32 = 500;
const NON_BLOCKING_LOCK: &str = "SHARE UPDATE EXCLUSIVE: reads and writes continue";

/// The sets hold table OIDs.
#[derive(Default)]
pub struct PlanSteps {
    /// Each of these runs outside a transaction.
    pub(super) indexes: Vec<PlanStep>,
    /// These and `identities` run in one transaction.
    pub(super) publication: Vec<PlanStep>,
    pub(super) identities: Vec<PlanStep>,
    /// The tables whose entry or identity changes.
    pub(super) changed_tables: BTreeSet<u32>,
    pub(super) identity_changed_tables: BTreeSet<u32>,
    /// The tables that the role must own. Dropping an entry requires only ownership of the publication.
    pub(super) altered_tables: BTreeSet<u32>,
    /// The tables that get a new index.
    pub(super) indexed_tables: BTreeSet<u32>,
}

pub(super) struct PlanStep {
    pub sql: String,
    /// The lock that it takes on tables, and its effect on the application.
    pub lock: Option<String>,
}

impl PlanSteps {
    pub(super) fn new(input: &PlanInput, changes: &PlannedChanges) -> Self {
        let identity_changed_tables = BTreeSet::from_iter(changes.identities.keys().copied());
        let added_tables = changes.changed_entries.iter().copied().filter(|oid| changes.entries.contains_key(oid));
        let tables_with_invalid_index =
            list_leaves(input).filter(|leaf| list_invalid_indexes(leaf).next().is_some()).map(|leaf| leaf.oid);
        let new_indexes = changes
            .identities
            .iter()
            .filter(|(_, change)| matches!(change, IdentityChange::Index { new_columns: Some(_), .. }));
        Self {
            indexes: build_index_steps(input, changes),
            publication: build_publication_steps(input, changes),
            identities: build_identity_steps(input, changes),
            changed_tables: &changes.changed_entries | &identity_changed_tables,
            altered_tables: added_tables
                .chain(tables_with_invalid_index)
                .chain(changes.identities.keys().copied())
                .collect(),
            identity_changed_tables,
            indexed_tables: new_indexes.map(|(&oid, _)| oid).collect(),
        }
    }

    pub(super) fn iter_transaction(&self) -> impl Iterator<Item = &PlanStep> {
        self.publication.iter().chain(&self.identities)
    }

    pub fn is_empty(&self) -> bool {
        self.indexes.is_empty() && self.iter_transaction().next().is_none()
    }
}

fn build_step(sql: String, lock: Option<&str>) -> PlanStep {
    PlanStep { sql, lock: lock.map(String::from) }
}

fn list_leaves<'a>(input: &'a PlanInput) -> impl Iterator<Item = &'a CatalogTable> {
    input
        .selected_roots
        .iter()
        .flat_map(|root| input.snapshot.tables.list_leaves(&input.snapshot.tables[root.root_oid]))
}

fn build_index_steps(input: &PlanInput, changes: &PlannedChanges) -> Vec<PlanStep> {
    let mut steps = Vec::new();
    for leaf in list_leaves(input) {
        for index in list_invalid_indexes(leaf) {
            let name = format!("{}.{}", quote_ident(&leaf.name.schema), quote_ident(&index.name));
            steps.push(build_step(format!("DROP INDEX CONCURRENTLY {name}"), Some(NON_BLOCKING_LOCK)));
        }
        if let Some(IdentityChange::Index { name, new_columns: Some(columns) }) = changes.identities.get(&leaf.oid) {
            let (name, table, columns) = (quote_ident(name), quote_table(&leaf.name), quote_list(columns));
            steps.push(build_step(
                format!("CREATE UNIQUE INDEX CONCURRENTLY {name} ON {table} ({columns})"),
                Some(NON_BLOCKING_LOCK),
            ));
        }
    }
    steps
}

pub(super) fn list_operation_names(operations: PublishedOperations) -> Vec<&'static str> {
    let PublishedOperations { insert, update, delete, truncate } = operations;
    let flags = [(insert, "insert"), (update, "update"), (delete, "delete"), (truncate, "truncate")];
    flags.into_iter().filter_map(|(is_published, name)| is_published.then_some(name)).collect()
}

/// Entries are dropped before the options change and added afterwards, because a root can have a column list or row
/// filter only under `via_partition_root`.
fn build_publication_steps(input: &PlanInput, changes: &PlannedChanges) -> Vec<PlanStep> {
    let (name, planned_options) = (quote_ident(input.publication_name), input.planned_options);
    let format_table = |oid: &u32| format_only_tables([&input.snapshot.tables[*oid].name]);
    let options = format!(
        "(publish = '{}', publish_via_partition_root = {})",
        list_operation_names(planned_options.operations).join(", "),
        planned_options.via_root
    );
    let mut steps = Vec::new();
    if let Some(publication) = input.get_current_publication() {
        for oid in changes.changed_entries.iter().filter(|oid| publication.entries.contains_key(oid)) {
            let statement = format!("ALTER PUBLICATION {name} DROP TABLE {}", format_table(oid));
            steps.push(build_step(statement, Some(NON_BLOCKING_LOCK)));
        }
        if publication.options != planned_options {
            steps.push(build_step(format!("ALTER PUBLICATION {name} SET {options}"), None));
        }
    } else {
        steps.push(build_step(format!("CREATE PUBLICATION {name} WITH {options}"), None));
    }
    for oid in &changes.changed_entries {
        let Some(PlannedEntry { column_list, filter }) = changes.entries.get(oid) else { continue };
        let column_list = column_list.as_ref().map(|names| format!(" ({})", quote_list(names))).unwrap_or_default();
        let filter = filter.as_ref().map(|filter| format!(" WHERE ({filter})")).unwrap_or_default();
        let statement = format!("ALTER PUBLICATION {name} ADD TABLE {}{column_list}{filter}", format_table(oid));
        steps.push(build_step(statement, Some(NON_BLOCKING_LOCK)));
    }
    steps
}

/// The first LOCK cancels autovacuum. The exclusive locks are then taken in one statement that times out before
/// `deadlock_timeout`, so that a deadlock is never resolved by aborting the application's transaction.
fn build_identity_steps(input: &PlanInput, changes: &PlannedChanges) -> Vec<PlanStep> {
    if changes.identities.is_empty() {
        return Vec::new();
    }
    let table_list = format_only_tables(changes.identities.keys().map(|&oid| &input.snapshot.tables[oid].name));
    let lock_wait_ms = (input.session.deadlock_timeout_ms / 2).clamp(1, MAX_LOCK_WAIT_MS);
    let exclusive_lock =
        format!("ACCESS EXCLUSIVE: reads and writes wait, for at most {lock_wait_ms} ms and then until the commit");
    let mut steps = vec![
        build_step(format!("LOCK {table_list} IN SHARE UPDATE EXCLUSIVE MODE"), Some(NON_BLOCKING_LOCK)),
        build_step(format!("SET LOCAL statement_timeout = {lock_wait_ms}"), None),
        build_step(format!("LOCK {table_list} IN ACCESS EXCLUSIVE MODE"), Some(&exclusive_lock)),
        build_step("SET LOCAL statement_timeout = 0".into(), None),
    ];
    for (&oid, change) in &changes.identities {
        let identity = match change {
            IdentityChange::Full => "FULL".into(),
            IdentityChange::PrimaryKey => "DEFAULT".into(),
            IdentityChange::Index { name, .. } => format!("USING INDEX {}", quote_ident(name)),
        };
        steps.push(build_step(
            format!(
                "ALTER TABLE {} REPLICA IDENTITY {identity}",
                format_only_tables([&input.snapshot.tables[oid].name])
            ),
            None,
        ));
    }
    steps
}
