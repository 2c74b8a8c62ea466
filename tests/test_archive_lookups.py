"""If the table no longer has a row, its TOAST values and whether its key is live are looked up in the topic."""

import pytest

from harness.leaks import WITHHELD_MARKER, assert_no_leak
from harness.memory import assert_memory_bounded, start_with_memory_limit
from harness.records import HMAC_KEY, compute_hmac, replay_topics, to_envelope

TOAST_LENGTH = 3000


def create_table(db, name, columns, suffix=""):
    """Creates a table whose text columns keep values of `TOAST_LENGTH` characters out of line."""
    definitions = ", ".join(f"{column} text STORAGE EXTERNAL" for column in columns)
    db.execute_sql(f"CREATE TABLE {name} (id int PRIMARY KEY, n int, {definitions}) {suffix}")


def load_and_stop(pipeline, config):
    pipeline.env["PGSLUICE_HMAC_KEY"] = HMAC_KEY
    pipeline.write_config(config)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.terminate_process()


def replay_after_restart(pipeline):
    """Returns the replayed rows of each topic."""
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    return replay_topics(pipeline)


@pytest.mark.parametrize("message_format", ["envelope", "flat"])
def test_an_update_before_a_truncate_keeps_its_large_values(db, pipeline, message_format):
    create_table(db, "doc", ["body", "token", "card"])
    body, token, card = (letter * TOAST_LENGTH for letter in "btc")
    db.execute_sql("INSERT INTO doc SELECT id, 0, id || %s, %s, %s FROM generate_series(1, 40) id", body, token, card)
    db.execute_sql("CREATE PUBLICATION pub FOR TABLE doc")
    masks = 'mask = { token = "hmac", card = "last:4" }'
    pipeline.env["PGSLUICE_HMAC_KEY"] = HMAC_KEY
    pipeline.write_config(f'[tables.doc]\narchive = true\npartitions = 3\nformat = "{message_format}"\n{masks}')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql(f"""
        UPDATE doc SET n = 1;
        UPDATE doc SET id = 101 WHERE id = 1;
        UPDATE doc SET body = 'new' || body WHERE id = 2;
        INSERT INTO doc VALUES (41, 1, '41{body}', '{token}', '{card}');
        DELETE FROM doc WHERE id = 3;
        UPDATE doc SET n = 2;
        TRUNCATE doc
    """)
    pipeline.wait_until_caught_up()
    prefixes = {101: "1", 2: "new2"} | {key: str(key) for key in range(4, 42)}
    assert {row["id"]: row for row in replay_topics(pipeline)["public.doc"]} == {
        key: {"id": key, "n": 2, "body": prefix + body, "token": compute_hmac(token), "card": "****cccc"}
        for key, prefix in prefixes.items()
    }


def test_a_backlog_keeps_large_values_through_changes_of_rules_and_partitions(db, pipeline):
    create_table(db, "doc", ["body", "title", "token", "card", "secret"])
    create_table(db, "event", ["body"], "PARTITION BY RANGE (id)")
    value = "v" * TOAST_LENGTH
    db.execute_sql(f"""
        INSERT INTO doc VALUES (1, 0, '{value}', 'title{value}', '{value}', '{value}', '{value}');
        CREATE TABLE event_1 PARTITION OF event FOR VALUES FROM (0) TO (10);
        INSERT INTO event VALUES (1, 0, '{value}');
        CREATE TABLE note (id int, tenant text, n int, body text STORAGE EXTERNAL, PRIMARY KEY (id, tenant));
        INSERT INTO note VALUES (1, 'a', 0, '{value}'), (2, 'a', 0, '{value}');
        CREATE PUBLICATION pub FOR TABLE doc, event, note WITH (publish_via_partition_root)
    """)
    sections = '[tables.event]\n[tables.note]\narchive = true\ntopic = "{name}.{tenant}.{table}"\n'
    sections += "[tables.doc]\narchive = true\n"
    load_and_stop(pipeline, sections + 'mask = { card = "redact" }')
    db.run_psql(f"""
        UPDATE doc SET n = 1;
        UPDATE event SET n = 1;
        DROP TABLE event_1;
        CREATE TABLE event_2 PARTITION OF event FOR VALUES FROM (10) TO (20);
        INSERT INTO event VALUES (11, 0, '{value}');
        UPDATE event SET n = 1;
        DROP TABLE event_2;
        UPDATE note SET n = 1, tenant = CASE id WHEN 1 THEN 'a' ELSE 'b' END;
        TRUNCATE doc, note;
    """)
    pipeline.write_config(sections + 'mask = { token = "hmac", card = "hmac" }\nnever = ["secret"]')
    topics = replay_after_restart(pipeline)
    # The redacted `card` cannot be given its new mask.
    assert topics["public.doc"] == [
        {"id": 1, "n": 1, "body": value, "title": "title" + value, "token": compute_hmac(value), "card": None}
    ]
    assert topics["public.event"] == [{"id": key, "n": 1, "body": value} for key in (1, 11)]
    assert topics["a.note"] == [{"id": 1, "tenant": "a", "n": 1, "body": value}]
    assert topics["b.note"] == [{"id": 2, "tenant": "b", "n": 1, "body": None}]


