//! Runs one session after another. This is the only place that decides between retrying and blocking.
//!
//! A blocked process also retries, so it recovers without a restart once the cause is removed.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::event_loop::{FailedKeylessLoads, is_server_fault};
use super::monitoring::{ProcessState, ProcessStatus, increment_retry_count, publish_failures};
use super::session::LeaderSession;
use super::supervisor_state::{RunOptions, SessionAttempt, SessionEnd, SetupHandover, SupervisorState};
use crate::client::pipeline::Pipeline;
use crate::error::{Error, ErrorKind, Result, log_error};
use crate::model::checkpoint::BlockedRecord;
use crate::model::pipeline_state::StateRecord;
use crate::registry::SchemaRegistry;
use crate::state::ControlReader;

const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
/// An unchanged error is logged again at this interval.
const REPEATED_LOG_INTERVAL: Duration = Duration::from_mins(1);

struct Supervisor<'a> {
    pipeline: Pipeline,
    registry: &'a SchemaRegistry,
    options: RunOptions,
    status: &'a watch::Sender<ProcessStatus>,
    stop: watch::Receiver<bool>,
    state: SupervisorState,
    retry_delay: Duration,
    last_logged_error: Option<(Error, Instant)>,
}

/// Returns when `stop` becomes true or, with `options.until_caught_up`, when the pipeline has caught up or is blocked.
pub async fn supervise_sessions(
    pipeline: Pipeline,
    registry: &SchemaRegistry,
    options: RunOptions,
    setup: SetupHandover,
    status: &watch::Sender<ProcessStatus>,
    stop: watch::Receiver<bool>,
) -> Result<()> {
    let publisher = tokio::spawn(publish_failures(pipeline.clone(), status.subscribe()));
    let mut supervisor = Supervisor {
        pipeline,
        registry,
        options,
        status,
        stop,
        state: SupervisorState { setup, ..SupervisorState::default() },
        retry_delay: MIN_RETRY_DELAY,
        last_logged_error: None,
    };
    let result = supervisor.repeat_sessions().await;
    publisher.abort();
    result
}

