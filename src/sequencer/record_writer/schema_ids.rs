//! The ids that the schema registry has returned in this session.

use std::collections::HashMap;

use xxhash_rust::xxh3::xxh3_128;

use crate::sequencer::io_request::IoRequest;

/// Keyed by a hash, so that the schemas of many tables are not kept in memory.
#[derive(Default)]
pub struct SchemaIds(HashMap<u128, u32>);

fn hash_schema(subject: &str, schema: &str) -> u128 {
    xxh3_128([subject, schema].join("\n").as_bytes())
}

impl SchemaIds {
    pub fn insert_id(&mut self, subject: &str, schema: &str, schema_id: u32) {
        self.0.insert(hash_schema(subject, schema), schema_id);
    }

    pub fn find_id(&self, subject: &str, schema: &str) -> Option<u32> {
        self.0.get(&hash_schema(subject, schema)).copied()
    }

    pub fn require_id(&self, subject: String, schema: String) -> Result<u32, IoRequest> {
        self.find_id(&subject, &schema).ok_or_else(|| IoRequest::RegisterSchemas(vec![(subject, schema)]))
    }
}
