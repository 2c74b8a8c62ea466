"""The publication's row filter selects the same rows as the config's `where`."""

import json
import random

import psycopg
import pytest
from confluent_kafka import Producer

from harness.consistency import assert_topics_match_tables
from harness.records import read_records

COLUMNS = """id int PRIMARY KEY, icu varchar(40) COLLATE "und-x-icu", plain text, posix text COLLATE "C",
    short varchar(8), code char(3), label name, n int, amount numeric(6, 2), ratio float8, at timestamptz, flag bool"""
WORDS = ["Adams", "baker", "Young", "M", "m", "É", "é", "eu", "EU ", "", "a--b", "it's"]
TEXT_COLUMNS = ["icu", "plain", "posix", "short", "code", "label"]
COLLATIONS = ['"C"', '"und-x-icu"', '"default"', 'pg_catalog."POSIX"']
CONDITION_COUNT = 250

PEOPLE = """
    CREATE TABLE person (name varchar(40) COLLATE "und-x-icu" PRIMARY KEY);
    INSERT INTO person VALUES ('Adams'), ('baker'), ('Young')
"""
COLLATED_CONFIG = """[tables.person]\nwhere = '''name COLLATE "C" < 'M' '''"""


def quote_literal(text):
    return "NULL" if text is None else "'" + text.replace("'", "''") + "'"


def generate_text(rng, depth):
    if depth == 0:
        return rng.choice([*TEXT_COLUMNS, *TEXT_COLUMNS, *map(quote_literal, rng.sample(WORDS, 3))])
    template = rng.choice(
        [
            "{0}",
            "{0} COLLATE {collation}",
            "{0} COLLATE {collation}",
            "({0})::text",
            "({0})::varchar",
            "({0})::varchar(2)",
            "lower({0})",
            "upper({0})",
            "({0} || {1})",
            "coalesce({0}, 'm', {1})",
            "nullif({0}, {1})",
            "greatest({0}, {1})",
            "CASE WHEN false THEN {0} ELSE {1} END",
            "CASE 1 WHEN 1 THEN {0} ELSE {1} END",
            "CASE WHEN flag THEN {0} ELSE {1} END",
        ]
    )
    return template.format(*(generate_text(rng, depth - 1) for _ in range(2)), collation=rng.choice(COLLATIONS))


def generate_condition(rng, depth):
    if depth > 0:
        template = rng.choice(["{0}", "{0} AND {1}", "({0} OR {1})", "NOT ({0})", "({0}) IS NOT TRUE", "({0}) = true"])
        return template.format(*(generate_condition(rng, depth - 1) for _ in range(2)))
    template = rng.choice(
        [
            *["{0} < {1}", "{0} >= {word}", "{0} = {1}"] * 3,
            "{0} BETWEEN 'B' AND {1}",
            "{0} IN ({word}, 'eu')",
            "{0} < ANY (ARRAY[{1}, {word}])",
            "{word} = ANY (ARRAY[icu, short])",
            "({0}, n) < ({word}, 2)",
            "{0} ILIKE 'é%'",
            "{0} IS DISTINCT FROM {1}",
            "(false AND {0} = {1})",
            "n::oid::int > 1 + 1",
            "amount::numeric(3, 0) > 1.50",
            "ratio < 0.1::float4 + 0.2",
            "at < '2020-01-01 12:00'",
            "ROW(n, flag) IS NOT NULL",
            "n NOT IN (1, NULL)",
        ]
    )
    operands = (generate_text(rng, rng.choice([0, 1, 1, 2])) for _ in range(2))
    return template.format(*operands, word=quote_literal(rng.choice(WORDS)))


def select_ids(db, condition):
    return db.query_value(f"SELECT array_agg(id ORDER BY id) FROM sample WHERE {condition}")


