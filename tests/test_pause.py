"""`pause` and `resume`: a paused table holds nothing back, and its topic is exact again after `resume`."""

import pytest

from harness.consistency import assert_topics_match_tables
from harness.records import replay_topics

SMALL_RECORDS = 'kafka.properties."message.max.bytes" = 100000\n'


@pytest.fixture
def two_tables(db):
    db.execute_sql("""
        CREATE TABLE item (id int PRIMARY KEY, shop int NOT NULL, label text);
        ALTER TABLE item REPLICA IDENTITY FULL;
        INSERT INTO item SELECT g, g % 2, 'item ' || g FROM generate_series(1, 100) g;
        CREATE TABLE other (id serial PRIMARY KEY);
        CREATE PUBLICATION pub FOR TABLE item, other
    """)


def start_pipeline(pipeline, config=""):
    pipeline.write_config(config)
    pipeline.start_process()
    pipeline.wait_until_caught_up()


def get_table_status(pipeline, table="public.item"):
    return next(status for status in pipeline.get_status()["tables"] if status["table"] == table)


def list_operations(pipeline, topic_suffix="public.item"):
    return [
        (event.value["op"], event.key and event.key["id"])
        for event in pipeline.read_events(topic_suffix)
        if event.value
    ]


def assert_other_tables_continue(pipeline, paused_table="public.item"):
    db = pipeline.database
    row_id = db.query_value("INSERT INTO other DEFAULT VALUES RETURNING id")
    commit_lsn = db.query_value("SELECT pg_current_wal_lsn() - 1")
    pipeline.wait_until_caught_up()
    assert ("c", row_id) in list_operations(pipeline, "public.other")
    query = "SELECT confirmed_flush_lsn > %s FROM pg_replication_slots WHERE database = current_database()"
    pipeline.process.wait_until(lambda: db.query_value(query, commit_lsn), "the slot to advance")
    status = get_table_status(pipeline, paused_table)
    assert (status["state"], status["code"]) == ("stale", "table_paused")


def resume_table(pipeline, table="item"):
    pipeline.run_command("resume", table)
    pipeline.wait_until_caught_up()


@pytest.mark.usefixtures("two_tables")
def test_resume_sends_only_the_outcome_of_the_changes(db, pipeline):
    start_pipeline(pipeline, 'tables.item.reload = "manual"')
    assert "not paused" in pipeline.run_command("resume", "item").stdout
    pipeline.assert_command_fails("pause itme", "table_not_found", "public.item", exit_code=2)
    assert "only as their outcome" in pipeline.run_command("pause", "item").stdout
    pipeline.wait_until_caught_up()
    db.run_psql("""
        UPDATE item SET label = 'a' WHERE id = 1; UPDATE item SET label = 'b' WHERE id = 1;
        DELETE FROM item WHERE id = 2; INSERT INTO item VALUES (101, 0, 'new'), (102, 0, 'gone');
        DELETE FROM item WHERE id = 102; VACUUM FULL item;
    """)
    pipeline.kill_process()
    pipeline.start_process()
    assert_other_tables_continue(pipeline)
    assert len(list_operations(pipeline)) == 100
    assert "pgsluice resume public.item" in pipeline.run_command("status", "--check", exit_code=3).stderr
    assert pipeline.get_metrics()["pgsluice_stale_tables"] == 1

    resume_table(pipeline)
    assert sorted(list_operations(pipeline)[100:]) == [("d", 2), ("r", 1), ("r", 101)]
    pipeline.run_command("status", "--check")
    assert_topics_match_tables(pipeline)


