"""The server releases the locks and snapshots of a process in SIGSTOP, but not those of a slow process."""

import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest

from harness.consistency import assert_topics_match_tables
from harness.database import Database
from harness.pipeline import Pipeline
from harness.postgres import Postgres
from harness.process import wait_until
from harness.proxy import Proxy

LOCK_TIMEOUT_SECONDS = 15
SNAPSHOT_TIMEOUT_SECONDS = 60
BACKENDS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pgsluice'"


@pytest.fixture(scope="module")
def server():
    """The oldest supported version, which has the fewest timeout settings, with a Unix socket."""
    with Postgres(13) as server:
        server.alter_settings(unix_socket_directories=str(server.work_directory))
        server.restart_server()
        yield server


def count_backends(db, condition):
    return db.query_value(f"SELECT count(*) {BACKENDS} AND {condition}")


def freeze_during_copy(pipeline):
    """Leaves the process stopped, with a backend blocked in the write of a COPY."""

    def try_suspend_process():
        if not count_backends(pipeline.database, "state = 'active' AND query LIKE 'COPY%'"):
            return False
        pipeline.process.send_signal(signal.SIGSTOP)
        time.sleep(0.5)
        if count_backends(pipeline.database, "wait_event = 'ClientWrite'"):
            return True
        pipeline.process.send_signal(signal.SIGCONT)
        return False

    pipeline.process.wait_until(try_suspend_process, "a COPY to block", poll_interval=0.005)


def assert_lock_released(db, table):
    db.execute_sql(f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'; ALTER TABLE {table} ADD added int")


@pytest.mark.slow
def test_a_frozen_load_loses_its_lock_and_snapshot_and_a_slow_load_keeps_its_snapshot(server, brokers):
    with ExitStack() as stack:

        def start_keyless_load(insert, parameters="", config=""):
            db = stack.enter_context(Database(server.url))
            db.execute_sql(f"""
                CREATE TABLE doc (body text);
                ALTER TABLE doc REPLICA IDENTITY FULL;
                INSERT INTO doc {insert};
                CREATE PUBLICATION pub FOR TABLE doc
            """)
            pipeline = stack.enter_context(Pipeline(db, brokers))
            pipeline.flags["--postgres"] = f"postgres:///{db.name}?user=postgres&{parameters}"
            pipeline.write_config(config)
            pipeline.start_process()
            return pipeline

        proxy_port = stack.enter_context(Proxy(server.port)).address.split(":")[1]
        unix_socket = f"host={server.work_directory}&port={server.port}"
        transports = [f"host=127.0.0.1&port={server.port}", f"host=127.0.0.1&port={proxy_port}", unix_socket]
        # 36 s, which is longer than any of the timeouts.
        slow = start_keyless_load("SELECT generate_series(1, 7200)", unix_socket, "load.max_rows_per_second = 200")
        frozen = []
        for transport in transports:
            frozen.append(start_keyless_load("SELECT repeat('x', 16 << 20) FROM generate_series(1, 4)", transport))
            freeze_during_copy(frozen[-1])
        for pipeline in frozen:
            assert_lock_released(pipeline.database, "doc")
        wait_until(
            lambda: not any(count_backends(pipeline.database, "backend_xmin IS NOT NULL") for pipeline in frozen),
            "the snapshots to be released",
            SNAPSHOT_TIMEOUT_SECONDS - LOCK_TIMEOUT_SECONDS,
        )

        resumed = frozen[-1]
        resumed.database.execute_sql("TRUNCATE doc; INSERT INTO doc VALUES ('short')")
        resumed.process.send_signal(signal.SIGCONT)
        resumed.wait_until_caught_up()
        assert_topics_match_tables(resumed)
        slow.wait_until_caught_up()
        assert [event.value["op"] for event in slow.read_events("public.doc")] == ["r"] * 7200


@contextmanager
def start_apply(pipeline):
    with pipeline.spawn_command("apply", "--yes", stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_frozen_apply_loses_its_exclusive_lock_and_its_index_build(postgres_url, brokers):
    create_table = "CREATE TABLE item (id int PRIMARY KEY, region text NOT NULL)"
    with ExitStack() as stack:
        locking, building = (stack.enter_context(Database(postgres_url)) for _ in range(2))
        locking.execute_sql(f"""
            {create_table};
            CREATE FUNCTION delay() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(1); END';
            CREATE EVENT TRIGGER delay ON ddl_command_end WHEN TAG IN ('ALTER TABLE') EXECUTE FUNCTION delay()
        """)
        building.execute_sql(create_table)
        # A concurrent index build waits for this transaction.
        writer = stack.enter_context(building.open_connection())
        writer.execute("BEGIN; INSERT INTO item VALUES (1, 'eu')")
        for db, identity, wait_event in [(locking, "full", "PgSleep"), (building, "index", "virtualxid")]:
            pipeline = stack.enter_context(Pipeline(db, brokers))
            pipeline.write_config(f"[tables.item]\nwhere = \"region = 'eu'\"\nidentity = '{identity}'")
            process = stack.enter_context(start_apply(pipeline))
            wait_until(lambda: count_backends(db, f"wait_event = '{wait_event}'"), "`apply` to lock")  # noqa: B023
            process.send_signal(signal.SIGSTOP)
        locking.execute_sql(f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'; INSERT INTO item VALUES (1, 'eu')")
        building.execute_sql(f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'; ANALYZE item")
