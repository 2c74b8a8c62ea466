"""Writes the saved figures into the tables of README.md, each under the comment that names it."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from .catalog import SCALES, get_heading
from .commands import POLL_COST_COLUMN
from .goals import NOT_MEASURED, build_goal_rows
from .jobs import ENCODING_JOBS, HEADLINE_JOBS, MANY_TABLES_JOBS, NETWORK_JOBS, OPTION_JOBS, START_JOBS, WIDE_JOBS, Job
from .latency import ISOLATION_LEVELS, READ_COMMITTED, get_percentile_columns
from .measure import (
    CPU_COLUMN,
    DECODER_COLUMN,
    MEMORY_COLUMN,
    RATE_COLUMN,
    SECONDS_COLUMN,
    WATERMARK_COLUMN,
    Measurements,
)
from .report import format_figure
from .results import RESULTS_PATH, RunResults, SavedRuns, compute_medians
from .start import IDLE_CPU_COLUMN, IDLE_MEMORY_COLUMN, START_COLUMN
from .transforms import TRANSFORM_JOBS
from .trials import format_connector_label

DISPLAY_NAMES = {
    "pgsluice-idempotent": "pgsluice, idempotent",
    "pgsluice-watermarks": "pgsluice, watermarks",
    "pgsluice-partition-by": "pgsluice, `partition_by`",
    "pgsluice-json": "pgsluice, JSON",
    "pgsluice-debezium": "pgsluice, JSON in Debezium's dialect",
    "debezium": "Debezium",
    "debezium-json": "Debezium, JSON",
    "debezium-eager": "Debezium, tuned for latency",
    "debezium-exactly-once": "Debezium, exactly once",
}
BASELINES = ("pg_recvlogical", "COPY")
TEXT_COLUMNS = ("Job", "System", "Step", "Transform", "Goal", "Result", "Met")
TABLE_PATTERN = re.compile(r"(<!-- (\w+) -->\n)(?:\|.*\n)*")

type Rows = Iterator[list[str]]
"""Table rows, starting with the headings."""


def write_tables(saved: SavedRuns) -> None:
    page_path = RESULTS_PATH.with_name("README.md")
    page_path.write_text(
        TABLE_PATTERN.sub(
            lambda match: match[1] + _format_table(*TABLE_BUILDERS[match[2]](saved)), page_path.read_text()
        )
    )


def _format_table(headings: list[str], *rows: list[str]) -> str:
    rule = ["---" if column in TEXT_COLUMNS else "--:" for column in headings]
    padded_rows = (row + [""] * (len(headings) - len(row)) for row in (headings, rule, *rows))
    return "".join(f"| {' | '.join(row)} |\n" for row in padded_rows)


def _list_medians(saved: SavedRuns, name: str) -> dict[int, RunResults]:
    """Returns the medians at each scale that has runs. A job that has none gets an empty entry at scale 1."""
    runs = {scale: saved.get(get_heading(name, scale)) for scale in SCALES}
    return {scale: compute_medians(entry) for scale, entry in runs.items() if entry} or {1: {}}


def _select_jobs(jobs: Mapping[str, Job], is_live: bool) -> dict[str, Job]:
    return {name: job for name, job in jobs.items() if job.is_live == is_live}


def _format_ratio(numerator: Measurements, denominator: Measurements, figure: str) -> str:
    return f"{numerator[figure] / denominator[figure]:.1f}x" if figure in numerator and figure in denominator else ""


def _get_baseline(run: RunResults) -> Measurements:
    return next((run[name] for name in BASELINES if name in run), {})


def _format_delays(result: Measurements, isolation_level: str) -> str:
    return " / ".join(f"{result[column]:.1f}" for column in get_percentile_columns(isolation_level) if column in result)


def _build_system_rows(
    saved: SavedRuns, jobs: Mapping[str, Job], columns: Mapping[str, Callable[[Measurements, RunResults], str]]
) -> Rows:
    """Has a row for each system. `columns` format a cell from that system's medians and those of all systems."""
    yield ["Job", "System", *columns]
    for name, job in jobs.items():
        title = job.title.removeprefix("Latency at ").removesuffix(", in JSON")
        if not (run := _list_medians(saved, name).get(1)):
            yield [title, NOT_MEASURED]
            continue
        for index, (system, result) in enumerate(run.items()):
            cells = (format_cell(result, run) for format_cell in columns.values())
            yield ["" if index else title, DISPLAY_NAMES.get(system, system), *cells]


def _build_columns(*figures: str) -> dict[str, Callable[[Measurements, RunResults], str]]:
    return {figure: partial(lambda figure, result, _: format_figure(result, figure), figure) for figure in figures}


def _build_throughput_rows(saved: SavedRuns, jobs: Mapping[str, Job], peer: str = "") -> Rows:
    columns = _build_columns(RATE_COLUMN)
    if peer:
        columns["Ratio"] = lambda result, run: _format_ratio(result, run.get(peer, {}), RATE_COLUMN)
    columns |= _build_columns(CPU_COLUMN, MEMORY_COLUMN, DECODER_COLUMN)
    return _build_system_rows(saved, _select_jobs(jobs, is_live=False), columns)


def _build_latency_rows(saved: SavedRuns, jobs: Mapping[str, Job]) -> Rows:
    columns = {
        f"`{level}`": partial(lambda level, result, _: _format_delays(result, level), level)
        for level in ISOLATION_LEVELS
    }
    return _build_system_rows(saved, _select_jobs(jobs, is_live=True), columns)


