//! The value of a `table` record.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::column_type::ColumnTypeV1;
use super::common::TableNameV1;
use super::convert::{StoredForm, TextV1, declare_stored_struct};
use super::definition::{ColumnMaskingV1, TableDefinitionV1};
use crate::model::column_history::{ColumnHistory, ColumnHistoryEntry};
use crate::model::definition::TableDefinition;
use crate::model::field_history::FieldHistory;
use crate::model::lsn::Lsn;
use crate::model::table_record::{KeySchema, KeySchemaField, TableRecord, TopicRecord};

declare_stored_struct!(TableRecordV1 for TableRecord {
    definition: TableDefinitionV1 = definition,
    departed: bool = left_publication,
    subject: String = subject_prefix,
    topics: Vec<TopicRecordV1> = topics,
    former: Vec<(TextV1<Lsn>, Vec<(i16, String)>)> = previous_columns,
    key: Option<KeySchemaV1> = key_schema,
    fields: FieldHistoryV1 = field_history,
    #[serde(default, skip_serializing_if = "ColumnHistoryV1::is_empty")]
    former_columns: ColumnHistoryV1 = column_history,
    #[serde(skip_serializing_if = "Option::is_none")]
    restricted_until: Option<TextV1<Lsn>> = restricted_until_lsn,
});

declare_stored_struct!(TopicRecordV1 for TopicRecord {
    name: String = name,
    partitions: i32 = partition_count,
    tenant: Option<String> = tenant,
    id: Option<String> = id,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    takeover_offsets: Vec<i64> = takeover_offsets,
});

declare_stored_struct!(KeySchemaV1 for KeySchema {
    schema_id: u32 = schema_id,
    parts: Vec<KeySchemaFieldV1> = fields,
    first_table_name: Option<TableNameV1> = first_table_name,
});

declare_stored_struct!(KeySchemaFieldV1 for KeySchemaField {
    names: Vec<String> = column_names,
    ty: ColumnTypeV1 = column_type,
});

declare_stored_struct!(ColumnHistoryV1 for ColumnHistory {
    known_from: i64 = known_from_position,
    entries: Vec<ColumnHistoryEntryV1> = entries,
});

declare_stored_struct!(ColumnHistoryEntryV1 for ColumnHistoryEntry {
    number: i16 = number,
    name: String = name,
    masking: Option<ColumnMaskingV1> = masking,
    until: i64 = end_position,
});

/// By column name, the names and types of the column's fields.
#[derive(Serialize, Deserialize)]
pub struct FieldHistoryV1(BTreeMap<String, Vec<(String, ColumnTypeV1)>>);

impl StoredForm<FieldHistory> for FieldHistoryV1 {
    fn from_runtime(history: &FieldHistory) -> Self {
        Self(StoredForm::from_runtime(&history.0))
    }

    fn into_runtime(self) -> FieldHistory {
        FieldHistory(self.0.into_runtime())
    }
}

impl StoredForm<Arc<TableDefinition>> for TableDefinitionV1 {
    fn from_runtime(definition: &Arc<TableDefinition>) -> Self {
        Self::from_runtime(&**definition)
    }

    fn into_runtime(self) -> Arc<TableDefinition> {
        Arc::new(self.into_runtime())
    }
}

impl Default for ColumnHistoryV1 {
    fn default() -> Self {
        Self::from_runtime(&ColumnHistory::default())
    }
}

impl ColumnHistoryV1 {
    fn is_empty(&self) -> bool {
        self.known_from == 0 && self.entries.is_empty()
    }
}
