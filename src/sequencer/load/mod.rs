//! Sends the rows that a table already has, beside the stream. There are three methods:
//!
//! - A table with a key and published updates is read in chunks that each have their own snapshot.
//! - A table with a key whose updates are not published is read from one snapshot (`insert_only`).
//! - A table without a key is read from one snapshot, while its changes are deferred (`keyless`).
//!
//! One snapshot load runs at a time. `row_repair` sends single rows whose reread was skipped.

mod chunk_writer;
mod cursor;
mod empty_leaves;
mod insert_only;
mod keyless;
mod row_repair;
mod scheduler;
mod snapshot_load;

pub(super) use chunk_writer::{build_load_source, check_chunk, write_chunk_rows};
pub(super) use keyless::KeylessLoad;
pub(super) use row_repair::RowRepairs;
pub(super) use scheduler::LoadScheduler;
