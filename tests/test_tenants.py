"""Tenant topics and constants. Each row is in its tenant's topic and in no other."""

import json
from collections import defaultdict

from confluent_kafka import Producer

import replay
from harness.records import read_records, replay_topics, select_rows, sort_rows

TOPIC_SETTING = 'topic = "{name}.{tenant}.{table}"'
UNUSUAL_TENANTS = [None, "null", "", "a.b", "a_b", "a b", "é", "..", "x" * 300, "x" * 301, "public", "A", "a"]


def assert_tenants_separated(pipeline, *tables, columns="*"):
    """Asserts that the topics hold the rows of `tables` grouped by table and tenant, under any topic names."""
    groups = defaultdict(list)
    for table in tables:
        for row in select_rows(pipeline, f"SELECT {columns} FROM {table}"):
            groups[table, row["tenant"]].append(row)
    topics = replay_topics(pipeline)
    assert sorted(map(sort_rows, groups.values()), key=repr) == sorted(topics.values(), key=repr)
    return topics


def test_rows_are_routed_to_their_tenant_for_any_tenant_value(db, pipeline, registry):
    db.execute_sql("""
        CREATE TABLE keyed (id int PRIMARY KEY, tenant text, n int);
        CREATE TABLE keyless (id int, tenant text, n int);
        ALTER TABLE keyed REPLICA IDENTITY FULL; ALTER TABLE keyless REPLICA IDENTITY FULL;
        CREATE PUBLICATION pub FOR TABLE keyed, keyless
    """)

    def execute_on_both_tables(statement, *parameters):
        for table in ("keyed", "keyless"):
            db.execute_sql(statement.replace("$table", table), *parameters)

    def wait_and_assert_tenants():
        pipeline.wait_until_caught_up()
        return assert_tenants_separated(pipeline, "keyed", "keyless", columns="*, '07' AS shard")

    insert_rows = "INSERT INTO $table SELECT id + %s, tenant, 0 FROM unnest(%s::text[]) WITH ORDINALITY t(tenant, id)"
    execute_on_both_tables(insert_rows, 0, UNUSUAL_TENANTS[::2])
    pipeline.write_config(f'[tables."key*"]\n{TOPIC_SETTING}\nconstants.shard = "07"')
    pipeline.start_process()
    wait_and_assert_tenants()
    execute_on_both_tables(insert_rows, 100, UNUSUAL_TENANTS)
    execute_on_both_tables("UPDATE $table SET tenant = 'moved' WHERE id IN (1, 2)")
    execute_on_both_tables("UPDATE $table SET tenant = NULL WHERE id = 3")
    execute_on_both_tables("UPDATE $table SET n = 1 WHERE id > 105")
    execute_on_both_tables("DELETE FROM $table WHERE id IN (4, 101)")
    topics = wait_and_assert_tenants()
    assert [row["id"] for row in topics["moved.keyed"]] == [1, 2]
    assert [row["id"] for row in topics["null.keyed"]] == [3]
    assert [event.key for event in pipeline.read_events("moved.keyed")] == [{"id": n, "shard": "07"} for n in (1, 2)]

    pipeline.kill_process()
    execute_on_both_tables(
        "ALTER TABLE $table ALTER tenant TYPE text USING CASE WHEN id % 2 = 0 THEN 'rewritten' ELSE tenant END"
    )
    execute_on_both_tables("ALTER TABLE $table ADD added int DEFAULT 1")
    pipeline.start_process()
    wait_and_assert_tenants()
    pipeline.run_command("verify")
    execute_on_both_tables("TRUNCATE $table")
    execute_on_both_tables(insert_rows, 200, ["a", "last"])
    assert wait_and_assert_tenants().keys() == {
        f"{tenant}.{table}" for tenant in ("a", "last") for table in ("keyed", "keyless")
    }

    for message in read_records(pipeline, "read_committed", include_internal=False):
        for kind, framed in (("key", message.key()), ("value", message.value())):
            if framed:
                schema = registry.schemas[int.from_bytes(framed[1:5]) - 1]
                assert schema in registry.subjects[f"{message.topic()}-{kind}"]
    assert registry.rejections == []


def test_tenant_topics_survive_a_killed_load_a_misplaced_row_and_max_per_table(db, pipeline):
    db.execute_sql("""
        CREATE TABLE item (id int, tenant int, PRIMARY KEY (id, tenant));
        INSERT INTO item SELECT g, g / 500 FROM generate_series(0, 5999) g;
        CREATE PUBLICATION pub FOR TABLE item
    """)
    config = f"tables.item.{TOPIC_SETTING}\ntopics.max_per_table = 12\n"
    pipeline.write_config(config + "load.max_rows_per_second = 1000")
    for topic_count in (2, 5):
        pipeline.start_process()
        pipeline.process.wait_until(
            lambda minimum=topic_count: len(pipeline.topics.list_partitions()) >= minimum, "more tenants"
        )
        db.execute_sql(f"UPDATE item SET tenant = 0 WHERE tenant IN (1, 11) AND id % 100 = {topic_count}")
        pipeline.kill_process()
    assert not pipeline.find_log_events("load_finished")
    pipeline.write_config(config)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert len(assert_tenants_separated(pipeline, "item")) == 12

    misplaced_record = next(pipeline.topics.read_messages("3.item"))
    producer = Producer({"bootstrap.servers": pipeline.topics.brokers})
    producer.produce(f"{pipeline.name}.2.item", misplaced_record.value(), misplaced_record.key())
    assert producer.flush(30) == 0
    (report,) = json.loads(pipeline.run_command("verify", "--json", exit_code=3).stdout)["tables"]
    assert report["surplus"]["keys"] == [
        replay.AvroDecoder(pipeline.registry_url).decode_message(misplaced_record.key())[0]
    ]
    assert report["missing"]["count"] == report["altered"]["count"] == 0
    pipeline.run_command("resync", "item")
    db.execute_sql("INSERT INTO item VALUES (0, 12)")
    pipeline.wait_until_blocked("too_many_tenants", "12 tenants", "max_per_table")
    pipeline.write_config(config.replace("12", "13"))
    pipeline.wait_until_caught_up()
    assert len(assert_tenants_separated(pipeline, "item")) == 13
    pipeline.run_command("verify")


def test_changed_constants_need_a_purge_and_colliding_names_get_separate_topics(db, pipeline):
    db.execute_sql("""
        CREATE TABLE c (id int, tenant text, PRIMARY KEY (id, tenant)); CREATE TABLE b_c (LIKE c INCLUDING ALL);
        INSERT INTO c VALUES (1, 'a_b'); INSERT INTO b_c VALUES (2, 'a');
        CREATE PUBLICATION pub FOR TABLE c, b_c
    """)
    config = f'[tables."*"]\n{TOPIC_SETTING}\nconstants.shard = "07"'
    pipeline.write_config(config)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert_tenants_separated(pipeline, "c", "b_c", columns="*, '07' AS shard")
    pipeline.write_config(config.replace("07", "08"))
    pipeline.wait_until_blocked("incompatible_table_change", "--purge")
    pipeline.run_command("resync", "--all", "--purge")
    pipeline.wait_until_caught_up()
    assert_tenants_separated(pipeline, "c", "b_c", columns="*, '08' AS shard")
    pipeline.run_command("verify")
