//! Starts a session on one server, for SQL and for replication alike.
//!
//! `SESSION_SETTINGS` are sent as startup parameters, which override those of the server, the database, the role and
//! the user's `options`. They are also appended to `options`, as Neon's proxy forwards no other setting. A session is
//! returned only if it has them. It runs as the login role, whatever the default role is, because only the login role
//! may inspect and terminate its backends and manage slots.

use std::io;

use postgres_protocol::message::frontend;
use socket2::Socket;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::codec::byte_reader::{ByteReader, build_malformed_error};
use super::codec::server_error::{ServerError, build_pooler_error};
use super::tls::SslMode;
use super::transport::{ServerAddress, ServerHost, Transport, build_unreachable_error};
use super::wire::WireStream;
use super::{ConnectOptions, auth};
use crate::error::{Result, log_error};

const SESSION_SETTINGS: &[(&str, &str)] = &[
    // How values and names are written and read.
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO, MDY"),
    ("TimeZone", "UTC"),
    ("IntervalStyle", "iso_8601"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("xmlbinary", "base64"),
    ("xmloption", "content"),
    ("array_nulls", "on"),
    ("search_path", "pg_catalog"),
    ("quote_all_identifiers", "off"),
    ("standard_conforming_strings", "on"),
    ("transform_null_equals", "off"),
    ("gin_fuzzy_search_limit", "0"),
    // A policy that would hide rows becomes an error, and the warning about a missing publication is sent.
    ("row_security", "off"),
    ("client_min_messages", "warning"),
    // A read uses one core, and has no time limit.
    ("jit", "off"),
    ("max_parallel_workers_per_gather", "0"),
    ("statement_timeout", "0"),
    ("default_transaction_isolation", "read committed"),
    ("default_transaction_read_only", "off"),
    ("exit_on_error", "off"),
    // Without these plan types, each chunk, reread or catalog query would scan a whole table.
    ("enable_tidscan", "on"),
    ("enable_indexscan", "on"),
    ("enable_nestloop", "on"),
    ("enable_hashjoin", "on"),
    ("enable_partition_pruning", "on"),
    // If the client's host fails, the server releases the leader's lock after one minute, not the default two hours.
    ("tcp_keepalives_idle", "20"),
    ("tcp_keepalives_interval", "10"),
    ("tcp_keepalives_count", "4"),
];

/// An older server would reject these at startup, so they are set once its major version is known.
const VERSIONED_TIMEOUTS: &[(u32, &str)] = &[(14, "idle_session_timeout"), (17, "transaction_timeout")];

/// The backend's pid, whether the server is a standby, and whether the backend has `SESSION_SETTINGS`.
const SESSION_QUERY: &str = "SELECT pg_catalog.pg_backend_pid(), pg_catalog.pg_is_in_recovery(),
    pg_catalog.current_setting('row_security') = 'off' AND pg_catalog.current_setting('IntervalStyle') = 'iso_8601'";

/// Whether the server supports `tcp_user_timeout` on this socket, and the default role (`ALTER ROLE ... SET role`) if
/// it has privileges that the login role does not inherit.
const CAPABILITIES_QUERY: &str = "SELECT pg_catalog.current_setting('tcp_user_timeout') <> '0', (
    SELECT assumed.rolname FROM pg_catalog.pg_roles login, pg_catalog.pg_roles assumed
    WHERE login.rolname = session_user AND assumed.rolname = current_user AND NOT login.rolsuper
      AND (assumed.rolsuper OR assumed.rolbypassrls > login.rolbypassrls
           OR NOT pg_catalog.pg_has_role(login.oid, assumed.oid, 'USAGE')))";

/// The backend's start time, and `wal_sender_timeout` in seconds. Only the login role may see the former.
const BACKEND_QUERY: &str = "
    SELECT backend_start, extract(epoch FROM pg_catalog.current_setting('wal_sender_timeout')::interval)
    FROM pg_catalog.pg_stat_get_activity(pg_catalog.pg_backend_pid())";

