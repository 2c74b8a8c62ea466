"""Each pipeline name, slot and topic has one owner, and no command alters one that belongs to another."""

import json
import signal
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic

import replay
from harness.consistency import assert_topics_match_tables
from harness.database import Database, get_client_path
from harness.errors import assert_error
from harness.foreign import (
    build_change_event,
    create_slot,
    create_topic,
    delete_topic,
    get_slot_lsn,
    list_topics,
    produce_records,
    run_until_blocked,
)
from harness.kafka import Kafka
from harness.pipeline import Pipeline
from harness.postgres import Postgres
from harness.process import Process, wait_until
from harness.proxy import Proxy
from harness.records import replay_topics

EMPTY_TABLE = "CREATE TABLE item (id int PRIMARY KEY); CREATE PUBLICATION pub FOR TABLE item"


def get_end_offset(pipeline, suffix):
    return pipeline.topics.sum_end_offsets([TopicPartition(f"{pipeline.name}.{suffix}", 0)])


def read_checkpoint(pipeline):
    settings = {"bootstrap.servers": pipeline.topics.brokers, "group.id": pipeline.name, "enable.partition.eof": True}
    with closing(Consumer(settings | {"fetch.wait.max.ms": 10, "enable.auto.commit": False})) as consumer:
        messages = replay.read_partition(consumer, f"{pipeline.name}.state", 0)
        return [json.loads(message.value()) for message in messages if message.key() == b"checkpoint"][-1]["checkpoint"]


def alter_topic(pipeline, suffix, settings):
    entries = [ConfigEntry(*setting, incremental_operation=AlterConfigOpType.SET) for setting in settings.items()]
    resource = ConfigResource("topic", f"{pipeline.name}.{suffix}", incremental_configs=entries)
    pipeline.topics.admin.incremental_alter_configs([resource])[resource].result()

    def is_applied():
        actual = pipeline.topics.admin.describe_configs([resource])[resource].result()
        return all(actual[name].value == value for name, value in settings.items())

    wait_until(is_applied, "the topic's new settings")


@pytest.mark.parametrize("message_format", ["envelope", "flat"])
def test_a_second_pipeline_cannot_use_the_name_or_a_topic_of_the_first(
    db, item_table, pipeline, postgres_url, brokers, message_format
):
    topic = f"{pipeline.name}.public.item"
    pipeline.write_config(f'messages.format = "{message_format}"')
    pipeline.start_process()
    db.execute_sql("DELETE FROM item WHERE id > 90")
    pipeline.wait_until_caught_up()
    record_count = len(list(pipeline.topics.read_messages()))
    with Database(postgres_url) as other, Pipeline(other, brokers) as second:
        other.execute_sql("CREATE TABLE item (id int PRIMARY KEY); CREATE PUBLICATION pub FOR TABLE item")
        other.execute_sql("INSERT INTO item VALUES (1000)")
        second.flags["--name"] = pipeline.name
        second.assert_command_fails("run", "database_mismatch", f"database {db.name}")

        second.flags["--name"] = second.name
        second.write_config(f'[tables."public.item"]\ntopic = "{topic}"')
        second.start_process()
        second.wait_until_blocked("topic_foreign", f"topic {topic}", f"pipeline {pipeline.name}")
        second.write_config('[tables."public.item"]\ntopic = "{name}.{schema}.{table}"')
        second.wait_until_caught_up()
        assert_topics_match_tables(second)
    assert len(list(pipeline.topics.read_messages())) == record_count


@pytest.mark.parametrize("registries", ["different", "embedded", "external"])
def test_one_of_two_racing_pipelines_gets_an_empty_topic(db, pipeline, postgres_url, brokers, registries, request):
    """If the pipelines share a registry, the topic exists before either starts."""
    if registries != "different":
        create_topic(pipeline, "shared")
    if registries != "embedded":
        request.getfixturevalue("registry")
    with Database(postgres_url) as other, Pipeline(other, brokers) as second:
        if registries == "external":
            second.flags["--registry"] = pipeline.registry_url
        for racer in (pipeline, second):
            racer.database.execute_sql(EMPTY_TABLE)
            racer.write_config(f'tables.item.topic = "{pipeline.name}.shared"')
        for racer in (pipeline, second):
            racer.start_process()
        for racer in (pipeline, second):
            racer.wait_for_state("streaming", "blocked")
        loser, winner = sorted((pipeline, second), key=lambda racer: racer.get_condition()["state"])
        loser.wait_until_blocked("topic_claimed", f"{pipeline.name}.shared")
        winner.wait_until_caught_up()
        assert get_end_offset(pipeline, "shared") == 0
        assert loser.database.list_slots() == []


