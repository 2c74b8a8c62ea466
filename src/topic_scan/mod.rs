//! Reads the tables' topics back, in memory that does not grow with their size. Each scan blocks a thread of its own.

mod decoders;
mod latest;
pub mod owner;
mod partition;

pub use decoders::DecoderCache;
pub use latest::LatestRecordReader;
pub use partition::PartitionScan;
