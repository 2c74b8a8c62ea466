"""Reading every topic up to a complete watermark gives one state of the database."""

import json
import random
import time
from itertools import pairwise
from urllib.parse import urlsplit

import pytest
from confluent_kafka.admin import ConfigResource, ResourceType

from harness.database import Database
from harness.foreign import produce_records
from harness.postgres import Postgres
from harness.proxy import Proxy
from harness.standby import start_standby_pipeline
from harness.transfers import TOTAL, TRANSFER_SCHEMA, TRANSFER_TABLES, run_transfers
from harness.watermarks import (
    compute_transfer_totals,
    list_offset_errors,
    read_positioned_records,
    read_watermarks,
    replay_at_watermarks,
    wait_for_watermark,
)

CONFIG = 'watermarks.interval = "100ms"\n'
PUBLISHED_TRANSFER_SCHEMA = f"{TRANSFER_SCHEMA} CREATE PUBLICATION pub FOR TABLE checking, savings"
# The stream shows only the half that is in `checking`, so the total is wrong until `savings` is repaired.
TRANSFER_BY_REWRITE = """
    LOCK checking, savings;
    INSERT INTO checking AS account SELECT 1, -count(*) FROM savings
        ON CONFLICT (id) DO UPDATE SET balance = account.balance + excluded.balance;
    ALTER TABLE savings ALTER balance TYPE bigint USING balance + 1
"""
THROTTLED_BYTES_PER_SECOND = 1_000_000


class ThrottledProxy(Proxy):
    def _receive_response(self, connection):
        response = super()._receive_response(connection)
        time.sleep(len(response) / THROTTLED_BYTES_PER_SECOND)
        return response


@pytest.fixture
def throttled_postgres(db, pipeline):
    """Makes a backlog last for seconds, however fast the machine."""
    with ThrottledProxy(urlsplit(db.url).port) as proxy:
        pipeline.flags["--postgres"] = f"postgres://postgres@{proxy.address}/{db.name}"
        yield


@pytest.fixture
def transfer_tables(db):
    db.execute_sql(PUBLISHED_TRANSFER_SCHEMA)


def assert_watermarks_are_consistent(pipeline):
    record_count = len(list(pipeline.topics.read_messages("watermarks")))
    watermarks = read_watermarks(pipeline)
    totals = compute_transfer_totals(pipeline, watermarks)
    assert totals
    assert [(watermark, total) for watermark, total in totals if total != TOTAL] == []
    records = [it for table in TRANSFER_TABLES for it in read_positioned_records(pipeline, f"public.{table}")]
    assert list_offset_errors(watermarks, records) == []
    assert all(old.lsn <= new.lsn for old, new in pairwise(watermarks))
    assert len(watermarks) >= record_count, "a position has decreased"
    return watermarks


@pytest.mark.usefixtures("transfer_tables")
@pytest.mark.parametrize(
    ("delivery", "encoding", "kill_count"),
    [
        ("transactional", "avro", 2),
        ("idempotent", "json", 2),
        pytest.param("transactional", "json", 10, marks=pytest.mark.slow),
        pytest.param("idempotent", "avro", 10, marks=pytest.mark.slow),
    ],
)
def test_the_total_is_right_through_kills_and_ddl(db, pipeline, seed, delivery, encoding, kill_count):
    pipeline.write_config(
        f'{CONFIG}kafka.delivery = "{delivery}"\nmessages.encoding = "{encoding}"\ntopics.partitions = 3'
    )
    rng = random.Random(seed)
    with run_transfers(db.url, seed):
        pipeline.start_process()
        wait_for_watermark(pipeline)
        for _ in range(kill_count):
            db.execute_sql(TRANSFER_BY_REWRITE)
            time.sleep(rng.uniform(0.1, 0.5))
            pipeline.kill_process()
            pipeline.start_process()
            wait_for_watermark(pipeline)
    wait_for_watermark(pipeline)

    watermarks = assert_watermarks_are_consistent(pipeline)
    assert len(pipeline.find_log_events("reload_scheduled", table="savings")) >= kill_count
    assert sum(watermark.has_all_offsets for watermark in watermarks) > kill_count


@pytest.mark.usefixtures("transfer_tables")
def test_ddl_without_an_event_makes_its_topic_incomplete_at_once(db, pipeline):
    pipeline.write_config(f'{CONFIG}tables.savings.reload = "manual"\n[tables.checking]')
    pipeline.start_process()
    wait_for_watermark(pipeline)
    db.execute_sql(TRANSFER_BY_REWRITE)
    stale = wait_for_watermark(pipeline, lambda watermark: True)
    assert stale.incomplete_topics == {f"{pipeline.name}.public.savings"}
    pipeline.run_command("resync", "savings")
    wait_for_watermark(pipeline)
    assert_watermarks_are_consistent(pipeline)


