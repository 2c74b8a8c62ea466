//! Validates single values during deserialization, so that an error has its line.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::{Deserializer, Error};

use crate::model::mask::Mask;
use crate::model::message_options::DebeziumVersion;
use crate::model::pattern::{Pattern, PatternList};
use crate::model::topic_template::TopicTemplate;

const EXPECTED_PATTERN: &str = r"a regular expression, in single quotes, such as 'public\.orders_.*'";

/// The error describes the expected value.
pub fn parse_name(name: String) -> Result<String, &'static str> {
    let has_valid_characters = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'));
    if has_valid_characters && (1..=63).contains(&name.len()) {
        Ok(name)
    } else {
        Err("1 to 63 of A-Z, a-z, 0-9, _ and -")
    }
}

/// The error describes the expected value.
pub fn parse_listen(address: &str) -> Result<SocketAddr, &'static str> {
    address.parse().map_err(|_| "an IP address and a port, such as 127.0.0.1:8432 or 0.0.0.0:8432")
}

/// Worded like serde's own errors, so that one function derives the mend from both.
pub fn build_expected_error<E: Error>(expected_value: &str) -> E {
    E::custom(format_args!("invalid value, expected {expected_value}"))
}

pub fn deserialize_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    parse_name(String::deserialize(deserializer)?).map(Some).map_err(build_expected_error)
}

pub fn deserialize_listen<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    parse_listen(&String::deserialize(deserializer)?).map_err(build_expected_error)
}

pub fn deserialize_positive<'de, D: Deserializer<'de>, T: TryFrom<i64>>(deserializer: D) -> Result<T, D::Error> {
    let number = i32::deserialize(deserializer).ok().filter(|number| *number > 0);
    let number = number.and_then(|number| T::try_from(number.into()).ok());
    number.ok_or_else(|| build_expected_error("a whole number from 1 to 2147483647, without quotes"))
}

pub fn deserialize_optional_positive<'de, D: Deserializer<'de>, T: TryFrom<i64>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    deserialize_positive(deserializer).map(Some)
}

pub fn deserialize_topic_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    let name = String::deserialize(deserializer)?;
    let is_valid = name.parse::<TopicTemplate>().is_ok() && !name.contains('{');
    is_valid.then_some(Some(name)).ok_or_else(|| build_expected_error("letters, digits, `.`, `_` and `-`"))
}

/// An entry of an array of tables, whose settings depend on each other.
pub trait CheckedEntry {
    /// Describes the expected settings, if these contradict each other.
    fn find_mistake(&self) -> Option<&'static str>;
}

pub fn deserialize_checked_entries<'de, D: Deserializer<'de>, T: CheckedEntry + Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    let entries = Vec::<T>::deserialize(deserializer)?;
    entries.iter().find_map(T::find_mistake).map_or(Ok(entries), |expected| Err(build_expected_error(expected)))
}

/// Only `[[rules.masks]]` has a `salt`.
pub fn deserialize_unsalted_masks<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, Mask>, D::Error> {
    let masks = BTreeMap::<String, Mask>::deserialize(deserializer)?;
    if masks.values().any(|mask| matches!(mask, Mask::Hash(_))) {
        return Err(build_expected_error(r#""hmac" here, or a "hash" mask with its `salt` under [[rules.masks]]"#));
    }
    Ok(masks)
}

/// The value of a Kafka property. A dotted property name needs no quotes.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "invalid value, expected a string, a number, true or false for each name")]
pub enum PropertyValue {
    Text(String),
    Boolean(bool),
    Integer(i64),
    Float(f64),
    Dotted(BTreeMap<String, PropertyValue>),
}

/// Kafka takes every value as text. TOML reads `linger.ms = 5` as a table in a table, so the name is joined again.
pub fn deserialize_properties<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, String>, D::Error> {
    let mut pending: Vec<_> = BTreeMap::<String, PropertyValue>::deserialize(deserializer)?.into_iter().collect();
    let mut properties = BTreeMap::new();
    while let Some((name, property)) = pending.pop() {
        let text = match property {
            PropertyValue::Text(text) => text,
            PropertyValue::Boolean(boolean) => boolean.to_string(),
            PropertyValue::Integer(number) => number.to_string(),
            PropertyValue::Float(number) => number.to_string(),
            PropertyValue::Dotted(inner) => {
                pending.extend(inner.into_iter().map(|(rest, property)| (format!("{name}.{rest}"), property)));
                continue;
            }
        };
        if properties.insert(name.clone(), text).is_some() {
            return Err(build_expected_error(&format!("{name} only once")));
        }
    }
    Ok(properties)
}

impl<'de> Deserialize<'de> for DebeziumVersion {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Without quotes it is a float, which gets the same message as any other invalid value.
        String::deserialize(deserializer).unwrap_or_default().parse().map_err(build_expected_error)
    }
}

impl<'de> Deserialize<'de> for Mask {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(build_expected_error)
    }
}

impl<'de> Deserialize<'de> for TopicTemplate {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(build_expected_error)
    }
}

impl<'de, const IGNORES_CASE: bool> Deserialize<'de> for Pattern<IGNORES_CASE> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(&String::deserialize(deserializer)?).ok_or_else(|| build_expected_error(EXPECTED_PATTERN))
    }
}

impl<'de> Deserialize<'de> for PatternList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(Vec::deserialize(deserializer)?).ok_or_else(|| build_expected_error(EXPECTED_PATTERN))
    }
}
