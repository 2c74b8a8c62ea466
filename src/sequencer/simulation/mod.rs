//! Runs the sequencer through seeded interleavings, between a model of PostgreSQL and a model of Kafka. It calls only
//! the public methods of `Sequencer`.
//!
//! Every run asserts that:
//!
//! - the replayed topics equal the publication at each completed `wait` request, and the last request completes;
//! - positions increase, no key returns to an older version, and each change and outbox message is sent exactly once;
//! - a differential repair sends no row that equals its key's latest record, and deletes no row that the table has;
//! - no record contains a withheld value, a row outside the known filter, or a write that a crash could roll back;
//! - each record's topic and subjects exist before the record is produced.
//!
//! In idempotent mode the same must hold for a consumer of uncommitted records, with positions that increase within each
//! partition. Each [`Mutation`] violates one precondition of the sequencer, and some run must then fail.

mod allocations;
mod archive;
mod catalog;
mod comparer;
mod driver;
mod idempotent;
mod io_requests;
mod kafka;
mod partition_logs;
mod partitioning;
mod reads;
mod record;
mod repair_runs;
mod replay;
mod scenarios;
mod schema;
mod server;
mod sweeper;
mod table_requests;
mod watermark_runs;
mod wire;

use std::collections::BTreeSet;
use std::ops::Range;

use driver::{HANG_MESSAGE, run_simulation};
use idempotent::IDEMPOTENT_SEED_BIT;
use partitioning::run_partitioned_sweep;
use repair_runs::{run_repair_simulation, run_sweep_simulation};
use table_requests::TABLE_REQUEST_SEED_BIT;
use watermark_runs::run_watermark_simulation;

const SEED_COUNT: u64 = 3000;
const TABLE_REQUEST_SEED_COUNT: u64 = 1500;
const IDEMPOTENT_SEED_COUNT: u64 = 1000;
const REPAIR_SEED_COUNT: u64 = 400;
const SWEEP_SEED_COUNT: u64 = 200;
const WATERMARK_SEED_COUNT: u64 = 150;
/// The search for a seed that fails under a mutation stops at the first one.
const MAX_MUTATION_SEEDS: u64 = 30_000;

type SimulationResult<T = ()> = Result<T, String>;
type SimulationRun = fn(u64, Option<Mutation>) -> SimulationResult<BTreeSet<RarePath>>;

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}
use ensure;

/// A path that few runs take. Some seed must take each, or the assertions about it would be vacuous.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum RarePath {
    BlockedByKeyChange,
    CancelledSweepRejectsDeletes,
    LeafChangedDuringComparison,
    Lookup,
    MaskedColumnReread,
    PartitionComparedAlone,
    PendingTenantTopic,
    ReplayFromSlot,
    RowRepair,
    StreamPausedWithoutSlot,
    SweepRejectsDeletesAfterOverflow,
    TopicDeletion,
    // The others need idempotent mode.
    MissingTombstone,
    TailInSplitTransaction,
    TailInTransactionalMode,
    TailsOfTwoSessions,
    UndecidedTail,
}

const TRANSACTIONAL_PATH_COUNT: usize = RarePath::TopicDeletion as usize + 1;
const RARE_PATH_COUNT: usize = RarePath::UndecidedTail as usize + 1;

/// `SIMULATION_SEEDS=START..END` replays a failure, or runs more seeds.
fn read_seed_range(default_count: u64) -> Range<u64> {
    let Ok(text) = std::env::var("SIMULATION_SEEDS") else { return 0..default_count };
    let (start, end) = text.split_once("..").expect("SIMULATION_SEEDS has the form START..END");
    start.parse().unwrap()..end.parse().unwrap()
}

/// In this seed the key column of an archived table is renamed and renamed back between two catalog polls.
#[test]
fn delete_under_an_unobserved_key_column_name_is_sent() {
    assert_eq!(run_simulation(13831, None).err(), None);
}

