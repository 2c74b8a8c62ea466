//! Owns each table's stored record, and the catalog snapshot that the definitions are from.
//!
//! A record can be changed only through a method that marks it for the next checkpoint.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::io_request::IoRequest;
use crate::config::Config;
use crate::model::control_request::ResyncRequest;
use crate::model::definition::TableDefinition;
use crate::model::lsn::Lsn;
use crate::model::pattern_binding::ExcludedTable;
use crate::model::row::TableName;
use crate::model::snapshot::Snapshot;
use crate::model::table_record::TableRecord;
use crate::model::type_catalog::TypeCatalog;
use crate::policy::ResolvedCatalog;

/// A table's index in every component. It is stable for a session.
pub(super) type TableId = usize;

/// A table's record, with the settings that the row path reads from the config.
pub(super) struct RegisteredTable {
    pub id: TableId,
    pub record: TableRecord,
    pub archive: Option<bool>,
    pub reloads_automatically: bool,
    pub loads_rows: bool,
}

impl RegisteredTable {
    fn new(id: TableId, record: TableRecord, config: &Config) -> Self {
        let mut table = Self { id, record, archive: None, reloads_automatically: false, loads_rows: false };
        table.cache_settings(config);
        table
    }

    fn cache_settings(&mut self, config: &Config) {
        let settings = self.record.definition.get_settings(config);
        self.archive = settings.archive;
        (self.reloads_automatically, self.loads_rows) = (settings.reloads_automatically(), settings.load);
    }

    pub fn get_name(&self) -> &TableName {
        &self.record.definition.name
    }
}

/// What the next checkpoint stores for the registry.
#[derive(Default)]
pub(super) struct RegistryChanges {
    pub changed_ids: BTreeSet<TableId>,
    /// Tables with a name under which their state is to be deleted.
    pub previous_names: Vec<(TableId, TableName)>,
    pub has_changed_held_tables: bool,
    pub has_changed_excluded_tables: bool,
}

pub(super) struct TableRegistry {
    config: Arc<Config>,
    tables: Vec<RegisteredTable>,
    ids_by_name: HashMap<TableName, TableId>,
    /// Published tables only.
    ids_by_oid: HashMap<u32, TableId>,
    /// Sorted.
    held_tables: Vec<TableName>,
    /// In ascending OID order.
    excluded_tables: Vec<ExcludedTable>,
    types: Arc<TypeCatalog>,
    /// The definitions reflect every transaction that is visible to it.
    catalog_snapshot: Option<Snapshot>,
    /// Each of those transactions commits before it.
    catalog_end_lsn: Lsn,
    has_invalidated_routes: bool,
    changes: RegistryChanges,
}

impl TableRegistry {
    /// The ids follow the order of `records`.
    pub fn new(config: Arc<Config>, records: impl Iterator<Item = TableRecord>, held_tables: Vec<TableName>) -> Self {
        let tables: Vec<_> =
            records.enumerate().map(|(id, record)| RegisteredTable::new(id, record, &config)).collect();
        let mut registry = Self {
            ids_by_name: tables.iter().map(|table| (table.get_name().clone(), table.id)).collect(),
            ids_by_oid: HashMap::new(),
            config,
            tables,
            held_tables,
            excluded_tables: Vec::new(),
            types: Arc::default(),
            catalog_snapshot: None,
            catalog_end_lsn: Lsn(0),
            has_invalidated_routes: false,
            changes: RegistryChanges::default(),
        };
        registry.index_oids();
        registry
    }

    /// For the exclusions that the state has already.
    pub fn with_excluded_tables(self, excluded_tables: Vec<ExcludedTable>) -> Self {
        Self { excluded_tables, ..self }
    }

    fn index_oids(&mut self) {
        let published = self.tables.iter().filter(|table| !table.record.left_publication);
        self.ids_by_oid = published.map(|table| (table.record.definition.oid, table.id)).collect();
    }

    #[inline]
    pub fn get_table(&self, id: TableId) -> &RegisteredTable {
        &self.tables[id]
    }

    pub fn get_definition(&self, id: TableId) -> Arc<TableDefinition> {
        Arc::clone(&self.tables[id].record.definition)
    }

    /// Indexed by [`TableId`].
    pub fn get_tables(&self) -> &[RegisteredTable] {
        &self.tables
    }

    pub fn get_resynced_tables(&self, resync: &ResyncRequest) -> &[RegisteredTable] {
        match &resync.table {
            None => &self.tables,
            Some(name) => self.find_id_by_name(name).map_or(&[], |id| &self.tables[id..=id]),
        }
    }

    pub fn find_id_by_name(&self, name: &TableName) -> Option<TableId> {
        self.ids_by_name.get(name).copied()
    }

    pub fn find_id_by_oid(&self, oid: u32) -> Option<TableId> {
        self.ids_by_oid.get(&oid).copied()
    }

    pub fn get_held_tables(&self) -> &[TableName] {
        &self.held_tables
    }

    pub fn get_excluded_tables(&self) -> &[ExcludedTable] {
        &self.excluded_tables
    }

    pub fn is_excluded(&self, oid: u32) -> bool {
        self.find_exclusion(oid).is_some()
    }

