"""`verify` reports every injected difference, and no false positive."""

import io
import json
import random
import subprocess
import threading
from contextlib import contextmanager

import fastavro
import pytest
from confluent_kafka import Producer

import replay
from harness.consistency import assert_topics_match_tables
from harness.errors import parse_log_events
from harness.process import wait_until
from harness.terminal import run_on_terminal
from test_replay import CASES, get_min_version, get_shared_version

DIFFERENCE_KINDS = ("missing", "surplus", "altered")
QUICK_CASES = ("columns-reshaped", "filter-list-toast", "keyless-ddl", "numeric-nan-infinity", "partition-tree-root")


def run_verify(pipeline, *arguments, exit_code=0):
    tables = json.loads(pipeline.run_command("verify", "--json", *arguments, exit_code=exit_code).stdout)["tables"]
    return {table["table"].removeprefix("public."): table for table in tables}


def get_difference_counts(table):
    return tuple(table[kind]["count"] for kind in DIFFERENCE_KINDS)


class RecordInjector:
    """Writes records directly to a table's topic, with Confluent's producer and fastavro."""

    def __init__(self, pipeline, table):
        self.decoder = replay.AvroDecoder(pipeline.registry_url)
        self.template = next(pipeline.topics.read_messages(f"public.{table}"))
        self.producer = Producer({"bootstrap.servers": pipeline.topics.brokers, "partitioner": "murmur2"})

    def inject_row(self, **columns):
        self.inject_record(columns.get("id"), self.copy_record(self.template.value(), after=columns))

    def inject_record(self, row_id, value):
        key = self.template.key() and self.copy_record(self.template.key(), id=row_id)
        self.producer.produce(self.template.topic(), value, key)
        assert self.producer.flush(30) == 0

    def copy_record(self, framed, **fields):
        record, schema = self.decoder.decode_message(framed)
        body = io.BytesIO()
        fastavro.schemaless_writer(body, schema, record | fields)
        return framed[:5] + body.getvalue()


@contextmanager
def run_concurrent_writes(db, generate_statement):
    """Runs the result of `generate_statement()` in a loop on another connection during the block."""
    stop, row_counts = threading.Event(), []

    def run_writes():
        with db.open_connection() as session:
            while not stop.is_set():
                row_counts.append(session.execute(generate_statement()).rowcount)

    thread = threading.Thread(target=run_writes)
    thread.start()
    try:
        yield
        assert row_counts, "nothing was written"
        assert thread.is_alive(), "a write failed"
    finally:
        stop.set()
        thread.join()


def test_verify_names_injected_keys_under_writes_and_resync_repairs_them(db, item_table, pipeline):
    pipeline.write_config("topics.partitions = 3")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert "100 rows in 1 table: no difference." in pipeline.run_command("verify").stdout
    injector = RecordInjector(pipeline, "item")
    injector.inject_record(5, None)
    injector.inject_row(id=500, label="injected")
    injector.inject_row(id=7, label="injected")
    injector.inject_record(8, b"not Avro")

    with run_concurrent_writes(db, lambda: "UPDATE item SET label = random() WHERE id > 90"):
        report = run_verify(pipeline, exit_code=3)["item"]
        stdout = pipeline.run_command("verify", "item", exit_code=3).stdout
    assert [sorted(key["id"] for key in report[kind]["keys"]) for kind in DIFFERENCE_KINDS] == [[5], [500], [7, 8]]
    assert {"DIFFERS", "public.item,", "id=5", "id=500", "id=7"} <= set(stdout.split())
    assert "injected" not in stdout + json.dumps(report)
    assert "item 7" not in stdout + json.dumps(report)

    pipeline.run_command("resync", "item", "--purge")
    assert get_difference_counts(run_verify(pipeline)["item"]) == (0, 0, 0)
    assert_topics_match_tables(pipeline)


