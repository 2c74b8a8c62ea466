//! The statement that creates a table with the Kafka engine.

use crate::cli::schema::sink_source::{JsonForm, SinkSource, format_list};

const JSON_FLAGS: [&str; 6] = [
    "input_format_skip_unknown_fields",
    "input_format_null_as_default",
    "input_format_json_named_tuples_as_objects",
    "input_format_json_ignore_unknown_keys_in_named_tuple",
    "input_format_json_defaults_for_missing_elements_in_named_tuple",
    "input_format_json_read_numbers_as_strings",
];

pub struct KafkaTable<'a> {
    pub name: String,
    /// The declarations of its columns.
    pub columns: String,
    pub topics: &'a [&'a str],
    pub group: String,
    /// None for Avro.
    pub json: Option<JsonForm>,
}

impl KafkaTable<'_> {
    pub fn build_ddl(&self, source: &SinkSource) -> String {
        let Self { name, columns, topics, group, json } = self;
        let (format_settings, flags): (&[_], &[_]) = match json {
            Some(_) => (&[("kafka_format", "JSONEachRow")], &JSON_FLAGS),
            None => (
                &[("kafka_format", "AvroConfluent"), ("format_avro_schema_registry_url", &source.registry_url)],
                &["input_format_avro_allow_missing_fields"],
            ),
        };
        let topics = topics.join(",");
        let text_settings =
            [("kafka_broker_list", source.brokers), ("kafka_topic_list", &topics), ("kafka_group_name", group)];
        let settings = (text_settings.iter().chain(format_settings))
            .map(|(name, text)| format!("{name} = '{}'", text.replace('\\', "\\\\").replace('\'', "\\'")));
        let settings = format_list(settings.chain(flags.iter().map(|name| format!("{name} = 1"))));
        format!(
            "-- The Kafka engine reads only committed records, unless the server's config changes isolation.level.\n\
             CREATE TABLE `{name}` (\n{columns}\n) ENGINE = Kafka SETTINGS\n{settings};"
        )
    }
}

/// Declares the column or the member `name`, which holds a JSON object.
pub fn declare_tuple(name: &str, members: Vec<String>) -> String {
    format!("`{name}` Tuple(\n  {})", format_list(members).replace('\n', "\n  "))
}

/// Declares the columns for a record with the top-level `members`.
pub fn declare_record_columns(members: Vec<String>, json: Option<JsonForm>) -> String {
    let has_schema = json.is_some_and(|form| form.has_schema);
    format_list(if has_schema { vec![declare_tuple("payload", members)] } else { members })
}

/// A path is one column in Avro, and a member of a tuple in JSON. An alias would hide a column of the same name, so the
/// table qualifies it.
pub fn select_path(json: Option<JsonForm>, path: &str) -> String {
    let path = if json.is_some_and(|form| form.has_schema) { &format!("payload.{path}") } else { path };
    match path.split_once('.') {
        // The Kafka engine has no subcolumns, and `identity` keeps the optimizer from asking for one.
        Some((column, members)) if json.is_some() => members
            .split('.')
            .fold(format!("identity(topic.`{column}`)"), |tuple, member| format!("tupleElement({tuple}, '{member}')")),
        _ => format!("topic.`{path}`"),
    }
}
