"""The servers that tests share. `python -m harness.services COMMAND...` runs a command with them."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .kafka import Kafka
from .postgres import Postgres

POSTGRES_VARIABLE = "PGSLUICE_TEST_POSTGRES"
BROKERS_VARIABLE = "PGSLUICE_TEST_BROKERS"


@contextmanager
def start_shared_servers(includes_postgres: bool = True) -> Iterator[None]:
    """Starts each server whose environment variable is unset, and sets the variable for child processes."""
    with ExitStack() as servers:
        if includes_postgres and POSTGRES_VARIABLE not in os.environ:
            os.environ[POSTGRES_VARIABLE] = servers.enter_context(Postgres()).url
        if BROKERS_VARIABLE not in os.environ:
            os.environ[BROKERS_VARIABLE] = servers.enter_context(Kafka()).address
        yield


if __name__ == "__main__":
    with start_shared_servers():
        sys.exit(subprocess.call(sys.argv[1:]))
