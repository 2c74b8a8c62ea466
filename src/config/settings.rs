//! Every setting, with its default. The comments on fields become `schemas/config.json`, which editors show.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::auth::{self, AuthConfig};
use super::events::{HeartbeatsConfig, TransactionsConfig, build_events_schema};
use super::outbox::OutboxConfig;
use super::pattern_rules::PatternRules;
use super::registry::RegistryConfig;
use super::sections::TableSections;
use super::source_locations::SourceLocations;
use super::table::PublishOperation;
use super::topic_route::TopicRouteConfig;
use super::watermarks::WatermarksConfig;
use super::{TableConfig, values};
use crate::error::Error;
use crate::model::delivery_mode::DeliveryMode;
use crate::model::message_options::{MessageDialect, MessageOptions};
use crate::model::pattern::NamePattern;
use crate::model::row::TableName;

/// Identifiers can be enumerated, so a masked one is protected only by the secrecy of the key.
const MIN_HMAC_KEY_BYTES: usize = 16;

/// The settings of one pgsluice pipeline.
#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "pgsluice.toml")]
pub struct Config {
    /// The pipeline's name, which determines its slot, topics and transactional id. The default is the database's name.
    #[serde(deserialize_with = "values::deserialize_name")]
    pub name: Option<String>,
    /// The address at which `run` serves metrics, status and schemas.
    #[serde(deserialize_with = "values::deserialize_listen")]
    pub listen: SocketAddr,
    pub postgres: PostgresConfig,
    pub kafka: KafkaConfig,
    pub publication: PublicationConfig,
    pub registry: RegistryConfig,
    pub topics: TopicsConfig,
    pub messages: Arc<MessageOptions>,
    /// Which events the tables send. A table's section overrides each key.
    #[schemars(schema_with = "build_events_schema")]
    pub events: TableConfig,
    pub transactions: TransactionsConfig,
    pub heartbeats: HeartbeatsConfig,
    pub watermarks: Option<WatermarksConfig>,
    pub rules: PatternRules,
    pub outbox: OutboxConfig,
    pub load: LoadConfig,
    pub masks: MasksConfig,
    /// Settings for individual tables, by name as in SQL: `[tables."public.orders"]`. A `*` matches any text.
    #[schemars(with = "BTreeMap<String, TableConfig>")]
    pub tables: TableSections,
    #[serde(skip)]
    pub source_locations: SourceLocations,
    /// The tables that `run --table` names.
    #[serde(skip)]
    pub flag_tables: Vec<TableName>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            name: None,
            listen: (Ipv4Addr::LOCALHOST, 8432).into(),
            postgres: PostgresConfig::default(),
            kafka: KafkaConfig::default(),
            publication: PublicationConfig::default(),
            registry: RegistryConfig::default(),
            topics: TopicsConfig::default(),
            messages: Arc::default(),
            events: TableConfig::default(),
            transactions: TransactionsConfig::default(),
            heartbeats: HeartbeatsConfig::default(),
            watermarks: None,
            rules: PatternRules::default(),
            outbox: OutboxConfig::default(),
            load: LoadConfig::default(),
            masks: MasksConfig::default(),
            tables: TableSections::default(),
            source_locations: SourceLocations::default(),
            flag_tables: Vec::new(),
        }
    }
}

impl Config {
    /// Returns the section that names `table`, or else the longest pattern that matches it.
    pub fn find_section(&self, table: &TableName) -> Option<&TableName> {
        self.tables.find_section(table)
    }

    /// A section's settings, or the defaults.
    pub fn get_section_config(&self, section: Option<&TableName>) -> &TableConfig {
        section.and_then(|section| self.tables.get(section)).unwrap_or(&self.events)
    }

    pub fn get_table_config(&self, name: &TableName) -> &TableConfig {
        self.get_section_config(self.find_section(name))
    }

    /// Returns `[messages]`, with the overrides of `table`.
    pub fn get_message_options(&self, table: &TableConfig) -> Arc<MessageOptions> {
        let mut options = MessageOptions::clone(&self.messages);
        table.override_message_options(&mut options);
        if options.is_debezium() && options.server_name.is_none() {
            options.server_name.clone_from(&self.topics.prefix);
        }
        options.remove_redundant_settings();
        if options == *self.messages { self.messages.clone() } else { Arc::new(options) }
    }

