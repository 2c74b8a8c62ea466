//! Compares Debezium's topics with the tables, while it may still be writing them.
//!
//! Debezium cannot be waited for, as its slot lags by a minute or by a transaction. So the backlog is decoded again, and
//! a key is not compared if it has a change that the plan did not find in its topic.

use std::collections::{BTreeSet, HashMap};
use std::ops::ControlFlow;

use tokio::runtime::Handle;

use super::backlog::BacklogReader;
use super::context::TakeoverContext;
use super::offline_sequencer::OfflineSequencer;
use super::plan::{TakeoverPlan, build_inspector};
use super::record_inspector::{RecordInspector, RecordOrigin};
use super::schemas::SchemaResolver;
use crate::compare::{ComparisonProgress, KeyHash, KeyNamespace, TableComparer, hash_key};
use crate::error::Result;
use crate::model::quote::quote_table;
use crate::model::row::TableName;
use crate::model::table_progress::TableProgress;
use crate::model::table_record::{TableRecord, TopicRecord};
use crate::postgres::SqlConnection;
use crate::verify::{TableComparison, TopicFeed, compare_stored_table};

const NO_SNAPSHOT_REASON: &str = "Debezium never took a snapshot of these rows";
const UNSENT_REASON: &str = "Debezium has yet to send changes of this table";

pub struct DebeziumComparison<'a> {
    comparer: TableComparer,
    inspector: RecordInspector<'a>,
    feed: DebeziumFeed<'a>,
}

struct DebeziumFeed<'a> {
    context: &'a TakeoverContext,
    plan: &'a TakeoverPlan,
    backlog_reader: BacklogReader<'a>,
    sequencer: OfflineSequencer<'a>,
    /// By topic. A record without a key adds only its topic.
    unsent_keys: HashMap<String, BTreeSet<KeyHash>>,
    /// The topic of the table that is being compared, and whether the backlog was read since its scans.
    current_topic: (&'a str, bool),
}

impl<'a> DebeziumComparison<'a> {
    pub fn new(context: &'a TakeoverContext, plan: &'a TakeoverPlan, schemas: &'a SchemaResolver<'a>) -> Result<Self> {
        let (pipeline, backlog_reader) = (&context.pipeline, BacklogReader::open_stream(context)?);
        let start_lsn = Some(backlog_reader.slot.confirmed_lsn);
        let mut sequencer = OfflineSequencer::new(context, plan.state.clone(), start_lsn, &plan.seed.offsets, schemas);
        sequencer.poll_catalog()?;
        Ok(Self {
            comparer: pipeline.build_comparer(pipeline.get_publication_name()?)?,
            inspector: build_inspector(&pipeline.config, &plan.seed, &plan.state, schemas),
            feed: DebeziumFeed {
                context,
                plan,
                backlog_reader,
                sequencer,
                unsent_keys: HashMap::new(),
                current_topic: ("", false),
            },
        })
    }

    pub fn compare_table(&mut self, name: &TableName, progress: &ComparisonProgress) -> Result<TableComparison> {
        let DebeziumFeed { context, plan, .. } = self.feed;
        let mut record = plan.state.tables[name].clone();
        self.feed.current_topic = (&plan.state.tables[name].subject_prefix, false);
        record.topics.retain(|topic| plan.seed.offsets.contains_key(&topic.name));
        let config = &context.pipeline.config;
        let mut comparison = compare_stored_table(&mut self.comparer, &mut self.feed, &record, config, progress)
            .map_err(|error| error.with_context(format_args!("comparing {name}")).with_table(name))?;

        if !comparison.is_keyed && comparison.has_failed() && self.feed.find_unsent_keys()?.is_some() {
            comparison.missing.allowed_reason.get_or_insert(UNSENT_REASON);
            comparison.surplus.allowed_reason.get_or_insert(UNSENT_REASON);
        }
        let missing = &mut comparison.missing;
        if missing.count > 0 && missing.allowed_reason.is_none() && self.predates_topic(&record, missing.count)? {
            missing.allowed_reason = Some(NO_SNAPSHOT_REASON);
        }
        Ok(comparison)
    }

    /// Whether the topic starts with streamed changes, and `row_count` rows of the table may be older than those.
    fn predates_topic(&mut self, record: &TableRecord, row_count: u64) -> Result<bool> {
        let (mut first_xid, mut may_have_snapshot) = (None, false);
        for topic in &record.topics {
            for partition in 0..topic.partition_count {
                self.comparer.topic_scanner.reader.read_to_end(&topic.name, partition, 0, |consumed| {
                    let oldest =
                        self.inspector.inspect_record(&topic.name, consumed.key, consumed.value, consumed.headers)?;
                    if oldest.fingerprint.is_tombstone {
                        return Ok(ControlFlow::Continue(()));
                    }
                    may_have_snapshot |= oldest.origin != RecordOrigin::Stream;
                    first_xid = first_xid.into_iter().chain(oldest.xid).min();
                    Ok(ControlFlow::Break(()))
                })?;
            }
        }
        let Some(xid) = first_xid.filter(|_| !may_have_snapshot) else { return Ok(!may_have_snapshot) };
        let query = format!(
            "SELECT count(*) FROM (SELECT FROM {} WHERE age(xmin) NOT BETWEEN 0 AND age('{}'::xid) LIMIT {row_count}) old",
            quote_table(&record.definition.name),
            xid as u32
        );
        Ok(self.feed.context.count_rows(&query)?.is_none_or(|old_count| old_count == row_count))
    }
}

impl DebeziumFeed<'_> {
    /// `None` if the current topic has every change so far.
    fn find_unsent_keys(&mut self) -> Result<Option<&BTreeSet<KeyHash>>> {
        if !std::mem::replace(&mut self.current_topic.1, true) {
            let topics = &self.plan.topics;
            self.backlog_reader.read_records(&mut self.sequencer, |trace, record| {
                let index = topics.binary_search_by_key(&&trace.topic, |topic| &topic.name).ok();
                let mut ranges = index.into_iter().flat_map(|index| &topics[index].backlog.sent_ranges);
                if !ranges.any(|range| range.has_record(record, trace.position)) {
                    let key = record.key.map(|key| hash_key(KeyNamespace::default(), key));
                    self.unsent_keys.entry(trace.topic.clone()).or_default().extend(key);
                }
                Ok(())
            })?;
        }
        Ok(self.unsent_keys.get(self.current_topic.0))
    }
}

impl TopicFeed for DebeziumFeed<'_> {
    fn get_connection(&self) -> (&Handle, &SqlConnection) {
        (&self.context.runtime, &self.context.sql)
    }

    fn get_table_progress(&self, table: &TableName) -> TableProgress {
        self.plan.state.table_progress[table].clone()
    }

    fn wait_for_table(&mut self, record: &TableRecord) -> Result<Vec<TopicRecord>> {
        Ok(record.topics.clone())
    }

    fn is_key_unsent(&mut self, key: KeyHash) -> Result<bool> {
        Ok(self.find_unsent_keys()?.is_some_and(|keys| keys.contains(&key)))
    }
}
