"""Reads watermarks, and replays topics up to each of them. It relies only on docs/watermarks.md."""

import bisect
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.error import URLError

import replay

from .pipeline import Pipeline
from .records import Row, to_envelope
from .transfers import TRANSFER_TABLES

type PartitionKey = tuple[str, int]


@dataclass(frozen=True)
class Watermark:
    position: int
    lsn: int
    commit_time_us: int
    write_time_us: int
    incomplete_topics: frozenset[str]
    offsets: dict[PartitionKey, int]
    """Every partition's offset, merged with those of the earlier watermarks."""
    listed_offsets: dict[PartitionKey, int]
    """The offsets in this watermark's own records."""
    has_all_offsets: bool
    part_count: int

    def is_complete(self, topics: Iterable[str]) -> bool:
        return all(topic not in self.incomplete_topics and (topic, 0) in self.offsets for topic in topics)


class PositionedRecord(NamedTuple):
    position: int
    topic: str
    partition: int
    offset: int
    key: bytes | None
    after: Row | None


def _decode_values(pipeline: Pipeline, topic_suffix: str) -> Iterator[tuple[Any, Any]]:
    """Yields each committed record but the tombstones, with its value decoded from Avro or JSON."""
    decoder = replay.AvroDecoder(pipeline.registry_url)
    for message in pipeline.topics.read_messages(topic_suffix):
        if encoded := message.value():
            value = json.loads(encoded) if encoded.startswith(b"{") else decoder.decode_message(encoded)[0]
            yield message, value["payload"] if value.keys() == {"schema", "payload"} else value


def read_watermarks(pipeline: Pipeline) -> list[Watermark]:
    """Returns the watermarks from the first one that has all offsets, with the parts of each joined.

    It skips one that a former leader has written late.
    """
    watermarks: list[Watermark] = []
    parts: list[Any] = []
    for _, part in _decode_values(pipeline, "watermarks"):
        parts = [*parts, part] if part["part_index"] else [part]
        if len(parts) < part["part_count"] or not (watermarks or part["has_all_offsets"]):
            continue
        if watermarks and part["position"] < watermarks[-1].position:
            continue
        listed = {(it["topic"], it["partition"]): it["offset"] for each in parts for it in each["offsets"]}
        watermarks.append(
            Watermark(
                position=part["position"],
                lsn=part["lsn"],
                commit_time_us=part["commit_time_us"],
                write_time_us=part["write_time_us"],
                incomplete_topics=frozenset(topic for each in parts for topic in each["incomplete_topics"]),
                offsets=listed if part["has_all_offsets"] else watermarks[-1].offsets | listed,
                listed_offsets=listed,
                has_all_offsets=part["has_all_offsets"],
                part_count=part["part_count"],
            )
        )
    return watermarks


def wait_for_watermark(pipeline: Pipeline, condition: Callable[[Watermark], object] | None = None) -> Watermark:
    """Returns the first watermark that includes every commit so far and meets `condition`.

    The default condition is that no topic is incomplete.
    """
    start_time_us = pipeline.database.query_value("SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::int8")
    is_accepted = condition or (lambda watermark: not watermark.incomplete_topics)

    def find_watermark() -> Watermark | None:
        try:
            watermarks = read_watermarks(pipeline)
        except URLError:  # The embedded registry of a process that has just started does not listen yet.
            return None
        return next((it for it in watermarks if it.commit_time_us >= start_time_us and is_accepted(it)), None)

    return pipeline.process.wait_until(find_watermark, "a watermark", timeout=60, poll_interval=0.1)


def read_positioned_records(pipeline: Pipeline, topic_suffix: str) -> list[PositionedRecord]:
    """Returns the records of a table's topic, without tombstones, partition by partition."""
    return [
        PositionedRecord(
            value["__position"] if "__position" in value else value["source"]["position"],
            message.topic(),
            message.partition(),
            message.offset(),
            message.key(),
            to_envelope(value)["after"],
        )
        for message, value in _decode_values(pipeline, topic_suffix)
    ]


def list_offset_errors(watermarks: list[Watermark], records: Iterable[PositionedRecord]) -> list[str]:
    """Describes each partition in which a watermark's offset and its position select different records."""
    partitions: dict[PartitionKey, list[PositionedRecord]] = defaultdict(list)
    for record in records:
        partitions[record.topic, record.partition].append(record)
    errors = []
    for watermark in watermarks:
        for key, partition_records in partitions.items():
            offset = watermark.offsets.get(key, 0)
            position_count = bisect.bisect_right(partition_records, watermark.position, key=lambda it: it.position)
            offset_count = bisect.bisect_left(partition_records, offset, key=lambda it: it.offset)
            is_described = key in watermark.offsets or key[0] not in watermark.incomplete_topics
            if is_described and position_count != offset_count:
                errors.append(
                    f"{key}: position {watermark.position} covers {position_count} records, "
                    f"and offset {offset} covers {offset_count}"
                )
    return errors


def replay_at_watermarks(
    watermarks: list[Watermark], records: Iterable[PositionedRecord]
) -> Iterator[tuple[Watermark, list[Row]]]:
    """Yields each watermark with the live rows of all keyed `records` at its position."""
    pending_records = sorted(records, key=lambda record: record.position, reverse=True)
    rows: dict[tuple[str, bytes | None], Row | None] = {}
    for watermark in watermarks:
        while pending_records and pending_records[-1].position <= watermark.position:
            record = pending_records.pop()
            rows[record.topic, record.key] = record.after
        yield watermark, [row for row in rows.values() if row]


def compute_transfer_totals(pipeline: Pipeline, watermarks: list[Watermark]) -> list[tuple[Watermark, int]]:
    """Returns each watermark at which both transfer tables are complete, with the sum of their balances."""
    suffixes = [f"public.{table}" for table in TRANSFER_TABLES]
    records = [record for suffix in suffixes for record in read_positioned_records(pipeline, suffix)]
    topics = [f"{pipeline.name}.{suffix}" for suffix in suffixes]
    return [
        (watermark, sum(row["balance"] for row in rows))
        for watermark, rows in replay_at_watermarks(watermarks, records)
        if watermark.is_complete(topics)
    ]
