//! The key and value converters, which decide the encodings.

use super::document::ConfigDocument;
use super::properties::PropertySet;
use super::registry::{RegistryClient, translate_registry};
use super::sources::SIDES;
use crate::config::GlobalFlags;
use crate::error::Result;

/// Asks which converter the worker has for keys or for values. `None` means that nobody can be asked.
pub type ConverterQuestion<'a> = &'a dyn Fn(&str) -> Result<Option<WorkerConverter>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WorkerConverter {
    JsonWithSchemas,
    JsonWithoutSchemas,
    ConfluentAvro,
    Text,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConverterKind {
    Json {
        has_schemas: bool,
    },
    Avro(RegistryClient),
    /// A string or bytes, with no framing.
    Raw,
}

const JSON: ConverterKind = ConverterKind::Json { has_schemas: true };
const BINARY_CLASSES: [&str; 2] =
    ["io.debezium.converters.BinaryDataConverter", "io.debezium.converters.ByteBufferConverter"];
const CLASSES: &[(&str, ConverterKind)] = &[
    ("org.apache.kafka.connect.json.JsonConverter", JSON),
    ("org.apache.kafka.connect.storage.StringConverter", ConverterKind::Raw),
    ("org.apache.kafka.connect.converters.ByteArrayConverter", ConverterKind::Raw),
    ("io.confluent.connect.avro.AvroConverter", ConverterKind::Avro(RegistryClient::Confluent)),
    ("io.apicurio.registry.utils.converter.AvroConverter", ConverterKind::Avro(RegistryClient::Apicurio)),
    (BINARY_CLASSES[0], ConverterKind::Raw),
    (BINARY_CLASSES[1], ConverterKind::Raw),
];

pub struct Converters {
    pub key: ConverterKind,
    pub value: ConverterKind,
    /// The converter of the values that `value` cannot write, if it is `Raw`.
    pub delegate: Option<ConverterKind>,
}

impl ConverterKind {
    pub fn get_encoding(self) -> &'static str {
        match self {
            Self::Json { .. } => "json",
            Self::Avro(_) => "avro",
            Self::Raw => "string",
        }
    }

    pub fn has_schemas(self) -> bool {
        matches!(self, JSON | Self::Avro(_))
    }
}

pub fn translate_converters(
    set: &mut PropertySet,
    config: &mut ConfigDocument,
    flags: &GlobalFlags,
    is_server: bool,
    ask_converter: ConverterQuestion,
) -> Result<Converters> {
    let mut kinds = [JSON; 2];
    for (side, kind) in SIDES.into_iter().zip(&mut kinds) {
        let name = format!("{side}.converter");
        *kind = match is_server {
            true => take_server_format(set, side),
            false if set.has_property(&name) => take_class(set, &name),
            false => resolve_worker_converter(set, &name, ask_converter(side)?),
        };
        *kind = translate_options(set, config, flags, &name, *kind);
    }
    let [key, value] = kinds;
    let delegate_name = "value.converter.delegate.converter.type";
    let delegate = set.has_property(delegate_name).then(|| {
        let kind = take_class(set, delegate_name);
        translate_options(set, config, flags, delegate_name, kind)
    });
    let row_kind = delegate.unwrap_or(value);
    config.set_value(&["messages", "encoding"], Some(row_kind.get_encoding()));
    config.set_value(&["messages", "schemas"], (row_kind == JSON).then_some(true));
    config.set_value(
        &["messages", "key_encoding"],
        Some(key.get_encoding()).filter(|text| *text != row_kind.get_encoding()),
    );
    let has_other_key_schemas = matches!(key, ConverterKind::Json { has_schemas } if has_schemas != (row_kind == JSON));
    config.set_value(&["messages", "key_schemas"], has_other_key_schemas.then_some(key == JSON));
    translate_header_converter(set, is_server);
    Ok(Converters { key, value, delegate })
}

