//! The embedded registry: one topic that every pipeline on the cluster appends to and reads.
//!
//! An id is derived only from reading the topic, never from a write, because another pipeline may have written the
//! schema first.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::{Arc, RwLock};
use std::time::Instant;

use tokio::sync::Mutex;

use super::index::{SchemaEntry, SchemaIndex};
use crate::config;
use crate::error::{Error, ErrorCode, Result};
use crate::kafka::{Cluster, ConsumedRecord, TopicKind, TopicReader, TopicSpec, run_on_thread};

pub const SCHEMAS_TOPIC: &str = "_pgsluice.schemas";

type ClusterFactory = Arc<dyn Fn() -> Result<Cluster> + Send + Sync>;

pub struct EmbeddedRegistry {
    create_cluster: ClusterFactory,
    topic: TopicSpec,
    may_create: bool,
    index: Arc<RwLock<SchemaIndex>>,
    cursor: Arc<Mutex<SchemaTopicCursor>>,
}

#[derive(Default)]
struct SchemaTopicCursor {
    /// The topic existed at the last refresh.
    has_topic: bool,
    offset: i64,
    /// The start time and the result of the last refresh. Callers that were already waiting at that time reuse it.
    last_refresh: Option<(Instant, Result<()>)>,
}

impl EmbeddedRegistry {
    pub fn new(create_cluster: ClusterFactory, topics: &config::TopicsConfig) -> Self {
        // `[topics] config` is not applied: a retention for one pipeline's rows must not expire every pipeline's
        // schemas.
        let topic = TopicSpec {
            name: SCHEMAS_TOPIC.to_owned(),
            partitions: Some(1),
            replication_factor: topics.replication_factor,
            kind: TopicKind::Log,
            config: Default::default(),
        };
        Self { create_cluster, topic, may_create: topics.create, index: Arc::default(), cursor: Arc::default() }
    }

    pub async fn register_schemas(&self, schemas: &[(String, String)]) -> Result<Vec<u32>> {
        let find_ids =
            |index: &SchemaIndex| schemas.iter().map(|(subject, schema)| index.get_id(subject, schema)).collect();
        if let Some(ids) = self.find_in_index(find_ids).await? {
            return Ok(ids);
        }
        self.ensure_topic().await?;
        let records: Vec<_> = self.query_cached_index(|index| {
            let mut unique_pairs = HashSet::new();
            let new_pairs =
                schemas.iter().filter(|pair| index.get_id(&pair.0, &pair.1).is_none() && unique_pairs.insert(*pair));
            let entries = new_pairs.cloned().map(|(subject, schema)| SchemaEntry { subject, schema });
            entries.map(|entry| (None, serde_json::to_vec(&entry).expect("strings serialize"))).collect()
        });
        (self.create_cluster)()?.append_records(SCHEMAS_TOPIC, records).await?;
        let build_missing_error = || {
            Error::without_mend(
                ErrorCode::KafkaUnavailable,
                format!("a schema that was written to topic {SCHEMAS_TOPIC} cannot be read back"),
            )
        };
        self.find_in_index(find_ids).await?.ok_or_else(build_missing_error)
    }

    /// For a `query` whose result never changes once it is `Some`. It refreshes the index before it returns `None`.
    pub async fn find_in_index<T>(&self, query: impl Fn(&SchemaIndex) -> Option<T>) -> Result<Option<T>> {
        match self.query_cached_index(&query) {
            Some(found) => Ok(Some(found)),
            None => self.query_latest_index(query).await,
        }
    }

    /// Runs `query` on an index that has every schema registered before this call.
    pub async fn query_latest_index<T>(&self, query: impl FnOnce(&SchemaIndex) -> T) -> Result<T> {
        self.refresh_index().await?;
        Ok(self.query_cached_index(query))
    }

    fn query_cached_index<T>(&self, query: impl FnOnce(&SchemaIndex) -> T) -> T {
        query(&self.index.read().unwrap())
    }

    async fn ensure_topic(&self) -> Result<()> {
        if self.cursor.lock().await.has_topic {
            return Ok(());
        }
        if !self.may_create {
            return Err(Error::new(
                ErrorCode::TopicNotCreated,
                format!("topic {SCHEMAS_TOPIC} does not exist, and topics.create is false"),
                "create it with one partition, cleanup.policy=delete and retention.ms=-1, or set --registry",
            ));
        }
        (self.create_cluster)()?.create_topics(std::slice::from_ref(&self.topic)).await.map(drop)
    }

    async fn refresh_index(&self) -> Result<()> {
        let request_time = Instant::now();
        let mut cursor = self.cursor.clone().lock_owned().await;
        if let Some((start_time, result)) = &cursor.last_refresh
            && *start_time > request_time
        {
            return result.clone();
        }
        let (create_cluster, index) = (self.create_cluster.clone(), self.index.clone());
        run_on_thread(move || {
            let start_time = Instant::now();
            let result = cursor.read_new_records(&create_cluster, &index);
            cursor.has_topic &= result.is_ok();
            cursor.last_refresh = Some((start_time, result.clone()));
            result
        })
        .await
    }
}

impl SchemaTopicCursor {
    fn read_new_records(&mut self, create_cluster: &ClusterFactory, index: &RwLock<SchemaIndex>) -> Result<()> {
        let mut reader = TopicReader::new(&create_cluster()?);
        self.has_topic = self.has_topic || reader.has_topic(SCHEMAS_TOPIC)?;
        if !self.has_topic {
            return Ok(());
        }
        self.offset = reader.read_to_end(SCHEMAS_TOPIC, 0, self.offset, |record| {
            match parse_record(record) {
                Some((id, entry)) => index.write().unwrap().add_entry(id, entry),
                None => tracing::warn!(
                    event = "schema_record_invalid",
                    topic = SCHEMAS_TOPIC,
                    offset = record.offset,
                    "skipping a record that is not a schema"
                ),
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(())
    }
}

fn parse_record(record: ConsumedRecord<'_>) -> Option<(u32, SchemaEntry)> {
    Some((u32::try_from(record.offset + 1).ok()?, serde_json::from_slice(record.value?).ok()?))
}
