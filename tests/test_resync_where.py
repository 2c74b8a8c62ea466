"""`resync --where` sends the published rows that match, and nothing else."""

import json

import pytest
from confluent_kafka import Producer

from harness.consistency import assert_topics_match_tables
from harness.errors import assert_error

RULES = 'tables.item = { never = ["secret"], mask.card = "redact", where = "id < 90" }\ntables.keyless = {}\n'


@pytest.fixture
def ruled_pipeline(db, pipeline):
    db.execute_sql("""
        CREATE TYPE mood AS ENUM ('good');
        CREATE FUNCTION is_small(int) RETURNS bool IMMUTABLE RETURN $1 < 5;
        CREATE TABLE item (id int PRIMARY KEY, label text, mood mood, card text, secret text);
        INSERT INTO item SELECT g, 'item ' || g, 'good', 'private', 'private' FROM generate_series(1, 100) g;
        CREATE TABLE keyless (id int); ALTER TABLE keyless REPLICA IDENTITY FULL;
        CREATE PUBLICATION pub FOR TABLE item WHERE (id < 90), keyless
    """)
    pipeline.write_config(RULES)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    return pipeline


def list_events(pipeline):
    return [(event.value["op"], event.key["id"]) for event in pipeline.read_events("public.item") if event.value]


def resync_rows(pipeline, *conditions):
    """Returns the operation and the key of each event that the resyncs have sent."""
    earlier_count = len(list_events(pipeline))
    for condition in conditions:
        pipeline.run_command("resync", "item", "--where", condition)
    pipeline.wait_until_caught_up()
    return sorted(list_events(pipeline)[earlier_count:])


def test_only_published_rows_that_match_are_sent(ruled_pipeline):
    pipeline = ruled_pipeline
    assert resync_rows(pipeline, "id > 86 OR label = 'item 3' -- comment") == [
        ("r", row_id) for row_id in (3, 87, 88, 89)
    ]
    # The division would fail on row 95, which the publication does not show.
    assert resync_rows(pipeline, "7 / (id - 95) = -1 AND item.id < 89", "-id = -1") == [("r", 1), ("r", 88)]
    assert resync_rows(pipeline, "label = 'x''); DROP TABLE item; --'") == []
    assert pipeline.get_status()["warnings"] == []

    assert resync_rows(pipeline, "1 / (id - 5) = 1") == []
    assert [(warning["code"], warning["sqlstate"]) for warning in pipeline.get_status()["warnings"]] == [
        ("resync_cancelled", "22012")
    ]
    assert "resync_cancelled" in pipeline.run_command("wait").stderr
    assert resync_rows(pipeline, "id = 6") == [("r", 6)]
    assert pipeline.get_status()["warnings"] == []


def test_a_condition_outside_the_limits_is_refused(ruled_pipeline):
    pipeline = ruled_pipeline
    reasons = {
        "secret = 'private'": '"secret"',
        "card LIKE 'private%'": '"card"',
        "id = 1 OR (false AND secret = 'private')": "is not sent",
        "item::text LIKE '%private%'": "whole row",
        "item IS NULL": "whole row",
        "(item).secret = 'private'": '"secret"',
        "ctid = '(0,1)'": "does not exist",
        "id IN (SELECT generate_series(1, 2))": "subquery",
        "random() < 0.5": "random()",
        "public.is_small(id)": "another schema",
        "public./* comment */is_small(id)": "another schema",
        "/* ' */ public.is_small(id) /* ' */": "another schema",
        "id OPERATOR(public.===) 1": "another schema",
        "mood = 'good'": "enum",
        "id = 'private'": "constant",
        "private private": "syntax error",
        "true) OR (true": "syntax error",
        "true; SELECT 'private'": "syntax error",
        "label": "boolean",
        " ": "empty",
    }
    for condition, reason in reasons.items():
        stderr = pipeline.run_command("resync", "item", "--where", condition, exit_code=2).stderr
        assert_error(stderr, "condition_invalid", "public.item", reason)
        assert "private" not in stderr
    pipeline.assert_command_fails("resync keyless --where id=1", "argument_invalid", "no key", exit_code=2)
    for flag in ("--purge", "--all"):
        pipeline.run_command("resync", "item", "--where", "true", flag, exit_code=2)


def test_the_process_checks_a_condition_against_its_own_rules(ruled_pipeline):
    pipeline = ruled_pipeline
    pipeline.kill_process()
    pipeline.run_command("resync", "item", "--where", "label = 'item 1'")
    pipeline.write_config(RULES.replace('["secret"]', '["secret", "label"], reload = "manual"'))
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert pipeline.find_log_events("resync_cancelled", table="public.item", cause='"label"')

    database = {
        "system": pipeline.database.query_value("SELECT system_identifier FROM pg_control_system()"),
        "oid": pipeline.database.query_value("SELECT oid FROM pg_database WHERE datname = current_database()"),
        "name": pipeline.database.name,
    }
    producer = Producer({"bootstrap.servers": pipeline.topics.brokers})
    for table, condition in (("item", "secret > ''"), ("item", "id = 1\0"), ("keyless", "true"), ("unknown", "true")):
        request = {"request": "resync_rows", "table": {"schema": "public", "table": table}, "database": database}
        producer.produce(f"{pipeline.name}.control", json.dumps(request | {"condition": condition}))
    assert producer.flush(30) == 0
    pipeline.wait_until_caught_up()
    assert len(pipeline.find_log_events("resync_cancelled")) == 4
    assert len(list_events(pipeline)) == 89

    # The new rule has made the table stale, and the rows that a condition selects do not change that.
    assert resync_rows(pipeline, "id = 2") == [("r", 2)]
    assert pipeline.get_status()["tables"][0]["state"] == "stale"


@pytest.mark.slow
def test_a_resync_survives_a_restart_and_a_repair(db, pipeline):
    db.execute_sql("""
        CREATE TABLE item (id int PRIMARY KEY, label text) PARTITION BY RANGE (id);
        CREATE TABLE item_1 PARTITION OF item FOR VALUES FROM (1) TO (2001);
        CREATE TABLE item_2 PARTITION OF item FOR VALUES FROM (2001) TO (4001);
        INSERT INTO item SELECT g, 'item' FROM generate_series(1, 4000) g;
        CREATE TABLE item_3 (LIKE item INCLUDING ALL); INSERT INTO item_3 VALUES (5001, 'attached');
        CREATE PUBLICATION pub FOR TABLE item WITH (publish_via_partition_root)
    """)
    pipeline.write_config("")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.write_config("load = { max_rows_per_second = 400, workers = 1 }")
    pipeline.run_command("resync", "item", "--where", "id % 2 = 0")
    pipeline.process.wait_until(lambda: len(list_events(pipeline)) > 4000, "the first matching row")
    pipeline.kill_process()
    assert not pipeline.find_log_events("row_resync_finished")
    db.execute_sql("ALTER TABLE item ATTACH PARTITION item_3 FOR VALUES FROM (5001) TO (6001)")
    pipeline.write_config("")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert set(list_events(pipeline)[4000:]) == {("r", row_id) for row_id in (*range(2, 4001, 2), 5001)}
    assert_topics_match_tables(pipeline)
