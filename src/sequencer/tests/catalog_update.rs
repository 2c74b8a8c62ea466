use std::sync::Arc;

use super::fixture::{ComponentFixture, FIRST_OID, build_definition};
use crate::model::control_request::ResyncRequest;
use crate::model::definition::TableDefinition;
use crate::model::lsn::Lsn;
use crate::policy::ResolvedCatalog;
use crate::sequencer::catalog_update::CatalogUpdate;
use crate::sequencer::table_registrar::TableRegistrar;
use crate::sequencer::{IoRequest, ProvisionedTopic, StepError};

fn build_catalog(definition: TableDefinition) -> ResolvedCatalog {
    ResolvedCatalog { tables: [(definition.name.clone(), Arc::new(definition))].into(), ..Default::default() }
}

/// Serves the update's requests until it succeeds.
fn apply_catalog(
    fixture: &mut ComponentFixture,
    catalog: &ResolvedCatalog,
    resyncs: &[&ResyncRequest],
    insert_lsn: Lsn,
) {
    let mut registrar = TableRegistrar::new(Arc::clone(&fixture.context));
    loop {
        let ComponentFixture { context, tables, writer, .. } = fixture;
        let update = CatalogUpdate {
            context,
            tables,
            writer,
            catalog,
            resyncs,
            insert_lsn,
            stream_lsn: Lsn(0),
            keyless_load: None,
        };
        match update.apply_transitions(&mut registrar, true) {
            Ok(()) => return,
            Err(StepError::NeedsIo(IoRequest::CreateTopics(requests))) => requests.into_iter().for_each(|request| {
                registrar.supply_topic(request.topic, ProvisionedTopic { partition_count: 1, has_records: true });
            }),
            Err(StepError::NeedsIo(request)) => fixture.supply_schemas(request),
            Err(StepError::Failed(error)) => panic!("{error}"),
        }
    }
}

#[test]
fn end_of_the_last_rule_is_recorded_while_the_key_is_missing() {
    let mut fixture = ComponentFixture::new(build_definition(0));
    let replacement = TableDefinition { oid: FIRST_OID + 1, key: Vec::new(), ..build_definition(0) };
    let catalog =
        ResolvedCatalog { newly_unrestricted_tables: [replacement.name.clone()].into(), ..build_catalog(replacement) };
    apply_catalog(&mut fixture, &catalog, &[], Lsn(10));
    let record = &fixture.tables.registry.get_table(0).record;
    assert_eq!((record.left_publication, record.restricted_until_lsn), (true, Some(Lsn(10))));
}

#[test]
fn key_change_keeps_the_column_lists_of_the_backlog() {
    let mut fixture = ComponentFixture::new(build_definition(0));
    let mut renamed = build_definition(0);
    renamed.columns[1].name = "renamed".into();
    apply_catalog(&mut fixture, &build_catalog(renamed.clone()), &[], Lsn(10));

    let mut rekeyed = renamed.clone();
    (rekeyed.columns[1].number, rekeyed.key[0].column_index) = (3, 1);
    let purge = ResyncRequest::new(None, true, Default::default());
    apply_catalog(&mut fixture, &build_catalog(rekeyed), &[&purge], Lsn(20));
    let record = &fixture.tables.registry.get_table(0).record;
    assert_eq!(record.key_schema.as_ref().unwrap().fields[0].column_names, ["renamed"]);
    let expected =
        [(Lsn(10), build_definition(0).list_published_columns()), (Lsn(20), renamed.list_published_columns())];
    assert_eq!(record.previous_columns, expected);
}
