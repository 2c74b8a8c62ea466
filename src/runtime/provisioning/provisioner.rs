//! Serves the sequencer's requests for topics and schema ids.
//!
//! The monitor watches each topic before its first record, and stops watching it before it is deleted.

use super::acquirer::TopicAcquirer;
use super::topic_monitor::TopicMonitor;
use crate::client::pipeline::Pipeline;
use crate::client::registry_check::build_fingerprint;
use crate::client::topic_creation::create_metadata_topics;
use crate::error::Result;
use crate::kafka::Cluster;
use crate::message::parse_value_subject;
use crate::registry::SchemaRegistry;
use crate::sequencer::{Sequencer, TopicRequest};
use crate::state::check_own_topics;

pub struct Provisioner {
    pub pipeline: Pipeline,
    pub cluster: Cluster,
    pub registry: SchemaRegistry,
    pub acquirer: TopicAcquirer,
    pub topic_monitor: TopicMonitor,
}

impl Provisioner {
    pub fn new(pipeline: &Pipeline, cluster: &Cluster, registry: &SchemaRegistry) -> Self {
        Self {
            pipeline: pipeline.clone(),
            cluster: cluster.clone(),
            registry: registry.clone(),
            acquirer: TopicAcquirer::new(pipeline, cluster, registry),
            topic_monitor: TopicMonitor::new(cluster),
        }
    }

    /// With `has_checkpoint`, the topics are known to be the pipeline's own.
    pub async fn prepare_metadata_topics(&self, has_checkpoint: bool) -> Result<()> {
        if !has_checkpoint {
            check_own_topics(&self.cluster, &self.pipeline.name).await?;
        }
        create_metadata_topics(&self.pipeline, &self.cluster).await
    }

    pub async fn delete_topics(&self, topics: Vec<String>, sequencer: &mut Sequencer) -> Result<()> {
        self.topic_monitor.unwatch_topics(&topics);
        self.acquirer.delete_own_topics(&topics).await?;
        sequencer.supply_deleted_topics(topics);
        Ok(())
    }

    pub async fn provision_table_topics(&self, requests: Vec<TopicRequest>, sequencer: &mut Sequencer) -> Result<()> {
        // A new tenant's topic is in its table's record before it is requested.
        let mut recorded = sequencer.list_recorded_topics();
        for request in requests.iter().filter(|request| request.partition_count.is_some()) {
            recorded.remove(request.topic.as_str());
        }
        let topics = self.acquirer.acquire_topics(&requests, &recorded, sequencer.is_adopted()).await?;
        // Each topic's id is committed with its first records.
        let ids =
            self.topic_monitor.watch_and_get_topic_ids(requests.iter().map(|request| request.topic.clone())).await?;
        for (request, id) in requests.iter().zip(ids).filter_map(|(request, id)| Some((request, id?))) {
            sequencer.set_topic_id(&request.definition.name, &request.topic, id);
        }
        requests.into_iter().zip(topics).for_each(|(request, topic)| sequencer.supply_topic(request, topic));
        Ok(())
    }

    /// Each of `schemas` is a subject and a schema.
    pub async fn register_schemas(&self, schemas: &[(String, String)], sequencer: &mut Sequencer) -> Result<()> {
        let ids = self.registry.register_schemas(schemas).await?;
        self.acquirer.confirm_claims(schemas.iter().filter_map(|(subject, _)| parse_value_subject(subject))).await?;
        for ((subject, schema), id) in schemas.iter().zip(ids) {
            sequencer.supply_schema(subject, schema, id);
            if !sequencer.has_registry_fingerprint() {
                sequencer.set_registry_fingerprint(build_fingerprint(&self.registry, id, schema));
            }
        }
        Ok(())
    }
}
