//! `RegexRouter` and Debezium's logical routers, as `[[topics.routes]]`.

use toml::Table;

use super::document::build_table;
use super::patterns::{compile_pattern, take_pattern};
use super::properties::PropertySet;

pub struct TopicRoute {
    pattern: String,
    replacement: String,
    other_settings: Table,
}

pub fn take_route(set: &mut PropertySet, prefix: &str, class: &str) -> Option<TopicRoute> {
    let to_name = |option: &str| format!("{prefix}{option}");
    let option_prefix = if class == "RegexRouter" { "" } else { "topic." };
    let [pattern_name, replacement_name] =
        ["regex", "replacement"].map(|option| to_name(&format!("{option_prefix}{option}")));
    let (pattern, replacement) =
        (take_pattern(set, &pattern_name), set.take_replacement(&replacement_name, &pattern_name));
    let mut other_settings = Table::new();
    if class != "RegexRouter" {
        let default_field =
            if class == "ByLogicalTableRouter" { "__dbz__physicalTableIdentifier" } else { "__dbz__sourceIdentifier" };
        let field = set.take_text(&to_name("key.field.name")).unwrap_or_else(|| default_field.into());
        let has_key_field = set.take_flag(&to_name("key.enforce.uniqueness")).unwrap_or(true);
        let key_pattern = take_pattern(set, &to_name("key.field.regex"));
        let key_value = set.take_replacement(&to_name("key.field.replacement"), &to_name("key.field.regex"));
        other_settings = build_table!(
            "rename_schemas" => Some(true),
            "key_field" => has_key_field.then_some(field),
            "key_match" => key_pattern.filter(|_| has_key_field),
            "key_value" => key_value.filter(|_| has_key_field),
            "shared" => has_key_field.then_some(true),
        );
        set.ignore_property(
            &to_name("schema.name.adjustment.mode"),
            "the connector's mode applies to every schema name",
        );
        set.ignore_remaining(&to_name("logical."), "pgsluice sizes its own caches");
    }
    for (name, _) in
        [(pattern_name, &pattern), (replacement_name, &replacement)].iter().filter(|(_, value)| value.is_none())
    {
        set.refuse_property(name, "it is missing");
    }
    Some(TopicRoute { pattern: pattern?, replacement: replacement?, other_settings })
}

impl TopicRoute {
    /// Adds a look-ahead for the predicate's `pattern`, whose groups must not take the numbers of the route's.
    pub fn add_condition(&mut self, pattern: &str, is_negated: bool) {
        let group_start = fancy_regex::Regex::new(r"(?<!\\)\((?:\?<\w+>|(?!\?))").expect("the pattern is valid");
        let (operator, condition) = (if is_negated { '!' } else { '=' }, group_start.replace_all(pattern, "(?:"));
        self.pattern = format!("(?{operator}(?:{condition})$)(?:{})", self.pattern);
    }

    pub fn apply_to_topic(&self, topic: &mut String) {
        // Java ends a group's number at the first other character, and this library at the end of the word.
        let group_number = fancy_regex::Regex::new(r"\$(\d)").expect("the pattern is valid");
        let replacement = group_number.replace_all(&self.replacement, "$${$1}");
        if let Some(regex) = compile_pattern(&self.pattern) {
            *topic = regex.try_replacen(topic, 1, &*replacement).map_or_else(|_| topic.clone(), Into::into);
        }
    }

    pub fn into_table(self) -> Table {
        let mut table = build_table!("match" => Some(self.pattern), "topic" => Some(self.replacement));
        table.extend(self.other_settings);
        table
    }
}
