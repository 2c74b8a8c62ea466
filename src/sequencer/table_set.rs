//! The two components that hold a table's stored state. Most steps borrow both.

use std::collections::{BTreeMap, BTreeSet};

use super::context::SequencerContext;
use super::table_lifecycle::TableLifecycle;
use super::table_registry::{TableId, TableRegistry};
use crate::config::Config;
use crate::error::{Error, ErrorCode, Result};
use crate::model::checkpoint::Checkpoint;
use crate::model::control_request::ResyncRequest;
use crate::model::pause::TablePause;
use crate::model::pipeline_state::PipelineState;
use crate::model::row::TableName;
use crate::policy::StoredTable;

pub(super) struct TableSet {
    pub registry: TableRegistry,
    pub lifecycle: TableLifecycle,
    /// See [`Checkpoint::paused_new_tables`].
    pub paused_new_tables: BTreeSet<TableName>,
    /// Their pause has ended with the poll that is being applied, and their repair is not scheduled yet.
    pub resumed_tables: BTreeMap<TableId, TablePause>,
}

impl TableSet {
    /// The ids follow the order of `state.tables`.
    pub fn new(context: &SequencerContext, checkpoint: &Checkpoint, mut state: PipelineState) -> Self {
        let registry = TableRegistry::new(context.config.clone(), state.tables.into_values(), state.held_tables)
            .with_excluded_tables(state.excluded_tables);
        let mut lifecycle = TableLifecycle::new(checkpoint, context.server_version);
        for table in registry.get_tables() {
            lifecycle.add_table(table, state.table_progress.remove(table.get_name()).unwrap_or_default());
        }
        let paused_new_tables = checkpoint.paused_new_tables.iter().cloned().collect();
        Self { registry, lifecycle, paused_new_tables, resumed_tables: BTreeMap::new() }
    }

    #[inline]
    pub fn get_stored_table(&self, id: TableId) -> StoredTable<'_> {
        self.lifecycle.get_stored_table(self.registry.get_table(id))
    }

    pub fn iter_stored_tables(&self) -> impl Iterator<Item = StoredTable<'_>> {
        self.registry.get_tables().iter().map(|table| self.lifecycle.get_stored_table(table))
    }

    pub fn is_paused(&self, name: &TableName) -> bool {
        let has_pause = |id| self.lifecycle.get_progress(id).pause.is_some();
        self.registry.find_id_by_name(name).is_some_and(has_pause) || self.paused_new_tables.contains(name)
    }

    /// Fails if one of `resyncs` is for a table whose topic was deleted, as only a new session recreates that.
    pub fn check_resyncs(&self, resyncs: &[&ResyncRequest]) -> Result<()> {
        let mut resynced = resyncs.iter().flat_map(|resync| self.registry.get_resynced_tables(resync));
        match resynced.find(|table| {
            !table.record.left_publication && !self.lifecycle.get_progress(table.id).lost_topics.is_empty()
        }) {
            Some(table) => {
                let cause = format!(
                    "the deleted topics of {} must be recreated, which requires a new session",
                    table.get_name()
                );
                Err(Error::without_mend(ErrorCode::SessionRestartRequired, cause).with_table(table.get_name()))
            }
            None => Ok(()),
        }
    }

    pub fn request_repair(&mut self, id: TableId, reason: &str) {
        self.lifecycle.request_repair(self.registry.get_table(id), reason);
    }

    pub fn reload_tables_at_start(&mut self, config: &Config) {
        for table in self.registry.get_tables() {
            let (view, settings) =
                (self.lifecycle.get_stored_table(table), table.record.definition.get_settings(config));
            let is_streamed = !(table.record.left_publication || view.is_suspended() || view.has_unfinished_load());
            if settings.load_at_start && is_streamed && !table.record.definition.delivery.is_outbox {
                let is_undecided = view.is_archive_undecided();
                self.lifecycle.schedule_requested_reload(table, "`load_at_start` is set", is_undecided);
            }
        }
    }

    pub fn repair_all_tables(&mut self, reason: &str) {
        self.registry.get_tables().iter().for_each(|table| self.lifecycle.request_repair(table, reason));
    }
}
