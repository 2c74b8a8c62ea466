"""Measures the commands that replace Debezium: `import` and `takeover`."""

import json

from harness.database import Database
from harness.debezium import ConnectWorker
from harness.takeover import PLAIN_JSON_SETTINGS, build_settings, import_connector

from .debezium import CONNECTOR_TUNING, JVM, WORKER_TUNING
from .jobs import MANY_TABLES, UPDATE_ORDERS, fill_orders
from .measure import TIMEOUT_SECONDS, count_messages, wait_for_offsets
from .scenario import Scenario, StepRecorder


def fill_many_tables(db: Database, table_count: int) -> None:
    db.run_psql(MANY_TABLES.replace("{rows}", str(table_count)) + "VACUUM ANALYZE")


def run_import_steps(db: Database, recorder: StepRecorder, table_count: int) -> None:
    """The connector names every table, and masks a column of every tenth."""
    tables = [rf"public\.t{number}" for number in range(1, table_count + 1)]
    rules = {
        "table.include.list": ",".join(tables),
        "column.mask.with.4.chars": ",".join(rf"{table}\.note" for table in tables[::10]),
    }
    pipeline = recorder.pipeline
    settings = build_settings(db, pipeline.name, PLAIN_JSON_SETTINGS | rules)
    (pipeline.work_directory / "connector.json").write_text(json.dumps({"name": pipeline.name, "config": settings}))
    db.execute_sql("CREATE PUBLICATION pub FOR ALL TABLES")
    recorder.measure_command("import connector.json", "import")
    recorder.measure_command("plan", "plan of the imported config")


def run_takeover_steps(db: Database, recorder: StepRecorder, row_count: int) -> None:
    """Debezium loads the rows and streams an update of each. It is killed before it confirms any of the updates."""
    pipeline, topics = recorder.pipeline, recorder.pipeline.topics
    fill_orders(db, row_count)
    db.execute_sql("CREATE PUBLICATION pub FOR TABLE orders")
    settings = build_settings(db, pipeline.name, PLAIN_JSON_SETTINGS)
    worker_settings = WORKER_TUNING | {"offset.flush.interval.ms": TIMEOUT_SECONDS * 1000}
    with ConnectWorker(topics.brokers, worker_settings, JVM) as worker:
        worker.connectors[pipeline.name] = {**settings, **CONNECTOR_TUNING}
        worker.start_worker()
        worker.wait_until_streaming(db, timeout=TIMEOUT_SECONDS)
        db.run_psql(UPDATE_ORDERS.replace("{rows}", str(row_count)))
        wait_for_offsets(worker.process, topics, 2 * row_count)
    import_connector(pipeline, settings)
    recorder.measure_command(f"takeover --dry-run --slot {settings['slot.name']}", "takeover --dry-run")
    recorder.measure_command(f"takeover --yes --slot {settings['slot.name']}", "takeover")
    with recorder.measure_catch_up("run, which skips the updates"):
        pipeline.start_process()
    if (message_count := count_messages(topics)) != 2 * row_count:
        raise SystemExit(f"the topic has {message_count:,} messages after the takeover, expected {2 * row_count:,}")


MIGRATION_SCENARIOS = {
    "import": Scenario("Tables of a connector", 1000, run_import_steps, fill_many_tables),
    "takeover": Scenario("Rows taken over", 200_000, run_takeover_steps),
}
