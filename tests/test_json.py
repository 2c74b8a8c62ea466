"""JSON topics, read with Python's parser: their bytes, and that every command and guarantee holds for them."""

import base64
import json

import pytest

from harness.foreign import delete_topic, produce_records
from harness.leaks import assert_no_leak
from harness.pipeline import Pipeline
from harness.records import HMAC_KEY, compute_hmac

JSON = '[messages]\nencoding = "json"\n'
DEBEZIUM = JSON + 'dialect = "debezium"\n'
FLAT = 'format = "flat"\n'
LOSSY_MODES = 'decimals = "double"\ntime_precision = "connect"\n'
FORMS = [
    pytest.param(JSON, id="envelope"),
    pytest.param(JSON + FLAT + "schemas = true\n", id="flat-with-schemas"),
    pytest.param(DEBEZIUM + FLAT + LOSSY_MODES + 'deletes = "null"\n', id="debezium-flat-lossy"),
    pytest.param(DEBEZIUM + "schemas = true\n", id="debezium-with-schemas", marks=pytest.mark.slow),
    pytest.param(JSON + FLAT, id="flat", marks=pytest.mark.slow),
]


def parse_payload(data):
    value = json.loads(data)
    return value["payload"] if isinstance(value, dict) and value.keys() == {"schema", "payload"} else value


def get_row(value):
    """Returns the row of an envelope or a flat value, or None for a delete."""
    if value is None or "source" in value:
        return value and value["after"]
    is_deleted = value.get("__deleted") in (True, "true")
    return None if is_deleted else {name: field for name, field in value.items() if not name.startswith("__")}


def replay_rows(pipeline, topic_suffix):
    """Returns the live rows by their `id`."""
    rows = {}
    for message in pipeline.topics.read_messages(topic_suffix):
        rows[message.key()] = message.value() and get_row(parse_payload(message.value()))
    return {row["id"]: row for row in rows.values() if row}


def count_records(pipeline):
    return sum(1 for _ in pipeline.topics.read_messages())


def start_pipeline(pipeline, config):
    pipeline.env["PGSLUICE_HMAC_KEY"] = HMAC_KEY
    pipeline.write_config(config)
    pipeline.start_process()
    pipeline.wait_until_caught_up()


def test_json_needs_no_registry_and_has_the_fields_of_the_avro_envelope(db, pipeline):
    db.execute_sql("""
        CREATE TABLE item (id int PRIMARY KEY, price numeric(6, 2), due date, "net pay" float8, tags text[]);
        INSERT INTO item VALUES (1, 12.34, '1970-01-03', 1e7, '{é😀,NULL}');
        CREATE PUBLICATION pub FOR TABLE item
    """)
    start_pipeline(pipeline, JSON + '[outbox]\nprefixes = ["claims"]\n')
    db.execute_sql("""
        INSERT INTO item (id, price) VALUES (2, 'NaN');
        DELETE FROM item WHERE id = 1;
        SELECT pg_logical_emit_message(true, 'claims', 'approved')
    """)
    pipeline.wait_until_caught_up()

    messages = sorted(pipeline.topics.read_messages("public.item"), key=lambda message: message.key())
    assert [message.key() for message in messages] == [b'{"id":1}'] * 3 + [b'{"id":2}']
    loaded, deleted, tombstone, created = (message.value() for message in messages)
    expected_row = r'{"id":1,"price":"BNI=","due":2,"net_pay":1.0E7,"tags":["é\uD83D\uDE00",null]}'
    assert loaded.startswith(f'{{"before":null,"after":{expected_row},"source":{{'.encode())
    assert list(json.loads(loaded)) == ["before", "after", "source", "op", "ts_ms", "unfit", "reread", "missing"]
    assert (json.loads(deleted)["op"], tombstone) == ("d", None)
    assert json.loads(created)["unfit"] == {"after.price": "NaN"}
    assert [bool(message.headers()) for message in messages] == [False, True, True, False]
    (message,) = (json.loads(message.value()) for message in pipeline.topics.read_messages("outbox"))
    assert (message["prefix"], base64.b64decode(message["content"])) == ("claims", b"approved")
    assert pipeline.name not in pipeline.fetch_page("/subjects")[1]

    lines = [json.loads(line) for line in pipeline.run_command("tail", "item", "--json").stdout.splitlines()]
    rows = [line["value"]["after"] for line in lines if line["value"] and line["value"]["after"]]
    assert {"id": 1, "price": "12.34", "due": "1970-01-03", "net pay": 1e7, "tags": ["é😀", None]} in rows
    assert {row["price"] for row in rows} == {"12.34", "NaN"}
    assert "approved" in pipeline.run_command("tail", "--outbox").stdout
    schema = json.loads(pipeline.run_command("schema", "item").stdout)
    assert schema["name"] == f"{pipeline.name}.public.item.Envelope"
    assert [field["type"] for field in schema["fields"][1]["fields"]] == ["int32", "bytes", "int32", "double", "array"]
    pipeline.assert_command_fails("schema item --for flink", "argument_invalid", "public.item", exit_code=2)


