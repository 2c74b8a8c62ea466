//! The `takeover` field of the checkpoint, and the value of a `sent` record.

use super::convert::{TextV1, declare_stored_struct};
use crate::model::lsn::Lsn;
use crate::model::takeover::{SentRange, StreamPosition, Takeover};

declare_stored_struct!(TakeoverV1 for Takeover {
    slot: String = slot_name,
    finished: bool = is_finished,
    last_sent: Option<TextV1<Lsn>> = last_sent_lsn,
});

declare_stored_struct!(SentRangeV1 for SentRange {
    partition: Option<i32> = partition,
    first: StreamPositionV1 = first,
    last: StreamPositionV1 = last,
});

declare_stored_struct!(StreamPositionV1 for StreamPosition {
    commit_lsn: TextV1<Lsn> = commit_lsn,
    event: u64 = event_number,
    record: u32 = record_number,
});
