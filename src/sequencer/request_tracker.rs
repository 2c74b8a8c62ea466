//! Tracks control requests from their arrival to their completion.
//!
//! A request is complete once the stream has passed the WAL position at its arrival, no full load is unfinished,
//! and the sweeps and repairs that were due then have ended. It is reported as complete only when its rows are readable.

use std::collections::{BTreeMap, VecDeque};

use super::table_lifecycle::TableLifecycle;
use super::table_registry::TableId;
use crate::model::checkpoint::{Checkpoint, DatabaseIdentity};
use crate::model::control_request::{ControlRequest, ResyncRequest, iter_unapplied_requests};
use crate::model::lsn::Lsn;

/// The requests that arrived with one poll.
struct PendingRequests {
    end_offset: i64,
    insert_lsn: Lsn,
}

/// Requests that lack only this work. A later TRUNCATE or repair does not delay them.
struct AwaitedWork {
    end_offset: i64,
    tables: BTreeMap<TableId, AwaitedRepairs>,
}

struct AwaitedRepairs {
    /// A sweep or a differential repair with a lower cutoff position does not count.
    min_cutoff_position: i64,
    /// The table's current work, and the repair that is queued behind it.
    remaining_count: usize,
}

pub(super) struct RequestTracker {
    database: DatabaseIdentity,
    pending_requests: VecDeque<PendingRequests>,
    awaited_work: Option<AwaitedWork>,
    /// Requests below this offset have changed the state.
    applied_offset: i64,
    /// Requests below this offset are complete once the records written so far are committed.
    sequenced_offset: i64,
    sequenced_offset_at_checkpoint: i64,
    /// As in the last checkpoint.
    completed_offset: i64,
    /// Since the last checkpoint.
    rejected_offsets: Vec<i64>,
    is_adopted: bool,
    is_outbox_lost: bool,
}

impl RequestTracker {
    pub fn new(checkpoint: &Checkpoint) -> Self {
        Self {
            database: checkpoint.database.clone(),
            pending_requests: VecDeque::new(),
            awaited_work: None,
            applied_offset: checkpoint.applied_offset,
            sequenced_offset: checkpoint.completed_offset,
            sequenced_offset_at_checkpoint: checkpoint.completed_offset,
            completed_offset: checkpoint.completed_offset,
            rejected_offsets: Vec::new(),
            is_adopted: checkpoint.is_adopted,
            is_outbox_lost: checkpoint.is_outbox_lost,
        }
    }

    /// Those of `requests` that are for this database and have not been applied.
    pub fn list_new_requests<'a>(&self, requests: &'a [(i64, ControlRequest)]) -> Vec<&'a (i64, ControlRequest)> {
        iter_unapplied_requests(requests, self.applied_offset, &self.database).collect()
    }

    pub fn list_new_resyncs<'a>(&self, requests: &'a [(i64, ControlRequest)]) -> Vec<&'a ResyncRequest> {
        self.list_new_requests(requests).into_iter().filter_map(|(_, request)| request.as_resync()).collect()
    }

    /// Marks `requests` as applied. `insert_lsn` was read after they arrived. A rejected request is never awaited.
    pub fn add_requests(&mut self, requests: &[(i64, ControlRequest)], insert_lsn: Lsn) {
        let mut accepted_end_offset = None;
        for (offset, request) in requests {
            let is_new = *offset >= self.applied_offset;
            match request.find_rejection(&self.database) {
                None => {
                    accepted_end_offset = Some(offset + 1);
                    self.is_adopted |= is_new && request.is_adoption();
                    self.is_outbox_lost &= !(is_new && *request == ControlRequest::AcceptOutboxLoss);
                }
                Some(reason) if is_new => {
                    tracing::warn!(event = "request_rejected", offset, reason, "rejected a control request");
                    self.rejected_offsets.push(*offset);
                }
                Some(_) => {}
            }
            self.applied_offset = self.applied_offset.max(offset + 1);
        }
        self.pending_requests.extend(accepted_end_offset.map(|end_offset| PendingRequests { end_offset, insert_lsn }));
    }

    pub fn complete_requests(&mut self, lifecycle: &TableLifecycle, stream_lsn: Lsn) {
        loop {
            if let Some(work) = self.awaited_work.take_if(|work| work.tables.is_empty()) {
                self.sequenced_offset = work.end_offset;
            }
            if self.awaited_work.is_some() || self.pending_requests.is_empty() || lifecycle.has_unfinished_full_loads()
            {
                return;
            }
            let passed_count =
                self.pending_requests.iter().take_while(|pending| pending.insert_lsn <= stream_lsn).count();
            let Some(PendingRequests { end_offset, .. }) = self.pending_requests.drain(..passed_count).next_back()
            else {
                return;
            };
            let sweeps = lifecycle.iter_due_sweeps().map(|due| (due.table_id, due.cutoff_position));
            let repairs = lifecycle.iter_differential_repairs().map(|id| (id, i64::MIN));
            let tables = sweeps.chain(repairs).map(|(id, min_cutoff_position)| {
                let remaining_count = 1 + usize::from(lifecycle.get_progress(id).queued_repair.is_some());
                (id, AwaitedRepairs { min_cutoff_position, remaining_count })
            });
            self.awaited_work = Some(AwaitedWork { end_offset, tables: tables.collect() });
        }
    }

    /// A sweep or a differential repair has left nothing to correct below `cutoff_position`. `i64::MAX` means that the
    /// table has no work left at all.
    pub fn record_finished_work(&mut self, id: TableId, cutoff_position: i64) {
        if let Some(work) = &mut self.awaited_work
            && let Some(awaited) =
                work.tables.get_mut(&id).filter(|awaited| awaited.min_cutoff_position <= cutoff_position)
        {
            awaited.remaining_count -= 1;
            if awaited.remaining_count == 0 || cutoff_position == i64::MAX {
                work.tables.remove(&id);
            }
        }
    }

    pub fn is_waiting_for_stream(&self, stream_lsn: Lsn) -> bool {
        self.pending_requests.back().is_some_and(|pending| pending.insert_lsn > stream_lsn)
    }

    pub fn has_unreported_completion(&self) -> bool {
        self.sequenced_offset > self.completed_offset
    }

    pub fn is_adopted(&self) -> bool {
        self.is_adopted
    }

    /// `has_records` says whether the checkpoint's Kafka transaction has any record besides state.
    ///
    /// Kafka writes commit markers per partition. So `completed_offset` advances one transaction after the request's
    /// rows, or `wait` could return before they are readable.
    pub fn update_checkpoint(&mut self, checkpoint: &mut Checkpoint, has_records: bool) {
        self.completed_offset = if has_records { self.sequenced_offset_at_checkpoint } else { self.sequenced_offset };
        self.sequenced_offset_at_checkpoint = self.sequenced_offset;
        (checkpoint.applied_offset, checkpoint.completed_offset) = (self.applied_offset, self.completed_offset);
        (checkpoint.is_adopted, checkpoint.is_outbox_lost) = (self.is_adopted, self.is_outbox_lost);
        self.rejected_offsets.drain(..).for_each(|offset| checkpoint.reject_request(offset));
    }
}
