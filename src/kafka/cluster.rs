//! Infrequent operations on a Kafka cluster: topics, their settings, and non-transactional writes.
//!
//! Each call has its own thread, and a client that no other call is using, so any call can be cancelled.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::oneshot;

use super::client_error::ClientError;
use super::client_pool::{ClientPool, ClientRole, PooledClient};
use super::native::{Broker, ClusterMetadata, ConfigResourceKind, NativeClient, OffsetBound, REQUEST_TIMEOUT};
use super::properties::{ClientProperties, QUEUE_BYTES};
use super::stamp::CreatorStamp;
use super::topic_spec::{TopicSettings, TopicSpec};
use super::topics::{self, ITEMS_PER_REQUEST};
use crate::config::{AuthConfig, KafkaConfig};
use crate::credentials::Credential;
use crate::error::{Error, ErrorCode, Result};
use crate::model::batch::BatchRecord;

/// Preserves order across retries without a producer id, and has the same timeout as other requests.
const NON_TRANSACTIONAL_PROPERTIES: &[(&str, &str)] = &[("max.in.flight", "1"), ("message.timeout.ms", "30000")];
/// Detecting the end of a partition takes one empty fetch, and the next partition's fetch queues behind another.
const SCAN_PROPERTIES: &[(&str, &str)] = &[("fetch.wait.max.ms", "1")];
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Its clones share their idle clients.
#[derive(Clone)]
pub struct Cluster {
    settings: Arc<ClusterSettings>,
    properties: Arc<ClientProperties>,
    pool: ClientPool,
    /// As measured by the latest admin client.
    round_trip: Arc<Mutex<Option<Duration>>>,
}

/// What `properties` is built from.
#[derive(PartialEq)]
struct ClusterSettings {
    brokers: String,
    properties: BTreeMap<String, String>,
    auth: Option<AuthConfig>,
}

/// Runs a blocking `operation`. Unlike with `spawn_blocking`, the runtime's shutdown does not wait for it.
pub async fn run_on_thread<T: Send + 'static>(operation: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, receiver) = oneshot::channel();
    std::thread::spawn(move || sender.send(operation()).is_ok());
    receiver.await.map_err(|_| Error::without_mend(ErrorCode::WorkerStopped, "a Kafka client thread panicked"))?
}

impl Cluster {
    /// Validates `properties`, without I/O.
    pub fn new(brokers: &str, properties: &BTreeMap<String, String>) -> Result<Self> {
        Self::from_settings(brokers, properties, None)
    }

    fn from_settings(brokers: &str, properties: &BTreeMap<String, String>, auth: Option<&AuthConfig>) -> Result<Self> {
        let settings = ClusterSettings { brokers: brokers.into(), properties: properties.clone(), auth: auth.cloned() };
        let properties = ClientProperties::new(brokers, properties, auth)?.into();
        Ok(Self { settings: settings.into(), properties, pool: ClientPool::default(), round_trip: Arc::default() })
    }

    /// Reads `property_files`, so the result has the secrets as they are at this call.
    pub fn from_config(config: &KafkaConfig) -> Result<Self> {
        let Some(brokers) = &config.brokers else {
            let mend = "set --brokers, PGSLUICE_BROKERS or kafka.brokers";
            return Err(Error::new(ErrorCode::ConfigInvalid, "no Kafka brokers are given", mend));
        };
        let mut properties = config.properties.clone();
        for (name, path) in &config.property_files {
            properties.insert(name.clone(), Credential::from_file(path)?.as_str().to_owned());
        }
        Self::from_settings(brokers, &properties, config.auth.as_ref())
    }

    /// Whether the brokers, the properties and the secrets are equal.
    pub fn has_same_settings(&self, other: &Self) -> bool {
        self.settings == other.settings
    }

    /// The limit on a record's key, value and framing together.
    pub fn get_max_record_bytes(&self) -> usize {
        self.properties.max_record_bytes
    }

    /// After this long the brokers abort a transaction.
    pub fn get_transaction_timeout(&self) -> Duration {
        self.properties.get_transaction_timeout()
    }

    /// After this long without an acknowledgement, a producer without transactions discards its queue.
    pub fn get_delivery_timeout(&self) -> Duration {
        self.properties.get_delivery_timeout()
    }

    /// The error that has left `kafka.auth` without a usable token, if one has.
    pub fn get_token_error(&self) -> Option<Error> {
        self.properties.token_login.as_ref()?.provider.get_error()
    }

