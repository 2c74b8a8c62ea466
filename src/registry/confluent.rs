//! Confluent's registry API.

use std::sync::Arc;

use reqwest::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::http::{RegistryHttpClient, RegistryResponse};
use crate::error::Result;

pub(super) const CONTENT_TYPE: &str = "application/vnd.schemaregistry.v1+json";

/// The union of the fields that are read from any response.
#[derive(Default, Deserialize)]
struct ConfluentResponse {
    id: Option<u32>,
    version: Option<u32>,
    schema: Option<Arc<str>>,
    is_compatible: Option<bool>,
    error_code: Option<u32>,
}

pub async fn request_schema_types(http: &RegistryHttpClient) -> Result<RegistryResponse> {
    http.send_get(&["schemas", "types"], &[]).await
}

/// With `may_register`, adds `schema` as a version unless the subject has it. None if it is not registered.
pub async fn request_schema_id(
    http: &RegistryHttpClient,
    subject: &str,
    schema: &str,
    may_register: bool,
) -> Result<Option<u32>> {
    let path: &[&str] = if may_register { &["subjects", subject, "versions"] } else { &["subjects", subject] };
    let response = post_schema(http, path, schema).await?;
    match response.parse_body() {
        ConfluentResponse { id: Some(id), .. } if response.status.is_success() => Ok(Some(id)),
        ConfluentResponse { error_code: Some(40401 | 40403), .. } if !may_register => Ok(None),
        _ => Err(http.build_response_error(&format!("the schema of {subject}"), &response)),
    }
}

pub async fn request_schema(http: &RegistryHttpClient, id: u32) -> Result<Option<Arc<str>>> {
    let response = http.send_get(&["schemas", "ids", &id.to_string()], &[]).await?;
    match response.parse_body() {
        ConfluentResponse { schema: Some(schema), .. } if response.status.is_success() => Ok(Some(schema)),
        ConfluentResponse { error_code: Some(40403), .. } => Ok(None),
        _ => Err(http.build_response_error(&format!("a request for schema {id}"), &response)),
    }
}

/// The schemas of the subject's last `max_count` version numbers, oldest first and without deleted versions.
pub async fn list_versions(http: &RegistryHttpClient, subject: &str, max_count: usize) -> Result<Vec<Arc<str>>> {
    let Some((latest_number, latest)) = find_version(http, subject, "latest").await? else { return Ok(Vec::new()) };
    let mut schemas = Vec::new();
    for number in (latest_number as usize).saturating_sub(max_count) + 1..latest_number as usize {
        schemas.extend(find_version(http, subject, &number.to_string()).await?.map(|(_, schema)| schema));
    }
    schemas.push(latest);
    Ok(schemas)
}

/// The number and the schema of `version`, which is a number or "latest".
async fn find_version(http: &RegistryHttpClient, subject: &str, version: &str) -> Result<Option<(u32, Arc<str>)>> {
    let response = http.send_get(&["subjects", subject, "versions", version], &[]).await?;
    match response.parse_body() {
        ConfluentResponse { version: Some(number), schema: Some(schema), .. } if response.status.is_success() => {
            Ok(Some((number, schema)))
        }
        _ if response.status == StatusCode::NOT_FOUND => Ok(None),
        _ => Err(http.build_response_error(&format!("a request for version {version} of {subject}"), &response)),
    }
}

pub async fn check_compatibility(http: &RegistryHttpClient, subject: &str, schema: &str) -> Result<()> {
    let mut response = post_schema(http, &["compatibility", "subjects", subject, "versions", "latest"], schema).await?;
    match response.parse_body() {
        ConfluentResponse { is_compatible: Some(true), .. }
        | ConfluentResponse { error_code: Some(40401 | 40402), .. } => return Ok(()),
        ConfluentResponse { is_compatible: Some(false), .. } => response.status = StatusCode::CONFLICT,
        _ => {}
    }
    Err(http.build_response_error(&format!("the compatibility check of subject {subject}"), &response))
}

async fn post_schema(http: &RegistryHttpClient, path: &[&str], schema: &str) -> Result<RegistryResponse> {
    http.send_post(path, &[], &[("Content-Type", CONTENT_TYPE)], json!({"schema": schema}).to_string()).await
}
