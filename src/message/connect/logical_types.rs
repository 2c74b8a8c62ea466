//! The schemas of the logical types that Kafka Connect and Debezium define.

use super::schema::{ConnectField, ConnectSchema, ConnectType, ValueSource};

pub const CONNECT_DECIMAL: &str = "org.apache.kafka.connect.data.Decimal";
pub const CONNECT_DATE: &str = "org.apache.kafka.connect.data.Date";
pub const CONNECT_TIME: &str = "org.apache.kafka.connect.data.Time";
pub const CONNECT_TIMESTAMP: &str = "org.apache.kafka.connect.data.Timestamp";
pub const MICRO_TIME: &str = "io.debezium.time.MicroTime";
pub const MICRO_TIMESTAMP: &str = "io.debezium.time.MicroTimestamp";
pub const UUID: &str = "io.debezium.data.Uuid";
pub const JSON: &str = "io.debezium.data.Json";

pub fn build_decimal_schema(scale: u16, precision: Option<u16>) -> ConnectSchema {
    let schema = ConnectSchema::from_logical_type(ConnectType::Bytes, CONNECT_DECIMAL).with_parameter("scale", scale);
    precision
        .into_iter()
        .fold(schema, |schema, precision| schema.with_parameter("connect.decimal.precision", precision))
}

pub fn build_enum_schema(allowed_labels: &str) -> ConnectSchema {
    ConnectSchema::from_logical_type(ConnectType::String, "io.debezium.data.Enum")
        .with_parameter("allowed", allowed_labels)
}

/// For a struct whose fields a conversion writes.
pub fn build_struct_schema(
    name: &'static str,
    doc: Option<&'static str>,
    fields: impl IntoIterator<Item = (&'static str, ConnectSchema)>,
) -> ConnectSchema {
    let fields = fields.into_iter().map(|(name, schema)| ConnectField::new(name, schema, ValueSource::Null));
    ConnectSchema { doc, ..ConnectSchema::from_fields(name, Vec::from_iter(fields)).with_version(1) }
}

pub fn build_variable_decimal_schema() -> ConnectSchema {
    let fields = [("scale", ConnectType::Int32.into()), ("value", ConnectType::Bytes.into())];
    build_struct_schema("io.debezium.data.VariableScaleDecimal", Some("Variable scaled decimal"), fields)
}

pub fn build_point_schema() -> ConnectSchema {
    let fields = [
        ("x", ConnectType::Float64.into()),
        ("y", ConnectType::Float64.into()),
        ("wkb", ConnectSchema::new(ConnectType::Bytes).into_optional()),
        ("srid", ConnectSchema::new(ConnectType::Int32).into_optional()),
    ];
    build_struct_schema("io.debezium.data.geometry.Point", Some("Geometry (POINT)"), fields)
}

pub fn build_line_schema() -> ConnectSchema {
    let fields = ["a", "b", "c"].map(|name| (name, ConnectType::Float64.into()));
    build_struct_schema("io.debezium.data.geometry.Line", Some("Geometry (LINE)"), fields).into_optional()
}

pub fn build_circle_schema() -> ConnectSchema {
    let fields = [("center", build_point_schema()), ("radius", ConnectType::Float64.into())];
    build_struct_schema("io.debezium.data.geometry.Circle", Some("Geometry (CIRCLE)"), fields).into_optional()
}

fn list_wkb_fields() -> Vec<(&'static str, ConnectSchema)> {
    vec![("wkb", ConnectType::Bytes.into()), ("srid", ConnectSchema::new(ConnectType::Int32).into_optional())]
}

pub fn build_geometry_schema(has_extensions: bool) -> ConnectSchema {
    let mut fields = list_wkb_fields();
    let extensions = ConnectSchema::from_entries(ConnectType::String.into(), ConnectType::String.into());
    fields.extend(has_extensions.then(|| ("extensions", extensions.into_optional())));
    let schema = build_struct_schema("io.debezium.data.geometry.Geometry", Some("Geometry"), fields);
    schema.with_version(if has_extensions { 2 } else { 1 }).into_optional()
}

pub fn build_geography_schema() -> ConnectSchema {
    build_struct_schema("io.debezium.data.geometry.Geography", Some("Geography"), list_wkb_fields())
}

pub fn build_sparse_vector_schema() -> ConnectSchema {
    let entries = ConnectSchema::from_entries(ConnectType::Int16.into(), ConnectType::Float64.into());
    let fields = [("dimensions", ConnectType::Int16.into()), ("vector", entries)];
    build_struct_schema("io.debezium.data.SparseDoubleVector", Some("Sparse double vector"), fields)
}

/// The struct of `time_precision = "structured"` that has the fields `field_names`, separated by spaces.
pub fn build_components_schema(name: &'static str, field_names: &'static str) -> ConnectSchema {
    let fields = field_names.split(' ').map(|name| {
        let kind = match name {
            "month" | "day" | "hour" | "minute" | "second" => ConnectType::Int8,
            "seconds" => ConnectType::Int64,
            "zoneId" | "specialValue" => ConnectType::String,
            _ => ConnectType::Int32,
        };
        (name, ConnectSchema::new(kind).into_optional())
    });
    build_struct_schema(name, None, fields)
}
