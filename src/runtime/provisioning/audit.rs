//! Stores the consequences of deleted or recreated topics at the start of a session, before any row is written.
//!
//! A table with such a topic is suspended until a resync, for which its topics are created again. A crash at any step
//! leaves the resync pending, so the next session repeats the audit.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::provisioner::Provisioner;
use crate::client::lost_topics::{TopicAudit, build_outbox_lost_error, mark_lost_topics, to_expected_topic};
use crate::error::{Result, log_error};
use crate::message::get_outbox_topic;
use crate::model::checkpoint::Checkpoint;
use crate::model::control_request::{ControlRequest, ResyncRequest, iter_unapplied_requests};
use crate::model::pipeline_state::{PipelineState, StateRecord, get_control_topic, get_state_topic};
use crate::model::retention::Retention;
use crate::model::row::TableName;
use crate::policy::{
    build_event_encoding, find_event_encoding_error, get_configured_partition_count, list_removable_tables,
};
use crate::sequencer::TopicRequest;
use crate::state::{ControlReader, StateWriter};

/// The tables that this session will load again.
pub struct ReloadScope {
    resyncs: Vec<ResyncRequest>,
    has_new_slot: bool,
    /// `resync --outbox` or `resync --all --purge` is pending.
    accepts_event_encoding: bool,
}

impl ReloadScope {
    pub fn new(control: &ControlReader, checkpoint: &Checkpoint, has_new_slot: bool) -> Self {
        let unapplied =
            || iter_unapplied_requests(&control.pending_requests, checkpoint.applied_offset, &checkpoint.database);
        let resyncs = Vec::from_iter(unapplied().filter_map(|(_, request)| request.as_resync().cloned()));
        let accepts_event_encoding = resyncs.iter().any(|resync| resync.table.is_none() && resync.is_purge)
            || unapplied().any(|(_, request)| *request == ControlRequest::AcceptOutboxLoss);
        Self { resyncs, has_new_slot, accepts_event_encoding }
    }

    fn includes_table(&self, table: &TableName, is_published: bool) -> bool {
        let is_named = self.resyncs.iter().any(|resync| resync.table.as_ref() == Some(table));
        let is_covered = self.has_new_slot || self.resyncs.iter().any(|resync| resync.includes_table(table));
        is_named || (is_published && is_covered)
    }

    fn purges_table(&self, table: &TableName) -> bool {
        self.resyncs.iter().any(|resync| resync.is_purge && resync.includes_table(table))
    }
}

/// Updates `state`, commits the changes, and has the monitor watch every intact topic.
pub async fn audit_table_topics(
    provisioner: &Provisioner,
    state: &mut PipelineState,
    reload_scope: &ReloadScope,
    writer: &mut StateWriter,
) -> Result<()> {
    let encoding_error = find_event_encoding_error(&provisioner.pipeline.config, state);
    encoding_error.filter(|_| !reload_scope.accepts_event_encoding).map_or(Ok(()), Err)?;
    let TopicAudit { identified_tables, suspended_tables, missing_topics } =
        mark_lost_topics(&provisioner.cluster, state).await?;
    let removed = list_removable_tables(state, &provisioner.pipeline.config, |topic| !missing_topics.contains(topic));
    for name in &removed {
        tracing::info!(
            event = "table_state_removed",
            table = %name,
            "removing the state of a table that has left the publication and whose topics are deleted"
        );
        state.apply_record(StateRecord::TableRemoved(name.clone()));
    }
    for (name, record) in &state.tables {
        let intact = record.topics.iter().filter(|topic| !state.table_progress[name].lost_topics.contains(&topic.name));
        provisioner.topic_monitor.watch_topics(intact.map(to_expected_topic));
    }
    provisioner.acquirer.set_takeover_offsets(state.list_takeover_offsets());
    let restored = restore_tables(provisioner, state, reload_scope).await?;
    for name in suspended_tables.difference(&restored) {
        if state.tables.get(name).is_some_and(|record| !record.left_publication)
            && let Some(error) = state.table_progress[name].get_stale_error(name)
        {
            log_error!(warn, error.with_table(name), event = "table_stale", "the table is stale");
        }
    }

    let tables =
        identified_tables.union(&restored).filter_map(|name| Some(StateRecord::Table(state.tables.get(name)?.clone())));
    let progress = suspended_tables
        .union(&restored)
        .filter_map(|name| Some(StateRecord::TableProgress(name.clone(), state.table_progress.get(name)?.clone())));
    let mut records = tables.chain(progress).chain(removed.into_iter().map(StateRecord::TableRemoved)).peekable();
    if records.peek().is_none() {
        return Ok(());
    }
    writer.store_records(records).await
}

