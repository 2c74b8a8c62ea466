use super::fixture::{PolicyFixture, build_name};
use crate::model::lsn::Lsn;
use crate::model::relation::{Relation, RelationColumn};
use crate::policy::column_numbers::resolve_column_numbers;
use crate::policy::find_key_and_tenant_cells;

const MASK_CARD: &str = "tables.t.mask.card = 'redact'";
const NEVER_SECRET: &str = "tables.t.never = ['secret']";

/// `polls` has the table's columns at each catalog poll. All but the last are valid until LSN 100.
fn resolve_numbers_at_lsn(commit_lsn: u64, toml: &str, polls: &[&str], streamed_names: &str) -> Option<Vec<i16>> {
    let (mut fixture, name) = (PolicyFixture::new(toml), build_name("t"));
    fixture.create_published_table(1, "t", polls[0]);
    let mut previous_columns = Vec::new();
    for column_names in polls {
        let previous_record = fixture.records.get(&name);
        previous_columns.extend(previous_record.map(|record| (Lsn(100), record.definition.list_published_columns())));
        fixture.set_columns(1, column_names);
        fixture.store_tables();
    }
    let mut record = fixture.records.remove(&name).unwrap();
    record.previous_columns = previous_columns;
    let build_column =
        |name: &str| RelationColumn { name: name.into(), type_oid: 23, typmod: -1, is_in_identity: false };
    let columns = streamed_names.split(' ').map(build_column).collect();
    resolve_column_numbers(&Relation { oid: 1, name, replica_identity: b'd', columns }, &record, Lsn(commit_lsn))
}

#[test]
fn renamed_key_is_found_only_if_one_cell_can_be_it() {
    // The key is column 2, and column 1 has been dropped.
    let (mut fixture, name) = (PolicyFixture::new(""), build_name("t"));
    fixture.create_published_table(1, "t", "id note");
    fixture.set_columns(1, "- id note");
    fixture.store_tables();
    let find_key_cells = |streamed_names: &str, identity_names: &[&str]| {
        let build_column = |name: &str| {
            let is_in_identity = identity_names.contains(&name);
            RelationColumn { name: name.into(), type_oid: 23, typmod: -1, is_in_identity }
        };
        let columns = streamed_names.split(' ').map(build_column).collect();
        let relation = Relation { oid: 1, name: name.clone(), replica_identity: b'd', columns };
        find_key_and_tenant_cells(&relation, &fixture.records[&name], &Default::default()).map(|(cells, _)| cells)
    };
    assert_eq!(find_key_cells("dropped renamed note", &["renamed"]), Some(vec![1]));
    assert_eq!(find_key_cells("renamed note", &["renamed", "note"]), Some(vec![0]));
    assert_eq!(find_key_cells("dropped renamed note", &["dropped", "renamed", "note"]), None);
}

#[test]
fn numbers_are_certain_across_renames_and_either_adds_or_drops() {
    let renamed_and_added = ["id secret a", "id a secret b c"];
    assert_eq!(resolve_numbers_at_lsn(1, NEVER_SECRET, &renamed_and_added, "id secret a"), Some(vec![1, 2, 3]));
    assert_eq!(resolve_numbers_at_lsn(1, NEVER_SECRET, &renamed_and_added, "id a secret b"), Some(vec![1, 2, 3, 4]));
    let dropped = ["id secret a b c", "id - a - c"];
    assert_eq!(resolve_numbers_at_lsn(1, NEVER_SECRET, &dropped, "id secret a b c"), Some(vec![1, 2, 3, 4, 5]));
    assert_eq!(resolve_numbers_at_lsn(1, NEVER_SECRET, &dropped, "id a c"), Some(vec![1, 3, 5]));
    assert_eq!(
        resolve_numbers_at_lsn(1, MASK_CARD, &["id card -", "id card - note"], "id card note"),
        Some(vec![1, 2, 4])
    );
}

#[test]
fn a_drop_and_an_add_leave_the_numbers_uncertain_until_the_stream_passes_them() {
    for (toml, polls, streamed_names, numbers) in [
        (MASK_CARD, &["id card", "id - note"][..], "id note", vec![1, 3]),
        (MASK_CARD, &["id card", "id -", "id - note"], "id note", vec![1, 3]),
        (NEVER_SECRET, &["id secret a", "id - b a"], "id b a", vec![1, 3, 4]),
    ] {
        assert_eq!(resolve_numbers_at_lsn(99, toml, polls, streamed_names), None, "{polls:?}");
        assert_eq!(resolve_numbers_at_lsn(100, toml, polls, streamed_names), Some(numbers), "{polls:?}");
    }
}

#[test]
fn a_column_that_was_added_and_dropped_can_hide_a_drop() {
    // Without column 2 and with column 5, the withheld column 4 is in the cell of column 3.
    assert_eq!(resolve_numbers_at_lsn(1, NEVER_SECRET, &["id a b secret", "id - b secret -"], "id a b secret"), None);
}

#[test]
fn uncertain_cells_are_accepted_if_none_of_them_is_sent() {
    assert_eq!(
        resolve_numbers_at_lsn(1, NEVER_SECRET, &["id a secret", "id a - added"], "id a secret"),
        Some(vec![1, 2, 3])
    );
}
