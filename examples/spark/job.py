"""Merges pgsluice's topics into Delta tables, one watermark at a time. docs/sinks.md has the `spark-submit` command.

Structured Streaming follows the watermarks. Each micro-batch takes the newest one, merges every table's records up to
its offsets, and then appends the tables' versions to `pgsluice_watermarks`. That row is the only checkpoint. After a
crash the merges since the last row are repeated, up to a watermark that is at least as new, which has the same result.

Only watermarks and schema ids reach the driver.
"""

import argparse
import functools
import hashlib
import json
import re
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypedDict

from pyspark.sql import DataFrame, SparkSession, functions, types
from pyspark.sql.avro.functions import from_avro

KAFKA_CONF_PREFIX = "spark.pgsluice.kafka."
REGISTRY_CONF_NAME = "spark.pgsluice.registry.token"
REGISTRY_TIMEOUT = timedelta(minutes=5)
IDLE_CHECKPOINT_INTERVAL = timedelta(hours=1)
EARLIEST_OFFSET = -2
PROMOTION_ORDER = [types.IntegerType(), types.LongType(), types.FloatType(), types.DoubleType()]
CHECKPOINT_DDL = """
    CREATE TABLE IF NOT EXISTS pgsluice_watermarks (
      sequence BIGINT, is_complete BOOLEAN, versions MAP<STRING, BIGINT>, position BIGINT, lsn BIGINT,
      commit_time TIMESTAMP_LTZ, write_time_us BIGINT, progress STRING
    ) USING delta TBLPROPERTIES ('delta.autoOptimize.autoCompact' = 'true')"""

type Offsets = dict[str, dict[str, int]]
"""The next offset by topic and partition, in the form of Spark's Kafka options."""


class TableProgress(TypedDict):
    ddl_digest: str
    offsets: Offsets


@dataclass(frozen=True)
class Table:
    """The output of `pgsluice schema TABLE --for spark`."""

    table_name: str
    pipeline: str
    watermark_topic: str
    topics: list[str]
    known_fields: list[str]
    value_type: str
    ddl: str
    change_merge: str
    truncate_merge: str

    @classmethod
    def read_file(cls, spark: SparkSession, path: str) -> Self:
        text = "".join(row.value for row in spark.read.text(path, wholetext=True).collect())
        statements = re.split(r";\r?\n", text.strip())
        if len(statements) != 4:
            raise SystemExit(f"{path} must be the output of `pgsluice schema TABLE --for spark` for one table")
        description, ddl, change_merge, truncate_merge = statements
        fields = spark.sql(description).first().asDict()
        return cls(**fields, ddl=ddl, change_merge=change_merge, truncate_merge=truncate_merge)

    @property
    def ddl_digest(self) -> str:
        """Changes with the columns, and with the fields that they are read from."""
        return hashlib.sha256(f"{self.ddl}{self.value_type}".encode()).hexdigest()

    def check_record_type(self, record_type: types.StructType) -> None:
        """Raises ValueError if the SQL would lose or misread a value of a record with `record_type`."""
        declared_type = types.StructType.fromDDL(self.value_type)
        declared, actual = get_row_fields(declared_type), get_row_fields(record_type)
        new_fields = sorted(actual.keys() - self.known_fields)
        # A renamed or retyped column is one new field and one absent field.
        changed_fields = sorted(declared.keys() - actual.keys()) if new_fields else []
        changed_fields += [name for name in declared if name in actual and not can_hold(declared[name], actual[name])]
        mend = "print its SQL again with `pgsluice schema`, and restart the job"
        if changed_fields or is_flat(declared_type) != is_flat(record_type):
            raise ValueError(f"the format or the fields {changed_fields} of {self.table_name} have changed: {mend}")
        if new_fields:
            print(f"{self.table_name} lacks the new fields {new_fields}: {mend}", flush=True)


def is_flat(value_type: types.StructType) -> bool:
    return "__position" in value_type.names


def get_row_fields(value_type: types.StructType) -> dict[str, types.DataType]:
    return {
        field.name: field.dataType for field in (value_type if is_flat(value_type) else value_type["after"].dataType)
    }


def can_hold(declared: types.DataType, actual: types.DataType) -> bool:
    match declared, actual:
        case types.ArrayType(), types.ArrayType():
            return can_hold(declared.elementType, actual.elementType)
        case types.DecimalType(), types.DecimalType():
            return bool(declared.precision >= actual.precision and declared.scale == actual.scale)
    if declared in PROMOTION_ORDER and actual in PROMOTION_ORDER:
        return PROMOTION_ORDER.index(declared) >= PROMOTION_ORDER.index(actual)
    return bool(declared.simpleString() == actual.simpleString())  # This ignores nullability.