def test_updates_before_an_unpublished_delete_keep_large_values_in_bounded_memory(db, pipeline):
    db.execute_sql("""
        CREATE TABLE doc (id int PRIMARY KEY, n int, body text);
        INSERT INTO doc SELECT id, 0, id || repeat('v', 1000000) FROM generate_series(1, 30) id;
        CREATE PUBLICATION pub FOR TABLE doc WITH (publish = 'insert, update')
    """)
    load_and_stop(pipeline, "")
    db.run_psql("ALTER TABLE doc RENAME body TO content; UPDATE doc SET n = 1; DELETE FROM doc")
    start_with_memory_limit(pipeline)
    pipeline.wait_until_caught_up()
    assert_memory_bounded(pipeline)
    rows = replay_topics(pipeline)["public.doc"]
    complete_keys = {row["id"] for row in rows if (row["n"], row["content"]) == (1, f"{row['id']}{'v' * 1000000}")}
    assert complete_keys == set(range(1, 31))


def test_a_skipped_delete_is_sent_if_its_key_is_live_and_no_sweep_follows(db, pipeline):
    marker = WITHHELD_MARKER.decode()
    db.execute_sql(f"""
        CREATE TABLE doc (id text PRIMARY KEY, tenant text, region text, note text);
        ALTER TABLE doc REPLICA IDENTITY FULL;
        INSERT INTO doc SELECT id, 'a', 'eu', 'note' FROM generate_series(1, 5) id;
        INSERT INTO doc VALUES ('{marker}', 'a', 'us', 'note'), ('6', '{marker}', 'us', 'note');
        CREATE PUBLICATION pub FOR TABLE doc WHERE (region = 'eu')
    """)
    load_and_stop(
        pipeline, """[tables.doc]\narchive = true\ntopic = "{name}.{tenant}.{table}"\nwhere = "region = 'eu'" """
    )
    db.run_psql(f"""
        ALTER PUBLICATION pub SET TABLE doc;
        UPDATE doc SET note = '{marker}', region = 'us' WHERE id = '1';
        DELETE FROM doc WHERE region = 'us';
        UPDATE doc SET id = '20' WHERE id = '2';
        UPDATE doc SET tenant = 'b' WHERE id = '3';
        UPDATE doc SET note = 'updated' WHERE id = '4';
        INSERT INTO doc VALUES ('1', 'a', 'us', 'note');
        DELETE FROM doc WHERE id = '1';
        ALTER PUBLICATION pub SET TABLE doc WHERE (region = 'eu');
    """)
    topics = replay_after_restart(pipeline)
    assert {topic: [row["id"] for row in rows] for topic, rows in topics.items()} == {
        "a.doc": ["20", "4", "5"],
        "b.doc": ["3"],
    }
    values = (to_envelope(event.value) for event in pipeline.read_events("a.doc") if event.value)
    assert [value["before"] for value in values if value["op"] == "d"] == [
        {"id": key, "tenant": None, "region": None, "note": None} for key in "123"
    ]
    assert_no_leak(pipeline)


def test_a_delete_that_cannot_be_routed_is_sent_if_no_sweep_follows(db, pipeline):
    db.execute_sql("""
        CREATE TABLE renamed (id int PRIMARY KEY);
        CREATE TABLE doc (id int PRIMARY KEY, tenant text);
        ALTER TABLE doc REPLICA IDENTITY FULL;
        INSERT INTO renamed VALUES (1), (2);
        INSERT INTO doc VALUES (1, 'a'), (2, 'b'), (3, 'b');
        CREATE PUBLICATION pub FOR TABLE renamed, doc
    """)
    tenant_topic = 'topic = "{name}.{tenant}.{table}"'
    load_and_stop(pipeline, f"[tables.renamed]\narchive = true\n[tables.doc]\narchive = true\n{tenant_topic}")
    db.run_psql("""
        ALTER TABLE renamed RENAME TO temporary_name;
        DELETE FROM temporary_name WHERE id = 1;
        ALTER TABLE temporary_name RENAME TO renamed;
        ALTER TABLE doc REPLICA IDENTITY DEFAULT;
        DELETE FROM doc WHERE id = 2;
        ALTER TABLE doc REPLICA IDENTITY FULL;
        TRUNCATE renamed, doc;
    """)
    assert {topic: [row["id"] for row in rows] for topic, rows in replay_after_restart(pipeline).items()} == {
        "public.renamed": [2],
        "a.doc": [1],
        "b.doc": [3],
    }


def test_an_update_before_a_drop_keeps_its_large_value_by_default(db, pipeline):
    create_table(db, "doc", ["body"])
    create_table(db, "event", ["body"], "PARTITION BY RANGE (id)")
    body = "b" * TOAST_LENGTH
    db.execute_sql(f"""
        CREATE TABLE event_1 PARTITION OF event FOR VALUES FROM (0) TO (10);
        INSERT INTO doc VALUES (1, 0, '{body}');
        INSERT INTO event VALUES (1, 0, '{body}');
        CREATE PUBLICATION pub FOR TABLE doc, event
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("UPDATE doc SET n = 1; UPDATE event SET n = 1; DROP TABLE doc, event_1")
    pipeline.wait_until_caught_up()
    expected_rows = [{"id": 1, "n": 1, "body": body}]
    assert replay_topics(pipeline) == {"public.doc": expected_rows, "public.event_1": expected_rows}
