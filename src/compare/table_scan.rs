//! Reads a table as a load does: in short, validated chunks, on up to `load.workers` connections, and within
//! `load.max_rows_per_second`. The reads run on the async runtime, and the rows are visited on the calling thread.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::host::{ComparisonHost, LARGE_ENTRY_COUNT};
use super::progress::{ComparisonProgress, build_cancelled_error};
use super::scan_cursor::{ScanCursor, UnreadRange};
use crate::config::LoadConfig;
use crate::error::{Error, ErrorCode, ErrorKind, Result};
use crate::model::comparison::RowLocation;
use crate::model::definition::{LeafTable, TableDefinition};
use crate::model::lsn::Lsn;
use crate::model::row::Cell;
use crate::model::snapshot::Snapshot;
use crate::model::table_read::{Chunk, ChunkMethod, ChunkRequest, ExportedSnapshot, TIDS_PER_PAGE};
use crate::postgres::codec::copy_text::split_row;
use crate::postgres::table_reader::{RowLimit, SnapshotExporter, TableReader};
use crate::postgres::{ConnectOptions, wal};

/// A smaller table is read on one connection.
const MIN_PARALLEL_ROW_COUNT: u64 = 10_000;

/// Keeps its connections from one scan to the next.
pub struct TableScanner {
    runtime: Handle,
    connect_options: ConnectOptions,
    publication: String,
    row_limit: RowLimit,
    config: LoadConfig,
    idle_readers: Vec<TableReader>,
    /// When `max_rows_per_second` allows the next read. Scanners that share it share that limit.
    pub next_read_time: Arc<Mutex<Instant>>,
}

/// An exported snapshot, which lasts until `exporter` is dropped.
pub struct ScanSnapshot {
    pub exporter: SnapshotExporter,
    pub name: String,
    /// A read in the snapshot is validated against this definition.
    pub definition: Arc<TableDefinition>,
}

pub struct ScanOptions<'a> {
    pub host: &'a mut dyn ComparisonHost,
    pub progress: &'a ComparisonProgress,
    /// Transactions that must be visible to each chunk.
    pub required_xids: &'a [u32],
    /// Without it, each chunk has its own snapshot, so a row that is updated may be read twice or not at all.
    pub snapshot: Option<&'a ScanSnapshot>,
    /// Whether to also read the leaves that are attached meanwhile. They may have the keys of one that was detached.
    pub includes_new_leaves: bool,
    /// Whether to call [`ComparisonHost::reserve_memory`] if the table is large.
    pub reserves_memory: bool,
    /// Called after each read. An error ends the scan.
    pub check_abort: &'a dyn Fn() -> Result<()>,
}

impl<'a> ScanOptions<'a> {
    pub fn new(host: &'a mut dyn ComparisonHost, progress: &'a ComparisonProgress) -> Self {
        Self {
            host,
            progress,
            required_xids: &[],
            snapshot: None,
            includes_new_leaves: false,
            reserves_memory: false,
            check_abort: &|| Ok(()),
        }
    }
}

#[derive(Default)]
pub struct TableScanResult {
    pub row_count: u64,
    /// The latest snapshot of any chunk, and the highest insert LSN. `None` if there was nothing to read.
    pub horizon: Option<(Snapshot, Lsn)>,
    /// The leaves that were read to their end, as they were then. The others were detached or rewritten meanwhile.
    pub leaves: Vec<LeafTable>,
}

/// A result of `None` means that the range was too large.
type FinishedRange = (UnreadRange, Result<Option<(Chunk, TableReader)>>);

struct RunningScan<'a> {
    options: ScanOptions<'a>,
    cursor: ScanCursor,
    reads: JoinSet<FinishedRange>,
    result: TableScanResult,
}

impl TableScanner {
    /// Created on the async runtime, and used on a blocking thread.
    pub fn new(connect_options: ConnectOptions, publication: &str, row_limit: RowLimit, config: &LoadConfig) -> Self {
        let (runtime, publication, config) = (Handle::current(), publication.into(), config.clone());
        Self {
            runtime,
            connect_options,
            publication,
            row_limit,
            config,
            idle_readers: Vec::new(),
            next_read_time: Arc::new(Mutex::new(Instant::now())),
        }
    }

