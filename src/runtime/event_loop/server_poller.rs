//! Polls the server for what the stream does not carry: the catalog, the running writers and the end of the WAL.
//!
//! Control requests pass through it, so that each reaches the sequencer with a poll that began after it was sent.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout};

use crate::client::catalog_reader::CatalogReader;
use crate::client::pipeline::Pipeline;
use crate::client::preflight;
use crate::client::publication::FilterVerifier;
use crate::client::rule_check::RuleChecker;
use crate::error::{Error, ErrorCode, ErrorKind, Result, log_error};
use crate::model::lsn::Lsn;
use crate::model::pipeline_state::PipelineState;
use crate::model::snapshot::Snapshot;
use crate::policy::{ResolvedCatalog, check_table_limit};
use crate::postgres::position::{build_position_sql, parse_position};
use crate::postgres::slot::ReplicationSlot;
use crate::postgres::wal::FlushWait;
use crate::postgres::{SqlConnection, wal};
use crate::registry::SchemaRegistry;
use crate::runtime::monitoring::ProcessStatus;
use crate::sequencer::PollResult;
use crate::state::ControlReader;

const MIN_POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(30);
/// The interval is this many times the duration of a poll, so a large catalog uses at most 2% of a server core.
const POLL_INTERVAL_FACTOR: u32 = 50;
const MIN_EARLY_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Pairs each table's OID with the transactions that have an xid and hold a write lock on that table.
const WRITERS_QUERY: &str = "
    WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE granted)
    SELECT DISTINCT table_lock.relation, xid_lock.transactionid::text::oid
    FROM locks table_lock JOIN locks xid_lock USING (virtualtransaction)
    WHERE table_lock.locktype = 'relation' AND table_lock.mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
      AND table_lock.database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND xid_lock.locktype = 'transactionid' AND xid_lock.mode = 'ExclusiveLock'";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PollKind {
    Catalog,
    /// The writers and the end of the WAL, for loads that wait for them.
    Progress,
}

/// The event loop's side of a [`ServerPoller`].
pub struct PollerHandle {
    poll_requests: mpsc::Sender<PollKind>,
    early_poll_request: Arc<Notify>,
    pub poll_results: mpsc::Receiver<PollResult>,
}

impl PollerHandle {
    /// Drops the request if the queue is full. The event loop repeats it.
    pub fn request_poll(&self, kind: PollKind) {
        _ = self.poll_requests.try_send(kind);
    }

    /// Moves the next periodic poll forward, as far as `POLL_INTERVAL_FACTOR` allows.
    pub fn request_early_catalog_poll(&self) {
        self.early_poll_request.notify_one();
    }

    /// If false, the next result is of a poll that has not begun: each reserves the channel's only slot first.
    pub fn has_outstanding_poll(&self) -> bool {
        self.poll_results.capacity() == 0
    }
}

pub struct ServerPoller {
    sql: SqlConnection,
    status: watch::Sender<ProcessStatus>,
    pipeline: Pipeline,
    filter_verifier: FilterVerifier,
    rule_checker: RuleChecker,
    catalog_reader: CatalogReader,
    control: ControlReader,
    poll_requests: mpsc::Receiver<PollKind>,
    early_poll_request: Arc<Notify>,
    poll_results: mpsc::Sender<PollResult>,
    next_poll_time: Instant,
    earliest_poll_time: Instant,
    /// The snapshot of the last catalog poll. While the current one equals it, the catalog is unchanged.
    catalog_snapshot: Option<Snapshot>,
    last_insert_lsn: Lsn,
    flush_wait: Option<FlushWait>,
}

