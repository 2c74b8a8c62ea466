"""A configured root that is published as its partitions has no topic. No check may pass while it is not delivered."""

import pytest

from harness.records import replay_ids

CREATE_ROOT = """
    CREATE TABLE {root} (id int PRIMARY KEY) PARTITION BY RANGE (id);
    CREATE TABLE {partition} PARTITION OF {root} DEFAULT;
    INSERT INTO {root} VALUES ({id})
"""


@pytest.mark.parametrize("arguments", [(), ("--table", "event")], ids=["section", "flag"])
def test_every_check_names_a_root_that_an_unpublished_table_has_replaced(db, pipeline, arguments):
    db.execute_sql(CREATE_ROOT.format(root="event", partition="first", id=1))
    db.execute_sql("CREATE PUBLICATION pub FOR TABLE event")
    if not arguments:
        pipeline.write_config("[tables.event]")
    pipeline.start_process(*arguments)
    pipeline.wait_until_caught_up()

    db.execute_sql(CREATE_ROOT.format(root="event_new", partition="second", id=2))
    db.execute_sql("ALTER TABLE event RENAME TO event_old; ALTER TABLE event_new RENAME TO event")
    pipeline.assert_command_fails("wait --timeout 60", "table_unpublished", "public.event ")
    expected_text = "public.event is not being delivered"
    assert expected_text in pipeline.run_command("status", "--check", exit_code=3).stderr
    assert expected_text in pipeline.run_command("verify", exit_code=3).stdout

    db.execute_sql("ALTER PUBLICATION pub SET TABLE event")
    pipeline.wait_until_caught_up()
    assert replay_ids(pipeline, "public.second") == {2}
    pipeline.run_command("status", "--check")
    pipeline.run_command("verify")
