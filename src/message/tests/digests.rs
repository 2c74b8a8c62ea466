//! The digest of a table's row equals that of its record exactly if the encoder is correct.

use fastrand::Rng;

use super::*;

fn list_message_options() -> impl Iterator<Item = MessageOptions> {
    let timestamp_modes = [TimestampMode::Micros, TimestampMode::Millis, TimestampMode::Text];
    let formats = [MessageFormat::Envelope, MessageFormat::Flat].into_iter();
    formats.flat_map(move |format| {
        timestamp_modes.map(|timestamps| MessageOptions { format, timestamps, ..Default::default() })
    })
}

#[track_caller]
fn assert_digests_match(columns: &[EncodedColumn], rows: &[Vec<Cell>]) {
    for options in list_message_options() {
        let encoder = build_encoder_with_options(columns, options.clone());
        let (decoder, mut digester) = (build_decoder(&encoder), TextDigester::new(encoder.get_fields()));
        let source = EventSource::default();
        for (index, row) in rows.iter().enumerate() {
            let expected = digester.compute_digest(row).ok();
            assert_eq!(decode_digest(&decoder, &encode_row(&encoder, row).0), Ok(expected), "row {index}, {options:?}");
            let delete = ChangeEvent { op: Op::Delete, before: Some(row), after: None, ..build_insert(&[], &source) };
            let summary = decoder.decode_summary(&encode_event(&encoder, &delete).0).unwrap();
            assert_eq!(summary.before_digest, expected, "row {index}, {options:?}");
        }
    }
}

#[test]
fn random_rows_have_the_digest_of_their_records() {
    let columns = random::build_columns_of_every_type();
    let rows = Vec::from_iter((0..100).map(|seed| random::generate_row(&columns, &mut Rng::with_seed(seed))));
    assert_digests_match(&columns, &Vec::from_iter(rows.iter().map(random::to_cells)));
}

#[test]
fn unfit_masked_and_localized_values_have_the_digest_of_their_records() {
    let samples = golden::list_samples().into_iter();
    let (valid_row, mut edge_row): (Vec<_>, Vec<_>) =
        samples.map(|(_, valid, edge)| (to_cell(valid), to_cell(edge))).unzip();
    (edge_row[8], edge_row[14], edge_row[17]) =
        (to_cell("$0.00"), Cell::Text(b"caf\xe9"), Cell::Text(b"{\xe9,\"a \xe9\"}"));
    assert_digests_match(&golden::build_sample_columns(), &[valid_row, edge_row]);

    let money_types = [("a", ColumnType::from_element(ColumnType::Money(2))), ("b", ColumnType::Money(0))];
    let row = vec![to_cell("{\"-$1,000.00\",$0.05,NULL,\"(1.234,50 €)\"}"), to_cell("￥1,200")];
    assert_digests_match(&build_columns(&money_types), &[row]);
}

/// Each case simulates a bug by encoding the text that a faulty encoder would have parsed.
#[test]
fn encoder_bug_changes_only_the_digest_of_the_record() {
    for (ty, text, misparsed_text) in [
        (ColumnType::Date, "2024-03-01", "2024-02-29"),
        (ColumnType::Date, "0044-03-15 BC", "0044-03-15"),
        (ColumnType::Timestamptz, "2024-01-01 00:00:00.05+00", "2024-01-01 00:00:00.5+00"),
        (ColumnType::Decimal(9, 2), "10.00", "1.00"),
        (ColumnType::Decimal(9, 0), "10", "1"),
        (ColumnType::Money(2), "($1.50)", "$1.50"),
        (ColumnType::Long, "4294967297", "1"),
        (ColumnType::Double, "0.1", "0.10000000149011612"),
        (ColumnType::Bytes, r"\x01f0", r"\x100f"),
        (ColumnType::from_element(ColumnType::Text), r#"{"NULL"}"#, "{NULL}"),
        (ColumnType::from_element(ColumnType::Text), r#"{"a,b"}"#, "{a,b}"),
        (ColumnType::from_element(ColumnType::Int), "{1,2}", "{2,1}"),
    ] {
        let encoder = build_encoder(&[("v", ty)]);
        let expected = TextDigester::new(encoder.get_fields()).compute_digest(&[to_cell(text)]).ok();
        let [correct, faulty] = [text, misparsed_text]
            .map(|text| decode_digest(&build_decoder(&encoder), &encode_row(&encoder, &[to_cell(text)]).0).unwrap());
        assert_eq!(correct, expected, "{text}");
        assert_ne!(faulty, expected, "{text}");
    }
}
