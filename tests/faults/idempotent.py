"""Faults that only idempotent mode has: tails that outlast a crash, and a former leader that Kafka does not fence."""

import random
import signal
import time

from harness.proxy import PRODUCE, KafkaProxy, ProxiedConnection

from .cluster import LEASE_SECONDS, FaultCluster
from .injectors import commit_sql, register_fault, replace_paused_leader, start_standby


def _kill_with_uneven_tails(cluster: FaultCluster, rng: random.Random, sql: str = "") -> None:
    """One broker receives no more requests, so that no checkpoint follows what the other two receive."""
    cluster.measure_latency()
    for connection in rng.choice(cluster.kafka_proxies).list_connections():
        connection.drops_requests = True
    if sql:
        commit_sql(cluster, sql)
    time.sleep(rng.uniform(0.1, 0.6))
    cluster.leader.kill_process()
    for proxy in cluster.kafka_proxies:
        proxy.reset_connections()


@register_fault(8, "idempotent")
def inject_kill_with_uneven_tails(cluster: FaultCluster, rng: random.Random) -> None:
    _kill_with_uneven_tails(cluster, rng)
    cluster.leader.start_process()


@register_fault(3, "idempotent")
def inject_kill_behind_a_truncate(cluster: FaultCluster, rng: random.Random) -> None:
    """The sweep after the restart must keep the inserted rows, which the tails have in part."""
    refill = "TRUNCATE basket; INSERT INTO basket (id, region) SELECT g, 'eu' FROM generate_series(1, 50) g"
    _kill_with_uneven_tails(cluster, rng, refill)
    cluster.leader.start_process()


@register_fault(3, "idempotent")
def inject_kill_again_during_the_replay(cluster: FaultCluster, rng: random.Random) -> None:
    def deliver_and_kill(proxy: KafkaProxy, _: ProxiedConnection, request: bytes) -> None:
        proxy.deliver_request(request)
        cluster.leader.kill_process()

    _kill_with_uneven_tails(cluster, rng)
    cluster.leader.start_process()
    cluster.intercept_request(PRODUCE, deliver_and_kill, f"{cluster.name}.public.")
    cluster.leader.start_process()


@register_fault(2, "idempotent")
def inject_transactional_start_after_a_kill(cluster: FaultCluster, rng: random.Random) -> None:
    _kill_with_uneven_tails(cluster, rng)
    cluster.write_config(cluster.leader, delivery="transactional")
    cluster.leader.start_process()
    cluster.leader.wait_until_caught_up()
    assert cluster.leader.terminate_process() == 0, cluster.leader.process.get_log_tail()
    cluster.write_config(cluster.leader)
    cluster.leader.start_process()


@register_fault(1, "idempotent")
def inject_pause_past_the_lease(cluster: FaultCluster, _: random.Random) -> None:
    cluster.leader.process.send_signal(signal.SIGSTOP)
    time.sleep(LEASE_SECONDS + 1)
    cluster.leader.process.send_signal(signal.SIGCONT)


@register_fault(2, "idempotent")
def inject_paused_leader_overwrites_rows(cluster: FaultCluster, rng: random.Random) -> None:
    """The leader's rows reach the broker after its successor's newer ones, so only a repair corrects the topic."""
    table = rng.choice(("account", "entry"))
    start_standby(cluster)
    detected_count = len(cluster.standby.find_log_events("foreign_records_detected", table=table))
    replace_paused_leader(cluster, PRODUCE, f"{cluster.name}.public.{table}")
    cluster.leader.process.wait_until(
        lambda: len(cluster.leader.find_log_events("foreign_records_detected", table=table)) > detected_count,
        "the former leader's records to be detected",
    )
