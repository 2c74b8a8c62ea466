//! Builds Avro schemas from the templates in `schemas/` and a table's fields, and parses them.

use std::sync::LazyLock;

use serde_json::{Value as Json, json};

use crate::message::fields::{EncodedColumn, SchemaField, to_avro_name};
use crate::message::topic::build_topic_name;
use crate::model::column_type::ColumnType;
use crate::model::row::TableName;

pub static ENVELOPE_TEMPLATE: LazyLock<Json> =
    LazyLock::new(|| parse_template(include_str!("../../../schemas/envelope.avsc")));
pub static FLAT_TEMPLATE: LazyLock<Json> = LazyLock::new(|| parse_template(include_str!("../../../schemas/flat.avsc")));
pub static OUTBOX_TEMPLATE: LazyLock<Json> =
    LazyLock::new(|| parse_template(include_str!("../../../schemas/outbox.avsc")));
pub static SOURCE_TEMPLATE: LazyLock<Json> =
    LazyLock::new(|| parse_template(include_str!("../../../schemas/source.avsc")));

/// The JSON pointer of the row record in an envelope's schema.
pub const ROW_POINTER: &str = "/fields/0/type/1";
/// The JSON pointer of the source record in the schema of an envelope or an outbox message.
pub const SOURCE_POINTER: &str = "/fields/2/type";
/// The attribute that has the column's name if the field's name differs.
const COLUMN_ATTRIBUTE: &str = "pg.name";

/// Removes each `doc`, so that editing one does not register a new schema version for every table.
fn parse_template(avsc: &str) -> Json {
    let mut record: Json = serde_json::from_str(avsc).expect("the schema files are valid JSON");
    let remove_doc = |object: &mut Json| drop(object.as_object_mut().map(|object| object.shift_remove("doc")));
    remove_doc(&mut record);
    record["fields"].as_array_mut().into_iter().flatten().for_each(remove_doc);
    record
}

/// Sets the namespace, and inlines the source record if the template refers to it.
pub fn instantiate_template(template: &Json, namespace: &str) -> Json {
    let mut record = template.clone();
    record["namespace"] = namespace.into();
    if record["fields"][2]["name"] == "source" {
        record["fields"][2]["type"] = SOURCE_TEMPLATE.clone();
    }
    record
}

/// It depends only on names, so it never changes.
pub fn build_namespace(pipeline: &str, table: &TableName) -> String {
    build_topic_name(pipeline, table).split('.').map(to_avro_name).collect::<Vec<_>>().join(".")
}

pub fn build_field_schema(field: &SchemaField) -> Json {
    let type_schema = build_type_schema(&field.column.column_type);
    let mut schema = if field.is_nullable {
        json!({"name": field.name, "type": ["null", type_schema], "default": null})
    } else {
        json!({"name": field.name, "type": type_schema})
    };
    if field.name != field.column.name {
        schema[COLUMN_ATTRIBUTE] = json!(field.column.name);
    }
    schema
}

/// None if a field has a type that pgsluice does not write.
pub fn parse_fields(field_schemas: &[Json]) -> Option<Vec<SchemaField>> {
    let parse_field = |(cell_index, schema): (usize, &Json)| {
        let (name, is_nullable) = (schema["name"].as_str()?, schema["type"].is_array());
        let ty = parse_type(if is_nullable { &schema["type"][1] } else { &schema["type"] })?;
        let column = EncodedColumn::new(cell_index, schema[COLUMN_ATTRIBUTE].as_str().unwrap_or(name), ty);
        Some(SchemaField { name: name.to_owned(), column, is_nullable })
    };
    field_schemas.iter().enumerate().map(parse_field).collect()
}

/// Decimals and dates have no `connect.name`: Kafka Connect does not need one, and rejects Debezium's for a date.
fn build_type_schema(ty: &ColumnType) -> Json {
    let build_logical_type =
        |base, logical, connect| json!({"type": base, "logicalType": logical, "connect.name": connect});
    match ty {
        ColumnType::Bool => json!("boolean"),
        ColumnType::Int => json!("int"),
        ColumnType::Long => json!("long"),
        ColumnType::Float => json!("float"),
        ColumnType::Double => json!("double"),
        ColumnType::Bytes => json!("bytes"),
        ColumnType::Text | ColumnType::Box => json!("string"),
        ColumnType::Decimal(precision, scale) => {
            json!({"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale})
        }
        ColumnType::Money(scale) => build_type_schema(&ColumnType::from_money_scale(*scale)),
        ColumnType::Date => json!({"type": "int", "logicalType": "date"}),
        ColumnType::Time => build_logical_type("long", "time-micros", "io.debezium.time.MicroTime"),
        ColumnType::Timestamp => {
            build_logical_type("long", "local-timestamp-micros", "io.debezium.time.MicroTimestamp")
        }
        ColumnType::Timestamptz => build_logical_type("long", "timestamp-micros", "io.debezium.time.MicroTimestamp"),
        ColumnType::TimeMillis => json!({"type": "int", "logicalType": "time-millis"}),
        ColumnType::TimestampMillis => {
            build_logical_type("long", "local-timestamp-millis", "org.apache.kafka.connect.data.Timestamp")
        }
        ColumnType::TimestamptzMillis => json!({"type": "long", "logicalType": "timestamp-millis"}),
        ColumnType::Uuid => build_logical_type("string", "uuid", "io.debezium.data.Uuid"),
        ColumnType::Array(element) => json!({"type": "array", "items": ["null", build_type_schema(element)]}),
    }
}

/// The inverse of [`build_type_schema`], except that money becomes a decimal, and a box becomes text.
fn parse_type(schema: &Json) -> Option<ColumnType> {
    let parse_number = |attribute: &str| schema[attribute].as_u64()?.try_into().ok();
    Some(match schema.as_str().or(schema["logicalType"].as_str()).or(schema["type"].as_str())? {
        "boolean" => ColumnType::Bool,
        "int" => ColumnType::Int,
        "long" => ColumnType::Long,
        "float" => ColumnType::Float,
        "double" => ColumnType::Double,
        "bytes" => ColumnType::Bytes,
        "string" => ColumnType::Text,
        // A registry may omit a scale of 0, which is the default.
        "decimal" => ColumnType::Decimal(parse_number("precision")?, parse_number("scale").unwrap_or(0)),
        "date" => ColumnType::Date,
        "time-micros" => ColumnType::Time,
        "local-timestamp-micros" => ColumnType::Timestamp,
        "timestamp-micros" => ColumnType::Timestamptz,
        "time-millis" => ColumnType::TimeMillis,
        "local-timestamp-millis" => ColumnType::TimestampMillis,
        "timestamp-millis" => ColumnType::TimestamptzMillis,
        "uuid" => ColumnType::Uuid,
        "array" => ColumnType::from_element(parse_type(&schema["items"][1])?),
        _ => return None,
    })
}
