//! Finds tenant topics that the state does not list, so that they are swept.
//!
//! Neither the stream nor a load would discover the topic of a tenant that has no rows left.

use std::collections::BTreeMap;

use super::provisioner::Provisioner;
use crate::client::schema_namespace::{get_table_namespace, parse_namespace};
use crate::error::Result;
use crate::message::render_topic_template;
use crate::model::definition::TableDefinition;
use crate::model::table_record::TopicRecord;
use crate::policy::remove_collision_suffix;
use crate::sequencer::{PollResult, Sequencer};
use crate::topic_scan::owner::{InspectionScope, OwnRecordMarker, TopicOwnership};

/// Searches for the tables that have no topic yet, and after `--adopt-slot` for all tables.
pub async fn adopt_tenant_topics(
    provisioner: &Provisioner,
    poll: &PollResult,
    sequencer: &mut Sequencer,
) -> Result<()> {
    let is_adoption = poll.requests.iter().any(|(_, request)| request.is_adoption());
    if poll.catalog.is_none() && !is_adoption {
        return Ok(());
    }
    let tables = sequencer.list_tenant_tables().filter(|(_, topic_count)| *topic_count == 0 || is_adoption);
    let definitions: Vec<_> = tables.map(|(definition, _)| definition).collect();
    if definitions.is_empty() {
        return Ok(());
    }
    let (mut unrecorded, recorded) = (provisioner.cluster.list_topics().await?, sequencer.list_recorded_topics());
    unrecorded.retain(|topic, _| !recorded.contains(topic.as_str()));
    for definition in definitions {
        let records = find_tenant_topics(provisioner, &definition, &unrecorded).await?;
        let topics: Vec<_> = records.iter().map(|topic| (topic.name.clone(), unrecorded[&topic.name])).collect();
        provisioner.acquirer.check_unrecorded_topics(&topics, sequencer.is_adopted()).await?;
        let ids = provisioner.topic_monitor.watch_and_get_topic_ids(topics.into_iter().map(|(name, _)| name)).await?;
        for (record, id) in records.into_iter().zip(ids) {
            sequencer.adopt_tenant_topic(&definition.name, TopicRecord { id, ..record });
        }
    }
    Ok(())
}

/// Returns those of `topics` that match the template of `table`, and whose oldest record has one of its schemas.
async fn find_tenant_topics(
    provisioner: &Provisioner,
    table: &TableDefinition,
    topics: &BTreeMap<String, i32>,
) -> Result<Vec<TopicRecord>> {
    let pipeline_name = &provisioner.pipeline.name;
    let template = table.topic.as_ref().expect("a table with tenants has a topic template");
    let pattern = render_topic_template(template, pipeline_name, &table.name, "*");
    let (prefix, suffix) = pattern.split_once('*').expect("the template has a tenant column");
    let find_label = |topic: &str| Some(topic.strip_prefix(prefix)?.strip_suffix(suffix)?.to_owned());
    let matching = topics.iter().filter(|(topic, _)| find_label(topic).is_some());
    let matching: Vec<_> = matching.map(|(topic, partition_count)| (topic.clone(), *partition_count)).collect();
    let contents = provisioner.acquirer.inspect_topics(&matching, InspectionScope::Oldest).await?;
    let (expected_namespace, mut records) = (get_table_namespace(pipeline_name, &table.name), Vec::new());
    for ((name, partition_count), content) in matching.into_iter().zip(contents) {
        let is_of_table = match content {
            TopicOwnership::Own(OwnRecordMarker::SchemaId(schema_id)) => {
                let schema = provisioner.registry.find_schema(schema_id).await?;
                schema.and_then(|schema| parse_namespace(&schema)) == expected_namespace
            }
            TopicOwnership::Own(OwnRecordMarker::Table(name)) => name.as_ref() == Some(&table.name),
            _ => false,
        };
        if is_of_table {
            let tenant = find_label(&name).map(|label| remove_collision_suffix(&label, &table.name).to_owned());
            let partition_count = if table.has_record_key() { partition_count } else { 1 };
            records.push(TopicRecord { name, partition_count, tenant, ..TopicRecord::default() });
        }
    }
    Ok(records)
}
