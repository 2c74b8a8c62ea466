"""After a failover, the pipeline resumes without a load if the slot survived, and blocks if changes may be lost."""

import shutil

import pytest

from harness.consistency import assert_topics_match_tables
from harness.database import Database
from harness.errors import ERROR_CODE
from harness.pipeline import Pipeline
from harness.postgres import Postgres
from harness.process import wait_until

SCHEMA = """
    CREATE TABLE item (id int PRIMARY KEY, label text, body text);
    ALTER TABLE item ALTER body SET STORAGE EXTERNAL;
    INSERT INTO item SELECT g, 'loaded', repeat('x', 3000) FROM generate_series(1, 20) g;
    CREATE PUBLICATION pub FOR TABLE item
"""


def list_causes(pipeline):
    return [event.value["source"]["cause"] for event in pipeline.read_events("public.item") if event.value]


def set_hosts(pipeline, *servers):
    hosts = ",".join(f"127.0.0.1:{server.port}" for server in servers)
    pipeline.flags["--postgres"] = f"postgres://postgres@{hosts}/{pipeline.database.name}"


def promote_standby(standby, pipeline):
    pipeline.database = pipeline.database.attach_to_server(standby.url)
    assert pipeline.database.query_value("SELECT pg_promote()")
    return pipeline.database


@pytest.mark.parametrize("version", [pytest.param(17, marks=pytest.mark.slow), 18])
def test_the_pipeline_follows_a_promotion(brokers, version):
    with (
        Postgres(version) as primary,
        primary.create_standby("one") as first_standby,
        primary.create_standby("two") as second_standby,
    ):
        db = Database(primary.url).__enter__()
        db.execute_sql(SCHEMA)
        with Pipeline(db, brokers) as pipeline:
            set_hosts(pipeline, second_standby, first_standby, primary)
            pipeline.start_process()
            pipeline.wait_until_caught_up()
            assert pipeline.find_log_events("standbys_unsynchronized", mend="synchronized_standby_slots")
            primary.alter_settings(synchronized_standby_slots="one, two")
            first_standby.alter_settings(sync_replication_slots="on")

            # The first update reaches both standbys, but its reread sees the second, which a failover could undo.
            pipeline.terminate_process()
            db.execute_sql("UPDATE item SET label = 'held up' WHERE id = 1")
            is_replicated_query = (
                "SELECT bool_and(restart_lsn >= %s) FROM pg_replication_slots WHERE slot_type = 'physical'"
            )
            flush_lsn = db.query_value("SELECT pg_current_wal_flush_lsn()")
            wait_until(lambda: db.query_value(is_replicated_query, flush_lsn), "the standbys to have the update")
            second_standby.stop_server()
            db.execute_sql("UPDATE item SET body = 'newer' WHERE id = 1")
            pipeline.start_process()
            pipeline.wait_for_log_event("stream_waiting", code="standby_disconnected", cause="slot two")
            assert "on the slot two" in pipeline.run_command("status").stdout
            assert "change" not in list_causes(pipeline)
            second_standby.start_server()
            pipeline.wait_until_caught_up()

            standby_db = db.attach_to_server(first_standby.url)

            def is_slot_synchronized():
                db.execute_sql("SELECT pg_current_xact_id(), pg_log_standby_snapshot()")
                return standby_db.query_value("SELECT bool_and(synced AND NOT temporary) FROM pg_replication_slots")

            wait_until(is_slot_synchronized, "the standby to keep the slot", poll_interval=0.3)
            for row_id in range(100, 400):
                db.execute_sql("INSERT INTO item VALUES (%s)", row_id)
            primary.kill_server()
            db = promote_standby(first_standby, pipeline)
            db.execute_sql("UPDATE item SET label = 'promoted' WHERE id < 10; DELETE FROM item WHERE id = 10")
            pipeline.wait_until_caught_up()
            assert_topics_match_tables(pipeline)
            assert (
                len(list_causes(pipeline)) == 20 + 2 + db.query_value("SELECT count(*) FROM item WHERE id >= 100") + 10
            )
            assert list_causes(pipeline).count("load") == 20

            # The other standby has neither the slot nor what the first has committed since.
            first_standby.kill_server()
            db = promote_standby(second_standby, pipeline)
            pipeline.wait_until_blocked("source_restored", "resync --all")
            pipeline.run_command("resync", "--all")
            pipeline.wait_until_caught_up()
            assert_topics_match_tables(pipeline)


def test_a_restored_server_and_another_cluster_block(brokers, postgres_url):
    with Postgres() as server:
        db = Database(server.url).__enter__()
        db.execute_sql(SCHEMA)
        with Pipeline(db, brokers) as pipeline, Database(postgres_url, db.name) as other_db:
            pipeline.start_process()
            pipeline.wait_until_caught_up()
            server.stop_server()
            # A disk snapshot keeps the slot and the timeline, so only the WAL's end LSN reveals the restore.
            backup = server.work_directory / "backup"
            server.data_directory.rename(backup)
            shutil.copytree(backup, server.data_directory)
            for path in [server.data_directory, *server.data_directory.rglob("*")]:
                shutil.chown(path, backup.stat().st_uid)
            server.start_server()
            db.attach_to_server(server.url).execute_sql("INSERT INTO item SELECT generate_series(100, 2000)")
            pipeline.wait_until_caught_up()
            server.kill_server()
            shutil.rmtree(server.data_directory)
            backup.rename(server.data_directory)
            server.start_server()
            pipeline.wait_until_blocked("source_restored")
            db = pipeline.database = db.attach_to_server(server.url)
            db.execute_sql("INSERT INTO item SELECT generate_series(3000, 9000)")
            # The WAL has now passed the checkpoint's LSN, but the changes are still lost.
            stderr = pipeline.wait_until_blocked()
            assert ERROR_CODE.findall(stderr) in (["source_restored"], ["slot_missing"]), stderr
            assert "resync --all" in stderr
            pipeline.run_command("resync", "--all")
            pipeline.wait_until_caught_up()
            assert_topics_match_tables(pipeline)

            pipeline.terminate_process()
            other_db.execute_sql(SCHEMA)
            pipeline.flags["--postgres"] = other_db.url
            pipeline.start_process()
            pipeline.wait_until_blocked("database_mismatch", "another cluster")
            assert other_db.list_slots() == []


def test_the_pipeline_disconnects_and_blocks_if_it_may_become_a_synchronous_standby(brokers):
    with Postgres() as primary, Database(primary.url) as db, Pipeline(db, brokers) as pipeline:
        db.execute_sql(SCHEMA)
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        # The standby connects second, so the server would choose the pipeline as its synchronous standby.
        with primary.create_standby("real") as standby:
            primary.alter_settings(synchronous_standby_names="*")
            db.execute_sql("UPDATE item SET label = 'with a reread'")
            pipeline.wait_for_log_event(code="synchronous_standby_matched", cause="synchronous_standby_names (*)")
            synchronous_standbys = (
                "SELECT array_agg(application_name) FROM pg_stat_replication WHERE sync_state = 'sync'"
            )
            wait_until(lambda: db.query_value(synchronous_standbys) == ["real"], "the real standby to take over")
            db.execute_sql("DELETE FROM item WHERE id = 1")
            pipeline.wait_until_blocked("synchronous_standby_matched", "ALTER SYSTEM SET synchronous_standby_names")
            primary.alter_settings(synchronous_standby_names="real")
            pipeline.wait_until_caught_up()
            assert_topics_match_tables(pipeline)
            primary.alter_settings(synchronous_standby_names="")
            standby.kill_server()
