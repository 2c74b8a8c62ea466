//! Moves a pipeline to a copy of its database without a load.
//!
//! That is exact if the topics equal the old database, and the old database equals the copy at the new slot's
//! consistent point. `drain` checks the first condition and `compare` the second, so it does not matter how the copy
//! was made.
//!
//! The command holds the leader lock, and the running process waits as a standby. One Kafka transaction commits the
//! move. After a crash before it, the pipeline continues on the old database. After a later crash, only the old slot
//! remains, which a repeated cutover or the old process drops.

mod compare;
mod database;
mod digest;
mod drain;
mod remap;
mod transfer;

pub use transfer::run_cutover;
