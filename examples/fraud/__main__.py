"""`./dev example fraud`: injects frauds among generated claims, and detects them with `consumer.py` and with Flink."""

import argparse
import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

from examples.demo import print_section
from examples.insurer import start_insurer_pipeline
from harness import flink
from harness.pipeline import Pipeline
from harness.process import Process

EXAMPLE_DIRECTORY = Path(__file__).parent
ROUND_COUNT = 6
PARTITION_COUNT = 2

AlertCounts = Counter[tuple[str, int]]
"""The number of alerts for each rule and claim id."""


class ClaimGenerator:
    """Inserts claims with simulated timestamps, and records which ones must raise an alert."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.db, self.now, self.expected_alerts = pipeline.database, datetime(2025, 1, 1, tzinfo=UTC), AlertCounts()
        self.valid_policies = iter(range(100, 1000))
        self.db.execute_sql("UPDATE policies SET is_active = true")

    def file_claim(
        self, policy: int, amount: str = "900", violated_rule: str | None = None, delay_seconds: float = 1.000001
    ) -> None:
        self.now += timedelta(seconds=delay_seconds)
        insert = "INSERT INTO claims (policy_id, amount, filed_at) VALUES (%s, %s, %s) RETURNING id"
        claim = self.db.query_value(insert, policy, amount, self.now)
        if violated_rule:
            self.expected_alerts[violated_rule, claim] += 1

    def file_claims_around_lapse(self, policy: int) -> None:
        """Only the second claim is committed while the policy is inactive."""
        self.file_claim(policy)
        self.db.execute_sql("UPDATE policies SET is_active = false WHERE id = %s", policy)
        self.file_claim(policy, violated_rule="inactive_policy")
        self.db.execute_sql("UPDATE policies SET is_active = true WHERE id = %s", policy)

    def file_valid_claims(self, count: int) -> None:
        for _ in range(count):
            self.file_claim(next(self.valid_policies))
            time.sleep(0.005)


class ConsumerProcesses:
    """One process of `consumer.py` for each partition. They share a log."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.log_path = pipeline, pipeline.work_directory / "consumer.log"
        pipeline.topics.create_topic("alerts")
        self.processes = self._start_processes()

    def kill_processes(self) -> None:
        for process in self.processes:
            process.kill_process()

    def restart_processes(self) -> None:
        self.kill_processes()
        self.processes = self._start_processes()

    def read_alerts(self) -> AlertCounts:
        committed = (json.loads(message.value()) for message in self.pipeline.topics.read_messages("alerts"))
        return AlertCounts((alert["rule"], alert["claim_id"]) for alert in committed)

    def wait_for_alerts(self, expected: AlertCounts) -> None:
        self.processes[0].wait_until(lambda: not expected - self.read_alerts(), "the expected alerts", timeout=60)

    @contextmanager
    def expect_output(self, text: str) -> Iterator[None]:
        """Waits after the block until `text` has been printed since its start."""
        start = len(self.log_path.read_text())
        yield
        self.processes[0].wait_until(lambda: text in self.log_path.read_text()[start:], repr(text), timeout=60)

    def _start_processes(self) -> list[Process]:
        pipeline = self.pipeline
        command = [
            sys.executable,
            str(EXAMPLE_DIRECTORY / "consumer.py"),
            f"--brokers={pipeline.topics.brokers}",
            f"--registry={pipeline.registry_url}",
            f"--pipeline={pipeline.name}",
            f"--alerts={pipeline.name}.alerts",
        ]
        return [Process([*command, f"--partition={index}"], self.log_path) for index in range(PARTITION_COUNT)]


def run_round(generator: ClaimGenerator, consumer: ConsumerProcesses, policy: int) -> None:
    """Every other round kills the consumer after it has committed the first two claims of a burst."""
    generator.file_claim(policy, delay_seconds=600)
    generator.file_claim(policy, "49999.99")
    generator.file_valid_claims(40)
    generator.file_claim(policy + 50, "50000", violated_rule="amount")
    consumer.wait_for_alerts(generator.expected_alerts)
    generator.file_valid_claims(20)
    generator.file_claims_around_lapse(policy + 30)
    if policy % 2:
        consumer.restart_processes()
    generator.file_claim(policy, violated_rule="velocity")
    # A third claim exactly ten minutes after the first is allowed, but one a microsecond earlier is not.
    for other_policy, gap, violated_rule in ((policy + 10, 599, None), (policy + 20, 598.999999, "velocity")):
        generator.file_claim(other_policy)
        generator.file_claim(other_policy, delay_seconds=1)
        generator.file_claim(other_policy, delay_seconds=gap, violated_rule=violated_rule)


def main(with_flink: bool) -> None:
    with start_insurer_pipeline(EXAMPLE_DIRECTORY / "pgsluice.toml") as pipeline:
        generator, consumer = ClaimGenerator(pipeline), ConsumerProcesses(pipeline)
        try:
            print_section("Claims are filed. The consumer is killed three times, and pgsluice loads all claims again")
            for policy in range(1, ROUND_COUNT + 1):
                run_round(generator, consumer, policy)
                if policy == ROUND_COUNT // 2:
                    generator.db.execute_sql("UPDATE claims SET status = 'rejected' WHERE amount >= 50000")
                    pipeline.run_command("resync", "claims")
                    pipeline.wait_until_caught_up()
            consumer.wait_for_alerts(generator.expected_alerts)
            print_section("pgsluice is killed with SIGKILL, and is started after the consumer's alarm")
            with consumer.expect_output("ALARM"):
                pipeline.kill_process()
            with consumer.expect_output("Watermarks have resumed"):
                generator.file_claims_around_lapse(99)
                pipeline.start_process()
            consumer.wait_for_alerts(generator.expected_alerts)
        finally:
            consumer.kill_processes()
        print_section("What consumer.py printed; the long delays span a restart", consumer.log_path.read_text())
        alerts = consumer.read_alerts()
        if alerts != generator.expected_alerts:
            raise SystemExit(f"false or repeated alerts: {alerts - generator.expected_alerts}")
        print_section(f"{len(generator.expected_alerts)} frauds injected, {alerts.total()} alerts, each once")

        if with_flink:
            rule = (EXAMPLE_DIRECTORY / "velocity.sql").read_text()
            print_section("The velocity rule in Flink SQL", rule)
            [rows] = flink.run_script(pipeline.run_command("schema", "claims", "--for", "flink").stdout + rule)
            flink_claims = sorted(int(row["claim_id"]) for row in rows)
            if flink_claims != sorted(claim for rule, claim in alerts if rule == "velocity"):
                raise SystemExit(f"Flink found other claims: {flink_claims}")
            print_section(f"Flink raised the same {len(flink_claims)} velocity alerts")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="./dev example fraud")
    parser.add_argument("--no-flink", action="store_true", help="skip the part that needs Flink")
    main(with_flink=not parser.parse_args().no_flink)
