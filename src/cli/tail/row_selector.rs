//! Selects the records that `--key` names, and the partitions that can have them.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::format::get_event_row;
use crate::error::{Error, ErrorCode, Result};
use crate::kafka::ConsumedRecord;
use crate::message::{
    ColumnPartitioner, Datum, EncodedColumn, MaskSecrets, build_tenant_label, normalize_value, select_partition,
};
use crate::model::column_type::ColumnType;
use crate::model::definition::{ColumnDefinition, TableDefinition};
use crate::model::quote::quote_list;
use crate::model::row::Cell;
use crate::model::table_progress::TableProgress;
use crate::model::table_record::{TableRecord, TopicRecord};

/// A key's hash has at least this many hex digits.
const MIN_HASH_DIGITS: usize = 32;

/// A column's name and its value.
pub type KeyArgument = (String, String);

pub fn parse_key_argument(text: &str) -> Result<KeyArgument, &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as COLUMN=VALUE, as in id=7")?;
    Ok((name.into(), value.into()))
}

/// Every text is as the records have it: normalized, and then masked.
#[derive(Default)]
pub struct RowSelector {
    /// The encoded key, if the arguments have all its columns.
    key_bytes: Option<Vec<u8>>,
    /// Otherwise, for each key column that they have, all its names with its text.
    key_texts: Vec<(Vec<String>, String)>,
    /// The name and the text of each column outside the key.
    row_texts: Vec<(String, String)>,
    tenant_label: Option<String>,
    /// The text of each column of `partition_by`, if the arguments have them all.
    partition_texts: Option<Vec<String>>,
    /// A purge is moving the records to other partitions.
    has_misplaced_records: bool,
    /// The topic, the partition and the key of each row that has `row_texts`. Its delete may have only the key.
    matching_rows: HashSet<(String, i32, Vec<u8>)>,
}

impl RowSelector {
    pub fn new(
        arguments: &[KeyArgument],
        (record, progress): (&TableRecord, Option<&TableProgress>),
        pipeline_name: &str,
        secrets: &MaskSecrets,
    ) -> Result<Self> {
        let definition = &*record.definition;
        let has_misplaced_records =
            progress.is_some_and(|progress| progress.needs_purge || progress.has_misplaced_records);
        let mut selector = Self { has_misplaced_records, ..Self::default() };
        // Both are by column number.
        let (mut key_texts, mut partition_texts) = (BTreeMap::new(), BTreeMap::new());
        for (index, (name, value)) in arguments.iter().enumerate() {
            if arguments[..index].iter().any(|(earlier_name, _)| earlier_name == name) {
                let mend = "give each column once; a record must match every --key";
                return Err(Error::new(ErrorCode::ArgumentInvalid, format!("--key has {name:?} twice"), mend));
            }
            let column = find_column(definition, name)?;
            let is_same_column = |other: &ColumnDefinition| other.number == column.number;
            let is_in_key = definition.iter_record_key_columns().any(is_same_column);
            if is_in_key {
                let is_exempt = definition.pattern_binding.is_exempt_in_key(column.number);
                let text = if is_exempt { normalize_text(column, value)? } else { mask_text(column, value, secrets)? };
                selector.key_texts.push((list_key_names(record, column), text.clone()));
                key_texts.insert(column.number, text);
            }
            if definition.tenant_index.is_some_and(|index| is_same_column(&definition.columns[index])) {
                selector.tenant_label = Some(build_tenant_label(Some(&normalize_text(column, value)?)));
            }
            if definition.iter_partition_columns().any(is_same_column) {
                let text = mask_text(column, value, secrets)?;
                selector.row_texts.extend((!is_in_key).then(|| (name.clone(), text.clone())));
                // The server's text of these types depends on its locale or its version.
                if !matches!(column.column_type, ColumnType::Money(_) | ColumnType::Float | ColumnType::Double) {
                    partition_texts.insert(column.number, text);
                }
            }
        }
        selector.partition_texts =
            definition.iter_partition_columns().map(|column| partition_texts.remove(&column.number)).collect();
        selector.key_bytes = encode_key(record, pipeline_name, &key_texts);
        if selector.key_bytes.is_some() {
            selector.key_texts.clear();
        }
        Ok(selector)
    }

    /// The partitions of `topic` that can have a selected record.
    pub fn list_partitions(&self, definition: &TableDefinition, topic: &TopicRecord) -> Vec<i32> {
        if self.tenant_label.as_ref().is_some_and(|label| Some(label) != topic.tenant.as_ref()) {
            return Vec::new();
        }
        let partition = match definition.delivery.has_partition_columns() {
            _ if self.has_misplaced_records => None,
            true => self.partition_texts.as_ref().and_then(|texts| hash_texts(texts, topic.partition_count)),
            false => self.key_bytes.as_ref().map(|key| select_partition(key, topic.partition_count)),
        };
        match partition {
            None => (0..topic.partition_count).collect(),
            Some(partition @ 1..) if definition.delivery.has_truncate_events => vec![0, partition],
            Some(partition) => vec![partition],
        }
    }

    /// Whether `record` can be skipped without decoding it.
    pub fn has_other_key(&self, record: ConsumedRecord<'_>) -> bool {
        self.key_bytes.as_deref().zip(record.key).is_some_and(|(expected, key)| expected != key)
    }

