//! Executes the sequencer's table reads: load chunks, rereads and snapshot exports.
//!
//! Its connections exist only while there is something to read, and the chunks in memory stay within a limit in bytes.

mod failed_loads;
mod failures;
mod queue;
mod row_conditions;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::client::pipeline::Pipeline;
use crate::error::{Error, Result};
use crate::model::definition::TableDefinition;
use crate::model::lsn::Lsn;
use crate::model::row::TableName;
use crate::model::table_read::{Chunk, ChunkMethod, ChunkRequest, ChunkResult, ExportedSnapshot, RereadRequest};
use crate::postgres::table_reader::{RowLimit, SnapshotExporter, TableReader};
use crate::postgres::{ConnectOptions, wal};
use crate::runtime::monitoring::{ProcessStatus, report_read_failure};
use crate::sequencer::{Sequencer, StepError};
pub use failed_loads::FailedKeylessLoads;
pub use failures::{ReadFailures, is_server_fault};
use failures::{can_repeat_read, is_lock_timeout};
use queue::ReadQueue;
use row_conditions::{ReadCondition, ReadConditions};

const IDLE_CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
/// Most lookups end sooner, and so open no connection.
const LOCK_PROBE_DELAY: Duration = Duration::from_millis(200);
const INITIAL_REREAD_ROW_COUNT: usize = 64;
const MAX_REREAD_ROW_COUNT: usize = 4000;
/// The row count of a reread is adjusted so that its result has about this size.
const TARGET_REREAD_BYTES: usize = 2 << 20;

struct FinishedRead {
    request: ChunkRequest,
    condition: Option<Arc<ReadCondition>>,
    start_time: Instant,
    /// `None` if the chunk was too large. Only a successful read leaves a reusable reader.
    result: Result<Option<(Chunk, TableReader)>>,
}

pub struct ReadExecutor {
    connect_options: ConnectOptions,
    publication: String,
    row_limit: RowLimit,
    queue: ReadQueue,
    conditions: ReadConditions,
    worker_count: usize,
    max_rows_per_second: Option<u64>,
    running_reads: JoinSet<FinishedRead>,
    idle_readers: Vec<TableReader>,
    exporter: Option<SnapshotExporter>,
    /// The end of the WAL when the latest snapshot was exported.
    export_lsn: Lsn,
    last_read_time: Instant,
    next_read_time: Instant,
    is_throttled: bool,
    reread_row_count: usize,
    load_failures: ReadFailures,
    reread_failures: ReadFailures,
    status: watch::Sender<ProcessStatus>,
    comparison_failure: Option<Error>,
    reported_failure: Option<Error>,
}

impl ReadExecutor {
    pub fn new(pipeline: &Pipeline, status: watch::Sender<ProcessStatus>) -> Result<Self> {
        let row_limit = pipeline.build_row_limit()?;
        Ok(Self {
            queue: ReadQueue::new(&row_limit, 2 * pipeline.config.load.workers),
            row_limit,
            conditions: ReadConditions::default(),
            connect_options: pipeline.connect_options.clone(),
            publication: pipeline.get_publication_name()?.into(),
            worker_count: pipeline.config.load.workers,
            max_rows_per_second: pipeline.config.load.max_rows_per_second,
            running_reads: JoinSet::new(),
            idle_readers: Vec::new(),
            exporter: None,
            export_lsn: Lsn::default(),
            last_read_time: Instant::now(),
            next_read_time: Instant::now(),
            is_throttled: false,
            reread_row_count: INITIAL_REREAD_ROW_COUNT,
            load_failures: ReadFailures::default(),
            reread_failures: ReadFailures::default(),
            status,
            comparison_failure: None,
            reported_failure: None,
        })
    }

    pub fn start_reads(&mut self, sequencer: &mut Sequencer) {
        self.conditions.cancel_failed_resyncs(sequencer);
        self.is_throttled = self.next_read_time > Instant::now();
        if !sequencer.needs_exported_snapshot() {
            self.exporter = None;
        }
        // The event loop calls this only when the stream needs no reread.
        self.reread_failures.clear_failures();
        let is_busy = sequencer.has_load_or_sweep();
        if !is_busy {
            self.load_failures.clear_failures();
            if !self.idle_readers.is_empty() && self.last_read_time.elapsed() > IDLE_CONNECTION_TIMEOUT {
                self.idle_readers.clear();
            }
        }
        self.report_failure();
        while is_busy
            && !self.is_throttled
            && self.running_reads.len() < self.worker_count
            && let Some(request) = self.queue.pop_request(sequencer)
        {
            let condition = self.conditions.find_condition(sequencer, &request);
            let read = self.read_chunk(request, condition);
            self.running_reads.spawn(read);
        }
    }