def test_a_keyless_table_is_compared_as_a_multiset(db, pipeline):
    db.execute_sql("""
        CREATE TABLE log (n int); ALTER TABLE log REPLICA IDENTITY FULL; INSERT INTO log VALUES (0);
        CREATE PUBLICATION pub FOR TABLE log
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.run_psql("TRUNCATE log; INSERT INTO log VALUES (1), (1), (2), (3); UPDATE log SET n = 4 WHERE n = 3;")
    assert get_difference_counts(run_verify(pipeline)["log"]) == (0, 0, 0)

    injector = RecordInjector(pipeline, "log")
    injector.inject_row(n=1)
    injector.inject_record(None, injector.copy_record(injector.template.value(), op="d", before={"n": 2}, after=None))
    assert get_difference_counts(run_verify(pipeline, exit_code=3)["log"]) == (1, 1, 0)
    pipeline.run_command("resync", "log")
    assert get_difference_counts(run_verify(pipeline)["log"]) == (0, 0, 0)


@pytest.mark.slow
def test_concurrent_writes_cause_no_false_positive(db, pipeline, seed):
    db.execute_sql("""
        CREATE TABLE item (id int PRIMARY KEY, n int, large text, secret text DEFAULT 'private');
        ALTER TABLE item ALTER large SET STORAGE EXTERNAL;
        INSERT INTO item SELECT g, 0, CASE WHEN g < 3 THEN repeat('x', 5000) END FROM generate_series(1, 30000) g;
        CREATE TABLE log (n int, price numeric(4, 1)); ALTER TABLE log REPLICA IDENTITY FULL;
        INSERT INTO log SELECT g % 500, 'NaN' FROM generate_series(1, 1000) g;
        CREATE PUBLICATION pub FOR TABLE item (id, n, large) WHERE (id < 25000), log
    """)
    pipeline.write_config("topics.partitions = 2")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    rng = random.Random(seed)

    def generate_statement():
        key, other_key = rng.randrange(3, 30000), rng.randrange(3, 30000)
        return rng.choice(
            [
                "UPDATE item SET n = n + 1 WHERE id IN (1, 3)",
                f"UPDATE item SET large = repeat('{key}', 5000) WHERE id = 1",
                f"UPDATE item SET n = n + 1 WHERE id BETWEEN {key} AND {key + 5}",
                f"DELETE FROM item WHERE id = {key}",
                f"INSERT INTO item VALUES ({key}, 0) ON CONFLICT DO NOTHING",
                f"DELETE FROM item WHERE id = {other_key}; UPDATE item SET id = {other_key} WHERE id = {key}",
                f"UPDATE log SET n = {other_key % 500} WHERE n = {key % 500}",
                f"DELETE FROM log WHERE n = {key % 500}; INSERT INTO log VALUES ({other_key % 500}, 1), (1, 'NaN')",
            ]
        )

    with run_concurrent_writes(db, generate_statement):
        for _ in range(4):
            report = run_verify(pipeline)
            assert get_difference_counts(report["item"]) == get_difference_counts(report["log"]) == (0, 0, 0)
            assert 15000 < report["item"]["rows"] < 26000


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE item ADD flag int DEFAULT 1",
        "VACUUM FULL item",
        "TRUNCATE item",
        "ALTER PUBLICATION pub SET TABLE item WHERE (id < 10)",
    ],
)
def test_ddl_during_verify_causes_a_retry(db, item_table, pipeline, change):
    db.execute_sql("INSERT INTO item SELECT g, repeat('x', 100) FROM generate_series(101, 6000) g")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.write_config("load.max_rows_per_second = 1500")
    pipeline.env["PGAPPNAME"] = "verifier"
    with pipeline.spawn_command("verify", stdout=subprocess.PIPE, stderr=subprocess.PIPE) as verifier:
        between_chunks = """SELECT count(*) FROM pg_stat_activity
                            WHERE datname = %s AND application_name = 'verifier' AND query = 'COMMIT'"""
        wait_until(lambda: db.query_value(between_chunks, db.name), "the first chunk", 60, poll_interval=0.01)
        db.execute_sql(change)
        stdout, stderr = verifier.communicate(timeout=120)
    assert verifier.returncode == 0, stdout + stderr
    assert any(
        event["event"] == "verify_retrying" and "public.item" in str(event)
        for event in parse_log_events(stderr.decode())
    )


@pytest.mark.parametrize(
    ("settings", "publish", "change", "expected_text"),
    [
        ("tables.item.archive = true", "", "TRUNCATE item", "100 surplus, which is allowed: archive"),
        ("tables.item.load = false", "", "DELETE FROM item WHERE id = 1", "99 missing, which is allowed: load"),
        ("", "insert, update", "DELETE FROM item WHERE id = 1", "1 surplus, which is allowed: deletes"),
        ("tables.item.archive = true", "insert, update, delete", "TRUNCATE item", "100 surplus, which is allowed"),
        ("", "insert, delete, truncate", "UPDATE item SET label = ''", "100 altered, which is allowed: updates"),
    ],
)
def test_a_difference_that_the_settings_allow_is_reported_and_passes(
    db, item_table, pipeline, settings, publish, change, expected_text
):
    if publish:
        db.execute_sql(f"ALTER PUBLICATION pub SET (publish = '{publish}')")
    pipeline.write_config(settings)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql(change)
    assert expected_text in pipeline.run_command("verify").stdout


def test_a_stale_table_is_compared_and_the_list_of_keys_is_bounded(db, item_table, pipeline):
    db.execute_sql("INSERT INTO item SELECT generate_series(101, 300)")
    pipeline.write_config('tables.item.reload = "manual"')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("ALTER TABLE item ADD flag int DEFAULT 1")
    report = run_verify(pipeline, exit_code=3)["item"]
    assert (get_difference_counts(report), len(report["altered"]["keys"])) == ((0, 0, 300), 100)
    exit_code, output = run_on_terminal(pipeline, "verify")
    assert exit_code == 3
    assert "it is stale: a column was added" in output
    assert "and 290 more" in output
    assert "waiting for the pipeline" in output


def test_verify_fails_if_the_pipeline_is_not_running(item_table, pipeline):
    pipeline.assert_command_fails("verify", "pipeline_not_found", pipeline.name)
    pipeline.run_command("run", "--until-caught-up")
    pipeline.assert_command_fails("verify", "pipeline_not_running")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.stem, marks=[] if case.stem in QUICK_CASES else [pytest.mark.slow])
        for case in CASES
        if get_min_version(case) <= get_shared_version()
    ],
)
def test_no_replay_case_causes_a_false_positive(db, pipeline, case):
    setup, changes = case.read_text().split("\n-- changes\n")
    # A case may recreate its database.
    db.connection.close()
    db.run_psql(setup)
    pipeline.write_config(replay.parse_config(setup))
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.run_psql(changes)
    assert run_verify(pipeline)