@pytest.mark.usefixtures("two_tables")
@pytest.mark.parametrize(
    ("config", "statement", "code", "correction"),
    [
        (
            SMALL_RECORDS,
            "UPDATE item SET label = repeat('x', 200000) WHERE id = 1",
            "record_too_large",
            "UPDATE item SET label = 'small' WHERE id = 1",
        ),
        pytest.param(
            'tables.item.config = { "max.message.bytes" = 20000 }',
            "UPDATE item SET label = (SELECT string_agg(md5(g::text), '') FROM generate_series(1, 3000) g) WHERE id=1",
            "record_too_large",
            "UPDATE item SET label = 'small' WHERE id = 1",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            'topics.max_per_table = 2\ntables.item.topic = "{name}.item.{shop}"',
            "INSERT INTO item VALUES (101, 7, 'third tenant')",
            "too_many_tenants",
            "DELETE FROM item WHERE id = 101",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            'tables.item.where = "id > 0"\ntables.other = {}',
            "ALTER PUBLICATION pub SET TABLE item, other; INSERT INTO item VALUES (-1, 0, 'private')",
            "filter_not_enforced",
            "ALTER PUBLICATION pub SET TABLE item WHERE (id > 0), other",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["oversized_row", "rejected_by_kafka", "tenants", "filter"],
)
def test_pause_unblocks_the_pipeline(db, pipeline, config, statement, code, correction):
    if code == "filter_not_enforced":
        db.execute_sql(correction)
    start_pipeline(pipeline, config)
    db.execute_sql(statement)
    pipeline.wait_until_blocked(code, "`pgsluice pause public.item`")
    pipeline.run_command("pause", "item")
    assert_other_tables_continue(pipeline)
    db.execute_sql(correction)
    resume_table(pipeline)
    pipeline.run_command("verify")


@pytest.mark.usefixtures("two_tables")
def test_a_table_with_a_changed_key_is_resumed_by_a_purge(db, pipeline):
    start_pipeline(pipeline)
    db.execute_sql(
        "ALTER TABLE item DROP CONSTRAINT item_pkey, ADD PRIMARY KEY (shop, id); DELETE FROM item WHERE id = 1"
    )
    pipeline.wait_until_blocked("incompatible_table_change", "`pgsluice pause public.item`")
    pipeline.run_command("pause", "item")
    assert_other_tables_continue(pipeline)
    for command in ("resume item", "resync item"):
        pipeline.assert_command_fails(command, "incompatible_table_change", "stays paused", "--purge")
    assert "resumes" in pipeline.run_command("resync", "item", "--purge").stdout
    pipeline.wait_until_caught_up()
    assert get_table_status(pipeline)["state"] == "streaming"
    assert_topics_match_tables(pipeline)


@pytest.mark.usefixtures("two_tables")
def test_a_new_table_whose_definition_stops_the_process_can_be_paused(db, pipeline):
    start_pipeline(pipeline)
    pipeline.kill_process()
    db.execute_sql("""
        CREATE TABLE late (id int PRIMARY KEY, secret text); INSERT INTO late VALUES (1, 'private');
        ALTER PUBLICATION pub ADD TABLE late
    """)
    config = 'tables.item = {}\ntables.other = {}\ntables.late.never = ["%s"]'
    pipeline.write_config(config % "secert")
    pipeline.assert_command_fails("run", "rule_column_unmatched", "`pgsluice pause public.late`", exit_code=2)
    pipeline.run_command("pause", "late")
    pipeline.start_process()
    db.execute_sql("INSERT INTO late VALUES (2, 'private')")
    assert_other_tables_continue(pipeline, "public.late")
    pipeline.write_config(config % "secret")
    pipeline.wait_until_caught_up()
    assert "public.late" not in replay_topics(pipeline)
    resume_table(pipeline, "late")
    assert replay_topics(pipeline)["public.late"] == [{"id": 1}, {"id": 2}]


@pytest.mark.slow
@pytest.mark.usefixtures("two_tables")
def test_a_resync_of_all_tables_is_deferred_for_a_paused_one(pipeline):
    start_pipeline(pipeline)
    pipeline.run_command("pause", "item")
    pipeline.assert_command_fails("resync item --where true", "table_paused", "pgsluice resume")
    assert "public.item stays paused" in pipeline.run_command("resync", "--all").stdout
    assert_other_tables_continue(pipeline)
    assert "paused" in pipeline.run_command("verify", exit_code=3).stdout
    assert len(list_operations(pipeline)) == 100
    resume_table(pipeline)
    assert len(list_operations(pipeline)) == 200


@pytest.mark.slow
def test_a_pause_that_loses_changes_needs_confirmation(db, pipeline):
    db.execute_sql("""
        CREATE TABLE archived (id int PRIMARY KEY); CREATE TABLE unloaded (id int PRIMARY KEY, label text);
        CREATE TABLE keyless (id int); ALTER TABLE keyless REPLICA IDENTITY FULL;
        INSERT INTO archived VALUES (1); INSERT INTO unloaded VALUES (1); INSERT INTO keyless VALUES (1), (1);
        CREATE PUBLICATION pub FOR TABLE archived, unloaded, keyless
    """)
    start_pipeline(pipeline, "tables.archived.archive = true\ntables.unloaded.load = false")
    db.execute_sql("INSERT INTO unloaded VALUES (2, 'a')")
    pipeline.wait_until_caught_up()
    for table, setting in (("archived", "archive"), ("unloaded", "load = false")):
        pipeline.assert_command_fails(f"pause {table}", "discard_required", setting, "--discard-changes", exit_code=2)
        assert "discarded" in pipeline.run_command("pause", table, "--discard-changes").stdout
    pipeline.run_command("pause", "keyless")
    pipeline.wait_until_caught_up()
    db.execute_sql("""
        TRUNCATE archived; INSERT INTO archived VALUES (2);
        UPDATE unloaded SET label = 'b'; INSERT INTO unloaded VALUES (3); UPDATE keyless SET id = 2
    """)
    pipeline.wait_until_caught_up()
    for table in ("archived", "unloaded", "keyless"):
        resume_table(pipeline, table)
    assert replay_topics(pipeline) == {
        "public.archived": [{"id": 1}, {"id": 2}],
        "public.unloaded": [{"id": 2, "label": "b"}],
        "public.keyless": [{"id": 2}, {"id": 2}],
    }
    db.execute_sql("ALTER PUBLICATION pub SET (publish = 'insert')")
    pipeline.wait_until_caught_up()
    pipeline.assert_command_fails("pause keyless", "discard_required", "publication", exit_code=2)
