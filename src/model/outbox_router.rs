//! One entry of `outbox.routers`. The doc comments become the descriptions in `schemas/config.json`.

use schemars::JsonSchema;
use serde::Deserialize;

use super::pattern::{PatternList, RoutePattern};

/// Sends each inserted row as one event, to a topic that one of its columns selects.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OutboxRouter {
    /// Patterns of `schema.table`.
    #[schemars(with = "Vec<String>")]
    pub tables: PatternList,
    /// If true, each message that `include_prefixes` selects is a JSON object, and is routed like a row.
    pub messages: bool,
    /// The column that becomes the header `id`.
    pub id_column: String,
    /// The column that becomes the record's key.
    pub key_column: String,
    /// The column that becomes the record's value.
    pub payload_column: String,
    /// The column whose value selects the topic.
    pub route_column: String,
    /// A timestamp column that becomes the record's timestamp.
    pub timestamp_column: Option<String>,
    /// An integer column that becomes the version of the envelope's schema.
    pub version_column: Option<String>,
    /// A regular expression for the value of `route_column`. A value that does not match is the topic's name.
    #[serde(rename = "match")]
    #[schemars(with = "String")]
    pub pattern: RoutePattern,
    /// The topic's name, in which `$1` is the first group of `match`.
    pub topic: String,
    /// Further columns that are sent.
    pub fields: Vec<OutboxField>,
    /// If true, an entry of `fields` whose column does not exist is ignored.
    pub skip_missing_fields: bool,
    /// What an UPDATE of the table causes. It is never sent.
    pub on_update: OutboxUpdateAction,
    /// If true, a payload that is a JSON object is sent as a structure, and not as a string.
    pub expand_json: bool,
    /// If true, an expanded payload keeps its null members.
    pub keep_nulls: bool,
    /// If true, an expanded payload keeps its empty arrays.
    pub keep_empty_arrays: bool,
    /// If true, a null or blank payload is sent as a tombstone.
    pub tombstone_on_empty: bool,
    /// If true, the value is the payload's text or bytes, whatever `messages.encoding` is.
    pub raw_payload: bool,
}

impl Default for OutboxRouter {
    fn default() -> Self {
        Self {
            tables: PatternList::default(),
            messages: false,
            id_column: "id".into(),
            key_column: "aggregateid".into(),
            payload_column: "payload".into(),
            route_column: "aggregatetype".into(),
            timestamp_column: None,
            version_column: None,
            pattern: RoutePattern::new("(?<routedByValue>.*)").expect("the default pattern is valid"),
            topic: "outbox.event.${routedByValue}".into(),
            fields: Vec::new(),
            skip_missing_fields: false,
            on_update: OutboxUpdateAction::Warn,
            expand_json: false,
            keep_nulls: false,
            keep_empty_arrays: false,
            tombstone_on_empty: false,
            raw_payload: false,
        }
    }
}

impl OutboxRouter {
    /// The topic's name, with the routing column in place of each group.
    pub fn describe_topic(&self) -> String {
        self.pattern.expand_replacement(&self.topic, |_| format!("{{{}}}", self.route_column)).unwrap_or_default()
    }

    /// Yields the columns that the table must have.
    pub fn iter_required_columns(&self) -> impl Iterator<Item = &str> {
        let fields = self.fields.iter().filter(|_| !self.skip_missing_fields).map(|field| &field.column);
        let columns = [&self.id_column, &self.key_column, &self.payload_column, &self.route_column].into_iter();
        columns.chain(&self.timestamp_column).chain(&self.version_column).chain(fields).map(String::as_str)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OutboxField {
    pub column: String,
    pub to: FieldPlacement,
    /// The name of the header or the field. The default is the column's.
    #[serde(default)]
    pub name: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FieldPlacement {
    /// A record header.
    Header,
    /// A field beside `payload`, which makes the value a structure.
    Envelope,
    /// The record's partition number.
    Partition,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OutboxUpdateAction {
    /// A warning in the log.
    Warn,
    /// The pipeline blocks.
    Block,
}
