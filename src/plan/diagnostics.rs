//! The errors and warnings of a plan.

use std::collections::BTreeMap;

use super::input::PlanInput;
use super::select::SelectedTable;
use crate::error::Error;
use crate::model::row::TableName;

#[derive(Default)]
pub struct PlanDiagnostics {
    /// `apply` refuses a plan that has any.
    pub errors: Vec<Error>,
    pub warnings: Vec<Error>,
    /// The first error of each table, under every section that applies to the table.
    pub(super) refused_sections: BTreeMap<TableName, Error>,
}

impl PlanDiagnostics {
    /// `key` is the setting in the section of `table` that causes `error`.
    pub(super) fn add_table_error(&mut self, input: &PlanInput, table: &SelectedTable, key: &str, error: Error) {
        let error = error.with_table(&input.snapshot.tables[table.oid].name);
        for binding in &table.rules.bindings {
            self.refused_sections.entry(binding.section.clone()).or_insert_with(|| error.clone());
        }
        self.errors.push(input.locate_error(table, key, error));
    }

    /// Warns of an `error` that does not prevent `apply`, but stops or blocks `run`.
    pub(super) fn add_run_error(&mut self, error: Error) {
        self.warnings.push(error.with_context("`run` would stop"));
    }
}
