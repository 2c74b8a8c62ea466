"""PostgreSQL generates random values of every built-in type, and compares them with the records.

`--seed` varies them.
"""

import random
from collections import Counter
from pathlib import Path

from harness.consistency import assert_topics_match_tables

ROW_COUNT = 60
# gtsvector has no input function, and the two vectors exist for the system catalogs.
INTERNAL_TYPES = {"gtsvector", "int2vector", "oidvector"}
TYPES_WITHOUT_GENERATOR = """
    SELECT typname FROM pg_type
    WHERE typnamespace = 'pg_catalog'::regnamespace AND typtype IN ('b', 'r', 'm') AND typarray <> 0
      AND oid NOT IN (SELECT type::regtype FROM generator)
"""


def test_random_values_of_every_type_match_after_load_and_stream(db, pipeline, seed):
    db.run_psql(Path(__file__).with_name("random_values.sql").read_text())
    assert {name for (name,) in db.execute_sql(TYPES_WITHOUT_GENERATOR)} == INTERNAL_TYPES
    db.execute_sql("SELECT setseed(%s)", random.Random(seed).random())
    # The pipeline must not inherit output formats from the database.
    for setting in ("DateStyle = 'SQL, DMY'", "TimeZone = 'Asia/Kathmandu'", "IntervalStyle = sql_standard"):
        db.execute_sql(f"ALTER DATABASE {db.name} SET {setting}")

    db.execute_sql(f"CALL insert_rows(1, {ROW_COUNT})")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql(f"CALL insert_rows({ROW_COUNT + 1}, {2 * ROW_COUNT})")
    pipeline.wait_until_caught_up()

    assert_topics_match_tables(pipeline)
    assert Counter(event.value["op"] for event in pipeline.read_events("public.of_text")) == {
        "r": ROW_COUNT,
        "c": ROW_COUNT,
    }
