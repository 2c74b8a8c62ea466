//! The combined rules of all the sections that apply to one table.

use super::binding::{ColumnPolicy, evaluate_column, find_unmatched_columns};
use crate::config::{Config, TableConfig, is_pattern};
use crate::error::Error;
use crate::model::binding::SectionBinding;
use crate::model::catalog_table::{CatalogColumn, CatalogTable};
use crate::model::row::TableName;

#[derive(Default)]
pub struct TableRules {
    /// The table's own bindings, then those of its ancestors.
    pub bindings: Vec<SectionBinding>,
}

impl TableRules {
    /// The section that gives the table's settings other than its rules.
    pub fn get_section(&self) -> Option<&TableName> {
        self.bindings.first().map(|binding| &binding.section)
    }

    pub fn has_section(&self, section: &TableName) -> bool {
        self.bindings.iter().any(|binding| binding.section == *section)
    }

    fn iter_sections<'a>(&'a self, config: &'a Config) -> impl Iterator<Item = (&'a SectionBinding, &'a TableConfig)> {
        self.bindings.iter().map(|binding| (binding, config.get_section_config(Some(&binding.section))))
    }

    /// Whether any section withholds, masks or filters anything.
    pub fn is_restrictive(&self, config: &Config) -> bool {
        self.iter_sections(config).any(|(binding, settings)| settings.has_rules() || binding.has_unconfirmed_columns())
    }

    /// Each `where` that the publication must enforce.
    pub fn iter_filters<'a>(&'a self, config: &'a Config) -> impl Iterator<Item = &'a str> {
        self.iter_sections(config).filter_map(|(_, settings)| settings.filter.as_deref())
    }

    /// A partition's columns have its root's names, so `column_name` identifies the column in every binding.
    pub fn get_column_policy(&self, config: &Config, column_name: &str) -> ColumnPolicy {
        let policies =
            self.iter_sections(config).map(|(binding, settings)| evaluate_column(binding, settings, column_name));
        let combined = policies.reduce(|own, inherited| ColumnPolicy {
            is_withheld: own.is_withheld || inherited.is_withheld,
            mask: own.mask.or(inherited.mask),
            ..own
        });
        combined.unwrap_or_default()
    }

    /// The current names of the columns in the section's `key`, in its order.
    pub fn list_key_names(&self, config: &Config, table: &CatalogTable) -> Vec<String> {
        let key_length = config.get_section_config(self.get_section()).key.len();
        let find_column = |key_index| {
            table
                .columns
                .iter()
                .find(|column| self.get_column_policy(config, &column.name).key_index == Some(key_index))
        };
        (0..key_length).filter_map(find_column).map(|column| column.name.clone()).collect()
    }

    /// Whether `column` is generated from a withheld or masked column of `table`, and so could disclose it.
    pub fn has_protected_input(&self, config: &Config, table: &CatalogTable, column: &CatalogColumn) -> bool {
        let input_names = table.list_column_names(&column.input_numbers);
        input_names.iter().any(|name| self.get_column_policy(config, name).is_protected())
    }

    /// Returns an error if the table has taken over a section's name, and lacks a column that the section names.
    pub fn find_unmatched_column(&self, config: &Config) -> Option<Error> {
        let mut exact_bindings = self.bindings.iter().filter(|binding| !is_pattern(&binding.section));
        exact_bindings
            .find_map(|binding| find_unmatched_columns(config, &binding.section, &[binding]).into_iter().next())
    }
}