def remove_unsupported_type(schema: dict[str, Any]) -> dict[str, Any]:
    """A time of day is read as a number. A decimal of over 38 digits can only be in a field that the SQL omits."""
    if schema.get("logicalType") in ("time-micros", "time-millis") or schema.get("precision", 0) > 38:
        del schema["logicalType"]
    return schema


class TopicReader:
    """Reads committed records, and decodes each with the Avro schema that its first five bytes identify."""

    def __init__(self, spark: SparkSession, brokers: str, registry_url: str) -> None:
        self.spark, self.registry_url = spark, registry_url.rstrip("/")
        conf = spark.conf.getAll
        self.options = {
            **{name.removeprefix("spark.pgsluice."): conf[name] for name in conf if name.startswith(KAFKA_CONF_PREFIX)},
            "kafka.bootstrap.servers": brokers,
            "kafka.isolation.level": "read_committed",
        }
        self.registry_headers = {"Authorization": conf[REGISTRY_CONF_NAME]} if REGISTRY_CONF_NAME in conf else {}
        self.get_schema = functools.cache(self.fetch_schema)

    def follow_topic(self, topic: str) -> DataFrame:
        return self.spark.readStream.load(format="kafka", **self.options, subscribe=topic, startingOffsets="earliest")

    def read_range(self, start_offsets: Offsets, end_offsets: Offsets) -> DataFrame:
        """Returns the records but the tombstones. A partition that `start_offsets` lacks is read from its start."""
        starts = {
            topic: {partition: start_offsets.get(topic, {}).get(partition) or EARLIEST_OFFSET for partition in ends}
            for topic, ends in end_offsets.items()
        }
        records = self.spark.read.load(
            format="kafka",
            **self.options,
            assign=json.dumps({topic: list(map(int, ends)) for topic, ends in end_offsets.items()}),
            startingOffsets=json.dumps(starts),
            endingOffsets=json.dumps(end_offsets),
        )
        return records.where("value IS NOT NULL")

    @contextmanager
    def decode_records(self, records: DataFrame) -> Iterator[list[DataFrame]]:
        """Yields a frame for each schema, with `key`, `offset` and the struct `value`. Kafka is read only once."""
        records = records.selectExpr(
            "key", "offset", "substr(value, 1, 5) AS frame", "substr(value, 6) AS value"
        ).cache()
        try:
            frames = [bytes(row.frame) for row in records.select("frame").distinct().collect()]
            yield [
                records.where(records.frame == frame).withColumn("value", from_avro("value", self.get_schema(frame)))
                for frame in frames
            ]
        finally:
            records.unpersist()

    def fetch_schema(self, frame: bytes) -> str:
        """Retries, because the embedded registry is unavailable while pgsluice restarts."""
        if frame[0]:
            raise ValueError("a record is not in Avro with Confluent's framing")
        url = f"{self.registry_url}/schemas/ids/{int.from_bytes(frame)}"
        deadline = time.monotonic() + REGISTRY_TIMEOUT.total_seconds()
        while True:
            try:
                with urllib.request.urlopen(
                    urllib.request.Request(url, None, self.registry_headers), timeout=30
                ) as body:
                    return json.dumps(json.loads(json.load(body)["schema"], object_hook=remove_unsupported_type))
            except OSError as error:
                if time.monotonic() > deadline or (isinstance(error, urllib.error.HTTPError) and error.code < 429):
                    raise
                print(f"Retrying {url}: {error}", flush=True)
                time.sleep(2)


@dataclass(frozen=True)
class Watermark:
    position: int
    lsn: int
    commit_time_us: int
    write_time_us: int
    incomplete_topics: set[str]
    offsets: Offsets

    def is_complete(self, topics: list[str]) -> bool:
        return all(topic in self.offsets and topic not in self.incomplete_topics for topic in topics)


class WatermarkAssembler:
    """Joins each watermark's parts, and adds the offsets that it omits because they have not moved."""

    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.latest: Watermark | None = None

    def add_part(self, part: Any) -> None:
        if self.latest and part.position < self.latest.position:
            print(f"Ignored a former leader's watermark at position {part.position}", flush=True)
            return
        self.parts = [*self.parts, part] if part.part_index else [part]
        if len(self.parts) != part.part_count or not (self.latest or part.has_all_offsets):
            return
        offsets = self.latest.offsets if self.latest and not part.has_all_offsets else {}
        for topic, partition, offset in (entry for each in self.parts for entry in each.offsets):
            offsets.setdefault(topic, {})[str(partition)] = offset
        incomplete_topics = {topic for each in self.parts for topic in each.incomplete_topics}
        self.latest = Watermark(
            part.position, part.lsn, part.commit_time_us, part.write_time_us, incomplete_topics, offsets
        )


