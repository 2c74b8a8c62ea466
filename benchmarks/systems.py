"""The systems under test. Each context manager creates its slot before the backlog is written, and yields a `Run`."""

import json
import resource
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from differential.capture import list_salt_variables
from harness.database import get_client_path
from harness.pipeline import Pipeline
from harness.takeover import PLAIN_JSON_SETTINGS, import_connector
from harness.topics import Topics

from .debezium import build_job_settings, prepare_debezium
from .jobs import Job
from .measure import (
    CPU_COLUMN,
    RATE_COLUMN,
    SECONDS_COLUMN,
    WATERMARK_COLUMN,
    InitialCounts,
    Measurements,
    Run,
    Trial,
    count_messages,
)

JSON_SETTINGS = 'messages.encoding = "json"'
DIALECT_SETTINGS = f'{JSON_SETTINGS}\nmessages.dialect = "debezium"'
WATERMARK_SETTINGS = 'watermarks.interval = "1s"'
PARTITION_BY_SETTINGS = 'tables.orders = { partition_by = ["customer"], allow_partition_moves = true }'


@contextmanager
def prepare_pgsluice(trial: Trial, settings: str = "") -> Iterator[Run]:
    """Uses the defaults but for `settings`. For a job with connectors, it uses the config that `import` derives."""
    with Pipeline(trial.db, trial.servers.brokers, trial.name) as pipeline:
        pipeline.flags |= {"--postgres": trial.postgres_url, "--brokers": trial.brokers}
        if trial.job.connectors:
            connector_settings = build_job_settings(trial) | PLAIN_JSON_SETTINGS
            pipeline.env |= list_salt_variables(connector_settings)
            import_connector(pipeline, connector_settings)
        else:
            ca_path = json.dumps(str(trial.servers.certificate))
            tls = f'kafka.properties = {{ "security.protocol" = "ssl", "ssl.ca.location" = {ca_path} }}'
            pipeline.write_config(f"{settings}\n{trial.job.config}\n{tls if trial.job.tls else ''}")
        topics, before = pipeline.topics, InitialCounts()
        if trial.job.is_streaming:
            pipeline.run_command("run", "--until-caught-up")
            before = InitialCounts(topics.sum_end_offsets(topics.list_partitions()), count_messages(topics))

        def run_measurement() -> Measurements:
            started = time.time()
            with trial.enter_remote_namespace():
                pipeline.start_process()
            measurements = trial.measure(trial, pipeline.process, topics, before)
            if settings == WATERMARK_SETTINGS:
                measurements[WATERMARK_COLUMN] = _count_watermarks(topics, started, measurements[SECONDS_COLUMN])
            return measurements

        yield run_measurement


def _count_watermarks(topics: Topics, started: float, seconds: float) -> int:
    """Counts the watermark records of the timed period. With none, the run would not show their cost."""
    write_times = (message.timestamp()[1] / 1000 for message in topics.read_messages("watermarks"))
    return sum(started <= write_time <= started + seconds for write_time in write_times)


@contextmanager
def prepare_baseline(trial: Trial) -> Iterator[Run]:
    """PostgreSQL's own clients, writing to /dev/null: pg_recvlogical for a backlog, and COPY for a load."""
    db = trial.db

    def receive_backlog() -> Measurements:
        options = ["--option=proto_version=1", "--option=publication_names=pub", "--fsync-interval=0", "--no-loop"]
        end_lsn = db.query_value("SELECT pg_current_wal_lsn()")
        stream = [f"--slot={trial.name}", "--start", f"--endpos={end_lsn}", "--file=-"]
        return _time_program(
            trial, get_client_path("pg_recvlogical"), f"--dbname={trial.postgres_url}", *stream, *options
        )

    def copy_tables() -> Measurements:
        tables = db.execute_sql("SELECT format('%I.%I', schemaname, tablename) FROM pg_publication_tables")
        copies = (f"--command=COPY {table} TO STDOUT" for (table,) in tables)
        return _time_program(trial, get_client_path("psql"), "-X", trial.postgres_url, *copies)

    if trial.job.backlog:
        db.execute_sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", trial.name)
    yield receive_backlog if trial.job.backlog else copy_tables


def _time_program(trial: Trial, *command: str | Path) -> Measurements:
    started, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    with trial.enter_remote_namespace():
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    seconds, after = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return {
        RATE_COLUMN: trial.message_count / seconds,
        CPU_COLUMN: cpu_seconds * 1e6 / trial.message_count,
        SECONDS_COLUMN: seconds,
    }


SYSTEMS: dict[str, Callable[[Trial], AbstractContextManager[Run]]] = {
    "pgsluice": prepare_pgsluice,
    "pgsluice-idempotent": partial(prepare_pgsluice, settings='kafka.delivery = "idempotent"'),
    "pgsluice-watermarks": partial(prepare_pgsluice, settings=WATERMARK_SETTINGS),
    "pgsluice-partition-by": partial(prepare_pgsluice, settings=PARTITION_BY_SETTINGS),
    "pgsluice-json": partial(prepare_pgsluice, settings=JSON_SETTINGS),
    "pgsluice-debezium": partial(prepare_pgsluice, settings=DIALECT_SETTINGS),
    "debezium": partial(prepare_debezium, avro=True),
    "debezium-json": partial(prepare_debezium, avro=False),
    "debezium-eager": partial(prepare_debezium, avro=True, eager=True),
    "debezium-exactly-once": partial(prepare_debezium, avro=True, eager=True, exactly_once=True),
    "baseline": prepare_baseline,
}


def supports_job(system: str, job: Job) -> bool:
    if job.connectors or system == "pgsluice-partition-by":
        return system in job.systems
    if system == "debezium-exactly-once":
        return bool(job.commits_per_second)
    if system.startswith("pgsluice"):
        return True
    if job.is_live:
        return system in ("debezium", "debezium-eager")
    return system != "debezium-eager" and job.is_comparable
