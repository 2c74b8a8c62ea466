//! Decodes a temporary copy of the slot into the records that `run` would write. It works while Debezium reads the slot.

use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{oneshot, watch};

use super::context::TakeoverContext;
use super::offline_sequencer::OfflineSequencer;
use super::slots::LogicalSlot;
use crate::error::{Error, ErrorCode, Result};
use crate::model::batch::BatchRecord;
use crate::model::lsn::Lsn;
use crate::postgres::slot::ReplicationSlot;
use crate::postgres::{Frame, LivenessMonitor, take_frame, wal};
use crate::runtime::{FrameReceiver, LsnConfirmer};
use crate::sequencer::TracedRecord;

const UNDEFINED_OBJECT: &str = "42704";
const DROP_POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_DROP_POLL_COUNT: u32 = 500;

pub(super) struct BacklogReader<'a> {
    context: &'a TakeoverContext,
    /// The copy, as it was created.
    pub slot: LogicalSlot,
    frame_receiver: FrameReceiver,
    liveness_monitor: LivenessMonitor,
    confirmed_lsn: watch::Sender<Lsn>,
    /// Dropping it closes the stream, and the server then drops the copy.
    stop_sender: Option<oneshot::Sender<()>>,
}

impl<'a> BacklogReader<'a> {
    pub fn open_stream(context: &'a TakeoverContext) -> Result<Self> {
        let TakeoverContext { pipeline, sql, slots, .. } = context;
        context.runtime.block_on(async {
            let mut replication = pipeline.connect_options.connect_replication().await?;
            let name = format!("pgsluice_takeover_{}", replication.get_backend_pid());
            replication.run_query(&slots.source.build_copy_statement(&name, true)).await?;
            let slot = LogicalSlot::find_slot(sql, &name).await?.ok_or_else(|| {
                Error::without_mend(ErrorCode::PostgresUnavailable, format!("the temporary slot {name} was dropped"))
            })?;
            let (liveness_monitor, publication) =
                (replication.get_liveness_monitor(), pipeline.get_publication_name()?);
            let (frame_reader, mut status_writer) = replication
                .start_replication(&name, slot.confirmed_lsn, publication, pipeline.reads_logical_messages(sql))
                .await?;
            let ((mut confirmer, confirmed_lsn), (stop_sender, stop_receiver)) =
                (LsnConfirmer::new(), oneshot::channel());
            tokio::spawn(async move {
                tokio::select! {
                    _ = confirmer.send_feedback(&mut status_writer) => {}
                    _ = stop_receiver => status_writer.close_stream().await,
                }
            });
            Ok(Self {
                context,
                slot,
                frame_receiver: FrameReceiver::new(frame_reader),
                liveness_monitor,
                confirmed_lsn,
                stop_sender: Some(stop_sender),
            })
        })
    }

    /// Visits the records of every transaction that has been committed by now, and possibly of some later ones.
    pub fn read_records(
        &mut self,
        sequencer: &mut OfflineSequencer,
        mut visit_record: impl FnMut(&TracedRecord, BatchRecord<'_>) -> Result<()>,
    ) -> Result<()> {
        let TakeoverContext { runtime, sql, .. } = self.context;
        let row = runtime.block_on(sql.query_typed_one(&format!("SELECT {}", wal::INSERT_LSN_SQL), &[]))?;
        let end_lsn = wal::get_lsn(&row, 0);
        runtime.block_on(wal::wait_for_flush(sql, end_lsn))?;
        while sequencer.get_stream_lsn() < end_lsn {
            sequencer.process_frames(&self.read_frames()?, &mut visit_record)?;
            self.confirmed_lsn.send_replace(sequencer.get_stream_lsn());
        }
        Ok(())
    }

    fn read_frames(&mut self) -> Result<Bytes> {
        self.context.runtime.block_on(async {
            tokio::select! {
                result = self.frame_receiver.receive_frames(true) => result,
                error = self.liveness_monitor.wait_until_unresponsive(|| {}) => Err(error),
            }
        })?;
        let frames = std::mem::take(&mut self.frame_receiver.unread_frames);
        let mut unchecked_frames = &frames[..];
        loop {
            match take_frame(&mut unchecked_frames) {
                Ok(None) => return Ok(frames),
                Ok(Some(Frame::PublicationMissing)) => break,
                Ok(Some(_)) => {}
                Err(error) if error.get_sqlstate() == Some(UNDEFINED_OBJECT) => break,
                Err(error) => return Err(error),
            }
        }
        Err(self.context.slots.source.build_publication_error(self.context.pipeline.get_publication_name()?))
    }
}

/// Waits until the copy is gone, because the pipeline's slot may need its place in `max_replication_slots`.
impl Drop for BacklogReader<'_> {
    fn drop(&mut self) {
        self.stop_sender = None;
        for _ in 0..MAX_DROP_POLL_COUNT {
            let slots =
                self.context.runtime.block_on(ReplicationSlot::list_slots(&self.context.sql, Some(&self.slot.name)));
            if !slots.is_ok_and(|slots| !slots.is_empty()) {
                break;
            }
            std::thread::sleep(DROP_POLL_INTERVAL);
        }
    }
}
