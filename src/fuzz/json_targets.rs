//! The conversions to JSON, and the decoders of JSON and string records. An input's first byte selects the table.

use serde::de::IgnoredAny;

use super::fuzz_target;
use crate::message::tests::debezium::{CONVERSIONS, ONE_WAY_CONVERSIONS, build_typed_column};
use crate::message::tests::json::{TableCodec, parse_options};
use crate::message::{KeyEncoder, RecordDecoder, RecordProvenance, decode_untyped_json};
use crate::model::headers::Headers;
use crate::model::row::{Cell, TableName};

/// For each conversion, a table with that one column, and a valid text.
fn build_codecs(shared_settings: &str) -> Vec<(TableCodec, &'static str)> {
    let conversions = CONVERSIONS.iter().chain(ONE_WAY_CONVERSIONS);
    let codecs = conversions.map(|&(settings, type_name, typmod, text, _)| {
        let settings = format!("dialect = 'debezium'; {shared_settings}; {settings}");
        (TableCodec::new(&[build_typed_column(0, "c", type_name, typmod)], &settings), text)
    });
    codecs.collect()
}

/// For any text, serde_json must be able to read the record, and the record must have the digest of its row.
#[test]
fn fuzz_json_cell_encoding() {
    let codecs = build_codecs("format = 'flat'");
    let corpus = codecs.iter().zip(0..).map(|((_, text), index)| [&[index], text.as_bytes()].concat());
    fuzz_target(corpus.collect(), |input| {
        let Some((&index, text)) = input.split_first() else { return false };
        let ((codec, _), row) = (&codecs[usize::from(index) % codecs.len()], [Cell::Text(text)]);
        let encoded = codec.encode_insert(&row);
        serde_json::from_str::<IgnoredAny>(encoded.get_text()).unwrap();
        assert_eq!(codec.decode_digest(&encoded), codec.compute_digest(&row));
        encoded.find_header("pgsluice.unfit").is_none()
    });
}

#[test]
fn fuzz_json_record_decoding() {
    let codecs = Vec::from_iter(["", "format = 'flat'; schemas = true"].into_iter().flat_map(build_codecs));
    let corpus = codecs.iter().zip(0..).map(|((codec, text), index)| {
        [vec![index], codec.encode_insert(&[Cell::Text(text.as_bytes())]).0.unwrap()].concat()
    });
    fuzz_target(corpus.collect(), |input| {
        let Some((&index, value)) = input.split_first() else { return false };
        let decoder = &codecs[usize::from(index) % codecs.len()].0.decoder;
        RecordProvenance::from_record(Some(value), Headers::default());
        decoder.decode_datum(value).is_ok()
            & decoder.decode_after_row(value).is_ok()
            & decoder.decode_summary(value).is_ok()
            & decode_untyped_json(value).is_some()
    });
}

#[test]
fn fuzz_string_key_decoding() {
    let types = [("id", "int8"), ("tag", "text"), ("hash", "bytea")].into_iter().enumerate();
    let columns =
        Vec::from_iter(types.map(|(index, (name, type_name))| build_typed_column(index, name, type_name, -1)));
    let options = parse_options("dialect = 'debezium'; key_encoding = 'string'");
    let encoder = KeyEncoder::from_options("shop", &TableName::new("public", "t"), &columns, &options);
    let decoder = RecordDecoder::from_key_encoder(&encoder, &options).unwrap();
    let corpus = ["Struct{id=-7,tag=a,b=,hash=xy}", "Struct{tag=}"].map(Vec::from);
    fuzz_target(corpus.into(), |key| decoder.decode_key(key).is_ok());
}
