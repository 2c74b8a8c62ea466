"""A table without a key loads beside the stream, in bounded memory, and is exact afterwards."""

import signal
import time
from collections import Counter

import pytest

from harness.consistency import assert_topics_match_tables
from harness.database import Database
from harness.pipeline import Pipeline
from harness.postgres import Postgres
from harness.process import wait_until

ROW_COUNT = 3000
THROTTLED_CONFIG = "load = { workers = 1, max_rows_per_second = 1000 }"
SCHEMA = f"""
    CREATE TABLE ping (id int PRIMARY KEY);
    CREATE TABLE log (id int, n int, filler text);
    ALTER TABLE log REPLICA IDENTITY FULL;
    INSERT INTO log SELECT g, 0 FROM generate_series(1, {ROW_COUNT}) g;
    CREATE PUBLICATION pub FOR TABLE ping, log
"""
# 24 MB of changes, which exceeds the 16 MB that are deferred in memory. The buffer overflows inside the transaction.
LARGE_TRANSACTION = f"""
    UPDATE log SET n = 1 WHERE id = {ROW_COUNT};
    INSERT INTO log SELECT -g, 0, repeat('x', 500000) FROM generate_series(1, 24) g;
    DELETE FROM log WHERE id < 0;
    UPDATE log SET n = 2 WHERE id = {ROW_COUNT}
"""


def count_ops(pipeline):
    return Counter(event.value["op"] for event in pipeline.read_events("public.log"))


def start_load(pipeline, config=THROTTLED_CONFIG):
    pipeline.write_config(config)
    pipeline.start_process()
    pipeline.wait_for_state("loading")
    pipeline.process.wait_until(lambda: count_ops(pipeline)["r"], "the first rows")


def assert_stream_continues(pipeline):
    """Asserts that another table's change arrives before the load has sent its last row."""
    ping_id = pipeline.database.query_value("INSERT INTO ping SELECT count(*) FROM ping RETURNING id")
    pipeline.process.wait_until(
        lambda: any(event.key["id"] == ping_id for event in pipeline.read_events("public.ping")), "the ping"
    )
    assert not pipeline.find_log_events("load_finished", table="public.log")


def list_temporary_slots(db):
    return [slot for slot in db.list_slots() if slot.startswith("pgsluice_replay_")]


def test_changes_follow_their_rows_and_a_lock_does_not_restart_the_load(db, pipeline):
    db.execute_sql(SCHEMA)
    start_load(pipeline)
    db.execute_sql("INSERT INTO log VALUES (0, 0)")
    db.execute_sql(f"UPDATE log SET n = 1 WHERE id IN (0, 1, {ROW_COUNT})")
    db.execute_sql(f"DELETE FROM log WHERE id = {ROW_COUNT - 1}; INSERT INTO log VALUES (0, 1)")
    with db.open_connection() as blocker, blocker.transaction():
        blocker.execute("LOCK log")
        assert_stream_continues(pipeline)
        time.sleep(1.5)
    pipeline.wait_until_caught_up()
    assert count_ops(pipeline) == {"r": ROW_COUNT, "c": 2, "u": 3, "d": 1}
    assert not pipeline.find_log_events("replay_slot_created")
    assert_topics_match_tables(pipeline)


def test_changes_that_exceed_memory_are_decoded_again_from_a_temporary_slot(db, pipeline):
    db.execute_sql(SCHEMA)
    start_load(pipeline)
    with db.open_connection() as writer, writer.transaction():
        writer.execute(LARGE_TRANSACTION)
    with db.open_connection() as blocker, blocker.transaction():
        blocker.execute("LOCK log")
        assert_stream_continues(pipeline)
        assert len(list_temporary_slots(db)) == 1
    update_count = 0
    while not pipeline.find_log_events("load_finished", table="public.log"):
        update_count += db.execute_sql("UPDATE log SET n = n + 1 WHERE id = 1").rowcount
        assert update_count < 3000, "the temporary slot does not catch up"
        time.sleep(0.01)
    pipeline.wait_until_caught_up()
    assert count_ops(pipeline) == {"r": ROW_COUNT, "c": 24, "u": 2 + update_count, "d": 24}
    assert_topics_match_tables(pipeline)
    wait_until(lambda: not list_temporary_slots(db), "the temporary slot to be dropped")