/// Returns the rare paths that the runs took.
fn assert_runs_pass(run: SimulationRun, seeds: Range<u64>) -> BTreeSet<RarePath> {
    let (mut paths, mut failures) = (BTreeSet::new(), Vec::new());
    for seed in seeds {
        match std::panic::catch_unwind(|| run(seed, None)).unwrap_or(Err("panicked".into())) {
            Ok(taken_paths) => paths.extend(taken_paths),
            Err(message) => failures.push(format!("seed {seed}: {message}")),
        }
    }
    assert!(failures.is_empty(), "{} seeds failed:\n{}", failures.len(), failures[..failures.len().min(20)].join("\n"));
    paths
}

#[test]
fn every_interleaving_is_exact_and_leaks_nothing() {
    let mut paths = assert_runs_pass(run_simulation, read_seed_range(SEED_COUNT));
    paths.extend(assert_runs_pass(run_sweep_simulation, 0..SWEEP_SEED_COUNT));
    assert_eq!(paths.len(), TRANSACTIONAL_PATH_COUNT, "the seeds took only {paths:?}");
}

#[test]
fn every_repair_sends_only_what_differs() {
    assert_runs_pass(run_repair_simulation, read_seed_range(REPAIR_SEED_COUNT));
}

#[test]
fn every_complete_watermark_is_a_state_of_the_database() {
    assert_runs_pass(run_watermark_simulation, read_seed_range(WATERMARK_SEED_COUNT));
}

#[test]
fn table_requests_keep_every_interleaving_exact() {
    let seeds = read_seed_range(TABLE_REQUEST_SEED_COUNT).map(|seed| seed | TABLE_REQUEST_SEED_BIT);
    let failures = seeds.filter_map(|seed| Some(format!("seed {seed}: {}", run_simulation(seed, None).err()?)));
    let failures: Vec<_> = failures.take(20).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Every other pair of seeds also has table requests.
fn run_idempotent_simulation(seed: u64, mutation: Option<Mutation>) -> SimulationResult<BTreeSet<RarePath>> {
    let table_request_bit = if seed & 2 == 0 { 0 } else { TABLE_REQUEST_SEED_BIT };
    run_simulation(seed | IDEMPOTENT_SEED_BIT | table_request_bit, mutation)
}

#[test]
fn idempotent_delivery_is_exact_through_crashes() {
    let paths = assert_runs_pass(run_idempotent_simulation, read_seed_range(IDEMPOTENT_SEED_COUNT));
    let path_count = paths.range(RarePath::MissingTombstone..).count();
    assert_eq!(path_count, RARE_PATH_COUNT - TRANSACTIONAL_PATH_COUNT, "the seeds took only {paths:?}");
}

#[test]
fn idempotent_repairs_and_sweeps_are_exact_through_crashes() {
    let seeds = read_seed_range(SWEEP_SEED_COUNT / 2);
    assert_runs_pass(|seed, mutation| run_repair_simulation(seed | IDEMPOTENT_SEED_BIT, mutation), seeds.clone());
    assert_runs_pass(|seed, mutation| run_sweep_simulation(seed | IDEMPOTENT_SEED_BIT, mutation), seeds);
}

/// A seed counts only if it passes without `mutation`, and fails an assertion with it. A hang proves nothing.
fn assert_mutation_detected(run: SimulationRun, mutation: Mutation, first_seed: u64) {
    let find_failure = |seed| {
        let message = run(seed, Some(mutation)).err().filter(|message| message != HANG_MESSAGE)?;
        run(seed, None).is_ok().then_some((seed, message))
    };
    let mut seeds = first_seed..first_seed + MAX_MUTATION_SEEDS;
    let (seed, message) = seeds.find_map(find_failure).expect("no seed detects the mutation");
    println!("{mutation:?}: seed {seed}: {message}");
}

/// Each entry has the seed at which its search starts. Any value works; the seed that the test prints is the fastest.
macro_rules! define_mutations {
    ($($run:ident { $($mutation:ident($first_seed:literal) => $test:ident,)+ })+) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        enum Mutation {
            $($($mutation,)+)+
        }

        $($(#[test]
        fn $test() {
            assert_mutation_detected($run, Mutation::$mutation, $first_seed);
        })+)+
    };
}

