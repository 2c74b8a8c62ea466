//! Decides whether a streamed change or TRUNCATE is written, skipped, deferred, or left to a repair.
//!
//! A change is counted last, after every step that can return an `IoRequest`.

use super::decoder::{SourceTransaction, StreamDecoder};
use super::deferred_changes::{ChangeAction, DeferredChanges};
use super::relation_cache::{CachedRelation, RelationCache, Routing};
use super::route::Route;
use super::route_builder::build_routing;
use super::row_writer::RowWriter;
use super::tuples::{BufferedFrames, StreamedRow, TupleBuffers};
use crate::message::{ChangeEvent, EventCause, EventSource, Op, select_partition};
use crate::model::definition::TableDefinition;
use crate::model::lsn::Lsn;
use crate::model::row::Cell;
use crate::model::table_phase::TablePhase;
use crate::model::table_progress::TableProgress;
use crate::policy::{
    RemovalCause, find_exclude_list, find_key_and_tenant_cells, has_stricter_rules, lacks_routing_identity,
};
use crate::postgres::codec::pgoutput::{ChangeKind, RowChange};
use crate::sequencer::conflict_tracker::ConflictTracker;
use crate::sequencer::context::SequencerContext;
use crate::sequencer::io_request::{IoRequest, StepError};
use crate::sequencer::load::RowRepairs;
use crate::sequencer::lookup::{DeleteRoute, EarlierValues, ValueLookup};
use crate::sequencer::record_writer::{RecordWriter, TableEncoder};
use crate::sequencer::retention::mark_rows_retained;
use crate::sequencer::table_registry::TableId;
use crate::sequencer::table_set::TableSet;
use crate::sequencer::toast_resolver::{ToastResolver, skip_reread};

/// The components that processing a change borrows.
pub struct ChangeProcessor<'a> {
    pub context: &'a SequencerContext,
    pub decoder: &'a StreamDecoder,
    pub relations: &'a mut RelationCache,
    pub tables: &'a mut TableSet,
    pub writer: &'a mut RecordWriter,
    pub conflicts: &'a mut ConflictTracker,
    pub toast_resolver: &'a mut ToastResolver,
    pub row_repairs: &'a mut RowRepairs,
    pub deferred: &'a mut DeferredChanges,
    /// Set if `decoder` and `relations` are those of the replay of this relation's deferred changes.
    pub replayed_oid: Option<u32>,
}

/// Whether a keyless table's load has sent this transaction's changes already.
#[inline]
fn is_in_load_snapshot(progress: &TableProgress, transaction: SourceTransaction) -> bool {
    let load_snapshot = progress.load_snapshot.as_ref();
    load_snapshot
        .is_some_and(|(snapshot, end_lsn)| transaction.commit_lsn < *end_lsn && snapshot.is_visible(transaction.xid))
}

/// Whether this transaction's rows may have passed a wider row filter than the config's. A load sends them instead.
#[inline]
fn may_be_unfiltered(progress: &TableProgress, transaction: SourceTransaction) -> bool {
    progress.filter_start_lsn.is_some_and(|lsn| transaction.commit_lsn < lsn || progress.phase == TablePhase::Pending)
}

/// The route of a relation, unless its next change is in Kafka already or its table is suspended.
#[inline]
fn find_writable_route<'a>(
    cached: &'a CachedRelation,
    decoder: &StreamDecoder,
    tables: &TableSet,
) -> Option<&'a Route> {
    cached.get_route().filter(|route| {
        let table = tables.get_stored_table(route.get_table_id());
        !(table.is_suspended()
            || is_in_load_snapshot(table.progress, decoder.get_transaction())
            || decoder.is_change_committed(cached))
    })
}

/// None if the next row of the relation is skipped.
#[inline]
fn find_row_route<'a>(cached: &'a CachedRelation, decoder: &StreamDecoder, tables: &TableSet) -> Option<&'a Route> {
    find_writable_route(cached, decoder, tables).filter(|route| {
        !may_be_unfiltered(tables.lifecycle.get_progress(route.get_table_id()), decoder.get_transaction())
    })
}

