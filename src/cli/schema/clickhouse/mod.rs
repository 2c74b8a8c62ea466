//! DDL for ClickHouse: a Kafka table, the table that keeps the rows, and the view that moves them. With watermarks it
//! also has a view of the rows at the last complete one.
//!
//! It can be run again after the table has changed.

mod feed;
mod kafka_engine;
mod rows;
mod types;
mod watermarks;

use super::sink_source::SinkSource;
use crate::error::Result;

const MAX_DECIMAL_PRECISION: u16 = 76;

pub fn build_ddl(source: &SinkSource) -> Result<String> {
    source.require_precision("ClickHouse", MAX_DECIMAL_PRECISION)?;
    let (name, title) = (&source.name, source.format_title());
    let mut statements = vec![
        format!("{title} Run this again when its columns change."),
        format!("DROP VIEW IF EXISTS `{name}_feed`;\nDROP TABLE IF EXISTS `{name}_topic`;"),
        rows::build_row_table(source),
    ];
    // In any other topic, a key's last record is not the state of its row.
    let is_replayable =
        source.delivery.allows_compaction() || (source.key.is_empty() && !source.delivery.is_append_only());
    match source.watermarks.as_ref().filter(|_| is_replayable) {
        None => statements.push(feed::build_ddl(source, false)),
        Some(watermark_topic) => statements.extend([
            format!("DROP VIEW IF EXISTS `{name}__latest`;"),
            rows::build_version_table(source),
            feed::build_ddl(source, true),
            watermarks::build_ddl(source, watermark_topic),
        ]),
    }
    Ok(statements.join("\n\n"))
}
