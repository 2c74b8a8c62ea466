"""Drives the pgsluice binary through its command line and its HTTP port."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from .database import Database
from .errors import LogEvent, assert_error, assert_no_panic, parse_log_events
from .install import ROOT
from .process import Process, reserve_port
from .topics import Event, Topics

BINARY = Path(os.environ.get("PGSLUICE_BINARY", ROOT / "target/debug/pgsluice")).resolve()


class Pipeline:
    """Streams the publication `pub`. `name` defaults to the database's name.

    Leaving the `with` block deletes the topics, and fails if any of the pipeline's processes has panicked.
    """

    def __init__(self, database: Database, brokers: str, name: str | None = None) -> None:
        self.binary = BINARY
        self.database = database
        self.name = name or database.name
        self.topics = Topics(brokers, self.name)
        self.work_directory = Path(tempfile.mkdtemp(prefix="pgsluice-pipeline-"))
        self.flags = {
            "--postgres": database.url,
            "--brokers": brokers,
            "--publication": "pub",
            "--name": self.name,
            "--listen": f"127.0.0.1:{reserve_port()}",
        }
        """Passed to every command."""
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("PGSLUICE_")}
        self._process: Process | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.release_resources()
        finally:
            self.topics.delete_topics()

    def release_resources(self) -> None:
        """Kills the process, checks the logs for a panic and removes `work_directory`. The topics remain."""
        if self._process:
            self._process.kill_process()
        logs = "".join(path.read_text(errors="replace") for path in self.work_directory.glob("*.log"))
        shutil.rmtree(self.work_directory)
        assert_no_panic(logs)

    @property
    def process(self) -> Process:
        """The latest `pgsluice run`."""
        assert self._process, "the pipeline was never started"
        return self._process

    @property
    def registry_url(self) -> str:
        return self.flags.get("--registry", f"http://{self.flags['--listen']}")

    def write_config(self, toml: str) -> None:
        """Writes `pgsluice.toml` in `work_directory`, where every command reads it."""
        (self.work_directory / "pgsluice.toml").write_text(toml)

    def start_process(self, *arguments: str) -> None:
        assert not (self._process and self._process.is_running()), "the pipeline is already running"
        self._process = self._spawn_process("run", arguments)

    def kill_process(self) -> None:
        assert self.process.is_running(), f"`run` has already exited; the log ends:\n{self.process.get_log_tail()}"
        self.process.kill_process()

    def terminate_process(self, signal_number: signal.Signals = signal.SIGTERM) -> int:
        return self.process.stop_process(signal_number)

    def run_command(self, name: str, *arguments: str, exit_code: int = 0) -> subprocess.CompletedProcess[str]:
        """Runs the command `name`, and asserts that it exits with `exit_code` and does not panic."""
        result = subprocess.run(
            self._build_command_line(name, arguments),
            cwd=self.work_directory,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert_no_panic(result.stderr)
        assert result.returncode == exit_code, (
            f"`{name}` exited with {result.returncode}, expected {exit_code}:\n{result.stdout}{result.stderr}"
        )
        return result

    def assert_command_fails(self, command_line: str, code: str, *identifiers: str, exit_code: int = 1) -> str:
        """Asserts that `command_line` prints an error with `code` that names `identifiers`. Returns its stderr."""
        stderr = self.run_command(*command_line.split(), exit_code=exit_code).stderr
        assert_error(stderr, code, *identifiers)
        return stderr

    def spawn_command(self, name: str, *arguments: str, **streams: Any) -> subprocess.Popen[bytes]:
        """Starts the command `name`, which the caller must end. Unless `streams` has `stderr`, that goes to a log."""
        with (self.work_directory / "commands.log").open("ab") as log:
            command_line = self._build_command_line(name, arguments)
            return subprocess.Popen(command_line, cwd=self.work_directory, env=self.env, **{"stderr": log, **streams})

    def get_status(self, exit_code: int = 0) -> Any:
        """Returns the output of `status --json`."""
        return json.loads(self.run_command("status", "--json", exit_code=exit_code).stdout)

    def wait_until_caught_up(self, timeout: int = 120) -> None:
        """Runs `pgsluice wait`. Fails as soon as `run` exits."""
        waiter = self._spawn_process("wait", ("--timeout", str(timeout)))
        try:
            self.process.wait_until(lambda: not waiter.is_running(), "`wait` to exit", timeout + 10, poll_interval=0.02)
        finally:
            waiter.kill_process()
        assert waiter.wait_for_exit() == 0, (
            f"`wait` failed:\n{waiter.get_log_tail()}\nThe log ends:\n{self.process.get_log_tail()}"
        )

    def wait_until_blocked(self, code: str = "", *identifiers: str, exit_code: int = 1) -> str:
        """Waits until an error with `code` that names `identifiers` blocks the pipeline. Returns `wait`'s stderr."""
        stderr = self.run_command("wait", "--timeout", "60", exit_code=exit_code).stderr
        assert "is blocked" in stderr, f"{stderr}The log ends:\n{self.process.get_log_tail()}"
        if code:
            assert_error(stderr, code, *identifiers)
        return stderr

    def wait_for_state(self, *states: str, code: str | None = None, cause: str = "") -> None:
        """Waits until `/status` has one of `states`, with the error `code` and with `cause` as part of its cause."""

        def is_reached() -> bool:
            condition = self.get_condition()
            has_error = code in (None, condition.get("code")) and cause in condition.get("cause", "")
            return condition.get("state") in states and has_error

        description = f"a state in {states} with code {code} and cause {cause!r}"
        self.process.wait_until(is_reached, description, poll_interval=0.02)

    def read_log(self) -> str:
        """Returns the output of every `start_process` so far."""
        return self._process.log_path.read_text(errors="replace") if self._process else ""

    def wait_for_log(self, text: str) -> None:
        self.process.wait_until(lambda: text in self.read_log(), f"{text!r} in the log", timeout=60)

    def find_log_events(self, event: str | None = None, **fields: str) -> list[LogEvent]:
        """Returns the log events named `event`, if given, whose fields contain the values of `fields` as substrings."""
        return [
            logged
            for logged in parse_log_events(self.read_log())
            if event in (None, logged["event"]) and all(value in logged.get(name, "") for name, value in fields.items())
        ]

    def wait_for_log_event(self, event: str | None = None, **fields: str) -> LogEvent:
        """Waits for a match of `find_log_events`, and returns the first."""
        description = f"the log event {event} with {fields}"
        return self.process.wait_until(lambda: self.find_log_events(event, **fields), description, timeout=60)[0]

    def fetch_page(self, path: str) -> tuple[int, str]:
        """Returns the HTTP status and the body of `path`."""
        try:
            response = urllib.request.urlopen(f"http://{self.flags['--listen']}{path}", timeout=30)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def get_condition(self) -> dict[str, str]:
        """Returns `condition` of `/status`: `state`, and any `code`, `cause` and `mend`. Empty if nothing listens."""
        try:
            return dict(json.loads(self.fetch_page("/status")[1])["condition"])
        except OSError:
            return {}

    def get_metrics(self) -> dict[str, float]:
        """Returns each sample of `/metrics`, keyed by its name and labels."""
        lines = self.fetch_page("/metrics")[1].splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if line and line[0] != "#")
        return {series: float(value) for series, value in samples}

    def read_events(self, topic_suffix: str) -> Iterator[Event]:
        """Decodes the committed records of the topic `<name>.<topic_suffix>`."""
        return self.topics.read_events(topic_suffix, self.registry_url)

    def _build_command_line(self, name: str, arguments: tuple[str, ...]) -> list[str]:
        return [str(self.binary), name, *(word for flag in self.flags.items() for word in flag), *arguments]

    def _spawn_process(self, name: str, arguments: tuple[str, ...]) -> Process:
        log_path = self.work_directory / f"{name}.log"
        return Process(self._build_command_line(name, arguments), log_path, cwd=self.work_directory, env=self.env)
