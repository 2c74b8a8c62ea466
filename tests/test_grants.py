"""The grants that `plan` prints are sufficient for `run`, and each is necessary."""

import json
import re

import psycopg
import pytest

from harness.consistency import assert_topics_match_tables
from harness.errors import ERROR_CODE, assert_error

SCHEMAS = ["app", "extensions", "collations", "bounds", "routines", "storage", "unneeded"]
TABLES = """
    CREATE EXTENSION citext SCHEMA extensions;
    CREATE EXTENSION ltree SCHEMA unneeded;
    CREATE COLLATION collations.root (provider = icu, locale = 'und');
    CREATE TYPE bounds.region AS ENUM ('eu', 'us');
    CREATE TYPE unneeded.mood AS ENUM ('calm');
    CREATE FUNCTION routines.get_bucket(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN $1 % 2; END';
    REVOKE EXECUTE ON FUNCTION routines.get_bucket FROM PUBLIC;
    SET LOCAL search_path = app, extensions;

    CREATE TABLE by_citext (id citext PRIMARY KEY, n int, body text, mood unneeded.mood);
    CREATE TABLE by_collation (id text NOT NULL, n int, body text);
    CREATE UNIQUE INDEX by_collation_key ON by_collation (id COLLATE collations.root);
    ALTER TABLE by_collation REPLICA IDENTITY USING INDEX by_collation_key;
    CREATE TABLE by_enum (id unneeded.mood PRIMARY KEY, n int, body text);
    CREATE TABLE without_toast (id unneeded.ltree PRIMARY KEY, n int);
    INSERT INTO without_toast VALUES ('a', 0);

    CREATE TABLE visit (id int, region bounds.region, shard int, secret text) PARTITION BY LIST (region);
    CREATE TABLE storage.visit_eu PARTITION OF visit FOR VALUES IN ('eu')
        PARTITION BY RANGE (routines.get_bucket(shard));
    CREATE TABLE storage.visit_eu_0 PARTITION OF storage.visit_eu FOR VALUES FROM (0) TO (2);
    ALTER TABLE storage.visit_eu_0 REPLICA IDENTITY FULL;
    INSERT INTO visit VALUES (1, 'eu', 1, 'x');

    CREATE TABLE note (id int PRIMARY KEY, consent bool, secret text);
    ALTER TABLE note REPLICA IDENTITY FULL, ENABLE ROW LEVEL SECURITY;
    INSERT INTO note VALUES (1, true, 'x'), (2, false, 'x')
"""
CONFIG = """
    [tables."app.by_*"]
    [tables."app.without_toast"]
    [tables."app.note"]
    where = "consent"
    columns = ["id"]
    [tables."app.visit"]
    never = ["region", "shard", "secret"]
"""
TOAST_TABLES = ["by_citext", "by_collation", "by_enum"]


@pytest.fixture
def reader(db, pipeline):
    """A role without privileges."""
    name = f"{db.name}_reader"
    db.execute_sql(f"CREATE ROLE {name} LOGIN; REVOKE ALL ON DATABASE {db.name} FROM PUBLIC")
    yield name
    db.execute_sql(f"DROP OWNED BY {name}; DROP ROLE {name}")


def split_column_grants(statements):
    """One statement for each privilege."""
    for statement in statements:
        match = re.fullmatch(r"GRANT SELECT \((.*)\)( ON .*)", statement)
        yield from [f"GRANT SELECT ({name}){match[2]}" for name in match[1].split(", ")] if match else [statement]


def negate_grant(statement):
    if statement.startswith("ALTER ROLE"):
        return re.sub(r"(\w+);$", r"NO\1;", statement)
    return statement.replace("GRANT ", "REVOKE ").replace(" TO ", " FROM ")