@pytest.mark.usefixtures("transfer_tables", "throttled_postgres")
@pytest.mark.parametrize("delivery", ["transactional", pytest.param("idempotent", marks=pytest.mark.slow)])
def test_the_last_watermark_is_repeated_during_a_split_transaction(db, pipeline, delivery):
    db.execute_sql("CREATE TABLE filler (id int PRIMARY KEY, text text); ALTER PUBLICATION pub ADD TABLE filler")
    pipeline.write_config(
        f'{CONFIG}kafka.delivery = "{delivery}"\nkafka.properties = {{ "transaction.timeout.ms" = "4000" }}'
    )
    pipeline.start_process()
    wait_for_watermark(pipeline)
    db.execute_sql("""
        UPDATE checking SET balance = balance - 500 WHERE id = 1;
        INSERT INTO filler SELECT generate_series(1, 3000), repeat('x', 1000);
        UPDATE savings SET balance = balance + 500 WHERE id = 1
    """)
    pipeline.process.wait_until(lambda: any(pipeline.read_events("public.filler")), "the transaction's first part")
    last_watermarks = read_watermarks(pipeline)[-2:]
    assert last_watermarks[0].position == last_watermarks[1].position
    pipeline.kill_process()
    pipeline.start_process()
    wait_for_watermark(pipeline)

    watermarks = assert_watermarks_are_consistent(pipeline)
    repetitions = [(old, new) for old, new in pairwise(watermarks) if new.position == old.position]
    assert repetitions
    for old, new in repetitions:
        assert (new.lsn, new.commit_time_us, new.listed_offsets) == (old.lsn, old.commit_time_us, {})
        assert new.write_time_us > old.write_time_us


@pytest.mark.slow
@pytest.mark.usefixtures("throttled_postgres")
def test_a_missing_value_is_awaited_also_after_a_restart(db, pipeline):
    db.execute_sql("""
        CREATE TABLE note (id int PRIMARY KEY, version int, body text);
        ALTER TABLE note ALTER body SET STORAGE EXTERNAL;
        INSERT INTO note VALUES (1, 0, repeat('x', 9000));
        CREATE TABLE filler (id serial PRIMARY KEY, text text);
        CREATE PUBLICATION pub FOR TABLE note, filler
    """)
    pipeline.write_config(f'{CONFIG}messages.encoding = "json"')
    pipeline.start_process()
    wait_for_watermark(pipeline)
    pipeline.terminate_process()
    db.execute_sql("UPDATE note SET version = 1")
    for _ in range(100):
        db.execute_sql("INSERT INTO filler (text) SELECT repeat('x', 1000) FROM generate_series(1, 50)")
    db.execute_sql("DELETE FROM note")
    topic, watermark_count = f"{pipeline.name}.public.note", len(read_watermarks(pipeline))
    pipeline.start_process()
    pipeline.process.wait_until(
        lambda: any(topic in it.incomplete_topics for it in read_watermarks(pipeline)[watermark_count:]),
        "a watermark after the update",
    )
    pipeline.kill_process()
    pipeline.start_process()
    wait_for_watermark(pipeline)

    records = read_positioned_records(pipeline, "public.note")
    assert [record.after and record.after["body"] is None for record in records] == [False, True, None]
    for watermark, rows in replay_at_watermarks(read_watermarks(pipeline), records):
        assert not watermark.is_complete([topic]) or all(row["body"] for row in rows)


@pytest.mark.usefixtures("transfer_tables")
def test_an_idle_pipeline_advances_and_keeps_exact_offsets_until_teardown(db, pipeline):
    pipeline.write_config(f'{CONFIG}watermarks.retention = "2h"\ntopics.config = {{ "cleanup.policy" = "compact" }}')
    topic = f"{pipeline.name}.watermarks"
    pipeline.start_process()
    first = wait_for_watermark(pipeline)
    idle = wait_for_watermark(pipeline)
    assert (idle.listed_offsets, idle.commit_time_us > first.commit_time_us) == ({}, True)

    pipeline.terminate_process()
    pipeline.start_process()
    restarted = wait_for_watermark(pipeline)
    records = [it for table in TRANSFER_TABLES for it in read_positioned_records(pipeline, f"public.{table}")]
    assert restarted.offsets == {(record.topic, record.partition): record.offset + 1 for record in records}

    db.execute_sql("DROP TABLE savings")
    wait_for_watermark(pipeline, lambda it: len(it.offsets) == 1 and not it.incomplete_topics)

    resource = ConfigResource(ResourceType.TOPIC, topic)
    settings = pipeline.topics.admin.describe_configs([resource])[resource].result()
    assert (settings["cleanup.policy"].value, settings["retention.ms"].value) == ("delete", "7200000")
    line = json.loads(pipeline.run_command("tail", "--watermarks", "--json").stdout.splitlines()[0])
    assert (line["topic"], line["key"], line["value"]["has_all_offsets"]) == (topic, None, True)
    assert "complete" in pipeline.run_command("tail", "--watermarks").stdout
    assert json.loads(pipeline.run_command("schema", "--watermarks").stdout)["name"] == "Watermark"

    pipeline.terminate_process()
    pipeline.run_command("teardown", "--topics", "--yes")
    assert topic not in pipeline.topics.admin.list_topics(timeout=30).topics


