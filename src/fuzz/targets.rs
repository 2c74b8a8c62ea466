//! One fuzz target for each parser of external input, with its seed corpus.

use apache_avro::Schema;
use apache_avro::reader::datum::GenericDatumReader;

use super::{fuzz_target, fuzz_target_with_allowance};
use crate::error::Result;
use crate::message::{ChangeEvent, EncodedColumn, EventSource, KeyEncoder, Op, RecordDecoder, ValueEncoder};
use crate::model::column_type::ColumnType;
use crate::model::control_request::ControlRequest;
use crate::model::field_history::FieldHistory;
use crate::model::message_options::MessageOptions;
use crate::model::pipeline_state::{PipelineState, StateRecord};
use crate::model::row::{Cell, TableName};
use crate::model::table_state::TableState;
use crate::postgres::codec::pgoutput::PgoutputMessage;
use crate::postgres::codec::{copy_text, pgoutput};
use crate::postgres::{Frame, take_frame};
use crate::state::v1::{parse_record_value, parse_request, serialize_record};

#[test]
fn fuzz_replication_stream() {
    let build_frame = |tag: u8, body: &[u8]| [&[tag], &(body.len() as u32 + 4).to_be_bytes()[..], body].concat();
    let messages: [&[u8]; 9] = [
        b"M\x01\0\0\0\0\0\0\0\x01paid\0\0\0\0\x02{}",
        b"B\0\0\0\0\0\0\0\x01\x7f\xff\xff\xff\xff\xff\xff\xff\0\0\0\x09",
        b"O\0\0\0\0\0\0\0\x01east\0",
        b"R\0\0\0\x07public\0t\0d\0\x01\x01id\0\0\0\0\x17\xff\xff\xff\xff",
        b"I\0\0\0\x07N\0\x01t\0\0\0\x011",
        b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x03newu",
        b"D\0\0\0\x07O\0\x01t\0\0\0\x011",
        b"T\0\0\0\x02\0\0\0\0\x07\0\0\0\x08",
        b"C\0\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x02",
    ];
    let mut corpus = Vec::from(messages.map(<[u8]>::to_vec));
    corpus.extend(messages.map(|message| build_frame(b'd', &[b"w", &[0; 24][..], message].concat())));
    corpus
        .push([build_frame(b'N', b"C55000\0RLoadPublications\0Mskipped\0\0"), build_frame(b'd', &[b'k'; 18])].concat());

    let parse_payload = |payload: &[u8]| match pgoutput::parse_message(payload)? {
        PgoutputMessage::Change(change) => change.parse_tuples(&mut Vec::new(), &mut Vec::new()).map(drop),
        _ => Ok(()),
    };
    let parse_frames = |mut bytes: &[u8]| -> Result<()> {
        while let Some(frame) = take_frame(&mut bytes)? {
            if let Frame::Data { payload, .. } = frame {
                parse_payload(payload)?;
            }
        }
        Ok(())
    };
    // Most mutations corrupt a frame's length, so each input is also parsed as an unframed message.
    fuzz_target(corpus, |input| parse_frames(input).is_ok() | parse_payload(input).is_ok());
}

#[test]
fn fuzz_copy_text() {
    fuzz_target(vec![b"1\t\\N\t\t\\\\N\na\\tb\\nc\\\\\t\\r\\b\\v\\fz\n".to_vec()], |input| {
        let mut buffer = input.to_vec();
        let (mut rest, mut cells) = (&mut buffer[..], Vec::new());
        for line in input.split_inclusive(|&byte| byte == b'\n') {
            let Ok(has_row) = copy_text::split_row(&mut rest, &mut cells) else { return false };
            assert!(has_row && cells.len() == line.split(|&byte| byte == b'\t').count());
        }
        assert!(rest.is_empty());
        true
    });
}

