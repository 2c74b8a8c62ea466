"""`partition_by` selects a record's partition by chosen columns, through moves, loads, sweeps and repairs."""

import json

import pytest
from confluent_kafka import Producer

from harness.partitioning import POSITION_HEADER, compute_partition, find_anomalies, read_partitioned_records
from harness.records import HMAC_KEY, compute_hmac, select_rows

PARTITION_COUNT = 4
MOVABLE = 'partition_by = ["account_id"]\nallow_partition_moves = true\nidentity = "index"\n'
PAYMENT = """
    CREATE TABLE {table} (id int PRIMARY KEY, account_id int NOT NULL, note text);
    INSERT INTO {table} SELECT g, g % 7, 'loaded' FROM generate_series(1, 40) g;
"""


def apply_config(pipeline, sections):
    pipeline.flags.pop("--publication", None)
    pipeline.env["PGSLUICE_HMAC_KEY"] = HMAC_KEY
    pipeline.write_config(f"topics.partitions = {PARTITION_COUNT}\n{sections}")
    pipeline.run_command("apply", "--yes")


def start_pipeline(pipeline, sections):
    apply_config(pipeline, sections)
    pipeline.start_process()
    pipeline.wait_until_caught_up()


def assert_topic_matches(pipeline, table, columns=("account_id",), rows=None, partition_count=PARTITION_COUNT):
    records = read_partitioned_records(pipeline, f"public.{table}")
    rows = select_rows(pipeline, f"TABLE {table}") if rows is None else rows
    assert list(find_anomalies(records, rows, columns, partition_count)) == [], table
    return records


def find_account(is_selected):
    """Returns an unused account id whose partition satisfies `is_selected`."""
    return next(value for value in range(100, 200) if is_selected(compute_partition([value], PARTITION_COUNT)))


def test_tables_are_co_partitioned_and_a_move_is_a_delete_and_a_create(db, pipeline):
    formats = {"payment": "", "flat": 'format = "flat"', "compatible": 'dialect = "debezium"\nencoding = "json"'}
    db.execute_sql("".join(PAYMENT.format(table=table) for table in formats))
    db.execute_sql("""
        CREATE TABLE account (id bigint PRIMARY KEY); INSERT INTO account SELECT generate_series(0, 6);
        CREATE TABLE visit (id int PRIMARY KEY, email text, site text); ALTER TABLE visit REPLICA IDENTITY FULL;
        INSERT INTO visit SELECT g, 'private' || g, CASE WHEN g % 3 > 0 THEN 'größe' END FROM generate_series(1, 20) g
    """)
    sections = "".join(f"[tables.{table}]\n{MOVABLE}{settings}\n" for table, settings in formats.items())
    sections += """
        [tables.account]
        partition_by = ["id"]
        [tables.visit]
        partition_by = ["site", "email"]
        allow_partition_moves = true
        mask.email = "hmac"
    """
    start_pipeline(pipeline, sections)
    planned = {table["table"]: table for table in json.loads(pipeline.run_command("plan", "--json").stdout)["tables"]}
    assert (planned["public.payment"]["key"], planned["public.payment"]["partition_by"]) == (["id"], ["account_id"])

    old_partition = compute_partition([1], PARTITION_COUNT)
    same_account, other_account = find_account(old_partition.__eq__), find_account(old_partition.__ne__)
    for table in formats:
        db.run_psql(f"""
            UPDATE {table} SET note = 'updated' WHERE id = 1;
            UPDATE {table} SET account_id = {same_account} WHERE id = 1;
            UPDATE {table} SET account_id = {other_account} WHERE id = 1;
            UPDATE {table} SET account_id = account_id + 1 WHERE id > 20; DELETE FROM {table} WHERE id % 5 = 0;
        """)
    db.execute_sql("UPDATE visit SET site = CASE WHEN site IS NULL THEN 'new' END WHERE id < 10")
    pipeline.wait_until_caught_up()

    for table in formats:
        records = assert_topic_matches(pipeline, table)
        key = next(record.key for record in records if record.row and record.row["id"] == 1)
        history = sorted((record for record in records if record.key == key), key=lambda record: record.position)
        expected = [*((op, True) for op in ("r", "u", "u", "d", None)), ("c", False)]
        assert [(record.op, record.partition == old_partition) for record in history] == expected
    assert_topic_matches(pipeline, "account", ["id"])
    visits = [row | {"email": compute_hmac(row["email"])} for row in select_rows(pipeline, "TABLE visit")]
    assert_topic_matches(pipeline, "visit", ["site", "email"], visits)
    pipeline.run_command("verify")


