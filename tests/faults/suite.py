"""Injects faults in sequence under a write workload, and measures the recovery time of each."""

import random
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from harness.process import wait_until

from .checker import CheckResult, check_topics
from .cluster import FaultCluster
from .injectors import Fault, list_faults


@dataclass(frozen=True)
class InjectedFault:
    name: str
    during_load: bool
    recovery_seconds: float
    """The time from the end of the fault until a `read_committed` consumer receives a new change."""


@contextmanager
def start_cluster(seed: int, delivery: str = "transactional") -> Iterator[FaultCluster]:
    with ExitStack() as stack:
        cluster = FaultCluster(stack, seed, delivery)
        stack.enter_context(cluster.workload)
        cluster.start_leader()
        try:
            yield cluster
        except BaseException:
            print(f"The leader's log ends:\n{cluster.leader.process.get_log_tail()}", file=sys.stderr)
            raise


def sample_faults(seed: int, count: int, delivery: str) -> list[Fault]:
    """Returns `count` faults. Each round has every fault `weight` times, so a long run omits none."""
    rng = random.Random(seed)
    weighted_faults = [fault for fault in list_faults(delivery) for _ in range(fault.weight)]
    return [
        fault
        for _ in range(0, count, len(weighted_faults))
        for fault in rng.sample(weighted_faults, len(weighted_faults))
    ][:count]


def inject_faults(cluster: FaultCluster, seed: int, faults: Iterable[Fault]) -> Iterator[InjectedFault]:
    for index, fault in enumerate(faults, 1):
        rng, started = random.Random(f"{seed} {index}"), time.monotonic()
        print(f"{index:4} {fault.name:42}", end="", file=sys.stderr, flush=True)
        cluster.leader.wait_for_state("loading", "streaming")
        if rng.random() < 0.2 and cluster.leader.get_condition().get("state") == "streaming":
            cluster.leader.run_command("resync", "account")
            with suppress(TimeoutError):  # A load can end between two polls.
                wait_until(lambda: cluster.leader.get_condition().get("state") == "loading", "the load", timeout=2)
        during_load = cluster.leader.get_condition().get("state") == "loading"
        fault.inject(cluster, rng)
        recovery_seconds = cluster.measure_latency()
        print(f"took {time.monotonic() - started:4.1f} s, of which recovery {recovery_seconds:.1f} s", file=sys.stderr)
        yield InjectedFault(fault.name, during_load, recovery_seconds)


def check_results(cluster: FaultCluster) -> CheckResult:
    with cluster.workload.pause_writes():
        cluster.leader.wait_until_caught_up()
        return check_topics(cluster.leader)
