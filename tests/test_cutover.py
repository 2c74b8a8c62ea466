"""`cutover` moves a pipeline to an upgraded copy without a load, or refuses and changes nothing."""

import signal
import subprocess

from harness.consistency import assert_topics_match_tables
from harness.database import Database
from harness.errors import assert_error
from harness.pipeline import Pipeline
from harness.postgres import Postgres
from harness.process import wait_until

SCHEMA = """
    CREATE TYPE mood AS ENUM ('calm', 'cross');
    CREATE TABLE item (id int PRIMARY KEY, label text, mood mood, fee numeric(6, 2), seen timestamptz, weight float8);
    CREATE TABLE patient ({dropped} id int PRIMARY KEY, {secret} text, ward text);
    CREATE TABLE keyless (line text);
    ALTER TABLE keyless REPLICA IDENTITY FULL;
    CREATE TABLE visit (id int PRIMARY KEY) PARTITION BY RANGE (id);
    CREATE TABLE early PARTITION OF visit FOR VALUES FROM (0) TO (1000);
    CREATE PUBLICATION pub FOR TABLE item, keyless, visit, patient WITH (publish_via_partition_root);
"""
WRITES = """
    INSERT INTO item SELECT g, 'é' || g, 'calm', g / 7.0, now(), g / 7.0 FROM generate_series({0}, {0} + 9) g;
    INSERT INTO patient VALUES ({0}, 'the secret', 'east');
    INSERT INTO keyless VALUES ('twice'), ('twice');
    INSERT INTO visit VALUES ({0});
    UPDATE item SET mood = 'cross' WHERE id < 5
"""
TABLES = ("item", "patient", "keyless", "visit")


def test_cutover_from_13_to_18_loads_nothing_and_refuses_a_differing_copy(brokers):
    with (
        Postgres(13) as old_server,
        Postgres(18) as new_server,
        Database(old_server.url) as old,
        Database(new_server.url, old.name) as new,
        Pipeline(old, brokers) as pipeline,
    ):

        def run_cutover(exit_code):
            return pipeline.run_command("cutover", "--to", new.url, exit_code=exit_code).stderr

        def read_all_events():
            return {table: list(pipeline.read_events(f"public.{table}")) for table in TABLES}

        # The copy has other OIDs and column numbers, and never had the column name that the config withholds.
        old.run_psql(
            SCHEMA.format(dropped="gone int,", secret="ssn") + "ALTER TABLE patient DROP gone;" + WRITES.format(1)
        )
        new.run_psql("CREATE TABLE first (); " + SCHEMA.format(dropped="", secret="tax_id"))
        pipeline.write_config('[tables."public.patient"]\nnever = ["ssn"]\n[tables."public.*"]')
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        old.run_psql("ALTER TABLE patient RENAME ssn TO tax_id; CREATE PUBLICATION upgrade FOR ALL TABLES")
        assert_error(run_cutover(1), "cutover_copy_differs", "public.item has 0 rows, not 10")
        new.execute_sql(f"CREATE SUBSCRIPTION upgrade CONNECTION '{old.url}' PUBLICATION upgrade")
        old.execute_sql(WRITES.format(100))
        count_query = "SELECT " + " + ".join(f"(SELECT count(*) FROM {table})" for table in TABLES)
        wait_until(lambda: new.query_value(count_query) == old.query_value(count_query), "the copy to catch up")

        new.run_psql("ALTER TABLE item ADD extra int; ALTER PUBLICATION pub DROP TABLE keyless")
        stderr = run_cutover(1)
        assert_error(stderr, "cutover_copy_differs", "public.item publishes other columns")
        assert_error(stderr, "cutover_copy_differs", "public.keyless is not published")
        new.run_psql(
            "ALTER TABLE item DROP extra; ALTER PUBLICATION pub ADD TABLE keyless; UPDATE patient SET ward = 'west'"
        )
        assert_error(run_cutover(1), "cutover_copy_differs", "public.patient has other values")
        new.execute_sql("UPDATE patient SET ward = 'east'")
        with old.open_connection() as writer, writer.transaction(force_rollback=True):
            writer.execute("DELETE FROM item")
            assert_error(run_cutover(1), "cutover_source_not_drained", "being written")

        def start_blocked_cutover(blocker):
            """An open transaction on the copy blocks the cutover in slot creation."""
            blocker.execute("BEGIN; SELECT pg_current_xact_id()")
            process = pipeline.spawn_command("cutover", "--to", new.url, stderr=subprocess.PIPE)
            wait_until(new.list_slots, "the cutover to create its slot")
            return process

        with new.open_connection() as blocker:
            process = start_blocked_cutover(blocker)
            process.send_signal(signal.SIGKILL)
            process.communicate()
        wait_until(lambda: not new.list_slots(), "the killed cutover's slot to be dropped")
        pipeline.wait_until_caught_up()
        with new.open_connection() as blocker:
            process = start_blocked_cutover(blocker)
            old.execute_sql("UPDATE item SET label = label WHERE id = 1")
        assert_error(process.communicate()[1].decode(), "cutover_source_not_drained", "being written")
        pipeline.wait_until_caught_up()

        before = read_all_events()
        create_foreign_slot = f"SELECT pg_create_logical_replication_slot('{pipeline.name}', 'pgoutput')"
        new.execute_sql(create_foreign_slot)
        assert_error(run_cutover(1), "slot_unrecorded", pipeline.name)
        new.execute_sql("SELECT pg_drop_replication_slot(%s)", pipeline.name)
        run_cutover(0)
        assert pipeline.name not in old.list_slots()
        old.execute_sql(create_foreign_slot)
        run_cutover(0)
        pipeline.wait_for_log_event("pipeline_blocked", code="pipeline_moved")
        pipeline.wait_until_blocked("pipeline_moved")
        assert pipeline.name in old.list_slots()
        new.execute_sql("DROP SUBSCRIPTION upgrade")
        new.execute_sql(WRITES.format(200))
        pipeline.terminate_process()
        pipeline.database, pipeline.flags["--postgres"] = new, new.url
        pipeline.start_process()
        pipeline.wait_until_caught_up()

        for table, events in read_all_events().items():
            kept, added = events[: len(before[table])], events[len(before[table]) :]
            assert kept == before[table]
            assert {event.value["source"]["cause"] for event in added} == {"change"}
            positions = [event.value["source"]["position"] for event in events]
            assert positions == sorted(set(positions))
        assert not any(b"the secret" in message.value() for message in pipeline.topics.read_messages())
        assert new.query_value("SELECT failover FROM pg_replication_slots")
        pipeline.run_command("verify")
        new.execute_sql("ALTER PUBLICATION pub DROP TABLE patient")  # The comparison ignores the config's rules.
        assert_topics_match_tables(pipeline)
