"""Runs Prometheus and `promtool`."""

import json
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any, Self

from . import install
from .json_client import send_request
from .process import Process, reserve_port


def run_promtool(*arguments: str | Path, stdin: str | None = None) -> None:
    program = install.install_debian_package("prometheus") / "usr/bin/promtool"
    result = subprocess.run([program, *arguments], input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


class Prometheus:
    """Scrapes `target` as the job `pgsluice`, inside a `with` block."""

    def __init__(self, work_directory: Path, target: str) -> None:
        self.work_directory, self.address = work_directory, f"127.0.0.1:{reserve_port()}"
        job = {"job_name": "pgsluice", "scrape_interval": "500ms", "static_configs": [{"targets": [target]}]}
        (work_directory / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))

    def __enter__(self) -> Self:
        program = install.install_debian_package("prometheus") / "usr/bin/prometheus"
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={self.address}"]
        self.process = Process([program, *flags], self.work_directory / "prometheus.log", cwd=self.work_directory)
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill_process()

    def wait_for_result(self, query: str) -> list[Any]:
        """Polls `query` and returns its first non-empty result."""
        url = f"http://{self.address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"

        def run_query() -> list[Any] | None:
            try:
                return list(send_request("GET", url)["data"]["result"])
            except OSError:
                return None

        return self.process.wait_until(run_query, f"a result of {query}", timeout=60, poll_interval=0.2)
