//! The view of a table at the last complete watermark, and the objects that a pipeline's tables share for it.
//!
//! ClickHouse consumes each partition at its own pace, so a watermark counts only once the tables of versions have all
//! records below its offsets. A query has one snapshot of each table, so all views in it select the same watermark.

use super::kafka_engine::{KafkaTable, declare_record_columns, select_path};
use super::rows::list_key_names;
use crate::cli::schema::sink_source::{SinkSource, SinkWatermarks, format_list};
use crate::message::to_avro_name;

const WATERMARK_FIELDS: [(&str, &str); 9] = [
    ("position", "Int64"),
    ("lsn", "Int64"),
    ("commit_time_us", "Int64"),
    ("write_time_us", "Int64"),
    ("incomplete_topics", "Array(String)"),
    ("offsets", "Array(Tuple(topic String, partition Int32, offset Int64))"),
    ("has_all_offsets", "Bool"),
    ("part_index", "Int32"),
    ("part_count", "Int32"),
];

pub fn build_ddl(source: &SinkSource, watermarks: &SinkWatermarks) -> String {
    let prefix = to_avro_name(source.pipeline_name);
    let statements = [
        build_watermark_feed(source, watermarks, &prefix),
        build_progress_view(source, &prefix),
        build_watermark_view(watermarks, &prefix),
        build_rows_view(source, &prefix),
    ];
    let superseded = (!source.key.is_empty()).then(|| build_superseded_view(source, &prefix));
    Vec::from_iter(statements.into_iter().chain(superseded)).join("\n\n")
}

fn build_watermark_feed(source: &SinkSource, watermarks: &SinkWatermarks, prefix: &str) -> String {
    let name = format!("{prefix}__watermarks");
    let members = Vec::from(WATERMARK_FIELDS.map(|(field, field_type)| format!("`{field}` {field_type}")));
    let columns = format_list(members.iter().cloned().chain(["`sequence` Int64".into()]));
    let topic_table = KafkaTable {
        name: format!("{name}_topic"),
        columns: declare_record_columns(members, watermarks.json),
        topics: &[&watermarks.topic],
        group: format!("clickhouse.{}", watermarks.topic),
        json: watermarks.json,
    };
    let fields = WATERMARK_FIELDS.map(|(field, _)| format!("{} AS `{field}`", select_path(watermarks.json, field)));
    let selected = format_list(fields.into_iter().chain(["topic._offset AS `sequence`".into()]));
    format!(
        "-- The watermarks, which all tables of the pipeline share.\n\
         DROP VIEW IF EXISTS `{name}_feed`;\nDROP TABLE IF EXISTS `{name}_topic`;\n\n\
         CREATE TABLE IF NOT EXISTS `{name}` (\n{columns}\n) ENGINE = ReplacingMergeTree ORDER BY `sequence`\n\
         TTL toDateTime(intDiv(write_time_us, 1000000)) + INTERVAL {retention} SECOND;\n\n\
         {topic_table}\n\n\
         CREATE MATERIALIZED VIEW `{name}_feed` TO `{name}` AS SELECT\n{selected}\nFROM `{name}_topic` AS topic;",
        retention = watermarks.retention.as_secs(),
        topic_table = topic_table.build_ddl(source),
    )
}

/// The rows for partition -1 list the topics of a table that is still empty.
fn build_progress_view(source: &SinkSource, prefix: &str) -> String {
    let (name, topics) = (&source.name, source.format_topic_literals());
    format!(
        "-- How far this table has consumed its topics. `{prefix}_watermark` waits for each table that has such a view.
CREATE OR REPLACE VIEW `{prefix}__progress_{name}` AS
SELECT toString(`__topic`) AS topic, `__partition` AS partition, max(`__next_offset`) AS next_offset
FROM `{name}__versions` GROUP BY `__topic`, `__partition`
UNION ALL SELECT arrayJoin([{topics}]), toInt32(-1), toInt64(0);"
    )
}

