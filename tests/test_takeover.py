"""`takeover` from a running Debezium connector, and the way back."""

import json
import threading
import time
from collections import defaultdict
from contextlib import contextmanager

import pytest

from harness.apicurio import MockApicurioRegistry
from harness.database import Database
from harness.debezium import ConnectWorker, build_avro_settings
from harness.json_server import serve_requests
from harness.pipeline import Pipeline
from harness.postgres import Postgres
from harness.process import wait_until
from harness.takeover import build_settings, import_connector

SCHEMA = """
    CREATE TABLE counter (id int PRIMARY KEY, version int NOT NULL);
    INSERT INTO counter SELECT g, 0 FROM generate_series(1, 50) g;
"""
PUBLICATION = "CREATE PUBLICATION pub FOR ALL TABLES"


@contextmanager
def write_continuously(database):
    """Increments every counter twice per transaction. Its rate decreases, which bounds a slow machine's backlog."""
    is_stopped = threading.Event()

    def write_rows():
        start_time = time.monotonic()
        with database.open_connection() as connection:
            while not is_stopped.wait(0.05 + (time.monotonic() - start_time) / 50):
                connection.execute("UPDATE counter SET version = version + 1;" * 2)

    thread = threading.Thread(target=write_rows)
    thread.start()
    try:
        yield
    finally:
        is_stopped.set()
        thread.join()


def count_records(pipeline):
    return pipeline.topics.sum_end_offsets(pipeline.topics.list_partitions())


def wait_for_records(pipeline, record_count):
    expected_count = count_records(pipeline) + record_count
    wait_until(lambda: count_records(pipeline) >= expected_count, f"{record_count} more records", poll_interval=0.05)


def wait_until_released(database):
    query = "SELECT NOT bool_or(active) FROM pg_replication_slots WHERE database = current_database()"
    wait_until(lambda: database.query_value(query), "the slots to be released")


def assert_each_change_once(pipeline):
    versions_by_key, partitions_by_key = defaultdict(list), defaultdict(set)
    for message in pipeline.topics.read_messages("public.counter"):
        versions_by_key[message.key()].append(json.loads(message.value())["payload"]["after"]["version"])
        partitions_by_key[message.key()].add(message.partition())
    expected_versions = list(range(pipeline.database.query_value("SELECT max(version) FROM counter") + 1))
    assert list(versions_by_key.values()) == [expected_versions] * 50
    assert all(len(partitions) == 1 for partitions in partitions_by_key.values())


def start_connector(worker, pipeline, overrides=None):
    """Returns the slot's name, once the snapshot is in the topic."""
    settings = worker.connectors[pipeline.name] = build_settings(pipeline.database, pipeline.name, overrides)
    worker.start_worker()
    import_connector(pipeline, settings)
    worker.wait_until_streaming(pipeline.database)
    wait_until(lambda: count_records(pipeline) >= 50, "the snapshot")
    return settings["slot.name"]


def test_a_takeover_under_writes_after_sigkill_has_every_change_once(db, brokers, pipeline):
    db.execute_sql(SCHEMA + PUBLICATION)
    with ConnectWorker(brokers, {"offset.flush.interval.ms": 1500}) as worker:
        slot = start_connector(worker, pipeline)
        with write_continuously(db):
            wait_for_records(pipeline, 500)
            pipeline.assert_command_fails(f"takeover --yes --slot {slot}", "takeover_slot_active", slot)
            assert "no difference" in pipeline.run_command("takeover", "--dry-run", "--slot", slot).stdout
            assert db.list_slots() == [slot]
            assert f"{pipeline.name}.state" not in pipeline.topics.admin.list_topics(timeout=30).topics

            wait_for_records(pipeline, 30)
            worker.kill_worker()
            wait_until_released(db)
            pipeline.run_command("takeover", "--yes", "--slot", slot)
            assert db.list_slots() == [pipeline.name]
            pipeline.start_process()
            wait_for_records(pipeline, 1)
            pipeline.kill_process()
            pipeline.start_process()
            wait_for_records(pipeline, 500)
    pipeline.wait_until_caught_up()
    assert_each_change_once(pipeline)
    pipeline.run_command("verify")


