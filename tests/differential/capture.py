"""Runs one system on servers of its own, and returns everything that it wrote to Kafka.

So both systems see the same database name, and write the same topic names.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.database import Database
from harness.debezium import JSON_CONVERTER, ConnectWorker, build_connector_settings
from harness.kafka import Kafka
from harness.pipeline import Pipeline
from harness.postgres import Postgres
from harness.topics import Topics

from .connectors import REGISTRY_URL, Settings

DEFAULT_SQL_DIRECTORY = Path(__file__).parent
DEBEZIUM_VERSION = "3.7"
PARALLEL_PIPELINE_COUNT = 3
BROKER_SETTINGS = {"num.partitions": "3", "auto.create.topics.enable": "true"}
# Connect ignores a connector's converter options unless the connector also names the converter.
DEFAULT_CONVERTERS = {"key.converter": JSON_CONVERTER, "value.converter": JSON_CONVERTER}


@dataclass(frozen=True)
class Scenario:
    setup_sql: str
    changes_sql: str
    connectors: Mapping[str, Settings]
    registry_url: str
    extensions: tuple[str, ...] = ()
    """The conda packages that the server needs."""

    def build_settings(self, name: str, database: Database) -> Settings:
        """Returns the settings of the connector `name`, with `database` and the mock registry as its servers."""
        settings = {key: value.replace(REGISTRY_URL, self.registry_url) for key, value in self.connectors[name].items()}
        return DEFAULT_CONVERTERS | build_connector_settings(database, name) | settings


@dataclass(frozen=True)
class CapturedRecord:
    partition: int
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]]
    timestamp_ms: int


type Capture = dict[str, list[CapturedRecord]]
"""The records of each topic that has any, partition by partition."""


def is_heartbeat_topic(topic: str) -> bool:
    return topic.startswith("__debezium-heartbeat")


class DataTopics(Topics):
    """Every topic of the cluster, other than Kafka's and pgsluice's internal ones."""

    def __init__(self, brokers: str, includes_heartbeats: bool) -> None:
        super().__init__(brokers, "differential")
        self.includes_heartbeats = includes_heartbeats

    def _get_topic_metadata(self) -> dict[str, Any]:
        def is_included(name: str) -> bool:
            if is_heartbeat_topic(name):
                return self.includes_heartbeats
            return not name.startswith("_") and not name.endswith((".state", ".control"))

        return {name: topic for name, topic in self.admin.list_topics(timeout=30).topics.items() if is_included(name)}


@contextmanager
def start_servers(scenario: Scenario) -> Iterator[tuple[Database, str]]:
    """Yields a database on which the scenario's setup has run, and the brokers' address."""
    with (
        Postgres(extensions=scenario.extensions) as server,
        Kafka(settings=BROKER_SETTINGS) as kafka,
        Database(server.url, "store") as database,
    ):
        database.run_psql(scenario.setup_sql)
        yield database, kafka.address


def read_capture(brokers: str) -> Capture:
    capture: Capture = defaultdict(list)
    for message in DataTopics(brokers, includes_heartbeats=True).read_messages():
        headers, (_, timestamp_ms) = message.headers() or [], message.timestamp()
        record = CapturedRecord(message.partition(), message.key(), message.value(), headers, timestamp_ms)
        capture[message.topic()].append(record)
    return dict(capture)


def capture_debezium(scenario: Scenario) -> Capture:
    with start_servers(scenario) as (database, brokers), ConnectWorker(brokers) as worker:
        for name in scenario.connectors:
            worker.connectors[name] = scenario.build_settings(name, database) | {"status.update.interval.ms": "1000"}
        worker.start_worker()
        worker.wait_until_streaming(database)
        database.run_psql(scenario.changes_sql)
        worker.wait_until_caught_up(database, DataTopics(brokers, includes_heartbeats=False), idle_seconds=3)
        worker.kill_worker()
        return read_capture(brokers)


def list_salt_variables(settings: Settings) -> dict[str, str]:
    """Returns the variables by which `import` refers to the masks' salts. It lists masks of version 1 first."""
    names = sorted((name for name in settings if ".with.salt." in name), key=lambda name: ".v2." in name)
    salts = (name.partition(".with.salt.")[2] for name in names)
    return {f"MASK_SALT_{number}".removesuffix("_1"): salt for number, salt in enumerate(salts, 1)}


def start_imported_pipeline(pipeline: Pipeline, settings: Settings) -> None:
    """Starts `pipeline` with the name, publication and config that `import` derives from `settings`."""
    del pipeline.flags["--publication"], pipeline.flags["--name"]
    pipeline.env |= list_salt_variables(settings)
    (pipeline.work_directory / "connector.json").write_text(json.dumps({"name": pipeline.name, "config": settings}))
    pipeline.run_command("import", "connector.json", "--debezium-version", DEBEZIUM_VERSION)
    if settings.get("snapshot.mode") == "always" or "heartbeat.interval.ms" in settings:
        pipeline.start_process()
    run_until_caught_up(pipeline)


def run_until_caught_up(pipeline: Pipeline) -> None:
    """Dozens of idle processes would use more CPU than their restarts, so most pipelines run only during this call."""
    if (pipeline.work_directory / "run.log").exists():
        pipeline.wait_until_caught_up()
    else:
        pipeline.run_command("run", "--until-caught-up")


def capture_pgsluice(scenario: Scenario) -> tuple[Capture, dict[str, str]]:
    """Also returns the error of each connector whose pipeline has failed."""
    errors: dict[str, str] = {}

    def run_for_each(step: Callable[[Pipeline], None]) -> None:
        with ThreadPoolExecutor(PARALLEL_PIPELINE_COUNT) as executor:
            futures = {it.name: executor.submit(step, it) for it in pipelines if it.name not in errors}
        errors.update({name: str(future.exception()) for name, future in futures.items() if future.exception()})

    with start_servers(scenario) as (database, brokers), ExitStack() as cleanup:
        pipelines = [Pipeline(database, brokers, name) for name in scenario.connectors]
        for pipeline in pipelines:
            cleanup.callback(pipeline.release_resources)
        run_for_each(lambda it: start_imported_pipeline(it, scenario.build_settings(it.name, database)))
        database.run_psql(scenario.changes_sql)
        run_for_each(run_until_caught_up)
        return read_capture(brokers), errors
