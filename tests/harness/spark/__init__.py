"""Runs Spark with Delta Lake in one JVM on loopback, with a Hive metastore that one process can open at a time."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness import install
from harness.pipeline import Pipeline
from harness.process import Process

SPARK_VERSION = "4.3.0"
SPARK_ARTIFACTS = (
    "io.delta:delta-spark_4.3_2.13:4.5.0",
    *(f"org.apache.spark:spark-{part}_2.13:{SPARK_VERSION}" for part in ("avro", "sql-kafka-0-10")),
)
JOB_PATH = install.ROOT / "examples/spark/job.py"
DATABASE = "warehouse"
TIMEOUT_SECONDS = 900
SETTINGS = {
    "spark.master": "local[2]",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "ERROR",
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.sql.catalogImplementation": "hive",
    # No result may depend on the session's zone.
    "spark.sql.session.timeZone": "Pacific/Chatham",
    # The tables are small, so extra tasks and generated code cost more than they save.
    "spark.sql.shuffle.partitions": "1",
    "spark.databricks.delta.snapshotPartitions": "1",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.codegen.wholeStage": "false",
}

type RunQuery = Callable[[str], list[dict[str, Any]]]


def install_pyspark() -> Path:
    """Returns the `bin` directory of an environment of its own, so that CI does not download Spark."""

    def install_package(directory: Path) -> None:
        install.run_command(sys.executable, "-m", "venv", directory)
        install.run_command(directory / "bin/pip", "install", "--quiet", f"pyspark=={SPARK_VERSION}")

    return install.install_once(install.DEV_DIR / f"pyspark-{SPARK_VERSION}", install_package) / "bin"


class SparkWarehouse:
    """The Delta tables of `pipeline`, which are stored in its `work_directory`."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.bin_directory = pipeline, install_pyspark()
        self.directory = pipeline.work_directory / "spark"
        self.directory.mkdir()
        self._sql_paths: dict[str, Path] = {}
        self._run_count = 0
        [spark_jars] = self.bin_directory.parent.glob("lib/*/site-packages/pyspark/jars")
        settings = {
            **SETTINGS,
            # Unlike spark.jars, this copies no file. Spark's own libraries come first.
            "spark.driver.extraClassPath": f"{spark_jars}/*:{install.install_jars('spark', SPARK_ARTIFACTS)}",
            "spark.local.dir": self.directory,
            "spark.driver.extraJavaOptions": f"{' '.join(install.QUICK_JVM[1:])} -Djava.io.tmpdir={self.directory}",
        }
        (self.directory / "spark-defaults.conf").write_text("".join(f"{name} {settings[name]}\n" for name in settings))
        self._env = {
            **{
                name: value
                for name, value in os.environ.items()
                if not name.startswith(("SPARK_", "PYSPARK_", "HADOOP_"))
            },
            "PATH": f"{self.bin_directory}{os.pathsep}{os.environ['PATH']}",
            "SPARK_CONF_DIR": str(self.directory),
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_LOCAL_HOSTNAME": "localhost",
        }

    def write_sql(self, table: str) -> str:
        """Stores and returns the output of `pgsluice schema`. The job reads it at its next start."""
        sql = self.pipeline.run_command("schema", table, "--for", "spark").stdout
        self._sql_paths.setdefault(table, self.directory / f"table-{len(self._sql_paths)}.sql").write_text(sql)
        return sql

    @contextmanager
    def run_job(self, *arguments: str) -> Iterator[Process]:
        """Runs job.py during the block, and then kills it with SIGKILL."""
        pipeline, self._run_count = self.pipeline, self._run_count + 1
        flags = (
            f"--brokers={pipeline.topics.brokers}",
            f"--registry={pipeline.registry_url}",
            f"--database={DATABASE}",
        )
        command = [self.bin_directory / "spark-submit", JOB_PATH, *flags, *arguments, *self._sql_paths.values()]
        job = Process(command, self.directory / f"job-{self._run_count}.log", cwd=self.directory, env=self._env)
        try:
            yield job
        finally:
            # The JVM and its Python child are the process group that `Process` created.
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            job.wait_for_exit()

    def merge_once(self, *arguments: str, exit_code: int = 0) -> str:
        """Runs job.py up to the newest watermark, and returns its output."""
        with self.run_job("--once", *arguments) as job:
            assert job.wait_for_exit(TIMEOUT_SECONDS) == exit_code, job.log_path.read_text()[-20_000:]
        return job.log_path.read_text()

    @contextmanager
    def open_session(self) -> Iterator[RunQuery]:
        """Yields a function that runs one statement in the job's database, and returns its rows."""
        log_path = self.directory / "session.log"
        command = [self.bin_directory / "python", Path(__file__).with_name("run_sql.py")]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            log_path.open("w") as log,
            subprocess.Popen(command, cwd=self.directory, env=self._env, stderr=log, **pipes) as session,
        ):

            def run_query(sql: str) -> list[dict[str, Any]]:
                assert session.stdin
                assert session.stdout
                print(json.dumps(sql), file=session.stdin, flush=True)
                line = session.stdout.readline()
                assert line, f"Spark failed on {sql}:\n{log_path.read_text()[-5000:]}"
                return [json.loads(row, parse_float=str) for row in json.loads(line)]

            run_query(f"USE {DATABASE}")
            yield run_query
