//! An SQL connection: tokio-postgres on a session that `session` has started.
//!
//! Dropping it closes the socket, so that the server stops a COPY and releases the table's lock without delay.

use std::convert::Infallible;
use std::io;
use std::net::Shutdown;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use futures_util::FutureExt;
use socket2::Socket;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio_postgres::config::SslMode;
use tokio_postgres::{Client, Config, NoTls};

use super::copy_split::CopySplitter;
use super::session::WireSession;
use super::timeouts::{KEEPALIVE_INTERVAL, LOCK_HOLDER_TIMEOUT, SNAPSHOT_HOLDER_TIMEOUT};
use super::watchdog::get_or_start_watchdog;
use super::watchdog_handle::WatchdogHandle;
use super::{ConnectOptions, LivenessMonitor};
use crate::error::{Error, ErrorCode, Result, log_error};
use crate::model::quote::quote_ident;

/// AuthenticationOk and ReadyForQuery.
const LOGIN_RESPONSE: &[u8] = b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I";

pub struct SqlConnection {
    client: Arc<Client>,
    major_version: u32,
    is_standby: bool,
    socket: Socket,
    driver: AbortHandle,
    close_receiver: watch::Receiver<()>,
    options: ConnectOptions,
    watchdog: OnceLock<Arc<WatchdogHandle>>,
    /// The role that the session runs as, unless that is the login role.
    default_role: Option<String>,
}

impl ConnectOptions {
    pub async fn connect_sql(&self) -> Result<SqlConnection> {
        let settings = [
            // A query that waits for a lock makes the application's queries queue behind it.
            ("lock_timeout", "2s"),
            ("idle_in_transaction_session_timeout", LOCK_HOLDER_TIMEOUT),
            ("tcp_user_timeout", LOCK_HOLDER_TIMEOUT),
        ];
        let (session, liveness_monitor) =
            LivenessMonitor::attach_to_session(self.open_session(&settings).await?, self)?;
        let WireSession { wire, socket, version, is_standby, has_tcp_user_timeout, default_role, .. } = session;

        // tokio-postgres cannot take over a session, so it is given a synthetic login response, and its startup message
        // is discarded.
        let (reader, writer) = tokio::io::split(wire.stream);
        let reader = CopySplitter::new(LOGIN_RESPONSE.chain(io::Cursor::new(wire.buffer)).chain(reader));
        let stream = LoggedInStream { reader, writer, has_discarded_startup: false };
        let mut config = Config::new();
        let (client, connection) =
            config.user(self.get_user()).ssl_mode(SslMode::Disable).connect_raw(stream, NoTls).await?;

        let (alive_sender, alive) = watch::channel(());
        let client = Arc::new(client);
        let driver_client = Arc::clone(&client);
        let driver = tokio::spawn(async move {
            tokio::select! {
                result = connection => if let Err(error) = result {
                    log_error!(debug, Error::from(error), event = "sql_connection_closed", "an SQL connection ended");
                },
                never = send_keepalives(&driver_client) => match never {},
                error = liveness_monitor.wait_until_unresponsive(|| drop(driver_client.check_connection().now_or_never())) => {
                    log_error!(warn, error, event = "sql_connection_unresponsive", "closing an unresponsive SQL connection");
                    // The backend may hold a table lock.
                    tokio::spawn(async move { liveness_monitor.backend.terminate_process().await });
                }
            }
            drop(alive_sender);
        });
        let (driver, options) = (driver.abort_handle(), self.clone());
        let sql = SqlConnection {
            client,
            major_version: version,
            is_standby,
            socket,
            driver,
            close_receiver: alive,
            options,
            watchdog: OnceLock::new(),
            default_role,
        };
        sql.assume_default_role().await?;
        if !has_tcp_user_timeout {
            sql.enable_watchdog().await?;
        }
        Ok(sql)
    }

    /// For statements that write. It ignores a `target_session_attrs` that selects a standby.
    pub async fn connect_to_primary(&self) -> Result<SqlConnection> {
        self.to_primary().connect_sql().await.map_err(|error| match error.code {
            ErrorCode::PostgresNotPrimary => error
                .with_mend("this command writes, so list the primary too, as in postgres://primary,standby/database"),
            _ => error,
        })
    }
}

/// Each is a Sync message, which restarts `idle_in_transaction_session_timeout` and runs no statement.
async fn send_keepalives(client: &Client) -> Infallible {
    loop {
        tokio::time::sleep(KEEPALIVE_INTERVAL).await;
        let _reported_by_connection = client.check_connection().await;
    }
}

impl SqlConnection {
    pub fn get_major_version(&self) -> u32 {
        self.major_version
    }

    /// Whether the server was in recovery when this connection was opened.
    pub fn is_standby(&self) -> bool {
        self.is_standby
    }

    /// Opens another connection, to the primary among the servers that this one was selected from.
    pub async fn connect_to_primary(&self) -> Result<Self> {
        self.options.connect_to_primary().await
    }

    /// Begins a REPEATABLE READ transaction that must lock no user table. It has longer timeouts, so that it survives a
    /// computation that delays the keepalives.
    pub async fn begin_snapshot(&self) -> Result<()> {
        let statements = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
             SET LOCAL idle_in_transaction_session_timeout = '{SNAPSHOT_HOLDER_TIMEOUT}';
             SET LOCAL tcp_user_timeout = '{SNAPSHOT_HOLDER_TIMEOUT}'"
        );
        Ok(self.batch_execute(&statements).await?)
    }

    /// Has the server terminate this session in mid-statement if the process stops responding. Call it before a
    /// statement that holds a lock or a snapshot for long. The watchdog takes two connections.
    pub async fn enable_watchdog(&self) -> Result<()> {
        let watchdog = get_or_start_watchdog(&self.options).await;
        Ok(self.batch_execute(&self.watchdog.get_or_init(|| watchdog).build_registration_query()).await?)
    }

    /// For statements that manage a slot or terminate a backend, which a default role may not do.
    pub async fn run_as_login_role<T, E: From<tokio_postgres::Error>>(
        &self,
        statements: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        if self.default_role.is_some() {
            self.batch_execute("SET ROLE NONE").await?;
        }
        let result = statements.await;
        let restored = self.assume_default_role().await;
        result.and_then(|value| Ok(restored.map(|()| value)?))
    }

    async fn assume_default_role(&self) -> Result<(), tokio_postgres::Error> {
        match &self.default_role {
            Some(role) => self.batch_execute(&format!("SET ROLE {}", quote_ident(role))).await,
            None => Ok(()),
        }
    }

    /// Resolves when the connection has ended.
    pub async fn wait_until_closed(&self) {
        let _sender_dropped = self.close_receiver.clone().changed().await;
    }
}

impl Deref for SqlConnection {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for SqlConnection {
    fn drop(&mut self) {
        self.driver.abort();
        let _already_closed = self.socket.shutdown(Shutdown::Both);
    }
}

/// Discards the first write, which is tokio-postgres's startup message.
struct LoggedInStream<R, W> {
    reader: R,
    writer: W,
    has_discarded_startup: bool,
}

impl<R: AsyncRead + Unpin, W: Unpin> AsyncRead for LoggedInStream<R, W> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut tokio::io::ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(cx, buffer)
    }
}

impl<R: Unpin, W: AsyncWrite + Unpin> AsyncWrite for LoggedInStream<R, W> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if std::mem::replace(&mut self.has_discarded_startup, true) {
            Pin::new(&mut self.writer).poll_write(cx, bytes)
        } else {
            Poll::Ready(Ok(bytes.len()))
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(cx)
    }
}