define_mutations! {
    run_simulation {
        ResumedLoadIgnoresWriters(5202) => resumed_load_must_wait_for_writers,
        ChunkIgnoresInvisibleXids(840) => chunk_must_see_streamed_transactions,
        ChunkAheadOfStream(3118) => chunk_must_wait_for_the_stream,
        ChunkIgnoresStreamedKeys(2) => chunk_must_omit_streamed_keys,
        ChunkIgnoresFilenode(5114) => new_filenode_must_restart_its_leaf,
        ChunkIgnoresUrgentCommit(6) => chunk_must_yield_to_an_urgent_commit,
        ReadIgnoresDefinition(843) => read_must_check_its_definition,
        RereadIgnoresInvisibleXids(1190) => reread_must_see_streamed_transactions,
        RereadAheadOfFlush(639) => reread_must_wait_for_the_wal_flush,
        LookupBeforeCommit(1891) => lookup_must_wait_for_the_commit,
        SweepSkipped(3) => sweep_must_follow_a_reload,
        SweepReadsBeforeCommit(44) => sweep_must_wait_for_the_commit,
        SweepSkipsCatchUp(5606) => sweep_must_catch_up,
        SweepSkipsTenantTopics(95) => sweep_must_cover_every_tenant_topic,
        ExportIgnoresInvisibleXids(236) => exported_snapshot_must_see_streamed_transactions,
        SnapshotLoadAheadOfStream(145) => snapshot_load_must_wait_for_the_stream,
        LoadSnapshotForgotten(814) => stream_must_skip_transactions_in_the_load_snapshot,
        ReplaySlotAhead(343) => temporary_slot_must_start_at_the_overflow,
        SkippedRereadsForgotten(166) => skipped_rereads_must_be_repaired_after_a_restart,
        PartialTransactionForgotten(24) => split_transaction_must_resume,
        OutboxOffsetForgotten(141) => split_transaction_must_resume_its_outbox_messages,
        RequestAheadOfStream(277) => request_must_wait_for_the_stream,
        PendingResourcesSkipped(3) => tenant_topics_must_exist_before_their_records,
        RulesMatchColumnNames(3) => rules_must_follow_column_numbers,
    }
    run_idempotent_simulation {
        TailsIgnored(33) => replay_must_skip_the_changes_in_the_tails,
        UnstreamedRecordsIgnored(246) => replay_must_respect_loaded_rows_in_the_tails,
        FormerPositionsForgotten(33) => replay_must_restore_positions,
        ExtendedTablesNotWrittenAhead(33) => tenant_topics_must_be_stored_before_their_records,
        PositionsNotReserved(0) => positions_must_be_reserved_before_their_records,
    }
    run_partitioned_sweep {
        OutrankedRowsIgnored(0) => comparison_must_send_outranked_rows,
    }
    run_sweep_simulation {
        SweepIgnoresStreamedKeys(16) => sweep_must_keep_streamed_keys,
        SweepIgnoresRejection(107) => sweep_must_retry_rejected_deletes,
    }
    run_repair_simulation {
        LoadIgnoresWriters(69) => load_must_wait_for_writers,
        LoadAheadOfStream(16) => load_must_wait_for_the_stream,
        CutoffOffsetsBeforeCommit(5) => cutoff_offsets_must_follow_the_commit,
        ComparisonIgnoresInvisibleXids(122) => comparison_must_see_streamed_transactions,
        ComparisonIgnoresFilenode(60) => comparison_must_read_only_polled_filenodes,
        AbandonedLeafCountsAsScanned(1) => repair_must_delete_nothing_after_an_incomplete_scan,
        TopicScanAheadOfStream(29) => topic_scan_must_wait_for_the_stream,
        TopicScanBeforeCommit(10) => topic_scan_must_wait_for_the_commit,
        RecentRecordsCompared(9) => comparison_must_trust_streamed_records,
        EqualRowsSent(0) => repair_must_send_only_differing_rows,
    }
}
