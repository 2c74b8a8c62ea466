"""The flat format, the `timestamps` setting and the outbox, read with fastavro."""

import json

import pytest

from harness.database import Database
from harness.pipeline import Pipeline
from harness.postgres import Postgres
from harness.process import wait_until

FLAT_CONFIG = '[messages]\nformat = "flat"\n'
OUTBOX_CONFIG = '[outbox]\nprefixes = ["order", "audit"]\n'
NOON_MS = 1_704_110_400_000


def read_values(pipeline, topic):
    return [event.value for event in pipeline.read_events(topic) if event.value]


def select_fields(records, *fields):
    return [tuple(record[field] for field in fields) for record in records]


def test_flat_rows_carry_all_envelope_fields_and_are_swept_and_verified(db, pipeline, registry):
    db.execute_sql("""
        CREATE TABLE doc (id int PRIMARY KEY, __op text, price numeric(5,2), body text);
        ALTER TABLE doc ALTER body SET STORAGE EXTERNAL;
        INSERT INTO doc VALUES (1, 'mine', 'NaN', repeat('x', 9000)), (2, NULL, 2, repeat('y', 9000)), (3, NULL, 3, '');
        CREATE TABLE note (line text);
        ALTER TABLE note REPLICA IDENTITY FULL;
        INSERT INTO note VALUES ('a'), ('a');
        CREATE PUBLICATION pub FOR TABLE doc, note
    """)
    pipeline.write_config(FLAT_CONFIG)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("UPDATE doc SET price = 1 WHERE id = 1; UPDATE note SET line = 'b' WHERE ctid = '(0,1)'")
    db.execute_sql("UPDATE doc SET price = 9 WHERE id = 2; DELETE FROM doc WHERE id = 2")
    pipeline.wait_until_caught_up()
    pipeline.run_command("verify")
    db.execute_sql("TRUNCATE doc, note; INSERT INTO doc VALUES (3, NULL, 'NaN'); INSERT INTO note VALUES ('c')")
    pipeline.wait_until_caught_up()
    pipeline.run_command("verify")

    docs = sorted(read_values(pipeline, "public.doc"), key=lambda row: (row["id"], row["__position"]))
    assert select_fields(docs, "id", "__op", "__deleted", "__cause", "__unfit", "__reread", "__missing") == [
        (1, "r", False, "load", {"price": "NaN"}, None, None),
        (1, "u", False, "change", None, ["body"], None),
        (1, "d", True, "truncate", None, None, None),
        (2, "r", False, "load", None, None, None),
        (2, "u", False, "change", None, None, ["body"]),
        (2, "d", True, "change", None, None, None),
        (3, "r", False, "load", None, None, None),
        (3, "c", False, "change", {"price": "NaN"}, None, None),
    ]
    assert docs[0]["__op_2"] == "mine"
    notes = select_fields(read_values(pipeline, "public.note"), "__op", "line")
    assert notes == [("r", "a"), ("r", "a"), ("d", "a"), ("c", "b"), ("t", None), ("c", "c")]

    lines = pipeline.run_command("tail", "doc").stdout
    assert "load    id=1 __op_2=mine price=NaN body=xxx" in lines
    assert "delete  id=1  (truncate)" in lines
    assert '(missing: ["body"])' in lines
    first = json.loads(pipeline.run_command("tail", "note", "--json").stdout.splitlines()[0])
    assert select_fields([first["value"]], "line", "__op", "__deleted") == [("a", "r", False)]
    fields = json.loads(pipeline.run_command("schema", "doc").stdout)["fields"]
    assert [field["name"] for field in fields] == list(docs[0])


def test_timestamps_change_by_a_reload_under_the_same_keys(db, pipeline, registry):
    db.execute_sql("""
        CREATE TABLE tick (at timestamptz PRIMARY KEY, clock time, local timestamp[]);
        INSERT INTO tick VALUES ('2024-01-01 12:00:00.001Z', '00:00:01.5', '{"1969-12-31 23:59:59.9995"}'),
                                ('2024-01-01 12:00:00.001002Z', NULL, NULL), ('infinity', '24:00', '{}');
        CREATE TABLE plain (id int PRIMARY KEY);
        INSERT INTO plain VALUES (1);
        CREATE PUBLICATION pub FOR TABLE tick, plain
    """)

    def load_with_timestamps(timestamps):
        pipeline.write_config(
            f'[tables.tick]\ntimestamps = "{timestamps}"\n[tables.plain]\ntimestamps = "{timestamps}"'
        )
        plan = pipeline.run_command("plan").stdout
        assert plan.count("because `timestamps` changes") == (timestamps != "micros")
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        pipeline.run_command("verify")
        pipeline.terminate_process()
        latest = {event.key["at"]: event.value for event in pipeline.read_events("public.tick")}
        return [(latest[key]["after"], latest[key]["unfit"]) for key in sorted(latest)]

    assert load_with_timestamps("micros")[0] == (
        {"at": NOON_MS * 1000 + 1000, "clock": 1_500_000, "local": [-500]},
        None,
    )
    assert load_with_timestamps("millis") == [
        ({"at_2": NOON_MS + 1, "clock_2": 1500, "local_2": [-1]}, {"after.local": '{"1969-12-31 23:59:59.9995"}'}),
        ({"at_2": NOON_MS + 1, "clock_2": None, "local_2": None}, {"after.at": "2024-01-01 12:00:00.001002+00"}),
        (
            {"at_2": 253_402_300_799_999, "clock_2": None, "local_2": []},
            {"after.at": "infinity", "after.clock": "24:00:00"},
        ),
    ]
    assert load_with_timestamps("text")[::2] == [
        (
            {"at_3": "2024-01-01 12:00:00.001+00", "clock_3": "00:00:01.5", "local_3": ["1969-12-31 23:59:59.9995"]},
            None,
        ),
        ({"at_3": "infinity", "clock_3": "24:00:00", "local_3": []}, None),
    ]
    assert len({message.key() for message in pipeline.topics.read_messages("public.tick")}) == 3
    assert len(read_values(pipeline, "public.plain")) == 1


