//! Pins everything that one release stores and a later one must read: records, their keys, names and hashes.
//!
//! `fixtures/format-1` is what the first release wrote, and never changes. `fixtures/golden` has every variant and
//! field of format 1; add lines for a new field, and change none.

use pgsluice::client::pipeline::Pipeline;
use pgsluice::config::{Config, GlobalFlags};
use pgsluice::error::{ErrorCode, ErrorKind};
use pgsluice::kafka::CreatorStamp;
use pgsluice::message::{HmacKey, build_hashed_topic_name, build_tenant_label, build_topic_name, get_outbox_topic};
use pgsluice::model::checkpoint::FORMAT_VERSION;
use pgsluice::model::control_request::ControlRequest;
use pgsluice::model::lsn::Lsn;
use pgsluice::model::message_options::MessageOptions;
use pgsluice::model::pipeline_state::{PipelineState, StateRecord, get_control_topic, get_state_topic};
use pgsluice::model::row::TableName;
use pgsluice::model::table_state::TableState;
use pgsluice::state::v1::{
    parse_failure_report, parse_heartbeat_key, parse_record, parse_record_value, parse_request,
    serialize_failure_report, serialize_heartbeat_key, serialize_record, serialize_request, serialize_rules,
};
use serde_json::Value as Json;

const FIRST_RELEASE_STATE: &str = include_str!("fixtures/format-1/state.jsonl");
const FIRST_RELEASE_CONTROL: &str = include_str!("fixtures/format-1/control.jsonl");
/// Each line is a record's key, a tab and its value.
const GOLDEN_STATE: &str = include_str!("fixtures/golden/state.tsv");
const GOLDEN_CONTROL: &str = include_str!("fixtures/golden/control.jsonl");

/// A later release may add fields, so `actual` may have more than `expected`.
fn assert_contains_json(actual: &Json, expected: &Json, field_name: &str) {
    match expected {
        Json::Object(fields) => {
            fields.iter().for_each(|(name, field)| assert_contains_json(&actual[name], field, name))
        }
        Json::Array(items) if actual.as_array().is_some_and(|actual| actual.len() == items.len()) => {
            items.iter().enumerate().for_each(|(index, item)| assert_contains_json(&actual[index], item, field_name));
        }
        _ => assert_eq!(actual, expected, "in {field_name}"),
    }
}

fn serialize_value(record: &StateRecord) -> (String, String) {
    let [(key, value)] = serialize_record(record).try_into().unwrap();
    (key, String::from_utf8(value.unwrap()).unwrap())
}

/// Asserts that parsing and serializing `json` loses nothing of it.
fn parse_losslessly(json: &str) -> StateRecord {
    let record = parse_record_value(json.as_bytes()).unwrap();
    assert_contains_json(&serialize_value(&record).1.parse().unwrap(), &json.parse().unwrap(), "the record");
    record
}

fn find_first_release_line(text: &str) -> &'static str {
    FIRST_RELEASE_STATE.lines().find(|line| line.contains(text)).unwrap()
}

#[test]
fn the_first_releases_state_parses_losslessly() {
    let mut state = PipelineState::default();
    FIRST_RELEASE_STATE.lines().for_each(|line| state.apply_record(parse_losslessly(line)));
    let get_state_name =
        |name| TableState::from_progress(&state.tables[name].definition, &state.table_progress[name]).get_name();
    let tables: Vec<_> = state.tables.keys().map(|name| format!("{} {}", name.table, get_state_name(name))).collect();
    assert_eq!(tables, ["audit streaming", "big loading", "gone streaming", "patient stale", "visit streaming"]);
    assert!(state.checkpoint.is_some() && state.held_tables.len() == 1);
    assert_eq!(state.blocked.unwrap().error.code, ErrorCode::Unknown);
}

