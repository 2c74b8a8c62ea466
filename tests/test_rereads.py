"""An unchanged out-of-line value is reread from its own row, through the index, in bounded memory."""

import pytest

from harness.consistency import assert_topics_match_tables
from harness.memory import assert_memory_bounded, start_with_memory_limit
from harness.process import wait_until


def get_bodies(pipeline, topic):
    """The first character of `body` in each created or updated row of `topic`, or None where it is missing."""
    rows = (event.value["after"] for event in pipeline.read_events(topic) if event.value and event.value["op"] in "cu")
    return [row["body"] and row["body"][0] for row in rows]


def test_a_reread_matches_the_text_of_the_tenant_and_the_key(db, pipeline):
    db.execute_sql("""
        CREATE EXTENSION citext;
        CREATE COLLATION ignore_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
        CREATE TABLE doc (id int PRIMARY KEY, tenant text COLLATE ignore_case NOT NULL, n int, body text);
        CREATE UNIQUE INDEX doc_identity ON doc (id, tenant);
        ALTER TABLE doc REPLICA IDENTITY USING INDEX doc_identity, ALTER body SET STORAGE EXTERNAL;
        INSERT INTO doc SELECT id, 'a', 0, repeat('a', 5000) FROM generate_series(1, 4) id;
        CREATE TABLE price (amount numeric, name citext, n int, body text, PRIMARY KEY (amount, name));
        ALTER TABLE price ALTER body SET STORAGE EXTERNAL;
        INSERT INTO price VALUES (1.0, 'x', 0, repeat('a', 5000)), (2, 'y', 0, repeat('a', 5000));
        CREATE PUBLICATION pub FOR TABLE doc, price
    """)
    pipeline.write_config('[tables.doc]\ntopic = "{name}.{tenant}.{table}"')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.terminate_process()
    db.run_psql("""
        UPDATE doc SET n = 1;
        UPDATE doc SET tenant = 'b' WHERE id = 1;
        DELETE FROM doc WHERE id = 2;
        INSERT INTO doc VALUES (2, 'b', 0, '');
        UPDATE doc SET tenant = 'A' WHERE id = 3;
        UPDATE doc SET body = repeat('b', 5000) WHERE id < 4;
        UPDATE price SET n = 1;
        DELETE FROM price;
        INSERT INTO price VALUES (1.00, 'x', 0, repeat('b', 5000)), (2, 'Y', 0, repeat('b', 5000));
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert get_bodies(pipeline, "a.doc") == [None, None, None, "a"]
    assert get_bodies(pipeline, "public.price") == [None, None, "b", "b"]
    pipeline.run_command("verify")


def test_a_reread_uses_the_index_without_usage_on_the_schema_of_a_key_type(db, pipeline, role):
    db.execute_sql(f"""
        CREATE SCHEMA types;
        CREATE TYPE types.mood AS ENUM ('glad');
        CREATE DOMAIN types.feeling AS types.mood;
        CREATE TABLE doc (
            name varchar(20) COLLATE "und-x-icu" NOT NULL, feeling types.feeling NOT NULL, n int, body text
        );
        CREATE UNIQUE INDEX doc_identity ON doc (feeling, name COLLATE "C");
        ALTER TABLE doc REPLICA IDENTITY USING INDEX doc_identity, ALTER body SET STORAGE EXTERNAL;
        INSERT INTO doc SELECT id, 'glad', 0, repeat('a', 5000 * (id = 7)::int) FROM generate_series(1, 20000) id;
        ANALYZE doc;
        GRANT SELECT ON doc TO {role};
        CREATE PUBLICATION pub FOR TABLE doc
    """)
    pipeline.write_config("[tables.doc]\nload = false")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("UPDATE doc SET n = 1 WHERE name = '7'")
    pipeline.wait_until_caught_up(timeout=30)
    assert get_bodies(pipeline, "public.doc") == ["a"]
    pipeline.terminate_process()
    statistics = "SELECT idx_tup_read FROM pg_stat_user_indexes WHERE indexrelname = 'doc_identity'"
    assert wait_until(lambda: db.query_value(statistics), "the reread's index scan to be counted") < 10


def test_a_root_whose_primary_key_is_being_restored_does_not_block(db, pipeline):
    db.execute_sql("""
        CREATE TABLE item (id int PRIMARY KEY);
        CREATE PUBLICATION pub FOR ALL TABLES WITH (publish_via_partition_root)
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("""
        CREATE TABLE event (id int NOT NULL, n int) PARTITION BY RANGE (id);
        CREATE TABLE event_1 PARTITION OF event FOR VALUES FROM (0) TO (10);
        CREATE TABLE event_2 PARTITION OF event FOR VALUES FROM (10) TO (20);
        INSERT INTO event VALUES (1, 0), (11, 0);
        ALTER TABLE ONLY event ADD PRIMARY KEY (id);
        ALTER TABLE ONLY event_1 ADD PRIMARY KEY (id)
    """)
    pipeline.wait_until_caught_up(timeout=30)
    db.run_psql("""
        ALTER TABLE ONLY event_2 ADD PRIMARY KEY (id);
        ALTER INDEX event_pkey ATTACH PARTITION event_1_pkey;
        ALTER INDEX event_pkey ATTACH PARTITION event_2_pkey;
        UPDATE event SET n = 1;
    """)
    pipeline.wait_until_caught_up(timeout=30)
    assert_topics_match_tables(pipeline)


@pytest.mark.parametrize(
    ("table_count", "updates"),
    [
        pytest.param(1, "BEGIN;" + "UPDATE doc_0 SET n = n + 1;" * 600 + "COMMIT;", id="one transaction"),
        pytest.param(1, "UPDATE doc_0 SET n = n + 1;" * 600, id="backlog", marks=pytest.mark.slow),
        pytest.param(40, 2 * "".join(f"UPDATE doc_{index} SET n = 1;" for index in range(40)), id="many tables"),
    ],
)
def test_reread_values_take_bounded_memory(db, pipeline, table_count, updates):
    body_bytes = 1_000_000 if table_count == 1 else 7_000_000
    for index in range(table_count):
        db.execute_sql(f"""
            CREATE TABLE doc_{index} (id int PRIMARY KEY, n int, body text);
            INSERT INTO doc_{index} VALUES (1, 0, repeat('a', {body_bytes}))
        """)
    db.execute_sql("CREATE PUBLICATION pub FOR ALL TABLES")
    pipeline.write_config('[tables."doc_*"]\nload = false')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.terminate_process()
    db.run_psql(updates)
    start_with_memory_limit(pipeline)
    pipeline.wait_until_caught_up()
    assert_memory_bounded(pipeline)
    reread_counts = (count for series, count in pipeline.get_metrics().items() if "reread" in series)
    assert sum(reread_counts) == updates.count("UPDATE")


def test_a_chunk_whose_rows_expand_takes_bounded_memory(db, pipeline):
    db.execute_sql("""
        CREATE TABLE item (id int PRIMARY KEY);
        INSERT INTO item SELECT generate_series(1, 7000);
        CREATE PUBLICATION pub FOR TABLE item
    """)
    pipeline.write_config(f'[tables.item]\nconstants.label = "{"x" * 20_000}"')
    start_with_memory_limit(pipeline)
    pipeline.wait_until_caught_up()
    assert_memory_bounded(pipeline)
    assert pipeline.find_log_events("load_finished", table="public.item")[0]["row_count"] == "7000"
