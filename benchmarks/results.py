"""Stores every run of each job in `results.json`, under the job's heading.

An entry from before the goals were set is not a list of runs. It has their medians, and `run_count` if that is not 1.
"""

import json
from pathlib import Path
from statistics import median
from typing import Any

from .measure import Measurements

RESULTS_PATH = Path(__file__).with_name("results.json")

type RunResults = dict[str, Measurements]
"""The measurements of each system in one run of a job, or of each step in one run of a scenario."""
type SavedRuns = dict[str, list[RunResults]]


def format_heading(title: str, size: int) -> str:
    """Returns the key under which a job's results are printed and saved."""
    return f"{title} ({size:,})"


def compute_medians(runs: list[RunResults]) -> RunResults:
    """Each median is over the runs that have the figure."""
    values: dict[str, dict[str, list[float]]] = {}
    for run in runs:
        for name, result in run.items():
            for figure, value in result.items():
                values.setdefault(name, {}).setdefault(figure, []).append(value)
    return {name: {figure: median(series) for figure, series in result.items()} for name, result in values.items()}


def load_runs(includes_earlier: bool = True) -> SavedRuns:
    """The medians of an earlier entry stand for each of its runs."""
    saved: SavedRuns = {}
    for heading, entry in _read_entries().items():
        if isinstance(entry, list):
            saved[heading] = entry
        elif includes_earlier:
            run_count = entry.pop("run_count", 1)
            saved[heading] = [entry] * run_count
    return saved


def save_runs(heading: str, runs: list[RunResults]) -> None:
    """Replaces the entry `heading`, and keeps the others."""
    rounded_runs = [
        {name: {figure: round(value, 2) for figure, value in result.items()} for name, result in run.items()}
        for run in runs
    ]
    temporary_path = RESULTS_PATH.with_suffix(".tmp")
    temporary_path.write_text(
        json.dumps(_read_entries() | {heading: rounded_runs}, indent=1, ensure_ascii=False) + "\n"
    )
    temporary_path.replace(RESULTS_PATH)


def _read_entries() -> dict[str, Any]:
    return dict(json.loads(RESULTS_PATH.read_text()))
