use std::sync::Arc;

use super::fixture::{ComponentFixture, build_context, build_definition, build_state, expect_request};
use crate::error::ErrorCode;
use crate::message::Op;
use crate::model::definition::TableDefinition;
use crate::model::table_phase::TablePhase;
use crate::sequencer::table_registrar::{TableRegistrar, TableRegistration};
use crate::sequencer::{IoRequest, ProvisionedTopic, StepError};

#[test]
fn new_tables_share_one_request_of_each_kind() {
    let mut fixture = ComponentFixture::from_state(build_context(), build_state([]));
    let mut registrar = TableRegistrar::new(Arc::clone(&fixture.context));
    let definitions = [0, 1].map(|id| Arc::new(build_definition(id)));
    let registrations = definitions.each_ref().map(|definition| TableRegistration {
        definition,
        stored_id: None,
        requires_new_topics: true,
        sends_rows: true,
    });

    let request =
        expect_request(registrar.register_tables(&mut fixture.tables, &mut fixture.writer, &registrations, None));
    let IoRequest::CreateTopics(topics) = request else { panic!("expected topics, got {request:?}") };
    assert_eq!(Vec::from_iter(topics.iter().map(|request| &request.topic)), ["p.public.t0", "p.public.t1"]);
    for (request, has_records) in topics.into_iter().zip([false, true]) {
        registrar.supply_topic(request.topic, ProvisionedTopic { partition_count: 3, has_records });
    }
    let request =
        expect_request(registrar.register_tables(&mut fixture.tables, &mut fixture.writer, &registrations, None));
    assert!(fixture.tables.registry.get_tables().is_empty());
    fixture.supply_schemas(request);
    registrar.register_tables(&mut fixture.tables, &mut fixture.writer, &registrations, None).unwrap();

    let tables = fixture.tables.iter_stored_tables().map(|table| {
        (table.progress.phase.clone(), table.progress.needs_sweep, table.record.topics[0].partition_count)
    });
    assert_eq!(Vec::from_iter(tables), [(TablePhase::Pending, false, 3), (TablePhase::Pending, true, 3)]);
}

#[test]
fn topic_is_recreated_only_by_a_session_that_has_not_written_to_it() {
    let mut fixture = ComponentFixture::new(build_definition(0));
    let mut registrar = TableRegistrar::new(Arc::clone(&fixture.context));
    let definition = &Arc::new(TableDefinition { key: Vec::new(), ..build_definition(0) });
    let registrations =
        [TableRegistration { definition, stored_id: Some(0), requires_new_topics: true, sends_rows: true }];

    let request =
        expect_request(registrar.register_tables(&mut fixture.tables, &mut fixture.writer, &registrations, None));
    assert!(matches!(request, IoRequest::DeleteTopics(topics) if topics == ["p.public.t0"]));
    fixture.write_row(Op::Create, "1", "").unwrap();
    let result = registrar.register_tables(&mut fixture.tables, &mut fixture.writer, &registrations, None);
    assert!(matches!(result, Err(StepError::Failed(error)) if error.code == ErrorCode::SessionRestartRequired));
}
