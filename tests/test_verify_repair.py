"""`verify --repair` corrects the differences that it finds, and only those."""

import json

from harness.consistency import assert_topics_match_tables
from test_verify import RecordInjector, get_difference_counts, run_concurrent_writes, run_verify


def list_repair_events(pipeline, table):
    """Returns the operation and the id of each event that no transaction caused, without the first 100."""
    records = (record for record in pipeline.read_events(f"public.{table}") if record.value)
    events = [(record.value["op"], record.key["id"]) for record in records if record.value["source"]["txId"] is None]
    return events[100:]


def test_only_the_differences_are_corrected_under_writes(db, item_table, pipeline):
    db.execute_sql("""
        CREATE TABLE log (n int); ALTER TABLE log REPLICA IDENTITY FULL; INSERT INTO log VALUES (1), (2);
        CREATE TABLE intact (n int); ALTER TABLE intact REPLICA IDENTITY FULL; INSERT INTO intact VALUES (1);
        ALTER PUBLICATION pub ADD TABLE log, intact
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    injector = RecordInjector(pipeline, "item")
    injector.inject_record(5, None)
    injector.inject_row(id=500, label="injected")
    injector.inject_row(id=7, label="injected")
    RecordInjector(pipeline, "log").inject_row(n=3)
    assert "verify --repair" in pipeline.run_command("verify", exit_code=3).stdout
    earlier_events, intact_events = list_repair_events(pipeline, "item"), list(pipeline.read_events("public.intact"))

    with run_concurrent_writes(
        db, lambda: "UPDATE item SET label = random() WHERE id > 90 AND pg_sleep(0.001) IS NOT NULL"
    ):
        report = json.loads(pipeline.run_command("verify", "--repair", "--json").stdout)
    assert not report["differs"]
    assert {table["table"]: table.get("before_repair") for table in report["tables"]} == {
        "public.item": {"missing": 1, "surplus": 1, "altered": 1},
        "public.log": {"missing": 0, "surplus": 1, "altered": 0},
        "public.intact": None,
    }
    assert sorted(list_repair_events(pipeline, "item")[len(earlier_events) :]) == [("d", 500), ("r", 5), ("r", 7)]
    assert list(pipeline.read_events("public.intact")) == intact_events
    assert get_difference_counts(run_verify(pipeline)["item"]) == (0, 0, 0)
    assert "no difference." in pipeline.run_command("verify", "--repair").stdout


def test_archived_rows_are_kept(db, item_table, pipeline):
    pipeline.write_config("tables.item.archive = true")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.run_psql("TRUNCATE item; INSERT INTO item VALUES (7, 'again')")
    pipeline.wait_until_caught_up()
    RecordInjector(pipeline, "item").inject_row(id=7, label="injected")
    earlier_events = list_repair_events(pipeline, "item")
    stdout = pipeline.run_command("verify", "item", "--repair").stdout
    assert {"DIFFERS", "id=7", "repaired"} <= set(stdout.split())
    assert list_repair_events(pipeline, "item") == [*earlier_events, ("r", 7)]
    assert get_difference_counts(run_verify(pipeline)["item"]) == (0, 99, 0)


def test_an_expiring_topic_gets_no_absent_row(item_table, pipeline):
    pipeline.write_config('topics.config = { "retention.ms" = 86400000 }')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    injector = RecordInjector(pipeline, "item")
    injector.inject_record(5, None)
    injector.inject_row(id=7, label="injected")
    earlier_events = list_repair_events(pipeline, "item")
    report = run_verify(pipeline, "--repair")["item"]
    assert (get_difference_counts(report), report["missing"]["allowed"]) == ((1, 0, 0), "the topic's records expire")
    assert list_repair_events(pipeline, "item") == [*earlier_events, ("r", 7)]


def test_a_stale_table_is_repaired(db, item_table, pipeline):
    pipeline.write_config('tables.item.reload = "manual"')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("ALTER PUBLICATION pub SET TABLE item WHERE (id > 2)")
    assert run_verify(pipeline, exit_code=3)["item"]["stale"]
    assert run_verify(pipeline, "--repair")["item"]["stale"] is None
    assert sorted(list_repair_events(pipeline, "item")) == [("d", 1), ("d", 2)]
    assert_topics_match_tables(pipeline)
