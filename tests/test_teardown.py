"""`teardown` drops the objects that it lists, and none that belongs to another owner."""

from harness.consistency import assert_topics_match_tables
from harness.database import Database
from harness.foreign import create_topic, list_topics
from harness.pipeline import Pipeline
from harness.process import reserve_port, wait_until
from harness.terminal import run_on_terminal


def test_teardown_refuses_while_running_and_a_later_run_reloads(db, item_table, pipeline):
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.assert_command_fails("teardown --yes", "pipeline_running")
    pipeline.kill_process()

    pipeline.run_command("teardown", "--yes")
    assert "nothing to drop" in pipeline.run_command("teardown", "--yes").stdout
    assert db.list_slots() == []
    db.execute_sql("DELETE FROM item WHERE id > 50; UPDATE item SET label = 'in the gap' WHERE id < 10")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)


def test_teardown_asks_for_confirmation(db, item_table, pipeline):
    pipeline.run_command("run", "--until-caught-up")
    pipeline.assert_command_fails("teardown", "confirmation_required", "--yes", exit_code=2)
    exit_code, terminal_output = run_on_terminal(pipeline, "teardown", "--topics", input_text="\n")
    assert exit_code == 1
    assert terminal_output.index(f"{pipeline.name}.public.item") < terminal_output.index("[y/N]")
    assert db.list_slots() == [pipeline.name]

    assert run_on_terminal(pipeline, "teardown", input_text="y\n")[0] == 0
    assert db.list_slots() == []
    assert list_topics(pipeline) == {"public.item", "state", "control"}
    assert db.query_value("SELECT count(*) FROM pg_publication") == 1


def test_teardown_removes_its_own_topics_and_the_publication(db, item_table, pipeline):
    pipeline.run_command("run", "--until-caught-up")
    create_topic(pipeline, "public.theirs")
    for _ in range(2):
        pipeline.run_command("teardown", "--yes", "--topics", "--drop-publication")
        wait_until(lambda: list_topics(pipeline) == {"public.theirs"}, "the topics to be deleted", 30)
    assert (db.list_slots(), db.query_value("SELECT count(*) FROM pg_publication")) == ([], 0)


def test_without_kafka_the_slot_is_dropped_only_with_adopt_slot(db, item_table, pipeline):
    pipeline.run_command("run", "--until-caught-up")
    pipeline.flags["--brokers"] = f"127.0.0.1:{reserve_port()}"
    pipeline.assert_command_fails("teardown --yes", "slot_unrecorded", f"--adopt-slot {pipeline.name}")
    assert db.list_slots() == [pipeline.name]
    assert "Kafka was not changed" in pipeline.run_command("teardown", "--yes", "--adopt-slot", pipeline.name).stderr
    assert db.list_slots() == []
    pipeline.run_command("teardown", "--yes", "--topics", exit_code=1)


def test_teardown_refuses_a_pipeline_of_the_same_name_in_another_database(db, item_table, pipeline, postgres_url):
    pipeline.run_command("run", "--until-caught-up")
    with Database(postgres_url) as other:
        pipeline.flags["--postgres"] = other.url
        pipeline.assert_command_fails("teardown --yes --topics", "database_mismatch")
        pipeline.assert_command_fails("verify", "database_mismatch")
    assert db.list_slots() == [pipeline.name]
    assert list_topics(pipeline) == {"public.item", "state", "control"}

    # If a teardown request had been recorded, the next start would silently replace a lost slot.
    pipeline.flags["--postgres"] = db.url
    db.execute_sql("SELECT pg_drop_replication_slot(%s)", pipeline.name)
    pipeline.assert_command_fails("run --until-caught-up", "slot_missing")


def test_teardown_prints_statements_that_restore_the_replica_identity(db, pipeline):
    db.execute_sql("""CREATE TABLE "Item" (id int PRIMARY KEY, ward int NOT NULL); INSERT INTO "Item" VALUES (1, 1)""")
    pipeline.write_config("""[tables.'"Item"']\nwhere = "ward = 1"\nidentity = "index\"""")
    pipeline.run_command("apply", "--yes")
    output = pipeline.run_command("teardown", "--yes").stdout
    assert 'stays as the replica identity of public."Item"' in output
    for statement in (line for line in output.splitlines() if line.endswith(";")):
        db.execute_sql(statement)
        db.execute_sql('UPDATE "Item" SET ward = 1')
    assert db.query_value("SELECT relreplident::text FROM pg_class WHERE relname = 'Item'") == "d"
    assert db.query_value("SELECT count(*) FROM pg_indexes WHERE tablename = 'Item'") == 1


def test_another_publication_with_a_name_that_is_not_utf8_is_listed(postgres_url, brokers):
    options = "TEMPLATE template0 ENCODING SQL_ASCII"
    with Database(postgres_url, options=options) as db, Pipeline(db, brokers) as pipeline:
        db.execute_sql("CREATE TABLE item (id int PRIMARY KEY, ward int NOT NULL)")
        pipeline.write_config('[tables.item]\nwhere = "ward = 1"\nidentity = "index"')
        pipeline.run_command("apply", "--yes")
        db.execute_sql(r"""
            DO $$ BEGIN
                EXECUTE format('CREATE PUBLICATION %I FOR TABLE item', convert_from('caf\351', 'SQL_ASCII'));
            END $$
        """)
        assert r"in the publication caf\351" in pipeline.run_command("teardown", "--yes").stdout
        pipeline.run_command("plan")
