"""PostgreSQL 13 and 14 print a `"char"` above 127 as one raw byte, and later versions as an octal escape."""

from harness.database import Database
from harness.pipeline import Pipeline
from harness.postgres import Postgres

SETUP = """
    CREATE DOMAIN letter AS "char";
    CREATE TYPE pair AS (note text, "the grade" "char");
    CREATE TYPE grades AS RANGE (subtype = "char");
    CREATE TABLE sample (
        id int PRIMARY KEY, part "char", matrix "char"[][], letter letter, pair pair, pairs pair[], grades grades
    );
    INSERT INTO sample SELECT 1, c, ARRAY[[c, 'a']], c, ('é', c)::pair, ARRAY[('é', c)::pair, NULL], grades('a', c)
        FROM (SELECT (-23)::"char") high_byte (c);
    INSERT INTO sample (id) VALUES (2);
    CREATE PUBLICATION pub FOR TABLE sample
"""


def test_cutover_compares_a_high_char_by_its_byte(db, brokers):
    with Postgres(14) as server, Database(server.url, db.name) as old, Pipeline(old, brokers) as pipeline:
        old.execute_sql(SETUP)
        db.execute_sql(SETUP)
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        set_grade = """UPDATE sample SET pairs[1]."the grade" = ({})::"char" WHERE id = 1"""
        db.execute_sql(set_grade.format(-24))
        pipeline.assert_command_fails(f"cutover --to {db.url}", "cutover_copy_differs", "public.sample")
        db.execute_sql(set_grade.format(-23))
        pipeline.run_command("cutover", "--to", db.url)
