"""The PostgreSQL server and Kafka broker that all systems share. Both accept TLS and plaintext connections."""

import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from confluent_kafka import OFFSET_END, Consumer, Producer, TopicPartition

from harness.kafka import BENCHMARK_JVM, Kafka
from harness.postgres import Postgres
from harness.process import Process, reserve_port
from harness.secured import TlsIdentity
from harness.topics import Topics

# No checkpoint or vacuum may start while one system is timed and not while another is.
POSTGRES_SETTINGS = {"autovacuum": "off", "checkpoint_timeout": "1d", "max_wal_size": "20GB"}
# Each system has a slot for each of its runs.
SHARED_POSTGRES_SETTINGS = POSTGRES_SETTINGS | {"ssl": "on", "max_replication_slots": "200"}
KAFKA_SETTINGS = {
    # The default of 100 kB would cap every system at that much for each round trip.
    "socket.receive.buffer.bytes": "-1",
    # By default, a Java producer's transaction waits 20 ms in the broker if the previous one is still ending.
    "add.partitions.to.txn.retry.backoff.ms": "1",
}
IDLE_WINDOW_SECONDS, IDLE_CPU_FRACTION, IDLE_TIMEOUT_SECONDS = 1.2, 0.15, 60
WARM_UP_SECONDS, WARM_UP_PRODUCERS = 45, 4


@dataclass(frozen=True)
class Servers:
    postgres: str
    brokers: str
    tls_brokers: str
    certificate: Path
    broker_process: Process

    def wait_until_idle(self) -> None:
        """Waits until the broker has deleted the previous system's topics, which it starts after a second."""
        deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            cpu_seconds = self.broker_process.get_cpu_seconds()
            time.sleep(IDLE_WINDOW_SECONDS)
            if self.broker_process.get_cpu_seconds() - cpu_seconds < IDLE_WINDOW_SECONDS * IDLE_CPU_FRACTION:
                return


@contextmanager
def start_servers() -> Iterator[Servers]:
    os.environ["PGSSLMODE"] = "disable"
    with tempfile.TemporaryDirectory(prefix="pgsluice-bench-") as work_directory:
        identity, tls_brokers = TlsIdentity(Path(work_directory), "server"), f"127.0.0.1:{reserve_port()}"
        postgres = Postgres(settings=SHARED_POSTGRES_SETTINGS)
        postgres.add_files({"server.key": identity.key, "server.crt": identity.certificate})
        (postgres.data_directory / "pg_hba.conf").write_text("host all all 127.0.0.0/8 trust\n")
        settings = KAFKA_SETTINGS | identity.get_kafka_settings()
        with postgres, Kafka(settings=settings, jvm=BENCHMARK_JVM, listeners={"SSL": tls_brokers}) as kafka:
            yield Servers(postgres.url, kafka.address, tls_brokers, identity.certificate, kafka.brokers[0].process)


@contextmanager
def start_cold_broker(servers: Servers) -> Iterator[Servers]:
    """Yields `servers` with a new plaintext broker."""
    with Kafka(settings=KAFKA_SETTINGS, jvm=BENCHMARK_JVM) as kafka:
        yield replace(servers, brokers=kafka.address, broker_process=kafka.brokers[0].process)


def warm_up_broker(brokers: str) -> None:
    """A new broker is several times slower until its JVM has compiled the request handlers."""
    topics, deadline = Topics(brokers, "warm"), time.monotonic() + WARM_UP_SECONDS
    topics.create_topic("up")

    def run_transactions(index: int) -> None:
        producer = Producer({"bootstrap.servers": brokers, "transactional.id": f"warm-{index}", "linger.ms": 0})
        producer.init_transactions()
        while time.monotonic() < deadline:
            producer.begin_transaction()
            producer.produce("warm.up", b"value", b"key")
            producer.commit_transaction()
            time.sleep(0.001)

    settings = {"bootstrap.servers": brokers, "group.id": "warm", "enable.auto.commit": False}
    with closing(Consumer(settings)) as consumer, ThreadPoolExecutor(WARM_UP_PRODUCERS) as writers:
        consumer.assign([TopicPartition("warm.up", 0, OFFSET_END)])
        results = writers.map(run_transactions, range(WARM_UP_PRODUCERS))
        while time.monotonic() < deadline:
            consumer.consume(1000, 0.1)
        list(results)
    topics.delete_topics()
