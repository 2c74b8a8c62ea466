"""An unresponsive connection is detected and replaced, while a busy or idle one is kept."""

import time
from urllib.parse import urlsplit

import pytest

from harness.consistency import assert_topics_match_tables
from harness.database import Database
from harness.pipeline import Pipeline
from harness.postgres import Postgres
from harness.proxy import Proxy

IDLE_SECONDS = 4
"""Twice pgsluice's liveness timeout when `wal_sender_timeout` is 3 s."""


@pytest.fixture
def proxy(db, pipeline):
    """A proxy to PostgreSQL for a role that is not a superuser, and so can see and terminate only its own backends."""
    db.execute_sql(f"""
        CREATE ROLE {db.name} LOGIN REPLICATION IN ROLE pg_read_all_data;
        ALTER ROLE {db.name} SET wal_sender_timeout = '3s'
    """)
    with Proxy(urlsplit(db.url).port) as proxy:
        pipeline.flags["--postgres"] = f"postgres://{db.name}@{proxy.address}/{db.name}?connect_timeout=2"
        yield proxy
    db.execute_sql(f"DROP ROLE {db.name}")


def list_client_ports(db, backend_type):
    query = "SELECT client_port FROM pg_stat_activity WHERE usename = %s AND backend_type = %s"
    return {port for (port,) in db.execute_sql(query, db.name, backend_type)}


def wait_for_disconnect(db, pipeline, backend_type, ports):
    pipeline.process.wait_until(lambda: not list_client_ports(db, backend_type) & ports, "the backends to exit")


def test_each_unresponsive_connection_is_detected_reported_and_replaced(db, item_table, pipeline, proxy):
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    for backend_type in ("walsender", "client backend"):
        dropped_ports, log_length = list_client_ports(db, backend_type), len(pipeline.read_log())
        for connection in proxy.list_connections():
            # The server still receives feedback, so its own timeout never releases the lock or the slot.
            connection.drops_responses = connection.drops_responses or connection.port in dropped_ports
        db.execute_sql("UPDATE item SET label = %s", backend_type)
        wait_for_disconnect(db, pipeline, backend_type, dropped_ports)
        pipeline.wait_until_caught_up()
        assert "stopped responding" in pipeline.read_log()[log_length:]

    proxy.drops_new_connections = True
    proxy.drop_traffic()
    db.execute_sql("DELETE FROM item WHERE id > 50")
    pipeline.wait_for_state("retrying", code="postgres_unavailable", cause="timed out")
    proxy.drops_new_connections = False
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)


def test_a_walsender_that_waits_for_a_lock_is_not_replaced(db, pipeline, proxy):
    db.execute_sql("CREATE TABLE item (id int PRIMARY KEY, language regconfig); CREATE PUBLICATION pub FOR TABLE item")
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    initial_ports = list_client_ports(db, "walsender")
    db.execute_sql("SELECT 'english'::regconfig")  # Fills this session's catalog cache.
    # The walsender must look up the name to print it, and sends nothing while it waits for the lock.
    with db.open_connection() as blocker, blocker.transaction():
        blocker.execute("LOCK pg_ts_config")
        db.execute_sql("SET lock_timeout = '10s'; INSERT INTO item VALUES (1, 'english')")
        lock_waiter_count = "SELECT count(*) FROM pg_stat_activity WHERE usename = %s AND wait_event_type = 'Lock'"
        pipeline.process.wait_until(
            lambda: db.query_value(lock_waiter_count, db.name), "the walsender to wait", timeout=10
        )
        time.sleep(IDLE_SECONDS)
        assert list_client_ports(db, "walsender") == initial_ports
        assert "stopped responding" not in pipeline.read_log()
    pipeline.wait_until_caught_up()
    assert_topics_match_tables(pipeline)


def test_a_long_load_on_an_idle_server_does_not_time_out_the_stream(brokers):
    # On the shared server, other tests' writes would cause keepalives.
    server = Postgres(settings={"wal_sender_timeout": "3s", "autovacuum": "off"})
    with server, Database(server.url) as db, Pipeline(db, brokers) as pipeline:
        db.run_psql(f"""
            CREATE TABLE item (id int PRIMARY KEY);
            INSERT INTO item SELECT generate_series(1, {IDLE_SECONDS * 5000});
            VACUUM FREEZE item;
            CREATE PUBLICATION pub FOR TABLE item
        """)
        pipeline.write_config("load.max_rows_per_second = 4000")
        pipeline.start_process()
        pipeline.wait_until_caught_up()
        assert "stopped responding" not in pipeline.read_log()
        assert_topics_match_tables(pipeline)
