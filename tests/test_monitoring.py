"""Tests the metrics, alerts, dashboard, status page, log format and help text."""

import html
import json
import re
import shutil
import subprocess

import pytest
import yaml

from harness import browser
from harness.chart import CHART, render_chart
from harness.database import Database
from harness.install import ROOT
from harness.kafka import Kafka
from harness.pipeline import BINARY, Pipeline
from harness.postgres import Postgres
from harness.prometheus import Prometheus, run_promtool

HTML_TABLE_NAME = r"""public."<img src=x onerror=alert(1)></td></script>\""&amp;'" """.strip()


def wait_for_metric(pipeline, series, condition):
    """Waits until the value of `series` satisfies `condition`, and returns all metrics of that scrape."""

    def scrape_metrics():
        metrics = pipeline.get_metrics()
        return series in metrics and condition(metrics[series]) and metrics

    return pipeline.process.wait_until(scrape_metrics, series, poll_interval=0.1)


def wait_for_state_metric(pipeline, state):
    return wait_for_metric(pipeline, f'pgsluice_state{{state="{state}"}}', bool)


def extract_texts(page):
    return [html.unescape(text) for text in re.findall(r">([^<]+)", page.partition("<script>")[0])]


@pytest.mark.parametrize("source", ["plain", "chart"])
def test_alert_rules_pass_their_promtool_tests(source, tmp_path):
    rules = yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    if source == "chart":
        values = {"pipelines": [{"name": "shop"}, {"name": "crm"}], "prometheusRule": {"enabled": True}}
        rules = render_chart(values)["PrometheusRule/cdc"]["spec"]
    (tmp_path / "rules.yaml").write_text(yaml.dump(rules))
    run_promtool("check", "rules", "--lint-fatal", tmp_path / "rules.yaml")
    run_promtool("test", "rules", shutil.copy(ROOT / "tests/alerts.yaml", tmp_path))


def test_the_dashboard_and_the_status_page_show_a_load_and_a_blocked_state(db, pipeline, tmp_path):
    db.execute_sql(f"""
        CREATE TABLE {HTML_TABLE_NAME} (id int PRIMARY KEY, price numeric(4, 2) DEFAULT 'NaN');
        INSERT INTO {HTML_TABLE_NAME} SELECT generate_series(1, 100000);
        CREATE PUBLICATION pub FOR TABLE {HTML_TABLE_NAME}
    """)
    pipeline.write_config("load.max_rows_per_second = 200")
    url = f"http://{pipeline.flags['--listen']}/"
    with Prometheus(tmp_path, pipeline.flags["--listen"]) as prometheus:
        pipeline.start_process()
        (progress,) = prometheus.wait_for_result("pgsluice_load_progress_ratio > 0 < 1")
        assert progress["metric"]["table"] == HTML_TABLE_NAME
        for panel in json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]:
            for target in panel["targets"]:
                prometheus.wait_for_result(target["expr"].replace("$job", "pgsluice").replace("$__rate_interval", "1m"))

    exposition = pipeline.fetch_page("/metrics")[1]
    run_promtool("check", "metrics", stdin=exposition)
    exported = set(re.findall(r"^# TYPE (\w+)", exposition, re.MULTILINE))
    assert set(re.findall(r"pgsluice_\w+", (CHART / "files/alerts.yaml").read_text())) <= exported
    assert set(re.findall(r"`(pgsluice_\w+)", (ROOT / "docs/monitoring.md").read_text())) == exported | {
        "pgsluice_error",
        "pgsluice_repair_seconds_left",
    }
    assert pipeline.fetch_page("/readyz") == (200, "loading\n")

    page = browser.render_page(url, tmp_path / "loading.png")
    assert {pipeline.name, "loading", HTML_TABLE_NAME} <= set(extract_texts(page))
    assert any(re.fullmatch(r"\d+%, [\d,]+ rows", text) for text in extract_texts(page))
    assert "<img" not in page
    curves = re.findall(r'<polyline class="curve" points="([^"]+)"', page)
    assert len(curves) == 2
    assert all(len(points.split()) > 2 for points in curves), "the charts show the time before the page was opened"

    db.execute_sql(f"ALTER TABLE {HTML_TABLE_NAME} DROP id, ADD code uuid PRIMARY KEY DEFAULT gen_random_uuid()")
    assert not any(series.startswith("pgsluice_load_") for series in wait_for_state_metric(pipeline, "blocked"))
    condition = json.loads(pipeline.fetch_page("/status")[1])["condition"]
    assert HTML_TABLE_NAME in condition["cause"]
    assert condition["code"] == "incompatible_table_change"
    wait_for_metric(pipeline, 'pgsluice_error{state="blocked",code="incompatible_table_change"}', bool)
    page = browser.render_page(url, tmp_path / "blocked.png")
    assert {"blocked", condition["code"], condition["cause"], condition["mend"]} <= set(extract_texts(page))
    assert "<img" not in page


