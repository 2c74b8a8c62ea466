"""A scenario is a series of steps on pgsluice alone, each with its duration and memory."""

import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import batched, islice, takewhile

from harness.database import Database
from harness.pipeline import Pipeline
from harness.process import get_peak_memory
from harness.takeover import drop_slots

from .latency import READ_COMMITTED, run_steady_commits
from .measure import MEMORY_COLUMN, SECONDS_COLUMN, TIMEOUT_SECONDS
from .results import RunResults
from .servers import Servers


@dataclass
class StepRecorder:
    pipeline: Pipeline
    results: RunResults = field(default_factory=dict)

    @contextmanager
    def measure_catch_up(self, step: str) -> Iterator[None]:
        """Measures the block and the catch-up after it. The memory is the pipeline's peak so far."""
        started = time.monotonic()
        yield
        self.pipeline.wait_until_caught_up(TIMEOUT_SECONDS)
        self.results[step] = {
            SECONDS_COLUMN: time.monotonic() - started,
            MEMORY_COLUMN: self.pipeline.process.get_peak_memory() / 1e6,
        }

    def measure_command(self, command_line: str, step: str = "") -> None:
        started, peak = time.monotonic(), 0
        process = self.pipeline.spawn_command(*command_line.split(), stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(IndexError):  # The process has just exited.
                peak = get_peak_memory(process.pid)
            time.sleep(0.005)
        if process.returncode:
            log = (self.pipeline.work_directory / "commands.log").read_text()
            raise SystemExit(f"`{command_line}` exited with {process.returncode}; the log ends:\n{log[-3000:]}")
        self.results[step or command_line] = {SECONDS_COLUMN: time.monotonic() - started, MEMORY_COLUMN: peak / 1e6}

    def measure_beside_commits(self, step: str, statement: str, rate: int) -> list[float]:
        """Measures the work that `statement` causes while `orders` gets `rate` commits/s. Returns their delays."""
        db = self.pipeline.database
        with run_steady_commits(db, self.pipeline.topics, rate, READ_COMMITTED) as delays:
            list(islice(delays, rate // 2))  # These include the start of pgbench and of the consumer.
            with self.measure_catch_up(step):
                db.execute_sql(statement)
                with self.pipeline.spawn_command("wait") as waiter:
                    step_delays = list(takewhile(lambda _: waiter.poll() is None, delays))
                # A change that the step held back would arrive only now.
                return step_delays + list(islice(delays, 2))


type Steps = Callable[[Database, StepRecorder, int], None]


@dataclass(frozen=True)
class Scenario:
    title: str
    row_count: int
    run_steps: Steps
    fill: Callable[[Database, int], None] | None = None
    """Fills tables that `run_steps` does not change. With it, all runs share one database."""

    def run_repeats(self, size: int, servers: Servers, repeat_count: int) -> Iterator[RunResults]:
        for indexes in batched(range(repeat_count), repeat_count if self.fill else 1, strict=True):
            with Database(servers.postgres) as db:
                if self.fill:
                    self.fill(db, size)
                for index in indexes:
                    servers.wait_until_idle()
                    with Pipeline(db, servers.brokers, f"{db.name}_{index:02}") as pipeline:
                        recorder = StepRecorder(pipeline)
                        self.run_steps(db, recorder, size)
                    drop_slots(db, db.name)
                    db.execute_sql("DROP PUBLICATION IF EXISTS pub")
                    yield recorder.results
