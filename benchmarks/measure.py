"""Measures every system externally, by its topics' end offsets and its process's CPU clock."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition

from harness.database import Database
from harness.process import Process
from harness.topics import Topics

from .jobs import Job
from .servers import Servers

SAMPLE_SECONDS = 0.02
# With thousands of topics a poll is expensive, so polling is limited to this fraction of the time.
MAX_POLLING_FRACTION = 0.1
QUIET_SECONDS = 1
STALL_SECONDS = 120
WRITE_TIMEOUT_SECONDS = 300
TIMEOUT_SECONDS = 3600
COMMITTED_READ_SETTINGS = {"isolation.level": "read_committed", "fetch.queue.backoff.ms": 10}

RATE_COLUMN, CPU_COLUMN, MEMORY_COLUMN, SECONDS_COLUMN, DECODER_COLUMN = (
    "Events/s",
    "CPU µs/event",
    "Peak RSS MB",
    "Seconds",
    "Decoder busy %",
)
WATERMARK_COLUMN = "Watermarks"
type Measurements = dict[str, float]
"""Values, keyed by their column headings."""
type Run = Callable[[], Measurements]


@dataclass(frozen=True)
class InitialCounts:
    """The content of a system's topics before the measurement."""

    offsets: int = 0
    message_count: int = 0


@dataclass(frozen=True)
class Trial:
    """One system's turn on a job's database."""

    job: Job
    message_count: int
    db: Database
    servers: Servers
    enter_remote_namespace: Callable[[], AbstractContextManager[None]]
    """Systems are started inside this context manager."""
    measure: Callable[[Trial, Process, Topics, InitialCounts], Measurements]
    """Measures a system whose process has just started."""
    name: str = ""
    """The system's slot name and topic prefix."""
    connector: Mapping[str, str] = field(default_factory=dict)
    """One of the job's `connectors`."""

    @property
    def postgres_url(self) -> str:
        """The URL that a system connects to."""
        return self.db.url + (f"?sslmode=verify-full&sslrootcert={self.servers.certificate}" if self.job.tls else "")

    @property
    def brokers(self) -> str:
        return self.servers.tls_brokers if self.job.tls else self.servers.brokers


@dataclass(frozen=True)
class Sample:
    seconds: float
    cpu_seconds: float
    decoder_seconds: float
    offsets: int


def measure_throughput(trial: Trial, process: Process, topics: Topics, before: InitialCounts) -> Measurements:
    """Samples a system until it has delivered the job. Counts its messages only after it is killed."""
    samples = _collect_samples(trial, process, topics, before.offsets)
    peak = process.get_peak_memory()
    process.kill_process()
    messages = count_messages(topics) - before.message_count
    if messages != trial.message_count:
        raise SystemExit(f"{topics.prefix} delivered {messages:,} messages, expected {trial.message_count:,}")

    last_sample = samples[-1]
    totals = {SECONDS_COLUMN: last_sample.seconds - samples[0].seconds, MEMORY_COLUMN: peak / 1e6}
    midpoint = [sample for sample in samples if sample.offsets <= last_sample.offsets / 2][-1]
    if not midpoint.offsets:  # Too fast to compute a rate.
        return totals
    if trial.job.has_many_tables and samples[-2].offsets > midpoint.offsets:
        # The samples are far apart, so the last one was taken well after the last offset was written.
        last_sample = samples[-2]
    # Commit markers and tombstones take offsets too.
    events = messages * (last_sample.offsets - midpoint.offsets) / samples[-1].offsets
    seconds = last_sample.seconds - midpoint.seconds
    result = {
        RATE_COLUMN: events / seconds,
        CPU_COLUMN: (last_sample.cpu_seconds - midpoint.cpu_seconds) * 1e6 / events,
        **totals,
    }
    if trial.job.backlog and midpoint.decoder_seconds:
        result[DECODER_COLUMN] = (last_sample.decoder_seconds - midpoint.decoder_seconds) / seconds * 100
    return result


def wait_for_offsets(process: Process, topics: Topics, offset_count: int, poll_interval: float = 0.1) -> None:
    """Waits until `offset_count` offsets of `topics` are committed."""
    process.wait_until(
        lambda: topics.sum_end_offsets(topics.list_partitions(), committed=True) >= offset_count,
        f"{offset_count:,} offsets",
        WRITE_TIMEOUT_SECONDS,
        poll_interval,
    )


def get_backend_cpu_seconds(db: Database, condition: str) -> float:
    """The CPU time so far of the server's processes that meet this condition on `pg_stat_activity`."""
    pids = db.execute_sql(f"SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND {condition}")
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for (pid,) in pids) / 1e9


def count_messages(topics: Topics) -> int:
    """Counts the committed messages, without tombstones."""
    partitions = [
        TopicPartition(partition.topic, partition.partition, OFFSET_BEGINNING) for partition in topics.list_partitions()
    ]
    settings = {"group.id": topics.prefix, "enable.auto.commit": False, "enable.partition.eof": True}
    count, unread = 0, {(partition.topic, partition.partition) for partition in partitions}
    with closing(Consumer({"bootstrap.servers": topics.brokers, **COMMITTED_READ_SETTINGS, **settings})) as consumer:
        consumer.assign(partitions)
        while unread:
            for message in consumer.consume(10_000, 0.1):
                if not (error := message.error()):
                    count += message.value() is not None
                elif error.code() == KafkaError._PARTITION_EOF:
                    unread.discard((str(message.topic()), message.partition() or 0))
                else:
                    raise KafkaException(error)
    return count


def _collect_samples(trial: Trial, process: Process, topics: Topics, before: int) -> list[Sample]:
    """Takes a sample whenever the end offsets grow. The last sample is at the last commit marker, if there is one."""
    samples = [Sample(time.monotonic(), 0, 0, 0)]

    def is_finished() -> bool:
        poll_start, partitions = time.monotonic(), topics.list_partitions()
        offsets, now = topics.sum_end_offsets(partitions) - before, time.monotonic()
        if now - samples[-1].seconds > STALL_SECONDS:
            raise SystemExit(f"{topics.prefix} has stopped delivering; the log ends:\n{process.get_log_tail()}")
        if offsets > samples[-1].offsets:
            decoder_seconds = get_backend_cpu_seconds(trial.db, "backend_type = 'walsender' AND query ~ '^START'")
            samples.append(Sample(now, process.get_cpu_seconds(), decoder_seconds, offsets))
        is_quiet = offsets >= trial.message_count and now - samples[-1].seconds > QUIET_SECONDS
        if is_quiet and topics.sum_end_offsets(partitions, committed=True) - before == offsets:
            return True
        time.sleep(max(SAMPLE_SECONDS, (now - poll_start) / MAX_POLLING_FRACTION if len(partitions) > 100 else 0))
        return False

    process.wait_until(is_finished, f"{trial.message_count:,} messages", TIMEOUT_SECONDS, poll_interval=0)
    return samples
