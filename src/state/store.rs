//! Reads the state topic, and appends the records that need no commit.

use std::collections::HashMap;
use std::ops::ControlFlow;

use tokio::sync::mpsc;

use super::epoch_log::{EpochFilter, RawRecord, StateChange};
use super::follow::follow_topic;
use super::v1::{BLOCKED_KEY, CHECKPOINT_KEY, parse_record, parse_record_value, serialize_record};
use crate::error::Result;
use crate::kafka::{Cluster, ReadLimit, TopicReader, run_on_thread};
use crate::model::delivery_mode::Epoch;
use crate::model::pipeline_state::{PipelineState, StateRecord, get_state_topic};

impl StateRecord {
    /// Writes outside any transaction, so it is only for a record that need not commit atomically with rows. It has no
    /// epoch, so after an idempotent writer only a `blocked` record counts.
    pub async fn append_to_topic(&self, cluster: &Cluster, pipeline_name: &str) -> Result<()> {
        let topic = get_state_topic(pipeline_name);
        for (key, value) in serialize_record(self) {
            match value {
                Some(json) => _ = cluster.append_record(&topic, Some(key.as_bytes()), &json).await?,
                None => cluster.append_tombstone(&topic, key.into()).await?,
            }
        }
        Ok(())
    }
}

/// Compacts as it reads, so that only each key's latest record is parsed.
pub struct StateReader {
    reader: TopicReader,
    topic: String,
    next_offset: i64,
    filter: EpochFilter,
    /// By key, the offset at which the value took effect, and the value.
    latest_records: HashMap<Vec<u8>, (i64, Vec<u8>)>,
}

impl StateReader {
    pub fn new(cluster: &Cluster, pipeline_name: &str) -> Self {
        let (reader, topic) = (TopicReader::new(cluster), get_state_topic(pipeline_name));
        Self { reader, topic, next_offset: 0, filter: EpochFilter::default(), latest_records: HashMap::new() }
    }

    /// Continues from where the previous call ended.
    pub async fn read_records(mut self, limit: ReadLimit) -> Result<Self> {
        run_on_thread(move || {
            self.next_offset = self.reader.read_partition(&self.topic, 0, self.next_offset, limit, |record| {
                if let Some(key) = record.key {
                    self.filter.filter_record(key, record.value, |change| match change {
                        StateChange::Reset => self.latest_records.retain(|key, _| key == BLOCKED_KEY.as_bytes()),
                        StateChange::Record((key, Some(value))) => {
                            _ = self.latest_records.insert(key, (record.offset, value))
                        }
                        StateChange::Record((key, None)) => _ = self.latest_records.remove(&key),
                    });
                }
                Ok(ControlFlow::Continue(()))
            })?;
            Ok(self)
        })
        .await
    }

    /// Applies the records in offset order, because a checkpoint clears an earlier `blocked` record.
    pub fn build_state(&self) -> Result<PipelineState> {
        let mut records: Vec<_> = self.latest_records.values().collect();
        records.sort_unstable_by_key(|(offset, _)| *offset);
        let mut state = PipelineState::default();
        for (_, json) in records {
            state.apply_record(parse_record_value(json)?);
        }
        Ok(state)
    }

    /// Sends each record that takes effect after those already read, until the receiver is dropped.
    pub fn follow_records(self) -> mpsc::Receiver<Result<StateRecord>> {
        let mut filter = self.filter;
        follow_topic(self.reader, self.topic, self.next_offset, move |record| {
            let mut records = Vec::new();
            filter.filter_record(record.key.unwrap_or_default(), record.value, |change| {
                // A reset is followed by the whole state.
                if let StateChange::Record((key, value)) = change {
                    records.extend(parse_record(Some(&key), value.as_deref()));
                }
            });
            records
        })
    }

    pub(super) fn get_filter(&self) -> &EpochFilter {
        &self.filter
    }

    /// Whether a transactional writer has stored the checkpoint.
    pub(super) fn has_plain_checkpoint(&self) -> bool {
        !self.filter.is_versioned() && self.latest_records.contains_key(CHECKPOINT_KEY.as_bytes())
    }

    /// Returns the state as `epoch` must store it again, and the tombstones of the epochs that this supersedes.
    pub(super) fn into_inherited_records(mut self, epoch: Epoch) -> (Vec<RawRecord>, Vec<RawRecord>) {
        self.latest_records.remove(BLOCKED_KEY.as_bytes());
        let mut records = Vec::from_iter(self.latest_records.into_iter().map(|(key, (_, value))| (key, Some(value))));
        // A follower acts on the checkpoint, so that comes last.
        records.sort_by_key(|(key, _)| key == CHECKPOINT_KEY.as_bytes());
        (records, self.filter.into_tombstones(epoch))
    }
}
