"""`run` reports setup errors, probes, metrics and progress."""

import re
import socket

from harness.database import Database
from harness.errors import assert_error
from harness.pipeline import Pipeline
from harness.postgres import Postgres
from harness.process import reserve_port
from harness.terminal import run_on_terminal


def test_every_setup_error_is_listed_in_one_run_with_its_mend(brokers):
    settings = {"wal_level": "replica", "max_slot_wal_keep_size": "-1"}
    with (
        Postgres(settings=settings) as server,
        Database(server.url) as db,
        Pipeline(db, brokers) as pipeline,
        socket.create_server(("127.0.0.1", 0)) as occupied_socket,
    ):
        db.execute_sql("CREATE ROLE plain LOGIN")
        pipeline.flags |= {
            "--postgres": db.url.replace("postgres@", "plain@"),
            "--brokers": f"127.0.0.1:{reserve_port()}",
            "--listen": f"127.0.0.1:{occupied_socket.getsockname()[1]}",
        }
        stderr = pipeline.run_command("run", exit_code=1).stderr
        assert db.list_slots() == []
    for code, identifier in {
        "logical_decoding_disabled": "wal_level",
        "wal_retention_unbounded": "max_slot_wal_keep_size",
        "privilege_missing": "REPLICATION",
        "publication_missing": "pub",
        "kafka_unavailable": "Kafka",
        "listen_failed": "--listen",
    }.items():
        assert_error(stderr, code, identifier, "mend: ")


def test_probes_and_metrics_reflect_the_delivered_events(db, item_table, pipeline):
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.run_psql("UPDATE item SET label = 'new' WHERE id <= 3; DELETE FROM item WHERE id = 9;")
    pipeline.wait_until_caught_up()

    def get_metrics_if_complete():
        metrics = pipeline.get_metrics()
        events = [metrics.get(f'pgsluice_events_total{{table="public.item",op="{op}"}}') for op in "rud"]
        return events == [100, 3, 1] and metrics['pgsluice_state{state="streaming"}'] == 1 and metrics

    metrics = pipeline.process.wait_until(get_metrics_if_complete, "the events to be counted", 30)
    assert metrics["pgsluice_retained_wal_bytes"] > 0
    assert metrics["pgsluice_wal_headroom_bytes"] > 0
    assert (pipeline.fetch_page("/livez"), pipeline.fetch_page("/readyz")) == ((200, "ok\n"), (200, "streaming\n"))


def test_loads_and_verify_show_progress_bars_only_on_a_terminal(db, item_table, pipeline):
    db.execute_sql("INSERT INTO item SELECT g, repeat('x', 100) FROM generate_series(101, 8000) g")
    pipeline.write_config("load.max_rows_per_second = 3000")
    bar = re.compile(r"public\.item +█[█░]+ +\d+% +[\d,]+ rows")
    exit_code, output = run_on_terminal(pipeline, "run", "--until-caught-up")
    assert exit_code == 0
    assert bar.search(output)

    pipeline.run_command("resync", "item")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert pipeline.find_log_events("load_progress", table="public.item")[0]["percent"].isdigit()
    assert "\x1b" not in pipeline.read_log()
    assert bar.search(run_on_terminal(pipeline, "verify")[1])
    assert pipeline.run_command("verify").stderr == ""


def test_a_topic_with_retention_that_the_config_no_longer_sets_gets_one_warning(pipeline, item_table):
    topic = f"{pipeline.name}.public.item"
    pipeline.write_config('tables.item.config."retention.ms" = 604800000')
    pipeline.run_command("run", "--until-caught-up")
    pipeline.write_config("tables.item = {}")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.wait_for_log_event("topic_expires_records", topic=topic)
    assert len(pipeline.find_log_events("topic_expires_records")) == 1


def test_a_completed_offset_of_a_deleted_control_topic_does_not_apply_to_the_new_topic(db, item_table, pipeline):
    pipeline.start_process()
    for _ in range(3):
        pipeline.wait_until_caught_up()
    pipeline.terminate_process()
    control = f"{pipeline.name}.control"
    pipeline.topics.admin.delete_topics([control])[control].result()
    db.execute_sql("SELECT pg_drop_replication_slot(%s)", pipeline.name)
    pipeline.start_process()
    pipeline.wait_until_blocked("slot_missing", "resync --all")
