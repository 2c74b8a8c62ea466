//! Merges the stream, loads, repairs and sweeps into one order of records, and builds the checkpoint that commits with
//! them.
//!
//! It does no I/O and reads no clock. A step that lacks something returns an [`IoRequest`], and the caller repeats the
//! step after supplying the result. So a seeded simulation can drive it through any interleaving.
//!
//! The stream lags behind chunks, rereads and the catalog, which read current data. Five rules keep them consistent:
//!
//! 1. A load or a repair gets its cutoff only when the stream has passed every transaction that was writing the table
//!    when it was requested (`writer_barrier`). What is streamed after the cutoff is valid under the current definition.
//! 2. Every transaction that was streamed before a read's request is visible to that read (`conflict_tracker`), so a
//!    read is never older than the topic.
//! 3. A chunk is written, and a difference between a table and its topic counts, only when the stream has passed the
//!    read's snapshot (`load`, `repair`). So neither is newer than the stream.
//! 4. A key that is streamed between a chunk's request and its writing is dropped from the chunk (`conflict_tracker`).
//! 5. A key is deleted only if its latest record is below the cutoff, and it was not streamed since its reader last
//!    caught up (`surplus_deletes`). After a full load or a TRUNCATE that suffices (`sweep_scheduler`). A differential
//!    repair leaves equal rows below the cutoff, so it must also have read every leaf without finding the key (`repair`).
//!
//! Each component owns its state and borrows the peers that it needs. `coordinator` orders their calls. After a crash,
//! only the last checkpoint and the records that were committed with it remain. In idempotent mode later records
//! remain too, for which `tails` has further rules.

mod catalog_update;
mod checkpointer;
mod conflict_tracker;
mod context;
mod coordinator;
mod io_request;
mod load;
mod lookup;
mod partition_counts;
mod pauses;
mod record_writer;
mod repair;
mod repair_counters;
mod request_tracker;
mod retention;
mod sent_records;
#[cfg(test)]
mod simulation;
mod stream;
mod surplus_deletes;
mod sweep_scheduler;
mod table_lifecycle;
mod table_registrar;
mod table_registry;
mod table_requests;
mod table_set;
mod tails;
mod tenant_topics;
#[cfg(test)]
mod tests;
mod toast_resolver;
mod watermarks;
mod writer_barrier;

pub use checkpointer::PendingCommit;
pub use context::{Limits, SequencerContext};
pub use coordinator::{FrameLimit, Sequencer};
pub use io_request::{EventTopicRequest, IoRequest, PollResult, ProvisionedTopic, StepError, TopicRequest};
pub use record_writer::TableCounters;
pub use repair::ComparisonOutcome;
pub use sent_records::{StreamTrace, TracedRecord};
pub use stream::ReplayStart;
