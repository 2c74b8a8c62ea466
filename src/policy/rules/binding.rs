//! Maintains one section's binding to one table, and evaluates the section's rules for a column.

use crate::config::{Config, TableConfig};
use crate::error::{Error, ErrorCode};
use crate::model::binding::{BoundColumn, SectionBinding};
use crate::model::catalog_table::CatalogTable;
use crate::model::mask::Mask;
use crate::model::row::TableName;

/// The current identity of a table to which rules are bound.
pub(super) struct RuleTarget<'a> {
    pub oid: u32,
    pub name: &'a TableName,
    /// The number and name of each column, published or not.
    pub columns: Vec<(i16, &'a str)>,
}

/// What the rules do to one column.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ColumnPolicy {
    pub is_withheld: bool,
    pub mask: Option<Mask>,
    pub is_encoded_as_text: bool,
    /// True if its value selects the topic.
    pub is_tenant: bool,
    /// Its index in the section's `key`.
    pub key_index: Option<usize>,
    /// Its index in the section's `partition_by`.
    pub partition_index: Option<usize>,
}

impl<'a> RuleTarget<'a> {
    pub fn from_table(table: &'a CatalogTable) -> Self {
        let columns = table.columns.iter().map(|column| (column.number, column.name.as_str()));
        Self { oid: table.oid, name: &table.name, columns: columns.collect() }
    }
}

impl ColumnPolicy {
    pub fn is_protected(&self) -> bool {
        self.is_withheld || self.mask.is_some()
    }
}

/// `predecessor` is the table's binding under a section that was removed, or that of the last table with its name.
pub(super) fn create_binding(
    section: &TableName,
    table: &RuleTarget,
    predecessor: Option<&SectionBinding>,
) -> SectionBinding {
    let mut columns = predecessor.map(|binding| binding.columns.clone()).unwrap_or_default();
    if predecessor.is_some_and(|binding| binding.oid != table.oid) {
        // Another table's column numbers do not apply, so each column is matched by name.
        columns.retain_mut(|column| {
            let same_name = table.columns.iter().find(|(_, name)| column.has_current_name(name));
            let was_dropped = column.number.is_none();
            column.number = same_name.map(|&(number, _)| number);
            same_name.is_some() || was_dropped
        });
    }
    SectionBinding {
        section: section.clone(),
        oid: table.oid,
        first_name: table.name.clone(),
        revision: 0,
        columns,
        allowed_names: predecessor.and_then(|binding| binding.allowed_names.clone()),
    }
}

/// Records the current columns of `table` in `binding`. A column for which `is_unconfirmed` returns true is withheld
/// until `settings` names it.
pub(super) fn update_binding(
    binding: &mut SectionBinding,
    table: &RuleTarget,
    settings: &TableConfig,
    is_unconfirmed: impl Fn(&str) -> bool,
) {
    let previous = binding.clone();
    let allowed_names = settings.columns.clone().unwrap_or_else(|| settings.mask.keys().cloned().collect());
    for column in &mut binding.columns {
        column.number.take_if(|number| table.columns.iter().all(|(current_number, _)| current_number != number));
    }
    for &(number, name) in &table.columns {
        let existing_index = binding.columns.iter().position(|column| column.number == Some(number));
        let column = match existing_index {
            Some(index) => &mut binding.columns[index],
            None => binding.columns.push_mut(BoundColumn { number: Some(number), ..BoundColumn::default() }),
        };
        column.names.retain(|earlier_name| earlier_name != name);
        column.names.push(name.into());
        column.allowed_as.take_if(|entry| !allowed_names.contains(entry));
        // An existing column that is renamed to a name which was already listed does not acquire that entry.
        if allowed_names.iter().any(|entry| entry == name)
            && (existing_index.is_none() || !previous.is_name_allowed(name))
        {
            column.allowed_as = Some(name.into());
        }
        let is_named = column.allowed_as.is_some() || column.has_any_name_in(&settings.never);
        column.is_admitted |= !previous.is_closed_to_new_columns() || is_named;
        column.is_unconfirmed = (column.is_unconfirmed || is_unconfirmed(name)) && !is_named;
    }
    let named_columns = Vec::from_iter(settings.list_named_columns().map(|(_, name)| name.to_owned()));
    let tracks_columns = !named_columns.is_empty() || binding.has_unconfirmed_columns();
    binding
        .columns
        .retain(|column| tracks_columns && (column.number.is_some() || column.has_any_name_in(&named_columns)));
    binding.allowed_names = settings.is_closed_to_new_columns().then_some(allowed_names);
    binding.revision += u64::from(*binding != previous);
}

/// `settings` are those of the binding's section, and `name` is the column's current name.
pub(super) fn evaluate_column(binding: &SectionBinding, settings: &TableConfig, name: &str) -> ColumnPolicy {
    let find_column = |name: &str| binding.columns.iter().find(|column| column.has_current_name(name));
    let Some(column) = find_column(name) else {
        return ColumnPolicy { is_withheld: settings.is_closed_to_new_columns(), ..ColumnPolicy::default() };
    };
    let is_allowed = match settings.columns {
        Some(_) => column.allowed_as.is_some(),
        None => column.is_admitted || !settings.is_closed_to_new_columns(),
    };
    // If a column was renamed and another took its name, an entry that is not a rule refers to the latter.
    let is_referenced_by = |entry: &str| match find_column(entry) {
        Some(named_column) => named_column == column,
        None => column.names.iter().any(|name| name == entry),
    };
    ColumnPolicy {
        is_withheld: !is_allowed || column.is_unconfirmed || column.has_any_name_in(&settings.never),
        mask: column.names.iter().rev().find_map(|name| settings.mask.get(name)).copied(),
        is_encoded_as_text: settings.text.iter().any(|entry| is_referenced_by(entry)),
        key_index: settings.key.iter().position(|entry| is_referenced_by(entry)),
        partition_index: settings.partition_by.iter().position(|entry| is_referenced_by(entry)),
        is_tenant: settings.topic.as_ref().and_then(|topic| topic.get_tenant_column()).is_some_and(is_referenced_by),
    }
}

/// One error for each column that `section` names and that none of `bindings` has ever had.
pub(super) fn find_unmatched_columns(config: &Config, section: &TableName, bindings: &[&SectionBinding]) -> Vec<Error> {
    let iter_names = || bindings.iter().flat_map(|binding| &binding.columns).flat_map(|column| &column.names);
    let build_error = |(setting, entry): (&str, &str)| {
        let nearest = iter_names().min_by_key(|name| strsim::levenshtein(&name.to_lowercase(), &entry.to_lowercase()));
        let error = Error::new(
            ErrorCode::RuleColumnUnmatched,
            format!("`{setting}` for {section} names the column {entry:?}, which it does not have"),
            nearest.map_or("remove it from the config".into(), |nearest| format!("did you mean {nearest:?}?")),
        );
        config.add_source_location(section, setting, error.with_table(section))
    };
    let named_columns = config.get_section_config(Some(section)).list_named_columns();
    named_columns.filter(|(_, entry)| iter_names().all(|name| name != entry)).map(build_error).collect()
}
