//! Applies the settings that add, drop, rename or extract the top-level fields of a key or a value.

use std::collections::{BTreeMap, HashSet};

use super::schema::{ConnectField, ConnectSchema, ConnectType, ValueSource};
use crate::message::fields::reserve_field_name;
use crate::model::message_options::MessageOptions;

/// Splits an entry of `add_fields` or `add_headers` into its path in the envelope and its name.
pub fn parse_added_field(entry: &str) -> (&str, String) {
    entry
        .split_once(':')
        .map_or_else(|| (entry, format!("__{}", entry.replace('.', "_"))), |(path, name)| (path, name.into()))
}

/// None unless the entry's path is that of a primitive field of `envelope` outside its rows.
pub fn build_added_field(envelope: &ConnectSchema, entry: &str) -> Option<ConnectField> {
    let (path, name) = parse_added_field(entry);
    let field = match path.split_once('.') {
        Some((parent @ ("source" | "transaction"), child)) => envelope.find_field(parent)?.schema.find_field(child)?,
        _ => envelope.find_field(path)?,
    };
    let schema = ConnectSchema { default: None, ..field.schema.clone().into_optional() };
    matches!(schema.kind, ConnectType::String | ConnectType::Int64)
        .then(|| ConnectField::new(name, schema, field.source.clone()))
}

pub fn shape_value(schema: ConnectSchema, options: &MessageOptions) -> ConnectField {
    let is_kept = |name: &str| {
        let is_in = |names: &[String]| names.iter().any(|listed| listed == name);
        !is_in(&options.drop_fields) && (options.keep_fields.is_empty() || is_in(&options.keep_fields))
    };
    shape_struct(schema, is_kept, &options.rename_fields, options.value_field.as_deref())
}

pub fn shape_key(schema: ConnectSchema, options: &MessageOptions) -> ConnectField {
    let mut root = shape_struct(schema, |_| true, &options.rename_key_fields, None);
    // The policy accepts `key_field` only for a key of that one column, which keeps its first name here.
    if let (Some(_), [field]) = (&options.key_field, root.schema.get_fields()) {
        root = field.clone();
    }
    root
}

/// A `bare_field` that the struct lacks gives a null. The policy rejects it, but an older row may not have it yet.
fn shape_struct(
    schema: ConnectSchema,
    is_kept: impl Fn(&str) -> bool,
    new_names: &BTreeMap<String, String>,
    bare_field: Option<&str>,
) -> ConnectField {
    let kept_fields = schema.get_fields().iter().filter(|field| is_kept(field.get_name()));
    let fields = make_names_unique(kept_fields.map(|field| match new_names.get(field.get_name()) {
        Some(name) => field.clone().with_name(name.clone()),
        None => field.clone(),
    }));
    let schema = ConnectSchema { kind: ConnectType::Struct(fields.into()), ..schema };
    match bare_field.map(|name| schema.find_field(name)) {
        None => ConnectField::new("", schema, ValueSource::Struct),
        Some(Some(field)) => field.clone(),
        Some(None) => ConnectField::from_optional_type("", ConnectType::String, ValueSource::Null),
    }
}

/// A repeated name gets a number, as in `total_2`, so that no field hides another.
pub fn make_names_unique(fields: impl Iterator<Item = ConnectField>) -> Vec<ConnectField> {
    let mut used_names = HashSet::new();
    let rename_field = |field: ConnectField| {
        let name = reserve_field_name(field.get_name(), &mut used_names);
        if name == field.get_name() { field } else { field.with_name(name) }
    };
    fields.map(rename_field).collect()
}
