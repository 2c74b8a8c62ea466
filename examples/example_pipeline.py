"""The servers and the pipeline that an example runs on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from examples.demo import print_section
from harness import services
from harness.database import Database
from harness.pipeline import Pipeline


@contextmanager
def start_pipeline(heading: str, setup_sql: str, config: Path) -> Iterator[Pipeline]:
    """Yields a running pipeline that has loaded the tables of `setup_sql` with `config`, and then removes it."""
    with (
        services.start_shared_servers(),
        Database(os.environ[services.POSTGRES_VARIABLE]) as db,
        Pipeline(db, os.environ[services.BROKERS_VARIABLE]) as pipeline,
    ):
        db.run_psql(setup_sql)
        pipeline.write_config(config.read_text())
        print_section(heading, config.read_text())
        pipeline.run_command("apply", "--yes")
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        yield pipeline
