"""`./dev example lakehouse`: writes each table's changes to Iceberg through Kafka Connect, and reads them back."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from string import Template

from examples.demo import print_section
from examples.insurer import CHANGES, TABLES, start_insurer_pipeline
from harness import install, sinks
from harness.clickhouse import ClickHouse
from harness.pipeline import Pipeline
from harness.process import Process, reserve_port

EXAMPLE_DIRECTORY = Path(__file__).parent
SINK_ARTIFACTS = (
    *(
        f"org.apache.iceberg:iceberg-{part}:1.12.0"
        for part in ("kafka-connect", "kafka-connect-transforms", "parquet", "orc")
    ),
    *(f"org.apache.hadoop:hadoop-client-{part}:3.5.0" for part in ("api", "runtime")),
    "io.apicurio:apicurio-registry-utils-converter:2.6.13.Final",
)
# The sink appends every change. A key's records share a partition, so its last one has the highest offset.
CURRENT_ROWS = """(SELECT * FROM icebergLocal('{}') ORDER BY _cdc.offset DESC LIMIT 1 BY _cdc.key)
WHERE _cdc.op != 'D'"""


@contextmanager
def run_kafka_connect(pipeline: Pipeline) -> Iterator[Process]:
    """Runs standalone Kafka Connect with worker.properties and iceberg.properties."""
    substitutions = {
        "PIPELINE": pipeline.name,
        "BROKERS": pipeline.topics.brokers,
        "REGISTRY": pipeline.registry_url,
        "WORK_DIRECTORY": pipeline.work_directory,
        "PORT": reserve_port(),
    }
    files = [pipeline.work_directory / name for name in ("worker.properties", "iceberg.properties")]
    for file in files:
        file.write_text(Template((EXAMPLE_DIRECTORY / file.name).read_text()).substitute(substitutions))
    print_section("Kafka Connect runs Iceberg's sink, with its own Debezium transform", files[1].read_text())
    pipeline.topics.create_topic("iceberg")
    jars = f"{install.install_jars('connect', install.CONNECT)}:{install.install_jars('iceberg', SINK_ARTIFACTS)}"
    java = ["java", *install.QUICK_JVM, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", jars]
    worker = Process(
        [*java, "org.apache.kafka.connect.cli.ConnectStandalone", *files], pipeline.work_directory / "connect.log"
    )
    try:
        yield worker
    finally:
        worker.kill_process()


def wait_for_matching_rows(reader: ClickHouse, pipeline: Pipeline, worker: Process, table: str) -> int:
    """Waits until the Iceberg table equals the published rows, and returns its row count."""
    table_directory, deadline = pipeline.work_directory / "lake" / table, time.monotonic() + 60
    worker.wait_until(lambda: any(table_directory.glob("metadata/snap-*")), f"a first commit to {table}", timeout=60)
    while True:
        rows = reader.query_published_rows(pipeline.database, table, CURRENT_ROWS.format(table_directory))
        if not (difference := sinks.describe_difference(pipeline.database, table, rows)):
            return len(rows)
        assert time.monotonic() < deadline, f"{difference}\n{worker.get_log_tail()}"
        time.sleep(0.5)


def compare_tables(reader: ClickHouse, pipeline: Pipeline, worker: Process) -> None:
    pipeline.wait_until_caught_up()
    counts = (f"{table}: {wait_for_matching_rows(reader, pipeline, worker, table)} rows, all equal" for table in TABLES)
    print_section("Iceberg, read by ClickHouse, against the publication", "\n".join(counts))


def main() -> None:
    with (
        start_insurer_pipeline(EXAMPLE_DIRECTORY / "pgsluice.toml") as pipeline,
        run_kafka_connect(pipeline) as worker,
        ClickHouse() as reader,
    ):
        compare_tables(reader, pipeline, worker)
        print_section("The application writes, and pgsluice is killed with SIGKILL", CHANGES)
        pipeline.database.run_psql(CHANGES)
        pipeline.kill_process()
        pipeline.start_process()
        compare_tables(reader, pipeline, worker)
        description = reader.run_query(f"DESCRIBE icebergLocal('{pipeline.work_directory}/lake/payments')")
        print_section("The table lake.payments", description)


if __name__ == "__main__":
    main()
