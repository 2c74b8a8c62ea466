"""A SIGKILL during a large load or transaction loses and duplicates no record."""

import hashlib
import random
import signal
import subprocess
import time

import pytest

from harness.consistency import assert_topics_match_tables_in_bulk
from harness.database import get_client_path
from harness.process import Process


def count_offsets(pipeline, committed=False):
    return pipeline.topics.sum_end_offsets(pipeline.topics.list_partitions(), committed)


@pytest.mark.parametrize(("scale", "kill_count"), [(1, 3), pytest.param(10, 10, marks=pytest.mark.slow)])
def test_pgbench_tables_match_after_kills_during_a_load_under_writes(db, pipeline, seed, tmp_path, scale, kill_count):
    subprocess.run([get_client_path("pgbench"), "--initialize", f"--scale={scale}", "--quiet", db.url], check=True)
    db.execute_sql("CREATE PUBLICATION pub FOR TABLE pgbench_accounts, pgbench_branches, pgbench_tellers")
    rng = random.Random(seed)
    workload = ["--client=2", "--rate=300", "--time=900", "--no-vacuum", f"--random-seed={seed}"]
    writer = Process([get_client_path("pgbench"), *workload, db.url], tmp_path / "pgbench.log")
    try:
        for _ in range(kill_count):
            previous_count = count_offsets(pipeline)
            pipeline.start_process()
            pipeline.process.wait_until(
                lambda previous_count=previous_count: count_offsets(pipeline) > previous_count + 100, "more records"
            )
            time.sleep(rng.uniform(0, 1))
            pipeline.kill_process()
        pipeline.start_process()
        pipeline.wait_until_caught_up(timeout=600)
        is_sufficient = "SELECT count(*) > 1000 FROM pgbench_history"
        writer.wait_until(lambda: db.query_value(is_sufficient), "1,000 transactions")
        assert writer.is_running(), writer.get_log_tail()
    finally:
        writer.stop_process(signal.SIGTERM)
    writers = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND application_name = 'pgbench'"
    pipeline.process.wait_until(lambda: db.query_value(writers, db.name) == 0, "pgbench's last commit")
    pipeline.wait_until_caught_up()

    assert_topics_match_tables_in_bulk(pipeline)
    # Every pgbench transaction updates one teller, so none of the streamed ones may be lost or repeated.
    updates = [
        event.value["source"]["txId"]
        for event in pipeline.read_events("public.pgbench_tellers")
        if event.value["op"] == "u"
    ]
    history = [xid for (xid,) in db.execute_sql("SELECT xmin::text::bigint FROM pgbench_history")]
    first_xid = sorted(updates)[100]  # Excludes transactions that overlapped the slot's creation.
    assert sorted(xid for xid in updates if xid >= first_xid) == sorted(xid for xid in history if xid >= first_xid)


def test_a_delete_larger_than_memory_survives_a_kill_mid_transaction(db, pipeline, pytestconfig):
    megabytes, row_bytes = pytestconfig.getoption("delete_megabytes"), 16_000
    row_count = (megabytes << 20) // row_bytes
    db.execute_sql("CREATE TABLE big (id int PRIMARY KEY, payload text); ALTER TABLE big REPLICA IDENTITY FULL")
    db.execute_sql(
        "INSERT INTO big SELECT g, repeat(md5(g::text), %s) FROM generate_series(1, %s) g", row_bytes // 32, row_count
    )
    db.execute_sql("CREATE PUBLICATION pub FOR TABLE big")
    pipeline.write_config('kafka.properties = { "transaction.timeout.ms" = "8000" }\ntables.big.load = false')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    idle_peak = pipeline.process.get_peak_memory()
    db.execute_sql("DELETE FROM big")

    # A pause makes the transaction last long enough to be split, however fast the machine.
    pipeline.process.wait_until(
        lambda: count_offsets(pipeline) > 100, "the first deletes", timeout=600, poll_interval=0
    )
    pipeline.process.send_signal(signal.SIGSTOP)
    time.sleep(2)
    pipeline.process.send_signal(signal.SIGCONT)
    pipeline.process.wait_until(
        lambda: count_offsets(pipeline, committed=True) > 100, "the first part to commit", poll_interval=0
    )
    first_peak = pipeline.process.get_peak_memory()
    pipeline.kill_process()
    assert count_offsets(pipeline, committed=True) < 2 * row_count, "the kill came after the transaction's end"
    pipeline.start_process()
    pipeline.wait_until_caught_up(timeout=600)

    peak = max(first_peak, pipeline.process.get_peak_memory())
    print(f"{megabytes} MB deleted: {idle_peak >> 20} MB when idle, {peak >> 20} MB at the peak")
    assert peak - idle_peak < 50 << 20
    ids = []
    for row in (event.value["before"] for event in pipeline.read_events("public.big") if event.value):
        assert row["payload"] == hashlib.md5(str(row["id"]).encode()).hexdigest() * (row_bytes // 32)
        ids.append(row["id"])
    assert sorted(ids) == list(range(1, row_count + 1))
