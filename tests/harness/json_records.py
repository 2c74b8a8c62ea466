"""Reads a pipeline's JSON records with their headers, for the tests of routes, event settings and outbox routers."""

import json
from dataclasses import dataclass
from typing import Any

from confluent_kafka.admin import ConfigResource, ResourceType

from .pipeline import Pipeline


@dataclass(frozen=True)
class JsonRecord:
    partition: int
    timestamp: int
    raw_key: bytes | None
    raw_value: bytes | None
    headers: dict[str, bytes | None]

    @property
    def key(self) -> Any:
        return self.raw_key and json.loads(self.raw_key)

    @property
    def value(self) -> Any:
        return self.raw_value and json.loads(self.raw_value)

    @property
    def op(self) -> str | None:
        """None for a tombstone."""
        return self.value["op"] if self.raw_value else None


def read_json_records(pipeline: Pipeline, topic_suffix: str) -> list[JsonRecord]:
    """Returns the committed records of `<name>.<topic_suffix>`, in the order in which they were written."""
    records = [
        JsonRecord(it.partition(), it.timestamp()[1], it.key(), it.value(), dict(it.headers() or []))
        for it in pipeline.topics.read_messages(topic_suffix)
    ]
    return sorted(records, key=lambda record: int(record.headers.get("pgsluice.position") or 0))


def list_topic_suffixes(pipeline: Pipeline) -> set[str]:
    return {partition.topic.removeprefix(f"{pipeline.name}.") for partition in pipeline.topics.list_partitions()}


def get_cleanup_policy(pipeline: Pipeline, topic_suffix: str) -> str:
    resource = ConfigResource(ResourceType.TOPIC, f"{pipeline.name}.{topic_suffix}")
    return str(pipeline.topics.admin.describe_configs([resource])[resource].result()["cleanup.policy"].value)


def start_with_config(pipeline: Pipeline, toml: str, *arguments: str) -> None:
    """Starts `run` with JSON in Debezium's dialect, and waits for it. `NAME` in `toml` is the pipeline's name."""
    write_json_config(pipeline, toml)
    pipeline.start_process(*arguments)
    pipeline.wait_until_caught_up()


def write_json_config(pipeline: Pipeline, toml: str) -> None:
    pipeline.write_config(f'[messages]\nencoding = "json"\ndialect = "debezium"\n{toml.replace("NAME", pipeline.name)}')


def execute_and_wait(pipeline: Pipeline, sql: str) -> None:
    pipeline.database.execute_sql(sql)
    pipeline.wait_until_caught_up()
