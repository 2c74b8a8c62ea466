"""Settings and publications under which a topic intentionally differs from its table."""

from harness.consistency import assert_topics_match_tables


def replay_values(pipeline, table):
    """Returns `v` of each live row, keyed by `id`."""
    latest = {event.key["id"]: event.value for event in pipeline.read_events(f"public.{table}")}
    return {key: value["after"]["v"] for key, value in latest.items() if value}


def create_tables(db, *tables):
    for table in tables:
        db.execute_sql(f"CREATE TABLE {table} (id int PRIMARY KEY, v int); INSERT INTO {table} VALUES (1, 0), (2, 0)")


def test_archive_reload_load_and_text_settings_take_effect(db, pipeline):
    create_tables(db, "archived", "manual", "unloaded", "textual")
    db.execute_sql("""
        CREATE TABLE tree (id int PRIMARY KEY, v int) PARTITION BY LIST (id);
        CREATE TABLE tree_1 PARTITION OF tree FOR VALUES IN (1);
        CREATE TABLE tree_rest PARTITION OF tree DEFAULT;
        INSERT INTO tree VALUES (1, 0), (2, 0);
        CREATE PUBLICATION pub FOR ALL TABLES WITH (publish_via_partition_root = true)
    """)
    pipeline.write_config("""
        [tables]
        archived.archive = true
        tree.archive = true
        manual.reload = "manual"
        unloaded.load = false
        textual.text = ["v"]
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.run_psql("""
        DELETE FROM archived WHERE id = 2; TRUNCATE archived; INSERT INTO archived VALUES (3, 0);
        DROP TABLE tree_1;
        ALTER TABLE manual ALTER v TYPE int USING 7; INSERT INTO manual VALUES (3, 0);
        UPDATE unloaded SET v = 1 WHERE id = 2;
        UPDATE textual SET v = 1 WHERE id = 2;
    """)
    pipeline.wait_until_caught_up()
    assert replay_values(pipeline, "archived") == {1: 0, 3: 0}
    assert replay_values(pipeline, "tree") == {1: 0, 2: 0}
    assert replay_values(pipeline, "unloaded") == {2: 1}
    assert replay_values(pipeline, "textual") == {1: "0", 2: "1"}
    assert pipeline.find_log_events("table_stale", table="public.manual")

    pipeline.kill_process()
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert replay_values(pipeline, "manual") == {1: 0, 2: 0, 3: 0}
    pipeline.process.wait_until(lambda: pipeline.get_metrics().get("pgsluice_stale_tables") == 1, "one stale table")
    for table in ("manual", "unloaded"):
        pipeline.run_command("resync", table)
    pipeline.wait_until_caught_up()
    assert replay_values(pipeline, "manual") == {1: 7, 2: 7, 3: 0}
    assert replay_values(pipeline, "unloaded") == {1: 0, 2: 1}
    pipeline.process.wait_until(lambda: pipeline.get_metrics()["pgsluice_stale_tables"] == 0, "no stale table")


def test_an_unpublished_operation_does_not_change_the_topic(db, pipeline):
    operations = ["insert", "update", "delete", "truncate"]
    outcomes = {
        "insert": {1: 1},
        "update": {1: 0, 3: 0},
        "delete": {1: 1, 2: 0, 3: 0},
        "truncate": {1: 1, 3: 0},
    }
    db.execute_sql("CREATE PUBLICATION pub")
    pipeline.write_config("")
    for omitted, outcome in outcomes.items():
        table, published = f"no_{omitted}", ", ".join(other for other in operations if other != omitted)
        create_tables(db, table)
        db.execute_sql(f"ALTER PUBLICATION pub SET TABLE {table}; ALTER PUBLICATION pub SET (publish = '{published}')")
        if omitted == "insert":
            pipeline.start_process()
        pipeline.wait_until_caught_up()
        db.run_psql(f"""
            INSERT INTO {table} VALUES (3, 0); UPDATE {table} SET v = 1 WHERE id = 1; DELETE FROM {table} WHERE id = 2;
            {f"TRUNCATE {table}" if omitted in ("delete", "truncate") else ""}
        """)
        pipeline.wait_until_caught_up()
        assert replay_values(pipeline, table) == outcome, omitted

    pipeline.write_config('tables."*".archive = false')
    db.execute_sql("ALTER PUBLICATION pub SET TABLE no_insert, no_update, no_delete, no_truncate")
    db.execute_sql(f"ALTER PUBLICATION pub SET (publish = '{', '.join(operations)}')")
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)


def test_a_table_without_columns_still_has_rows(db, pipeline):
    db.execute_sql("""
        CREATE TABLE nothing ();
        ALTER TABLE nothing REPLICA IDENTITY FULL;
        INSERT INTO nothing SELECT FROM generate_series(1, 2);
        CREATE PUBLICATION pub FOR TABLE nothing
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("INSERT INTO nothing DEFAULT VALUES; DELETE FROM nothing WHERE ctid = '(0,1)'")
    pipeline.wait_until_caught_up()
    assert [event.value["op"] for event in pipeline.read_events("public.nothing")] == ["r", "r", "c", "d"]

    db.execute_sql("ALTER TABLE nothing ADD v int DEFAULT 1")
    pipeline.wait_until_caught_up()
    assert [event.value["after"] for event in pipeline.read_events("public.nothing")][4:] == [None, {"v": 1}, {"v": 1}]
