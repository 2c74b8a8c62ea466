//! Follows a single-partition topic on a thread of its own.

use std::ops::ControlFlow;

use tokio::sync::mpsc;

use crate::error::Result;
use crate::kafka::{ConsumedRecord, TopicReader};

const CHANNEL_CAPACITY: usize = 64;

/// Sends the items that `parse_record` returns for each record from `start_offset` on. The thread ends when the receiver
/// is dropped, or after it has sent a read error.
pub fn follow_topic<T: Send + 'static, I: IntoIterator<Item = Result<T>>>(
    mut reader: TopicReader,
    topic: String,
    start_offset: i64,
    mut parse_record: impl FnMut(ConsumedRecord<'_>) -> I + Send + 'static,
) -> mpsc::Receiver<Result<T>> {
    let (sender, receiver) = mpsc::channel(CHANNEL_CAPACITY);
    std::thread::spawn(move || {
        let result = reader.follow_partitions(&[(topic, 0, start_offset)], |record| {
            let mut items = record.map(&mut parse_record).into_iter().flatten();
            let is_closed = items.any(|item| sender.blocking_send(item).is_err()) || sender.is_closed();
            Ok(if is_closed { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        });
        result.map_err(|error| sender.blocking_send(Err(error)).is_ok())
    });
    receiver
}