def test_another_tools_slot_and_topics_survive_every_command(db, item_table, pipeline):
    create_topic(pipeline, "public.item")
    produce_records(pipeline, "public.item", *map(build_change_event, range(3)))
    lsn = create_slot(pipeline)
    run_until_blocked(pipeline, "slot_unrecorded", pipeline.name)
    assert "--temporary" not in pipeline.assert_command_fails("run --until-caught-up --temporary", "slot_unrecorded")
    for command in (["resync", "--all"], ["teardown", "--yes", "--topics", "--drop-publication"]):
        assert_error(
            pipeline.run_command(*command, exit_code=1).stderr, "slot_unrecorded", f"--adopt-slot {pipeline.name}"
        )
        pipeline.run_command(*command, "--adopt-slot", "misspelled", exit_code=2)

    # The topic shows that the adoption is a mistake before the slot is replaced.
    pipeline.run_command("resync", "--all", "--adopt-slot", pipeline.name)
    run_until_blocked(pipeline, "topic_foreign", "public.item", "another program")
    pipeline.assert_command_fails("teardown --yes --drop-publication", "publication_in_use", "pub")
    assert get_slot_lsn(pipeline) == lsn
    pipeline.run_command("teardown", "--yes", "--topics", "--adopt-slot", pipeline.name)
    wait_until(lambda: list_topics(pipeline) == {"public.item"}, "the pipeline's own topics to be deleted")
    assert get_end_offset(pipeline, "public.item") == 3


@pytest.mark.parametrize(
    ("suffix", "record"),
    [
        ("public.item", (b'{"id": 1}', None)),
        ("public.item", (b"\0\0\0\0\1\2", b"\0\0\0\0\2\0\2\2")),
        ("7.item", build_change_event(7)),
        ("outbox", (None, b"event")),
        ("state", (None, b"state")),
        ("control", (b"key", b"command")),
    ],
    ids=["tombstone", "avro", "tenant", "outbox", "state", "control"],
)
def test_no_kind_of_foreign_topic_is_written_or_deleted(db, item_table, pipeline, suffix, record):
    db.execute_sql("DELETE FROM item WHERE id <> 7")
    tenants = 'tables.item.topic = "{name}.{id}.{table}"' if suffix == "7.item" else ""
    pipeline.write_config(f'outbox.prefixes = ["order"]\n{tenants}')
    topic = create_topic(pipeline, suffix)
    produce_records(pipeline, suffix, record)
    run_until_blocked(pipeline, "topic_foreign", topic, "another program")
    exit_code = 1 if suffix in ("state", "control") else 0
    pipeline.run_command("teardown", "--yes", "--topics", "--adopt-slot", pipeline.name, exit_code=exit_code)
    assert suffix in list_topics(pipeline)
    assert get_end_offset(pipeline, suffix) == 1


def test_adoption_refuses_tombstones_with_kafka_connects_key_schema(db, item_table, pipeline, registry):
    topic = create_topic(pipeline, "public.item")
    schema = {"type": "record", "name": "Key", "namespace": topic, "fields": [{"name": "id", "type": "int"}]}
    registry.schemas.append(json.dumps(schema | {"connect.name": f"{topic}.Key"}))
    produce_records(pipeline, "public.item", (b"\0\0\0\0\1\2", None))
    pipeline.run_command("resync", "--all", "--adopt-slot", pipeline.name)
    run_until_blocked(pipeline, "topic_foreign", "public.item", "another program")


def test_heartbeats_do_not_make_the_state_topic_foreign(db, item_table, pipeline):
    create_topic(pipeline, "state", {"cleanup.policy": "compact"})
    produce_records(pipeline, "state", (b'failure {"unix_minute":1,"report":null}', None))
    pipeline.run_command("run", "--until-caught-up")


def test_no_heartbeat_is_written_to_a_foreign_state_topic(db, item_table, pipeline):
    create_topic(pipeline, "state")
    produce_records(pipeline, "state", (None, b"state"))
    with Proxy(urlsplit(db.url).port) as proxy:
        pipeline.flags["--postgres"] = f"postgres://postgres@{proxy.address}/{db.name}"
        pipeline.start_process()
        pipeline.wait_for_state("blocked", code="topic_foreign")
        proxy.refuses_connections = True
        proxy.reset_connections()
        retry_count = pipeline.get_metrics()["pgsluice_retries_total"]
        pipeline.process.wait_until(
            lambda: pipeline.get_metrics()["pgsluice_retries_total"] > retry_count + 1, "two attempts"
        )
    assert get_end_offset(pipeline, "state") == 1


def test_a_recorded_topic_that_another_tool_writes_is_not_swept_or_deleted(db, item_table, pipeline):
    pipeline.run_command("run", "--until-caught-up")
    key, value = build_change_event(1)
    produce_records(pipeline, "public.item", (key, value))
    assert "topic_not_deleted" in pipeline.run_command("teardown", "--topics", exit_code=2).stderr
    pipeline.run_command("resync", "item", "--purge")
    run_until_blocked(pipeline, "topic_foreign", "public.item", "another program")
    assert [message.value() for message in pipeline.topics.read_messages() if message.key() == key] == [value]