    /// Checks that a broker accepts the credentials, and that at least one advertised address is reachable. Returns
    /// the same as [`Cluster::list_topics`].
    pub async fn check_connection(&self, timeout: Duration) -> Result<BTreeMap<String, i32>> {
        let cluster = self.clone();
        run_on_thread(move || {
            let pooled = cluster.take_client(ClientRole::Admin)?;
            let metadata =
                pooled.client.wait_for_metadata(timeout).map_err(|error| cluster.build_connect_error(error))?;
            check_advertised_addresses(&metadata.brokers, timeout)?;
            cluster.return_client(pooled);
            into_partition_counts(metadata)
        })
        .await
    }

    /// Connects a consumer in the background, for a read of `topic` that is about to follow.
    pub fn preconnect_consumer(&self, topic: String) {
        let cluster = self.clone();
        std::thread::spawn(move || {
            let Ok(pooled) = cluster.take_client(ClientRole::Scan) else { return };
            let client = pooled.client.clone();
            cluster.return_client(pooled);
            // librdkafka connects to an advertised address only for a request. The read reports any error.
            _ = client.describe_topics(&[&topic], None);
        });
    }

    /// Makes later calls open new connections.
    pub fn close_idle_clients(&self) {
        self.pool.close_clients();
    }

    /// Every topic that this user may see, with its partition count.
    pub async fn list_topics(&self) -> Result<BTreeMap<String, i32>> {
        self.run_with_client(|client| {
            into_partition_counts(client.fetch_metadata(None).map_err(|error| error.into_error("list Kafka's topics"))?)
        })
        .await
    }

    /// Creates the topics that are missing, and returns the actual partition count for each of `specs`.
    pub async fn create_topics(&self, specs: &[TopicSpec]) -> Result<Vec<i32>> {
        self.create_stamped_topics(specs, None).await
    }

    /// As [`Cluster::create_topics`], with `stamp` on each new topic.
    pub async fn create_stamped_topics(&self, specs: &[TopicSpec], stamp: Option<CreatorStamp>) -> Result<Vec<i32>> {
        if specs.is_empty() {
            return Ok(Vec::new());
        }
        let (specs, max_record_bytes) = (specs.to_vec(), self.get_max_record_bytes());
        self.run_with_client(move |client| topics::create_topics(client, &specs, max_record_bytes, stamp)).await
    }

    /// Raises each of `topics` to the partition count that it is paired with.
    pub async fn add_partitions(&self, topics: Vec<(String, i32)>) -> Result<()> {
        if topics.is_empty() {
            return Ok(());
        }
        self.run_with_client(move |client| super::partitions::add_partitions(client, &topics)).await
    }

    /// A topic that does not exist is not an error.
    pub async fn delete_topics(&self, names: &[String]) -> Result<()> {
        let names = names.to_vec();
        let deletion = self.run_with_client(move |client| {
            for chunk in names.chunks(ITEMS_PER_REQUEST) {
                let results = client.delete_topics(chunk).map_err(|error| error.into_error("delete topics"))?;
                for (name, result) in chunk.iter().zip(results) {
                    if let Some(error) = result.err().filter(|error| !error.is_unknown_topic()) {
                        return Err(error.into_error(format_args!("delete topic {name}")));
                    }
                }
            }
            Ok(())
        });
        let result = deletion.await;
        // Their metadata still has the topics.
        self.close_idle_clients();
        result
    }

    /// For each of `topics`, given with its partition count, whether it has any record, including aborted ones.
    pub async fn has_records(&self, topics: &[(String, i32)]) -> Result<Vec<bool>> {
        let offsets = self.read_offset_ranges(topics.to_vec()).await?;
        Ok(topics.iter().map(|(name, _)| offsets[name].iter().any(|range| !range.is_empty())).collect())
    }

    /// For each of `topics`, given with its partition count, each partition's log start offset and high watermark.
    pub async fn read_offset_ranges(&self, topics: Vec<(String, i32)>) -> Result<BTreeMap<String, Vec<Range<i64>>>> {
        self.run_with_client(move |client| {
            let partitions: Vec<_> =
                topics.iter().flat_map(|(name, count)| topics::list_partitions(name, *count)).collect();
            let starts = topics::read_offsets(client, &partitions, OffsetBound::Earliest)?;
            let ends = topics::read_offsets(client, &partitions, OffsetBound::Latest)?;
            let mut ranges = starts.into_iter().zip(ends).map(|(start, end)| start..end);
            Ok(topics
                .iter()
                .map(|(name, count)| (name.clone(), ranges.by_ref().take(*count as usize).collect()))
                .collect())
        })
        .await
    }

