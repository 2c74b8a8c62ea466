//! How rows and the checkpoint that covers them become durable.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DeliveryMode {
    /// Rows commit with their checkpoint in a Kafka transaction.
    #[default]
    Transactional,
    /// Rows are readable after one round trip, and the checkpoint follows. It needs no Kafka transactions.
    Idempotent,
}

/// Orders the writers of a pipeline where Kafka does not fence them. It is the server's time in Unix milliseconds at
/// which the writer held the leader lock, and above every earlier epoch in the state topic.
pub type Epoch = i64;