@pytest.mark.slow
def test_the_way_back_and_a_second_takeover_have_every_change_once(db, brokers, pipeline):
    """Follows the steps in docs/takeover.md."""
    db.execute_sql(SCHEMA + PUBLICATION)
    with ConnectWorker(brokers) as worker:
        slot = start_connector(worker, pipeline)
        with write_continuously(db):
            wait_for_records(pipeline, 200)
            worker.stop_worker()
            wait_until_released(db)
            pipeline.run_command("takeover", "--yes", "--slot", slot)
            pipeline.start_process()
            wait_for_records(pipeline, 500)

            assert pipeline.terminate_process() == 0
            pipeline.run_command("run", "--until-caught-up")
            db.execute_sql("SELECT pg_copy_logical_replication_slot(%s::name, %s::name)", pipeline.name, slot)
            pipeline.run_command("teardown", "--yes")
            assert db.list_slots() == [slot]
            worker.delete_offsets()
            start_connector(worker, pipeline, {"snapshot.mode": "no_data"})
            wait_for_records(pipeline, 500)
        worker.wait_until_caught_up(db, pipeline.topics)
        assert_each_change_once(pipeline)

        with write_continuously(db):
            wait_for_records(pipeline, 200)
            worker.kill_worker()
            wait_until_released(db)
            pipeline.run_command("takeover", "--yes", "--slot", slot)
    pipeline.run_command("run", "--until-caught-up")
    assert_each_change_once(pipeline)


@pytest.mark.slow
def test_a_slot_with_the_pipelines_name_is_used_in_place(db, brokers, pipeline):
    db.execute_sql(SCHEMA + PUBLICATION)
    with ConnectWorker(brokers) as worker:
        start_connector(worker, pipeline, {"slot.name": pipeline.name})
        with write_continuously(db):
            wait_for_records(pipeline, 200)
            worker.kill_worker()
            wait_until_released(db)
            pipeline.run_command("takeover", "--yes", "--slot", pipeline.name)
    pipeline.run_command("run", "--until-caught-up")
    assert db.list_slots() == [pipeline.name]
    assert_each_change_once(pipeline)


@pytest.mark.slow
@pytest.mark.parametrize("as_confluent", [False, True])
def test_avro_keys_keep_debeziums_schema_id(db, brokers, pipeline, as_confluent):
    db.execute_sql(SCHEMA + PUBLICATION)
    registry = MockApicurioRegistry()
    with serve_requests(registry.route_request) as url, ConnectWorker(brokers) as worker:
        slot = start_connector(worker, pipeline, build_avro_settings(url, as_confluent))
        with write_continuously(db):
            wait_for_records(pipeline, 200)
            worker.kill_worker()
            wait_until_released(db)
        assert "no difference" in pipeline.run_command("takeover", "--dry-run", "--slot", slot).stdout
        pipeline.run_command("takeover", "--yes", "--slot", slot)
        db.execute_sql("UPDATE counter SET version = version + 1")
        pipeline.start_process()
        pipeline.run_command("verify")
    keys = [message.key() for message in pipeline.topics.read_messages("public.counter")]
    assert (len(set(keys)), len(keys)) == (50, 50 * (db.query_value("SELECT max(version) FROM counter") + 1))


@pytest.mark.slow
def test_a_slot_of_another_plugin_needs_an_older_publication(brokers):
    """`test_decoding` replaces decoderbufs, which the test servers lack. The takeover treats both alike."""
    # The slot's `catalog_xmin` advances only if no other database has an open transaction.
    with Postgres() as server, Database(server.url) as db, Pipeline(db, brokers) as pipeline:
        db.execute_sql(SCHEMA + "CREATE PUBLICATION debezium FOR ALL TABLES")
        with ConnectWorker(brokers) as worker:
            slot = start_connector(worker, pipeline, {"publication.name": "debezium"})
            db.execute_sql("SELECT pg_create_logical_replication_slot('other_plugin', 'test_decoding')")
            db.execute_sql(PUBLICATION)
            command = "takeover --yes --slot other_plugin"
            pipeline.assert_command_fails(command, "takeover_publication_too_new", "other_plugin", "pub")
            for _ in range(2):
                db.execute_sql("UPDATE counter SET version = version + 1")
                db.execute_sql("CHECKPOINT")
                db.execute_sql("SELECT pg_replication_slot_advance('other_plugin', pg_current_wal_lsn())")
            with write_continuously(db):
                wait_for_records(pipeline, 400)
                worker.kill_worker()
                wait_until_released(db)
        db.execute_sql("SELECT pg_drop_replication_slot(%s)", slot)
        pipeline.run_command(*command.split())
        pipeline.run_command("run", "--until-caught-up")
        assert db.list_slots() == [pipeline.name]
        assert_each_change_once(pipeline)
