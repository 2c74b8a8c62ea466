//! Checks that the schema registry in use is the one that assigned the schema ids in the topics.
//!
//! A registry's address may change, so it is identified by one schema and its id.

use crate::error::{Error, ErrorCode, Result};
use crate::model::checkpoint::RegistryFingerprint;
use crate::registry::SchemaRegistry;

pub async fn check_registry(registry: &SchemaRegistry, stored: &RegistryFingerprint) -> Result<()> {
    let schema_id = stored.schema_id;
    let schema = registry.find_schema(schema_id).await?;
    if schema.is_some_and(|schema| build_fingerprint(registry, schema_id, &schema) == *stored) {
        return Ok(());
    }
    let source = if stored.is_embedded { "the embedded registry" } else { "an external registry" };
    Err(Error::new(
        ErrorCode::RegistryMismatch,
        format!(
            "the topics carry schema ids from {source}, and the registry in use does not have them (schema id {schema_id})"
        ),
        "configure that registry again; or reset the pipeline with `pgsluice teardown --topics`",
    ))
}

/// Hashes the canonical form of `schema`, because registries reformat the JSON.
pub fn build_fingerprint(registry: &SchemaRegistry, schema_id: u32, schema: &str) -> RegistryFingerprint {
    let parsed = apache_avro::Schema::parse_str(schema);
    let schema_hash = parsed.map(|parsed| parsed.fingerprint::<apache_avro::rabin::Rabin>().to_string());
    RegistryFingerprint { is_embedded: registry.is_embedded(), schema_id, schema_hash: schema_hash.unwrap_or_default() }
}
