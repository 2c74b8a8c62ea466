"""A sweep of more keys than fit in one batch, while the stream overflows the set of streamed keys."""

import signal
from collections import Counter

import pytest

from harness.consistency import assert_topics_match_tables_in_bulk

KEY_COUNT, REINSERTED_COUNT = 240_000, 220_000


@pytest.mark.slow
def test_a_large_sweep_deletes_each_surplus_key_once_and_skips_reinserted_keys(db, pipeline):
    db.execute_sql(f"""
        CREATE TABLE item (id int PRIMARY KEY, n int);
        INSERT INTO item SELECT generate_series(1, {KEY_COUNT}), 0;
        CREATE PUBLICATION pub FOR TABLE item
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.run_psql("UPDATE item SET n = 1 WHERE id % 100 = 0; UPDATE item SET n = 2 WHERE id % 200 = 0")
    pipeline.wait_until_caught_up()
    partitions = pipeline.topics.list_partitions()
    offset_sum = pipeline.topics.sum_end_offsets(partitions)
    db.execute_sql("TRUNCATE item")
    pipeline.process.wait_until(
        lambda: pipeline.topics.sum_end_offsets(partitions) > offset_sum + 100, "a delete", poll_interval=0.005
    )
    # Half of the old keys are reinserted, among enough new ones to overflow the set. SIGSTOP keeps the sweep from
    # finishing first.
    pipeline.process.send_signal(signal.SIGSTOP)
    db.execute_sql(f"INSERT INTO item SELECT 2 * g, 3 FROM generate_series(1, {REINSERTED_COUNT}) g")
    pipeline.process.send_signal(signal.SIGCONT)
    pipeline.wait_until_caught_up()

    assert pipeline.find_log_events("sweep_batch_refused", table="public.item")
    tombstones = Counter(message.key() for message in pipeline.topics.read_messages() if message.value() is None)
    assert set(tombstones.values()) == {1}
    assert KEY_COUNT // 2 <= len(tombstones) <= KEY_COUNT
    assert_topics_match_tables_in_bulk(pipeline)
