//! Carries out the policy layer's transition for each table when the catalog has changed.
//!
//! Everything before `TableRegistrar::register_tables` is safe to repeat, and nothing after it can fail.

use std::collections::HashMap;
use std::sync::Arc;

use super::context::SequencerContext;
use super::io_request::StepError;
use super::load::KeylessLoad;
use super::pauses::pause_table;
use super::record_writer::RecordWriter;
use super::retention::{apply_archive_setting, track_removals};
use super::table_registrar::{TableRegistrar, TableRegistration};
use super::table_registry::TableId;
use super::table_set::TableSet;
use crate::error::log_error;
use crate::model::control_request::ResyncRequest;
use crate::model::definition::TableDefinition;
use crate::model::lsn::Lsn;
use crate::model::repair::{Repair, RepairScope};
use crate::model::table_phase::TablePhase;
use crate::policy::RepairReason::{PartitionRemoved, PartitionRewritten};
use crate::policy::{
    ResolvedCatalog, StaleReason, TransitionAction, classify_inactive_table, classify_transition, find_partition_scope,
    find_topic_transfers, transfer_topics,
};

/// One new catalog, with the components that it updates.
pub(super) struct CatalogUpdate<'a> {
    pub context: &'a SequencerContext,
    pub tables: &'a mut TableSet,
    pub writer: &'a mut RecordWriter,
    pub catalog: &'a ResolvedCatalog,
    /// The requests that arrived with `catalog`.
    pub resyncs: &'a [&'a ResyncRequest],
    /// Read after `catalog`.
    pub insert_lsn: Lsn,
    /// No change that is still to be written is older.
    pub stream_lsn: Lsn,
    pub keyless_load: Option<&'a mut KeylessLoad>,
}

