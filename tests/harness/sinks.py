"""Compares the rows in a sink with the published rows. PostgreSQL parses and normalizes both."""

from collections.abc import Iterable, Mapping
from typing import Any

import replay

from .database import Database

MICROS_PER_DAY = 86_400_000_000


def list_columns(db: Database, table: str) -> list[replay.Column]:
    return replay.read_publication(db.connection)["public", table].columns


def describe_difference(db: Database, table: str, rows: Iterable[Mapping[str, Any]], micros_per_unit: int = 1) -> str:
    """Returns an empty string if `rows` equal the published rows of `table`.

    Each value is text or a list of texts. A time may be an integer in units of `micros_per_unit`.
    """
    published = replay.read_publication(db.connection)["public", table]

    def restore_row(row: Mapping[str, Any]) -> replay.Row:
        unfit = {name.removeprefix("after."): text for name, text in (row.get("__unfit") or {}).items()}
        return {
            column.name: unfit.get(column.name) or _to_text(row[column.name], column.cast, micros_per_unit)
            for column in published.columns
        }

    replay.stage_rows(db.connection, published, [restore_row(row) for row in rows])
    expected = replay.select_texts(db.connection, published, published.source, published.row_filter or "true")
    actual = replay.select_texts(db.connection, published, "pg_temp.staged", "true")
    if expected == actual:
        return ""
    missing, surplus = replay.summarize_rows(expected - actual), replay.summarize_rows(actual - expected)
    return f"{table}: missing {missing}, surplus {surplus}"


def _to_text(value: Any, cast: str, micros_per_unit: int) -> replay.Value:
    if isinstance(value, list):
        return [_to_text(item, cast, micros_per_unit) for item in value]
    if value is None:
        return None
    if cast.startswith("time") and str(value).lstrip("-").isdigit():
        days, micros = divmod(int(value) * micros_per_unit, MICROS_PER_DAY)
        return (
            replay.format_date(days, replay.format_time(micros))
            if cast.startswith("timestamp")
            else replay.format_time(micros)
        )
    return str(value)
