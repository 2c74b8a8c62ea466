//! Describes a table's topics for the DDL of any consumer. It holds no credential.
//!
//! Every identifier here is an Avro name, so DDL can quote it without escaping.

use std::time::Duration;

use crate::client::pipeline::Pipeline;
use crate::error::{Error, ErrorCode, Result};
use crate::message::{SchemaField, ValueEncoder, get_watermark_topic, to_avro_name};
use crate::model::column_type::ColumnType;
use crate::model::delivery::TableDelivery;
use crate::model::field_history::FieldHistory;
use crate::model::message_options::{MessageEncoding, MessageOptions};
use crate::model::row::TableName;
use crate::model::table_record::TableRecord;

/// A field of the message format that consumers get beside the row's columns.
pub struct MetadataField {
    /// Its name in a flat value and in the consumer.
    pub name: &'static str,
    /// Its path in an envelope.
    pub path: &'static str,
    pub field_type: MetadataType,
}

pub enum MetadataType {
    Text,
    Number,
    Map,
    List,
}

pub const METADATA_FIELDS: [MetadataField; 7] = [
    MetadataField { name: "__op", path: "op", field_type: MetadataType::Text },
    MetadataField { name: "__position", path: "source.position", field_type: MetadataType::Number },
    MetadataField { name: "__ts_ms", path: "source.ts_ms", field_type: MetadataType::Number },
    MetadataField { name: "__cause", path: "source.cause", field_type: MetadataType::Text },
    MetadataField { name: "__unfit", path: "unfit", field_type: MetadataType::Map },
    MetadataField { name: "__reread", path: "reread", field_type: MetadataType::List },
    MetadataField { name: "__missing", path: "missing", field_type: MetadataType::List },
];

pub struct SinkSource<'a> {
    pub table: &'a TableName,
    /// The table's name in the consumer.
    pub name: String,
    pub pipeline_name: &'a str,
    pub topics: Vec<&'a str>,
    pub brokers: &'a str,
    pub registry_url: String,
    pub is_flat: bool,
    /// None for Avro.
    pub json: Option<JsonForm>,
    pub columns: Vec<SinkColumn<'a>>,
    /// Indexes into `columns`, in the key's order.
    pub key: &'a [usize],
    pub delivery: &'a TableDelivery,
    pub field_history: &'a FieldHistory,
    /// None if the pipeline writes no watermarks.
    pub watermarks: Option<SinkWatermarks>,
}

pub struct SinkWatermarks {
    pub topic: String,
    /// None for Avro.
    pub json: Option<JsonForm>,
    pub retention: Duration,
}

#[derive(Clone, Copy)]
pub struct JsonForm {
    /// The value is in the member `payload`.
    pub has_schema: bool,
    /// Otherwise a decimal is base64.
    pub has_decimal_numbers: bool,
}

impl JsonForm {
    fn from_options(options: &MessageOptions) -> Option<Self> {
        (options.encoding == MessageEncoding::Json).then(|| Self {
            has_schema: options.schemas,
            has_decimal_numbers: options.has_decimal_numbers(options.encoding),
        })
    }
}

pub struct SinkColumn<'a> {
    pub field: &'a SchemaField,
    /// Its name in the consumer. A key column keeps its first name, as in the key schema.
    pub name: String,
    pub is_key: bool,
}

impl<'a> SinkSource<'a> {
    pub fn new(
        pipeline: &'a Pipeline,
        record: &'a TableRecord,
        encoder: &'a ValueEncoder,
        key: &'a [usize],
    ) -> Result<Self> {
        let (table, config) = (&record.definition.name, &pipeline.config);
        if record.topics.is_empty() {
            let cause = format!("{table} has a topic for each tenant, and no tenant yet");
            return Err(Error::new(
                ErrorCode::TenantTopicsMissing,
                cause,
                "repeat the command once the table has a row",
            )
            .with_table(table));
        }
        let build_column = |(index, field): (usize, &'a SchemaField)| {
            let part = key.iter().position(|&part| part == index);
            let key_field = record.key_schema.as_ref().zip(part).and_then(|(key, part)| key.fields.get(part));
            let first_name = key_field.map(|part| to_avro_name(&part.column_names[0]));
            let unused_name = first_name.filter(|name| encoder.get_fields().iter().all(|other| other.name != *name));
            SinkColumn { field, name: unused_name.unwrap_or_else(|| field.name.clone()), is_key: part.is_some() }
        };
        let is_public = table.schema == "public";
        Ok(Self {
            table,
            name: to_avro_name(&if is_public {
                table.table.clone()
            } else {
                format!("{}_{}", table.schema, table.table)
            }),
            pipeline_name: &pipeline.name,
            topics: record.topics.iter().map(|topic| topic.name.as_str()).collect(),
            brokers: config.kafka.brokers.as_deref().unwrap_or_default(),
            registry_url: config
                .registry
                .url
                .as_deref()
                .map_or_else(|| format!("http://{}", config.listen), remove_credentials),
            is_flat: encoder.is_flat(),
            json: JsonForm::from_options(&record.definition.message_options),
            columns: encoder.get_fields().iter().enumerate().map(build_column).collect(),
            key,
            delivery: &record.definition.delivery,
            field_history: &record.field_history,
            watermarks: config.watermarks.as_ref().map(|watermarks| SinkWatermarks {
                topic: get_watermark_topic(&pipeline.name),
                json: JsonForm::from_options(&config.messages),
                retention: watermarks.get_retention(),
            }),
        })
    }