    /// Those of `topics`, given with their partition counts, that have never had a record.
    pub async fn list_unwritten_topics(&self, topics: Vec<(String, i32)>) -> Result<Vec<String>> {
        if topics.is_empty() {
            return Ok(Vec::new());
        }
        self.run_with_client(move |client| {
            let partitions: Vec<_> =
                topics.iter().flat_map(|(name, count)| topics::list_partitions(name, *count)).collect();
            let mut ends = topics::read_offsets(client, &partitions, OffsetBound::Latest)?.into_iter();
            let unwritten = topics.iter().filter(|(_, count)| ends.by_ref().take(*count as usize).sum::<i64>() == 0);
            Ok(unwritten.map(|(name, _)| name.clone()).collect())
        })
        .await
    }

    /// Deletes the records below each partition's offset.
    pub async fn delete_records(&self, topic: &str, end_offsets: &[(i32, i64)]) -> Result<()> {
        let (topic, mut end_offsets) = (topic.to_owned(), end_offsets.to_vec());
        // A recreated topic has nothing to delete, so its purge succeeds on a cluster without DeleteRecords.
        end_offsets.retain(|&(_, offset)| offset > 0);
        if end_offsets.is_empty() {
            return Ok(());
        }
        self.run_with_client(move |client| {
            client.delete_records(&topic, &end_offsets).map_err(|error| error.into_purge_error(&topic))
        })
        .await
    }

    /// Each topic's settings, defaults included. They take several kilobytes, so equal ones are shared.
    pub async fn read_topic_configs(&self, names: &[String]) -> Result<Vec<Arc<TopicSettings>>> {
        let names = names.to_vec();
        self.run_with_client(move |client| {
            let (mut configs, mut distinct_configs) = (Vec::with_capacity(names.len()), BTreeSet::new());
            for chunk in names.chunks(ITEMS_PER_REQUEST) {
                let results = client
                    .describe_configs(ConfigResourceKind::Topic, chunk)
                    .map_err(|error| error.into_error("describe topics"))?;
                for (name, result) in chunk.iter().zip(results) {
                    let config =
                        Arc::new(result.map_err(|error| error.into_error(format_args!("describe topic {name}")))?);
                    distinct_configs.insert(Arc::clone(&config));
                    configs.extend(distinct_configs.get(&config).cloned());
                }
            }
            Ok(configs)
        })
        .await
    }

    /// Writes to partition 0, outside any transaction, and returns the offset. A retry may write a duplicate.
    pub async fn append_record(&self, topic: &str, key: Option<&[u8]>, value: &[u8]) -> Result<i64> {
        self.append_records(topic, [(key.map(<[u8]>::to_vec), value.to_vec())]).await
    }

    /// Like [`Cluster::append_record`], for several keys and values in order. Returns the last offset.
    pub async fn append_records(
        &self,
        topic: &str,
        records: impl IntoIterator<Item = (Option<Vec<u8>>, Vec<u8>)> + Send + 'static,
    ) -> Result<i64> {
        self.produce_records(topic, move || records.into_iter().map(|(key, value)| (key, Some(value)))).await
    }

    /// Like [`Cluster::append_record`], with a null value.
    pub async fn append_tombstone(&self, topic: &str, key: Vec<u8>) -> Result<()> {
        self.produce_records(topic, || [(Some(key), None)].into_iter()).await.map(drop)
    }

    /// `get_records` runs on the client's thread, so its iterator need not be `Send`.
    async fn produce_records<I: Iterator<Item = (Option<Vec<u8>>, Option<Vec<u8>>)>>(
        &self,
        topic: &str,
        get_records: impl FnOnce() -> I + Send + 'static,
    ) -> Result<i64> {
        let name = topic.to_owned();
        self.run_with_client(move |client| {
            let topics = client
                .open_topics(&[&name])
                .map_err(|error| error.into_error(format_args!("write to topic {name}")))?;
            for (key, value) in get_records() {
                while client.get_queued_bytes() >= QUEUE_BYTES {
                    client.poll_events(POLL_INTERVAL);
                    client.check_deliveries()?;
                }
                let record = BatchRecord { key: key.as_deref(), value: value.as_deref(), ..BatchRecord::default() };
                if !client.produce_record(&topics[0], &record) {
                    break;
                }
            }
            while !client.flush_records(POLL_INTERVAL) {}
            client.check_deliveries()?;
            Ok(client.get_last_offset())
        })
        .await
    }

