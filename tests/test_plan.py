"""The workflow from `init` to a running pipeline, and the output of `plan` at each step."""

import json
import subprocess
import tomllib

import psycopg
import pytest

from harness.database import Database
from harness.errors import assert_error
from harness.postgres import Postgres
from harness.process import wait_until

CLINIC_SCHEMA = """
    CREATE SCHEMA care;
    CREATE TYPE care.mood AS ENUM ('calm');
    CREATE TABLE care.visit (
        id int PRIMARY KEY, region varchar(8) NOT NULL, ssn text, card text, state care.mood, at date
    );
    INSERT INTO care.visit SELECT g, (ARRAY['eu', 'us'])[g % 2 + 1], 'canary' || g, 'canary4242'
        FROM generate_series(1, 100) g;
    ALTER TABLE care.visit ENABLE ROW LEVEL SECURITY;
    CREATE TABLE care."Log ""x"" ${y}" (id int PRIMARY KEY, email text) PARTITION BY RANGE (id);
    CREATE TABLE care.log1 PARTITION OF care."Log ""x"" ${y}" DEFAULT;
    INSERT INTO care.log1 VALUES (1, 'canary');
    CREATE TABLE care.keyless (note text);
    ANALYZE care.visit
"""
CATALOG_FINGERPRINT = """SELECT (SELECT count(*) FROM pg_publication), sum(xmin::text::int8) FROM pg_class
    WHERE relkind <> 't' AND relnamespace = 'care'::regnamespace AND relname NOT LIKE 'log1%'"""


@pytest.fixture
def roles(db):
    """The names of an owner role and a pipeline role, both without privileges."""
    names = [f"{db.name}_owner", f"{db.name}_pipeline"]
    for name in names:
        db.execute_sql(f"CREATE ROLE {name} LOGIN")
    yield names
    for name in names:
        db.execute_sql(f"DROP OWNED BY {name} CASCADE; DROP ROLE {name}")


def replay_rows(pipeline, table):
    rows = {}
    for event in pipeline.read_events(table):
        rows[event.key["id"]] = event.value and event.value["after"]
    return {key: row for key, row in rows.items() if row}


