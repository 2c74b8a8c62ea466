use std::ops::ControlFlow;

use crate::compare::join::{JoinRules, join_entries};
use crate::compare::{ComparisonEntry, KeyNamespace, RecordState, hash_key};
use crate::model::comparison::{LeafSelection, RecordLocation, RowLocation};

/// Compares a key whose row belongs in partition 1. `records` are in the order of their positions. Each word has a
/// partition, and the flags `-` (delete) and `r` (recent).
fn list_differences(rules: &JoinRules, records: &str) -> Vec<&'static str> {
    let key = hash_key(KeyNamespace::default(), b"key");
    let row = ComparisonEntry::from_row(key.with_partition(1), 7, RowLocation { leaf_oid: 9, tid: 0 });
    let mut entries = Vec::new();
    for (word, position) in records.split(' ').zip(1..) {
        let (partition, is_recent): (i32, _) = (word[..1].parse().unwrap(), word.contains('r'));
        let state = RecordState { digest: (!word.contains('-')).then_some(7), is_recent, ..RecordState::default() };
        let location = RecordLocation { partition_index: partition as u32, offset: position };
        entries.push(ComparisonEntry::from_record(key.with_partition(partition), location, state));
        entries.push(ComparisonEntry::from_rank(key, partition, position, is_recent));
    }
    entries.sort();
    let mut differences = Vec::new();
    let result = join_entries([Ok(row)].into_iter(), entries.into_iter().map(Ok), rules, |difference| {
        differences.push(if difference.row.is_some() { "send" } else { "delete" });
        Ok(ControlFlow::Continue(()))
    });
    result.map(|_| differences).unwrap()
}

#[test]
fn a_row_must_be_live_only_in_its_partition_and_have_the_highest_position() {
    // A row that has moved is sent even where one that the topic lacks is not.
    let backfilled_leaves = LeafSelection::Only(Vec::new());
    let rules = JoinRules { counts_absent_keys: false, backfilled_leaves, ..JoinRules::for_sweep() };
    for (records, expected) in [
        ("0 0- 1", &[][..]),
        ("2 2- 1 1-r 0r", &[]),
        ("2 1", &["delete"]),
        ("0", &["delete", "send"]),
        ("1 2", &["send", "delete"]),
        ("0 1 0-", &["send"]),
        ("2 1 2- 1r", &[]),
    ] {
        assert_eq!(list_differences(&rules, records), expected, "{records}");
    }
}
