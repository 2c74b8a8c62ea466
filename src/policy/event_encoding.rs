//! Guards the encoding of the topics that belong to no table. Their records cannot be sent again, so no purge can
//! replace them, and a consumer must be able to read both encodings.

use std::sync::Arc;

use crate::config::Config;
use crate::error::{Error, ErrorCode};
use crate::model::message_options::{ChangeEffect, MessageOptions};
use crate::model::pipeline_state::PipelineState;

/// `options` with only the settings that select the converters of a key and a value.
pub(super) fn extract_encoding(options: &MessageOptions) -> MessageOptions {
    let &MessageOptions { encoding, key_encoding, schemas, key_schemas, avro_converter, avro_framing, .. } = options;
    MessageOptions { encoding, key_encoding, schemas, key_schemas, avro_converter, avro_framing, ..Default::default() }
}

/// The value of [`crate::model::checkpoint::Checkpoint::event_encoding`] under `config`.
pub fn build_event_encoding(config: &Config) -> Option<Arc<MessageOptions>> {
    let encoding = extract_encoding(&config.get_message_options(&config.events));
    (encoding != MessageOptions::default()).then(|| encoding.into())
}

/// Returns an error if `config` changes the encoding of such a topic that exists.
pub fn find_event_encoding_error(config: &Config, state: &PipelineState) -> Option<Error> {
    let has_topics = !config.outbox.prefixes.is_empty() || !state.event_topics.is_empty();
    let checkpoint = state.checkpoint.as_ref().filter(|_| has_topics && state.has_started())?;
    let (stored, current) = (checkpoint.event_encoding.clone(), build_event_encoding(config));
    let key = stored.unwrap_or_default().find_change(&current.unwrap_or_default(), ChangeEffect::None)?;
    Some(Error::new(
        ErrorCode::EventEncodingChanged,
        format!(
            "`messages.{key}` has changed, so the outbox, transaction, heartbeat or watermark topics would mix two \
             encodings"
        ),
        "undo the change, or run `pgsluice resync --outbox` once their consumers can read the new encoding",
    ))
}
