//! The name, columns and key of a simulated table, and the DDL that changes them.
//!
//! A column's value is a function of the row's version, so DDL never rewrites a row.

use fastrand::Rng;

use super::server::SimulatedRow;
use crate::model::row::TableName;

/// Occurs in every value that must not be sent to Kafka.
pub const WITHHELD_MARKER: &str = "LEAK";
/// Every table starts with these `bigint` columns, which are never dropped. Its other columns are `text`.
pub const INTEGER_COLUMNS: [(&str, ColumnRole); 5] = [
    ("id", ColumnRole::Id),
    ("version", ColumnRole::Version),
    ("group", ColumnRole::Group),
    ("large", ColumnRole::Toast),
    ("tenant", ColumnRole::Tenant),
];
/// There are few, so that a name often moves from one column to another.
const TEXT_COLUMN_NAMES: [&str; 4] = ["note", "card", "secret", "spare"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ColumnRole {
    Id,
    Version,
    Group,
    Toast,
    Tenant,
    Public,
    /// With the mask `last:4`.
    Masked,
    Withheld,
}

#[derive(Clone, Debug)]
pub struct SimulatedColumn {
    pub number: i16,
    pub name: &'static str,
    pub role: ColumnRole,
    pub has_default: bool,
    /// A value written before this version is the default, or null.
    first_version: u64,
}

impl SimulatedColumn {
    pub fn is_text(&self) -> bool {
        matches!(self.role, ColumnRole::Public | ColumnRole::Masked | ColumnRole::Withheld)
    }

    /// All out-of-line values of a row are written together, at version `row.large`.
    fn is_out_of_line(&self) -> bool {
        matches!(self.role, ColumnRole::Toast | ColumnRole::Masked | ColumnRole::Withheld)
    }

    /// Whether the write that produced `row` left an out-of-line value in this column unchanged.
    pub fn is_unchanged_in(&self, row: &SimulatedRow) -> bool {
        self.is_out_of_line() && row.toast_version != row.version && row.toast_version >= self.first_version
    }

    /// The value as PostgreSQL prints it.
    pub fn format_value(&self, row: &SimulatedRow) -> Option<String> {
        let version = if self.is_out_of_line() { row.toast_version } else { row.version };
        let version = if version >= self.first_version { version } else { self.has_default.then_some(0)? };
        Some(match self.role {
            ColumnRole::Id => row.id.to_string(),
            ColumnRole::Group => row.group.to_string(),
            ColumnRole::Tenant => row.tenant.to_string(),
            ColumnRole::Version | ColumnRole::Toast => version.to_string(),
            ColumnRole::Public => format!("{}:{version}", self.number),
            ColumnRole::Masked => format!("{WITHHELD_MARKER}{version:04}"),
            // The marker comes last, so that the other column's mask does not remove it.
            ColumnRole::Withheld => format!("{version}{WITHHELD_MARKER}"),
        })
    }

    /// The value that the topic must have.
    pub fn format_published_value(&self, row: &SimulatedRow) -> Option<String> {
        let text = self.format_value(row).filter(|_| self.role != ColumnRole::Withheld)?;
        Some(text.replace(WITHHELD_MARKER, "****"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SimulatedKey {
    /// The replica identity is FULL.
    None,
    Id,
    IdAndTenant,
}

#[derive(Clone, Debug)]
pub struct SimulatedSchema {
    pub name: TableName,
    pub columns: Vec<SimulatedColumn>,
    pub key: SimulatedKey,
    pub last_column_number: i16,
    pub last_dropped_number: i16,
    /// Increases with each change of the columns or the key.
    pub revision: u32,
    /// Increases with each change of the key.
    pub key_revision: u32,
}

impl SimulatedSchema {
    pub fn new(table_index: usize, key: SimulatedKey) -> Self {
        let mut schema = Self {
            name: build_initial_name(table_index),
            columns: Vec::new(),
            key,
            last_column_number: 0,
            last_dropped_number: 0,
            revision: 0,
            key_revision: 0,
        };
        INTEGER_COLUMNS.into_iter().for_each(|(name, role)| schema.add_column(name, role, 0, false));
        schema
    }

    pub fn is_keyed(&self) -> bool {
        self.key != SimulatedKey::None
    }

    pub fn is_in_key(&self, role: ColumnRole) -> bool {
        (role == ColumnRole::Id && self.is_keyed())
            || (role == ColumnRole::Tenant && self.key == SimulatedKey::IdAndTenant)
    }

    pub fn add_column(&mut self, name: &'static str, role: ColumnRole, first_version: u64, has_default: bool) {
        self.last_column_number += 1;
        self.columns.push(SimulatedColumn { number: self.last_column_number, name, role, has_default, first_version });
    }

    /// Adds, drops or renames one text column. A new column gets one of `roles`.
    pub fn alter_text_column(&mut self, roles: &[ColumnRole], next_version: u64, rng: &mut Rng) {
        let name = TEXT_COLUMN_NAMES[rng.usize(..TEXT_COLUMN_NAMES.len())];
        let renamed_index = rng.choice(INTEGER_COLUMNS.len()..self.columns.len()).filter(|_| rng.bool());
        match (self.columns.iter().position(|column| column.name == name), renamed_index) {
            (Some(index), None) => {
                self.last_dropped_number = self.last_dropped_number.max(self.columns.remove(index).number);
            }
            // Three renames in one transaction swap two names.
            (Some(index), Some(other_index)) => {
                self.columns[index].name = std::mem::replace(&mut self.columns[other_index].name, name);
            }
            (None, Some(index)) => self.columns[index].name = name,
            (None, None) => self.add_column(name, roles[rng.usize(..roles.len())], next_version, rng.u8(..3) == 0),
        }
        self.revision += 1;
    }

    pub fn rename_id_column(&mut self) {
        self.columns[0].name = if self.columns[0].name == "id" { "row_id" } else { "id" };
        self.revision += 1;
    }

    pub fn change_key(&mut self, rng: &mut Rng) {
        let other_keys = [SimulatedKey::None, SimulatedKey::Id, SimulatedKey::IdAndTenant].into_iter();
        self.key = other_keys.filter(|key| *key != self.key).nth(rng.usize(..2)).unwrap();
        self.key_revision += 1;
        self.revision += 1;
    }

    /// A table alternates between two names.
    pub fn rename_table(&mut self) {
        let name = &self.name.table;
        self.name.table = name.strip_suffix("_renamed").map_or_else(|| format!("{name}_renamed"), str::to_owned);
    }
}

/// Also the name of the table's config section.
pub fn build_initial_name(table_index: usize) -> TableName {
    TableName::new("public", format!("t{table_index}"))
}