@pytest.mark.parametrize("config", FORMS)
def test_repairs_sweeps_and_verify_compare_json_topics(db, pipeline, config):
    db.execute_sql("""
        CREATE TABLE item (
            id int PRIMARY KEY, total numeric(30, 4), seen timestamp, email text, secret text, search tsquery
        );
        INSERT INTO item SELECT g, 1e24 + g, '2024-01-01 00:00:00.123456', 'private' || g, 'private', 'a'
        FROM generate_series(1, 20) g;
        INSERT INTO item (id, total, seen) VALUES (21, 'NaN', 'infinity');
        CREATE TABLE scratch (id int PRIMARY KEY);
        INSERT INTO scratch VALUES (1), (2);
        CREATE PUBLICATION pub FOR TABLE item, scratch
    """)
    start_pipeline(pipeline, config + '[tables.scratch]\n[tables.item]\nnever = ["secret"]\nmask.email = "hmac"\n')
    # The key's bytes keep the column's first name.
    db.execute_sql("DELETE FROM item WHERE id = 1; ALTER TABLE scratch RENAME id TO code; TRUNCATE scratch")
    pipeline.wait_until_caught_up()
    assert replay_rows(pipeline, "public.scratch") == {}
    record_count = count_records(pipeline)

    db.execute_sql("ALTER TABLE item ALTER id TYPE int USING CASE id WHEN 2 THEN 102 ELSE id END")
    pipeline.wait_until_caught_up()
    rows = replay_rows(pipeline, "public.item")
    assert rows.keys() == {*range(3, 22), 102}
    assert rows[102]["email"] == compute_hmac("private2")
    assert count_records(pipeline) == record_count + 3, "expected one row, one delete and its tombstone"
    assert_no_leak(pipeline, {"verify": "public.item", "tail": "delete", "schema item": "email"}, has_subjects=False)

    first = next(message for message in pipeline.topics.read_messages("public.item") if b":3}" in message.key())
    altered_value = first.value().replace(rows[3]["email"].encode(), b"altered")
    produce_records(pipeline, "public.item", (first.key(), altered_value))
    assert "id=3" in pipeline.run_command("verify", exit_code=3).stdout


@pytest.mark.parametrize("config", [JSON, pytest.param(DEBEZIUM + FLAT, marks=pytest.mark.slow)])
def test_an_archived_row_takes_its_toast_values_from_its_earlier_json_record(db, pipeline, config):
    db.execute_sql("""
        CREATE TABLE doc (id int PRIMARY KEY, n int, body text, scan bytea, token text);
        ALTER TABLE doc ALTER body SET STORAGE EXTERNAL, ALTER scan SET STORAGE EXTERNAL;
        ALTER TABLE doc ALTER token SET STORAGE EXTERNAL;
        INSERT INTO doc VALUES (1, 0, repeat('"é', 3000), repeat('s', 3000)::bytea, repeat('t', 3000));
        CREATE PUBLICATION pub FOR TABLE doc
    """)
    start_pipeline(pipeline, config + '[tables.doc]\narchive = true\nmask.token = "hmac"\n')
    db.execute_sql("UPDATE doc SET n = 1; UPDATE doc SET n = 2; TRUNCATE doc")
    pipeline.wait_until_caught_up()
    scan, token = base64.b64encode(b"s" * 3000).decode(), compute_hmac("t" * 3000)
    assert replay_rows(pipeline, "public.doc") == {
        1: {"id": 1, "n": 2, "body": '"é' * 3000, "scan": scan, "token": token}
    }