impl ServerPoller {
    pub async fn new(
        pipeline: &Pipeline,
        sql: SqlConnection,
        control: ControlReader,
        state: &PipelineState,
        registry: &SchemaRegistry,
        status: watch::Sender<ProcessStatus>,
    ) -> Result<(Self, PollerHandle)> {
        let (request_sender, request_receiver) = mpsc::channel(2);
        let (result_sender, result_receiver) = mpsc::channel(1);
        let early_poll_request = Arc::new(Notify::new());
        let (publication, stored) = (pipeline.get_publication_name()?, &state.list_definitions());
        let has_pending_adoption = control.pending_requests.iter().any(|(_, request)| request.is_adoption());
        let poller = Self {
            catalog_reader: CatalogReader::new(&sql, publication, pipeline.config.clone(), state).await?,
            sql,
            status,
            pipeline: pipeline.clone(),
            filter_verifier: FilterVerifier::new(stored),
            rule_checker: RuleChecker::new(pipeline, registry, state, has_pending_adoption),
            control,
            poll_requests: request_receiver,
            early_poll_request: Arc::clone(&early_poll_request),
            poll_results: result_sender,
            next_poll_time: Instant::now(),
            earliest_poll_time: Instant::now(),
            catalog_snapshot: None,
            last_insert_lsn: Lsn(0),
            flush_wait: None,
        };
        Ok((poller, PollerHandle { poll_requests: request_sender, early_poll_request, poll_results: result_receiver }))
    }

    pub fn get_connection(&self) -> &SqlConnection {
        &self.sql
    }

    pub fn schedule_immediate_poll(&mut self) {
        self.next_poll_time = Instant::now();
    }

    /// A changed config needs a new session.
    pub async fn poll_until_config_changes(&mut self) -> Result<()> {
        while self.poll_when_due().await?.is_continue() {}
        Ok(())
    }

    pub async fn poll_server(&mut self, kind: PollKind) -> Result<PollResult> {
        match kind {
            PollKind::Catalog => self.poll_catalog().await,
            PollKind::Progress => self.poll_progress().await,
        }
    }

    async fn poll_when_due(&mut self) -> Result<ControlFlow<()>> {
        let kind = tokio::select! {
            biased;
            () = self.sql.wait_until_closed() => {
                return Err(Error::without_mend(ErrorCode::PostgresUnavailable, "lost the connection to PostgreSQL"));
            }
            () = sleep_until(self.next_poll_time) => PollKind::Catalog,
            result = self.control.receive_request() => result.map(|()| PollKind::Catalog)?,
            Some(kind) = self.poll_requests.recv() => kind,
            () = self.early_poll_request.notified() => {
                self.next_poll_time = self.next_poll_time.min(self.earliest_poll_time);
                return Ok(ControlFlow::Continue(()));
            }
        };
        // The checks continue while the event loop is busy. Otherwise this session could delay the server's shutdown,
        // or a commit that takes it for a synchronous standby.
        let permit = loop {
            match timeout(MIN_POLL_INTERVAL, self.poll_results.clone().reserve_owned()).await {
                Ok(Ok(permit)) => break permit,
                Ok(Err(_)) => return Err(Error::without_mend(ErrorCode::WorkerStopped, "the event loop has stopped")),
                Err(_) => self.check_server().await?,
            }
        };
        let mut requests = Vec::new();
        if kind == PollKind::Catalog {
            self.check_server().await?;
            requests = std::mem::take(&mut self.control.pending_requests);
        }
        if requests.iter().any(|(_, request)| request.get_pause_change().is_some()) {
            self.catalog_snapshot = None;
            self.catalog_reader.forget_catalog();
        }
        let mut poll = PollResult { requests, ..self.poll_server(kind).await? };
        if !poll.requests.is_empty() {
            // On a standby, `wait` also covers the commits that it has received and not yet replayed.
            poll.insert_lsn = poll.insert_lsn.max(poll.flush_lsn);
        }
        // `apply` changes the publication for a config that this process may not have read yet.
        if (poll.catalog.is_some() || !poll.requests.is_empty()) && self.pipeline.reload_config().await.is_some() {
            return Ok(ControlFlow::Break(()));
        }
        permit.send(poll);
        Ok(ControlFlow::Continue(()))
    }

    /// Updates the slot in the status. Fails if the server treats this session as a synchronous standby.
    async fn check_server(&self) -> Result<()> {
        let (standby_error, slot) = tokio::try_join!(
            preflight::check_synchronous_standby(&self.sql),
            ReplicationSlot::find_slot(&self.sql, &self.pipeline.slot_name)
        )?;
        if let Some(warning) = slot.as_ref().and_then(ReplicationSlot::find_standby_wait)
            && self.status.borrow().slot.as_ref().and_then(ReplicationSlot::find_standby_wait).is_none()
        {
            log_error!(warn, warning, event = "stream_waiting", "the stream is waiting for a disconnected standby");
        }
        self.status.send_modify(|status| status.slot = slot);
        standby_error.map_or(Ok(()), Err)
    }