pub(super) struct WireSession {
    pub wire: WireStream,
    pub socket: Socket,
    pub version: u32,
    /// As of the start of the session.
    pub is_standby: bool,
    pub backend_pid: i32,
    /// The result of `BACKEND_QUERY`.
    pub backend_row: Vec<Option<String>>,
    pub canceller: QueryCanceller,
    pub has_tcp_user_timeout: bool,
    /// Set if the login role does not have all of this role's privileges.
    pub default_role: Option<String>,
}

/// Cancels the current query of one session.
#[derive(Clone)]
pub struct QueryCanceller {
    server: Box<ServerConnector>,
    cancel_key: (i32, i32),
}

/// Connects to one address of one host.
#[derive(Clone)]
struct ServerConnector {
    options: ConnectOptions,
    host: ServerHost,
    address: ServerAddress,
    uses_tls: bool,
}

impl WireSession {
    pub async fn connect_to_address(
        options: &ConnectOptions,
        host: &ServerHost,
        address: ServerAddress,
        settings: &[(&str, &str)],
    ) -> Result<Self> {
        options.prefetch_token(host).await?;
        let uses_tls = options.tls.mode >= SslMode::Prefer && matches!(address, ServerAddress::Tcp(_));
        let connector = ServerConnector { options: options.clone(), host: host.clone(), address, uses_tls };
        let result = timeout(options.connect_timeout, connector.open_session(settings)).await;
        result.map_err(|_| build_unreachable_error(io::ErrorKind::TimedOut.into()))?
    }

    async fn finish_setup(mut self) -> Result<Self> {
        let timeouts = VERSIONED_TIMEOUTS.iter().filter(|(min_version, _)| self.version >= *min_version);
        let mut sql: String = timeouts.map(|(_, name)| format!("SET {name} = 0; ")).collect();
        sql.push_str(&format!("{SESSION_QUERY}; {CAPABILITIES_QUERY}; SET ROLE NONE; {BACKEND_QUERY}"));
        let session_row = self.wire.run_query(&sql).await?.concat();
        let [
            Some(pid),
            Some(in_recovery),
            Some(has_settings),
            Some(has_tcp_user_timeout),
            default_role,
            backend_row @ ..,
        ] = &session_row[..]
        else {
            return Err(build_malformed_error("result for the session query"));
        };
        (self.has_tcp_user_timeout, self.default_role) = (has_tcp_user_timeout == "t", default_role.clone());
        self.backend_pid = pid.parse().map_err(|_| build_malformed_error("backend process id"))?;
        // A proxy may issue its own cancel keys and still forward whole sessions, so a different pid alone proves
        // nothing.
        if self.backend_pid != self.canceller.cancel_key.0
            && self.wire.run_query(SESSION_QUERY).await?.concat().first() != session_row.first()
        {
            return Err(build_pooler_error("one session's queries run in several backends"));
        }
        if has_settings != "t" {
            return Err(build_pooler_error("the startup parameters did not reach the server"));
        }
        (self.is_standby, self.backend_row) = (in_recovery == "t", backend_row.to_vec());
        Ok(self)
    }
}

impl ServerConnector {
    /// With `sslmode` prefer or allow, retries with TLS toggled, because pg_hba.conf may admit only one of the two.
    async fn open_session(mut self, settings: &[(&str, &str)]) -> Result<WireSession> {
        let prefers_tls = self.uses_tls;
        let transport = Transport::open_socket(&self.address, &self.options.tcp_options).await?;
        let first_error = match self.start_session(transport, settings).await {
            Ok(session) => return session.finish_setup().await,
            Err(error) => error,
        };
        let allows_fallback = matches!(self.options.tls.mode, SslMode::Allow | SslMode::Prefer);
        if !allows_fallback || self.uses_tls != prefers_tls || matches!(self.address, ServerAddress::Unix(_)) {
            return Err(first_error);
        }
        self.uses_tls = !prefers_tls;
        let transport = Transport::open_socket(&self.address, &self.options.tcp_options).await?;
        match self.start_session(transport, settings).await {
            Ok(session) => session.finish_setup().await,
            // Report the error of the TLS attempt, which the error of the plaintext attempt does not explain.
            Err(second_error) => Err(if prefers_tls { first_error } else { second_error }),
        }
    }

