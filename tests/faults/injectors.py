"""The faults. Each function injects one, checks that it took effect, and removes its cause."""

import json
import random
import shutil
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psycopg
from confluent_kafka import Producer
from confluent_kafka.admin import (
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
)

from harness.process import wait_until
from harness.proxy import END_TXN, PRODUCE, KafkaProxy, ProxiedConnection

from .cluster import CONFIG, MAX_RECORD_BYTES, SENDER_TIMEOUT_SECONDS, TRANSACTION_TIMEOUT_SECONDS, FaultCluster

Injector = Callable[[FaultCluster, random.Random], None]


@dataclass(frozen=True)
class Fault:
    name: str
    inject: Injector
    weight: int
    delivery: str | None
    """The only delivery mode in which it applies."""


FAULTS: dict[str, Fault] = {}


def list_faults(delivery: str) -> list[Fault]:
    return [fault for fault in FAULTS.values() if fault.delivery in (None, delivery)]


def register_fault(weight: int, delivery: str | None = None) -> Callable[[Injector], Injector]:
    """Adds the function to `FAULTS`. `weight` is its relative frequency, which is low for a slow fault."""

    def add_injector(inject: Injector) -> Injector:
        name = inject.__name__.removeprefix("inject_").replace("_", "-")
        FAULTS[name] = Fault(name, inject, weight, delivery)
        return inject

    return add_injector


# The pgsluice process


@register_fault(8)
def inject_kill(cluster: FaultCluster, rng: random.Random) -> None:
    time.sleep(rng.uniform(0, 0.2))
    cluster.leader.kill_process()
    cluster.leader.start_process()


@register_fault(8)
def inject_kill_before_commit(cluster: FaultCluster, _: random.Random) -> None:
    cluster.intercept_commit(lambda *_: cluster.leader.kill_process())
    cluster.leader.start_process()


@register_fault(8)
def inject_kill_after_commit(cluster: FaultCluster, _: random.Random) -> None:
    def commit_and_kill(proxy: KafkaProxy, _: ProxiedConnection, request: bytes) -> None:
        proxy.deliver_request(request)
        cluster.leader.kill_process()

    cluster.intercept_commit(commit_and_kill)
    cluster.leader.start_process()


@register_fault(6)
def inject_kill_before_feedback(cluster: FaultCluster, _: random.Random) -> None:
    connection = cluster.find_replication_connection()
    connection.drops_requests = True
    cluster.measure_latency()
    cluster.leader.kill_process()
    connection.close_sockets()
    cluster.leader.start_process()


@register_fault(6)
def inject_terminate(cluster: FaultCluster, _: random.Random) -> None:
    assert cluster.leader.terminate_process() == 0, cluster.leader.process.get_log_tail()
    cluster.leader.start_process()


@register_fault(1, "transactional")
def inject_pause_past_the_transaction_timeout(cluster: FaultCluster, _: random.Random) -> None:
    def pause_leader(_: KafkaProxy, __: ProxiedConnection, request: bytes) -> bytes:
        cluster.leader.process.send_signal(signal.SIGSTOP)
        return request

    cluster.intercept_request(PRODUCE, pause_leader)
    time.sleep(TRANSACTION_TIMEOUT_SECONDS + 1)
    cluster.leader.process.send_signal(signal.SIGCONT)


@register_fault(6)
def inject_leader_killed_with_a_standby(cluster: FaultCluster, rng: random.Random) -> None:
    start_standby(cluster)
    cluster.leader.terminate_process(rng.choice((signal.SIGKILL, signal.SIGTERM)))
    cluster.leader, cluster.standby = cluster.standby, cluster.leader


@register_fault(2)
def inject_leader_paused_with_a_standby(cluster: FaultCluster, _: random.Random) -> None:
    """The leader resumes after the takeover, and only then does its last commit reach the broker."""
    start_standby(cluster)
    replace_paused_leader(cluster, *cluster.get_commit_request())