    pub(super) fn get_properties(&self) -> &ClientProperties {
        &self.properties
    }

    pub(super) fn connect_client(&self, client: NativeClient) -> Result<NativeClient> {
        client.wait_for_broker(REQUEST_TIMEOUT).map_err(|error| self.build_connect_error(error))?;
        Ok(client)
    }

    /// Connects only if no earlier call has.
    pub(super) fn measure_round_trip(&self) -> Result<Duration> {
        let measured = *self.round_trip.lock().unwrap();
        measured.map_or_else(|| self.call_with_admin(|client| Ok(client.get_round_trip())), Ok)
    }

    fn build_connect_error(&self, error: ClientError) -> Error {
        error.into_error(format_args!("connect to Kafka at {}", self.properties.brokers))
    }

    pub(super) async fn run_with_client<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&NativeClient) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let cluster = self.clone();
        run_on_thread(move || cluster.call_with_admin(operation)).await
    }

    /// Blocks the calling thread.
    pub(super) fn call_with_admin<T>(&self, operation: impl FnOnce(&NativeClient) -> Result<T>) -> Result<T> {
        self.call_with_client(ClientRole::Admin, 1, operation)
    }

    /// Blocks the calling thread. `use_count` is the number of partitions that `operation` reads, or 1.
    pub(super) fn call_with_client<T>(
        &self,
        role: ClientRole,
        use_count: usize,
        operation: impl FnOnce(&NativeClient) -> Result<T>,
    ) -> Result<T> {
        let pooled = self.take_client(role)?;
        let client = self.connect_client(pooled.client)?;
        let result = operation(&client)?;
        self.return_client(PooledClient { client, role, use_count: pooled.use_count + use_count });
        Ok(result)
    }

    /// The client may still be connecting.
    fn take_client(&self, role: ClientRole) -> Result<PooledClient> {
        if let Some(pooled) = self.pool.take_client(role) {
            return Ok(pooled);
        }
        let client = match role {
            ClientRole::Admin => {
                NativeClient::create_producer(&self.properties.build_producer_config(NON_TRANSACTIONAL_PROPERTIES))
            }
            ClientRole::Scan => NativeClient::create_consumer(&self.properties.build_consumer_config(SCAN_PROPERTIES)),
        };
        Ok(PooledClient { client: client?, role, use_count: 0 })
    }

    fn return_client(&self, pooled: PooledClient) {
        if pooled.role == ClientRole::Admin {
            *self.round_trip.lock().unwrap() = Some(pooled.client.get_round_trip());
        }
        self.pool.return_client(pooled);
    }
}

/// Fails for a topic that has an error, because omitting it would report it as nonexistent.
fn into_partition_counts(metadata: ClusterMetadata) -> Result<BTreeMap<String, i32>> {
    let check_count = |(name, count): (String, Result<i32, ClientError>)| {
        let count = count.map_err(|error| error.into_error(format_args!("describe topic {name}")))?;
        Ok((name, count))
    };
    metadata.topics.into_iter().map(check_count).collect()
}

/// A broker in a container often accepts the bootstrap connection, but advertises an address that is only valid inside.
fn check_advertised_addresses(brokers: &[Broker], timeout: Duration) -> Result<()> {
    let mut result = Ok(());
    for Broker { host, port, .. } in brokers {
        let connect = || {
            let mut last_result = Err(io::ErrorKind::NotFound.into());
            for address in (host.as_str(), *port).to_socket_addrs()? {
                last_result =
                    last_result.or_else(|_| TcpStream::connect_timeout(&address, timeout / brokers.len() as u32));
            }
            last_result
        };
        let Err(error): io::Result<_> = connect() else { return Ok(()) };
        result = Err(Error::new(
            ErrorCode::KafkaUnavailable,
            format!("the bootstrap broker responds, but its advertised address {host}:{port} is unreachable: {error}"),
            "set the brokers' advertised.listeners to addresses that this host can reach",
        ));
    }
    result
}
