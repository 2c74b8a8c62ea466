"""Which records an automatic repair sends, and how much it reads."""

import json
import random
import threading
import time
from contextlib import contextmanager, suppress

import psycopg
import pytest

from harness.consistency import assert_topics_match_tables
from harness.records import replay_ids, replay_topics, select_rows

PARTITIONED_TABLE = """
    CREATE TABLE sale (id int PRIMARY KEY, amount int, region text) PARTITION BY RANGE (id);
    CREATE TABLE sale_0 PARTITION OF sale FOR VALUES FROM (0) TO (1000);
    INSERT INTO sale SELECT g, g, 'eu' FROM generate_series(0, 299) g;
    CREATE PUBLICATION pub FOR TABLE sale WITH (publish_via_partition_root = true, publish = '{}')
"""
ALL_OPERATIONS = "insert, update, delete, truncate"


def build_attach_sql(index, row_count):
    start = index * 1000
    return f"""
        CREATE TABLE sale_{index} (LIKE sale INCLUDING ALL);
        INSERT INTO sale_{index} SELECT g, g, 'eu' FROM generate_series({start}, {start + row_count - 1}) g;
        ALTER TABLE sale ATTACH PARTITION sale_{index} FOR VALUES FROM ({start}) TO ({start + 1000});
    """


def start_pipeline(pipeline, config=""):
    pipeline.write_config(config)
    pipeline.start_process()
    pipeline.wait_until_caught_up()


def read_values(pipeline, topic):
    values = (event.value for event in pipeline.read_events(topic) if event.value)
    return sorted(values, key=lambda value: value["source"]["position"])


def run_migration(pipeline, script, topic="public.sale"):
    """Returns the sorted `op` and `id` of each record that `script` causes without being streamed."""
    earlier_count = len(read_values(pipeline, topic))
    pipeline.database.run_psql(script)
    pipeline.wait_until_caught_up()
    values = [value for value in read_values(pipeline, topic)[earlier_count:] if value["source"]["cause"] != "change"]
    return sorted((value["op"], (value["after"] or value["before"])["id"]) for value in values)


def list_records(op, ids):
    return [(op, row_id) for row_id in ids]


def get_compared_row_count(pipeline):
    """Of the latest repair."""
    return int(pipeline.find_log_events("repair_finished")[-1]["compared_row_count"])


def assert_no_row_is_sent_twice(pipeline, topic="public.sale"):
    latest_rows = {}
    for value in read_values(pipeline, topic):
        row_id = (value["after"] or value["before"])["id"]
        assert value["op"] != "r" or latest_rows.get(row_id) != value["after"], f"row {row_id} was sent unchanged"
        latest_rows[row_id] = value["after"]


@contextmanager
def write_concurrently(db, statements, seed):
    """Runs random `statements` on another thread, each with a random `{id}` below 400."""
    is_stopping, rng = threading.Event(), random.Random(seed)

    def write_rows():
        with db.open_connection() as connection:
            while not is_stopping.wait(0.002):
                with suppress(psycopg.errors.DeadlockDetected):
                    connection.execute(rng.choice(statements).format(id=rng.randrange(400)))

    thread = threading.Thread(target=write_rows)
    thread.start()
    try:
        yield
        assert thread.is_alive(), "the writer has failed"
    finally:
        is_stopping.set()
        thread.join()