def test_init_plan_apply_and_run_work_with_only_the_grants_that_plan_lists(db, roles, pipeline):
    owner, pipeline_role = roles
    db.execute_sql(f"GRANT CREATE ON DATABASE {db.name} TO {owner}; SET LOCAL ROLE {owner}; {CLINIC_SCHEMA}")
    db.execute_sql(
        f"REVOKE ALL ON DATABASE {db.name} FROM {owner}, PUBLIC; GRANT CONNECT ON DATABASE {db.name} TO {owner}"
    )
    del pipeline.flags["--publication"]
    pipeline.flags["--postgres"] = db.url.replace("postgres@", f"{owner}:hunter2@")

    pipeline.run_command("init")
    pipeline.assert_command_fails("init", "config_not_created", "--print", exit_code=2)
    text = (pipeline.work_directory / "pgsluice.toml").read_text()
    assert tomllib.loads(text)["tables"] == {
        'care."Log ""x"" ${y}"': {"never": ["email"]},
        "care.visit": {"never": ["ssn"]},
    }
    assert all(part in text for part in ["# archive = true", '# [tables."care.keyless"]', "About 100 rows"])
    text += "where = \"region = 'eu'\"\nidentity = 'index'\n"
    pipeline.write_config(text + "mask = { card = 'last:4' }")

    before = db.execute_sql(CATALOG_FINGERPRINT).fetchall()
    results = [pipeline.run_command("plan", exit_code=1)]
    results += [pipeline.run_command("plan", *flags) for flags in [("--sql",), ("--json", "--role", pipeline_role)]]
    assert db.execute_sql(CATALOG_FINGERPRINT).fetchall() == before
    all_output = text + "".join(result.stdout + result.stderr for result in results)
    assert "canary" not in all_output
    assert "hunter2" not in all_output
    for part in ["withheld ssn (by PostgreSQL)", "card (masked: last:4)", "ACCESS EXCLUSIVE", "not access control"]:
        assert part in results[0].stdout

    missing_grant = f'GRANT CREATE ON DATABASE "{db.name}" TO "{owner}";'
    assert f"-- missing:\n    {missing_grant}" in results[0].stdout
    assert_error(results[0].stderr, "privilege_missing", missing_grant)
    pipeline.assert_command_fails("apply --yes", "privilege_missing", missing_grant)
    assert db.execute_sql(CATALOG_FINGERPRINT).fetchall() == before
    access = json.loads(results[2].stdout)["access"]
    db.execute_sql("".join(access["apply"] + access["run"]))
    pipeline.run_command("apply", "--yes")

    owner_url, pipeline.flags["--postgres"] = (
        pipeline.flags["--postgres"],
        db.url.replace("postgres@", f"{pipeline_role}@"),
    )
    with psycopg.connect(pipeline.flags["--postgres"]) as session, pytest.raises(psycopg.errors.InsufficientPrivilege):
        session.execute("SELECT ssn FROM care.visit")
    pipeline.run_command("plan", "--check")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("UPDATE care.visit SET region = 'eu' WHERE id = 1; DELETE FROM care.visit WHERE id > 2")
    pipeline.wait_until_caught_up()
    row = {"region": "eu", "card": "****4242", "state": None, "at": None}
    assert replay_rows(pipeline, "care.visit") == {1: {"id": 1, **row}, 2: {"id": 2, **row}}

    # A new mask changes nothing in the database, but the running pipeline still applies it.
    pipeline.flags["--postgres"] = owner_url
    pipeline.write_config(text + "mask = { card = 'redact' }")
    assert "the rows that differ are sent" in pipeline.run_command("apply").stdout
    pipeline.wait_until_caught_up()
    assert {row["card"] for row in replay_rows(pipeline, "care.visit").values()} == {"[redacted]"}

    db.execute_sql("ALTER TABLE care.visit RENAME ssn TO tax; ALTER TABLE care.visit RENAME region TO zone")
    pipeline.wait_until_caught_up()
    assert "withheld tax (by PostgreSQL)" in pipeline.run_command("plan", "--check").stdout
    pipeline.terminate_process()


def test_the_sql_script_has_the_same_effect_as_apply(db, pipeline):
    db.execute_sql(CLINIC_SCHEMA)
    pipeline.write_config("[tables.'care.visit']\nwhere = \"region = 'eu' OR region = E'a\\t''b'\"\nidentity = 'index'")
    assert "(about 50 of 100)" in pipeline.run_command("plan").stdout
    db.run_psql(pipeline.run_command("plan", "--sql").stdout)
    assert pipeline.run_command("plan", "--sql", "--check").stdout == ""

    generated_config = tomllib.loads(pipeline.run_command("init", "--print").stdout)
    assert list(generated_config["tables"]) == ["care.visit"]
    assert "'eu'" in generated_config["tables"]["care.visit"]["where"]


def test_a_config_error_names_its_line(db, pipeline):
    db.execute_sql(CLINIC_SCHEMA)
    del pipeline.flags["--brokers"]
    for setting, code, expected in [
        ("never = ['snn']", "rule_column_unmatched", 'did you mean "ssn"?'),
        ("mask = { id = 'redact' }", "table_settings_conflict", 'mask it with "hmac"'),
        ("where = 'regoin = 1'", "filter_invalid", 'column "regoin" does not exist'),
        ("where = 'id'", "filter_invalid", "must be type boolean"),
        ("where = 'true); DROP TABLE care.keyless; --'", "filter_invalid", "syntax error"),
        ("where = 'id = 1) OR (true'", "filter_invalid", "syntax error"),
        ("where = 'id IN (SELECT 1)'", "filter_invalid", "no subquery"),
        ("where = 'at > current_date'", "filter_invalid", "immutable"),
        ("where = 'id > random()'", "filter_invalid", "immutable"),
        ("where = \"state = 'calm'\"", "filter_invalid", "cannot use an enum"),
        ("where = \"region = 'eu'\"", "identity_change_required", 'set identity = "index"'),
        ("topic = '{name}.{region}'", "identity_change_required", 'set identity = "index"'),
        ("topic = '{name}.{id}'\nmask = { id = 'hmac' }", "table_settings_conflict", "the topic's name would show it"),
        ("[tables.'care.vist']", "table_not_found", "did you mean care.visit?"),
        ("[tables.'care.log1']\n[tables.'care.*']\nidentity = 'full'", "config_invalid", "is a partition of"),
    ]:
        pipeline.write_config(f"\n[tables.'care.visit']\n{setting}")
        location = f"pgsluice.toml:{2 if code == 'identity_change_required' else 3}: "
        pipeline.assert_command_fails("apply --yes", code, location, expected, exit_code=2)
    assert (
        db.query_value("SELECT count(*) FROM pg_publication")
        == db.query_value("SELECT count(*) FROM care.keyless")
        == 0
    )

    pipeline.write_config("[tables.'care.visit']\nwhere = '10 / id > 0'")
    assert "would stop the stream" in pipeline.run_command("plan").stdout


