//! Builds the Avro schema that Confluent's and Apicurio's converters derive from a Connect schema.
//!
//! A registry gives Debezium's id only to Debezium's text, and a key's bytes include that id. So the order of the
//! properties, the escapes and the number formats are those of Java's Avro library.

use std::collections::HashSet;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::message::connect::schema::{ConnectField, ConnectSchema, ConnectType};
use crate::model::message_options::AvroConverter;

/// Both converters use it for the records that Connect does not name.
const GENERATED_NAMESPACE: &str = "io.confluent.connect.avro";
const DEFAULT_DECIMAL_PRECISION: &str = "64";

/// Each name with its value as JSON text.
type JsonMembers = Vec<(&'static str, String)>;

struct AvroSchemaBuilder {
    converter: AvroConverter,
    defined_names: HashSet<String>,
    unnamed_record_count: usize,
}

pub fn build_avro_schema(schema: &ConnectSchema, converter: AvroConverter) -> String {
    AvroSchemaBuilder { converter, defined_names: HashSet::new(), unnamed_record_count: 0 }.build_type(schema, "")
}

impl AvroSchemaBuilder {
    /// `namespace` is that of the enclosing record.
    fn build_type(&mut self, schema: &ConnectSchema, namespace: &str) -> String {
        let required_type = self.build_required_type(schema, namespace);
        match (schema.is_optional, &schema.default) {
            (false, _) => required_type,
            (true, None) => format!(r#"["null",{required_type}]"#),
            (true, Some(_)) => format!(r#"[{required_type},"null"]"#),
        }
    }

    fn build_required_type(&mut self, schema: &ConnectSchema, namespace: &str) -> String {
        let start_type = |name| vec![("type", quote_text(name))];
        let mut members = match &schema.kind {
            ConnectType::Boolean => start_type("boolean"),
            ConnectType::Int8 | ConnectType::Int16 | ConnectType::Int32 => start_type("int"),
            ConnectType::Int64 => start_type("long"),
            ConnectType::Float32 => start_type("float"),
            ConnectType::Float64 => start_type("double"),
            ConnectType::String => start_type("string"),
            ConnectType::Bytes => start_type("bytes"),
            ConnectType::Array(items) => {
                vec![("type", quote_text("array")), ("items", self.build_type(items, namespace))]
            }
            ConnectType::Map(entry) if entry[0].kind == ConnectType::String => {
                vec![("type", quote_text("map")), ("values", self.build_type(&entry[1], namespace))]
            }
            ConnectType::Map(entry) => {
                let fields = [("key", &entry[0]), ("value", &entry[1])].into_iter();
                let items = self.build_record(&format!("{GENERATED_NAMESPACE}.MapEntry"), fields, namespace);
                let items = items.map_or_else(|reference| reference, |members| format_object(&members));
                vec![("type", quote_text("array")), ("items", items)]
            }
            ConnectType::Struct(fields) => {
                let full_name = schema.name.as_deref().map_or_else(|| self.generate_record_name(), str::to_owned);
                let fields = fields.iter().map(|field| (ConnectField::get_name(field), &field.schema));
                match self.build_record(&full_name, fields, namespace) {
                    Ok(members) => members,
                    Err(reference) => return reference,
                }
            }
        };
        members.extend(self.list_properties(schema));
        if members.len() == 1 { members.remove(0).1 } else { format_object(&members) }
    }

    fn generate_record_name(&mut self) -> String {
        self.unnamed_record_count += 1;
        let suffix = if self.unnamed_record_count > 1 { self.unnamed_record_count.to_string() } else { String::new() };
        format!("{GENERATED_NAMESPACE}.ConnectDefault{suffix}")
    }

    /// The error is the reference to use instead, if the schema has already defined `full_name`.
    fn build_record<'a>(
        &mut self,
        full_name: &str,
        fields: impl Iterator<Item = (&'a str, &'a ConnectSchema)>,
        outer_namespace: &str,
    ) -> Result<JsonMembers, String> {
        let (namespace, name) = full_name.rsplit_once('.').unwrap_or(("", full_name));
        if !self.defined_names.insert(full_name.into()) {
            return Err(quote_text(if namespace == outer_namespace { name } else { full_name }));
        }
        let fields = Vec::from_iter(fields.map(|(field_name, schema)| {
            let mut members = vec![("name", quote_text(field_name)), ("type", self.build_type(schema, namespace))];
            let default = format_default(schema).or_else(|| schema.is_optional.then(|| "null".into()));
            members.extend(default.map(|default| ("default", default)));
            format_object(&members)
        }));
        let mut members = vec![("type", quote_text("record")), ("name", quote_text(name))];
        members.extend((namespace != outer_namespace).then(|| ("namespace", quote_text(namespace))));
        members.push(("fields", format!("[{}]", fields.join(","))));
        Ok(members)
    }

    fn list_properties(&self, schema: &ConnectSchema) -> JsonMembers {
        let connect_name = schema.name.as_deref().and_then(|name| name.strip_prefix("org.apache.kafka.connect.data."));
        let logical_type = match connect_name {
            Some("Decimal") => Some("decimal"),
            Some("Date") => Some("date"),
            Some("Time") => Some("time-millis"),
            Some("Timestamp") => Some("timestamp-millis"),
            _ => None,
        };
        let narrow_type = match schema.kind {
            ConnectType::Int8 => Some("int8"),
            ConnectType::Int16 => Some("int16"),
            _ => None,
        };
        let parameters = Vec::from_iter(schema.parameters.iter().map(|(name, value)| (*name, quote_text(value))));
        let mut properties = vec![
            ("connect.doc", schema.doc.map(quote_text)),
            ("connect.version", schema.version.map(|version| version.to_string())),
            ("connect.parameters", (!parameters.is_empty()).then(|| format_object(&parameters))),
            ("connect.default", format_default(schema)),
            ("connect.name", schema.name.as_deref().map(quote_text)),
            ("connect.type", narrow_type.map(quote_text)),
            ("logicalType", logical_type.map(quote_text)),
        ];
        if logical_type == Some("decimal") {
            let find_parameter =
                |key| schema.parameters.iter().find(|(name, _)| *name == key).map(|(_, value)| value.clone());
            let scale = ("scale", find_parameter("scale"));
            let precision = find_parameter("connect.decimal.precision").or(Some(DEFAULT_DECIMAL_PRECISION.into()));
            if self.converter == AvroConverter::Apicurio3 {
                properties.extend([("precision", precision), scale]);
            } else {
                properties.splice(..0, [scale, ("precision", precision)]);
            }
        }
        properties.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

/// Converts the default from JSON's form, which has bytes in base64, to Avro's, which has a character for each byte.
fn format_default(schema: &ConnectSchema) -> Option<String> {
    let json_text = schema.default.as_ref()?;
    let Ok(text) = serde_json::from_str::<String>(json_text) else { return Some(json_text.clone()) };
    let bytes = BASE64_STANDARD.decode(&text).ok().filter(|_| schema.kind == ConnectType::Bytes);
    Some(quote_text(&bytes.map_or(text, |bytes| bytes.into_iter().map(char::from).collect())))
}

fn format_object(members: &JsonMembers) -> String {
    let members = Vec::from_iter(members.iter().map(|(name, value)| format!("{}:{value}", quote_text(name))));
    format!("{{{}}}", members.join(","))
}

/// Unlike serde, Java writes the digits of a control character's escape in upper case.
fn quote_text(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        match "\"\\\u{8}\t\n\u{c}\r".find(character) {
            Some(index) => quoted.extend(['\\', b"\"\\btnfr"[index].into()]),
            None if character < ' ' => quoted += &format!("\\u{:04X}", u32::from(character)),
            None => quoted.push(character),
        }
    }
    quoted + "\""
}

/// `tests/test_debezium.py` compares with Apicurio 2's converter. These are the cases that it cannot produce.
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn apicurio_3_has_a_decimals_precision_and_scale_last() {
        let schema = ConnectSchema::from_logical_type(ConnectType::Bytes, "org.apache.kafka.connect.data.Decimal");
        let text = build_avro_schema(&schema.with_parameter("scale", 2), AvroConverter::Apicurio3);
        assert!(text.ends_with(r#""logicalType":"decimal","precision":64,"scale":2}"#), "{text}");
    }

    #[test]
    fn a_map_with_other_keys_than_strings_is_an_array_of_entries() {
        let schema = ConnectSchema::from_entries(ConnectType::Int32.into(), ConnectType::Float64.into());
        let expected = concat!(
            r#"{"type":"array","items":{"type":"record","name":"MapEntry","namespace":"io.confluent.connect.avro","#,
            r#""fields":[{"name":"key","type":"int"},{"name":"value","type":"double"}]}}"#
        );
        assert_eq!(build_avro_schema(&schema, AvroConverter::Confluent), expected);
    }
}
