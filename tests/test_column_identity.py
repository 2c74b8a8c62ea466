"""A streamed row names its columns, but rules are bound to column numbers. No migration may confuse the two."""

from harness.leaks import assert_no_leak
from harness.records import replay_topics, select_rows


def test_columns_that_are_renamed_dropped_and_added_between_polls_keep_their_rules(db, pipeline):
    db.execute_sql("""
        CREATE TABLE masked (id int PRIMARY KEY, card text);
        CREATE TABLE withheld (id int PRIMARY KEY, secret text, a text);
        CREATE TABLE recreated (id int PRIMARY KEY, card text, note text);
        CREATE PUBLICATION pub FOR TABLE masked, withheld, recreated
    """)
    pipeline.write_config("""
        tables.masked.mask.card = "redact"
        tables.withheld.never = ["secret"]
        tables.recreated.mask.card = "redact"
    """)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    pipeline.kill_process()
    # Each row is written under the column names that its table has at the end, but in other columns.
    db.execute_sql("""
        ALTER TABLE masked RENAME card TO note; INSERT INTO masked VALUES (1, 'private');
        ALTER TABLE masked DROP note, ADD note text;
        ALTER TABLE withheld RENAME secret TO b; INSERT INTO withheld VALUES (1, 'private', 'a');
        ALTER TABLE withheld DROP b; ALTER TABLE withheld RENAME a TO b; ALTER TABLE withheld ADD a text;
        ALTER TABLE recreated DROP note, ADD note text
    """)
    tables = {"masked": "id, note", "withheld": "id, b", "recreated": "id, card, note"}
    insert_rows = ";".join(f"INSERT INTO {table} (id) SELECT count(*) + 1 FROM {table}" for table in tables)
    db.execute_sql(insert_rows)
    pipeline.start_process()
    pipeline.wait_until_caught_up()
    # The server sends no new Relation for these rows, although it sent the last one while the columns were ambiguous.
    db.execute_sql(insert_rows)
    pipeline.wait_until_caught_up()

    assert_no_leak(pipeline)
    replayed = replay_topics(pipeline)
    for table, columns in tables.items():
        expected_rows = select_rows(pipeline, f"SELECT {columns} FROM {table}")
        assert [{name: row[name] for name in expected_rows[0]} for row in replayed[f"public.{table}"]] == expected_rows
