//! Applies `topics.prefix` and `topics.routes` to topic names, and finds the topics that several tables share.

use std::collections::HashMap;
use std::sync::Arc;

use super::resolved_catalog::ResolvedCatalog;
use crate::config::Config;
use crate::message::{build_topic_name, get_watermark_topic, render_topic_template, sanitize_topic_name};
use crate::model::definition::TableDefinition;
use crate::model::outbox_router::OutboxRouter;
use crate::model::row::TableName;

/// A topic's name after all routes, and what they do to its records.
#[derive(Debug, Default, PartialEq)]
pub struct RoutedTopic {
    pub name: String,
    /// The name that the last route with `rename_schemas` gave it.
    pub schema_prefix: Option<String>,
    pub key_constants: Vec<(String, String)>,
    pub is_declared_shared: bool,
}

/// Applies each route in turn. Characters that Kafka forbids become `_`.
pub fn route_topic(config: &Config, name: &str) -> RoutedTopic {
    let mut topic = RoutedTopic { name: name.into(), ..RoutedTopic::default() };
    for route in &config.topics.routes {
        let Some(new_name) = route.pattern.replace_match(&topic.name, &route.topic) else { continue };
        let previous_name = std::mem::replace(&mut topic.name, new_name);
        if let Some(field_name) = &route.key_field {
            let key_rule = route.key_match.as_ref().zip(route.key_value.as_ref());
            let value = key_rule.and_then(|(pattern, value)| pattern.replace_match(&previous_name, value));
            topic.key_constants.push((field_name.clone(), value.unwrap_or(previous_name)));
        }
        topic.schema_prefix = route.rename_schemas.then(|| topic.name.clone()).or(topic.schema_prefix);
        topic.is_declared_shared |= route.shared;
    }
    RoutedTopic { name: sanitize_topic_name(&topic.name), ..topic }
}

/// Whether a table's topic is named as Debezium does, with no hash that keeps two names apart.
fn has_sanitized_names(config: &Config, is_debezium_dialect: bool) -> bool {
    is_debezium_dialect || config.topics.prefix.is_some() || config.topics.delimiter.is_some()
}

/// For a table without a `topic` setting.
pub(super) fn route_table(config: &Config, table: &TableName, is_debezium_dialect: bool) -> RoutedTopic {
    let prefix = config.get_topic_prefix();
    let name = if has_sanitized_names(config, is_debezium_dialect) {
        sanitize_topic_name(&[prefix, &table.schema, &table.table].join(config.get_topic_delimiter()))
    } else {
        build_topic_name(prefix, table)
    };
    route_topic(config, &name)
}

pub fn get_transaction_topic(config: &Config) -> RoutedTopic {
    let default_name = || [config.get_topic_prefix(), "transaction"].join(config.get_topic_delimiter());
    route_topic(config, &config.transactions.topic.clone().unwrap_or_else(default_name))
}

pub fn get_heartbeat_topic(config: &Config) -> RoutedTopic {
    let default_name = || ["__debezium-heartbeat", config.get_topic_prefix()].join(config.get_topic_delimiter());
    route_topic(config, &config.heartbeats.topic.clone().unwrap_or_else(default_name))
}

pub fn get_message_topic(config: &Config) -> RoutedTopic {
    route_topic(config, &format!("{}.message", config.get_topic_prefix()))
}

/// The topics that belong to no table. That of an outbox router has `{column}` for each routing value.
pub fn list_event_topics(config: &Config) -> Vec<String> {
    let has_message_topic = !config.outbox.include_prefixes.is_empty() && config.outbox.find_message_router().is_none();
    let fixed_topics = [
        config.transactions.enabled.then(|| get_transaction_topic(config).name),
        config.heartbeats.interval_ms.map(|_| get_heartbeat_topic(config).name),
        has_message_topic.then(|| get_message_topic(config).name),
        config.watermarks.as_ref().map(|_| get_watermark_topic(config.get_pipeline_name())),
    ];
    fixed_topics.into_iter().flatten().chain(config.outbox.routers.iter().map(OutboxRouter::describe_topic)).collect()
}

/// Remembers every table that has had each topic, so a topic stays shared after all but one of its tables are dropped.
#[derive(Default)]
pub(super) struct TopicSharing {
    /// By topic name.
    topics: HashMap<String, TopicUse>,
}

struct TopicUse {
    /// The OID and the name of its last table.
    table: (u32, TableName),
    has_several_tables: bool,
    /// One of its tables has no `topic` setting. Sections that name one topic are a mistake instead.
    is_routed: bool,
}

impl TopicSharing {
    pub fn record_definition(&mut self, config: &Config, definition: &TableDefinition) {
        let Some(topic) = render_own_topic(config, definition) else { return };
        let table = (definition.oid, definition.name.clone());
        let new_use = || TopicUse { table: table.clone(), has_several_tables: false, is_routed: false };
        let topic_use = self.topics.entry(topic).or_insert_with(new_use);
        // A renamed table keeps its OID, and a replaced one its name.
        let is_other_table = topic_use.table.0 != table.0 && topic_use.table.1 != table.1;
        let is_shared = definition.delivery.is_topic_shared;
        topic_use.has_several_tables |= is_other_table || is_shared;
        topic_use.is_routed |= is_shared
            || (definition.get_section().is_none_or(|section| config.tables.contains_key(section))
                && definition.get_settings(config).topic.is_none());
        topic_use.table = table;
    }

    /// Each table of `catalog` must have been recorded.
    pub fn mark_shared_topics(&self, config: &Config, catalog: &mut ResolvedCatalog) {
        for definition in catalog.tables.values_mut() {
            let topic_use = render_own_topic(config, definition).and_then(|topic| self.topics.get(&topic));
            if topic_use.is_some_and(|topic_use| topic_use.has_several_tables && topic_use.is_routed) {
                Arc::make_mut(definition).delivery.is_topic_shared = true;
            }
        }
    }
}

/// None for a table that cannot share a topic: it has tenants, it is an outbox, or nothing merges names.
fn render_own_topic(config: &Config, definition: &TableDefinition) -> Option<String> {
    let (delivery, pipeline_name) = (&definition.delivery, config.get_pipeline_name());
    let can_merge_names = delivery.is_topic_shared
        || !config.topics.routes.is_empty()
        || has_sanitized_names(config, definition.message_options.is_debezium());
    if !can_merge_names || delivery.is_outbox || definition.tenant_index.is_some() {
        return None;
    }
    Some(match &definition.topic {
        Some(template) => render_topic_template(template, pipeline_name, &definition.name, ""),
        None => build_topic_name(pipeline_name, &definition.name),
    })
}
