//! The boundary values of every type.

use num_bigint::BigInt;

use super::*;
use crate::message::text::calendar;

/// A column's field, whether it was unfit, and the text that the decoder returns.
fn encode_and_decode(ty: &ColumnType, text: &str) -> (Avro, bool, String) {
    let encoder = build_encoder(&[("v", ty.clone())]);
    let (framed, unfit) = encode_row(&encoder, &[to_cell(text)]);
    let envelope = read_with_library(&encoder.build_schema(), &framed);
    let listed = Avro::Map([("after.v".to_owned(), text.into())].into());
    assert_eq!(get_field(&envelope, "unfit"), if unfit { listed } else { Avro::Null }, "{text}");
    let mut row = decode_row(&encoder, &framed, "after");
    (get_field(&envelope, "after.v"), unfit, row.remove(0).1.unwrap())
}

#[track_caller]
fn assert_fits(ty: &ColumnType, text: &str, field: Avro) {
    assert_eq!(encode_and_decode(ty, text), (field, false, text.to_owned()));
}

#[track_caller]
fn assert_unfit_with_placeholder(ty: &ColumnType, text: &str, field: Avro) {
    assert_eq!(encode_and_decode(ty, text), (field, true, text.to_owned()));
}

#[track_caller]
fn assert_unfit(ty: &ColumnType, texts: &[&str]) {
    for text in texts {
        assert_unfit_with_placeholder(ty, text, Avro::Null);
    }
}

fn build_decimal(unscaled: &str) -> Avro {
    Avro::Decimal(apache_avro::Decimal::new(unscaled.parse::<BigInt>().unwrap().to_signed_bytes_be()).unwrap())
}

fn build_numeric_type(precision: i32, scale: i32) -> ColumnType {
    ColumnType::from_scalar_oid(1700, ((precision << 16) | (scale & 0x7ff)) + 4, 2)
}

#[test]
fn encodes_integers_and_booleans() {
    assert_fits(&ColumnType::Int, "-2147483648", Avro::Int(i32::MIN));
    assert_fits(&ColumnType::Long, "-9223372036854775808", Avro::Long(i64::MIN));
    assert_fits(&ColumnType::Long, "9223372036854775807", Avro::Long(i64::MAX));
    assert_fits(&ColumnType::from_scalar_oid(26, -1, 2), "4294967295", Avro::Long(u32::MAX.into()));
    assert_fits(&ColumnType::Bool, "t", Avro::Boolean(true));
    assert_fits(&ColumnType::Bool, "f", Avro::Boolean(false));
    assert_unfit(&ColumnType::Int, &["2147483648", "", "-", "1.0", "1 "]);
    assert_unfit(&ColumnType::Long, &["9223372036854775808", "-9223372036854775809", "18446744073709551617"]);
    assert_unfit(&ColumnType::Bool, &["true", ""]);
}

#[test]
fn encodes_floats() {
    for (text, value) in [("1e-45", 1e-45), ("0.1", 0.1), ("-0", -0.0), ("1e+06", 1e6), ("Infinity", f32::INFINITY)] {
        assert_fits(&ColumnType::Float, text, Avro::Float(value));
    }
    for (text, value) in [("5e-324", 5e-324), ("0.0001", 1e-4), ("1.5e-05", 1.5e-5), ("-Infinity", f64::NEG_INFINITY)] {
        assert_fits(&ColumnType::Double, text, Avro::Double(value));
    }
    let (field, was_unfit, text) = encode_and_decode(&ColumnType::Double, "NaN");
    assert!(matches!(field, Avro::Double(value) if value.is_nan()) && !was_unfit && text == "NaN");
    assert_unfit(&ColumnType::Double, &["", "1,5"]);
}

#[test]
fn encodes_strings_bytes_and_uuids() {
    for text in ["", "NULL", "名前 🙂\n\\", &"long".repeat(5000)] {
        assert_fits(&ColumnType::Text, text, text.into());
    }
    assert_fits(&ColumnType::Bytes, "\\x", Avro::Bytes(vec![]));
    assert_fits(&ColumnType::Bytes, "\\x00ff5c", Avro::Bytes(vec![0, 0xff, 0x5c]));
    assert_unfit(&ColumnType::Bytes, &["\\x0", "\\xzz", "abc\\000"]);
    let uuid = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    assert_fits(&ColumnType::Uuid, uuid, Avro::Uuid(uuid.parse().unwrap()));
    assert_unfit(&ColumnType::Uuid, &["", &uuid.replace('-', "0"), &uuid.replace('a', "g")]);
}

