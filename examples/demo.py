"""`./dev demo`: streams the clinic in `clinic/` from a real PostgreSQL to a real Kafka, then removes both."""

import shlex
import textwrap
from pathlib import Path

from harness.database import Database
from harness.kafka import Kafka
from harness.pipeline import Pipeline
from harness.postgres import Postgres

CLINIC_DIRECTORY = Path(__file__).with_name("clinic")
PATIENT_DETAILS = "SELECT unnest(ARRAY[patient_name, national_id, diagnosis]) FROM appointments"


def print_section(heading: str, body: str = "") -> None:
    print(f"\n== {heading}", flush=True)
    if body:
        print(textwrap.indent(body.rstrip(), "   "), flush=True)


def run_demo(db: Database, pipeline: Pipeline) -> None:
    setup, changes = (CLINIC_DIRECTORY / "setup.sql").read_text(), (CLINIC_DIRECTORY / "changes.sql").read_text()
    db.run_psql(setup)
    withheld = set(db.execute_sql(PATIENT_DETAILS))
    print_section(
        "A publication withholds four columns and all orders outside Europe", setup[setup.index("CREATE PUB") :]
    )

    pipeline.start_process()
    pipeline.wait_until_caught_up()
    command = shlex.join(["pgsluice", "run", *(word for flag in pipeline.flags.items() for word in flag)])
    print_section("pgsluice loads the existing rows and starts to stream", f"$ {command}\n{pipeline.read_log()}")

    print_section("The application writes", changes)
    db.run_psql(changes)
    withheld |= set(db.execute_sql(PATIENT_DETAILS))
    pipeline.wait_until_caught_up()
    for table in ("appointments", "orders"):
        print_section(f"pgsluice tail public.{table}", pipeline.run_command("tail", f"public.{table}").stdout)
    for report in ("status", "verify"):
        print_section(f"pgsluice {report}", pipeline.run_command(report).stdout)

    messages = [(message.key() or b"") + (message.value() or b"") for message in pipeline.topics.read_messages()]
    leaked = [detail for (detail,) in withheld if any(detail.encode() in message for message in messages)]
    print_section(
        f"Searched {len(messages)} raw messages for {len(withheld)} names, ids and diagnoses: {len(leaked)} found"
    )
    if leaked:
        raise SystemExit(1)


def main() -> None:
    print_section("Starting PostgreSQL and Kafka on loopback")
    with (
        Postgres() as postgres,
        Kafka() as kafka,
        Database(postgres.url, "clinic") as db,
        Pipeline(db, kafka.address) as pipeline,
    ):
        run_demo(db, pipeline)
    print_section("Both servers are stopped and their data is removed")


if __name__ == "__main__":
    main()