@pytest.mark.slow
def test_lag_and_wal_metrics_are_correct_when_idle_blocked_or_disconnected():
    with (
        Postgres() as postgres,
        Kafka() as kafka,
        Database(postgres.url) as db,
        Database(postgres.url) as other_db,
        Pipeline(db, kafka.address) as pipeline,
    ):

        def write_to_other_database():
            other_db.execute_sql("DROP TABLE IF EXISTS t; CREATE TABLE t AS SELECT generate_series(1, 300000)")

        def assert_gauge_matches_slot(series, expression):
            wait_for_metric(
                pipeline,
                series,
                lambda gauge: gauge == db.query_value(f"SELECT {expression} FROM pg_replication_slots"),
            )

        def assert_lag_grows():
            write_to_other_database()
            lag = wait_for_metric(pipeline, "pgsluice_lag_bytes", lambda lag: lag > 1e7)["pgsluice_lag_seconds"]
            wait_for_metric(pipeline, "pgsluice_lag_seconds", lambda later: later > lag + 2)
            assert_gauge_matches_slot("pgsluice_retained_wal_bytes", "pg_current_wal_flush_lsn() - restart_lsn")
            assert_gauge_matches_slot("pgsluice_wal_headroom_bytes", "safe_wal_size")
            assert pipeline.fetch_page("/livez")[0] == 200

        db.execute_sql("CREATE TABLE item (id int PRIMARY KEY); CREATE PUBLICATION pub FOR TABLE item")
        db.execute_sql("INSERT INTO item VALUES (1)")
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        write_to_other_database()
        flush_lsn = db.query_value("SELECT pg_current_wal_flush_lsn()")
        is_confirmed_query = "SELECT confirmed_flush_lsn >= %s FROM pg_replication_slots"
        pipeline.process.wait_until(
            lambda: db.query_value(is_confirmed_query, flush_lsn), "the slot to pass the other database's WAL"
        )
        wait_for_metric(pipeline, "pgsluice_lag_bytes", lambda lag: lag < 1e6)
        wait_for_metric(pipeline, "pgsluice_lag_seconds", lambda lag: lag == 0)

        pipeline.terminate_process()
        db.execute_sql("ALTER TABLE item DROP id, ADD code uuid PRIMARY KEY DEFAULT gen_random_uuid()")
        pipeline.start_process()
        pipeline.run_command("wait", exit_code=1)
        wait_for_state_metric(pipeline, "blocked")
        assert_lag_grows()
        assert pipeline.fetch_page("/readyz")[0] == 503
        assert pipeline.fetch_page("/subjects")[0] == 200
        pipeline.run_command("resync", "item", "--purge")
        pipeline.wait_until_caught_up()
        wait_for_metric(pipeline, "pgsluice_lag_seconds", lambda lag: lag == 0)

        kafka.kill_cluster()
        db.execute_sql("INSERT INTO item DEFAULT VALUES")
        assert_lag_grows()

        postgres.kill_server()
        pipeline.process.wait_until(
            lambda: "pgsluice_wal_headroom_bytes" not in pipeline.get_metrics(), "the gauge to be removed"
        )
        assert wait_for_state_metric(pipeline, "retrying")["pgsluice_lag_seconds"] > 2
        assert pipeline.fetch_page("/livez")[0] == 200
        postgres.start_server()
        kafka.start_cluster()
        pipeline.wait_until_caught_up()
        wait_for_metric(pipeline, "pgsluice_lag_seconds", lambda lag: lag == 0)


def test_a_startup_error_is_json_with_log_format_json(pipeline):
    (line,) = pipeline.run_command("run", "--log-format=json", exit_code=1).stderr.splitlines()
    event = json.loads(line)
    assert event.keys() == {"timestamp", "level", "message", "event", "code", "cause", "mend", "pipeline"}
    assert (event["event"], event["code"]) == ("command_failed", "publication_missing")
    assert "publication" in event["cause"]


def test_every_command_has_an_example_and_completes_in_bash(pipeline):
    pipeline.write_config("not a config")
    overview = subprocess.check_output([BINARY, "--help"], text=True)
    commands = re.findall(r"^  ([a-z]+)", overview.split("Commands:")[1].split("\n\n")[0], re.MULTILINE)
    completion_call = 'COMP_WORDS=(pgsluice ""); COMP_CWORD=1; _pgsluice pgsluice "" pgsluice; echo "${COMPREPLY[@]}"'
    script = pipeline.run_command("completions", "bash").stdout + completion_call
    assert {"run", *commands} <= set(subprocess.check_output(["bash"], input=script, text=True).split())
    for command in set(commands) - {"help"}:
        assert re.search(rf"Examples?:\n.*pgsluice {command}", pipeline.run_command(command, "--help").stdout), command