def create_sample_rows(db, rng):
    db.execute_sql(f"CREATE TABLE sample ({COLUMNS})")
    for row_id in range(200):
        texts = [rng.choice([*WORDS, None]) for _ in TEXT_COLUMNS]
        numbers = [rng.choice([1, 2, 3, None]), rng.uniform(0, 3), rng.choice([0.1, 0.3, 0.300000002])]
        others = [f"2020-01-01 {rng.randrange(24)}:00+00", rng.choice([True, False, None])]
        values = "%s, %s, %s, %s, %s, %s::char(3), %s, %s, %s, %s, %s, %s"
        db.execute_sql(f"INSERT INTO sample VALUES ({values})", row_id, *texts, *numbers, *others)


def generate_valid_conditions(db, rng):
    """Skips a condition that PostgreSQL cannot evaluate or does not accept in a publication."""
    conditions = []
    while len(conditions) < CONDITION_COUNT:
        condition = generate_condition(rng, rng.choice([0, 0, 1, 2]))
        try:
            select_ids(db, condition)
            with db.connection.transaction(force_rollback=True):
                db.execute_sql(f"CREATE PUBLICATION probe FOR TABLE sample WHERE ({condition})")
        except psycopg.ProgrammingError, psycopg.NotSupportedError:
            continue
        conditions.append(condition)
    return conditions


def read_filters(db):
    query = "SELECT prrelid::regclass::text, pg_get_expr(prqual, prrelid) FROM pg_publication_rel"
    return dict(db.execute_sql(query).fetchall())


def list_changed_tables(pipeline):
    plan = json.loads(pipeline.run_command("plan", "--json").stdout)
    return {table["table"].removeprefix("public.") for table in plan["tables"] if table["change"] != "unchanged"}


def test_generated_conditions_select_the_same_rows_in_the_publication(db, pipeline, seed):
    rng = random.Random(seed)
    create_sample_rows(db, rng)
    conditions = {f"t{index}": text for index, text in enumerate(generate_valid_conditions(db, rng))}
    for table in conditions:
        db.execute_sql(f"CREATE TABLE {table} (LIKE sample); ALTER TABLE {table} REPLICA IDENTITY FULL")
    del pipeline.flags["--brokers"]
    pipeline.write_config("\n".join(f"tables.{table}.where = {json.dumps(text)}" for table, text in conditions.items()))

    pipeline.run_command("apply", "--yes")
    for table, stored_filter in read_filters(db).items():
        assert select_ids(db, stored_filter) == select_ids(db, conditions[table]), (conditions[table], stored_filter)
    assert [conditions[table] for table in list_changed_tables(pipeline)] == []

    # A publication written by hand from the same text needs no change.
    db.execute_sql(
        "ALTER PUBLICATION pub SET TABLE " + ", ".join(f"{t} WHERE ({text})" for t, text in conditions.items())
    )
    assert [conditions[table] for table in list_changed_tables(pipeline)] == []

    # EXPLAIN's rendering omits collations, so `plan` must report each filter whose rows differ for that reason.
    explain = "EXPLAIN (VERBOSE, FORMAT JSON) SELECT ({}) AND true FROM sample"
    rendered = {
        table: db.query_value(explain.format(text))[0]["Plan"]["Output"][0] for table, text in conditions.items()
    }
    altered = set()
    for table, text in rendered.items():
        try:
            is_altered = select_ids(db, text) != select_ids(db, conditions[table])
        except psycopg.ProgrammingError:
            continue
        if is_altered:
            altered.add(table)
            db.execute_sql(
                f"ALTER PUBLICATION pub DROP TABLE {table}; ALTER PUBLICATION pub ADD TABLE {table} WHERE ({text})"
            )
    assert altered
    assert list_changed_tables(pipeline) == altered
    pipeline.run_command("plan", "--check", exit_code=3)