#[test]
fn numeric_typmod_maps_to_a_valid_avro_decimal() {
    assert_eq!(build_numeric_type(12, 2), ColumnType::Decimal(12, 2));
    assert_eq!(build_numeric_type(4, -3), ColumnType::Decimal(7, 0));
    assert_eq!(build_numeric_type(2, 6), ColumnType::Decimal(6, 6));
    assert_eq!(build_numeric_type(1000, -1000), ColumnType::Decimal(2000, 0));
    assert_eq!(ColumnType::from_scalar_oid(1700, -1, 2), ColumnType::Text);
}

#[test]
fn encodes_numerics() {
    for text in ["0.00", "-0.01", "1.27", "1.28", "-1.28", "-1.29", "9999.99"] {
        assert_fits(&build_numeric_type(6, 2), text, build_decimal(&text.replace('.', "")));
    }
    assert_fits(&build_numeric_type(4, -3), "-9999000", build_decimal("-9999000"));
    assert_fits(&build_numeric_type(2, 6), "0.000099", build_decimal("99"));
    for digits in [38, 39, 1000] {
        let nines = "9".repeat(digits);
        assert_fits(&build_numeric_type(digits as i32, 0), &nines, build_decimal(&nines));
        assert_fits(
            &build_numeric_type(digits as i32, digits as i32),
            &format!("-0.{nines}"),
            build_decimal(&format!("-{nines}")),
        );
    }
    assert_eq!(encode_and_decode(&build_numeric_type(6, 2), "1.5"), (build_decimal("150"), false, "1.50".into()));
    assert_unfit(
        &build_numeric_type(6, 2),
        &["NaN", "Infinity", "-Infinity", "10000.00", "1.234", "", "-", "1e3", "1.2.3"],
    );
}

#[test]
fn encodes_money_in_any_locale() {
    for (scale, text, plain) in [
        (2, "$1,234.56", "1234.56"),
        (2, "-$0.05", "-0.05"),
        (2, "($1,234.56)", "-1234.56"),
        (2, "1.234,56- €", "-1234.56"),
        (2, "\u{2212}1\u{202f}234,56 kr.", "-1234.56"),
        (0, "￥1,234", "1234"),
        (3, "د.ك. 1,234.567", "1234.567"),
        (2, "-$92,233,720,368,547,758.08", "-92233720368547758.08"),
    ] {
        let field = build_decimal(&plain.replace('.', ""));
        assert_eq!(encode_and_decode(&ColumnType::Money(scale), text), (field.clone(), false, plain.into()));
        assert_fits(&ColumnType::Money(scale), plain, field);
    }
    assert_unfit(&ColumnType::Money(2), &["$", "$92,233,720,368,547,758.08", &"9".repeat(50)]);
}

#[test]
fn encodes_dates() {
    for (text, days) in [
        ("1970-01-01", 0),
        ("1969-12-31", -1),
        ("2000-02-29", 11_016),
        ("1582-10-10", -141_432),
        ("0001-01-01", -719_162),
        ("0001-12-31 BC", -719_163),
        ("0001-02-29 BC", -719_469),
        ("4714-11-24 BC", -2_440_588),
        ("5874897-12-31", 2_145_042_905),
    ] {
        assert_fits(&ColumnType::Date, text, Avro::Date(days));
    }
    assert_unfit_with_placeholder(&ColumnType::Date, "infinity", Avro::Date(2_932_896));
    assert_unfit_with_placeholder(&ColumnType::Date, "-infinity", Avro::Date(-719_162));
    assert_unfit(
        &ColumnType::Date,
        &["1900-02-29", "2024-13-01", "2024-04-31", "0000-01-01", "01-02-2024", "9999999-01-01"],
    );
}

#[test]
fn every_day_of_a_calendar_cycle_round_trips_in_order() {
    let mut last = Vec::new();
    for days in 0..=146_097 {
        let mut text = Vec::new();
        calendar::format_date(days, &mut text);
        assert_eq!(calendar::parse_date(&text), Ok(days.into()));
        assert!(text > last);
        last = text;
    }
    assert_eq!(last, b"2370-01-01");
}

