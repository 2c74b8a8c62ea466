//! An external registry, with Confluent's API or Apicurio's, and the ids and schemas that it has returned.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use futures_util::future::try_join_all;
use reqwest::StatusCode;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::apicurio::ApicurioApi;
use super::confluent;
use super::http::RegistryHttpClient;
use crate::config::RegistryConfig;
use crate::error::{Error, ErrorCode, Result};

const MAX_CONCURRENT_REQUESTS: u64 = 16;

pub struct ExternalRegistry {
    http: RegistryHttpClient,
    /// None for Confluent's API.
    apicurio: Option<ApicurioApi>,
    auto_register: bool,
    /// By a hash of subject and schema, so that the texts need not be kept.
    ids: Mutex<HashMap<u128, u32>>,
    schemas: Mutex<HashMap<u32, Arc<str>>>,
}

impl ExternalRegistry {
    pub fn new(url: &str, settings: &RegistryConfig) -> Result<Self> {
        Ok(Self {
            http: RegistryHttpClient::new(url, settings)?,
            apicurio: ApicurioApi::from_settings(settings),
            auto_register: settings.auto_register,
            ids: Mutex::default(),
            schemas: Mutex::default(),
        })
    }

    pub async fn check_connection(&self) -> Result<()> {
        let response = match &self.apicurio {
            Some(apicurio) => apicurio.request_system_info(&self.http).await?,
            None => confluent::request_schema_types(&self.http).await?,
        };
        // Valid credentials may be limited to their own subjects.
        if response.status.is_success() || response.status == StatusCode::FORBIDDEN {
            return Ok(());
        }
        Err(self.http.build_response_error("the connection check", &response))
    }

    pub async fn register_schemas(&self, schemas: &[(String, String)]) -> Result<Vec<u32>> {
        // All versions of a subject go to one worker, which preserves their order.
        let run_worker = |number| async move {
            for (subject, schema) in
                schemas.iter().filter(|(subject, _)| xxh3_64(subject.as_bytes()) % MAX_CONCURRENT_REQUESTS == number)
            {
                let key = hash_subject_and_schema(subject, schema);
                if !self.ids.lock().unwrap().contains_key(&key) {
                    let id = self.request_schema_id(subject, schema).await?;
                    self.ids.lock().unwrap().insert(key, id);
                }
            }
            Ok::<_, Error>(())
        };
        try_join_all((0..MAX_CONCURRENT_REQUESTS).map(run_worker)).await?;
        let ids = self.ids.lock().unwrap();
        Ok(schemas.iter().map(|(subject, schema)| ids[&hash_subject_and_schema(subject, schema)]).collect())
    }

    pub async fn find_schema(&self, id: u32) -> Result<Option<Arc<str>>> {
        if let Some(schema) = self.schemas.lock().unwrap().get(&id) {
            return Ok(Some(schema.clone()));
        }
        let schema = match &self.apicurio {
            Some(apicurio) => apicurio.request_schema(&self.http, id).await?,
            None => confluent::request_schema(&self.http, id).await?,
        };
        Ok(schema.inspect(|schema| _ = self.schemas.lock().unwrap().insert(id, schema.clone())))
    }

    /// The schemas of the subject's last `max_count` versions, oldest first.
    pub async fn list_versions(&self, subject: &str, max_count: usize) -> Result<Vec<Arc<str>>> {
        match &self.apicurio {
            Some(apicurio) => apicurio.list_versions(&self.http, subject, max_count).await,
            None => confluent::list_versions(&self.http, subject, max_count).await,
        }
    }

    /// Returns the error that [`Self::register_schemas`] would return for `schema`, without registering it. Apicurio's
    /// rules are not checked.
    pub async fn check_compatibility(&self, subject: &str, schema: &str) -> Result<()> {
        match &self.apicurio {
            _ if !self.auto_register => self.request_schema_id(subject, schema).await.map(drop),
            Some(_) => Ok(()),
            None => confluent::check_compatibility(&self.http, subject, schema).await,
        }
    }

    /// The id that the subject has for `schema`. It registers nothing.
    pub async fn find_schema_id(&self, subject: &str, schema: &str) -> Result<Option<u32>> {
        self.send_schema(subject, schema, false).await
    }

    async fn request_schema_id(&self, subject: &str, schema: &str) -> Result<u32> {
        self.send_schema(subject, schema, self.auto_register).await?.ok_or_else(|| {
            Error::new(
                ErrorCode::RegistrySchemaMissing,
                format!("the current schema of {subject} is not registered, and registry.auto_register is false"),
                "register the schema that `pgsluice schema TABLE` prints, or allow auto_register",
            )
        })
    }

    async fn send_schema(&self, subject: &str, schema: &str, may_register: bool) -> Result<Option<u32>> {
        match &self.apicurio {
            Some(apicurio) => apicurio.request_schema_id(&self.http, subject, schema, may_register).await,
            None => confluent::request_schema_id(&self.http, subject, schema, may_register).await,
        }
    }
}

fn hash_subject_and_schema(subject: &str, schema: &str) -> u128 {
    xxh3_128_with_seed(schema.as_bytes(), xxh3_64(subject.as_bytes()))
}
