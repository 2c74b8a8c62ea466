//! Describes a watermark, with the fields of `schemas/watermark.avsc`, and splits a large one into several records.

use std::sync::Arc;

use serde_json::{Value, json};

use super::cell_reader::decode_untyped_json;
use super::conversion::CellConversion;
use super::decoder::ConnectDecoder;
use super::event_record::{EventPartEncoder, EventRecord, build_cell_field};
use super::schema::{ConnectField, ConnectSchema, ConnectType, ValueSource};
use crate::message::avro::framing::RecordSide;
use crate::message::datum::Datum;
use crate::model::headers::Headers;
use crate::model::message_options::MessageOptions;
use crate::model::watermark::Watermark;

/// The size of one record's lists. It is well below the default limits of brokers and consumers.
const MAX_LIST_BYTES: usize = 256 << 10;
/// What an item takes besides its topic's name, in the larger encoding.
const OFFSET_OVERHEAD_BYTES: usize = r#"{"topic":"","partition":2147483647,"offset":9223372036854775807},"#.len();
const NAME_OVERHEAD_BYTES: usize = r#""","#.len();

pub struct WatermarkEncoder(Arc<EventPartEncoder>);

/// The lists of one record.
#[derive(Default)]
struct WatermarkPart {
    incomplete_topics: Vec<Value>,
    offsets: Vec<Value>,
    byte_count: usize,
}

impl WatermarkEncoder {
    pub fn new(options: &MessageOptions) -> Self {
        use ConnectType::{Boolean, Int32, Int64, String};
        let offset_fields = [("topic", String), ("partition", Int32), ("offset", Int64)]
            .map(|(name, kind)| ConnectField::new(name, kind, ValueSource::Null));
        let offset = ConnectSchema::from_fields("pgsluice.PartitionOffset", offset_fields);
        let fields = [
            ("position", Int64.into()),
            ("lsn", Int64.into()),
            ("commit_time_us", Int64.into()),
            ("write_time_us", Int64.into()),
            ("incomplete_topics", ConnectSchema::from_items(String.into())),
            ("offsets", ConnectSchema::from_items(offset)),
            ("has_all_offsets", Boolean.into()),
            ("part_index", Int32.into()),
            ("part_count", Int32.into()),
        ];
        let fields = (fields.into_iter().enumerate())
            .map(|(cell_index, (name, schema))| build_cell_field(name, schema, cell_index, CellConversion::Document));
        let schema = ConnectSchema::from_fields("pgsluice.Watermark", Vec::from_iter(fields));
        Self(EventPartEncoder::new(ConnectField::new("", schema, ValueSource::Struct), RecordSide::Value, options))
    }

    /// The Avro schema, or else the schema that a JSON record can embed.
    pub fn build_schema(&self) -> String {
        self.0.encoder.build_schema()
    }

    /// Returns at least one record. `write_micros` is in Unix microseconds.
    pub fn build_records(&self, watermark: &Watermark, write_micros: i64, max_record_bytes: usize) -> Vec<EventRecord> {
        let parts = split_watermark(watermark, MAX_LIST_BYTES.min(max_record_bytes / 2));
        let part_count = parts.len();
        let records = parts.into_iter().enumerate().map(|(part_index, part)| {
            let values: [Value; _] = [
                watermark.position.into(),
                watermark.lsn.0.cast_signed().into(),
                watermark.commit_micros.into(),
                write_micros.into(),
                part.incomplete_topics.into(),
                part.offsets.into(),
                watermark.has_all_offsets.into(),
                part_index.into(),
                part_count.into(),
            ];
            let cells = values.map(|value| Some(value.to_string().into_bytes()));
            let mut record = EventRecord::new(None, Some(Arc::clone(&self.0)), cells.into());
            record.partition = Some(0);
            record
        });
        records.collect()
    }
}

