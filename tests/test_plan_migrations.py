"""`plan` and `apply` before and after the application's migrations."""

import psycopg
import pytest

from harness.errors import assert_error
from harness.leaks import WITHHELD_MARKER, assert_no_leak
from harness.records import replay_topics

MARKER = WITHHELD_MARKER.decode()
CREATE_ITEM = f"""
    CREATE TABLE item (id int PRIMARY KEY, n int, note text, card text, ssn text);
    INSERT INTO item VALUES (1, 1, 'a', '{MARKER}1234', '{MARKER}')
"""
ITEM_CONFIG = "[tables.item]\nnever = ['ssn']\nmask = { card = 'last:4' }\n"


def list_published_tables(db):
    return db.query_value("SELECT array_agg(tablename::text ORDER BY tablename) FROM pg_publication_tables")


def apply_and_wait(pipeline):
    output = pipeline.run_command("apply", "--yes").stdout
    pipeline.wait_until_caught_up()
    return output


def start_pipeline(pipeline, config):
    pipeline.write_config(config)
    pipeline.run_command("apply", "--yes")
    pipeline.start_process()
    pipeline.wait_until_caught_up()


def test_withhold_in_pgsluice_allows_the_ddl_that_plan_lists_as_restricted(db, pipeline):
    db.execute_sql(CREATE_ITEM)
    start_pipeline(pipeline, ITEM_CONFIG)
    migrations = ["ALTER TABLE item ALTER n TYPE bigint", "ALTER TABLE item DROP note"]
    full_identity = "ALTER TABLE item REPLICA IDENTITY FULL; UPDATE item SET n = 2"
    output = pipeline.run_command("plan").stdout
    for part in [
        "ALTER COLUMN TYPE and DROP COLUMN",
        '"n", "note"',
        "REPLICA IDENTITY FULL",
        'withhold_in = "pgsluice"',
    ]:
        assert part in output
    for statement in [*migrations, full_identity]:
        with pytest.raises(psycopg.Error, match=r"publication|depend"):
            db.execute_sql(statement)

    pipeline.write_config(ITEM_CONFIG + "withhold_in = 'pgsluice'")
    output = apply_and_wait(pipeline)
    assert "withheld ssn (by pgsluice" in output
    assert "ALTER COLUMN TYPE" not in output
    for statement in [*migrations, f"ALTER TABLE item ADD passport text DEFAULT '{MARKER}'", full_identity]:
        db.execute_sql(statement)
        pipeline.wait_until_caught_up()
    pipeline.run_command("plan", "--check")
    assert replay_topics(pipeline)["public.item"] == [{"id": 1, "n": 2, "card": "****1234"}]
    assert_no_leak(pipeline, dict.fromkeys(("status", "tail", "plan"), "public.item"))


def test_apply_follows_a_rename_swap_and_a_cascading_drop(db, pipeline):
    db.execute_sql(CREATE_ITEM)
    start_pipeline(pipeline, ITEM_CONFIG)
    db.execute_sql(f"""
        CREATE TABLE item_new (LIKE item INCLUDING ALL);
        INSERT INTO item_new VALUES (2, 2, 'b', '{MARKER}5678', '{MARKER}');
        ALTER TABLE item RENAME TO item_old; ALTER TABLE item_new RENAME TO item
    """)
    pipeline.assert_command_fails("wait --timeout 60", "table_unpublished", "public.item")
    assert "- public.item_old" in apply_and_wait(pipeline)
    assert list_published_tables(db) == ["item"]
    assert replay_topics(pipeline)["public.item"] == [{"id": 2, "n": 2, "note": "b", "card": "****5678"}]

    db.execute_sql(f"ALTER TABLE item ADD passport text DEFAULT '{MARKER}'; ALTER TABLE item DROP note CASCADE")
    assert list_published_tables(db) is None
    pipeline.run_command("plan", "--check", exit_code=3)
    apply_and_wait(pipeline)
    assert db.query_value("SELECT attnames::text[] FROM pg_publication_tables") == ["id", "n", "card"]
    assert replay_topics(pipeline)["public.item"] == [{"id": 2, "n": 2, "card": "****5678"}]
    assert_no_leak(pipeline, dict.fromkeys(("status", "tail", "plan"), "public.item"))

    # Without a table that has its name, a section follows the one that it last streamed.
    db.execute_sql("ALTER TABLE item RENAME TO product")
    pipeline.run_command("plan", "--check")
    pipeline.write_config(ITEM_CONFIG + "[tables.item_old]\ncolumns = ['id']")
    pipeline.run_command("apply", "--yes")
    assert list_published_tables(db) == ["item_old", "product"]


