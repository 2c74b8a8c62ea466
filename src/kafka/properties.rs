//! Builds librdkafka's properties for each kind of client. The user's override the defaults, and cannot override those
//! that delivery depends on.
//!
//! A property's value may be a secret, so errors name only the property.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;
use rdkafka::types::RDKafkaConfRes;

use super::token_login::TokenLogin;
use crate::config::AuthConfig;
use crate::error::{Error, ErrorCode, Result};

/// The largest record, unless `message.max.bytes` says otherwise. An update can carry a row of 8 MiB twice.
const MAX_RECORD_BYTES: usize = 20 << 20;
/// A producer's queue holds this many bytes, plus one record.
pub const QUEUE_BYTES: usize = 10 << 20;
/// librdkafka's default.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(60);
/// Longer than the election of a partition leader after a broker's crash.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(30);

const DEFAULT_PROPERTIES: &[(&str, &str)] = &[
    ("client.id", "pgsluice"),
    ("socket.keepalive.enable", "true"),
    // Half of this is also the interval between a new client's first connections.
    ("reconnect.backoff.ms", "20"),
    ("reconnect.backoff.max.ms", "2000"),
    // Topic creation waits for the metadata to propagate, so a topic that stays unknown has been deleted.
    ("topic.metadata.propagation.max.ms", "5000"),
    // Each partition has its own request, so with many partitions a batch fills slowly. A flush does not wait for this.
    ("linger.ms", "100"),
    ("compression.type", "lz4"),
    ("enable.metrics.push", "false"),
];

