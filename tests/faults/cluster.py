"""Three brokers, a database and a registry, with a proxy on each of pgsluice's Kafka and PostgreSQL connections."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, TopicPartition

from harness.database import Database
from harness.json_server import serve_json
from harness.kafka import Kafka
from harness.pipeline import Pipeline
from harness.postgres import Postgres
from harness.process import reserve_port, wait_until
from harness.proxy import END_TXN, PRODUCE, Interceptor, KafkaProxy, ProxiedConnection, Proxy
from harness.registry import MockRegistry

from .workload import SCHEMA, Workload

DELIVERY_MODES = ("transactional", "idempotent")
LEASE_SECONDS = 10
# The timeouts are short, so that a fault can exceed them quickly.
SENDER_TIMEOUT_SECONDS = 3
TRANSACTION_TIMEOUT_SECONDS = 4
POSTGRES_SETTINGS = {
    "wal_sender_timeout": f"{SENDER_TIMEOUT_SECONDS}s",
    "deadlock_timeout": "50ms",
    "shared_buffers": "32MB",
}
KAFKA_SETTINGS = {
    "broker.session.timeout.ms": "3000",
    "broker.heartbeat.interval.ms": "500",
    "replica.lag.time.max.ms": "3000",
    "log.cleaner.backoff.ms": "500",
    "replica.fetch.backoff.ms": "100",
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": "500",
}
MAX_RECORD_BYTES = 1 << 20
CONFIG = f"""
    [kafka.properties]
    "transaction.timeout.ms" = "{TRANSACTION_TIMEOUT_SECONDS * 1000}"
    "message.max.bytes" = "{MAX_RECORD_BYTES}"
    [topics]
    partitions = 2
    config = {{ "max.message.bytes" = "{4 * MAX_RECORD_BYTES}" }}
    [load]
    max_rows_per_second = 2000
    [tables.payment]
    partition_by = ["account_id"]
    allow_partition_moves = true
    [watermarks]
    interval = "500ms"
    [tables.ledger]
    archive = false