#[test]
fn encodes_times_and_timestamps() {
    assert_fits(&ColumnType::Time, "00:00:00", Avro::TimeMicros(0));
    assert_fits(&ColumnType::Time, "00:00:10.05", Avro::TimeMicros(10_050_000));
    assert_fits(&ColumnType::Time, "23:59:59.999999", Avro::TimeMicros(86_399_999_999));
    assert_unfit(&ColumnType::Time, &["24:00:00", "12:60:00", "12:00", "12:00:00.", "12:00:00.1234567"]);

    assert_fits(&ColumnType::Timestamp, "1969-12-31 23:59:59.999999", Avro::LocalTimestampMicros(-1));
    assert_fits(&ColumnType::Timestamp, "294247-01-10 04:00:54.775806", Avro::LocalTimestampMicros(i64::MAX - 1));
    assert_fits(&ColumnType::Timestamptz, "2001-09-09 01:46:40+00", Avro::TimestampMicros(1_000_000_000_000_000));
    assert_fits(
        &ColumnType::Timestamptz,
        "0001-12-31 23:59:59.5+00 BC",
        Avro::TimestampMicros(-62_135_596_800_500_000),
    );
    for text in ["infinity", "294247-01-10 04:00:54.775807", "294276-12-31 23:59:59.999999"] {
        assert_unfit_with_placeholder(
            &ColumnType::Timestamp,
            text,
            Avro::LocalTimestampMicros(253_402_300_799_999_999),
        );
    }
    assert_unfit_with_placeholder(
        &ColumnType::Timestamptz,
        "-infinity",
        Avro::TimestampMicros(-62_135_596_800_000_000),
    );
    assert_unfit(&ColumnType::Timestamptz, &["2024-01-01 00:00:00+02", "2024-01-01 00:00:00", "2024-01-01+00"]);
    assert_unfit(&ColumnType::Timestamp, &["2024-01-01 00:00:00+00", "9999999-01-01 00:00:00 BC"]);
}

#[test]
fn encodes_arrays() {
    let (ints, texts) = (ColumnType::from_element(ColumnType::Int), ColumnType::from_element(ColumnType::Text));
    assert_fits(&ints, "{}", Avro::Array(vec![]));
    assert_fits(&ints, "{1,NULL,-3}", Avro::Array(vec![Avro::Int(1), Avro::Null, Avro::Int(-3)]));
    assert_fits(&ints, &format!("{{{}}}", ["7"; 9000].join(",")), Avro::Array(vec![Avro::Int(7); 9000]));
    let items = ["", "NULL", "a,b", "{", "q\"\\", "é", " "].map(Avro::from);
    assert_fits(&texts, r#"{"","NULL","a,b","{","q\"\\",é," "}"#, Avro::Array(items.into()));
    assert_fits(&ColumnType::from_element(ColumnType::Bytes), r#"{"\\x01"}"#, Avro::Array(vec![Avro::Bytes(vec![1])]));
    assert_fits(
        &ColumnType::from_element(ColumnType::Date),
        r#"{"0001-12-31 BC"}"#,
        Avro::Array(vec![Avro::Date(-719_163)]),
    );
    assert_fits(&ColumnType::from_element(ints.clone()), r#"{"{1,2}"}"#, Avro::Array(vec!["{1,2}".into()]));
    let boxes =
        encode_and_decode(&ColumnType::from_element(ColumnType::from_scalar_oid(603, -1, 2)), "{(1,1),(0,0);NULL}").0;
    assert_eq!(boxes, Avro::Array(vec!["(1,1),(0,0)".into(), Avro::Null]));

    assert_unfit(&ints, &["{{1,2},{3,4}}", "[0:1]={1,2}", "1 2", "{1,}", "{x}", "{"]);
    assert_unfit(&texts, &["{{a},{b}}", r#"{{"a"}}"#, r#"{"a}"#, r#"{"a"b}"#, r#"{"a\}"#, "{a,}"]);
    assert_unfit(&ColumnType::from_element(ColumnType::Date), &["{2024-01-01,infinity}"]);
    assert_unfit(&ColumnType::from_element(build_numeric_type(6, 2)), &["{1.00,NaN}"]);
}
