"""Compares the topics with the journal, change by change. It relies only on docs/messages.md."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import replay
from harness.database import Database
from harness.partitioning import find_anomalies, read_partitioned_records
from harness.pipeline import Pipeline
from harness.records import select_rows
from harness.stamps import UNSTREAMED_KIND, parse_stamp
from harness.topics import Event

from .watermarks import check_watermarks
from .workload import JOURNALED_TABLES

Row = dict[str, Any]
COLUMNS = {
    **dict.fromkeys(JOURNALED_TABLES, "id, stamp, region, document"),
    "entry": "stamp",
    "tally": "id, stamp",
    "ledger": "id, stamp",
    "ping": "id, token",
}


class Change(NamedTuple):
    key: int
    op: str
    xid: int
    stamp: int | None
    region: str | None

    @classmethod
    def from_row(cls, key: int, op: str, xid: int, after: Row | None) -> Change:
        return cls(key, op, xid, after["stamp"] if after else None, after["region"] if after else None)


@dataclass
class CheckResult:
    event_count: int = 0
    change_count: int = 0
    """The journaled changes that must each arrive as an event."""
    gap_change_count: int = 0
    """The changes that only a load covered, because they preceded the first load or the slot was lost."""
    stale_record_count: int = 0
    """The records that a paused leader wrote after its successor's. Only the final state is checked with them."""
    watermark_count: int = 0
    """The complete watermarks at which the total of the transfers was checked."""
    anomalies: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def add_anomalies(self, anomaly: str, table: str, examples: Iterable[object]) -> None:
        for example in examples:
            self.anomalies[anomaly] += 1
            self.examples.setdefault(anomaly, f"{table}: {example!r:.300}")


ANOMALY_KINDS = ("lost", "duplicated", "reordered", "unexpected", "final state mismatch", "wrong watermark")


def check_topics(pipeline: Pipeline) -> CheckResult:
    """Requires paused writes and a caught-up pipeline. Decoding raises on any value of a withheld row."""
    result = CheckResult()
    for table in COLUMNS:
        events = read_events(pipeline, table)
        result.event_count += len(events)
        if table in JOURNALED_TABLES:
            check_changes(result, table, list(read_journal(pipeline.database, table)), events)
        check_rows(result, pipeline.database, table, events)
        check_partition_order(result, pipeline, table)
        if pipeline.topics.omits_stale_records:
            check_stale_records(result, pipeline, table, len(events))
    check_partitioning(result, pipeline)
    result.watermark_count, errors = check_watermarks(pipeline, COLUMNS)
    result.add_anomalies("wrong watermark", "watermarks", errors)
    return result


def check_partition_order(result: CheckResult, pipeline: Pipeline, table: str) -> None:
    """Checks that positions rise in each partition, that each delete has one tombstone, and that no ordinal repeats."""
    decoder, ordinals = replay.AvroDecoder(pipeline.registry_url), Counter[tuple[int, ...]]()
    for _, messages in groupby(pipeline.topics.read_messages(f"public.{table}"), lambda message: message.partition()):
        last_position, deleted_key = -1, None
        for message in messages:
            if (stamp := parse_stamp(message)) and stamp.kind != UNSTREAMED_KIND:
                ordinals[stamp.get_ordinal()] += 1
            event = message.value() and decoder.decode_message(message.value())[0]
            if deleted_key and (event or message.key() != deleted_key):
                result.add_anomalies("lost", table, [f"the tombstone before offset {message.offset()}"])
            deleted_key = message.key() if event and event["op"] == "d" else None
            if event:
                result.add_anomalies("reordered", table, [event] * (event["source"]["position"] <= last_position))
                last_position = event["source"]["position"]
        result.add_anomalies("lost", table, ["the tombstone at a partition's end"] * bool(deleted_key))
    result.add_anomalies("duplicated", table, (ordinal for ordinal, count in ordinals.items() if count > 1))


def check_stale_records(result: CheckResult, pipeline: Pipeline, table: str, event_count: int) -> None:
    """Checks that repairs have corrected the final rows for a consumer that applies a former leader's records too."""
    events, stale_result = read_events(pipeline, table, includes_stale=True), CheckResult()
    result.stale_record_count += len(events) - event_count
    check_rows(stale_result, pipeline.database, table, events)
    if example := stale_result.examples.get("final state mismatch"):
        result.add_anomalies("final state mismatch", table, [example])


def check_partitioning(result: CheckResult, pipeline: Pipeline) -> None:
    records = read_partitioned_records(pipeline, "public.payment")
    result.event_count += sum(record.op is not None for record in records)
    for anomaly, example in find_anomalies(records, select_rows(pipeline, "TABLE payment"), ["account_id"], 2):
        result.add_anomalies(anomaly, "payment", [example])
    stamps = Counter(record.row["stamp"] for record in records if record.row and record.op != "r")
    result.add_anomalies("duplicated", "payment", (stamp for stamp, count in stamps.items() if count > 1))