def test_run_refuses_a_filter_that_lacks_the_collation(db, pipeline):
    db.execute_sql(f"{PEOPLE}; CREATE PUBLICATION pub FOR TABLE person WHERE (name < 'M')")
    pipeline.write_config(COLLATED_CONFIG)
    pipeline.assert_command_fails("run --until-caught-up", "filter_not_enforced", "public.person")

    pipeline.run_command("apply", "--yes")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("INSERT INTO person VALUES ('carter'), ('Clark')")
    pipeline.wait_until_caught_up()
    assert sorted(event.key["name"] for event in pipeline.read_events("public.person")) == ["Adams", "Clark"]
    pipeline.terminate_process()

    db.execute_sql("ALTER TABLE person RENAME name TO surname")
    pipeline.run_command("plan", "--check")
    pipeline.run_command("run", "--until-caught-up")


@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_filter_that_the_state_records_as_enforced_is_checked_again(db, pipeline, is_renamed):
    db.execute_sql(f"{PEOPLE}; CREATE PUBLICATION pub FOR TABLE person WHERE (name < 'M')")
    pipeline.write_config("[tables.person]\nwhere = \"name < 'M'\"")
    pipeline.run_command("run", "--until-caught-up")
    record_filter(pipeline, "public.person", """name COLLATE "C" < 'M' """)
    pipeline.write_config(COLLATED_CONFIG)
    if is_renamed:
        db.execute_sql("ALTER TABLE person RENAME name TO surname")
        pipeline.assert_command_fails("plan --check", "filter_invalid", 'column "name" does not exist', exit_code=2)
    else:
        pipeline.run_command("plan", "--check", exit_code=3)
    pipeline.assert_command_fails("run --until-caught-up", "filter_not_enforced", "public.person")

    pipeline.write_config(COLLATED_CONFIG.replace("name", "surname") if is_renamed else COLLATED_CONFIG)
    pipeline.run_command("apply", "--yes")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)
    assert [event.value for event in pipeline.read_events("public.person") if "baker" in event.key.values()][-1] is None


def record_filter(pipeline, table, condition):
    """Rewrites the table's state record as the first release stored it after its `apply` had dropped COLLATE."""
    topic, key = f"{pipeline.name}.state", f"table {table}".encode()
    *_, record = (
        json.loads(message.value())
        for message in read_records(pipeline, "read_committed", include_internal=True)
        if message.key() == key
    )
    record["table"]["definition"]["wanted_filters"] = [condition]
    producer = Producer({"bootstrap.servers": pipeline.topics.brokers})
    producer.produce(topic, json.dumps(record), key, partition=0)
    assert producer.flush(30) == 0


def test_plan_refuses_a_condition_that_a_publication_cannot_hold(db, pipeline):
    db.execute_sql("""
        CREATE COLLATION custom (provider = icu, locale = 'und');
        CREATE TABLE t (
            id int PRIMARY KEY, name text, folded text COLLATE "und-x-icu", own text COLLATE custom, at date
        )
    """)
    del pipeline.flags["--brokers"]
    for condition, code, expected in [
        ("name COLLATE public.custom < 'M'", "filter_invalid", "user-defined collation"),
        ("own < 'M'", "filter_invalid", "user-defined collation"),
        ("at < 'today'", "filter_invalid", "'today'"),
        ("name::int > 0", "filter_invalid", "casts text to integer"),
        ("id::varchar(8) = '1'", "filter_invalid", "converts through text"),
        ("at::timestamptz IS NULL", "filter_invalid", "casts date to timestamp with time zone"),
        ("(string_to_array(name, ','))[1] = 'a'", "filter_invalid", "a subscript"),
        ("name = current_user", "filter_invalid", "the session's user"),
        ("id::numeric(5, 1) > 0 AND name::varchar = 'a'", "identity_change_required", "replica identity"),
        (
            "coalesce(name, 'm', folded) < 'M'",
            "identity_change_required",
            '"name", "folded" must be in the replica identity',
        ),
    ]:
        pipeline.write_config(f"tables.t.where = {json.dumps(condition)}")
        pipeline.assert_command_fails("plan", code, expected, exit_code=2)
