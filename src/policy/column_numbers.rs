//! Identifies the columns of a Relation message by number. Rules are bound to numbers, and a Relation has only names.
//!
//! The Relation may show a state between two catalog polls, in which the columns had any names. So equal names only
//! suggest the numbers, and the result is accepted only if no such state has a more protected column in a sent cell.

use std::collections::BTreeSet;

use crate::model::definition::{ColumnList, TableDefinition};
use crate::model::lsn::Lsn;
use crate::model::relation::Relation;
use crate::model::table_record::TableRecord;

/// The column number of each cell of `relation`, in a transaction that commits at `commit_lsn`. None if it is
/// uncertain.
pub(super) fn resolve_column_numbers(relation: &Relation, record: &TableRecord, commit_lsn: Lsn) -> Option<Vec<i16>> {
    let definition = &record.definition;
    let current_list = definition.list_published_columns();
    let previous_lists = record.previous_columns.iter().filter(|(end_lsn, _)| *end_lsn > commit_lsn);
    let column_lists: Vec<&ColumnList> = previous_lists.map(|(_, list)| list).chain([&current_list]).collect();
    let numbers = match_names(relation, &column_lists)?;
    let number_sets = Vec::from_iter(column_lists.iter().map(|list| list.iter().map(|&(number, _)| number).collect()));
    let observed_numbers: BTreeSet<i16> = number_sets.iter().flatten().copied().collect();
    let is_certain = number_sets.array_windows().all(|[earlier, later]| {
        let interval = PollInterval::new(earlier, later, &observed_numbers, definition.last_dropped_number);
        interval.list_cell_ranges(numbers.len()).zip(&numbers).all(|((lowest, highest), &number)| {
            let mut candidates = earlier.range(lowest..=highest).chain(later.range(lowest..=highest));
            candidates.all(|&candidate| can_substitute(definition, candidate, number))
        })
    });
    is_certain.then_some(numbers)
}

/// The Relation's names must be one of `column_lists`, or one without some of its newly added columns, and all matches
/// must give the same numbers.
fn match_names(relation: &Relation, column_lists: &[&ColumnList]) -> Option<Vec<i16>> {
    let mut matches = column_lists.iter().enumerate().filter_map(|(list_index, list)| {
        let (streamed, added_later) = list.split_at_checked(relation.columns.len())?;
        let last_previous_number = column_lists[list_index.saturating_sub(1)].last().map_or(0, |&(number, _)| number);
        let is_match = streamed.iter().map(|(_, name)| name).eq(relation.columns.iter().map(|column| &column.name))
            && added_later.iter().all(|&(number, _)| number > last_previous_number);
        is_match.then(|| Vec::from_iter(streamed.iter().map(|&(number, _)| number)))
    });
    let numbers = matches.next()?;
    matches.all(|other_numbers| other_numbers == numbers).then_some(numbers)
}

/// Whether treating a value of column `actual_number` as one of column `assumed_number` discloses nothing.
fn can_substitute(definition: &TableDefinition, actual_number: i16, assumed_number: i16) -> bool {
    let find_masking =
        |number| definition.columns.iter().find(|column| column.number == number).map(|sent| &sent.masking);
    find_masking(assumed_number).is_none_or(|masking| find_masking(actual_number) == Some(masking))
}

/// The column numbers that a table can have had between two consecutive polls.
struct PollInterval {
    /// The columns that existed at both polls.
    permanent_numbers: Vec<i16>,
    /// In ascending order: the columns that were dropped, added, or added and dropped.
    optional_numbers: Vec<i16>,
    /// True if columns were only appended, so that `optional_numbers` appeared in order.
    is_append_only: bool,
}

impl PollInterval {
    /// `observed_numbers` has the numbers of all polls, and `last_dropped_number` is that of the latest.
    fn new(
        earlier: &BTreeSet<i16>,
        later: &BTreeSet<i16>,
        observed_numbers: &BTreeSet<i16>,
        last_dropped_number: i16,
    ) -> Self {
        let last_earlier_number = earlier.last().copied().unwrap_or(0);
        // A number that only a subsequent poll showed was assigned after this interval, and so were all higher ones.
        let transient_numbers = (last_earlier_number + 1..=last_dropped_number)
            .filter(|number| !later.contains(number))
            .take_while(|number| !observed_numbers.contains(number));
        let mut optional_numbers =
            Vec::from_iter(earlier.symmetric_difference(later).copied().chain(transient_numbers));
        optional_numbers.sort_unstable();
        Self {
            permanent_numbers: earlier.intersection(later).copied().collect(),
            is_append_only: optional_numbers
                .iter()
                .all(|number| *number > last_earlier_number && later.contains(number)),
            optional_numbers,
        }
    }

    /// For each cell of a row with `cell_count` cells, the lowest and the highest number that its column can have.
    /// Empty if the table cannot have had that many columns.
    fn list_cell_ranges(&self, cell_count: usize) -> impl Iterator<Item = (i16, i16)> {
        let optional_count =
            cell_count.checked_sub(self.permanent_numbers.len()).filter(|&count| count <= self.optional_numbers.len());
        let ranges = optional_count.map(|count| {
            let skipped_count = if self.is_append_only { 0 } else { self.optional_numbers.len() - count };
            let [lowest, highest] = [0, skipped_count].map(|start| {
                let mut numbers = [&self.permanent_numbers, &self.optional_numbers[start..start + count]].concat();
                numbers.sort_unstable();
                numbers
            });
            lowest.into_iter().zip(highest)
        });
        ranges.into_iter().flatten()
    }
}
