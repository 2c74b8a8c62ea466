"""Real Debezium, on a standalone Kafka Connect worker that runs any number of connectors."""

import json
import shutil
import tempfile
import time
import urllib.error
from collections.abc import Mapping
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from . import install
from .database import Database
from .json_client import send_request
from .kafka import write_properties
from .process import Process, reserve_port
from .topics import Topics

JSON_CONVERTER = "org.apache.kafka.connect.json.JsonConverter"
APICURIO_CONVERTER = "io.apicurio.registry.utils.converter.AvroConverter"
# These shorten Debezium's delays, and change none of its records.
LOW_LATENCY_SETTINGS = {"poll.interval.ms": "20", "status.update.interval.ms": "200"}


def build_connector_settings(database: Database, name: str) -> dict[str, str]:
    """Returns the settings of a connector that reads `database` with pgoutput. `name` is its slot and topic prefix."""
    server = urlsplit(database.server_url)
    return {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "database.hostname": str(server.hostname),
        "database.port": str(server.port),
        "database.user": str(server.username),
        "database.dbname": database.name,
        "database.sslmode": "disable",
        "plugin.name": "pgoutput",
        "slot.name": name,
        "topic.prefix": name,
    }


def build_topic_creation_settings(partition_count: int = -1) -> dict[str, str]:
    """Returns the connector settings for brokers that do not create topics automatically."""
    return {
        "topic.creation.default.partitions": str(partition_count),
        "topic.creation.default.replication.factor": "-1",
    }


def build_avro_settings(registry_url: str, as_confluent: bool = False) -> dict[str, str]:
    """Returns the settings of Apicurio's converter for keys and values, with its own framing or with Confluent's."""
    confluent_framing = {"as-confluent": "true", "headers.enabled": "false", "use-id": "contentId"}
    options = {"url": f"{registry_url}/apis/registry/v2", "auto-register": "true"}
    options |= confluent_framing if as_confluent else {}
    converter = {"": APICURIO_CONVERTER} | {f".apicurio.registry.{name}": value for name, value in options.items()}
    return {f"{side}.converter{name}": value for side in ("key", "value") for name, value in converter.items()}


class ConnectWorker:
    """A worker that is not yet started. Leaving the `with` block kills it, and deletes its offsets.

    Unless `settings` or a connector overrides them, both converters write JSON with schemas.
    """

    process: Process

    def __init__(
        self, brokers: str, settings: Mapping[str, object] | None = None, jvm: tuple[str, ...] = install.QUICK_JVM
    ) -> None:
        class_path = (
            f"{install.install_jars('connect', install.CONNECT)}:{install.install_jars('debezium', install.DEBEZIUM)}"
        )
        self._java_command = ["java", *jvm, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", class_path]
        self.brokers, self.url = brokers, f"http://127.0.0.1:{reserve_port()}"
        self.work_directory = Path(tempfile.mkdtemp(prefix="pgsluice-connect-"))
        self.offsets_path = self.work_directory / "offsets"
        self.settings = {
            "bootstrap.servers": brokers,
            "listeners": self.url,
            "offset.storage.file.filename": self.offsets_path,
            "plugin.discovery": "service_load",
            "key.converter": JSON_CONVERTER,
            "value.converter": JSON_CONVERTER,
            **(settings or {}),
        }
        self.connectors: dict[str, Mapping[str, object]] = {}
        """The settings of each connector that `start_worker` starts, by its name."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if hasattr(self, "process"):
            self.kill_worker()
        shutil.rmtree(self.work_directory)

    def start_worker(self) -> None:
        """Starts `connectors` from the stored offsets, without waiting for them."""
        paths = [write_properties(self.work_directory / "worker.properties", self.settings)]
        for name, settings in self.connectors.items():
            # JSON, because a properties file would need escapes in patterns.
            paths.append(self.work_directory / f"{name}.json")
            paths[-1].write_text(json.dumps({key: str(value) for key, value in {"name": name, **settings}.items()}))
        command = [*self._java_command, "org.apache.kafka.connect.cli.ConnectStandalone", *paths]
        self.process = Process(command, self.work_directory / "log")

    def kill_worker(self) -> None:
        """Sends SIGKILL, so the offsets since the last flush are lost."""
        self.process.kill_process()

    def stop_worker(self) -> None:
        """Stops each connector, which stores its offset, and then kills the worker, which can hang on SIGTERM."""
        for name in self.connectors:
            send_request("DELETE", f"{self.url}/connectors/{name}")
        self.kill_worker()

    def delete_offsets(self) -> None:
        """Call it while the worker is not running."""
        self.offsets_path.unlink(missing_ok=True)

    def check_tasks(self) -> None:
        """Raises an error with the stack trace of the first connector or task that has failed."""
        try:
            connectors = send_request("GET", f"{self.url}/connectors?expand=status")
        except urllib.error.URLError:
            return  # The REST API is still starting.
        for name, connector in connectors.items():
            for status in (connector["status"]["connector"], *connector["status"]["tasks"]):
                if status["state"] == "FAILED":
                    causes = [line for line in status["trace"].splitlines() if not line.startswith("\t")]
                    raise RuntimeError(f"the connector {name} has failed:\n" + "\n".join(causes))

    def wait_until_streaming(self, database: Database, lsn: str = "0/0", timeout: float = 300) -> None:
        """Waits until each connector has finished its snapshot and received `lsn`. `database` is on their server."""
        slot_names = [settings.get("slot.name", "debezium") for settings in self.connectors.values()]
        query = """
            SELECT count(*) FROM pg_replication_slots JOIN pg_stat_replication ON pid = active_pid
            WHERE slot_name = ANY(%s) AND state = 'streaming' AND coalesce(write_lsn, '0/0') >= %s::pg_lsn
        """

        def is_streaming() -> bool:
            self.check_tasks()
            return bool(database.query_value(query, slot_names, lsn) == len(slot_names))

        self.process.wait_until(is_streaming, f"{slot_names} to stream to {lsn}", timeout, poll_interval=0.3)

    def wait_until_caught_up(self, database: Database, topics: Topics, idle_seconds: float = 2) -> None:
        """Waits until every committed change is in `topics`, which must not include a heartbeat topic.

        Connect does not report an empty queue, so this ends when `topics` have not grown for `idle_seconds`.
        """
        # A transaction with no change is skipped by pgoutput, and flushes the WAL before it.
        database.execute_sql("SELECT pg_current_xact_id()")
        self.wait_until_streaming(database, database.query_value("SELECT pg_current_wal_flush_lsn()::text"))
        record_count, growth_time = -1, time.monotonic()

        def is_idle() -> bool:
            nonlocal record_count, growth_time
            if (new_count := topics.sum_end_offsets(topics.list_partitions())) != record_count:
                record_count, growth_time = new_count, time.monotonic()
            return time.monotonic() - growth_time > idle_seconds

        self.process.wait_until(is_idle, "the topics to stop growing", poll_interval=0.3)
        self.check_tasks()
