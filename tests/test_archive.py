"""The effect of `archive`, set or unset, on rows that are removed from a table without a DELETE."""

import pytest

from harness.consistency import assert_topics_match_tables
from harness.records import replay_ids

ARCHIVE_CHOICES = ("archive = false", "archive = true")


def get_table_status(pipeline, table="event"):
    tables = pipeline.get_status()["tables"]
    return next(entry for entry in tables if entry["table"] == f"public.{table}")


def assert_undecided(pipeline):
    status = get_table_status(pipeline)
    assert status["state"] == "stale"
    outputs = [
        status["mend"],
        pipeline.run_command("verify", exit_code=3).stdout,
        pipeline.run_command("status", "--check", exit_code=3).stdout,
        pipeline.assert_command_fails("resync event", "archive_undecided"),
        pipeline.assert_command_fails("resync --all --purge", "archive_undecided"),
    ]
    for output in outputs:
        assert all(choice in output for choice in ARCHIVE_CHOICES), output


def create_partitioned_table(db, key="PRIMARY KEY"):
    db.execute_sql(f"""
        CREATE TABLE event (id int {key}, v int) PARTITION BY RANGE (id);
        CREATE TABLE event_0 PARTITION OF event FOR VALUES FROM (0) TO (10);
        CREATE TABLE event_1 PARTITION OF event FOR VALUES FROM (10) TO (20);
        CREATE TABLE event_2 PARTITION OF event FOR VALUES FROM (20) TO (30);
        INSERT INTO event VALUES (1, 0), (2, 0), (11, 0), (12, 0), (21, 0);
        CREATE PUBLICATION pub FOR TABLE event WITH (publish_via_partition_root = true)
    """)


def drop_slot(db, pipeline):
    pipeline.kill_process()
    is_active = "SELECT active FROM pg_replication_slots WHERE slot_name = %s"
    while db.query_value(is_active, pipeline.name):
        db.execute_sql("SELECT pg_sleep(0.05)")
    db.execute_sql("SELECT pg_drop_replication_slot(%s)", pipeline.name)


@pytest.mark.parametrize(
    ("removal", "archive", "expected_ids"),
    [
        ("DROP TABLE event_0", "false", {12, 13}),
        ("ALTER TABLE event DETACH PARTITION event_0", "true", {1, 2, 12, 13, 21}),
    ],
)
def test_a_removed_partition_keeps_its_rows_until_archive_is_set(db, pipeline, removal, archive, expected_ids):
    create_partitioned_table(db)
    pipeline.write_config("")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.run_psql(f"{removal}; DELETE FROM event WHERE id = 11; INSERT INTO event VALUES (13, 0)")
    pipeline.wait_until_caught_up()
    assert replay_ids(pipeline, "public.event") == {1, 2, 12, 13, 21}
    assert_undecided(pipeline)

    # A repair sends rows and no deletes, also after a restart.
    pipeline.kill_process()
    db.run_psql("TRUNCATE event_2; ALTER TABLE event ADD flag int DEFAULT 7")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert replay_ids(pipeline, "public.event") == {1, 2, 12, 13, 21}
    rows = [event.value["after"] for event in pipeline.read_events("public.event") if event.value]
    assert {row["id"] for row in rows if row and row.get("flag") == 7} == {12, 13}
    assert get_table_status(pipeline)["state"] == "stale"

    pipeline.write_config(f"tables.event.archive = {archive}")
    pipeline.wait_until_caught_up()
    assert replay_ids(pipeline, "public.event") == expected_ids
    pipeline.run_command("verify")
    pipeline.run_command("status", "--check")


def test_a_partition_that_is_dropped_while_the_pipeline_is_down_keeps_its_rows(db, pipeline):
    create_partitioned_table(db)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.kill_process()
    pipeline.run_command("resync", "event", "--purge")
    db.execute_sql("DROP TABLE event_0")
    pipeline.assert_command_fails("resync event", "archive_undecided", "archive = false")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert replay_ids(pipeline, "public.event") == {1, 2, 11, 12, 21}
    assert get_table_status(pipeline)["state"] == "stale"


