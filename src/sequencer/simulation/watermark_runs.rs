//! Runs that request watermarks, and compare each complete table with its rows at the watermark's LSN.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;

use super::catalog::get_topic_prefix;
use super::driver::{SimulationDriver, SimulationStep};
use super::idempotent::{IDEMPOTENT_SEED_BIT, IDEMPOTENT_STEPS, SimulatedDelivery};
use super::record::{ConsumerRow, NULL_INTEGER};
use super::schema::SimulatedKey;
use super::server::{PostgresModel, SimulatedRow, SimulatedTableOptions};
use super::table_requests::{TABLE_REQUEST_STEPS, resume_all_tables};
use super::{Mutation, RarePath, SimulationResult, ensure};
use crate::model::watermark::Watermark;
use crate::sequencer::FrameLimit;

const STEP_COUNT: usize = 600;
const BACKLOG_COMMIT_COUNT: usize = 12;
const MAX_FINAL_STEPS: usize = 2000;

/// Counts each row. Its TOAST value is zero unless it is missing, because a reread may have given a newer one.
type RowCounts = BTreeMap<SimulatedRow, i32>;

/// Each with its base weight.
const COMMON_STEPS: [(u32, SimulationStep); 8] = [
    (96, SimulationDriver::take_progress_step),
    (16, |driver| driver.apply_to_table(PostgresModel::write_row)),
    (8, |driver| driver.apply_to_server(PostgresModel::end_all_transactions)),
    (8, |driver| driver.process_frames(8, FrameLimit::NextCommit)),
    (8, SimulationDriver::run_due_work),
    (8, SimulationDriver::commit_all_records),
    (4, |driver| driver.poll_and_apply_result(true)),
    (8, request_watermark),
];

/// A purge is not among them, because it deletes the records that earlier watermarks include.
const RARE_STEPS: [SimulationStep; 8] = [
    |driver| driver.apply_to_table(PostgresModel::truncate_table),
    |driver| driver.apply_to_table(PostgresModel::change_filter),
    |driver| driver.apply_to_table(PostgresModel::vacuum_table),
    |driver| driver.apply_to_table(PostgresModel::rewrite_table),
    |driver| driver.apply_to_table(PostgresModel::alter_column),
    |driver| driver.apply_to_table(PostgresModel::rename_table),
    |driver| driver.send_resync(0, false),
    SimulationDriver::crash_server,
];

fn request_watermark(driver: &mut SimulationDriver) -> SimulationResult {
    for topic in driver.sequencer.request_topic_offsets() {
        driver.sequencer.supply_topic_offsets(&topic, &[0]);
    }
    driver.sequencer.request_watermark(0);
    Ok(())
}

fn commit_write(driver: &mut SimulationDriver) -> SimulationResult {
    driver.server.write_row(0, &mut driver.rng);
    driver.server.end_all_transactions(&mut driver.rng);
    driver.server.flush_wal();
    Ok(())
}

fn count_row(counts: &mut RowCounts, row: SimulatedRow, increment: i32) {
    let toast_version = if row.toast_version == NULL_INTEGER { NULL_INTEGER } else { 0 };
    *counts.entry(SimulatedRow { toast_version, ..row }).or_default() += increment;
}

#[derive(Default)]
struct WatermarkChecker {
    /// By LSN, each table's topic prefix and published rows.
    history: BTreeMap<u64, Vec<(String, RowCounts)>>,
    /// The topics of which a consumer has offsets.
    listed_topics: BTreeSet<Arc<str>>,
    last_position: Option<i64>,
}

impl WatermarkChecker {
    fn record_tables(&mut self, server: &PostgresModel) {
        let read_table = |table_index| {
            let mut counts = RowCounts::new();
            for (_, row) in server.list_published_rows(table_index, &server.take_wal_snapshot()) {
                count_row(&mut counts, row, 1);
            }
            (get_topic_prefix(server, table_index), counts)
        };
        self.history.insert(server.insert_lsn, (0..server.tables.len()).map(read_table).collect());
    }

    /// Returns the watermark that has become ready.
    fn take_step(
        &mut self,
        driver: &mut SimulationDriver,
        step: SimulationStep,
    ) -> SimulationResult<Option<Watermark>> {
        driver.server.time += 1;
        step(driver)?;
        self.record_tables(&driver.server);
        let watermark = driver.sequencer.take_ready_watermark();
        watermark.iter().try_for_each(|watermark| self.check_watermark(driver, watermark))?;
        Ok(watermark)
    }

