//! Asserts that a streamed row costs no heap allocation.

use std::rc::Rc;

use fastrand::Rng;

use super::SimulationResult;
use super::driver::SimulationDriver;
use super::idempotent::{IDEMPOTENT_SEED_BIT, SimulatedDelivery};
use super::schema::SimulatedKey;
use super::server::{PostgresModel, SimulatedChange, SimulatedRow, SimulatedTableOptions, WalEntry};
use crate::fuzz::probes::count_allocations;
use crate::sequencer::FrameLimit;

/// Streams one transaction in which each of `row_count` rows is inserted, updated, given a new key and deleted.
fn count_transaction_allocations(driver: &mut SimulationDriver, row_count: u64) -> SimulationResult<usize> {
    let table = &driver.server.tables[0];
    let changes = (0..row_count).flat_map(|id| {
        let [inserted, updated, moved] = [(id, 1), (id, 2), (id + row_count, 3)]
            .map(|(id, version)| Some(SimulatedRow { id, version, group: 0, toast_version: version, tenant: id % 3 }));
        [(None, inserted), (inserted, updated), (updated, moved), (moved, None)].map(|(old_row, new_row)| {
            let (leaf_oid, schema) = (table.leaf_oid.unwrap(), Rc::clone(&table.schema));
            WalEntry::Change(SimulatedChange { table_index: 0, leaf_oid, schema, version: 1, old_row, new_row })
        })
    });
    driver.server.log_frozen_transaction(changes.collect());
    let frames = Vec::from_iter(std::iter::from_fn(|| driver.session.wal_sender.take_frame(&driver.server)).flatten());

    let mut unread_frames = &frames[..];
    loop {
        // Unlike the driver, the runtime reuses the batch's memory.
        driver.sequencer.get_batch_mut().clear_records();
        let (result, allocation_count) =
            count_allocations(|| driver.sequencer.process_frames(&mut unread_frames, FrameLimit::EndOfInput, 0));
        if result.is_ok() {
            assert!(unread_frames.is_empty() && driver.sequencer.get_batch_mut().len() as u64 >= 4 * row_count);
            return Ok(allocation_count);
        }
        driver.finish_step(result)?;
    }
}

#[test]
fn allocation_count_does_not_depend_on_the_number_of_streamed_rows() -> SimulationResult {
    for key in [SimulatedKey::Id, SimulatedKey::None] {
        for (is_extended, seed) in [(false, 0), (true, 0), (true, IDEMPOTENT_SEED_BIT)] {
            let (mut server, mut rng) = (PostgresModel::new(18), Rng::with_seed(1));
            let options = SimulatedTableOptions {
                has_rules: is_extended,
                has_tenants: is_extended,
                has_partition_column: is_extended,
                ..Default::default()
            };
            server.create_table(key, options, &mut rng);
            let mut driver = SimulationDriver::with_delivery(server, rng, None, SimulatedDelivery::for_seed(seed))?;
            driver.run_to_completion()?;

            let warm_up_count = count_transaction_allocations(&mut driver, 1000)?;
            let [short_count, long_count] = [3, 1000].map(|rows| count_transaction_allocations(&mut driver, rows));
            assert_eq!(long_count?, short_count.clone()?, "{key:?}, {options:?}");
            assert!(short_count? < warm_up_count, "the allocator counts nothing");
        }
    }
    Ok(())
}
