"""The conditions that startup refuses or tolerates, and the mends that it prints."""

import re

from harness.consistency import assert_topics_match_tables
from harness.database import Database
from harness.errors import assert_error
from harness.pipeline import Pipeline
from harness.proxy import ProxiedConnection, Proxy
from harness.records import replay_topics


class VersionProxy(Proxy):
    """While `is_upgraded` is true, new connections report PostgreSQL 19."""

    is_upgraded = False

    def _receive_response(self, connection: ProxiedConnection) -> bytes:
        response = super()._receive_response(connection)
        return re.sub(rb"(?<=server_version\0)\d\d", b"19", response) if self.is_upgraded else response


def test_an_untested_major_version_is_refused_unless_the_config_allows_it(db, item_table, pipeline, postgres_url):
    with VersionProxy(int(postgres_url.rsplit(":", 1)[1])) as proxy:
        pipeline.flags["--postgres"] = f"postgres://postgres@{proxy.address}/{db.name}?sslmode=disable"
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        proxy.is_upgraded = True
        proxy.reset_connections()
        pipeline.wait_for_state("blocked", code="postgres_version_unsupported", cause="PostgreSQL 19")
        pipeline.kill_process()
        for command in ("run", "verify", "plan", "apply --yes", "init", "resync item"):
            pipeline.assert_command_fails(command, "postgres_version_unsupported", "allow_untested_version")

        pipeline.write_config("postgres.allow_untested_version = true")
        db.execute_sql("DELETE FROM item WHERE id = 1")
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        assert_topics_match_tables(pipeline)


def test_names_that_are_not_utf8_matter_only_once_they_are_published(db, postgres_url, brokers):
    options = "ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0"
    with Database(postgres_url, options=options) as ascii_db, Pipeline(ascii_db, brokers) as pipeline:

        def execute_with_latin1_name(template):
            ascii_db.execute_sql(
                rf"DO $$BEGIN EXECUTE format($sql${template}$sql$, E'{ascii_db.name}_r\351sum\351'); END$$"
            )

        ascii_db.execute_sql('CREATE TABLE "größe" (id int PRIMARY KEY, "maß" text); INSERT INTO "größe" VALUES (1)')
        ascii_db.execute_sql("CREATE TABLE item (id int PRIMARY KEY, label text); INSERT INTO item VALUES (1, 'a')")
        execute_with_latin1_name("""
            CREATE SCHEMA %1$I; CREATE TABLE %1$I.plain (id int PRIMARY KEY);
            CREATE TABLE %1$I (%1$I int PRIMARY KEY); CREATE UNLOGGED TABLE %1$I.unlogged ();
            CREATE TYPE %1$I.%1$I AS ENUM (%1$L); CREATE UNIQUE INDEX %1$s_index ON item (label);
            CREATE PUBLICATION %1$I FOR TABLE item, %1$I; CREATE PUBLICATION pub FOR TABLE item, "größe";
            CREATE ROLE %1$I; ALTER TABLE %1$I OWNER TO %1$I; ALTER PUBLICATION %1$I OWNER TO %1$I
        """)
        try:
            pipeline.start_process()
            pipeline.wait_until_caught_up()
            ascii_db.execute_sql("UPDATE item SET label = 'b'")
            pipeline.run_command("resync", "item")
            pipeline.wait_until_caught_up()
            topics = replay_topics(pipeline)
            assert topics.pop("public.item") == [{"id": 1, "label": "b"}]
            assert list(topics.values()) == [[{"id": 1, "ma_": None}]]
            for command in ("status --check", "verify", "plan", "init"):
                pipeline.run_command(*command.split())
            # A UTF8 database sees the same role.
            role = f"(SELECT oid FROM pg_roles WHERE rolname ~ '^{ascii_db.name}_r')"
            db.execute_sql("CREATE TABLE other (id int PRIMARY KEY)")
            db.execute_sql(f"UPDATE pg_class SET relowner = {role} WHERE relname = 'other'")
            with Pipeline(db, brokers) as utf8_pipeline:
                utf8_pipeline.run_command("init")
            execute_with_latin1_name("ALTER PUBLICATION pub ADD TABLE %I")
            pipeline.wait_until_blocked("identifier_encoding_invalid", "UTF-8")
        finally:
            execute_with_latin1_name("DROP OWNED BY %1$I CASCADE; DROP ROLE %1$I")


def test_a_partition_without_an_identity_stops_only_a_first_start(db, pipeline):
    db.run_psql("""
        CREATE TABLE event (id int) PARTITION BY LIST (id); CREATE TABLE event_1 PARTITION OF event FOR VALUES IN (1);
        ALTER TABLE event REPLICA IDENTITY FULL;
        CREATE PUBLICATION pub FOR TABLE event WITH (publish_via_partition_root);
    """)
    pipeline.assert_command_fails("run --until-caught-up", "publication_breaks_writes", "public.event_1")
    db.execute_sql("ALTER TABLE event_1 REPLICA IDENTITY FULL")
    pipeline.run_command("run", "--until-caught-up")
    db.execute_sql("CREATE TABLE event_2 PARTITION OF event FOR VALUES IN (2); INSERT INTO event VALUES (1), (2)")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert pipeline.find_log_events("publication_breaks_writes", cause="public.event_2")
    assert replay_topics(pipeline) == {"public.event": [{"id": 1}, {"id": 2}]}


def test_the_mends_of_a_first_run_are_complete_and_work(db, pipeline, role):
    del pipeline.flags["--publication"]
    for table in ("orders", "log"):
        db.execute_sql(f"CREATE TABLE {table} (id int PRIMARY KEY, note text); ALTER TABLE {table} OWNER TO {role}")

    def get_startup_error(*arguments, exit_code=1):
        return pipeline.run_command("run", "--until-caught-up", *arguments, exit_code=exit_code).stderr

    db.execute_sql(f"ALTER ROLE {role} NOREPLICATION")
    stderr = get_startup_error("--table", "orders")
    for statement in (f'ALTER ROLE "{role}" REPLICATION;', f'GRANT CREATE ON DATABASE "{db.name}" TO "{role}";'):
        assert_error(stderr, "privilege_missing", statement)
        db.execute_sql(statement)
    pipeline.run_command("run", "--until-caught-up", "--table", "orders")

    stderr = get_startup_error("--table", "ordres")
    assert (stderr.count("public.ordres"), stderr.count("public.orders")) == (1, 1), stderr
    assert_error(stderr, "table_not_publishable", "the nearest name is public.orders")
    stderr = get_startup_error("--table", "log")
    db.execute_sql(re.findall(r"ALTER PUBLICATION[^;]*", stderr)[0] + "; INSERT INTO log VALUES (1)")
    pipeline.run_command("run", "--until-caught-up")
    assert list(pipeline.topics.read_messages("public.log"))

    pipeline.write_config('tables.orders.mask.note = "hmac"')
    assert_error(get_startup_error(exit_code=2), "hmac_key_invalid", "no HMAC key")
    pipeline.env["PGSLUICE_HMAC_KEY"] = "short"
    assert_error(get_startup_error(exit_code=2), "hmac_key_invalid", "too short")
