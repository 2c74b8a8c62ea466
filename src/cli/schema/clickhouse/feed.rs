//! The Kafka table on a table's topics, and the materialized view that converts its records to rows.
//!
//! The consumer group is named after the columns, so a new set of them reads the topic from its start, and rows that
//! came before their column did are replaced.

use xxhash_rust::xxh3::xxh3_64;

use super::kafka_engine::{KafkaTable, declare_record_columns, declare_tuple, select_path};
use super::types::{format_nullable_type, get_metadata_type};
use crate::cli::schema::sink_source::{JsonForm, METADATA_FIELDS, MetadataField, SinkColumn, SinkSource, format_list};
use crate::model::column_type::ColumnType;

/// With `keeps_versions`, the view writes to the table of versions, which has its own consumer group.
pub fn build_ddl(source: &SinkSource, keeps_versions: bool) -> String {
    let columns = source.json.map_or_else(|| declare_avro_columns(source), |_| declare_json_columns(source));
    let (pipeline_name, name, hash) = (source.pipeline_name, &source.name, xxh3_64(columns.as_bytes()) as u32);
    let suffix = if keeps_versions { "__versions" } else { "" };
    let group = format!("clickhouse.{pipeline_name}.{name}{suffix}.{hash:08x}");
    let table = KafkaTable { name: format!("{name}_topic"), columns, topics: &source.topics, group, json: source.json };
    let query = build_row_query(source, keeps_versions);
    format!("{}\n\nCREATE MATERIALIZED VIEW `{name}_feed` TO `{name}{suffix}` AS {query};", table.build_ddl(source))
}

fn declare_avro_columns(source: &SinkSource) -> String {
    let fields = source.columns.iter().flat_map(|column| {
        list_field_paths(source, column)
            .into_iter()
            .map(|path| format!("`{path}` {}", format_nullable_type(&column.field.column.column_type)))
    });
    format_list(
        fields.chain(
            METADATA_FIELDS
                .iter()
                .map(|metadata| format!("`{}` {}", get_metadata_path(source, metadata), get_metadata_type(metadata))),
        ),
    )
}

fn declare_json_columns(source: &SinkSource) -> String {
    let declare_field = |SinkColumn { field, .. }: &SinkColumn| {
        format!("`{}` {}", field.name, format_json_type(&field.column.column_type))
    };
    let row = Vec::from_iter(source.columns.iter().map(declare_field));
    declare_record_columns(source.declare_value_members(row, declare_tuple, get_metadata_type), source.json)
}

fn build_row_query(source: &SinkSource, has_offsets: bool) -> String {
    let select = |path: &str| select_path(source.json, path);
    let op = select(get_metadata_path(source, &METADATA_FIELDS[0]));
    let select_column = |column: &SinkColumn| {
        let value = match &list_field_paths(source, column)[..] {
            [after, before] => format!("if({op} = 'd', {}, {})", select(before), select(after)),
            paths => select(&paths.concat()),
        };
        match source.json {
            Some(form) => build_json_conversion(&value, &column.field.column.column_type, form),
            None => value,
        }
    };
    let row = source.columns.iter().map(|column| format!("{} AS `{}`", select_column(column), column.name));
    let metadata = METADATA_FIELDS
        .iter()
        .map(|metadata| format!("{} AS `{}`", select(get_metadata_path(source, metadata)), metadata.name));
    let record_key = source.needs_record_key().then(|| "topic._key AS `__key`".to_owned());
    let deleted = format!("{op} IN ('d', 't') AS `__deleted`");
    let mut selected: Vec<_> = row.chain(metadata).chain([deleted]).chain(record_key).collect();
    if has_offsets {
        // ClickHouse skips the tombstone that follows a delete, but a watermark's offset includes it.
        let has_tombstones = !(source.key.is_empty() || source.delivery.omits_tombstones);
        let record_count = if has_tombstones { format!("if({op} = 'd', 2, 1)") } else { "1".into() };
        selected.extend([
            "topic._topic AS `__topic`".into(),
            "topic._partition AS `__partition`".into(),
            format!("topic._offset + {record_count} AS `__next_offset`"),
        ]);
    }
    // A record from before a key's column was renamed has another field for it, and a later one replaces it.
    let key_conditions: Vec<_> =
        source.iter_key_columns().map(|column| format!("`{}` IS NOT NULL", column.name)).collect();
    let filter =
        if key_conditions.is_empty() { String::new() } else { format!("\nWHERE {}", key_conditions.join(" AND ")) };
    format!("SELECT\n{}\nFROM `{}_topic` AS topic{filter}", format_list(selected), source.name)
}

/// Returns the paths of the fields that hold a column's value.
fn list_field_paths(source: &SinkSource, column: &SinkColumn) -> Vec<String> {
    let sides: &[&str] = match source.is_flat {
        true => &[""],
        false if source.reads_before(column) => &["after.", "before."],
        false => &["after."],
    };
    // Avro's path has the name of the union's branch.
    let branch = if source.is_flat || source.json.is_some() { "" } else { "Value." };
    sides.iter().map(|side| format!("{side}{branch}{}", column.field.name)).collect()
}

/// A float can be the string "NaN", and a decimal would lose digits as a number.
fn format_json_type(column_type: &ColumnType) -> String {
    use ColumnType::*;
    match column_type {
        Array(element) => format!("Array({})", format_json_type(element)),
        Float | Double | Decimal(..) | Money(_) => format_nullable_type(&Text),
        Date | Timestamp | Timestamptz | TimestampMillis | TimestamptzMillis => format_nullable_type(&Long),
        column_type => format_nullable_type(column_type),
    }
}

/// Converts `value` from [`format_json_type`] to [`format_nullable_type`].
fn build_json_conversion(value: &str, column_type: &ColumnType, form: JsonForm) -> String {
    use ColumnType::*;
    let cast_value = |value: &str| format!("CAST({value} AS {})", format_nullable_type(column_type));
    match column_type {
        Array(element) => match build_json_conversion("item", element, form) {
            conversion if conversion == "item" => value.into(),
            conversion => format!("arrayMap(item -> {conversion}, {value})"),
        },
        Money(scale) => build_json_conversion(value, &ColumnType::from_money_scale(*scale), form),
        Decimal(_, scale) if !form.has_decimal_numbers => {
            // The bytes are a big-endian two's complement, which is sign-extended to 256 bits.
            let bytes = format!("base64Decode({value})");
            let padding = format!("repeat(char(if(ascii({bytes}) BETWEEN 0 AND 127, 0, 255)), 32)");
            cast_value(&format!(
                "reinterpret(reinterpretAsInt256(reverse({padding} || {bytes})), 'Decimal256({scale})')"
            ))
        }
        Float | Double | Decimal(..) => cast_value(value),
        Bytes => format!("base64Decode({value})"),
        Date => format!("addDays(toDate32('1970-01-01'), {value})"),
        Timestamp | Timestamptz => format!("fromUnixTimestamp64Micro({value}, 'UTC')"),
        TimestampMillis | TimestamptzMillis => format!("fromUnixTimestamp64Milli({value}, 'UTC')"),
        _ => value.into(),
    }
}

fn get_metadata_path(source: &SinkSource, metadata: &MetadataField) -> &'static str {
    if source.is_flat { metadata.name } else { metadata.path }
}
