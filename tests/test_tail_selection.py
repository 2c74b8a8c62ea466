"""`tail --key`, `--since` and `--until`, and the order of the lines of many topics."""

import json
from datetime import timedelta, timezone

import pytest
from confluent_kafka import Producer

from harness.records import HMAC_KEY, compute_hmac

ORDER_UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"


def read_lines(pipeline, *arguments):
    """Returns the lines of `tail` without their time and table."""
    return [line.split("  ", 2)[2] for line in pipeline.run_command("tail", *arguments).stdout.splitlines()]


def test_key_and_time_select_a_rows_history(db, pipeline, brokers):
    db.execute_sql(f"""
        CREATE TABLE item (id int PRIMARY KEY, label text); INSERT INTO item SELECT generate_series(1, 30);
        CREATE TABLE line (order_id uuid, price numeric(5, 2), PRIMARY KEY (order_id, price));
        INSERT INTO line VALUES ('{ORDER_UUID}', 1.5), ('{ORDER_UUID}', 2), (gen_random_uuid(), 1.5);
        CREATE TABLE person (email text PRIMARY KEY); INSERT INTO person VALUES ('a@example.com'), ('b@example.com');
        CREATE TABLE payment (id int PRIMARY KEY, account_id int); ALTER TABLE payment REPLICA IDENTITY FULL;
        INSERT INTO payment VALUES (1, 1), (2, 2);
        CREATE PUBLICATION pub FOR TABLE item, line, person, payment
    """)
    pipeline.env["PGSLUICE_HMAC_KEY"] = HMAC_KEY
    pipeline.write_config("""
        topics.partitions = 4
        tables.item = {}
        tables.line = { dialect = "debezium", encoding = "json" }
        tables.person.mask.email = "hmac"
        tables.payment = { partition_by = ["account_id"], allow_partition_moves = true }
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.execute_sql("UPDATE item SET label = 'first' WHERE id IN (7, 8)")
    middle = db.query_value("SELECT clock_timestamp() FROM pg_sleep(0.02)").astimezone(timezone(timedelta(hours=2)))
    db.execute_sql("SELECT pg_sleep(0.02); DELETE FROM item WHERE id = 7")
    db.run_psql("".join(f"UPDATE payment SET account_id = {account} WHERE id = 1;" for account in range(2, 9)))
    pipeline.wait_until_caught_up()

    history = ["load    id=7 label=null", "update  id=7 label=first", "delete  id=7"]
    assert read_lines(pipeline, "item", "--key", "id=007") == history
    assert read_lines(pipeline, "item", "--key", "id=7", "--until", middle.isoformat()) == history[:2]
    assert read_lines(pipeline, "item", "--since", "1h", "--key", "id=7") == history
    assert (
        read_lines(pipeline, "item", "--until", "1h") == read_lines(pipeline, "--since", "2999-01-01T00:00:00Z") == []
    )
    output = pipeline.run_command("tail", "item", "--since", middle.isoformat(), "--json").stdout
    delete, tombstone = map(json.loads, output.splitlines())
    assert (delete["value"]["op"], tombstone["key"], tombstone["value"]) == ("d", {"id": 7}, None)

    order_key = ("--key", f"order_id={ORDER_UUID.upper()}")
    assert read_lines(pipeline, "line", *order_key, "--key", "price=1.5") == [
        f"load    order_id={ORDER_UUID} price=1.50"
    ]
    assert len(read_lines(pipeline, "line", *order_key)) == 2

    moves = [line for line in read_lines(pipeline, "payment", "--key", "id=1") if not line.startswith("delete")]
    assert [line.rsplit("=", 1)[1] for line in moves] == [str(account) for account in range(1, 9)]
    assert len(read_lines(pipeline, "payment", "--key", "account_id=2")) == 3

    masked = compute_hmac("a@example.com")
    assert read_lines(pipeline, "person", "--key", "email=a@example.com") == [f"load    email={masked}"]
    del pipeline.env["PGSLUICE_HMAC_KEY"]
    assert read_lines(pipeline, "person", "--key", f"email={masked}") == [f"load    email={masked}"]
    pipeline.assert_command_fails("tail person --key email=a@example.com", "hmac_key_mismatch", '"email"', exit_code=2)
    pipeline.assert_command_fails("tail item --key label=first", "argument_invalid", '"id"', exit_code=2)
    pipeline.assert_command_fails("tail item --key id=seven", "argument_invalid", "an integer", exit_code=2)
    pipeline.assert_command_fails("tail --since 1m --until 1h", "argument_invalid", "--since", exit_code=2)
    assert "No record matches" in pipeline.run_command("tail", "item", "--key", "id=99").stderr

    # A copy of the row in another partition shows which partitions are read.
    original = next(it for it in pipeline.topics.read_messages("public.item") if it.offset() == 0 and it.value())
    producer = Producer({"bootstrap.servers": brokers})
    producer.produce(original.topic(), original.value(), original.key(), (original.partition() + 1) % 4)
    producer.flush()
    records = [json.loads(line) for line in pipeline.run_command("tail", "item", "--json").stdout.splitlines()]
    row_id = next(it["key"]["id"] for it in records if (it["partition"], it["offset"]) == (original.partition(), 0))
    output = pipeline.run_command("tail", "item", "--key", f"id={row_id}", "--json").stdout
    assert {json.loads(line)["partition"] for line in output.splitlines()} == {original.partition()}
    assert len({it["partition"] for it in records if it["key"]["id"] == row_id}) == 2


@pytest.mark.slow
def test_partitions_that_exceed_the_buffer_are_printed_in_order(db, pipeline):
    db.execute_sql("""
        CREATE TABLE item (id int PRIMARY KEY, label text);
        INSERT INTO item SELECT g, repeat('x', 10000) FROM generate_series(1, 4000) g;
        CREATE PUBLICATION pub FOR TABLE item
    """)
    pipeline.write_config("topics.partitions = 6")
    pipeline.run_command("run", "--until-caught-up")
    records = map(json.loads, pipeline.run_command("tail", "--json").stdout.splitlines())
    locations = [(record["partition"], record["offset"]) for record in records]
    assert (len(set(locations)), locations) == (4000, sorted(locations))
