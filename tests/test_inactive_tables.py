"""Tables that leave the publication or are renamed. No check passes while a configured table is not delivered."""

import json

import pytest
from confluent_kafka import Producer

from harness.consistency import assert_topics_match_tables
from harness.records import replay_ids

RENAME_SWAP = """
    CREATE TABLE item_new (LIKE item INCLUDING ALL);
    INSERT INTO item_new SELECT * FROM item WHERE id <= 50;
    ALTER TABLE item RENAME TO item_old;
    ALTER TABLE item_new RENAME TO item;
"""


def list_table_states(pipeline):
    tables = pipeline.get_status()["tables"]
    return {entry["table"]: (entry["state"], entry["topic"].removeprefix(pipeline.name)) for entry in tables}


def assert_checks_fail(pipeline, table, code="table_unpublished"):
    outputs = [
        pipeline.assert_command_fails("wait --timeout 60", code),
        pipeline.run_command("status", "--check", exit_code=3).stderr,
        pipeline.run_command("verify", exit_code=3).stdout,
        pipeline.run_command("verify", table, "--json", exit_code=3).stdout,
    ]
    for output in outputs:
        assert f"public.{table} is not being delivered" in output


@pytest.mark.parametrize("statement", [RENAME_SWAP, "ALTER TABLE item DROP label CASCADE"], ids=["swap", "cascade"])
def test_every_check_names_a_configured_table_that_has_left_the_publication(db, item_table, pipeline, statement):
    db.execute_sql("ALTER PUBLICATION pub SET TABLE item (id, label)")
    pipeline.write_config('[tables."public.item"]')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql(statement)
    assert_checks_fail(pipeline, "item")
    pipeline.process.wait_until(lambda: pipeline.get_metrics()["pgsluice_stale_tables"] == 1, "the stale-table metric")

    db.execute_sql("ALTER PUBLICATION pub SET TABLE item")
    pipeline.wait_until_caught_up()
    pipeline.run_command("status", "--check")
    pipeline.run_command("verify")


def test_a_table_flag_counts_as_configuration(db, item_table, pipeline):
    pipeline.start_process("--table", "item")
    pipeline.wait_until_caught_up()
    db.execute_sql(RENAME_SWAP)
    assert_checks_fail(pipeline, "item")


def test_a_table_that_is_removed_on_purpose_fails_no_check(db, item_table, pipeline):
    db.execute_sql("""
        CREATE TABLE dropped (id int PRIMARY KEY);
        CREATE TABLE withdrawn (id int PRIMARY KEY);
        ALTER PUBLICATION pub ADD TABLE dropped, withdrawn
    """)
    pipeline.write_config("[tables.item]\n[tables.dropped]\n[tables.withdrawn]")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.write_config("[tables.item]\n[tables.dropped]")
    db.execute_sql("DROP TABLE dropped; ALTER PUBLICATION pub DROP TABLE withdrawn; ALTER TABLE item RENAME TO product")
    pipeline.wait_until_caught_up()
    pipeline.run_command("status", "--check")
    pipeline.run_command("verify")

    db.execute_sql("DROP TABLE product")
    assert "streams no table" in pipeline.run_command("verify", exit_code=3).stdout


def test_verify_names_held_tables_and_those_that_the_state_has_lost(db, item_table, pipeline, brokers):
    db.execute_sql("CREATE TABLE unnamed (id int PRIMARY KEY); ALTER PUBLICATION pub ADD TABLE unnamed")
    pipeline.write_config('tables.item.never = ["label"]')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert "held     public.unnamed" in pipeline.run_command("verify").stdout
    assert json.loads(pipeline.run_command("verify", "--json").stdout)["held"] == ["public.unnamed"]

    producer = Producer({"bootstrap.servers": brokers})
    producer.produce(f"{pipeline.name}.state", key="table public.item", value=None)
    assert producer.flush(30) == 0
    assert "public.item is published, but" in pipeline.run_command("verify", exit_code=3).stdout


@pytest.mark.parametrize("renames_section", [True, False])
def test_a_renamed_table_keeps_its_fixed_topic_and_its_keys(db, item_table, pipeline, renames_section):
    pipeline.write_config('tables.item.topic = "{name}.items"')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    keys = {message.key() for message in pipeline.topics.read_messages("items")}
    if renames_section:
        pipeline.write_config('tables.product.topic = "{name}.items"')
    db.run_psql("DELETE FROM item WHERE id = 1; ALTER TABLE item RENAME TO product; DELETE FROM product WHERE id = 2")
    pipeline.wait_until_caught_up()
    pipeline.kill_process()
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert replay_ids(pipeline, "items") == set(range(3, 101))
    assert {message.key() for message in pipeline.topics.read_messages("items")} == keys
    assert list_table_states(pipeline) == {"public.product": ("streaming", ".items")}
    pipeline.run_command("verify")


def test_a_fixed_topic_follows_the_name_in_a_swap_and_moves_to_another_table_after_a_purge(db, item_table, pipeline):
    db.execute_sql("DROP PUBLICATION pub; CREATE PUBLICATION pub FOR ALL TABLES")
    pipeline.write_config('tables.item.topic = "{name}.items"')
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql(RENAME_SWAP)
    pipeline.wait_until_caught_up()
    assert replay_ids(pipeline, "items") == set(range(1, 51))

    pipeline.write_config('tables.product.topic = "{name}.items"')
    db.execute_sql(
        "DROP TABLE item, item_old; CREATE TABLE product (id int PRIMARY KEY); INSERT INTO product VALUES (7)"
    )
    pipeline.assert_command_fails(
        "wait --timeout 60", "topic_name_conflict", "resync public.product --purge", exit_code=2
    )
    pipeline.run_command("resync", "product", "--purge")
    pipeline.wait_until_caught_up()
    assert replay_ids(pipeline, "items") == {7}


def test_a_restore_blocks_no_other_table_while_a_key_is_missing(db, item_table, pipeline):
    db.execute_sql("""
        CREATE TABLE supplier (id int PRIMARY KEY);
        INSERT INTO supplier VALUES (1), (2);
        DROP PUBLICATION pub;
        CREATE PUBLICATION pub FOR ALL TABLES
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("""
        DROP TABLE supplier;
        CREATE TABLE supplier (id int NOT NULL);
        CREATE TABLE depot (id int NOT NULL);
        ALTER TABLE depot REPLICA IDENTITY FULL;
        INSERT INTO supplier VALUES (2), (3);
        INSERT INTO depot VALUES (1);
        DELETE FROM item WHERE id > 1
    """)
    assert_checks_fail(pipeline, "supplier", "table_key_removed")
    assert replay_ids(pipeline, "public.item") == {1}
    db.execute_sql("ALTER TABLE supplier ADD PRIMARY KEY (id); ALTER TABLE depot ADD PRIMARY KEY (id)")
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)
    assert not pipeline.find_log_events("pipeline_blocked")