    async fn negotiate_tls(&mut self, mut transport: Transport) -> Result<Transport> {
        if self.uses_tls {
            transport = transport.start_tls(&self.options.tls, &self.host.name).await?;
            self.uses_tls = transport.is_encrypted;
        }
        Ok(transport)
    }

    async fn start_session(&mut self, transport: Transport, settings: &[(&str, &str)]) -> Result<WireSession> {
        let Transport { stream, socket, channel_binding, .. } = self.negotiate_tls(transport).await?;
        let (mut wire, options) = (WireStream::new(stream), &self.options);
        let option_text = append_settings(&options.options, SESSION_SETTINGS.iter().chain(settings));
        let login_parameters = [
            ("user", options.get_user()),
            ("database", options.get_database()),
            ("application_name", &options.application_name),
            ("options", &option_text),
        ];
        let parameters: Vec<_> = login_parameters.iter().chain(SESSION_SETTINGS).chain(settings).copied().collect();
        wire.send_message(|message| frontend::startup_message(parameters, message)).await?;
        auth::authenticate_session(&mut wire, options, &self.host, self.uses_tls, channel_binding).await?;

        let (mut cancel_key, mut version) = (None, None);
        loop {
            let (tag, body) = wire.receive_message().await?;
            let mut reader = ByteReader(&body);
            match tag {
                b'K' => cancel_key = reader.read_i32().zip(reader.read_i32()),
                b'S' if reader.read_str() == Some("server_version") => {
                    version = reader.read_str().and_then(parse_major_version)
                }
                b'E' => return Err(ServerError::from_body(&body).to_login_error()),
                b'Z' => break,
                _ => {}
            }
        }
        let (cancel_key, version) = cancel_key.zip(version).ok_or_else(|| build_malformed_error("startup response"))?;
        let canceller = QueryCanceller { server: Box::new(self.clone()), cancel_key };
        Ok(WireSession {
            wire,
            socket,
            version,
            is_standby: false,
            backend_pid: cancel_key.0,
            backend_row: Vec::new(),
            canceller,
            has_tcp_user_timeout: false,
            default_role: None,
        })
    }
}

/// A later `-c` overrides an earlier one. `replication` is a startup parameter only.
fn append_settings<'a>(options: &str, settings: impl Iterator<Item = &'a (&'a str, &'a str)>) -> String {
    let settings = settings.filter(|(name, _)| *name != "replication");
    settings.fold(options.to_owned(), |text, (name, value)| format!("{text} -c {name}={}", value.replace(' ', r"\ ")))
}

/// Parses, for example, `18.1 (Debian 18.1-1)` or `19beta2`.
fn parse_major_version(text: &str) -> Option<u32> {
    text.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()
}

impl QueryCanceller {
    /// Returns once the server has processed the request, or is unreachable. The protocol does not report the result.
    pub async fn cancel_query(&self) {
        if let Ok(Err(error)) = timeout(self.server.options.connect_timeout, self.send_cancel_request()).await {
            log_error!(debug, error, event = "query_cancel_failed", "cannot send a cancel request");
        }
    }

    async fn send_cancel_request(&self) -> Result<()> {
        let transport = Transport::open_socket(&self.server.address, &self.server.options.tcp_options).await?;
        let mut wire = WireStream::new(self.server.clone().negotiate_tls(transport).await?.stream);
        wire.send_message(|message| {
            frontend::cancel_request(self.cancel_key.0, self.cancel_key.1, message);
            Ok(())
        })
        .await?;
        let _closed = wire.stream.read_u8().await;
        Ok(())
    }
}
