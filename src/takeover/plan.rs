//! Checks that Debezium's slot and topics can be continued, and finds where it stopped. It changes nothing.

use std::collections::{BTreeMap, HashMap};
use std::hash::RandomState;
use std::sync::Arc;

use super::backlog::BacklogReader;
use super::backlog_match::{BacklogMatcher, TopicBacklog};
use super::context::TakeoverContext;
use super::event_topics::find_event_topics;
use super::offline_sequencer::OfflineSequencer;
use super::record_inspector::{RecordInspector, TopicFormat, TopicRole};
use super::schemas::SchemaResolver;
use super::seed::{SeedInput, seed_tables};
use super::snapshot_check::{SnapshotEvidence, find_row_surpluses};
use super::tail_reader::TailReader;
use super::topic_check::check_topics;
use crate::client::rule_check::RuleChecker;
use crate::client::setup::{find_table_errors, find_takeover_server_errors};
use crate::config::Config;
use crate::error::{Error, ErrorCode, Result};
use crate::model::lsn::Lsn;
use crate::model::pipeline_state::{PipelineState, get_state_topic};
use crate::model::row::TableName;
use crate::model::table_phase::TablePhase;
use crate::model::table_record::TableRecord;
use crate::model::takeover::StreamPosition;
use crate::policy::{ResolvedCatalog, assign_topics, check_table_limit};
use crate::topic_scan::owner::build_foreign_topic_error;

pub struct TakeoverPlan {
    /// The slot's confirmed LSN.
    pub start_lsn: Lsn,
    /// Sorted by name.
    pub topics: Vec<PlannedTopic>,
    /// The records do not show whether Debezium has finished its snapshot.
    pub may_lack_snapshot_rows: bool,
    /// They will be stale or be repaired, as for DDL since the slot's oldest change.
    pub outdated_tables: Vec<TableName>,
    pub has_unbounded_wal: bool,
    pub(super) seed: SeedInput,
    /// Its new schemas have placeholder ids.
    pub(super) state: PipelineState,
}

pub struct PlannedTopic {
    pub name: String,
    /// `None` if the topic does not exist.
    pub partition_count: Option<i32>,
    pub backlog: TopicBacklog,
}

impl TakeoverPlan {
    pub fn list_compared_tables(&self) -> impl Iterator<Item = &TableName> {
        self.state.tables.iter().filter(|(_, record)| !record.definition.delivery.is_outbox).map(|(name, _)| name)
    }
}

