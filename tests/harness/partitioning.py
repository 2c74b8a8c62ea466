"""Checks a topic with `partition_by` as its two kinds of consumer read it. It relies only on docs/partitioning.md."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from confluent_kafka import murmur2

import replay

from .pipeline import Pipeline
from .records import Row, to_envelope

POSITION_HEADER = "pgsluice.position"


@dataclass(frozen=True)
class PartitionedRecord:
    partition: int
    key: bytes
    position: int
    op: str | None
    """None for a tombstone."""
    row: Row | None
    """None for a delete."""


def compute_partition(values: Sequence[object], partition_count: int) -> int:
    """`values` are integers, texts or None."""
    return murmur2("\0".join("" if value is None else str(value) for value in values).encode(), partition_count)


def read_partitioned_records(pipeline: Pipeline, topic_suffix: str) -> list[PartitionedRecord]:
    """Returns the records partition by partition. A value is an envelope in Avro or JSON, or a flat row in Avro."""
    decoder, records = replay.AvroDecoder(pipeline.registry_url), []
    for message in pipeline.topics.read_messages(topic_suffix):
        positions = [int(value) for name, value in message.headers() or [] if name == POSITION_HEADER]
        assert len(positions) <= 1, f"{POSITION_HEADER} is repeated"
        op = row = None
        if payload := message.value():
            value: Any = json.loads(payload) if payload.startswith(b"{") else decoder.decode_message(payload)[0]
            positions = positions or [value.get("__position") or value["source"]["position"]]
            op, row = (to_envelope(value)[field] for field in ("op", "after"))
        assert positions, f"a tombstone lacks {POSITION_HEADER}"
        records.append(PartitionedRecord(message.partition(), message.key(), positions[0], op, row))
    return records


def find_anomalies(
    records: list[PartitionedRecord], rows: list[Row], columns: Sequence[str], partition_count: int
) -> Iterator[tuple[str, object]]:
    """Yields each anomaly with an example. `rows` are the table's, and `columns` are its `partition_by`."""
    for record in records:
        if record.row and record.partition != compute_partition([record.row[it] for it in columns], partition_count):
            yield "unexpected", record
    for earlier, later in pairwise(records):
        is_ordered = later.position > earlier.position if later.op else later.position == earlier.position
        if earlier.partition == later.partition and not is_ordered:
            yield "reordered", later

    def to_sorted_items(row: Row) -> tuple[tuple[str, object], ...]:
        return tuple(sorted(row.items()))

    expected = {to_sorted_items(row) for row in rows}
    by_partition = {(record.partition, record.key): record.row for record in records}
    by_position = {record.key: record.row for record in sorted(records, key=lambda record: record.position)}
    for consumer, latest_rows in {"by partition": by_partition.values(), "by position": by_position.values()}.items():
        replayed = [to_sorted_items(row) for row in latest_rows if row]
        if len(replayed) != len(expected) or set(replayed) != expected:
            yield "final state mismatch", (consumer, len(replayed), len(expected), set(replayed) ^ expected)
