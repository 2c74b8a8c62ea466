"""The time from a commit to a consumer, while pgbench commits at a steady rate."""

import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from statistics import quantiles

from confluent_kafka import OFFSET_END, Consumer, TopicPartition

from harness.database import Database, get_client_path
from harness.process import Process
from harness.topics import Topics

from .jobs import STAMPED_ORDER
from .measure import TIMEOUT_SECONDS, InitialCounts, Measurements, Trial, wait_for_offsets

READ_COMMITTED, READ_UNCOMMITTED = ISOLATION_LEVELS = ("read_committed", "read_uncommitted")
WARM_UP_ROWS = 200_000
STAMP, STAMP_DIGITS = b"stamp", 16


def measure_latency(trial: Trial, process: Process, topics: Topics, _before: InitialCounts) -> Measurements:
    """A backlog first warms up the JVM, if the system has one."""
    values = "nextval('order_id'), gen_random_uuid(), g, '', '', '', 1, 1, true, now(), now(), '{}'"
    trial.db.execute_sql(f"INSERT INTO orders SELECT {values} FROM generate_series(1, {WARM_UP_ROWS}) g")
    wait_for_offsets(process, topics, WARM_UP_ROWS)
    # The goals are for `read_committed`. It comes last, when a JVM has also compiled its code for small batches.
    levels = [READ_COMMITTED] if trial.job.has_cold_broker else [READ_UNCOMMITTED, READ_COMMITTED]
    count = trial.message_count // len(levels)
    result: Measurements = {}
    for isolation_level in levels:
        with run_steady_commits(trial.db, topics, trial.job.commits_per_second, isolation_level) as delays:
            result |= compute_percentiles(isolation_level, islice(delays, count // 5, count))
    return result


def get_percentile_columns(isolation_level: str) -> tuple[str, str]:
    return f"{isolation_level} p50 ms", f"{isolation_level} p99 ms"


def compute_percentiles(isolation_level: str, delays: Iterable[float]) -> Measurements:
    cut_points = quantiles(delays, n=100)
    return dict(zip(get_percentile_columns(isolation_level), (cut_points[49], cut_points[98]), strict=True))


@contextmanager
def run_steady_commits(db: Database, topics: Topics, rate: int, isolation_level: str) -> Iterator[Iterator[float]]:
    """Yields an iterator over the delay of each row in milliseconds, from the timestamp that the row contains."""

    def read_delays() -> Iterator[float]:
        while (message := consumer.poll(30)) is not None:
            if not message.error() and (value := message.value()) and STAMP in value:
                yield time.time() * 1e3 - int(value.partition(STAMP)[2][:STAMP_DIGITS]) / 1e3
        raise SystemExit(f"{topics.prefix} has stopped delivering")

    settings = {"group.id": topics.prefix, "enable.auto.commit": False, "enable.partition.eof": True}
    with (
        closing(
            Consumer({"bootstrap.servers": topics.brokers, "isolation.level": isolation_level, **settings})
        ) as consumer,
        tempfile.NamedTemporaryFile("w") as script,
    ):
        consumer.assign(
            [TopicPartition(partition.topic, partition.partition, OFFSET_END) for partition in topics.list_partitions()]
        )
        consumer.poll(30)  # Returns at the end of the partition, once the consumer is fetching.
        print(STAMPED_ORDER, file=script, flush=True)
        rate_flags = [f"--rate={rate}", f"--time={TIMEOUT_SECONDS}", "--client=2"]
        pgbench = [
            str(get_client_path("pgbench")),
            "--no-vacuum",
            "--protocol=prepared",
            f"--file={script.name}",
            *rate_flags,
        ]
        with subprocess.Popen([*pgbench, db.url], stdout=subprocess.DEVNULL) as writer:
            try:
                yield read_delays()
            finally:
                writer.kill()
