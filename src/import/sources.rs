//! Merges the properties of a connector and its worker, or of Debezium Server, under the names that a connector uses.

use std::path::Path;

use super::properties::PropertySet;
use super::references::{Reference, to_variable_name};
use super::source_file::{PropertyMap, parse_source_file};

/// The start of a name in Debezium Server's file, and what it is in a connector's. The first match applies.
const SERVER_PREFIXES: &[(&str, &str)] = &[
    ("debezium.source.", ""),
    ("debezium.transforms", "transforms"),
    ("debezium.predicates", "predicates"),
    ("debezium.sink.kafka.producer.", PRODUCER_PREFIX),
    ("debezium.format.key.", "key.converter."),
    ("debezium.format.value.", "value.converter."),
    ("debezium.format.header.", "header.converter."),
];

pub const PRODUCER_PREFIX: &str = "producer.override.";
pub const SIDES: [&str; 2] = ["key", "value"];

pub fn is_debezium_server(properties: &PropertyMap) -> bool {
    properties.keys().any(|name| name.starts_with("debezium.source."))
}

pub fn add_server_properties(set: &mut PropertySet, properties: PropertyMap) {
    let mut shared_format_options = Vec::new();
    for (name, value) in properties {
        let replace_prefix = |(from, to): &(&str, &str)| Some(format!("{to}{}", name.strip_prefix(from)?));
        let shared_option =
            name.strip_prefix("debezium.format.").filter(|rest| !["key", "value", "header"].contains(rest));
        match (SERVER_PREFIXES.iter().find_map(replace_prefix), shared_option) {
            (Some(connector_name), _) => set.add_property(connector_name, name, value),
            (None, Some(option)) => shared_format_options.push((option.to_owned(), name.clone(), value)),
            (None, None) => set.add_property(name.clone(), name, value),
        }
    }
    for (option, name, value) in shared_format_options {
        for side in SIDES {
            set.add_property(format!("{side}.converter.{option}"), format!("{name} (for {side}s)"), value.clone());
        }
    }
}

/// Kafka Connect takes a converter together with all its options, from the connector if that names its class.
pub fn add_connect_properties(set: &mut PropertySet, connector: PropertyMap, worker: PropertyMap) {
    let get_converter = |name: &str| {
        let prefixes = ["key.converter", "value.converter", "header.converter"];
        prefixes.into_iter().find(|prefix| name.starts_with(prefix))
    };
    let is_set_by_connector = |converter: &str| connector.get(converter).is_some_and(|class| !class.trim().is_empty());
    for (name, value) in &connector {
        match get_converter(name) {
            Some(converter) if !is_set_by_connector(converter) => {
                let reason = format!("Kafka Connect ignores it, because the connector does not set {converter}");
                set.add_ignored_property(name.clone(), reason);
            }
            _ => set.add_property(name.clone(), name.clone(), value.clone()),
        }
    }
    // `producer.*` comes before the worker's own client properties, which it overrides.
    let (producer, others): (Vec<_>, Vec<_>) = worker.into_iter().partition(|(name, _)| name.starts_with("producer."));
    for (name, value) in producer.into_iter().chain(others) {
        let source_name = format!("{name} (worker)");
        let is_client_property =
            ["bootstrap.servers", "security.", "sasl.", "ssl.", "spec."].iter().any(|prefix| name.starts_with(prefix));
        match (get_converter(&name), name.strip_prefix("producer.")) {
            (Some(converter), _) if is_set_by_connector(converter) => {
                set.add_ignored_property(source_name, "the connector overrides it".into());
            }
            (Some(_), _) => set.add_property(name, source_name, value),
            (_, Some(option)) => set.add_property(format!("{PRODUCER_PREFIX}{option}"), source_name, value),
            _ if is_client_property => set.add_property(format!("{PRODUCER_PREFIX}{name}"), source_name, value),
            _ => set.add_ignored_property(source_name, "it configures the worker".into()),
        }
    }
}

/// Looks a reference up in this process's environment and file system.
pub fn resolve_local_reference(reference: &Reference<'_>) -> Option<String> {
    match *reference {
        Reference::Variable { name, .. } => std::env::var(name).or_else(|_| std::env::var(to_variable_name(name))).ok(),
        Reference::Provider { provider: "file", path, key } => {
            parse_source_file(&std::fs::read_to_string(path).ok()?).ok()?.connector?.remove(key)
        }
        Reference::Provider { provider: "dir" | "directory", path, key } => {
            Some(std::fs::read_to_string(Path::new(path).join(key)).ok()?.trim().into())
        }
        Reference::Provider { .. } => None,
    }
}
