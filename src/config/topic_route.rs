//! One entry of `topics.routes`, which renames the topics that match a pattern.

use schemars::JsonSchema;
use serde::Deserialize;

use super::values::CheckedEntry;
use crate::model::pattern::RoutePattern;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TopicRouteConfig {
    /// A regular expression that must match the topic's whole name.
    #[serde(rename = "match")]
    #[schemars(with = "String")]
    pub pattern: RoutePattern,
    /// The new name, in which `$1` is the first group of `match`.
    pub topic: String,
    /// If true, the topic is treated as shared by several tables even while it has only one.
    #[serde(default)]
    pub shared: bool,
    /// If true, the Debezium dialect names the schemas after the new topic.
    #[serde(default)]
    pub rename_schemas: bool,
    /// A string field that is added to each key. It holds the topic's previous name, so that tables have distinct keys.
    #[serde(default)]
    pub key_field: Option<String>,
    /// If this matches the previous name, `key_field` holds `key_value` instead.
    #[serde(default)]
    #[schemars(with = "Option<String>")]
    pub key_match: Option<RoutePattern>,
    /// The value of `key_field`, in which `$1` is the first group of `key_match`.
    #[serde(default)]
    pub key_value: Option<String>,
}

impl CheckedEntry for TopicRouteConfig {
    fn find_mistake(&self) -> Option<&'static str> {
        match (&self.key_match, &self.key_value) {
            _ if !self.pattern.can_expand(&self.topic) => Some("a `topic` in which each `$` names a group of `match`"),
            (None, None) => None,
            (Some(pattern), Some(value)) if self.key_field.is_some() => {
                (!pattern.can_expand(value)).then_some("a `key_value` in which each `$` names a group of `key_match`")
            }
            _ => Some("`key_match` and `key_value` together, and with `key_field`"),
        }
    }
}