    /// `key` and `value` are those of `record`, whose key is not another. A `t` event concerns every row.
    pub fn is_selected(&mut self, record: ConsumedRecord<'_>, key: &Datum, value: &Datum) -> bool {
        let Some(key_bytes) = record.key else {
            let selects_whole_topic =
                self.key_bytes.is_none() && self.key_texts.is_empty() && self.row_texts.is_empty();
            return selects_whole_topic || get_event_row(value).0 == "t";
        };
        let has_key_text = |(names, text): &(Vec<String>, String)| has_text(key.get_members(), names, text);
        let has_key = self.key_texts.iter().all(has_key_text);
        if !has_key || self.row_texts.is_empty() {
            return has_key;
        }
        let ((op, row), row_id) =
            (get_event_row(value), (record.topic.to_owned(), record.partition, key_bytes.to_vec()));
        let was_matching = self.matching_rows.remove(&row_id);
        let is_matching = self.row_texts.iter().all(|(name, text)| has_text(row, std::slice::from_ref(name), text));
        // A tombstone follows a delete.
        if is_matching || (was_matching && op == "d") {
            self.matching_rows.insert(row_id);
        }
        is_matching || was_matching
    }
}

fn has_text(members: &[(Cow<str>, Datum)], names: &[String], text: &str) -> bool {
    let mut named = members.iter().filter(|(member_name, _)| names.iter().any(|name| name == member_name));
    named.any(|(_, datum)| datum.to_text().is_some_and(|member_text| member_text == text))
}

fn hash_texts(texts: &[String], partition_count: i32) -> Option<i32> {
    let columns = (0..texts.len()).map(|cell_index| EncodedColumn::new(cell_index, "", ColumnType::Text));
    let row = Vec::from_iter(texts.iter().map(|text| Cell::Text(text.as_bytes())));
    Some(ColumnPartitioner::new(columns.collect())?.select_row_partition(&row, partition_count, &mut Vec::new()))
}

fn find_column<'a>(definition: &'a TableDefinition, name: &str) -> Result<&'a ColumnDefinition> {
    let iter_columns = || definition.iter_record_key_columns().chain(definition.iter_routing_columns());
    iter_columns().find(|column| column.name == name).ok_or_else(|| {
        let names = BTreeSet::from_iter(iter_columns().map(|column| &column.name));
        let cause = format!("{name:?} is not in the key, `partition_by` or `topic` of {}", definition.name);
        let mend = match quote_list(names) {
            names if names.is_empty() => "omit --key, because the table has no key".into(),
            names => format!("give --key one of {names}"),
        };
        Error::new(ErrorCode::ArgumentInvalid, cause, mend)
    })
}

/// A key's field keeps its column's first name.
fn list_key_names(record: &TableRecord, column: &ColumnDefinition) -> Vec<String> {
    let mut fields =
        record.key_schema.iter().flat_map(|schema| &schema.fields).zip(record.definition.iter_key_columns());
    let field = fields.find(|(_, key_column)| key_column.number == column.number);
    field.map_or_else(|| vec![column.name.clone()], |(field, _)| field.column_names.clone())
}

fn normalize_text(column: &ColumnDefinition, value: &str) -> Result<String> {
    let column_type = match ColumnType::from_scalar_oid(column.base_type_oid, -1, 0) {
        _ if !column.is_encoded_as_text => column.column_type.clone(),
        ColumnType::Money(_) => ColumnType::Text,
        base_type => base_type,
    };
    normalize_value(&column_type, value).map_err(|expected| {
        let cause = format!("the value of --key {:?} does not have the column's type", column.name);
        Error::new(ErrorCode::ArgumentInvalid, cause, format!("give {expected}"))
    })
}

/// `value` may be masked already, as `tail` prints it.
fn mask_text(column: &ColumnDefinition, value: &str, secrets: &MaskSecrets) -> Result<String> {
    let Some(masking) = &column.masking else { return normalize_text(column, value) };
    let mask = secrets.build_transform(masking);
    if !secrets.has_secret(masking) {
        if value.len() >= MIN_HASH_DIGITS && value.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(value.to_ascii_lowercase());
        }
        let cause = format!("{:?} is masked by {}, and `tail` lacks the pipeline's secret", column.name, masking.mask);
        let mend = "give --key the masked value, or give `tail` the pipeline's config and PGSLUICE_HMAC_KEY";
        return Err(Error::new(ErrorCode::HmacKeyMismatch, cause, mend));
    }
    if mask.matches_output_format(value) && mask.transform_text(value).len() == value.len() {
        return Ok(value.into());
    }
    Ok(mask.transform_text(&normalize_text(column, value)?))
}

/// None unless `texts` has every key column, by its number, and the key's bytes never change.
fn encode_key(record: &TableRecord, pipeline_name: &str, texts: &BTreeMap<i16, String>) -> Option<Vec<u8>> {
    let definition = &record.definition;
    if !definition.delivery.message_key.is_empty() || texts.len() < definition.key.len() {
        return None;
    }
    let get_cell =
        |column: &ColumnDefinition| texts.get(&column.number).map_or(Cell::Null, |text| Cell::Text(text.as_bytes()));
    let row = Vec::from_iter(definition.columns.iter().map(get_cell));
    let (encoder, schema_id) =
        record.build_key_encoder(pipeline_name, &definition.build_projection(None).remove_masks())?;
    let mut key = Vec::new();
    encoder.encode_key(schema_id, &row, &mut key).ok().map(|()| key)
}
