//! Times the watermarks, and performs the I/O that they need: a catalog poll, and one read of each topic's offsets.
//!
//! The stream never waits for either. If an interval passes without a new watermark, the last one is repeated.

use std::collections::BTreeMap;
use std::future::pending;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Interval, MissedTickBehavior, interval};

use super::server_poller::PollerHandle;
use crate::client::clock::get_unix_micros;
use crate::config::Config;
use crate::error::Result;
use crate::kafka::{Cluster, read_committed_offsets};
use crate::model::partition_offset::PartitionOffset;
use crate::model::watermark::Watermark;
use crate::sequencer::Sequencer;

/// By topic, each partition's offset after its last committed record.
type CommittedOffsets = BTreeMap<String, Vec<i64>>;

pub struct WatermarkExecutor {
    cluster: Cluster,
    /// None if the config has no watermarks.
    timer: Option<Interval>,
    offset_read: Option<BoxFuture<'static, Result<CommittedOffsets>>>,
    /// The repetition of the session's last watermark.
    repetition: Option<Watermark>,
    has_written_in_interval: bool,
}

impl WatermarkExecutor {
    pub fn new(config: &Config, cluster: &Cluster) -> Self {
        let mut timer = config.watermarks.as_ref().map(|watermarks| interval(watermarks.interval));
        timer.iter_mut().for_each(|timer| timer.set_missed_tick_behavior(MissedTickBehavior::Delay));
        Self { cluster: cluster.clone(), timer, offset_read: None, repetition: None, has_written_in_interval: false }
    }

    /// Waits for the next interval or for the offsets, and then requests a watermark. Cancel-safe.
    pub async fn request_next_watermark(&mut self, sequencer: &mut Sequencer) -> Result<()> {
        let Self { timer: Some(timer), offset_read, .. } = self else { return pending().await };
        tokio::select! {
            biased;
            Some(offsets) = async { Some(offset_read.as_mut()?.await) } => {
                self.offset_read = None;
                offsets?.iter().for_each(|(topic, next_offsets)| sequencer.supply_topic_offsets(topic, next_offsets));
            }
            _ = timer.tick() => {
                self.repeat_last_watermark(sequencer)?;
                // Only the session's first watermark waits longer than one interval. Later ones list the topics as
                // incomplete.
                let must_wait = match self.offset_read {
                    Some(_) => self.repetition.is_none(),
                    None => self.start_offset_read(sequencer),
                };
                if must_wait {
                    return Ok(());
                }
            }
        }
        sequencer.request_watermark(get_unix_micros());
        Ok(())
    }

    fn repeat_last_watermark(&mut self, sequencer: &mut Sequencer) -> Result<()> {
        if !std::mem::take(&mut self.has_written_in_interval)
            && let Some(repetition) = &self.repetition
        {
            sequencer.write_watermark(repetition, get_unix_micros())?;
        }
        Ok(())
    }

    /// Returns false if there is no new topic.
    fn start_offset_read(&mut self, sequencer: &mut Sequencer) -> bool {
        let topics = sequencer.request_topic_offsets();
        self.offset_read = (!topics.is_empty()).then(|| read_committed_offsets(self.cluster.clone(), topics).boxed());
        self.offset_read.is_some()
    }

    pub fn record_commit(&self, sequencer: &mut Sequencer, offsets: &[PartitionOffset]) {
        if self.timer.is_some() {
            sequencer.record_committed_offsets(offsets);
        }
    }

    /// Call it after each checkpoint and each poll.
    #[inline]
    pub fn request_due_poll(&self, sequencer: &mut Sequencer, poller: &PollerHandle) {
        if self.timer.is_some() && !poller.has_outstanding_poll() && sequencer.start_watermark_poll() {
            poller.request_early_catalog_poll();
        }
    }

    #[inline]
    pub fn write_ready_watermark(&mut self, sequencer: &mut Sequencer) -> Result<()> {
        let Some(watermark) = sequencer.take_ready_watermark() else { return Ok(()) };
        (self.repetition, self.has_written_in_interval) = (Some(watermark.to_repetition()), true);
        sequencer.write_watermark(&watermark, get_unix_micros())
    }
}
