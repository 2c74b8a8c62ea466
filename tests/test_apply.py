"""`apply` either refuses with a reason, or keeps the application's writes working and publishes only what is set."""

import itertools
import json
import signal
import subprocess
import threading
from contextlib import contextmanager

import psycopg
import pytest

from harness.database import Database
from harness.errors import assert_error
from harness.pipeline import BINARY
from harness.postgres import Postgres
from harness.process import wait_until

COLUMNS = "id int NOT NULL, region varchar(8) NOT NULL, consent bool, secret text, v int"
INSERT_PREFIX = "INSERT INTO t (id, region, consent, secret, v) VALUES "

# Each value has the table's constraints, and the statements to run on each leaf table.
IDENTITIES = {
    "primary key": (", PRIMARY KEY (id)", ""),
    "deferrable key": (", PRIMARY KEY (id) DEFERRABLE", ""),
    "no key": ("", ""),
    "nothing": (", PRIMARY KEY (id)", "ALTER TABLE {t} REPLICA IDENTITY NOTHING"),
    "full": (", PRIMARY KEY (id)", "ALTER TABLE {t} REPLICA IDENTITY FULL"),
    "index": (
        ", PRIMARY KEY (id)",
        "CREATE UNIQUE INDEX {t}_ri ON {t} (id, region); ALTER TABLE {t} REPLICA IDENTITY USING INDEX {t}_ri",
    ),
    "index with INCLUDE": (
        "",
        "CREATE UNIQUE INDEX {t}_ri ON {t} (id) INCLUDE (region); ALTER TABLE {t} REPLICA IDENTITY USING INDEX {t}_ri",
    ),
    "dropped index": (
        ", PRIMARY KEY (id)",
        "CREATE UNIQUE INDEX ri ON {t} (id); ALTER TABLE {t} REPLICA IDENTITY USING INDEX ri; DROP INDEX ri",
    ),
    "generated column": (", g int GENERATED ALWAYS AS (v + 1) STORED, PRIMARY KEY (id)", ""),
}
FILTERS = [None, "id > 0", "region = 'eu'", "consent"]
WITHHELD_COLUMNS = [None, "secret", "region", "id"]
PARTITIONINGS = [
    pytest.param(None, marks=pytest.mark.slow),
    "via root",
    pytest.param("by leaf", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module")
def servers(postgres_url):
    with Postgres(15) as older_server:
        yield {15: older_server.url, 18: postgres_url}


@pytest.fixture(params=[15, 18])
def db(request, servers):
    with Database(servers[request.param]) as database:
        yield database


@pytest.fixture(autouse=True)
def remove_brokers_flag(pipeline):
    """Neither `plan` nor `apply` needs Kafka."""
    del pipeline.flags["--brokers"]


def read_published_tables(db):
    query = "SELECT tablename, attnames, rowfilter FROM pg_publication_tables WHERE pubname = 'pub'"
    return {name: (columns, row_filter) for name, columns, row_filter in db.execute_sql(query)}


def read_entry_oids(db):
    return dict(db.execute_sql("SELECT prrelid::regclass::text, oid FROM pg_publication_rel").fetchall())


@contextmanager
def run_concurrent_writes(db, *statements):
    """Runs `statements` in a loop on another thread during the block, and asserts that none fails."""
    stop, failures, iterations = threading.Event(), [], []

    def run_writes():
        with db.open_connection() as session:
            while not stop.wait(0.002):
                try:
                    for statement in statements:
                        session.execute(statement)
                except psycopg.Error as error:
                    failures.append(error)
                iterations.append(1)

    thread = threading.Thread(target=run_writes)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert iterations
    assert failures == []


def create_table(db, schema, identity, partitioning):
    constraint, per_leaf = IDENTITIES[identity]
    script = [f"CREATE SCHEMA {schema}", f"SET LOCAL search_path = {schema}"]
    script.append(f"CREATE TABLE t ({COLUMNS}{constraint}) {'PARTITION BY RANGE (id)' if partitioning else ''}")
    if partitioning:
        script.append("CREATE TABLE t1 PARTITION OF t FOR VALUES FROM (0) TO (100)")
    db.execute_sql(";".join([*script, per_leaf.format(t="t1" if partitioning else "t")]))


def build_section(schema, where, withheld_column, identity_setting):
    lines = [f'[tables."{schema}.t"]', f'identity = "{identity_setting}"']
    lines += [f'where = "{where}"'] if where else []
    lines += [f'never = ["{withheld_column}"]'] if withheld_column else []
    return "\n".join(lines)


@pytest.mark.parametrize("partitioning", PARTITIONINGS)
def test_every_combination_is_refused_with_a_reason_or_keeps_writes_working(db, pipeline, partitioning):
    combinations = itertools.product(IDENTITIES, FILTERS, WITHHELD_COLUMNS, ["keep", "index", "full"])
    cases = {f"s{index}": case for index, case in enumerate(combinations)}
    for schema, (identity, *_) in cases.items():
        create_table(db, schema, identity, partitioning)

    def write_config(schemas):
        options = f"publication.via_partition_root = {json.dumps(partitioning != 'by leaf')}"
        pipeline.write_config("\n".join([options, *(build_section(schema, *cases[schema][1:]) for schema in schemas)]))

    write_config(cases)
    problems = run_plan(pipeline)["problems"]
    pipeline.run_command(
        "apply", "--yes", exit_code=2 if all(problem["kind"] == "usage" for problem in problems) else 1
    )
    assert db.query_value("SELECT count(*) FROM pg_publication") == 0
    assert all(problem["mend"] and problem["cause"].startswith("pgsluice.toml:") for problem in problems)
    accepted = [schema for schema in cases if not any(f" {schema}.t" in problem["cause"] for problem in problems)]
    for expected_case in [
        ("primary key", None, "secret", "keep"),
        ("primary key", "id > 0", "region", "keep"),
        *([] if partitioning == "via root" else [("primary key", "region = 'eu'", "secret", "index")]),
        *([] if partitioning == "via root" else [("no key", "consent", "secret", "full")]),
    ]:
        assert expected_case in [cases[schema] for schema in accepted]

    write_config(accepted)
    pipeline.run_command("apply", "--yes")
    assert json.loads(pipeline.run_command("plan", "--check", "--json").stdout)["problems"] == []
    filters = dict(db.execute_sql("SELECT schemaname, rowfilter FROM pg_publication_tables").fetchall())
    for schema in accepted:
        assert bool(filters[schema]) == bool(cases[schema][1]), cases[schema]
        create_partition = "CREATE TABLE t2 PARTITION OF t FOR VALUES FROM (100) TO (200);" if partitioning else ""
        db.execute_sql(f"""
            SET LOCAL search_path = {schema}; {create_partition}
            {INSERT_PREFIX} (1, 'eu', true, 's', 1), (101, 'us', NULL, 's', 1); UPDATE t SET v = 2; DELETE FROM t
        """)


def run_plan(pipeline):
    command = [BINARY, "plan", "--json", *itertools.chain(*pipeline.flags.items())]
    return json.loads(
        subprocess.run(command, cwd=pipeline.work_directory, env=pipeline.env, capture_output=True).stdout
    )


def test_no_write_fails_and_the_filter_is_never_absent_while_the_config_changes(db, pipeline):
    db.execute_sql(f"CREATE TABLE t ({COLUMNS}, PRIMARY KEY (id)); CREATE TABLE other (id int PRIMARY KEY)")
    filter_check = """DO $$ BEGIN IF EXISTS (
        SELECT FROM pg_publication_rel WHERE prrelid = 't'::regclass AND prqual IS NULL
    ) THEN RAISE 'unfiltered'; END IF; END $$"""
    steps = [
        ('where = "id > 0"\nnever = ["secret"]', ["id", "region", "consent", "v"]),
        (
            'where = "region IN (\'eu\')"\nnever = ["secret", "region"]\nidentity = "index"',
            ["id", "region", "consent", "v"],
        ),
        (
            'where = "consent -- a remark"\nnever = ["secret"]\nidentity = "full"',
            ["id", "region", "consent", "secret", "v"],
        ),
    ]
    with run_concurrent_writes(
        db, INSERT_PREFIX + "(1, 'eu', true, 's', 1)", "UPDATE t SET v = 2", "DELETE FROM t", filter_check
    ):
        other_oids = set()
        for settings, sent_columns in steps:
            pipeline.write_config(f"[tables.other]\n[tables.t]\n{settings}")
            pipeline.run_command("plan", "--check", exit_code=3)
            pipeline.run_command("apply", "--yes")
            assert read_published_tables(db)["t"][0] == sent_columns
            entry_oids = read_entry_oids(db)
            assert "No changes" in pipeline.run_command("apply").stdout
            assert read_entry_oids(db) == entry_oids
            other_oids.add(entry_oids["other"])
    assert len(other_oids) == 1
    assert "secret (by pgsluice, because a column list is incompatible with" in pipeline.run_command("plan").stdout


def test_apply_retries_after_a_lock_timeout_and_resumes_after_an_interruption(db, pipeline):
    db.execute_sql(f"CREATE TABLE t ({COLUMNS}, PRIMARY KEY (id)); {INSERT_PREFIX} (1, 'eu', true, 's', 1)")
    pipeline.write_config("[tables.t]\nwhere = \"region = 'eu'\"\nidentity = 'index'")
    command = [BINARY, "apply", "--yes", *itertools.chain(*pipeline.flags.items())]
    index_builds = "FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'CREATE UNIQUE INDEX%'"
    invalid_index_count = "SELECT count(*) FROM pg_index WHERE NOT indisvalid"

    with db.open_connection() as blocker, blocker.transaction():
        blocker.execute("UPDATE t SET v = 3")
        with subprocess.Popen(
            command, cwd=pipeline.work_directory, env=pipeline.env, stdout=subprocess.DEVNULL
        ) as interrupted:
            wait_until(lambda: db.query_value(invalid_index_count), "the build to start", timeout=20)
            interrupted.send_signal(signal.SIGKILL)
        db.execute_sql(f"SELECT pg_terminate_backend(pid, 5000) {index_builds}")
    assert (db.query_value(invalid_index_count), read_published_tables(db)) == (1, {})
    pipeline.run_command("apply", "--yes")
    assert db.query_value(invalid_index_count) == 0
    assert db.query_value("SELECT count(*) FROM pg_index WHERE indrelid = 't'::regclass") == 2

    before = read_published_tables(db)
    pipeline.write_config("[tables.t]\nwhere = 'consent'\nidentity = 'full'")
    with run_concurrent_writes(db, "UPDATE t SET v = v + 1"), db.open_connection() as reader:
        reader.execute("BEGIN; LOCK t IN ACCESS SHARE MODE")
        with subprocess.Popen(
            command,
            cwd=pipeline.work_directory,
            env=pipeline.env,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            assert any("apply_lock_timeout" in line for line in process.stderr)
            assert read_published_tables(db) == before
            reader.execute("COMMIT")
            process.stderr.read()
    assert process.returncode == 0
    pipeline.run_command("plan", "--check")


def test_a_new_column_is_withheld_until_the_config_names_it(db, pipeline):
    db.execute_sql(f"CREATE TABLE t ({COLUMNS}, PRIMARY KEY (id))")
    pipeline.write_config("[tables.t]\nnever = ['secret']")
    pipeline.run_command("apply", "--yes")
    db.execute_sql("ALTER TABLE t ADD passport text")
    assert '"passport" of public.t stays withheld' in pipeline.run_command("plan", "--check").stdout

    pipeline.write_config("[tables.t]\nnever = ['secret', 'v']")
    assert "resync public.t --purge" in pipeline.run_command("apply", "--yes").stdout
    assert read_published_tables(db)["t"][0] == ["id", "region", "consent"]

    pipeline.write_config("[tables.t]\nnever = ['secret', 'v']\nwhere = 'consent'\nidentity = 'full'")
    pipeline.assert_command_fails("apply --yes", "config_invalid", 'can no longer withhold "passport"', exit_code=2)

    pipeline.write_config("[tables.t]\ncolumns = ['id', 'passport']")
    assert "has been withheld so far, and will be sent" in pipeline.run_command("apply", "--yes").stdout
    assert read_published_tables(db)["t"][0] == ["id", "passport"]


def test_apply_handles_other_publications_child_tables_and_unconfigured_tables(db, pipeline):
    db.execute_sql(f"""
        CREATE TABLE t ({COLUMNS}, PRIMARY KEY (id)); CREATE TABLE child () INHERITS (t);
        CREATE TABLE stray (id int PRIMARY KEY); CREATE TABLE keyless (id int);
        CREATE PUBLICATION pub FOR TABLE stray; CREATE PUBLICATION theirs FOR TABLE ONLY t (id, v), keyless
    """)
    pipeline.write_config("[tables.t]\nwhere = \"region = 'eu'\"\nidentity = 'index'")
    result = pipeline.run_command("apply", "--yes", exit_code=1)
    assert_error(result.stderr, "publication_breaks_writes", 'publication "theirs"')
    assert 'publication "theirs" makes UPDATE and DELETE fail on public.keyless' in result.stdout

    pipeline.write_config("publication.publish = ['insert']\n[tables.t]\nwhere = 'consent'\ncolumns = ['id']")
    pipeline.assert_command_fails("apply", "confirmation_required", "--yes", exit_code=2)
    assert "- public.stray" in pipeline.run_command("apply", "--yes").stdout
    assert read_published_tables(db) == {"t": (["id"], "consent")}
    db.execute_sql("UPDATE t SET v = 1; DELETE FROM t")

    db.execute_sql("DROP PUBLICATION pub; CREATE PUBLICATION pub FOR ALL TABLES WITH (publish = 'insert')")
    pipeline.assert_command_fails("apply --yes", "publication_unmanaged", "pub")


def test_apply_switches_between_publishing_the_root_and_its_partitions(db, pipeline):
    create_table(db, "s", "primary key", "via root")
    for via_root, name in [("true", "t"), ("false", "t1"), ("true", "t")]:
        pipeline.write_config(
            f"publication.via_partition_root = {via_root}\n[tables.'s.*']\nwhere = 'id > 5'\ncolumns = ['id']"
        )
        pipeline.run_command("apply", "--yes")
        assert read_published_tables(db) == {name: (["id"], "(id > 5)")}
