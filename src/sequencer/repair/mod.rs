//! The sequencer's part of a differential repair. The comparison itself runs outside the sequencer, in these steps:
//!
//! 1. Once the records so far are committed, it reads each partition's cutoff offset, and calls `start_table_scan`. A
//!    key with a record from that offset on was streamed under the current definition, and does not differ.
//! 2. It scans the table and the topics. A row that the table scan missed was updated meanwhile, so the topics are read
//!    up to a point at which the stream has passed the scan's snapshots.
//! 3. It supplies the TIDs of the rows that differ, which `row_sender` reads again and sends as chunks.
//! 4. It offers the surplus keys, as a sweep does.
//!
//! Only the repair's scope is stored. After a crash the comparison starts again, and the rows that were sent are equal.

mod row_sender;
mod scheduler;

pub(super) use row_sender::is_repair_read;
pub use scheduler::ComparisonOutcome;
pub(super) use scheduler::RepairScheduler;
