"""The ClickHouse views at the last complete watermark, under transfers between two tables."""

import random

import pytest

from harness.clickhouse import ClickHouse
from harness.transfers import TOTAL, TRANSFER_SCHEMA, TRANSFER_TABLES, run_transfers
from harness.watermarks import read_watermarks, wait_for_watermark

# About every second update of `savings` moves its row to the other partition.
CONFIG = """
    watermarks.interval = "1s"
    topics.partitions = 2
    [tables.checking]
    [tables.savings]
    partition_by = ["balance"]
    allow_partition_moves = true
    identity = "full"
    format = "flat"
"""
# PostgreSQL streams no events for this, so the total is wrong until both tables are repaired.
MIGRATION = """
    ALTER TABLE checking ALTER balance TYPE bigint USING balance - 500 * (id = 0)::int;
    ALTER TABLE savings ALTER balance TYPE bigint USING balance + 500 * (id = 0)::int
"""
TOTAL_QUERY = """
    SELECT (SELECT sum(balance) FROM checking_at_watermark) + (SELECT sum(balance) FROM savings_at_watermark)
"""


@pytest.mark.slow
def test_the_total_is_right_at_every_complete_watermark(db, pipeline, seed):
    db.execute_sql(f"{TRANSFER_SCHEMA} INSERT INTO checking VALUES (0, 0); INSERT INTO savings VALUES (0, 0)")
    pipeline.write_config(CONFIG)
    pipeline.run_command("apply", "--yes")
    pipeline.start_process()
    first_position = wait_for_watermark(pipeline).position
    watermark_table, rng = f"{pipeline.name}__watermarks", random.Random(seed)

    with ClickHouse() as warehouse:

        def consume_in_random_order():
            """Each topic is ahead of the others at some time, and merges remove old versions."""
            for table in rng.sample([*TRANSFER_TABLES, watermark_table], 3):
                warehouse.consume_block(table)
                warehouse.run_query("OPTIMIZE TABLE checking__versions FINAL; OPTIMIZE TABLE savings__versions FINAL")
                assert int(warehouse.run_query(TOTAL_QUERY)) == TOTAL

        for table in TRANSFER_TABLES:
            warehouse.apply_ddl(pipeline.run_command("schema", table, "--for", "clickhouse").stdout)
        with pytest.raises(RuntimeError, match="no complete watermark"):
            warehouse.run_query(TOTAL_QUERY)
        warehouse.consume_to_watermark(pipeline.name, first_position)

        with run_transfers(db.url, seed, interval_seconds=0.02):
            for statement in ("SELECT", MIGRATION):
                consume_in_random_order()
                pipeline.kill_process()
                db.execute_sql(statement)
                pipeline.start_process()
                wait_for_watermark(pipeline)
            consume_in_random_order()
        # The partition then ends with a tombstone, which ClickHouse does not read.
        db.execute_sql("INSERT INTO checking VALUES (-1, 0); DELETE FROM checking WHERE id = -1")
        last_position = wait_for_watermark(pipeline).position
        warehouse.consume_to_watermark(pipeline.name, last_position)
        assert all(warehouse.consume_until_equal(db, table) for table in TRANSFER_TABLES)

        # Deleting the newest watermarks makes the views return to each earlier one.
        topics = [f"{pipeline.name}.public.{table}" for table in TRANSFER_TABLES]
        complete_positions = {each.position for each in read_watermarks(pipeline) if each.is_complete(topics)}
        positions = sorted(position for position in complete_positions if position <= last_position)
        assert len(positions) >= 4
        warehouse.run_query(f"CREATE TABLE saved ENGINE = Memory AS SELECT * FROM {watermark_table}")
        for position in reversed(positions):
            warehouse.run_query(f"DELETE FROM {watermark_table} WHERE position > {position}")
            result = warehouse.run_query(f"{TOTAL_QUERY}, position FROM {pipeline.name}_watermark")
            assert result.split() == [str(TOTAL), str(position)]

        # Once the earlier watermarks have expired, one version of each row is enough.
        warehouse.run_query(f"TRUNCATE TABLE {watermark_table}")
        warehouse.run_query(f"INSERT INTO {watermark_table} SELECT * FROM saved WHERE position >= {positions[-3]}")
        count_query = "SELECT count() FROM savings__versions"
        version_count = int(warehouse.run_query(count_query))
        progress_query = f"SELECT * FROM {pipeline.name}__progress_savings ORDER BY ALL"
        progress, rows = map(warehouse.run_query, (progress_query, "SELECT * FROM savings FINAL ORDER BY id"))
        # A mutation in chdb cannot read its session's database, so the positions are literals.
        superseded = warehouse.run_query("SELECT groupArray(__position) FROM savings__superseded")
        warehouse.run_query(
            f"ALTER TABLE savings__versions DELETE WHERE __position IN {superseded} SETTINGS mutations_sync = 1"
        )
        assert int(warehouse.run_query(count_query)) < version_count
        assert warehouse.run_query(progress_query) == progress
        warehouse.run_query(f"INSERT INTO {watermark_table} SELECT * FROM saved")
        assert warehouse.run_query("SELECT * FROM savings_at_watermark ORDER BY id") == rows