def test_the_grants_for_run_are_sufficient_and_each_is_required(db, pipeline, reader):
    db.execute_sql("".join(f"CREATE SCHEMA {schema};" for schema in SCHEMAS) + TABLES)
    for table in TOAST_TABLES:
        db.execute_sql(f"ALTER TABLE app.{table} ALTER body SET STORAGE EXTERNAL")
        db.execute_sql(f"INSERT INTO app.{table} (id, n, body) VALUES ('calm', 0, repeat('x', 5000))")
    # `apply` refuses a partitioned table without a primary key, so the publication is written by hand.
    db.execute_sql("""
        CREATE PUBLICATION pub FOR TABLE app.by_citext, app.by_collation, app.by_enum, app.without_toast, app.visit,
            app.note WHERE (consent) WITH (publish_via_partition_root)
    """)
    pipeline.write_config(CONFIG)
    access = json.loads(pipeline.run_command("plan", "--json", "--role", reader, exit_code=1).stdout)["access"]
    assert set(access["run"]) == set(access["missing"])
    assert not re.search("unneeded|storage|secret", "".join(access["run"]))
    db.execute_sql("".join(access["run"]))
    assert (
        json.loads(pipeline.run_command("plan", "--json", "--role", reader, exit_code=1).stdout)["access"]["missing"]
        == []
    )

    pipeline.flags["--postgres"] = f"{db.url}?user={reader}"
    for grant in split_column_grants(access["run"]):
        db.execute_sql(negate_grant(grant))
        stderr = pipeline.run_command("run", "--until-caught-up", exit_code=1).stderr
        assert "privilege_missing" in ERROR_CODE.findall(stderr), (grant, stderr)
        db.execute_sql(grant)

    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("".join(f"UPDATE app.{table} SET n = 1;" for table in [*TOAST_TABLES, "without_toast"]))
    pipeline.wait_until_caught_up()
    for table in TOAST_TABLES:
        *_, update = pipeline.read_events(f"app.{table}")
        assert (update.value["op"], update.value["after"]["body"]) == ("u", "x" * 5000)
    for table in ["visit", "note"]:
        assert [event.value["after"] for event in pipeline.read_events(f"app.{table}")] == [{"id": 1}]
    pipeline.run_command("verify")

    # The startup check shares its rules with `plan`, so PostgreSQL confirms that the reads need these too.
    bounds = db.query_value("SELECT pg_get_partition_constraintdef('storage.visit_eu_0'::regclass)")
    reads = f"""
        SELECT FROM app.visit WHERE {bounds};
        SELECT FROM app.by_citext WHERE id OPERATOR(extensions.=) 'calm';
        SELECT FROM app.by_collation WHERE id COLLATE collations.root = 'calm'
    """
    indirect_grants = [
        grant
        for grant in split_column_grants(access["run"])
        if re.search("extensions|collations|bounds|routines|region|shard", grant)
    ]
    assert len(indirect_grants) == 7
    db.execute_sql(f"SET LOCAL ROLE {reader}; {reads}")
    for grant in indirect_grants:
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            db.execute_sql(f"{negate_grant(grant)} SET LOCAL ROLE {reader}; {reads}")


def test_plan_never_advises_membership_in_an_owners_role(db, pipeline, reader):
    db.execute_sql(f"CREATE TABLE item (id int PRIMARY KEY); GRANT CONNECT ON DATABASE {db.name} TO {reader}")
    pipeline.write_config("[tables.item]")
    pipeline.flags["--postgres"] = f"{db.url}?user={reader}"

    result = pipeline.run_command("plan", exit_code=1)
    assert 'GRANT "postgres"' not in result.stdout + result.stderr
    assert 'ownership of table public.item, which "postgres" has' in result.stdout
    assert_error(result.stderr, "object_not_owned", "pgsluice plan --sql")
    pipeline.run_command("plan", "--check", exit_code=3)

    db.run_psql(pipeline.run_command("plan", "--sql").stdout)
    db.execute_sql("".join(json.loads(pipeline.run_command("plan", "--json").stdout)["access"]["missing"]))
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)
