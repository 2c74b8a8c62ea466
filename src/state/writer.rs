//! Commits state records after the rows that they cover, in either delivery mode.
//!
//! A transactional commit is one job of the producer. An idempotent one has up to three steps, each of which starts
//! when the previous one is acknowledged: the rows, the versions of changed records, and the commit record. Later rows
//! wait for none of them. The state steps of different commits never overlap.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::ops::ControlFlow;
use std::sync::Arc;

use tokio::task::JoinHandle;

use super::epoch_log::{EpochEncoder, RawRecord};
use super::foreign_records::ForeignRecordDetector;
use super::v1::{parse_epoch_key, serialize_record};
use crate::error::{Error, ErrorCode, Result};
use crate::kafka::{
    AckReceiver, BatchWriter, Cluster, Lease, PartitionDelivery, StallTimer, TopicReader, run_on_thread,
};
use crate::model::batch::{Batch, TopicId};
use crate::model::checkpoint::Checkpoint;
use crate::model::delivery_mode::{DeliveryMode, Epoch};
use crate::model::partition_offset::PartitionOffset;
use crate::model::pipeline_state::{StateRecord, get_state_topic};

const UNUSED_KEY: &[u8] = b"open";

enum AwaitedJob {
    Flush,
    Transaction,
    Rows,
    Versions,
    CommitRecord,
}

#[derive(Default)]
struct QueuedCommit {
    /// Empty once they are sent.
    records: Vec<RawRecord>,
    repaired_count: usize,
    end_offsets: Vec<PartitionOffset>,
    /// None until the rows are acknowledged.
    offsets: Option<Vec<PartitionOffset>>,
    has_started_state: bool,
}

pub struct StateWriter {
    writer: BatchWriter,
    acks: AckReceiver,
    cluster: Cluster,
    pipeline_name: String,
    topic: String,
    /// Set in the idempotent mode.
    encoder: Option<EpochEncoder>,
    detector: ForeignRecordDetector,
    has_expected_offsets: bool,
    /// For the next commit to check.
    end_offsets: Vec<PartitionOffset>,
    awaited_jobs: VecDeque<AwaitedJob>,
    commits: VecDeque<QueuedCommit>,
    /// One for each flush and commit that has completed, and that `receive_ack` has not returned.
    completions: VecDeque<Vec<PartitionOffset>>,
    next_state_offset: i64,
    /// From this offset on, the state topic has another producer's records, which may be a claim.
    unchecked_state_offset: Option<i64>,
    claim_check: Option<JoinHandle<Result<()>>>,
}

impl StateWriter {
    pub(super) fn new((writer, acks): (BatchWriter, AckReceiver), cluster: &Cluster, pipeline_name: &str) -> Self {
        Self {
            writer,
            acks,
            cluster: cluster.clone(),
            pipeline_name: pipeline_name.into(),
            topic: get_state_topic(pipeline_name),
            encoder: None,
            detector: ForeignRecordDetector::default(),
            has_expected_offsets: false,
            end_offsets: Vec::new(),
            awaited_jobs: VecDeque::new(),
            commits: VecDeque::new(),
            completions: VecDeque::new(),
            next_state_offset: 0,
            unchecked_state_offset: None,
            claim_check: None,
        }
    }

    pub(super) fn set_encoder(&mut self, encoder: EpochEncoder) {
        self.encoder = Some(encoder);
    }

    pub(super) fn inherit_foreign_topics(&mut self, topics: Vec<String>) {
        self.detector = ForeignRecordDetector::new(topics);
    }

    /// Waits for their acknowledgement. No other job may be in flight.
    pub(super) async fn write_raw_records(&mut self, mode: DeliveryMode, records: Vec<RawRecord>) -> Result<()> {
        let mut batch = self.build_batch(records);
        match mode {
            DeliveryMode::Transactional => self.writer.commit_checkpoint(&mut Batch::default(), &mut batch).await?,
            DeliveryMode::Idempotent => self.writer.write_state(batch)?,
        }
        let deliveries = self.acks.receive_ack().await?;
        self.next_state_offset = deliveries.first().map_or(0, |delivery| delivery.offset.next_offset);
        Ok(())
    }

    /// None in the transactional mode.
    pub fn get_epoch(&self) -> Option<Epoch> {
        self.encoder.as_ref().map(EpochEncoder::get_epoch)
    }

    /// None in the transactional mode. Otherwise rows are written only while the caller renews it.
    pub fn get_lease(&self) -> Option<Lease> {
        self.encoder.is_some().then(|| self.writer.get_lease())
    }

    pub fn get_stall_timer(&self) -> StallTimer {
        self.writer.get_stall_timer()
    }

    /// Sets each topic's end offsets, by partition, before the first row. Any other record from there on is foreign.
    pub fn expect_offsets(&mut self, end_offsets: BTreeMap<String, Vec<i64>>) {
        self.has_expected_offsets = true;
        for (topic, offsets) in end_offsets {
            let topic = Arc::<str>::from(topic);
            (0..)
                .zip(offsets)
                .for_each(|(partition, offset)| self.detector.expect_offset(topic.clone(), partition, offset));
        }
    }

