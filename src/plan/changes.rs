//! The publication entries and replica identities that a plan chooses, and their effect on a catalog snapshot.

use std::collections::{BTreeMap, BTreeSet};

use super::identity::IdentityChange;
use super::input::PlanInput;
use crate::model::catalog_snapshot::CatalogSnapshot;
use crate::model::catalog_table::{CatalogTable, ReplicaIdentity, UniqueIndex};

use crate::model::publication::{PublicationEntry, PublicationInfo};

/// One table in `ALTER PUBLICATION ... ADD TABLE`.
#[derive(Clone, Default, PartialEq)]
pub(super) struct PlannedEntry {
    pub column_list: Option<Vec<String>>,
    pub filter: Option<String>,
}

/// Each collection is keyed by table OID. All are empty if the publication is not managed.
#[derive(Default)]
pub(super) struct PlannedChanges {
    /// Every entry that the publication will have.
    pub entries: BTreeMap<u32, PlannedEntry>,
    /// The tables whose entry is added, dropped or replaced.
    pub changed_entries: BTreeSet<u32>,
    pub identities: BTreeMap<u32, IdentityChange>,
}

impl PlannedChanges {
    pub fn new(
        input: &PlanInput,
        entries: BTreeMap<u32, PlannedEntry>,
        identities: BTreeMap<u32, IdentityChange>,
    ) -> Self {
        let get_current_entry = |table: &CatalogTable| {
            let publication = input.get_current_publication()?;
            publication.entries.contains_key(&table.oid).then(|| PlannedEntry {
                column_list: publication.get_entry_columns(table).column_list,
                filter: input.filters.current.get(&table.oid).map(|filter| filter.text.clone()),
            })
        };
        let changed_tables =
            input.snapshot.tables.iter().filter(|table| get_current_entry(table).as_ref() != entries.get(&table.oid));
        Self { changed_entries: changed_tables.map(|table| table.oid).collect(), entries, identities }
    }

    /// Whether a catalog row changes that `membership_stamp` covers for `table`.
    pub fn changes_membership(&self, input: &PlanInput, table: &CatalogTable) -> bool {
        input.get_current_publication().is_none_or(|publication| publication.options != input.planned_options)
            || input.snapshot.tables.iter_lineage(table).any(|table| self.changed_entries.contains(&table.oid))
    }

    /// Returns the snapshot that `run` will read after `apply`.
    pub fn apply_to_snapshot(&self, input: &PlanInput) -> CatalogSnapshot {
        let mut snapshot = input.snapshot.clone();
        let publication = snapshot
            .publication
            .get_or_insert_with(|| PublicationInfo::new(input.publication_name, input.planned_options));
        publication.options = input.planned_options;
        for &oid in &self.changed_entries {
            match self.entries.get(&oid) {
                Some(entry) => publication.entries.insert(oid, build_catalog_entry(input, oid, entry)),
                None => publication.entries.remove(&oid),
            };
        }
        publication.resolve_membership(&snapshot.tree);
        for current in input.snapshot.tables.iter() {
            let table = snapshot.tables.get_table_mut(current.oid).expect("both snapshots have the same tables");
            if self.changes_membership(input, current) {
                table.stamps.membership_stamp = table.stamps.membership_stamp.wrapping_add(1);
            }
            if let Some(change) = self.identities.get(&table.oid) {
                apply_identity_change(table, change);
            }
        }
        snapshot
    }
}

/// The entry's OID is zero, which differs from that of every stored entry.
fn build_catalog_entry(input: &PlanInput, table_oid: u32, entry: &PlannedEntry) -> PublicationEntry {
    let list_numbers = |names: &Vec<String>| {
        let columns = input.snapshot.tables[table_oid].columns.iter().filter(|column| names.contains(&column.name));
        columns.map(|column| column.number).collect()
    };
    let filter = input.filters.planned.get(&table_oid);
    PublicationEntry {
        oid: 0,
        column_numbers: entry.column_list.as_ref().map(list_numbers),
        has_filter: entry.filter.is_some(),
        filter_column_numbers: filter.map(|filter| list_numbers(&filter.columns)).unwrap_or_default(),
    }
}

fn apply_identity_change(table: &mut CatalogTable, change: &IdentityChange) {
    if let IdentityChange::Index { name, new_columns: Some(columns) } = change {
        // The plan drops an invalid index of this name first.
        table.indexes.retain(|index| index.name != *name);
        table.indexes.push(UniqueIndex {
            name: name.clone(),
            columns: columns.clone(),
            is_valid: true,

            ..UniqueIndex::default()
        });
    }
    for index in &mut table.indexes {
        index.is_identity = match change {
            IdentityChange::Full => false,
            IdentityChange::PrimaryKey => index.is_primary,
            IdentityChange::Index { name, .. } => index.name == *name,
        };
    }
    let identity_index = table.indexes.iter().find(|index| index.is_identity);
    table.identity =
        identity_index.map_or(ReplicaIdentity::Full, |index| ReplicaIdentity::Columns(index.columns.clone()));
}