/// The inner error has every reason for which the takeover is refused.
pub fn plan_takeover(context: &TakeoverContext, schemas: &SchemaResolver) -> Result<Result<TakeoverPlan, Vec<Error>>> {
    let TakeoverContext { pipeline, runtime, sql, registry, .. } = context;
    let errors = runtime.block_on(find_takeover_server_errors(pipeline, sql))?;
    if !errors.is_empty() {
        return Ok(Err(errors));
    }
    // The slot is copied before the topics' ends are read, so they include all that a running Debezium has confirmed.
    let mut backlog_reader = BacklogReader::open_stream(context)?;
    let seed = read_seed_input(context)?;
    let state = seed_tables(context, &seed, schemas)?;
    let (inspector, mut snapshots) =
        (build_inspector(&pipeline.config, &seed, &state, schemas), SnapshotEvidence::default());
    let mut tail_reader = TailReader::new(&context.cluster, &seed.offsets);
    let mut errors = runtime.block_on(find_table_errors(pipeline, sql, &[], false, &state, registry))?;
    errors.extend(check_topics(context, &state, &inspector, &mut tail_reader, &mut snapshots)?);
    if !errors.is_empty() {
        return Ok(Err(errors));
    }

    let start_lsn = backlog_reader.slot.confirmed_lsn;
    let mut sequencer = OfflineSequencer::new(context, state.clone(), Some(start_lsn), &seed.offsets, schemas);
    let mut matcher =
        BacklogMatcher::new(&mut tail_reader, &inspector, backlog_reader.slot.clone(), context.slots.is_resumed());
    sequencer.poll_catalog()?;
    backlog_reader.read_records(&mut sequencer, |trace, record| matcher.add_record(trace, record))?;
    let has_streamed = matcher.sum_up_topics().values().any(|backlog| backlog.sent_count > 0);
    let is_snapshot_finished = snapshots.check_finished(start_lsn, has_streamed)?;
    let surpluses = if is_snapshot_finished { Vec::new() } else { find_row_surpluses(context, &state)? };
    if !surpluses.is_empty() {
        backlog_reader.read_records(&mut sequencer, |trace, record| matcher.add_record(trace, record))?;
    }
    let mut backlogs = matcher.sum_up_topics();
    surpluses.iter().try_for_each(|surplus| surplus.check_backlog(&backlogs))?;
    let truncates = std::mem::take(&mut sequencer.truncates);
    let final_state = sequencer.into_state();
    resend_after_truncates(truncates, &final_state, &mut backlogs);
    let mut progress = final_state.table_progress;
    progress.retain(|_, progress| progress.is_stale() || progress.phase == TablePhase::Pending);
    let mut errors = Vec::from_iter(backlogs.iter().filter(|(_, backlog)| backlog.has_other_keys).map(|(topic, _)| {
        let cause = format!("the topic {topic} has the slot's changes under other keys than pgsluice gives them");
        Error::new(ErrorCode::TakeoverTopicIncompatible, cause, "make the key settings match the connector's")
    }));
    errors.extend(find_foreign_topic_errors(context, &seed, &backlogs)?);
    if !errors.is_empty() {
        return Ok(Err(errors));
    }

    inspector.formats.keys().for_each(|topic| _ = backlogs.entry(topic.clone()).or_default());
    let topics = backlogs.into_iter().map(|(name, backlog)| PlannedTopic {
        partition_count: seed.offsets.get(&name).map(|ranges| ranges.len() as i32),
        name,
        backlog,
    });
    let unbounded_query = "SELECT current_setting('max_slot_wal_keep_size') = '-1'";
    Ok(Ok(TakeoverPlan {
        start_lsn,
        topics: topics.collect(),
        may_lack_snapshot_rows: !is_snapshot_finished || snapshots.has_incremental_snapshot,
        outdated_tables: progress.into_keys().collect(),
        has_unbounded_wal: runtime.block_on(sql.query_typed_one(unbounded_query, &[]))?.get(0),
        seed,
        state,
    }))
}

/// Reads the catalog, and the offsets of those of its topics that exist.
fn read_seed_input(context: &TakeoverContext) -> Result<SeedInput> {
    let TakeoverContext { pipeline, runtime, cluster, stored_state, .. } = context;
    let poll = context.poll_catalog(&mut context.create_catalog_reader(stored_state)?)?;
    let (config, catalog) = (&*pipeline.config, poll.catalog.as_ref().expect("the first poll returns a catalog"));
    check_catalog(context, catalog)?;
    let assigned = assign_topics(&pipeline.name, catalog, &BTreeMap::new()).into_iter();
    let table_topics = assigned.filter(|(name, _)| !catalog.tables[name].delivery.is_outbox).map(|(_, topic)| topic);
    let table_topics: Vec<_> = table_topics.collect::<Result<_>>()?;

    let mut existing = runtime.block_on(cluster.list_topics())?;
    let slot_name = &context.slots.debezium_name;
    if *slot_name != pipeline.slot_name && existing.contains_key(&get_state_topic(slot_name)) {
        let cause = format!("the slot {slot_name} has the name of another pgsluice pipeline");
        return Err(Error::new(ErrorCode::TakeoverSlotUnusable, cause, "give --slot the connector's slot.name"));
    }
    let mut topics = Vec::from_iter(table_topics.iter().filter_map(|topic| existing.remove_entry(topic)));
    let has_loaded_table =
        catalog.tables.values().any(|table| !table.delivery.is_outbox && table.get_settings(config).load);
    let event_topics = find_event_topics(context, &existing)?;
    if topics.is_empty() && event_topics.is_empty() && has_loaded_table {
        return Err(Error::new(
            ErrorCode::TakeoverTopicIncompatible,
            format!("none of the tables' topics exists, such as {}", table_topics[0]),
            "make topics.prefix and topics.routes match the connector's. If it has sent no row, drop its slot and use `pgsluice run`",
        ));
    }
    topics.extend(event_topics.keys().filter_map(|topic| existing.remove_entry(topic)));
    Ok(SeedInput {
        offsets: runtime.block_on(cluster.read_offset_ranges(topics))?,
        poll,
        event_topics,
        foreign_topics: existing,
    })
}

