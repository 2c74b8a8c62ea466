"""A real Apicurio Registry with the rule BACKWARD accepts every schema of a series of migrations."""

import json
from urllib.error import HTTPError

import pytest

from harness.apicurio_server import start_apicurio
from harness.consistency import assert_topics_match_tables
from harness.json_client import send_request
from harness.pipeline import Pipeline

MIGRATIONS = [
    "ADD COLUMN note text",
    "ALTER units TYPE bigint",
    "ALTER id TYPE bigint",
    "ALTER ref TYPE text",
    "ALTER amount TYPE numeric(12,4)",
    "DROP COLUMN old",
    "ADD COLUMN old boolean DEFAULT true",
    "RENAME note TO remark",
    "ADD COLUMN paid timestamptz DEFAULT now(), ADD COLUMN tags uuid[]",
]


@pytest.fixture
def apicurio_url():
    with start_apicurio() as url:
        yield url


def test_both_apis_accept_every_migration(db, brokers, pipeline, apicurio_url):
    db.execute_sql("""
        CREATE TABLE ledger (id int PRIMARY KEY, amount numeric(8,2), ref int, units int, old text);
        INSERT INTO ledger VALUES (1, 1.25, 1, 1, 'one');
        CREATE PUBLICATION pub FOR TABLE ledger
    """)
    confluent_url = pipeline.flags["--registry"] = f"{apicurio_url}/apis/ccompat/v7"
    with Pipeline(db, brokers, f"{db.name}_native") as native_pipeline:
        native_pipeline.flags["--registry"] = f"{apicurio_url}/apis/registry/v3"
        pipelines = (pipeline, native_pipeline)
        for current in pipelines:
            current.start_process()
        for row_id, migration in enumerate([*MIGRATIONS, None], start=2):
            for current in pipelines:
                current.wait_until_caught_up()
            if migration:
                db.execute_sql(f"ALTER TABLE ledger {migration}")
                db.execute_sql("INSERT INTO ledger (id, amount, ref, units) VALUES (%s, 2.5, '3', 4)", row_id)

        for current in pipelines:
            current.run_command("verify")
            assert '"registry_' not in current.run_command("plan", "--json").stdout
            # Both APIs use content ids, so the independent decoder can use Confluent's.
            current.flags["--registry"] = confluent_url
            assert_topics_match_tables(current)
            subject_url = f"{confluent_url}/subjects/{current.name}.public.ledger"
            assert send_request("GET", f"{subject_url}-key/versions") == [1]
            assert len(send_request("GET", f"{subject_url}-value/versions")) > len(MIGRATIONS)

            # The rule is in force: a new field without a default is rejected.
            schema = json.loads(send_request("GET", f"{subject_url}-value/versions/latest")["schema"])
            schema["fields"].append({"name": "required", "type": "int"})
            with pytest.raises(HTTPError, match="409"):
                send_request("POST", f"{subject_url}-value/versions", {"schema": json.dumps(schema)})
