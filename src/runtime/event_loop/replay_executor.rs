//! Streams a temporary copy of the pipeline's slot, from which a keyless load's deferred changes are decoded again.
//!
//! The stream starts as soon as the copy exists, and is not read until the load has sent its rows. So the server
//! applies `wal_sender_timeout` to it, and drops the slot of a process that is frozen, as of one that has exited.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::confirmer::LsnConfirmer;
use super::frame_receiver::FrameReceiver;
use crate::client::clock::get_unix_micros;
use crate::client::pipeline::Pipeline;
use crate::error::{Error, ErrorCode, Result, log_error};
use crate::model::lsn::Lsn;
use crate::postgres::{ConnectOptions, slot};
use crate::sequencer::{ReplayStart, Sequencer, StepError};

const OPEN_RETRY_DELAY: Duration = Duration::from_secs(2);
const WARNING_INTERVAL: Duration = Duration::from_mins(1);

#[derive(Clone)]
struct ReplaySource {
    connect_options: ConnectOptions,
    slot_name: String,
    publication: String,
}

struct ReplayStream {
    receiver: FrameReceiver,
    /// Sends status updates, and ends when the connection has failed.
    monitor: JoinSet<Error>,
}

/// Dropping it closes the connection, which drops the slot.
struct Replay {
    start: ReplayStart,
    opening: JoinSet<ReplayStream>,
    stream: Option<ReplayStream>,
}

pub struct ReplayExecutor {
    source: ReplaySource,
    replay: Option<Replay>,
}

impl ReplayExecutor {
    pub fn new(pipeline: &Pipeline) -> Result<Self> {
        let source = ReplaySource {
            connect_options: pipeline.connect_options.clone(),
            slot_name: pipeline.slot_name.clone(),
            publication: pipeline.get_publication_name()?.into(),
        };
        Ok(Self { source, replay: None })
    }

    /// Starts opening the slot that the sequencer needs, and closes one that it no longer needs.
    pub fn update_slot(&mut self, sequencer: &Sequencer) {
        let start = sequencer.get_replay_start();
        if start != self.replay.as_ref().map(|replay| &replay.start) {
            self.replay = start.map(|start| {
                let mut opening = JoinSet::new();
                opening.spawn(self.source.clone().open_stream_with_retries(start.lsn));
                Replay { start: start.clone(), opening, stream: None }
            });
        }
    }

    /// Passes the frames that have arrived to the sequencer, up to one batch of records. Returns true if it took
    /// any.
    pub fn process_frames(&mut self, sequencer: &mut Sequencer, is_commit_urgent: bool) -> Result<bool, StepError> {
        self.update_slot(sequencer);
        let Some(Replay { stream: Some(stream), .. }) = &mut self.replay else { return Ok(false) };
        sequencer.supply_replay_slot();
        // Reading after the main stream lets this one catch up even while both are at the end of the WAL.
        if stream.receiver.unread_frames.is_empty() {
            stream.receiver.receive_frames(false).now_or_never().transpose().map_err(build_lost_error)?;
        }
        let mut frames = &stream.receiver.unread_frames[..];
        let result = sequencer.process_replayed_frames(&mut frames, is_commit_urgent, get_unix_micros());
        let has_taken_frames = frames.len() < stream.receiver.unread_frames.len();
        stream.receiver.unread_frames = stream.receiver.unread_frames.slice_ref(frames);
        result.map(|()| has_taken_frames).map_err(|step_error| match step_error {
            StepError::Failed(error) if error.sqlstate.is_some() => build_lost_error(error).into(),
            step_error => step_error,
        })
    }

    /// Waits until `process_frames` may have work. None if there is no slot. Cancel-safe.
    pub async fn receive_event(&mut self) -> Option<Result<()>> {
        let replay = self.replay.as_mut()?;
        let Some(ReplayStream { receiver, monitor }) = &mut replay.stream else {
            replay.stream = Some(replay.opening.join_next().await?.expect("opening a stream does not panic"));
            return Some(Ok(()));
        };
        let has_frames = !receiver.unread_frames.is_empty();
        let result = tokio::select! {
            error = monitor.join_next() => Err(error?.expect("the monitor does not panic")),
            result = receiver.receive_frames(false), if !has_frames => result,
        };
        Some(result.map_err(build_lost_error))
    }
}

impl ReplaySource {
    async fn open_stream_with_retries(self, start_lsn: Lsn) -> ReplayStream {
        let mut next_warning_time = Instant::now();
        loop {
            match self.open_stream(start_lsn).await {
                Ok(stream) => return stream,
                Err(error) if Instant::now() >= next_warning_time => {
                    let error = Error::new(
                        ErrorCode::ReplaySlotUnavailable,
                        format!("cannot open a temporary slot for the changes of a loading table: {}", error.cause),
                        "leave one of max_replication_slots and one of max_wal_senders free",
                    );
                    log_error!(warn, error, event = "stream_paused", "the stream waits for a temporary slot");
                    next_warning_time = Instant::now() + WARNING_INTERVAL;
                }
                Err(_) => {}
            }
            sleep(OPEN_RETRY_DELAY).await;
        }
    }

    async fn open_stream(&self, start_lsn: Lsn) -> Result<ReplayStream> {
        let mut replication = self.connect_options.connect_replication().await?;
        let slot_name = format!("pgsluice_replay_{}", replication.get_backend_pid());
        slot::copy_to_temporary_slot(&self.slot_name, &slot_name, start_lsn, &mut replication).await?;
        let liveness_monitor = replication.get_liveness_monitor();
        let (reader, mut writer) =
            replication.start_replication(&slot_name, start_lsn, &self.publication, false).await?;
        tracing::info!(event = "replay_slot_created", slot = slot_name, lsn = %start_lsn, "created a temporary slot");
        let mut monitor = JoinSet::new();
        monitor.spawn(async move {
            let (mut confirmer, _unconfirmed_lsn) = LsnConfirmer::new();
            tokio::select! {
                error = confirmer.send_feedback(&mut writer) => error,
                error = liveness_monitor.wait_until_unresponsive(|| {}) => error,
            }
        });
        Ok(ReplayStream { receiver: FrameReceiver::new(reader), monitor })
    }
}

fn build_lost_error(error: Error) -> Error {
    Error::new(
        ErrorCode::ReplaySlotLost,
        format!("lost the temporary slot that has the changes of a loading table: {}", error.cause),
        "if this repeats, raise max_slot_wal_keep_size above the WAL that is written during the load",
    )
}
