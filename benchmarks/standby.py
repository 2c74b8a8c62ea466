"""Measures a load and a catch-up from a physical standby, against the same from its primary."""

from dataclasses import replace

from harness.database import Database
from harness.pipeline import Pipeline
from harness.standby import start_standby_pipeline

from .jobs import UPDATE_ORDERS, fill_orders
from .scenario import Scenario, StepRecorder
from .servers import POSTGRES_SETTINGS


def run_standby_steps(_db: Database, recorder: StepRecorder, row_count: int) -> None:
    """It has its own pair of servers, so that no other job runs beside a standby."""
    brokers = recorder.pipeline.topics.brokers
    with (
        start_standby_pipeline(brokers, settings=POSTGRES_SETTINGS) as on_standby,
        Pipeline(on_standby.database, brokers, f"{on_standby.name}_primary") as on_primary,
    ):
        db = on_standby.database
        fill_orders(db, row_count)
        db.execute_sql("CREATE PUBLICATION pub FOR TABLE orders")

        def measure_both(step: str) -> None:
            on_standby.wait_for_standby()
            for server, pipeline in (("primary", on_primary), ("standby", on_standby)):
                with replace(recorder, pipeline=pipeline).measure_catch_up(f"{step} from the {server}"):
                    pipeline.start_process()
                pipeline.terminate_process()

        measure_both("first load")
        db.run_psql(UPDATE_ORDERS.replace("{rows}", str(row_count)))
        measure_both("catch-up")


STANDBY_SCENARIOS = {"standby": Scenario("Rows read from a standby", 200_000, run_standby_steps)}
