//! The control requests that allow a session to start although its slot does not continue the checkpoint.
//!
//! Without such a request, a gap blocks the pipeline.

use crate::error::{Error, Result};
use crate::model::checkpoint::{Checkpoint, DatabaseIdentity};
use crate::model::control_request::{ControlRequest, iter_unapplied_requests};
use crate::state::ControlReader;

pub struct RecoveryRequests {
    pub is_resync_all_requested: bool,
    /// The slot was dropped on purpose: by `teardown`, or because it was temporary.
    is_torn_down: bool,
    /// `--adopt-slot` was given.
    pub is_adoption_requested: bool,
    /// The slot exists, and is the pipeline's own or adopted.
    pub has_own_slot: bool,
}

impl RecoveryRequests {
    /// A teardown counts only below `initial_offset`, the control topic's end at this process's start. Otherwise a
    /// blocked process would create the slot again.
    pub fn from_requests(
        control: &ControlReader,
        checkpoint: &Checkpoint,
        database: &DatabaseIdentity,
        initial_offset: i64,
    ) -> Self {
        let is_same_database = checkpoint.database.is_same_as(database);
        let mut recovery = Self {
            is_resync_all_requested: is_same_database && checkpoint.is_reloading_all,
            is_torn_down: is_same_database && checkpoint.has_temporary_slot,
            is_adoption_requested: false,
            has_own_slot: false,
        };
        for (offset, request) in iter_unapplied_requests(&control.pending_requests, checkpoint.applied_offset, database)
        {
            match request {
                ControlRequest::Resync(resync) if resync.table.is_none() => {
                    recovery.is_resync_all_requested = true;
                    recovery.is_adoption_requested |= request.is_adoption();
                }
                ControlRequest::Teardown => {
                    recovery.is_torn_down |= *offset < initial_offset;
                    recovery.is_adoption_requested = false;
                }
                _ => {}
            }
        }
        recovery
    }

    /// Returns whether there is a `gap`, and fails with it unless a new slot was requested.
    pub fn check_gap_allowed(&self, gap: Option<Error>) -> Result<bool> {
        match gap {
            Some(gap) if !self.is_resync_all_requested && !self.is_torn_down => Err(gap),
            gap => Ok(gap.is_some()),
        }
    }
}
