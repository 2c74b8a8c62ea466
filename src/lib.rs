//! Streams a PostgreSQL publication into Kafka as Avro, exactly once. `ARCHITECTURE.md` has the code map.

pub mod cli;
pub mod client;
pub mod compare;
pub mod config;
pub mod credentials;
pub mod cutover;
pub mod error;
#[cfg(test)]
mod fuzz;
pub mod import;
pub mod kafka;
pub mod message;
pub mod model;
pub mod plan;
pub mod policy;
pub mod postgres;
pub mod registry;
pub mod runtime;
pub mod sequencer;
pub mod state;
pub mod takeover;
pub mod topic_scan;
pub mod verify;
