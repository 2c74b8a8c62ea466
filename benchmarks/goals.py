"""The goals, and whether the saved runs meet them. A ratio of two systems is the median of its value in each run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from operator import ge, gt, le, lt
from statistics import median

from . import jobs, repairs
from .catalog import BENCHMARKS, SCALES, get_heading
from .commands import LOAD_BESIDE_STEP, REPAIR_BESIDE_STEP
from .latency import READ_COMMITTED, get_percentile_columns
from .measure import MEMORY_COLUMN, RATE_COLUMN, SECONDS_COLUMN, WATERMARK_COLUMN
from .results import RunResults, SavedRuns, load_runs
from .start import IDLE_MEMORY_COLUMN, START_COLUMN

NOT_MEASURED = "not measured"
EXPECTED_RUN_COUNT = 3
P50_COLUMN, P99_COLUMN = get_percentile_columns(READ_COMMITTED)
DISTANCES = {"latency-1k": "loopback", "latency-1k-1ms": "1 ms RTT", "latency-1k-20ms": "20 ms RTT"}
JSON_RATE_RATIOS = {"catch-up-json": 4, "load-json": 6}
JSON_DIALECTS = {"pgsluice-json": "native dialect", "pgsluice-debezium": "Debezium's dialect"}
# What pgsluice achieved when the goals were set.
EARLIER_RATE_RATIOS = {"catch-up": 8.39, "single-row": 4.74, "load": 18.76}
EARLIER_LATENCY_RATIOS = {"latency-1k": (3.24, 2.31), "latency-10k": (2.45, 1.73)}
EARLIER_SECONDS_AT_10000_TABLES = {"verify": 40.4, "tail": 33.1}
LINEAR_STEPS = ("first load", "a change in each", "restart", "verify", "tail")
MAX_UNIT_TIME_GROWTH = 1.3

type Series = list[float]
"""A value for each run that has its figures."""


@dataclass(frozen=True)
class Outcome:
    text: str
    is_met: bool | None
    """None if it was not measured."""
    run_count: int


type Goal = tuple[str, str, list[Outcome]]
"""The job, the goal, and the outcomes that must all be met."""


def check_median(series: Series, template: str, compare: Callable[[float, float], bool], limit: float) -> Outcome:
    if not series:
        return Outcome(NOT_MEASURED, None, 0)
    return Outcome(template.format(median(series)), compare(median(series), limit), len(series))


def check_either_limit(first: Outcome, second: Outcome) -> Outcome:
    if first.is_met is not False or second.is_met is None:
        return first
    return Outcome(f"{first.text} ({second.text})", second.is_met, min(first.run_count, second.run_count))


@dataclass(frozen=True)
class JobRuns:
    runs: list[RunResults]

    def list_values(self, name: str, figure: str) -> Series:
        return [run[name][figure] for run in self.runs if figure in run.get(name, {})]

    def list_ratios(self, numerator: str, denominator: str, figure: str) -> Series:
        pairs = ((run.get(numerator, {}).get(figure), run.get(denominator, {}).get(figure)) for run in self.runs)
        return [dividend / divisor for dividend, divisor in pairs if dividend is not None and divisor]

    def list_peak_memory(self) -> Series:
        return [max(step[MEMORY_COLUMN] for step in run.values() if MEMORY_COLUMN in step) for run in self.runs]


@dataclass(frozen=True)
class GoalChecker:
    saved: SavedRuns
    new_runs: SavedRuns
    """`saved` without the runs that gave the earlier figures."""

    def list_goals(self) -> Iterator[Goal]:
        yield from self._list_latency_goals()
        yield from self._omit_earlier_runs()._list_headline_goals()
        yield from self._list_rate_goals()
        yield from self._list_option_goals()
        yield from self._list_footprint_goals()
        yield from self._list_repair_goals()

    def _get_runs(self, name: str, scale: int = 1) -> JobRuns:
        return JobRuns(self.saved.get(get_heading(name, scale), []))

    def _check_latency(
        self,
        name: str,
        system: str,
        peer: str,
        limits: tuple[float, float],
        compare: Callable[[float, float], bool] = ge,
    ) -> list[Outcome]:
        runs = self._get_runs(name)
        return [
            check_median(runs.list_ratios(peer, system, column), f"{label} {{:.2f}}x", compare, limit)
            for label, column, limit in zip(("p50", "p99"), (P50_COLUMN, P99_COLUMN), limits, strict=True)
        ]

    def _check_growth(self, name: str, step: str, template: str) -> Outcome:
        """Compares the time for each table or row at ten times the default size with that at the default size."""
        small, large = (self._get_runs(name, scale).list_values(step, SECONDS_COLUMN) for scale in SCALES)
        growth = [seconds / median(small) / 10 for seconds in large] if small else []
        return check_median(growth, template, le, MAX_UNIT_TIME_GROWTH)

    def _list_latency_goals(self) -> Iterator[Goal]:
        for name, distance in DISTANCES.items():
            is_loopback = name == "latency-1k"
            limits, compare = ((2, 1), ge) if is_loopback else ((1, 1), gt)
            yield (
                f"Latency, idempotent, {distance}",
                f"Against Debezium tuned for latency: {'p50 2x lower, p99 no higher' if is_loopback else 'both lower'}",
                self._check_latency(name, "pgsluice-idempotent", "debezium-eager", limits, compare),
            )
        for name, distance in DISTANCES.items():
            outcomes = self._check_latency(name, "pgsluice", "debezium-exactly-once", (2, 2))
            yield f"Latency, transactional, {distance}", "Against Debezium exactly once: both 2x lower", outcomes
        outcomes = self._check_latency("latency-cold", "pgsluice", "debezium", (2, 1.4))
        yield "Latency on a broker that has just started", "p50 2x and p99 1.4x lower", outcomes
        for work, step in (("a load", LOAD_BESIDE_STEP), ("a repair", REPAIR_BESIDE_STEP)):
            series = (self._get_runs("stream-beside", scale).list_values(step, P99_COLUMN) for scale in SCALES)
            outcomes = [check_median(delays, "{:.1f} ms", lt, 25) for delays in series]
            yield f"The stream's p99 beside {work}", "Under 25 ms", outcomes

    def _omit_earlier_runs(self) -> GoalChecker:
        return replace(self, saved=self.new_runs)

    def _list_headline_goals(self) -> Iterator[Goal]:
        for name, limit in EARLIER_RATE_RATIOS.items():
            ratios = self._get_runs(name).list_ratios("pgsluice", "debezium", RATE_COLUMN)
            outcome = check_median(ratios, "{:.2f}x", ge, limit)
            yield BENCHMARKS[name].title, f"The earlier {limit}x", [outcome]
        for name, limits in EARLIER_LATENCY_RATIOS.items():
            outcomes = self._check_latency(name, "pgsluice", "debezium", limits)
            yield BENCHMARKS[name].title, "The earlier {}x and {}x".format(*limits), outcomes

    def _list_rate_goals(self) -> Iterator[Goal]:
        for name, job in (jobs.HEADLINE_JOBS | jobs.WIDE_JOBS | jobs.NETWORK_JOBS | jobs.MANY_TABLES_JOBS).items():
            if job.is_live or not job.is_comparable:
                continue
            scales = SCALES if name in jobs.WIDE_JOBS | jobs.NETWORK_JOBS else SCALES[:1]
            outcomes = [self._check_rate(name, job, scale) for scale in scales]
            yield job.title, "2x" if job is jobs.JSON_JOB else "5x, or 85% of the baseline", outcomes
        for (name, limit), (system, dialect) in product(JSON_RATE_RATIOS.items(), JSON_DIALECTS.items()):
            runs = self._get_runs(name)
            ratios = runs.list_ratios(system, "debezium-json", RATE_COLUMN)
            memory = check_median(runs.list_values(system, MEMORY_COLUMN), "{:.0f} MB", lt, 64)
            goal = f"Against Debezium with JSON: {limit}x, under 64 MB"
            yield f"{BENCHMARKS[name].title}, {dialect}", goal, [check_median(ratios, "{:.1f}x", ge, limit), memory]

    def _check_rate(self, name: str, job: jobs.Job, scale: int) -> Outcome:
        def list_speedups(peer: str) -> Series:
            runs = self._get_runs(name, scale)
            if name in jobs.MANY_TABLES_JOBS:
                return runs.list_ratios(peer, "pgsluice", SECONDS_COLUMN)
            return runs.list_ratios("pgsluice", peer, RATE_COLUMN)

        if job is jobs.JSON_JOB:
            return check_median(list_speedups("debezium"), "{:.1f}x", ge, 2)
        return check_either_limit(
            check_median(list_speedups("debezium"), "{:.1f}x", ge, 5),
            check_median(list_speedups(job.baseline_name), "{:.0%}", ge, 0.85),
        )

    def _list_option_goals(self) -> Iterator[Goal]:
        for name, job in jobs.OPTION_JOBS.items():
            limit = 0.02 if "pgsluice-watermarks" in job.systems else 0.05
            costs = [1 - ratio for ratio in self._get_runs(name).list_ratios(job.systems[1], "pgsluice", RATE_COLUMN)]
            # The runs can differ by more than the limit.
            spread = f", from {min(costs):.1%} to {max(costs):.1%}" if len(costs) > 1 else ""
            outcomes = [check_median(costs, f"{{:.1%}}{spread}", lt, limit)]
            if counts := self._get_runs(name).list_values(job.systems[1], WATERMARK_COLUMN):
                outcomes.append(check_median(counts, "{:.0f} watermarks", gt, 0))
            yield job.title, f"Costs under {limit:.0%} of the rate", outcomes

    def _list_footprint_goals(self) -> Iterator[Goal]:
        for name, limit in (("start", 0.3), ("start-20ms", 1.5)):
            seconds = self._get_runs(name).list_values("pgsluice", START_COLUMN)
            yield BENCHMARKS[name].title, f"Under {limit} s", [check_median(seconds, "{:.2f} s", lt, limit)]
        memory = self._get_runs("start").list_values("pgsluice", IDLE_MEMORY_COLUMN)
        yield "Idle memory", "Under 25 MB", [check_median(memory, "{:.1f} MB", lt, 25)]
        runs = self._get_runs("tables", 10)
        yield "10,000 tables, every step", "Under 128 MB", [check_median(runs.list_peak_memory(), "{:.0f} MB", lt, 128)]
        runs = self._omit_earlier_runs()._get_runs("tables", 10)
        for step, earlier_seconds in EARLIER_SECONDS_AT_10000_TABLES.items():
            speedups = [earlier_seconds / seconds for seconds in runs.list_values(step, SECONDS_COLUMN)]
            outcome = check_median(speedups, "{:.1f}x", ge, 5)
            yield f"10,000 tables, `{step}`", f"5x quicker than the earlier {earlier_seconds} s", [outcome]
        outcomes = [self._check_growth("tables", step, f"{step} {{:.2f}}x") for step in LINEAR_STEPS]
        yield "10,000 tables, time for each", f"At most {MAX_UNIT_TIME_GROWTH}x that at 1,000", outcomes

    def _list_repair_goals(self) -> Iterator[Goal]:
        runs = self._get_runs("repair-records")
        sent, changed = (
            runs.list_values(repairs.TOTAL_STEP, it) for it in (repairs.SENT_COLUMN, repairs.CHANGED_COLUMN)
        )
        limit = max(changed, default=0)
        outcome = check_median(sent, f"{{:,.0f}} for {limit:,.0f}", le, limit)
        yield "Five DDL statements on 20,000 rows", "No more records than changed rows", [outcome]
        for title, step in (("`verify`", repairs.VERIFY_STEP), ("A repair that finds nothing", repairs.REPAIR_STEP)):
            ratios = self._get_runs("compare").list_ratios(step, repairs.LOAD_STEP, SECONDS_COLUMN)
            outcome = check_median(ratios, "{:.2f}x", le, 1.5)
            yield f"{title}, 10 million rows", "At most 1.5x the first load's time", [outcome]
            memory = self._get_runs("compare-narrow", 10).list_values(step, MEMORY_COLUMN)
            yield (
                f"{title}, 100 million rows",
                f"At most {MAX_UNIT_TIME_GROWTH}x the time per row at 10 million, under 256 MB",
                [self._check_growth("compare-narrow", step, "{:.2f}x"), check_median(memory, "{:.0f} MB", lt, 256)],
            )
        delays = self._get_runs("keyless-load").list_values(repairs.KEYLESS_STEP, repairs.DELAY_COLUMN)
        outcome = check_median(delays, "{:,.0f} ms", lt, 1000)
        yield "The longest delay of a change, during a keyless load of 10 million rows", "Under 1 s", [outcome]
        counts = self._get_runs("rotation").list_values(repairs.TOTAL_STEP, repairs.UNCHANGED_COLUMN)
        outcome = check_median(counts, "{:,.0f} sent", le, 0)
        yield "Thirty rounds of attaching and dropping partitions, under writes", "No unchanged row is sent", [outcome]


def build_goal_rows(saved: SavedRuns) -> Iterator[list[str]]:
    yield ["Job", "Goal", "Result", "Met"]
    for title, goal, outcomes in GoalChecker(saved, load_runs(includes_earlier=False)).list_goals():
        run_count = min((outcome.run_count for outcome in outcomes if outcome.run_count), default=0)
        result = "; ".join(outcome.text for outcome in outcomes) if run_count else ""
        if 0 < run_count < EXPECTED_RUN_COUNT:
            result += f" ({run_count} run{'s' * (run_count > 1)})"
        verdicts = {outcome.is_met for outcome in outcomes}
        yield [title, goal, result, "**no**" if False in verdicts else NOT_MEASURED if None in verdicts else "yes"]
