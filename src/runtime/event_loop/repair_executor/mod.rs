//! Runs the sequencer's differential repairs, each on a thread of its own, beside the sweeps.
//!
//! Several small tables are compared at once. Only one large table is, which bounds the memory.

mod worker;

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::Instant;

use super::read_executor::ReadFailures;
use super::spill_backoff::SpillBackoff;
use crate::client::clock::get_unix_micros;
use crate::compare::{ComparisonProgress, SweepStep, TableComparer};
use crate::error::{Error, Result};
use crate::kafka::run_on_thread;
use crate::model::row::TableName;
use crate::sequencer::Sequencer;
use worker::{RepairEnd, RepairWorker, SequencerCall};

const MAX_CONCURRENT_REPAIRS: usize = 4;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

type WorkerResult = Result<(RepairEnd, TableComparer)>;

pub enum RepairEvent {
    Call(SequencerCall),
    Sweep(SweepStep),
    Ended(Box<WorkerResult>),
}

struct RepairThread {
    table_id: usize,
    table: TableName,
    calls: mpsc::Receiver<SequencerCall>,
    sweep_steps: mpsc::Receiver<SweepStep>,
    result: BoxFuture<'static, WorkerResult>,
    /// A call that has yet to return true.
    waiting_call: Option<SequencerCall>,
    progress: Arc<ComparisonProgress>,
    next_progress_time: Instant,
}

impl Drop for RepairThread {
    fn drop(&mut self) {
        self.progress.cancel();
    }
}

pub struct RepairExecutor {
    build_comparer: Box<dyn Fn() -> Result<TableComparer> + Send>,
    threads: Vec<RepairThread>,
    /// Reused if further repairs start immediately.
    idle_comparers: Vec<TableComparer>,
    memory: Arc<Semaphore>,
    /// Makes `load.max_rows_per_second` apply to all comparisons together.
    next_read_time: Arc<Mutex<Instant>>,
    /// Tables that proved large while another had the memory.
    large_tables: BTreeSet<TableName>,
    read_failures: ReadFailures,
}

impl RepairExecutor {
    pub fn new(build_comparer: impl Fn() -> Result<TableComparer> + Send + 'static) -> Self {
        Self {
            build_comparer: Box::new(build_comparer),
            threads: Vec::new(),
            idle_comparers: Vec::new(),
            memory: Arc::new(Semaphore::new(1)),
            next_read_time: Arc::new(Mutex::new(Instant::now())),
            large_tables: BTreeSet::new(),
            read_failures: ReadFailures::default(),
        }
    }

    /// Stops the repairs that the sequencer has cancelled, continues those that wait for it, and starts further ones.
    pub fn update_repairs(&mut self, sequencer: &mut Sequencer, backoff: &SpillBackoff) -> Result<()> {
        self.threads.retain_mut(|thread| {
            if !sequencer.is_repair_active(thread.table_id) {
                sequencer.abort_repair(thread.table_id);
                return false;
            }
            thread.waiting_call.take_if(|call| call(sequencer, &mut self.read_failures));
            if thread.next_progress_time <= Instant::now() {
                thread.next_progress_time = Instant::now() + PROGRESS_INTERVAL;
                let (row_count, fraction) = (thread.progress.get_row_count(), thread.progress.get_fraction());
                sequencer.record_comparison_progress(thread.table_id, row_count, fraction);
            }
            true
        });
        while self.threads.len() < MAX_CONCURRENT_REPAIRS && self.start_repair(sequencer, backoff)? {}
        if self.threads.is_empty() {
            self.idle_comparers.clear();
            self.read_failures.clear_failures();
        }
        Ok(())
    }

    /// Returns false if no repair can start.
    fn start_repair(&mut self, sequencer: &mut Sequencer, backoff: &SpillBackoff) -> Result<bool> {
        let can_start = |table: &TableName| {
            backoff.can_start(table) && (self.memory.available_permits() > 0 || !self.large_tables.contains(table))
        };
        let Some((table_id, request)) = sequencer.start_next_repair(get_unix_micros(), can_start) else {
            return Ok(false);
        };
        let mut comparer = self.idle_comparers.pop().map_or_else(&self.build_comparer, Ok)?;
        comparer.table_scanner.next_read_time = Arc::clone(&self.next_read_time);
        let ((call_sender, calls), (step_sender, sweep_steps)) = (mpsc::channel(1), mpsc::channel(1));
        let (table, progress) = (request.record.definition.name.clone(), Arc::new(ComparisonProgress::default()));
        self.large_tables.remove(&table);
        let worker = RepairWorker {
            table_id,
            calls: call_sender,
            sweep_steps: step_sender,
            progress: Arc::clone(&progress),
            memory: Arc::clone(&self.memory),
        };
        let result = run_on_thread(move || Ok((worker.run_repair(&mut comparer, &request)?, comparer))).boxed();
        let next_progress_time = Instant::now() + PROGRESS_INTERVAL;
        self.threads.push(RepairThread {
            table_id,
            table,
            calls,
            sweep_steps,
            result,
            waiting_call: None,
            progress,
            next_progress_time,
        });
        Ok(true)
    }

    /// Returns the table's id with its event, and never returns while no repair is running. Cancel-safe.
    pub async fn receive_event(&mut self) -> (usize, RepairEvent) {
        poll_fn(|context| {
            for thread in &mut self.threads {
                let event = if let Poll::Ready(Some(call)) = thread.calls.poll_recv(context) {
                    RepairEvent::Call(call)
                } else if let Poll::Ready(Some(step)) = thread.sweep_steps.poll_recv(context) {
                    RepairEvent::Sweep(step)
                } else if let Poll::Ready(result) = thread.result.poll_unpin(context) {
                    RepairEvent::Ended(Box::new(result))
                } else {
                    continue;
                };
                return Poll::Ready((thread.table_id, event));
            }
            Poll::Pending
        })
        .await
    }

    pub fn start_call(&mut self, table_id: usize, mut call: SequencerCall, sequencer: &mut Sequencer) {
        let thread = self.threads.iter_mut().find(|thread| thread.table_id == table_id);
        if let Some(thread) = thread.filter(|_| sequencer.is_repair_active(table_id)) {
            thread.waiting_call = (!call(sequencer, &mut self.read_failures)).then_some(call);
        }
    }

    pub fn end_repair(
        &mut self,
        (table_id, result): (usize, WorkerResult),
        sequencer: &mut Sequencer,
        backoff: &mut SpillBackoff,
    ) -> Result<()> {
        let index = self.threads.iter().position(|thread| thread.table_id == table_id);
        let table = self.threads.remove(index.expect("an event is from a running repair")).table.clone();
        let (end, comparer) = match result {
            Ok(result) => result,
            Err(_) if !sequencer.is_repair_active(table_id) => {
                sequencer.abort_repair(table_id);
                return Ok(());
            }
            Err(error) => {
                sequencer.abort_repair(table_id);
                let error = error.with_context(format_args!("repairing {table}")).with_table(&table);
                return backoff.record_failure(&table, error);
            }
        };
        self.idle_comparers.push(comparer);
        if end == RepairEnd::Finished {
            backoff.record_success(&table);
            sequencer.finish_repair(table_id);
        } else {
            self.large_tables.extend((end == RepairEnd::AwaitsMemory).then_some(table));
            sequencer.abort_repair(table_id);
        }
        Ok(())
    }

    /// The error of a table that a comparison has long failed to read.
    pub fn get_reported_error(&self) -> Option<&Error> {
        self.read_failures.get_reported_error()
    }
}
