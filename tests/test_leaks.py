"""Every withheld row and column contains the word `private`, which must occur in no output."""

import pytest

from harness.database import Database
from harness.leaks import assert_no_leak
from harness.pipeline import Pipeline
from harness.postgres import Postgres
from harness.records import HMAC_KEY, compute_hmac, read_records, replay_topics, select_rows, sort_rows, to_envelope

REPORT_COMMANDS = ("status", "status --json", "tail", "tail --json", "verify", "verify --json", "plan")
# Large and incompressible, so that it is stored out of line and pgoutput omits it from an update.
TOAST_TEXT = "(SELECT string_agg(md5(g::text), '') FROM generate_series(1, 200) g)"


def configure_tracing(pipeline, config):
    pipeline.env |= {"PGSLUICE_LOG": "trace", "PGSLUICE_HMAC_KEY": HMAC_KEY}
    pipeline.write_config(config)


def run_script(pipeline, script, is_backlog):
    if is_backlog:
        pipeline.kill_process()
    pipeline.database.run_psql(script)
    if is_backlog:
        pipeline.start_process()
    pipeline.wait_until_caught_up()


@pytest.mark.parametrize(
    ("message_format", "is_backlog"),
    [("envelope", False), ("envelope", True), ("flat", False)],
    ids=["live", "backlog", "flat"],
)
def test_rules_hold_through_writes_and_migrations(db, pipeline, message_format, is_backlog):
    db.run_psql(f"""
        CREATE TABLE server (id int PRIMARY KEY, shown bool NOT NULL, body text, n int, secret text);
        CREATE UNIQUE INDEX identity ON server (id, shown);
        ALTER TABLE server REPLICA IDENTITY USING INDEX identity;
        INSERT INTO server VALUES (1, true, {TOAST_TEXT}, 0, 'private'), (2, false, 'private', 0, 'private'),
            (3, true, {TOAST_TEXT}, 0, 'private');

        CREATE TABLE bridge (id int PRIMARY KEY, note text, secret text, grid text[], card text, tags text[]);
        ALTER TABLE bridge REPLICA IDENTITY FULL;
        ALTER TABLE bridge ALTER secret SET DEFAULT 'private', ALTER grid SET DEFAULT '{{{{private}},{{private}}}}',
            ALTER card SET DEFAULT 'private-1234', ALTER tags SET DEFAULT '{{{{private}},{{private}}}}';
        INSERT INTO bridge VALUES (1, 'a'), (2, 'b');

        CREATE TABLE signed (id text PRIMARY KEY, n int, essay text, secret text);
        INSERT INTO signed SELECT 'private' || g, 0, 'private' || {TOAST_TEXT}, 'private' || {TOAST_TEXT}
        FROM generate_series(1, 3) g;

        CREATE TABLE keyless (n int, secret text DEFAULT 'private');
        ALTER TABLE keyless REPLICA IDENTITY FULL;
        INSERT INTO keyless VALUES (1), (1), (2);

        CREATE TABLE plain (id int PRIMARY KEY, note text, secret text);
        CREATE PUBLICATION pub FOR TABLE server (id, shown, body, n) WHERE (shown), bridge, signed, keyless, plain;
    """)
    configure_tracing(
        pipeline,
        """
        [tables]
        server = { never = ["secret"], where = "shown" }
        bridge = { never = ["secret", "grid"], mask = { card = "last:4", tags = "redact" } }
        signed = { columns = ["id", "n", "essay"], mask = { id = "hmac", essay = "hmac" } }
        keyless = { never = ["secret"] }
        plain = {}
        """
        f'[messages]\nformat = "{message_format}"',
    )
    pipeline.start_process()
    pipeline.wait_until_caught_up()

    def assert_rows_match(bridge_columns):
        topics = replay_topics(pipeline)
        assert topics["public.server"] == select_rows(pipeline, "SELECT id, shown, body, n FROM server WHERE shown")
        assert topics["public.keyless"] == select_rows(pipeline, "SELECT n FROM keyless")
        assert topics["public.bridge"] == select_rows(
            pipeline, f"SELECT {bridge_columns}, '[redacted]' AS tags FROM bridge"
        )
        rows = select_rows(pipeline, "SELECT id, n, essay FROM signed")
        assert topics["public.signed"] == sort_rows(
            [row | {column: compute_hmac(row[column]) for column in ("id", "essay")} for row in rows]
        )
        assert "public.plain" not in topics

    writes = """
        UPDATE server SET n = 1;
        UPDATE server SET shown = false, body = 'private' WHERE id = 3;
        INSERT INTO server VALUES (4, false, 'private', 0, 'private');
        DELETE FROM server WHERE id = 2;
        INSERT INTO bridge VALUES (3, 'c'); UPDATE bridge SET note = 'd' WHERE id = 1; DELETE FROM bridge WHERE id = 2;
        UPDATE signed SET n = 1; DELETE FROM signed WHERE id = 'private2';
        UPDATE signed SET id = 'private4' WHERE id = 'private3';
        UPDATE keyless SET n = 3 WHERE n = 2; INSERT INTO keyless VALUES (4); DELETE FROM keyless WHERE n = 1;
    """
    run_script(pipeline, writes, is_backlog)
    assert_rows_match("id, note, '****1234' AS card")
    assert any(event.value and to_envelope(event.value)["reread"] for event in pipeline.read_events("public.signed"))

    columns = """
        ALTER TABLE bridge RENAME secret TO moved; ALTER TABLE bridge RENAME card TO pan;
        INSERT INTO bridge VALUES (4, 'e');
        ALTER TABLE bridge ADD added text DEFAULT 'private'; ALTER TABLE keyless ADD added text DEFAULT 'private';
        INSERT INTO bridge VALUES (5, 'f'); INSERT INTO keyless VALUES (5);
        ALTER TABLE signed RENAME n TO swap; ALTER TABLE signed RENAME secret TO n;
        INSERT INTO signed VALUES ('private5', 5, 'private', 'private');
        ALTER TABLE signed RENAME n TO secret; ALTER TABLE signed RENAME swap TO n;
        UPDATE signed SET n = n + 1;
    """
    run_script(pipeline, columns, is_backlog)
    assert_rows_match("id, note, '****1234' AS pan")

    # The swap is in one transaction, so that no catalog poll can see it.
    swap = "ALTER TABLE plain RENAME TO swap; ALTER TABLE bridge RENAME TO plain; ALTER TABLE swap RENAME TO bridge;"
    tables = f"""
        BEGIN; {swap} INSERT INTO plain VALUES (6, 'g'); {swap} COMMIT;
        BEGIN;
        CREATE TABLE heir (moved text, added text, tags text[], id int PRIMARY KEY, note text, pan text, grid text[]);
        ALTER TABLE heir DROP tags, ADD tags text[];
        INSERT INTO heir (id, note, pan, tags, moved, added) SELECT id, note, pan, tags, moved, added FROM bridge;
        ALTER PUBLICATION pub ADD TABLE heir;
        UPDATE heir SET note = 'h' WHERE id = 1;
        ALTER TABLE bridge RENAME TO retired; ALTER TABLE heir RENAME TO bridge;
        COMMIT;
        INSERT INTO retired VALUES (7, 'i'); UPDATE bridge SET note = 'j' WHERE id = 3;
        TRUNCATE signed; INSERT INTO signed VALUES ('private6', 6, 'private', 'private');
    """
    run_script(pipeline, tables, is_backlog)
    assert_rows_match("id, note, '****1234' AS pan")
    assert {row["id"] for row in replay_topics(pipeline)["public.retired"]} == {1, 3, 4, 5, 6, 7}
    pipeline.run_command("verify")
    assert_no_leak(pipeline, dict.fromkeys(REPORT_COMMANDS, "public.server"))