    /// A transactional writer does so only if it succeeds an idempotent one, which Kafka does not fence.
    pub fn detects_foreign_records(&self) -> bool {
        self.encoder.is_some() || self.has_expected_offsets
    }

    /// The next commit compares `end_offsets` with its acknowledgements.
    pub fn check_end_offsets(&mut self, end_offsets: Vec<PartitionOffset>) {
        self.end_offsets = end_offsets;
    }

    /// The topics in which foreign records were found. The next checkpoint must have their tables' repairs.
    pub fn take_foreign_topics(&mut self) -> Vec<String> {
        self.detector.take_unreported_topics()
    }

    /// Queues `rows`, which may linger in the client.
    pub async fn write_rows(&mut self, rows: &mut Batch) -> Result<()> {
        self.writer.write_rows(rows).await
    }

    /// Starts sending `rows` and all earlier ones. Only the transactional mode acknowledges it.
    pub async fn flush_rows(&mut self, rows: &mut Batch, opens_transaction: bool) -> Result<()> {
        // A tombstone for an unused key brings the state topic into the transaction ahead of the checkpoint.
        let mut state =
            if opens_transaction { self.build_batch(vec![(UNUSED_KEY.into(), None)]) } else { Batch::default() };
        self.awaited_jobs.extend(self.encoder.is_none().then_some(AwaitedJob::Flush));
        self.writer.flush_records(rows, &mut state).await
    }

    /// The acknowledgement means that `records`, `rows` and all earlier rows are durable.
    pub async fn start_commit(&mut self, rows: &mut Batch, records: Vec<StateRecord>) -> Result<()> {
        let (repaired_count, end_offsets) = (self.detector.start_checkpoint(), mem::take(&mut self.end_offsets));
        self.queue_commit(
            rows,
            QueuedCommit {
                records: serialize_records(records),
                repaired_count,
                end_offsets,
                ..QueuedCommit::default()
            },
        )
        .await
    }

    async fn queue_commit(&mut self, rows: &mut Batch, mut commit: QueuedCommit) -> Result<()> {
        let mut state = Batch::default();
        if self.encoder.is_some() {
            self.awaited_jobs.push_back(AwaitedJob::Rows);
        } else {
            let records = take_records(&mut commit, &mut self.detector);
            state = self.build_batch(records);
            self.awaited_jobs.push_back(AwaitedJob::Transaction);
        }
        self.commits.push_back(commit);
        self.writer.commit_checkpoint(rows, &mut state).await
    }

    /// Commits `records` together after the commits in flight, and waits for that. In the transactional mode no row may
    /// be uncommitted.
    pub async fn store_records(&mut self, records: impl IntoIterator<Item = StateRecord>) -> Result<()> {
        let commit = QueuedCommit { records: serialize_records(records), ..QueuedCommit::default() };
        if self.encoder.is_some() {
            self.commits.push_back(QueuedCommit { offsets: Some(Vec::new()), ..commit });
            self.start_next_state_step()?;
        } else {
            self.queue_commit(&mut Batch::default(), commit).await?;
        }
        self.wait_for_commits().await?;
        self.completions.pop_back();
        Ok(())
    }

    /// Their acknowledgements remain for `receive_ack`.
    pub async fn wait_for_commits(&mut self) -> Result<()> {
        while !self.commits.is_empty() {
            self.process_next_event().await?;
        }
        Ok(())
    }

    /// For a checkpoint that covers no new row, and so needs no transaction.
    pub async fn store_checkpoint(&mut self, checkpoint: Checkpoint) -> Result<()> {
        let record = StateRecord::Checkpoint(checkpoint);
        match self.encoder {
            Some(_) => self.store_records([record]).await,
            None => record.append_to_topic(&self.cluster, &self.pipeline_name).await,
        }
    }

    /// One `Ok` for each acknowledged flush and each started commit, in order. A commit's has the partitions that got a
    /// row since the previous one. Cancel-safe.
    pub async fn receive_ack(&mut self) -> Result<Vec<PartitionOffset>> {
        loop {
            if let Some(offsets) = self.completions.pop_front() {
                return Ok(offsets);
            }
            self.process_next_event().await?;
        }
    }

