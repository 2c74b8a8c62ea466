//! The tables that store rows: the one with each row's last version, and the one with every version.

use super::types::{format_nullable_type, format_type, get_metadata_type};
use crate::cli::schema::sink_source::{METADATA_FIELDS, SinkColumn, SinkSource, format_list};

/// The projection is part of each insert, so a query sees the offsets of exactly the rows that it sees.
const OFFSET_DECLARATIONS: [&str; 4] = [
    "`__topic` LowCardinality(String)",
    "`__partition` Int32",
    "`__next_offset` Int64",
    "PROJECTION progress (SELECT `__topic`, `__partition`, max(`__next_offset`) GROUP BY `__topic`, `__partition`)",
];

pub fn build_row_table(source: &SinkSource) -> String {
    let (name, key) = (&source.name, list_key_names(source).join(", "));
    let (usage, engine) = if key.is_empty() {
        ("The table has no key, so this is the log of its changes.".into(), " ORDER BY `__position`".into())
    } else {
        let engine = format!("(`__position`, `__deleted`) ORDER BY ({key})");
        (format!("Read it as `{name}` FINAL, which keeps the last version of each row."), engine)
    };
    format!("-- {usage}\n{}", build_table(source, name, &[], &engine))
}

pub fn build_version_table(source: &SinkSource) -> String {
    let name = &source.name;
    let order = [list_key_names(source), vec!["`__position`".into()]].concat().join(", ");
    let engine = format!(" ORDER BY ({order})\nSETTINGS deduplicate_merge_projection_mode = 'rebuild'");
    format!(
        "-- Every version of each row, because `{name}` can be ahead of a watermark.\n{}\n\n\
         CREATE MATERIALIZED VIEW `{name}__latest` TO `{name}` AS\n\
         SELECT * EXCEPT (`__topic`, `__partition`, `__next_offset`) FROM `{name}__versions`;",
        build_table(source, &format!("{name}__versions"), &OFFSET_DECLARATIONS, &engine)
    )
}

/// The quoted names of the columns that identify a row.
pub fn list_key_names(source: &SinkSource) -> Vec<String> {
    let record_key = source.needs_record_key().then(|| "`__key`".to_owned());
    source.iter_key_columns().map(|column| format!("`{}`", column.name)).chain(record_key).collect()
}

fn build_table(source: &SinkSource, name: &str, extra_declarations: &[&str], engine: &str) -> String {
    let declare_column = |column: &SinkColumn| match &column.field.column.column_type {
        column_type if column.is_key => format!("`{}` {}", column.name, format_type(&column_type.to_key_type())),
        column_type => format!("`{}` {}", column.name, format_nullable_type(column_type)),
    };
    let metadata = METADATA_FIELDS.iter().map(|field| format!("`{}` {}", field.name, get_metadata_type(field)));
    let record_key = source.needs_record_key().then_some("`__key` String");
    let others = ["`__deleted` UInt8"].into_iter().chain(record_key).chain(extra_declarations.iter().copied());
    let columns =
        format_list(source.columns.iter().map(declare_column).chain(metadata).chain(others.map(String::from)));
    let mut ddl = format!("CREATE TABLE IF NOT EXISTS `{name}` (\n{columns}\n) ENGINE = ReplacingMergeTree{engine};");
    let value_columns = source.columns.iter().filter(|column| !column.is_key).map(declare_column);
    let changes = format_list(
        value_columns.map(|column| format!("ADD COLUMN IF NOT EXISTS {column},\n  MODIFY COLUMN IF EXISTS {column}")),
    );
    if !changes.is_empty() {
        ddl += &format!("\n\n-- For a table that an earlier run created.\nALTER TABLE `{name}`\n{changes};");
    }
    ddl
}