def test_a_new_format_is_refused_until_the_topic_is_purged(db, pipeline, item_table, registry):
    pipeline.write_config("")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    keys = {message.key() for message in pipeline.topics.read_messages()}
    pipeline.write_config(FLAT_CONFIG)
    plan = pipeline.run_command("plan").stdout
    assert "it blocks the pipeline" in plan
    assert "warning[incompatible_table_change]: `run` would stop: the `format` of public.item" in plan
    db.execute_sql("UPDATE item SET label = 'new' WHERE id = 1")
    pipeline.wait_until_blocked("incompatible_table_change", "`format` of public.item", "resync public.item --purge")
    assert all("after" in value for value in read_values(pipeline, "public.item"))

    pipeline.run_command("resync", "item", "--purge")
    pipeline.assert_command_fails("wait", "registry_schema_rejected", "public.item-value", "compatibility level")
    del registry.subjects[f"{pipeline.name}.public.item-value"]
    pipeline.wait_until_caught_up()
    pipeline.run_command("verify")
    assert {value["id"] for value in read_values(pipeline, "public.item")} == set(range(1, 101))
    assert {message.key() for message in pipeline.topics.read_messages()} == keys


def test_logical_messages_with_a_configured_prefix_are_sent_once_in_transaction_order(db, pipeline, item_table):
    pipeline.write_config(OUTBOX_CONFIG)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.run_psql(r"""
        BEGIN;
        INSERT INTO item VALUES (101);
        SELECT pg_logical_emit_message(true, 'order', 'placed'), pg_logical_emit_message(true, 'order2', 'private');
        INSERT INTO item VALUES (102);
        COMMIT;
        BEGIN;
        SELECT pg_logical_emit_message(true, 'order', 'private'), pg_logical_emit_message(false, 'private', 'private');
        SELECT pg_logical_emit_message(false, 'audit', '\xff00'::bytea);
        ROLLBACK;
    """)
    pipeline.wait_until_caught_up()
    pipeline.kill_process()
    db.execute_sql("SELECT pg_logical_emit_message(true, 'order', 'alone')")
    pipeline.start_process()
    pipeline.wait_until_caught_up()

    messages = read_values(pipeline, "outbox")
    assert select_fields(messages, "prefix", "content") == [
        ("order", b"placed"),
        ("audit", b"\xff\0"),
        ("order", b"alone"),
    ]
    rows = {value["after"]["id"]: value["source"] for value in read_values(pipeline, "public.item")}
    sources = [rows[101], messages[0]["source"], rows[102], messages[1]["source"], messages[2]["source"]]
    positions = [source["position"] for source in sources]
    assert positions == sorted(set(positions))
    assert [source["txId"] for source in sources[:4]] == [rows[101]["txId"]] * 3 + [None]
    assert "private" not in pipeline.read_log()
    assert 'one of ["order", "audit"]' in pipeline.run_command("plan").stdout

    lines = [line.split("  ", 1)[1] for line in pipeline.run_command("tail", "--outbox").stdout.splitlines()]
    assert lines[:2] == ["outbox  prefix=order content=placed", r'outbox  prefix=audit content="\\xff00"']
    assert "content=alone" in pipeline.run_command("tail").stdout
    pipeline.terminate_process()
    pipeline.run_command("teardown", "--topics", "--yes")
    wait_until(lambda: not pipeline.topics.list_partitions(), "the topics to be deleted")


@pytest.mark.slow
def test_a_split_transaction_resumes_at_the_right_message(db, pipeline, item_table):
    message_count, limit_config = 520_000, '[kafka.properties]\n"message.max.bytes" = 1000000\n'
    pipeline.write_config(OUTBOX_CONFIG + limit_config)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    # The last message blocks the pipeline, after the first part of its transaction is committed.
    db.execute_sql(f"""
        SELECT pg_logical_emit_message(true, 'other', 'private');
        SELECT count(pg_logical_emit_message(true, 'order', g::text)) FROM generate_series(1, {message_count}) g;
        SELECT pg_logical_emit_message(true, 'audit', repeat('x', 1100000))
    """)
    pipeline.assert_command_fails("wait", "record_too_large", 'prefix "audit"')
    pipeline.kill_process()
    assert next(pipeline.topics.read_messages("outbox"), None), "no part was committed"
    pipeline.write_config('[outbox]\nprefixes = ["order", "other"]\n' + limit_config)
    pipeline.start_process()
    pipeline.wait_until_caught_up()

    # The content's zigzag-encoded length follows the 5-byte header and the prefix.
    framed = (message.value() for message in pipeline.topics.read_messages("outbox"))
    assert [int(value[12 : 12 + value[11] // 2]) for value in framed] == list(range(1, message_count + 1))


def test_an_outbox_is_refused_on_postgresql_13(brokers):
    with Postgres(13) as server, Database(server.url) as db, Pipeline(db, brokers) as pipeline:
        db.execute_sql("CREATE TABLE item (id int PRIMARY KEY); CREATE PUBLICATION pub FOR TABLE item")
        pipeline.write_config(OUTBOX_CONFIG)
        pipeline.assert_command_fails("run", "outbox_unsupported", "14", exit_code=2)
        assert db.list_slots() == []