def test_a_partition_that_no_poll_has_seen_keeps_its_rows(db, pipeline):
    create_partitioned_table(db)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.kill_process()
    db.run_psql("""
        CREATE TABLE event_3 PARTITION OF event FOR VALUES FROM (30) TO (40);
        INSERT INTO event VALUES (31, 0);
        DROP TABLE event_3
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert replay_ids(pipeline, "public.event") == {1, 2, 11, 12, 21, 31}
    assert get_table_status(pipeline)["state"] == "stale"


def test_a_keyless_table_is_not_reloaded_after_a_dropped_partition(db, pipeline):
    create_partitioned_table(db, key="")
    db.run_psql("".join(f"ALTER TABLE event{suffix} REPLICA IDENTITY FULL;" for suffix in ("", "_0", "_1", "_2")))
    pipeline.write_config("")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.run_psql("DROP TABLE event_0; ALTER TABLE event ADD flag int DEFAULT 7; TRUNCATE event")
    pipeline.wait_until_caught_up()
    assert [event.value["op"] for event in pipeline.read_events("public.event")] == ["r"] * 5
    assert get_table_status(pipeline)["state"] == "stale"
    pipeline.write_config("tables.event.archive = false")
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)


@pytest.mark.parametrize(("publish", "config"), [("", ""), (", truncate", "tables.event.archive = true")])
def test_a_missed_delete_is_swept_where_no_row_can_have_been_truncated(db, pipeline, publish, config):
    db.execute_sql(f"""
        CREATE TABLE event (id int PRIMARY KEY);
        INSERT INTO event SELECT generate_series(1, 5);
        CREATE PUBLICATION pub FOR TABLE event WITH (publish = 'insert, update, delete{publish}')
    """)
    pipeline.write_config(config)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    drop_slot(db, pipeline)
    db.execute_sql("DELETE FROM event WHERE id > 2")
    pipeline.run_command("resync", "--all")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert replay_ids(pipeline, "public.event") == {1, 2}


@pytest.mark.parametrize(("archive", "expected_ids"), [("false", {3}), ("true", {1, 2, 3})])
def test_an_unpublished_truncate_makes_the_table_stale_until_archive_is_set(db, pipeline, archive, expected_ids):
    db.execute_sql("""
        CREATE TABLE event (id int PRIMARY KEY);
        INSERT INTO event VALUES (1), (2);
        CREATE PUBLICATION pub FOR TABLE event WITH (publish = 'insert, update, delete')
    """)
    pipeline.write_config("")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.run_psql("TRUNCATE event; INSERT INTO event VALUES (3)")
    pipeline.wait_until_caught_up()
    assert replay_ids(pipeline, "public.event") == {1, 2, 3}
    assert_undecided(pipeline)
    pipeline.write_config(f"tables.event.archive = {archive}")
    pipeline.wait_until_caught_up()
    assert replay_ids(pipeline, "public.event") == expected_ids
    pipeline.run_command("verify")


def test_archived_rows_survive_a_lost_slot_and_the_removal_of_the_setting(db, item_table, pipeline):
    pipeline.write_config("tables.item.archive = true")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    drop_slot(db, pipeline)
    db.execute_sql("TRUNCATE item")
    pipeline.run_command("resync", "--all")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert len(replay_ids(pipeline, "public.item")) == 100
    pipeline.write_config("tables.item.load = true")
    db.execute_sql("ALTER TABLE item ADD flag int DEFAULT 7")
    pipeline.wait_until_caught_up()
    assert len(replay_ids(pipeline, "public.item")) == 100
    assert get_table_status(pipeline, "item")["state"] == "stale"


def test_with_load_false_ddl_adds_only_the_rows_of_an_attached_partition(db, pipeline):
    create_partitioned_table(db)
    db.execute_sql("CREATE TABLE event_3 (LIKE event INCLUDING ALL); INSERT INTO event_3 VALUES (31, 0)")
    pipeline.write_config("tables.event = { load = false, archive = false }")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    for statement in (
        "ALTER TABLE event ATTACH PARTITION event_3 FOR VALUES FROM (30) TO (40)",
        "DROP TABLE event_0",
        "ALTER TABLE event ADD flag int DEFAULT 7",
        "ALTER PUBLICATION pub DROP TABLE event; ALTER PUBLICATION pub ADD TABLE event",
    ):
        db.run_psql(f"{statement}; UPDATE event SET v = v + 1 WHERE id = 11")
        pipeline.wait_until_caught_up()
        assert replay_ids(pipeline, "public.event") == {11, 31}, statement
    assert get_table_status(pipeline)["state"] == "streaming"
    pipeline.run_command("resync", "event")
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)


def test_a_truncate_right_after_a_dropped_partition_keeps_its_rows(db, pipeline):
    create_partitioned_table(db)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("DROP TABLE event_0; TRUNCATE event")
    # `wait` would trigger a catalog poll.
    pipeline.wait_for_log_event("table_stale", table="public.event")
    pipeline.wait_until_caught_up()
    assert replay_ids(pipeline, "public.event") >= {1, 2}


def test_a_purge_accepts_a_new_key_once_archive_is_set(db, pipeline):
    create_partitioned_table(db)
    pipeline.write_config("")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("DROP TABLE event_0")
    pipeline.wait_until_caught_up()
    db.execute_sql("ALTER TABLE event DROP CONSTRAINT event_pkey; ALTER TABLE event ADD PRIMARY KEY (id, v)")
    pipeline.wait_until_blocked("incompatible_table_change", "--purge")
    pipeline.terminate_process()
    pipeline.write_config("tables.event.archive = false")
    pipeline.run_command("resync", "event", "--purge")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.run_command("verify")


def test_archive_keeps_rows_that_were_truncated_before_any_poll(db, pipeline):
    create_partitioned_table(db)
    db.execute_sql(
        "CREATE TABLE log (id int PRIMARY KEY); ALTER PUBLICATION pub SET (publish = 'insert, update, delete')"
    )
    pipeline.write_config("tables.event.archive = true\ntables.log.archive = true")
    pipeline.run_command("run", "--until-caught-up")
    db.run_psql("""
        CREATE TABLE event_3 PARTITION OF event FOR VALUES FROM (30) TO (40);
        ALTER PUBLICATION pub ADD TABLE log;
        INSERT INTO event VALUES (31, 0);
        INSERT INTO log VALUES (1);
        TRUNCATE event_3, log
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert (replay_ids(pipeline, "public.event"), replay_ids(pipeline, "public.log")) == ({1, 2, 11, 12, 21, 31}, {1})


def test_a_partition_with_its_own_topic_keeps_its_rows_when_its_name_is_reused(db, pipeline):
    create_partitioned_table(db)
    db.execute_sql("ALTER PUBLICATION pub SET (publish_via_partition_root = false)")
    pipeline.write_config("")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("""
        DROP TABLE event_0;
        CREATE TABLE event_0 PARTITION OF event FOR VALUES FROM (30) TO (40);
        INSERT INTO event VALUES (31, 0)
    """)
    pipeline.wait_until_caught_up()
    assert replay_ids(pipeline, "public.event_0") == {1, 2, 31}
    assert get_table_status(pipeline, "event_0")["state"] == "stale"
    pipeline.write_config("tables.event.archive = false")
    pipeline.wait_until_caught_up()
    assert replay_ids(pipeline, "public.event_0") == {31}


@pytest.mark.parametrize("setting", ["", 'archive = false\nreload = "manual"'])
def test_a_skipped_delete_is_sent_where_the_sweep_may_not_follow(db, pipeline, setting):
    create_partitioned_table(db)
    pipeline.write_config(f"[tables.event]\n{setting}")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.terminate_process()
    db.run_psql("""
        DELETE FROM event WHERE id = 11;
        ALTER PUBLICATION pub SET TABLE event WHERE (id < 100)
    """)
    pipeline.write_config(f'[tables.event]\nwhere = "id < 100"\n{setting}')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    deletes = [
        event.value for event in pipeline.read_events("public.event") if event.value and event.value["op"] == "d"
    ]
    assert [(delete["before"]["id"], delete["source"]["cause"]) for delete in deletes] == [(11, "change")]
