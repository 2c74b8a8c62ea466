"""Runs pgsluice under a memory limit that the kernel enforces."""

import resource

from .pipeline import Pipeline

MAX_RESIDENT_BYTES = 256_000_000
MAX_DATA_BYTES = 2 * MAX_RESIDENT_BYTES
"""RLIMIT_DATA also counts pages that are never resident, such as most of each thread's stack."""
STACK_BYTES = 4 << 20
"""At the usual 8 MiB, the stacks of the Kafka clients of a repair and a lookup would take over half of that limit."""


def start_with_memory_limit(pipeline: Pipeline, *arguments: str) -> None:
    """Starts `pgsluice run`. An allocation above `MAX_DATA_BYTES` aborts it, as a container's limit would."""
    stack_limits = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES, stack_limits[1]))
    try:
        pipeline.start_process(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_STACK, stack_limits)
    resource.prlimit(pipeline.process.pid, resource.RLIMIT_DATA, (MAX_DATA_BYTES, MAX_DATA_BYTES))


def assert_memory_bounded(pipeline: Pipeline) -> None:
    """Asserts that the process is running, and that its peak resident size is below `MAX_RESIDENT_BYTES`."""
    assert pipeline.process.is_running(), f"the process has exited; the log ends:\n{pipeline.process.get_log_tail()}"
    peak_bytes = pipeline.process.get_peak_memory()
    assert peak_bytes < MAX_RESIDENT_BYTES, f"the peak resident size is {peak_bytes:,} bytes"
