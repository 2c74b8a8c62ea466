//! Seeded rows of every type: they round-trip, and no mutation of them causes a panic.

use fastrand::Rng;

use super::*;

pub fn list_column_types() -> Vec<ColumnType> {
    let scalars = [
        ColumnType::Bool,
        ColumnType::Int,
        ColumnType::Long,
        ColumnType::Float,
        ColumnType::Double,
        ColumnType::Bytes,
        ColumnType::Decimal(9, 0),
        ColumnType::Decimal(38, 4),
        ColumnType::Decimal(70, 20),
        ColumnType::Money(2),
        ColumnType::Date,
        ColumnType::Time,
        ColumnType::Timestamp,
        ColumnType::Timestamptz,
        ColumnType::Uuid,
        ColumnType::Text,
    ];
    [scalars.clone(), scalars.map(ColumnType::from_element)].concat()
}

/// A value as PostgreSQL prints it.
fn generate_text(ty: &ColumnType, rng: &mut Rng) -> String {
    let time = format!("{:02}:{:02}:{:02}", rng.u8(..24), rng.u8(..60), rng.u8(..60));
    let time = time + ["", ".5", ".001", ".123456"][rng.usize(..4)];
    let (year, era) = if rng.bool() { (rng.u32(1..200_000), "") } else { (rng.u32(1..4713), " BC") };
    let date = format!("{year:04}-{:02}-{:02}", rng.u8(1..=12), rng.u8(1..=28));
    match ty {
        ColumnType::Bool => ["t", "f"][rng.usize(..2)].to_owned(),
        ColumnType::Int => (rng.i32(..) >> rng.u8(..32)).to_string(),
        ColumnType::Long => (rng.i64(..) >> rng.u8(..64)).to_string(),
        ColumnType::Float => (f32::from(rng.i16(..)) / 4.0).to_string(),
        ColumnType::Double => format!("{}.25e-{}", rng.u8(1..10), rng.u16(10..300)),
        ColumnType::Bytes => format!("\\x{}", hex::encode(&rng.u128(..).to_le_bytes()[..rng.usize(..16)])),
        ColumnType::Decimal(precision, scale) => {
            let sign = ["", "-"][rng.usize(..2)];
            let whole: String = (0..rng.u16(..precision - scale)).map(|_| rng.digit(10)).collect();
            let fraction: String = (0..*scale).map(|_| rng.digit(10)).collect();
            format!("{sign}{}{whole}.{fraction}", rng.u8(1..10)).trim_end_matches('.').to_owned()
        }
        ColumnType::Money(scale) => generate_text(&ColumnType::Decimal(18, u16::from(*scale)), rng),
        ColumnType::Date => format!("{date}{era}"),
        ColumnType::Time => time,
        ColumnType::Timestamp => format!("{date} {time}{era}"),
        ColumnType::Timestamptz => format!("{date} {time}+00{era}"),
        ColumnType::Uuid => apache_avro::Uuid::from_u128(rng.u128(..)).to_string(),
        ColumnType::Text | ColumnType::Box => {
            let pieces = ["a", "NULL", "é", "🙂", "\"", "\\", ",", "{", "}", " ", "\n"];
            (0..rng.usize(..6)).map(|_| pieces[rng.usize(..pieces.len())]).collect()
        }
        ColumnType::TimeMillis | ColumnType::TimestampMillis | ColumnType::TimestamptzMillis => {
            unreachable!("no column has it")
        }
        ColumnType::Array(element) => {
            text::array::format_array((0..rng.usize(..4)).map(|_| generate_nullable_text(element, rng)))
        }
    }
}

pub fn generate_nullable_text(ty: &ColumnType, rng: &mut Rng) -> Option<String> {
    (rng.u8(..8) > 0).then(|| generate_text(ty, rng))
}

pub fn build_columns_of_every_type() -> Vec<EncodedColumn> {
    list_column_types()
        .into_iter()
        .enumerate()
        .map(|(cell_index, ty)| EncodedColumn::new(cell_index, format!("c {cell_index}"), ty))
        .collect()
}

pub fn generate_row(columns: &[EncodedColumn], rng: &mut Rng) -> TextRow {
    columns.iter().map(|column| (column.name.clone(), generate_nullable_text(&column.column_type, rng))).collect()
}

pub fn to_cells(row: &TextRow) -> Vec<Cell<'_>> {
    row.iter().map(|(_, text)| text.as_deref().map_or(Cell::Null, to_cell)).collect()
}

fn mutate_bytes(bytes: &mut Vec<u8>, alphabet: &[u8], rng: &mut Rng) {
    let start = rng.usize(..=bytes.len());
    let end = (start + rng.usize(..3)).min(bytes.len());
    let count = rng.usize(..3);
    bytes.splice(start..end, (0..count).map(|_| alphabet[rng.usize(..alphabet.len())]));
}

