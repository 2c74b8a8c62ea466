//! A replication connection before START_REPLICATION. It accepts SQL and replication commands.
//!
//! The server does not notice a closed socket while it waits to create a slot, and holds that slot meanwhile. So
//! dropping a command's future also sends a cancel request.

use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use super::codec::server_error::build_pooler_error;
use super::connection_error::build_connection_lost_error;
use super::session::WireSession;
use super::timeouts::SNAPSHOT_HOLDER_TIMEOUT;
use super::{ConnectOptions, FrameReader, LivenessMonitor, QueryCanceller, StatusWriter, stream};
use crate::error::Result;
use crate::model::lsn::Lsn;
use crate::model::quote::{quote_ident, quote_literal};

const SYNTAX_ERROR: [u8; 5] = *b"42601";
const ROUND_TRIP_SAMPLE_COUNT: usize = 3;
/// A round trip is known to be long if every one of several commands has taken this long.
const LONG_ROUND_TRIP: Duration = Duration::from_millis(10);

pub struct ReplicationConnection {
    session: WireSession,
    liveness_monitor: LivenessMonitor,
    /// The response to a command is outstanding, and would be mistaken for that of the next.
    has_pending_command: bool,
    command_count: usize,
    min_command_duration: Duration,
}

impl ConnectOptions {
    pub async fn connect_replication(&self) -> Result<ReplicationConnection> {
        let settings = [
            ("replication", "database"),
            // Slot creation waits for other transactions through locks, but blocks no other session.
            ("lock_timeout", "0"),
            // The stream is not read while Kafka is stalled.
            ("tcp_user_timeout", "0"),
            // The session is idle in a transaction only while it exports a new slot's snapshot.
            ("idle_in_transaction_session_timeout", SNAPSHOT_HOLDER_TIMEOUT),
        ];
        let session = self.open_session(&settings).await?;
        let (session, liveness_monitor) = LivenessMonitor::attach_to_session(session, self)?;
        let mut connection = ReplicationConnection {
            session,
            liveness_monitor,
            has_pending_command: false,
            command_count: 0,
            min_command_duration: Duration::MAX,
        };
        connection.run_query("IDENTIFY_SYSTEM").await.map_err(|error| match error.sqlstate {
            Some(SYNTAX_ERROR) => build_pooler_error("the replication connection does not accept replication commands"),
            _ => error,
        })?;
        Ok(connection)
    }
}

impl ReplicationConnection {
    /// Returns the rows of all statements in `sql`, as text. Dropping the future cancels the command, and leaves the
    /// connection unusable.
    pub async fn run_query(&mut self, sql: &str) -> Result<Vec<Vec<Option<String>>>> {
        if std::mem::replace(&mut self.has_pending_command, true) {
            return Err(build_connection_lost_error("an earlier command was cancelled"));
        }
        let (mut cancel_guard, start_time) = (CancelOnDrop(Some(&self.session.canceller)), Instant::now());
        let rows = tokio::select! {
            rows = self.session.wire.run_query(sql) => rows,
            error = self.liveness_monitor.wait_until_unresponsive(|| {}) => return Err(error),
        };
        cancel_guard.0 = None;
        (self.has_pending_command, self.command_count) = (false, self.command_count + 1);
        self.min_command_duration = self.min_command_duration.min(start_time.elapsed());
        rows
    }

    /// Ends the export of a new slot's snapshot, as any command does. Call it once the snapshot is imported, or the
    /// server ends this session after `SNAPSHOT_HOLDER_TIMEOUT`.
    pub async fn release_snapshot(&mut self) -> Result<()> {
        self.run_query("IDENTIFY_SYSTEM").await.map(drop)
    }

    /// `run_query` uses it already. The reader of a stream must run it itself.
    pub fn get_liveness_monitor(&self) -> LivenessMonitor {
        self.liveness_monitor.clone()
    }

    pub fn get_backend_pid(&self) -> i32 {
        self.session.backend_pid
    }

    /// For a caller that must wait until the cancel request is sent, for example before the process exits.
    pub fn get_canceller(&self) -> QueryCanceller {
        self.session.canceller.clone()
    }

    /// Streams the transactions that commit at or after `start_lsn`, or after the slot's confirmed LSN if that is
    /// later. `include_messages` adds those of `pg_logical_emit_message`, and needs PostgreSQL 14.
    pub async fn start_replication(
        mut self,
        slot: &str,
        start_lsn: Lsn,
        publication: &str,
        include_messages: bool,
    ) -> Result<(FrameReader, StatusWriter)> {
        let round_trip = self.measure_round_trip().await?;
        // The option is a string that holds a list of identifiers, so the name is quoted twice.
        let (slot, publication_names) = (quote_ident(slot), quote_literal(&quote_ident(publication)));
        let messages_option = if include_messages { ", messages 'true'" } else { "" };
        self.run_query(&format!(
            "START_REPLICATION SLOT {slot} LOGICAL {start_lsn} (proto_version '1', publication_names {publication_names}{messages_option})"
        ))
        .await?;
        Ok(stream::split_stream(self.session.wire, self.session.socket, round_trip))
    }

    /// The earlier commands may have competed with other work on this thread. An inflated result disables the
    /// throttling of reads, which halves the throughput on a backlog.
    async fn measure_round_trip(&mut self) -> Result<Duration> {
        if self.command_count <= ROUND_TRIP_SAMPLE_COUNT || self.min_command_duration < LONG_ROUND_TRIP {
            for _ in 0..ROUND_TRIP_SAMPLE_COUNT {
                self.run_query("IDENTIFY_SYSTEM").await?;
            }
        }
        let round_trip = self.min_command_duration;
        let duration_ms = round_trip.as_secs_f64() * 1e3;
        tracing::debug!(event = "round_trip_measured", duration_ms, "measured the round-trip time to PostgreSQL");
        Ok(round_trip)
    }
}

struct CancelOnDrop<'a>(Option<&'a QueryCanceller>);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        if let (Some(canceller), Ok(runtime)) = (self.0.cloned(), Handle::try_current()) {
            runtime.spawn(async move { canceller.cancel_query().await });
        }
    }
}
