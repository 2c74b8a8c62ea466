//! Decides which config sections apply to each table, from the stored bindings and the tables' current names.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::binding::{RuleTarget, create_binding, find_unmatched_columns, update_binding};
use super::table_rules::TableRules;
use crate::config::{Config, is_pattern};
use crate::error::{Error, ErrorCode};
use crate::model::binding::SectionBinding;
use crate::model::catalog_table::{CatalogTable, CatalogTables};
use crate::model::row::TableName;

pub struct RuleBinder {
    config: Arc<Config>,
    /// By table OID. A dropped table's bindings are kept, for a table that takes its name.
    bindings_by_oid: BTreeMap<u32, Vec<SectionBinding>>,
    /// The latest binding of a table with this name.
    bindings_by_name: BTreeMap<TableName, SectionBinding>,
}

impl RuleBinder {
    pub fn new<'a>(config: Arc<Config>, stored: impl Iterator<Item = &'a SectionBinding>) -> Self {
        let mut by_oid: BTreeMap<u32, Vec<SectionBinding>> = BTreeMap::new();
        for binding in stored {
            let table_bindings = by_oid.entry(binding.oid).or_default();
            match table_bindings.iter_mut().find(|existing| existing.section == binding.section) {
                // A table that has left the publication keeps an outdated copy of its root's binding.
                Some(existing) if existing.revision < binding.revision => *existing = binding.clone(),
                Some(_) => {}
                None => table_bindings.push(binding.clone()),
            }
        }
        let mut by_name = BTreeMap::new();
        by_name.extend(by_oid.values().flatten().map(|binding| (binding.first_name.clone(), binding.clone())));
        Self { config, bindings_by_oid: by_oid, bindings_by_name: by_name }
    }

    /// Binds `table`, which need not be published, and its ancestors in `tables`.
    pub fn bind_table(&mut self, tables: &CatalogTables, table: &CatalogTable) -> TableRules {
        self.bind_lineage(&Vec::from_iter(tables.iter_lineage(table).map(RuleTarget::from_table)))
    }

    /// `lineage` is a table, followed by its ancestors.
    pub(super) fn bind_lineage(&mut self, lineage: &[RuleTarget]) -> TableRules {
        let mut bindings: Vec<_> = lineage.iter().flat_map(|table| self.bind_sections(table)).collect();
        // The first binding gives the table's settings, so a binding without a section goes last.
        bindings.sort_by_key(|binding| !self.config.tables.contains_key(&binding.section));
        TableRules { bindings }
    }

    /// Withholds each column of `table` for which `is_selected` returns true, until the config names it. `table` must
    /// have been bound.
    pub fn withhold_unconfirmed_columns(&mut self, table: &CatalogTable, is_selected: impl Fn(&str) -> bool) {
        let target = RuleTarget::from_table(table);
        let bindings =
            self.bindings_by_oid.entry(table.oid).or_insert_with(|| vec![create_binding(&table.name, &target, None)]);
        let settings = self.config.get_section_config(Some(&bindings[0].section));
        update_binding(&mut bindings[0], &target, settings, is_selected);
    }

    /// The sections with rules that have been bound to table `oid` itself.
    pub fn iter_restrictive_sections(&self, oid: u32) -> impl Iterator<Item = &TableName> {
        let sections = self.bindings_by_oid.get(&oid).into_iter().flatten().map(|binding| &binding.section);
        sections.filter(|section| self.config.get_section_config(Some(section)).has_rules())
    }

    fn bind_sections(&mut self, table: &RuleTarget) -> Vec<SectionBinding> {
        let previous_bindings = self.bindings_by_oid.remove(&table.oid).unwrap_or_default();
        let (mut bindings, orphaned_bindings): (Vec<_>, Vec<_>) =
            previous_bindings.into_iter().partition(|binding| self.config.tables.contains_key(&binding.section));
        let predecessor = orphaned_bindings.first().or_else(|| self.bindings_by_name.get(table.name));
        // A section that names the table replaces a pattern that matched it under the same name.
        let matching_section = self.config.find_section(table.name);
        bindings.retain(|binding| binding.first_name != *table.name || Some(&binding.section) == matching_section);
        if let Some(section) = matching_section {
            let binding = match bindings.iter().position(|binding| binding.section == *section) {
                Some(index) => bindings.remove(index),
                None => create_binding(section, table, predecessor),
            };
            bindings.insert(0, binding);
        }
        // Without a section, unconfirmed columns stay withheld through a binding that is named after the table.
        if bindings.is_empty()
            && let Some(predecessor) = predecessor.filter(|binding| binding.has_unconfirmed_columns())
        {
            let is_same_table = predecessor.oid == table.oid;
            bindings.push(if is_same_table {
                predecessor.clone()
            } else {
                create_binding(table.name, table, Some(predecessor))
            });
        }
        // A pattern must not override the section that named the table before it was renamed.
        bindings.sort_by_key(|binding| is_pattern(&binding.section));
        for binding in &mut bindings {
            let settings = self.config.get_section_config(Some(&binding.section));
            update_binding(binding, table, settings, |_| false);
            if binding.first_name == *table.name {
                self.bindings_by_name.insert(table.name.clone(), binding.clone());
            }
        }
        if !bindings.is_empty() {
            self.bindings_by_oid.insert(table.oid, bindings.clone());
        }
        bindings
    }

    /// One error for each section that has rules and has never matched a table. A misspelled name protects nothing.
    pub fn list_unmatched_sections(&self) -> Vec<Error> {
        let by_section = self.group_by_section();
        let unmatched = self
            .config
            .tables
            .iter()
            .filter(|(section, settings)| settings.has_rules() && !by_section.contains_key(section));
        let errors = unmatched.map(|(section, _)| {
            let cause = format!("the config has rules for {section}, which matches no published table");
            let mend =
                "correct the name (a partition published via its root takes the root's rules), or run `pgsluice apply`";
            let error = Error::new(ErrorCode::RuleTableUnmatched, cause, mend).with_table(section);
            self.config.add_source_location(section, "", error)
        });
        errors.collect()
    }

    /// One error for each column that a bound section names, and that none of its tables has ever had.
    pub fn list_unmatched_columns(&self) -> Vec<Error> {
        let sections = self.group_by_section().into_iter();
        sections.flat_map(|(section, bindings)| find_unmatched_columns(&self.config, section, &bindings)).collect()
    }

    fn group_by_section(&self) -> BTreeMap<&TableName, Vec<&SectionBinding>> {
        let mut by_section: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for binding in self.bindings_by_oid.values().flatten() {
            by_section.entry(&binding.section).or_default().push(binding);
        }
        by_section
    }
}
