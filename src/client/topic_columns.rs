//! Reads the latest records of a table's topics, to infer which of its columns were sent unmasked.
//!
//! A record has column names and no column numbers, and does not say how a value was masked.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::ops::ControlFlow;
use std::sync::Arc;

use super::schema_namespace::parse_namespace;
use super::topic_sample::{RecordLayout, RecordSampler, SampledRecord, list_schema_columns};
use crate::client::pipeline::Pipeline;
use crate::error::Result;
use crate::kafka::{ReadLimit, TopicReader, run_on_thread};
use crate::message::{
    Datum, KeyEncoder, RecordDecoder, build_hashed_topic_name, build_topic_name, build_value_subject,
    render_topic_template,
};
use crate::model::definition::{ColumnDefinition, TableDefinition};
use crate::model::quote::{quote_ident, quote_literal, quote_table};
use crate::postgres::SqlConnection;
use crate::registry::SchemaRegistry;
use crate::topic_scan::DecoderCache;

/// How many offsets at the end of each partition are read. More are read if none of them has a value.
const TAIL_OFFSET_COUNT: i64 = 256;
/// How many records with digests are compared with the table's rows, which may have changed since.
const MAX_DIGEST_ROWS: usize = 8;
/// Limits each query that samples a table.
const MAX_SCANNED_ROWS: usize = 100_000;

/// What a field's type and its latest value that is not null say about its column.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum FieldMaskingKind {
    Unmasked,
    Masked,
    /// 64 hex digits: the `hmac` mask, or a hash that the application stores.
    Digest,
    /// A string field that was null in every record read.
    Unknown,
}

/// The row fields of one schema.
pub(super) struct TopicColumns {
    /// The highest `source.position` read. None if no record has this schema.
    pub position: Option<i64>,
    /// The registry subject of the table's values.
    subject: Option<String>,
    /// By column name, with the position of the value that gave the form.
    masking_kinds: HashMap<String, (FieldMaskingKind, Option<i64>)>,
    /// The key and the digests of the last rows that had any, by column name.
    digest_rows: VecDeque<HashMap<String, String>>,
}