/// Watermarks that are older than the retention are ignored, because later ones may have expired before they were read.
fn build_watermark_view(watermarks: &SinkWatermarks, prefix: &str) -> String {
    let retention = watermarks.retention.as_secs();
    format!(
        "-- The last watermark at which no table is incomplete, and up to which every table has consumed its topics.
CREATE OR REPLACE VIEW `{prefix}_watermark` AS
WITH
  progress AS (SELECT * FROM merge(currentDatabase(), '^{prefix}__progress_')),
  (SELECT groupUniqArray(topic) FROM progress) AS topics,
  parts AS (SELECT * FROM `{prefix}__watermarks` WHERE write_time_us > (toInt64(now()) - {retention}) * 1000000),
  watermarks AS (
    SELECT position, lsn, commit_time_us, has_all_offsets, max(sequence) AS last_sequence,
      groupArrayArray(arrayIntersect(offsets.topic, topics)) AS listed_topics,
      max(hasAny(incomplete_topics, topics)) AS is_incomplete
    FROM parts GROUP BY position, lsn, commit_time_us, write_time_us, has_all_offsets, part_count
    HAVING uniqExact(part_index) = part_count),
  (SELECT minOrNull(last_sequence) FROM watermarks WHERE has_all_offsets AND hasAll(listed_topics, topics))
    AS first_sequence,
  (SELECT minOrNull(sequence) FROM parts ARRAY JOIN offsets AS entry
    LEFT JOIN progress ON progress.topic = entry.topic AND progress.partition = entry.partition
    WHERE has(topics, entry.topic) AND entry.offset > coalesce(next_offset, 0)) AS unconsumed_sequence
SELECT position, lsn, fromUnixTimestamp64Micro(commit_time_us, 'UTC') AS commit_time FROM watermarks
WHERE last_sequence >= first_sequence AND coalesce(last_sequence < unconsumed_sequence, 1) AND NOT is_incomplete
ORDER BY position DESC, last_sequence DESC LIMIT 1;"
    )
}

fn build_rows_view(source: &SinkSource, prefix: &str) -> String {
    let (name, key) = (&source.name, list_key_names(source).join(", "));
    let versions = format!(
        "SELECT * EXCEPT (`__topic`, `__partition`, `__next_offset`) FROM `{name}__versions` FINAL
WHERE `__position` <= (
  SELECT max(position) + throwIf(count() = 0, 'no complete watermark of the pipeline {prefix} has been consumed')
  FROM `{prefix}_watermark`)"
    );
    let query = match key.is_empty() {
        true => versions,
        false => format!(
            "SELECT * FROM (\n  {}\n  ORDER BY {key}, `__position` DESC LIMIT 1 BY {key}\n) WHERE NOT `__deleted`",
            versions.replace('\n', "\n  ")
        ),
    };
    format!("-- The table at that watermark.\nCREATE OR REPLACE VIEW `{name}_at_watermark` AS\n{query};")
}

/// Each partition's last record stays, because the progress is computed from it.
fn build_superseded_view(source: &SinkSource, prefix: &str) -> String {
    let (name, key) = (&source.name, list_key_names(source).join(", "));
    format!(
        "-- The versions that no stored watermark needs. Delete them regularly:
--   ALTER TABLE `{name}__versions` DELETE WHERE `__position` IN (SELECT * FROM `{name}__superseded`)
CREATE OR REPLACE VIEW `{name}__superseded` AS
SELECT `__position` FROM `{name}__versions` FINAL
WHERE `__position` <= (SELECT min(position) FROM `{prefix}__watermarks`)
QUALIFY `__position` < max(`__position`) OVER (PARTITION BY {key})
  AND (`__topic`, `__partition`, `__next_offset`) NOT IN (SELECT * FROM `{prefix}__progress_{name}`);"
    )
}
