//! The config that is being generated. A TOML library writes it, so no value can end its string.

use toml::{Table, Value};

/// Builds a table from pairs of a key and a value that may be absent.
macro_rules! build_table {
    ($($key:literal => $value:expr),* $(,)?) => {{
        let mut table = toml::Table::new();
        $(table.extend($value.map(|value| ($key.to_owned(), toml::Value::from(value))));)*
        table
    }};
}
pub(super) use build_table;

/// The order of the sections in the file. Others follow.
const SECTION_ORDER: &[&str] =
    &["name", "listen", "postgres", "kafka", "registry", "publication", "rules", "topics", "messages"];

#[derive(Default)]
pub struct ConfigDocument {
    /// The values that may refer to `${VARIABLES}`.
    templates: Table,
    literals: Table,
}

impl ConfigDocument {
    /// Does nothing for `None`.
    pub fn set_value(&mut self, path: &[&str], value: Option<impl Into<Value>>) {
        if let Some(value) = value {
            insert_at_path(&mut self.literals, path, value.into());
        }
    }

    pub fn set_template(&mut self, path: &[&str], template: Option<String>) {
        if let Some(template) = template {
            insert_at_path(&mut self.templates, path, template.into());
        }
    }

    /// Does nothing for an empty list.
    pub fn set_list(&mut self, path: &[&str], items: Vec<impl Into<Value>>) {
        self.set_value(path, Some(items).filter(|items| !items.is_empty()));
    }

    /// Sets an array of tables whose strings may refer to `${VARIABLES}`.
    pub fn set_template_list(&mut self, path: &[&str], tables: Vec<Table>) {
        if !tables.is_empty() {
            insert_at_path(&mut self.templates, path, tables.into());
        }
    }

    pub fn get_value(&self, path: &[&str]) -> Option<&Value> {
        find_at_path(&self.literals, path)
    }

    pub fn get_template(&self, path: &[&str]) -> Option<&str> {
        find_at_path(&self.templates, path)?.as_str()
    }

    pub fn into_text(self) -> String {
        let mut document = Value::Table(self.literals);
        escape_variables(&mut document);
        let Value::Table(mut document) = document else { unreachable!("the document is a table") };
        merge_tables(&mut document, self.templates);
        let mut sections = Vec::from_iter(document);
        sections.sort_by_key(|(name, _)| SECTION_ORDER.iter().position(|known| known == name).unwrap_or(usize::MAX));
        let sections = sections.into_iter().map(|section| Table::from_iter([section]).to_string());
        sections.collect::<Vec<_>>().join("\n")
    }
}

fn find_at_path<'a>(table: &'a Table, path: &[&str]) -> Option<&'a Value> {
    let (first, rest) = path.split_first()?;
    rest.iter().try_fold(table.get(*first)?, |value, key| value.get(key))
}

fn insert_at_path(table: &mut Table, path: &[&str], value: Value) {
    let nested = path.iter().rfold(value, |value, key| Table::from_iter([((*key).to_owned(), value)]).into());
    let Value::Table(nested) = nested else { unreachable!("`path` is not empty") };
    merge_tables(table, nested);
}

fn merge_tables(target: &mut Table, source: Table) {
    for (key, value) in source {
        match (target.get_mut(&key), value) {
            (Some(Value::Table(target)), Value::Table(source)) => merge_tables(target, source),
            (_, value) => _ = target.insert(key, value),
        }
    }
}

pub fn escape_variables(value: &mut Value) {
    match value {
        Value::String(text) => *text = text.replace("${", "$${"),
        Value::Array(items) => items.iter_mut().for_each(escape_variables),
        Value::Table(table) => table.iter_mut().for_each(|(_, item)| escape_variables(item)),
        _ => {}
    }
}
