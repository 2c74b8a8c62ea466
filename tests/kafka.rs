//! The Kafka client against the real broker in `PGSLUICE_TEST_BROKERS`, and against librdkafka's mock for faults.

use std::collections::BTreeMap;
use std::ops::ControlFlow::{Break, Continue};
use std::time::{Duration, Instant};

use pgsluice::error::{ErrorCode, ErrorKind, Result};
use pgsluice::kafka::{
    AckReceiver, BatchSizer, BatchWriter, Cluster, OffsetBound, PartitionRange, PendingWriter, ReadLimit, TopicKind,
    TopicReader, TopicSpec,
};
use pgsluice::model::batch::{Batch, TopicId};
use pgsluice::model::delivery_mode::DeliveryMode;
use pgsluice::model::headers::write_header;
use rdkafka::mocking::MockCluster;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use tokio::task::{JoinHandle, spawn_blocking};

fn build_cluster(properties: &[(&str, &str)]) -> Cluster {
    let brokers = std::env::var("PGSLUICE_TEST_BROKERS").expect("PGSLUICE_TEST_BROKERS must name a Kafka broker");
    Cluster::new(&brokers, &properties.iter().map(|&(name, value)| (name.into(), value.into())).collect()).unwrap()
}

fn build_spec(kind: TopicKind, partitions: i32) -> TopicSpec {
    let name = format!("kafka-test-{:x}", fastrand::u64(..));
    TopicSpec { name, partitions: Some(partitions), replication_factor: None, kind, config: BTreeMap::new() }
}

/// A topic that one test creates. Its name is also the transactional id.
struct ScratchTopic {
    cluster: Cluster,
    name: String,
}

impl ScratchTopic {
    async fn new() -> Self {
        Self::from_spec(build_spec(TopicKind::Keyed, 2)).await
    }

    async fn from_spec(spec: TopicSpec) -> Self {
        let cluster = build_cluster(&[]);
        cluster.create_topics(std::slice::from_ref(&spec)).await.unwrap();
        Self { cluster, name: spec.name }
    }

    async fn acquire_writer(&self) -> (BatchWriter, AckReceiver) {
        let writer =
            PendingWriter::new(&self.cluster, DeliveryMode::Transactional, &self.name, BatchSizer::with_default_size());
        writer.unwrap().acquire_epoch().await.unwrap()
    }

    /// For partition 0, all with one key.
    fn build_batch(&self, values: &[&[u8]]) -> Batch {
        let mut batch = Batch::default();
        batch.add_topic(TopicId(0), &self.name);
        batch.get_bytes_mut().push(b'k');
        for value in values {
            let start = batch.get_bytes().len();
            batch.get_bytes_mut().extend_from_slice(value);
            batch.push_record(TopicId(0), 0, Some(0..1), Some(start..start + value.len()));
        }
        batch
    }

    async fn commit_values(&self, (writer, acks): &mut (BatchWriter, AckReceiver), values: &[&[u8]]) -> Result<()> {
        writer.commit_checkpoint(&mut self.build_batch(values), &mut Batch::default()).await?;
        acks.receive_ack().await.map(drop)
    }

    /// Returns once the broker has the record, in a transaction that stays open.
    async fn write_uncommitted(&self, writer: &mut BatchWriter, value: &[u8]) {
        writer.write_rows(&mut self.build_batch(&[value])).await.unwrap();
        while !self.cluster.has_records(&[(self.name.clone(), 1)]).await.unwrap()[0] {}
    }

    fn spawn_read(&self) -> JoinHandle<Vec<Vec<u8>>> {
        let (mut reader, name) = (TopicReader::new(&self.cluster), self.name.clone());
        spawn_blocking(move || read_values(&mut reader, &name, 0).unwrap().0)
    }

    async fn delete_topic(&self) {
        self.cluster.delete_topics(std::slice::from_ref(&self.name)).await.unwrap();
    }
}

fn read_values(reader: &mut TopicReader, topic: &str, start_at: i64) -> Result<(Vec<Vec<u8>>, i64)> {
    let mut values = Vec::new();
    let next_offset = reader.read_to_end(topic, 0, start_at, |record| {
        values.push(record.value.unwrap_or(b"tombstone").to_vec());
        Ok(Continue(()))
    })?;
    Ok((values, next_offset))
}

fn generate_incompressible_bytes(bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
}