@pytest.mark.parametrize("loss", ["teardown", "temporary", "dropped", "never created"])
def test_a_later_slot_with_the_same_name_is_foreign(db, item_table, pipeline, loss):
    pipeline.run_command("run", "--until-caught-up", *["--temporary"] * (loss == "temporary"))
    if loss == "teardown":
        pipeline.run_command("teardown", "--yes")
    elif loss != "temporary":
        wait_until(
            lambda: not db.query_value("SELECT active FROM pg_replication_slots WHERE slot_name = %s", db.name),
            "the slot to be released",
        )
        db.execute_sql("SELECT pg_drop_replication_slot(%s)", pipeline.name)
    if loss == "dropped":
        run_until_blocked(pipeline, "slot_missing")
    elif loss == "never created":
        checkpoint = {"checkpoint": read_checkpoint(pipeline) | {"lsn": None}}
        produce_records(pipeline, "state", (b"checkpoint", json.dumps(checkpoint).encode()))
    wait_until(lambda: not db.list_slots(), "the slot to be dropped")
    lsn = create_slot(pipeline)

    run_until_blocked(pipeline, "slot_unrecorded", pipeline.name)
    pipeline.run_command("resync", "--all", exit_code=1)
    assert "slot_not_dropped" in pipeline.run_command("teardown", "--yes").stderr
    assert get_slot_lsn(pipeline) == lsn


def test_a_recreated_slot_that_another_tool_reads_is_foreign(db, item_table, pipeline):
    is_active = "SELECT active FROM pg_replication_slots WHERE slot_name = %s"
    pipeline.run_command("run", "--until-caught-up")
    wait_until(lambda: not db.query_value(is_active, pipeline.name), "the slot to be released")
    db.execute_sql("SELECT pg_drop_replication_slot(%s)", pipeline.name)
    create_slot(pipeline)
    arguments = ["-d", db.url, "-S", pipeline.name, "--start", "-f-", "-oproto_version=1", "-opublication_names=pub"]
    reader = Process([str(get_client_path("pg_recvlogical")), *arguments], pipeline.work_directory / "reader.log")
    try:
        reader.wait_until(lambda: db.query_value(is_active, pipeline.name), "the other tool to read the slot")
        run_until_blocked(pipeline, "slot_name_taken", "another process")
    finally:
        reader.kill_process()
    wait_until(lambda: not db.query_value(is_active, pipeline.name), "the slot to be released")
    pipeline.run_command("resync", "--all", exit_code=1)
    assert "slot_not_dropped" in pipeline.run_command("teardown", "--yes").stderr


def test_a_kill_during_slot_creation_needs_no_adoption(db, item_table, pipeline):
    with db.open_connection() as writer, writer.transaction():
        writer.execute("DELETE FROM item WHERE id = 1")
        pipeline.start_process()
        pipeline.process.wait_until(db.list_slots, "slot creation to start")
        pipeline.kill_process()
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert db.list_slots() == [pipeline.name]
    assert_topics_match_tables(pipeline)


def test_a_resync_from_another_cluster_does_not_take_a_running_pipelines_topics(db, item_table, pipeline):
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    with Postgres() as server, Database(server.url, db.name) as other:
        pipeline.flags["--postgres"] = other.url
        pipeline.assert_command_fails("resync --all", "pipeline_running", "another database")


def test_the_slot_of_another_database_is_not_dropped(db, item_table, pipeline):
    pipeline.run_command("run", "--until-caught-up")
    checkpoint = read_checkpoint(pipeline)
    checkpoint["database"]["system"] -= 1  # The state now names a database in another cluster.
    produce_records(pipeline, "state", (b"checkpoint", json.dumps({"checkpoint": checkpoint}).encode()))
    run_until_blocked(pipeline, "database_mismatch", "another cluster")
    pipeline.run_command("resync", "--all", exit_code=1)
    pipeline.run_command("teardown", "--yes", exit_code=1)
    assert db.list_slots() == [pipeline.name]
    pipeline.run_command("resync", "--all", "--adopt-slot", pipeline.name)
    pipeline.run_command("run", "--until-caught-up")


