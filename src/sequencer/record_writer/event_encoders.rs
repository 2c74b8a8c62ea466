//! The encoders of the records that belong to no table, each with its topic. They have the encoding of `[messages]`.

use crate::message::{
    HeartbeatEncoder, LogicalMessageEncoder, MetadataTopic, OutboxEventBuilder, TransactionEncoder, WatermarkEncoder,
    get_watermark_topic,
};
use crate::policy::{RoutedTopic, get_heartbeat_topic, get_message_topic, get_transaction_topic};
use crate::sequencer::context::SequencerContext;

/// Each is None unless the config enables it.
pub struct EventEncoders {
    pub heartbeats: Option<(String, HeartbeatEncoder)>,
    pub transactions: Option<(String, TransactionEncoder)>,
    pub messages: Option<(String, LogicalMessageEncoder)>,
    pub message_router: Option<OutboxEventBuilder>,
    pub watermarks: Option<(String, WatermarkEncoder)>,
}

impl EventEncoders {
    pub fn new(context: &SequencerContext) -> Self {
        let config = &context.config;
        let (has_heartbeats, has_messages) =
            (config.heartbeats.interval_ms.is_some(), !config.outbox.include_prefixes.is_empty());
        let options = config.get_message_options(&config.events);
        Self {
            heartbeats: has_heartbeats
                .then(|| build_encoder(context, get_heartbeat_topic(config), HeartbeatEncoder::new)),
            transactions: (config.transactions.enabled)
                .then(|| build_encoder(context, get_transaction_topic(config), TransactionEncoder::new)),
            messages: has_messages
                .then(|| build_encoder(context, get_message_topic(config), LogicalMessageEncoder::new)),
            message_router: config
                .outbox
                .find_message_router()
                .map(|router| OutboxEventBuilder::from_messages(router, &options)),
            watermarks: (config.watermarks.as_ref())
                .map(|_| (get_watermark_topic(&context.pipeline), WatermarkEncoder::new(&config.messages))),
        }
    }
}

fn build_encoder<T>(
    context: &SequencerContext,
    topic: RoutedTopic,
    create_encoder: fn(MetadataTopic) -> T,
) -> (String, T) {
    let encoder = create_encoder(MetadataTopic {
        pipeline: &context.pipeline,
        database: &context.database,
        options: &context.config.get_message_options(&context.config.events),
        schema_prefix: topic.schema_prefix.as_deref(),
        key_constants: &topic.key_constants,
    });
    (topic.name, encoder)
}
