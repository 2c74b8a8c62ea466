"""Measures the duration and memory of pgsluice's commands, on a large table and on many tables."""

import time

from harness.database import Database

from .jobs import MANY_TABLES, build_table_loop, build_tables_script, fill_orders
from .latency import READ_COMMITTED, compute_percentiles
from .measure import get_backend_cpu_seconds
from .scenario import Scenario, StepRecorder, Steps

LOAD_BESIDE_STEP, REPAIR_BESIDE_STEP = "load beside 1,000 commits/s", "repair beside 1,000 commits/s"
IDLE_SECONDS = 5
POLL_COST_COLUMN = "Server CPU %"


def fill_large_table(db: Database, row_count: int) -> None:
    """`orders` is left empty, for the steady commits."""
    fill_orders(db, row_count)
    db.execute_sql("ALTER TABLE orders RENAME TO large; CREATE TABLE orders (LIKE large INCLUDING ALL)")


def run_stream_steps(db: Database, recorder: StepRecorder, _row_count: int) -> None:
    """The repair compares every row, and finds no difference."""
    db.execute_sql("TRUNCATE orders; CREATE PUBLICATION pub FOR TABLE orders")
    recorder.pipeline.start_process()
    recorder.pipeline.wait_until_caught_up()
    statements = {
        LOAD_BESIDE_STEP: "ALTER PUBLICATION pub ADD TABLE large",
        REPAIR_BESIDE_STEP: "ALTER PUBLICATION pub SET TABLE orders, large WHERE (id > 0)",
    }
    for step, statement in statements.items():
        delays = recorder.measure_beside_commits(step, statement, 1000)
        recorder.results[step] |= compute_percentiles(READ_COMMITTED, delays)


def run_large_table_steps(db: Database, recorder: StepRecorder, row_count: int) -> None:
    fill_large_table(db, row_count)
    db.execute_sql("CREATE PUBLICATION pub FOR TABLE large")
    with recorder.measure_catch_up("first load"):
        recorder.pipeline.start_process()
    _measure_restart(recorder, db, "UPDATE large SET paid = NOT paid WHERE id = 1")
    for command_line in ("wait", "verify", "tail", "tail --json"):
        recorder.measure_command(command_line)
    with recorder.measure_catch_up("TRUNCATE and sweep"):
        db.execute_sql("TRUNCATE large")


def build_many_tables_steps(setup: str, publication: str) -> Steps:
    def run_steps(db: Database, recorder: StepRecorder, table_count: int) -> None:
        db.run_psql(setup.replace("{rows}", str(table_count)) + f"CREATE PUBLICATION pub {publication}; VACUUM ANALYZE")
        with recorder.measure_catch_up("first load"):
            recorder.pipeline.start_process()
        with recorder.measure_catch_up("a change in each"):
            db.execute_sql(
                build_table_loop("UPDATE t%1$s SET note = 'changed' WHERE id = 1").replace("{rows}", str(table_count))
            )
        _measure_restart(recorder, db, "UPDATE t1 SET note = 'again'")
        with recorder.measure_catch_up("a column added"):
            db.execute_sql(f"ALTER TABLE {'root' if 'root' in publication else 't1'} ADD extra int")
        for command_line in ("wait", "status", "plan", "verify", "tail"):
            recorder.measure_command(command_line)
        recorder.results["catalog polls"] = {POLL_COST_COLUMN: _measure_poll_cost(db)}

    return run_steps


def _measure_restart(recorder: StepRecorder, db: Database, change: str) -> None:
    recorder.pipeline.terminate_process()
    db.execute_sql(change)
    with recorder.measure_catch_up("restart"):
        recorder.pipeline.start_process()


def _measure_poll_cost(db: Database) -> float:
    """Returns the server's CPU percentage for catalog polls. It commits transactions, as only those trigger a poll."""
    sessions = "application_name = 'pgsluice' AND backend_type = 'client backend'"
    before, started = get_backend_cpu_seconds(db, sessions), time.monotonic()
    while time.monotonic() < started + IDLE_SECONDS:
        db.execute_sql("SELECT pg_current_xact_id(), pg_sleep(0.1)")
    return (get_backend_cpu_seconds(db, sessions) - before) / (time.monotonic() - started) * 100


KEYLESS_TABLES = build_tables_script("CREATE TABLE t%1$s (LIKE root); ALTER TABLE t%1$s REPLICA IDENTITY FULL")
PARTITIONS = build_tables_script("CREATE TABLE t%1$s PARTITION OF root FOR VALUES IN (%1$s)")
COMMAND_SCENARIOS = {
    "stream-beside": Scenario("Rows beside the stream", 1_000_000, run_stream_steps, fill_large_table),
    "large-table": Scenario("Rows of one table", 1_000_000, run_large_table_steps),
    "tables": Scenario("Tables", 1000, build_many_tables_steps(MANY_TABLES, "FOR ALL TABLES")),
    "keyless-tables": Scenario("Tables without keys", 100, build_many_tables_steps(KEYLESS_TABLES, "FOR ALL TABLES")),
    "partitions": Scenario(
        "Partitions", 1000, build_many_tables_steps(PARTITIONS, "FOR TABLE root WITH (publish_via_partition_root)")
    ),
}