@pytest.mark.slow
def test_a_kill_restarts_the_load_behind_a_truncate_event(db, pipeline):
    db.execute_sql(SCHEMA)
    start_load(pipeline)
    db.execute_sql("UPDATE log SET n = 1 WHERE id % 100 = 0; DELETE FROM log WHERE id % 100 = 1")
    assert_stream_continues(pipeline)
    pipeline.kill_process()
    pipeline.write_config("")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert count_ops(pipeline)["t"] == 1
    assert_topics_match_tables(pipeline)


@pytest.mark.parametrize("is_written", [False, True], ids=["empty", "written"])
def test_only_a_truncated_partition_that_had_rows_restarts_the_load(db, pipeline, is_written):
    db.execute_sql(f"""
        CREATE TABLE log (id int) PARTITION BY RANGE (id);
        CREATE TABLE log_0 PARTITION OF log FOR VALUES FROM (0) TO (10000);
        CREATE TABLE log_1 PARTITION OF log DEFAULT;
        ALTER TABLE log_0 REPLICA IDENTITY FULL;
        ALTER TABLE log_1 REPLICA IDENTITY FULL;
        INSERT INTO log SELECT generate_series(1, {ROW_COUNT // 2});
        CREATE PUBLICATION pub FOR TABLE log WITH (publish_via_partition_root = true)
    """)
    start_load(pipeline, THROTTLED_CONFIG.replace("1000", "400"))
    if is_written:
        db.execute_sql("INSERT INTO log VALUES (-1)")
    db.execute_sql("TRUNCATE log_1")
    pipeline.wait_until_caught_up()
    assert count_ops(pipeline)["t"] == is_written
    assert_topics_match_tables(pipeline)


@pytest.mark.slow
def test_without_a_free_slot_the_stream_waits_for_the_load(brokers):
    with (
        Postgres(settings={"max_replication_slots": "1"}) as server,
        Database(server.url) as db,
        Pipeline(db, brokers) as pipeline,
    ):
        db.execute_sql(SCHEMA)
        assert "no spare slot" in pipeline.run_command("plan").stdout
        start_load(pipeline, THROTTLED_CONFIG.replace("1000", "400"))
        db.execute_sql(LARGE_TRANSACTION)
        pipeline.wait_for_log_event("stream_paused", code="replay_slot_unavailable")
        pipeline.wait_until_caught_up()
        assert count_ops(pipeline) == {"r": ROW_COUNT, "c": 24, "u": 2, "d": 24}
        assert_topics_match_tables(pipeline)


@pytest.mark.slow
def test_a_frozen_process_loses_its_temporary_slot_and_a_lost_slot_restarts_the_load(brokers):
    with (
        Postgres(settings={"wal_sender_timeout": "3s"}) as server,
        Database(server.url) as db,
        Pipeline(db, brokers) as pipeline,
    ):
        db.execute_sql(SCHEMA)
        start_load(pipeline, THROTTLED_CONFIG.replace("1000", "150"))
        db.execute_sql(LARGE_TRANSACTION)
        [slot] = wait_until(lambda: list_temporary_slots(db), "the temporary slot")
        time.sleep(5)
        assert list_temporary_slots(db) == [slot], "a running process must keep the slot past wal_sender_timeout"
        db.execute_sql("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = %s", slot)
        pipeline.wait_for_log_event("pipeline_retrying", code="replay_slot_lost")

        pipeline.process.wait_until(lambda: count_ops(pipeline)["t"], "the load to start again")
        db.execute_sql(LARGE_TRANSACTION)
        wait_until(lambda: list_temporary_slots(db), "the second temporary slot")
        pipeline.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: not list_temporary_slots(db), "the slot of the frozen process to be dropped", 15)
        pipeline.write_config("")
        pipeline.process.send_signal(signal.SIGCONT)
        pipeline.wait_until_caught_up()
        assert_topics_match_tables(pipeline)
