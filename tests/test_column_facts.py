"""In Debezium's dialect, a schema has its columns' defaults and enum labels, but only for the columns that are sent."""

import json

from harness.records import read_records

CONFIG = """
    messages = { dialect = "debezium", encoding = "json", schemas = true }
    [tables.patient]
    never = ["diagnosis"]
    withhold_in = "pgsluice"
    mask = { ward = "redact" }
"""


def read_row_fields(pipeline):
    """Returns the fields of `after` in the schema of the latest record, by name."""
    *_, message = pipeline.topics.read_messages("public.patient")
    return {field["field"]: field for field in json.loads(message.value())["schema"]["fields"][1]["fields"]}


def test_defaults_and_labels_follow_ddl_and_exclude_protected_columns(db, pipeline):
    db.execute_sql("""
        CREATE TYPE ward AS ENUM ('private ward');
        CREATE TYPE stage AS ENUM ('new');
        CREATE TABLE patient (
            id int PRIMARY KEY, diagnosis text DEFAULT 'private default', ward ward DEFAULT 'private ward',
            stage stage DEFAULT 'new', doubled int GENERATED ALWAYS AS (id * 2) STORED
        );
        INSERT INTO patient VALUES (1);
        CREATE PUBLICATION pub FOR TABLE patient
    """)
    pipeline.write_config(CONFIG)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    stage = read_row_fields(pipeline)["stage"]
    assert (stage["optional"], stage["default"], stage["parameters"]) == (True, "new", {"allowed": "new"})

    db.execute_sql("ALTER TYPE stage ADD VALUE 'early' BEFORE 'new'")
    db.execute_sql("ALTER TABLE patient ALTER stage SET DEFAULT 'early', ALTER stage SET NOT NULL")
    db.execute_sql("INSERT INTO patient VALUES (2)")
    pipeline.wait_until_caught_up()
    stage = read_row_fields(pipeline)["stage"]
    assert (stage["optional"], stage["default"], stage["parameters"]) == (False, "early", {"allowed": "early,new"})

    messages = list(read_records(pipeline, "read_uncommitted", include_internal=True))
    assert any(b"early" in (message.value() or b"") for message in messages if message.topic().endswith(".state"))
    assert not any(b"private" in (message.value() or b"") for message in messages)
    assert "private" not in pipeline.read_log()
