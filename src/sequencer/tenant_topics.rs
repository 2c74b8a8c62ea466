//! Handles tenants' topics that have records although the state has no record of them.

use super::record_writer::RecordWriter;
use super::retention::mark_rows_retained_if_inferred;
use super::table_registry::TableId;
use super::table_set::TableSet;
use crate::model::table_record::TopicRecord;
use crate::policy::infer_adopted_removal;

/// Adds `topic` to the table's record. The sweep after the table's next load covers it.
pub(super) fn adopt_tenant_topic(tables: &mut TableSet, writer: &mut RecordWriter, id: TableId, topic: TopicRecord) {
    writer.get_router_mut().add_adopted_topic(id, &topic.name);
    tables.registry.update_record(id, |record| record.topics.push(topic));
    let progress = tables.lifecycle.get_progress_mut(id);
    (progress.topic_has_records, progress.needs_sweep) = (true, true);
    mark_rows_retained_if_inferred(tables, id, infer_adopted_removal);
}

/// The topic of a new tenant has records already, which may be of rows that were deleted. If the stream added the
/// tenant, they are normally just the aborted records of the last session.
pub(super) fn handle_existing_records(tables: &mut TableSet, writer: &RecordWriter, id: TableId, topic: &str) {
    if tables.get_stored_table(id).has_unfinished_load() {
        mark_rows_retained_if_inferred(tables, id, infer_adopted_removal);
    }
    let table = tables.get_stored_table(id);
    if table.is_keyed() && table.has_unfinished_load() {
        tables.lifecycle.get_progress_mut(id).needs_sweep = true;
    } else if writer.get_router().was_added_during_load(tables.registry.get_table(id), topic) {
        tables.request_repair(id, "a tenant's topic had older records");
    }
}