    /// Whether any table may have Debezium's dialect.
    pub fn has_debezium_dialect(&self) -> bool {
        self.messages.is_debezium() || self.tables.values().any(|table| table.dialect == Some(MessageDialect::Debezium))
    }

    /// Prefixes the cause with the file and the line of `key`, or else of `section`.
    pub fn add_source_location(&self, section: &TableName, key: &str, error: Error) -> Error {
        self.source_locations.add_to_error(section, key, error)
    }

    pub fn get_hmac_key(&self) -> Option<&[u8]> {
        self.masks.hmac_key.as_deref().map(str::as_bytes).filter(|key| key.len() >= MIN_HMAC_KEY_BYTES)
    }

    /// Empty until the pipeline has derived its default.
    pub fn get_pipeline_name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    pub fn get_topic_prefix(&self) -> &str {
        self.topics.prefix.as_deref().unwrap_or(self.get_pipeline_name())
    }

    pub fn get_topic_delimiter(&self) -> &str {
        self.topics.delimiter.as_deref().unwrap_or(".")
    }

    /// Whether anything restricts the tables, rows or columns that are sent.
    pub fn has_rules(&self) -> bool {
        self.has_section_rules() || !self.rules.is_empty()
    }

    /// If so, a new table is held until a section matches it.
    pub fn has_section_rules(&self) -> bool {
        self.tables.has_rules
    }

    /// True for a missing or truncated file, too.
    pub fn has_no_tables_or_rules(&self) -> bool {
        self.tables.is_empty() && self.rules.is_empty()
    }
}

/// The source database.
#[derive(Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PostgresConfig {
    /// A URL or keyword string, as for psql. Omitted parts come from the PG* environment variables and .pgpass.
    pub url: String,
    /// The password, normally as `${VARIABLE}`. Unlike one in `url`, it needs no escaping.
    pub password: Option<String>,
    /// A file that holds the password.
    pub password_file: Option<PathBuf>,
    /// A token that expires, instead of a password. It is sent only over TLS.
    #[serde(deserialize_with = "auth::deserialize_postgres_auth")]
    pub auth: Option<AuthConfig>,
    /// Create the slot even though `max_slot_wal_keep_size` is unlimited, which lets the slot fill the server's disk.
    pub unbounded_wal: bool,
    /// Accept a major version that this release was not tested on. Its catalog may publish rows in ways that pgsluice
    /// misreads.
    pub allow_untested_version: bool,
}

/// The Kafka cluster.
#[derive(Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct KafkaConfig {
    /// The bootstrap brokers as `host:port`, separated by commas.
    pub brokers: Option<String>,
    /// "idempotent" has a lower latency and weaker guarantees. It can be changed at any restart.
    pub delivery: DeliveryMode,
    /// A token that expires, for SASL/OAUTHBEARER. `security.protocol` is then SASL_SSL by default.
    #[serde(deserialize_with = "auth::deserialize_auth")]
    pub auth: Option<AuthConfig>,
    /// Client properties, by librdkafka's names.
    #[serde(deserialize_with = "values::deserialize_properties")]
    #[schemars(with = "BTreeMap<String, values::PropertyValue>")]
    pub properties: BTreeMap<String, String>,
    /// Client properties whose values are in files: `"sasl.password" = "/run/secrets/kafka"`. These override
    /// `properties`.
    pub property_files: BTreeMap<String, PathBuf>,
}

/// The publication that the pipeline streams.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PublicationConfig {
    /// The publication's name. If the config has tables, the default is the slot's name.
    pub name: Option<String>,
    /// The operations that `apply` publishes. The default is those of the existing publication, or else all.
    pub publish: Option<Vec<PublishOperation>>,
    /// Whether `apply` publishes partitions as their root table. The default is the existing publication's setting, or
    /// else true.
    pub via_partition_root: Option<bool>,
    /// The tables that `apply` publishes.
    pub tables: PublicationTables,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PublicationTables {
    /// Those that a section names or matches.
    #[default]
    Sections,
    /// All that `[rules]` does not exclude.
    Rules,
    /// Those of the existing publication, which `apply` does not alter. A missing one is created as for "rules".
    Existing,
}

/// The secret key of the `hmac` mask.
#[derive(Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct MasksConfig {
    /// At least 16 bytes. The default is the environment variable PGSLUICE_HMAC_KEY.
    pub hmac_key: Option<String>,
    /// A file that holds the key. It overrides `hmac_key`.
    pub hmac_key_file: Option<PathBuf>,
}

