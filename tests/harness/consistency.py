"""Asserts that a replay of the topics yields exactly the published rows."""

from collections.abc import Iterator
from typing import Any

import psycopg
from psycopg import sql

import replay

from .pipeline import Pipeline


def assert_topics_match_tables(pipeline: Pipeline) -> None:
    """Runs every check of `replay.py` on the current records. Call `wait_until_caught_up` first."""
    for name, table, replayed in _pair_tables(pipeline):
        try:
            replay.compare_table(pipeline.database.connection, table, None, replayed)
        except (replay.MismatchError, psycopg.DataError) as error:
            raise AssertionError(f"{name}: {error}") from error


def assert_topics_match_tables_in_bulk(pipeline: Pipeline) -> None:
    """A faster variant for millions of rows without arrays. It compares only values, in PostgreSQL."""
    connection = pipeline.database.connection
    for name, table, replayed in _pair_tables(pipeline):
        columns = [column.name for column in table.columns]
        replay.stage_rows(connection, table, [])
        with connection.cursor().copy("COPY pg_temp.staged FROM STDIN") as copy:
            for row in replayed.list_rows():
                copy.write_row([row.get(column) for column in columns])
        text = f"ROW({sql.SQL(', ').join(map(sql.Identifier, columns)).as_string(connection)})::text"
        published_query = f"SELECT {text} FROM {table.source} WHERE {table.row_filter or 'true'}"
        replayed_query = f"SELECT {text} FROM pg_temp.staged"
        missing, surplus = (
            _select_extra_rows(connection, published_query, replayed_query),
            _select_extra_rows(connection, replayed_query, published_query),
        )
        assert missing == surplus == [], f"{name}: missing {missing}, surplus {surplus}"


def _select_extra_rows(connection: psycopg.Connection[Any], query: str, other_query: str) -> list[str]:
    return [row for (row,) in connection.execute(f"{query} EXCEPT ALL {other_query} LIMIT 3")]


def _pair_tables(pipeline: Pipeline) -> Iterator[tuple[str, replay.PublishedTable, replay.ReplayedTable]]:
    assert replay.WITHHELD_MARKER.decode() not in pipeline.read_log(), "a withheld value is in the log"
    replayed = replay.replay_tables(pipeline.topics.brokers, pipeline.name, replay.AvroDecoder(pipeline.registry_url))
    published = replay.read_publication(pipeline.database.connection)
    assert published, "the publication `pub` has no tables"
    for key, table in published.items():
        yield ".".join(key), table, replayed.get(key, replay.ReplayedTable(""))
