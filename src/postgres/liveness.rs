//! Distinguishes a dead connection from one whose backend is busy.
//!
//! A proxy or firewall can drop all traffic and still acknowledge TCP segments. A timeout cannot detect that, because a
//! busy backend sends nothing either. So a second connection reads the backend's state: one that has exited, or that
//! waits for the client while the client waits for it, will never respond.

use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::Socket;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::time::{sleep, timeout};

use super::ConnectOptions;
use super::connection_error::build_connection_lost_error;
use super::session::WireSession;
use super::wire::{TextRows, WireStream};
use crate::error::{Error, Result};
use crate::model::quote::quote_literal;

const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(500);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(5);
pub const TOO_MANY_CONNECTIONS: [u8; 5] = *b"53300";

/// One server process. Its start time distinguishes it from a later one with the same pid.
#[derive(Clone)]
pub struct Backend {
    options: ConnectOptions,
    /// Selects its row of `pg_stat_activity`.
    condition: String,
}

#[derive(Clone)]
pub struct LivenessMonitor {
    pub backend: Backend,
    has_received: Arc<AtomicBool>,
    socket: Arc<Socket>,
    probe_interval: Duration,
}

impl Backend {
    /// Releases its locks and its slot. A role needs no privilege to terminate its own backends.
    pub async fn terminate_process(&self) -> Result<()> {
        self.query_activity("pg_terminate_backend(pid)").await.map(drop)
    }

    async fn is_possibly_busy(&self) -> bool {
        match self.query_activity("coalesce(wait_event_type, '') NOT IN ('Client', 'Activity')").await {
            Ok(rows) => rows.concat() == [Some("t".into())],
            Err(error) => error.sqlstate == Some(TOO_MANY_CONNECTIONS),
        }
    }

    async fn query_activity(&self, expression: &str) -> Result<TextRows> {
        let mut session = self.options.open_session(&[]).await?;
        let query = format!("SELECT {expression} FROM pg_stat_activity WHERE {}", self.condition);
        timeout(self.options.connect_timeout, session.wire.run_query(&query))
            .await
            .map_err(|_| build_unresponsive_error())?
    }
}

impl LivenessMonitor {
    /// Wraps the stream of `session`, so that the monitor observes each read.
    pub(super) fn attach_to_session(session: WireSession, options: &ConnectOptions) -> Result<(WireSession, Self)> {
        let [Some(backend_start), Some(wal_sender_timeout)] = &session.backend_row[..] else {
            return Err(build_connection_lost_error("pg_stat_activity has no row for this backend"));
        };
        let condition = format!("pid = {} AND backend_start = {}", session.backend_pid, quote_literal(backend_start));
        // Three missed probes take half of `wal_sender_timeout`, so the client detects the failure before the server
        // does.
        let probe_interval =
            wal_sender_timeout.parse().ok().and_then(|seconds: f64| Duration::try_from_secs_f64(seconds / 6.0).ok());
        let monitor = Self {
            backend: Backend { options: options.clone(), condition },
            has_received: Arc::default(),
            socket: Arc::new(session.socket.try_clone().map_err(build_connection_lost_error)?),
            probe_interval: probe_interval
                .filter(|probe_interval| !probe_interval.is_zero())
                .unwrap_or(MAX_PROBE_INTERVAL)
                .clamp(MIN_PROBE_INTERVAL, MAX_PROBE_INTERVAL),
        };
        let (reader, writer) = tokio::io::split(session.wire.stream);
        let stream = Box::new(tokio::io::join(
            MonitoredReader { reader, has_received: Arc::clone(&monitor.has_received) },
            writer,
        ));
        Ok((WireSession { wire: WireStream { stream, ..session.wire }, ..session }, monitor))
    }

    /// Resolves once the connection is dead. `request_response` must ensure that a response from the server is pending.
    pub async fn wait_until_unresponsive(&self, request_response: impl Fn()) -> Error {
        let mut missed_probe_count = 0;
        while missed_probe_count < 3 {
            sleep(self.probe_interval).await;
            if self.take_received_flag() {
                missed_probe_count = 0;
            } else if missed_probe_count == 0 {
                request_response();
                missed_probe_count = 1;
            } else {
                // One probe is not conclusive: the backend may have just finished, with its response in flight.
                missed_probe_count = if self.backend.is_possibly_busy().await { 1 } else { missed_probe_count + 1 };
            }
            if missed_probe_count == 3 && self.take_received_flag() {
                missed_probe_count = 0;
            }
        }
        build_unresponsive_error()
    }

    /// Unread bytes in the socket count as received, so a blocked reader is not mistaken for a dead connection.
    fn take_received_flag(&self) -> bool {
        self.has_received.swap(false, Relaxed) || self.socket.peek(&mut [MaybeUninit::uninit()]).is_ok()
    }
}

fn build_unresponsive_error() -> Error {
    build_connection_lost_error("the server stopped responding")
        .with_mend("if this repeats, check the proxies and firewalls between pgsluice and the server")
}

struct MonitoredReader<R> {
    reader: R,
    has_received: Arc<AtomicBool>,
}

impl<R: AsyncRead + Unpin> AsyncRead for MonitoredReader<R> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let result = Pin::new(&mut self.reader).poll_read(cx, buffer);
        if result.is_ready() {
            self.has_received.store(true, Relaxed);
        }
        result
    }
}
