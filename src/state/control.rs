//! Sends and receives control requests. A request that is sent while the pipeline is down is applied at its next start.

use std::ops::ControlFlow;

use tokio::sync::mpsc;

use super::follow::follow_topic;
use super::v1::{parse_request, serialize_request};
use crate::error::{Error, ErrorCode, Result};
use crate::kafka::{Cluster, PartitionRange, ReadLimit, TopicReader, run_on_thread};
use crate::model::control_request::ControlRequest;
use crate::model::pipeline_state::get_control_topic;

impl ControlRequest {
    /// Returns the request's offset.
    pub async fn send_to_pipeline(&self, cluster: &Cluster, pipeline_name: &str) -> Result<i64> {
        cluster.append_record(&get_control_topic(pipeline_name), None, &serialize_request(self)).await
    }
}

pub struct ControlReader {
    /// The requests that have been read and not yet taken, with their offsets.
    pub pending_requests: Vec<(i64, ControlRequest)>,
    /// The offset after the last request that was read.
    pub end_offset: i64,
    receiver: mpsc::Receiver<Result<(i64, ControlRequest)>>,
}

impl ControlReader {
    /// Reads the requests from `start_offset` on. A topic that ends before that offset was recreated, and is read
    /// whole.
    pub async fn open_topic(cluster: &Cluster, pipeline_name: &str, start_offset: i64) -> Result<Self> {
        let (mut reader, topic) = (TopicReader::new(cluster), get_control_topic(pipeline_name));
        run_on_thread(move || {
            let (end_offset, mut pending_requests) = (reader.read_end_offset(&topic, 0)?, Vec::new());
            let offsets = if start_offset > end_offset { 0 } else { start_offset }..end_offset;
            let range = PartitionRange { topic: &topic, partition: 0, offsets };
            reader.read_ranges(&mut [range], ReadLimit::HighWatermark, |_, record| {
                pending_requests.push((record.offset, parse_request(record.value.unwrap_or_default())));
                Ok(ControlFlow::Continue(()))
            })?;
            let receiver = follow_topic(reader, topic, end_offset, |record| {
                Some(Ok((record.offset, parse_request(record.value?))))
            });
            Ok(Self { pending_requests, end_offset, receiver })
        })
        .await
    }

    /// Waits for the next request, and appends it to `pending_requests`. It is cancel-safe.
    pub async fn receive_request(&mut self) -> Result<()> {
        let (offset, request) = self.receiver.recv().await.ok_or_else(|| {
            Error::without_mend(ErrorCode::WorkerStopped, "the reader thread of the control topic stopped")
        })??;
        self.pending_requests.push((offset, request));
        self.end_offset = offset + 1;
        Ok(())
    }
}
