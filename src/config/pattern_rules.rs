//! The `[rules]` section: rules that select schemas, tables and columns by regular expression.

use schemars::JsonSchema;
use serde::Deserialize;

use super::values::{CheckedEntry, deserialize_checked_entries};
use crate::model::mask::Mask;
use crate::model::pattern::PatternList;

/// Rules for all tables, including future ones. Each pattern is a regular expression that must match the whole name,
/// in any case.
#[derive(Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PatternRules {
    /// If set, only tables in these schemas are sent.
    #[schemars(with = "Option<Vec<String>>")]
    pub include_schemas: Option<PatternList>,
    /// No table in these schemas is sent.
    #[schemars(with = "Vec<String>")]
    pub exclude_schemas: PatternList,
    /// If set, only these tables are sent. The name is `schema.table`.
    #[schemars(with = "Option<Vec<String>>")]
    pub include_tables: Option<PatternList>,
    /// These tables are not sent.
    #[schemars(with = "Vec<String>")]
    pub exclude_tables: PatternList,
    /// If set, only these columns are sent. The name is `schema.table.column`.
    #[schemars(with = "Option<Vec<String>>")]
    pub include_columns: Option<PatternList>,
    /// These columns are not sent.
    #[schemars(with = "Vec<String>")]
    pub exclude_columns: PatternList,
    /// The first mask that matches a column applies to it.
    #[serde(deserialize_with = "deserialize_checked_entries")]
    pub masks: Vec<MaskRule>,
    /// If true, a key column that this section excludes or masks is still sent in the key, unmasked.
    pub exempt_keys: bool,
}

#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MaskRule {
    /// Patterns of `schema.table.column`.
    #[schemars(with = "Vec<String>")]
    pub columns: PatternList,
    /// "hmac", "redact", "last:4", "first:4", "stars:8", "hash:SHA-256" or "java-hash:SHA-256".
    #[schemars(with = "String")]
    pub mask: Mask,
    /// The secret that "hash" and "java-hash" prepend to a value.
    #[serde(default)]
    pub salt: Option<String>,
    /// If true, a matching column that does not hold text is sent unmasked.
    #[serde(default)]
    pub text_only: bool,
}

impl CheckedEntry for MaskRule {
    fn find_mistake(&self) -> Option<&'static str> {
        let has_salt = self.salt.as_ref().is_some_and(|salt| !salt.is_empty());
        match self.mask {
            Mask::Hash(_) => (!has_salt).then_some(r#"a `salt` for each "hash" or "java-hash" mask"#),
            _ => has_salt.then_some(r#"a `salt` only for a "hash" or "java-hash" mask"#),
        }
    }
}

impl PatternRules {
    /// Yields the key and the patterns of each list that restricts anything.
    pub fn iter_lists(&self) -> impl Iterator<Item = (&'static str, &PatternList)> {
        let include_lists = [
            ("include_schemas", &self.include_schemas),
            ("include_tables", &self.include_tables),
            ("include_columns", &self.include_columns),
        ];
        let other_lists = [
            ("exclude_schemas", &self.exclude_schemas),
            ("exclude_tables", &self.exclude_tables),
            ("exclude_columns", &self.exclude_columns),
        ];
        let other_lists = other_lists.into_iter().chain(self.masks.iter().map(|rule| ("masks", &rule.columns)));
        let include_lists = include_lists.into_iter().filter_map(|(key, list)| Some((key, list.as_ref()?)));
        include_lists.chain(other_lists.filter(|(_, list)| !list.is_empty()))
    }

    pub fn is_empty(&self) -> bool {
        self.iter_lists().next().is_none()
    }

    pub fn has_column_rules(&self) -> bool {
        self.include_columns.is_some() || !self.exclude_columns.is_empty() || !self.masks.is_empty()
    }
}
