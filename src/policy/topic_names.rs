//! Assigns topic names, so that no two tables or tenants share a topic or have names that Kafka treats as colliding.

use std::collections::{BTreeMap, HashMap, HashSet};

use xxhash_rust::xxh3::xxh3_64;

use super::resolved_catalog::ResolvedCatalog;
use super::topic_compatibility::{find_incompatible_change, requires_new_topics};
use crate::error::{Error, ErrorCode, Result};
use crate::message::{
    MAX_TOPIC_LENGTH, build_collision_key, build_hashed_topic_name, build_topic_name, get_outbox_topic,
    render_topic_template,
};
use crate::model::binding::SectionBinding;
use crate::model::definition::TableDefinition;
use crate::model::pipeline_state::{get_control_topic, get_state_topic};
use crate::model::row::TableName;
use crate::model::table_record::TableRecord;
use crate::model::topic_template::TopicTemplate;

/// The result of [`TopicNames::assign_table_topic`] for every table of `catalog`.
pub fn assign_topics(
    pipeline_name: &str,
    catalog: &ResolvedCatalog,
    stored: &BTreeMap<TableName, TableRecord>,
) -> BTreeMap<TableName, Result<String>> {
    let mut topic_names = TopicNames::new(pipeline_name);
    stored.values().for_each(|record| topic_names.reserve_stored_topics(record));
    let assignments = catalog
        .tables
        .iter()
        .map(|(name, definition)| (name.clone(), topic_names.assign_table_topic(definition, stored.get(name))));
    assignments.collect()
}

/// The topic names that one pipeline uses.
pub struct TopicNames {
    pipeline_name: String,
    collision_keys: HashSet<String>,
    /// Each table's own topic, and whether it is shared. A tenant's topic is never shared, and so is not here.
    table_topics: HashMap<String, bool>,
}

impl TopicNames {
    pub fn new(pipeline_name: &str) -> Self {
        let internal_topics =
            [get_state_topic, get_control_topic, get_outbox_topic].map(|get_topic| get_topic(pipeline_name));
        let collision_keys = internal_topics.iter().map(|topic| build_collision_key(topic)).collect();
        Self { pipeline_name: pipeline_name.into(), collision_keys, table_topics: HashMap::new() }
    }

    pub fn reserve_stored_topics(&mut self, record: &TableRecord) {
        self.collision_keys.extend(iter_collision_keys(record));
        if record.definition.tenant_index.is_none() {
            *self.table_topics.entry(record.subject_prefix.clone()).or_default() |=
                record.definition.delivery.is_topic_shared;
        }
    }

    /// For records that belong to no table. Returns false if `topic` is in use, unless tables share it.
    pub fn reserve_event_topic(&mut self, topic: &str) -> bool {
        !topic.is_empty() && (self.table_topics.get(topic) == Some(&true) || self.reserve_topic(topic))
    }

    /// Returns false if `topic`, or a name that collides with it, is in use.
    pub fn reserve_topic(&mut self, topic: &str) -> bool {
        self.collision_keys.insert(build_collision_key(topic))
    }

    /// Returns the table's subject prefix, which is its topic unless it has tenants. A `stored` table keeps its prefix
    /// unless it requires new topics. For any other table, a second call would find the first result in use.
    pub fn assign_table_topic(&mut self, definition: &TableDefinition, stored: Option<&TableRecord>) -> Result<String> {
        if let Some(record) = stored {
            if find_incompatible_change(record, definition).is_none()
                || !requires_new_topics(&record.definition, definition)
            {
                return Ok(record.subject_prefix.clone());
            }
            for collision_key in iter_collision_keys(record).filter(|_| !record.definition.delivery.is_topic_shared) {
                self.collision_keys.remove(&collision_key);
            }
        }
        let table = &definition.name;
        if definition.delivery.is_topic_shared {
            let render_template = |template| self.render_topic(template, definition, "");
            let topic = definition
                .topic
                .as_ref()
                .map_or_else(|| Ok(build_topic_name(&self.pipeline_name, table)), render_template)?;
            if self.table_topics.contains_key(&topic) || self.reserve_topic(&topic) {
                self.table_topics.insert(topic.clone(), true);
                return Ok(topic);
            }
        }
        if let Some(template) = definition.topic.as_ref().filter(|_| definition.tenant_index.is_none()) {
            let topic = self.render_topic(template, definition, "")?;
            if self.reserve_topic(&topic) {
                return Ok(topic);
            }
            // A renamed table keeps its section, but the topic stays with the table that has taken its name.
            let is_renamed = |binding: &SectionBinding| binding.oid == definition.oid && binding.first_name != *table;
            if !definition.bindings.first().is_some_and(is_renamed) {
                let cause = format!("the topic {topic} for {table} is already in use");
                let mend = format!(
                    "give each table its own `topic`; to replace a table that has left the publication, run \
                     `pgsluice resync {} --purge`",
                    table.to_shell_word()
                );
                return Err(Error::new(ErrorCode::TopicNameConflict, cause, mend).with_table(table));
            }
        }
        let topic = build_topic_name(&self.pipeline_name, table);
        Ok(if self.reserve_topic(&topic) { topic } else { build_hashed_topic_name(&self.pipeline_name, table) })
    }

    /// `tenant_label` is a value of the tenant column of `definition`, in the form that a topic name allows.
    pub fn assign_tenant_topic(&mut self, definition: &TableDefinition, tenant_label: &str) -> Result<String> {
        let template = definition.topic.as_ref().expect("a table with a tenant column has a topic template");
        let mut topic = self.render_topic(template, definition, tenant_label)?;
        if !self.reserve_topic(&topic) {
            topic = self.render_topic(template, definition, &add_collision_suffix(tenant_label, &definition.name))?;
            self.reserve_topic(&topic);
        }
        Ok(topic)
    }

    fn render_topic(
        &self,
        template: &TopicTemplate,
        definition: &TableDefinition,
        tenant_label: &str,
    ) -> Result<String> {
        let table = &definition.name;
        let topic = render_topic_template(template, &self.pipeline_name, table, tenant_label);
        if topic.len() > MAX_TOPIC_LENGTH {
            let cause =
                format!("topic name for {table} has {} characters; Kafka's limit is {MAX_TOPIC_LENGTH}", topic.len());
            let mend =
                format!("shorten `topic` in [tables.{:?}]", definition.get_section().unwrap_or(table).to_string());
            return Err(Error::new(ErrorCode::TopicNameTooLong, cause, mend).with_table(table));
        }
        Ok(topic)
    }
}

fn iter_collision_keys(record: &TableRecord) -> impl Iterator<Item = String> {
    let topics = record.topics.iter().map(|topic| &topic.name).chain([&record.subject_prefix]);
    topics.map(|topic| build_collision_key(topic))
}

fn add_collision_suffix(tenant_label: &str, table: &TableName) -> String {
    format!("{tenant_label}-{:016x}", xxh3_64(format!("{tenant_label} {table}").as_bytes()))
}

/// Returns the tenant's label, given `label` as it appears in the name of one of the topics of `table`.
pub fn remove_collision_suffix<'a>(label: &'a str, table: &TableName) -> &'a str {
    let prefix = label.rsplit_once('-').map(|(prefix, _)| prefix);
    prefix.filter(|prefix| add_collision_suffix(prefix, table) == label).unwrap_or(label)
}
