"""Whether a migration causes a reload, and its effect on record keys."""

from harness.consistency import assert_topics_match_tables
from harness.database import get_client_path
from harness.process import Process

TOAST_TEXT = "(SELECT string_agg(md5(g::text), '') FROM generate_series(1, 300) g)"


def read_values(pipeline, table):
    return [event.value for event in pipeline.read_events(table) if event.value]


def test_ddl_that_changes_no_row_reloads_nothing(db, pipeline):
    db.execute_sql("""
        CREATE TYPE mood AS ENUM ('glad');
        CREATE TABLE item (id int PRIMARY KEY, label varchar(10), mood mood, price numeric(6, 2));
        CREATE TABLE tree (LIKE item INCLUDING ALL) PARTITION BY RANGE (id);
        CREATE TABLE tree_0 PARTITION OF tree FOR VALUES FROM (0) TO (100);
        CREATE TABLE keyless (LIKE item);
        ALTER TABLE keyless REPLICA IDENTITY FULL;
        INSERT INTO item VALUES (0, 'loaded', 'glad', 1);
        INSERT INTO tree TABLE item;
        INSERT INTO keyless TABLE item;
        CREATE PUBLICATION pub FOR TABLE item, tree, keyless WITH (publish_via_partition_root = true)
    """)
    tables = ("item", "tree", "keyless")

    def repeat_for_tables(statement):
        return "".join(f"{statement.format(table)};" for table in tables)

    def create_partition(index):
        return f"""CREATE TABLE tree_{index} PARTITION OF tree FOR VALUES FROM ({index}00) TO ({index + 1}00);
                   INSERT INTO tree (id) VALUES ({index}00);"""

    steps = [
        repeat_for_tables("CREATE INDEX ON {} (label)") + "REINDEX TABLE item;",
        repeat_for_tables("ALTER TABLE {} ADD note text"),
        create_partition(1),
        "VACUUM FULL item, keyless; ANALYZE;",
        "ALTER TYPE mood ADD VALUE 'sad';" + repeat_for_tables("UPDATE {} SET mood = 'sad'"),
        repeat_for_tables("GRANT SELECT, UPDATE (label) ON {} TO PUBLIC")
        + repeat_for_tables("COMMENT ON TABLE {} IS 'remark'"),
        repeat_for_tables(
            "ALTER TABLE {} ALTER label SET DEFAULT 'none', ADD CHECK (id >= 0), ALTER id SET STATISTICS 10"
        ),
        repeat_for_tables("ALTER TABLE {} ALTER label TYPE varchar(20), ALTER price TYPE numeric(9, 2)"),
        "CREATE TABLE other (id int PRIMARY KEY); ALTER PUBLICATION pub ADD TABLE other;",
        "ALTER TABLE item REPLICA IDENTITY FULL;",
    ]
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    for row_id, step in enumerate(steps, 1):
        db.run_psql(step + repeat_for_tables(f"INSERT INTO {{}} (id) VALUES ({row_id})"))
        pipeline.wait_until_caught_up()
        assert not pipeline.find_log_events("reload_scheduled"), step

    pipeline.kill_process()
    db.run_psql(
        repeat_for_tables("UPDATE {} SET note = 'while down'")
        + repeat_for_tables("ALTER TABLE {} ADD more int")
        + create_partition(2)
    )
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)
    for table in tables:
        causes = [value["source"]["cause"] for value in read_values(pipeline, f"public.{table}")]
        assert [cause for cause in causes if cause != "change"] == ["load"], table


def test_an_unchanged_value_is_marked_as_reread_or_missing(db, pipeline):
    db.execute_sql(f"""
        CREATE TABLE doc (id int PRIMARY KEY, n int, body text);
        INSERT INTO doc SELECT id, 0, id || {TOAST_TEXT} FROM generate_series(1, 4) id;
        CREATE PUBLICATION pub FOR TABLE doc
    """)
    body = db.query_value(f"SELECT {TOAST_TEXT}")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.kill_process()
    db.run_psql("""
        UPDATE doc SET n = 1 WHERE id < 4;
        DELETE FROM doc WHERE id = 2;
        UPDATE doc SET body = 'newer' WHERE id = 3;
        ALTER TABLE doc REPLICA IDENTITY FULL;
        UPDATE doc SET n = 1 WHERE id = 4;
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()

    updates = [value for value in read_values(pipeline, "public.doc") if value["op"] == "u"]
    updates.sort(key=lambda value: (value["after"]["id"], value["source"]["position"]))
    assert [
        (update["after"]["id"], update["after"]["body"], update["reread"], update["missing"]) for update in updates
    ] == [
        (1, f"1{body}", ["body"], None),
        (2, None, None, ["body"]),
        (3, "newer", ["body"], None),
        (3, "newer", None, None),
        (4, f"4{body}", None, None),
    ]
    assert_topics_match_tables(pipeline)


def test_a_key_survives_widening_and_any_other_change_blocks_until_a_purge(db, item_table, pipeline):
    def read_keys():
        return {message.key() for message in pipeline.topics.read_messages("public.item")}

    pipeline.start_process()
    pipeline.wait_until_caught_up()
    initial_keys = read_keys()
    db.run_psql(
        "ALTER TABLE item ALTER id TYPE bigint; ALTER TABLE item RENAME id TO code; UPDATE item SET label = code"
    )
    pipeline.wait_until_caught_up()
    assert read_keys() == initial_keys
    assert_topics_match_tables(pipeline)

    for change, key in [
        ("DROP CONSTRAINT item_pkey, ADD PRIMARY KEY (label)", ["label"]),
        ("DROP CONSTRAINT item_pkey, REPLICA IDENTITY FULL", []),
        ("ADD PRIMARY KEY (code, label)", ["code", "label"]),
    ]:
        db.run_psql(f"ALTER TABLE item {change}; DELETE FROM item WHERE code = (SELECT max(code) FROM item)")
        pipeline.wait_until_blocked("incompatible_table_change", "the key of public.item", "resync public.item --purge")

        pipeline.run_command("resync", "public.item", "--purge")
        pipeline.wait_until_caught_up()
        assert_topics_match_tables(pipeline)
        # Only the deletes of the old keys remain, for consumers that were already running.
        rows = [event for event in pipeline.read_events("public.item") if event.value and event.value["op"] != "d"]
        assert [list(event.key or ()) for event in rows] == [key] * db.query_value("SELECT count(*) FROM item")


def test_wait_returns_while_a_table_is_truncated_faster_than_it_is_swept(db, item_table, pipeline, tmp_path):
    db.execute_sql("CREATE TABLE churn (id int PRIMARY KEY); ALTER PUBLICATION pub ADD TABLE churn")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    (tmp_path / "churn.sql").write_text("INSERT INTO churn VALUES (1); TRUNCATE churn;")
    flags = ["--no-vacuum", "--rate=100", "--time=600", f"--file={tmp_path / 'churn.sql'}"]
    churn = Process([get_client_path("pgbench"), *flags, db.url], tmp_path / "pgbench.log")
    try:
        pipeline.wait_for_state("loading")
        db.execute_sql("TRUNCATE item")
        pipeline.wait_until_caught_up(timeout=60)
        assert churn.is_running(), churn.get_log_tail()
        assert sum(event.value is None for event in pipeline.read_events("public.item")) == 100
    finally:
        churn.kill_process()