def replace_paused_leader(cluster: FaultCluster, api_key: int, topic_prefix: str) -> None:
    """Pauses the leader at a request, which is delayed until the standby has caught up."""

    def pause_leader(_: KafkaProxy, __: ProxiedConnection, request: bytes) -> bytes:
        cluster.leader.process.send_signal(signal.SIGSTOP)
        cluster.leader, cluster.standby = cluster.standby, cluster.leader
        cluster.measure_latency()
        if cluster.delivery == "idempotent":
            # Only behind a record of the successor can the checker tell a late record from a duplicate.
            cluster.leader.wait_until_caught_up()
        return request

    cluster.intercept_request(api_key, pause_leader, topic_prefix)
    cluster.standby.process.send_signal(signal.SIGCONT)
    cluster.standby.wait_for_state("retrying", "standby")
    cluster.standby.kill_process()


def start_standby(cluster: FaultCluster) -> None:
    cluster.standby.start_process()
    cluster.standby.wait_for_state("standby", "loading", "streaming")
    if cluster.standby.get_condition()["state"] != "standby":  # The leader was reconnecting.
        cluster.leader, cluster.standby = cluster.standby, cluster.leader


# Kafka


@register_fault(1)
def inject_partition_leader_killed(cluster: FaultCluster, rng: random.Random) -> None:
    with cluster.kill_partition_leader(f"{cluster.name}.{rng.choice(('state', 'public.account'))}"):
        cluster.measure_latency()


@register_fault(1, "transactional")
def inject_coordinator_killed(cluster: FaultCluster, _: random.Random) -> None:
    with cluster.kill_partition_leader("__transaction_state"):
        cluster.measure_latency()