#[tokio::test]
async fn headers_are_read_back_in_order_and_only_on_their_record() {
    let topic = ScratchTopic::new().await;
    let mut headers = Vec::new();
    for (name, value) in [("id", Some(&b"7"[..])), ("null", None), ("empty", Some(&[][..])), ("id", Some(b"\0\xff"))] {
        write_header(&mut headers, name, value);
    }
    let mut batch = topic.build_batch(&[]);
    batch.get_bytes_mut().extend(&headers);
    batch.push_record_with_headers(TopicId(0), 0, Some(0..1), None, 1..1 + headers.len());
    batch.push_record(TopicId(0), 0, Some(0..1), None);
    let (mut writer, mut acks) = topic.acquire_writer().await;
    writer.commit_checkpoint(&mut batch, &mut Batch::default()).await.unwrap();
    acks.receive_ack().await.unwrap();

    let mut read_headers = Vec::new();
    let read_result = TopicReader::new(&topic.cluster).read_to_end(&topic.name, 0, 0, |record| {
        read_headers.push(record.headers.as_packed().to_vec());
        Ok(Continue(()))
    });
    read_result.unwrap();
    assert_eq!(read_headers, [headers, Vec::new()]);
    topic.delete_topic().await;
}

#[tokio::test]
async fn topics_are_created_once_and_never_expire() {
    let cluster = build_cluster(&[]);
    let mut specs =
        [build_spec(TopicKind::Keyed, 3), build_spec(TopicKind::Keyless, 3), build_spec(TopicKind::State, 1)];
    let names = specs.clone().map(|spec| spec.name);
    let (first, second) = tokio::join!(cluster.create_topics(&specs), cluster.create_topics(&specs));
    assert_eq!([first.unwrap(), second.unwrap()], [[3, 1, 1]; 2]);
    specs[0].partitions = Some(5);
    assert_eq!(cluster.create_topics(&specs).await.unwrap(), [3, 1, 1]);
    assert_eq!(cluster.list_topics().await.unwrap()[&names[0]], 3);
    let configs = cluster.read_topic_configs(&names).await.unwrap();
    for (config, policy) in configs.iter().zip(["compact,delete", "delete", "compact"]) {
        assert_eq!((&*config["cleanup.policy"], &*config["retention.ms"]), (policy, "-1"));
    }
    cluster.delete_topics(&names).await.unwrap();
    cluster.delete_topics(&names).await.unwrap();
}

#[tokio::test]
async fn a_rejected_topic_reports_the_brokers_reason() {
    let invalid_spec =
        TopicSpec { config: [("no.such.setting".into(), "1".into())].into(), ..build_spec(TopicKind::Log, 1) };
    let error = build_cluster(&[]).create_topics(&[invalid_spec]).await.unwrap_err();
    assert!(error.code == ErrorCode::KafkaTopicRejected && error.cause.contains("no.such.setting"), "{error}");
}

