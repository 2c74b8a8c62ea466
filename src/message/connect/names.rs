//! The names of Debezium's schemas and fields.

use std::fmt::Write;

use crate::model::message_options::{MessageOptions, NameAdjustment};
use crate::model::row::TableName;

/// The value of `source.name`.
pub fn get_server_name<'a>(pipeline: &'a str, options: &'a MessageOptions) -> &'a str {
    options.server_name.as_deref().unwrap_or(pipeline)
}

/// `suffix` is `Key`, `Value` or `Envelope`. The rest is the name of the table's topic before any routing.
pub fn build_debezium_schema_name(pipeline: &str, table: &TableName, suffix: &str, options: &MessageOptions) -> String {
    let prefix = options.schema_prefix.clone().unwrap_or_else(|| {
        let topic = format!("{}.{}.{}", get_server_name(pipeline, options), table.schema, table.table);
        topic.replace(|character: char| !character.is_ascii_alphanumeric() && !"._-".contains(character), "_")
    });
    adjust_name(&format!("{prefix}.{suffix}"), options.schema_names, true)
}

pub fn adjust_field_name(name: &str, adjustment: NameAdjustment) -> String {
    adjust_name(name, adjustment, false)
}

/// Debezium replaces each UTF-16 code unit separately.
pub fn adjust_name(name: &str, adjustment: NameAdjustment, allows_dots: bool) -> String {
    if adjustment == NameAdjustment::None {
        return name.to_owned();
    }
    let mut adjusted = String::new();
    for (index, unit) in name.encode_utf16().enumerate() {
        match (char::from_u32(unit.into()).unwrap_or_default(), adjustment) {
            (character @ ('a'..='z' | 'A'..='Z'), _) => adjusted.push(character),
            (digit @ '0'..='9', _) if index > 0 => adjusted.push(digit),
            ('.', _) if index > 0 && allows_dots => adjusted.push('.'),
            (_, NameAdjustment::AvroUnicode) => {
                write!(adjusted, "_u{}{unit:x}", if unit <= 0xff { "00" } else { "" })
                    .expect("a String accepts any text");
            }
            (digit @ '0'..='9', _) => adjusted.extend(['_', digit]),
            _ => adjusted.push('_'),
        }
    }
    adjusted
}