    /// When `load.max_rows_per_second` allows the next read, if it is delaying one.
    pub fn get_deadline(&self) -> Option<Instant> {
        self.is_throttled.then_some(self.next_read_time)
    }

    /// Returns the request id and the result of the next finished read, or `None` if none is running. Cancel-safe.
    pub async fn receive_chunk(&mut self, failed_loads: &mut FailedKeylessLoads) -> Option<Result<(u64, ChunkResult)>> {
        let FinishedRead { request, condition, start_time, result } =
            self.running_reads.join_next().await?.expect("a chunk read does not panic");
        let result = match result {
            Ok(Some((chunk, reader))) => {
                if let Some(rate) = self.max_rows_per_second {
                    let delay = Duration::from_secs_f64(chunk.row_count as f64 / rate as f64);
                    self.next_read_time = self.next_read_time.max(Instant::now()) + delay;
                }
                self.release_reader(reader);
                self.queue.record_chunk_size(&request, chunk.text.len());
                self.load_failures.record_success(&request.definition);
                failed_loads.record_chunk(&request);
                Ok(ChunkResult::Rows(chunk))
            }
            Ok(None) => Ok(ChunkResult::TooLarge),
            Err(error) => {
                let result = if can_repeat_read(&error) { ChunkResult::Postponed } else { ChunkResult::Outdated };
                match (self.load_failures.record_failure(&request.definition, start_time, error), condition) {
                    (Err(error), Some(condition)) => {
                        self.conditions.record_failure(condition, &error);
                        Ok(ChunkResult::Postponed)
                    }
                    (outcome, _) => {
                        outcome.map(|()| result).inspect_err(|_| failed_loads.record_read_failure(&request))
                    }
                }
            }
        };
        Some(result.map(|chunk| (request.id, chunk)))
    }

    /// Supplies the first rows of `request`, or skips them if the table is locked. Returns false if the read failed,
    /// and must follow another catalog poll.
    pub async fn reread_rows(&mut self, request: RereadRequest, sequencer: &mut Sequencer) -> Result<bool> {
        loop {
            let row_count = self.reread_row_count.min(request.keys.len());
            let (reader, start_time) = (self.acquire_reader(), Instant::now());
            let read = async {
                let mut reader = reader.await?;
                Ok::<_, Error>(reader.reread_rows(&request, row_count).await?.map(|rows| (rows, reader)))
            };
            match read.await {
                Ok(Some(((rows, snapshot, end_lsn), reader))) => {
                    let byte_count: usize = rows.iter().flatten().flatten().flatten().map(Vec::len).sum();
                    let max_row_count = MAX_REREAD_ROW_COUNT.min(4 * self.reread_row_count);
                    self.reread_row_count =
                        (row_count * TARGET_REREAD_BYTES / byte_count.max(1)).clamp(1, max_row_count);
                    self.release_reader(reader);
                    self.reread_failures.clear_failures();
                    sequencer.supply_rereads(request, rows, &snapshot, end_lsn);
                    return Ok(true);
                }
                Ok(None) => self.reread_row_count = row_count.div_ceil(8),
                Err(error) if is_lock_timeout(&error) => {
                    let table = &request.definition.name;
                    tracing::info!(event = "rereads_skipped", %table, "rows of a locked table are sent without a reread");
                    sequencer.skip_rereads(request.definition);
                    return Ok(true);
                }
                // The rows before the one that fails must still be sent.
                Err(error) if row_count > 1 && is_server_fault(&error) => self.reread_row_count = row_count.div_ceil(8),
                Err(error) => {
                    let error = add_table_context(error, "reading unchanged values from", &request.definition.name);
                    self.reread_failures.record_failure(&request.definition, start_time, error)?;
                    self.report_failure();
                    return Ok(false);
                }
            }
        }
    }

    /// Also returns on any error other than a lock timeout, which the next read then reports.
    pub async fn wait_until_unlocked(&mut self, table: &TableName) {
        tokio::time::sleep(LOCK_PROBE_DELAY).await;
        let Ok(reader) = self.acquire_reader().await else { return };
        while reader.probe_table_lock(table).await.is_err_and(|error| is_lock_timeout(&error)) {}
    }