/// Kafka Connect also accepts a class's simple name.
fn take_class(set: &mut PropertySet, name: &str) -> ConverterKind {
    let Some(class) = set.take_text(name) else { return JSON };
    let is_match = |known: &str| known == class || known.ends_with(&format!(".{class}"));
    let kind = CLASSES.iter().find(|(known, _)| is_match(known)).map(|(_, kind)| *kind);
    if kind.is_none() {
        set.refuse_class(name, &class);
    }
    kind.unwrap_or(JSON)
}

fn take_server_format(set: &mut PropertySet, side: &str) -> ConverterKind {
    let is_apicurio = set.has_property(&format!("{side}.converter.apicurio.registry.url"));
    let avro = ConverterKind::Avro(if is_apicurio { RegistryClient::Apicurio } else { RegistryClient::Confluent });
    let formats = [
        ("json", JSON),
        ("jsonbytearray", JSON),
        ("avro", avro),
        ("binary", ConverterKind::Raw),
        ("simplestring", ConverterKind::Raw),
    ];
    set.ignore_property(&format!("{side}.converter"), format!("Debezium Server uses debezium.format.{side} instead"));
    set.take_choice(&format!("debezium.format.{side}"), &formats).unwrap_or(JSON)
}

fn resolve_worker_converter(set: &mut PropertySet, name: &str, answer: Option<WorkerConverter>) -> ConverterKind {
    match answer {
        Some(WorkerConverter::JsonWithSchemas) => JSON,
        Some(WorkerConverter::JsonWithoutSchemas) => ConverterKind::Json { has_schemas: false },
        Some(WorkerConverter::ConfluentAvro) => ConverterKind::Avro(RegistryClient::Confluent),
        Some(WorkerConverter::Text) => ConverterKind::Raw,
        None => {
            let advice = "give the worker's file with --worker if it has another; `takeover` checks the topics' bytes";
            set.report_difference(name, format!("no file sets it, so JSON with schemas is assumed: {advice}"));
            JSON
        }
    }
}

/// Returns `kind` with its options applied. `name` is the property that has the converter's class.
fn translate_options(
    set: &mut PropertySet,
    config: &mut ConfigDocument,
    flags: &GlobalFlags,
    name: &str,
    kind: ConverterKind,
) -> ConverterKind {
    let to_name = |option: &str| format!("{name}.{option}");
    let kind = match kind {
        ConverterKind::Json { has_schemas } => {
            let is_numeric = set.take_choice(&to_name("decimal.format"), &[("base64", false), ("numeric", true)]);
            config.set_value(&["messages", "decimals"], (is_numeric == Some(true)).then_some("number"));
            if set.has_property(&to_name("apicurio.registry.url")) && !set.is_present(name) {
                set.refuse_class(
                    &to_name("apicurio.registry.url"),
                    "io.apicurio.registry.utils.converter.ExtJsonConverter",
                );
            }
            ConverterKind::Json { has_schemas: set.take_flag(&to_name("schemas.enable")).unwrap_or(has_schemas) }
        }
        ConverterKind::Avro(client) => {
            translate_registry(set, config, flags, name, client);
            kind
        }
        ConverterKind::Raw => {
            set.take_choice(&to_name("converter.encoding"), &[("UTF-8", ()), ("UTF8", ())]);
            kind
        }
    };
    for option in ["replace.null.with.default", "ignore.default.for.nullables"] {
        set.ignore_property(&to_name(option), "pgsluice always sends a NULL as null");
    }
    // An unknown option of an Avro converter could change its schemas, so it stays to be refused.
    let options = if matches!(kind, ConverterKind::Avro(_)) { Vec::new() } else { set.list_remaining(&to_name("")) };
    for option in options.iter().filter(|option| !option.starts_with(&to_name("delegate."))) {
        set.ignore_property(option, "it changes nothing that this converter writes");
    }
    kind
}

fn translate_header_converter(set: &mut PropertySet, is_server: bool) {
    let name = if is_server { "debezium.format.header" } else { "header.converter" };
    let class = set.take_text(name).unwrap_or_default();
    if is_server || !(class.is_empty() || class.ends_with("SimpleHeaderConverter")) {
        set.report_difference(
            name,
            "headers are written as by Kafka Connect's default, SimpleHeaderConverter: plain text",
        );
    }
    set.ignore_remaining("header.converter.", "headers are plain text");
}
