use super::fixture::{PolicyFixture, build_name};
use crate::error::ErrorCode;
use crate::model::catalog_table::ReplicaIdentity;
use crate::model::control_request::ResyncRequest;
use crate::model::retention::Retention;
use crate::policy::TransitionAction::{self, Blocked, Load, Repair, Stale};
use crate::policy::{
    IncompatibleChange, LoadReason, RemovalCause, RepairReason, StaleReason, StoredTable, TableTransition,
    classify_transition,
};

/// The table `t`, with OID 1, has been streamed under the default config.
fn build_streamed_table_fixture() -> PolicyFixture {
    let mut fixture = PolicyFixture::new("");
    fixture.create_published_table(1, "t", "id note");
    fixture.store_tables();
    fixture
}

fn classify_table(fixture: &PolicyFixture, resyncs: &[&ResyncRequest]) -> TableTransition {
    let name = build_name("t");
    let stored = fixture.records.get(&name).map(|record| StoredTable::new(record, &fixture.progress, &fixture.config));
    classify_transition(stored, &fixture.resolve_catalog().tables[&name], &fixture.config, resyncs)
}

fn classify_action(fixture: &PolicyFixture) -> TransitionAction {
    classify_table(fixture, &[]).action
}

fn build_load(change: IncompatibleChange, requires_new_topics: bool) -> TransitionAction {
    Load { reason: LoadReason::IncompatibleChange(change), requires_new_topics, sends_rows: true }
}

#[test]
fn a_new_table_is_loaded_unless_load_is_false() {
    for (toml, sends_rows) in [("", true), ("tables.t.load = false", false)] {
        let mut fixture = PolicyFixture::new(toml);
        fixture.create_published_table(1, "t", "id");
        assert_eq!(
            classify_action(&fixture),
            Load { reason: LoadReason::NewTable, requires_new_topics: true, sends_rows }
        );
    }
}

#[test]
fn only_a_column_change_that_can_alter_rows_causes_a_repair() {
    for (column_names, expected_reason) in [
        ("id note", None),
        ("id note added", None),
        ("id -", Some(RepairReason::ColumnRemoved)),
        ("id label", Some(RepairReason::ColumnRenamed)),
        ("renamed_key note", Some(RepairReason::ColumnRenamed)),
        ("id note -", Some(RepairReason::ColumnAddedAndDropped)),
    ] {
        let mut fixture = build_streamed_table_fixture();
        fixture.create_table(1, "t", column_names);
        let expected = expected_reason.map_or(TransitionAction::None, |reason| Repair { reason, sweeps: true });
        assert_eq!(classify_action(&fixture), expected, "{column_names}");
    }
}

#[test]
fn a_repair_is_deferred_by_the_settings_and_by_a_deleted_topic() {
    let mut fixture = build_streamed_table_fixture();
    let (reason, deferred) = (RepairReason::TypeChanged, Stale(StaleReason::RepairDeferred(RepairReason::TypeChanged)));
    fixture.set_config("tables.t = { text = ['note'], reload = 'manual' }");
    assert_eq!(classify_action(&fixture), deferred);
    fixture.set_config("tables.t = { text = ['note'], load = false }");
    assert_eq!(classify_action(&fixture), Repair { reason, sweeps: true });
    fixture.progress.stale_reason = Some("its topic is from before a change of key".into());
    assert_eq!(classify_action(&fixture), deferred);
    fixture.progress.lost_topics.push("p.public.t".into());
    assert_eq!(classify_action(&fixture), Stale(StaleReason::Suspended));
}

#[test]
fn a_keyless_archive_table_becomes_stale_instead_of_reloading() {
    let mut fixture = build_streamed_table_fixture();
    fixture.remove_key(1, ReplicaIdentity::Full);
    fixture.store_tables();
    fixture.get_table(1).stamps.membership_stamp += 1;
    let reason = RepairReason::MembershipChanged;
    assert_eq!(classify_action(&fixture), Repair { reason, sweeps: true });
    fixture.set_config("tables.t.archive = true");
    assert_eq!(classify_action(&fixture), Stale(StaleReason::RepairDeferred(reason)));
}

#[test]
fn an_incompatible_change_blocks_unless_the_topic_is_empty_or_purged() {
    let purge = ResyncRequest::new(None, true, Default::default());
    for (setting, expected_load) in [
        ("topic = 'other'", build_load(IncompatibleChange::Topic, true)),
        ("format = 'flat'", build_load(IncompatibleChange::Setting("format"), false)),
        ("encoding = 'json'", build_load(IncompatibleChange::Setting("encoding"), true)),
        ("constants.shard = 'a'", build_load(IncompatibleChange::Key, false)),
        ("text = ['id']", build_load(IncompatibleChange::Key, false)),
    ] {
        let mut fixture = build_streamed_table_fixture();
        fixture.set_config(&format!("tables.t.{setting}"));
        let action = classify_action(&fixture);
        assert!(matches!(&action, Blocked(error) if error.code == ErrorCode::IncompatibleTableChange), "{action:?}");
        assert_eq!(classify_table(&fixture, &[&purge]).action, expected_load);
        fixture.progress.topic_has_records = false;
        assert_eq!(classify_action(&fixture), expected_load);
    }
}

#[test]
fn a_restored_table_waits_for_its_key() {
    let mut fixture = build_streamed_table_fixture();
    fixture.tables.clear();
    fixture.create_published_table(2, "t", "id note");
    assert_eq!(classify_action(&fixture), Repair { reason: RepairReason::TableReplaced, sweeps: true });
    fixture.remove_key(2, ReplicaIdentity::Missing);
    assert_eq!(classify_action(&fixture), Stale(StaleReason::KeyMissing));
}

#[test]
fn a_table_that_had_no_identity_may_get_a_key() {
    let mut fixture = build_streamed_table_fixture();
    fixture.remove_key(1, ReplicaIdentity::Missing);
    fixture.store_tables();
    fixture.create_table(1, "t", "id note");
    assert_eq!(classify_action(&fixture), build_load(IncompatibleChange::Key, true));
}

#[test]
fn archive_decides_what_a_dropped_partition_does() {
    let mut fixture = PolicyFixture::new("");
    fixture.create_partitioned_table(1, "t");
    fixture.publish_table(1);
    fixture.store_tables();
    fixture.tables.remove(&2);
    let undecided = Retention::Undecided { reason: RemovalCause::PartitionRemoved.as_str().into() };
    let sweep = Repair { reason: RepairReason::PartitionRemoved, sweeps: true };
    for (toml, action, retention) in [
        ("", TransitionAction::None, undecided),
        ("tables.t.archive = false", sweep, Retention::NoRetainedRows),
        ("tables.t.archive = true", TransitionAction::None, Retention::Archived),
    ] {
        fixture.set_config(toml);
        assert_eq!(classify_table(&fixture, &[]), TableTransition { action, retention, changes_membership: true });
    }
    // The dropped partition must not hide another reason, and that repair must keep its rows.
    fixture.get_table(3).stamps.filenode = 9;
    assert_eq!(classify_action(&fixture), Repair { reason: RepairReason::PartitionRewritten, sweeps: false });
}

#[test]
fn setting_archive_to_false_deletes_retained_rows() {
    let mut fixture = build_streamed_table_fixture();
    fixture.progress.retention = Retention::Archived;
    fixture.set_config("tables.t.archive = false");
    let action = Repair { reason: RepairReason::RetainedRows, sweeps: true };
    let expected = TableTransition { action, retention: Retention::NoRetainedRows, changes_membership: false };
    assert_eq!(classify_table(&fixture, &[]), expected);
}