    /// Supplies a snapshot that sees `required_xids` for the load of `definition`, or else postpones that load.
    pub async fn export_snapshot(
        &mut self,
        definition: &Arc<TableDefinition>,
        required_xids: &[u32],
        failed_loads: &mut FailedKeylessLoads,
        sequencer: &mut Sequencer,
    ) -> Result<(), StepError> {
        let start_time = Instant::now();
        if let Some(request) = failed_loads.find_trial_request(definition) {
            match self.read_chunk(request, None).await.result {
                Ok(Some((chunk, reader))) => {
                    self.release_reader(reader);
                    sequencer.check_chunk(definition, &chunk)?;
                }
                Ok(None) => {}
                Err(error) => {
                    sequencer.postpone_load(&definition.name);
                    return Ok(self.load_failures.record_failure(definition, start_time, error)?);
                }
            }
        }
        failed_loads.clear_failure(definition);
        match self.try_export_snapshot(definition, required_xids).await {
            Ok(Some((exported, empty_leaf_oids))) => sequencer.supply_exported_snapshot(exported, &empty_leaf_oids),
            Ok(None) => sequencer.postpone_load(&definition.name),
            Err(error) => {
                sequencer.postpone_load(&definition.name);
                let error = add_table_context(error, "loading", &definition.name);
                self.load_failures.record_failure(definition, start_time, error)?;
            }
        }
        Ok(())
    }

    /// Also returns the table's empty partitions, if it has no key.
    async fn try_export_snapshot(
        &mut self,
        definition: &TableDefinition,
        required_xids: &[u32],
    ) -> Result<Option<(ExportedSnapshot, Vec<u32>)>> {
        let mut exporter = match self.exporter.take() {
            Some(exporter) => exporter,
            None => SnapshotExporter::open_connection(&self.connect_options).await?,
        };
        let Some(exported) = exporter.try_export_snapshot(required_xids).await? else { return Ok(None) };
        let mut empty_leaf_oids = Vec::new();
        if definition.is_partitioned && definition.key.is_empty() {
            empty_leaf_oids = exporter.list_empty_leaves(&definition.leaves).await?;
        }
        (self.exporter, self.export_lsn) = (Some(exporter), exported.insert_lsn);
        Ok(Some((exported, empty_leaf_oids)))
    }

    fn read_chunk(
        &mut self,
        request: ChunkRequest,
        condition: Option<Arc<ReadCondition>>,
    ) -> impl Future<Output = FinishedRead> + use<> {
        let (reader, start_time, export_lsn) = (self.acquire_reader(), Instant::now(), self.export_lsn);
        async move {
            let read = async {
                let mut reader = reader.await?;
                // A keyless chunk does not wait for the stream, which would show that its rows are durable.
                if request.definition.key.is_empty() {
                    wal::wait_for_flush(reader.get_connection(), export_lsn).await?;
                }
                let expression = match &condition {
                    Some(condition) => Some(condition.get_checked_expression(reader.get_connection()).await?),
                    None => None,
                };
                let chunk = match &request.method {
                    ChunkMethod::VisibleVersions => reader.read_matching_rows(&request, expression).await?,
                    ChunkMethod::CurrentVersions(filter) => reader.read_current_versions(&request, *filter).await?,
                    ChunkMethod::ByKey(reread) => reader.read_rows_by_key(reread).await?,
                };
                Ok(chunk.map(|chunk| (chunk, reader)))
            };
            let result = read.await.map_err(|error| add_table_context(error, "loading", &request.definition.name));
            FinishedRead { request, condition, start_time, result }
        }
    }

    fn acquire_reader(&mut self) -> impl Future<Output = Result<TableReader>> + use<> {
        let (idle_reader, connect_options) = (self.idle_readers.pop(), self.connect_options.clone());
        let (publication, row_limit) = (self.publication.clone(), self.row_limit.clone());
        async move {
            match idle_reader {
                Some(reader) => Ok(reader),
                None => TableReader::open_connection(&connect_options, &publication, row_limit).await,
            }
        }
    }

    fn release_reader(&mut self, reader: TableReader) {
        self.idle_readers.push(reader);
        self.last_read_time = Instant::now();
    }

    /// Reported unless one of this executor's own reads is failing.
    pub fn set_comparison_failure(&mut self, failure: Option<&Error>) {
        self.comparison_failure = failure.cloned();
        self.report_failure();
    }

    fn report_failure(&mut self) {
        let failure = self.reread_failures.get_reported_error().or(self.load_failures.get_reported_error());
        let failure = failure.or(self.comparison_failure.as_ref());
        if failure != self.reported_failure.as_ref() {
            self.reported_failure = failure.cloned();
            report_read_failure(&self.status, failure.cloned());
        }
    }
}

fn add_table_context(error: Error, operation: &str, table: &TableName) -> Error {
    error.with_context(format_args!("{operation} {table}")).with_table(table)
}