def test_a_new_encoding_is_refused_until_the_topic_is_purged(db, pipeline, item_table):
    start_pipeline(pipeline, JSON + FLAT)
    pipeline.terminate_process()
    pipeline.write_config(DEBEZIUM + 'key_encoding = "string"\n')
    pipeline.start_process()
    pipeline.wait_until_blocked("incompatible_table_change", "public.item", "resync public.item --purge")
    pipeline.run_command("resync", "item", "--purge")
    pipeline.wait_until_caught_up()
    messages = list(pipeline.topics.read_messages())
    assert sorted(message.key() for message in messages) == sorted(b"Struct{id=%d}" % key for key in range(1, 101))
    assert all(dict(message.headers())["pgsluice.cause"] == b"load" for message in messages)
    db.execute_sql("TRUNCATE item")
    pipeline.wait_until_caught_up()
    deletes = [json.loads(message.value()) for message in pipeline.topics.read_messages() if message.value()]
    assert {value["before"]["id"] for value in deletes if value["op"] == "d"} == set(range(1, 101))


def test_a_moved_key_is_named_in_a_header_only_within_its_tenant(db, pipeline):
    db.execute_sql("""
        CREATE TABLE note (id int, tenant text, PRIMARY KEY (id, tenant));
        INSERT INTO note VALUES (1, 'a'), (2, 'a');
        CREATE PUBLICATION pub FOR TABLE note
    """)
    start_pipeline(pipeline, DEBEZIUM + '[tables.note]\ntopic = "{name}.{tenant}.{table}"\n')
    db.execute_sql("UPDATE note SET id = 3 WHERE id = 1; UPDATE note SET tenant = 'b' WHERE id = 2")
    pipeline.wait_until_caught_up()
    key_headers = {
        (json.loads(message.key())["id"], name, value)
        for message in pipeline.topics.read_messages()
        for name, value in message.headers()
        if name.endswith("key")
    }
    assert key_headers == {
        (1, "__debezium.newkey", b'{"id":3,"tenant":"a"}'),
        (3, "__debezium.oldkey", b'{"id":1,"tenant":"a"}'),
    }
    pipeline.run_command("verify")


def test_a_null_directly_after_drop_not_null_stays_null(db, pipeline):
    db.execute_sql("CREATE TABLE item (id int PRIMARY KEY, n int NOT NULL); CREATE PUBLICATION pub FOR TABLE item")
    start_pipeline(pipeline, DEBEZIUM)
    db.execute_sql("ALTER TABLE item ALTER n DROP NOT NULL; INSERT INTO item VALUES (1, NULL)")
    pipeline.wait_until_caught_up()
    assert [json.loads(message.value())["after"] for message in pipeline.topics.read_messages()] == [
        {"id": 1, "n": None}
    ]


def test_another_pipeline_does_not_take_a_flat_json_topic(db, brokers, pipeline, item_table):
    config = f'{JSON}{FLAT}[tables.item]\ntopic = "{pipeline.name}.items"\n'
    start_pipeline(pipeline, config)
    with Pipeline(db, brokers, f"{pipeline.name}_other") as other:
        other.write_config(config)
        other.start_process()
        other.wait_for_state("blocked", code="topic_foreign", cause=f"the pipeline {pipeline.name}")
    assert count_records(pipeline) == 100


def test_json_records_show_a_mask_that_was_lost_with_the_state(db, pipeline):
    db.execute_sql("""
        CREATE TABLE login (id int PRIMARY KEY, due date, token bytea);
        INSERT INTO login VALUES (1, now(), 'private');
        CREATE PUBLICATION pub FOR TABLE login
    """)
    config = JSON + FLAT + '[tables.login]\nmask.token = "hmac"\n'
    start_pipeline(pipeline, config)
    pipeline.terminate_process()
    delete_topic(pipeline, "state")
    pipeline.write_config(JSON + FLAT)
    pipeline.start_process()
    pipeline.wait_for_state("blocked")
    pipeline.run_command("resync", "--all", "--adopt-slot", pipeline.name)
    cause = pipeline.wait_for_log_event("columns_unconfirmed")["cause"]
    assert ("token" in cause, "due" in cause) == (True, False)
    pipeline.wait_for_state("streaming")
    assert not any(
        base64.b64encode(b"private") in (message.value() or b"") for message in pipeline.topics.read_messages()
    )


@pytest.mark.parametrize(
    ("settings", "identifier"),
    [('key_field = "label"', "key_field"), (FLAT + 'add_fields = ["source.tabel"]', "source.tabel")],
)
def test_a_setting_that_names_no_field_is_refused(pipeline, item_table, settings, identifier):
    pipeline.write_config(f"{JSON}{settings}\n")
    pipeline.assert_command_fails("run --until-caught-up", "config_invalid", identifier, exit_code=2)
