//! Finds Debezium's topics that belong to no table: those of transactions, heartbeats, messages and outbox routers.

use std::collections::BTreeMap;

use super::context::TakeoverContext;
use super::record_inspector::{OUTBOX_ID_HEADER, TopicRole};
use super::tail_reader::TailReader;
use crate::config::Config;
use crate::error::{ErrorCode, Result};
use crate::model::outbox_router::OutboxRouter;
use crate::policy::{get_heartbeat_topic, get_message_topic, get_transaction_topic};

/// Enough to pass the commit marker of a transactional producer.
const EVIDENCE_WINDOW: i64 = 4;

/// Returns those of `topics`, which have their partition counts, that the config can send events to.
pub(super) fn find_event_topics(
    context: &TakeoverContext,
    topics: &BTreeMap<String, i32>,
) -> Result<BTreeMap<String, TopicRole>> {
    let config = &*context.pipeline.config;
    let mut event_topics = BTreeMap::new();
    let mut unnamed_candidates = Vec::new();
    for (topic, &partition_count) in topics {
        let mut matches = config.outbox.routers.iter().map(|router| match_router_topic(config, router, topic));
        if matches.clone().any(|is_match| is_match == Some(true)) {
            event_topics.insert(topic.clone(), TopicRole::Outbox);
        } else if matches.any(|is_match| is_match.is_none()) {
            unnamed_candidates.push((topic.clone(), partition_count));
        }
    }
    if !unnamed_candidates.is_empty() {
        event_topics.extend(
            find_outbox_records(context, unnamed_candidates)?.into_iter().map(|topic| (topic, TopicRole::Outbox)),
        );
    }
    for (is_enabled, topic, role) in [
        (config.transactions.enabled, get_transaction_topic(config), TopicRole::Transactions),
        (config.heartbeats.interval_ms.is_some(), get_heartbeat_topic(config), TopicRole::Heartbeats),
        (!config.outbox.include_prefixes.is_empty(), get_message_topic(config), TopicRole::Messages),
    ] {
        if is_enabled && topics.contains_key(&topic.name) {
            event_topics.insert(topic.name, role);
        }
    }
    Ok(event_topics)
}

/// `None` if the name does not show it, because the router's `topic` can become any name.
fn match_router_topic(config: &Config, router: &OutboxRouter, topic: &str) -> Option<bool> {
    let template = router.pattern.expand_replacement(&router.topic, |_| "*".into())?;
    let is_match = wildmatch::WildMatch::new(&template).matches(topic);
    let has_literal = template.contains(|character| character != '*');
    (has_literal && (is_match || config.topics.routes.is_empty())).then_some(is_match)
}

/// Returns the topics in which a partition ends with an outbox event. One that may not be read is not Debezium's.
fn find_outbox_records(context: &TakeoverContext, topics: Vec<(String, i32)>) -> Result<Vec<String>> {
    let offsets = context.runtime.block_on(context.cluster.read_offset_ranges(topics))?;
    let (mut reader, mut found) = (TailReader::new(&context.cluster, &offsets), Vec::new());
    for (topic, ranges) in &offsets {
        let Some(partition) = ranges.iter().position(|range| !range.is_empty()) else { continue };
        let mut has_event = false;
        let result = reader.read_window((topic, partition as i32), EVIDENCE_WINDOW, |record| {
            has_event |= record.headers.find_value(OUTBOX_ID_HEADER).is_some();
            Ok(())
        });
        match result {
            Err(error) if error.code != ErrorCode::KafkaPermissionDenied => return Err(error),
            _ => found.extend(has_event.then(|| topic.clone())),
        }
    }
    Ok(found)
}
