"""`status`, `wait` and `teardown` see a process that is retrying, and a stream error that repeats blocks."""

import signal
from urllib.parse import urlsplit

from harness.consistency import assert_topics_match_tables
from harness.errors import ERROR_CODE
from harness.json_server import serve_json
from harness.process import wait_until
from harness.proxy import Proxy
from harness.registry import MockRegistry

# Its output function raises XX000 for every value, as that of bytea does for a value of 540 MB.
UNPRINTABLE_TYPE = """
    CREATE TYPE unprintable;
    CREATE FUNCTION unprintable_in(cstring) RETURNS unprintable LANGUAGE internal IMMUTABLE STRICT AS 'int4in';
    CREATE FUNCTION unprintable_out(unprintable) RETURNS cstring
        LANGUAGE internal IMMUTABLE STRICT AS 'int8_avg_serialize';
    CREATE TYPE unprintable (INPUT = unprintable_in, OUTPUT = unprintable_out, LIKE = int4)
"""


def wait_for_status(pipeline, state):
    return wait_until(lambda: (report := pipeline.get_status())["state"] == state and report, f"`status` {state}", 40)


def assert_retrying(db, pipeline, code, cause):
    error = wait_for_status(pipeline, "retrying")["retrying"]
    assert error["code"] == code
    assert cause in error["cause"]
    result = pipeline.run_command("status", "--check", exit_code=3)
    assert "retrying" in result.stdout
    assert cause in result.stdout
    stderr = pipeline.run_command("teardown", "--yes", exit_code=1).stderr
    assert {"pipeline_running", "pipeline_retrying"} & set(ERROR_CODE.findall(stderr)), stderr
    assert db.list_slots() == [pipeline.name]


def test_a_registry_outage_shows_as_retrying_until_the_process_ends(db, item_table, pipeline):
    registry = MockRegistry()
    with serve_json(registry.handle_request) as url:
        pipeline.flags["--registry"] = url
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        registry.is_down = True
        db.execute_sql("ALTER TABLE item ADD note text; UPDATE item SET note = 'new'")
        assert_retrying(db, pipeline, "registry_unavailable", "503")
        assert "503" in pipeline.run_command("wait", "--timeout", "1", exit_code=1).stderr

        pipeline.kill_process()
        report = wait_for_status(pipeline, "stopped")
        assert (report["retrying"], [table["state"] for table in report["tables"]]) == (None, ["stopped"])
        pipeline.run_command("teardown", "--yes")
        assert "streaming" not in pipeline.run_command("status").stdout


def test_a_registry_outage_in_the_backlog_neither_blocks_nor_replaces_the_slot(db, item_table, pipeline):
    registry, rejected_paths = MockRegistry(), []

    def refuse_first_registrations(method, path, body):
        if path[0] == "subjects" and path[-1] == "versions" and b"note" in body and len(rejected_paths) < 4:
            rejected_paths.append(path)
            return 503, {"error_code": 50301, "message": "The registry is unavailable"}
        return registry.handle_request(method, path, body)

    with serve_json(refuse_first_registrations) as url:
        pipeline.flags["--registry"] = url
        pipeline.run_command("run", "--until-caught-up")
        # Only the stream has the schema with this column.
        db.execute_sql(
            "ALTER TABLE item ADD note text; UPDATE item SET note = 'n' WHERE id = 1; ALTER TABLE item DROP note"
        )
        pipeline.run_command("resync", "--all")
        pipeline.run_command("run", "--until-caught-up")
        assert len(rejected_paths) == 4
        assert [event.key["id"] for event in pipeline.read_events("public.item") if event.value["op"] == "u"] == [1]


def test_a_refused_postgres_connection_is_reported_through_kafka(db, item_table, pipeline):
    with Proxy(urlsplit(db.url).port) as proxy:
        pipeline.flags["--postgres"] = f"postgres://postgres@{proxy.address}/{db.name}"
        pipeline.start_process()
        pipeline.flags["--postgres"] = db.url
        pipeline.wait_until_caught_up()
        proxy.refuses_connections = True
        proxy.reset_connections()
        assert_retrying(db, pipeline, "postgres_unavailable", "PostgreSQL")
        pipeline.assert_command_fails("verify", "pipeline_retrying")
        pipeline.kill_process()
        assert pipeline.get_status()["state"] == "stopped"


def test_a_load_that_keeps_failing_shows_as_retrying(db, item_table, pipeline, role):
    db.execute_sql(f"GRANT SELECT ON item TO {role}")
    pipeline.write_config("tables.item.load = false")
    pipeline.start_process()
    pipeline.flags["--postgres"] = db.url
    pipeline.wait_until_caught_up()
    # The stream keeps its connections, and the load gets none.
    db.execute_sql(f"ALTER ROLE {role} CONNECTION LIMIT 0")
    pipeline.run_command("resync", "item")
    assert_retrying(db, pipeline, "postgres_unavailable", "public.item")
    db.execute_sql(f"ALTER ROLE {role} CONNECTION LIMIT -1")
    pipeline.wait_until_caught_up()
    wait_for_status(pipeline, "running")


def test_a_load_that_fails_slowly_stays_blocked_between_attempts(db, pipeline):
    db.execute_sql(UNPRINTABLE_TYPE)
    db.execute_sql("""
        CREATE TABLE item (value unprintable); ALTER TABLE item REPLICA IDENTITY FULL;
        INSERT INTO item SELECT NULL FROM generate_series(1, 800); INSERT INTO item VALUES ('1');
        CREATE PUBLICATION pub FOR TABLE item
    """)
    pipeline.write_config("load.max_rows_per_second = 200")
    pipeline.start_process()
    pipeline.wait_for_state("blocked", code="read_failing")
    assert pipeline.get_condition()["sqlstate"] == "XX000"
    pipeline.process.wait_until(
        lambda: pipeline.get_metrics()["pgsluice_retries_total"] > 1, "a second attempt to fail"
    )
    assert len(pipeline.find_log_events("streaming_started")) == 1
    db.execute_sql("TRUNCATE item")
    pipeline.wait_for_state("streaming")


def test_a_repeating_stream_error_blocks_and_resync_all_recovers(db, pipeline):
    db.execute_sql(UNPRINTABLE_TYPE)
    db.execute_sql("CREATE TABLE item (id int PRIMARY KEY, value unprintable); CREATE PUBLICATION pub FOR TABLE item")
    pipeline.start_process()
    pipeline.wait_until_caught_up()

    def commit_unsendable_row(first_id):
        db.execute_sql("INSERT INTO item VALUES (%s, NULL)", first_id)
        db.execute_sql("INSERT INTO item VALUES (0, '1')")
        db.execute_sql(f"DELETE FROM item WHERE id = 0; INSERT INTO item VALUES ({first_id + 1}, NULL)")

    # The stream gets the good transaction and the error in one batch.
    pipeline.process.send_signal(signal.SIGSTOP)
    commit_unsendable_row(1)
    pipeline.process.send_signal(signal.SIGCONT)
    pipeline.wait_until_blocked("stream_failing", "resync --all")
    error = wait_for_status(pipeline, "blocked")["blocked"]
    assert (error["code"], error["sqlstate"]) == ("stream_failing", "XX000")
    assert [event.key["id"] for event in pipeline.read_events("public.item")] == [1]
    pipeline.run_command("resync", "--all")
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)

    pipeline.terminate_process()
    commit_unsendable_row(3)
    pipeline.run_command("resync", "--all")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)
