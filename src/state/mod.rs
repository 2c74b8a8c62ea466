//! Reads and writes the two topics in which a pipeline stores everything that must survive its process.
//!
//! `<name>.state` is compacted, and its records commit with or after the rows that they cover.
//! `<name>.control` carries requests to the pipeline. Both have one partition, and only `v1` knows their JSON.

mod claim;
mod control;
mod epoch_log;
mod follow;
mod foreign_records;
mod ownership;
mod store;
pub mod v1;
mod writer;

pub use claim::PendingStateWriter;
pub use control::ControlReader;
pub use ownership::check_own_topics;
pub use store::StateReader;
pub use writer::StateWriter;
