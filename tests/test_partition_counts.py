"""A topic keeps its partition count until `resync --purge` adopts a higher one."""

import time
from collections import defaultdict

import pytest
from confluent_kafka import murmur2
from confluent_kafka.admin import NewPartitions

from harness.consistency import assert_topics_match_tables


def list_warnings(pipeline):
    return [f"{warning['cause']}. {warning['mend']}" for warning in pipeline.get_status()["warnings"]]


def assert_keys_use_partitions(pipeline, partition_count):
    """Asserts that no record is in another partition than its key's, and that every partition is in use."""
    partitions_by_topic = defaultdict(set)
    for message in pipeline.topics.read_messages():
        assert message.partition() == murmur2(message.key(), partition_count)
        partitions_by_topic[message.topic()].add(message.partition())
    assert partitions_by_topic
    assert all(len(partitions) == partition_count for partitions in partitions_by_topic.values())


def purge_table(pipeline):
    output = pipeline.run_command("resync", "item", "--purge")
    pipeline.wait_until_caught_up()
    return output.stderr


@pytest.mark.usefixtures("item_table")
def test_a_purge_adopts_the_configured_count_or_the_topics_own(db, pipeline):
    pipeline.write_config("topics.partitions = 1")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert list_warnings(pipeline) == []
    pipeline.write_config("tables.item = { partitions = 3, archive = true }")
    [warning] = list_warnings(pipeline)
    for expected_text in ("is 1", "`partitions` is 3", "pgsluice resync public.item --purge", "`archive` retains"):
        assert expected_text in warning
    assert "`archive` retains" in pipeline.run_command("plan").stdout
    assert "partition_count_mismatch" in pipeline.run_command("status", "--check").stdout
    purge_table(pipeline)
    assert list_warnings(pipeline) == []
    assert_keys_use_partitions(pipeline, 3)

    pipeline.write_config("")
    for result in pipeline.topics.admin.create_partitions([NewPartitions(f"{pipeline.name}.public.item", 5)]).values():
        result.result()
    [warning] = pipeline.process.wait_until(lambda: list_warnings(pipeline), "the new partitions")
    assert "has 5" in warning
    assert "archive" not in warning
    db.execute_sql("UPDATE item SET label = 'changed'")
    pipeline.wait_until_caught_up()
    purge_table(pipeline)
    assert_keys_use_partitions(pipeline, 5)
    assert_topics_match_tables(pipeline)
    assert pipeline.get_metrics().get('pgsluice_events_total{table="public.item",op="d"}') is None


@pytest.mark.slow
@pytest.mark.usefixtures("item_table")
def test_fewer_partitions_need_a_new_topic(pipeline):
    pipeline.write_config("topics.partitions = 4")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.write_config("topics.partitions = 2")
    assert "Kafka cannot remove partitions" in purge_table(pipeline)
    assert_keys_use_partitions(pipeline, 4)
    for result in pipeline.topics.admin.delete_topics([f"{pipeline.name}.public.item"]).values():
        result.result()
    pipeline.wait_for_log_event("table_stale")
    purge_table(pipeline)
    assert list_warnings(pipeline) == []
    assert_keys_use_partitions(pipeline, 2)


@pytest.mark.slow
def test_tenant_topics_are_repartitioned_through_crashes(db, pipeline):
    db.execute_sql("""
        CREATE TABLE item (id int, shop int, label text, PRIMARY KEY (id, shop));
        INSERT INTO item SELECT g, g % 2 FROM generate_series(1, 3000) g;
        CREATE PUBLICATION pub FOR TABLE item
    """)
    config = 'tables.item.topic = "{name}.item.{shop}"\n'
    pipeline.write_config(config + "topics.partitions = 2")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.write_config(config + "topics.partitions = 3\nload.max_rows_per_second = 1000")
    assert "1 more" in list_warnings(pipeline)[0]
    pipeline.run_command("resync", "item", "--purge")
    for index, delay_seconds in enumerate((0.1, 1.0, 1.5, 2.0, 2.5)):
        time.sleep(delay_seconds)
        db.execute_sql(f"DELETE FROM item WHERE id % 50 = {index}; UPDATE item SET label = 'x' WHERE id % 51 = {index}")
        pipeline.kill_process()
        pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert list_warnings(pipeline) == []
    assert_keys_use_partitions(pipeline, 3)
    pipeline.run_command("verify")
