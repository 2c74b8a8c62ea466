//! A table's `[messages]` settings, by their config keys and values. A setting at its default is omitted, except for the
//! two that format 1 has always stored.

use std::sync::{Arc, LazyLock};

use serde::ser::Error;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

use super::convert::StoredForm;
use crate::model::message_options::MessageOptions;

const ALWAYS_STORED_KEYS: [&str; 2] = ["format", "timestamps"];

/// Shared by all tables that have no setting.
static DEFAULT_OPTIONS: LazyLock<Arc<MessageOptions>> = LazyLock::new(Arc::default);

/// An unknown key is an error: a release that ignored it would write other records into the table's topic.
#[derive(Default, Deserialize)]
pub struct MessageOptionsV1(Arc<MessageOptions>);

impl Serialize for MessageOptionsV1 {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let changed_keys = Vec::from_iter(self.0.iter_changes(&DEFAULT_OPTIONS).map(|(key, _)| key));
        let mut settings = serde_json::to_value(&self.0).map_err(S::Error::custom)?;
        if let Value::Object(settings) = &mut settings {
            settings
                .retain(|key, _| ALWAYS_STORED_KEYS.contains(&key.as_str()) || changed_keys.contains(&key.as_str()));
        }
        settings.serialize(serializer)
    }
}

impl StoredForm<Arc<MessageOptions>> for MessageOptionsV1 {
    fn from_runtime(options: &Arc<MessageOptions>) -> Self {
        Self(options.clone())
    }

    fn into_runtime(self) -> Arc<MessageOptions> {
        if self.0 == *DEFAULT_OPTIONS { DEFAULT_OPTIONS.clone() } else { self.0 }
    }
}
