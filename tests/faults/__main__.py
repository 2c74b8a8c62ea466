"""Injects faults between PostgreSQL and three Kafka brokers, and checks that every change arrives once and in order."""

import argparse
import json
import statistics
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .checker import ANOMALY_KINDS
from .cluster import DELIVERY_MODES
from .injectors import FAULTS, list_faults
from .suite import check_results, inject_faults, sample_faults, start_cluster


def format_report(runs: list[Any]) -> str:
    injected = [fault for run in runs for fault in run["faults"]]
    anomalies = sum((Counter(run["anomalies"]) for run in runs), Counter[str]())
    totals = {
        "Delivery": ", ".join(sorted({run["delivery"] for run in runs})),
        "Seeds": ", ".join(str(run["seed"]) for run in runs),
        "Faults injected": len(injected),
        "Of those, during a load or sweep": sum(fault["during_load"] for fault in injected),
        "Events checked": sum(run["event_count"] for run in runs),
        "Changes traced from the journal": sum(run["change_count"] for run in runs),
        "Changes covered by a load instead": sum(run["gap_change_count"] for run in runs),
        "Late records of a former leader": sum(run["stale_record_count"] for run in runs),
        "Complete watermarks checked": sum(run["watermark_count"] for run in runs),
        **{anomaly.capitalize(): anomalies[anomaly] for anomaly in ANOMALY_KINDS},
    }
    lines = ["| | Total |", "|---|--:|", *(f"| {name} | {total} |" for name, total in totals.items())]
    lines += ["", "| Fault | Times | Median recovery | Longest |", "|---|--:|--:|--:|"]
    for name in [*FAULTS, "all"]:
        if durations := [fault["recovery_seconds"] for fault in injected if name in (fault["name"], "all")]:
            lines.append(
                f"| {name} | {len(durations)} | {statistics.median(durations):.1f} s | {max(durations):.1f} s |"
            )
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev faults", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FAULT", help=f"inject these in order: {', '.join(FAULTS)}")
    parser.add_argument("--delivery", choices=DELIVERY_MODES, default="transactional", help="the delivery mode")
    parser.add_argument("--seed", type=int, default=1, help="seeds the faults and the writes")
    parser.add_argument("--count", type=int, help="inject this many random faults (default: each fault once)")
    parser.add_argument("--totals", type=Path, metavar="FILE", help="append this run to FILE, and report its totals")
    options = parser.parse_args()
    names = [fault.name for fault in list_faults(options.delivery)]
    if unknown := set(options.names) - set(names):
        parser.error(f"{options.delivery} delivery has no fault named {min(unknown)}")
    if options.names and options.count:
        parser.error("give either names or --count")
    faults = (
        sample_faults(options.seed, options.count, options.delivery)
        if options.count
        else [FAULTS[name] for name in options.names or names]
    )

    with start_cluster(options.seed, options.delivery) as cluster:
        injected = [asdict(fault) for fault in inject_faults(cluster, options.seed, faults)]
        result = check_results(cluster)
    runs = [{"delivery": options.delivery, "seed": options.seed, "faults": injected, **vars(result)}]
    if options.totals:
        with options.totals.open("a") as totals:
            print(json.dumps(runs[0]), file=totals)
        runs = [json.loads(line) for line in options.totals.read_text().splitlines()]
    print(format_report(runs))
    for anomaly, example in result.examples.items():
        print(f"First {anomaly}: {example}")
    return 1 if result.anomalies else 0


if __name__ == "__main__":
    sys.exit(main())