    /// Visits the rows of `ranges` in no particular order.
    pub fn scan_rows(
        &mut self,
        ranges: Vec<UnreadRange>,
        options: ScanOptions,
        mut visit_row: impl FnMut(&[Cell], RowLocation) -> Result<()>,
    ) -> Result<TableScanResult> {
        let (cursor, progress) = (ScanCursor::new(ranges, self.config.max_rows_per_second), options.progress);
        let (reads, result) = (JoinSet::new(), TableScanResult::default());
        let mut scan = RunningScan { options, cursor, reads, result };
        self.start_reads(&mut scan)?;
        while let Some((range, read_result)) = self.join_task(&mut scan.reads, progress)? {
            (scan.options.check_abort)()?;
            let leaf_oid = range.leaf_oid;
            let chunk = self.finish_read(&mut scan, range, read_result)?;
            self.start_reads(&mut scan)?;
            let Some(mut chunk) = chunk else { continue };
            let (mut text, mut cells) = (chunk.text.as_mut_slice(), Vec::new());
            while split_row(&mut text, &mut cells)? {
                let tid = cells.pop().and_then(parse_tid).ok_or_else(|| {
                    Error::without_mend(ErrorCode::PostgresProtocolError, "a COPY row does not end with a TID")
                })?;
                visit_row(&cells, RowLocation { leaf_oid, tid })?;
            }
            scan.result.add_chunk(chunk);
            progress.set_table_progress(scan.cursor.get_fraction(), scan.result.row_count)?;
            if scan.result.row_count > LARGE_ENTRY_COUNT && std::mem::take(&mut scan.options.reserves_memory) {
                scan.options.host.reserve_memory()?;
            }
        }
        Ok(TableScanResult { leaves: scan.cursor.into_scanned_leaves(), ..scan.result })
    }

    pub fn export_snapshot(
        &mut self,
        required_xids: &[u32],
        progress: &ComparisonProgress,
    ) -> Result<(SnapshotExporter, ExportedSnapshot)> {
        let (options, required_xids, reader) =
            (self.connect_options.clone(), required_xids.to_vec(), self.acquire_reader());
        self.run_task(progress, async move {
            let (mut exporter, reader) = tokio::try_join!(SnapshotExporter::open_connection(&options), reader)?;
            let snapshot = exporter.export_snapshot(&required_xids, reader.get_connection()).await?;
            Ok(((exporter, snapshot), reader))
        })
    }

    /// An idle server can take 15 s to flush, and the stream cannot pass `insert_lsn` before that.
    pub(super) fn wait_for_flush(&mut self, insert_lsn: Lsn, progress: &ComparisonProgress) -> Result<()> {
        let reader = self.acquire_reader();
        self.run_task(progress, async move {
            let reader = reader.await?;
            Ok((wal::wait_for_flush(reader.get_connection(), insert_lsn).await?, reader))
        })
    }

    fn start_reads(&mut self, scan: &mut RunningScan) -> Result<()> {
        // One connection suffices for a limited rate, and makes each delay follow the chunk that caused it.
        let is_parallel = self.config.max_rows_per_second.is_none() && scan.result.row_count >= MIN_PARALLEL_ROW_COUNT;
        while scan.reads.len() < if is_parallel { self.config.workers } else { 1 } {
            let current = scan.options.host.get_definition(None)?;
            let definition = scan.options.snapshot.map_or(&current, |snapshot| &snapshot.definition);
            if scan.options.includes_new_leaves {
                scan.cursor.add_new_leaves(&current);
            }
            let Some((range, leaf)) = scan.cursor.take_range(definition, &current) else { break };
            let request = ChunkRequest {
                id: 0,
                definition: Arc::clone(definition),
                leaf,
                tid_range: range.tids.clone(),
                selected_tids: None,
                required_xids: scan.options.required_xids.to_vec(),
                snapshot_name: scan.options.snapshot.map(|snapshot| snapshot.name.clone()),
                method: ChunkMethod::VisibleVersions,
            };
            let read = read_range(self.acquire_reader(), request, *self.next_read_time.lock().unwrap());
            scan.reads.spawn_on(async move { (range, read.await) }, &self.runtime);
        }
        Ok(())
    }

