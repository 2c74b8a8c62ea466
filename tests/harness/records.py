"""Reads a pipeline's topics as a consumer does, and replays them into rows that a test can compare with a query."""

import hashlib
import hmac
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition

import replay

from .pipeline import Pipeline

HMAC_KEY = "a key that serves only these tests"
type Row = dict[str, Any]


def compute_hmac(value: object, key: str = HMAC_KEY) -> str:
    """Returns the expected output of the `hmac` mask for `value`."""
    return hmac.new(key.encode(), str(value).encode(), hashlib.sha256).hexdigest()


def read_records(pipeline: Pipeline, isolation: str, include_internal: bool) -> Iterator[Any]:
    """Reads all of the pipeline's topics. `include_internal` adds the state and control topics."""
    partitions = [TopicPartition(it.topic, it.partition, OFFSET_BEGINNING) for it in pipeline.topics.list_partitions()]
    if include_internal:
        partitions += [TopicPartition(f"{pipeline.name}.{name}", 0, OFFSET_BEGINNING) for name in ("state", "control")]
    settings = {
        "bootstrap.servers": pipeline.topics.brokers,
        "group.id": pipeline.name,
        "isolation.level": isolation,
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "fetch.wait.max.ms": 10,
    }
    unfinished = {(partition.topic, partition.partition) for partition in partitions}
    with closing(Consumer(settings)) as consumer:
        consumer.assign(partitions)
        while unfinished:
            message = consumer.poll(30)
            assert message is not None, f"could not read to the end of {unfinished}"
            if error := message.error():
                assert error.code() == KafkaError._PARTITION_EOF, error
                unfinished.discard((message.topic() or "", message.partition() or 0))
            else:
                yield message


def to_envelope(value: Row) -> Row:
    """Converts a flat `value` to the equivalent envelope. An envelope is returned unchanged."""
    if "__op" not in value:
        return value
    row = {name: cell for name, cell in value.items() if not name.startswith("__")}
    before, after = (row, None) if value["__deleted"] else (None, row)
    return {"op": value["__op"], "before": before, "after": after, "reread": value["__reread"]}


def replay_topics(pipeline: Pipeline) -> dict[str, list[Row]]:
    """Returns the sorted live rows of each topic that has any, keyed by the topic's name without the prefix."""
    decoder = replay.AvroDecoder(pipeline.registry_url)
    keyed: dict[str, dict[bytes, Row]] = defaultdict(dict)
    keyless: dict[str, list[Row]] = defaultdict(list)
    for message in read_records(pipeline, "read_committed", include_internal=False):
        topic = message.topic().removeprefix(f"{pipeline.name}.")
        event = message.value() and to_envelope(decoder.decode_message(message.value())[0])
        if message.key():
            keyed[topic][message.key()] = event and event["after"]
        elif event["op"] == "t":
            keyless[topic].clear()
        else:
            if event["before"]:
                keyless[topic].remove(event["before"])
            keyless[topic] += filter(None, [event["after"]])
    topics = {topic: [row for row in rows.values() if row] for topic, rows in keyed.items()} | keyless
    return {topic: sort_rows(rows) for topic, rows in topics.items() if rows}


def replay_ids(pipeline: Pipeline, topic_suffix: str) -> set[int]:
    """Returns the `id` of each key whose last record is not a tombstone."""
    latest = {event.key["id"]: event.value for event in pipeline.read_events(topic_suffix)}
    return {key for key, value in latest.items() if value}


def select_rows(pipeline: Pipeline, query: str) -> list[Row]:
    """Returns the result of `query` in the form and order of `replay_topics`."""
    cursor = pipeline.database.execute_sql(query)
    names = [column.name for column in cursor.description or []]
    return sort_rows([dict(zip(names, row, strict=True)) for row in cursor])


def sort_rows(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: repr(sorted(row.items())))
