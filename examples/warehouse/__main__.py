"""`./dev example warehouse`: keeps three ClickHouse tables equal to what PostgreSQL publishes, and joins them."""

from pathlib import Path

from examples.demo import print_section
from examples.insurer import CHANGES, TABLES, start_insurer_pipeline
from harness.clickhouse import ClickHouse
from harness.pipeline import Pipeline
from harness.watermarks import wait_for_watermark

CONFIG_PATH = Path(__file__).with_name("pgsluice.toml")
NEW_COLUMN = "ALTER TABLE claims ADD adjuster text DEFAULT 'unassigned'"
REPORT_QUERY = """SELECT product, adjuster, count() AS claims, sum(amount) AS claimed
FROM claims_at_watermark JOIN policies_at_watermark AS policies ON policies.id = policy_id
GROUP BY ALL ORDER BY product"""


def create_sink_table(warehouse: ClickHouse, pipeline: Pipeline, table: str) -> str:
    ddl = pipeline.run_command("schema", table, "--for", "clickhouse").stdout
    warehouse.apply_ddl(ddl)
    return ddl


def compare_tables(warehouse: ClickHouse, pipeline: Pipeline) -> None:
    pipeline.wait_until_caught_up()
    counts = (f"{table}: {warehouse.consume_until_equal(pipeline.database, table)} rows, all equal" for table in TABLES)
    print_section("ClickHouse against the publication, value for value", "\n".join(counts))


def main() -> None:
    with start_insurer_pipeline(CONFIG_PATH) as pipeline, ClickHouse() as warehouse:
        db = pipeline.database
        ddl = {table: create_sink_table(warehouse, pipeline, table) for table in TABLES}
        print_section("pgsluice schema payments --for clickhouse", ddl["payments"])
        compare_tables(warehouse, pipeline)

        print_section("The application writes, and pgsluice is killed with SIGKILL", CHANGES)
        db.run_psql(CHANGES)
        pipeline.kill_process()
        pipeline.start_process()
        compare_tables(warehouse, pipeline)

        print_section("A column is added, the config lists it, and the DDL is run again", NEW_COLUMN)
        db.execute_sql(NEW_COLUMN)
        pipeline.write_config(CONFIG_PATH.read_text().replace('"estimates",', '"estimates", "adjuster",'))
        pipeline.run_command("apply", "--yes")
        pipeline.wait_until_caught_up()
        warehouse.consume_block("claims")  # These rows precede the new column, and are read again.
        create_sink_table(warehouse, pipeline, "claims")
        compare_tables(warehouse, pipeline)

        warehouse.consume_to_watermark(pipeline.name, wait_for_watermark(pipeline).position)
        report = warehouse.run_query(REPORT_QUERY, "PrettyCompactNoEscapes")
        print_section("A report on two tables at the last complete watermark", f"{REPORT_QUERY}\n\n{report}")


if __name__ == "__main__":
    main()
