//! Reads the cluster's defaults for a new topic, so that pgsluice's own settings never weaken them.

use std::collections::BTreeMap;

use super::native::{Broker, ConfigResourceKind, NativeClient};

/// Each topic setting, with the broker setting that is its default.
const BROKER_SETTINGS: [(&str, &str); 4] = [
    ("min.insync.replicas", "min.insync.replicas"),
    ("max.message.bytes", "message.max.bytes"),
    ("min.compaction.lag.ms", "log.cleaner.min.compaction.lag.ms"),
    ("max.compaction.lag.ms", "log.cleaner.max.compaction.lag.ms"),
];

/// By topic setting. Empty if this user may not read them.
#[derive(Default)]
pub struct TopicDefaults(pub BTreeMap<String, String>);

impl TopicDefaults {
    /// Needs DescribeConfigs on `topic`, and no ACL on the cluster.
    pub fn from_topic(client: &NativeClient, topic: &str) -> Option<Self> {
        client.describe_inherited_config(topic).ok().filter(|settings| !settings.is_empty()).map(Self)
    }

    pub fn from_broker(client: &NativeClient, broker: &Broker) -> Option<Self> {
        let mut settings = read_broker_config(client, broker)?;
        let defaults =
            BROKER_SETTINGS.iter().filter_map(|&(name, source)| Some((name.into(), settings.remove(source)?)));
        Some(Self(defaults.collect()))
    }

    pub fn get_number(&self, name: &str) -> Option<u64> {
        self.0.get(name)?.parse().ok()
    }
}

/// None if this user lacks DescribeConfigs on the cluster.
pub fn read_broker_config(client: &NativeClient, broker: &Broker) -> Option<BTreeMap<String, String>> {
    client.describe_configs(ConfigResourceKind::Broker, &[broker.id.to_string()]).ok()?.pop()?.ok()
}
