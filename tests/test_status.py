"""The text and JSON output of `status`, and the exit code of `status --check`."""

import signal

from harness.database import Database
from harness.errors import assert_error
from harness.pipeline import Pipeline
from harness.postgres import Postgres
from harness.process import reserve_port, wait_until


def test_lag_is_zero_when_idle_and_grows_while_stopped(brokers):
    with Postgres() as server, Database(server.url) as db, Pipeline(db, brokers) as pipeline:
        db.execute_sql("CREATE TABLE item (id int PRIMARY KEY); CREATE PUBLICATION pub FOR TABLE item")
        db.execute_sql("SELECT pg_create_physical_replication_slot('forgotten', true)")
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        idle = wait_until(lambda: (report := pipeline.get_status())["lag_seconds"] == 0 and report, "no lag")
        assert (idle["state"], idle["lag_bytes"], idle["errors"]) == ("running", 0, [])
        assert idle["slot"]["headroom_bytes"] > 0
        assert [slot["name"] for slot in idle["other_slots"]] == ["forgotten"]
        assert "forgotten" in pipeline.run_command("status", "--check", "--max-lag", "60s").stdout

        pipeline.terminate_process()
        db.execute_sql("INSERT INTO item SELECT generate_series(1, 10000)")
        behind = wait_until(lambda: (report := pipeline.get_status())["lag_seconds"] > 1 and report, "some lag")
        assert behind["state"] == "stopped"
        assert behind["slot"]["retained_bytes"] >= behind["lag_bytes"] > 500_000
        stderr = pipeline.run_command("status", "--check", "--max-lag", "1", exit_code=3).stderr
        assert "stopped" in stderr
        assert "above 1s" in stderr


def test_a_commit_with_a_future_timestamp_hides_no_later_lag(db, item_table, pipeline):
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("SELECT pg_replication_origin_create(%s)", db.name)
    with db.open_connection() as replicator:
        replicator.execute("SELECT pg_replication_origin_session_setup(%s)", [db.name])
        with replicator.transaction():
            replicator.execute("SELECT pg_replication_origin_xact_setup('0/1', now() + '1 day')")
            replicator.execute("INSERT INTO item VALUES (101)")
        replicator.execute("SELECT pg_replication_origin_session_reset()")
    db.execute_sql("SELECT pg_replication_origin_drop(%s)", db.name)
    pipeline.wait_until_caught_up()

    pipeline.process.send_signal(signal.SIGSTOP)
    db.execute_sql("INSERT INTO item VALUES (102)")
    wait_until(lambda: pipeline.get_status()["lag_seconds"] > 1, "lag in `status`", 20)
    assert "above 1s" in pipeline.run_command("status", "--check", "--max-lag", "1s", exit_code=3).stderr
    pipeline.kill_process()
    db.execute_sql("ALTER TABLE item DROP CONSTRAINT item_pkey, REPLICA IDENTITY FULL")
    pipeline.start_process()
    pipeline.wait_for_state("blocked")
    assert pipeline.get_metrics()["pgsluice_lag_seconds"] > 1


def test_check_fails_if_the_publication_breaks_writes(db, item_table, pipeline):
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.run_command("status", "--check")
    db.execute_sql("ALTER TABLE item REPLICA IDENTITY NOTHING")
    result = pipeline.run_command("status", "--check", exit_code=3)
    assert "makes UPDATE and DELETE fail on public.item" in result.stdout
    assert "makes UPDATE and DELETE fail on public.item" in result.stderr


def test_a_blocked_pipeline_shows_cause_and_mend(db, item_table, pipeline):
    pipeline.run_command("run", "--until-caught-up")
    wait_until(lambda: pipeline.get_status()["state"] == "stopped", "the slot to be released")
    db.execute_sql("SELECT pg_drop_replication_slot(%s)", pipeline.name)
    pipeline.start_process()
    pipeline.wait_until_blocked("slot_missing")

    report = pipeline.get_status()
    assert (report["state"], report["slot"]) == ("blocked", None)
    assert report["blocked"]["code"] == "slot_missing"
    assert pipeline.name in report["blocked"]["cause"]
    assert "resync --all" in pipeline.run_command("status", "--check", exit_code=3).stdout
    pipeline.assert_command_fails("verify", "slot_missing")
    assert pipeline.fetch_page("/livez")[0] == 200
    wait_until(lambda: (page := pipeline.fetch_page("/readyz"))[0] == 503 and "resync --all" in page[1], "not ready")
    assert pipeline.get_metrics()['pgsluice_state{state="blocked"}'] == 1


def test_tables_that_need_attention_are_listed_first(db, pipeline):
    for index in range(30):
        db.execute_sql(f"CREATE TABLE t{index} (id int PRIMARY KEY); INSERT INTO t{index} VALUES (1)")
    db.execute_sql("CREATE PUBLICATION pub FOR ALL TABLES")
    pipeline.write_config('topics.partitions = 1\nload.max_rows_per_second = 500\ntables.t8.reload = "manual"')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("DROP TABLE t7; ALTER TABLE t8 ADD flag int DEFAULT 1")
    pipeline.wait_until_caught_up()
    db.execute_sql("CREATE TABLE wide AS SELECT generate_series(1, 100000) id; ALTER TABLE wide ADD PRIMARY KEY (id)")

    def get_tables_if_loading():
        tables = {table["table"]: table for table in pipeline.get_status()["tables"]}
        return tables.get("public.wide", {}).get("rows") and tables

    tables = wait_until(get_tables_if_loading, "the load to begin")
    assert len(tables) == 31
    assert [tables[f"public.{name}"]["state"] for name in ("t6", "t7", "t8")] == ["streaming", "left", "stale"]
    assert 0 <= tables["public.wide"]["percent"] < 100

    result = pipeline.run_command("status", "--check", exit_code=3)
    assert "1 stale table" in result.stderr
    assert "public.t8 is stale" in result.stderr
    assert "1 stale, 1 loading, 1 left the publication, 28 streaming" in result.stdout
    assert "stale: a column was added with values; run `pgsluice resync public.t8`" in result.stdout
    assert "and 11 more" in result.stdout


def test_status_reports_partial_results_with_one_server_down(db, item_table, pipeline):
    pipeline.run_command("run", "--until-caught-up")
    pipeline.flags["--postgres"] = f"postgres://postgres@127.0.0.1:{reserve_port()}/{db.name}"
    report = pipeline.get_status(exit_code=1)
    assert (report["state"], len(report["errors"])) == ("unknown", 1)
    assert [table["table"] for table in report["tables"]] == ["public.item"]

    pipeline.flags |= {"--postgres": db.url, "--brokers": f"127.0.0.1:{reserve_port()}"}
    result = pipeline.run_command("status", exit_code=1)
    assert f"{pipeline.name} retains" in result.stdout
    assert_error(result.stderr, "kafka_unavailable", "Kafka")