/// Without this mapping, the user's value and the default would both be set, in an unspecified order.
const PROPERTY_ALIASES: &[(&str, &str)] = &[
    ("compression.codec", "compression.type"),
    ("queue.buffering.max.ms", "linger.ms"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("topic.delivery.timeout.ms", "message.timeout.ms"),
    ("topic.message.timeout.ms", "message.timeout.ms"),
];

const COMMON_PROPERTIES: &[(&str, &str)] = &[("allow.auto.create.topics", "false")];

const PRODUCER_PROPERTIES: &[(&str, &str)] = &[
    ("acks", "all"),
    ("delivery.report.only.error", "false"),
    // `QUEUE_BYTES` limits the queue instead, because librdkafka's limit would never admit a larger record.
    ("queue.buffering.max.kbytes", "2147483647"),
    ("queue.buffering.max.messages", "0"),
];

const CONSUMER_PROPERTIES: &[(&str, &str)] = &[
    ("isolation.level", "read_committed"),
    ("enable.partition.eof", "true"),
    ("enable.auto.commit", "false"),
    ("auto.offset.reset", "error"),
    ("queued.max.messages.kbytes", "4096"),
    ("queued.min.messages", "10000"),
    // Counted before decompression. A broker always sends the first batch, however large.
    ("fetch.max.bytes", "1048576"),
    // Narrow rows compress tenfold, and each record of a fetch then takes some hundred bytes more.
    ("max.partition.fetch.bytes", "262144"),
    ("fetch.queue.backoff.ms", "2"),
    ("fetch.error.backoff.ms", "50"),
];

/// Properties that are set per client, aliases of those above, and ones that break delivery.
const OTHER_RESERVED_PROPERTIES: &[&str] = &[
    "auto.commit.enable",
    "enable.idempotence",
    "fetch.wait.max.ms",
    "group.id",
    "partitioner",
    "queuing.strategy",
    "request.required.acks",
    "topic.blacklist",
    "transactional.id",
];

pub struct ClientProperties {
    pub brokers: String,
    pub max_record_bytes: usize,
    pub token_login: Option<TokenLogin>,
    user_properties: BTreeMap<String, String>,
}

/// What one client is created from.
pub struct NativeConfig {
    properties: ClientConfig,
    pub token_login: Option<TokenLogin>,
}

impl Deref for NativeConfig {
    type Target = ClientConfig;

    fn deref(&self) -> &ClientConfig {
        &self.properties
    }
}

impl DerefMut for NativeConfig {
    fn deref_mut(&mut self) -> &mut ClientConfig {
        &mut self.properties
    }
}

impl ClientProperties {
    pub fn new(brokers: &str, user_properties: &BTreeMap<String, String>, auth: Option<&AuthConfig>) -> Result<Self> {
        if brokers.split(',').all(|broker| broker.trim().is_empty()) || brokers.contains('@') {
            return Err(Error::new(
                ErrorCode::ConfigInvalid,
                "the list of Kafka brokers is not valid",
                "give --brokers HOST:PORT, and any credentials in [kafka] properties",
            ));
        }
        user_properties.iter().try_for_each(|(name, value)| check_property(name, value))?;
        let get_canonical_name = |name: &str| {
            PROPERTY_ALIASES
                .iter()
                .find(|(alias, _)| *alias == name)
                .map_or(name, |(_, canonical)| canonical)
                .to_owned()
        };
        let mut user_properties: BTreeMap<_, _> =
            user_properties.iter().map(|(name, value)| (get_canonical_name(name), value.clone())).collect();
        let max_record_bytes = match user_properties.remove("message.max.bytes") {
            Some(bytes) => bytes.parse().map_err(|_| build_value_error("message.max.bytes"))?,
            None => MAX_RECORD_BYTES,
        };
        let token_login = TokenLogin::from_settings(auth, brokers, &mut user_properties)?;
        // The linked OpenSSL looks only in /usr/local/ssl. `probe` searches the distributions' locations, but ignores
        // OpenSSL's variables.
        let is_set = |variable| std::env::var_os(variable).is_some_and(|value| !value.is_empty());
        let has_ca = ["ssl.ca.location", "ssl.ca.pem"].iter().any(|name| user_properties.contains_key(*name));
        if !has_ca && !is_set("SSL_CERT_FILE") && !is_set("SSL_CERT_DIR") {
            user_properties.insert("ssl.ca.location".into(), "probe".into());
        }
        Ok(Self { brokers: brokers.to_owned(), max_record_bytes, token_login, user_properties })
    }

    pub fn get_transaction_timeout(&self) -> Duration {
        self.get_duration("transaction.timeout.ms").unwrap_or(TRANSACTION_TIMEOUT)
    }

    /// For delivery without transactions. It is always finite, though librdkafka takes zero for no timeout.
    pub fn get_delivery_timeout(&self) -> Duration {
        self.get_duration("message.timeout.ms").filter(|timeout| !timeout.is_zero()).unwrap_or(DELIVERY_TIMEOUT)
    }

    fn get_duration(&self, name: &str) -> Option<Duration> {
        self.user_properties.get(name)?.parse().ok().map(Duration::from_millis)
    }

    pub fn build_producer_config(&self, client_properties: &[(&str, &str)]) -> NativeConfig {
        let mut config = self.merge_properties(PRODUCER_PROPERTIES, client_properties);
        config.set("message.max.bytes", self.max_record_bytes.to_string());
        config
    }

    /// Whether the user's properties set the batch size.
    pub fn has_batch_size(&self) -> bool {
        self.user_properties.contains_key("batch.size") || self.user_properties.contains_key("batch.num.messages")
    }

    pub fn build_consumer_config(&self, client_properties: &[(&str, &str)]) -> NativeConfig {
        let mut config = self.merge_properties(CONSUMER_PROPERTIES, client_properties);
        config.set("receive.message.max.bytes", (2 * self.max_record_bytes).max(100_000_000).to_string());
        config
    }

    fn merge_properties(&self, role_properties: &[(&str, &str)], client_properties: &[(&str, &str)]) -> NativeConfig {
        let user_properties = self.user_properties.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let reserved_properties =
            [COMMON_PROPERTIES, role_properties, client_properties, &[("bootstrap.servers", &self.brokers)]].concat();
        let layers = DEFAULT_PROPERTIES.iter().copied().chain(user_properties).chain(reserved_properties);
        let properties = layers.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        NativeConfig { properties, token_login: self.token_login.clone() }
    }
}

fn check_property(name: &str, value: &str) -> Result<()> {
    let build_error = |reason: &str, mend: &str| {
        Err(Error::new(ErrorCode::ConfigInvalid, format!("the Kafka property {name} {reason}"), mend))
    };
    // librdkafka also accepts a topic-level property with the prefix `topic.`.
    let is_property = |reserved: &str| name == reserved || name.strip_prefix("topic.") == Some(reserved);
    if is_property("bootstrap.servers") || is_property("metadata.broker.list") {
        return build_error("would override --brokers", "remove it and set --brokers or [kafka] brokers");
    }
    let reserved_properties =
        [COMMON_PROPERTIES, PRODUCER_PROPERTIES, CONSUMER_PROPERTIES].into_iter().flatten().map(|(name, _)| name);
    if reserved_properties.chain(OTHER_RESERVED_PROPERTIES).any(|reserved| is_property(reserved)) {
        return build_error(
            "is reserved, because exactly-once delivery or the memory limit depends on it",
            "remove it",
        );
    }
    if name == "sasl.jaas.config" || name.starts_with("ssl.truststore.") {
        return build_error(
            "belongs to the Java client",
            "use librdkafka's sasl.username, sasl.password and ssl.ca.location",
        );
    }
    if name.starts_with("sasl.oauthbearer.") && name != "sasl.oauthbearer.config" {
        return build_error("belongs to librdkafka's own OAuth client", "remove it, and set kafka.auth");
    }
    match ClientConfig::new().set(name, value).create_native_config() {
        Ok(_) => Ok(()),
        Err(KafkaError::ClientConfig(RDKafkaConfRes::RD_KAFKA_CONF_UNKNOWN, ..)) => {
            build_error("is unknown", "use a name from librdkafka's CONFIGURATION.md")
        }
        Err(_) => Err(build_value_error(name)),
    }
}

fn build_value_error(name: &str) -> Error {
    Error::new(
        ErrorCode::ConfigInvalid,
        format!("the Kafka property {name} has a value that is not valid, or that this build does not support"),
        "see librdkafka's CONFIGURATION.md for its values",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_alias_overrides_the_default() {
        let user_properties =
            [("queue.buffering.max.ms".into(), "7".into()), ("compression.codec".into(), "zstd".into())];
        let config = ClientProperties::new("k:1", &user_properties.into(), None).unwrap().build_producer_config(&[]);
        assert_eq!((config.get("linger.ms"), config.get("compression.type")), (Some("7"), Some("zstd")));
        assert_eq!(config.get("compression.codec"), None);
    }

    #[test]
    fn errors_name_the_property_but_not_its_value() {
        for (name, reason) in [
            ("acks", "reserved"),
            ("topic.request.required.acks", "reserved"),
            ("transactional.id", "reserved"),
            ("bootstrap.servers", "--brokers"),
            ("sasl.jaas.config", "sasl.username"),
            ("sasl.oauthbearer.client.secret", "kafka.auth"),
            ("sasl.pasword", "unknown"),
            ("security.protocol", "not valid"),
            ("message.max.bytes", "not valid"),
        ] {
            let error = ClientProperties::new("k:1", &[(name.into(), "hunter2".into())].into(), None)
                .err()
                .unwrap()
                .to_string();
            assert!(error.contains(name) && error.contains(reason) && !error.contains("hunter2"), "{error}");
        }
    }
}
