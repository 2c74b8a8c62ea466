"""Changes that leave a table's visible catalog rows unchanged, but alter the expected content of its topic."""

import subprocess

from harness.database import Database
from harness.leaks import find_leaking_topics
from harness.pipeline import Pipeline
from harness.postgres import NEWEST_VERSION, Postgres
from harness.records import replay_topics, select_rows


def count_loaded_rows(pipeline, table):
    return sum(event.value["op"] == "r" for event in pipeline.read_events(table) if event.value)


def test_rows_written_while_the_schema_was_published_are_not_sent(db, pipeline):
    db.run_psql("""
        CREATE TABLE region (id int PRIMARY KEY, note text);
        CREATE SCHEMA other; CREATE TABLE other.region (id int PRIMARY KEY);
        INSERT INTO region VALUES (1, 'a'); INSERT INTO other.region VALUES (1);
        CREATE PUBLICATION pub FOR TABLE region WHERE (id < 100), other.region WHERE (id < 100);
    """)
    pipeline.write_config('tables."*.region".where = "id < 100"')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    add_schema = "ALTER PUBLICATION pub ADD TABLES IN SCHEMA public;"

    def build_writes(row_id):
        return f"""
            INSERT INTO region VALUES ({row_id}, 'b'), ({100 + row_id}, 'private');
            ALTER PUBLICATION pub DROP TABLES IN SCHEMA public;
        """

    for row_id in (2, 3):
        pipeline.kill_process()
        db.run_psql(f"{add_schema} {build_writes(row_id)} VACUUM FULL pg_publication_namespace")
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        assert find_leaking_topics(pipeline) == set()
    db.execute_sql(add_schema + build_writes(4))
    pipeline.wait_until_caught_up()

    # The pipeline sees the uncommitted row, and has reloaded the table before the transaction writes to it.
    with db.open_connection() as migration:
        migration.execute(f"BEGIN; {add_schema}")
        db.execute_sql("INSERT INTO region VALUES (5, 'b')")
        pipeline.wait_until_caught_up()
        migration.execute(f"{build_writes(6)} COMMIT")
    pipeline.wait_until_caught_up()
    assert find_leaking_topics(pipeline) == set()
    assert replay_topics(pipeline)["public.region"] == select_rows(pipeline, "SELECT * FROM region WHERE id < 100")

    loaded_row_count = count_loaded_rows(pipeline, "public.region")
    pipeline.kill_process()
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert count_loaded_rows(pipeline, "public.region") == loaded_row_count
    assert count_loaded_rows(pipeline, "other.region") == 1


def test_renamed_objects_and_enum_labels_are_repaired(db, pipeline):
    db.run_psql("""
        CREATE TYPE mood AS ENUM ('calm'); CREATE TYPE size AS ENUM ('small');
        CREATE TABLE target (); CREATE FUNCTION handler() RETURNS int LANGUAGE sql AS 'SELECT 1';
        CREATE TABLE audit (id int PRIMARY KEY, relation regclass); INSERT INTO audit VALUES (1, 'target');
        CREATE TABLE job (id int PRIMARY KEY, steps regproc[]); INSERT INTO job VALUES (1, '{handler}');
        CREATE TABLE diary (id int PRIMARY KEY, mood mood);
        CREATE TABLE shirt (id int PRIMARY KEY, size size); INSERT INTO shirt VALUES (1, 'small');
        CREATE PUBLICATION pub FOR TABLE audit, job, diary, shirt;
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    for statement in (
        "CREATE TABLE unrelated (id int PRIMARY KEY)",
        "REINDEX TABLE CONCURRENTLY unrelated",
        "DROP TABLE unrelated",
    ):
        db.execute_sql(statement)
        pipeline.wait_until_caught_up()
    assert count_loaded_rows(pipeline, "public.audit") == 1
    db.execute_sql("ALTER FUNCTION handler RENAME TO worker")
    pipeline.wait_until_caught_up()
    assert replay_topics(pipeline)["public.job"] == [{"id": 1, "steps": ["public.worker"]}]

    pipeline.kill_process()
    db.run_psql("""
        ALTER TABLE target RENAME TO renamed;
        ALTER TYPE mood ADD VALUE 'glad'; INSERT INTO diary VALUES (1, 'glad');
        ALTER TYPE mood RENAME VALUE 'glad' TO 'happy'; ALTER TYPE mood ADD VALUE 'glad';
        ALTER TYPE size ADD VALUE 'medium'; ALTER TYPE size ADD VALUE 'large';
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    topics = replay_topics(pipeline)
    assert topics["public.audit"] == [{"id": 1, "relation": "public.renamed"}]
    assert topics["public.diary"] == [{"id": 1, "mood": "happy"}]
    assert count_loaded_rows(pipeline, "public.shirt") == 1


def test_money_is_repaired_after_a_change_of_lc_monetary(brokers, monkeypatch):
    server = Postgres()
    # Japanese yen have no fractional digits, so the same stored value is a hundred times as large.
    subprocess.run(["localedef", "-i", "ja_JP", "-f", "UTF-8", server.work_directory / "ja_JP.UTF-8"], check=True)
    monkeypatch.setenv("LOCPATH", str(server.work_directory))
    with server, Database(server.url) as db, Pipeline(db, brokers) as pipeline:
        db.execute_sql("CREATE TABLE price (id int PRIMARY KEY, amount money); INSERT INTO price VALUES (1, 12)")
        db.execute_sql("CREATE PUBLICATION pub FOR TABLE price")
        pipeline.write_config('tables.price.text = ["amount"]')
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        server.alter_settings(lc_monetary="ja_JP.UTF-8")
        pipeline.wait_until_caught_up()
        assert replay_topics(pipeline)["public.price"] == [{"id": 1, "amount": "\N{FULLWIDTH YEN SIGN}1,200"}]
        db.execute_sql(f"ALTER DATABASE {db.name} SET lc_monetary = 'C'")
        pipeline.wait_until_caught_up()
        assert replay_topics(pipeline)["public.price"] == [{"id": 1, "amount": "$12.00"}]


def test_a_column_generated_from_a_protected_one_is_withheld_until_the_config_names_it(brokers):
    with Postgres(NEWEST_VERSION) as server, Database(server.url) as db, Pipeline(db, brokers) as pipeline:
        db.run_psql("""
            CREATE TABLE payment (id int PRIMARY KEY, card text,
                lower_card text GENERATED ALWAYS AS (lower(card)) STORED,
                next_id int GENERATED ALWAYS AS (id + 1) STORED);
            INSERT INTO payment VALUES (1, 'private-1234');
            CREATE PUBLICATION pub FOR TABLE payment WITH (publish_generated_columns = stored);
        """)
        pipeline.write_config('tables.payment.mask.card = "redact"')
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        db.execute_sql("ALTER TABLE payment ALTER lower_card DROP EXPRESSION")
        pipeline.wait_until_caught_up()
        expected_row = {"id": 1, "card": "[redacted]", "next_id": 2}
        assert replay_topics(pipeline)["public.payment"] == [expected_row]
        pipeline.write_config('tables.payment.mask = { card = "redact", lower_card = "last:4" }')
        pipeline.wait_until_caught_up()
        assert replay_topics(pipeline)["public.payment"] == [expected_row | {"lower_card": "****1234"}]
        assert find_leaking_topics(pipeline) == set()
