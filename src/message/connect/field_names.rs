//! The field names that the shaping settings can refer to, by which the policy checks them.

use super::envelope::RecordNames;
use super::schema::ConnectSchema;
use super::shaping::{build_added_field, parse_added_field, shape_value};
use super::value::{describe_envelope, describe_unshaped_value};
use crate::message::fields::{EncodedColumn, assign_value_fields};
use crate::model::field_history::FieldHistory;
use crate::model::message_options::MessageOptions;
use crate::model::row::TableName;

fn describe_unnamed_envelope(columns: &[EncodedColumn], options: &MessageOptions) -> ConnectSchema {
    let fields = assign_value_fields(columns, options, &mut FieldHistory::default());
    describe_envelope(RecordNames { pipeline: "", database: "", table: &TableName::new("", "") }, &fields, options)
}

/// The first path in `add_fields` or `add_headers` that is not one of the envelope's.
pub fn find_unknown_added_path(options: &MessageOptions) -> Option<&str> {
    let mut entries = options.add_fields.iter().chain(&options.add_headers).peekable();
    let envelope = entries.peek().map(|_| describe_unnamed_envelope(&[], options))?;
    entries.find(|entry| build_added_field(&envelope, entry).is_none()).map(|entry| parse_added_field(entry).0)
}

/// The names from which `value_field` selects.
pub fn list_value_field_names(columns: &[EncodedColumn], options: &MessageOptions) -> Vec<String> {
    let schema = describe_unshaped_value(&describe_unnamed_envelope(columns, options), options);
    let root = shape_value(schema, &MessageOptions { value_field: None, ..options.clone() });
    root.schema.get_fields().iter().map(|field| field.get_name().to_owned()).collect()
}
