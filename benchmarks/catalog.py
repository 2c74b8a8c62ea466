"""Every job and scenario by name, and the groups that `--jobs` accepts."""

from collections.abc import Mapping

from . import jobs
from .commands import COMMAND_SCENARIOS
from .jobs import Job
from .migration import MIGRATION_SCENARIOS
from .repairs import REPAIR_SCENARIOS
from .results import format_heading
from .scenario import Scenario
from .standby import STANDBY_SCENARIOS
from .tokens import TOKEN_SCENARIOS
from .transforms import TRANSFORM_JOBS

type Benchmark = Job | Scenario

GROUPS: dict[str, Mapping[str, Benchmark]] = {
    "headline": jobs.HEADLINE_JOBS,
    "starts": jobs.START_JOBS,
    "encodings": jobs.ENCODING_JOBS,
    "wide": jobs.WIDE_JOBS,
    "many": jobs.MANY_TABLES_JOBS,
    "network": jobs.NETWORK_JOBS,
    "options": jobs.OPTION_JOBS,
    "transforms": TRANSFORM_JOBS,
    "commands": COMMAND_SCENARIOS,
    "repairs": REPAIR_SCENARIOS,
    "migration": MIGRATION_SCENARIOS,
    "connections": TOKEN_SCENARIOS | STANDBY_SCENARIOS,
}
BENCHMARKS = {name: benchmark for group in GROUPS.values() for name, benchmark in group.items()}
SCALES = (1, 10)
"""The page shows each job at these multiples of its default size."""


def get_heading(name: str, scale: int = 1) -> str:
    return format_heading(BENCHMARKS[name].title, BENCHMARKS[name].row_count * scale)