class Warehouse:
    """The Delta tables in the current database, and their checkpoint."""

    def __init__(self, spark: SparkSession, reader: TopicReader, tables: list[Table], max_pause: timedelta) -> None:
        self.spark, self.reader, self.tables, self.max_pause = spark, reader, tables, max_pause
        self.topics = [topic for table in tables for topic in table.topics]
        self.assembler = WatermarkAssembler()
        spark.sql(CHECKPOINT_DDL)
        last_row = spark.sql("FROM pgsluice_watermarks ORDER BY sequence DESC LIMIT 1").first()
        self.sequence: int = last_row.sequence if last_row else 0
        self.write_time_us: int = last_row.write_time_us if last_row else 0
        self.is_complete = bool(last_row and last_row.is_complete)
        saved_progress = json.loads(last_row.progress) if last_row else {}
        self.progress: dict[str, TableProgress] = {
            table.table_name: saved_progress[table.table_name] for table in tables if table.table_name in saved_progress
        }
        self.absent_tables = [table for table in tables if not self.check_existing_table(table)]

    def check_existing_table(self, table: Table) -> bool:
        """Returns whether `table` exists, and exits if it is not this pipeline's to replace."""
        if not self.spark.catalog.tableExists(f"`{table.table_name}`"):
            return False
        properties = dict(self.spark.sql(f"SHOW TBLPROPERTIES `{table.table_name}`").collect())
        if properties.get("pgsluice.pipeline") != table.pipeline:
            raise SystemExit(f"the table {table.table_name} is not from {table.pipeline}: choose another --database")
        return True

    def process_batch(self, records: DataFrame, _batch_id: int) -> None:
        with self.reader.decode_records(records) as frames:
            if not frames:
                return
            parts = functools.reduce(DataFrame.unionByName, [frame.select("offset", "value.*") for frame in frames])
            own_offsets = functions.filter("offsets", lambda entry: entry.topic.isin(self.topics))
            for part in parts.withColumn("offsets", own_offsets).orderBy("offset").toLocalIterator():
                self.assembler.add_part(part)
        if self.assembler.latest:
            self.advance_tables(self.assembler.latest)

    def advance_tables(self, watermark: Watermark) -> None:
        """Incomplete topics are merged too, so that one table's load or repair does not delay the others' work."""
        checkpoint_age = timedelta(microseconds=watermark.write_time_us - self.write_time_us)
        # After `max_pause`, compaction may have removed a delete that was not merged.
        self.create_tables(
            [table for table in self.tables if checkpoint_age > self.max_pause or self.is_outdated(table, watermark)],
            watermark,
        )
        has_changed = [self.merge_table(table, watermark) for table in self.tables]
        is_complete = watermark.is_complete(self.topics)
        if any(has_changed) or is_complete != self.is_complete or checkpoint_age > IDLE_CHECKPOINT_INTERVAL:
            self.save_checkpoint(watermark, is_complete)

    def is_outdated(self, table: Table, watermark: Watermark) -> bool:
        """Whether `table` is absent, has other columns, or has records of a topic that was recreated since."""
        progress = self.progress.get(table.table_name)
        if not progress or progress["ddl_digest"] != table.ddl_digest or table in self.absent_tables:
            return True
        return any(
            watermark.offsets.get(topic, {}).get(partition, offset) < offset
            for topic, offsets in progress["offsets"].items()
            for partition, offset in offsets.items()
        )

    def create_tables(self, tables: list[Table], watermark: Watermark) -> None:
        if not tables:
            return
        for table in tables:
            self.progress.pop(table.table_name, None)
        # No crash may leave an emptied table with its old offsets.
        self.save_checkpoint(watermark, is_complete=False)
        for table in tables:
            self.spark.sql(table.ddl)
            self.progress[table.table_name] = TableProgress(ddl_digest=table.ddl_digest, offsets={})
            print(f"Created {table.table_name}", flush=True)
        self.absent_tables = []

    def merge_table(self, table: Table, watermark: Watermark) -> bool:
        """Returns whether any of the table's offsets has moved."""
        offsets = self.progress[table.table_name]["offsets"]
        moved_offsets: Offsets = {}
        for topic in table.topics:
            for partition, offset in watermark.offsets.get(topic, {}).items():
                if offset > offsets.get(topic, {}).get(partition, 0):
                    moved_offsets.setdefault(topic, {})[partition] = offset
        if not moved_offsets:
            return False
        with self.reader.decode_records(self.reader.read_range(offsets, moved_offsets)) as frames:
            if frames:
                self.merge_records(table, frames)
        for topic, ends in moved_offsets.items():
            offsets.setdefault(topic, {}).update(ends)
        print(f"Merged {table.table_name} up to position {watermark.position}", flush=True)
        return True

    def merge_records(self, table: Table, frames: list[DataFrame]) -> None:
        for frame in frames:
            table.check_record_type(frame.schema["value"].dataType)
        view_type = types.StructType.fromDDL(f"`record key` BINARY, {table.value_type}")
        # `to` selects fields by name, also inside structs, and fills absent ones with null.
        converted = [frame.selectExpr("key AS `record key`", "value.*").to(view_type) for frame in frames]
        records = functools.reduce(DataFrame.union, converted)
        records.createOrReplaceTempView("pgsluice_records")
        self.spark.sql(table.change_merge)
        if not records.where("`record key` IS NULL").isEmpty():
            self.spark.sql(table.truncate_merge)

    def save_checkpoint(self, watermark: Watermark, is_complete: bool) -> None:
        versions = {
            name: self.spark.sql(f"DESCRIBE HISTORY `{name}` LIMIT 1").first().version for name in self.progress
        }
        self.sequence, self.write_time_us, self.is_complete = self.sequence + 1, watermark.write_time_us, is_complete
        row = self.spark.range(1).select(
            functions.lit(self.sequence),
            functions.lit(is_complete),
            functions.from_json(functions.lit(json.dumps(versions)), "MAP<STRING, BIGINT>"),
            functions.lit(watermark.position),
            functions.lit(watermark.lsn),
            functions.timestamp_micros(functions.lit(watermark.commit_time_us)),
            functions.lit(watermark.write_time_us),
            functions.lit(json.dumps(self.progress)),
        )
        row.toDF(*self.spark.table("pgsluice_watermarks").columns).write.insertInto("pgsluice_watermarks")
        state = "complete" if is_complete else "incomplete"
        print(f"Position {watermark.position} is {state}, at the versions {versions}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Merges pgsluice's topics into Delta tables.")
    parser.add_argument("--brokers", required=True, help="Kafka's bootstrap servers")
    parser.add_argument("--registry", required=True, help="the schema registry's URL")
    parser.add_argument("--database", required=True, help="the database for the tables, which is created if absent")
    parser.add_argument("--interval-seconds", type=int, default=10, help="the least time between two micro-batches")
    parser.add_argument("--once", action="store_true", help="merge up to the newest watermark, and exit")
    parser.add_argument(
        "--max-pause-hours",
        type=float,
        default=6 * 24,
        help="rebuild the tables after a longer pause; it must be below the topics' min.compaction.lag.ms",
    )
    parser.add_argument("sql_files", nargs="+", help="each table's output of `pgsluice schema TABLE --for spark`")
    arguments = parser.parse_args()
    if "@" in arguments.registry:
        parser.error(f"--registry must not contain credentials: set {REGISTRY_CONF_NAME} instead")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    spark = SparkSession.builder.appName("pgsluice").getOrCreate()
    # Two fields of a record can differ only by case.
    spark.conf.set("spark.sql.caseSensitive", "true")
    spark.conf.set("spark.sql.parquet.outputTimestampType", "TIMESTAMP_MICROS")
    tables = [Table.read_file(spark, path) for path in arguments.sql_files]
    watermark_topics = {table.watermark_topic for table in tables}
    if len(watermark_topics) > 1 or len({table.table_name for table in tables}) < len(tables):
        raise SystemExit("sql_files must describe tables of one pipeline, whose names differ in lower case")
    spark.sql(f"CREATE DATABASE IF NOT EXISTS `{arguments.database.replace('`', '``')}`")
    spark.catalog.setCurrentDatabase(arguments.database)

    reader = TopicReader(spark, arguments.brokers, arguments.registry)
    warehouse = Warehouse(spark, reader, tables, timedelta(hours=arguments.max_pause_hours))
    trigger = {"availableNow": True} if arguments.once else {"processingTime": f"{arguments.interval_seconds} seconds"}
    stream = reader.follow_topic(watermark_topics.pop()).writeStream.foreachBatch(warehouse.process_batch)
    stream.trigger(**trigger).start().awaitTermination()


if __name__ == "__main__":
    main()
