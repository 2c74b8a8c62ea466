//! The properties that select how a column's type and name are mapped.

use super::converters::{ConverterKind, Converters};
use super::document::ConfigDocument;
use super::properties::PropertySet;
use super::registry::RegistryClient;
use super::version::{FIELD_NAME_MODES, RENAMED_PROPERTIES};
use crate::model::message_options::DebeziumVersion;

/// Each property with its key in `[messages]` and its values. Ours have `_` for Debezium's `-`.
const MODES: &[(&str, &str, &str)] = &[
    ("decimal.handling.mode", "decimals", "precise string double"),
    (
        "time.precision.mode",
        "time_precision",
        "adaptive adaptive_time_microseconds microseconds nanoseconds isostring connect structured",
    ),
    ("interval.handling.mode", "intervals", "numeric string"),
    ("binary.handling.mode", "binary", "bytes base64 base64-url-safe hex"),
    ("hstore.handling.mode", "hstore", "json map"),
    ("schema.name.adjustment.mode", "schema_names", "none avro avro_unicode"),
    ("field.name.adjustment.mode", "field_names", "none avro avro_unicode"),
];

pub fn translate_type_modes(
    set: &mut PropertySet,
    config: &mut ConfigDocument,
    version: DebeziumVersion,
    converters: &Converters,
) {
    if version < RENAMED_PROPERTIES && !set.has_property("schema.name.adjustment.mode") {
        config.set_value(&["messages", "schema_names"], Some("avro"));
    }
    if version < FIELD_NAME_MODES {
        let is_avro = [converters.key, converters.value].contains(&ConverterKind::Avro(RegistryClient::Confluent));
        let is_sanitized = set.take_flag("sanitize.field.names").unwrap_or(false) || is_avro;
        config.set_value(&["messages", "field_names"], is_sanitized.then_some("avro"));
    } else {
        set.ignore_property("sanitize.field.names", format!("Debezium {version} ignores it"));
    }
    for (name, key, values) in MODES {
        let choices: Vec<_> =
            values.split(' ').enumerate().map(|(index, value)| (value, (index, value.replace('-', "_")))).collect();
        // The first is the default, which leaves a converter's `decimal.format` in effect.
        let mode = set.take_choice(name, &choices).filter(|(index, _)| *index > 0);
        config.set_value(&["messages", key], mode.map(|(_, value)| value));
    }
    config.set_value(&["messages", "money_scale"], set.take_number("money.fraction.digits"));
    config.set_value(&["messages", "unknown_types"], set.take_flag("include.unknown.datatypes"));
    config.set_value(&["messages", "context_headers"], set.take_flag("extended.headers.enabled"));
}