    fn check_watermark(&mut self, driver: &SimulationDriver, watermark: &Watermark) -> SimulationResult {
        let previous = self.last_position.replace(watermark.position);
        ensure!(previous <= Some(watermark.position), "{watermark:?} follows position {previous:?}");
        self.listed_topics.retain(|_| !watermark.has_all_offsets);
        self.listed_topics.extend(watermark.offsets.iter().map(|offset| offset.topic.clone()));
        // A step that ends several transactions records only the last one's LSN.
        for (prefix, expected) in self.history.get(&watermark.lsn.0).into_iter().flatten() {
            let is_of_table =
                |topic: &&Arc<str>| *topic.as_ref() == **prefix || topic.starts_with(&format!("{prefix}."));
            let topics = Vec::from_iter(self.listed_topics.iter().filter(is_of_table));
            if !topics.is_empty() && !watermark.incomplete_topics.iter().any(|topic| is_of_table(&topic)) {
                let actual = replay_topics(driver, &topics, watermark.position);
                ensure!(actual == *expected, "{prefix} has {actual:?}, expected {expected:?}, at {watermark:?}");
            }
        }
        Ok(())
    }
}

fn replay_topics(driver: &SimulationDriver, topics: &[&Arc<str>], max_position: i64) -> RowCounts {
    let mut counts = RowCounts::new();
    for topic in topics {
        let (mut keyed_rows, mut keyless_changes) = (BTreeMap::new(), Vec::<(&Option<ConsumerRow>, i32)>::new());
        let records = driver.kafka.topics[&***topic].log.iter().map(|(record, _)| record);
        for record in records.filter(|record| record.position <= max_position) {
            match &record.key {
                Some(key) => _ = keyed_rows.insert(key, &record.after),
                None if record.op == b't' => keyless_changes.clear(),
                None => keyless_changes.extend([(&record.before, -1), (&record.after, 1)]),
            }
        }
        for (row, increment) in keyed_rows.into_values().map(|row| (row, 1)).chain(keyless_changes) {
            row.iter().for_each(|row| count_row(&mut counts, row.integers, increment));
        }
    }
    counts.retain(|_, count| *count != 0);
    counts
}

/// A run with an odd seed starts in idempotent mode.
pub fn run_watermark_simulation(seed: u64, mutation: Option<Mutation>) -> SimulationResult<BTreeSet<RarePath>> {
    let mut rng = Rng::with_seed(seed);
    let mut server = PostgresModel::new([13, 15, 18, 18][rng.usize(..4)]);
    for _ in 0..2 {
        let key = if rng.u8(..3) > 0 { SimulatedKey::Id } else { SimulatedKey::None };
        let options = SimulatedTableOptions {
            is_partitioned: rng.u8(..4) == 0,
            has_tenants: rng.u8(..4) == 0,
            has_fixed_topic: rng.bool(),
            ..Default::default()
        };
        server.create_table(key, options, &mut rng);
    }
    let mut steps = Vec::new();
    for (weight, step) in COMMON_STEPS {
        steps.extend(std::iter::repeat_n(step, weight as usize * [1, 1, 2, 4][rng.usize(..4)]));
    }
    let rare_steps = RARE_STEPS.into_iter().chain(TABLE_REQUEST_STEPS.map(|(_, step)| step));
    steps.extend(rare_steps.flat_map(|step| std::iter::repeat_n(step, [0, 0, 1, 3][rng.usize(..4)])));

    let delivery = SimulatedDelivery::for_seed(seed % 2 * IDEMPOTENT_SEED_BIT);
    steps.extend(IDEMPOTENT_STEPS.map(|(_, step)| step).into_iter().filter(|_| delivery.is_some()));

    let mut driver = SimulationDriver::with_delivery(server, rng, mutation, delivery)?;
    let mut checker = WatermarkChecker::default();
    for _ in 0..STEP_COUNT {
        // Only in a backlog does a reread find that its row was deleted.
        if driver.rng.u8(..150) == 0 {
            (0..BACKLOG_COMMIT_COUNT).try_for_each(|_| checker.take_step(&mut driver, commit_write).map(drop))?;
        }
        let step = steps[driver.rng.usize(..steps.len())];
        checker.take_step(&mut driver, step)?;
    }
    resume_all_tables(&mut driver)?;
    driver.run_until_requests_complete()?;
    for _ in 0..MAX_FINAL_STEPS {
        request_watermark(&mut driver)?;
        let watermark = checker.take_step(&mut driver, SimulationDriver::take_progress_step)?;
        if watermark.is_some_and(|it| it.incomplete_topics.is_empty() && it.lsn.0 == driver.server.flush_lsn) {
            return Ok(driver.taken_paths);
        }
    }
    Err("an idle pipeline has no complete watermark".into())
}
