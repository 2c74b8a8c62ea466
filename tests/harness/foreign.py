"""Creates topics, records and slots like those of another tool, such as Debezium."""

import json

from confluent_kafka import Producer
from confluent_kafka.admin import NewTopic

from .pipeline import Pipeline
from .process import wait_until

UNLIMITED_RETENTION = {"retention.ms": "-1"}


def build_change_event(row_id: int) -> tuple[bytes, bytes]:
    """Returns the key and the value that Debezium's JSON converter writes for an insert of `row_id`."""
    value = {"before": None, "after": {"id": row_id}, "source": {"connector": "postgresql"}, "op": "c"}
    return json.dumps({"id": row_id}).encode(), json.dumps(value).encode()


def create_topic(pipeline: Pipeline, suffix: str, config: dict[str, str] = UNLIMITED_RETENTION) -> str:
    topic = f"{pipeline.name}.{suffix}"
    pipeline.topics.admin.create_topics([NewTopic(topic, 1, config=config)])[topic].result()
    wait_until(lambda: suffix in list_topics(pipeline), f"{topic} to be listed")
    return topic


def delete_topic(pipeline: Pipeline, suffix: str) -> None:
    topic = f"{pipeline.name}.{suffix}"
    pipeline.topics.admin.delete_topics([topic])[topic].result()
    wait_until(lambda: suffix not in list_topics(pipeline), f"{topic} to be deleted")


def list_topics(pipeline: Pipeline) -> set[str]:
    """Returns the names of the pipeline's topics, without their prefix."""
    prefix, names = f"{pipeline.name}.", pipeline.topics.admin.list_topics(timeout=30).topics
    return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}


def produce_records(pipeline: Pipeline, suffix: str, *records: tuple[bytes | None, bytes | None]) -> list[int]:
    """Writes keys and values to partition 0, and returns their offsets."""
    producer, offsets = Producer({"bootstrap.servers": pipeline.topics.brokers}), []
    producer.list_topics(f"{pipeline.name}.{suffix}", timeout=30)
    for key, value in records:
        producer.produce(
            f"{pipeline.name}.{suffix}", value, key, 0, on_delivery=lambda _, message: offsets.append(message.offset())
        )
    assert producer.flush(30) == 0
    assert None not in offsets
    return offsets


def create_slot(pipeline: Pipeline) -> str:
    """Creates a slot with the pipeline's name, and returns its confirmed LSN."""
    pipeline.database.execute_sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", pipeline.name)
    return get_slot_lsn(pipeline)


def get_slot_lsn(pipeline: Pipeline) -> str | None:
    query = "SELECT max(confirmed_flush_lsn::text) FROM pg_replication_slots WHERE slot_name = %s"
    return pipeline.database.query_value(query, pipeline.name)


def run_until_blocked(pipeline: Pipeline, code: str, *identifiers: str) -> None:
    """Asserts that `run --until-caught-up` exits with the error `code`, which names `identifiers`."""
    pipeline.assert_command_fails("run --until-caught-up", code, *identifiers)
