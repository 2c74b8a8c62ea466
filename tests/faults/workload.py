"""Random writes, and a trigger that records each of them in a journal within the same transaction."""

import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import psycopg

from harness.transfers import TRANSFER_SCHEMA, generate_transfer

JOURNALED_TABLES = ("account", "visit", "basket")
KEY_COUNT = 1200
LEDGER_PARTITION_SIZE = 10_000
WRITER_COUNT = 2
WRITE_INTERVAL_SECONDS = 0.02
OUTAGE_ERRORS = (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction)

# Each version of a row has its own `stamp`. The journal is written under the row's lock, so its order is the key's.
SCHEMA = f"""
    CREATE SEQUENCE stamps;
    CREATE TABLE journal (n bigserial, xid xid8 DEFAULT pg_current_xact_id(), name text, old jsonb, new jsonb);
    CREATE TABLE gap (since pg_snapshot, until pg_snapshot);
    CREATE FUNCTION record_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO journal (name, old, new)
        VALUES (TG_TABLE_NAME, to_jsonb(OLD) - 'document', to_jsonb(NEW) - 'document');
        RETURN NULL;
    END $$;

    CREATE TABLE account (id int PRIMARY KEY, stamp bigint DEFAULT nextval('stamps'), region text, document text);
    ALTER TABLE account ALTER document SET STORAGE EXTERNAL;
    CREATE TABLE visit (LIKE account INCLUDING ALL);
    ALTER TABLE visit REPLICA IDENTITY FULL;
    CREATE TABLE basket (LIKE account INCLUDING ALL);
    CREATE TABLE entry (stamp bigint DEFAULT nextval('stamps'));
    ALTER TABLE entry REPLICA IDENTITY FULL;
    CREATE TABLE tally (id int, stamp bigint DEFAULT nextval('stamps'), filler text);
    ALTER TABLE tally REPLICA IDENTITY FULL;
    CREATE TABLE ledger (id int PRIMARY KEY, stamp bigint DEFAULT nextval('stamps')) PARTITION BY RANGE (id);
    CREATE TABLE ledger_0 PARTITION OF ledger FOR VALUES FROM (0) TO ({LEDGER_PARTITION_SIZE});
    CREATE TABLE payment (id int PRIMARY KEY, account_id int NOT NULL, stamp bigint DEFAULT nextval('stamps'));
    CREATE UNIQUE INDEX payment_identity ON payment (id, account_id);
    ALTER TABLE payment REPLICA IDENTITY USING INDEX payment_identity;
    CREATE TABLE ping (id int PRIMARY KEY, token text);
    CREATE TABLE unpublished (filler text);
    {TRANSFER_SCHEMA}
    {
    "".join(
        f"CREATE TRIGGER record_change AFTER INSERT OR UPDATE OR DELETE ON {table} FOR EACH ROW "
        "EXECUTE FUNCTION record_change();"
        for table in JOURNALED_TABLES
    )
}

    INSERT INTO account (id, region, document)
    SELECT g, 'eu', CASE WHEN g % 50 = 0 THEN repeat(md5(g::text), 100) END FROM generate_series(1, {KEY_COUNT}) g;
    INSERT INTO visit (id, region) SELECT g, 'eu' FROM generate_series(1, 100) g;
    INSERT INTO tally (id) SELECT generate_series(1, {KEY_COUNT});
    INSERT INTO ledger (id) SELECT generate_series(1, 300);
    INSERT INTO payment SELECT g, g FROM generate_series(1, 100) g;
    INSERT INTO ping VALUES (1, '');
    INSERT INTO gap VALUES ('1:1:', NULL);
    CREATE PUBLICATION pub FOR TABLE account, visit WHERE (region = 'eu'), basket, entry, tally, ledger, payment, ping,
        checking, savings
    WITH (publish_via_partition_root = true)
"""


def generate_statement(rng: random.Random) -> str:
    table = rng.choice(("account", *JOURNALED_TABLES))
    # Most writes go to a few keys, where the next change would mask a lost or reordered one in the final state.
    key_count = KEY_COUNT if table == "account" and rng.random() < 0.5 else 100
    key, other_key = rng.randint(1, key_count), rng.randint(1, key_count)
    region = rng.choice(("eu", "eu", "private")) if table == "visit" else "eu"
    update = f"UPDATE {table} SET stamp = DEFAULT, region = '{region}'"
    return rng.choice(
        [
            *[f"INSERT INTO {table} (id, region) VALUES ({key}, '{region}') ON CONFLICT DO NOTHING"] * 4,
            *[f"{update} WHERE id = {key}"] * 4,
            f"{update}, id = {other_key} WHERE id = {key} AND NOT EXISTS (SELECT FROM {table} WHERE id = {other_key})",
            f"DELETE FROM {table} WHERE id = {key} AND document IS NULL",
            f"UPDATE ledger SET stamp = DEFAULT WHERE id IN ({key}, {LEDGER_PARTITION_SIZE + other_key})",
            f"INSERT INTO payment VALUES ({key % 100}, {other_key}) "
            "ON CONFLICT (id) DO UPDATE SET account_id = excluded.account_id, stamp = DEFAULT",
            f"DELETE FROM payment WHERE account_id = {key}",
            "INSERT INTO entry DEFAULT VALUES",
            f"UPDATE tally SET stamp = DEFAULT WHERE id = {rng.randint(1, KEY_COUNT)}",
            f"WITH old AS (DELETE FROM tally WHERE id = {key} RETURNING id) INSERT INTO tally (id) TABLE old",
        ]
    )


class Workload:
    """Writes on background threads inside a `with` block, and reconnects after an outage."""

    def __init__(self, url: str, seed: int) -> None:
        self._url, self._is_stopping, self._is_paused = url, False, False
        self._writer_locks = [threading.Lock() for _ in range(WRITER_COUNT)]
        self._threads = [
            threading.Thread(target=self._run_writer, args=(random.Random(f"{seed} {index}"), lock), daemon=True)
            for index, lock in enumerate(self._writer_locks)
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        are_alive, self._is_stopping = all(thread.is_alive() for thread in self._threads), True
        for thread in self._threads:
            thread.join()
        assert are_alive, "a writer has failed"

    @contextmanager
    def pause_writes(self) -> Iterator[None]:
        self._is_paused = True
        for lock in self._writer_locks:
            with lock:
                pass
        try:
            yield
        finally:
            self._is_paused = False

    def _run_writer(self, rng: random.Random, lock: threading.Lock) -> None:
        while not self._is_stopping:
            with suppress(*OUTAGE_ERRORS), psycopg.connect(self._url, autocommit=True) as connection:
                while not self._is_stopping:
                    with lock, suppress(psycopg.errors.UniqueViolation):
                        if not self._is_paused:
                            _run_transaction(connection, rng)
                    time.sleep(WRITE_INTERVAL_SECONDS)
            time.sleep(WRITE_INTERVAL_SECONDS)


def _run_transaction(connection: psycopg.Connection[Any], rng: random.Random) -> None:
    with connection.transaction(force_rollback=rng.random() < 0.05):
        connection.execute(generate_transfer(rng))
        connection.execute(";".join(generate_statement(rng) for _ in range(rng.randint(1, 6))))
