//! A record's topic, key and partition.

use std::collections::HashSet;

use super::*;
use crate::error::{ErrorCode, Result};

/// The schema and the framed key of a table keyed by one column.
fn encode_single_column_key(ty: &ColumnType, value: Cell) -> (String, Result<Vec<u8>>) {
    let encoder = KeyEncoder::new("shop", &build_table_name(), &build_columns(&[("the id", ty.clone())]));
    let mut framed = Vec::new();
    (encoder.build_schema(), encoder.encode_key(SCHEMA_ID, &[value], &mut framed).map(|()| framed))
}

#[test]
fn widening_an_integer_changes_neither_schema_nor_bytes() {
    assert_eq!(
        encode_single_column_key(&ColumnType::Int, to_cell("-5")),
        encode_single_column_key(&ColumnType::Long, to_cell("-5"))
    );
    assert_eq!(
        encode_single_column_key(&ColumnType::from_element(ColumnType::Int), to_cell("{5}")),
        encode_single_column_key(&ColumnType::from_element(ColumnType::Long), to_cell("{5}"))
    );
    assert_eq!(
        encode_single_column_key(&ColumnType::Decimal(4, 2), to_cell("-1.28")).1,
        encode_single_column_key(&ColumnType::Decimal(90, 2), to_cell("-1.28")).1
    );
    assert!(
        ColumnType::Long.has_same_key_encoding(&ColumnType::Int)
            && ColumnType::Decimal(4, 2).has_same_key_encoding(&ColumnType::Decimal(38, 2))
    );
    assert_eq!(
        encode_single_column_key(&ColumnType::Decimal(4, 2), to_cell("1.00")),
        encode_single_column_key(&ColumnType::Decimal(38, 2), to_cell("1.00"))
    );
    assert!(
        !ColumnType::Decimal(4, 2).has_same_key_encoding(&ColumnType::Decimal(39, 2)),
        "the pinned schema could not hold it"
    );
    assert!(
        !ColumnType::Int.has_same_key_encoding(&ColumnType::Text)
            && !ColumnType::Decimal(4, 2).has_same_key_encoding(&ColumnType::Decimal(4, 1))
    );
}

#[test]
fn key_decodes_to_its_original_text() {
    for (ty, text, field) in [
        (ColumnType::Int, "5", Avro::Long(5)),
        (ColumnType::Date, "infinity", Avro::Date(i32::MAX)),
        (ColumnType::Date, "-infinity", Avro::Date(i32::MIN)),
        (ColumnType::Timestamp, "infinity", Avro::LocalTimestampMicros(i64::MAX)),
        (ColumnType::Timestamptz, "-infinity", Avro::TimestampMicros(i64::MIN)),
    ] {
        let (schema, framed) = encode_single_column_key(&ty, to_cell(text));
        let framed = framed.unwrap();
        assert_eq!(get_field(&read_with_library(&schema, &framed), "the_id"), field);
        assert_eq!(
            RecordDecoder::new(&schema).unwrap().decode_key(&framed),
            Ok(build_text_row(&[("the id", Some(text))]))
        );
    }
}

#[test]
fn an_unfit_key_names_the_column_and_the_mend_but_not_the_value() {
    for (ty, text) in [(ColumnType::Decimal(4, 2), "NaN"), (ColumnType::Timestamp, "294247-01-10 04:00:54.775807")] {
        let error = encode_single_column_key(&ty, to_cell(text)).1.unwrap_err();
        let message = error.to_string();
        assert_eq!(error.code, ErrorCode::KeyValueUnfit);
        assert!(message.contains(r#"text = ["the id"]"#) && message.contains("resync public.orders --purge"));
        assert!(!message.contains(text));
    }
    assert!(
        encode_single_column_key(&ColumnType::Int, Cell::Null).1.is_err()
            && encode_single_column_key(&ColumnType::Text, Cell::Unchanged).1.is_err()
    );
}

#[test]
fn partitions_match_the_java_producer() {
    // From `murmur2` in Confluent's Python client.
    for (length, expected) in
        [645856, 10455, 689816, 501236, 554575, 663880, 858615, 713994, 953180, 107018].into_iter().enumerate()
    {
        assert_eq!(select_partition(&b"\xff\x80pgsluice"[..length], 1_000_003), expected);
    }
}

#[test]
fn ordinary_names_stay_as_they_are() {
    for (schema, table) in [("public", "order_items"), ("sales_eu", "orders"), ("public", "Order-2")] {
        assert_eq!(build_topic_name("shop", &TableName::new(schema, table)), format!("shop.{schema}.{table}"));
    }
}

#[test]
fn hashed_names_never_change() {
    assert_eq!(build_topic_name("shop", &TableName::new("eu", "pay run")), "shop.eu.pay_run-2863e51a82234ce8");
}

#[test]
fn no_two_tables_share_a_topic() {
    let spaced = TableName::new("eu", "pay run");
    let lookalike = build_topic_name("shop", &spaced).replace("shop.eu.", "");
    let tables = [
        ("eu", "pay run"),
        ("eu", "pay$run"),
        ("eu", "pay_run"),
        ("eu", &lookalike),
        ("eu", "shop.cart"),
        ("eu.shop", "cart"),
        ("eu", "shop_cart"),
        ("名前", "住所"),
        ("住所", "名前"),
    ];
    for pipeline in ["shop", &"p".repeat(245)] {
        let mut collision_keys = HashSet::new();
        for table in tables.map(|(schema, table)| TableName::new(schema, table)) {
            let topic = build_topic_name(pipeline, &table);
            assert!(topic.len() <= 249 && topic.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b)));
            assert!(collision_keys.insert(build_collision_key(&topic)), "{topic}");
            Schema::parse_str(&KeyEncoder::new(pipeline, &table, &[]).build_schema()).unwrap();
        }
    }
}

#[test]
fn hashing_separates_names_with_the_same_collision_key() {
    let tables = [TableName::new("a_b", "c"), TableName::new("a", "b_c")];
    let [first, second] = tables.each_ref().map(|table| build_collision_key(&build_topic_name("shop", table)));
    assert_eq!(first, second);
    let [first, second] = tables.each_ref().map(|table| build_collision_key(&build_hashed_topic_name("shop", table)));
    assert_ne!(first, second);
}
