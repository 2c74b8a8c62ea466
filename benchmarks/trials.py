"""Runs a job on each of its systems in turn, and repeats that."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from itertools import batched, product

from harness.database import Database

from .jobs import Job
from .latency import measure_latency
from .link import DelayLink
from .measure import Run, Trial, measure_throughput
from .results import RunResults
from .servers import Servers, start_cold_broker
from .start import measure_start
from .systems import SYSTEMS

type Setup = tuple[str, str]
"""A key of `SYSTEMS`, and a key of the job's `connectors`."""


def run_job(job: Job, size: int, servers: Servers, systems: list[str], repeat_count: int) -> Iterator[RunResults]:
    """Yields each run as it ends. Every other run takes the systems in reverse order, so that drift favours none."""
    setups = [(system, connector) for connector, system in product(job.connectors or [""], systems)]
    schedule = [setup for index in range(repeat_count) for setup in (setups[::-1] if index % 2 else setups)]
    groups = [schedule] if job.shares_database else [[setup] for setup in schedule]
    results = (result for group in groups for result in _measure_on_one_database(job, size, servers, group))
    labels = [_format_label(job, setup) for setup in setups]
    for batch in batched(results, len(setups), strict=True):
        run = {label: measurements for result in batch for label, measurements in result.items()}
        yield {label: run[label] for label in labels}


def format_connector_label(system: str, connector: str) -> str:
    return f"{system}: {connector}"


def _format_label(job: Job, setup: Setup) -> str:
    system, connector = setup
    if system == "baseline":
        return job.baseline_name
    return format_connector_label(system, connector) if connector else system


def _measure_on_one_database(job: Job, size: int, servers: Servers, setups: list[Setup]) -> Iterator[RunResults]:
    """Each of `setups` gets its slot before the backlog is written, so one backlog serves all of them."""
    with ExitStack() as stack:
        if job.has_cold_broker:
            servers = stack.enter_context(start_cold_broker(servers))
        db = stack.enter_context(Database(servers.postgres))
        setup_sql = job.setup if "PUBLICATION" in job.setup else f"{job.setup}; CREATE PUBLICATION pub FOR ALL TABLES"
        db.run_psql(setup_sql.replace("{rows}", str(size)))
        link = stack.enter_context(DelayLink(job.round_trip_ms)) if job.round_trip_ms else None
        measure = (
            measure_start if job.times_start else measure_latency if job.commits_per_second else measure_throughput
        )
        enter_remote_namespace = link.enter_remote_namespace if link else nullcontext
        trial = Trial(job, size * job.messages_per_row, db, servers, enter_remote_namespace, measure)

        prepared: list[tuple[ExitStack, Run]] = []
        for index, (system, connector) in enumerate(setups):
            resources = stack.enter_context(ExitStack())
            own_trial = replace(trial, name=f"{db.name}_{index:02}", connector=job.connectors.get(connector, {}))
            prepared.append((resources, resources.enter_context(SYSTEMS[system](own_trial))))
        # Before a load, VACUUM sets the hint bits, so that the first system is not timed setting them.
        db.run_psql(f"{(job.backlog or 'VACUUM ANALYZE').replace('{rows}', str(size))}; CHECKPOINT")

        for setup, (resources, run_measurement) in zip(setups, prepared, strict=True):
            label = _format_label(job, setup)
            servers.wait_until_idle()
            print(f"{job.title}: {label}", file=sys.stderr, flush=True)
            with resources:
                measurements = run_measurement()
            yield {label: measurements}