@pytest.mark.usefixtures("transfer_tables")
def test_a_foreign_watermark_topic_is_neither_written_nor_deleted(pipeline):
    pipeline.write_config(CONFIG)
    pipeline.topics.create_topic("watermarks")
    produce_records(pipeline, "watermarks", (None, b"another program's record"))
    pipeline.start_process()
    pipeline.wait_for_state("blocked", code="topic_foreign", cause=f"{pipeline.name}.watermarks")
    pipeline.terminate_process()
    pipeline.run_command("teardown", "--topics", "--yes")
    assert [message.value() for message in pipeline.topics.read_messages("watermarks")] == [b"another program's record"]


@pytest.mark.parametrize("interval", ["1", '"1"', '"0s"', '"2h"', '"soon"'])
def test_an_invalid_interval_is_refused(pipeline, interval):
    pipeline.write_config(f"[watermarks]\ninterval = {interval}")
    pipeline.assert_command_fails("run", "config_invalid", "watermarks.interval", '"1s"', exit_code=2)


@pytest.mark.slow
def test_tenant_topics_and_the_outbox_are_covered(db, pipeline):
    db.execute_sql("""
        CREATE TABLE claim (tenant text, id int, PRIMARY KEY (tenant, id));
        INSERT INTO claim VALUES ('north', 1);
        CREATE PUBLICATION pub FOR TABLE claim
    """)
    pipeline.write_config(f'{CONFIG}outbox.prefixes = ["audit"]\ntables.claim.topic = "{{name}}.{{tenant}}.claim"')
    pipeline.start_process()
    wait_for_watermark(pipeline)
    db.execute_sql("INSERT INTO claim VALUES ('south', 1); SELECT pg_logical_emit_message(true, 'audit', 'south')")
    suffixes = ("north.claim", "south.claim", "outbox")
    assert wait_for_watermark(pipeline).offsets == {(f"{pipeline.name}.{suffix}", 0): 1 for suffix in suffixes}

    pipeline.run_command("pause", "claim")
    paused = wait_for_watermark(pipeline, lambda watermark: watermark.incomplete_topics)
    assert paused.incomplete_topics == {f"{pipeline.name}.{tenant}.claim" for tenant in ("north", "south", "*")}
    pipeline.run_command("resume", "claim")
    wait_for_watermark(pipeline)


@pytest.mark.slow
def test_the_total_is_right_on_a_standby_and_after_its_promotion(brokers, seed):
    with start_standby_pipeline(brokers) as pipeline:
        pipeline.database.execute_sql(PUBLISHED_TRANSFER_SCHEMA)
        pipeline.wait_for_standby()
        pipeline.write_config(CONFIG)
        with run_transfers(pipeline.database.url, seed):
            pipeline.start_process()
            wait_for_watermark(pipeline)
            pipeline.database.execute_sql(TRANSFER_BY_REWRITE)
            pipeline.wait_until_caught_up()
        wait_for_watermark(pipeline)
        pipeline.primary.kill_server()
        with run_transfers(pipeline.promote_standby().url, seed):
            wait_for_watermark(pipeline)
        assert_watermarks_are_consistent(pipeline)


@pytest.mark.slow
def test_watermarks_continue_after_a_cutover(db, pipeline, seed):
    with Postgres() as server, Database(server.url, db.name) as copy:
        for database in (db, copy):
            database.execute_sql(PUBLISHED_TRANSFER_SCHEMA)
        pipeline.write_config(CONFIG)
        pipeline.start_process()
        old = wait_for_watermark(pipeline)
        pipeline.run_command("cutover", "--to", copy.url)
        pipeline.kill_process()
        pipeline.flags["--postgres"] = copy.url
        with run_transfers(copy.url, seed):
            pipeline.start_process()
            new = wait_for_watermark(pipeline, lambda watermark: watermark.offsets != old.offsets)
        assert not new.incomplete_topics
        assert {total for _, total in compute_transfer_totals(pipeline, read_watermarks(pipeline))} == {TOTAL}


@pytest.mark.slow
@pytest.mark.usefixtures("transfer_tables")
def test_the_topic_is_adopted_after_a_loss_of_the_state(pipeline):
    pipeline.write_config(CONFIG)
    pipeline.start_process()
    wait_for_watermark(pipeline)
    pipeline.terminate_process()
    state_topic = f"{pipeline.name}.state"
    pipeline.topics.admin.delete_topics([state_topic])[state_topic].result()
    pipeline.start_process()
    pipeline.wait_for_state("blocked", code="slot_unrecorded")
    pipeline.run_command("resync", "--all", "--adopt-slot", pipeline.name)
    wait_for_watermark(pipeline)
    assert_watermarks_are_consistent(pipeline)