#[tokio::test]
async fn the_connection_check_names_the_cause() {
    let timeout = Duration::from_secs(20);
    build_cluster(&[]).check_connection(timeout).await.unwrap();

    // Bound but not listening, so no other process has the port and connections are refused.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let closed = Cluster::new(&socket.local_addr().unwrap().to_string(), &BTreeMap::new()).unwrap();
    let error = closed.check_connection(timeout).await.unwrap_err();
    assert!(error.kind == ErrorKind::Transient && error.cause.contains("refused"), "{error}");

    let sasl = [
        ("security.protocol", "SASL_PLAINTEXT"),
        ("sasl.mechanism", "PLAIN"),
        ("sasl.username", "someone"),
        ("sasl.password", "hunter2"),
    ];
    for properties in [&sasl[..], &[("security.protocol", "SSL")]] {
        let error = build_cluster(properties).check_connection(timeout).await.unwrap_err().to_string();
        assert!(error.contains("security.protocol") && !error.contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn a_reader_catches_up_with_each_commit() {
    let topic = ScratchTopic::new().await;
    let mut writer = topic.acquire_writer().await;
    let mut reader = TopicReader::new(&topic.cluster);
    let mut next_offset = 0;
    for round in 0..20 {
        let mut batch = topic.build_batch(&[b""]);
        batch.push_record(TopicId(0), 0, Some(0..1), None);
        writer.0.commit_checkpoint(&mut topic.build_batch(&[&[round]]), &mut batch).await.unwrap();
        assert!(batch.is_empty() && batch.get_bytes().is_empty());
        writer.1.receive_ack().await.unwrap();
        let values;
        (values, next_offset) = read_values(&mut reader, &topic.name, next_offset).unwrap();
        assert_eq!(values, [&[round][..], b"", b"tombstone"]);
    }
    assert_eq!(reader.read_to_end(&topic.name, 0, 0, |_| Ok(Break(()))).unwrap(), 1);
    assert!(read_values(&mut reader, &topic.name, next_offset + 10).is_err());
    topic.delete_topic().await;
}

#[tokio::test]
async fn ranges_of_many_partitions_are_each_read_from_their_start_to_their_end() {
    let topics = [ScratchTopic::new().await, ScratchTopic::new().await, ScratchTopic::new().await];
    for topic in &topics {
        topic.commit_values(&mut topic.acquire_writer().await, &[b"a", b"b", b"c", b"d"]).await.unwrap();
    }
    topics[2].cluster.delete_records(&topics[2].name, &[(0, 3)]).await.unwrap();
    let mut reader = TopicReader::new(&topics[0].cluster);
    let partitions = [(0, 0), (0, 1), (1, 0), (2, 0)].map(|(index, partition)| (&*topics[index].name, partition));
    assert_eq!(reader.read_offsets(&partitions, OffsetBound::Earliest).unwrap(), [0, 0, 0, 3]);
    assert_eq!(reader.read_offsets(&partitions, OffsetBound::Timestamp(1)).unwrap(), [0, -1, 0, 3]);

    let to_range = |((topic, partition), offsets)| PartitionRange { topic, partition, offsets };
    let mut ranges = Vec::from_iter(partitions.into_iter().zip([0..4, 0..0, 1..3, 0..4]).map(to_range));
    let mut values = vec![Vec::<u8>::new(); ranges.len()];
    let read_result = reader.read_ranges(&mut ranges, ReadLimit::HighWatermark, |index, record| {
        values[index].extend(record.value.unwrap());
        Ok(Continue(()))
    });
    read_result.unwrap();
    assert_eq!(values, [&b"abcd"[..], b"", b"bc", b"d"]);
    assert_eq!(Vec::from_iter(ranges.iter().map(|range| range.offsets.start)), [4, 0, 3, 4]);
    for topic in &topics {
        topic.delete_topic().await;
    }
}

#[tokio::test]
async fn a_new_writer_fences_the_old_one_and_aborts_its_transaction() {
    let topic = ScratchTopic::new().await;
    let mut old = topic.acquire_writer().await;
    topic.write_uncommitted(&mut old.0, b"aborted").await;
    let mut new = topic.acquire_writer().await;
    topic.commit_values(&mut new, &[b"kept"]).await.unwrap();
    let error = topic.commit_values(&mut old, &[b"fenced"]).await.unwrap_err();
    assert_eq!(error.kind, ErrorKind::Transient, "{error}");
    assert_eq!(topic.commit_values(&mut old, &[b"dead"]).await, Err(error));
    assert_eq!(topic.spawn_read().await.unwrap(), [b"kept"]);
    topic.delete_topic().await;
}

#[tokio::test]
async fn a_reader_waits_for_records_after_an_open_transaction() {
    let topic = ScratchTopic::new().await;
    let (mut writer, _acks) = topic.acquire_writer().await;
    topic.write_uncommitted(&mut writer, b"aborted").await;
    assert_eq!(topic.cluster.append_record(&topic.name, Some(b"k"), b"behind").await.unwrap(), 1);
    let read_task = topic.spawn_read();
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(!read_task.is_finished());
    writer.close_producer().await;
    assert_eq!(read_task.await.unwrap(), [b"behind"]);
    topic.delete_topic().await;
}

#[tokio::test]
async fn records_that_exceed_the_queues_arrive_in_order() {
    let topic = ScratchTopic::new().await;
    let mut writer = topic.acquire_writer().await;
    let mut values: Vec<_> = (0..100_000).map(|number| format!("{number:0200}").into_bytes()).collect();
    values.insert(50_000, generate_incompressible_bytes(15 << 20));
    for chunk in values.chunks(1000) {
        let chunk: Vec<_> = chunk.iter().map(Vec::as_slice).collect();
        writer.0.write_rows(&mut topic.build_batch(&chunk)).await.unwrap();
    }
    topic.commit_values(&mut writer, &[]).await.unwrap();
    assert!(topic.spawn_read().await.unwrap() == values);
    topic.delete_topic().await;
}

#[tokio::test]
async fn an_oversized_record_fails_its_whole_transaction() {
    let config = [("max.message.bytes".into(), "10000".into())].into();
    let topic = ScratchTopic::from_spec(TopicSpec { config, ..build_spec(TopicKind::Keyed, 1) }).await;
    // The broker rejects the first size, and the client the second.
    for bytes in [20_000, 17 << 20] {
        let error = topic
            .commit_values(
                &mut topic.acquire_writer().await,
                &[b"small", &generate_incompressible_bytes(bytes), b"after"],
            )
            .await
            .unwrap_err();
        assert_eq!(error.code, ErrorCode::RecordTooLarge, "{error}");
        assert!(error.cause.contains(&format!("{} bytes to topic {}", bytes + 1, topic.name)), "{error}");
    }
    assert!(topic.spawn_read().await.unwrap().is_empty());
    topic.delete_topic().await;
}

#[tokio::test]
async fn a_purged_topic_is_read_from_its_new_start() {
    let topic = ScratchTopic::new().await;
    let topics = [(topic.name.clone(), 2)];
    assert_eq!(topic.cluster.has_records(&topics).await.unwrap(), [false]);
    for value in [b"old", b"new"] {
        topic.cluster.append_record(&topic.name, Some(b"k"), value).await.unwrap();
    }
    topic.cluster.delete_records(&topic.name, &[(0, 1), (1, 0)]).await.unwrap();
    assert_eq!(topic.cluster.has_records(&topics).await.unwrap(), [true]);
    assert_eq!(topic.spawn_read().await.unwrap(), [b"new"]);
    topic.cluster.delete_records(&topic.name, &[(0, 2)]).await.unwrap();
    assert_eq!(topic.cluster.has_records(&topics).await.unwrap(), [false]);
    topic.delete_topic().await;
}

#[tokio::test]
async fn a_deleted_topic_is_an_error_and_is_not_recreated() {
    let topic = ScratchTopic::new().await;
    let mut writer = topic.acquire_writer().await;
    let (mut reader, start_at) = (TopicReader::new(&topic.cluster), [0, 1].map(|part| (topic.name.clone(), part, 0)));
    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    let follower = spawn_blocking(move || {
        let start = Instant::now();
        reader.follow_partitions(&start_at, |record| {
            let _ = sender.send(record.and_then(|record| record.value).map(<[u8]>::to_vec));
            Ok(if start.elapsed() < Duration::from_secs(60) { Continue(()) } else { Break(()) })
        })
    });
    assert_eq!(receiver.recv().await, Some(None));
    topic.commit_values(&mut writer, &[b"live"]).await.unwrap();
    while receiver.recv().await.unwrap().as_deref() != Some(b"live") {}
    let mut reader = TopicReader::new(&topic.cluster);
    let (_, next_offset) = read_values(&mut reader, &topic.name, 0).unwrap();

    topic.delete_topic().await;
    assert!(follower.await.unwrap().unwrap_err().cause.contains(&topic.name));
    assert!(read_values(&mut reader, &topic.name, next_offset).unwrap_err().cause.contains(&topic.name));
    assert!(topic.commit_values(&mut writer, &[b"lost"]).await.is_err());
    assert!(!reader.has_topic(&topic.name).unwrap());
}

/// Commits twice to a mock broker that responds to the first `request` with `error`.
async fn commit_twice_with_error(request: RDKafkaApiKey, error: RDKafkaRespErr) -> [Result<()>; 2] {
    let mock = MockCluster::new(1).unwrap();
    mock.create_topic("t", 1, 1).unwrap();
    mock.request_errors(request, &[error]);
    let topic =
        ScratchTopic { cluster: Cluster::new(&mock.bootstrap_servers(), &BTreeMap::new()).unwrap(), name: "t".into() };
    let mut writer = topic.acquire_writer().await;
    [topic.commit_values(&mut writer, &[b"one"]).await, topic.commit_values(&mut writer, &[b"two"]).await]
}

#[tokio::test]
async fn a_resent_commit_is_the_last_of_its_epoch() {
    let transport_error = RDKafkaRespErr::RD_KAFKA_RESP_ERR__TRANSPORT;
    assert_eq!(commit_twice_with_error(RDKafkaApiKey::Produce, transport_error).await, [Ok(()), Ok(())]);
    let [first, second] = commit_twice_with_error(RDKafkaApiKey::EndTxn, transport_error).await;
    assert_eq!(first, Ok(()));
    assert!(second.is_err_and(|error| error.kind == ErrorKind::Transient && error.cause.contains("new epoch")));
}

#[tokio::test]
async fn a_missing_permission_is_definite() {
    use RDKafkaRespErr::*;
    for (request, error, mend) in [
        (RDKafkaApiKey::AddPartitionsToTxn, RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED, "on the topic"),
        (RDKafkaApiKey::Produce, RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED, "on the topic"),
        (RDKafkaApiKey::EndTxn, RD_KAFKA_RESP_ERR_TRANSACTIONAL_ID_AUTHORIZATION_FAILED, "on the transactional id"),
    ] {
        let [first, _] = commit_twice_with_error(request, error).await;
        let error = first.unwrap_err();
        assert!(error.code == ErrorCode::KafkaPermissionDenied && error.to_string().contains(mend), "{error}");
    }
}
