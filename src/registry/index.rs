//! The in-memory index of the schemas topic. It does no I/O.
//!
//! A schema's id is one more than the offset of the first record that has its text, and a subject's versions are its
//! distinct schemas in offset order. So every reader derives the same ids, even after concurrent writes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A record's value, as JSON. Records have no key, so compaction cannot remove one.
#[derive(Serialize, Deserialize)]
pub struct SchemaEntry {
    pub subject: String,
    pub schema: String,
}

#[derive(Default)]
pub struct SchemaIndex {
    ids: HashMap<Arc<str>, u32>,
    schemas: HashMap<u32, Arc<str>>,
    subjects: BTreeMap<String, Vec<u32>>,
}

impl SchemaIndex {
    /// Idempotent.
    pub fn add_entry(&mut self, id_if_new: u32, entry: SchemaEntry) {
        let schema = Arc::<str>::from(entry.schema);
        let id = *self.ids.entry(schema.clone()).or_insert(id_if_new);
        self.schemas.entry(id).or_insert(schema);
        let versions = self.subjects.entry(entry.subject).or_default();
        if !versions.contains(&id) {
            versions.push(id);
        }
    }

    /// The schema's id, if it is registered under this subject.
    pub fn get_id(&self, subject: &str, schema: &str) -> Option<u32> {
        self.ids.get(schema).copied().filter(|id| self.get_version_ids(subject).is_some_and(|ids| ids.contains(id)))
    }

    pub fn get_schema(&self, id: u32) -> Option<Arc<str>> {
        self.schemas.get(&id).cloned()
    }

    pub fn list_subjects(&self) -> impl Iterator<Item = &str> {
        self.subjects.keys().map(String::as_str)
    }

    /// The ids of versions 1, 2 and so on.
    pub fn get_version_ids(&self, subject: &str) -> Option<&[u32]> {
        self.subjects.get(subject).map(Vec::as_slice)
    }

    pub fn list_schemas(&self, subject: &str) -> Vec<Arc<str>> {
        self.get_version_ids(subject).unwrap_or_default().iter().filter_map(|&id| self.get_schema(id)).collect()
    }

    /// Each subject and version that has this id.
    pub fn list_references(&self, id: u32) -> impl Iterator<Item = (&str, usize)> {
        let subjects = self.subjects.iter();
        subjects
            .filter_map(move |(subject, ids)| Some((subject.as_str(), 1 + ids.iter().position(|&other| other == id)?)))
    }
}