    /// Cancel-safe.
    async fn process_next_event(&mut self) -> Result<()> {
        if let Some(claim_check) = &mut self.claim_check {
            let result = claim_check.await;
            self.claim_check = None;
            result.map_err(|_| Error::without_mend(ErrorCode::WorkerStopped, "the state topic's reader stopped"))??;
            return self.complete_commit();
        }
        let mut deliveries = self.acks.receive_ack().await?;
        let state_delivery = deliveries.extract_if(.., |delivery| *delivery.offset.topic == *self.topic).last();
        let Some(job) = self.awaited_jobs.pop_front() else {
            let cause = "the producer acknowledged a job while none was in flight";
            return Err(Error::without_mend(ErrorCode::WorkerStopped, cause));
        };
        match job {
            AwaitedJob::Flush => self.completions.push_back(Vec::new()),
            AwaitedJob::Transaction => {
                self.record_row_deliveries(deliveries);
                self.complete_commit()?;
            }
            AwaitedJob::Rows => {
                self.record_row_deliveries(deliveries);
                self.start_next_state_step()?;
            }
            AwaitedJob::Versions => {
                self.record_state_delivery(state_delivery);
                self.send_commit_record()?;
            }
            AwaitedJob::CommitRecord => {
                self.record_state_delivery(state_delivery);
                match self.unchecked_state_offset.take().zip(self.get_epoch()) {
                    Some((start_offset, epoch)) => {
                        let (reader, topic) = (TopicReader::new(&self.cluster), self.topic.clone());
                        let check = run_on_thread(move || require_no_later_epoch(reader, &topic, start_offset, epoch));
                        self.claim_check = Some(tokio::spawn(check));
                    }
                    None => self.complete_commit()?,
                }
            }
        }
        Ok(())
    }

    fn record_row_deliveries(&mut self, deliveries: Vec<PartitionDelivery>) {
        let (detects_records, marker_count) = (self.detects_foreign_records(), i64::from(self.encoder.is_none()));
        let commit = self.commits.iter_mut().find(|commit| commit.offsets.is_none()).expect("a commit awaits its rows");
        if detects_records {
            self.detector.check_commit(&deliveries, marker_count, mem::take(&mut commit.end_offsets));
        }
        commit.offsets = Some(deliveries.into_iter().map(|delivery| delivery.offset).collect());
    }

    fn record_state_delivery(&mut self, delivery: Option<PartitionDelivery>) {
        let Some(PartitionDelivery { offset, record_count }) = delivery else { return };
        let start_offset = mem::replace(&mut self.next_state_offset, offset.next_offset);
        if offset.next_offset != start_offset + record_count as i64 {
            self.unchecked_state_offset.get_or_insert(start_offset);
        }
    }

    fn start_next_state_step(&mut self) -> Result<()> {
        let is_ready = |commit: &&mut QueuedCommit| commit.offsets.is_some() && !commit.has_started_state;
        let Some((encoder, commit)) = self.encoder.as_mut().zip(self.commits.front_mut().filter(is_ready)) else {
            return Ok(());
        };
        commit.has_started_state = true;
        let versions = encoder.encode_versions(take_records(commit, &mut self.detector));
        if versions.is_empty() { self.send_commit_record() } else { self.send_state(AwaitedJob::Versions, versions) }
    }

    fn send_commit_record(&mut self) -> Result<()> {
        let records = self.encoder.as_mut().expect("the mode is idempotent").encode_commit();
        self.send_state(AwaitedJob::CommitRecord, records)
    }

    fn send_state(&mut self, job: AwaitedJob, records: Vec<RawRecord>) -> Result<()> {
        self.awaited_jobs.push_back(job);
        let batch = self.build_batch(records);
        self.writer.write_state(batch)
    }

    fn complete_commit(&mut self) -> Result<()> {
        self.completions.extend(self.commits.pop_front().and_then(|commit| commit.offsets));
        self.start_next_state_step()
    }

    fn build_batch(&self, records: Vec<RawRecord>) -> Batch {
        let mut batch = Batch::default();
        batch.add_topic(TopicId::STATE, &self.topic);
        for (key, value) in records {
            let mut append_bytes = |bytes: Vec<u8>| {
                let start = batch.get_bytes().len();
                batch.get_bytes_mut().extend_from_slice(&bytes);
                start..start + bytes.len()
            };
            let (key_range, value_range) = (append_bytes(key), value.map(append_bytes));
            batch.push_record(TopicId::STATE, 0, Some(key_range), value_range);
        }
        batch
    }

    /// Discards what is not committed or in flight.
    pub async fn close_producer(self) {
        self.writer.close_producer().await;
    }
}

fn serialize_records(records: impl IntoIterator<Item = StateRecord>) -> Vec<RawRecord> {
    let raw_records = records.into_iter().flat_map(|record| serialize_record(&record));
    raw_records.map(|(key, value)| (key.into_bytes(), value)).collect()
}

fn take_records(commit: &mut QueuedCommit, detector: &mut ForeignRecordDetector) -> Vec<RawRecord> {
    let mut records = serialize_records(detector.take_state_record(commit.repaired_count));
    records.append(&mut commit.records);
    records
}

fn require_no_later_epoch(mut reader: TopicReader, topic: &str, start_offset: i64, epoch: Epoch) -> Result<()> {
    let check_record = |key: Option<&[u8]>| match key.and_then(parse_epoch_key) {
        Some((later_epoch, _)) if later_epoch > epoch => Err(build_superseded_error(later_epoch)),
        _ => Ok(ControlFlow::Continue(())),
    };
    reader.read_to_end(topic, 0, start_offset, |record| check_record(record.key)).map(drop)
}

pub(super) fn build_superseded_error(epoch: Epoch) -> Error {
    Error::without_mend(ErrorCode::LeadershipLost, format!("another process has claimed the state, with epoch {epoch}"))
}