/// For each type, the encoders of a table with one such column, and a valid text.
fn build_encoders() -> Vec<(ValueEncoder, KeyEncoder, String)> {
    let scalars = [
        (ColumnType::Bool, "t"),
        (ColumnType::Int, "-2147483648"),
        (ColumnType::Long, "9223372036854775807"),
        (ColumnType::Float, "-Infinity"),
        (ColumnType::Double, "1.25e-300"),
        (ColumnType::Bytes, r"\x00ff"),
        (ColumnType::Decimal(9, 0), "-999999999"),
        (ColumnType::Decimal(38, 4), "9999999999999999999999999999999999.0001"),
        (ColumnType::Decimal(70, 20), "-1234567890123456789012345678901234567890.12345678901234567890"),
        (ColumnType::Money(2), "-92233720368547758.08"),
        (ColumnType::Date, "4713-02-28 BC"),
        (ColumnType::Time, "23:59:59.999999"),
        (ColumnType::Timestamp, "294246-12-31 23:59:59.5"),
        (ColumnType::Timestamptz, "2024-02-29 04:05:06+00"),
        (ColumnType::Uuid, "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
        (ColumnType::Text, r#"é "a" \"#),
    ];
    let add_array_type = |(ty, text): (ColumnType, &str)| {
        [(ColumnType::from_element(ty.clone()), format!("{{{text:?},NULL}}")), (ty, text.into())]
    };
    let build_type_encoders = |(ty, text)| {
        let (table, columns) = (TableName::new("public", "t"), [EncodedColumn::new(0, "c", ty)]);
        let encoder =
            ValueEncoder::new("shop", &table, "db", &columns, &MessageOptions::default(), &mut FieldHistory::default());
        (encoder, KeyEncoder::new("shop", &table, &columns), text)
    };
    scalars.into_iter().flat_map(add_array_type).map(build_type_encoders).collect()
}

/// Returns the value, and whether the cell was unfit.
fn encode_insert(encoder: &ValueEncoder, text: &[u8]) -> (Vec<u8>, bool) {
    let (source, row, mut framed) = (&EventSource::default(), [Cell::Text(text)], Vec::new());
    let event = ChangeEvent { after: Some(&row), ..ChangeEvent::new(Op::Create, source, 1, 7) };
    let has_unfit = encoder.encode_value(1, &event, &mut framed).unwrap();
    (framed, has_unfit)
}

/// An input's first byte selects the type. For any text, an Avro library must be able to read the record.
#[test]
fn fuzz_cell_encoding() {
    let encoders = build_encoders();
    let schemas: Vec<_> =
        encoders.iter().map(|(encoder, ..)| Schema::parse_str(&encoder.build_schema()).unwrap()).collect();
    let readers: Vec<_> = schemas.iter().map(|schema| GenericDatumReader::builder(schema).build().unwrap()).collect();
    let corpus = encoders.iter().zip(0..).map(|((.., text), type_index)| [&[type_index], text.as_bytes()].concat());
    fuzz_target(corpus.collect(), |input| {
        let Some((&type_index, text)) = input.split_first() else { return false };
        let type_index = usize::from(type_index) % encoders.len();
        let (encoder, key, _) = &encoders[type_index];
        let (framed, has_unfit) = encode_insert(encoder, text);
        let mut body = &framed[5..];
        assert!(
            str::from_utf8(text).is_err() || (readers[type_index].read_value(&mut body).is_ok() && body.is_empty())
        );
        key.encode_key(1, &[Cell::Text(text)], &mut Vec::new()).is_ok() && !has_unfit
    });
}

/// The decoder of `tail`, `verify` and the sweep. An input's first byte selects the schema.
#[test]
fn fuzz_record_decoding() {
    let encoders = build_encoders();
    let decoders: Vec<_> =
        encoders.iter().map(|(encoder, ..)| RecordDecoder::new(&encoder.build_schema()).unwrap()).collect();
    let corpus = encoders.iter().zip(0..).flat_map(|((encoder, _, text), type_index)| {
        [text, "unfit"].map(|text| [vec![type_index], encode_insert(encoder, text.as_bytes()).0].concat())
    });
    fuzz_target(corpus.collect(), |input| {
        let Some((&type_index, framed)) = input.split_first() else { return false };
        let decoder = &decoders[usize::from(type_index) % decoders.len()];
        let cell_text = decoder.decode_datum(framed).map(|value| value["after"]["c"].to_text());
        cell_text.is_ok() & decoder.decode_position(framed).is_ok() & decoder.decode_summary(framed).is_ok()
    });
}

/// A record that is accepted must also be safe to use.
#[test]
fn fuzz_state_records() {
    let records = include_str!("../../tests/fixtures/format-1/state.jsonl").lines();
    let requests = include_str!("../../tests/fixtures/format-1/control.jsonl").lines();
    let mut full_state = PipelineState::default();
    records.clone().for_each(|json| full_state.apply_record(parse_record_value(json.as_bytes()).unwrap()));
    fuzz_target(records.chain(requests).map(Vec::from).collect(), |input| {
        let Ok(record) = parse_record_value(input) else {
            return !matches!(parse_request(input), ControlRequest::Unknown { .. });
        };
        match &record {
            StateRecord::Table(table) => {
                _ = (table.get_topic_label(), table.definition.build_projection(None).list_key_columns())
            }
            StateRecord::TableProgress(_, progress) => {
                _ = TableState::from_progress(&full_state.list_definitions()[0], progress)
            }
            _ => {}
        }
        serialize_record(&record).iter().all(|(key, _)| !key.is_empty())
    });
}

#[test]
fn fuzz_connector_file() {
    use crate::import::tests::{BASE_PROPERTIES, VERSION, import_text};
    let properties = [
        "table.include.list=a.b,${env:TABLES}\nmessage.key.columns=a.b:c,d;e.f:g\ndatabase.port=${PORT:-5432}",
        "column.mask.hash.v2.MD5.with.salt.x=a.b.c\ncolumn.truncate.to.3.chars=a\\,b\ndatabase.password=${file:/a:b}",
        "transforms=a\ntransforms.a.type=io.debezium.ExtractNewRecordState\ntransforms.a.add.fields=op,source.lsn:b",
        "transforms=a\ntransforms.a.type=io.debezium.EventRouter\ntransforms.a.table.fields.additional.placement=a:header",
    ];
    let mut corpus = Vec::from(properties.map(|text| format!("{BASE_PROPERTIES}{text}").into_bytes()));
    corpus.push(br#"{"name": "a", "config": {"connector.class": "Postgres", "database.port": 1}}"#.to_vec());
    corpus.push(b"kind: KafkaConnector\nspec:\n  class: Postgres\n  config:\n    topic.prefix: 'a'\n".to_vec());
    // Compiling a pattern takes memory that does not depend on the input's length.
    fuzz_target_with_allowance(corpus, 32 << 20, |input| {
        import_text(&String::from_utf8_lossy(input), "", VERSION).is_ok()
    });
}