@pytest.mark.parametrize("via_root", [True, False], ids=["root", "leaves"])
def test_rules_cover_attached_and_detached_partitions(db, pipeline, via_root):
    db.run_psql(f"""
        CREATE TABLE tree (id int PRIMARY KEY, note text, secret text DEFAULT 'private') PARTITION BY LIST (id);
        CREATE TABLE tree_1 PARTITION OF tree FOR VALUES IN (1, 11);
        INSERT INTO tree VALUES (1, 'a');
        CREATE PUBLICATION pub FOR ALL TABLES WITH (publish_via_partition_root = {via_root});
    """)
    configure_tracing(pipeline, 'tables.tree.never = ["secret"]')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    for row_id, is_backlog in ((2, False), (4, True)):
        script = f"""
            CREATE TABLE tree_{row_id} PARTITION OF tree FOR VALUES IN ({row_id});
            CREATE TABLE tree_{row_id + 1} (secret text, note text, id int PRIMARY KEY);
            INSERT INTO tree_{row_id + 1} VALUES ('private', 'b', {row_id + 1});
            ALTER TABLE tree ATTACH PARTITION tree_{row_id + 1} FOR VALUES IN ({row_id + 1});
            INSERT INTO tree VALUES ({row_id}, 'c'); UPDATE tree SET note = note || '.';
        """
        run_script(pipeline, script, is_backlog)
    rows = [row for rows in replay_topics(pipeline).values() for row in rows]
    assert sort_rows(rows) == select_rows(pipeline, "SELECT id, note FROM tree")

    run_script(
        pipeline, "ALTER TABLE tree DETACH PARTITION tree_1; INSERT INTO tree_1 VALUES (11, 'd', 'private')", False
    )
    run_script(pipeline, "UPDATE tree_1 SET note = 'e'", True)
    assert pipeline.find_log_events("table_held", table="public.tree_1")
    pipeline.write_config('tables.tree.never = ["secret"]\ntables.tree_1.never = ["secret"]\ntables.other = {}')
    pipeline.wait_until_caught_up()
    assert replay_topics(pipeline)["public.tree_1"] == select_rows(pipeline, "SELECT id, note FROM tree_1")

    script = """
        CREATE TABLE other (LIKE tree INCLUDING INDEXES) PARTITION BY LIST (id);
        ALTER TABLE other ATTACH PARTITION tree_1 DEFAULT; UPDATE other SET note = 'f';
    """
    db.run_psql(script)
    if via_root:
        pipeline.wait_until_blocked("partition_rules_bypassed", "public.tree_1", exit_code=2)
        pipeline.write_config('tables.tree.never = ["secret"]\ntables.other.never = ["secret"]')
    pipeline.wait_until_caught_up()
    topic = "public.other" if via_root else "public.tree_1"
    assert replay_topics(pipeline)[topic] == select_rows(pipeline, "SELECT id, note FROM other")
    # Via the root, the detached partition has made `tree` stale.
    assert_no_leak(pipeline, dict.fromkeys(("status", "verify"), topic), exit_codes={"verify": 3 if via_root else 0})


