//! The Kafka client: topic administration, the producer and the `read_committed` reader.
//!
//! It is independent of tables and Avro. It calls librdkafka's C API, because the Rust wrapper waits in 100 ms steps at
//! each commit, looks up the topic for each record and discards the brokers' error messages. All `unsafe` code is in
//! `native/`.

mod ack_tracker;
mod batch_sizing;
mod client_error;
mod client_pool;
mod cluster;
mod committed_offsets;
mod coordinator;
mod defaults;
mod full_batches;
mod idempotent;
mod identity;
mod lease;
mod native;
mod negotiation;
mod partitions;
mod prefetched;
mod producer;
mod properties;
mod reader;
mod record_queue;
mod service;
mod size_limit;
mod stamp;
mod token_login;
mod topic_spec;
mod topics;
mod transaction;
mod validation;
mod writer;

pub use ack_tracker::PartitionDelivery;
pub use batch_sizing::BatchSizer;
pub use cluster::Cluster;
pub(crate) use cluster::run_on_thread;
pub use committed_offsets::read_committed_offsets;
pub use identity::{ExpectedTopic, TopicCheck, TopicInspector};
pub use lease::Lease;
pub use native::{ConsumedRecord, OffsetBound};
pub use prefetched::{PrefetchedPartition, PrefetchedTopics};
pub use reader::{PartitionRange, ReadLimit, TopicReader};
pub use service::{PartitionQuota, find_unsupported_service_error};
pub use stamp::CreatorStamp;
pub use topic_spec::{TopicKind, TopicSettings, TopicSpec};
pub use validation::{ClusterDiagnostics, RequiredTopics};
pub use writer::{AckReceiver, BatchWriter, PendingWriter, StallTimer};
