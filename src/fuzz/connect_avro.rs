//! Fuzz targets for the Avro that another program may have written: its schemas, framing and bodies.

use super::fuzz_target;
use crate::message::framing::{RecordSide, split_framing};
use crate::message::transcode::{parse_connect_schema, transcode_to_json};
use crate::model::headers::Headers;

const SCHEMA: &str = r#"{"type":"record","name":"a.Row","fields":[
    {"name":"b","type":[{"type":"bytes","connect.default":""},"null"]},
    {"name":"c","type":["null",{"type":"record","name":"Point","fields":[{"name":"x","type":"float"}]}]},
    {"name":"d","type":{"type":"array","items":["null","a.Point"]}},
    {"name":"e","type":{"type":"map","values":"boolean"}},
    {"name":"f","type":{"type":"array","items":{"type":"record","name":"MapEntry","namespace":"io.confluent.connect.avro",
        "fields":[{"name":"key","type":"int"},{"name":"value","type":"string"}]}}}]}"#;
const BODY: &[u8] = b"\0\x02\xff\0\x04\0\x02\0\0\xc0\x3f\0\x02\x02k\x01\0\x02\x03\x02v\0";

#[test]
fn fuzz_connect_avro_records() {
    let schema = parse_connect_schema(SCHEMA).unwrap();
    let transcode_record = |framed: &[u8]| {
        let (mut json, (_, body)) = (Vec::new(), split_framing(framed, Headers::default(), RecordSide::Value).ok()?);
        transcode_to_json(&schema, body, &mut json).map(|()| String::from_utf8(json).unwrap())
    };
    let corpus = Vec::from([&b"\0\0\0\0\x07"[..], b"\0\0\0\0\0\0\0\0\x07"].map(|prefix| [prefix, BODY].concat()));
    let expected = r#"{"b":"/w==","c":null,"d":[null,{"x":1.5}],"e":{"k":true},"f":[[-2,"v"]]}"#;
    corpus.iter().for_each(|framed| assert_eq!(transcode_record(framed).as_deref(), Some(expected)));
    fuzz_target(corpus, |input| {
        transcode_record(input)
            .is_some_and(|json| serde_json::from_str::<serde_json::Value>(&json).map(|_| true).unwrap())
    });
}

#[test]
fn fuzz_connect_avro_schemas() {
    fuzz_target(vec![SCHEMA.into()], |input| {
        let schema = str::from_utf8(input).ok().and_then(parse_connect_schema);
        schema.is_some_and(|schema| transcode_to_json(&schema, BODY, &mut Vec::new()).is_some())
    });
}
