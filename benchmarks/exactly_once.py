"""A distributed Kafka Connect worker, the only kind that delivers a source connector's records exactly once."""

from collections.abc import Mapping
from urllib.error import HTTPError

from harness.debezium import ConnectWorker
from harness.json_client import send_request
from harness.kafka import write_properties
from harness.process import Process, reserve_port
from harness.topics import Topics

from .measure import count_messages

# With `required`, Connect rejects the connector unless both it and the worker support exactly-once delivery.
# `poll` commits after each batch, which is the earliest boundary that Debezium offers.
CONNECTOR_SETTINGS = {"exactly.once.support": "required", "transaction.boundary": "poll"}


class ExactlyOnceWorker(ConnectWorker):
    """The one member of the group `name`. Its REST API listens on `host`."""

    def __init__(
        self, brokers: str, settings: Mapping[str, object], jvm: tuple[str, ...], name: str, host: str
    ) -> None:
        super().__init__(brokers, settings, jvm)
        self.url = f"http://{host}:{reserve_port()}"
        self.storage_prefix = f"{name}_connect"
        del self.settings["offset.storage.file.filename"]
        self.settings |= {
            "listeners": self.url,
            "group.id": name,
            "exactly.once.source.support": "enabled",
            "offset.storage.partitions": 1,
            "status.storage.partitions": 1,
            # The default adds 100 ms to a transaction whose request is retried.
            "producer.retry.backoff.ms": 1,
        }
        for store in ("config", "offset", "status"):
            self.settings[f"{store}.storage.topic"] = f"{self.storage_prefix}.{store}"
            self.settings[f"{store}.storage.replication.factor"] = 1

    def start_worker(self) -> None:
        """Starts no connector: call `create_connectors` next."""
        settings_path = write_properties(self.work_directory / "worker.properties", self.settings)
        command = [*self._java_command, "org.apache.kafka.connect.cli.ConnectDistributed", str(settings_path)]
        self.process = Process(command, self.work_directory / "log")

    def create_connectors(self) -> None:
        self.process.wait_until(self._is_healthy, "Connect to join its group", poll_interval=0.2)
        for name, settings in self.connectors.items():
            config = {key: str(value) for key, value in {**settings, **CONNECTOR_SETTINGS}.items()}
            try:
                send_request("PUT", f"{self.url}/connectors/{name}/config", config)
            except HTTPError as error:
                raise RuntimeError(f"Connect rejected the connector {name}: {error.read().decode()}") from error

    def _is_healthy(self) -> bool:
        try:
            send_request("GET", f"{self.url}/health")
        except OSError:
            return False
        return True


def check_commit_markers(topics: Topics) -> None:
    """Fails unless `topics` were written in transactions, each of whose commit markers occupies an offset."""
    message_count = count_messages(topics)
    offset_count = topics.sum_end_offsets(topics.list_partitions(), committed=True)
    if offset_count <= message_count:
        raise SystemExit(f"{topics.prefix} has no commit marker: {message_count} messages in {offset_count} offsets")
