//! Encodes events into the batch for the producer. Each record gets the next `source.position`.

mod encoder;
mod event_encoders;
mod event_queue;
mod events;
mod outbox;
mod schema_ids;
mod stamped_records;
mod stamper;
mod topic_router;
mod transaction_counter;
mod writer;

pub(super) use encoder::TableEncoder;
pub(super) use events::TransactionFrame;
pub(super) use outbox::{build_oversized_message_error, find_outbox_prefix};
pub(super) use stamper::RecordStamper;
pub use writer::TableCounters;
pub(super) use writer::{RecordDestination, RecordWriter, WriteTime};
