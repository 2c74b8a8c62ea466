"""A keyed table whose updates are not published loads beside the stream, misses no row that moves, and resumes."""

from collections import Counter

import pytest

from harness.records import replay_topics

ROW_COUNT = 3000
THROTTLED_CONFIG = "load = { workers = 1, max_rows_per_second = 1000 }"


def read_loaded_ids(pipeline):
    events = pipeline.read_events("public.item")
    return Counter(event.key["id"] for event in events if event.value and event.value["op"] == "r")


def create_table(db, pipeline):
    db.execute_sql(f"""
        CREATE TABLE item (id int PRIMARY KEY, label text);
        INSERT INTO item SELECT g, 'first' FROM generate_series(1, {ROW_COUNT}) g;
        CREATE PUBLICATION pub FOR TABLE item WITH (publish = 'insert, delete')
    """)
    pipeline.write_config(THROTTLED_CONFIG)


def wait_for_first_rows(pipeline):
    pipeline.start_process()
    pipeline.wait_for_state("loading")
    pipeline.process.wait_until(lambda: read_loaded_ids(pipeline), "the first rows")


def assert_rows_match(db, pipeline):
    [rows] = replay_topics(pipeline).values()
    assert sorted((row["id"], row["label"]) for row in rows) == db.execute_sql("TABLE item ORDER BY id").fetchall()


@pytest.mark.parametrize(
    "columns", ["", pytest.param("(id, label, ctid)", marks=pytest.mark.slow)], ids=["table_grant", "column_grants"]
)
def test_rows_that_change_during_the_load_are_sent_in_their_current_state(db, pipeline, role, columns):
    create_table(db, pipeline)
    # The load must outlast two reads of the topic, also on a busy machine.
    pipeline.write_config(THROTTLED_CONFIG.replace("1000", "400"))
    db.execute_sql(f"GRANT SELECT {columns} ON item TO {role}")
    wait_for_first_rows(pipeline)
    db.execute_sql(f"""
        UPDATE item SET label = E'moved\\t\\\\' WHERE id = {ROW_COUNT};
        UPDATE item SET label = NULL WHERE id = {ROW_COUNT - 1};
        DELETE FROM item WHERE id IN ({ROW_COUNT - 2}, {ROW_COUNT - 3});
        INSERT INTO item VALUES ({ROW_COUNT - 2}, 'second'), (0, 'new')
    """)
    pipeline.process.wait_until(
        lambda: any(event.key["id"] == 0 for event in pipeline.read_events("public.item")), "the insert"
    )
    assert not pipeline.find_log_events("load_finished")
    pipeline.wait_until_caught_up()
    assert set(read_loaded_ids(pipeline).values()) == {1}
    assert_rows_match(db, pipeline)


def test_a_killed_load_resumes_and_finds_the_rows_that_moved_to_pages_it_had_read(db, pipeline):
    create_table(db, pipeline)
    db.execute_sql("DELETE FROM item WHERE id <= 100")
    wait_for_first_rows(pipeline)
    pipeline.kill_process()
    assert pipeline.topics.sum_end_offsets(pipeline.topics.list_partitions()) < ROW_COUNT - 200
    db.execute_sql("VACUUM (INDEX_CLEANUP ON) item")
    moved_rows = f"UPDATE item SET label = repeat('m', 500) WHERE id > {ROW_COUNT - 100} RETURNING ctid"
    assert db.query_value(f"WITH moved AS ({moved_rows}) SELECT count(*) FROM moved WHERE ctid < '(1,0)'")
    pipeline.write_config("")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert set(read_loaded_ids(pipeline).values()) == {1}
    assert_rows_match(db, pipeline)