def test_adoption_sweeps_every_topic_that_the_lost_state_had(db, pipeline):
    db.execute_sql("""
        CREATE TABLE plain (id int PRIMARY KEY); INSERT INTO plain VALUES (1), (2);
        CREATE TABLE keyed (id int, tenant text, PRIMARY KEY (id, tenant)); CREATE TABLE keyless (LIKE keyed);
        ALTER TABLE keyless REPLICA IDENTITY FULL;
        INSERT INTO keyed VALUES (1, 'gone'), (2, 'kept'); INSERT INTO keyless TABLE keyed;
        CREATE PUBLICATION pub FOR TABLE plain, keyed, keyless
    """)
    pipeline.write_config('tables."key*".topic = "{name}.{tenant}.{table}"')
    pipeline.run_command("run", "--until-caught-up")
    pipeline.run_command("teardown", "--yes")
    delete_topic(pipeline, "state")
    db.execute_sql("DELETE FROM plain WHERE id = 1; DELETE FROM keyed WHERE id = 1; DELETE FROM keyless WHERE id = 1")
    pipeline.assert_command_fails("teardown --yes --topics", "topic_unrecorded", "--adopt-slot")
    pipeline.start_process()
    pipeline.wait_until_blocked("topic_unrecorded")
    pipeline.run_command("resync", "--all", "--adopt-slot", pipeline.name)
    pipeline.wait_until_caught_up()
    kept = [{"id": 2, "tenant": "kept"}]
    assert replay_topics(pipeline) == {"public.plain": [{"id": 2}], "kept.keyed": kept, "kept.keyless": kept}

    pipeline.terminate_process()
    delete_topic(pipeline, "state")
    pipeline.run_command("teardown", "--yes", "--topics", "--adopt-slot", pipeline.name)
    wait_until(lambda: not list_topics(pipeline), "the topics to be deleted")
    assert db.list_slots() == []


def test_expiring_topics_are_refused(db, item_table, pipeline):
    weekly_retention = {"retention.ms": "604800000"}
    for suffix in ("state", "outbox", "public.item"):
        create_topic(pipeline, suffix, weekly_retention)
    pipeline.write_config('outbox.prefixes = ["order"]')
    run_until_blocked(pipeline, "state_topic_not_compacted", f"{pipeline.name}.state", "retention.ms=604800000")
    alter_topic(pipeline, "state", {"retention.ms": "-1"})
    run_until_blocked(pipeline, "state_topic_not_compacted", f"{pipeline.name}.state", "not compacted")
    alter_topic(pipeline, "state", {"cleanup.policy": "compact"})
    run_until_blocked(pipeline, "topic_expires_records", f"{pipeline.name}.outbox")
    pipeline.write_config('topics.config."retention.ms" = 86400000')
    run_until_blocked(pipeline, "topic_expires_records", f"{pipeline.name}.public.item")
    assert get_end_offset(pipeline, "public.item") == 0

    pipeline.write_config('topics.config."retention.ms" = 604800000')
    pipeline.run_command("run", "--until-caught-up")
    alter_topic(pipeline, "state", {"cleanup.policy": "compact,delete", "retention.bytes": "1000000000"})
    run_until_blocked(pipeline, "state_topic_not_compacted", f"{pipeline.name}.state", "retention.bytes=1000000000")


def test_unknown_requests_are_rejected_and_later_ones_are_completed(db, item_table, pipeline):
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    resync = {"request": "resync", "table": None, "purge": True, "database": read_checkpoint(pipeline)["database"]}
    requests = [{"request": "forget"}, resync | {"where": "secret"}, {"request": "wait", "for": "secret"}, "secret"]
    offsets = produce_records(pipeline, "control", *((None, json.dumps(request).encode()) for request in requests))
    pipeline.wait_for_log_event("request_rejected", offset=str(offsets[-1]))
    assert read_checkpoint(pipeline)["answered"] <= offsets[0]

    pipeline.wait_until_caught_up()
    assert read_checkpoint(pipeline)["rejected"] == offsets
    assert len(list(pipeline.topics.read_messages())) == 100
    assert "secret" not in pipeline.read_log()


def test_a_leader_that_is_paused_before_it_streams_loses_the_lock(db, item_table, pipeline, registry):
    db.execute_sql(f"ALTER DATABASE {db.name} SET wal_sender_timeout = '5s'")
    query = """
        SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database JOIN pg_stat_activity USING (pid)
        WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND d.datname = %s AND backend_type = 'walsender'
    """
    registry.delay_seconds = 2
    pipeline.start_process()
    pipeline.process.wait_until(lambda: db.query_value(query, db.name), "the leader's lock")
    pipeline.process.send_signal(signal.SIGSTOP)
    assert db.list_slots() == []
    wait_until(lambda: not db.query_value(query, db.name), "the server to release the lock", 20)


def test_an_expiring_schemas_topic_is_refused(db, item_table):
    with Kafka() as kafka, Pipeline(db, kafka.address) as pipeline:
        topic = NewTopic("_pgsluice.schemas", 1)
        pipeline.topics.admin.create_topics([topic])[topic.topic].result()
        run_until_blocked(pipeline, "topic_expires_records", "_pgsluice.schemas")
        assert db.list_slots() == []