def test_plan_names_each_rule_that_the_config_has_lost(db, pipeline):
    db.execute_sql(CREATE_ITEM)
    pipeline.write_config(ITEM_CONFIG + "where = 'id > 0'\nwithhold_in = 'pgsluice'")
    assert 'DROP COLUMN of "id", which the row filter uses' in pipeline.run_command("apply", "--yes").stdout
    pipeline.run_command("run", "--until-caught-up")
    column_warnings = ["warning[plan_removes_rule]", "public.item", 'the mask of "card"', 'the withholding of "ssn"']

    (pipeline.work_directory / "pgsluice.toml").unlink()
    output = pipeline.run_command("apply", "--yes").stdout
    assert all(warning in output for warning in column_warnings)
    assert db.query_value("SELECT rowfilter FROM pg_publication_tables") == "(id > 0)"

    # Dropping these rules needs no statement, but still requires confirmation.
    pipeline.write_config("[tables.item]\nwhere = 'id > 0'")
    unconfirmed = pipeline.run_command("apply", exit_code=2)
    assert all(warning in unconfirmed.stdout for warning in column_warnings)
    assert_error(unconfirmed.stderr, "confirmation_required", "--yes")

    pipeline.write_config("[tables.item]")
    db.execute_sql("ALTER PUBLICATION pub DROP TABLE item")
    output = pipeline.run_command("plan").stdout
    assert all(warning in output for warning in [*column_warnings, "`where`"])


def test_a_new_filter_waits_for_the_archive_choice(db, pipeline):
    db.execute_sql("""
        CREATE TABLE log (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE log_1 PARTITION OF log FOR VALUES FROM (0) TO (10); CREATE TABLE log_2 PARTITION OF log DEFAULT;
        INSERT INTO log VALUES (1), (11), (12)
    """)
    pipeline.write_config("[tables.log]")
    pipeline.run_command("apply", "--yes")
    pipeline.run_command("run", "--until-caught-up")
    db.execute_sql("DROP TABLE log_1")

    filtered = "[tables.log]\nwhere = 'id < 12'\n"
    pipeline.write_config(filtered)
    for command in [("plan",), ("apply", "--yes")]:
        stderr = pipeline.run_command(*command, exit_code=1).stderr
        assert_error(stderr, "archive_undecided", "public.log", "archive = false", "archive = true")
    assert db.query_value("SELECT rowfilter FROM pg_publication_tables") is None

    for settings, expected in [
        ("archive = true", "rows that are no longer published stay in the topic"),
        ("archive = false\nreload = 'manual'", "it is stale until `pgsluice resync`"),
        ("archive = false", "rows that are no longer published are deleted"),
    ]:
        pipeline.write_config(filtered + settings)
        assert expected in pipeline.run_command("plan").stdout
    pipeline.run_command("apply", "--yes")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert replay_topics(pipeline)["public.log"] == [{"id": 11}]


def test_plan_estimates_rows_only_after_analyze(db, pipeline):
    db.execute_sql(
        "CREATE TABLE orders (id int PRIMARY KEY, region text); INSERT INTO orders VALUES (1, 'eu'), (2, 'us')"
    )
    pipeline.write_config("[tables.orders]\nwhere = \"region = 'eu'\"\nidentity = 'full'")
    assert "(about" not in pipeline.run_command("plan").stdout
    db.execute_sql("ANALYZE orders")
    assert "(about 1 of 2)" in pipeline.run_command("plan").stdout
