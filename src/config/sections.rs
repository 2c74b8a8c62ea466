//! The `[tables]` sections, and which one applies to a table. The lookup time does not grow with their number.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::ops::Deref;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, MapAccess, Visitor};
use wildmatch::WildMatchPattern;

use super::TableConfig;
use super::values::build_expected_error;
use crate::model::row::TableName;

#[derive(Clone, Default, PartialEq)]
pub struct TableSections {
    by_name: BTreeMap<TableName, TableConfig>,
    /// The sections with a `*`, by the text before the first one. Every name that they match has that prefix.
    patterns: HashMap<String, Vec<TableName>>,
    pub(super) has_rules: bool,
}

impl TableSections {
    /// Returns the section that names `table`, or else the longest pattern that matches it.
    pub(super) fn find_section(&self, table: &TableName) -> Option<&TableName> {
        if let Some((section, _)) = self.by_name.get_key_value(table) {
            return Some(section);
        }
        let name = join_name(table);
        let prefixes = (0..=name.len()).filter_map(|end| name.get(..end));
        let is_match = |pattern: &str, text| WildMatchPattern::<'*', '\0'>::new(pattern).matches(text);
        let patterns = prefixes.filter_map(|prefix| self.patterns.get(prefix)).flatten();
        let matching = patterns
            .filter(|pattern| is_match(&pattern.schema, &table.schema) && is_match(&pattern.table, &table.table));
        matching.max_by_key(|&pattern| (pattern.schema.len() + pattern.table.len(), pattern))
    }

    fn insert_section(&mut self, section: TableName, table_config: TableConfig) {
        if let Some((prefix, _)) = join_name(&section).split_once('*') {
            self.patterns.entry(prefix.to_owned()).or_default().push(section.clone());
        }
        self.has_rules |= table_config.has_rules();
        self.by_name.insert(section, table_config);
    }
}

impl Deref for TableSections {
    type Target = BTreeMap<TableName, TableConfig>;

    fn deref(&self) -> &Self::Target {
        &self.by_name
    }
}

pub fn is_pattern(section: &TableName) -> bool {
    section.schema.contains('*') || section.table.contains('*')
}

fn join_name(name: &TableName) -> String {
    format!("{}.{}", name.schema, name.table)
}

impl<'de> Deserialize<'de> for TableSections {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for TableSections {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(r#"a section for each table, such as [tables."public.orders"]"#)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(section) = map.next_key_seed(NewSectionName(&self))? {
            self.insert_section(section, map.next_value()?);
        }
        Ok(self)
    }
}

/// Reads a table's name, and refuses a second spelling of one already read.
struct NewSectionName<'a>(&'a TableSections);

impl<'de> DeserializeSeed<'de> for NewSectionName<'_> {
    type Value = TableName;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<TableName, D::Error> {
        match TableName::parse_sql_name(&String::deserialize(deserializer)?) {
            None => Err(build_expected_error(r#"a name as in SQL, such as "public.orders" or '"Sales"."Order"'"#)),
            Some(name) if self.0.contains_key(&name) => {
                Err(build_expected_error(&format!("{name} one section, not two")))
            }
            Some(name) => Ok(name),
        }
    }
}
