"""A table whose topic is deleted or recreated is stale until a resync, while other tables keep streaming."""

import json

import pytest
from confluent_kafka import Consumer, Producer
from confluent_kafka.admin import NewTopic

import replay
from harness.consistency import assert_topics_match_tables
from harness.process import wait_until
from harness.records import replay_topics

TABLES = ("deleted", "recreated", "intact")


@pytest.fixture
def tables(db, pipeline):
    for table in TABLES:
        db.execute_sql(f"CREATE TABLE {table} (id int PRIMARY KEY); INSERT INTO {table} SELECT generate_series(1, 100)")
    db.execute_sql("CREATE PUBLICATION pub FOR ALL TABLES")
    pipeline.write_config("topics.partitions = 2")


def list_topics(pipeline):
    return set(pipeline.topics.admin.list_topics(timeout=30).topics)


def delete_topics(pipeline, *suffixes):
    names = [f"{pipeline.name}.{suffix}" for suffix in suffixes]
    for deletion in pipeline.topics.admin.delete_topics(names).values():
        deletion.result()
    wait_until(lambda: list_topics(pipeline).isdisjoint(names), "the topics to be deleted")


def recreate_topic(pipeline, suffix, partition_count):
    """The new topic has the broker's default retention, as an auto-created topic does."""
    delete_topics(pipeline, suffix)
    name = f"{pipeline.name}.{suffix}"
    pipeline.topics.admin.create_topics([NewTopic(name, partition_count)])[name].result()
    wait_until(lambda: name in list_topics(pipeline), "the topic to be listed")


def get_table_states(pipeline):
    return {table["table"]: table for table in pipeline.get_status()["tables"]}


def assert_stale(pipeline, *tables):
    stale = {name: table["reason"] for name, table in get_table_states(pipeline).items() if table["state"] == "stale"}
    assert stale.keys() == {f"public.{table}" for table in tables}
    failures = pipeline.run_command("status", "--check", exit_code=3).stderr
    for name, reason in stale.items():
        assert f"{pipeline.name}.{name}" in reason
        assert f"pgsluice resync {name}" in failures


def read_state(pipeline):
    """Returns the latest value of each key of the state topic."""
    settings = {"bootstrap.servers": pipeline.topics.brokers, "group.id": pipeline.name, "enable.partition.eof": True}
    with Consumer(settings) as consumer:
        latest = {
            record.key(): record.value() for record in replay.read_partition(consumer, f"{pipeline.name}.state", 0)
        }
    return {key.decode(): json.loads(value) for key, value in latest.items() if value}


def test_topics_lost_while_running_make_their_tables_stale(db, tables, pipeline):
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    recreate_topic(pipeline, "public.recreated", 1)
    # No write or request triggers this check.
    pipeline.process.wait_until(
        lambda: pipeline.get_metrics()["pgsluice_stale_tables"] == 1, "a stale table", timeout=30
    )
    delete_topics(pipeline, "public.deleted")
    db.execute_sql("; ".join(f"INSERT INTO {table} VALUES (101)" for table in TABLES))
    pipeline.wait_until_caught_up(timeout=40)
    assert 101 in [event.key["id"] for event in pipeline.read_events("public.intact")]
    assert_stale(pipeline, "deleted", "recreated")

    pipeline.run_command("resync", "deleted")
    pipeline.wait_until_caught_up()
    assert_stale(pipeline, "recreated")
    pipeline.run_command("resync", "recreated")
    pipeline.wait_until_caught_up()
    pipeline.run_command("status", "--check")
    assert_topics_match_tables(pipeline)


def test_topics_lost_while_stopped_are_detected_without_stored_ids(tables, pipeline):
    """The first release stored no topic ids."""
    pipeline.run_command("run", "--until-caught-up")
    producer = Producer({"bootstrap.servers": pipeline.topics.brokers})
    for key, record in read_state(pipeline).items():
        if key.startswith("table "):
            record["table"]["topics"][0].pop("id", None)
            producer.produce(f"{pipeline.name}.state", json.dumps(record), key, partition=0)
    assert producer.flush(30) == 0
    delete_topics(pipeline, "public.deleted")
    recreate_topic(pipeline, "public.recreated", 2)
    assert_stale(pipeline, "deleted", "recreated")

    pipeline.run_command("resync", "deleted")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert_stale(pipeline, "recreated")
    assert len(list(pipeline.read_events("public.deleted"))) == 100


def test_a_tenant_topic_and_the_outbox_are_restored(db, pipeline):
    db.execute_sql("""
        CREATE TABLE item (id int PRIMARY KEY, tenant text);
        ALTER TABLE item REPLICA IDENTITY FULL;
        INSERT INTO item VALUES (1, 'a'), (2, 'b');
        CREATE PUBLICATION pub FOR TABLE item
    """)
    pipeline.write_config('outbox.prefixes = ["order"]\ntables.item.topic = "{name}.{tenant}.{table}"')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    recreate_topic(pipeline, "a.item", 1)
    delete_topics(pipeline, "outbox")
    db.execute_sql("SELECT pg_logical_emit_message(true, 'order', 'placed')")
    pipeline.wait_until_caught_up(timeout=40)
    assert f"{pipeline.name}.a.item" in pipeline.run_command("status", "--check", exit_code=3).stderr
    assert pipeline.find_log_events("outbox_topic_lost", topic=f"{pipeline.name}.outbox")
    assert len(list(pipeline.topics.read_messages("outbox"))) == 1

    pipeline.write_config('tables.item.topic = "{name}.{tenant}.{table}"')
    delete_topics(pipeline, "outbox")
    pipeline.run_command("resync", "item")
    pipeline.wait_until_caught_up()
    assert sorted(row["id"] for rows in replay_topics(pipeline).values() for row in rows) == [1, 2]


def test_the_state_of_a_dropped_table_is_removed_with_its_topic(db, tables, pipeline):
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("DROP TABLE deleted, recreated")
    pipeline.wait_until_caught_up()
    delete_topics(pipeline, "public.deleted")
    pipeline.wait_until_caught_up()
    assert get_table_states(pipeline).keys() == {"public.recreated", "public.intact"}
    assert not [key for key in read_state(pipeline) if "deleted" in key]

    db.execute_sql("CREATE TABLE deleted (id int PRIMARY KEY); INSERT INTO deleted VALUES (7)")
    pipeline.wait_until_caught_up()
    assert {event.key["id"] for event in pipeline.read_events("public.deleted")} == {7}


def test_an_archived_table_sends_deletes_to_its_intact_topics(db, pipeline):
    db.execute_sql("""
        CREATE TABLE item (id int, tenant text, PRIMARY KEY (id, tenant));
        INSERT INTO item VALUES (1, 'b');
        CREATE PUBLICATION pub FOR TABLE item
    """)
    pipeline.write_config('tables.item = { topic = "{name}.{tenant}.{table}", archive = true }')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("TRUNCATE item; INSERT INTO item VALUES (2, 'a'), (3, 'b'), (4, 'b')")
    pipeline.wait_until_caught_up()
    delete_topics(pipeline, "a.item")
    pipeline.process.wait_until(
        lambda: pipeline.get_metrics()["pgsluice_stale_tables"] == 1, "a stale table", timeout=30
    )
    db.execute_sql("DELETE FROM item WHERE id IN (2, 3)")
    pipeline.wait_until_caught_up()
    pipeline.run_command("resync", "item")
    pipeline.wait_until_caught_up()
    assert sorted(row["id"] for rows in replay_topics(pipeline).values() for row in rows) == [1, 4]