/// `is_replayed` is true for a change that was deferred.
#[inline]
fn classify_change(
    route: &Route,
    kind: ChangeKind,
    (decoder, tables, deferred): (&StreamDecoder, &TableSet, &DeferredChanges),
    is_replayed: bool,
) -> ChangeAction {
    let id = route.get_table_id();
    if route.encoder.key_encoder.is_some() || !tables.get_stored_table(id).has_unfinished_load() {
        return ChangeAction::Write;
    }
    deferred.classify_change(id, kind, decoder.get_transaction(), is_replayed, route.definition.delivery.allows_sweep())
}

impl ChangeProcessor<'_> {
    pub fn reborrow_for_replay<'r>(
        &'r mut self,
        decoder: &'r StreamDecoder,
        relations: &'r mut RelationCache,
        relation_oid: u32,
    ) -> ChangeProcessor<'r> {
        let Self { context, tables, writer, conflicts, toast_resolver, row_repairs, deferred, .. } = self;
        let replayed_oid = Some(relation_oid);
        ChangeProcessor {
            context,
            decoder,
            relations,
            tables,
            writer,
            conflicts,
            toast_resolver,
            row_repairs,
            deferred,
            replayed_oid,
        }
    }

    /// `frame_bytes` holds the buffered frames, starting with that of `change`.
    #[inline]
    pub fn process_change<'t>(
        &mut self,
        change: &RowChange<'t>,
        lsn: Lsn,
        tuples: &mut TupleBuffers<'t>,
        frame_bytes: &[u8],
    ) -> Result<(), StepError> {
        let (oid, SourceTransaction { commit_lsn, xid, .. }) = (change.relation_oid, self.decoder.get_transaction());
        if self.relations.has_recent_relations() {
            self.check_recent_leaf(oid)?;
        }
        let mut cached = self.relations.get_relation_mut(oid)?;
        if !cached.is_resolved_for(commit_lsn) {
            self.resolve_route(oid)?;
            cached = self.relations.get_relation_mut(oid)?;
        }
        let Some(route) = find_row_route(cached, self.decoder, self.tables) else {
            if !self.decoder.is_change_committed(cached) {
                self.write_skipped_delete(change, lsn, frame_bytes)?;
            }
            self.relations.get_relation_mut(oid)?.increment_change_count(commit_lsn);
            return Ok(());
        };

        let action = classify_change(
            route,
            change.kind,
            (self.decoder, self.tables, self.deferred),
            self.replayed_oid.is_some(),
        );
        if matches!(action, ChangeAction::Defer | ChangeAction::WriteAndDefer) {
            self.deferred.defer_change(cached, self.decoder, frame_bytes, action == ChangeAction::WriteAndDefer)?;
        }
        if matches!(action, ChangeAction::Defer | ChangeAction::Skip) {
            cached.increment_change_count(commit_lsn);
            return Ok(());
        }

        let old_kind = cached.resolve_old_tuple_kind(tuples.parse_change(change)?);
        let row = StreamedRow {
            kind: change.kind,
            old_kind,
            before: &tuples.old,
            after: &tuples.new,
            reread_cells: &[],
            lsn,
        };
        route.check_cell_counts(&row)?;
        if let Some(filter) = &route.filter {
            let is_streaming = self.tables.lifecycle.get_progress(route.get_table_id()).phase == TablePhase::Streaming;
            if filter.is_skipped(&route.definition, &row, is_streaming)? {
                cached.increment_change_count(commit_lsn);
                return Ok(());
            }
        }
        let (id, has_enum_labels) = (route.get_table_id(), route.has_only_known_enum_labels(&row));
        if !has_enum_labels || route.is_identified_by_nested_type(&row) {
            self.tables.registry.require_catalog(xid, commit_lsn)?;
        }
        let is_written;
        if row.after.contains(&Cell::Unchanged) {
            is_written = self.write_row_with_unchanged_cells(oid, row, tuples, frame_bytes)?;
        } else {
            let source = self.decoder.get_source();
            let mut rows = RowWriter { tables: self.tables, writer: self.writer, conflicts: self.conflicts, source };
            is_written = rows.write_row(route, &route.encoder, row)?;
            if is_written && has_enum_labels {
                cached.increment_change_count(commit_lsn);
                return Ok(());
            }
        }
        if !is_written {
            self.write_skipped_delete(change, lsn, frame_bytes)?;
        }
        self.relations.get_relation_mut(oid)?.increment_change_count(commit_lsn);
        if !(is_written && has_enum_labels) {
            let reason = if is_written { "an enum label was renamed" } else { "a change did not identify its row" };
            self.tables.lifecycle.request_repair_unless_pending(self.tables.registry.get_table(id), reason);
        }
        Ok(())
    }

    /// The relation of `change` and its route, unless the change is skipped.
    pub fn resolve_row_route(
        &mut self,
        change: &RowChange,
    ) -> Result<Option<(&CachedRelation, &Route, &TableSet)>, StepError> {
        let oid = change.relation_oid;
        if self.replayed_oid.is_some_and(|replayed_oid| replayed_oid != oid) {
            return Ok(None);
        }
        self.check_recent_leaf(oid)?;
        self.resolve_route(oid)?;
        let cached = self.relations.get_relation(oid)?;
        let route = find_row_route(cached, self.decoder, self.tables).filter(|route| {
            let components = (self.decoder, &*self.tables, &*self.deferred);
            classify_change(route, change.kind, components, self.replayed_oid.is_some()) != ChangeAction::Skip
        });
        Ok(route.map(|route| (cached, route, &*self.tables)))
    }

    fn resolve_route(&mut self, oid: u32) -> Result<(), StepError> {
        let transaction = self.decoder.get_transaction();
        let is_withheld = self.relations.may_have_protected_leaf(oid, transaction.xid, transaction.commit_lsn);
        let cached = self.relations.get_relation_mut(oid)?;
        if is_withheld {
            cached.set_routing(Routing::Unroutable { expiry_lsn: Some(Lsn(transaction.commit_lsn.0 + 1)) });
        } else if !cached.is_resolved_for(transaction.commit_lsn) {
            let relation = cached.get_relation().clone();
            cached.set_routing(build_routing(self.context, self.tables, self.writer, relation, transaction)?);
            self.toast_resolver.remove_result(oid);
        }
        Ok(())
    }

    /// If the next change of `root_oid` is from a partition whose Relation was just sent, checks that partition.
    fn check_recent_leaf(&mut self, root_oid: u32) -> Result<(), StepError> {
        if let Some(leaf_oid) = self.relations.find_recent_leaf(root_oid) {
            self.resolve_route(root_oid)?;
            if let Some(root_id) = self.relations.get_relation(root_oid)?.get_route().map(Route::get_table_id) {
                let root = self.tables.registry.get_table(root_id);
                if root.record.definition.get_leaf(leaf_oid).is_some() {
                    self.tables.lifecycle.record_leaf_change(root, leaf_oid, self.decoder.get_transaction().commit_lsn);
                    if lacks_routing_identity(
                        self.relations.get_relation(leaf_oid)?.get_relation(),
                        &root.record.definition,
                    ) {
                        self.tables.request_repair(root_id, "a partition's replica identity lacked a routing column");
                    }
                } else {
                    self.handle_unknown_leaf(root_id, leaf_oid)?;
                }
            }
            self.relations.record_leaf_identity(root_oid, leaf_oid)?;
        }
        self.relations.clear_recent_relations();
        Ok(())
    }

    /// A partition that a current catalog lacks was attached and removed again between two polls.
    fn handle_unknown_leaf(&mut self, root_id: TableId, leaf_oid: u32) -> Result<(), StepError> {
        let SourceTransaction { commit_lsn, xid, .. } = self.decoder.get_transaction();
        let catalog_snapshot = self.tables.registry.require_catalog(xid, commit_lsn)?.clone();
        let root = self.tables.registry.get_definition(root_id);
        if self.is_leaf_protected(&root, leaf_oid)? {
            let end_lsn = self.tables.registry.get_catalog_end_lsn();
            self.relations.record_protected_leaf(root.oid, catalog_snapshot.clone(), end_lsn)?;
            self.tables.request_repair(root_id, "a table with stricter rules was temporarily its partition");
        }
        self.relations.record_unknown_leaf(root_id, catalog_snapshot);
        if self.tables.registry.get_table(root_id).archive == Some(false) {
            let root = self.tables.registry.get_table(root_id);
            self.tables.lifecycle.request_queued_repair(root, "a partition was attached and removed again");
        } else {
            mark_rows_retained(self.tables, root_id, RemovalCause::PartitionRemoved);
        }
        if let Some(leaf_id) = self.tables.registry.find_id_by_oid(leaf_oid) {
            self.tables.request_repair(leaf_id, "it was temporarily a partition");
        }
        self.tables.lifecycle.record_membership_change(commit_lsn);
        Ok(())
    }

    fn is_leaf_protected(&self, root: &TableDefinition, leaf_oid: u32) -> Result<bool, StepError> {
        let (registry, rules) = (&self.tables.registry, &self.context.config.rules);
        let name = &self.relations.get_relation(leaf_oid)?.get_relation().name;
        let leaf_id = registry.find_id_by_oid(leaf_oid).or_else(|| registry.find_id_by_name(name));
        let definition = leaf_id.map(|id| &*registry.get_table(id).record.definition);
        Ok(registry.find_exclusion(leaf_oid).is_some_and(|exclusion| exclusion.is_listed())
            || find_exclude_list(rules, name).is_some()
            || (self.context.config.has_rules() && has_stricter_rules(rules, (name, definition), root)))
    }

    /// As [`RowWriter::write_row`], for a row of the relation `oid` that has unchanged TOAST values.
    fn write_row_with_unchanged_cells(
        &mut self,
        oid: u32,
        row: StreamedRow,
        tuples: &TupleBuffers,
        frame_bytes: &[u8],
    ) -> Result<bool, StepError> {
        let cached = self.relations.get_relation(oid)?;
        let route = cached.get_route().expect("the caller has found the route");
        let (id, first_number) = (route.get_table_id(), self.decoder.get_frame_number());
        let frames =
            BufferedFrames { relation: cached.get_relation(), first_frame_number: first_number, bytes: frame_bytes };
        let (mut resolved, skipped_key) = if self.row_repairs.is_table_locked(id) {
            skip_reread(route, tuples)
        } else {
            (self.toast_resolver.resolve_row(route, tuples, frames, self.conflicts)?, None)
        };
        let table = self.tables.get_stored_table(id);
        let is_row_removed = row.kind == ChangeKind::Update
            && resolved.reread_cells.is_empty()
            && route.has_unchanged_cells(&resolved.cells);
        let earlier_values = if is_row_removed
            && table.may_remove_rows_without_delete()
            && !route.definition.delivery.is_append_only()
        {
            let SourceTransaction { commit_lsn, xid, .. } = self.decoder.get_transaction();
            // A poll cannot detect the removal of a table or partition that no poll saw with this row.
            let may_be_retained = table.may_have_removed_row_without_delete(commit_lsn)
                || skipped_key.is_some()
                || table.record.left_publication
                || table.progress.phase == TablePhase::Pending
                || table.progress.queued_repair.is_some()
                || self.relations.may_have_unknown_leaf(id, xid);
            let lookup = ValueLookup {
                registry: &self.tables.registry,
                writer: self.writer,
                toast_resolver: self.toast_resolver,
                route,
                frames,
            };
            lookup.find_earlier_values(&StreamedRow { after: &resolved.cells, ..row }, may_be_retained)?
        } else {
            EarlierValues::default()
        };
        for (cell_index, text) in &earlier_values.cells {
            resolved.cells[*cell_index] = Cell::Text(text.as_bytes());
        }
        let premasked_encoder = (!earlier_values.masked_cells.is_empty()).then(|| TableEncoder {
            value_encoder: route.encoder.value_encoder.with_premasked_cells(&earlier_values.masked_cells),
            key_encoder: route.encoder.key_encoder.clone(),
            partitioner: route.encoder.partitioner.clone(),
            keying: route.encoder.keying.clone(),
            ..route.encoder
        });
        let row = StreamedRow { after: &resolved.cells, reread_cells: &resolved.reread_cells, ..row };
        if let Some(stamper) = self.writer.get_stamper_mut().filter(|_| skipped_key.is_some()) {
            stamper.mark_reread_skipped();
        }
        let source = self.decoder.get_source();
        let mut rows = RowWriter { tables: self.tables, writer: self.writer, conflicts: self.conflicts, source };
        let is_written = rows.write_row(route, premasked_encoder.as_ref().unwrap_or(&route.encoder), row)?;
        if let Some(key) = skipped_key {
            self.row_repairs.add_key(id, &route.definition, key);
            self.tables.lifecycle.get_progress_mut(id).has_skipped_rereads = true;
        }
        let counters = self.writer.get_counters_mut(id);
        counters.reread_count += u64::from(is_written && !row.reread_cells.is_empty());
        counters.missing_count += u64::from(is_written && route.has_unchanged_cells(row.after));
        Ok(is_written)
    }

    /// `change` is skipped. Writes the delete that it implies, unless a sweep will.
    #[cold]
    fn write_skipped_delete(&mut self, change: &RowChange, lsn: Lsn, frame_bytes: &[u8]) -> Result<(), StepError> {
        let (cached, transaction) =
            (self.relations.get_relation_mut(change.relation_oid)?, self.decoder.get_transaction());
        let (relation, route, registry) = (cached.get_relation(), cached.get_route(), &self.tables.registry);
        let named_id = || registry.find_id_by_name(&relation.name).or_else(|| registry.find_id_by_oid(relation.oid));
        let Some(id) = route.map(Route::get_table_id).or_else(named_id) else { return Ok(()) };
        if change.kind != ChangeKind::Delete {
            self.tables.lifecycle.record_skipped_change(id);
        }
        let (table, registry) = (self.tables.get_stored_table(id), &self.tables.registry);
        let delivery = &table.record.definition.delivery;
        if change.kind == ChangeKind::Insert
            || delivery.skips_deletes
            || delivery.is_append_only()
            || registry.is_excluded(relation.oid)
            || table.progress.pause.is_some()
            || table.sweeps_skipped_deletes()
            || !(table.is_keyed() && table.progress.topic_has_records)
            || is_in_load_snapshot(table.progress, transaction)
            || table.progress.has_lost_all_topics(table.record)
        {
            return Ok(());
        }
        // A suspension can last for days, and a row that the stream would otherwise send needs no lookup.
        let is_row_published =
            table.is_suspended() && route.is_some() && !may_be_unfiltered(table.progress, transaction);
        if cached.get_delete_route().is_none() {
            let address_cells = match route {
                Some(route) => Some((route.key_cell_indexes.clone(), route.encoder.tenant_cell_index)),
                None => find_key_and_tenant_cells(relation, table.record, registry.get_types()),
            };
            let Some((key_cells, tenant_cell)) = address_cells else { return Ok(()) };
            let (definition, partitioner) =
                (registry.get_definition(id), route.and_then(|route| route.encoder.partitioner.clone()));
            let encoder = self.writer.build_definition_encoder(&mut self.tables.registry, id, &definition)?;
            cached.set_delete_route(DeleteRoute {
                encoder,
                key_cell_indexes: key_cells,
                tenant_cell_index: tenant_cell,
                partitioner,
            });
        }
        let route = cached.get_delete_route().expect("the delete route was just set");
        let (first_number, mut tuples) = (self.decoder.get_frame_number(), TupleBuffers::default());
        let frames =
            BufferedFrames { relation: cached.get_relation(), first_frame_number: first_number, bytes: frame_bytes };
        self.writer.get_lookups_mut().expire_before_frame(first_number);
        let removed_key =
            route.find_removed_key(self.tables, self.writer, change, &mut tuples, frames, is_row_published)?;
        let Some((scope, key)) = removed_key else { return Ok(()) };
        let topic = &self.tables.registry.get_table(route.encoder.table_id).record.topics[scope.topic_index];
        let partition = scope.partition.unwrap_or_else(|| select_partition(&key, topic.partition_count));
        let destination = self.writer.build_key_destination(scope, partition, &key);
        let (before, source) = (route.project_key(self.tables, &tuples.old), self.decoder.get_source());
        let event = ChangeEvent { before: Some(&before), ..self.writer.build_event(Op::Delete, source, lsn) };
        let mut rows = RowWriter { tables: self.tables, writer: self.writer, conflicts: self.conflicts, source };
        Ok(rows.write_event(&route.encoder, destination, &event)?)
    }

    pub fn process_truncate(&mut self, relation_oids: &[u32], lsn: Lsn, now: i64) -> Result<(), StepError> {
        self.relations.clear_recent_relations();
        self.resolve_truncated_routes(relation_oids)?;
        let SourceTransaction { commit_lsn, commit_time, xid } = self.decoder.get_transaction();
        let mut source = EventSource::default();
        source.set_transaction(EventCause::Truncate, Some(xid), commit_time, now, None);
        for &oid in relation_oids {
            let cached = self.relations.get_relation_mut(oid)?;
            if let Some(route) = find_writable_route(cached, self.decoder, self.tables) {
                let (id, cutoff_position) = (route.get_table_id(), self.writer.get_next_position());
                let delivery = &route.definition.delivery;
                if delivery.has_truncate_events {
                    self.writer.write_truncate(self.tables, &route.encoder, &source, lsn)?;
                }
                let table = self.tables.get_stored_table(id);
                if table.archive == Some(true) || !delivery.allows_sweep() {
                    mark_rows_retained(self.tables, id, RemovalCause::PossiblyTruncated);
                } else if !table.retains_truncated_rows() && !delivery.skips_truncates {
                    if !table.is_keyed() {
                        self.writer.write_truncate(self.tables, &route.encoder, &source, lsn)?;
                    }
                    self.tables.lifecycle.apply_truncate(
                        self.tables.registry.get_table(id),
                        cutoff_position,
                        commit_time,
                    );
                }
            }
            cached.increment_change_count(commit_lsn);
            self.writer.advance_stamped_event();
        }
        Ok(())
    }

    /// Requests all missing schemas at once, as the step is repeated from its first table after each request.
    fn resolve_truncated_routes(&mut self, relation_oids: &[u32]) -> Result<(), StepError> {
        let mut missing_schemas = Vec::new();
        for &oid in relation_oids {
            match self.resolve_route(oid) {
                Err(StepError::NeedsIo(IoRequest::RegisterSchemas(schemas))) => missing_schemas.extend(schemas),
                result => result?,
            }
            // The rows of a partition that was dropped since the last catalog poll must not be deleted with the rest.
            if self.relations.get_relation(oid)?.get_route().is_some_and(|route| route.definition.is_partitioned) {
                let SourceTransaction { commit_lsn, xid, .. } = self.decoder.get_transaction();
                self.tables.registry.require_catalog(xid, commit_lsn)?;
            }
        }
        if missing_schemas.is_empty() { Ok(()) } else { Err(IoRequest::RegisterSchemas(missing_schemas).into()) }
    }
}
