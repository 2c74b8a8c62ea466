//! What the `[rules]` section does to a table and its columns. It is stored, so that those rules follow a rename and so
//! that a config which lacks one is refused.

use super::row::TableName;

/// A published table that is not sent.
#[derive(Clone, Debug, PartialEq)]
pub struct ExcludedTable {
    pub oid: u32,
    pub name: TableName,
    /// The name for which the rule applies: an earlier one after a rename, or that of a partition's ancestor.
    pub matched_name: TableName,
    /// The key in `[rules]`.
    pub rule_key: String,
}

impl ExcludedTable {
    /// True if an exclude list matches it, and false if an include list omits it.
    pub fn is_listed(&self) -> bool {
        self.rule_key.starts_with("exclude_")
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PatternBinding {
    /// The keys in `[rules]` that were set.
    pub rule_keys: Vec<String>,
    pub protected_columns: Vec<ProtectedColumn>,
}

/// A column that `[rules]` withholds or masks.
#[derive(Clone, Debug, PartialEq)]
pub struct ProtectedColumn {
    pub number: i16,
    /// The `schema.table.column` for which the rule applies.
    pub matched_name: String,
    /// The key in `[rules]`.
    pub rule_key: String,
    /// The rule applies only to the value, and the key has the column unmasked.
    pub is_exempt_in_key: bool,
}

impl PatternBinding {
    pub fn find_column(&self, number: i16) -> Option<&ProtectedColumn> {
        self.protected_columns.iter().find(|column| column.number == number)
    }

    pub fn is_exempt_in_key(&self, number: i16) -> bool {
        self.find_column(number).is_some_and(|column| column.is_exempt_in_key)
    }

    /// Whether the column is among the definition's columns only because the key needs it.
    pub fn is_key_only(&self, number: i16) -> bool {
        self.find_column(number).is_some_and(|column| column.is_exempt_in_key && column.rule_key != "masks")
    }

    pub fn iter_key_only_numbers(&self) -> impl Iterator<Item = i16> {
        self.protected_columns.iter().map(|column| column.number).filter(|&number| self.is_key_only(number))
    }

    /// Whether removing `rule_key` from what it restricted is deliberate: an include list that is still set has been
    /// extended, which a missing or truncated file cannot do.
    pub fn is_extended_list(&self, rule_key: &str) -> bool {
        rule_key.starts_with("include_") && self.rule_keys.iter().any(|key| key == rule_key)
    }
}