@register_fault(1)
def inject_too_few_replicas_in_sync(cluster: FaultCluster, _: random.Random) -> None:
    """Sets `min.insync.replicas` to 3 on one topic, because killing two brokers would lose the controller quorum."""
    topic = f"{cluster.name}.public.account"

    def set_min_replicas(replica_count: int) -> None:
        entry = ConfigEntry("min.insync.replicas", str(replica_count), incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource("topic", topic, incremental_configs=[entry])
        cluster.admin.incremental_alter_configs([resource])[resource].result()

    cluster.wait_for_all_replicas()
    set_min_replicas(3)
    with cluster.kill_partition_leader(topic):
        wait_until(
            lambda: all(len(partition.isrs) < 3 for partition in cluster.describe_partitions(topic)),
            "the replica to leave the ISR",
        )
        time.sleep(1)
        cluster.leader.wait_for_state("retrying")
        set_min_replicas(2)


@register_fault(2)
def inject_kafka_outage_past_the_sender_timeout(cluster: FaultCluster, _: random.Random) -> None:
    for proxy in cluster.kafka_proxies:
        proxy.refuses_connections = True
        proxy.reset_connections()
    time.sleep(SENDER_TIMEOUT_SECONDS + 0.5)
    cluster.leader.wait_for_state("retrying")
    for proxy in cluster.kafka_proxies:
        proxy.refuses_connections = False


@register_fault(6)
def inject_kafka_connections_reset(cluster: FaultCluster, _: random.Random) -> None:
    def deliver_and_reset(proxy: KafkaProxy, _: ProxiedConnection, request: bytes) -> None:
        proxy.deliver_request(request)
        for kafka_proxy in cluster.kafka_proxies:
            kafka_proxy.reset_connections()

    cluster.intercept_request(PRODUCE, deliver_and_reset)


@register_fault(8)
def inject_commit_reply_lost(cluster: FaultCluster, _: random.Random) -> None:
    def drop_response(proxy: KafkaProxy, connection: ProxiedConnection, request: bytes) -> None:
        proxy.deliver_request(request)
        connection.close_sockets()

    cluster.intercept_commit(drop_response)


@register_fault(8, "transactional")
def inject_commit_delayed_into_the_next_transaction(cluster: FaultCluster, _: random.Random) -> None:
    """KAFKA-17754. If the delayed commit took effect, the kill would leave records without their checkpoint."""
    delayed_commits: list[tuple[KafkaProxy, bytes]] = []

    def delay_commit(proxy: KafkaProxy, connection: ProxiedConnection, request: bytes) -> None:
        delayed_commits.append((proxy, request))
        connection.close_sockets()

    def deliver_delayed_commit(proxy: KafkaProxy, _: ProxiedConnection, request: bytes) -> None:
        for frame_proxy, frame in [(proxy, request), *delayed_commits]:
            frame_proxy.deliver_request(frame)
        cluster.leader.kill_process()

    cluster.intercept_request(END_TXN, delay_commit)
    cluster.intercept_request(PRODUCE, deliver_delayed_commit)
    cluster.leader.start_process()


@register_fault(3)
def inject_foreign_transaction_on_the_state_topic(cluster: FaultCluster, _: random.Random) -> None:
    producer = Producer({"bootstrap.servers": cluster.kafka.address, "transactional.id": "foreign", "log_level": 0})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.list_topics(f"{cluster.name}.state", timeout=60)
    producer.produce(f"{cluster.name}.state", b"never committed", b"checkpoint")
    producer.flush(60)
    cluster.measure_latency()  # Writes a checkpoint after the open transaction's record.
    cluster.leader.kill_process()
    cluster.leader.start_process()
    time.sleep(1)
    producer.abort_transaction(60)


@register_fault(1)
def inject_state_topic_deleted(cluster: FaultCluster, _: random.Random) -> None:
    topic = f"{cluster.name}.state"
    with _expect_gap(cluster, "slot_unrecorded", "--adopt-slot", cluster.name):
        cluster.admin.delete_topics([topic])[topic].result()


@register_fault(1)
def inject_partitions_added(cluster: FaultCluster, _: random.Random) -> None:
    topic = f"{cluster.name}.public.visit"
    cluster.admin.create_partitions([NewPartitions(topic, len(cluster.describe_partitions(topic)) + 1)])[topic].result()
    cluster.leader.kill_process()
    cluster.leader.start_process()


# PostgreSQL


@register_fault(5)
def inject_postgres_crash(cluster: FaultCluster, _: random.Random) -> None:
    cluster.postgres.kill_server()
    cluster.start_postgres()


@register_fault(3)
def inject_postgres_restart(cluster: FaultCluster, _: random.Random) -> None:
    cluster.postgres.stop_server()
    cluster.start_postgres()


@register_fault(8)
def inject_walsender_killed(cluster: FaultCluster, _: random.Random) -> None:
    query = "SELECT bool_or(pg_terminate_backend(active_pid)) FROM pg_replication_slots"
    wait_until(lambda: cluster.db.query_value(query), "a walsender")


@register_fault(6)
def inject_postgres_connections_reset(cluster: FaultCluster, _: random.Random) -> None:
    cluster.postgres_proxy.reset_connections()


@register_fault(2)
def inject_stream_packets_dropped(cluster: FaultCluster, _: random.Random) -> None:
    cluster.find_replication_connection().drop_traffic()


@register_fault(2)
def inject_postgres_packets_dropped(cluster: FaultCluster, _: random.Random) -> None:
    cluster.postgres_proxy.drop_traffic()


@register_fault(1)
def inject_slot_dropped(cluster: FaultCluster, _: random.Random) -> None:
    with _expect_gap(cluster, "slot_missing"), cluster.stop_leader():
        cluster.db.execute_sql("SELECT pg_drop_replication_slot(%s)", cluster.name)


@register_fault(1)
def inject_slot_advanced(cluster: FaultCluster, _: random.Random) -> None:
    with _expect_gap(cluster, "slot_ahead"), cluster.stop_leader():
        cluster.db.execute_sql("INSERT INTO entry DEFAULT VALUES")
        cluster.db.execute_sql("SELECT pg_replication_slot_advance(%s, pg_current_wal_lsn())", cluster.name)


@register_fault(1)
def inject_slot_invalidated(cluster: FaultCluster, _: random.Random) -> None:
    limit = "ALTER SYSTEM SET max_slot_wal_keep_size = '{}'; SELECT pg_reload_conf();"
    with _expect_gap(cluster, "slot_invalidated"), cluster.stop_leader():
        filler = "INSERT INTO unpublished VALUES (''); SELECT FROM pg_switch_wal();" * 3
        cluster.db.run_psql(f"\\o /dev/null\n{limit.format('16MB')} {filler} CHECKPOINT; {limit.format('20GB')}")


@register_fault(2)
def inject_promotion(cluster: FaultCluster, _: random.Random) -> None:
    """Restarts the server as a standby that has the slot, and promotes it to a new timeline."""
    cluster.postgres.stop_server()
    (cluster.postgres.data_directory / "standby.signal").touch()
    cluster.start_postgres()
    assert cluster.db.query_value("SELECT pg_promote()")


@register_fault(1)
def inject_backup_restored(cluster: FaultCluster, _: random.Random) -> None:
    """The restore loses only writes to `ping`, so the journal stays complete."""
    data, backup = cluster.postgres.data_directory, cluster.postgres.work_directory / "backup"
    with _expect_gap(cluster, "source_restored"), cluster.workload.pause_writes():
        cluster.postgres.stop_server()
        shutil.copytree(data, backup)
        for path in (backup, *backup.rglob("*")):
            shutil.chown(path, data.stat().st_uid, data.stat().st_gid)
        cluster.start_postgres()
        cluster.db.execute_sql("INSERT INTO ping VALUES (2, 'lost'); SELECT pg_switch_wal()")
        cluster.measure_latency()
        cluster.postgres.kill_server()
        shutil.rmtree(data)
        backup.rename(data)
        cluster.start_postgres()


@register_fault(1)
def inject_only_unpublished_writes(cluster: FaultCluster, _: random.Random) -> None:
    with cluster.workload.pause_writes():
        cluster.db.execute_sql("INSERT INTO unpublished SELECT md5(g::text) FROM generate_series(1, 1000) g")
        end_lsn = cluster.db.query_value("SELECT pg_current_wal_lsn()")
        query = "SELECT confirmed_flush_lsn >= %s FROM pg_replication_slots"
        cluster.leader.process.wait_until(lambda: cluster.db.query_value(query, end_lsn), "the slot to advance")
        cluster.leader.kill_process()
    cluster.leader.start_process()


@contextmanager
def _expect_gap(cluster: FaultCluster, code: str, *resync_arguments: str) -> Iterator[None]:
    """Asserts that the `with` block blocks the pipeline with the error `code`, and recovers with `resync --all`."""
    cluster.open_gap()
    yield
    cluster.leader.wait_for_state("blocked", code=code)
    cluster.leader.run_command("resync", "--all", *resync_arguments)
    cluster.leader.wait_for_state("loading", "streaming")
    cluster.close_gap()


# Data. The workload already moves rows across the filter, changes keys and leaves TOAST values unchanged.


@register_fault(2)
def inject_kill_inside_a_large_transaction(cluster: FaultCluster, rng: random.Random) -> None:
    insert = "INSERT INTO basket (id, region) SELECT g, 'eu' FROM generate_series(1001, 2000) g"
    commit_sql(cluster, f"{insert}; DELETE FROM basket WHERE id > 1000")
    time.sleep(rng.uniform(0, 0.05))
    cluster.leader.kill_process()
    cluster.leader.start_process()


@register_fault(4)
def inject_kill_during_a_keyless_load(cluster: FaultCluster, rng: random.Random) -> None:
    _start_keyless_load(cluster)
    time.sleep(rng.uniform(0, 0.5))
    cluster.leader.kill_process()
    cluster.leader.start_process()


@register_fault(1)
def inject_deferred_changes_exceed_memory(cluster: FaultCluster, rng: random.Random) -> None:
    """The lock keeps the load from ending before its changes have moved to a temporary slot."""
    slot_count = len(cluster.leader.find_log_events("replay_slot_created"))
    _start_keyless_load(cluster)
    with cluster.workload.pause_writes(), cluster.db.open_connection() as writer:
        writer.execute("""
            BEGIN; LOCK tally; UPDATE tally SET stamp = DEFAULT WHERE id = 1;
            INSERT INTO tally (id, filler) SELECT 0, repeat('x', 500000) FROM generate_series(1, 20);
            DELETE FROM tally WHERE id = 0; COMMIT; BEGIN; LOCK tally
        """)
        cluster.leader.process.wait_until(
            lambda: (
                len(cluster.leader.find_log_events("replay_slot_created")) > slot_count
                or not _is_tally_loading(cluster)
            ),
            "a temporary slot",
        )
        writer.execute("COMMIT")
    if rng.random() < 0.5:
        time.sleep(rng.uniform(0, 1.5))
        cluster.leader.kill_process()
        cluster.leader.start_process()


def _start_keyless_load(cluster: FaultCluster) -> None:
    """Returns once the load of `tally` has sent rows, or has already finished."""
    cluster.leader.wait_until_caught_up()
    finished_count = len(cluster.leader.find_log_events("load_finished", table="tally"))
    cluster.leader.run_command("resync", "tally")
    cluster.leader.process.wait_until(
        lambda: (
            _is_tally_loading(cluster)
            or len(cluster.leader.find_log_events("load_finished", table="tally")) > finished_count
        ),
        "the load of tally",
        poll_interval=0.02,
    )


def _is_tally_loading(cluster: FaultCluster) -> bool:
    tables = json.loads(cluster.leader.fetch_page("/status")[1])["tables"]
    return any(table["table"] == "public.tally" and table.get("rows") for table in tables)


@register_fault(1)
def inject_oversized_row(cluster: FaultCluster, _: random.Random) -> None:
    commit_sql(
        cluster,
        f"INSERT INTO basket VALUES (0, 1, 'eu', repeat('x', {MAX_RECORD_BYTES})); DELETE FROM basket WHERE id = 0",
    )
    cluster.leader.wait_for_state("blocked", code="record_too_large", cause="basket")
    cluster.write_config(cluster.leader, CONFIG.replace(f'"{MAX_RECORD_BYTES}"', f'"{2 * MAX_RECORD_BYTES}"'))
    cluster.measure_latency()
    cluster.write_config(cluster.leader)


@register_fault(4)
def inject_truncate(cluster: FaultCluster, _: random.Random) -> None:
    commit_sql(cluster, "TRUNCATE basket")


@register_fault(3)
def inject_column_added_or_dropped(cluster: FaultCluster, _: random.Random) -> None:
    has_column = cluster.db.query_value("SELECT count(*) FROM information_schema.columns WHERE column_name = 'extra'")
    commit_sql(cluster, f"ALTER TABLE visit {'DROP extra' if has_column else 'ADD extra int DEFAULT 7'}")


@register_fault(3)
def inject_table_republished(cluster: FaultCluster, _: random.Random) -> None:
    commit_sql(cluster, "LOCK basket; ALTER PUBLICATION pub DROP TABLE basket; ALTER PUBLICATION pub ADD TABLE basket")


def commit_sql(cluster: FaultCluster, sql: str) -> None:
    """Runs `sql`, and retries it after a deadlock with the workload."""
    while True:
        with suppress(psycopg.errors.DeadlockDetected):
            cluster.db.execute_sql(sql)
            return


# The registry


@register_fault(2)
def inject_registry_down(cluster: FaultCluster, _: random.Random) -> None:
    cluster.registry.is_down = True
    _require_new_schema(cluster)
    cluster.leader.wait_for_state("retrying", code="registry_unavailable")
    cluster.registry.is_down = False


@register_fault(2)
def inject_registry_slow(cluster: FaultCluster, _: random.Random) -> None:
    schema_count, cluster.registry.delay_seconds = len(cluster.registry.schemas), 1
    _require_new_schema(cluster)
    cluster.leader.process.wait_until(lambda: len(cluster.registry.schemas) > schema_count, "the new schema")
    cluster.registry.delay_seconds = 0


@register_fault(1)
def inject_registry_refuses_a_schema(cluster: FaultCluster, _: random.Random) -> None:
    cluster.registry.rejects_schemas = True
    _require_new_schema(cluster)
    cluster.leader.wait_for_state("blocked", code="registry_schema_rejected", cause="ping-value")
    cluster.registry.rejects_schemas = False


def _require_new_schema(cluster: FaultCluster) -> None:
    cluster.db.execute_sql(f"ALTER TABLE ping ADD c{uuid.uuid4().hex[:8]} int; UPDATE ping SET token = ''")