/// Returns the columns of each table's latest record or registered schema, and the tables that have neither those nor a
/// topic.
pub(super) async fn read_topic_columns<'a>(
    pipeline: &Pipeline,
    registry: &SchemaRegistry,
    tables: &[&'a Arc<TableDefinition>],
    is_adopted: bool,
) -> Result<(Vec<(&'a TableDefinition, TopicColumns)>, Vec<&'a TableDefinition>)> {
    let cluster = pipeline.build_cluster()?;
    let partition_counts = cluster.list_topics().await?;
    let topics: Vec<_> = tables.iter().map(|table| list_topics(&pipeline.name, table, &partition_counts)).collect();
    let (mut reader, mut decoders) = (TopicReader::new(&cluster), DecoderCache::new(registry.clone()));
    let read_requests: Vec<_> = tables.iter().map(|&table| Arc::clone(table)).zip(topics.clone()).collect();
    let pipeline_name = pipeline.name.clone();
    let by_table: Vec<_> = run_on_thread(move || {
        read_requests
            .iter()
            .map(|(table, topics)| {
                read_latest_records(
                    &mut reader,
                    RecordSampler::new(&pipeline_name, table, &mut decoders),
                    table,
                    topics,
                )
            })
            .collect()
    })
    .await?;

    let (mut found, mut tables_without_topics) = (Vec::new(), Vec::new());
    for ((&table, topics), by_schema) in tables.iter().zip(topics).zip(by_table) {
        let mut candidates = Vec::new();
        for (layout, columns) in by_schema {
            let RecordLayout::SchemaId(id) = layout else {
                candidates.push(columns);
                continue;
            };
            // A template with a tenant can also match another table's topics.
            let schema_namespace = registry.find_schema(id).await?.and_then(|schema| parse_namespace(&schema));
            if table.tenant_index.is_none()
                || schema_namespace
                    == parse_namespace(&KeyEncoder::new(&pipeline.name, &table.name, &[]).build_schema())
            {
                candidates.push(columns);
            }
        }
        // A subject outlives a teardown, so without a topic it is evidence only after an adoption.
        let subject = match table.tenant_index {
            Some(_) => is_adopted.then(|| build_topic_name(&pipeline.name, &table.name)),
            None => (topics.first().map(|(topic, _)| topic.clone()))
                .or_else(|| is_adopted.then(|| format_topic_pattern(&pipeline.name, table))),
        };
        let subject = subject.map(|prefix| build_value_subject(&prefix));
        if let Some(subject) = subject.as_ref().filter(|_| {
            candidates.is_empty() && (table.is_restricted || is_adopted) && table.message_options.uses_registry()
        }) {
            candidates.extend(TopicColumns::read_latest_schema(registry, subject).await?);
        }
        match candidates.into_iter().max_by_key(|columns| columns.position) {
            Some(columns) => found.push((&**table, TopicColumns { subject, ..columns })),
            // A repair leaves the records of a renamed table under its old name.
            None if topics.is_empty() || table.tenant_index.is_some() => tables_without_topics.push(&**table),
            None => {}
        }
    }
    Ok((found, tables_without_topics))
}

/// The table's topic unless its name is taken, with `*` for a tenant.
pub(super) fn format_topic_pattern(pipeline: &str, table: &TableDefinition) -> String {
    match &table.topic {
        Some(template) => render_topic_template(template, pipeline, &table.name, "*"),
        None => build_topic_name(pipeline, &table.name),
    }
}

/// The existing topics that the table's rows would go to, with their partition counts.
fn list_topics(
    pipeline: &str,
    table: &TableDefinition,
    partition_counts: &BTreeMap<String, i32>,
) -> Vec<(String, i32)> {
    let mut names = vec![format_topic_pattern(pipeline, table)];
    names.extend(table.topic.is_none().then(|| build_hashed_topic_name(pipeline, &table.name)));
    let names = match names[0].split_once('*') {
        Some((prefix, suffix)) => {
            let with_prefix =
                partition_counts.range(prefix.to_owned()..).take_while(|(name, _)| name.starts_with(prefix));
            with_prefix.map(|(name, _)| name.clone()).filter(|name| name.ends_with(suffix)).collect()
        }
        None => names,
    };
    names
        .into_iter()
        .filter_map(|name| partition_counts.get(&name).map(|&partition_count| (name, partition_count)))
        .collect()
}

/// Records that pgsluice did not write are skipped.
fn read_latest_records(
    reader: &mut TopicReader,
    mut sampler: RecordSampler,
    table: &TableDefinition,
    topics: &[(String, i32)],
) -> Result<HashMap<RecordLayout, TopicColumns>> {
    let mut by_schema: HashMap<RecordLayout, TopicColumns> = HashMap::new();
    for (topic, partition) in topics.iter().flat_map(|(topic, count)| (0..*count).map(move |index| (topic, index))) {
        let (mut start_offset, mut window_offsets, mut has_value) =
            (reader.read_end_offset(topic, partition)?, TAIL_OFFSET_COUNT, false);
        while !has_value && start_offset > 0 {
            (start_offset, window_offsets) = ((start_offset - window_offsets).max(0), window_offsets * 16);
            reader.read_partition(topic, partition, start_offset, ReadLimit::LastStableOffset, |record| {
                has_value |= record.value.is_some();
                if let Some(SampledRecord { layout, position, columns, rows }) = sampler.sample_record(record)? {
                    by_schema
                        .entry(layout)
                        .or_insert_with(|| TopicColumns::new(columns))
                        .add_record(table, position, &rows);
                }
                Ok(ControlFlow::Continue(()))
            })?;
        }
    }
    Ok(by_schema)
}

impl TopicColumns {
    /// Each of `columns` is a name, and whether its field can be a string.
    fn new(columns: Vec<(String, bool)>) -> Self {
        let forms = columns.into_iter().map(|(name, is_string)| {
            (name, (if is_string { FieldMaskingKind::Unknown } else { FieldMaskingKind::Unmasked }, None))
        });
        Self { position: None, subject: None, masking_kinds: forms.collect(), digest_rows: VecDeque::new() }
    }

    /// `rows` are `before` and `after`.
    fn add_record(&mut self, table: &TableDefinition, position: i64, rows: &[Datum; 2]) {
        self.position = self.position.max(Some(position));
        for (name, cell) in rows.iter().flat_map(Datum::get_members) {
            // In Debezium's dialect, the old row of a delete has an empty string for a required column that it lacks.
            let is_filler = table.message_options.is_debezium() && cell.as_str() == Some("");
            if let Some(latest_form) = self.masking_kinds.get_mut(&**name)
                && *cell != Datum::Null
                && !is_filler
                && latest_form.1 <= Some(position)
            {
                *latest_form = (cell.as_str().map_or(FieldMaskingKind::Unmasked, classify_text), Some(position));
            }
        }
        let is_digest =
            |cell: &Datum| cell.as_str().is_some_and(|text| classify_text(text) == FieldMaskingKind::Digest);
        let cells = rows[1].get_members();
        if cells.iter().any(|(_, cell)| is_digest(cell)) {
            let retained_cells = cells
                .iter()
                .filter(|(name, cell)| is_digest(cell) || table.iter_key_columns().any(|key| key.name == *name));
            self.digest_rows.truncate(MAX_DIGEST_ROWS - 1);
            self.digest_rows.push_front(
                retained_cells.filter_map(|(name, cell)| Some((name.to_string(), cell.to_text()?))).collect(),
            );
        }
    }

    pub async fn resolve_digests(&mut self, sql: &SqlConnection, table: &TableDefinition) {
        for column in &table.columns {
            self.resolve_digest(sql, table, column).await;
        }
    }

    /// A field of digests counts as unmasked if the table contains one of those digests. That the column's values look
    /// like digests proves nothing: they may be secrets in hex, under the `hmac` mask.
    async fn resolve_digest(&mut self, sql: &SqlConnection, table: &TableDefinition, column: &ColumnDefinition) {
        if column.masking.is_some() || self.get_masking_kind(column) != Some(FieldMaskingKind::Digest) {
            return;
        }
        let rows = self.digest_rows.iter().filter(|row| row.contains_key(&column.name));
        let digests: Vec<_> = rows.clone().map(|row| &row[&column.name]).collect();
        let keys: Vec<_> = rows.filter_map(|row| format_key_condition(table, row)).collect();
        let query = format!(
            "SELECT EXISTS (SELECT FROM (SELECT {}::text FROM {} WHERE {} LIMIT {MAX_SCANNED_ROWS}) sample (digest)
                            WHERE digest COLLATE \"C\" = ANY($1))",
            quote_ident(&column.name),
            quote_table(&table.name),
            if keys.is_empty() { "true".into() } else { keys.join(" OR ") },
        );
        if sql.query_one(&query, &[&digests]).await.is_ok_and(|row| row.get(0)) {
            self.masking_kinds.insert(column.name.clone(), (FieldMaskingKind::Unmasked, None));
        }
    }

    pub fn get_masking_kind(&self, column: &ColumnDefinition) -> Option<FieldMaskingKind> {
        self.masking_kinds.get(&column.name).map(|(form, _)| *form)
    }

    pub fn remove_column(&mut self, column: &ColumnDefinition) {
        self.masking_kinds.remove(&column.name);
    }

    /// The column names in the latest registered schema, which can be newer than every record.
    pub async fn read_latest_field_names(&self, registry: &SchemaRegistry) -> Result<Option<HashSet<String>>> {
        let Some(subject) = &self.subject else { return Ok(None) };
        Ok(Self::read_latest_schema(registry, subject).await?.map(|latest| latest.masking_kinds.into_keys().collect()))
    }

    async fn read_latest_schema(registry: &SchemaRegistry, subject: &str) -> Result<Option<Self>> {
        let schema = registry.find_latest_schema(subject).await?;
        Ok(schema
            .and_then(|schema| RecordDecoder::new(&schema).ok())
            .map(|decoder| Self::new(list_schema_columns(&decoder))))
    }
}

/// False only if a sample of the table shows no value in `column` but null.
pub(super) async fn has_non_null_values(
    sql: &SqlConnection,
    table: &TableDefinition,
    column: &ColumnDefinition,
) -> bool {
    let query = format!(
        "SELECT EXISTS (SELECT FROM (SELECT num_nonnulls({}) FROM {} LIMIT {MAX_SCANNED_ROWS}) sample (value_count)
                        WHERE value_count > 0)",
        quote_ident(&column.name),
        quote_table(&table.name),
    );
    sql.query_one(&query, &[]).await.map_or(true, |row| row.get(0))
}

/// None if the table has no key, or `row` lacks the value of one of its columns.
fn format_key_condition(table: &TableDefinition, row: &HashMap<String, String>) -> Option<String> {
    let parts = table.key.iter().zip(table.iter_key_columns()).map(|(part, column)| {
        let text = row.get(&column.name).filter(|_| column.masking.is_none())?;
        let collate = part.collation.as_ref().map_or_else(String::new, |collation| format!("COLLATE {collation}"));
        Some(format!("{} {collate} {} {}", quote_ident(&column.name), part.equality_operator, quote_literal(text)))
    });
    Some(parts.collect::<Option<Vec<_>>>()?.join(" AND ")).filter(|condition| !condition.is_empty())
}

fn classify_text(text: &str) -> FieldMaskingKind {
    if text == "[redacted]" || text.starts_with("****") {
        FieldMaskingKind::Masked
    } else if text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) {
        FieldMaskingKind::Digest
    } else {
        FieldMaskingKind::Unmasked
    }
}
