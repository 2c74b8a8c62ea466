"""`tail` prints only committed records, with control characters escaped."""

import json
import subprocess

from confluent_kafka import Producer

from harness.process import wait_until
from harness.terminal import run_on_terminal


def strip_timestamps(output):
    return [line.split("  ", 1)[1] for line in output.splitlines()]


def test_tail_prints_each_change_while_the_pipeline_and_the_database_are_down(db, pipeline):
    db.execute_sql("""
        CREATE TABLE item (id int PRIMARY KEY, label text); INSERT INTO item VALUES (1, 'old');
        CREATE TABLE other (id int PRIMARY KEY); INSERT INTO other VALUES (7);
        CREATE PUBLICATION pub FOR TABLE item, other
    """)
    pipeline.write_config("topics.partitions = 1")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    db.run_psql("""
        INSERT INTO item VALUES (2, 'two words'), (3, 'null'); UPDATE item SET label = NULL WHERE id = 2;
        DELETE FROM item WHERE id = 1; TRUNCATE other;
    """)
    pipeline.wait_until_caught_up()
    pipeline.kill_process()
    pipeline.flags["--postgres"] = f"{db.server_url}/absent"

    changes = [
        "public.item  load    id=1 label=old",
        'public.item  insert  id=2 label="two words"',
        'public.item  insert  id=3 label="null"',
        "public.item  update  id=2 label=null",
        "public.item  delete  id=1",
    ]
    assert strip_timestamps(pipeline.run_command("tail", "item").stdout) == changes
    assert "--follow" not in pipeline.run_command("tail", "item").stderr
    exit_code, output = run_on_terminal(pipeline, "tail", "item")
    assert (exit_code, "Add --follow" in output) == (0, True)
    others = ["public.other  load    id=7", "public.other  delete  id=7  (truncate)"]
    assert strip_timestamps(pipeline.run_command("tail").stdout) == changes + others

    *_, delete, tombstone = map(json.loads, pipeline.run_command("tail", "item", "--json").stdout.splitlines())
    assert (delete["key"], delete["value"]["op"]) == ({"id": 1}, "d")
    assert (tombstone["key"], tombstone["value"], tombstone["offset"]) == ({"id": 1}, None, delete["offset"] + 1)
    pipeline.assert_command_fails("tail itme", "table_not_found", "public.item", exit_code=2)


def test_control_characters_are_escaped(db, pipeline):
    control_characters = "\x1b[2J\x07\r\n\x7f\x9b\u202e"
    db.execute_sql('CREATE TABLE "t\x1b" (id int PRIMARY KEY, "c\x1b" text); CREATE PUBLICATION pub FOR ALL TABLES')
    db.execute_sql('INSERT INTO "t\x1b" VALUES (1, %s)', control_characters)
    pipeline.start_process()
    pipeline.wait_until_caught_up()

    text, as_json = pipeline.run_command("tail").stdout, pipeline.run_command("tail", "--json").stdout
    assert text.removesuffix("\n").isprintable()
    assert as_json.removesuffix("\n").isprintable()
    assert json.loads(as_json)["value"]["after"] == {"id": 1, "c\x1b": control_characters}
    assert "\x1b" not in pipeline.run_command("status").stdout + pipeline.run_command("verify").stdout


def test_tail_skips_uncommitted_and_foreign_records(item_table, pipeline, brokers):
    pipeline.run_command("run", "--until-caught-up")
    record = next(pipeline.topics.read_messages("public.item"))
    producer = Producer({"bootstrap.servers": brokers, "transactional.id": f"{pipeline.name}-foreign"})
    producer.init_transactions()

    def produce_uncommitted(value):
        producer.begin_transaction()
        producer.produce(record.topic(), value, record.key(), partition=record.partition())
        producer.flush()

    produce_uncommitted(b"not Avro")
    producer.commit_transaction()
    produce_uncommitted(record.value())
    producer.abort_transaction()
    produce_uncommitted(record.value())
    result = pipeline.run_command("tail")
    producer.abort_transaction()
    assert len(result.stdout.splitlines()) == 100
    assert result.stderr.count("record_undecodable") == 1


def test_a_closed_pipe_is_success(db, item_table, pipeline):
    db.execute_sql("INSERT INTO item SELECT g, 'more' FROM generate_series(101, 5000) g")
    pipeline.run_command("run", "--until-caught-up")
    for flags in ((), ("--follow",)):
        with pipeline.spawn_command("tail", *flags, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as tail:
            assert b"public.item" in tail.stdout.readline()
            tail.stdout.close()
            assert (tail.wait(60), tail.stderr.read()) == (0, b"")


def test_follow_discovers_new_tables_and_repeats_no_record(db, pipeline, tmp_path):
    db.execute_sql("CREATE PUBLICATION pub FOR ALL TABLES")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    output_path = tmp_path / "screen"
    with output_path.open("wb") as output_file:
        tail = pipeline.spawn_command("tail", "--follow", stdout=output_file)
    try:
        for table, row_id in (("first", 1), ("second", 2), ("first", 3)):
            db.execute_sql(f"CREATE TABLE IF NOT EXISTS {table} (id int PRIMARY KEY)")
            pipeline.wait_until_caught_up()
            db.execute_sql(f"INSERT INTO {table} VALUES ({row_id})")
            wait_until(lambda row_id=row_id: f"id={row_id}" in output_path.read_text(), "the row to be shown", 60)
    finally:
        tail.kill()
        tail.wait()
    assert strip_timestamps(output_path.read_text()) == [
        "public.first  insert  id=1",
        "public.second  insert  id=2",
        "public.first  insert  id=3",
    ]
