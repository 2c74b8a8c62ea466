//! Keeps a blocked pipeline from writing the start of a keyless load again and again.
//!
//! Such a load restarts from its first row in each session, and its topic keeps the rows of every attempt. So it
//! restarts only after a trial read and encoding of the range that failed has succeeded. If the sessions block
//! nevertheless, as when Kafka rejects a record, the delay between them doubles.

use std::collections::BTreeMap;

use crate::error::{Error, ErrorKind};
use crate::model::definition::TableDefinition;
use crate::model::table_read::ChunkRequest;

/// With the supervisor's delay of 5 s, about 43 minutes.
const MAX_BACKOFF_FACTOR: u32 = 512;

#[derive(Default)]
pub struct FailedKeylessLoads {
    /// By the table's OID.
    requests: BTreeMap<u32, ChunkRequest>,
    /// The request of the last keyless chunk that this session gave to the sequencer.
    last_supplied_request: Option<ChunkRequest>,
    /// Zero unless the last session blocked after it had supplied such a chunk.
    backoff_factor: u32,
}

impl FailedKeylessLoads {
    /// For an error that ends the session.
    pub(super) fn record_read_failure(&mut self, request: &ChunkRequest) {
        if request.definition.key.is_empty() {
            self.requests.insert(request.definition.oid, request.clone());
        }
    }

    pub(super) fn record_chunk(&mut self, request: &ChunkRequest) {
        if request.definition.key.is_empty() {
            self.last_supplied_request = Some(request.clone());
        }
    }

    /// For an error of the sequencer, which writes a keyless chunk as soon as it gets it. If the error has another
    /// cause, the trial read succeeds.
    pub fn record_write_failure(&mut self) {
        self.last_supplied_request.clone().inspect(|request| self.record_read_failure(request));
    }

    /// The range at which the load of `definition` failed, to be read in a snapshot of its own.
    pub(super) fn find_trial_request(&self, definition: &TableDefinition) -> Option<ChunkRequest> {
        let request = self.requests.get(&definition.oid).filter(|request| *request.definition == *definition)?;
        Some(ChunkRequest { snapshot_name: None, ..request.clone() })
    }

    pub(super) fn clear_failure(&mut self, definition: &TableDefinition) {
        self.requests.remove(&definition.oid);
    }

    /// Returns the factor for the delay of a blocked pipeline.
    pub fn finish_session(&mut self, error: Option<&Error>) -> u32 {
        let has_written_rows = self.last_supplied_request.take().is_some();
        if error.is_some_and(|error| error.kind != ErrorKind::Transient) {
            let doubled_factor = (2 * self.backoff_factor).clamp(1, MAX_BACKOFF_FACTOR);
            self.backoff_factor = if has_written_rows { doubled_factor } else { 0 };
        }
        self.backoff_factor.max(1)
    }
}
