//! The checks for a table with `archive = true`, whose topic may keep rows that the table no longer has.

use std::collections::BTreeSet;

use super::kafka::SimulatedTopic;
use super::record::{NULL_INTEGER, SimulatedRecord};
use super::server::{PostgresModel, SimulatedRow};
use super::{SimulationResult, ensure};

/// Checks that no row in `topic` was deleted by a published change, or has lost its out-of-line value.
pub fn check_archived_rows(topic: &SimulatedTopic, server: &PostgresModel, table_index: usize) -> SimulationResult {
    let has_tenants = server.tables[table_index].options.has_tenants;
    for key in BTreeSet::from_iter(topic.log.iter().filter_map(|(record, _)| record.key.as_ref())) {
        let mut records = topic.iter_key_records(key).map(|(record, _)| record).peekable();
        let Some(row) = records.peek().and_then(|latest| latest.after.as_ref()).map(|row| row.integers) else {
            continue;
        };
        let has_same_key = |other: SimulatedRow| other.id == row.id && (other.tenant == row.tenant || !has_tenants);
        let is_deleted = server.iter_committed_changes().any(|change| {
            let removes_key = change.old_row.is_some_and(has_same_key) && !change.new_row.is_some_and(has_same_key);
            change.table_index == table_index && change.version > row.version && removes_key
        });
        ensure!(!is_deleted, "a delete was skipped: {row:?}");
        let has_large_value = |record: &SimulatedRecord| {
            record.after.as_ref().is_some_and(|row| row.integers.toast_version != NULL_INTEGER)
        };
        let value_source = records.find(|record| record.op != b'u' || has_large_value(record));
        let is_value_lost = row.toast_version == NULL_INTEGER && value_source.is_some_and(has_large_value);
        ensure!(!is_value_lost, "an out-of-line value was lost: {row:?}");
    }
    Ok(())
}
