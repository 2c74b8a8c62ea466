"""An embedded ClickHouse server, from chdb.

It runs no background consumers, so `consume_block` runs the query of each view on a Kafka table explicitly.
"""

import functools
import json
import time
from typing import Any, Self

from chdb.session import Session

from . import sinks
from .database import Database

LOSSLESS_OUTPUT_SETTINGS = (
    "output_format_decimal_trailing_zeros",
    "output_format_json_quote_decimals",
    "output_format_json_quote_denormals",
    "output_format_json_validate_utf8",
)
MANUAL_CONSUME_SETTINGS = "kafka_commit_on_select = 1, kafka_poll_timeout_ms = 100, kafka_flush_interval_ms = 300,"
TIMEOUT_SECONDS = 90


@functools.cache
def _get_session() -> Any:
    """Kafka tables work only in a process's first session."""
    return Session()


class ClickHouse:
    """An empty database that exists inside a `with` block. A process can have only one at a time."""

    def __enter__(self) -> Self:
        self.run_query("CREATE DATABASE warehouse; USE warehouse")
        self._feeds: dict[str, tuple[str, str]] = {}
        for setting in ("stream_like_engine_allow_direct_select", *LOSSLESS_OUTPUT_SETTINGS):
            self.run_query(f"SET {setting} = 1")
        return self

    def __exit__(self, *_: object) -> None:
        self.run_query("USE default; DROP DATABASE warehouse SYNC")

    def run_query(self, sql: str, output_format: str = "TSVRaw") -> str:
        return str(_get_session().query(sql, output_format).data())

    def query_rows(self, sql: str) -> list[dict[str, Any]]:
        """Returns the rows of `sql`. Floats are parsed as strings, so that none is rounded."""
        return [json.loads(line, parse_float=str) for line in self.run_query(sql, "JSONEachRow").split("\n") if line]

    def query_published_rows(self, db: Database, table: str, source: str) -> list[dict[str, Any]]:
        """Returns the rows of `source` in the form that `sinks.describe_difference` takes."""
        binary_columns = (column.name for column in sinks.list_columns(db, table) if column.cast == "bytea")
        hex_columns = "".join(rf" REPLACE ('\\x' || hex(`{name}`) AS `{name}`)" for name in binary_columns)
        return self.query_rows(f"SELECT *{hex_columns} FROM {source}")

    def apply_ddl(self, ddl: str) -> None:
        """Runs the output of `pgsluice schema`."""
        self.run_query(ddl.replace("ENGINE = Kafka SETTINGS", f"ENGINE = Kafka SETTINGS {MANUAL_CONSUME_SETTINGS}"))
        for view in self.query_rows("SELECT name, target_table, as_select FROM system.tables WHERE name LIKE '%feed'"):
            self._feeds[view["name"].removesuffix("_feed")] = view["target_table"], view["as_select"]
            self.run_query(f"DROP VIEW `{view['name']}`")

    def consume_block(self, table: str) -> None:
        """Inserts one block of `table`'s records. Columns are matched by name, as in a materialized view."""
        target_table, query = self._feeds[table]
        names = ", ".join(f"`{column['name']}`" for column in self.query_rows(f"DESCRIBE ({query})"))
        self.run_query(f"INSERT INTO `{target_table}` ({names}) {query}")

    def consume_until_equal(self, db: Database, table: str, micros_per_unit: int = 1) -> int:
        """Consumes records until `table` equals the published rows, and returns its row count."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            self.consume_block(table)
            rows = self.query_published_rows(db, table, f"`{table}` FINAL")
            if not (difference := sinks.describe_difference(db, table, rows, micros_per_unit)):
                return len(rows)
            assert time.monotonic() < deadline, difference

    def consume_to_watermark(self, pipeline_name: str, position: int) -> None:
        """Consumes every topic until the last complete watermark is at or above `position`."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not self.query_rows(f"SELECT * FROM `{pipeline_name}_watermark` WHERE position >= {position}"):
            assert time.monotonic() < deadline, f"no complete watermark reached position {position}"
            for table in self._feeds:
                self.consume_block(table)
