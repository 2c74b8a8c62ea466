//! The `[outbox]` section: events that applications publish, as logical messages or as rows of an outbox table.

use schemars::JsonSchema;
use serde::Deserialize;

use super::values::{CheckedEntry, deserialize_checked_entries};
use crate::model::outbox_router::OutboxRouter;
use crate::model::pattern::PatternList;
use crate::model::row::TableName;

/// Events that applications emit with `pg_logical_emit_message`, from PostgreSQL 14, or insert into an outbox table.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OutboxConfig {
    /// A message with exactly one of these prefixes is sent to the topic `<name>.outbox`.
    pub prefixes: Vec<String>,
    /// A message whose prefix matches one of these patterns is sent to `<prefix>.message`, in Debezium's format.
    #[schemars(with = "Vec<String>")]
    pub include_prefixes: PatternList,
    /// Exceptions to `include_prefixes`.
    #[schemars(with = "Vec<String>")]
    pub exclude_prefixes: PatternList,
    /// A table uses the first router that matches it.
    #[serde(deserialize_with = "deserialize_checked_entries")]
    pub routers: Vec<OutboxRouter>,
}

impl OutboxConfig {
    pub fn find_table_router(&self, table: &TableName) -> Option<&OutboxRouter> {
        self.routers.iter().find(|router| router.tables.is_match(&table.to_unquoted()))
    }

    pub fn find_message_router(&self) -> Option<&OutboxRouter> {
        self.routers.iter().find(|router| router.messages)
    }

    pub fn is_prefix_included(&self, prefix: &[u8]) -> bool {
        let prefix = String::from_utf8_lossy(prefix);
        self.include_prefixes.is_match(&prefix) && !self.exclude_prefixes.may_match(&prefix)
    }
}

impl CheckedEntry for OutboxRouter {
    fn find_mistake(&self) -> Option<&'static str> {
        if self.tables.is_empty() && !self.messages {
            Some("each router `tables` or `messages = true`")
        } else {
            (!self.pattern.can_expand(&self.topic)).then_some("a `topic` in which each `$` names a group of `match`")
        }
    }
}
