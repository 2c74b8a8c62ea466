//! SQL for Spark and Delta Lake. `examples/spark/job.py` runs its four statements, and relies on their order: a query
//! that describes the records, the table's DDL, the `MERGE` of changes and the `MERGE` of truncates.
//!
//! Both merges read the view `pgsluice_records`, and can be repeated with the same records or with more.

use std::collections::HashSet;

use super::sink_source::{METADATA_FIELDS, MetadataField, MetadataType, SinkColumn, SinkSource, format_list};
use crate::error::{Error, ErrorCode, Result};
use crate::message::FLAT_METADATA_FIELDS;
use crate::model::column_type::ColumnType;

const MAX_DECIMAL_PRECISION: u16 = 38;

struct DeltaTable<'a> {
    source: &'a SinkSource<'a>,
    name: String,
    /// Each with its quoted name in the table.
    columns: Vec<(String, &'a SinkColumn<'a>)>,
}

pub fn build_sql(source: &SinkSource) -> Result<String> {
    source.require_precision("Spark", MAX_DECIMAL_PRECISION)?;
    let watermark_topic = require_watermark_topic(source)?;
    let table = DeltaTable::new(source);
    let statements = [
        // Spark substitutes `${name}` also in a comment.
        format!("{} Print this again when its columns change.", source.format_title().replace("${", "$ {")),
        table.build_description(watermark_topic),
        table.build_ddl(),
        if source.key.is_empty() { table.build_log_merge() } else { table.build_row_merge() },
        table.build_truncate_merge(),
    ];
    Ok(statements.join("\n\n"))
}

/// Fails unless the job can read the table's topics and the watermarks.
fn require_watermark_topic<'a>(source: &'a SinkSource) -> Result<&'a str> {
    let table = source.table;
    let (cause, mend) = match &source.watermarks {
        None => (
            "--for spark merges up to watermarks, and the config has no [watermarks]".into(),
            r#"set interval = "1s" under [watermarks], and restart the pipeline"#,
        ),
        Some(watermarks) if source.json.or(watermarks.json).is_some() => (
            format!("--for spark reads only Avro, and the records of {table} or the watermarks are JSON"),
            r#"use a pipeline with encoding = "avro", or omit --for and write the SQL from the printed schema"#,
        ),
        Some(_) if source.delivery.is_append_only() => (
            format!("--for spark merges by the record's key, which does not identify a row of {table}"),
            "give the table a topic of its own and a unique key",
        ),
        Some(watermarks) => return Ok(&watermarks.topic),
    };
    Err(Error::new(ErrorCode::ArgumentInvalid, cause, mend).with_table(table))
}

impl<'a> DeltaTable<'a> {
    /// Delta's names are case-insensitive, so a column whose name is taken gets a number.
    fn new(source: &'a SinkSource<'a>) -> Self {
        let mut used_names: HashSet<_> = FLAT_METADATA_FIELDS.into_iter().chain(["__key"]).map(String::from).collect();
        let columns = source.columns.iter().map(|column| {
            let (mut name, mut number) = (column.name.clone(), 1);
            while !used_names.insert(name.to_lowercase()) {
                number += 1;
                name = format!("{}_{number}", column.name);
            }
            (format!("`{name}`"), column)
        });
        Self { source, name: source.name.to_lowercase(), columns: columns.collect() }
    }

    fn build_description(&self, watermark_topic: &str) -> String {
        let Self { source, name, .. } = self;
        let declare_struct = |name: &str, members: Vec<String>| {
            format!("`{name}` STRUCT<\n  {}>", format_list(members).replace('\n', "\n  "))
        };
        let row = (source.columns.iter())
            .map(|SinkColumn { field, .. }| format!("`{}` {}", field.name, format_type(&field.column.column_type)));
        let value_type = format_list(source.declare_value_members(row.collect(), declare_struct, get_metadata_type));
        let past_fields = source.field_history.0.values().flatten().map(|(name, _)| name.as_str());
        let flat_fields = FLAT_METADATA_FIELDS.into_iter().filter(|_| source.is_flat);
        let known_fields = Vec::from_iter(past_fields.chain(flat_fields).map(|name| format!("'{name}'"))).join(", ");
        format!(
            "-- The view `pgsluice_records` must have the fields of `value_type`, and the key's bytes as `record key`.
SELECT
  '{name}' AS table_name,
  '{pipeline_name}' AS pipeline,
  '{watermark_topic}' AS watermark_topic,
  array({topics}) AS topics,
  array({known_fields}) AS known_fields,
  '\n  {value_type}' AS value_type;",
            pipeline_name = source.pipeline_name,
            topics = source.format_topic_literals(),
            value_type = value_type.replace('\n', "\n  "),
        )
    }

