"""A fresh database, dropped with its replication slots afterwards."""

import subprocess
import uuid
from pathlib import Path
from typing import Any, Self

import psycopg

import replay

from . import install
from .postgres import NEWEST_VERSION
from .process import wait_until


def get_client_path(program: str) -> Path:
    """Returns the path of the newest version of the client `program`, which supports every server version."""
    return install.install_postgres(NEWEST_VERSION) / program


class Database:
    """A database that exists inside a `with` block. `server_url` is a superuser's URL without a database name."""

    def __init__(self, server_url: str, name: str | None = None, options: str = "") -> None:
        self.server_url, self.options = server_url, options
        self.name = name or f"t{uuid.uuid4().hex[:10]}"
        self.url = f"{server_url}/{self.name}"

    def __enter__(self) -> Self:
        with self._open_admin_connection() as admin:
            admin.execute(f"CREATE DATABASE {self.name} {self.options}")
        self.connection = self.open_connection()
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()
        with self._open_admin_connection() as admin:
            terminate_walsenders = (
                "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE database = %s AND active"
            )
            wait_until(
                lambda: not admin.execute(terminate_walsenders, [self.name]).rowcount, "the slots to be released"
            )
            # A failed test can leave `synchronous_standby_names` set without a standby.
            admin.execute("SET synchronous_commit = local")
            admin.execute(f"DROP DATABASE {self.name} WITH (FORCE)")

    def attach_to_server(self, server_url: str) -> Database:
        """Returns this database on the standby or restored server at `server_url`. It is never dropped."""
        copy = Database(server_url, self.name)
        copy.connection = copy.open_connection()
        return copy

    def open_connection(self) -> psycopg.Connection[Any]:
        """Opens another connection, in autocommit mode."""
        return psycopg.connect(self.url, autocommit=True, options=replay.SESSION_OPTIONS, client_encoding="UTF8")

    def execute_sql(self, sql: str, *parameters: object) -> psycopg.Cursor[Any]:
        """Runs all statements of `sql` in one transaction."""
        return self.connection.execute(sql, parameters or None)

    def query_value(self, sql: str, *parameters: object) -> Any:
        """Returns the first column of the first row."""
        return self.execute_sql(sql, *parameters).fetchall()[0][0]

    def run_psql(self, script: str) -> None:
        """Runs each statement of `script` in its own transaction."""
        subprocess.run(
            [get_client_path("psql"), "-Xq", "-v", "ON_ERROR_STOP=1", self.url], input=script, text=True, check=True
        )

    def list_slots(self) -> list[str]:
        query = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database() ORDER BY 1"
        return [name for (name,) in self.execute_sql(query)]

    def _open_admin_connection(self) -> psycopg.Connection[Any]:
        return psycopg.connect(f"{self.server_url}/postgres", autocommit=True)