def test_no_delete_of_a_sweep_or_a_repair_outranks_a_row(db, pipeline, brokers):
    db.execute_sql(PAYMENT.format(table="payment"))
    start_pipeline(pipeline, f"[tables.payment]\n{MOVABLE}")
    for statement in (
        "TRUNCATE payment; INSERT INTO payment SELECT g, g % 5, 'again' FROM generate_series(11, 50) g",
        "ALTER TABLE payment ALTER account_id TYPE bigint USING account_id * 3",
    ):
        db.execute_sql(statement)
        pipeline.wait_until_caught_up()
        records = assert_topic_matches(pipeline, "payment")

    # Each partition alone stays correct, so only the ranking across them shows this tombstone's effect.
    latest = max(records, key=lambda record: record.position)
    producer, headers = Producer({"bootstrap.servers": brokers}), {POSITION_HEADER: str(latest.position + 1)}
    other_partition = (latest.partition + 1) % PARTITION_COUNT
    db.execute_sql("UPDATE payment SET note = 'later' WHERE id = 50 - %s", int(latest.row["id"] == 50))
    producer.produce(f"{pipeline.name}.public.payment", None, latest.key, other_partition, headers=headers)
    producer.flush()
    assert f"id={latest.row['id']}" in pipeline.run_command("verify", exit_code=3).stdout
    pipeline.run_command("verify", "--repair")
    *_, resent = sorted(read_partitioned_records(pipeline, "public.payment"), key=lambda record: record.position)
    assert (resent.op, resent.row) == ("r", latest.row)


def test_invalid_settings_are_refused_before_anything_is_sent(db, pipeline):
    db.execute_sql(PAYMENT.format(table="payment") + "CREATE PUBLICATION pub FOR TABLE payment")
    accepted = "allow_partition_moves = true\n"
    for settings, code, identifier in [
        ('partition_by = ["account_id"]', "partition_moves_not_allowed", "allow_partition_moves"),
        (f'{accepted}partition_by = ["acount_id"]', "rule_column_unmatched", '"account_id"'),
        (f'{accepted}partition_by = ["note"]\nnever = ["note"]', "table_settings_conflict", "withheld"),
        (f'{accepted}partition_by = ["account_id"]', "identity_change_required", '"account_id"'),
    ]:
        pipeline.write_config(f"[tables.payment]\n{settings}")
        result = pipeline.run_command("plan", exit_code=2)
        assert f"error[{code}]" in result.stdout + result.stderr
        pipeline.assert_command_fails("run --until-caught-up", code, identifier, exit_code=2)
    assert list(pipeline.topics.read_messages()) == []
    pipeline.write_config('tables.payment.partition_by = ["id"]')
    assert "plan_partition_count_unset" in pipeline.run_command("plan").stdout


def test_a_change_of_the_setting_needs_a_purge(db, pipeline):
    db.execute_sql(PAYMENT.format(table="payment"))
    start_pipeline(pipeline, "[tables.payment]")
    pipeline.terminate_process()
    record_count = len(list(pipeline.topics.read_messages()))
    db.execute_sql("UPDATE payment SET account_id = 9 WHERE id < 5")
    apply_config(pipeline, f"[tables.payment]\n{MOVABLE}")
    pipeline.start_process()
    pipeline.wait_until_blocked("incompatible_table_change", "partition_by", "--purge")
    assert len(list(pipeline.topics.read_messages())) == record_count

    pipeline.run_command("resync", "payment", "--purge")
    pipeline.wait_until_caught_up()
    assert {record.op for record in assert_topic_matches(pipeline, "payment")} == {"r"}


