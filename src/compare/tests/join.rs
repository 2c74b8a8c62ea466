use std::collections::BTreeMap;
use std::ops::ControlFlow;

use super::build_settings;
use crate::compare::join::{JoinRules, KeyDifference, join_entries};
use crate::compare::{ComparisonEntry, KeyHash, KeyNamespace, RecordState, SpillSorter, hash_key};
use crate::model::comparison::{LeafSelection, RecordLocation, RowLocation};

const LEAF_OID: u32 = 9;

fn hash_number(number: u32) -> KeyHash {
    hash_key(KeyNamespace::default(), &number.to_le_bytes())
}

fn name_difference(difference: KeyDifference) -> &'static str {
    match (difference.row, difference.record) {
        (Some(_), Some(_)) => "altered",
        (Some(_), None) => "missing",
        (None, _) => "surplus",
    }
}

/// Compares one key. `rows` has a digit for each row's digest. A word of `records` has a digit, or `-` for a delete,
/// and the flags `r` (recent), `m` (missing), `e` (reread), `i` (invalid) and `c` (confirmed).
fn compare_key(rules: &JoinRules, rows: &str, records: &str) -> &'static str {
    let parse_digest = |character: char| character.to_digit(10).map(u64::from);
    let rows = rows.chars().zip(0..).map(|(digest, tid)| {
        Ok(ComparisonEntry::from_row(
            hash_number(0),
            parse_digest(digest).unwrap(),
            RowLocation { leaf_oid: LEAF_OID, tid },
        ))
    });
    let records = records.split_whitespace().zip(0..).map(|(word, offset)| {
        let state = RecordState {
            digest: word.chars().next().and_then(parse_digest),
            is_recent: word.contains('r'),
            is_invalid: word.contains('i'),
            has_missing: word.contains('m'),
            has_reread: word.contains('e'),
            is_confirmed: word.contains('c'),
        };
        Ok(ComparisonEntry::from_record(hash_number(0), RecordLocation { partition_index: 0, offset }, state))
    });
    let mut result = "equal";
    join_entries(rows, records, rules, |difference| {
        result = name_difference(difference);
        Ok(ControlFlow::Continue(()))
    })
    .unwrap();
    result
}

#[test]
fn a_repair_trusts_recent_records_and_verify_checks_them() {
    let verify_rules = JoinRules { trusts_recent_records: false, ..JoinRules::for_sweep() };
    for (rows, records, expected_for_repair, expected_for_verify) in [
        ("1", "2 1", "equal", "equal"),
        ("1", "1 2", "altered", "altered"),
        ("1", "1 -", "missing", "missing"),
        ("1", "", "missing", "missing"),
        ("", "1", "surplus", "surplus"),
        ("", "1 -", "equal", "equal"),
        ("1", "1m", "altered", "altered"),
        ("1", "1i", "altered", "altered"),
        // The table scan missed a row that an update had moved, or read it twice.
        ("", "1 2r", "equal", "equal"),
        ("12", "1 2r", "equal", "equal"),
        ("1", "1 2r -r", "equal", "equal"),
        ("2", "1 2r 3r", "equal", "equal"),
        ("4", "1 2r 3r", "equal", "altered"),
        ("4", "1 2re", "equal", "equal"),
        ("2", "1 2rm", "altered", "equal"),
        // A foreign record follows the stream's.
        ("2", "2r 2i", "altered", "altered"),
    ] {
        assert_eq!(compare_key(&JoinRules::for_sweep(), rows, records), expected_for_repair, "{rows} / {records}");
        assert_eq!(compare_key(&verify_rules, rows, records), expected_for_verify, "{rows} / {records}");
    }
}

#[test]
fn rules_can_ignore_absent_and_surplus_keys() {
    let build_rules = |oid| JoinRules {
        counts_absent_keys: false,
        backfilled_leaves: LeafSelection::Only(vec![oid]),
        finds_surplus: false,
        ..JoinRules::for_sweep()
    };
    assert_eq!(compare_key(&build_rules(LEAF_OID), "1", ""), "missing");
    assert_eq!(compare_key(&build_rules(1), "1", ""), "equal");
    assert_eq!(compare_key(&build_rules(1), "1", "2"), "altered");
    assert_eq!(compare_key(&build_rules(1), "", "2"), "equal");
}

#[test]
fn a_record_that_a_second_scan_does_not_find_suppresses_no_row() {
    let rules = JoinRules { rescanned_partitions: [0].into(), ..JoinRules::for_sweep() };
    assert_eq!(compare_key(&rules, "1", "1"), "missing");
    assert_eq!(compare_key(&rules, "1", "1 1c"), "equal");
    assert_eq!(compare_key(&rules, "1", "1 2r"), "equal");
    assert_eq!(compare_key(&rules, "", "1"), "equal");
    assert_eq!(compare_key(&rules, "", "1 1c"), "surplus");
}

#[test]
fn spilled_entries_give_the_differences_of_a_replay() {
    let directory = tempfile::tempdir().unwrap();
    for seed in 0..10 {
        let (mut rng, settings) = (fastrand::Rng::with_seed(seed), build_settings(directory.path(), 1 << (10 + seed)));
        let mut records = SpillSorter::new(&settings, 1).with_pruning(ComparisonEntry::is_superseded_by);
        let (mut rows, mut replay, mut expected) = (SpillSorter::new(&settings, 1), BTreeMap::new(), BTreeMap::new());
        for offset in 0..2000 {
            let (number, digest) = (rng.u32(..500), Some(rng.u64(..3)).filter(|digest| *digest > 0));
            let (location, state) =
                (RecordLocation { partition_index: number % 3, offset }, RecordState { digest, ..Default::default() });
            records.push_entry(ComparisonEntry::from_record(hash_number(number), location, state)).unwrap();
            replay.insert(number, digest.map(|digest| (digest, location)));
        }
        for number in 0..600 {
            let (key, digest, latest) = (hash_number(number), rng.u64(..3), replay.get(&number).copied().flatten());
            let row = (digest > 0).then_some(RowLocation { leaf_oid: LEAF_OID, tid: u64::from(number) << 30 });
            row.into_iter().for_each(|row| rows.push_entry(ComparisonEntry::from_row(key, digest, row)).unwrap());
            if latest.map_or(0, |(digest, _)| digest) != digest {
                expected.insert(key, KeyDifference { key, row, record: latest.map(|(_, location)| location) });
            }
        }
        let (rows, records, mut actual) = (rows.into_sorted().unwrap(), records.into_sorted().unwrap(), Vec::new());
        join_entries(rows, records, &JoinRules::for_sweep(), |difference| {
            actual.push(difference);
            Ok(ControlFlow::Continue(()))
        })
        .unwrap();
        assert_eq!(actual, Vec::from_iter(expected.into_values()), "seed {seed}");
    }
}