    /// Returns `None` if the range must be read again.
    fn finish_read(
        &mut self,
        scan: &mut RunningScan,
        range: UnreadRange,
        result: Result<Option<(Chunk, TableReader)>>,
    ) -> Result<Option<Chunk>> {
        match result {
            Ok(Some((chunk, reader))) => {
                self.idle_readers.push(reader);
                if let Some(rate) = self.config.max_rows_per_second {
                    let delay = Duration::from_secs_f64(chunk.row_count as f64 / rate as f64);
                    let mut next_read_time = self.next_read_time.lock().unwrap();
                    *next_read_time = Instant::now().max(*next_read_time) + delay;
                }
                scan.cursor.record_chunk(range, &chunk);
                return Ok(Some(chunk));
            }
            Ok(None) => scan.cursor.record_oversized_chunk(range),
            Err(error) if error.kind == ErrorKind::Transient => {
                let current = scan.options.host.get_definition(Some(error.clone()))?;
                // No poll can make an exported snapshot or its definition valid again.
                if let Some(ScanSnapshot { definition, .. }) = scan.options.snapshot
                    && !is_lock_timeout(&error)
                    && ScanCursor::find_unchanged_leaf(range.leaf_oid, definition, &current).is_some()
                {
                    return Err(error);
                }
                scan.cursor.return_range(range);
            }
            Err(error) => return Err(error),
        }
        Ok(None)
    }

    fn acquire_reader(&mut self) -> impl Future<Output = Result<TableReader>> + use<> {
        let idle_reader = self.idle_readers.pop();
        let (options, publication, row_limit) =
            (self.connect_options.clone(), self.publication.clone(), self.row_limit.clone());
        async move {
            match idle_reader {
                Some(reader) => Ok(reader),
                None => TableReader::open_connection(&options, &publication, row_limit).await,
            }
        }
    }

    /// `task` also returns the reader that it has acquired.
    fn run_task<T: Send + 'static>(
        &mut self,
        progress: &ComparisonProgress,
        task: impl Future<Output = Result<(T, TableReader)>> + Send + 'static,
    ) -> Result<T> {
        let mut tasks = JoinSet::new();
        tasks.spawn_on(task, &self.runtime);
        let (value, reader) = self.join_task(&mut tasks, progress)?.expect("the set has a task")?;
        self.idle_readers.push(reader);
        Ok(value)
    }

    fn join_task<T: 'static>(&self, tasks: &mut JoinSet<T>, progress: &ComparisonProgress) -> Result<Option<T>> {
        self.runtime.block_on(async {
            tokio::select! {
                // A task is aborted when the runtime shuts down.
                result = tasks.join_next() => result.transpose().map_err(|_| build_cancelled_error()),
                () = progress.wait_until_cancelled() => Err(build_cancelled_error()),
            }
        })
    }
}

async fn read_range(
    reader: impl Future<Output = Result<TableReader>>,
    request: ChunkRequest,
    start_time: Instant,
) -> Result<Option<(Chunk, TableReader)>> {
    if start_time > Instant::now() {
        tokio::time::sleep_until(start_time).await;
    }
    let reader = reader.await?;
    let Some(chunk) = reader.read_chunk_with_tids(&request).await? else { return Ok(None) };
    if chunk.filenode != request.leaf.filenode {
        let cause = format!("{} was truncated or rewritten after the last catalog poll", request.leaf.name);
        return Err(Error::without_mend(ErrorCode::TableChanged, cause));
    }
    Ok(Some((chunk, reader)))
}

pub fn is_lock_timeout(error: &Error) -> bool {
    error.get_sqlstate() == Some("55P03")
}

impl TableScanResult {
    fn add_chunk(&mut self, Chunk { row_count, snapshot, insert_lsn, .. }: Chunk) {
        self.row_count += row_count;
        self.horizon = Some(match self.horizon.take() {
            Some((latest, lsn)) if latest.is_superset_of(&snapshot) => (latest, lsn.max(insert_lsn)),
            Some((_, lsn)) => (snapshot, lsn.max(insert_lsn)),
            None => (snapshot, insert_lsn),
        });
    }
}

/// Parses `(page,offset)`.
fn parse_tid(cell: Cell) -> Option<u64> {
    let Cell::Text([b'(', digits @ .., b')']) = cell else { return None };
    let (mut page, mut number) = (None, 0);
    for &byte in digits {
        match byte {
            b'0'..=b'9' => number = number * 10 + u64::from(byte - b'0'),
            b',' => (page, number) = (Some(number), 0),
            _ => return None,
        }
    }
    Some(page? * TIDS_PER_PAGE + number)
}
