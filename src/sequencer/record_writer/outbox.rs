//! Selects the logical messages that go to the outbox topic.

use crate::error::{Error, ErrorCode};
use crate::message::get_outbox_topic;
use crate::sequencer::context::SequencerContext;

/// None unless the config names `prefix`.
pub fn find_outbox_prefix<'a>(context: &'a SequencerContext, prefix: &[u8]) -> Option<&'a str> {
    context.config.outbox.prefixes.iter().map(String::as_str).find(|configured| configured.as_bytes() == prefix)
}

#[cold]
pub fn build_oversized_message_error(context: &SequencerContext, prefix: &str, message_bytes: usize) -> Error {
    let limit = context.max_record_bytes;
    let topic = match find_outbox_prefix(context, prefix.as_bytes()) {
        Some(_) => format!("the topic {}", get_outbox_topic(&context.pipeline)),
        None => "its topic".into(),
    };
    Error::new(
        ErrorCode::RecordTooLarge,
        format!("an outbox message with the prefix {prefix:?} has {message_bytes} bytes, over the limit of {limit}"),
        format!("raise `message.max.bytes` in [kafka] properties and `max.message.bytes` on {topic}"),
    )
}
