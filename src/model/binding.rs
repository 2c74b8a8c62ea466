//! The stored link between one config section and one table, by the table's OID and its column numbers.
//!
//! OIDs and numbers survive a rename, so a rule keeps applying to the column for which it was written.

use super::row::TableName;

#[derive(Clone, Debug, PartialEq)]
pub struct SectionBinding {
    pub section: TableName,
    pub oid: u32,
    /// The table's name when the section was bound to it.
    pub first_name: TableName,
    /// Incremented at each change, so that the later of two stored copies can be identified.
    pub revision: u64,
    /// Empty while the section names no column and no column is unconfirmed.
    pub columns: Vec<BoundColumn>,
    /// The names in `columns` or `mask` at the last update. None if the section was open to new columns.
    pub allowed_names: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct BoundColumn {
    /// None once the column is dropped. The rules that name it still count as matched.
    pub number: Option<i16>,
    /// Every name that it has had, the current one last. A `never` or `mask` rule matches any of them.
    pub names: Vec<String>,
    /// True if it existed when the section was closed to new columns, or the config has named it since.
    pub is_admitted: bool,
    /// The entry of `columns` or `mask` that allows it to be sent. The entry follows the column and not the name, so a
    /// withheld column is not sent after it is renamed to an allowed name.
    pub allowed_as: Option<String>,
    /// True if it is withheld until the config names it: it is generated from a protected column, or the state was lost
    /// and its topic did not carry it unmasked.
    pub is_unconfirmed: bool,
}

impl SectionBinding {
    /// Points the binding at the same table in a copy of the database. `map_number` translates column numbers.
    pub fn remap_numbers(&mut self, oid: u32, map_number: impl Fn(i16) -> i16) {
        self.oid = oid;
        self.columns.iter_mut().for_each(|column| column.number = column.number.map(&map_number));
    }

    /// Whether the section had `never` or `columns`.
    pub fn is_closed_to_new_columns(&self) -> bool {
        self.allowed_names.is_some()
    }

    /// Whether the section was closed to new columns and had `name` in `columns` or `mask`.
    pub fn is_name_allowed(&self, name: &str) -> bool {
        self.allowed_names.iter().flatten().any(|allowed_name| allowed_name == name)
    }

    pub fn list_unconfirmed_columns(&self) -> impl Iterator<Item = &str> {
        let unconfirmed = self.columns.iter().filter(|column| column.is_unconfirmed && column.number.is_some());
        unconfirmed.filter_map(|column| Some(column.names.last()?.as_str()))
    }

    pub fn has_unconfirmed_columns(&self) -> bool {
        self.list_unconfirmed_columns().next().is_some()
    }
}

impl BoundColumn {
    pub fn has_any_name_in(&self, names: &[String]) -> bool {
        self.names.iter().any(|name| names.contains(name))
    }

    pub fn has_current_name(&self, name: &str) -> bool {
        self.number.is_some() && self.names.last().is_some_and(|current_name| current_name == name)
    }
}
