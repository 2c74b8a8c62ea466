"""A reread that waits for a table's lock delays no other table, and its row is sent again with its value."""

import signal

import pytest

from harness.consistency import assert_topics_match_tables


def list_item_events(pipeline):
    return [(event.value["op"], event.value["missing"]) for event in pipeline.read_events("public.item")]


def start_and_freeze_pipeline(db, pipeline, config=""):
    """The backlog then has an update of `item` that needs a reread, and an insert into `ping`."""
    db.execute_sql("""
        CREATE TABLE ping (id int PRIMARY KEY);
        CREATE TABLE item (id int PRIMARY KEY, n int, document text);
        ALTER TABLE item ALTER document SET STORAGE EXTERNAL;
        INSERT INTO item SELECT g, 0, repeat('x', 5000) FROM generate_series(1, 2) g;
        CREATE PUBLICATION pub FOR TABLE ping, item
    """)
    pipeline.write_config(config)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.process.send_signal(signal.SIGSTOP)
    db.execute_sql("UPDATE item SET n = 1 WHERE id = 1")
    db.execute_sql("INSERT INTO ping VALUES (1)")


def resume_and_wait_for_ping(pipeline):
    pipeline.process.send_signal(signal.SIGCONT)
    pipeline.process.wait_until(lambda: list(pipeline.read_events("public.ping")), "the other table's insert")


@pytest.mark.parametrize("is_killed", [False, True], ids=["running", "killed"])
def test_an_update_behind_a_lock_is_sent_at_once_and_repaired_afterwards(db, pipeline, is_killed):
    start_and_freeze_pipeline(db, pipeline)
    with db.open_connection() as blocker, blocker.transaction():
        blocker.execute("LOCK item")
        resume_and_wait_for_ping(pipeline)
        pipeline.run_command("wait", "--timeout", "1", exit_code=1)
        if is_killed:
            pipeline.kill_process()
            pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert [event for event in list_item_events(pipeline) if event[0] == "u"] == [("u", ["document"])]
    assert is_killed or len(list_item_events(pipeline)) == 4
    assert_topics_match_tables(pipeline)


def test_an_archived_row_keeps_its_value_when_the_lock_is_that_of_its_removal(db, pipeline):
    start_and_freeze_pipeline(db, pipeline, "tables.item.archive = true")
    with db.open_connection() as blocker, blocker.transaction():
        blocker.execute("TRUNCATE item")
        resume_and_wait_for_ping(pipeline)
    pipeline.wait_until_caught_up()
    *_, update = pipeline.read_events("public.item")
    assert update.value["after"] == {"id": 1, "n": 1, "document": "x" * 5000}