def test_rules_apply_to_a_backlog_that_was_written_before_them(db, pipeline):
    db.run_psql("""
        CREATE TABLE person (id int PRIMARY KEY, note text, secret text, card text);
        CREATE TABLE region (id int PRIMARY KEY, note text);
        CREATE PUBLICATION pub FOR TABLE person, region;
    """)
    configure_tracing(pipeline, "")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.kill_process()
    db.run_psql("""
        INSERT INTO person VALUES (1, 'a', 'private', 'private');
        INSERT INTO region VALUES (1, 'a'), (101, 'private');
        ALTER PUBLICATION pub SET TABLE person (id, note, card), region WHERE (id < 100);
    """)
    pipeline.write_config("""
        tables.person = { never = ["secret"], mask.card = "redact" }
        tables.region.where = "id < 100"
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()

    # The writer begins under the unfiltered publication, and commits after the filter is restored.
    with db.open_connection() as writer:
        db.execute_sql("ALTER PUBLICATION pub SET TABLE person, region")
        db.execute_sql("INSERT INTO region VALUES (2, 'b'), (102, 'private'); UPDATE person SET note = 'b'")
        writer.execute("BEGIN; INSERT INTO region VALUES (3, 'c'), (103, 'private')")
        pipeline.wait_until_blocked("filter_not_enforced", "public.region")
        db.execute_sql(
            "DELETE FROM region WHERE id = 1; ALTER PUBLICATION pub SET TABLE person, region WHERE (id < 100)"
        )
        pipeline.run_command("wait", "--timeout", "2", exit_code=1)
        writer.execute("COMMIT")
    pipeline.wait_until_caught_up()
    assert replay_topics(pipeline) == {
        "public.person": [{"id": 1, "note": "b", "card": "[redacted]"}],
        "public.region": [{"id": 2, "note": "b"}, {"id": 3, "note": "c"}],
    }
    assert_no_leak(pipeline, dict.fromkeys(("status", "verify"), "public.region"))


def test_errors_contain_no_row_value(db, pipeline):
    db.run_psql("""
        CREATE TABLE large (id int PRIMARY KEY, body text, secret text DEFAULT 'private');
        CREATE TABLE odd (id text[] PRIMARY KEY, secret text DEFAULT 'private');
        CREATE TABLE parsed (id text PRIMARY KEY);
        CREATE PUBLICATION pub FOR TABLE large, odd, parsed WHERE (cardinality(parse_ident(id)) > 0);
    """)
    rules = 'tables.large.never = ["secret"]\ntables.odd.never = ["secret"]\n'
    configure_tracing(pipeline, rules + 'kafka.properties."message.max.bytes" = 100000')
    pipeline.start_process()
    pipeline.wait_until_caught_up()

    def assert_statement_blocks(statement, code, *identifiers):
        db.execute_sql(statement)
        assert "private" not in pipeline.wait_until_blocked(code, *identifiers)

    assert_statement_blocks("INSERT INTO large VALUES (1, 'small'), (2, repeat('private', 30000))", "record_too_large")
    pipeline.write_config(rules := rules + 'tables.large.mask.body = "redact"\n')
    pipeline.wait_until_caught_up()
    assert_statement_blocks("INSERT INTO odd VALUES ('{{private},{private}}')", "key_value_unfit")
    pipeline.write_config(rules + 'tables.odd.mask.id = "hmac"')
    pipeline.run_command("resync", "odd", "--purge")
    pipeline.wait_until_caught_up()
    assert replay_topics(pipeline)["public.odd"] == [{"id_2": compute_hmac("{{private},{private}}")}]
    assert_statement_blocks("INSERT INTO parsed VALUES ('private!')", "postgres_statement_failed", "22023")
    commands = {"status": "22023", "status --json": "22023", "tail": "public.large", "plan": "public.large"}
    assert_no_leak(pipeline, commands, is_blocked=True)


def test_rules_hold_through_a_pause_and_a_resync_of_matching_rows(db, pipeline):
    db.run_psql("""
        CREATE TABLE person (id int PRIMARY KEY, note text, secret text DEFAULT 'private', card text DEFAULT 'private');
        INSERT INTO person VALUES (1, 'a'), (2, 'b'), (101, 'private');
        CREATE PUBLICATION pub FOR TABLE person WHERE (id < 100);
    """)
    rules = 'tables.person = { never = ["secret"], mask.card = "redact", where = "id < 100" }'
    configure_tracing(pipeline, rules)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.run_command("pause", "person")
    pipeline.wait_until_caught_up()
    # Without its filter the table would block the pipeline, so it keeps its stored definition.
    script = """
        ALTER PUBLICATION pub SET TABLE person; INSERT INTO person VALUES (3, 'c'), (102, 'private');
        ALTER TABLE person RENAME secret TO moved; ALTER TABLE person RENAME card TO pan;
        ALTER TABLE person ADD added text DEFAULT 'private'; UPDATE person SET note = note || '.';
    """
    run_script(pipeline, script, False)
    run_script(pipeline, "INSERT INTO person VALUES (103, 'private')", True)
    pipeline.assert_command_fails("resume person", "filter_not_enforced", "stays paused")
    pipeline.write_config("tables.person = {}")
    pipeline.wait_until_blocked("rules_lost", exit_code=2)
    pipeline.write_config(rules)
    pipeline.kill_process()
    db.run_psql("INSERT INTO person VALUES (104, 'private'); ALTER PUBLICATION pub SET TABLE person WHERE (id < 100)")
    pipeline.run_command("resume", "person")
    pipeline.start_process()
    pipeline.wait_until_caught_up()

    # The server's message for the last condition quotes a part of it.
    conditions = ("id > 100 OR note = 'sensitive'", "id = 1 OR note = 'sensitive'", "note ~ (note || '(sensitive')")
    outputs = [pipeline.run_command("resync", "person", "--where", condition).stdout for condition in conditions]
    pipeline.wait_until_caught_up()
    expected_rows = select_rows(pipeline, "SELECT id, note, '[redacted]' AS pan FROM person WHERE id < 100")
    assert replay_topics(pipeline) == {"public.person": expected_rows}
    assert_no_leak(pipeline, dict.fromkeys(REPORT_COMMANDS, "public.person") | {"status": "resync_cancelled"})
    outputs += [pipeline.read_log(), pipeline.run_command("wait").stderr, str(pipeline.get_status())]
    outputs += [pipeline.fetch_page(path)[1] for path in ("/status", "/metrics")]
    outputs.append(str(db.query_value("SELECT array_agg(application_name) FROM pg_stat_activity")))
    assert not [output for output in outputs if "sensitive" in output]
    records = read_records(pipeline, "read_uncommitted", include_internal=True)
    assert {record.topic() for record in records if b"sensitive" in (record.value() or b"")} == {
        f"{pipeline.name}.control"
    }


def test_only_logical_messages_with_a_configured_prefix_are_sent(db, pipeline, item_table):
    configure_tracing(pipeline, 'outbox.prefixes = ["order"]\nkafka.properties."message.max.bytes" = 100000')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    script = """
        SELECT pg_logical_emit_message(transactional, prefix, 'private')
        FROM unnest(ARRAY[true, false]) transactional, unnest('{private,order.private,orde,Order,""}'::text[]) prefix;
        BEGIN; SELECT pg_logical_emit_message(true, 'order', 'private'); ROLLBACK;
        BEGIN;
        SAVEPOINT undone; SELECT pg_logical_emit_message(true, 'order', 'private'); ROLLBACK TO undone;
        SELECT pg_logical_emit_message(true, 'order', 'placed');
        COMMIT;
    """
    for is_backlog in (False, True):
        run_script(pipeline, script, is_backlog)
    assert [event.value["content"] for event in pipeline.read_events("outbox")] == [b"placed"] * 2

    db.execute_sql("SELECT pg_logical_emit_message(true, 'order', repeat('private', 30000))")
    assert "private" not in pipeline.wait_until_blocked("record_too_large")
    commands = {"status": "blocked", "status --json": "blocked", "tail": "placed", "tail --outbox --json": "order"}
    assert_no_leak(pipeline, commands | {"plan": "public.item"}, is_blocked=True)


def test_never_works_on_13_and_invalid_utf8_is_not_leaked(brokers):
    with Postgres(13) as server:
        with Database(server.url, "template") as template:
            template.execute_sql("UPDATE pg_database SET encoding = 0 WHERE datname = 'template1'")  # SQL_ASCII
        with Database(server.url) as db, Pipeline(db, brokers) as pipeline:
            db.run_psql("""
                CREATE TABLE person (id int PRIMARY KEY, note text, secret text DEFAULT 'private');
                ALTER TABLE person REPLICA IDENTITY FULL;
                INSERT INTO person VALUES (1, 'a'), (2, 'b');
                CREATE PUBLICATION pub FOR TABLE person;
            """)
            configure_tracing(pipeline, 'tables.person.where = "id > 1"')
            pipeline.assert_command_fails("run", "filter_not_enforced", "PostgreSQL 15")
            pipeline.write_config('tables.person.never = ["secret"]')
            pipeline.start_process()
            pipeline.wait_until_caught_up()
            script = """
                UPDATE person SET note = 'c' WHERE id = 1; DELETE FROM person WHERE id = 2;
                ALTER TABLE person RENAME secret TO moved; INSERT INTO person VALUES (3, 'd');
            """
            run_script(pipeline, script, False)
            assert replay_topics(pipeline) == {"public.person": [{"id": 1, "note": "c"}, {"id": 3, "note": "d"}]}
            db.execute_sql(r"INSERT INTO person VALUES (4, 'e', convert_from('private\377', 'SQL_ASCII'))")
            pipeline.wait_until_blocked("postgres_encoding_invalid", "UTF-8")
            assert_no_leak(pipeline, {"status": "UTF-8", "tail": "public.person"}, is_blocked=True)