/// The first release wrote these values only after a race, a cutover, a very large transaction or on an older server.
#[test]
fn the_first_releases_rare_values_parse_losslessly() {
    for (field, value) in [
        ("loaded", r#"[{"xmax":900,"running":[897,898]},"1/DCDFE490"]"#),
        ("moved_from", r#"{"system":7726187340083046745,"oid":16384,"name":"clinic"}"#),
        ("reconnect_at", r#""1/DCDFE490""#),
        ("filtered_from", r#""1/DCDFE490""#),
        ("partial", r#"{"commit_lsn":"1/DCDFE490","changes":{"16400":7}}"#),
    ] {
        let null_field = format!(r#""{field}":null"#);
        parse_losslessly(&find_first_release_line(&null_field).replace(&null_field, &format!(r#""{field}":{value}"#)));
    }
}

#[test]
fn golden_records_round_trip_byte_for_byte() {
    for line in GOLDEN_STATE.lines() {
        let (key, json) = line.split_once('\t').unwrap();
        assert_eq!(serialize_value(&parse_record_value(json.as_bytes()).unwrap()), (key.into(), json.into()));
    }
    for line in GOLDEN_CONTROL.lines().chain(FIRST_RELEASE_CONTROL.lines()) {
        assert_eq!(String::from_utf8(serialize_request(&parse_request(line.as_bytes()))).unwrap(), line);
    }
}

/// The state omits a `[messages]` setting at its default, so another default would change what old state means.
#[test]
fn the_defaults_of_message_settings_never_change() {
    let expected = r#"{
        "format": "envelope", "timestamps": "micros", "encoding": "avro", "key_encoding": null, "schemas": false,
        "key_schemas": null, "dialect": "pgsluice", "deletes": "row", "add_fields": [], "add_headers": [],
        "drop_fields": [], "keep_fields": [], "rename_fields": {}, "rename_key_fields": {}, "value_field": null,
        "key_field": null, "debezium_version": "3.7", "server_name": null, "schema_prefix": null, "decimals": "precise",
        "time_precision": "adaptive", "intervals": "numeric", "binary": "bytes", "hstore": "json", "money_scale": 2,
        "unknown_types": false, "schema_names": "none", "field_names": "none", "context_headers": true,
        "avro_converter": "confluent", "avro_framing": "prefix"
    }"#;
    assert_eq!(serde_json::to_value(MessageOptions::default()).unwrap(), expected.parse::<Json>().unwrap());
}

#[test]
fn golden_heartbeats_and_their_reports_round_trip_byte_for_byte() {
    for key in include_str!("fixtures/golden/heartbeat-keys.txt").lines() {
        let heartbeat = parse_heartbeat_key(key.as_bytes()).unwrap();
        assert_eq!(serialize_heartbeat_key(&heartbeat), key);
        let report_json = key.split_once(r#""report":"#).unwrap().1.strip_suffix('}').unwrap();
        assert_eq!(parse_failure_report(report_json), heartbeat.report);
        assert_eq!(heartbeat.report.as_ref().map_or("null".into(), serialize_failure_report), report_json);
    }
}

/// A round trip cannot detect two fields of one type that are swapped in both directions.
#[test]
fn golden_keys_reach_their_runtime_fields() {
    let parse_line = |text| {
        let line = GOLDEN_STATE.lines().find(|line| line.contains(text)).unwrap();
        parse_record_value(line.split_once('\t').unwrap().1.as_bytes()).unwrap()
    };
    let StateRecord::Checkpoint(checkpoint) = parse_line(r#""applied":9"#) else { panic!("not a checkpoint") };
    assert_eq!((checkpoint.applied_offset, checkpoint.completed_offset), (9, 7));
    assert_eq!((checkpoint.next_position, checkpoint.complete_to_micros), (1798898168973082, 1798898168685444));
    assert_eq!((checkpoint.lsn, checkpoint.reconnect_lsn), (Some(Lsn(0x1_DCDF_E490)), Some(Lsn(0x1_DE00_0000))));
    assert!(checkpoint.is_reloading_all && !checkpoint.has_temporary_slot && !checkpoint.is_adopted);

    let StateRecord::TableProgress(_, progress) = parse_line(r#""suspect":true"#) else {
        panic!("not a progress record")
    };
    assert!(
        progress.needs_sweep && !progress.topic_has_records && !progress.needs_purge && !progress.may_be_awaiting_key
    );
    assert_eq!((progress.filter_start_lsn, progress.retained_before_lsn), (None, Some(Lsn(0x1_0000_00B0))));

    let StateRecord::Table(record) = parse_line(r#""is_partition":true"#) else { panic!("not a table record") };
    let table = &record.definition;
    assert_eq!((table.membership_stamp, table.attributes_stamp), (-7108683074664124547, 6214785737108274538));
    assert_eq!((table.last_column_number, table.last_dropped_number), (10, 9));
    assert_eq!((table.filter_oid, table.key_constraint_oid), (Some(16500), Some(16401)));
    assert!(table.is_restricted && !table.has_publication_entry && !table.lacks_replica_identity);
    assert!(table.leaves[0].is_fully_streamed && !table.leaves[0].is_directly_readable);
    assert!(table.columns[1].has_missing_value && !table.columns[1].is_encoded_as_text);
}

#[test]
fn a_removed_table_is_stored_as_two_tombstones() {
    let name = TableName::new("Sales", "orders");
    let records = serialize_record(&StateRecord::TableRemoved(name.clone()));
    assert_eq!(records, [(r#"table "Sales".orders"#.into(), None), (r#"work "Sales".orders"#.into(), None)]);
    let parsed: Vec<_> = records.iter().filter_map(|(key, _)| parse_record(Some(key.as_bytes()), None)).collect();
    assert!(matches!(&parsed[..], [Ok(StateRecord::TableRemoved(parsed_name))] if *parsed_name == name));
}

#[test]
fn an_unrecognized_error_code_is_read_as_unknown_with_its_kind() {
    for (code, expected) in [("slot_missing", ErrorCode::SlotMissing), ("of_a_later_release", ErrorCode::Unknown)] {
        let line =
            find_first_release_line(r#"{"blocked""#).replace(r#""definite""#, &format!(r#""usage","code":"{code}""#));
        let Ok(StateRecord::Blocked(blocked)) = parse_record_value(line.as_bytes()) else {
            panic!("not a blocked record")
        };
        assert_eq!((blocked.error.code, blocked.error.kind), (expected, ErrorKind::Usage));
    }
}

#[test]
fn a_request_with_an_unknown_name_or_field_is_not_applied() {
    for json in [r#"{"request":"pause"}"#, r#"{"request":"wait","until":1}"#, "text"] {
        assert!(matches!(parse_request(json.as_bytes()), ControlRequest::Unknown(_)), "{json}");
    }
}

#[test]
fn a_newer_format_is_refused_with_any_fields() {
    let newer_format = format!(r#""format":{}"#, FORMAT_VERSION + 1);
    let checkpoint = find_first_release_line(r#"{"checkpoint""#).replace(r#""format":1"#, &newer_format);
    for json in [checkpoint, format!(r#"{{"checkpoint":{{{newer_format}}}}}"#)] {
        let error = parse_record_value(json.as_bytes()).unwrap_err();
        assert_eq!((error.code, error.kind), (ErrorCode::StateUnreadable, ErrorKind::Definite));
        assert!(error.cause.contains(&format!("format {}", FORMAT_VERSION + 1)), "{error}");
    }
}

fn build_pipeline(database_name: &str) -> Pipeline {
    let postgres = Some(format!("host=localhost user=app dbname='{database_name}'"));
    Pipeline::new(Config::default().with_flags(&GlobalFlags { postgres, ..GlobalFlags::default() }).unwrap()).unwrap()
}

#[test]
fn pipeline_names_and_lock_keys_are_stable() {
    for (database_name, expected) in [
        ("clinic", ("clinic", "clinic", 6617271252323137423)),
        ("my_clinic", ("my_clinic", "my_clinic", 1743755833343557051)),
        ("Clinic-2", ("Clinic-2", "clinic_2_dbb1188f", 4077325390310123390)),
        ("my clinic", ("my_clinic_2a89d2ee", "my_clinic_2a89d2ee", -5518882916752394042)),
    ] {
        let pipeline = build_pipeline(database_name);
        assert_eq!((pipeline.name.as_str(), pipeline.slot_name.as_str(), pipeline.get_lock_key()), expected);
    }
}

#[test]
fn topic_names_are_stable() {
    let own_topics = [get_state_topic, get_control_topic, get_outbox_topic].map(|get_topic| get_topic("clinic"));
    assert_eq!(own_topics, ["clinic.state", "clinic.control", "clinic.outbox"]);
    let table = TableName::new("public", "orders");
    assert_eq!(build_topic_name("clinic", &table), "clinic.public.orders");
    assert_eq!(build_hashed_topic_name("clinic", &table), "clinic.public.orders-bdb5d218f67a09fc");
    assert_eq!(build_topic_name("clinic", &TableName::new("Sales", "a b")), "clinic.Sales.a_b-ab7c7377346db9a3");
    let labels = [None, Some("eu"), Some("null"), Some("São Paulo")].map(build_tenant_label);
    assert_eq!(labels, ["null", "eu", "null-b785b6ec423c44e1", "S_o_Paulo-ac7c8da6ac9143cb"]);
}

#[test]
fn stored_hashes_are_stable() {
    assert_eq!(HmacKey::new(b"0123456789abcdef").compute_fingerprint(), "c139fe8a5e93e8af");
    let settings = [("max.compaction.lag.ms".into(), "84157973".into())].into();
    assert_eq!(CreatorStamp::from_settings(&settings), Some(CreatorStamp::new("clinic")));
}

#[test]
fn the_hashed_bytes_of_the_rules_are_stable() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("pgsluice.toml");
    let text =
        "[tables.a]\ncolumns = ['id']\nmask = { card = 'last:4' }\nwhere = 'id > 0'\n[tables.b]\nnever = ['ssn']";
    std::fs::write(&path, text).unwrap();
    let config = Config::from_flags(&GlobalFlags { config: Some(path), ..GlobalFlags::default() }).unwrap();
    let expected = concat!(
        r#"[[{"schema":"public","table":"a"},["id"],[],{"card":"last:4"},"id > 0"],"#,
        r#"[{"schema":"public","table":"b"},null,["ssn"],{},null]]"#,
    );
    assert_eq!(String::from_utf8(serialize_rules(&config)).unwrap(), expected);
}
