//! The names and masks under which a topic's older records carry the table's columns.
//!
//! A record does not say which column a field came from, or how it was masked. A value may be copied from a record only
//! if this history identifies both.

use crate::model::definition::{ColumnDefinition, ColumnMasking, TableDefinition};

/// Bounds the size of the table's state record.
const MAX_ENTRY_COUNT: usize = 100;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ColumnHistory {
    /// Nothing is known of records below this `source.position`.
    pub known_from_position: i64,
    /// Sorted by `end_position`.
    pub entries: Vec<ColumnHistoryEntry>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ColumnHistoryEntry {
    pub number: i16,
    pub name: String,
    pub masking: Option<ColumnMasking>,
    /// The `source.position` at which it was renamed, masked differently, withheld or dropped.
    pub end_position: i64,
}

impl ColumnHistory {
    /// `new` replaces `old` for the records from `position` on.
    pub fn record_changes(&mut self, old: &TableDefinition, new: &TableDefinition, position: i64) {
        let is_kept = |old_column: &ColumnDefinition| {
            new.columns.iter().any(|column| {
                (column.number, &column.name, &column.masking)
                    == (old_column.number, &old_column.name, &old_column.masking)
            })
        };
        self.entries.extend(old.columns.iter().filter(|column| !is_kept(column)).map(|column| ColumnHistoryEntry {
            number: column.number,
            name: column.name.clone(),
            masking: column.masking.clone(),
            end_position: position,
        }));
        // Column numbers are not comparable between two tables.
        if old.oid != new.oid || self.entries.len() > MAX_ENTRY_COUNT {
            *self = Self { known_from_position: position, entries: Vec::new() };
        }
    }

    /// After a repair has found or made the latest record of each row equal to `current`, as of `position`.
    /// `has_only_current_rows` says that no other key is live in the topic.
    pub fn to_compared(&self, current: &TableDefinition, position: i64, has_only_current_rows: bool) -> Self {
        let mut history = self.clone();
        if has_only_current_rows {
            history.entries.retain(|entry| entry.end_position > position);
        }
        // A retained row's record may have a withheld value under a name that is now another column's.
        let is_safe = has_only_current_rows || !(current.is_restricted || current.has_column_list);
        if is_safe && self.known_from_position <= position {
            history.known_from_position = 0;
        }
        history
    }

    /// For a copy of the table, whose columns have the same names and may have other numbers.
    pub fn to_renumbered(&self) -> Self {
        Self {
            known_from_position: self.entries.last().map_or(self.known_from_position, |entry| entry.end_position),
            entries: Vec::new(),
        }
    }

    /// The number and the masking of the column that the record at `position` carries under `name`, if they are known.
    pub fn resolve_name<'a>(
        &'a self,
        current: &'a TableDefinition,
        name: &str,
        position: i64,
    ) -> Option<(i16, Option<&'a ColumnMasking>)> {
        if position < self.known_from_position {
            return None;
        }
        let (earlier, later) =
            self.entries.split_at(self.entries.partition_point(|entry| entry.end_position <= position));
        let number = (later.iter().find(|entry| entry.name == name).map(|entry| entry.number))
            .or_else(|| current.columns.iter().find(|column| column.name == name).map(|column| column.number))
            // A backlog is sent under the names that its columns had then.
            .or_else(|| earlier.iter().rfind(|entry| entry.name == name).map(|entry| entry.number))?;
        let masking = match later.iter().find(|entry| entry.number == number) {
            Some(entry) => &entry.masking,
            None => &current.columns.iter().find(|column| column.number == number)?.masking,
        };
        Some((number, masking.as_ref()))
    }
}
