//! Connects the sequencer to the stream, the table readers, repairs, sweeps and Kafka. It decides nothing about rows.
//!
//! The topics and schemas that a batch refers to exist before that batch goes to the producer.

mod committer;
mod confirmer;
mod dispatcher;
mod end_offset_reader;
mod frame_receiver;
mod read_executor;
mod repair_executor;
mod replay_executor;
mod server_poller;
mod spill_backoff;
mod sweep_executor;
mod watermark_executor;

pub use committer::Committer;
pub use confirmer::LsnConfirmer;
pub use dispatcher::EventLoop;
pub use frame_receiver::FrameReceiver;
pub use read_executor::{FailedKeylessLoads, is_server_fault};
pub use server_poller::{PollKind, ServerPoller, read_wal_position};