    async fn poll_catalog(&mut self) -> Result<PollResult> {
        let start_time = Instant::now();
        let (mut catalog, mut snapshot) = (None, read_wal_position(&self.sql).await?.snapshot);
        if self.catalog_snapshot.as_ref() != Some(&snapshot) || self.catalog_reader.depends_on_settings() {
            // On a standby, the catalog is sure to reflect only what was replayed before it was read.
            let replay = snapshot.replay;
            (catalog, snapshot) = self.rule_checker.poll_catalog(&mut self.catalog_reader, &self.sql).await?;
            snapshot.replay = replay;
        }
        if let Some(catalog) = &mut catalog {
            self.check_catalog(catalog).await?;
        }
        self.catalog_snapshot = Some(snapshot.clone());
        let duration = if catalog.is_some() { Duration::ZERO } else { start_time.elapsed() };
        [self.earliest_poll_time, self.next_poll_time] =
            [MIN_EARLY_POLL_INTERVAL, MIN_POLL_INTERVAL].map(|min_interval| {
                Instant::now() + (duration * POLL_INTERVAL_FACTOR).clamp(min_interval, MAX_POLL_INTERVAL)
            });
        Ok(PollResult { catalog, catalog_snapshot: Some(snapshot), ..read_wal_position(&self.sql).await? })
    }

    async fn poll_progress(&mut self) -> Result<PollResult> {
        if self.sql.is_standby() {
            return read_wal_position(&self.sql).await;
        }
        let rows = self.sql.query_typed(WRITERS_QUERY, &[]).await?;
        let writers = Some(rows.iter().map(|row| (row.get(0), row.get(1))).collect());
        let mut position = read_wal_position(&self.sql).await?;
        // The stream cannot pass WAL that is not flushed, and an idle server may not flush it for a long time.
        if position.flush_lsn < std::mem::replace(&mut self.last_insert_lsn, position.insert_lsn) {
            wal::trigger_wal_flush(&self.sql).await?;
            (self.last_insert_lsn, position) = (Lsn(0), read_wal_position(&self.sql).await?);
        }
        self.flush_wait.take_if(|wait| wait.check_progress(position.flush_lsn));
        self.flush_wait.get_or_insert_with(|| FlushWait::new(position.insert_lsn));
        Ok(PollResult { writers, ..position })
    }

    /// An error of one table goes into its definition, where it blocks the pipeline unless that table is paused.
    async fn check_catalog(&mut self, catalog: &mut ResolvedCatalog) -> Result<()> {
        // The setup checks do not cover a config that was reloaded since.
        if let Some(error) = catalog.iter_unmatched_rules().find(|error| !catalog.has_failing_table(error)) {
            return Err(error.clone());
        }
        self.rule_checker.check_lost_rules(catalog).await?;
        check_table_limit(catalog, &self.pipeline.config)?;
        for table in catalog.tables.values_mut() {
            match self.filter_verifier.check_table(&self.sql, self.pipeline.get_publication_name()?, table).await {
                Err(error) if error.kind != ErrorKind::Transient => Arc::make_mut(table).error = Some(error),
                result => result?,
            }
        }
        self.rule_checker.accept_catalog(catalog);
        Ok(())
    }
}

/// The result has neither requests, a catalog nor writers.
pub async fn read_wal_position(sql: &SqlConnection) -> Result<PollResult> {
    let expressions = [&*build_position_sql(sql), wal::FLUSH_LSN_SQL, wal::CLOCK_SQL].join(", ");
    let row = sql.query_typed_one(&format!("SELECT {expressions}"), &[]).await?;
    let (snapshot, insert_lsn) = parse_position(sql, &row)?;
    Ok(PollResult {
        requests: Vec::new(),
        catalog: None,
        catalog_snapshot: None,
        writers: None,
        snapshot,
        insert_lsn,
        flush_lsn: wal::get_lsn(&row, 2),
        server_time: row.get(3),
    })
}