/// Creates the lost topics of the tables in `reload_scope`, and returns those tables.
async fn restore_tables(
    provisioner: &Provisioner,
    state: &mut PipelineState,
    reload_scope: &ReloadScope,
) -> Result<BTreeSet<TableName>> {
    let (mut restored, mut requests) = (BTreeSet::new(), Vec::new());
    for (name, record) in &mut state.tables {
        let lost_topics = &state.table_progress[name].lost_topics;
        if lost_topics.is_empty() || !reload_scope.includes_table(name, !record.left_publication) {
            continue;
        }
        // A new topic has no key to move, so a purge may also lower its partition count.
        let configured_count = get_configured_partition_count(&record.definition, &provisioner.pipeline.config);
        if let Some(count) = configured_count.filter(|_| reload_scope.purges_table(name)) {
            let lost = record.topics.iter_mut().filter(|topic| lost_topics.contains(&topic.name));
            lost.for_each(|topic| topic.partition_count = topic.partition_count.min(count));
        }
        requests.extend(record.topics.iter().filter(|topic| lost_topics.contains(&topic.name)).map(|topic| {
            let definition = Arc::clone(&record.definition);
            TopicRequest { definition, topic: topic.name.clone(), partition_count: Some(topic.partition_count) }
        }));
        restored.insert(name.clone());
    }
    if !requests.is_empty() && !provisioner.pipeline.config.topics.create {
        // For a purge under another `topic`, the user must delete the old topics and not create them again.
        let existing = provisioner.cluster.list_topics().await?;
        requests.retain(|request| {
            existing.contains_key(&request.topic) || !reload_scope.purges_table(&request.definition.name)
        });
    }
    let names: Vec<_> = requests.iter().map(|request| request.topic.clone()).collect();
    if !requests.is_empty() {
        provisioner.acquirer.restore_topics(requests).await?;
    }
    let ids = provisioner.topic_monitor.watch_and_get_topic_ids(names.iter().cloned()).await?;
    let ids: HashMap<_, _> = names.into_iter().zip(ids).collect();
    for (name, record) in state.tables.iter_mut().filter(|(name, _)| restored.contains(name)) {
        let progress = state.table_progress.entry(name.clone()).or_default();
        if progress.has_lost_all_topics(record) {
            progress.retention = Retention::NoRetainedRows;
        }
        // The load clears this. A table that is not loaded automatically after a new slot keeps it.
        progress.stale_reason = progress.get_stale_error(name).map(|error| error.cause);
        progress.lost_topics.clear();
        for topic in &mut record.topics {
            if let Some(id) = ids.get(&topic.name) {
                (topic.id, topic.takeover_offsets) = (id.clone(), Vec::new());
            }
        }
    }
    Ok(restored)
}

/// Has the monitor watch the topics that belong to no table. Records their encoding, the outbox topic's id, and a loss
/// of that topic, in `checkpoint`.
pub async fn audit_pipeline_topics(provisioner: &Provisioner, checkpoint: &mut Checkpoint) -> Result<()> {
    let (pipeline, monitor) = (&provisioner.pipeline, &provisioner.topic_monitor);
    checkpoint.event_encoding = build_event_encoding(&pipeline.config);
    let outbox_topic = pipeline.has_outbox().then(|| get_outbox_topic(&pipeline.name));
    let metadata_topics = [get_state_topic(&pipeline.name), get_control_topic(&pipeline.name)];
    let mut ids = monitor.watch_and_get_topic_ids(metadata_topics.into_iter().chain(outbox_topic.clone())).await?;
    let Some(topic) = outbox_topic else {
        (checkpoint.outbox_topic_id, checkpoint.is_outbox_lost) = (None, false);
        return Ok(());
    };
    if let Some(id) = ids.pop().flatten()
        && checkpoint.outbox_topic_id.replace(id.clone()).is_some_and(|stored_id| stored_id != id)
    {
        checkpoint.is_outbox_lost = true;
        let error = build_outbox_lost_error(&topic);
        log_error!(error, error, event = "outbox_topic_lost", topic, "later outbox messages go to a new topic");
    }
    Ok(())
}