#[test]
fn rows_round_trip() {
    let columns = build_columns_of_every_type();
    let encoder = build_encoder_with_options(&columns, MessageOptions::default());
    let (decoder, source) = (build_decoder(&encoder), EventSource::default());
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let (before, after, position) =
            (generate_row(&columns, &mut rng), generate_row(&columns, &mut rng), rng.i64(..));
        let (old, new) = (to_cells(&before), to_cells(&after));
        let (framed, unfit) =
            encode_event(&encoder, &ChangeEvent { before: Some(&old), position, ..build_insert(&new, &source) });
        let decoded = ["before", "after"].map(|side| decode_row(&encoder, &framed, side));
        assert_eq!((decoded, unfit), ([before.clone(), after.clone()], false));
        assert_eq!(decoder.decode_position(&framed), Ok(position), "seed {seed}");
        assert_eq!(
            decode_digest(&decoder, &framed),
            decode_digest(&decoder, &encode_row(&encoder, &new).0),
            "seed {seed}"
        );
        assert_ne!(
            decode_digest(&decoder, &framed),
            decode_digest(&decoder, &encode_row(&encoder, &old).0),
            "seed {seed}"
        );
    }
}

#[test]
fn keys_round_trip() {
    let columns = build_columns_of_every_type();
    let encoder = KeyEncoder::new("shop", &build_table_name(), &columns);
    let decoder = RecordDecoder::new(&encoder.build_schema()).unwrap();
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let row = columns
            .iter()
            .map(|column| (column.name.clone(), Some(generate_text(&column.column_type, &mut rng))))
            .collect();
        let mut framed = Vec::new();
        encoder.encode_key(SCHEMA_ID, &to_cells(&row), &mut framed).unwrap();
        assert_eq!(decoder.decode_key(&framed), Ok(row), "seed {seed}");
    }
}

#[test]
fn mutated_text_encodes_to_a_valid_record() {
    let columns = build_columns_of_every_type();
    let encoder = build_encoder_with_options(&columns, MessageOptions::default());
    let decoder = build_decoder(&encoder);
    for seed in 0..500 {
        let mut rng = Rng::with_seed(seed);
        let mut row = generate_row(&columns, &mut rng);
        for text in row.iter_mut().filter_map(|(_, text)| text.as_mut()) {
            let mut bytes = text.clone().into_bytes();
            mutate_bytes(&mut bytes, b"0199-+.:{},\"\\ eBCx", &mut rng);
            *text = String::from_utf8_lossy(&bytes).into_owned();
        }
        let (framed, _) = encode_row(&encoder, &to_cells(&row));
        let decoded = decode_row(&encoder, &framed, "after");
        assert_eq!(
            decode_digest(&decoder, &encode_row(&encoder, &to_cells(&decoded)).0),
            decode_digest(&decoder, &framed),
            "seed {seed}"
        );
    }
}

#[test]
fn mutated_records_decode_or_fail_without_a_panic() {
    let columns = build_columns_of_every_type();
    let encoder = build_encoder_with_options(&columns, MessageOptions::default());
    let decoder = build_decoder(&encoder);
    let any_byte: Vec<u8> = (0..=255).collect();
    let mut rejected_count = 0;
    for seed in 0..2000 {
        let mut rng = Rng::with_seed(seed);
        let (mut framed, _) = encode_row(&encoder, &to_cells(&generate_row(&columns, &mut rng)));
        mutate_bytes(&mut framed, &any_byte, &mut rng);
        let (position, _) = (decoder.decode_position(&framed), decode_digest(&decoder, &framed));
        match (decode_json(&decoder, &framed), position) {
            (Ok(json), Ok(position)) => assert_eq!(json["source"]["position"], position, "seed {seed}"),
            _ => rejected_count += 1,
        }
    }
    assert!(rejected_count > 500);
}

#[test]
fn flat_value_has_the_same_row_as_the_envelope() {
    let (columns, source) = (build_columns_of_every_type(), EventSource::default());
    let any_byte: Vec<u8> = (0..=255).collect();
    for timestamps in [TimestampMode::Micros, TimestampMode::Millis, TimestampMode::Text] {
        let [(envelope, envelope_decoder), (flat, flat_decoder)] =
            [MessageFormat::Envelope, MessageFormat::Flat].map(|format| {
                let options = MessageOptions { format, timestamps, ..Default::default() };
                let encoder = build_encoder_with_options(&columns, options);
                let decoder = build_decoder(&encoder);
                (encoder, decoder)
            });
        for seed in 0..100 {
            let mut rng = Rng::with_seed(seed);
            let row = generate_row(&columns, &mut rng);
            let cells = to_cells(&row);
            let event = ChangeEvent { position: rng.i64(..), ..build_insert(&cells, &source) };
            let (enveloped, mut framed) = (encode_event(&envelope, &event).0, encode_event(&flat, &event).0);
            assert_eq!(decode_row(&envelope, &enveloped, "after"), row, "seed {seed}");
            let mut flat_row = decode_json(&flat_decoder, &framed).unwrap();
            flat_row.as_object_mut().unwrap().retain(|name, _| !FLAT_METADATA_FIELDS.contains(&name.as_str()));
            assert_eq!(flat_row, decode_json(&envelope_decoder, &enveloped).unwrap()["after"], "seed {seed}");
            assert_eq!(
                decode_digest(&flat_decoder, &framed),
                decode_digest(&envelope_decoder, &enveloped),
                "seed {seed}"
            );
            assert_eq!(flat_decoder.decode_position(&framed), Ok(event.position), "seed {seed}");

            mutate_bytes(&mut framed, &any_byte, &mut rng);
            let (_, position) = (decode_digest(&flat_decoder, &framed), flat_decoder.decode_position(&framed));
            if let (Ok(json), Ok(position)) = (decode_json(&flat_decoder, &framed), position) {
                assert_eq!(json["__position"], position, "seed {seed}");
            }
        }
    }
}