impl Supervisor<'_> {
    async fn repeat_sessions(&mut self) -> Result<()> {
        loop {
            let (start_time, previous_failed_lsn) = (Instant::now(), self.state.stream_failures.failed_after_lsn);
            let result = self.run_next_session().await;
            self.status.send_modify(|status| {
                (status.is_stalled, status.read_failure) = (false, None);
                status.failed_after_lsn = self.state.stream_failures.get_retried_lsn();
            });
            if result.is_err() {
                // An idle client may be connected to the broker that caused the error.
                self.pipeline.discard_kafka_clients();
            }
            let failed_lsn = self.state.stream_failures.failed_after_lsn;
            let backoff_factor = self.state.failed_keyless_loads.finish_session(result.as_ref().err());
            let is_config_changed = !matches!(result, Ok(SessionEnd::Stopped)) && self.reload_config().await;
            let error = match result {
                Ok(SessionEnd::Stopped) => return Ok(()),
                Ok(SessionEnd::Reconnect) => continue,
                Err(error) if *self.stop.borrow() => return Err(error),
                Err(_) if is_config_changed => continue,
                // The next session commits all that precedes the failing transaction, or replaces the slot on request.
                Err(_) if failed_lsn.is_some() && failed_lsn != previous_failed_lsn => continue,
                Err(error) => error,
            };
            increment_retry_count();
            let is_blocked = error.kind != ErrorKind::Transient;
            if is_blocked && self.options.until_caught_up {
                return Err(error);
            }
            self.report_failure(&error, is_blocked, start_time.elapsed());
            let delay = self.compute_retry_delay(is_blocked, backoff_factor, start_time.elapsed());
            let attempt = self.state.last_attempt.take().filter(|_| is_blocked);
            let reconfigured = tokio::select! {
                () = sleep(delay) => None,
                pipeline = wait_for_config_change(&self.pipeline) => Some(pipeline),
                Some(Ok(())) = async { Some(publish_blocked_record(&self.pipeline, error, attempt?).await) } => None,
                _ = self.stop.wait_for(|stop| *stop) => return Ok(()),
            };
            if let Some(pipeline) = reconfigured {
                self.apply_config(pipeline);
            }
        }
    }

    async fn run_next_session(&mut self) -> Result<SessionEnd> {
        let Self { pipeline, registry, options, status, stop, state, .. } = self;
        let session = tokio::select! {
            session = async {
                LeaderSession::start_session(&pipeline.pin_server().await?, registry, *options, status, state).await
            } => session?,
            _ = stop.wait_for(|stop| *stop) => {
                if let Some(canceller) = &state.slot_creation_canceller {
                    canceller.cancel_query().await;
                }
                return Ok(SessionEnd::Stopped);
            }
        };
        session.run_session(state, stop.clone()).await
    }

    /// Returns whether the config has changed.
    async fn reload_config(&mut self) -> bool {
        let Some(pipeline) = self.pipeline.reload_config().await else { return false };
        self.apply_config(pipeline);
        true
    }

    fn apply_config(&mut self, pipeline: Pipeline) {
        tracing::info!(event = "config_reloaded", "the config has changed");
        self.pipeline = pipeline;
        self.state.failed_keyless_loads = FailedKeylessLoads::default();
    }

    fn report_failure(&mut self, error: &Error, is_blocked: bool, session_duration: Duration) {
        let is_logged = |(logged, time): &(Error, Instant)| logged == error && time.elapsed() <= REPEATED_LOG_INTERVAL;
        if self.status.borrow().condition.is_running() || !self.last_logged_error.as_ref().is_some_and(is_logged) {
            if is_blocked {
                log_error!(error, error, event = "pipeline_blocked", "blocked");
            } else {
                log_error!(warn, error, event = "pipeline_retrying", "retrying");
            }
            self.last_logged_error = Some((error.clone(), Instant::now()));
        }
        let condition = if is_blocked { ProcessState::Blocked } else { ProcessState::Retrying }(error.clone());
        let is_load_fault =
            is_blocked && is_server_fault(error) && self.state.stream_failures.failed_after_lsn.is_none();
        self.status.send_modify(|status| {
            (status.condition, status.loads) = (condition, Vec::new());
            status.failed_load_duration = if is_load_fault { session_duration } else { Duration::ZERO };
        });
    }

    fn compute_retry_delay(&mut self, is_blocked: bool, backoff_factor: u32, session_duration: Duration) -> Duration {
        let was_stable = session_duration > 2 * MAX_RETRY_DELAY;
        self.retry_delay = if was_stable { MIN_RETRY_DELAY } else { MAX_RETRY_DELAY.min(2 * self.retry_delay) };
        if is_blocked { backoff_factor * MAX_RETRY_DELAY } else { self.retry_delay }
    }
}

/// Returns `pipeline` with the new config.
async fn wait_for_config_change(pipeline: &Pipeline) -> Pipeline {
    loop {
        sleep(MAX_RETRY_DELAY).await;
        if let Some(reconfigured) = pipeline.reload_config().await {
            return reconfigured;
        }
    }
}

/// Stores `error` for `wait` and `status`. Returns at the next control request, which needs a new attempt.
async fn publish_blocked_record(pipeline: &Pipeline, error: Error, attempt: SessionAttempt) -> Result<()> {
    let (cluster, seen_offset) = (pipeline.build_cluster()?, attempt.control_end_offset);
    let record =
        StateRecord::Blocked(BlockedRecord { error, database: attempt.database, control_end_offset: seen_offset });
    record.append_to_topic(&cluster, &pipeline.name).await?;
    let mut control = ControlReader::open_topic(&cluster, &pipeline.name, seen_offset).await?;
    if control.pending_requests.is_empty() { control.receive_request().await } else { Ok(()) }
}