@pytest.mark.parametrize("archive", [False, True])
def test_partition_maintenance_sends_only_what_changed(db, pipeline, archive):
    db.execute_sql(PARTITIONED_TABLE.format(ALL_OPERATIONS))
    start_pipeline(pipeline, f"[tables.sale]\narchive = {json.dumps(archive)}")

    def list_deletes(ids):
        return [] if archive else list_records("d", ids)

    assert run_migration(pipeline, build_attach_sql(1, 0)) == []
    assert get_compared_row_count(pipeline) == 0
    assert run_migration(pipeline, build_attach_sql(2, 20)) == list_records("r", range(2000, 2020))
    assert get_compared_row_count(pipeline) == 20
    assert run_migration(pipeline, "VACUUM FULL sale; CLUSTER sale_0 USING sale_0_pkey; DROP TABLE sale_1") == []

    reattach = """BEGIN; ALTER TABLE sale DETACH PARTITION sale_2;
        UPDATE sale_2 SET amount = 0 WHERE id = 2001; DELETE FROM sale_2 WHERE id = 2002;
        ALTER TABLE sale ATTACH PARTITION sale_2 FOR VALUES FROM (2000) TO (3000); COMMIT"""
    assert run_migration(pipeline, reattach) == [*list_deletes([2002]), ("r", 2001)]
    assert run_migration(pipeline, "DROP TABLE sale_2") == list_deletes([2000, 2001, *range(2003, 2020)])
    assert replay_ids(pipeline, "public.sale") == {*range(300), *(range(2000, 2020) if archive else ())}


def test_rows_removed_before_a_poll_showed_their_partition_are_deleted(db, pipeline):
    db.execute_sql(PARTITIONED_TABLE.format(ALL_OPERATIONS))
    start_pipeline(pipeline, "[tables.sale]\narchive = false")
    pipeline.kill_process()
    db.run_psql(f"{build_attach_sql(1, 0)} INSERT INTO sale VALUES (1000), (1001); TRUNCATE sale_1")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)


def test_rewrites_send_nothing_and_other_changes_send_the_rows_that_differ(db, pipeline):
    db.execute_sql("""
        CREATE TABLE sale (id int PRIMARY KEY, amount int, region text);
        INSERT INTO sale SELECT g, g, 'eu' FROM generate_series(1, 100) g;
        CREATE PUBLICATION pub FOR TABLES IN SCHEMA public
    """)
    start_pipeline(pipeline)
    # pg_repack copies the rows to another table, and exchanges the two tables' files in the catalog.
    swap_files = """BEGIN; CREATE SCHEMA repack; CREATE TABLE repack.copy (LIKE sale INCLUDING ALL);
        INSERT INTO repack.copy SELECT * FROM sale ORDER BY id DESC;
        UPDATE pg_class c SET relfilenode = other.relfilenode FROM pg_class other,
            (VALUES ('sale', 'repack.copy'), ('sale_pkey', 'repack.copy_pkey')) pair (first, second)
        WHERE (c.oid, other.oid) IN ((first::regclass, second::regclass), (second::regclass, first::regclass));
        COMMIT; DROP SCHEMA repack CASCADE"""
    for script in ("VACUUM FULL sale", swap_files, "ALTER TABLE sale ALTER id TYPE bigint"):
        repair_count = len(pipeline.find_log_events("repair_finished"))
        assert run_migration(pipeline, script) == [], script
        assert len(pipeline.find_log_events("repair_finished")) > repair_count, script

    rewrite = "ALTER TABLE sale ALTER amount TYPE int USING greatest(amount, 3)"
    assert run_migration(pipeline, rewrite) == list_records("r", [1, 2])
    assert run_migration(pipeline, "ALTER TABLE sale DROP region") == list_records("r", range(1, 101))
    assert_topics_match_tables(pipeline)

    earlier_count = len(read_values(pipeline, "public.sale"))
    pipeline.run_command("resync", "sale")
    pipeline.wait_until_caught_up()
    assert len(read_values(pipeline, "public.sale")) == earlier_count + 100


