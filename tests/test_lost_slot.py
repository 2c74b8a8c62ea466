"""A gap in the stream blocks the pipeline until `resync --all`."""

import shutil
import subprocess

import pytest

from harness.consistency import assert_topics_match_tables
from harness.database import Database
from harness.pipeline import Pipeline
from harness.postgres import Postgres
from harness.process import wait_until


@pytest.fixture
def db():
    """A database on its own server, because `max_slot_wal_keep_size` applies to all slots."""
    with Postgres(settings={"max_slot_wal_keep_size": "32MB"}) as server, Database(server.url) as database:
        yield database


def test_a_dropped_advanced_or_invalidated_slot_blocks_until_a_resync(db, item_table, pipeline):
    db.execute_sql("""
        CREATE TABLE keyless AS TABLE item;
        ALTER TABLE keyless REPLICA IDENTITY FULL;
        ALTER PUBLICATION pub ADD TABLE keyless
    """)
    losses = {
        "slot_missing": f"SELECT pg_drop_replication_slot('{pipeline.name}')",
        "slot_ahead": f"SELECT pg_replication_slot_advance('{pipeline.name}', pg_current_wal_lsn())",
        "slot_invalidated": "SELECT pg_logical_emit_message(false, 'filler', ''), pg_switch_wal();" * 6 + "CHECKPOINT",
    }
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    for row_id, (code, loss) in enumerate(losses.items(), 1):
        pipeline.kill_process()
        wait_until(lambda: not db.query_value("SELECT active FROM pg_replication_slots"), "the slot to be released")
        for table in ("item", "keyless"):
            db.execute_sql(
                f"DELETE FROM {table} WHERE id = {row_id}; UPDATE {table} SET label = '{code}' WHERE id > 90"
            )
        db.run_psql(loss)
        pipeline.start_process()
        pipeline.wait_until_blocked(code, "resync --all")

        pipeline.run_command("resync", "--all")
        pipeline.wait_until_caught_up()
        assert_topics_match_tables(pipeline)


def test_a_disk_snapshot_that_was_written_past_the_checkpoint_blocks_and_a_crash_does_not(brokers):
    """The server also has no free slot for the temporary slot that a new slot is normally copied from."""
    with (
        Postgres(settings={"max_replication_slots": "1"}) as server,
        Pipeline(Database(server.url).__enter__(), brokers) as pipeline,
    ):

        def start_server():
            server.start_server()
            pipeline.database = pipeline.database.attach_to_server(server.url)

        def write_and_deliver(statement):
            pipeline.database.execute_sql(statement)
            pipeline.run_command("run", "--until-caught-up")

        write_and_deliver("CREATE TABLE item (id int PRIMARY KEY); CREATE PUBLICATION pub FOR TABLE item")
        server.stop_server()
        snapshot = server.work_directory / "snapshot"
        subprocess.run(["cp", "--archive", server.data_directory, snapshot], check=True)
        start_server()
        write_and_deliver("INSERT INTO item VALUES (1)")
        server.kill_server()
        start_server()
        write_and_deliver("INSERT INTO item VALUES (2)")

        server.kill_server()
        shutil.rmtree(server.data_directory)
        snapshot.rename(server.data_directory)
        start_server()
        pipeline.database.execute_sql("INSERT INTO item SELECT generate_series(100, 20000)")
        pipeline.database.execute_sql("DELETE FROM item WHERE id > 110")
        pipeline.start_process()
        pipeline.wait_until_blocked("source_restored")
        pipeline.run_command("resync", "--all")
        pipeline.wait_until_caught_up()
        assert_topics_match_tables(pipeline)