impl CatalogUpdate<'_> {
    /// `has_slot` is false for the catalog that precedes the pipeline's first slot.
    pub fn apply_transitions(mut self, registrar: &mut TableRegistrar, has_slot: bool) -> Result<(), StepError> {
        self.transfer_renamed_tables();
        let (mut registrations, mut actions, mut has_changed_membership) = (Vec::new(), HashMap::new(), false);
        for definition in self.catalog.tables.values() {
            if self.tables.paused_new_tables.contains(&definition.name) {
                continue;
            }
            let stored_id = self.tables.registry.find_id_by_name(&definition.name);
            if let Some(id) = stored_id {
                track_removals(self.tables, id, definition, self.insert_lsn);
            }
            let stored = stored_id.map(|id| self.tables.get_stored_table(id));
            let mut transition = classify_transition(stored, definition, &self.context.config, self.resyncs);
            if has_slot {
                transition.apply_new_table_setting(definition, &self.context.config);
            }
            has_changed_membership |= transition.changes_membership;
            match transition.action {
                TransitionAction::Blocked(error) => return Err(error.into()),
                TransitionAction::Load { requires_new_topics, sends_rows, .. } => {
                    registrations.push(TableRegistration { definition, stored_id, requires_new_topics, sends_rows });
                }
                TransitionAction::None => {}
                action => actions.extend(stored_id.map(|id| (id, action))),
            }
        }
        registrar.register_tables(self.tables, self.writer, &registrations, has_slot.then_some(self.insert_lsn))?;

        for id in 0..self.tables.registry.get_tables().len() {
            if self.catalog.newly_unrestricted_tables.contains(self.tables.registry.get_table(id).get_name()) {
                self.tables.registry.update_record(id, |record| record.restricted_until_lsn = Some(self.insert_lsn));
            }
            let table = self.tables.registry.get_table(id);
            match (self.catalog.tables.get(table.get_name()), actions.remove(&id)) {
                (None, _) | (_, Some(TransitionAction::Stale(StaleReason::KeyMissing))) => {
                    has_changed_membership |= !table.record.left_publication;
                    self.deactivate_table(id);
                }
                (_, Some(TransitionAction::Stale(StaleReason::ChangeDeferred))) => continue,
                (Some(definition), action) => self.update_table(id, definition, action),
            }
            self.update_inactive_reason(id);
        }
        if has_changed_membership && has_slot {
            self.tables.lifecycle.record_membership_change(self.insert_lsn);
        }
        self.tables.registry.apply_catalog(self.catalog);
        Ok(())
    }

    fn transfer_renamed_tables(&mut self) {
        let SequencerContext { pipeline, config, .. } = self.context;
        let records = self.tables.registry.get_tables().iter().map(|table| &table.record);
        for (old_name, new_name) in find_topic_transfers(pipeline, self.catalog, config, records, self.resyncs) {
            tracing::info!(
                event = "topics_transferred",
                table = %new_name,
                previous_table = %old_name,
                "table takes over the topics of another name"
            );
            let registry = &mut self.tables.registry;
            let id = registry.find_id_by_name(&old_name).expect("a transfer is from a stored table");
            registry.update_record(id, |record| transfer_topics(record, &self.catalog.tables[&new_name]));
            self.writer.invalidate_value_schema(id);
            if self.tables.paused_new_tables.remove(&new_name) {
                pause_table(self.tables, &new_name);
            }
        }
    }

    fn deactivate_table(&mut self, id: TableId) {
        if self.tables.registry.get_table(id).record.left_publication {
            return;
        }
        self.tables.registry.update_record(id, |record| record.left_publication = true);
        let table = self.tables.registry.get_table(id);
        tracing::info!(event = "table_left", table = %table.get_name(), "table has left the publication");
        self.tables.lifecycle.cancel_row_resyncs(table, "the table has left the publication");
        if self.tables.get_stored_table(id).has_unfinished_load() {
            self.tables.lifecycle.set_phase(table, TablePhase::Streaming);
        }
    }

    fn update_table(&mut self, id: TableId, definition: &Arc<TableDefinition>, mut action: Option<TransitionAction>) {
        if let Some(TransitionAction::Repair { reason: PartitionRewritten | PartitionRemoved, .. }) = action
            && let Some(load) = &mut self.keyless_load
            && load.absorb_leaf_changes(self.tables, id, definition, self.insert_lsn)
        {
            action = None;
        }
        let (record, old) = (&self.tables.registry.get_table(id).record, self.tables.registry.get_definition(id));
        if record.left_publication || record.definition != *definition {
            self.replace_definition(id, definition);
        }
        let awaits_load =
            self.keyless_load.as_ref().is_some_and(|load| load.must_finish_before_repair(self.tables, id));
        let (table, lifecycle) = (self.tables.registry.get_table(id), &mut self.tables.lifecycle);
        match action {
            Some(TransitionAction::Repair { reason, sweeps }) => {
                match find_partition_scope(reason, (&old, definition), self.insert_lsn, sweeps) {
                    Some(_) if awaits_load => {
                        lifecycle.get_progress_mut(id).queue_repair(Repair::new(reason.as_str(), RepairScope::EveryRow))
                    }
                    Some(scope) => {
                        lifecycle.queue_repair(table, Repair::new(reason.as_str(), RepairScope::Differences(scope)))
                    }
                    None => lifecycle.restart_with_repair(table, Repair::from_cause(reason.as_str())),
                }
            }
            Some(TransitionAction::Stale(StaleReason::RepairDeferred(reason))) => {
                lifecycle.mark_stale(table, reason.as_str())
            }
            _ => {}
        }
        // This comes last, as it may cancel the reload.
        apply_archive_setting(self.tables, id);
    }

    fn replace_definition(&mut self, id: TableId, new: &Arc<TableDefinition>) {
        let old = self.tables.registry.get_definition(id);
        let is_republished = self.tables.registry.get_table(id).record.left_publication;
        if !new.expected_filters.is_empty() && (is_republished || new.may_have_changed_filter(&old)) {
            self.tables.lifecycle.get_progress_mut(id).filter_start_lsn = Some(self.insert_lsn);
        }
        self.tables.registry.update_record(id, |record| {
            (record.definition, record.left_publication) = (Arc::clone(new), false);
            record.previous_columns.retain(|(end_lsn, _)| *end_lsn > self.stream_lsn);
            record.record_column_changes(&old, Some(self.insert_lsn), self.writer.get_end_position());
            let key_fields = record.key_schema.iter_mut().flat_map(|schema| &mut schema.fields);
            for (field, column) in key_fields.zip(new.iter_key_columns()) {
                if !field.column_names.contains(&column.name) {
                    field.column_names.push(column.name.clone());
                }
            }
        });
        self.tables.lifecycle.restart_row_resync(self.tables.registry.get_table(id));
    }

    /// Records why a table is not streamed, so that `wait`, `status` and `verify` distinguish a fault from a removal.
    fn update_inactive_reason(&mut self, id: TableId) {
        let table = self.tables.get_stored_table(id);
        let definition = &table.record.definition;
        let reason = table
            .record
            .left_publication
            .then(|| classify_inactive_table(definition, self.catalog, &self.context.config));
        if table.progress.inactive_reason != reason {
            if let Some(error) = reason.and_then(|reason| reason.build_delivery_error(&definition.name)) {
                log_error!(warn, error, event = "table_undelivered", "table is not being delivered");
            }
            self.tables.lifecycle.get_progress_mut(id).inactive_reason = reason;
        }
    }
}
