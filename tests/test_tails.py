"""After a crash in idempotent mode, the records past the checkpoint are not sent again."""

import threading
from collections import Counter

import pytest

from harness.json_server import serve_json
from harness.process import wait_until
from harness.registry import MockRegistry
from harness.stamps import UNSTREAMED_KIND, parse_stamp

CONFIG = """
    kafka.delivery = "{delivery}"
    topics.partitions = 3
    outbox.prefixes = ["event"]
    transactions.enabled = true
"""
SCHEMA = """
    CREATE TABLE item (id int PRIMARY KEY, label text);
    CREATE TABLE entry (number int);
    ALTER TABLE entry REPLICA IDENTITY FULL;
    INSERT INTO item SELECT g, 'loaded' FROM generate_series(1, 20) g;
    CREATE PUBLICATION pub FOR TABLE item, entry
"""
ROW_COUNT = 2000
# One WAL record of a COPY has many rows. The message needs a schema, for which the pipeline waits.
TRANSACTION = f"""
    BEGIN;
    TRUNCATE item;
    COPY item (id) FROM STDIN;
{"\n".join(map(str, range(11, 11 + ROW_COUNT)))}
\\.
    DELETE FROM item WHERE id % 100 = 0;
    INSERT INTO entry SELECT 7 FROM generate_series(1, {ROW_COUNT});
    SELECT FROM pg_logical_emit_message(true, 'event', 'sent');
    UPDATE item SET id = -id WHERE id % 100 = 1;
    INSERT INTO entry VALUES (7);
    COMMIT;
"""


@pytest.fixture
def outbox_gate(pipeline):
    """Until this event is set, the pipeline's registry does not respond for the outbox topic's subject."""
    registry, gate = MockRegistry(), threading.Event()

    def handle_request(method, path, body):
        if any(segment.endswith(".outbox-value") for segment in path):
            gate.wait()
        return registry.handle_request(method, path, body)

    with serve_json(handle_request) as url:
        pipeline.flags["--registry"] = url
        yield gate
        gate.set()


def count_streamed_ops(pipeline, table):
    events = (event.value for event in pipeline.read_events(f"public.{table}") if event.value)
    return Counter(event["op"] for event in events if event["source"]["cause"] == "change")


@pytest.mark.parametrize("next_delivery", ["idempotent", pytest.param("transactional", marks=pytest.mark.slow)])
def test_kill_inside_a_transaction_causes_no_duplicate(db, pipeline, outbox_gate, next_delivery):
    db.execute_sql(SCHEMA)
    pipeline.topics.isolation_level = "read_uncommitted"
    pipeline.write_config(CONFIG.format(delivery="idempotent"))
    pipeline.start_process()
    db.execute_sql("INSERT INTO entry VALUES (1)")
    pipeline.wait_until_caught_up()
    earlier_counts = count_streamed_ops(pipeline, "entry")
    db.run_psql(TRANSACTION)
    partitions = [partition for partition in pipeline.topics.list_partitions() if ".public." in partition.topic]
    wait_until(lambda: pipeline.topics.sum_end_offsets(partitions) > ROW_COUNT, "the transaction's first records")
    pipeline.kill_process()

    outbox_gate.set()
    pipeline.write_config(CONFIG.format(delivery=next_delivery))
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert int(pipeline.wait_for_log_event("tails_replayed")["skipped_record_count"]) > ROW_COUNT // 2
    assert not pipeline.find_log_events("tail_undecided")
    assert count_streamed_ops(pipeline, "item") == {"c": ROW_COUNT + 20, "d": 40}
    assert count_streamed_ops(pipeline, "entry") - earlier_counts == {"c": ROW_COUNT + 1}
    assert len(list(pipeline.read_events("outbox"))) == 1
    boundaries = Counter((event.value["status"], event.value["id"]) for event in pipeline.read_events("transaction"))
    assert set(boundaries.values()) == {1}
    pipeline.run_command("verify")

    last_positions, ordinals = {}, Counter()
    for message in pipeline.topics.read_messages():
        stamp, partition = parse_stamp(message), (message.topic(), message.partition())
        assert stamp or next_delivery == "transactional"
        if stamp:
            assert stamp.position >= last_positions.get(partition, 0) + bool(message.value())
            last_positions[partition] = stamp.position
            ordinals[message.topic(), stamp.get_ordinal()] += stamp.kind != UNSTREAMED_KIND
    assert max(ordinals.values()) == 1
    assert any(parse_stamp(message) for message in pipeline.topics.read_messages() if message.value() is None)

    assert pipeline.terminate_process() == 0
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert len(pipeline.find_log_events("tails_read")) == 1, "a clean stop leaves no tail to read"