    fn build_ddl(&self) -> String {
        let is_keyed = !self.source.key.is_empty();
        let row = self.columns.iter().map(|(name, column)| format!("{name} {}", format_type(get_type(column))));
        let metadata = METADATA_FIELDS.iter().map(|field| format!("`{}` {}", field.name, get_metadata_type(field)));
        let columns = format_list(row.chain(metadata).chain(is_keyed.then(|| "`__key` BINARY".into())));
        let contents = if is_keyed { "" } else { "\n-- It has no key, so it is the log of added and removed rows." };
        format!(
            "-- This empties the table, so merge its topics from their start afterwards.{contents}
CREATE OR REPLACE TABLE `{}` (\n{columns}\n) USING delta TBLPROPERTIES ('pgsluice.pipeline' = '{}');",
            self.name, self.source.pipeline_name
        )
    }

    /// The record's key identifies a row even after a key column is renamed, or where the value rounds one.
    fn build_row_merge(&self) -> String {
        let select_last = |value: &str| format!("max_by({value}, {})", self.select_metadata("__position"));
        let (mut selected, mut assignments) = (vec!["record.`record key` AS `__key`".to_owned()], Vec::new());
        for (index, (name, column)) in self.columns.iter().enumerate() {
            let last_value = select_last(&self.select_field("after", column));
            if column.is_key || !can_be_toasted(get_type(column)) {
                selected.push(format!("{last_value} AS {name}"));
                assignments.push(format!("target.{name} = source.{name}"));
                continue;
            }
            let (missing, literal) = (self.select_metadata("__missing"), format_literal(&column.field.column.name));
            let has_value = format!("array_contains({missing}, {literal}) IS NOT TRUE");
            // No field name has a space.
            let flag = format!("`has value {index}`");
            selected.push(format!("{last_value} FILTER (WHERE {has_value}) AS {name}"));
            selected.push(format!("bool_or({has_value}) AS {flag}"));
            assignments.push(format!("target.{name} = IF(source.{flag}, source.{name}, target.{name})"));
        }
        for MetadataField { name, .. } in &METADATA_FIELDS {
            selected.push(format!("{} AS `{name}`", select_last(&self.select_metadata(name))));
            assignments.push(format!("target.`{name}` = source.`{name}`"));
        }
        format!(
            "-- Each key's record with the highest position wins. A `missing` value is unchanged, so the previous one stays.
MERGE INTO `{name}` AS target USING (
  SELECT\n  {selected}
  FROM pgsluice_records AS record WHERE {op} <> 't' GROUP BY record.`record key`
) AS source ON target.`__key` = source.`__key`
WHEN MATCHED AND source.`__op` = 'd' THEN DELETE
WHEN MATCHED THEN UPDATE SET\n{assignments}
WHEN NOT MATCHED AND source.`__op` <> 'd' THEN INSERT *;",
            name = self.name,
            selected = format_list(selected).replace('\n', "\n  "),
            op = self.select_metadata("__op"),
            assignments = format_list(assignments),
        )
    }

