"""Benchmarks pgsluice against Debezium on the same rows, with a real PostgreSQL and a real Kafka."""

import argparse
import sys
import traceback

from . import chart, page
from .catalog import BENCHMARKS, GROUPS, Benchmark
from .jobs import Job
from .report import print_report
from .results import RESULTS_PATH, compute_medians, format_heading, load_runs, save_runs
from .servers import Servers, start_servers, warm_up_broker
from .systems import SYSTEMS, supports_job
from .trials import run_job


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument(
        "--jobs", nargs="*", choices=[*GROUPS, *BENCHMARKS], default=["catch-up"], help="default: catch-up"
    )
    parser.add_argument(
        "--systems", nargs="+", choices=SYSTEMS, help="each runs the jobs that it supports; default: each job's own"
    )
    parser.add_argument(
        "--scale",
        nargs="+",
        type=float,
        default=[1],
        help="multipliers of each job's default size; a latency or start job uses the first",
    )
    parser.add_argument("--repeats", type=int, default=1, help="runs to take the median of; default: %(default)s")
    saving = parser.add_mutually_exclusive_group()
    saving.add_argument(
        "--save", action="store_true", help=f"replace these jobs' runs in {RESULTS_PATH.name}, and update README.md"
    )
    saving.add_argument("--append", action="store_true", help="like --save, but keep these jobs' saved runs")
    saving.add_argument("--no-warm-up", action="store_true", help="do not warm up the broker, to try out a job")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error(f"--repeats must be at least 1, not {options.repeats}")
    return options


def list_sizes(benchmark: Benchmark, scales: list[float]) -> list[int]:
    is_live = isinstance(benchmark, Job) and benchmark.is_live
    return [max(1, round(benchmark.row_count * scale)) for scale in (scales[:1] if is_live else scales)]


def run_benchmark(benchmark: Benchmark, size: int, servers: Servers, options: argparse.Namespace) -> None:
    """Saves after each run, so that an interruption loses only the current one."""
    heading = format_heading(benchmark.title, size)
    if isinstance(benchmark, Job):
        systems = [name for name in options.systems or benchmark.systems if supports_job(name, benchmark)]
        if not systems:
            raise SystemExit(f"{heading} runs on none of {options.systems}")
        new_runs = run_job(benchmark, size, servers, systems, options.repeats)
    else:
        new_runs = benchmark.run_repeats(size, servers, options.repeats)
    runs = load_runs(includes_earlier=False).get(heading, []) if options.append else []
    for run in new_runs:
        runs.append(run)
        if options.save or options.append:
            save_runs(heading, runs)
            write_page()
    print_report(f"{heading}: {f'medians of {len(runs)} runs' if len(runs) > 1 else 'one run'}", compute_medians(runs))


def write_page() -> None:
    saved = load_runs()
    chart.draw_chart(saved)
    page.write_tables(saved)


def main() -> None:
    options = parse_options()
    names = dict.fromkeys(name for selection in options.jobs for name in GROUPS.get(selection, [selection]))
    if not names:
        return write_page()
    failed_headings = []
    with start_servers() as servers:
        if not options.no_warm_up:
            warm_up_broker(servers.brokers)
        for benchmark in (BENCHMARKS[name] for name in names):
            for size in list_sizes(benchmark, options.scale):
                try:
                    run_benchmark(benchmark, size, servers, options)
                except Exception, SystemExit:
                    traceback.print_exc()
                    failed_headings.append(format_heading(benchmark.title, size))
    if failed_headings:
        sys.exit(f"These jobs failed: {'; '.join(failed_headings)}")


if __name__ == "__main__":
    main()
