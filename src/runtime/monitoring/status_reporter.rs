//! Copies the sequencer's progress to the process status during one session.
//!
//! A failing pipeline starts a new session for each retry. So that its state does not alternate, it keeps the last
//! error until the new session has run past the point of failure.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::status::{ListedTable, LoadProgress, ProcessState, ProcessStatus};
use crate::client::clock::get_unix_micros;
use crate::model::lsn::Lsn;
use crate::model::pause::build_paused_error;
use crate::model::repair_status::RepairStatus;
use crate::model::table_phase::TablePhase;
use crate::model::table_state::TableState;
use crate::sequencer::{PendingCommit, Sequencer};

const REPORT_INTERVAL: Duration = Duration::from_millis(200);
/// After a failure, a session counts as running once it has lasted this long, or has completed a control request.
const MIN_RECOVERY_DURATION: Duration = Duration::from_secs(2);
const MAX_LOAD_RECOVERY_DURATION: Duration = Duration::from_mins(1);
const WRITER_WARNING_DELAY: Duration = Duration::from_secs(10);
const WRITER_WARNING_INTERVAL: Duration = Duration::from_mins(1);
const MAX_LISTED_TABLES: usize = 100;

pub struct StatusReporter {
    status: watch::Sender<ProcessStatus>,
    start_time: Option<Instant>,
    has_committed: bool,
    /// When the tables were last listed, and whether any had a load or a sweep.
    last_report: Option<(Instant, bool)>,
    next_warning_time: Instant,
}

impl StatusReporter {
    pub fn new(status: watch::Sender<ProcessStatus>) -> Self {
        let next_warning_time = Instant::now() + WRITER_WARNING_DELAY;
        Self { status, start_time: None, has_committed: false, last_report: None, next_warning_time }
    }

    pub fn record_commit(&mut self, commit: &PendingCommit) {
        self.has_committed = true;
        self.status.send_if_modified(|status| {
            status.advance_complete_to(commit.complete_to_micros);
            for (_, counters) in &commit.table_counters {
                status.event_count += counters.event_counts.iter().sum::<u64>();
                status.event_bytes += counters.byte_count;
            }
            let has_recovered =
                commit.has_completed_request && !status.condition.is_running() && status.read_failure.is_none();
            if has_recovered {
                set_running_state(status, ProcessState::Streaming, commit.lsn);
            }
            has_recovered
        });
    }

    /// `is_committer_idle` says that no commit is in flight.
    pub fn update_status(&mut self, sequencer: &Sequencer, is_committer_idle: bool) {
        let (now, is_busy) = (Instant::now(), sequencer.has_load_or_sweep());
        let session_duration = now - *self.start_time.get_or_insert(now);
        let (complete_to, is_current) = sequencer.get_complete_to();
        let is_committed =
            is_committer_idle && sequencer.get_pending_record_count() == 0 && !sequencer.is_in_transaction();
        self.status.send_if_modified(|status| {
            if is_committed && complete_to != status.complete_to_micros {
                status.advance_complete_to(complete_to);
            }
            status.is_caught_up = is_committed && is_current;
            false
        });
        if self.last_report.is_some_and(|(time, was_busy)| was_busy == is_busy && now < time + REPORT_INTERVAL) {
            return;
        }
        self.last_report = Some((now, is_busy));
        self.log_blocking_writer(sequencer, now);
        let is_recovering = session_duration < MIN_RECOVERY_DURATION || !(is_committer_idle || self.has_committed);
        self.status.send_modify(|status| {
            let stream_lsn = sequencer.get_stream_lsn();
            status.failed_after_lsn.take_if(|lsn| stream_lsn > *lsn);
            let may_load_fail =
                is_busy && session_duration < MAX_LOAD_RECOVERY_DURATION.min(2 * status.failed_load_duration);
            let may_fail_again =
                status.condition.is_failing() && (is_recovering || may_load_fail || status.failed_after_lsn.is_some());
            if let Some(error) = status.read_failure.as_ref().filter(|_| !status.is_stalled) {
                status.condition = ProcessState::Retrying(error.clone());
            } else if !status.is_stalled && !may_fail_again {
                let state = if is_busy { ProcessState::Loading } else { ProcessState::Streaming };
                set_running_state(status, state, stream_lsn);
            }
            update_tables(status, sequencer);
        });
    }

    fn log_blocking_writer(&mut self, sequencer: &Sequencer, now: Instant) {
        match sequencer.find_blocking_writer() {
            Some((table, xid)) if now >= self.next_warning_time => {
                tracing::warn!(
                    event = "load_waiting",
                    %table,
                    xid,
                    "the load waits for a transaction to end (see pg_stat_activity.backend_xid)"
                );
                self.next_warning_time = now + WRITER_WARNING_INTERVAL;
            }
            Some(_) => {}
            None => self.next_warning_time = now + WRITER_WARNING_DELAY,
        }
    }
}

fn set_running_state(status: &mut ProcessStatus, state: ProcessState, lsn: Lsn) {
    if !std::mem::replace(&mut status.condition, state).is_running() {
        tracing::info!(event = "streaming_started", %lsn, "streaming from the slot");
    }
}

fn update_tables(status: &mut ProcessStatus, sequencer: &Sequencer) {
    let held_tables = sequencer.list_held_tables();
    let mut states: Vec<_> = held_tables.iter().map(|name| (TableState::Held, name, None)).collect();
    let paused_tables = sequencer.iter_paused_new_tables();
    states.extend(paused_tables.map(|name| (TableState::from_error(build_paused_error(name)), name, None)));
    (status.loads, status.busy_table_count, status.stale_table_count) =
        (Vec::new(), 0, states.len() - held_tables.len());
    let now = get_unix_micros();
    for (definition, progress) in sequencer.list_tables() {
        let repair = RepairStatus::from_progress(definition, progress, now);
        states.push((TableState::from_progress(definition, progress), &definition.name, repair));
        status.busy_table_count +=
            usize::from(progress.phase != TablePhase::Streaming || !progress.row_resyncs.is_empty());
        status.stale_table_count += usize::from(progress.is_stale());
        if let TablePhase::Loading { cursor, .. } = &progress.phase
            && cursor.next_leaf_oid > 0
        {
            let (table, fraction) = (definition.name.clone(), cursor.estimate_fraction(definition));
            status.loads.push(LoadProgress { table, row_count: cursor.row_count, fraction });
        }
    }
    (status.held_table_count, status.published_table_count) = (held_tables.len(), states.len());
    if states.len() > MAX_LISTED_TABLES {
        states.select_nth_unstable_by(MAX_LISTED_TABLES, |left, right| (&left.0, left.1).cmp(&(&right.0, right.1)));
        states.truncate(MAX_LISTED_TABLES);
    }
    states.sort_unstable_by(|left, right| (&left.0, left.1).cmp(&(&right.0, right.1)));
    status.tables =
        states.into_iter().map(|(state, name, repair)| ListedTable { table: name.clone(), state, repair }).collect();
}