def _build_size_rows(
    saved: SavedRuns, name: str, job: Job, title: str, format_cells: Callable[[RunResults], list[str]]
) -> Rows:
    """Has a row for each size of one job, and no headings."""
    for index, (scale, run) in enumerate(_list_medians(saved, name).items()):
        yield ["" if index else title, f"{job.row_count * scale:,}", *(format_cells(run) if run else [NOT_MEASURED])]


def _format_rates(pgsluice: Measurements, debezium: Measurements) -> list[str]:
    rates = (format_figure(result, RATE_COLUMN) for result in (pgsluice, debezium))
    return [*rates, _format_ratio(pgsluice, debezium, RATE_COLUMN)]


def _format_usage(pgsluice: Measurements) -> list[str]:
    return [format_figure(pgsluice, CPU_COLUMN), format_figure(pgsluice, MEMORY_COLUMN)]


def _build_rate_rows(saved: SavedRuns, jobs: Mapping[str, Job]) -> Rows:
    def format_cells(run: RunResults) -> list[str]:
        pgsluice, baseline_rate = run.get("pgsluice", {}), format_figure(_get_baseline(run), RATE_COLUMN)
        return [*_format_rates(pgsluice, run.get("debezium", {})), baseline_rate, *_format_usage(pgsluice)]

    yield ["Job", "Size", RATE_COLUMN, "Debezium", "Ratio", "Baseline", CPU_COLUMN, MEMORY_COLUMN]
    for name, job in _select_jobs(jobs, is_live=False).items():
        yield from _build_size_rows(saved, name, job, job.title, format_cells)


def _build_transform_rows(saved: SavedRuns) -> Rows:
    def format_cells(job: Job, connector: str, run: RunResults) -> list[str]:
        pgsluice, debezium = (run.get(format_connector_label(system, connector), {}) for system in job.systems)
        return [*_format_rates(pgsluice, debezium), *_format_usage(pgsluice)]

    yield ["Transform", "Size", RATE_COLUMN, "Debezium", "Ratio", CPU_COLUMN, MEMORY_COLUMN]
    for name, job in TRANSFORM_JOBS.items():
        for connector in job.connectors:
            yield from _build_size_rows(saved, name, job, connector, partial(format_cells, job, connector))


def _build_many_tables_rows(saved: SavedRuns) -> Rows:
    def format_cells(run: RunResults) -> list[str]:
        pgsluice, debezium = run.get("pgsluice", {}), run.get("debezium", {})
        return [
            format_figure(pgsluice, SECONDS_COLUMN),
            format_figure(debezium, SECONDS_COLUMN),
            _format_ratio(debezium, pgsluice, SECONDS_COLUMN),
            format_figure(_get_baseline(run), SECONDS_COLUMN),
            format_figure(pgsluice, MEMORY_COLUMN),
        ]

    yield ["Job", "Tables", SECONDS_COLUMN, "Debezium", "Ratio", "Baseline", MEMORY_COLUMN]
    for name, job in MANY_TABLES_JOBS.items():
        yield from _build_size_rows(saved, name, job, job.title, format_cells)


def _build_step_rows(saved: SavedRuns, *names: str) -> Rows:
    def format_cost(result: Measurements) -> str:
        if POLL_COST_COLUMN in result:
            return f"{result[POLL_COST_COLUMN]:.1f}% of a core"
        delays = _format_delays(result, READ_COMMITTED)
        stream = f"; stream {delays} ms" if delays else ""
        return f"{format_figure(result, SECONDS_COLUMN)} s, {result[MEMORY_COLUMN]:.0f} MB{stream}"

    runs = {get_heading(name, scale): run for name in names for scale, run in _list_medians(saved, name).items()}
    yield ["Step", *runs]
    for step in dict.fromkeys(step for run in runs.values() for step in run) or ["every step"]:
        yield [step, *(format_cost(run[step]) if step in run else NOT_MEASURED for run in runs.values())]


TABLE_BUILDERS: dict[str, Callable[[SavedRuns], Rows]] = {
    "goals": build_goal_rows,
    "headline": lambda saved: _build_throughput_rows(saved, HEADLINE_JOBS),
    "latency": lambda saved: _build_latency_rows(saved, HEADLINE_JOBS),
    "starts": lambda saved: _build_system_rows(
        saved, START_JOBS, _build_columns(START_COLUMN, IDLE_CPU_COLUMN, IDLE_MEMORY_COLUMN)
    ),
    "json": lambda saved: _build_throughput_rows(saved, ENCODING_JOBS, peer="debezium-json"),
    "transforms": _build_transform_rows,
    "options": lambda saved: _build_system_rows(
        saved, OPTION_JOBS, _build_columns(RATE_COLUMN, CPU_COLUMN, MEMORY_COLUMN, WATERMARK_COLUMN)
    ),
    "wide": lambda saved: _build_rate_rows(saved, WIDE_JOBS),
    "network": lambda saved: _build_rate_rows(saved, NETWORK_JOBS),
    "network_latency": lambda saved: _build_latency_rows(saved, NETWORK_JOBS),
    "many": _build_many_tables_rows,
    "stream_beside": lambda saved: _build_step_rows(saved, "stream-beside"),
    "large_table": lambda saved: _build_step_rows(saved, "large-table"),
    "tables": lambda saved: _build_step_rows(saved, "tables", "keyless-tables", "partitions"),
    "comparisons": lambda saved: _build_step_rows(saved, "compare", "compare-narrow"),
    "import": lambda saved: _build_step_rows(saved, "import"),
    "takeover": lambda saved: _build_step_rows(saved, "takeover"),
    "tokens": lambda saved: _build_step_rows(saved, "tokens"),
    "standby": lambda saved: _build_step_rows(saved, "standby"),
}
