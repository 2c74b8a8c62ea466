//! Continues from a Debezium connector's slot and topics, without a load.
//!
//! The slot lags behind the topics, by another amount in each partition. So `backlog` runs the sequencer over a
//! temporary copy of the slot, `matching` finds its records in the partitions' tails, and the state stores the positions
//! that `run` must skip. Planning changes nothing.
//!
//! `transfer` then claims the pipeline's slot in the state, copies Debezium's slot to it, drops Debezium's, and commits
//! the tables. After a crash at any step, one of the two slots still has every change, `run` refuses to start, and a
//! repeated takeover plans again from that slot.
//!
//! Every call blocks, and needs a thread outside the async runtime.

mod backlog;
mod backlog_match;
mod comparison;
mod context;
mod event_topics;
mod matching;
mod offline_sequencer;
mod plan;
mod record_inspector;
mod schemas;
mod seed;
mod slots;
mod snapshot_check;
mod tail_reader;
mod topic_check;
mod transfer;

pub use comparison::DebeziumComparison;
pub use context::TakeoverContext;
pub use plan::{PlannedTopic, TakeoverPlan, plan_takeover};
pub use schemas::SchemaResolver;
pub use transfer::transfer_pipeline;
