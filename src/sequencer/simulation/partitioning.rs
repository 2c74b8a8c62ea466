//! Runs in which each table with a key has `partition_by = ["tenant"]`, so that an update can move its row.
//!
//! The topics must then equal the publication both in a replay of each partition, and in a replay by position.

use std::collections::{BTreeMap, BTreeSet};

use super::driver::run_simulation;
use super::idempotent::IDEMPOTENT_SEED_BIT;
use super::kafka::SimulatedTopic;
use super::record::{ConsumerRow, SimulatedRecord};
use super::repair_runs::{run_repair_simulation, run_sweep_simulation};
use super::server::{SimulatedRow, SimulatedTableOptions};
use super::table_requests::TABLE_REQUEST_SEED_BIT;
use super::{Mutation, RarePath, SimulationResult, assert_runs_pass, read_seed_range};

const PARTITION_COLUMN_SEED_BIT: u64 = 1 << 48;
const PARTITION_SEED_COUNT: u64 = 600;
/// By tenant, from `murmur2` in Confluent's Python client.
const TENANT_PARTITIONS: [i32; 3] = [0, 1, 0];

impl SimulatedTableOptions {
    /// Draws no random number, so that other seeds keep their runs.
    pub fn with_partition_column(self, seed: u64) -> Self {
        let has_partition_column = seed & PARTITION_COLUMN_SEED_BIT != 0;
        Self { has_partition_column, has_tenants: self.has_tenants && !has_partition_column, ..self }
    }
}

pub fn get_row_partition(row: &SimulatedRow) -> i32 {
    TENANT_PARTITIONS[row.tenant as usize]
}

impl SimulatedTopic {
    /// Whether the record of `key` with the highest position is in another partition than `partition`.
    pub fn is_outranked(&self, key: &[u8], partition: i32) -> bool {
        let highest = self.iter_key_records(key).max_by_key(|(record, _)| record.position);
        highest.is_some_and(|(record, _)| record.partition != partition)
    }

    /// The rows that a replay of their partition has, and a replay by position does not.
    pub fn list_outranked_rows(&self) -> Vec<&ConsumerRow> {
        let records =
            self.log.iter().filter_map(|(record, _)| Some(((record.key.as_ref()?, record.partition), record)));
        let latest_records: BTreeMap<_, &SimulatedRecord> = records.collect();
        let outranked = latest_records.into_iter().filter(|&((key, partition), _)| self.is_outranked(key, partition));
        outranked.filter_map(|(_, record)| record.after.as_ref()).collect()
    }
}

/// Half of the seeds are in idempotent mode, and half have table requests.
fn add_seed_bits(seed: u64) -> u64 {
    let select_bit = |mask, bit| if seed & mask == 0 { 0 } else { bit };
    seed | PARTITION_COLUMN_SEED_BIT | select_bit(2, TABLE_REQUEST_SEED_BIT) | select_bit(4, IDEMPOTENT_SEED_BIT)
}

pub(super) fn run_partitioned_sweep(seed: u64, mutation: Option<Mutation>) -> SimulationResult<BTreeSet<RarePath>> {
    run_sweep_simulation(add_seed_bits(seed), mutation)
}

#[test]
fn moving_rows_are_exact_by_partition_and_by_position() {
    let seeds = read_seed_range(PARTITION_SEED_COUNT);
    assert_runs_pass(|seed, mutation| run_simulation(add_seed_bits(seed), mutation), seeds);
}

#[test]
fn moving_rows_are_exact_after_repairs_and_sweeps() {
    let seeds = read_seed_range(PARTITION_SEED_COUNT / 6);
    assert_runs_pass(|seed, mutation| run_repair_simulation(add_seed_bits(seed), mutation), seeds.clone());
    assert_runs_pass(run_partitioned_sweep, seeds);
}
