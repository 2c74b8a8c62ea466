"""`status`, `wait`, `/status` and the metrics show how far a repair has got."""

import json

from harness.errors import parse_log_events


def test_a_repair_shows_its_cause_its_counts_and_the_time_left(db, pipeline):
    db.execute_sql("""
        CREATE TABLE item (id int PRIMARY KEY, label text);
        INSERT INTO item SELECT g, 'item' FROM generate_series(1, 3000) g;
        CREATE PUBLICATION pub FOR TABLE item
    """)
    pipeline.write_config("")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.run_command("pause", "item")
    pipeline.wait_until_caught_up()
    db.execute_sql("UPDATE item SET label = 'changed' WHERE id > 1000; DELETE FROM item WHERE id <= 10")
    pipeline.write_config("load.max_rows_per_second = 700")
    pipeline.wait_until_caught_up()
    pipeline.run_command("resume", "item")

    def find_sending_repair(report):
        repair = report["tables"][0].get("repair")
        return repair if repair and repair["step"] == "sending" and repair["seconds_left"] else None

    with pipeline.spawn_command("wait") as waiter:
        stored = pipeline.process.wait_until(lambda: find_sending_repair(pipeline.get_status()), "a repair in `status`")
        served = find_sending_repair(json.loads(pipeline.fetch_page("/status")[1]))
        text, metrics = pipeline.run_command("status").stdout, pipeline.get_metrics()
        assert waiter.wait(120) == 0
    for repair in (stored, served):
        assert (repair["cause"], repair["rows_compared"]) == ("it was resumed", 2990)
        assert 0 < repair["rows_sent"] + repair["keys_deleted"] < 2010
    assert "it was resumed; sending" in text
    assert "2,990 rows compared" in text
    assert 'pgsluice_repair_seconds_left{table="public.item"}' in metrics

    logged = parse_log_events((pipeline.work_directory / "commands.log").read_text())
    assert {(event["event"], event["cause"]) for event in logged} == {("repair_progress", "it was resumed")}
    assert {"comparing", "sending"} <= {event["step"] for event in logged}
    assert any("seconds_left" in event for event in logged)

    assert "repair" not in pipeline.get_status()["tables"][0]
    metrics = pipeline.get_metrics()
    counts = [
        metrics[f'pgsluice_repair_rows_total{{table="public.item",kind="{kind}"}}']
        for kind in ("compared", "sent", "deleted")
    ]
    assert counts == [2990, 2000, 10]
