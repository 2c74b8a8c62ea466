//! The line of each table setting in the config file, for errors that are found only after reading the catalog.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use toml::de::DeTable;

use crate::error::Error;
use crate::model::row::TableName;

#[derive(Clone, Default)]
pub struct SourceLocations {
    file: PathBuf,
    /// By section and key. The section's own line is under the empty key.
    lines: BTreeMap<(TableName, String), usize>,
}

/// Moving a line changes no setting.
impl PartialEq for SourceLocations {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl SourceLocations {
    pub(super) fn from_document(file: &Path, text: &str, document: &DeTable<'_>) -> Self {
        let newline_offsets: Vec<_> = text.match_indices('\n').map(|(offset, _)| offset).collect();
        let find_line = |offset: usize| 1 + newline_offsets.partition_point(|&end| end < offset);
        let mut lines = BTreeMap::new();
        for (name, section) in
            document.get("tables").and_then(|tables| tables.get_ref().as_table()).into_iter().flatten()
        {
            let Some(table) = TableName::parse_sql_name(name.get_ref()) else { continue };
            for (key, _) in section.get_ref().as_table().into_iter().flatten() {
                lines.insert((table.clone(), key.get_ref().to_string()), find_line(key.span().start));
            }
            lines.insert((table, String::new()), find_line(name.span().start));
        }
        Self { file: file.into(), lines }
    }

    pub(super) fn add_to_error(&self, section: &TableName, key: &str, error: Error) -> Error {
        let find_line = |key: &str| self.lines.get(&(section.clone(), key.to_owned()));
        match find_line(key).or_else(|| find_line("")) {
            Some(line) => error.with_context(format_args!("{}:{line}", self.file.display())),
            None => error,
        }
    }
}
