"""Runs each example as `./dev example` does. An example compares its own results, and fails on any difference."""

import os
import re
import subprocess
import sys

import pytest

from harness.install import ROOT


def run_example(name, *arguments):
    command = [sys.executable, "-m", f"examples.{name}", *arguments]
    result = subprocess.run(
        command, cwd=ROOT, env={**os.environ, "PYTHONPATH": "tests"}, capture_output=True, text=True
    )
    assert result.returncode == 0, f"{result.stdout[-3000:]}\n{result.stderr}"
    return result.stdout


def parse_row_counts(output):
    return [int(count) for count in re.findall(r"(\d+) rows, all equal", output)]


def test_the_warehouse_equals_the_publication_through_changes_a_kill_and_a_new_column():
    output = run_example("warehouse")
    assert parse_row_counts(output) == [990, 3000, 2000, *[990, 2728, 1364] * 2]
    assert output.count("│ unassigned") == 3


@pytest.mark.slow
@pytest.mark.java
def test_the_lakehouse_equals_the_publication():
    output = run_example("lakehouse")
    assert parse_row_counts(output) == [1000, 3000, 2000, 1000, 2728, 1364]
    assert re.search(r"paid_at\s.*DateTime64.*\n\s*booked_at\s.*DateTime64", output)


@pytest.mark.slow
@pytest.mark.java
def test_each_injected_fraud_is_detected_once_by_the_consumer_and_by_flink():
    output = run_example("fraud")
    assert "25 frauds injected, 25 alerts" in output
    assert "ms after its commit" in output
    assert re.search(r"(?s)ALARM.*Watermarks have resumed", output)
    assert "Flink raised the same 12" in output


@pytest.mark.slow
@pytest.mark.java
def test_the_total_in_spark_is_right_at_every_complete_watermark():
    output = run_example("spark")
    assert re.search(r"Merged checking up to position \d+\n\n== job.py after its restart", output)
    assert int(re.findall(r"right at all (\d+) complete watermarks", output)[0]) >= 4
    assert len(parse_row_counts(output)) == 2