def read_events(pipeline: Pipeline, table: str, includes_stale: bool = False) -> list[Event]:
    """Returns the events of `table` without tombstones, with the partitions merged by `source.position`."""
    decoder, partitions = replay.AvroDecoder(pipeline.registry_url), defaultdict(list)
    for message in pipeline.topics.read_messages(f"public.{table}", includes_stale):
        if message.value():
            key, value = (framed and decoder.decode_message(framed)[0] for framed in (message.key(), message.value()))
            partitions[message.partition()].append(Event(key, value))
    return list(heapq.merge(*partitions.values(), key=lambda event: event.value["source"]["position"]))


def list_unchanged_records(events: list[Event]) -> list[Event]:
    """Returns the loaded rows and the sweeps' deletes that equal their key's previous record."""
    latest_rows: dict[int, Row | None] = {}
    unchanged_events = []
    for event in events:
        key, row = event.key["id"], event.value["after"]
        if event.value["source"]["cause"] != "change" and latest_rows.get(key) == row:
            unchanged_events.append(event)
        latest_rows[key] = row
    return unchanged_events


def read_journal(db: Database, table: str) -> Iterator[tuple[Change, bool]]:
    """Yields the expected event of each write to `table`, and whether the write was made in a gap."""
    query = """
        SELECT xid::text::bigint, old, new, EXISTS (
            SELECT FROM gap WHERE pg_visible_in_snapshot(xid, until) AND NOT pg_visible_in_snapshot(xid, since))
        FROM journal WHERE name = %s ORDER BY n"""
    for xid, *rows, in_gap in db.execute_sql(query, table):
        old, new = (row if row and row["region"] == "eu" else None for row in rows)
        keeps_key = old and new and old["id"] == new["id"]
        if old and not keeps_key:
            yield Change.from_row(old["id"], "d", xid, None), in_gap
        if new:
            yield Change.from_row(new["id"], "u" if keeps_key else "c", xid, new), in_gap


def check_changes(result: CheckResult, table: str, journal: list[tuple[Change, bool]], events: list[Event]) -> None:
    delivered = [
        Change.from_row(event.key["id"], event.value["op"], event.value["source"]["txId"], event.value["after"])
        for event in events
        if event.value["source"]["cause"] == "change"
    ]
    journaled, delivered_counts = Counter(change for change, _ in journal), Counter(delivered)
    required = Counter(change for change, in_gap in journal if not in_gap)
    result.change_count += required.total()
    result.gap_change_count += (journaled - required - delivered_counts).total()
    result.add_anomalies("lost", table, (required - delivered_counts).elements())
    for change in (delivered_counts - journaled).elements():
        result.add_anomalies("duplicated" if change in journaled else "unexpected", table, [change])

    # Deletes of one key in one transaction are equal, so they are matched to journal indexes in order.
    indexes = defaultdict(list)
    for index, (change, _) in enumerate(journal):
        indexes[change].append(index)
    latest_indexes: dict[int, int] = {}
    for change in delivered:
        if indexes[change]:
            index = indexes[change].pop(0)
            result.add_anomalies("reordered", table, [change] * (index < latest_indexes.get(change.key, -1)))
            latest_indexes[change.key] = max(index, latest_indexes.get(change.key, -1))

    # A loaded row must be a version that its key once had, and not older than the key's previous record.
    versions = {(change.key, change.stamp): index for index, (change, _) in enumerate(journal) if change.stamp}
    latest_versions: dict[int, int] = {}
    for event in events:
        if row := event.value["after"]:
            version = versions.get((row["id"], row["stamp"]))
            if event.value["op"] == "r":
                result.add_anomalies("unexpected", table, [row] * (version is None))
                result.add_anomalies(
                    "reordered", table, [row] * (version is not None and version < latest_versions.get(row["id"], -1))
                )
            latest_versions[row["id"]] = version or 0


def check_rows(result: CheckResult, db: Database, table: str, events: list[Event]) -> None:
    """Compares the final rows. Without a key, a lost or duplicated change alters them, so this checks each change."""
    columns = COLUMNS[table].split(", ")
    keyed_rows: dict[int, Row | None] = {}
    replayed: Counter[tuple[object, ...]] = Counter()

    def to_tuple(row: Row) -> tuple[object, ...]:
        return tuple(row[column] for column in columns)

    for event in events:
        before, after = event.value["before"], event.value["after"]
        if event.key:
            keyed_rows[event.key["id"]] = after
        elif event.value["op"] == "t":
            replayed.clear()
        else:
            if before:
                replayed[to_tuple(before)] -= 1
                result.add_anomalies("reordered", table, [to_tuple(before)] * (replayed[to_tuple(before)] < 0))
            replayed.update([to_tuple(after)] if after else [])
    replayed.update(to_tuple(row) for row in keyed_rows.values() if row)
    row_filter = "region = 'eu'" if table in JOURNALED_TABLES else "true"
    published = Counter(db.execute_sql(f"SELECT {COLUMNS[table]} FROM {table} WHERE {row_filter}"))
    result.add_anomalies("final state mismatch", table, ((published - replayed) + (replayed - published)).elements())
