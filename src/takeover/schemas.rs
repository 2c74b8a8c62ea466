//! Gives schemas their ids. A plan registers none.
//!
//! A key's bytes include its schema's id, so that must be the one in the registry. Any other schema gets a placeholder.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use apache_avro::Schema;

use super::context::TakeoverContext;
use crate::error::Result;
use crate::message::parse_value_subject;

/// Far above the ids of any registry.
const FIRST_PLACEHOLDER_ID: u32 = 1 << 30;

pub struct SchemaResolver<'a> {
    context: &'a TakeoverContext,
    /// By schema.
    placeholder_ids: RefCell<HashMap<String, u32>>,
    /// `None` for an id that has no valid schema.
    schemas: RefCell<HashMap<u32, Option<Rc<Schema>>>>,
}

/// Returns an id for each pair of subject and schema.
pub(super) trait SchemaSupplier {
    fn supply_ids(&self, schemas: &[(String, String)]) -> Result<Vec<u32>>;
}

impl SchemaSupplier for SchemaResolver<'_> {
    fn supply_ids(&self, schemas: &[(String, String)]) -> Result<Vec<u32>> {
        let TakeoverContext { runtime, registry, .. } = self.context;
        let resolve_id = |(subject, schema): &(String, String)| {
            let registered_id = match parse_value_subject(subject) {
                Some(_) => None,
                None => runtime.block_on(registry.find_schema_id(subject, schema))?,
            };
            Ok(registered_id.unwrap_or_else(|| self.assign_placeholder_id(schema)))
        };
        schemas.iter().map(resolve_id).collect()
    }
}

/// Registers the schemas.
impl SchemaSupplier for TakeoverContext {
    fn supply_ids(&self, schemas: &[(String, String)]) -> Result<Vec<u32>> {
        self.runtime.block_on(self.registry.register_schemas(schemas))
    }
}

impl<'a> SchemaResolver<'a> {
    pub fn new(context: &'a TakeoverContext) -> Self {
        Self { context, placeholder_ids: RefCell::default(), schemas: RefCell::default() }
    }

    fn assign_placeholder_id(&self, schema: &str) -> u32 {
        let mut ids = self.placeholder_ids.borrow_mut();
        let next_id = FIRST_PLACEHOLDER_ID + ids.len() as u32;
        *ids.entry(schema.into()).or_insert_with(|| {
            self.schemas.borrow_mut().insert(next_id, Schema::parse_str(schema).ok().map(Rc::new));
            next_id
        })
    }

    pub fn find_schema(&self, id: u32) -> Result<Option<Rc<Schema>>> {
        if let Some(schema) = self.schemas.borrow().get(&id) {
            return Ok(schema.clone());
        }
        let text = self.context.runtime.block_on(self.context.registry.find_schema(id))?;
        let schema = text.and_then(|text| Schema::parse_str(&text).ok()).map(Rc::new);
        self.schemas.borrow_mut().insert(id, schema.clone());
        Ok(schema)
    }
}

pub(super) fn is_placeholder_id(id: u32) -> bool {
    id >= FIRST_PLACEHOLDER_ID
}
