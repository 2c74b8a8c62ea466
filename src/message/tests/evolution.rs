//! A table whose columns change: field names, compatibility and digests.

use apache_avro::schema_compatibility::{Compatibility, SchemaCompatibility};
use serde_json::{Value as Json, json};

use super::*;

fn list_row_field_schemas(encoder: &ValueEncoder) -> Vec<Json> {
    let schema: Json = serde_json::from_str(&encoder.build_schema()).unwrap();
    schema["fields"][0]["type"][1]["fields"].as_array().unwrap().clone()
}

fn join_field_names(fields: &mut FieldHistory, column_types: &[(&str, ColumnType)]) -> String {
    let names = list_row_field_schemas(&build_encoder_with_history(fields, column_types))
        .into_iter()
        .map(|field| field["name"].clone());
    names.map(|name| name.as_str().unwrap().to_owned()).collect::<Vec<_>>().join(" ")
}

#[test]
fn valid_column_names_take_precedence_over_generated_ones() {
    let column_types =
        ["net-pay", "net pay", "net_pay", "9lives", "_9lives", "名前", "住所"].map(|name| (name, ColumnType::Int));
    let mut fields = FieldHistory::default();
    assert_eq!(join_field_names(&mut fields, &column_types), "net_pay_2 net_pay_3 net_pay _9lives_2 _9lives __ ___2");
    assert_eq!(join_field_names(&mut fields, &column_types[1..2]), "net_pay_3");
}

#[test]
fn a_retyped_column_gets_a_field_of_its_own() {
    let mut fields = FieldHistory::default();
    assert_eq!(join_field_names(&mut fields, &[("ref", ColumnType::Text)]), "ref");
    let retyped = build_encoder_with_history(&mut fields, &[("ref", ColumnType::Int)]);
    assert_eq!(
        list_row_field_schemas(&retyped),
        [json!({"name": "ref_2", "type": ["null", "int"], "default": null, "pg.name": "ref"})]
    );
    assert_eq!(
        join_field_names(&mut fields, &[("ref", ColumnType::Long), ("ref_2", ColumnType::Long)]),
        "ref_2 ref_2_2"
    );
    assert_eq!(join_field_names(&mut fields, &[("ref", ColumnType::Uuid), ("ref_3", ColumnType::Int)]), "ref_4 ref_3");
    assert_eq!(join_field_names(&mut fields, &[]), "");
    assert_eq!(join_field_names(&mut fields, &[("ref", ColumnType::Date)]), "ref_5");
    assert_eq!(join_field_names(&mut fields, &[("ref", ColumnType::Text)]), "ref");
}

#[test]
fn field_is_reused_only_for_a_promotable_type() {
    for (old, new, name) in [
        (ColumnType::Int, ColumnType::Long, "v"),
        (ColumnType::Long, ColumnType::Int, "v"),
        (ColumnType::Float, ColumnType::Double, "v"),
        (ColumnType::Decimal(6, 2), ColumnType::Decimal(9, 2), "v"),
        (ColumnType::from_element(ColumnType::Int), ColumnType::from_element(ColumnType::Long), "v"),
        (ColumnType::Double, ColumnType::Float, "v_2"),
        (ColumnType::Decimal(6, 2), ColumnType::Decimal(12, 4), "v_2"),
        (ColumnType::Timestamp, ColumnType::Timestamptz, "v_2"),
        (ColumnType::Text, ColumnType::Bytes, "v_2"),
        (ColumnType::from_element(ColumnType::Long), ColumnType::from_element(ColumnType::Int), "v_2"),
    ] {
        let mut fields = FieldHistory::default();
        build_encoder_with_history(&mut fields, &[("v", old.clone())]);
        assert_eq!(join_field_names(&mut fields, &[("v", new.clone())]), name, "{old:?} to {new:?}");
    }
}

#[test]
fn every_schema_reads_all_earlier_ones() {
    // One precision for each scale: unlike the registries, apache-avro rejects a precision that grows.
    let types = random::list_column_types();
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut fields, mut earlier) = (FieldHistory::default(), Vec::new());
        for _ in 0..12 {
            let names = rng.choose_multiple(["a", "a_2", "a-2", "a 2", "a_3"], 4);
            let column_types: Vec<_> =
                names.into_iter().map(|name| (name, rng.choice(&types).unwrap().clone())).collect();
            let json = build_encoder_with_history(&mut fields, &column_types).build_schema();
            let stored = fields.clone();
            assert_eq!(build_encoder_with_history(&mut fields, &column_types).build_schema(), json, "seed {seed}");
            assert_eq!(stored, fields, "seed {seed}");

            let schema = Schema::parse_str(&json).unwrap();
            for old in &earlier {
                assert_eq!(SchemaCompatibility::can_read(old, &schema).ok(), Some(Compatibility::Full), "seed {seed}");
            }
            earlier.push(schema);
        }
    }
}

