//! The keys and values of the state topic's records.
//!
//! A key starts with the record's kind, which is also the only field of its value. That holds in every format.
//! Without transactions, `epoch` adds a prefix to the key.

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::checkpoint::{BlockedRecordV1, CheckpointV1};
use super::common::TableNameV1;
use super::convert::StoredForm;
use super::delivery::ExcludedTableV1;
use super::epoch::parse_epoch_key;
use super::progress::TableProgressV1;
use super::table::TableRecordV1;
use super::takeover::SentRangeV1;
use crate::error::{Error, ErrorCode, Result};
use crate::model::checkpoint::FORMAT_VERSION;
use crate::model::pipeline_state::StateRecord;
use crate::model::row::TableName;
use crate::model::table_phase::TablePhase;
use crate::model::table_progress::TableProgress;
use crate::model::table_record::TableRecord;

pub const CHECKPOINT_KEY: &str = "checkpoint";
pub const BLOCKED_KEY: &str = "blocked";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "a record is converted or serialized as soon as it is built")]
enum StateRecordV1 {
    Checkpoint(Box<CheckpointV1>),
    Table(Box<TableRecordV1>),
    Work(TableNameV1, TableProgressV1),
    Held(Vec<TableNameV1>),
    Excluded(Vec<ExcludedTableV1>),
    EventTopics(Vec<String>),
    ForeignTopics(Vec<String>),
    Blocked(BlockedRecordV1),
    Sent(String, Vec<SentRangeV1>),
}

/// The part of a checkpoint that every format has.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum FormatHeader {
    Checkpoint { format: u32 },
}

/// Returns the key and the value of each Kafka record that stores `record`. A value of `None` is a tombstone.
pub fn serialize_record(record: &StateRecord) -> Vec<(String, Option<Vec<u8>>)> {
    let (key, value) = match record {
        StateRecord::Checkpoint(checkpoint) => {
            (CHECKPOINT_KEY.into(), StateRecordV1::Checkpoint(Box::new(StoredForm::from_runtime(checkpoint))))
        }
        StateRecord::Table(table) => {
            (format_table_key(&table.definition.name), StateRecordV1::Table(Box::new(StoredForm::from_runtime(table))))
        }
        StateRecord::TableProgress(name, progress) => (
            format_progress_key(name),
            StateRecordV1::Work(StoredForm::from_runtime(name), StoredForm::from_runtime(progress)),
        ),
        StateRecord::HeldTables(names) => ("held".into(), StateRecordV1::Held(StoredForm::from_runtime(names))),
        StateRecord::ExcludedTables(tables) => {
            ("excluded".into(), StateRecordV1::Excluded(StoredForm::from_runtime(tables)))
        }
        StateRecord::EventTopics(topics) => ("event_topics".into(), StateRecordV1::EventTopics(topics.clone())),
        StateRecord::ForeignTopics(topics) => ("foreign_topics".into(), StateRecordV1::ForeignTopics(topics.clone())),
        StateRecord::Blocked(blocked) => {
            (BLOCKED_KEY.into(), StateRecordV1::Blocked(StoredForm::from_runtime(blocked)))
        }
        StateRecord::SentRanges(topic, ranges) => {
            (format!("sent {topic}"), StateRecordV1::Sent(topic.clone(), StoredForm::from_runtime(ranges)))
        }
        StateRecord::TableRemoved(name) => {
            return vec![(format_table_key(name), None), (format_progress_key(name), None)];
        }
    };
    vec![(key, Some(serde_json::to_vec(&value).expect("a state record has only serializable fields")))]
}

fn format_table_key(name: &TableName) -> String {
    format!("table {name}")
}

fn format_progress_key(name: &TableName) -> String {
    format!("work {name}")
}

/// Returns `None` for a tombstone that removes no table, such as a heartbeat.
pub fn parse_record(key: Option<&[u8]>, value: Option<&[u8]>) -> Option<Result<StateRecord>> {
    if let Some(json) = value {
        return Some(parse_record_value(json));
    }
    let name = str::from_utf8(key?).ok()?.strip_prefix("table ")?;
    Some(Ok(StateRecord::TableRemoved(TableName::parse_sql_name(name)?)))
}