    pub fn iter_key_columns(&self) -> impl Iterator<Item = &SinkColumn<'a>> {
        self.key.iter().map(|&index| &self.columns[index])
    }

    /// The declarations of a value's top-level members, given those of a `row`. `declare_struct` takes a member's name
    /// and its own members.
    pub fn declare_value_members(
        &self,
        row: Vec<String>,
        declare_struct: impl Fn(&str, Vec<String>) -> String,
        get_type: fn(&MetadataField) -> &'static str,
    ) -> Vec<String> {
        let declare_metadata = |get_name: fn(&MetadataField) -> Option<&'static str>| {
            METADATA_FIELDS.iter().filter_map(move |field| Some(format!("`{}` {}", get_name(field)?, get_type(field))))
        };
        if self.is_flat {
            return row.into_iter().chain(declare_metadata(|field| Some(field.name))).collect();
        }
        let source = declare_metadata(|field| field.path.strip_prefix("source.")).collect();
        let structs = [("before", row.clone()), ("after", row), ("source", source)];
        let structs = structs.into_iter().map(|(name, members)| declare_struct(name, members));
        structs.chain(declare_metadata(|field| Some(field.path).filter(|path| !path.contains('.')))).collect()
    }

    /// Whether the column is read from a delete's `before`, because it identifies the deleted row.
    pub fn reads_before(&self, column: &SinkColumn) -> bool {
        column.is_key || self.key.is_empty()
    }

    /// Two distinct keys can be equal in the value, where a timestamp may be rounded and an infinity is replaced. The
    /// consumer then needs the Kafka record's key to distinguish them.
    pub fn needs_record_key(&self) -> bool {
        use ColumnType::*;
        self.iter_key_columns().any(|column| {
            let column_type = match &column.field.column.column_type {
                Array(element) => element,
                column_type => column_type,
            };
            matches!(column_type, Date | Timestamp | Timestamptz | TimeMillis | TimestampMillis | TimestamptzMillis)
        })
    }

    /// The name of the first decimal column whose precision exceeds `max_precision`.
    pub fn find_wide_decimal(&self, max_precision: u16) -> Option<&str> {
        fn get_precision(column_type: &ColumnType) -> u16 {
            match column_type {
                ColumnType::Decimal(precision, _) => *precision,
                ColumnType::Money(scale) => get_precision(&ColumnType::from_money_scale(*scale)),
                ColumnType::Array(element) => get_precision(element),
                _ => 0,
            }
        }
        let mut columns = self.columns.iter().map(|column| &column.field.column);
        columns.find(|column| get_precision(&column.column_type) > max_precision).map(|column| column.name.as_str())
    }

    /// Fails for a decimal column whose precision exceeds the consumer's `max_precision`.
    pub fn require_precision(&self, consumer: &str, max_precision: u16) -> Result<()> {
        self.find_wide_decimal(max_precision).map_or(Ok(()), |name| {
            let table = self.table;
            Err(Error::new(
                ErrorCode::SinkPrecisionExceeded,
                format!("{name:?} of {table} has more than the {max_precision} digits that {consumer} holds"),
                format!("encode it as text, with `text = [{name:?}]` in the table's section of the config"),
            )
            .with_table(table))
        })
    }

    /// The topics as a list of SQL literals. No character of a topic's name needs escaping.
    pub fn format_topic_literals(&self) -> String {
        Vec::from_iter(self.topics.iter().map(|topic| format!("'{topic}'"))).join(", ")
    }

    /// A comment for the DDL's first line.
    pub fn format_title(&self) -> String {
        format!(
            "-- {} of the pgsluice pipeline {}.",
            self.table.to_string().replace(char::is_control, " "),
            self.pipeline_name
        )
    }
}

/// A password may hold any character, so everything up to the last `@` is removed.
fn remove_credentials(url: &str) -> String {
    match url.split_once("://").zip(url.rsplit_once('@')) {
        Some(((scheme, _), (_, host))) => format!("{scheme}://{host}"),
        None => url.to_owned(),
    }
}

/// Formats a comma-separated list with one indented item per line.
pub fn format_list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().map(|item| format!("  {item}")).collect::<Vec<_>>().join(",\n")
}
