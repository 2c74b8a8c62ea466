use super::fixture::{PolicyFixture, build_name};
use crate::error::ErrorCode;
use crate::model::control_request::ResyncRequest;
use crate::policy::{TopicNames, assign_topics, find_topic_transfers, remove_collision_suffix};

fn list_topics(fixture: &PolicyFixture) -> Vec<Result<String, ErrorCode>> {
    let topics = assign_topics("p", &fixture.resolve_catalog(), &fixture.records);
    topics.into_values().map(|topic| topic.map_err(|error| error.code)).collect()
}

#[test]
fn a_topic_setting_must_give_a_short_and_unused_name() {
    let too_long = "x".repeat(250);
    let toml =
        format!("[tables]\na.topic = 'x.y'\nb.topic = 'x_y'\nc.topic = '{{name}}.state'\nd.topic = '{too_long}'");
    let mut fixture = PolicyFixture::new(&toml);
    for (oid, name) in (1..).zip(["a", "b", "c", "d", "e"]) {
        fixture.create_published_table(oid, name, "id");
    }
    let conflict = || Err(ErrorCode::TopicNameConflict);
    let expected =
        [Ok("x.y".into()), conflict(), conflict(), Err(ErrorCode::TopicNameTooLong), Ok("p.public.e".into())];
    assert_eq!(list_topics(&fixture), expected);
}

#[test]
fn a_stored_table_keeps_its_topic_until_its_setting_changes() {
    let mut fixture = PolicyFixture::new("tables.b.topic = 'shared'");
    fixture.create_published_table(1, "b", "id");
    fixture.store_tables();
    fixture.create_published_table(2, "a", "id");
    fixture.set_config("tables.a.topic = 'shared'\ntables.b.topic = 'shared'");
    assert_eq!(list_topics(&fixture), [Err(ErrorCode::TopicNameConflict), Ok("shared".into())]);
    fixture.set_config("tables.b.topic = 'moved'");
    assert_eq!(list_topics(&fixture), [Ok("p.public.a".into()), Ok("moved".into())]);
}

#[test]
fn a_colliding_tenant_topic_gets_a_reversible_suffix() {
    let mut fixture = PolicyFixture::new("tables.t.topic = '{name}.{id}'");
    fixture.create_published_table(1, "t", "id");
    let (definition, mut topic_names) = (&fixture.resolve_catalog().tables[&build_name("t")], TopicNames::new("p"));
    assert_eq!(topic_names.assign_tenant_topic(definition, "eu").unwrap(), "p.eu");
    let topic = topic_names.assign_tenant_topic(definition, "state").unwrap();
    assert_eq!(topic, "p.state-8e5d91f79cf66bba");
    assert_eq!(remove_collision_suffix(topic.strip_prefix("p.").unwrap(), &definition.name), "state");
}

#[test]
fn a_fixed_topic_follows_a_rename_and_passes_to_another_table_only_by_a_purge() {
    let find_transfers = |fixture: &PolicyFixture, resyncs: &[&ResyncRequest]| {
        find_topic_transfers("p", &fixture.resolve_catalog(), &fixture.config, fixture.records.values(), resyncs)
    };
    let transfer = [(build_name("old"), build_name("new"))];
    let mut fixture = PolicyFixture::new("tables.old.topic = 'items'");
    fixture.create_published_table(1, "old", "id");
    fixture.store_tables();
    fixture.get_table(1).name = build_name("new");
    assert_eq!(find_transfers(&fixture, &[]), transfer);

    fixture.tables.clear();
    fixture.create_published_table(2, "new", "id");
    fixture.set_config("tables.new.topic = 'items'");
    assert_eq!(find_transfers(&fixture, &[]), []);
    let purge = ResyncRequest::new(Some(build_name("new")), true, Default::default());
    assert_eq!(find_transfers(&fixture, &[&purge]), transfer);
}
