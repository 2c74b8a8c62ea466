"""The time from a system's launch until its first change is readable, and what it then uses while idle."""

import time

from harness.process import Process, read_memory_figure
from harness.topics import Topics

from .jobs import STAMPED_ORDER
from .measure import InitialCounts, Measurements, Trial, wait_for_offsets

START_COLUMN, IDLE_CPU_COLUMN, IDLE_MEMORY_COLUMN = "Start s", "Idle CPU %", "Idle RSS MB"
SETTLE_SECONDS, IDLE_SECONDS = 2, 3


def measure_start(trial: Trial, process: Process, topics: Topics, _before: InitialCounts) -> Measurements:
    started = time.monotonic()
    trial.db.execute_sql(STAMPED_ORDER)
    wait_for_offsets(process, topics, 1, poll_interval=0.01)
    start_seconds = time.monotonic() - started
    time.sleep(SETTLE_SECONDS)
    cpu_seconds = process.get_cpu_seconds()
    time.sleep(IDLE_SECONDS)
    return {
        START_COLUMN: start_seconds,
        IDLE_CPU_COLUMN: (process.get_cpu_seconds() - cpu_seconds) / IDLE_SECONDS * 100,
        IDLE_MEMORY_COLUMN: read_memory_figure(process.pid, "VmRSS") / 1e6,
    }