/// Decodes Avro or JSON. The schema is fixed, so it needs no registry.
pub fn decode_watermark(value: &[u8], headers: Headers) -> Option<Datum<'static>> {
    if value.starts_with(b"{") {
        return decode_untyped_json(value);
    }
    let avro_encoder = WatermarkEncoder::new(&MessageOptions::default()).0.encoder.clone();
    ConnectDecoder::for_values("", avro_encoder, Vec::new()).decode_untyped(value, headers)
}

fn split_watermark(watermark: &Watermark, max_list_bytes: usize) -> Vec<WatermarkPart> {
    let mut parts = vec![WatermarkPart::default()];
    for topic in &watermark.incomplete_topics {
        let part = reserve_bytes(&mut parts, topic.len() + NAME_OVERHEAD_BYTES, max_list_bytes);
        part.incomplete_topics.push(json!(topic));
    }
    for offset in &watermark.offsets {
        let part = reserve_bytes(&mut parts, offset.topic.len() + OFFSET_OVERHEAD_BYTES, max_list_bytes);
        part.offsets.push(json!({"topic": offset.topic, "partition": offset.partition, "offset": offset.next_offset}));
    }
    // A consumer that tests one record for an empty list must not take an incomplete watermark for a complete one.
    for part in parts.iter_mut().filter(|part| part.incomplete_topics.is_empty()) {
        part.incomplete_topics.extend(watermark.incomplete_topics.first().map(|topic| json!(topic)));
    }
    parts
}

/// Returns the last part, or a new one if `byte_count` does not fit there.
fn reserve_bytes(parts: &mut Vec<WatermarkPart>, byte_count: usize, max_list_bytes: usize) -> &mut WatermarkPart {
    if parts.last().is_none_or(|part| part.byte_count + byte_count > max_list_bytes) {
        parts.push(WatermarkPart::default());
    }
    let part = parts.last_mut().expect("a part was just added if there was none");
    part.byte_count += byte_count;
    part
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use apache_avro::Schema;

    use super::*;
    use crate::model::message_options::MessageEncoding;
    use crate::model::partition_offset::PartitionOffset;

    #[test]
    fn the_avro_schema_is_the_published_one() {
        let schemas = [
            &WatermarkEncoder::new(&MessageOptions::default()).build_schema(),
            include_str!("../../../schemas/watermark.avsc"),
        ];
        let [actual, expected] = schemas.map(|text| Schema::parse_str(text).unwrap().canonical_form());
        assert_eq!(actual, expected);
    }

    #[test]
    fn ten_thousand_topics_are_split_into_records_within_the_limit() {
        const MAX_RECORD_BYTES: usize = 1_000_000;
        let topics = Vec::from_iter((0..10_000).map(|index| Arc::<str>::from(format!("{index:0249}"))));
        let to_offset =
            |topic: &Arc<str>| PartitionOffset { topic: topic.clone(), partition: 1, next_offset: i64::MAX };
        let offsets = Vec::from_iter(topics.iter().map(to_offset));
        let watermark = Watermark { incomplete_topics: topics, offsets, ..Watermark::default() };
        let options = MessageOptions { encoding: MessageEncoding::Json, schemas: false, ..Default::default() };

        let records = WatermarkEncoder::new(&options).build_records(&watermark, 0, MAX_RECORD_BYTES);
        let (mut incomplete_topics, mut offset_count) = (BTreeSet::new(), 0);
        for (part_index, record) in records.iter().enumerate() {
            let mut bytes = Vec::new();
            assert_eq!(record.append_to_buffer(0, 0, &mut bytes).key, None);
            assert!(bytes.len() < MAX_RECORD_BYTES / 2);
            let part: Value = serde_json::from_slice(&bytes).unwrap();
            assert_eq!((&part["part_index"], &part["part_count"]), (&part_index.into(), &records.len().into()));
            let names = part["incomplete_topics"].as_array().unwrap();
            assert!(!names.is_empty());
            incomplete_topics.extend(names.iter().map(Value::to_string));
            offset_count += part["offsets"].as_array().unwrap().len();
        }
        assert_eq!((incomplete_topics.len(), offset_count), (10_000, 10_000));
    }
}
