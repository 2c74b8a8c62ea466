//! Runs that spend most of their steps in differential repairs or in a sweep, whose races the general runs seldom reach.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::driver::SimulationDriver;
use super::idempotent::{SimulatedDelivery, crash_with_a_tail};
use super::schema::SimulatedKey;
use super::server::{PostgresModel, SimulatedTableOptions};
use super::{Mutation, RarePath, SimulationResult};
use crate::sequencer::FrameLimit;

const REPAIR_COUNT: usize = 4;
const STEPS_PER_REPAIR: usize = 80;
const STEPS_PER_SWEEP: usize = 40;

type RepairRunStep = fn(&mut SimulationDriver) -> SimulationResult;

fn apply_to_table(driver: &mut SimulationDriver, action: fn(&mut PostgresModel, usize, &mut Rng)) -> SimulationResult {
    action(&mut driver.server, 0, &mut driver.rng);
    Ok(())
}

/// Logs the commit of a write, which may stay invisible.
fn commit_write(server: &mut PostgresModel, table_index: usize, rng: &mut Rng) {
    server.write_row(table_index, rng);
    server.end_transaction(rng);
    server.flush_wal();
}

/// Each with its base weight.
const REPAIR_RUN_STEPS: [(usize, RepairRunStep); 11] = [
    (24, SimulationDriver::take_progress_step),
    (24, SimulationDriver::step_comparison),
    (8, |driver| apply_to_table(driver, commit_write)),
    (4, |driver| apply_to_table(driver, |server, _, rng| server.end_all_transactions(rng))),
    (6, |driver| driver.process_frames(20, FrameLimit::EndOfInput)),
    (6, SimulationDriver::run_due_work),
    (6, SimulationDriver::commit_all_records),
    (6, |driver| driver.poll_and_apply_result(false)),
    (1, |driver| apply_to_table(driver, PostgresModel::vacuum_table)),
    (1, |driver| apply_to_table(driver, PostgresModel::rewrite_table)),
    (1, |driver| if driver.rng.u8(..4) == 0 { driver.crash_server() } else { Ok(()) }),
];

pub fn run_repair_simulation(seed: u64, mutation: Option<Mutation>) -> SimulationResult<BTreeSet<RarePath>> {
    let (mut rng, mut server) = (Rng::with_seed(seed), PostgresModel::new(18));
    let options = SimulatedTableOptions {
        is_partitioned: rng.u8(..3) == 0,
        is_archived: rng.u8(..6) == 0,
        has_tenants: rng.u8(..4) == 0,
        ..Default::default()
    };
    server.create_table(SimulatedKey::Id, options.with_partition_column(seed), &mut rng);
    let mut steps = Vec::new();
    for (weight, step) in REPAIR_RUN_STEPS {
        steps.extend(std::iter::repeat_n(step, weight * [1, 1, 2, 4][rng.usize(..4)]));
    }
    let delivery = SimulatedDelivery::for_seed(seed);
    steps.extend(std::iter::repeat_n(crash_with_a_tail as RepairRunStep, if delivery.is_some() { 8 } else { 0 }));

    let mut driver = SimulationDriver::with_delivery(server, rng, mutation, delivery)?;
    driver.run_to_completion()?;
    for _ in 0..REPAIR_COUNT {
        driver.server.time += 1;
        apply_to_table(&mut driver, PostgresModel::write_row)?;
        apply_to_table(&mut driver, PostgresModel::change_filter)?;
        driver.poll_and_apply_result(true)?;
        for _ in 0..STEPS_PER_REPAIR {
            driver.server.time += 1;
            steps[driver.rng.usize(..steps.len())](&mut driver)?;
        }
        driver.run_to_completion()?;
    }
    Ok(driver.taken_paths)
}

/// Commits the open transactions and streams them. Each call of `process_frames` serves at most one I/O request.
fn stream_all_transactions(driver: &mut SimulationDriver) -> SimulationResult {
    driver.server.end_all_transactions(&mut driver.rng);
    driver.server.flush_wal();
    (0..8).try_for_each(|_| driver.process_frames(20, FrameLimit::EndOfInput))
}

/// Truncates a table, and streams bursts of writes during its sweep. The larger ones overflow the recorded keys.
pub fn run_sweep_simulation(seed: u64, mutation: Option<Mutation>) -> SimulationResult<BTreeSet<RarePath>> {
    let (mut rng, mut server) = (Rng::with_seed(seed), PostgresModel::new(18));
    server.create_table(SimulatedKey::Id, SimulatedTableOptions::default().with_partition_column(seed), &mut rng);
    let mut driver = SimulationDriver::with_delivery(server, rng, mutation, SimulatedDelivery::for_seed(seed))?;
    driver.run_to_completion()?;
    driver.server.time += 1;
    apply_to_table(&mut driver, PostgresModel::truncate_table)?;
    stream_all_transactions(&mut driver)?;
    for _ in 0..STEPS_PER_SWEEP {
        driver.server.time += 1;
        match driver.rng.u8(..10) {
            0..6 => driver.step_sweep()?,
            6 if driver.delivery.is_some() => crash_with_a_tail(&mut driver)?,
            6..9 => driver.commit_all_records()?,
            _ => {
                for _ in 0..driver.rng.usize(1..16) {
                    apply_to_table(&mut driver, PostgresModel::write_row)?;
                    stream_all_transactions(&mut driver)?;
                }
            }
        }
    }
    driver.run_to_completion()?;
    Ok(driver.taken_paths)
}
