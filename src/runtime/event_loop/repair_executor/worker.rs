//! The thread of one differential repair. It runs the comparison, and has the event loop make each sequencer call.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::Instant;

use crate::client::clock::get_unix_micros;
use crate::compare::{ComparisonHost, ComparisonProgress, RepairSet, SweepStep, TableComparer};
use crate::error::{Error, ErrorCode, Result};
use crate::model::comparison::ComparisonRequest;
use crate::model::definition::TableDefinition;
use crate::model::lsn::Lsn;
use crate::model::snapshot::Snapshot;
use crate::model::table_record::TopicRecord;
use crate::runtime::event_loop::read_executor::ReadFailures;
use crate::sequencer::{ComparisonOutcome, Sequencer};

/// The sequencer holds at most twice this many row locations of a repair.
const ROW_BATCH_COUNT: usize = 40_000;

/// The event loop repeats it until it returns true. Dropping it cancels the repair.
pub type SequencerCall = Box<dyn FnMut(&mut Sequencer, &mut ReadFailures) -> bool + Send>;

#[derive(Clone, Copy, PartialEq)]
pub enum RepairEnd {
    Finished,
    /// The table is large, and so is another whose repair is running.
    AwaitsMemory,
    /// A read in an exported snapshot has failed, so the comparison needs another snapshot.
    Interrupted,
}

pub struct RepairWorker {
    pub table_id: usize,
    pub calls: mpsc::Sender<SequencerCall>,
    pub sweep_steps: mpsc::Sender<SweepStep>,
    pub progress: Arc<ComparisonProgress>,
    /// Has one permit, for the comparison that may use the whole memory budget.
    pub memory: Arc<Semaphore>,
}

struct WorkerHost<'a> {
    worker: &'a RepairWorker,
    memory_permit: Option<OwnedSemaphorePermit>,
    is_memory_refused: bool,
    last_read_failure: Option<Error>,
    read_row_count: u64,
}

fn build_cancelled_error() -> Error {
    Error::without_mend(ErrorCode::WorkerStopped, "the repair was cancelled")
}

impl RepairWorker {
    pub fn run_repair(&self, comparer: &mut TableComparer, request: &ComparisonRequest) -> Result<RepairEnd> {
        self.wait_for_commit()?;
        let mut host = WorkerHost {
            worker: self,
            memory_permit: None,
            is_memory_refused: false,
            last_read_failure: None,
            read_row_count: 0,
        };
        match comparer.find_repairs(request, &mut host, &self.progress) {
            Ok(differences) => self.send_differences(comparer, differences).map(|()| RepairEnd::Finished),
            Err(_) if host.is_memory_refused => Ok(RepairEnd::AwaitsMemory),
            Err(error) if host.last_read_failure.as_ref() == Some(&error) => Ok(RepairEnd::Interrupted),
            Err(error) => Err(error),
        }
    }

    fn send_differences(&self, comparer: &mut TableComparer, mut differences: RepairSet) -> Result<()> {
        let outcome = ComparisonOutcome {
            scanned_leaves: differences.scanned_leaves,
            snapshot: differences.snapshot.as_ref().map(|scan| (scan.name.clone(), Arc::clone(&scan.definition))),
            compared_row_count: self.progress.get_row_count(),
            differing_row_count: differences.row_count,
            surplus_key_count: differences.surplus_count,
            has_ignored_absent_keys: differences.ignored_absent_count > 0,
        };
        let sends_deletes =
            self.call_once(|sequencer, id| sequencer.supply_comparison_outcome(id, outcome, get_unix_micros()))?;
        while differences.rows.peek_entry().is_some() {
            let rows = std::iter::from_fn(|| differences.rows.next_entry().transpose());
            let rows = rows.take(ROW_BATCH_COUNT).collect::<Result<_>>()?;
            self.call_once(|sequencer, id| sequencer.supply_differing_rows(id, rows))?;
            self.call_until_some(|sequencer, id| (sequencer.count_unread_rows(id) <= ROW_BATCH_COUNT).then_some(()))?;
        }
        self.call_until_some(|sequencer, id| (!sequencer.has_unsent_rows(id)).then_some(()))?;
        drop(differences.snapshot);
        if sends_deletes && differences.surplus_count > 0 {
            comparer.delete_surplus_keys(differences.surplus, &self.sweep_steps)?;
        }
        Ok(())
    }

