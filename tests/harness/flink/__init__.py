"""Runs Flink SQL in one embedded JVM on loopback."""

import json
import subprocess
import tempfile
from collections import Counter
from typing import Any

from harness import install


def run_script(script: str) -> list[list[dict[str, Any]]]:
    """Returns the final rows of each SELECT in `script`, after each topic is read to its current end offset."""
    bounded = script.replace("'connector' = 'kafka',", "'connector' = 'kafka', 'scan.bounded.mode' = 'latest-offset',")
    with tempfile.TemporaryDirectory(prefix="pgsluice-flink-") as work_directory:
        options = (*install.QUICK_JVM, f"-Djava.io.tmpdir={work_directory}")
        command = ["java", *options, "-cp", install.install_flink_runner(), "RunSql"]
        result = subprocess.run(command, input=bounded, capture_output=True, encoding="utf-8", timeout=300)
    assert result.returncode == 0, f"Flink failed:\n{result.stderr[:1500]}\n...\n{result.stderr[-4000:]}"
    return [_apply_changelog(json.loads(line)) for line in result.stdout.split("\n") if line]


def _apply_changelog(changes: list[tuple[str, dict[str, Any]]]) -> list[dict[str, Any]]:
    """Returns the rows that remain after the inserts and retractions in `changes`."""
    counts: Counter[str] = Counter()
    for kind, row in changes:
        counts[json.dumps(row)] += 1 if kind.startswith("+") else -1
    return [json.loads(row) for row in counts.elements()]
