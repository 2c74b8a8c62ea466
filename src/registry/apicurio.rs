//! Versions 2 and 3 of Apicurio Registry's own API. A subject is an artifact of one group, as in its converter.

use std::sync::Arc;

use reqwest::StatusCode;
use serde_json::{Value, json};

use super::http::{RegistryHttpClient, RegistryResponse};
use crate::config::{RegistryConfig, SchemaIdKind};
use crate::error::Result;

const JSON_CONTENT_TYPE: &str = "application/json";
const VERSIONS_PER_PAGE: usize = 100;

pub struct ApicurioApi {
    is_version_3: bool,
    id_kind: SchemaIdKind,
    group: String,
}

impl ApicurioApi {
    /// None unless the path of `settings.url` is that of Apicurio's own API.
    pub fn from_settings(settings: &RegistryConfig) -> Option<Self> {
        let version = settings.get_apicurio_version()?;
        Some(Self { is_version_3: version == 3, id_kind: settings.get_id_kind(), group: settings.group.clone() })
    }

    pub async fn request_system_info(&self, http: &RegistryHttpClient) -> Result<RegistryResponse> {
        http.send_get(&["system", "info"], &[]).await
    }

    /// With `may_register`, adds `schema` as a version unless the artifact has it. None if it is not registered.
    pub async fn request_schema_id(
        &self,
        http: &RegistryHttpClient,
        subject: &str,
        schema: &str,
        may_register: bool,
    ) -> Result<Option<u32>> {
        let (group, mut body) = (self.group.as_str(), schema.to_owned());
        let mut headers = vec![("Content-Type", JSON_CONTENT_TYPE)];
        let (path, query, version_pointer): (&[&str], &[(&str, &str)], _) = match (may_register, self.is_version_3) {
            (true, false) => {
                headers.extend([("X-Registry-ArtifactId", subject), ("X-Registry-ArtifactType", "AVRO")]);
                (&["groups", group, "artifacts"], &[("ifExists", "RETURN_OR_UPDATE"), ("canonical", "false")], "")
            }
            (true, true) => {
                let version = json!({"content": {"content": schema, "contentType": JSON_CONTENT_TYPE}});
                body = json!({"artifactId": subject, "artifactType": "AVRO", "firstVersion": version}).to_string();
                (&["groups", group, "artifacts"], &[("ifExists", "FIND_OR_CREATE_VERSION")], "/version")
            }
            (false, false) => (&["groups", group, "artifacts", subject, "meta"], &[("canonical", "true")], ""),
            (false, true) => (
                &["search", "versions"],
                &[("groupId", group), ("artifactId", subject), ("orderby", "globalId"), ("order", "desc")],
                "/versions/0",
            ),
        };
        let response = http.send_post(path, query, &headers, body).await?;
        let document = response.parse_body::<Value>();
        let id_name = if self.id_kind == SchemaIdKind::Global { "globalId" } else { "contentId" };
        match document.pointer(version_pointer).and_then(|version| parse_id(&version[id_name])) {
            Some(id) if response.status.is_success() => Ok(Some(id)),
            _ if !may_register && (response.status == StatusCode::NOT_FOUND || document["versions"] == json!([])) => {
                Ok(None)
            }
            _ => Err(http.build_response_error(&format!("the schema of {subject}"), &response)),
        }
    }

    pub async fn request_schema(&self, http: &RegistryHttpClient, id: u32) -> Result<Option<Arc<str>>> {
        self.request_content(http, self.id_kind, id).await
    }

    /// The converter of version 3 registers each nested record as an artifact, so references are resolved.
    async fn request_content(
        &self,
        http: &RegistryHttpClient,
        id_kind: SchemaIdKind,
        id: u32,
    ) -> Result<Option<Arc<str>>> {
        let collection = if id_kind == SchemaIdKind::Global { "globalIds" } else { "contentIds" };
        let query = if self.is_version_3 { ("references", "DEREFERENCE") } else { ("dereference", "true") };
        let response = http.send_get(&["ids", collection, &id.to_string()], &[query]).await?;
        match str::from_utf8(&response.body) {
            Ok(schema) if response.status.is_success() => Ok(Some(schema.into())),
            _ if response.is_reported_not_found() => Ok(None),
            _ => Err(http.build_response_error(&format!("a request for schema {id}"), &response)),
        }
    }

    /// The schemas of the artifact's last `max_count` versions, oldest first.
    pub async fn list_versions(
        &self,
        http: &RegistryHttpClient,
        subject: &str,
        max_count: usize,
    ) -> Result<Vec<Arc<str>>> {
        let (mut global_ids, limit) = (Vec::new(), VERSIONS_PER_PAGE.to_string());
        loop {
            let offset = global_ids.len().to_string();
            let query = [("offset", offset.as_str()), ("limit", &limit)];
            let response = http.send_get(&["groups", &self.group, "artifacts", subject, "versions"], &query).await?;
            let document = response.parse_body::<Value>();
            let page = match document["versions"].as_array() {
                Some(page) if response.status.is_success() => page,
                _ if response.is_reported_not_found() => break,
                _ => {
                    return Err(
                        http.build_response_error(&format!("a request for the versions of {subject}"), &response)
                    );
                }
            };
            global_ids.extend(page.iter().map(|version| parse_id(&version["globalId"])));
            if page.is_empty() || document["count"].as_u64().is_none_or(|count| count <= global_ids.len() as u64) {
                break;
            }
        }
        global_ids.sort();
        let mut schemas = Vec::new();
        for &id in global_ids[global_ids.len().saturating_sub(max_count)..].iter().flatten() {
            schemas.extend(self.request_content(http, SchemaIdKind::Global, id).await?);
        }
        Ok(schemas)
    }
}

fn parse_id(json: &Value) -> Option<u32> {
    json.as_u64()?.try_into().ok()
}
