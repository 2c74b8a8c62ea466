//! The `[messages]` settings. One list declares them for the config file, a table's section, the state and the policy.
//!
//! The state stores each setting that differs from its default, under its config key. So neither a key nor a default
//! may change once it is released.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use super::message_modes::*;

/// Calls `$callback` with every setting, as `key: Type = default => ChangeEffect`. The doc comments become the
/// descriptions in `schemas/config.json`.
macro_rules! with_message_settings {
    ($callback:ident) => {
        $callback! {
            /// The layout of a value. Changing it for a topic that has records requires `resync --purge`.
            format: MessageFormat = MessageFormat::Envelope => Purge,
            /// How times and timestamps are encoded in a value. Changing it reloads the tables that have such columns.
            timestamps: TimestampMode = TimestampMode::Micros => None,
            /// How values are serialized.
            encoding: MessageEncoding = MessageEncoding::Avro => NewTopics,
            /// How keys are serialized. The default is `encoding`.
            key_encoding: Option<MessageEncoding> = None => NewTopics,
            /// Whether each JSON value includes its schema.
            schemas: bool = false => NewTopics,
            /// Whether each JSON key includes its schema. The default is `schemas`.
            key_schemas: Option<bool> = None => NewTopics,
            /// Whose fields, schema names and types the messages have.
            dialect: MessageDialect = MessageDialect::Pgsluice => NewTopics,
            /// The record that a DELETE produces in the flat format.
            deletes: DeleteRecord = DeleteRecord::Row => Purge,
            /// Metadata that is added to a flat value, each as "PATH" or "PATH:NAME", such as "op" or "source.lsn:lsn".
            add_fields: Vec<String> = Vec::new() => Repair,
            /// Metadata that is added as headers, in the syntax of `add_fields`.
            add_headers: Vec<String> = Vec::new() => None,
            /// Top-level fields that are removed from a value. To withhold a column, use `never`.
            drop_fields: Vec<String> = Vec::new() => Repair,
            /// If it is not empty, the only top-level fields of a value.
            keep_fields: Vec<String> = Vec::new() => Repair,
            /// New names for top-level fields of a value, by their old names.
            rename_fields: BTreeMap<String, String> = BTreeMap::new() => Purge,
            /// New names for fields of a key, by their old names.
            rename_key_fields: BTreeMap<String, String> = BTreeMap::new() => NewTopics,
            /// The one top-level field that is sent as the whole value.
            value_field: Option<String> = None => Purge,
            /// The one field of the key that is sent as the whole key.
            key_field: Option<String> = None => NewTopics,
            /// The version of Debezium whose messages its dialect reproduces.
            debezium_version: DebeziumVersion = DebeziumVersion(3, 7) => Repair,
            /// In Debezium's dialect, `source.name` and the start of schema names. The default is the topics' prefix.
            server_name: Option<String> = None => NewTopics,
            /// In Debezium's dialect, the text that replaces `<server>.<schema>.<table>` in schema names.
            schema_prefix: Option<String> = None => NewTopics,
            /// How `numeric` and `money` are encoded.
            decimals: DecimalMode = DecimalMode::Precise => Repair,
            /// How dates and times without a zone are encoded in Debezium's dialect.
            time_precision: TimePrecisionMode = TimePrecisionMode::Adaptive => Repair,
            /// How `interval` is encoded in Debezium's dialect.
            intervals: IntervalMode = IntervalMode::Numeric => Repair,
            /// How `bytea` is encoded in Debezium's dialect.
            binary: BinaryMode = BinaryMode::Bytes => Repair,
            /// How `hstore` is encoded in Debezium's dialect.
            hstore: HstoreMode = HstoreMode::Json => Repair,
            /// The scale of `money` in Debezium's dialect.
            money_scale: u8 = 2 => Repair,
            /// In Debezium's dialect, whether a column of a type that it does not map is sent as bytes, or omitted.
            unknown_types: bool = false => Repair,
            /// How schema names are made valid for Avro in Debezium's dialect.
            schema_names: NameAdjustment = NameAdjustment::None => NewTopics,
            /// How field names are made valid for Avro in Debezium's dialect.
            field_names: NameAdjustment = NameAdjustment::None => NewTopics,
            /// In Debezium's dialect, whether records have the `__debezium.context.*` headers.
            context_headers: bool = true => None,
            /// In Debezium's dialect, the converter whose Avro schemas are reproduced.
            avro_converter: AvroConverter = AvroConverter::Confluent => NewTopics,
            /// In Debezium's dialect, where an Avro record has the id of its schema.
            avro_framing: AvroFraming = AvroFraming::Prefix => NewTopics,
        }
    };
}
pub(crate) use with_message_settings;

/// What a change of a setting requires of a topic that has records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ChangeEffect {
    /// Nothing, unless the policy finds that it alters a column's type.
    None,
    /// The rows are sent again.
    Repair,
    /// `resync --purge`, because no consumer reads both forms.
    Purge,
    /// A purge that recreates the topics, because the new encoders cannot write a delete for the old records.
    NewTopics,
}

macro_rules! declare_message_options {
    ($($(#[$doc:meta])* $key:ident: $key_type:ty = $default:expr => $effect:ident,)+) => {
        /// The structure of the records in the tables' topics.
        #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        pub struct MessageOptions {
            $($(#[$doc])* pub $key: $key_type,)+
        }

        impl Default for MessageOptions {
            fn default() -> Self {
                Self { $($key: $default,)+ }
            }
        }

        impl MessageOptions {
            /// Yields the key and the effect of each setting that differs in `other`.
            pub fn iter_changes(&self, other: &Self) -> impl Iterator<Item = (&'static str, ChangeEffect)> + use<> {
                [$((self.$key != other.$key).then_some((stringify!($key), ChangeEffect::$effect)),)+].into_iter().flatten()
            }
        }
    };
}
with_message_settings!(declare_message_options);

impl MessageOptions {
    /// The key of the first setting that differs in `other`, and whose change has at least `min_effect`.
    pub fn find_change(&self, other: &Self, min_effect: ChangeEffect) -> Option<&'static str> {
        self.iter_changes(other).find_map(|(key, effect)| (effect >= min_effect).then_some(key))
    }

    pub fn is_debezium(&self) -> bool {
        self.dialect == MessageDialect::Debezium
    }

    pub fn get_key_encoding(&self) -> MessageEncoding {
        self.key_encoding.unwrap_or(self.encoding)
    }

    pub fn has_key_schemas(&self) -> bool {
        self.key_schemas.unwrap_or(self.schemas)
    }

    /// Unsets each setting that repeats the one it defaults to, so that writing it out is not a change.
    pub fn remove_redundant_settings(&mut self) {
        self.key_encoding.take_if(|encoding| *encoding == self.encoding);
        self.key_schemas.take_if(|schemas| *schemas == self.schemas);
    }
}
