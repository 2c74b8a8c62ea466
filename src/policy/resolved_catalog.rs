//! The result of applying the config to a catalog snapshot.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::config::Config;
use crate::error::{Error, ErrorCode, Result};
use crate::model::definition::TableDefinition;
use crate::model::pattern_binding::ExcludedTable;
use crate::model::row::TableName;
use crate::model::type_catalog::TypeCatalog;

#[derive(Clone, Debug, Default)]
pub struct ResolvedCatalog {
    pub tables: BTreeMap<TableName, Arc<TableDefinition>>,
    /// Sorted. These tables are published, but the config has rules and does not name them, so they are not sent.
    pub held_tables: Vec<TableName>,
    /// In ascending OID order. These tables are published, and `[rules]` excludes them.
    pub excluded_tables: Vec<ExcludedTable>,
    /// The tables, unlogged ones included, whose rows are published neither under their own name nor under another.
    pub unpublished_tables: BTreeSet<TableName>,
    /// Sorted. The configured names in `unpublished` whose rows were sent under the names of their partitions.
    pub unpublished_roots: Vec<TableName>,
    /// The tables whose last rule ends with this catalog. The check for lost rules fills this in.
    pub newly_unrestricted_tables: BTreeSet<TableName>,
    pub types: Arc<TypeCatalog>,
    /// All errors of each table that has any. [`TableDefinition::error`] is the first.
    pub table_errors: BTreeMap<TableName, Vec<SettingError>>,
    /// One error for each section with rules that has never matched a published table.
    pub unmatched_sections: Vec<Error>,
    /// One error for each column that a section names and that its tables have never had.
    pub unmatched_columns: Vec<Error>,
}

#[derive(Clone, Debug)]
pub struct SettingError {
    /// The key in the table's config section that causes the error. Empty if no key does, or if the error has its
    /// source location already.
    pub setting: &'static str,
    pub error: Error,
}

impl ResolvedCatalog {
    /// Whether the server publishes `column` and the config withholds it.
    pub fn is_column_withheld(&self, table: &TableName, column: &str) -> bool {
        self.tables.get(table).is_some_and(|table| table.withheld_columns.iter().any(|(_, name)| name == column))
    }

    /// Whether `error` concerns a table whose definition has an error, and so is never used.
    pub fn has_failing_table(&self, error: &Error) -> bool {
        let name = error.table.as_deref().and_then(TableName::parse_sql_name);
        error.code == ErrorCode::RuleColumnUnmatched
            && name.and_then(|name| self.tables.get(&name)).is_some_and(|table| table.error.is_some())
    }

    pub fn is_table_excluded(&self, oid: u32) -> bool {
        self.excluded_tables.binary_search_by_key(&oid, |table| table.oid).is_ok()
    }

    pub fn iter_unmatched_rules(&self) -> impl Iterator<Item = &Error> {
        self.unmatched_sections.iter().chain(&self.unmatched_columns)
    }
}

/// Must pass before any topic is created, because a FOR ALL TABLES publication can have far more tables than intended.
pub fn check_table_limit(catalog: &ResolvedCatalog, config: &Config) -> Result<()> {
    let (table_count, max_tables) = (catalog.tables.len(), config.topics.max_tables);
    if table_count <= max_tables {
        return Ok(());
    }
    Err(Error::new(
        ErrorCode::TooManyTables,
        format!("the publication has {table_count} tables, over the limit of {max_tables}"),
        "publish fewer tables, or raise max_tables under [topics] if the Kafka cluster can hold their topics",
    ))
}
