"""Faults during differential repairs of the partitioned table `ledger`. Each checks that no unchanged row is sent."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from .checker import list_unchanged_records, read_events
from .cluster import FaultCluster
from .injectors import commit_sql, register_fault
from .workload import LEDGER_PARTITION_SIZE

# At the cluster's `max_rows_per_second`, reading them takes a second.
ATTACHED_ROW_COUNT = 2000
COMPACTION_SETTINGS = {
    "min.compaction.lag.ms": "0",
    "min.cleanable.dirty.ratio": "0",
    "segment.ms": "200",
    "delete.retention.ms": "0",
}


@register_fault(3)
def inject_kill_during_a_repair(cluster: FaultCluster, rng: random.Random) -> None:
    """The kills fall into a comparison, its rows or its deletes."""
    with _expect_only_differences(cluster):
        for change_partitions in (_attach_partition, _drop_partition):
            change_partitions(cluster)
            time.sleep(rng.uniform(0.5, 3))
            cluster.leader.kill_process()
            cluster.leader.start_process()
            cluster.leader.wait_until_caught_up()


@register_fault(2)
def inject_partitions_changed_during_a_repair(cluster: FaultCluster, rng: random.Random) -> None:
    with _expect_only_differences(cluster):
        for change_partitions in (_attach_partition, _rewrite_partitions, _drop_partition):
            change_partitions(cluster)
            time.sleep(rng.uniform(0, 1.5))


@register_fault(1)
def inject_compaction_during_repairs(cluster: FaultCluster, _: random.Random) -> None:
    """Compaction would also remove a row's duplicate, so this checks the repairs' own counts."""
    leader = cluster.leader
    _attach_partition(cluster)
    leader.wait_until_caught_up()
    _drop_partition(cluster)
    leader.wait_until_caught_up()
    earlier_count = len(leader.find_log_events("repair_finished", table="ledger"))

    def repair_until_compacted() -> bool:
        _rewrite_partitions(cluster)
        leader.wait_until_caught_up()
        return all(event.key["id"] < LEDGER_PARTITION_SIZE for event in read_events(leader, "ledger"))

    _alter_topic(cluster, COMPACTION_SETTINGS)
    leader.process.wait_until(repair_until_compacted, "compaction to remove the dropped rows", timeout=120)
    _alter_topic(cluster, {"min.compaction.lag.ms": str(7 * 86_400_000), "delete.retention.ms": "86400000"})
    repairs = leader.find_log_events("repair_finished", table="ledger")[earlier_count:]
    assert {(repair["sent_row_count"], repair["deleted_key_count"]) for repair in repairs} == {("0", "0")}, repairs


@contextmanager
def _expect_only_differences(cluster: FaultCluster) -> Iterator[None]:
    cluster.leader.wait_until_caught_up()
    earlier_count = len(list_unchanged_records(read_events(cluster.leader, "ledger")))
    yield
    cluster.leader.wait_until_caught_up()
    unchanged_records = list_unchanged_records(read_events(cluster.leader, "ledger"))[earlier_count:]
    assert not unchanged_records, f"{len(unchanged_records)} records changed nothing, such as {unchanged_records[0]}"


def _attach_partition(cluster: FaultCluster) -> None:
    start, end = LEDGER_PARTITION_SIZE, 2 * LEDGER_PARTITION_SIZE
    commit_sql(
        cluster,
        f"""CREATE TABLE ledger_1 (LIKE ledger INCLUDING ALL);
        INSERT INTO ledger_1 (id) SELECT generate_series({start}, {start + ATTACHED_ROW_COUNT - 1});
        ALTER TABLE ledger ATTACH PARTITION ledger_1 FOR VALUES FROM ({start}) TO ({end})""",
    )


def _drop_partition(cluster: FaultCluster) -> None:
    commit_sql(cluster, "DROP TABLE ledger_1")


def _rewrite_partitions(cluster: FaultCluster) -> None:
    commit_sql(cluster, "VACUUM FULL ledger")


def _alter_topic(cluster: FaultCluster, settings: dict[str, str]) -> None:
    entries = [
        ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET) for name, value in settings.items()
    ]
    resource = ConfigResource("topic", f"{cluster.name}.public.ledger", incremental_configs=entries)
    cluster.admin.incremental_alter_configs([resource])[resource].result()
