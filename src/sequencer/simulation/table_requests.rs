//! The steps of an operator who pauses and resumes tables, and requests repairs and resyncs of matching rows.
//!
//! The simulated reads ignore a condition, so every row matches.

use std::collections::BTreeSet;

use super::SimulationResult;
use super::driver::{SimulationDriver, SimulationStep};
use crate::model::control_request::{ControlRequest, RowCondition, TableAction};
use crate::model::row::TableName;

/// Only runs whose seed has this bit take [`TABLE_REQUEST_STEPS`].
pub const TABLE_REQUEST_SEED_BIT: u64 = 1 << 32;

pub const TABLE_REQUEST_STEPS: [(u32, SimulationStep); 4] = [
    (1, pause_random_table),
    (2, |driver| send_to_random_table(driver, TableAction::Resume)),
    (2, |driver| send_to_random_table(driver, TableAction::ResyncRows(RowCondition("true".into())))),
    (1, |driver| send_to_random_table(driver, TableAction::Repair)),
];

fn send_table_request(driver: &mut SimulationDriver, table: TableName, action: TableAction) -> SimulationResult {
    driver.send_request(ControlRequest::from_table_action(table, action, Default::default()))
}

fn send_to_random_table(driver: &mut SimulationDriver, action: TableAction) -> SimulationResult {
    let table_index = driver.rng.usize(..driver.server.tables.len());
    driver.server.mark_table_modified(table_index);
    send_table_request(driver, driver.server.tables[table_index].schema.name.clone(), action)
}

/// The sequencer rejects the pause of an archived table, which must then lose nothing.
fn pause_random_table(driver: &mut SimulationDriver) -> SimulationResult {
    let table_index = driver.rng.usize(..driver.server.tables.len());
    let table = &mut driver.server.tables[table_index];
    table.may_skip_changes |= !table.options.is_archived;
    let name = table.schema.name.clone();
    driver.server.mark_table_modified(table_index);
    send_table_request(driver, name, TableAction::Pause { may_discard_changes: false })
}

/// A pause can follow a table to its new name, and can stay with its old one.
pub fn resume_all_tables(driver: &mut SimulationDriver) -> SimulationResult {
    let mut names: BTreeSet<_> =
        driver.requests.iter().filter_map(|(request, _)| find_paused_table(request)).cloned().collect();
    if !names.is_empty() {
        // The table's rename must have been polled, or the request would not find the table.
        driver.run_until_requests_complete()?;
        names.extend(driver.server.tables.iter().map(|table| table.schema.name.clone()));
    }
    names.into_iter().try_for_each(|name| send_table_request(driver, name, TableAction::Resume))
}

pub fn find_paused_table(request: &ControlRequest) -> Option<&TableName> {
    request.get_pause_change().and_then(|(table, is_paused)| is_paused.then_some(table))
}
