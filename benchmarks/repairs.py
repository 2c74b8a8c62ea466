"""Measures what a repair and `verify` cost: the records that they send, their time and their memory."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

from harness.database import Database
from harness.pipeline import Pipeline

from .jobs import ORDERS, fill_orders
from .measure import TIMEOUT_SECONDS, count_messages
from .scenario import Scenario, StepRecorder

LOAD_STEP, VERIFY_STEP, REPAIR_STEP = "first load", "verify", "repair that finds nothing"
TOTAL_STEP, KEYLESS_STEP = "total", "load beside 100 commits/s"
CHANGED_COLUMN, SENT_COLUMN = "Rows changed", "Records sent"
UNCHANGED_COLUMN, DELAY_COLUMN = "Unchanged rows sent", "Longest delay ms"
ROTATION_COUNT, RETAINED_PARTITION_COUNT = 30, 5
FILL_BATCH_ROWS = 5_000_000


def fill_narrow_orders(db: Database, row_count: int) -> None:
    """Each batch is vacuumed before its checkpoint, so that hint bits write no page images and the WAL stays small."""
    db.execute_sql("CREATE TABLE orders (id bigint, customer int, total numeric(12,2), placed timestamptz, note text)")
    for start in range(1, row_count + 1, FILL_BATCH_ROWS):
        db.run_psql(f"""
            INSERT INTO orders
            SELECT g, g % 50000, g % 100000, to_timestamp(1700000000 + g), 'n' || g % 977
            FROM (SELECT generate_series({start}, {min(start + FILL_BATCH_ROWS - 1, row_count)}) g) series;
            VACUUM orders; CHECKPOINT
        """)
    db.run_psql("ALTER TABLE orders ADD PRIMARY KEY (id); ANALYZE; CHECKPOINT")


def run_comparison_steps(db: Database, recorder: StepRecorder, _row_count: int) -> None:
    db.execute_sql("CREATE PUBLICATION pub FOR TABLE orders")
    with recorder.measure_catch_up(LOAD_STEP):
        recorder.pipeline.start_process()
    recorder.measure_command(VERIFY_STEP)
    topics = recorder.pipeline.topics
    offset_count = topics.sum_end_offsets(topics.list_partitions())
    with recorder.measure_catch_up(REPAIR_STEP):
        db.execute_sql("ALTER PUBLICATION pub SET TABLE orders WHERE (id > 0)")
    if topics.sum_end_offsets(topics.list_partitions()) != offset_count:
        raise SystemExit("a repair sent records, although no row had changed")


def run_statement_steps(db: Database, recorder: StepRecorder, row_count: int) -> None:
    """Counts the records, without tombstones, that each statement causes."""
    pipeline = recorder.pipeline
    db.run_psql(f"""
        CREATE TABLE event (id int PRIMARY KEY, note text) PARTITION BY RANGE (id);
        CREATE TABLE current PARTITION OF event FOR VALUES FROM (1) TO ({row_count + 1});
        INSERT INTO event SELECT g, md5(g::text) FROM generate_series(1, {row_count}) g;
        CREATE TABLE empty (LIKE event INCLUDING ALL);
        CREATE TABLE earlier (LIKE event INCLUDING ALL);
        INSERT INTO earlier SELECT -g, md5(g::text) FROM generate_series(1, 300) g;
        CREATE PUBLICATION pub FOR TABLE event WITH (publish_via_partition_root)
    """)
    pipeline.write_config("tables.event.archive = false")
    pipeline.start_process()
    pipeline.wait_until_caught_up(TIMEOUT_SECONDS)
    statements = {
        "VACUUM FULL": ("VACUUM FULL event", 0),
        "attach no rows": ("ALTER TABLE event ATTACH PARTITION empty FOR VALUES FROM (-999) TO (-300)", 0),
        "attach rows": ("ALTER TABLE event ATTACH PARTITION earlier FOR VALUES FROM (-300) TO (0)", 300),
        "drop a partition": ("DROP TABLE earlier", 300),
        "change the filter": ("ALTER PUBLICATION pub SET TABLE event WHERE (id > 100)", 100),
    }
    for step, (statement, changed_count) in statements.items():
        message_count = count_messages(pipeline.topics)
        db.execute_sql(statement)
        pipeline.wait_until_caught_up(TIMEOUT_SECONDS)
        sent_count = count_messages(pipeline.topics) - message_count
        recorder.results[step] = {CHANGED_COLUMN: changed_count, SENT_COLUMN: sent_count}
    recorder.results[TOTAL_STEP] = {
        column: sum(recorder.results[step][column] for step in statements) for column in (CHANGED_COLUMN, SENT_COLUMN)
    }


def run_keyless_steps(db: Database, recorder: StepRecorder, row_count: int) -> None:
    fill_narrow_orders(db, row_count)
    db.run_psql(f"""
        ALTER TABLE orders RENAME TO keyless;
        ALTER TABLE keyless DROP CONSTRAINT orders_pkey, REPLICA IDENTITY FULL;
        {ORDERS}
        CREATE PUBLICATION pub FOR TABLE orders
    """)
    recorder.pipeline.start_process()
    recorder.pipeline.wait_until_caught_up()
    delays = recorder.measure_beside_commits(KEYLESS_STEP, "ALTER PUBLICATION pub ADD TABLE keyless", 100)
    recorder.results[KEYLESS_STEP][DELAY_COLUMN] = max(delays)


def run_rotation_steps(db: Database, recorder: StepRecorder, partition_row_count: int) -> None:
    """Each round attaches a filled partition and drops the oldest, while a tenth of the rows are being updated."""
    pipeline = recorder.pipeline
    db.run_psql("""
        CREATE TABLE event (day int, id int, version int, PRIMARY KEY (day, id)) PARTITION BY LIST (day);
        CREATE PUBLICATION pub FOR TABLE event WITH (publish_via_partition_root)
    """)

    def attach_partition(day: int) -> None:
        db.run_psql(f"""
            CREATE TABLE day_{day} (LIKE event INCLUDING ALL);
            INSERT INTO day_{day} SELECT {day}, g, 0 FROM generate_series(1, {partition_row_count}) g;
            ALTER TABLE event ATTACH PARTITION day_{day} FOR VALUES IN ({day})
        """)

    for day in range(RETAINED_PARTITION_COUNT):
        attach_partition(day)
    pipeline.write_config("tables.event.archive = false")
    pipeline.start_process()
    pipeline.wait_until_caught_up(TIMEOUT_SECONDS)
    with _run_updates(db, partition_row_count // 10), recorder.measure_catch_up(TOTAL_STEP):
        for day in range(ROTATION_COUNT):
            attach_partition(day + RETAINED_PARTITION_COUNT)
            db.execute_sql(f"DROP TABLE day_{day}")
            pipeline.wait_until_caught_up(TIMEOUT_SECONDS)
    pipeline.run_command("verify")
    recorder.results[TOTAL_STEP][UNCHANGED_COLUMN] = _count_repeated_rows(pipeline)


@contextmanager
def _run_updates(db: Database, id_count: int) -> Iterator[None]:
    is_stopped = Event()

    def update_rows() -> None:
        with db.open_connection() as session:
            while not is_stopped.wait(0.01):
                row_id = 1 + time.monotonic_ns() % id_count
                session.execute("UPDATE event SET version = version + 1 WHERE id = %s", (row_id,))

    thread = Thread(target=update_rows)
    thread.start()
    try:
        yield
        if not thread.is_alive():
            raise SystemExit("an update failed")
    finally:
        is_stopped.set()
        thread.join()


def _count_repeated_rows(pipeline: Pipeline) -> int:
    """Every update increments `version`, so a row that has not changed is the only one that can occur twice."""
    rows = (event.value["after"] for event in pipeline.read_events("public.event") if event.value)
    counts = Counter(tuple(row.values()) for row in rows if row)
    return counts.total() - len(counts)


REPAIR_SCENARIOS = {
    "repair-records": Scenario("Five statements, rows of the table", 20_000, run_statement_steps),
    "compare": Scenario("Twelve columns", 10_000_000, run_comparison_steps, fill_orders),
    "compare-narrow": Scenario("Five columns", 10_000_000, run_comparison_steps, fill_narrow_orders),
    "keyless-load": Scenario("Rows of a keyless table", 10_000_000, run_keyless_steps),
    "rotation": Scenario("Thirty rounds, rows of a partition", 10_000, run_rotation_steps),
}