    fn wait_for_commit(&self) -> Result<()> {
        let (reply_sender, reply) = oneshot::channel();
        self.sweep_steps.blocking_send(SweepStep::Commit(reply_sender)).map_err(|_| build_cancelled_error())?;
        reply.blocking_recv().map_err(|_| build_cancelled_error())
    }

    fn call_once<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Sequencer, usize) -> T + Send + 'static,
    ) -> Result<T> {
        let mut call = Some(call);
        self.call_until_some(move |sequencer, id| call.take().map(|call| call(sequencer, id)))
    }

    fn call_until_some<T: Send + 'static>(
        &self,
        mut call: impl FnMut(&mut Sequencer, usize) -> Option<T> + Send + 'static,
    ) -> Result<T> {
        let table_id = self.table_id;
        self.send_call(move |sequencer, _| call(sequencer, table_id))
    }

    /// Blocks until `call` has returned a value.
    fn send_call<T: Send + 'static>(
        &self,
        mut call: impl FnMut(&mut Sequencer, &mut ReadFailures) -> Option<T> + Send + 'static,
    ) -> Result<T> {
        let (reply_sender, mut reply) = mpsc::channel(1);
        let call: SequencerCall = Box::new(move |sequencer, failures| {
            call(sequencer, failures).map(|value| reply_sender.try_send(value)).is_some()
        });
        self.calls.blocking_send(call).map_err(|_| build_cancelled_error())?;
        reply.blocking_recv().ok_or_else(build_cancelled_error)
    }
}

impl ComparisonHost for WorkerHost<'_> {
    fn list_invisible_xids(&mut self) -> Result<Vec<u32>> {
        self.worker.call_once(Sequencer::start_table_scan)
    }

    fn get_definition(&mut self, mut failure: Option<Error>) -> Result<Arc<TableDefinition>> {
        // A retry also calls this without a failure, so only further rows show that a read has succeeded.
        let (table_id, row_count) = (self.worker.table_id, self.worker.progress.get_row_count());
        let has_succeeded = std::mem::replace(&mut self.read_row_count, row_count) < row_count && failure.is_none();
        self.last_read_failure.clone_from(&failure);
        self.worker.send_call(move |sequencer, failures| {
            let definition = sequencer.get_repair_definition(table_id)?;
            if let Some(error) = failure.take() {
                sequencer.postpone_repair(table_id);
                return failures.record_failure(&definition, Instant::now(), error).err().map(Err);
            }
            if has_succeeded {
                failures.record_success(&definition);
            }
            Some(Ok(definition))
        })?
    }

    fn wait_for_stream(&mut self, snapshot: &Snapshot, insert_lsn: Lsn) -> Result<Vec<TopicRecord>> {
        let snapshot = snapshot.clone();
        self.worker.call_once(move |sequencer, id| sequencer.finish_table_scan(id, &snapshot, insert_lsn))?;
        let topics = self.worker.call_until_some(Sequencer::start_topic_scan)?;
        self.worker.wait_for_commit().map(|()| topics)
    }

    /// It does not wait, since the small tables need this thread's share of the concurrent repairs.
    fn reserve_memory(&mut self) -> Result<()> {
        self.memory_permit = Arc::clone(&self.worker.memory).try_acquire_owned().ok();
        self.is_memory_refused = self.memory_permit.is_none();
        if self.is_memory_refused { Err(build_cancelled_error()) } else { Ok(()) }
    }
}