def test_apply_does_not_break_a_publication_that_was_created_after_planning(db, pipeline):
    db.execute_sql("""
        CREATE TABLE visit (id int PRIMARY KEY, region int NOT NULL) PARTITION BY RANGE (id);
        CREATE TABLE visit_1 PARTITION OF visit DEFAULT
    """)
    pipeline.write_config(
        "publication.via_partition_root = false\n[tables.visit]\nwhere = 'region = 1'\nidentity = 'index'"
    )
    with db.open_connection() as writer:
        writer.execute("BEGIN; INSERT INTO visit VALUES (1, 1)")
        with pipeline.spawn_command("apply", "--yes", stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            index_build_count = "SELECT count(*) FROM pg_stat_progress_create_index WHERE datname = current_database()"
            wait_until(lambda: db.query_value(index_build_count), "the index to wait for the writer")
            db.execute_sql("CREATE PUBLICATION other FOR TABLE visit (id) WITH (publish_via_partition_root)")
            writer.execute("COMMIT")
            assert_error(process.communicate()[1].decode(), "publication_breaks_writes", "not applied", '"other"')
    db.execute_sql("UPDATE visit SET region = 2")


def test_plan_checks_schema_compatibility_without_changing_the_registry(db, item_table, pipeline, registry):
    pipeline.write_config("[tables.item]")
    assert "warning" not in pipeline.run_command("plan", "--check").stdout
    subject = f"{pipeline.name}.public.item-value"
    registry.subjects[subject] = ['"string"']
    assert f"subject {subject} with 409" in pipeline.run_command("plan").stdout
    assert (list(registry.subjects), registry.schemas) == ([subject], [])


def test_plan_checks_the_subject_of_each_existing_tenant(db, pipeline, registry):
    db.execute_sql(
        "CREATE TABLE visit (clinic text, id int, PRIMARY KEY (clinic, id)); INSERT INTO visit VALUES ('a', 1)"
    )
    pipeline.write_config("tables.visit.topic = '{name}.visit.{clinic}'")
    table_subject, tenant_subject = f"{pipeline.name}.public.visit-value", f"{pipeline.name}.visit.a-value"
    registry.subjects[table_subject] = ['"string"']
    assert f"subject {table_subject} with 409" in pipeline.run_command("plan").stdout

    del registry.subjects[table_subject]
    pipeline.run_command("apply", "--yes")
    pipeline.run_command("run", "--until-caught-up")
    assert "warning" not in pipeline.run_command("plan").stdout
    registry.subjects[tenant_subject].append('"string"')
    assert f"subject {tenant_subject} with 409" in pipeline.run_command("plan").stdout


def test_before_15_pgsluice_withholds_columns_and_filters_are_refused(pipeline):
    with Postgres(13) as server, Database(server.url) as db:
        db.execute_sql(CLINIC_SCHEMA)
        pipeline.flags["--postgres"] = db.url
        pipeline.run_command("init")
        assert "withheld ssn (by pgsluice" in pipeline.run_command("apply", "--yes").stdout
        pipeline.run_command("plan", "--check")
        pipeline.write_config("[tables.'care.visit']\nwhere = 'id > 0'")
        pipeline.assert_command_fails("apply --yes", "filter_invalid", "PostgreSQL 15", exit_code=2)
