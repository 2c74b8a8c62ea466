use std::path::Path;

use super::build_settings;
use crate::compare::key_filter::KeyFilter;
use crate::compare::{KeyNamespace, SpillSettings, SpillSorter, hash_key};
use crate::error::{ErrorCode, Result};
use crate::model::comparison::RowLocation;

fn fill_sorter(settings: &SpillSettings, tids: impl IntoIterator<Item = u64>) -> Result<SpillSorter<RowLocation>> {
    let mut sorter = SpillSorter::new(settings, 1);
    tids.into_iter().try_for_each(|tid| sorter.push_entry(RowLocation { leaf_oid: 7, tid }))?;
    Ok(sorter)
}

#[test]
fn entries_are_sorted_at_any_size_and_can_be_read_again() {
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    for (entry_count, memory_bytes) in [(0, 64), (4, 64), (5, 64), (1000, 64), (20_000, 40_000), (100, 1 << 20)] {
        let mut expected: Vec<_> = (0..entry_count).map(|_| rng.u64(..1 << 40)).collect();
        let sorter = fill_sorter(&build_settings(directory.path(), memory_bytes), expected.clone()).unwrap();
        assert_eq!(directory.path().read_dir().unwrap().count(), 0, "a spill file has a name");

        let mut sorted = sorter.into_sorted().unwrap();
        assert_eq!(sorted.by_ref().take(entry_count / 2).count(), entry_count / 2);
        let mut sorter = sorted.into_sorter();
        sorter.push_entry(RowLocation { leaf_oid: 7, tid: 3 }).unwrap();
        expected.push(3);
        expected.sort();
        assert_eq!(Vec::from_iter(sorter.into_sorted().unwrap().map(|location| location.unwrap().tid)), expected);
    }
}

#[test]
fn the_directory_is_needed_only_when_memory_is_full() {
    let directory = tempfile::tempdir().unwrap();
    let settings = build_settings(&directory.path().join("absent"), 1600);
    assert_eq!(fill_sorter(&settings, 0..100).unwrap().into_sorted().unwrap().count(), 100);
    let error = fill_sorter(&settings, 0..101).err().unwrap();
    assert!(error.code == ErrorCode::SpillFailed && error.cause.contains("absent"), "{error}");
}

#[test]
fn superseded_entries_do_not_fill_the_memory() {
    let mut sorter = SpillSorter::<RowLocation>::new(&build_settings(Path::new(""), 1600), 1)
        .with_pruning(|entry, next| entry.leaf_oid == next.leaf_oid);
    (0..10_000).for_each(|tid| sorter.push_entry(RowLocation { leaf_oid: tid as u32 % 10, tid }).unwrap());
    assert!(sorter.into_sorted().unwrap().map(|location| location.unwrap().tid).eq(9990..10_000));
}

#[test]
fn the_size_limit_is_an_error() {
    let directory = tempfile::tempdir().unwrap();
    let settings = SpillSettings { max_spilled_bytes: Some(1 << 20), ..build_settings(directory.path(), 1 << 19) };
    let error = fill_sorter(&settings, 0..100_000).err().unwrap();
    assert!(error.code == ErrorCode::SpillFailed && error.cause.contains("max_spill_megabytes = 1"), "{error}");
}

#[test]
fn a_key_filter_has_no_false_negative_and_few_false_positives() {
    let (mut filter, hash_number) =
        (KeyFilter::new(1 << 13), |n: u32| hash_key(KeyNamespace::default(), &n.to_le_bytes()));
    (0..2000).for_each(|number| filter.insert_key(hash_number(number)));
    assert!((0..2000).all(|number| filter.may_have_key(hash_number(number))));
    assert!((2000..12_000).filter(|&number| filter.may_have_key(hash_number(number))).count() < 100);
}
