//! Makes this process the state's only writer, in either delivery mode and after either: fence, then read.
//!
//! Kafka fences a transactional writer. Any other is fenced by a claim in the state topic: its commits before the claim
//! are read here, and it fails at the first one after it.

use super::epoch_log::{EpochEncoder, build_marker};
use super::store::StateReader;
use super::v1::EpochEntry;
use super::writer::{StateWriter, build_superseded_error};
use crate::error::{Result, log_error};
use crate::kafka::{BatchSizer, Cluster, PendingWriter, ReadLimit};
use crate::model::delivery_mode::{DeliveryMode, Epoch};
use crate::model::pipeline_state::PipelineState;

/// Its producer connects in the background, and has fenced nobody yet.
pub struct PendingStateWriter {
    writer: PendingWriter,
    cluster: Cluster,
    pipeline_name: String,
    mode: DeliveryMode,
}

impl PendingStateWriter {
    pub fn new(cluster: &Cluster, pipeline_name: &str, mode: DeliveryMode, batch_sizer: BatchSizer) -> Result<Self> {
        let writer = PendingWriter::new(cluster, mode, pipeline_name, batch_sizer)?;
        Ok(Self { writer, cluster: cluster.clone(), pipeline_name: pipeline_name.into(), mode })
    }

    /// Returns the state that earlier writers have committed. The caller must hold the leader lock, and `reader` must
    /// have read the topic since it has.
    pub async fn acquire_epoch(self, reader: StateReader, min_epoch: Epoch) -> Result<(StateWriter, PipelineState)> {
        let Self { writer, cluster, pipeline_name, mode } = self;
        let is_idempotent = mode == DeliveryMode::Idempotent;
        if is_idempotent && reader.has_plain_checkpoint() {
            end_open_transaction(&cluster, &pipeline_name).await;
        }
        let mut writer = StateWriter::new(writer.acquire_epoch().await?, &cluster, &pipeline_name);
        let epoch = min_epoch.max(reader.get_filter().get_highest_epoch().saturating_add(1));
        let needs_claim = is_idempotent || !reader.get_filter().accepts_plain_records();
        if needs_claim {
            writer.write_raw_records(mode, vec![build_marker(epoch, EpochEntry::Claim)]).await?;
        }

        let reader = reader.read_records(ReadLimit::HighWatermark).await?;
        let (state, filter) = (reader.build_state()?, reader.get_filter());
        let is_superseded =
            if needs_claim { filter.get_highest_epoch() > epoch } else { !filter.accepts_plain_records() };
        if is_superseded {
            return Err(build_superseded_error(filter.get_highest_epoch()));
        }
        writer.inherit_foreign_topics(state.foreign_topics.clone());
        if needs_claim {
            let (records, tombstones) = reader.into_inherited_records(epoch);
            if is_idempotent {
                writer.set_encoder(EpochEncoder::new(epoch, records, tombstones));
            } else {
                let records = [build_marker(epoch, EpochEntry::Plain)].into_iter().chain(records).chain(tombstones);
                writer.write_raw_records(mode, records.collect()).await?;
            }
        }
        Ok((writer, state))
    }
}

/// Fences the transactional writer of the stored state. If that is impossible, its transaction ends at its timeout,
/// which each read of a partition awaits.
async fn end_open_transaction(cluster: &Cluster, transactional_id: &str) {
    let fence_writer = async {
        let batch_sizer = BatchSizer::with_default_size();
        PendingWriter::new(cluster, DeliveryMode::Transactional, transactional_id, batch_sizer)?.acquire_epoch().await
    };
    if let Err(error) = fence_writer.await {
        let error = error.with_mend("none is needed: the brokers abort an open transaction at its timeout");
        log_error!(warn, error, event = "transaction_end_failed", "cannot end the last transactional leader's epoch");
    }
}
