"""How `run` starts and stops, and which objects it leaves in the database."""

import signal

import pytest

from harness.consistency import assert_topics_match_tables
from harness.database import Database
from harness.errors import assert_error
from harness.process import wait_until


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT], ids=lambda signal_number: signal_number.name)
def test_a_signal_stops_run_cleanly_and_the_log_names_teardown(db, item_table, pipeline, signal_number):
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("UPDATE item SET label = 'before the signal'")
    log_length = len(pipeline.read_log())

    assert pipeline.terminate_process(signal_number) == 0
    assert "pgsluice teardown" in pipeline.read_log()[log_length:]
    assert db.list_slots() == [pipeline.name]

    db.execute_sql("DELETE FROM item WHERE id > 50")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)


def test_teardown_drops_the_slot(db, item_table, pipeline):
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.terminate_process()
    pipeline.run_command("teardown", "--yes")
    assert db.list_slots() == []
    assert db.query_value("SELECT count(*) FROM item") == 100


def test_until_caught_up_exits_with_everything_delivered(db, item_table, pipeline, registry):
    pipeline.run_command("run", "--until-caught-up")
    assert_topics_match_tables(pipeline)

    db.execute_sql("INSERT INTO item VALUES (101, 'new'); DELETE FROM item WHERE id = 1")
    pipeline.run_command("run", "--until-caught-up")
    assert_topics_match_tables(pipeline)
    operations = [event.value["op"] for event in pipeline.read_events("public.item") if event.value]
    assert sorted(operations) == ["c", "d", *"r" * 100]


@pytest.mark.parametrize(
    "signal_number", [signal.SIGTERM, signal.SIGKILL], ids=lambda signal_number: signal_number.name
)
def test_temporary_leaves_no_slot(db, item_table, pipeline, signal_number):
    pipeline.start_process("--temporary")
    pipeline.wait_until_caught_up()
    db.execute_sql("UPDATE item SET label = 'streamed' WHERE id < 10")
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)
    assert db.list_slots()

    pipeline.terminate_process(signal_number)
    wait_until(lambda: not db.list_slots(), "the slot to be dropped")


def test_the_table_flag_publishes_only_the_named_tables(db, pipeline):
    for table in ("first", "second", "other"):
        db.execute_sql(f"CREATE TABLE {table} (id int PRIMARY KEY); INSERT INTO {table} VALUES (1)")
    pipeline.start_process("--table", "first", "--table", "public.second")
    pipeline.wait_until_caught_up()
    db.execute_sql("INSERT INTO first VALUES (2); INSERT INTO other VALUES (2)")
    pipeline.wait_until_caught_up()

    assert db.query_value("SELECT array_agg(tablename ORDER BY tablename) FROM pg_publication_tables") == [
        "first",
        "second",
    ]
    topics = {partition.topic for partition in pipeline.topics.list_partitions()}
    assert topics == {f"{pipeline.name}.public.first", f"{pipeline.name}.public.second"}
    assert_topics_match_tables(pipeline)


def test_the_table_flag_never_breaks_writes_to_a_table_without_a_key(db, pipeline):
    db.execute_sql("CREATE TABLE keyless (n int); INSERT INTO keyless VALUES (1)")
    pipeline.start_process("--table", "keyless")

    assert pipeline.process.wait_for_exit() == 1
    assert_error(pipeline.read_log(), "publication_breaks_writes", "keyless")
    assert db.execute_sql("UPDATE keyless SET n = 2").rowcount == 1
    assert db.list_slots() == []


def test_run_serves_probes_and_metrics_but_no_rows(db, item_table, pipeline):
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert pipeline.fetch_page("/livez")[0] == 200
    assert pipeline.fetch_page("/readyz")[0] == 200
    assert any(series.startswith("pgsluice_") for series in pipeline.get_metrics())
    assert "item 7" not in pipeline.fetch_page("/metrics")[1] + pipeline.fetch_page("/")[1]


def test_an_idle_publication_does_not_retain_the_wal_of_another_database(db, item_table, pipeline, postgres_url):
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    with Database(postgres_url) as other_db:
        other_db.execute_sql("CREATE TABLE busy AS SELECT g, md5(g::text) FROM generate_series(1, 300000) g")
        written_lsn = other_db.query_value("SELECT pg_current_wal_lsn()")

        def is_wal_released():
            # `restart_lsn` advances only at a running-transactions record, which a checkpoint writes.
            other_db.run_psql("INSERT INTO busy VALUES (0); CHECKPOINT")
            query = "SELECT restart_lsn >= %s::pg_lsn FROM pg_replication_slots WHERE slot_name = %s"
            return db.query_value(query, written_lsn, pipeline.name)

        pipeline.process.wait_until(
            is_wal_released, "the slot to pass the other database's WAL", timeout=300, poll_interval=1
        )

    # The slot advanced without any published row, which must not count as a gap after a crash.
    pipeline.kill_process()
    db.execute_sql("DELETE FROM item WHERE id = 1")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)
