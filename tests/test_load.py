"""A load respects its rate limit, needs minimal privileges, uses bounded memory, and resumes after a kill."""

import pytest

from harness.consistency import assert_topics_match_tables


def test_a_limited_load_resumes_after_a_kill(db, pipeline):
    row_count, rate = 6000, 1500
    db.execute_sql(f"""
        CREATE TABLE item AS SELECT g AS id, md5(g::text) FROM generate_series(1, {row_count}) g;
        ALTER TABLE item ADD PRIMARY KEY (id);
        CREATE PUBLICATION pub FOR TABLE item
    """)
    pipeline.write_config(f"[load]\nworkers = 1\nmax_rows_per_second = {rate}")
    topics = pipeline.topics
    pipeline.start_process()
    pipeline.process.wait_until(
        lambda: topics.sum_end_offsets(topics.list_partitions(), committed=True) > 1000, "the first chunks"
    )
    pipeline.kill_process()
    assert topics.sum_end_offsets(topics.list_partitions()) < row_count, "max_rows_per_second did not throttle the load"
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert sorted(event.key["id"] for event in pipeline.read_events("public.item")) == list(range(1, row_count + 1))


def test_grants_on_the_published_columns_and_on_a_root_are_enough(db, pipeline, role):
    db.execute_sql(f"""
        CREATE TABLE item (id int PRIMARY KEY, n int, body text, secret text);
        CREATE TABLE tree (LIKE item INCLUDING ALL) PARTITION BY HASH (id);
        CREATE TABLE narrow (LIKE item INCLUDING ALL) PARTITION BY RANGE (id);
        CREATE SCHEMA closed;
        CREATE TABLE closed.tree_0 PARTITION OF tree FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE closed.tree_1 PARTITION OF tree FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        CREATE TABLE closed.narrow_low PARTITION OF narrow FOR VALUES FROM (0) TO (5);
        CREATE TABLE closed.narrow_rest PARTITION OF narrow DEFAULT;
        INSERT INTO item SELECT id, 0, string_agg(md5(g::text), ''), 'private'
        FROM generate_series(1, 9) id, generate_series(1, 300) g GROUP BY id;
        INSERT INTO narrow TABLE item;
        INSERT INTO tree SELECT id, n, body FROM item;
        CREATE PUBLICATION pub FOR TABLE item (id, n, body) WHERE (id > 1), tree, narrow (id, n, body)
            WITH (publish_via_partition_root = true);
        GRANT SELECT (id, n, body, ctid) ON item TO {role};
        GRANT SELECT (id, n, body, ctid, tableoid) ON narrow TO {role};
        GRANT SELECT ON tree TO {role}
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)
    db.execute_sql("UPDATE item SET n = 1; UPDATE tree SET n = 1; UPDATE narrow SET n = 1")
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)


@pytest.mark.slow
def test_huge_rows_are_loaded_and_reread_in_bounded_memory(db, pipeline):
    row_count, row_bytes = 200, 2 << 20
    db.execute_sql(f"""
        CREATE TABLE doc (id int PRIMARY KEY, n int, body text);
        INSERT INTO doc SELECT g, 0, repeat(md5(g::text), {row_bytes // 32}) FROM generate_series(1, {row_count}) g;
        CREATE PUBLICATION pub FOR TABLE doc
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up(timeout=300)
    db.execute_sql("UPDATE doc SET n = 1 WHERE id % 2 = 0")
    pipeline.wait_until_caught_up(timeout=300)

    assert pipeline.process.get_peak_memory() < row_count * row_bytes / 2
    images = (event.value["after"] for event in pipeline.read_events("public.doc"))
    latest = {row["id"]: (row["n"], len(row["body"])) for row in images}
    assert latest == {key: (1 - key % 2, row_bytes) for key in range(1, row_count + 1)}