@pytest.mark.slow
def test_a_renamed_column_and_a_higher_partition_count(db, pipeline):
    db.execute_sql(PAYMENT.format(table="payment"))
    start_pipeline(pipeline, f"[tables.payment]\n{MOVABLE}")
    pipeline.terminate_process()
    db.run_psql("""
        UPDATE payment SET account_id = account_id + 1; DELETE FROM payment WHERE id < 4;
        ALTER TABLE payment RENAME account_id TO owner_id; UPDATE payment SET owner_id = 11 WHERE id > 30;
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.run_command("verify")
    pipeline.terminate_process()

    start_pipeline(pipeline, f"[tables.payment]\n{MOVABLE}partitions = 7")
    pipeline.run_command("resync", "payment", "--purge")
    pipeline.wait_until_caught_up()
    assert_topic_matches(pipeline, "payment", ["owner_id"], partition_count=7)


@pytest.mark.slow
def test_a_moved_row_keeps_its_large_value_after_the_table_is_truncated(db, pipeline):
    db.execute_sql(PAYMENT.format(table="payment"))
    db.execute_sql("ALTER TABLE payment ALTER note SET STORAGE EXTERNAL; UPDATE payment SET note = repeat('x', 3000)")
    start_pipeline(pipeline, f"[tables.payment]\n{MOVABLE}archive = true")
    pipeline.terminate_process()
    db.run_psql("UPDATE payment SET account_id = account_id + 1; UPDATE payment SET account_id = account_id * 2")
    rows = select_rows(pipeline, "TABLE payment")
    db.execute_sql("TRUNCATE payment")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert_topic_matches(pipeline, "payment", rows=rows)


@pytest.mark.slow
def test_a_move_in_a_new_partition_that_lacked_the_identity_is_repaired(db, pipeline):
    db.execute_sql("""
        CREATE TABLE payment (id int PRIMARY KEY, account_id int NOT NULL) PARTITION BY RANGE (id);
        CREATE TABLE payment_0 PARTITION OF payment FOR VALUES FROM (0) TO (100);
        INSERT INTO payment SELECT g, g FROM generate_series(1, 20) g
    """)
    sections = f"[tables.payment]\n{MOVABLE}archive = false"
    start_pipeline(pipeline, sections)
    assert "plan_partition_needs_apply" in pipeline.run_command("plan").stdout
    pipeline.terminate_process()
    db.run_psql("""
        CREATE TABLE payment_1 PARTITION OF payment FOR VALUES FROM (100) TO (200);
        INSERT INTO payment SELECT g, g FROM generate_series(101, 120) g; UPDATE payment SET account_id = id + 1;
    """)
    start_pipeline(pipeline, sections)
    assert_topic_matches(pipeline, "payment")


@pytest.mark.slow
def test_each_tenants_topic_is_partitioned(db, pipeline):
    db.execute_sql(PAYMENT.format(table="payment") + "ALTER TABLE payment ALTER note SET NOT NULL")
    start_pipeline(pipeline, f'[tables.payment]\n{MOVABLE}topic = "{{name}}.public.{{note}}"')
    db.execute_sql("UPDATE payment SET note = 'other', account_id = id WHERE id % 2 = 0")
    db.execute_sql("ALTER TABLE payment ALTER account_id TYPE bigint USING account_id * 3")
    pipeline.wait_until_caught_up()
    for tenant in ("loaded", "other"):
        assert_topic_matches(
            pipeline, tenant, rows=select_rows(pipeline, f"SELECT * FROM payment WHERE note = '{tenant}'")
        )
    pipeline.run_command("verify")
