"""Two replicas of one pipeline: the leader streams, and the standby waits without affecting it."""

import signal

import pytest

from harness.consistency import assert_topics_match_tables
from harness.database import Database
from harness.pipeline import Pipeline


@pytest.fixture
def standby(db, brokers, pipeline):
    replica = Pipeline(db, brokers)
    yield replica
    print(replica.read_log()[-5000:])
    replica.release_resources()


def get_walsender_pid(db):
    return db.query_value("SELECT active_pid FROM pg_replication_slots WHERE database = current_database()")


def test_a_standby_does_not_affect_the_leader_and_takes_over_when_it_exits(db, item_table, pipeline, standby):
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    initial_pid = get_walsender_pid(db)
    standby.start_process()
    standby.wait_for_state("standby")
    db.execute_sql("ALTER TABLE item ADD note text; UPDATE item SET note = 'beside a standby'")
    pipeline.wait_until_caught_up()

    assert standby.fetch_page("/livez")[0] == 200
    assert standby.fetch_page("/readyz") == (200, "standby\n")
    assert_topics_match_tables(standby)  # It serves schemas that were registered after it started.
    assert get_walsender_pid(db) == initial_pid
    assert not any(event["event"].endswith("_retrying") for event in pipeline.find_log_events())

    for signal_number, (leader, successor) in {
        signal.SIGKILL: (pipeline, standby),
        signal.SIGTERM: (standby, pipeline),
    }.items():
        leader.terminate_process(signal_number)
        db.execute_sql("UPDATE item SET note = %s", signal_number.name)
        successor.wait_until_caught_up()
        leader.start_process()
        leader.wait_for_state("standby")
    assert_topics_match_tables(pipeline)


def test_a_paused_leader_writes_nothing_after_it_resumes(db, pipeline, standby):
    row_count = 5000
    db.execute_sql(f"ALTER DATABASE {db.name} SET wal_sender_timeout = '3s'")
    db.execute_sql("CREATE TABLE item (id int PRIMARY KEY); CREATE PUBLICATION pub FOR TABLE item")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    standby.start_process()
    standby.wait_for_state("standby")

    # With changes in its socket buffer, the old leader has records to write as soon as it resumes.
    pipeline.process.send_signal(signal.SIGSTOP)
    db.execute_sql("INSERT INTO item SELECT generate_series(1, %s)", row_count)
    standby.wait_until_caught_up()
    successor_pid, partitions = get_walsender_pid(db), pipeline.topics.list_partitions()
    offset_sum = pipeline.topics.sum_end_offsets(partitions)
    pipeline.process.send_signal(signal.SIGCONT)
    pipeline.wait_for_state("standby")
    standby.wait_until_caught_up()

    assert pipeline.topics.sum_end_offsets(partitions) == offset_sum
    assert get_walsender_pid(db) == successor_pid
    assert sum(1 for _ in pipeline.topics.read_messages("public.item")) == row_count


def test_another_database_cannot_take_the_name(db, item_table, pipeline, postgres_url, brokers):
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    initial_pid = get_walsender_pid(db)
    with Database(postgres_url) as other:
        other.execute_sql("CREATE TABLE item (id int PRIMARY KEY); CREATE PUBLICATION pub FOR TABLE item")
        other_pipeline = Pipeline(other, brokers, pipeline.name)
        other_pipeline.assert_command_fails("run", "database_mismatch", f"database {db.name}")
        other_pipeline.release_resources()
    pipeline.wait_until_caught_up()
    assert get_walsender_pid(db) == initial_pid
    assert_topics_match_tables(pipeline)
