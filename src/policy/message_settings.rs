//! Rejects `[messages]` settings that would have no effect on a table, or that name a field which it lacks.

use crate::config::{RegistryConfig, SchemaIdKind};
use crate::error::{Error, ErrorCode};
use crate::message::{find_unknown_added_path, list_value_field_names};
use crate::model::definition::TableDefinition;
use crate::model::message_options::{AvroFraming, DecimalMode, MessageEncoding, MessageFormat, MessageOptions};

const DEBEZIUM_KEYS: [&str; 12] = [
    "debezium_version",
    "time_precision",
    "intervals",
    "binary",
    "hstore",
    "money_scale",
    "unknown_types",
    "schema_names",
    "field_names",
    "context_headers",
    "avro_converter",
    "avro_framing",
];
const FLAT_KEYS: [&str; 2] = ["deletes", "add_fields"];

/// An outbox router gives its table's records their own form, so the caller does not check such a table.
pub(super) fn find_message_setting_error(definition: &TableDefinition) -> Option<Error> {
    let (cause, mend) = find_conflict(&definition.message_options).or_else(|| find_unknown_field(definition))?;
    Some(
        Error::new(ErrorCode::ConfigInvalid, format!("{}: {cause}", definition.name), mend)
            .with_table(&definition.name),
    )
}

/// A consumer looks an id up as the kind that its header names. Both of the embedded registry's ids are the same.
pub(super) fn find_id_kind_error(options: &MessageOptions, registry: &RegistryConfig) -> Option<Error> {
    let (header_kind, value) = match options.avro_framing {
        AvroFraming::GlobalIdHeader => (SchemaIdKind::Global, "global"),
        AvroFraming::ContentIdHeader => (SchemaIdKind::Content, "content"),
        AvroFraming::Prefix | AvroFraming::LongPrefix => return None,
    };
    registry.get_apicurio_version().filter(|_| registry.get_id_kind() != header_kind).map(|_| {
        let cause = format!("`avro_framing` is \"{value}_id_header\", but the registry returns the other kind of id");
        Error::new(ErrorCode::ConfigInvalid, cause, format!("set id_kind = \"{value}\" in [registry]"))
    })
}

/// Returns the cause and the mend.
fn find_conflict(options: &MessageOptions) -> Option<(String, String)> {
    let require_setting = |key: &str, setting: &str| {
        Some((format!("`{key}` applies only with {setting}"), format!("set {setting}, or remove `{key}`")))
    };
    for (key, _) in options.iter_changes(&MessageOptions::default()) {
        let has_debezium_decimals = key == "decimals" && options.decimals != DecimalMode::Number;
        if !options.is_debezium() && (DEBEZIUM_KEYS.contains(&key) || has_debezium_decimals) {
            return require_setting(key, r#"dialect = "debezium""#);
        } else if options.format != MessageFormat::Flat && FLAT_KEYS.contains(&key) {
            return require_setting(key, r#"format = "flat""#);
        } else if options.is_debezium() && key == "timestamps" {
            return Some((
                "`timestamps` does not apply in Debezium's dialect".into(),
                "set `time_precision` instead".into(),
            ));
        }
    }
    (options.encoding == MessageEncoding::String && options.value_field.is_none()).then(|| {
        let mend = r#"set format = "flat" and name a column with `value_field`, or choose another `encoding`"#;
        (r#"encoding = "string" can write only one column"#.into(), mend.into())
    })
}

fn find_unknown_field(definition: &TableDefinition) -> Option<(String, String)> {
    let options = &definition.message_options;
    if let Some(path) = find_unknown_added_path(options) {
        let mend = "name `op`, `ts_ms`, or a field of `source` or `transaction` that this dialect and version have";
        return Some((format!("`add_fields` or `add_headers` names {path:?}, which the envelope lacks"), mend.into()));
    }
    if let Some(name) = &options.value_field {
        let names = list_value_field_names(&definition.build_projection(None).list_value_columns(), options);
        if !names.contains(name) {
            return Some((
                format!("its values have no field {name:?}"),
                format!("set `value_field` to one of: {}", names.join(", ")),
            ));
        }
    }
    let (name, projection) = (options.key_field.as_ref()?, definition.build_projection(None));
    let columns = Some(projection.list_message_key_columns()).filter(|columns| !columns.is_empty());
    match &columns.unwrap_or_else(|| projection.list_key_columns())[..] {
        [] => None,
        [column] if options.rename_key_fields.get(&column.name).unwrap_or(&column.name) == name => None,
        columns => {
            let names = Vec::from_iter(columns.iter().map(|column| column.name.as_str())).join(", ");
            let mend =
                format!("in the table's section, set `key_field` to its only key column, or set `key = [{name:?}]`");
            Some((format!("`key_field` is {name:?}, but the key is ({names})"), mend))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_must_name_the_registrys_kind_of_id() {
        let options = MessageOptions { avro_framing: AvroFraming::ContentIdHeader, ..Default::default() };
        let has_error = |path: &str| {
            let registry = RegistryConfig { url: Some(format!("http://registry/{path}")), ..Default::default() };
            find_id_kind_error(&options, &registry).is_some()
        };
        assert_eq!(["apis/registry/v2/", "apis/registry/v3", ""].map(has_error), [true, false, false]);
    }

    #[test]
    fn a_setting_without_effect_is_rejected_by_name() {
        for (settings, expected_text) in [
            ("", None),
            ("encoding = 'json'\ndecimals = 'number'", None),
            ("dialect = 'debezium'\nformat = 'flat'\ndeletes = 'none'\nhstore = 'map'", None),
            ("hstore = 'map'", Some("`hstore` applies only with dialect")),
            ("decimals = 'double'", Some("`decimals` applies only with dialect")),
            ("add_fields = ['op']", Some("`add_fields` applies only with format")),
            ("dialect = 'debezium'\ntimestamps = 'millis'", Some("`timestamps` does not apply")),
            ("encoding = 'string'", Some("only one column")),
        ] {
            let cause = find_conflict(&toml::from_str(settings).unwrap()).map(|(cause, _)| cause);
            assert_eq!(cause.is_some(), expected_text.is_some(), "{settings}");
            assert!(cause.zip(expected_text).is_none_or(|(cause, text)| cause.contains(text)), "{settings}");
        }
    }
}