@pytest.mark.parametrize(
    ("operations", "settings", "expected_ops"),
    [
        (ALL_OPERATIONS, "", "dr"),
        (ALL_OPERATIONS, "archive = true", "r"),
        (ALL_OPERATIONS, 'topic = "{name}.{region}.sale"', "dr"),
        ("insert, delete", "", "dr"),
        ("insert", "", "r"),
    ],
)
def test_changed_filter_sends_the_rows_that_entered_or_left(db, pipeline, operations, settings, expected_ops):
    db.execute_sql(f"""
        CREATE TABLE sale (id int, region text, amount int, PRIMARY KEY (id, region));
        INSERT INTO sale SELECT g, 'eu', g FROM generate_series(1, 100) g;
        CREATE PUBLICATION pub FOR TABLE sale WHERE (id <= 50) WITH (publish = '{operations}')
    """)
    start_pipeline(pipeline, f"[tables.sale]\n{settings}")
    expected = [*list_records("d", [1, 2]), *list_records("r", [51, 52, 53])]
    topic = "eu.sale" if "topic" in settings else "public.sale"
    sent = run_migration(pipeline, "ALTER PUBLICATION pub SET TABLE sale WHERE (id > 2 AND id <= 53)", topic)
    assert sent == [record for record in expected if record[0] in expected_ops]


@pytest.mark.parametrize(
    "config",
    [
        "[tables.sale]\narchive = false\nload = false",
        '[topics]\nconfig = { "cleanup.policy" = "compact,delete", "retention.ms" = "86400000" }\n'
        "[tables.sale]\narchive = false",
    ],
)
def test_absent_key_differs_only_in_an_attached_partition(db, pipeline, config):
    db.execute_sql(PARTITIONED_TABLE.format(ALL_OPERATIONS))
    db.execute_sql("ALTER PUBLICATION pub SET TABLE sale WHERE (id >= 300)")
    start_pipeline(pipeline, config)
    run_migration(pipeline, "INSERT INTO sale VALUES (300, 0), (301, 0)")
    assert run_migration(pipeline, "ALTER PUBLICATION pub SET TABLE sale WHERE (id <> 300)") == [("d", 300)]
    assert run_migration(pipeline, "ALTER TABLE sale ALTER amount TYPE int USING amount + 1") == [("r", 301)]
    assert run_migration(pipeline, build_attach_sql(1, 3)) == list_records("r", range(1000, 1003))
    pipeline.run_command("status", "--check")


@pytest.mark.parametrize("round_count", [4, pytest.param(30, marks=pytest.mark.slow)])
def test_rounds_of_attaching_and_dropping_under_writes_send_no_unchanged_row(db, pipeline, seed, round_count):
    db.execute_sql(PARTITIONED_TABLE.format(ALL_OPERATIONS))
    start_pipeline(pipeline, "[tables.sale]\narchive = false")
    statements = [
        "UPDATE sale SET amount = amount + 1 WHERE id % 1000 = {id}",
        "INSERT INTO sale VALUES ({id}, 0) ON CONFLICT DO NOTHING",
        "DELETE FROM sale WHERE id % 1000 = {id}",
    ]
    with write_concurrently(db, statements, seed):
        for index in range(1, round_count + 1):
            db.run_psql(build_attach_sql(index, 400))
            if index > 2:
                db.execute_sql(f"LOCK sale; DROP TABLE sale_{index - 2}")
            if index % 2 == 0:
                pipeline.wait_until_caught_up()
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)
    assert_no_row_is_sent_twice(pipeline)


@pytest.mark.slow
def test_rows_that_unpublished_updates_move_are_sent_and_not_deleted(db, pipeline, seed):
    db.execute_sql(PARTITIONED_TABLE.format("insert, delete, truncate"))
    start_pipeline(pipeline, "[load]\nmax_rows_per_second = 2000\n[tables.sale]\narchive = false")
    with write_concurrently(db, ["UPDATE sale SET amount = amount WHERE id % 1000 % 10 = {id} % 10"], seed):
        sent = run_migration(pipeline, f"BEGIN; {build_attach_sql(1, 900)} COMMIT; VACUUM FULL sale_0")
    assert sent == list_records("r", range(1000, 1900))


