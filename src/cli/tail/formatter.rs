//! Decodes a record, and returns its line unless `--key`, `--since` or `--until` excludes it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::format::{RecordReport, format_event, format_outbox_message, format_watermark, get_watermark_millis};
use super::row_selector::RowSelector;
use super::time_range::CommitTimeRange;
use crate::cli::output;
use crate::error::{Error, ErrorCode, Result, log_error};
use crate::kafka::ConsumedRecord;
use crate::message::{Datum, RecordBytes, RecordDecoder, TableDecoders, decode_watermark};
use crate::model::table_record::TableRecord;
use crate::topic_scan::DecoderCache;

/// What a topic's records are.
#[derive(Clone)]
pub enum TopicContent {
    Table(Arc<TableRecord>),
    Outbox,
    Watermarks,
}

/// Built for a topic's first record.
pub struct OpenTopic {
    /// The table's qualified name.
    label: String,
    decoders: TableDecoders,
    /// Those whose last value was in the time range. A tombstone has no time of its own.
    partitions_in_range: BTreeSet<i32>,
    has_logged_missing_time: bool,
}

pub struct RecordFormatter {
    pub pipeline_name: String,
    pub is_json: bool,
    pub selector: Option<RowSelector>,
    pub time_range: Option<CommitTimeRange>,
    pub decoders: DecoderCache,
    pub open_topics: HashMap<String, OpenTopic>,
    pub has_selected_records: bool,
}

impl OpenTopic {
    fn new(content: &TopicContent, pipeline_name: &str) -> Self {
        let (label, decoders) = match content {
            TopicContent::Table(record) => (record.definition.name.to_string(), record.build_decoders(pipeline_name)),
            TopicContent::Watermarks => Default::default(),
            TopicContent::Outbox => {
                let value = Some(RecordDecoder::for_json_outbox(pipeline_name).into());
                (String::new(), TableDecoders { value, ..TableDecoders::default() })
            }
        };
        Self { label, decoders, partitions_in_range: BTreeSet::new(), has_logged_missing_time: false }
    }

    /// `commit_ms` is that of the record's value.
    fn is_in_range(&mut self, range: &CommitTimeRange, record: ConsumedRecord<'_>, commit_ms: Option<i64>) -> bool {
        if record.value.is_none() {
            return self.partitions_in_range.contains(&record.partition);
        }
        if commit_ms.is_none() && !std::mem::replace(&mut self.has_logged_missing_time, true) {
            let (topic, mend) = (record.topic, r#"add "source.ts_ms" to the table's `add_fields`"#);
            tracing::warn!(event = "commit_time_missing", topic, mend, "skipping records that have no commit time");
        }
        self.partitions_in_range.remove(&record.partition);
        commit_ms.is_some_and(|commit_ms| range.has_time(commit_ms))
            && self.partitions_in_range.insert(record.partition)
    }
}

impl RecordFormatter {
    /// `content` is that of the record's topic.
    pub fn format_record(&mut self, content: &TopicContent, record: ConsumedRecord<'_>) -> Result<Option<String>> {
        let ConsumedRecord { topic, partition, offset, .. } = record;
        if self.selector.as_ref().is_some_and(|selector| selector.has_other_key(record)) {
            return Ok(None);
        }
        if !self.open_topics.contains_key(topic) {
            self.open_topics.insert(topic.into(), OpenTopic::new(content, &self.pipeline_name));
        }
        let open_topic = self.open_topics.get_mut(topic).expect("it was just inserted");
        // The state does not record the outbox's encoding.
        let is_avro =
            !matches!(content, TopicContent::Table(_)) && record.value.is_some_and(|value| !value.starts_with(b"{"));
        self.decoders.select_table(if is_avro { TableDecoders::default() } else { open_topic.decoders.clone() });
        let value_bytes = record.value.map(|value| RecordBytes::from((value, record.headers)));
        let key_decoder =
            record.key.map(|key| self.decoders.get_key_decoder(key).map(Result::<&_>::cloned)).transpose()?;
        let value_decoder =
            value_bytes.map(|value| self.decoders.get_decoder(value).map(Result::<&_>::cloned)).transpose()?;
        let value = match content {
            TopicContent::Watermarks => decode_watermark(record.value.unwrap_or_default(), record.headers)
                .ok_or_else(|| Error::without_mend(ErrorCode::ForeignRecord, "the value is not a watermark")),
            _ => decode_datum(&value_decoder, value_bytes),
        };
        let (key, value) = match (decode_datum(&key_decoder, record.key.map(Into::into)), value) {
            (Ok(key), Ok(value)) => (key, value),
            (Err(error), _) | (_, Err(error)) => {
                log_error!(
                    warn,
                    error,
                    event = "record_undecodable",
                    topic,
                    partition,
                    offset,
                    "cannot decode a record"
                );
                return Ok(None);
            }
        };
        if self.selector.as_mut().is_some_and(|selector| !selector.is_selected(record, &key, &value)) {
            return Ok(None);
        }
        if let Some(range) = &self.time_range {
            let watermark_ms = matches!(content, TopicContent::Watermarks).then(|| get_watermark_millis(&value));
            let commit_ms = watermark_ms.or(value["source"]["ts_ms"].as_long()).or_else(|| {
                let summary = value_decoder.as_ref()?.as_ref().ok()?.decode_summary(value_bytes?).ok()?;
                Some(summary.commit_ms).filter(|&commit_ms| commit_ms != i64::MAX)
            });
            if !open_topic.is_in_range(range, record, commit_ms) {
                return Ok(None);
            }
        }
        self.has_selected_records = true;
        Ok(match content {
            _ if self.is_json => Some(output::format_json_line(&RecordReport { topic, partition, offset, key, value })),
            // A tombstone repeats the delete event before it.
            _ if value == Datum::Null => None,
            TopicContent::Table(_) => Some(format_event(&open_topic.label, &key, &value)),
            TopicContent::Outbox => Some(format_outbox_message(&value)),
            TopicContent::Watermarks => Some(format_watermark(&value)),
        })
    }
}

fn decode_datum<'a>(
    decoder: &'a Option<Result<Arc<RecordDecoder>>>,
    bytes: Option<RecordBytes<'a>>,
) -> Result<Datum<'a>> {
    let Some((decoder, bytes)) = decoder.as_ref().zip(bytes) else { return Ok(Datum::Null) };
    decoder.as_ref().map_err(Error::clone)?.decode_datum(bytes)
}
