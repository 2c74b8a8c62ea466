"""Transfers between two tables, whose total balance is the same in every consistent state of the database."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg

TRANSFER_TABLES = ("checking", "savings")
ACCOUNT_COUNT = 200
INITIAL_BALANCE = 1000
TOTAL = len(TRANSFER_TABLES) * ACCOUNT_COUNT * INITIAL_BALANCE
TRANSFER_SCHEMA = "".join(
    f"""
    CREATE TABLE {table} (id int PRIMARY KEY, balance bigint NOT NULL);
    INSERT INTO {table} SELECT g, {INITIAL_BALANCE} FROM generate_series(1, {ACCOUNT_COUNT}) g;
    """
    for table in TRANSFER_TABLES
)
"""Creates and fills the tables. The caller publishes them."""


def generate_transfer(rng: random.Random) -> str:
    """Returns statements that must run in one transaction. They lock `checking` before `savings`."""
    checking_id, savings_id = rng.randint(1, ACCOUNT_COUNT), rng.randint(1, ACCOUNT_COUNT)
    amount = rng.choice((-1, 1)) * rng.randint(1, 100)
    deposit = "ON CONFLICT (id) DO UPDATE SET balance = account.balance + excluded.balance"
    if rng.random() < 0.1:
        return f"""
            WITH closed AS (DELETE FROM checking WHERE id = {checking_id} RETURNING balance)
            INSERT INTO savings AS account (id, balance) SELECT {savings_id}, balance FROM closed {deposit}"""
    return f"""
        INSERT INTO checking AS account (id, balance) VALUES ({checking_id}, {-amount}) {deposit};
        INSERT INTO savings AS account (id, balance) VALUES ({savings_id}, {amount}) {deposit}"""


@contextmanager
def run_transfers(url: str, seed: int, interval_seconds: float = 0.005) -> Iterator[None]:
    """Commits transfers on a background thread during the block. It reconnects after an outage or a deadlock."""
    rng, must_stop = random.Random(seed), threading.Event()

    def commit_transfers() -> None:
        while not must_stop.wait(interval_seconds):
            with (
                suppress(psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction),
                psycopg.connect(url, autocommit=True) as connection,
            ):
                while not must_stop.wait(interval_seconds):
                    connection.execute(generate_transfer(rng))

    thread = threading.Thread(target=commit_transfers, daemon=True)
    thread.start()
    try:
        yield
        assert thread.is_alive(), "the transfer thread has failed"
    finally:
        must_stop.set()
        thread.join()
