"""`./dev example spark`: merges transfers between two tables into Delta tables, and checks their total balance."""

import re
from pathlib import Path

from examples.demo import print_section
from examples.example_pipeline import start_pipeline
from harness import sinks
from harness.pipeline import Pipeline
from harness.process import Process
from harness.spark import TIMEOUT_SECONDS, RunQuery, SparkWarehouse
from harness.transfers import TOTAL, TRANSFER_SCHEMA, TRANSFER_TABLES, run_transfers
from harness.watermarks import wait_for_watermark

EXAMPLE_DIRECTORY = Path(__file__).parent
SETUP = f"""{TRANSFER_SCHEMA}
ALTER TABLE savings ADD branch int NOT NULL DEFAULT 0;
INSERT INTO checking VALUES (0, 0);
INSERT INTO savings VALUES (0, 0);"""
BRANCH_MOVES = "UPDATE savings SET branch = id % 7 WHERE id % 3 = 0"
# PostgreSQL streams no events for this, so the topics are wrong until both tables are repaired.
MIGRATION = """ALTER TABLE checking ALTER balance TYPE bigint USING balance - 500 * (id = 0)::int;
ALTER TABLE savings ALTER balance TYPE bigint USING balance + 500 * (id = 0)::int, ADD tier text DEFAULT 'basic';"""


def wait_for_output(job: Process, pattern: str) -> None:
    """Waits until the job prints a further line that matches `pattern`."""
    start = len(job.log_path.read_text())
    job.wait_until(lambda: re.search(pattern, job.log_path.read_text()[start:]), repr(pattern), TIMEOUT_SECONDS)


def print_job_output(heading: str, output: str) -> None:
    print_section(heading, "".join(re.findall(r"(?m)^(?:Created|Merged|Position|\w+ lacks) .*\n", output)))


def run_first_job(pipeline: Pipeline, warehouse: SparkWarehouse) -> None:
    """Kills pgsluice and has it repair both tables, and then kills the job between its merges of the two."""
    with warehouse.run_job("--interval-seconds=1") as job:
        wait_for_output(job, "is complete")
        pipeline.database.execute_sql(BRANCH_MOVES)
        pipeline.kill_process()
        print_section("While pgsluice is killed with SIGKILL, a migration moves money and adds a column", MIGRATION)
        pipeline.database.execute_sql(MIGRATION)
        pipeline.start_process()
        wait_for_output(job, r"(?s)lacks the new fields.*is complete")
        wait_for_output(job, "is complete")
        wait_for_output(job, "Merged checking")
    print_job_output("job.py, until it is killed with SIGKILL between the two tables", job.log_path.read_text())


def check_totals(run_query: RunQuery) -> None:
    totals = []
    for row in run_query("SELECT position, versions FROM pgsluice_watermarks WHERE is_complete ORDER BY sequence"):
        sums = (
            f"(SELECT sum(balance) FROM {table} VERSION AS OF {row['versions'][table]})" for table in TRANSFER_TABLES
        )
        [result] = run_query(f"SELECT {' + '.join(sums)} AS total")
        if result["total"] != TOTAL:
            raise SystemExit(f"the total at {row} is {result['total']}, expected {TOTAL}")
        totals.append(f"position {row['position']}: {result['total']}")
    print_section(f"The total is right at all {len(totals)} complete watermarks", "\n".join(totals))


def check_final_rows(pipeline: Pipeline, run_query: RunQuery) -> None:
    script = (EXAMPLE_DIRECTORY / "total.sql").read_text()
    *_, [result] = map(run_query, script.split(";")[:-1])
    print_section("A join at the last complete watermark", f"{script}\n{result}")
    for table in TRANSFER_TABLES:
        rows = run_query(f"SELECT * FROM {table}_at_watermark")
        if difference := sinks.describe_difference(pipeline.database, table, rows):
            raise SystemExit(difference)
        print_section(f"{table}: {len(rows)} rows, all equal")


def main() -> None:
    with start_pipeline("A bank with two tables", SETUP, EXAMPLE_DIRECTORY / "pgsluice.toml") as pipeline:
        warehouse = SparkWarehouse(pipeline)
        checking_sql, _ = map(warehouse.write_sql, TRANSFER_TABLES)
        print_section("pgsluice schema checking --for spark", checking_sql)
        with run_transfers(pipeline.database.url, seed=1, interval_seconds=0.05):
            run_first_job(pipeline, warehouse)
        wait_for_watermark(pipeline)
        warehouse.write_sql("savings")
        print_job_output("job.py after its restart, with the SQL for the new column", warehouse.merge_once())
        with warehouse.open_session() as run_query:
            check_totals(run_query)
            check_final_rows(pipeline, run_query)


if __name__ == "__main__":
    main()
