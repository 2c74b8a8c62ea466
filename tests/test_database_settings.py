"""Database configurations that cause hangs, empty tables or corrupt text in other CDC tools."""

import signal

from harness.consistency import assert_topics_match_tables
from harness.database import Database
from harness.pipeline import Pipeline
from harness.postgres import Postgres
from harness.process import wait_until


def test_slot_creation_logs_the_blocking_transaction_and_stops_on_sigint(brokers):
    with Postgres() as server, Database(server.url) as db, Pipeline(db, brokers) as pipeline:
        db.execute_sql("CREATE TABLE item (id int PRIMARY KEY); CREATE PUBLICATION pub FOR TABLE item")
        with db.open_connection() as writer, writer.transaction():
            writer.execute("SET application_name = report; INSERT INTO item VALUES (1)")
            pipeline.start_process()
            pipeline.wait_for_log_event(
                "slot_creation_waiting", blocker=f"process {writer.info.backend_pid} (postgres, {db.name}, report)"
            )
            assert pipeline.terminate_process(signal.SIGINT) == 0
            wait_until(lambda: not db.list_slots(), "the unfinished slot to be dropped", timeout=20)
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        assert_topics_match_tables(pipeline)


def test_row_level_security_is_an_error_and_never_an_empty_table(db, item_table, pipeline, role):
    db.execute_sql(f"GRANT SELECT ON item TO {role}; ALTER TABLE item ENABLE ROW LEVEL SECURITY")
    pipeline.assert_command_fails("run", "privilege_missing", "public.item", "BYPASSRLS")
    db.execute_sql("ALTER TABLE item DISABLE ROW LEVEL SECURITY")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("ALTER TABLE item ENABLE ROW LEVEL SECURITY")
    pipeline.run_command("resync", "item")
    pipeline.wait_until_blocked("privilege_missing", "BYPASSRLS")
    assert_topics_match_tables(pipeline)
    db.execute_sql(f"ALTER ROLE {role} BYPASSRLS")
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)


def test_latin1_text_is_converted_to_utf8(postgres_url, brokers):
    with Database(postgres_url, options="TEMPLATE template0 ENCODING LATIN1") as db, Pipeline(db, brokers) as pipeline:
        db.execute_sql("""
            CREATE TABLE item ("clé" text PRIMARY KEY, body text);
            ALTER TABLE item ALTER body SET STORAGE EXTERNAL;
            INSERT INTO item SELECT chr(g), repeat(chr(g), 3000) FROM generate_series(120, 255) g;
            CREATE PUBLICATION pub FOR TABLE item
        """)
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        db.execute_sql(
            """UPDATE item SET "clé" = 'ß' || "clé" WHERE ascii("clé") > 250; INSERT INTO item VALUES ('æø', 'å')"""
        )
        pipeline.wait_until_caught_up()
        assert_topics_match_tables(pipeline)
        last = {event.key["cl_"]: event.value and event.value["after"] for event in pipeline.read_events("public.item")}
        assert last["ßÿ"]["body"] == "ÿ" * 3000


def test_an_invalid_byte_in_sql_ascii_blocks_the_load_and_the_stream(postgres_url, brokers):
    database = Database(postgres_url, options="TEMPLATE template0 ENCODING SQL_ASCII")
    with database as db, Pipeline(db, brokers) as pipeline:
        db.execute_sql("CREATE TABLE item (id int PRIMARY KEY, label text); CREATE PUBLICATION pub FOR TABLE item")
        db.execute_sql(r"INSERT INTO item VALUES (1, E'caf\xe9')")
        pipeline.start_process()
        pipeline.wait_until_blocked("postgres_encoding_invalid", "public.item", "UTF-8")
        db.execute_sql("UPDATE item SET label = 'corrected'")
        pipeline.wait_until_caught_up()

        db.execute_sql(r"INSERT INTO item VALUES (2, E'caf\xe9')")
        pipeline.wait_until_blocked("postgres_encoding_invalid", "UTF-8")
        db.execute_sql("UPDATE item SET label = 'corrected'")
        pipeline.run_command("resync", "--all")
        pipeline.wait_until_caught_up()
        assert [event.value["after"] for event in pipeline.read_events("public.item")][-1] == {
            "id": 2,
            "label": "corrected",
        }
        pipeline.run_command("verify")


def test_an_alter_table_during_a_load_does_not_wait_for_it(db, pipeline):
    db.execute_sql("""
        CREATE TABLE item AS SELECT g AS id FROM generate_series(1, 3000) g;
        ALTER TABLE item ADD PRIMARY KEY (id);
        CREATE TABLE keyless AS TABLE item;
        ALTER TABLE keyless REPLICA IDENTITY FULL;
        CREATE PUBLICATION pub FOR TABLE item, keyless
    """)
    topics = pipeline.topics
    pipeline.write_config("load.max_rows_per_second = 1000")
    pipeline.start_process()
    # A lock held for a table's whole load would exceed this timeout.
    db.execute_sql("SET lock_timeout = '2s'")
    for table in ("item", "keyless"):

        def count_offsets(table=table):
            return topics.sum_end_offsets(
                [partition for partition in topics.list_partitions() if partition.topic.endswith(table)]
            )

        pipeline.process.wait_until(count_offsets, f"the load of {table} to begin")
        db.execute_sql(f"ALTER TABLE {table} ADD note text; INSERT INTO {table} VALUES (0, 'meanwhile')")
        assert table == "keyless" or count_offsets() < 3000, "the load has already finished"
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)