/// The names and keys of topics, and the settings of new ones. An existing topic is not changed.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TopicsConfig {
    /// The start of each table's topic name, which then has `_` for each character that Kafka forbids. The default is
    /// the pipeline's name.
    #[serde(deserialize_with = "values::deserialize_topic_name")]
    pub prefix: Option<String>,
    /// What separates the prefix, the schema and the table in a topic's name. The default is ".".
    #[serde(deserialize_with = "values::deserialize_topic_name")]
    pub delimiter: Option<String>,
    /// Each route that matches renames a topic, in this order.
    #[serde(deserialize_with = "values::deserialize_checked_entries")]
    pub routes: Vec<TopicRouteConfig>,
    /// Patterns of `schema.table.column`. The columns that match form their table's key, in this order.
    #[schemars(with = "Vec<String>")]
    pub key_columns: Vec<NamePattern>,
    /// The partition count for each table with a key. The default is the broker's.
    #[serde(deserialize_with = "values::deserialize_optional_positive")]
    #[schemars(range(min = 1))]
    pub partitions: Option<i32>,
    /// The replication factor. The default is the broker's.
    #[serde(deserialize_with = "values::deserialize_optional_positive")]
    #[schemars(range(min = 1))]
    pub replication_factor: Option<i32>,
    /// Topic settings, by Kafka's names. These override pgsluice's defaults.
    #[serde(deserialize_with = "values::deserialize_properties")]
    #[schemars(with = "BTreeMap<String, values::PropertyValue>")]
    pub config: BTreeMap<String, String>,
    /// If false, no topic is created, and a missing one blocks the pipeline.
    pub create: bool,
    /// The maximum number of tenant topics per table. Exceeding it blocks the pipeline.
    #[serde(deserialize_with = "values::deserialize_positive")]
    #[schemars(range(min = 1))]
    pub max_per_table: usize,
    /// The maximum number of streamed tables, each of which has a topic. Exceeding it blocks the pipeline.
    #[serde(deserialize_with = "values::deserialize_positive")]
    #[schemars(range(min = 1))]
    pub max_tables: usize,
    /// The cluster's quota of compacted partitions, which `plan` and the first start check. The default is 120 on MSK
    /// Serverless, and unlimited elsewhere.
    #[serde(deserialize_with = "values::deserialize_optional_positive")]
    #[schemars(range(min = 1))]
    pub max_compacted_partitions: Option<usize>,
    /// The same for all other partitions. The default is 2400 on MSK Serverless.
    #[serde(deserialize_with = "values::deserialize_optional_positive")]
    #[schemars(range(min = 1))]
    pub max_uncompacted_partitions: Option<usize>,
}

impl Default for TopicsConfig {
    fn default() -> Self {
        Self {
            prefix: None,
            delimiter: None,
            routes: Vec::new(),
            key_columns: Vec::new(),
            partitions: None,
            replication_factor: None,
            config: BTreeMap::new(),
            create: true,
            max_per_table: 1000,
            max_tables: 20_000,
            max_compacted_partitions: None,
            max_uncompacted_partitions: None,
        }
    }
}

/// Limits on loads, which read the existing rows of a table.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LoadConfig {
    /// The number of connections that read concurrently.
    #[serde(deserialize_with = "values::deserialize_positive")]
    #[schemars(range(min = 1))]
    pub workers: usize,
    /// The limit for all workers together. The default is no limit.
    #[serde(deserialize_with = "values::deserialize_optional_positive")]
    #[schemars(range(min = 1))]
    pub max_rows_per_second: Option<u64>,
    /// Where `verify`, repairs and sweeps write temporary files. The default is `TMPDIR`, or else `/var/tmp`.
    pub spill_directory: Option<PathBuf>,
    /// The memory that a comparison fills before it writes temporary files.
    #[serde(deserialize_with = "values::deserialize_positive")]
    #[schemars(range(min = 1))]
    pub spill_after_megabytes: usize,
    /// The limit on the size of all temporary files together. The default is no limit.
    #[serde(deserialize_with = "values::deserialize_optional_positive")]
    #[schemars(range(min = 1))]
    pub max_spill_megabytes: Option<u64>,
}

impl Default for LoadConfig {
    fn default() -> Self {
        Self {
            workers: 2,
            max_rows_per_second: None,
            spill_directory: None,
            spill_after_megabytes: 64,
            max_spill_megabytes: None,
        }
    }
}
