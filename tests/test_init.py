"""`plan` accepts every config that `init` writes."""

import json
import random
import tomllib
from contextlib import ExitStack

import pytest

from harness.database import Database
from harness.postgres import Postgres

NAMES = [
    "plain",
    "Mixed Case",
    'quo"te',
    "dot.ted",
    "star*",
    "${var}",
    "$${var}",
    "del\x7f",
    "line\nbreak",
    "é",
    "#'\\",
]
PERSONAL_NAMES = ["email", "ssn", "Phone Number"]
KEYS = [
    ", PRIMARY KEY (id)",
    ", PRIMARY KEY (id)",
    ", PRIMARY KEY (id, {personal})",
    ", PRIMARY KEY (id) DEFERRABLE",
    ", derived int GENERATED ALWAYS AS (id + 1) STORED, PRIMARY KEY (id, derived)",
    ", derived int GENERATED ALWAYS AS (id + 1) STORED, PRIMARY KEY (id)",
    ", UNIQUE (id)",
    "",
]
IDENTITIES = [
    *[""] * 3,
    "ALTER TABLE {table} REPLICA IDENTITY FULL",
    "ALTER TABLE {table} REPLICA IDENTITY NOTHING",
    "CREATE UNIQUE INDEX {index} ON {table} (id, {personal}); ALTER TABLE {table} REPLICA IDENTITY USING INDEX {index}",
]
PUBLICATION_OPTIONS = ["publish_via_partition_root", "publish_via_partition_root = false", "publish = 'insert'"]


@pytest.fixture(params=[15, 18])
def db(request, postgres_url):
    """PostgreSQL publishes generated columns from version 18."""
    with ExitStack() as stack:
        url = postgres_url if request.param == 18 else stack.enter_context(Postgres(request.param)).url
        yield stack.enter_context(Database(url))


def quote_name(name):
    return '"' + name.replace('"', '""') + '"'


def create_random_tables(db, rng):
    """Returns each table's quoted name, and whether it is partitioned."""
    db.execute_sql("""
        CREATE TABLE no_columns (); CREATE TABLE "all*" (id int PRIMARY KEY); CREATE TABLE all_keyless (id int);
        CREATE TABLE all_personal (email text); ALTER TABLE all_personal REPLICA IDENTITY FULL
    """)
    tables = {}
    for index in range(80):
        table, personal = quote_name(f"{rng.choice(NAMES)}{index}"), quote_name(rng.choice(PERSONAL_NAMES))
        names = {"table": table, "personal": personal, "index": f"index{index}"}
        columns = f"id int NOT NULL, {personal} text NOT NULL, {quote_name(rng.choice(NAMES) + ' token')} text"
        tables[table] = rng.random() < 0.3
        partitioning = "PARTITION BY RANGE (id)" if tables[table] else ""
        db.execute_sql(f"CREATE TABLE {table} ({columns}{rng.choice(KEYS).format(**names)}) {partitioning}")
        if tables[table] and rng.random() < 0.8:
            names["table"] = f"partition{index}"
            db.execute_sql(f"CREATE TABLE partition{index} PARTITION OF {table} DEFAULT")
        db.execute_sql(rng.choice(IDENTITIES).format(**names))
    return tables


def write_and_plan(pipeline, *flags):
    """Returns the config's sections."""
    (pipeline.work_directory / "pgsluice.toml").unlink(missing_ok=True)
    pipeline.run_command("init", *flags)
    assert json.loads(pipeline.run_command("plan", "--json").stdout)["problems"] == []
    return tomllib.loads((pipeline.work_directory / "pgsluice.toml").read_text())["tables"]


def test_plan_accepts_the_config_for_generated_schemas(db, pipeline, seed):
    rng = random.Random(seed)
    tables = create_random_tables(db, rng)
    del pipeline.flags["--brokers"]
    sections = write_and_plan(pipeline)
    assert 20 < len(sections) < len(tables)
    pipeline.run_command("apply", "--yes")
    assert db.query_value("SELECT count(*) FROM pg_publication_rel") == len(sections)
    assert write_and_plan(pipeline).keys() == sections.keys()
    pipeline.run_command("plan", "--check")

    for options in PUBLICATION_OPTIONS:
        entries = [
            table + rng.choice(["", " (id)", " WHERE (id > 0)"])
            if options == "publish_via_partition_root" or not is_partitioned
            else table
            for table, is_partitioned in tables.items()
        ]
        db.execute_sql(f"DROP PUBLICATION pub; CREATE PUBLICATION pub FOR TABLE {', '.join(entries)} WITH ({options})")
        assert len(write_and_plan(pipeline)) > 10

    db.execute_sql("DROP PUBLICATION pub; CREATE PUBLICATION pub FOR ALL TABLES")
    del pipeline.flags["--publication"]
    (pipeline.work_directory / "pgsluice.toml").unlink()
    pipeline.run_command("init", "--publication", "pub")
    assert json.loads(pipeline.run_command("plan", "--json").stdout)["problems"] == []


def test_a_generated_primary_key_is_published_where_postgres_can(db, pipeline):
    db.execute_sql("CREATE TABLE item (n int, id int GENERATED ALWAYS AS (n + 1) STORED PRIMARY KEY)")
    if db.connection.info.server_version < 180000:
        pipeline.assert_command_fails("init", "table_not_publishable", "public.item")
        assert not (pipeline.work_directory / "pgsluice.toml").exists()
        return
    write_and_plan(pipeline)
    pipeline.run_command("apply", "--yes")
    db.execute_sql("INSERT INTO item VALUES (1); UPDATE item SET n = 2")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert [event.key for event in pipeline.read_events("public.item")] == [{"id": 3}]


def test_a_root_and_its_partition_get_one_section_that_names_the_archive_choice(db, pipeline):
    db.execute_sql(
        "CREATE TABLE log (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE log1 PARTITION OF log DEFAULT"
    )
    assert list(write_and_plan(pipeline, "--table", "log", "--table", "log1")) == ["public.log"]
    for text in [(pipeline.work_directory / "pgsluice.toml").read_text(), pipeline.run_command("plan").stdout]:
        assert all(part in text for part in ["archive = true", "archive = false", "stale"])