pub fn parse_record_value(json: &[u8]) -> Result<StateRecord> {
    if let Ok(FormatHeader::Checkpoint { format }) = serde_json::from_slice(json)
        && format > FORMAT_VERSION
    {
        return Err(build_unreadable_error(&format!("format {format}")));
    }
    // The parser's own message can quote the record, which may be another program's.
    let stored = serde_json::from_slice(json)
        .map_err(|error| build_unreadable_error(&format!("{:?} error at byte {}", error.classify(), error.column())))?;
    let record = match stored {
        StateRecordV1::Checkpoint(checkpoint) => StateRecord::Checkpoint(checkpoint.into_runtime()),
        StateRecordV1::Table(table) => StateRecord::Table(table.into_runtime()),
        StateRecordV1::Work(name, progress) => StateRecord::TableProgress(name.into_runtime(), progress.into_runtime()),
        StateRecordV1::Held(names) => StateRecord::HeldTables(names.into_runtime()),
        StateRecordV1::Sent(topic, ranges) => StateRecord::SentRanges(topic, ranges.into_runtime()),
        StateRecordV1::Excluded(tables) => StateRecord::ExcludedTables(tables.into_runtime()),
        StateRecordV1::EventTopics(topics) => StateRecord::EventTopics(topics),
        StateRecordV1::ForeignTopics(topics) => StateRecord::ForeignTopics(topics),
        StateRecordV1::Blocked(blocked) => StateRecord::Blocked(blocked.into_runtime()),
    };
    match &record {
        StateRecord::Table(table) if !has_valid_indexes(table) => Err(build_unreadable_error(&format!(
            "an invalid column index or partition count for {}",
            table.definition.name
        ))),
        StateRecord::TableProgress(name, progress) if !has_valid_tid_ranges(progress) => {
            Err(build_unreadable_error(&format!("an invalid TID range for {name}")))
        }
        _ => Ok(record),
    }
}

fn has_valid_indexes(TableRecord { definition, topics, .. }: &TableRecord) -> bool {
    let key_indexes = definition.key.iter().map(|key| key.column_index);
    let delivery_indexes = definition.delivery.message_key.iter().chain(&definition.delivery.partition_columns);
    let mut column_indexes = key_indexes.chain(definition.tenant_index).chain(delivery_indexes.copied());
    column_indexes.all(|index| index < definition.columns.len()) && topics.iter().all(|topic| topic.partition_count > 0)
}

fn has_valid_tid_ranges(progress: &TableProgress) -> bool {
    let TablePhase::Loading { cursor, .. } = &progress.phase else { return true };
    cursor.open_leaves.iter().flat_map(|leaf| &leaf.unread_tid_ranges).all(|range| range.start <= range.end)
}

fn build_unreadable_error(reason: &str) -> Error {
    Error::new(
        ErrorCode::StateUnreadable,
        format!("the state topic has a record that this release cannot read ({reason})"),
        "run the release that wrote it. If another program writes to that topic, give this pipeline another --name. \
         Otherwise stop the pipeline, delete the topic, start it and run `pgsluice resync --all --adopt-slot SLOT`",
    )
}

/// Whether pgsluice wrote this record, in any format. Tombstones count, because those of heartbeats and of removed
/// tables can precede every value in the topic.
pub fn is_state_record(key: Option<&[u8]>, value: Option<&[u8]>) -> bool {
    if key.and_then(parse_epoch_key).is_some() {
        return true;
    }
    let key = str::from_utf8(key.unwrap_or_default()).unwrap_or_default();
    let Some(json) = value else { return matches!(key.split_once(' '), Some(("failure" | "table" | "work", _))) };
    let has_field = |name| serde_json::from_slice(json).is_ok_and(|json: Json| json.get(name).is_some());
    let kind = key.split(' ').next().unwrap_or_default();
    matches!(
        kind,
        "checkpoint" | "table" | "work" | "held" | "excluded" | "event_topics" | "foreign_topics" | "blocked" | "sent"
    ) && has_field(kind)
}
