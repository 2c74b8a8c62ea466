//! Checks that an external registry accepts the schemas of the predicted definitions. The embedded one accepts any.

use std::iter::once;

use super::input::PlanInput;
use super::prediction::RunPrediction;
use crate::error::{Error, Result};
use crate::message::{build_key_subject, build_value_subject};
use crate::model::definition::TableDefinition;
use crate::policy::TransitionAction;
use crate::registry::ExternalRegistry;

type SubjectBuilder = fn(&str) -> String;

/// Returns the registry's refusals. It registers nothing.
pub(super) async fn check_compatibility(input: &PlanInput<'_>, prediction: &RunPrediction) -> Result<Vec<Error>> {
    let settings = &input.get_config().registry;
    let Some(url) = &settings.url else { return Ok(Vec::new()) };
    let registry = ExternalRegistry::new(url, settings)?;
    if let Err(error) = registry.check_connection().await {
        return Ok(vec![error]);
    }
    let mut errors = Vec::new();
    for (name, definition) in prediction.catalog.tables.iter().filter(|(_, table)| !table.delivery.is_outbox) {
        let Ok(subject_prefix) = &prediction.topics[name] else { continue };
        let record = prediction.state.tables.get(name).filter(|record| record.definition.topic == definition.topic);
        let tenant_topics = record.into_iter().flat_map(|record| &record.topics).filter(|topic| topic.tenant.is_some());
        let prefixes = Vec::from_iter(once(subject_prefix).chain(tenant_topics.map(|topic| &topic.name)));
        for (build_subject, schema) in build_schemas(input, prediction, definition) {
            for prefix in &prefixes {
                errors.extend(registry.check_compatibility(&build_subject(prefix), &schema).await.err());
            }
        }
    }
    Ok(errors)
}

/// Returns each schema that `run` will register for `definition`, with the function that names its subject.
fn build_schemas(
    input: &PlanInput,
    prediction: &RunPrediction,
    definition: &TableDefinition,
) -> Vec<(SubjectBuilder, String)> {
    let (pipeline_name, name, projection) = (&input.pipeline.name, &definition.name, definition.build_projection(None));
    let record = prediction.state.tables.get(name);
    let mut field_history = record.map(|record| record.field_history.clone()).unwrap_or_default();
    let encoder =
        definition.build_value_encoder(pipeline_name, &input.session.database, &projection, &mut field_history);
    let mut schemas = Vec::from_iter(
        encoder.uses_registry().then(|| (build_value_subject as SubjectBuilder, encoder.build_schema())),
    );
    // Every other transition keeps the stored key schema.
    if matches!(prediction.transitions[name].action, TransitionAction::Load { .. })
        && let Some(encoder) = definition.build_first_key_encoder(pipeline_name).filter(|key| key.uses_registry())
    {
        schemas.push((build_key_subject, encoder.build_schema()));
    }
    schemas
}
