use super::fixture::{ComponentFixture, FIRST_POSITION, build_definition};
use crate::error::ErrorCode;
use crate::message::Op;
use crate::model::definition::TableDefinition;
use crate::sequencer::IoRequest;

#[test]
fn keyed_delete_takes_one_position_and_adds_a_tombstone() {
    let mut fixture = ComponentFixture::new(build_definition(0));
    fixture.tables.lifecycle.get_progress_mut(0).may_be_awaiting_key = true;
    fixture.write_row(Op::Create, "1", "").unwrap();
    assert!(fixture.get_progress().may_be_awaiting_key);
    fixture.write_row(Op::Delete, "1", "").unwrap();
    assert!(!fixture.get_progress().may_be_awaiting_key);

    let key = fixture.encode_key("1");
    let records = fixture.writer.get_batch_mut().iter_records().map(|record| (record.key, record.value.is_some()));
    assert_eq!(Vec::from_iter(records), [true, true, false].map(|has_value| (Some(&key[..]), has_value)));
    assert_eq!(
        (fixture.writer.get_next_position(), fixture.writer.get_pending_record_count()),
        (FIRST_POSITION + 2, 2)
    );
}

#[test]
fn oversized_record_is_not_written() {
    let mut fixture = ComponentFixture::new(build_definition(0));
    let error = fixture.write_row(Op::Create, "1", &"x".repeat(fixture.context.max_record_bytes)).unwrap_err();
    assert_eq!((error.code, error.table.as_deref()), (ErrorCode::RecordTooLarge, Some("public.t0")));
    assert!(fixture.writer.get_batch_mut().is_empty());
}

#[test]
fn new_tenant_has_its_topic_and_subjects_requested_once() {
    let topic = Some("tenant.{note}".parse().unwrap());
    let mut fixture = ComponentFixture::new(TableDefinition { topic, tenant_index: Some(1), ..build_definition(0) });
    for (key, tenant) in [("1", "a"), ("2", "b"), ("3", "a")] {
        fixture.write_row(Op::Create, key, tenant).unwrap();
    }
    let topic_ids = Vec::from_iter(fixture.writer.get_batch_mut().iter_records().map(|record| record.topic.0));
    assert_eq!(topic_ids, [1, 2, 1]);

    let requests = std::iter::from_fn(|| fixture.writer.get_router_mut().take_pending_resources());
    let names = requests.flat_map(|request| match request {
        IoRequest::CreateTopics(topics) => Vec::from_iter(topics.into_iter().map(|request| request.topic)),
        IoRequest::RegisterSchemas(schemas) => Vec::from_iter(schemas.into_iter().map(|(subject, _)| subject)),
        other => panic!("unexpected {other:?}"),
    });
    let expected = ["tenant.a", "tenant.b", "tenant.a-key", "tenant.a-value", "tenant.b-key", "tenant.b-value"];
    assert_eq!(Vec::from_iter(names), expected);
}