def test_killed_repair_does_not_send_its_rows_twice(db, pipeline):
    db.execute_sql(PARTITIONED_TABLE.format(ALL_OPERATIONS))
    start_pipeline(pipeline, "[load]\nmax_rows_per_second = 150\n[tables.sale]\narchive = false")
    loaded_count = len(read_values(pipeline, "public.sale"))
    db.run_psql(build_attach_sql(1, 1000))
    pipeline.process.wait_until(lambda: len(read_values(pipeline, "public.sale")) > loaded_count, "the first rows")
    pipeline.kill_process()
    assert not pipeline.find_log_events("repair_finished")
    start_pipeline(pipeline, "[tables.sale]\narchive = false")
    assert_topics_match_tables(pipeline)
    assert_no_row_is_sent_twice(pipeline)


@pytest.mark.slow
def test_frequent_partition_maintenance_starves_no_repair_and_no_sweep(db, pipeline):
    db.execute_sql(PARTITIONED_TABLE.format(ALL_OPERATIONS))
    db.run_psql(f"""{build_attach_sql(1, 1000)} {build_attach_sql(2, 1000)} {build_attach_sql(3, 0)}
        CREATE TABLE queue AS SELECT 1 id; ALTER TABLE queue ADD PRIMARY KEY (id);
        ALTER PUBLICATION pub ADD TABLE queue""")
    start_pipeline(pipeline, "[tables.sale]\narchive = false")
    pipeline.kill_process()
    # A comparison now takes several catalog polls.
    start_pipeline(pipeline, "[load]\nmax_rows_per_second = 500\n[tables.sale]\narchive = false")
    db.execute_sql("TRUNCATE sale_0")
    pipeline.wait_for_state("loading")
    db.execute_sql("TRUNCATE queue")
    pipeline.process.wait_until(lambda: not replay_ids(pipeline, "public.queue"), "the sweep")
    assert not pipeline.find_log_events("repair_finished")

    def truncate_until_repaired():
        db.execute_sql("TRUNCATE sale_3")
        time.sleep(0.2)
        return 0 not in replay_ids(pipeline, "public.sale")

    pipeline.process.wait_until(truncate_until_repaired, "the repair's deletes", timeout=60)
    assert_no_row_is_sent_twice(pipeline)


@pytest.mark.slow
def test_first_load_continues_through_ddl_without_repeating_rows(db, pipeline):
    db.execute_sql(PARTITIONED_TABLE.format(ALL_OPERATIONS))
    db.run_psql(build_attach_sql(1, 1000) + build_attach_sql(2, 1000))
    pipeline.write_config("[load]\nmax_rows_per_second = 1000\n[tables.sale]\narchive = false")
    pipeline.start_process()
    pipeline.wait_for_state("loading")
    db.run_psql(f"{build_attach_sql(3, 10)} DROP TABLE sale_1")
    pipeline.wait_for_log_event("reload_scheduled")
    db.execute_sql("ALTER PUBLICATION pub SET TABLE sale WHERE (id <> 5)")
    pipeline.wait_until_caught_up()
    assert replay_topics(pipeline) == {"public.sale": select_rows(pipeline, "SELECT * FROM sale WHERE id <> 5")}
    assert_no_row_is_sent_twice(pipeline)


def test_repairs_of_many_small_tables_send_nothing(db, pipeline):
    table_count = 40
    db.execute_sql("".join(f"CREATE TABLE t{index} (id int PRIMARY KEY);" for index in range(table_count)))
    db.execute_sql("".join(f"INSERT INTO t{index} VALUES (1);" for index in range(table_count)))
    db.execute_sql("CREATE PUBLICATION pub FOR ALL TABLES")
    start_pipeline(pipeline, "[topics]\npartitions = 1")
    partitions = pipeline.topics.list_partitions()
    end_offset_sum = pipeline.topics.sum_end_offsets(partitions)
    db.execute_sql("ALTER PUBLICATION pub SET (publish_via_partition_root = true)")
    pipeline.wait_until_caught_up(timeout=30)
    assert len(pipeline.find_log_events("repair_finished")) == table_count
    assert pipeline.topics.sum_end_offsets(partitions) == end_offset_sum