fn check_catalog(context: &TakeoverContext, catalog: &ResolvedCatalog) -> Result<()> {
    let TakeoverContext { pipeline, runtime, sql, registry, stored_state, slots, .. } = context;
    check_table_limit(catalog, &pipeline.config)?;
    for table in catalog.tables.values() {
        let difference = match table.tenant_index {
            _ if !table.message_options.is_debezium() => "does not have dialect = \"debezium\"",
            Some(_) => "has a topic for each tenant",
            None if table.delivery.has_partition_columns() => "has `partition_by`",
            None => continue,
        };
        let cause = format!("{} {difference}, so it cannot continue Debezium's topic", table.name);
        return Err(Error::new(
            ErrorCode::TakeoverTopicIncompatible,
            cause,
            "use the config that `pgsluice import` writes",
        ));
    }
    runtime.block_on(RuleChecker::new(pipeline, registry, stored_state, false).check_lost_rules(catalog))?;
    // Changes from before a row filter would be sent unfiltered.
    if !slots.source.is_pgoutput() || catalog.tables.values().any(|table| !table.expected_filters.is_empty()) {
        runtime.block_on(slots.source.require_older_publication(sql, pipeline.get_publication_name()?))?;
    }
    Ok(())
}

pub(super) fn build_inspector<'a>(
    config: &Config,
    seed: &SeedInput,
    state: &PipelineState,
    schemas: &'a SchemaResolver<'a>,
) -> RecordInspector<'a> {
    let default_options = config.get_message_options(config.get_section_config(None));
    let mut definitions = state.tables.values().map(|record| &record.definition);
    let outbox_options =
        definitions.find(|table| table.delivery.is_outbox).map_or(&default_options, |table| &table.message_options);
    let outbox_format = TopicFormat { role: TopicRole::Outbox, options: Arc::clone(outbox_options), is_shared: true };
    let mut formats = HashMap::new();
    for (topic, &role) in &seed.event_topics {
        let options = if role == TopicRole::Outbox { outbox_options } else { &default_options };
        formats.insert(topic.clone(), TopicFormat { role, options: Arc::clone(options), is_shared: true });
    }
    for TableRecord { definition, topics, .. } in state.tables.values() {
        // A route can give the connectors of several databases one topic.
        let is_shared = !config.topics.routes.is_empty();
        let format =
            TopicFormat { role: TopicRole::Tables, options: Arc::clone(&definition.message_options), is_shared };
        formats.extend(topics.iter().map(|topic| (topic.name.clone(), format.clone())));
    }
    RecordInspector { schemas, formats, default_format: outbox_format, hasher: RandomState::new() }
}

/// `state` is that at the end of the backlog.
fn resend_after_truncates(
    truncates: Vec<(u32, StreamPosition)>,
    state: &PipelineState,
    backlogs: &mut BTreeMap<String, TopicBacklog>,
) {
    let first_positions: HashMap<_, _> = truncates.into_iter().rev().collect();
    for (name, record) in &state.tables {
        let definition = &record.definition;
        let is_cleared =
            definition.key.is_empty() && definition.operations.truncate && definition.delivery.allows_sweep();
        if let Some(&position) = first_positions.get(&definition.oid)
            && (is_cleared || matches!(state.table_progress[name].phase, TablePhase::Sweeping { .. }))
        {
            for topic in &record.topics {
                backlogs.entry(topic.name.clone()).or_default().resend_from(position);
            }
        }
    }
}

/// An outbox router may send a change of the backlog to a topic that shows no sign of being Debezium's.
fn find_foreign_topic_errors(
    context: &TakeoverContext,
    seed: &SeedInput,
    backlogs: &BTreeMap<String, TopicBacklog>,
) -> Result<Vec<Error>> {
    let topics =
        Vec::from_iter(backlogs.keys().filter_map(|topic| Some((topic.clone(), *seed.foreign_topics.get(topic)?))));
    let nonempty = topics
        .iter()
        .zip(context.runtime.block_on(context.cluster.has_records(&topics))?)
        .filter(|(_, has_records)| *has_records);
    Ok(nonempty.map(|((topic, _), _)| build_foreign_topic_error(topic, "another program")).collect())
}