#[test]
fn history_keeps_the_fields_of_dropped_and_retyped_columns() {
    let mut fields = FieldHistory::default();
    build_encoder_with_history(
        &mut fields,
        &[("a", ColumnType::Decimal(6, 2)), ("b c", ColumnType::from_element(ColumnType::Money(2)))],
    );
    build_encoder_with_history(&mut fields, &[("a", ColumnType::Timestamptz)]);
    assert_eq!(
        format!("{:?}", fields.0),
        r#"{"a": [("a", Decimal(6, 2)), ("a_2", Timestamptz)], "b c": [("b_c", Array(Money(2)))]}"#
    );
}

#[test]
fn widening_requires_unchanged_values() {
    assert!(ColumnType::Int.can_widen_to(&ColumnType::Long) && !ColumnType::Long.can_widen_to(&ColumnType::Int));
    assert!(ColumnType::Decimal(6, 2).can_widen_to(&ColumnType::Decimal(7, 2)));
    assert!(!ColumnType::Decimal(7, 2).can_widen_to(&ColumnType::Decimal(6, 2)));
    assert!(!ColumnType::Decimal(6, 2).can_widen_to(&ColumnType::Decimal(9, 3)));
    assert!(!ColumnType::Float.can_widen_to(&ColumnType::Double));
}

#[test]
fn digest_is_unaffected_by_compatible_schema_changes() {
    let compute_digest = |row: &[(&str, ColumnType, Cell)]| {
        let encoder = build_encoder(&row.iter().map(|(name, ty, _)| (*name, ty.clone())).collect::<Vec<_>>());
        let (framed, _) = encode_row(&encoder, &row.iter().map(|(.., cell)| *cell).collect::<Vec<_>>());
        decode_digest(&build_decoder(&encoder), &framed).unwrap().unwrap()
    };
    assert_eq!(
        compute_digest(&[("a", ColumnType::Int, to_cell("1")), ("b", ColumnType::Decimal(4, 2), to_cell("-1.50"))]),
        compute_digest(&[
            ("b", ColumnType::Decimal(60, 2), to_cell("-1.50")),
            ("c", ColumnType::Text, Cell::Null),
            ("a", ColumnType::Long, to_cell("1"))
        ])
    );
    let distinct = [
        compute_digest(&[]),
        compute_digest(&[("a", ColumnType::Text, to_cell(""))]),
        compute_digest(&[("a", ColumnType::Int, to_cell("1")), ("b", ColumnType::Int, to_cell("2"))]),
        compute_digest(&[("a", ColumnType::Int, to_cell("2")), ("b", ColumnType::Int, to_cell("1"))]),
        compute_digest(&[("a", ColumnType::Decimal(4, 2), to_cell("1.50"))]),
        compute_digest(&[("a", ColumnType::Decimal(4, 1), to_cell("15.0"))]),
        compute_digest(&[("a", ColumnType::Decimal(4, 2), to_cell("NaN"))]),
        compute_digest(&[("a", ColumnType::Date, to_cell("infinity"))]),
        compute_digest(&[("a", ColumnType::Date, to_cell("9999-12-31"))]),
    ];
    assert_eq!(std::collections::HashSet::from(distinct).len(), distinct.len());
}

#[test]
fn after_digest_ignores_before_and_metadata() {
    let encoder = build_encoder(&[("a", ColumnType::Date)]);
    let compute_digest =
        |event: &ChangeEvent| decode_digest(&build_decoder(&encoder), &encode_event(&encoder, event).0).unwrap();
    let (source, before, after) = (EventSource::default(), [to_cell("infinity")], [to_cell("2024-01-01")]);
    let update = ChangeEvent {
        op: Op::Update,
        before: Some(&before),
        position: 99,
        reread_cells: &[0],
        ..build_insert(&after, &source)
    };
    assert_eq!(compute_digest(&update), compute_digest(&build_insert(&after, &source)));
    assert_eq!(compute_digest(&ChangeEvent { op: Op::Delete, after: None, ..update }), None);
}
