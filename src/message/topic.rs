//! Topic names. They depend only on the names of the pipeline, the table and the tenant, so they never change.

use xxhash_rust::xxh3::xxh3_64;

use crate::model::row::TableName;
use crate::model::topic_template::{TopicPart, TopicTemplate};

pub const MAX_TOPIC_LENGTH: usize = 249;
const VALUE_SUBJECT_SUFFIX: &str = "-value";
const HASH_DIGITS: usize = 16;

/// `<pipeline>.<schema>.<table>` where Kafka allows that, else [`build_hashed_topic_name`]. No two tables get one name.
///
/// Two plain names can still differ only by `.` and `_` (`a_b.c` and `a.b_c`), which Kafka refuses: compare their
/// [`build_collision_key`], and give the later table its hashed name.
pub fn build_topic_name(pipeline: &str, table: &TableName) -> String {
    let plain = format!("{pipeline}.{}.{}", table.schema, table.table);
    let is_legal = table.schema.chars().chain(table.table.chars()).all(is_legal_in_topic);
    if is_legal && plain.len() <= MAX_TOPIC_LENGTH && !has_hash_suffix(&plain) {
        plain
    } else {
        build_hashed_topic_name(pipeline, table)
    }
}

/// The sanitized name, then a hash of the original. It collides with no other table's topic, plain or hashed.
pub fn build_hashed_topic_name(pipeline: &str, table: &TableName) -> String {
    let parts = [pipeline, &table.schema, &table.table];
    let mut sanitized = parts.map(|part| part.replace(|character| !is_legal_in_topic(character), "_")).join(".");
    sanitized.truncate(MAX_TOPIC_LENGTH - HASH_DIGITS - 1);
    // No identifier contains a NUL.
    format!("{sanitized}-{:0HASH_DIGITS$x}", xxh3_64(parts.join("\0").as_bytes()))
}

/// `tenant` is the label that replaces the template's column placeholder.
pub fn render_topic_template(template: &TopicTemplate, pipeline: &str, table: &TableName, tenant: &str) -> String {
    let parts = template.split_parts().map(|part| match part {
        TopicPart::Text(text) => text.to_owned(),
        TopicPart::Name => pipeline.to_owned(),
        TopicPart::Schema => build_tenant_label(Some(&table.schema)),
        TopicPart::Table => build_tenant_label(Some(&table.table)),
        TopicPart::Column(_) => tenant.to_owned(),
    });
    parts.collect()
}

/// A tenant's value, or a schema's or table's name, as part of a topic's name. No two values get one label.
pub fn build_tenant_label(value: Option<&str>) -> String {
    const MAX_LABEL_LENGTH: usize = 64;
    let Some(value) = value else { return "null".into() };
    let is_plain = value.chars().all(is_legal_in_topic) && (1..=MAX_LABEL_LENGTH).contains(&value.len());
    if is_plain && value != "null" && !has_hash_suffix(value) {
        return value.into();
    }
    let sanitized = value.replace(|character| !is_legal_in_topic(character), "_");
    format!("{sanitized:.32}-{:0HASH_DIGITS$x}", xxh3_64(value.as_bytes()))
}

/// Makes `name` legal as Debezium does, with `_` for each other UTF-16 code unit. Several names can have one result.
pub fn sanitize_topic_name(name: &str) -> String {
    let is_legal =
        |character: &char| is_legal_in_topic(*character) || (*character == '.' && !matches!(name, "." | ".."));
    let characters = name.encode_utf16().map(|unit| char::from_u32(unit.into()).filter(is_legal).unwrap_or('_'));
    characters.take(MAX_TOPIC_LENGTH).collect()
}

/// Kafka refuses a new topic whose collision key is that of an existing one.
pub fn build_collision_key(topic: &str) -> String {
    topic.replace('.', "_")
}

pub fn get_outbox_topic(pipeline: &str) -> String {
    format!("{pipeline}.outbox")
}

pub fn get_watermark_topic(pipeline: &str) -> String {
    format!("{pipeline}.watermarks")
}

/// The registry subject of the key schemas for `prefix`, which is a topic's name or a table's subject prefix.
pub fn build_key_subject(prefix: &str) -> String {
    format!("{prefix}-key")
}

/// Like [`build_key_subject`], for the value schemas.
pub fn build_value_subject(prefix: &str) -> String {
    format!("{prefix}{VALUE_SUBJECT_SUFFIX}")
}

/// The inverse of [`build_value_subject`]. None for any other subject.
pub fn parse_value_subject(subject: &str) -> Option<&str> {
    subject.strip_suffix(VALUE_SUBJECT_SUFFIX)
}

fn is_legal_in_topic(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '-')
}

fn has_hash_suffix(topic: &str) -> bool {
    topic.rsplit_once('-').is_some_and(|(_, end)| end.len() == HASH_DIGITS && u64::from_str_radix(end, 16).is_ok())
}
