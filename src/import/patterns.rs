//! Debezium's lists of regular expressions.

use fancy_regex::Regex;

use super::properties::PropertySet;
use crate::model::row::TableName;

/// Like Java's `matches`, the result matches only a whole text.
pub fn compile_pattern(pattern: &str) -> Option<Regex> {
    Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$"))).ok()
}

/// Splits at each comma that no backslash escapes.
pub fn split_patterns(text: &str) -> Vec<String> {
    let items = text.replace(r"\,", "\0");
    items.split(',').map(|item| item.trim().replace('\0', ",")).filter(|item| !item.is_empty()).collect()
}

pub fn check_patterns<'a>(set: &mut PropertySet, name: &str, patterns: impl IntoIterator<Item = &'a String>) {
    if let Some(index) = patterns.into_iter().position(|pattern| compile_pattern(pattern).is_none()) {
        set.refuse_property(name, format!("its pattern number {} is not a valid regular expression", index + 1));
    }
}

pub fn take_patterns(set: &mut PropertySet, name: &str) -> Vec<String> {
    let patterns = split_patterns(&set.take_text(name).unwrap_or_default());
    check_patterns(set, name, &patterns);
    patterns
}

pub fn take_pattern(set: &mut PropertySet, name: &str) -> Option<String> {
    let pattern = set.take_text(name);
    check_patterns(set, name, &pattern);
    pattern
}

/// Returns `schema.table` if `pattern` names just that table. People leave the dot unescaped.
pub fn to_table_name(pattern: &str) -> Option<String> {
    let name = pattern.trim_start_matches('^').trim_end_matches('$').replace(r"\.", ".");
    let is_identifier = |text: &str| {
        !text.is_empty() && text.chars().all(|character| character.is_alphanumeric() || "_-".contains(character))
    };
    name.split_once('.').is_some_and(|(schema, table)| is_identifier(schema) && is_identifier(table)).then_some(name)
}

/// The name of the config section of `table`, which is a result of [`to_table_name`].
pub fn to_section_name(table: &str) -> String {
    let (schema, table) = table.split_once('.').unwrap_or(("public", table));
    TableName::new(schema, table).to_string()
}
