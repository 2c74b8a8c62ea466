//! The settings of one table: which rows and columns are sent, to which topic, and how it is loaded.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::values;
use crate::model::mask::Mask;
use crate::model::message_options::*;
use crate::model::topic_template::TopicTemplate;

/// Appends an override for each of the `[messages]` settings to the section's own keys.
macro_rules! declare_table_config {($($(#[$doc:meta])* $key:ident: $key_type:ty = $default:expr => $effect:ident,)+) => {
    /// Settings for one table.
    #[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
    #[serde(default, deny_unknown_fields)]
    pub struct TableConfig {
        /// The only columns that are sent to Kafka.
        pub columns: Option<Vec<String>>,
        /// Columns that are never sent to Kafka, even if the publication includes them.
        pub never: Vec<String>,
        /// Where `never` and `columns` are enforced. With "pgsluice", `apply` gives the publication no column list.
        pub withhold_in: WithholdIn,
        /// Columns that are sent masked: "hmac", "redact", or "last:4" for the last four characters.
        #[serde(deserialize_with = "values::deserialize_unsalted_masks")]
        #[schemars(with = "BTreeMap<String, String>")]
        pub mask: BTreeMap<String, Mask>,
        /// The rows that are sent, as an SQL condition. `apply` makes it the publication's row filter.
        #[serde(rename = "where")]
        pub filter: Option<String>,
        /// How `apply` may change the replica identity if `where`, `topic` or `partition_by` uses a column that it lacks.
        pub identity: IdentityMode,
        /// The topic's name, with the placeholders {name}, {schema} and {table}. With {a_column} of the replica identity,
        /// each value of that column (a tenant) has its own topic.
        #[schemars(with = "Option<String>")]
        pub topic: Option<TopicTemplate>,
        /// Constant text fields that are added to each key and row, so that the keys of different shards do not collide.
        pub constants: BTreeMap<String, String>,
        /// The columns of a record's key, instead of the primary key's.
        pub key: Vec<String>,
        /// The columns whose values select a record's partition, instead of its key.
        pub partition_by: Vec<String>,
        /// If true, `partition_by` may have columns outside the key. An update of one is then a delete in one partition
        /// and a create in another.
        pub allow_partition_moves: bool,
        /// Operations that produce no record.
        pub skip: Vec<PublishOperation>,
        /// If true, an update that changes no sent column produces no record. It requires REPLICA IDENTITY FULL.
        pub skip_unchanged: bool,
        /// If false, no tombstone follows a delete.
        pub tombstones: bool,
        /// What a TRUNCATE sends.
        pub truncate: TruncateMode,
        /// If false, only a streamed DELETE deletes a row from the topic: no TRUNCATE, repair or resync does.
        pub sweep: bool,
        /// If false, a table that joins a running pipeline is not loaded.
        pub load_new_tables: bool,
        /// If true, every start of `run` sends all rows again.
        pub load_at_start: bool,
        /// If false, the rows that exist when the pipeline first streams the table are not sent.
        pub load: bool,
        /// When to reload the table after a change that produces no events, such as a new row filter.
        pub reload: ReloadMode,
        /// If true, rows that are removed without a DELETE, as by TRUNCATE or a dropped partition, stay in the topic. If
        /// false, they are deleted. If it is not set, a published TRUNCATE deletes them and the other cases make the table
        /// stale.
        pub archive: Option<bool>,
        /// Columns that are encoded as PostgreSQL's text, regardless of their type.
        pub text: Vec<String>,
        /// Overrides `topics.partitions`.
        #[serde(deserialize_with = "values::deserialize_optional_positive")]
        #[schemars(range(min = 1))]
        pub partitions: Option<i32>,
        /// Overrides `topics.replication_factor`.
        #[serde(deserialize_with = "values::deserialize_optional_positive")]
        #[schemars(range(min = 1))]
        pub replication_factor: Option<i32>,
        /// Topic settings that override `topics.config`.
        #[serde(deserialize_with = "values::deserialize_properties")]
        #[schemars(with = "BTreeMap<String, values::PropertyValue>")]
        pub config: BTreeMap<String, String>,
        $(
            #[doc = concat!("Overrides `messages.", stringify!($key), "`.")]
            pub $key: Option<$key_type>,
        )+
    }

    static DEFAULT_TABLE_CONFIG: TableConfig = TableConfig {
        columns: None,
        never: Vec::new(),
        withhold_in: WithholdIn::Postgres,
        mask: BTreeMap::new(),
        filter: None,
        identity: IdentityMode::Keep,
        topic: None,
        constants: BTreeMap::new(),
        key: Vec::new(),
        partition_by: Vec::new(),
        allow_partition_moves: false,
        skip: Vec::new(),
        skip_unchanged: false,
        tombstones: true,
        truncate: TruncateMode::Deletes,
        sweep: true,
        load_new_tables: true,
        load_at_start: false,
        load: true,
        reload: ReloadMode::Auto,
        archive: None,
        text: Vec::new(),
        partitions: None,
        replication_factor: None,
        config: BTreeMap::new(),
        $($key: None,)+
    };

    impl TableConfig {
        pub(super) fn override_message_options(&self, options: &mut MessageOptions) {
            $(
                if let Some(value) = &self.$key {
                    options.$key.clone_from(value);
                }
            )+
        }
    }
}}
with_message_settings!(declare_table_config);

impl Default for TableConfig {
    fn default() -> Self {
        DEFAULT_TABLE_CONFIG.clone()
    }
}

impl TableConfig {
    /// If so, a new column is withheld until the config names it.
    pub fn is_closed_to_new_columns(&self) -> bool {
        self.columns.is_some() || !self.never.is_empty()
    }

    /// Whether a repair starts without a `resync`.
    pub fn reloads_automatically(&self) -> bool {
        self.reload == ReloadMode::Auto
    }

    pub fn has_rules(&self) -> bool {
        self.is_closed_to_new_columns() || !self.mask.is_empty() || self.filter.is_some()
    }

    /// Yields each setting that names a column, with that column.
    pub fn list_named_columns(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let lists = [
            ("columns", self.columns.as_deref().unwrap_or_default()),
            ("never", &self.never),
            ("text", &self.text),
            ("key", &self.key),
            ("partition_by", &self.partition_by),
        ];
        let listed =
            lists.into_iter().flat_map(|(setting, names)| names.iter().map(move |name| (setting, name.as_str())));
        let masked = self.mask.keys().map(|name| ("mask", name.as_str()));
        listed
            .chain(masked)
            .chain(self.topic.as_ref().and_then(TopicTemplate::get_tenant_column).map(|name| ("topic", name)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PublishOperation {
    Insert,
    Update,
    Delete,
    Truncate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TruncateMode {
    /// A delete for each row, or one `t` event if the table has no key.
    Deletes,
    /// One `t` event with a null key. The topic is not compacted.
    Event,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReloadMode {
    /// Immediately.
    Auto,
    /// On `resync`. Until then the table is stale.
    Manual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum IdentityMode {
    /// Do not change it.
    Keep,
    /// Build a unique index on the key and those columns, and make it the replica identity.
    Index,
    /// Set it to FULL, which writes whole old rows to the WAL and excludes a column list.
    Full,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WithholdIn {
    /// In the publication's column list, where PostgreSQL allows one. Some DDL on the table then fails.
    Postgres,
    /// In the pgsluice process only, which receives the values and discards them.
    Pgsluice,
}