    pub fn find_exclusion(&self, oid: u32) -> Option<&ExcludedTable> {
        self.excluded_tables
            .binary_search_by_key(&oid, |table| table.oid)
            .ok()
            .map(|index| &self.excluded_tables[index])
    }

    pub fn get_types(&self) -> &TypeCatalog {
        &self.types
    }

    /// Adds a table, or replaces the record of the one with the same name.
    pub fn upsert_record(&mut self, record: TableRecord) -> TableId {
        let id = *self.ids_by_name.entry(record.definition.name.clone()).or_insert(self.tables.len());
        let table = RegisteredTable::new(id, record, &self.config);
        match self.tables.get_mut(id) {
            Some(existing) => *existing = table,
            None => self.tables.push(table),
        }
        self.changes.changed_ids.insert(id);
        id
    }

    /// The change is stored with the next checkpoint. It may include the table's name and definition.
    pub fn update_record(&mut self, id: TableId, update: impl FnOnce(&mut TableRecord)) {
        let table = &mut self.tables[id];
        let previous_name = table.get_name().clone();
        update(&mut table.record);
        table.cache_settings(&self.config);
        self.changes.changed_ids.insert(id);
        if *table.get_name() != previous_name {
            self.ids_by_name.remove(&previous_name);
            self.ids_by_name.insert(table.get_name().clone(), id);
            self.changes.previous_names.push((id, previous_name));
        }
    }

    /// Does nothing unless the table's record has `topic`.
    pub fn set_topic_id(&mut self, table: &TableName, topic: &str, topic_id: &str) {
        if let Some(id) = self.find_id_by_name(table)
            && let Some(record) = self.tables[id].record.topics.iter_mut().rfind(|record| record.name == topic)
        {
            record.id = Some(topic_id.into());
            self.changes.changed_ids.insert(id);
        }
    }

    /// Drops what describes only the changes in the slot, for when the slot was recreated.
    pub fn clear_backlog_history(&mut self) {
        for RegisteredTable { id, record, .. } in &mut self.tables {
            if !record.previous_columns.is_empty() || record.restricted_until_lsn.is_some() {
                (record.previous_columns, record.restricted_until_lsn) = (Vec::new(), None);
                self.changes.changed_ids.insert(*id);
            }
        }
    }

    /// Applies the `archive` setting of `definition` before that replaces the stored one.
    pub fn update_archive_setting(&mut self, id: TableId, definition: &TableDefinition) {
        self.tables[id].archive = definition.get_settings(&self.config).archive;
    }

    /// Takes what `catalog` has besides definitions. The records must have been updated from it.
    pub fn apply_catalog(&mut self, catalog: &ResolvedCatalog) {
        for table in catalog.held_tables.iter().filter(|table| self.held_tables.binary_search(table).is_err()) {
            let reason = "the config has rules and does not name it";
            let mend = format!("add [tables.{:?}]", table.to_string());
            tracing::warn!(event = "table_held", %table, reason, mend, "table is held");
        }
        self.changes.has_changed_held_tables |= self.held_tables != catalog.held_tables;
        self.held_tables.clone_from(&catalog.held_tables);
        self.changes.has_changed_excluded_tables |= self.excluded_tables != catalog.excluded_tables;
        self.excluded_tables.clone_from(&catalog.excluded_tables);
        self.types = Arc::clone(&catalog.types);
        self.index_oids();
        self.has_invalidated_routes = true;
    }

    pub fn set_catalog_snapshot(&mut self, snapshot: Snapshot, end_lsn: Lsn) {
        (self.catalog_snapshot, self.catalog_end_lsn) = (Some(snapshot), end_lsn);
    }

    pub fn get_catalog_end_lsn(&self) -> Lsn {
        self.catalog_end_lsn
    }

    /// Makes every route that depends on a current catalog wait for the next poll.
    pub fn expire_catalog(&mut self) {
        (self.catalog_snapshot, self.has_invalidated_routes) = (None, true);
    }

    /// Whether the routes that were built from the definitions have become invalid since the last call.
    pub fn take_route_invalidation(&mut self) -> bool {
        std::mem::take(&mut self.has_invalidated_routes)
    }

    /// Succeeds if the definitions reflect the transaction `xid`, which commits at `commit_lsn`.
    #[inline]
    pub fn require_catalog(&self, xid: u32, commit_lsn: Lsn) -> Result<&Snapshot, IoRequest> {
        let snapshot = self.catalog_snapshot.as_ref().filter(|snapshot| snapshot.includes_commit(xid, commit_lsn));
        snapshot.ok_or(IoRequest::PollCatalog)
    }

    /// Whether the definitions reflect every transaction that is visible to `snapshot`.
    pub fn catalog_includes_snapshot(&self, snapshot: &Snapshot) -> bool {
        self.catalog_snapshot.as_ref().is_some_and(|catalog_snapshot| catalog_snapshot.is_superset_of(snapshot))
    }

    pub fn has_changes(&self) -> bool {
        !self.changes.changed_ids.is_empty()
            || self.changes.has_changed_held_tables
            || self.changes.has_changed_excluded_tables
    }

    pub fn take_changed_ids(&mut self) -> BTreeSet<TableId> {
        std::mem::take(&mut self.changes.changed_ids)
    }

    pub fn take_changes(&mut self) -> RegistryChanges {
        std::mem::take(&mut self.changes)
    }
}