"""


class FaultCluster:
    """The servers and processes run until `stack` is closed. Only pgsluice connects through the proxies."""

    def __init__(self, stack: ExitStack, seed: int, delivery: str) -> None:
        self._stack, self.delivery = stack, delivery
        self.interceptors: dict[int, Interceptor] = {}
        self.kafka = Kafka(3, KAFKA_SETTINGS)
        self.kafka_proxies = [
            stack.enter_context(KafkaProxy(reserve_port(), self.interceptors)) for _ in self.kafka.brokers
        ]
        for broker, proxy in zip(self.kafka.brokers, self.kafka_proxies, strict=True):
            broker.listen_behind_proxy(proxy)
        stack.enter_context(self.kafka)
        self.postgres = stack.enter_context(Postgres(settings=POSTGRES_SETTINGS))
        self.postgres_proxy = stack.enter_context(Proxy(self.postgres.port))
        self.db = Database(self.postgres.url).__enter__()  # Removed with the server.
        stack.callback(lambda: self.db.connection.close())
        self.db.execute_sql(SCHEMA)
        self.registry = MockRegistry()
        self._registry_url = stack.enter_context(serve_json(self.registry.handle_request))
        self.leader, self.standby = self._create_replica(), self._create_replica()
        self.name, self.admin = self.leader.name, self.leader.topics.admin
        self.workload = Workload(self.db.url, seed)

    def _create_replica(self) -> Pipeline:
        replica = Pipeline(self.db, self.kafka.address)
        self._stack.callback(replica.release_resources)
        replica.flags["--postgres"] = f"postgres://postgres@{self.postgres_proxy.address}/{self.db.name}"
        replica.flags["--brokers"] = ",".join(proxy.address for proxy in self.kafka_proxies)
        replica.flags["--registry"] = self._registry_url
        self.write_config(replica)
        if self.delivery == "idempotent":
            replica.topics.isolation_level, replica.topics.omits_stale_records = "read_uncommitted", True
        return replica

    def write_config(self, replica: Pipeline, config: str = CONFIG, delivery: str | None = None) -> None:
        replica.write_config(f'[kafka]\ndelivery = "{delivery or self.delivery}"\n{config}')

    def start_leader(self) -> None:
        """Starts the leader, and waits until it delivers a change."""
        self.leader.start_process()
        self.leader.wait_for_state("loading", "streaming")
        self.close_gap()
        topic = f"{self.name}.public.ping"
        settings = {"group.id": "ping", "isolation.level": "read_committed", "enable.auto.commit": False}
        backoff_settings = {"fetch.wait.max.ms": 100, "fetch.error.backoff.ms": 50, "reconnect.backoff.max.ms": 200}
        consumer = Consumer({"bootstrap.servers": self.kafka.address, "log_level": 0, **settings, **backoff_settings})
        self._ping_consumer = self._stack.enter_context(closing(consumer))
        self._ping_consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in (0, 1)])
        self.measure_latency()

    def measure_latency(self) -> float:
        """Updates a row of `ping`, and returns the seconds until a `read_committed` consumer receives it."""
        token, started = uuid.uuid4().hex, time.monotonic()
        self.db.execute_sql("UPDATE ping SET token = %s WHERE id = 1", token)

        def has_arrived() -> bool:
            message = self._ping_consumer.poll(0.05)
            return message is not None and token.encode() in (message.value() or b"")

        self.leader.process.wait_until(has_arrived, "a change to arrive", timeout=90, poll_interval=0)
        return time.monotonic() - started

    @contextmanager
    def stop_leader(self) -> Iterator[None]:
        """Kills the leader and waits until its slot is inactive. Restarts it after the block."""
        self.leader.kill_process()
        wait_until(
            lambda: not self.db.query_value("SELECT bool_or(active) FROM pg_replication_slots"),
            "the slot to be inactive",
        )
        yield
        self.leader.start_process()

    def get_commit_request(self) -> tuple[int, str]:
        """Returns the API key and the topic of the requests that store a checkpoint."""
        return (END_TXN, "") if self.delivery == "transactional" else (PRODUCE, f"{self.name}.state")

    def intercept_commit(self, interceptor: Interceptor) -> None:
        api_key, topic = self.get_commit_request()
        self.intercept_request(api_key, interceptor, topic)

    def intercept_request(self, api_key: int, interceptor: Interceptor, topic_prefix: str = "") -> None:
        """Passes the next Kafka request with `api_key` and `topic_prefix` to `interceptor`, and waits for that."""
        intercepted = threading.Event()

        def run_interceptor(proxy: KafkaProxy, connection: ProxiedConnection, frame: bytes) -> bytes | None:
            if topic_prefix.encode() not in frame:
                self.interceptors[api_key] = run_interceptor
                return frame
            try:
                return interceptor(proxy, connection, frame)
            finally:
                intercepted.set()

        self.interceptors[api_key] = run_interceptor
        assert intercepted.wait(60), (
            f"no request with API key {api_key} within 60 s; the log ends:\n{self.leader.process.get_log_tail()}"
        )

    def find_replication_connection(self) -> ProxiedConnection:
        def find_connection() -> ProxiedConnection | None:
            ports = [port for (port,) in self.db.execute_sql("SELECT client_port FROM pg_stat_replication")]
            return next(
                (connection for connection in self.postgres_proxy.list_connections() if connection.port in ports), None
            )

        return wait_until(find_connection, "the replication connection")

    def start_postgres(self) -> None:
        self.postgres.start_server()
        self.db.connection.close()
        self.db.connection = self.db.open_connection()

    def open_gap(self) -> None:
        """Starts an interval, ended by `close_gap`, whose changes may be covered by a load and not sent as events."""
        snapshot = self.db.query_value("SELECT pg_current_snapshot()::text")
        self.measure_latency()
        self.db.execute_sql("INSERT INTO gap VALUES (%s, NULL)", snapshot)

    def close_gap(self) -> None:
        self.db.execute_sql("UPDATE gap SET until = pg_current_snapshot() WHERE until IS NULL")

    def describe_partitions(self, topic: str | None = None) -> list[Any]:
        def list_partitions() -> list[Any]:
            try:
                topics = self.admin.list_topics(topic, timeout=2).topics.values()
            except KafkaException:
                return []
            return [partition for metadata in topics for partition in metadata.partitions.values()]

        return wait_until(list_partitions, "topic metadata")

    def wait_for_all_replicas(self) -> None:
        wait_until(
            lambda: all(len(partition.isrs) == 3 for partition in self.describe_partitions()),
            "all replicas to be in sync",
            poll_interval=0.2,
        )

    @contextmanager
    def kill_partition_leader(self, topic: str) -> Iterator[None]:
        """Kills the broker that leads the first partition of `topic`. Restarts it after the block, without waiting."""
        self.wait_for_all_replicas()
        broker = self.kafka.brokers[self.describe_partitions(topic)[0].leader]
        broker.kill_broker()
        yield
        broker.start_broker()