    fn build_log_merge(&self) -> String {
        let op = self.select_metadata("__op");
        let select_side = |side: &str, row_op: &str, record_ops: &str| {
            let row =
                self.columns.iter().map(|(name, column)| format!("{} AS {name}", self.select_field(side, column)));
            let metadata = METADATA_FIELDS.iter().map(|MetadataField { name, .. }| match *name {
                "__op" => format!("{row_op} AS `__op`"),
                _ => format!("{} AS `{name}`", self.select_metadata(name)),
            });
            let selected = format_list(row.chain(metadata)).replace('\n', "\n  ");
            format!("  SELECT\n  {selected}\n  FROM pgsluice_records AS record WHERE {op} IN ({record_ops})")
        };
        format!(
            "-- An update removes its old row, as `__op` = 'd', and adds the new one.
MERGE INTO `{name}` AS target USING (\n{removed_rows}\n  UNION ALL\n{added_rows}
) AS source ON target.`__position` = source.`__position` AND target.`__op` = source.`__op`
WHEN NOT MATCHED THEN INSERT *;",
            name = self.name,
            removed_rows = select_side("before", "'d'", "'u', 'd'"),
            added_rows = select_side("after", &op, "'r', 'c', 'u'"),
        )
    }

    fn build_truncate_merge(&self) -> String {
        format!(
            "-- A truncate event deletes every earlier row. It has no key, so only records without one need this.
MERGE INTO `{name}` AS target USING (
  SELECT max({position}) AS `__position` FROM pgsluice_records AS record WHERE {op} = 't'
) AS source ON target.`__position` < source.`__position`
WHEN MATCHED THEN DELETE;",
            name = self.name,
            position = self.select_metadata("__position"),
            op = self.select_metadata("__op"),
        )
    }

    /// `side` is `before` or `after`.
    fn select_field(&self, side: &str, column: &SinkColumn) -> String {
        let field = &column.field.name;
        if self.source.is_flat { format!("record.`{field}`") } else { format!("record.{side}.`{field}`") }
    }

    /// `name` is that of one of [`METADATA_FIELDS`].
    fn select_metadata(&self, name: &str) -> String {
        match METADATA_FIELDS.iter().find(|field| field.name == name) {
            Some(field) if !self.source.is_flat => format!("record.{}", field.path),
            _ => format!("record.`{name}`"),
        }
    }
}

fn get_type<'a>(column: &SinkColumn<'a>) -> &'a ColumnType {
    &column.field.column.column_type
}

fn can_be_toasted(column_type: &ColumnType) -> bool {
    matches!(column_type, ColumnType::Text | ColumnType::Bytes | ColumnType::Array(_))
}

/// Spark's escapes depend on its settings, and it substitutes `${name}` in a literal. Neither affects hexadecimal.
fn format_literal(text: &str) -> String {
    match text.chars().all(|character| character.is_alphanumeric() || "_ -".contains(character)) {
        true => format!("'{text}'"),
        false => format!("CAST(X'{}' AS STRING)", String::from_iter(text.bytes().map(|byte| format!("{byte:02x}")))),
    }
}

fn get_metadata_type(metadata: &MetadataField) -> &'static str {
    match metadata.field_type {
        MetadataType::Text => "STRING",
        MetadataType::Number => "BIGINT",
        MetadataType::Map => "MAP<STRING, STRING>",
        MetadataType::List => "ARRAY<STRING>",
    }
}

/// Delta has no type for a time of day. `TIMESTAMP` alone would depend on `spark.sql.timestampType`.
fn format_type(column_type: &ColumnType) -> String {
    match column_type {
        ColumnType::Bool => "BOOLEAN",
        ColumnType::Int | ColumnType::TimeMillis => "INT",
        ColumnType::Long | ColumnType::Time => "BIGINT",
        ColumnType::Float => "FLOAT",
        ColumnType::Double => "DOUBLE",
        ColumnType::Bytes => "BINARY",
        ColumnType::Date => "DATE",
        ColumnType::Timestamp | ColumnType::TimestampMillis => "TIMESTAMP_NTZ",
        ColumnType::Timestamptz | ColumnType::TimestamptzMillis => "TIMESTAMP_LTZ",
        ColumnType::Uuid | ColumnType::Text | ColumnType::Box => "STRING",
        ColumnType::Decimal(precision, scale) => return format!("DECIMAL({precision}, {scale})"),
        ColumnType::Money(scale) => return format_type(&ColumnType::from_money_scale(*scale)),
        ColumnType::Array(element) => return format!("ARRAY<{}>", format_type(element)),
    }
    .to_owned()
}
